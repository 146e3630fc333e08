"""The shifted centered log-ratio of counts, as in `scanpy.pp.normalize_shifted_clr`."""

from dataclasses import dataclass, replace

import numpy as np
from pydantic import Field

from ..blocks import Block, IndexedBlock, Moments, SparseBlock, Totals
from ..errors import InputError
from ..kernels.logarithm import log1p
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.transforms import SampleTransform, Transform
from .centered_block import SampleCenteredBlock
from .counts import compute_fractions, profile_counts
from .step import Step


@dataclass(frozen=True)
class ShiftedLogTransform(Transform):
    """log(1 + 4αx), for the overdispersion α."""

    retains_input_moments = True

    alpha: float

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.defer_transform(self._transform_block)

    def _transform_block(self, block: Block) -> Block:
        return block.map_values(lambda counts: log1p(counts * (4 * self.alpha)))


@dataclass(frozen=True)
class CenterSamples(SampleTransform):
    """Subtracts from each sample its sum divided by `divisor`, which is the feature count."""

    divisor: float
    # Each feature's typical fraction of a sum, to correct for features that new data lacks.
    sum_fractions: np.ndarray

    def apply_totals(self, totals: Totals, indexed_block: IndexedBlock) -> IndexedBlock:
        block = indexed_block.block
        means = totals.sum / self.divisor
        if isinstance(block, SparseBlock):
            centered = SampleCenteredBlock.from_means(block, indexed_block.sample_axis, means)
            return indexed_block.with_block(centered)
        offsets = np.expand_dims(means, indexed_block.feature_axis).astype(block.dtype)
        return indexed_block.with_block(block.with_values(block.to_dense() - offsets))

    def densifies(self, later_transforms: tuple[Transform, ...]) -> bool:
        return not all(transform.only_selects for transform in later_transforms)

    def restrict_to(self, is_present: np.ndarray) -> CenterSamples:
        """Return the transform for samples that have only the features in `is_present`."""
        return replace(self, divisor=self.divisor * (self.sum_fractions[is_present].sum() or 1))


@dataclass(frozen=True)
class SplitBlocks(Transform):
    """An identity transform that splits cached blocks into slices small enough to densify."""

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block

    def densifies(self, later_transforms: tuple[Transform, ...]) -> bool:
        return True

    def to_serializable(self) -> None:
        return None


class ShiftedClr(Step):
    """Replaces each count x with log(1 + 4αx), minus the mean of these values in its sample."""

    name = "shifted_clr"
    uses_sample_totals = True
    changes_values = True

    alpha: float | None = Field(default=None, gt=0)  # None estimates it from the counts.

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        counts = profile_counts(context, matrix, self.name)[0]
        alpha = self.alpha or _estimate_overdispersion(context.compute_moments(counts))
        if not alpha > 0:
            raise InputError(
                f"{matrix.source.name}: {self.name} cannot estimate the overdispersion, because "
                "the counts vary no more than Poisson counts do. Set it, as in the recipe "
                "[{'shifted_clr': {'alpha': 0.05}}]."
            )
        logarithms = context.append_transform(counts, ShiftedLogTransform(alpha))
        fractions = compute_fractions(context.compute_moments(logarithms).mean)
        return context.append_transform(logarithms, CenterSamples(len(fractions), fractions))

    @property
    def learned_quantity(self) -> str | None:
        return "overdispersion" if self.alpha is None else None

    @property
    def pass_count(self) -> int:
        return 2


def _estimate_overdispersion(moments: Moments) -> float:
    """Return the least-squares estimate of α in variance = mean + α · mean², over all features."""
    squared_means = moments.mean**2
    excess_variances = moments.sum_squared_deviations / moments.count - moments.mean
    return float(excess_variances @ squared_means / (squared_means @ squared_means or 1))
