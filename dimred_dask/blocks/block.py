"""The `Block` interface, with default products that densify the block one tile at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..kernels import dense, integers, lapack, r_update, simd
from .entries import CooEntries, concatenate_entries, threshold_entries
from .statistics import Moments, Totals

# Values of `axis`, for a vector with one entry per row or one entry per column.
ROWS = 0
COLUMNS = 1

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

_TILE_BYTES = 1 << 20
_MAX_UNFILTERED_VALUES = 1 << 21  # The size of a dense product before it is thresholded.
# The minimum tile height for fast BLAS products. It applies to wide tiles, which exceed the CPU
# cache in any case.
MIN_PRODUCT_ROWS = 128
GRAM_TILE_ROWS = 1024  # The minimum tile height for the Gram matrix and the R factor.
# Up to this fraction of missing values, `matmat_observed` subtracts their terms one at a time.
MAX_SPARSE_MISSING_FRACTION = 0.04
_INTEGER_PREFIX_LENGTH = 2048


@dataclass(frozen=True)
class Affine:
    """The affine transform ``(x - center) * scale`` along `axis`.

    It is applied implicitly in matrix products, so that a sparse block stays sparse.
    """

    axis: int
    center: np.ndarray | None = None
    scale: np.ndarray | None = None

    def to_vectors(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `center` and `scale` as vectors of `length`, with zeros and ones for None."""
        center = np.zeros(length) if self.center is None else self.center
        return center, np.ones(length) if self.scale is None else self.scale

    def transpose(self) -> Affine:
        """Return the equivalent transform for the transposed block."""
        return Affine(1 - self.axis, self.center, self.scale)


def select_exact_float_dtype(dtype: np.dtype) -> np.dtype:
    """Return float32 if it represents all values of `dtype` exactly, and otherwise float64."""
    return FLOAT32 if np.can_cast(dtype, FLOAT32) else FLOAT64


