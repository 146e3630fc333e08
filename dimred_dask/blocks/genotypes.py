"""The base class of genotype blocks, which hold the count of one allele for each call.

A missing call is imputed with its variant's fill value, by default the mean of the
variant's calls in the block. The encodings operate on rows of variants, so a block with rows of
samples is transposed first.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from ..errors import TransformError
from .block import COLUMNS, FLOAT64, MIN_PRODUCT_ROWS, ROWS, Affine, Block, compute_tile_row_count
from .dense import DenseBlock
from .statistics import Moments, Totals

# The number of calls that an operation without a dedicated kernel decodes at a time.
_DECODED_CALL_COUNT = 1 << 20
_MISSING_VALUE = -1.0  # The value of a missing call in a row hash.


class GenotypeBlock(Block):
    """Encoded genotype calls, with the variants along `variant_axis`."""

    bytes_per_call: ClassVar[float]

    def __init__(
        self,
        encoded: np.ndarray,
        column_count: int,
        variant_axis: int = ROWS,
        fill_values: np.ndarray | None = None,
    ) -> None:
        self.encoded = encoded
        self.shape = len(encoded), column_count
        self.variant_axis = variant_axis
        self._explicit_fill_values = fill_values

    @classmethod
    @abstractmethod
    def from_allele_counts(cls, allele_counts: np.ndarray, variant_axis: int) -> GenotypeBlock:
        """Encode `allele_counts`, in which a missing call is negative."""

    @classmethod
    def from_block(cls, block: Block) -> GenotypeBlock:
        """Convert `block` to this encoding."""
        if isinstance(block, cls):
            return block
        if isinstance(block, GenotypeBlock):
            return cls.from_allele_counts(block.to_allele_counts(), block.variant_axis)
        return cls.from_allele_counts(block.to_allele_counts(), ROWS)

    @abstractmethod
    def to_allele_counts(self) -> np.ndarray:
        """Return the allele counts, with −1 for a missing call."""

    @abstractmethod
    def compute_row_sums(self) -> np.ndarray:
        """Return each row's call count, sum, sum of squares and non-zero count, as four rows."""

    @abstractmethod
    def _decode_tile(
        self, row_slice: slice, center: np.ndarray, scale: np.ndarray, out: np.ndarray
    ) -> None:
        """Decode and standardize the variants in `row_slice` into `out`."""

    def _with_encoded(
        self, encoded: np.ndarray, column_count: int, fill_values: np.ndarray | None
    ) -> Self:
        """Return a block with the same encoding and variant axis, and other contents."""
        return type(self)(encoded, column_count, self.variant_axis, fill_values)

    def _with_allele_counts(
        self, allele_counts: np.ndarray, fill_values: np.ndarray | None
    ) -> Self:
        """Encode `allele_counts` with the same encoding and variant axis."""
        return self._with_encoded(
            self.from_allele_counts(allele_counts, self.variant_axis).encoded,
            allele_counts.shape[1],
            fill_values,
        )

    def fill_missing(self, fill_values: np.ndarray) -> Self:
        return self._with_encoded(self.encoded, self.shape[1], fill_values)

    @cached_property
    def _row_sums(self) -> np.ndarray:
        return self.compute_row_sums()

    @cached_property
    def fill_values(self) -> np.ndarray:
        """The imputed value of each variant's missing calls."""
        if self._explicit_fill_values is not None:
            return self._explicit_fill_values
        if self.variant_axis == COLUMNS and self.count_missing(ROWS).sum.any():
            raise TransformError("it has missing calls, which only a PCA or an SVD can impute.")
        call_counts, total = self._variant_major_block._row_sums[:2]
        return total / np.maximum(call_counts, 1)

    @cached_property
    def _transposed_block(self) -> Self:
        return self.transpose()

    @property
    def _variant_major_block(self) -> Self:
        return self if self.variant_axis == ROWS else self._transposed_block

    def _select_fill_values(self, axis: int, index: Any) -> np.ndarray | None:
        """Return the explicit fill values that remain after selecting `index` along `axis`."""
        fill_values = self._explicit_fill_values
        if fill_values is not None and axis == self.variant_axis:
            return fill_values[index]
        return fill_values

    @property
    def values(self) -> np.ndarray:  # type: ignore[override]
        return self.to_dense()

    @property
    def dtype(self) -> np.dtype:
        return FLOAT64

    def to_arrays(self) -> tuple[np.ndarray, ...]:
        fill_values = () if self._explicit_fill_values is None else (self._explicit_fill_values,)
        return self.encoded, np.array([self.variant_axis]), *fill_values

    @classmethod
    def from_arrays(cls, shape: tuple[int, int], arrays: Sequence[np.ndarray]) -> Self:
        encoded, (variant_axis,), *fill_values = arrays
        return cls(encoded, shape[1], int(variant_axis), *fill_values)

    @classmethod
    def concatenate(cls, blocks: Sequence[Self], axis: int) -> Self:
        first = blocks[0]
        explicit_fills = [
            block._explicit_fill_values
            for block in blocks
            if block._explicit_fill_values is not None
        ]
        if axis != first.variant_axis:  # All blocks then have the same variants.
            explicit_fills = explicit_fills[:1]
        fill_values = np.concatenate(explicit_fills) if explicit_fills else None
        if axis == ROWS:
            return first._with_encoded(
                np.concatenate([block.encoded for block in blocks]), first.shape[1], fill_values
            )
        return first._with_allele_counts(
            np.concatenate([block.to_allele_counts() for block in blocks], axis), fill_values
        )

    def slice_rows(self, start: int, stop: int) -> Self:
        rows = slice(start, stop)
        return self._with_encoded(
            self.encoded[rows], self.shape[1], self._select_fill_values(ROWS, rows)
        )

    def transpose(self) -> Self:
        # A sample-major block has only some of each variant's calls, so it cannot compute the
        # variant means.
        fill_values = self.fill_values if self.variant_axis == ROWS else self._explicit_fill_values
        return type(self)(
            self._transpose_encoded(), self.shape[0], 1 - self.variant_axis, fill_values
        )

    @abstractmethod
    def _transpose_encoded(self) -> np.ndarray:
        """Return the encoded array of the transposed block."""

    def take(self, axis: int, mask: np.ndarray) -> Self:
        if axis == ROWS:
            rows = self.encoded.compress(mask, axis=0)  # Indexing is slower for short rows.
            return self._with_encoded(rows, self.shape[1], self._select_fill_values(axis, mask))
        # Two transposes and a row selection are faster than selecting packed columns.
        selected = type(self)(self._transpose_encoded()[mask], self.shape[0])
        return self._with_encoded(
            selected._transpose_encoded(), selected.shape[0], self._select_fill_values(axis, mask)
        )

    def reindex_columns(self, column_indices: np.ndarray, fill_values: np.ndarray) -> Self:
        """Reindex the columns. Those without a source become missing calls."""
        allele_counts = self.to_allele_counts()
        reindexed = np.full((len(allele_counts), len(fill_values)), -1, allele_counts.dtype)
        reindexed[:, column_indices[column_indices >= 0]] = allele_counts[:, column_indices >= 0]
        return self._with_allele_counts(reindexed, None)

    @abstractmethod
    def swap_alleles(self, variant_mask: np.ndarray) -> Self:
        """Return the block with the other allele counted at the variants in `variant_mask`."""

    def _iter_row_blocks(self) -> Iterator[Self]:
        slice_row_count = max(1, _DECODED_CALL_COUNT // self.shape[1])
        return (
            self.slice_rows(start, start + slice_row_count)
            for start in range(0, self.shape[0], slice_row_count)
        )

    def hash_rows(self, column_indices: np.ndarray) -> np.ndarray:
        # Adding 1 maps a missing call to 0, so that it hashes like an absent variant.
        shifted = (
            np.maximum(row_block.to_allele_counts(), _MISSING_VALUE, dtype=np.float32) + 1
            for row_block in self._iter_row_blocks()
        )
        return np.concatenate([DenseBlock(values).hash_rows(column_indices) for values in shifted])

    def locate_value(self, offset: int) -> tuple[int, int]:
        return divmod(offset, self.shape[1])

    def count_row_entries(self) -> np.ndarray:
        return np.full(self.shape[0], self.shape[1])

    def count_missing(self, axis: int) -> Totals:
        if axis == ROWS:
            counts = self.shape[1] - self._row_sums[0]
        else:
            counts = (
                self.shape[0] - self.matmat_observed(COLUMNS, np.ones((self.shape[0], 1)))[:, 0]
            )
        return Totals.from_missing_counts(counts, self.shape[1 - axis])

    def compute_moments(self, axis: int) -> Moments:
        if axis != self.variant_axis:
            return DenseBlock(self.to_dense()).compute_moments(axis)
        fill_values = self.fill_values
        count = self.shape[1 - axis]
        call_counts, total, squares, _ = self._variant_major_block._row_sums
        # The sums are of the values minus the fill value, so missing calls contribute zero.
        sums = total - call_counts * fill_values
        return Moments.from_power_sums(
            fill_values, count, sums, squares - fill_values * (total + sums)
        )

    def compute_totals(self, axis: int) -> Totals:
        """Return the totals of the non-missing calls."""
        rows = self if axis == ROWS else type(self)(self._transpose_encoded(), self.shape[0])
        _, total, _, nonzero = rows._row_sums
        return Totals(np.column_stack([total, nonzero, np.zeros(len(total))]))

    def compute_column_max_abs(self) -> np.ndarray:
        return self.to_dense().max(0)

    def to_dense(self) -> np.ndarray:
        allele_counts = self.to_allele_counts()
        return np.where(
            allele_counts < 0,
            np.expand_dims(self.fill_values, 1 - self.variant_axis),
            allele_counts,
        )

    def iter_tiles(
        self, affine: Affine, precision: np.dtype, min_row_count: int = MIN_PRODUCT_ROWS
    ) -> Iterator[tuple[slice, np.ndarray]]:
        if self.variant_axis != ROWS or affine.axis != ROWS:
            yield from Block.iter_tiles(
                self.fill_missing(self.fill_values), affine, precision, min_row_count
            )
            return
        row_count, column_count = self.shape
        center, scale = affine.to_vectors(self.shape[0])
        buffer = np.empty(
            (compute_tile_row_count(self.shape, precision, min_row_count), column_count), precision
        )
        for start in range(0, row_count, len(buffer)):
            row_slice = slice(start, min(start + len(buffer), row_count))
            tile = buffer[: row_slice.stop - start]
            self._decode_tile(row_slice, center[row_slice], scale[row_slice], tile)
            yield row_slice, tile

    # The results of these transforms are not allele counts, so they are dense blocks.

    def with_values(self, values: np.ndarray) -> Any:
        return DenseBlock(values)

    def map_values(self, function: Callable[[np.ndarray], np.ndarray]) -> Any:
        return DenseBlock(function(self.to_dense()))

    def scale(self, axis: int, factors: np.ndarray) -> Any:
        return DenseBlock(self.to_dense()).scale(axis, factors)

    def clip(self, axis: int, low: np.ndarray, high: np.ndarray) -> Any:
        return DenseBlock(self.to_dense()).clip(axis, low, high)
