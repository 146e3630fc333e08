"""Each sample's total count, number of detected features and mitochondrial fraction.

They are measured in the first pass of a step that requires counts, and become coordinates of the
result.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..blocks import FLOAT64, ROWS, Block, IndexedBlock, SparseBlock, Totals
from ..execution import Reduction
from ..matrix import SAMPLES, ExecutionContext, TransformedMatrix
from ..matrix.transforms import compute_sample_totals, find_kept_features
from ..reductions import FusedReduction
from ..storage.labels import Column
from .covariates import compute_subset_sums, search_mitochondrial_genes
from .filters import ExcludeSamples, FilterBySubsetFraction

TOTAL_COUNTS = "total_counts"
FEATURE_COUNT = "feature_count"
MITO_FRACTION = "mito_fraction"


@dataclass(frozen=True)
class ScaleToTotal:
    """The deferred transform of `normalize_total`. The metrics reuse its `totals`."""

    sample_axis: int
    totals: Totals
    target_sum: float

    @property
    def factors(self) -> np.ndarray:
        sums = self.totals.sum
        return self.target_sum / np.where(sums == 0, self.target_sum, sums)

    def __call__(self, block: Block) -> Block:
        return block.scale(self.sample_axis, self.factors)


class _CountStatisticsReduction(FusedReduction):
    """The moments of the features and the metrics of the samples.

    For a sample-major sparse block of raw or normalized counts, one kernel computes both.
    """

    def __init__(
        self, context: ExecutionContext, matrix: TransformedMatrix, dtype: np.dtype
    ) -> None:
        self._is_mitochondrial = _find_mitochondrial_features(matrix)
        self._dtype = dtype
        super().__init__(
            context.create_moments_reduction(matrix),
            create_metrics_reduction(context, matrix, dtype, self._is_mitochondrial),
        )

    def update(self, state: list[Any], indexed_block: IndexedBlock) -> list[Any]:
        block = indexed_block.raw_block
        if indexed_block.feature_major or not isinstance(block, SparseBlock):
            return super().update(state, indexed_block)
        match indexed_block.deferred_transforms:
            case ():
                totals, factors = block.compute_totals(ROWS), np.ones(block.shape[0])
            case (ScaleToTotal() as normalization,):
                totals, factors = normalization.totals, normalization.factors
            case _:
                return super().update(state, indexed_block)
        mask = self._is_mitochondrial[indexed_block.features]
        moments, subset_sums = block.compute_scaled_moments(factors, mask)
        metrics = _stack_metrics(totals, subset_sums if mask.any() else None, self._dtype)
        return self.merge(state, [[moments], [metrics]])


def measure_counts(
    context: ExecutionContext, matrix: TransformedMatrix, dtype: np.dtype = FLOAT64
) -> tuple[TransformedMatrix, Totals]:
    """Return `matrix` with its quality metrics, and its totals. The pass memoizes its moments."""
    reduction = _CountStatisticsReduction(context, matrix, dtype)
    moments, totals = context.reduce(matrix, "feature statistics", reduction)
    context.memoize_statistics(matrix, moments, context.compute_profile(matrix))
    return add_quality_metrics(context, matrix, totals), totals


def create_metrics_reduction(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    dtype: np.dtype = FLOAT64,
    is_mitochondrial: np.ndarray | None = None,
) -> Reduction[list[Totals], Totals]:
    """Return the reduction for each sample's sum, non-zero count and mitochondrial sum.

    It reads the values before any deferred transform, so it can share a pass over normalized
    counts. The third column is omitted if `matrix` has no mitochondrial genes. Their mask
    `is_mitochondrial` is looked up if it is None.
    """
    if is_mitochondrial is None:
        is_mitochondrial = _find_mitochondrial_features(matrix)
    measure = partial(_measure_block, is_mitochondrial, dtype)
    return context.create_axis_reduction(matrix, measure, SAMPLES)


def _find_mitochondrial_features(matrix: TransformedMatrix) -> np.ndarray:
    """Return the mask of the step `filter_mito` if there is one, and otherwise the default mask."""
    transforms = matrix.serializable_transforms
    for index, transform in enumerate(transforms):
        if isinstance(transform, FilterBySubsetFraction):
            mask = transform.in_subset
            return mask[find_kept_features(transforms[index:], len(mask))]
    return search_mitochondrial_genes(matrix.data)[matrix.feature_indices]


def _measure_block(
    is_mitochondrial: np.ndarray, dtype: np.dtype, indexed_block: IndexedBlock
) -> Totals:
    counts = replace(indexed_block, deferred_transforms=())
    first_transform = next(iter(indexed_block.deferred_transforms), None)
    if isinstance(first_transform, ScaleToTotal) and not indexed_block.feature_major:
        totals = first_transform.totals
    else:
        totals = compute_sample_totals(counts)
    subset_sums = compute_subset_sums(is_mitochondrial, counts) if is_mitochondrial.any() else None
    return _stack_metrics(totals, subset_sums, dtype)


def _stack_metrics(totals: Totals, subset_sums: np.ndarray | None, dtype: np.dtype) -> Totals:
    columns = [totals.sum, totals.nonzero_count, *(() if subset_sums is None else [subset_sums])]
    return Totals(np.stack(columns, axis=1, dtype=dtype))


@dataclass(frozen=True)
class _KeptSampleColumn:
    """A column with an entry for each sample of the source, which stores only the kept ones."""

    values: np.ndarray
    mask: np.ndarray | None
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self.mask is None:
            return self.values[rows].astype(self.dtype)
        is_kept = self.mask[rows]
        start = np.count_nonzero(self.mask[: rows.indices(len(self.mask))[0]])
        values = np.full(len(is_kept), np.nan if self.dtype.kind == "f" else 0, self.dtype)
        values[is_kept] = self.values[start : start + np.count_nonzero(is_kept)]
        return values


def add_quality_metrics(
    context: ExecutionContext, matrix: TransformedMatrix, totals: Totals
) -> TransformedMatrix:
    """Return `matrix` with the result of `create_metrics_reduction` as sample coordinates.

    The metrics of an earlier step are kept, because that step may have had more features.
    """
    if TOTAL_COUNTS in matrix.sample_coordinates:
        return matrix
    create_column = partial(_KeptSampleColumn, mask=context.compute_sample_mask(matrix))
    dtype = totals.table.dtype
    # `project_rest` can add samples that no pass has measured, whose metrics are NaN.
    excludes_samples = any(isinstance(item, ExcludeSamples) for item in matrix.transforms)
    count_dtype = dtype if excludes_samples else np.dtype(np.int32)
    columns: dict[str, Column] = {
        TOTAL_COUNTS: create_column(totals.sum, dtype=dtype),
        FEATURE_COUNT: create_column(totals.nonzero_count, dtype=count_dtype),
    }
    if totals.table.shape[1] > 2:
        fractions = totals.table[:, 2] / np.where(totals.sum == 0, 1, totals.sum)
        columns[MITO_FRACTION] = create_column(fractions, dtype=dtype)
    return matrix.add_sample_coordinates(columns)
