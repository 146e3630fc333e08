"""Projected samples with missing values: their counts, and NaN for those with too few values."""

from dataclasses import dataclass

import numpy as np

from ..blocks import COLUMNS, IndexedBlock, MaskedBlock, Totals
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.transforms import Transform
from ..notices import issue_warning
from ..preprocessing.genotypes import FillMissing
from ..preprocessing.low_rank_imputation import ImputeLowRank
from ..preprocessing.observed_counts import COUNT_BYTES_PER_SAMPLE, expand_observed_counts
from .model import Model

# A sample with fewer observed values than components still gets imputed scores if it has this
# fraction of the features, as is common in a narrow table.
_SUFFICIENT_OBSERVED_FRACTION = 0.1


def accepts_missing_values(model: Model) -> bool:
    """Return whether `model` has a transform that imputes missing values."""
    return any(isinstance(transform, FillMissing) for transform in model.transforms)


def reserve_imputation_memory(
    context: ExecutionContext, model: Model, matrix: TransformedMatrix
) -> None:
    """Deduct from the budget what the projection of `matrix` needs for its missing values."""
    sample_count = matrix.source.shape[0]
    byte_count = COUNT_BYTES_PER_SAMPLE * sample_count if accepts_missing_values(model) else 0
    for transform in model.transforms:
        if isinstance(transform, ImputeLowRank):
            byte_count += transform.estimate_bytes(matrix)
    context.reserve_memory("imputation", byte_count)


def impute_absent_features(transforms: tuple[Transform, ...]) -> tuple[Transform, ...]:
    """Return `transforms`, with absent features as missing values of any `ImputeLowRank`."""
    for index, transform in enumerate(transforms):
        if isinstance(transform, ImputeLowRank):
            insertion = _InsertAbsentFeatures(len(transform.center))
            return (*transforms[:index], insertion, *transforms[index:])
    return transforms


@dataclass(frozen=True)
class _InsertAbsentFeatures(Transform):
    """Extends sample-major blocks to all `feature_count` features, with missing values."""

    requires_sample_major = True

    feature_count: int

    def densifies(self, later_transforms: tuple[Transform, ...]) -> bool:
        return True

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        block = indexed_block.block
        shape = block.shape[0], self.feature_count
        values, is_missing = np.zeros(shape, block.dtype), np.ones(shape, bool)
        values[:, indexed_block.features] = block.to_dense()
        is_missing[:, indexed_block.features] = block.find_missing()
        extended = MaskedBlock(values, is_missing, COLUMNS, is_filled=True)
        return IndexedBlock(extended, indexed_block.samples, np.arange(shape[1]), False)


def count_observed_values(context: ExecutionContext, matrix: TransformedMatrix) -> np.ndarray:
    """Return the number of observed values of each source sample, or 0 if a filter drops it."""
    missing = context.compute_sample_totals(matrix, _count_sample_missing)
    return expand_observed_counts(context, matrix, missing)


def _count_sample_missing(indexed_block: IndexedBlock) -> Totals:
    return indexed_block.block.count_missing(indexed_block.sample_axis)


def invalidate_undetermined_samples(
    context: ExecutionContext, matrix: TransformedMatrix, model: Model, observed_counts: np.ndarray
) -> TransformedMatrix:
    """Return `matrix` with NaN for each sample that has too few `observed_counts`, and warn."""
    min_count = min(len(model.components), _SUFFICIENT_OBSERVED_FRACTION * len(model.features))
    is_undetermined = observed_counts < min_count
    mask = context.compute_sample_mask(matrix)
    is_kept_undetermined = is_undetermined if mask is None else is_undetermined[mask]
    if not is_kept_undetermined.any():
        return matrix
    warn_about_undetermined_scores(context, matrix, is_kept_undetermined, model)
    return context.append_transform(matrix, _InvalidateSamples(is_undetermined))


@dataclass(frozen=True)
class _InvalidateSamples(Transform):
    """Sets all values of the source's samples in `mask` to NaN."""

    mask: np.ndarray

    def densifies(self, later_transforms: tuple[Transform, ...]) -> bool:
        return True

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        mask = self.mask[indexed_block.samples]
        if not mask.any():
            return indexed_block
        factors = np.where(mask, np.nan, 1)
        return indexed_block.with_block(
            indexed_block.block.scale(indexed_block.sample_axis, factors)
        )


def warn_about_undetermined_scores(
    context: ExecutionContext, matrix: TransformedMatrix, is_undetermined: np.ndarray, model: Model
) -> None:
    """Warn if the mask `is_undetermined` is true for any kept sample of `matrix`."""
    if is_undetermined.any():
        examples = ", ".join(map(str, context.read_sample_names(matrix)[is_undetermined][:3]))
        value_name = "calls" if model.recipe.is_for_genotypes else "observed values"
        issue_warning(
            f"{matrix.source.name}: {is_undetermined.sum():,} sample(s), such as {examples}, have "
            f"too few {value_name} to determine {len(model.components)} component(s), so their "
            f"scores are NaN. A model with a lower n_components (-k) needs fewer {value_name}."
        )
