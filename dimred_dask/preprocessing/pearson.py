"""Analytic Pearson residuals (Lause, Berens and Kobak 2021)."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from pydantic import Field

from ..blocks import DenseBlock, IndexedBlock, Totals
from ..kernels import residuals
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.transforms import SampleTransform, Transform
from ..stored_fields import stored_as
from .counts import compute_fractions, require_counts
from .quality_metrics import measure_counts
from .step import PostCacheStep, StepOrder

DEFAULT_THETA = 100.0


@dataclass(frozen=True)
class PearsonTransform(SampleTransform):
    """The residuals under a negative binomial model with `theta`, clipped to ±`limit`."""

    runs_after_cache = True

    theta: float
    limit: float
    # Each feature's fraction of all counts.
    count_fractions: np.ndarray = field(metadata=stored_as("shares"))

    def densifies(self, later_transforms: tuple[Transform, ...]) -> bool:
        return True

    def apply_totals(self, totals: Totals, indexed_block: IndexedBlock) -> IndexedBlock:
        counts = indexed_block.block.to_dense()
        dtype = counts.dtype
        factors = (
            totals.sum.astype(dtype),
            self.count_fractions[indexed_block.features].astype(dtype),
        )
        row_factors, column_factors = factors[::-1] if indexed_block.feature_major else factors
        parameters = np.array([1 / self.theta, self.limit, np.finfo(dtype).tiny], dtype)
        output = np.empty_like(counts)
        residuals.compute_dense_residuals(counts, row_factors, column_factors, parameters, output)
        return indexed_block.with_block(DenseBlock(output))


class PearsonResiduals(PostCacheStep):
    """Replaces counts with their Pearson residuals."""

    name = "pearson_residuals"
    order = StepOrder.RESIDUALS
    uses_sample_totals = True
    changes_values = True

    theta: float = Field(default=DEFAULT_THETA, gt=0)
    clip: float | None = Field(default=None, gt=0)  # None selects √(number of samples).

    def fit(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        frozen: Iterator[Transform] | None = None,
    ) -> TransformedMatrix:
        if frozen is not None:
            return context.append_transform(matrix, next(frozen))
        counts = require_counts(context, matrix, self.name)
        if not context.has_moments(counts):
            counts = measure_counts(context, counts)[0]
            matrix = matrix.add_sample_coordinates(counts.sample_coordinates)
        moments = context.compute_moments(counts)
        limit = self.clip or moments.count**0.5
        transform = PearsonTransform(self.theta, limit, compute_fractions(moments.mean))
        return context.append_transform(matrix, transform)

    @property
    def learned_quantity(self) -> str:
        return "expected counts"

    @property
    def pass_count(self) -> int:
        return 1
