"""The `MatrixOperator` of a `TransformedMatrix`: each operation is a reduction over its blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..blocks import FLOAT64, DenseBlock, IndexedBlock, PackedGenotypeBlock
from ..blocks.sparse import DENSE_TILE_MIN_DENSITY
from ..execution.cache import CachedPartition, cache_partition
from ..kernels import packed_products
from ..kernels.dense import subtract_outer
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.entry_sampling import sample_entries
from ..matrix.standardization import FeatureStatistics
from ..matrix.transforms import Transform
from ..reductions import (
    CollectReduction,
    GramReduction,
    NormalProduct,
    RFactorReduction,
    Scaling,
    ScatterReduction,
    Sketch,
    SketchReduction,
)
from ..solvers.costs import FLOP_SECONDS, CostHints
from ..solvers.error_bounds import compute_summation_error
from ..solvers.operator import GramMatrix
from ..solvers.tiled_qr import factor_tiles, select_tile_layout

# Seconds on one core, as in `solvers.costs`.
_PASS_SECONDS = 1e-3
# Seconds per stored value, to decode it, to read it as a packed call, or to read it from memory.
_DECODE_SECONDS = 1e-9
_PACKED_READ_SECONDS = 0.15e-9
_MEMORY_READ_SECONDS = 0.3e-9
# Seconds per multiplication in the sparse Gram kernels, for pairs of entries and for dense panels.
_PAIR_SECONDS = 1.3e-9
_PANEL_SECONDS = 0.044e-9
# Seconds of a matrix product per stored value and per byte of an operand row. The factor of 2
# accounts for the flat spectra of genotypes, which double the number of Krylov passes.
_SPARSE_PRODUCT_SECONDS = 0.02e-9
_PACKED_PRODUCT_SECONDS = 2 * 0.004e-9

# `CostHints.min_operand_columns` for sparse or packed blocks, and for dense blocks. Half as many
# columns suffice for blocks that need no decoding.
_MIN_SPARSE_COLUMNS = 32
_MIN_DENSE_COLUMNS = 64
# A file up to this size is assumed to stay in the page cache, whatever the budget.
_MIN_PAGE_CACHE_BYTES = 4_000_000_000

# A range sketch above this fraction of the available memory is written to scratch files.
_MAX_RANGE_FRACTION = 1 / 8


def estimate_costs(
    source_matrix: TransformedMatrix,
    shape: tuple[int, int],
    component_count: int,
    precision: np.dtype,
) -> CostHints:
    """Return the cost hints for `source_matrix`, whose shape after preprocessing is `shape`."""
    source = source_matrix.source
    row_count, column_count = shape[::-1] if source_matrix.feature_major else shape
    entry_count = row_count * column_count
    nnz = int(source.nnz * (entry_count / np.prod(source.shape, dtype=float)))
    density = nnz / entry_count
    is_packed = source.encoding is PackedGenotypeBlock
    is_sparse = density < DENSE_TILE_MIN_DENSITY

    value_seconds = _MEMORY_READ_SECONDS if source.in_memory else _DECODE_SECONDS
    gram_entry_seconds = FLOP_SECONDS[precision.itemsize]
    normal_column_seconds = 4 * entry_count * FLOP_SECONDS[precision.itemsize]
    if is_packed:
        value_seconds = _PACKED_READ_SECONDS
        normal_column_seconds = nnz * precision.itemsize * _PACKED_PRODUCT_SECONDS
    if is_sparse:
        gram_entry_seconds = density * min(density * _PAIR_SECONDS, _PANEL_SECONDS) / 2
        normal_column_seconds = nnz * precision.itemsize * _SPARSE_PRODUCT_SECONDS
    return CostHints(
        row_count,
        column_count,
        nnz,
        min(component_count, *shape),
        precision,
        read_seconds=_PASS_SECONDS + nnz * value_seconds,
        gram_entry_seconds=gram_entry_seconds,
        normal_column_seconds=normal_column_seconds,
        min_operand_columns=_MIN_SPARSE_COLUMNS if is_packed or is_sparse else _MIN_DENSE_COLUMNS,
    )


@dataclass(frozen=True)
class BlockOperator:
    """Implements `solvers.operator.MatrixOperator`, which documents the methods."""

    context: ExecutionContext
    matrix: TransformedMatrix

    @property
    def shape(self) -> tuple[int, int]:
        shape = self.context.get_shape(self.matrix)
        return shape[::-1] if self.is_transposed else shape

    @property
    def is_transposed(self) -> bool:
        return self.matrix.feature_major

    @property
    def is_centered(self) -> bool:
        return self.matrix.standardization.is_centered

    @property
    def memory_budget_bytes(self) -> int:
        return self.context.budget.client_bytes

    @property
    def input_nnz(self) -> int:
        return self.matrix.source.nnz

    @property
    def occupies_all_threads(self) -> bool:
        task_count = min(self.matrix.max_concurrency, len(self.matrix.blocks.partitions.partitions))
        return task_count >= self.context.scheduler.thread_count

    def get_cost_hints(self, component_count: int, precision: np.dtype) -> CostHints:
        shape = self.context.get_shape(self.matrix)
        hints = estimate_costs(self.matrix, shape, component_count, precision)
        if not self._has_cheap_reads:
            return hints
        return replace(hints, min_operand_columns=hints.min_operand_columns // 2)

    @property
    def _has_cheap_reads(self) -> bool:
        """Whether a pass multiplies blocks that it need not decode or transform.

        Data that exceeds the budget does not count, because each pass may read it from disk. Packed
        calls up to `_MIN_PAGE_CACHE_BYTES` are an exception: they are read from the page cache.
        """
        matrix = self.matrix
        is_cached = not matrix.blocks.partitions.reads_input
        if matrix.source.encoding is PackedGenotypeBlock:
            max_bytes = max(self.memory_budget_bytes, _MIN_PAGE_CACHE_BYTES)
            is_decoded = is_cached or matrix.source.is_directly_readable
            return is_decoded and matrix.input_bytes <= max_bytes
        return (
            (is_cached or matrix.source.in_memory)
            and matrix.blocks.applied_transform_count == len(matrix.transforms)
            and matrix.input_bytes <= self.memory_budget_bytes
        )

    def get_product_error(self, precision: np.dtype) -> float:
        error = compute_summation_error(precision, max(self.shape))
        if self.matrix.source.encoding is PackedGenotypeBlock:
            # Partial sums are added in `precision`.
            partial_sum_count = self.shape[1] / packed_products.CALLS_PER_PARTIAL_SUM
            return max(error, float(np.finfo(precision).eps) * partial_sum_count / 2)
        return error

    def map_on_client[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        return self.context.map_on_client(function, items)

    def compute_statistics(self) -> FeatureStatistics:
        return self.context.compute_statistics(self.matrix)

    def compute_implicit_centering_sum_squares(self) -> float:
        # Sparse products are centered after the multiplication, so their rounding error grows with
        # the magnitude of the feature means.
        if self.context.compute_profile(self.matrix).is_sparse:
            return self.compute_statistics().centering_sum_squares
        return 0.0

    def compute_gram(self, precision: np.dtype) -> GramMatrix:
        if self.is_transposed:
            return self._compute_sample_gram(precision)
        reduction = ScatterReduction(self.context.backend, self.shape[1], precision)
        state = self.context.reduce_with_moments(self.matrix, "Gram matrix", reduction)
        accumulated_norm = self._standardize_scatter(state.matrix)
        statistics = self.compute_statistics()
        moments = statistics.moments
        diagonal = statistics.scaled_moments.sum_squared_deviations
        # Sparse data is summed uncentered, so the accumulated diagonal includes the squared means.
        if self.context.compute_profile(self.matrix).is_sparse:
            diagonal = diagonal + moments.count * (moments.mean * statistics.scale) ** 2
            return GramMatrix(state.matrix, state.precision, accumulated_norm, diagonal)
        return GramMatrix(
            state.matrix, state.precision, accumulated_norm, diagonal, statistics.mean_row
        )

    def _compute_sample_gram(self, precision: np.dtype) -> GramMatrix:
        # Each row of a transposed block is one feature, and is centered by that feature's mean. The
        # means must therefore be computed before this pass.
        statistics = self.compute_statistics()
        precision = precision if statistics.fits_float32 else FLOAT64
        sample_count = self.shape[1]
        reduction = GramReduction(self.context.backend, sample_count, precision, statistics.scaling)
        state = self.context.reduce(self.matrix, "Gram matrix", reduction)
        diagonal = (
            state.matrix.diagonal() + self.compute_implicit_centering_sum_squares() / sample_count
        )
        accumulated_norm = _compute_frobenius_norm(state.matrix)
        return GramMatrix(state.matrix, state.precision, accumulated_norm, diagonal)

    def _standardize_scatter(self, scatter: np.ndarray) -> float:
        """Convert the Gram matrix of the centered, unscaled values to BᵀB, in place.

        Returns a bound on the norm of the part that was summed from products.
        """
        statistics = self.compute_statistics()
        scale = statistics.scaling.scale
        if scale is not None:
            scatter *= scale
            scatter *= scale[:, None]
        accumulated_norm = _compute_frobenius_norm(scatter)
        if not self.is_centered:
            moments = statistics.scaled_moments
            subtract_outer(scatter, -moments.count * moments.mean, moments.mean)
        return accumulated_norm

    def compute_sampled_gram(self, gamma: float, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
        matrix = self.matrix
        # Sampling noise grows with the values, so center them unless they are sparse.
        if not matrix.source.is_sparse:
            mean = self.context.compute_moments(matrix).mean
            matrix = self.context.append_transform(matrix, _SubtractCenter(mean))
        sample = sample_entries(self.context, matrix, gamma, seed)
        estimate, report = sample.compute_gram(self.context)
        moments = sample.columns.moments
        subtract_outer(estimate, moments.count * moments.mean, moments.mean)
        self._standardize_scatter(estimate)
        return estimate, report

    def compute_r_factor(self) -> np.ndarray:
        scaling = self.context.compute_scaling(self.matrix)
        reduction = RFactorReduction(self.context.backend, self.shape[1], scaling)
        return self.context.reduce(self.matrix, "QR", reduction)

    def compute_tiled_r_factor(self, tile_size: int | None) -> np.ndarray:
        layout = select_tile_layout(self.context, self.matrix, self.shape, tile_size)
        scaling = self.context.compute_scaling(self.matrix)
        return factor_tiles(self.context, self.matrix, layout, scaling).r_factor[:, :]

    def normal_matmat(self, pass_name: str, operand: np.ndarray, precision: np.dtype) -> np.ndarray:
        scaling = self.context.compute_scaling(self.matrix)
        reduction = NormalProduct(self.context.backend, operand, precision, scaling)
        return self.context.reduce(self.matrix, pass_name, reduction)

    def compute_score_sum_squares(self, vectors: np.ndarray) -> np.ndarray:
        statistics = self.compute_statistics()
        centering = Scaling(statistics.moments.mean, statistics.scaling.scale)
        reduction = CollectReduction(partial(_sum_squared_scores, vectors, centering))
        return np.sum(self.context.reduce(self.matrix, "score variances", reduction), axis=0)

    def compute_sketch(
        self,
        pass_name: str,
        test_matrix: np.ndarray,
        probes: np.ndarray,
        precision: np.dtype,
        refresh_count: int | None = None,
        store_range: bool = False,
    ) -> tuple[SketchReduction, Sketch]:
        context = self.context
        # The sketch computes the center itself. Only a data-dependent scale needs an earlier pass.
        scale = self.matrix.standardization.fixed.scale
        if self.matrix.standardization.deviation is not None:
            scale = context.compute_scaling(self.matrix).scale
        reduction = SketchReduction(
            context.backend, test_matrix, probes, scale, precision, refresh_count
        )
        if store_range:
            directory = None
            range_bytes = FLOAT64.itemsize * self.shape[0] * test_matrix.shape[1]
            if range_bytes > _MAX_RANGE_FRACTION * context.budget.available_bytes:
                directory = context.require_scratch_directory("Keeping the sketch")
            reduction = replace(reduction, store_range=partial(_store_block, directory))
        return reduction, context.reduce_with_moments(self.matrix, pass_name, reduction)


@dataclass(frozen=True)
class _SubtractCenter(Transform):
    """Subtracts a number from each feature of sample-major blocks, which become dense."""

    center: np.ndarray

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.with_block(DenseBlock(indexed_block.block.to_dense() - self.center))


def _compute_frobenius_norm(symmetric: np.ndarray) -> float:
    """Return a bound on the largest eigenvalue, which is tight for the spectra of real data."""
    with np.errstate(over="ignore"):
        # einsum avoids NumPy's BLAS, whose threads would busy-wait while SciPy's BLAS runs.
        return float(np.sqrt(np.einsum("ij,ij->", symmetric, symmetric)))


def _sum_squared_scores(
    vectors: np.ndarray, centering: Scaling, indexed_block: IndexedBlock
) -> np.ndarray:
    scores = indexed_block.block.matmat(centering.to_affine(indexed_block), vectors)
    return np.einsum("ij,ij->j", scores, scores)


def _store_block(directory: Path | None, indexed_block: IndexedBlock) -> CachedPartition:
    return cache_partition([indexed_block], 0, directory)
