"""Blocks in compressed sparse row (CSR) format.

Centering would make a block dense, so it is applied to the products as a rank-one correction:
with centers c and scales S along the columns, (X − 1cᵀ)S·W = X(SW) − 1(cᵀSW).
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, hstack

from ..kernels import (
    hashing,
    lapack,
    sparse,
    sparse_gram,
    sparse_products,
    sparse_sampling,
    sum_squares,
)
from .block import COLUMNS, FLOAT32, FLOAT64, ROWS, Affine, Block, compute_affine_product
from .dense import DenseBlock
from .entries import CooEntries
from .statistics import Moments, Totals

# Above this density, BLAS on dense tiles is faster than the sparse kernels.
DENSE_TILE_MIN_DENSITY = 0.3
# A sum of squared deviations below this fraction of the sum of squares has lost significant digits.
_CANCELLATION_RATIO = 1e-4
_COMPACT_DTYPES = np.dtype(np.uint8), np.dtype(np.uint16)


def select_index_dtype(column_count: int) -> np.dtype:
    """Return the narrowest unsigned dtype for the indices of `column_count` columns."""
    return np.dtype(np.uint16 if column_count <= 1 << 16 else np.uint32)


class SparseBlock(Block):
    """A CSR block.

    The indices of a row must be distinct and in range, because the kernels do not check them.

    A block that stores uint8 or uint16 values has the `dtype` float32. Matrix products, selections,
    and the scaling and totals of rows read those integers directly. Other operations use `values`,
    which converts them on each access.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        indptr: np.ndarray,
        indices: np.ndarray,
        values: np.ndarray,
        row_totals: Totals | None = None,
    ) -> None:
        self._row_totals = row_totals
        self.shape = shape
        self._stored_values = values
        self.indptr = indptr.astype(np.uint32, copy=False)
        self.indices = indices.astype(select_index_dtype(shape[1]), copy=False)

    @property
    def dtype(self) -> np.dtype:
        stored_dtype = self._stored_values.dtype
        return FLOAT32 if stored_dtype in _COMPACT_DTYPES else stored_dtype

    @property
    def values(self) -> np.ndarray:  # type: ignore[override]
        return self._stored_values.astype(self.dtype, copy=False)

    def to_arrays(self) -> sparse_products.CsrArrays:
        return self.indptr, self.indices, self._stored_values

    def to_float_arrays(self) -> sparse_products.CsrArrays:
        """Return the result of `to_arrays`, with integer values converted to float32."""
        return self.indptr, self.indices, self.values

    def to_compact(self) -> Self:
        if self._stored_values.dtype != FLOAT32 or self.sum_counts() is None:
            return self
        max_value = self.compute_max()
        for dtype in _COMPACT_DTYPES:
            if max_value <= np.iinfo(dtype).max:
                return self.with_values(self._stored_values.astype(dtype))
        return self

    @classmethod
    def from_arrays(cls, shape: tuple[int, int], arrays: Sequence[np.ndarray]) -> Self:
        indptr, indices, values = arrays
        return cls(shape, indptr, indices, values)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        csr = matrix.tocsr()
        return cls(csr.shape, csr.indptr, csr.indices, csr.data)

    @classmethod
    def from_block(cls, block: Block) -> Self:
        """Convert `block` to a sparse block."""
        return block if isinstance(block, cls) else cls.from_scipy(csr_array(block.to_dense()))

    def to_scipy(self) -> Any:
        indices = self.indices.astype(np.int32)
        indptr = self.indptr.astype(np.int32)
        return csr_array((self.values, indices, indptr), self.shape)

    @classmethod
    def concatenate(cls, blocks: Sequence[Self], axis: int) -> Self:
        if axis == COLUMNS:
            return cls.from_scipy(hstack([block.to_scipy() for block in blocks], format="csr"))
        sizes = np.concatenate([[0], *(block.count_row_entries() for block in blocks)])
        indices = np.concatenate([block.indices for block in blocks])
        values = np.concatenate([block._stored_values for block in blocks])
        return cls((len(sizes) - 1, blocks[0].shape[1]), np.cumsum(sizes), indices, values)

    def with_values(self, values: np.ndarray) -> Self:
        return type(self)(self.shape, self.indptr, self.indices, values)

    def with_row_totals(self) -> Self:
        """Return the block with the result of ``compute_totals(ROWS)`` stored for reuse."""
        return type(self)(self.shape, *self.to_float_arrays(), self.compute_totals(ROWS))

    def compute_min(self) -> float:
        return float(self._stored_values.min(initial=0))

    def compute_max(self) -> float:
        return float(self._stored_values.max(initial=0))

    def locate_value(self, offset: int) -> tuple[int, int]:
        return int(np.searchsorted(self.indptr, offset, "right")) - 1, int(self.indices[offset])

    def count_row_entries(self) -> np.ndarray:
        return np.diff(self.indptr).astype(np.int64)

    def slice_rows(self, start: int, stop: int) -> Self:
        indptr = self.indptr[start : stop + 1]
        entries = slice(indptr[0], indptr[-1])
        shape = len(indptr) - 1, self.shape[1]
        values = self._stored_values[entries]
        return type(self)(shape, indptr - indptr[0], self.indices[entries], values)

    def transpose(self) -> Self:
        return self.from_scipy(self.to_scipy().T)

    def take(self, axis: int, mask: np.ndarray) -> Self:
        count = int(np.count_nonzero(mask))
        if axis == COLUMNS:
            return type(self)((self.shape[0], count), *sparse.take_columns(*self.to_arrays(), mask))
        indptr = np.concatenate([[0], np.cumsum(self.count_row_entries()[mask])])
        indices = np.empty(indptr[-1], self.indices.dtype)
        values = np.empty(indptr[-1], self._stored_values.dtype)
        for entries, out in (self.indices, indices), (self._stored_values, values):
            sparse.take_rows(self.indptr, entries, np.flatnonzero(mask), out)
        return type(self)((count, self.shape[1]), indptr, indices, values)

    def reindex_columns(self, column_indices: np.ndarray, fill_values: np.ndarray) -> Self:
        kept = self.take(COLUMNS, column_indices >= 0)
        index_dtype = select_index_dtype(len(fill_values))
        target_indices = column_indices[column_indices >= 0].astype(index_dtype)
        indices = target_indices[kept.indices]
        reindexed = type(self)((self.shape[0], len(fill_values)), kept.indptr, indices, kept.values)
        if not fill_values.any():
            return reindexed
        ones = np.ones((self.shape[0], 1), self.dtype)
        row = fill_values[None].astype(self.dtype)
        return self.from_scipy(reindexed.to_scipy() + csr_array(ones) @ csr_array(row))

    def hash_rows(self, column_indices: np.ndarray) -> np.ndarray:
        return hashing.hash_sparse_rows(
            *self.to_float_arrays(), hashing.compute_salts(column_indices)
        )

    def scale(self, axis: int, factors: np.ndarray) -> Self:
        out = np.empty(len(self.indices), self.dtype)
        if axis == ROWS:
            sparse.scale_rows(self.indptr, self._stored_values, factors, out)
        else:
            sparse.scale_columns(self.indices, self.values, factors, out)
        return self.with_values(out)

    def clip(self, axis: int, low: np.ndarray, high: np.ndarray) -> Self:
        limit_indices = self.indices
        if axis == ROWS:
            limit_indices = np.repeat(
                np.arange(self.shape[0], dtype=np.uint32), self.count_row_entries()
            )
        out = np.empty(len(self.indices), self.dtype)
        limits = np.column_stack([low, high, np.clip(0, low, high)])
        sparse.clip(limit_indices, self.values, limits, out)
        return self.with_values(out)

    def compute_sum_squares(self, affine: Affine, axis: int) -> np.ndarray:
        center, scale = affine.to_vectors(self.shape[affine.axis])
        if affine.axis == axis:
            return super().compute_sum_squares(affine, axis)
        sums = sum_squares.sum_stored_terms(
            *self.to_float_arrays(), self.shape[axis], axis == ROWS, center, scale
        )
        return np.maximum(sums + np.sum((center * scale) ** 2), 0)

    def compute_totals(self, axis: int) -> Totals:
        if axis == ROWS:
            return self._row_totals or Totals(
                sparse.compute_row_totals(self.indptr, self._stored_values)
            )
        return Totals(sparse.compute_column_totals(self.indices, self.values, self.shape[1]))

    def count_nonzero(self, axis: int) -> Totals:
        if axis == ROWS:
            return Totals(self.count_row_entries()[:, None])
        return super().count_nonzero(axis)

    def _compute_power_sums(self, axis: int) -> np.ndarray:
        """Return the sum and the sum of squares of each row or column, as two columns."""
        if axis == ROWS:
            return sparse.compute_row_power_sums(self.indptr, self.values)
        return sparse.compute_column_power_sums(self.indices, self.values, self.shape[1])

    def compute_moments(self, axis: int) -> Moments:
        return self._derive_moments(axis, self._compute_power_sums(axis))

    def compute_scaled_moments(
        self, row_factors: np.ndarray, column_mask: np.ndarray
    ) -> tuple[Moments, np.ndarray]:
        """Return the column moments of ``scale(ROWS, row_factors)``, without creating that block.

        The second result has each row's unscaled sum over the columns in `column_mask`.
        """
        power_sums, subset_sums = sparse.compute_scaled_power_sums(
            *self.to_arrays(), row_factors, column_mask, self.dtype
        )
        return self._derive_moments(COLUMNS, power_sums, row_factors), subset_sums

    def _derive_moments(
        self, axis: int, power_sums: np.ndarray, row_factors: np.ndarray | None = None
    ) -> Moments:
        sums, squares = power_sums.T
        moments = Moments.from_power_sums(0.0, self.shape[1 - axis], sums, squares)
        # Cancellation requires that nearly all values are non-zero, so recompute those cases
        # densely.
        is_inaccurate = moments.sum_squared_deviations < _CANCELLATION_RATIO * squares
        if is_inaccurate.any():
            block = self.take(axis, is_inaccurate)
            if row_factors is not None:
                block = block.scale(ROWS, row_factors)
            recomputed = DenseBlock(block.to_dense()).compute_moments(axis)
            moments.mean[is_inaccurate] = recomputed.mean
            moments.sum_squared_deviations[is_inaccurate] = recomputed.sum_squared_deviations
        return moments

    def compute_column_max_abs(self) -> np.ndarray:
        return sparse_sampling.compute_column_max_abs(self.indices, self.values, self.shape[1])

    def sample_entries(
        self, row_indices: np.ndarray, probabilities: np.ndarray, seed: np.uint64
    ) -> Self:
        """Keep each entry with its column's probability, and divide it by that probability.

        `row_indices` are the indices of the block's rows in the matrix.
        """
        return type(self)(
            self.shape,
            *sparse_sampling.sample_entries(
                *self.to_float_arrays(), row_indices, probabilities, seed
            ),
        )

    def to_dense(self) -> np.ndarray:
        out = np.zeros(self.shape, self.dtype)
        sparse.scatter_to_dense(*self.to_float_arrays(), out)
        return out

    @property
    def _prefers_dense_tiles(self) -> bool:
        return len(self.indices) > DENSE_TILE_MIN_DENSITY * self.shape[0] * self.shape[1]

    def matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        if self._prefers_dense_tiles:
            return super().matmat(affine, operand)
        return compute_affine_product(
            lambda right: sparse_products.matmat(self.to_arrays(), right), COLUMNS, affine, operand
        )

    @cached_property
    def _run_ends(self) -> np.ndarray:
        # A cached block reuses these offsets in every pass of an iterative solver.
        return sparse_products.find_run_ends(self.indices, self.shape[1])

    def rmatmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        if self._prefers_dense_tiles:
            return super().rmatmat(affine, operand)
        return compute_affine_product(
            lambda right: sparse_products.rmatmat(
                self.to_arrays(), right, self.shape[1], self._run_ends
            ),
            ROWS,
            affine,
            operand,
        )

    def normal_matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        if self._prefers_dense_tiles:
            return super().normal_matmat(affine, operand)
        return self.rmatmat(affine, self.matmat(affine, operand))

    def matmat_sparse(self, transposed_operand: Block, precision: np.dtype) -> np.ndarray:
        operand = self.from_block(transposed_operand).to_scipy().T
        return (self.astype(precision).to_scipy() @ operand).toarray()

    def compute_thresholded_product(self, right: Block, threshold: float) -> CooEntries:
        if self._prefers_dense_tiles and self.from_block(right)._prefers_dense_tiles:
            return super().compute_thresholded_product(right, threshold)
        operand = self.from_block(right).to_float_arrays()
        return sparse_sampling.compute_thresholded_product(
            self.to_float_arrays(), operand, right.shape[1], threshold
        )

    def add_gram(self, affine: Affine, precision: np.dtype, gram: np.ndarray) -> np.dtype:
        if self._prefers_dense_tiles:
            return super().add_gram(affine, precision, gram)
        block = self
        center = affine.center
        if affine.scale is not None:
            block = self.astype(FLOAT64).scale(affine.axis, affine.scale)
            center = None if center is None else center * affine.scale
        sparse_gram.add_gram(gram, block.to_float_arrays())
        if center is not None:
            # (X − pqᵀ)ᵀ(X − pqᵀ) = XᵀX + uqᵀ + quᵀ, where u = (pᵀp/2)q − Xᵀp.
            ones = np.ones(self.shape[1 - affine.axis])
            p, q = (center, ones) if affine.axis == ROWS else (ones, center)
            weighted = block.astype(FLOAT64).scale(ROWS, p) if affine.axis == ROWS else block
            sums = weighted._compute_power_sums(COLUMNS)[:, 0]
            lapack.add_symmetric_outer(gram, (p @ p / 2) * q - sums, np.ascontiguousarray(q))
        return FLOAT64