def compute_tile_row_count(shape: tuple[int, int], precision: np.dtype, min_row_count: int) -> int:
    """Return the row count of the dense tiles of a block of `shape`."""
    return min(shape[0], max(min_row_count, _TILE_BYTES // (shape[1] * precision.itemsize)))


class Block(ABC):
    """A float32 or float64 block of a matrix, whose rows are the major axis of the input."""

    shape: tuple[int, int]
    values: np.ndarray  # The stored values. A zero-preserving transform changes only these.

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.to_arrays())

    @abstractmethod
    def to_arrays(self) -> tuple[np.ndarray, ...]:
        """Return all arrays that the block consists of."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, shape: tuple[int, int], arrays: Sequence[np.ndarray]) -> Self:
        """Rebuild a block from the result of `to_arrays`."""

    @classmethod
    @abstractmethod
    def concatenate(cls, blocks: Sequence[Self], axis: int) -> Self:
        """Return the concatenation of `blocks` along `axis`, in new memory."""

    @abstractmethod
    def with_values(self, values: np.ndarray) -> Self:
        """Return a block with the same structure and the stored values `values`."""

    @abstractmethod
    def locate_value(self, offset: int) -> tuple[int, int]:
        """Return the row and column of the stored value at flat index `offset`."""

    @abstractmethod
    def count_row_entries(self) -> np.ndarray:
        """Return the number of stored values in each row."""

    @abstractmethod
    def slice_rows(self, start: int, stop: int) -> Self:
        """Return a view of the rows from `start` to `stop`."""

    @abstractmethod
    def transpose(self) -> Self:
        """Return the transposed block."""

    @abstractmethod
    def take(self, axis: int, mask: np.ndarray) -> Self:
        """Return the rows or columns where `mask` is true."""

    @abstractmethod
    def reindex_columns(self, column_indices: np.ndarray, fill_values: np.ndarray) -> Self:
        """Move column j to index ``column_indices[j]``, or drop it if that is −1.

        `fill_values` has one entry per output column, and supplies the columns that have no
        source.
        """

    @abstractmethod
    def hash_rows(self, column_indices: np.ndarray) -> np.ndarray:
        """Return a hash of each row's non-zeros and their `column_indices`.

        Dense and sparse blocks with equal values have equal hashes.
        """

    @abstractmethod
    def scale(self, axis: int, factors: np.ndarray) -> Self:
        """Return the block with each row or column multiplied by its entry of `factors`."""

    @abstractmethod
    def clip(self, axis: int, low: np.ndarray, high: np.ndarray) -> Self:
        """Return ``clip(x, low, high) - clip(0, low, high)``, which preserves zeros."""

    @abstractmethod
    def compute_totals(self, axis: int) -> Totals:
        """Return the sum, non-zero count and negative count of each row or column."""

    @abstractmethod
    def compute_moments(self, axis: int) -> Moments:
        """Return the mean and the sum of squared deviations of each row or column."""

    @abstractmethod
    def compute_column_max_abs(self) -> np.ndarray:
        """Return each column's maximum absolute value."""

    @abstractmethod
    def to_dense(self) -> np.ndarray:
        """Return the block as a dense array, which may share its memory."""

    def to_compact(self) -> Self:
        """Return an equal block that takes less memory if the encoding allows it, for a cache."""
        return self

    def compute_min(self) -> float:
        """Return the minimum of 0 and the stored values."""
        return float(self.values.min(initial=0))

    def compute_max(self) -> float:
        """Return the maximum of 0 and the stored values."""
        return float(self.values.max(initial=0))

    def sum_counts(self) -> tuple[int, float] | None:
        """Return the non-zero count and the sum, or None unless all values are counts."""
        values = self.values.ravel()
        prefix = values[:_INTEGER_PREFIX_LENGTH]
        if (prefix != np.rint(prefix)).any():  # An early exit for most real-valued data.
            return None
        invalid_count, nonzero_count, total = integers.summarize_integers(values)
        return None if invalid_count else (nonzero_count, total)

    def count_nonzero(self, axis: int) -> Totals:
        """Return each row's or column's non-zero count, as a table with one column.

        An encoding may count explicitly stored zeros too.
        """
        return Totals(self.compute_totals(axis).nonzero_count[:, None])

    # Only genotype blocks and masked blocks have missing values.

    def find_missing(self) -> np.ndarray:
        """Return the mask of the missing values."""
        return np.zeros(self.shape, bool)

    def to_allele_counts(self) -> np.ndarray:
        """Return the values as a dense array, with −1 for a missing call."""
        return self.to_dense()

    def count_missing(self, axis: int) -> Totals:
        """Return the number of missing values in each row or column."""
        return Totals.from_missing_counts(np.zeros(self.shape[axis]), self.shape[1 - axis])

    def matmat_observed(self, axis: int, operand: np.ndarray) -> np.ndarray:
        """Return O · `operand` for `ROWS` or Oᵀ · `operand` for `COLUMNS`.

        O is the indicator matrix of the values that are not missing. The products have at least
        the precision of `operand`.
        """
        return np.tile(operand.sum(0, np.float64), (self.shape[axis], 1))

    def _multiply_indicator(self, axis: int, operand: np.ndarray) -> np.ndarray:
        """Compute `matmat_observed` with BLAS, on one tile of the indicator matrix at a time."""
        out = np.zeros((self.shape[axis], operand.shape[1]), operand.dtype)
        row_count = compute_tile_row_count(self.shape, operand.dtype, MIN_PRODUCT_ROWS)
        for start in range(0, self.shape[0], row_count):
            rows = slice(start, start + row_count)
            indicator = (~self.slice_rows(start, rows.stop).find_missing()).astype(operand.dtype)
            if axis == ROWS:
                np.matmul(indicator, operand, out=out[rows])
            else:
                out += indicator.T @ operand[rows]
        return out

    def fill_missing(self, fill_values: np.ndarray) -> Self:
        """Return the block with each feature's missing values imputed from `fill_values`."""
        return self

    def map_values(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Apply an elementwise `function` that maps 0 to 0."""
        return self.with_values(function(self.values))

    def astype(self, dtype: np.dtype) -> Self:
        return self.with_values(self.values.astype(dtype, copy=False))

    def iter_tiles(
        self, affine: Affine, precision: np.dtype, min_row_count: int = MIN_PRODUCT_ROWS
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield row slices and their dense tiles, with `affine` applied in float64.

        All tiles share one buffer. Centering before any product keeps data with a large offset
        accurate.
        """
        row_count, column_count = self.shape
        center, scale = affine.to_vectors(self.shape[affine.axis])
        by_row = affine.axis == ROWS
        slice_row_count = compute_tile_row_count(self.shape, precision, min_row_count)
        buffer = np.empty((slice_row_count, column_count), precision)
        for start in range(0, row_count, slice_row_count):
            row_slice = slice(start, min(start + slice_row_count, row_count))
            tile = buffer[: row_slice.stop - start]
            affine_slice = row_slice if by_row else slice(None)
            values = self.slice_rows(start, row_slice.stop).to_dense()
            dense.standardize(values, by_row, center[affine_slice], scale[affine_slice], tile)
            yield row_slice, tile

    # In the products, B is the block with `affine` applied. The operand's dtype sets the precision.

    def matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        """Return B · `operand`."""
        out = np.empty((self.shape[0], operand.shape[1]), operand.dtype)
        for row_slice, tile in self.iter_tiles(affine, operand.dtype):
            np.matmul(tile, operand, out=out[row_slice])
        return out

    def rmatmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        """Return Bᵀ · `operand`."""
        out = np.zeros((self.shape[1], operand.shape[1]), operand.dtype)
        for row_slice, tile in self.iter_tiles(affine, operand.dtype):
            out += tile.T @ operand[row_slice]
        return out

    def normal_matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        """Return Bᵀ · B · `operand`."""
        out = np.zeros(operand.shape, operand.dtype)
        for _, tile in self.iter_tiles(affine, operand.dtype):
            out += tile.T @ (tile @ operand)
        return out

    def compute_sum_squares(self, affine: Affine, axis: int) -> np.ndarray:
        """Return the sum of the squared values of B in each row or column."""
        sums = np.zeros(self.shape[axis])
        for row_slice, tile in self.iter_tiles(affine, FLOAT64, min_row_count=1):
            if axis == ROWS:
                sums[row_slice] = np.einsum("ij,ij->i", tile, tile)
            else:
                sums += np.einsum("ij,ij->j", tile, tile)
        return sums

    def matmat_sparse(self, transposed_operand: Block, precision: np.dtype) -> np.ndarray:
        """Return the product of the block with a sparse matrix, given as `transposed_operand`."""
        out = np.empty((self.shape[0], transposed_operand.shape[0]), precision)
        panel_width = simd.get_max_width(precision)
        for start in range(0, len(out), panel_width):
            columns = self.slice_rows(start, start + panel_width).astype(precision).transpose()
            out[start : start + panel_width] = transposed_operand.matmat(
                Affine(ROWS), columns.to_dense()
            ).T
        return out

    def compute_thresholded_product(self, right: Block, threshold: float) -> CooEntries:
        """Return the entries of the product with `right` of magnitude at least `threshold`."""
        operand = right.astype(FLOAT64).to_dense()
        slice_row_count = max(1, _MAX_UNFILTERED_VALUES // operand.shape[1])
        return concatenate_entries(
            threshold_entries(
                self.slice_rows(start, start + slice_row_count).to_dense() @ operand,
                threshold,
                start,
            )
            for start in range(0, self.shape[0], slice_row_count)
        )

    def add_gram(self, affine: Affine, precision: np.dtype, gram: np.ndarray) -> np.dtype:
        """Add BᵀB to the float64 matrix `gram`, and return the precision of the products.

        Call `kernels.dense.symmetrize` on `gram` after the last block.
        """
        upper = gram if precision == gram.dtype else np.zeros(gram.shape, precision)
        for _, tile in self.iter_tiles(affine, precision, GRAM_TILE_ROWS):
            lapack.add_gram(upper, tile)
        if upper is not gram:
            gram += upper
        return precision

    def update_r_factor(self, affine: Affine, r_factor: np.ndarray) -> None:
        """Replace the Fortran-ordered `r_factor` by the R factor of itself stacked on B."""
        tiles = self.iter_tiles(affine, r_factor.dtype, GRAM_TILE_ROWS)
        r_update.add_rows(r_factor, (tile for _, tile in tiles), self.shape[0])


def compute_affine_product(
    product: Callable[[np.ndarray], np.ndarray],
    summed_axis: int,
    affine: Affine,
    operand: np.ndarray,
) -> np.ndarray:
    """Apply `product` to `operand`, and correct the result for `affine`.

    `product` multiplies by the stored values, and contracts `summed_axis` of the block.
    """
    dtype = operand.dtype
    width = operand.shape[1]
    operand = simd.ensure_aligned(operand, dtype)
    scale = None if affine.scale is None else affine.scale.astype(dtype)[:, None]
    if affine.axis == summed_axis:
        if scale is not None:
            operand = np.multiply(
                operand, scale, out=simd.aligned_zeros(len(operand), width, dtype)
            )
        out = product(operand)
        if affine.center is not None:
            out -= affine.center.astype(dtype) @ operand
    else:
        out = product(operand)
        if affine.center is not None:
            dense.subtract_outer(out, affine.center, operand.sum(0, np.float64))
        if scale is not None:
            out *= scale
    return out[:, :width]
