"""Steps that normalize counts: by each sample's total, by a logarithm, and by TF-IDF."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from pydantic import Field

from ..blocks import Block, IndexedBlock, Totals
from ..errors import InputError, NotCountsError, TransformError
from ..kernels.logarithm import log1p
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.count_checks import MAX_LOG_COUNT, LogarithmCheck, check_non_negative
from ..matrix.transforms import BoundSampleTransform, ReindexFeatures, SampleTransform, Transform
from ..stored_fields import stored_as
from .counts import check_droplets_filtered, compute_fractions, profile_counts
from .log_ratio import CenterSamples, ShiftedLogTransform
from .quality_metrics import ScaleToTotal, measure_counts
from .saved_statistics import load_statistics
from .step import Step


@dataclass(frozen=True)
class NormalizeSamples(SampleTransform):
    """Scales each sample to the total `target_sum`."""

    retains_input_moments = True

    target_sum: float
    check_counts: bool
    # Each feature's typical fraction of a total, to correct for features that new data lacks.
    count_fractions: np.ndarray | None = field(default=None, metadata=stored_as("shares"))

    def create_input_check(self, member_boundaries: np.ndarray) -> LogarithmCheck | None:
        return LogarithmCheck("normalize_total", member_boundaries) if self.check_counts else None

    def apply_totals(self, totals: Totals, indexed_block: IndexedBlock) -> IndexedBlock:
        if self.check_counts and totals.negative_count.any():
            check_non_negative("normalize_total", indexed_block)
        return indexed_block.defer_transform(
            ScaleToTotal(indexed_block.sample_axis, totals, self.target_sum)
        )


class NormalizeTotal(Step):
    """Scales each sample to the same total, as `scanpy.pp.normalize_total` does."""

    name = "normalize_total"
    uses_sample_totals = True
    changes_values = True

    # None selects the median of the non-zero totals.
    target_sum: float | None = Field(default=10_000, gt=0)
    check_counts: bool = True

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        target_sum = self.target_sum
        if target_sum is None:
            totals = context.compute_sample_totals(matrix).sum
            target_sum = float(np.median(totals[totals > 0])) if (totals > 0).any() else 1.0
        transform = NormalizeSamples(target_sum, self.check_counts)
        normalized = context.append_transform(matrix, transform)
        if context.has_moments(matrix):
            means = context.compute_moments(matrix).mean
        else:  # One pass checks the counts, and computes the moments that later steps need too.
            if saved := load_statistics(context, matrix):
                normalized, metrics = saved.apply(context, normalized, matrix.dtype, target_sum)
            else:
                normalized, metrics = measure_counts(context, normalized, matrix.dtype)
            check_droplets_filtered(normalized, metrics.nonzero_count)
            means = context.compute_moments(normalized).mean

        # `count_fractions` does not affect the transformed values, so the memoized moments stay
        # valid.
        fitted: Transform = replace(transform, count_fractions=compute_fractions(means))
        *earlier_transforms, last_transform = normalized.transforms
        if isinstance(last_transform, BoundSampleTransform):
            fitted = replace(last_transform, transform=fitted)  # type: ignore[arg-type]
        return replace(normalized, transforms=(*earlier_transforms, fitted))

    @property
    def learned_quantity(self) -> str | None:
        return "target sum" if self.target_sum is None else None

    @property
    def pass_count(self) -> int:
        return 2 if self.target_sum is None else 1


@dataclass(frozen=True)
class Log1pTransform(Transform):
    """log(1 + x) to the given `base`, or the natural logarithm."""

    retains_input_moments = True

    base: float | None = None

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.defer_transform(partial(_apply_log1p, self.base))


def _apply_log1p(base: float | None, block: Block) -> Block:
    min_value = block.compute_min()
    if min_value <= -1:
        raise NotCountsError(f"log1p needs values above -1, but got {min_value:g}.")
    if base:
        return block.map_values(lambda values: log1p(values) / math.log(base))
    return block.map_values(log1p)


class Log1p(Step):
    """Replaces each value x with log(1 + x)."""

    name = "log1p"
    changes_values = True

    base: float | None = Field(default=None, gt=1)

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        return context.append_transform(matrix, Log1pTransform(self.base))


@dataclass(frozen=True)
class ScaleFeatures(Transform):
    """Multiplies each feature by its weight."""

    weights: np.ndarray

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.with_block(
            indexed_block.block.scale(
                indexed_block.feature_axis, self.weights[indexed_block.features]
            )
        )


class TfIdf(Step):
    """Term frequency times inverse document frequency, by method 1 of Signac."""

    name = "tf_idf"
    uses_sample_totals = True
    changes_values = True

    scale_factor: float = Field(default=10_000, gt=0)

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        counts, _ = profile_counts(context, matrix, self.name)
        means = context.compute_moments(counts).mean
        inverse_frequencies = np.divide(1, means, out=np.zeros_like(means), where=means > 0)
        return context.append_transform(
            counts,
            NormalizeSamples(self.scale_factor, False, compute_fractions(means)),
            ScaleFeatures(inverse_frequencies),
            Log1pTransform(),
        )

    @property
    def learned_quantity(self) -> str:
        return "frequencies"

    @property
    def pass_count(self) -> int:
        return 1


@dataclass(frozen=True)
class _Expm1Transform(Transform):
    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.defer_transform(_apply_expm1)


def _apply_expm1(block: Block) -> Block:
    max_value = block.compute_max()
    if max_value > MAX_LOG_COUNT:
        raise TransformError(
            f"variable_features expects logarithms, but got {max_value:g}. Add log1p before it."
        )
    return block.map_values(np.expm1)


def undo_logarithm(context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
    """Return expm1 of `matrix`. A trailing log1p that is not yet applied is removed instead."""
    last_index = len(matrix.transforms) - 1
    is_pending = last_index >= matrix.blocks.applied_transform_count
    if is_pending and isinstance(matrix.transforms[last_index], Log1pTransform):
        return matrix.remove_transforms([last_index])
    return context.append_transform(matrix, _Expm1Transform())


def undo_normalization(matrix: TransformedMatrix, flavor: str) -> TransformedMatrix:
    """Return `matrix` without normalization and log1p, or `matrix` itself if it is raw.

    `flavor` is the option of `variable_features` that requires counts, for the error message.
    """
    removed_indices: list[int] = []
    for index, transform in enumerate(matrix.transforms):
        stored = transform.to_serializable()
        first_types = NormalizeSamples | ShiftedLogTransform
        if isinstance(stored, Log1pTransform | CenterSamples if removed_indices else first_types):
            removed_indices.append(index)
        elif removed_indices and not isinstance(stored, ReindexFeatures | None):
            raise InputError(
                f"variable_features(flavor='{flavor}') requires raw counts, but follows a step "
                "that cannot be undone, such as tf_idf. Move it before that step."
            )
    return matrix.remove_transforms(removed_indices) if removed_indices else matrix
