"""Blocks of hard genotype calls, at 2 bits per call."""

from typing import Self

import numpy as np

from ..kernels import packed, packed_products, simd
from .block import COLUMNS, MAX_SPARSE_MISSING_FRACTION, ROWS, Affine, compute_affine_product
from .genotypes import GenotypeBlock

_MIN_TABLE_LOOKUPS = 128  # Fewer lookups do not amortize building a table of 256 entries.


class PackedGenotypeBlock(GenotypeBlock):
    """Hard calls in the 2-bit encoding of a PLINK .bed file."""

    bytes_per_call = 0.25

    @classmethod
    def from_allele_counts(cls, allele_counts: np.ndarray, variant_axis: int) -> Self:
        encoded = packed.allocate_packed(*allele_counts.shape)
        hard_calls = (
            allele_counts
            if allele_counts.dtype == np.int8
            else np.rint(allele_counts).astype(np.int8)
        )
        packed.pack_codes(packed.encode_allele_counts(np.ascontiguousarray(hard_calls)), encoded, 0)
        return cls(encoded, allele_counts.shape[1], variant_axis)

    def to_allele_counts(self) -> np.ndarray:
        return packed.unpack_allele_counts(self.encoded)[:, : self.shape[1]]

    def compute_row_sums(self) -> np.ndarray:
        two_count, missing_count, one_count = packed.count_codes(self.encoded.view(np.uint64))
        return np.array(
            [
                self.shape[1] - missing_count,
                2 * two_count + one_count,
                4 * two_count + one_count,
                two_count + one_count,
            ],
            float,
        )

    def swap_alleles(self, variant_mask: np.ndarray) -> Self:
        if self.variant_axis == ROWS:
            swap_mask = variant_mask[:, None] * packed.pack_mask(np.ones(self.shape[1], bool))
        else:
            swap_mask = packed.pack_mask(variant_mask)
        # A call is homozygous if its two bits are equal. Inverting both swaps its allele.
        encoded = self.encoded
        homozygous = ~(encoded ^ encoded >> 1) & 0x55
        return self._with_encoded(encoded ^ (3 * homozygous & swap_mask), self.shape[1], None)

    def _transpose_encoded(self) -> np.ndarray:
        out = packed.allocate_packed(*self.shape[::-1])
        packed.transpose(self.encoded, out)
        return out

    def find_missing(self) -> np.ndarray:
        return self.to_allele_counts() < 0

    def matmat_observed(self, axis: int, operand: np.ndarray) -> np.ndarray:
        if axis == ROWS:
            transposed = type(self)(self._transpose_encoded(), self.shape[0])
            return transposed.matmat_observed(COLUMNS, operand)
        if self._has_many_missing_calls(operand):
            code_values = np.tile(packed.ALLELE_COUNTS_BY_CODE >= 0, (self.shape[0], 1))
            right = simd.ensure_aligned(operand, operand.dtype)
            product = packed_products.rmatmat(self.encoded, code_values, right)
            return product[: self.shape[1], : operand.shape[1]]
        out = np.zeros((self.shape[1], operand.shape[1]))
        packed.add_rows_at_missing(self.encoded.view(np.uint64), np.ascontiguousarray(operand), out)
        return np.subtract(operand.sum(0, np.float64), out, out=out)

    def _has_many_missing_calls(self, operand: np.ndarray) -> bool:
        """Return whether lookup tables are faster than adding a row for each missing call."""
        if operand.shape[1] == 1 or min(self.shape) < _MIN_TABLE_LOOKUPS:
            return False
        return self.count_missing(ROWS).missing_fraction.mean() > MAX_SPARSE_MISSING_FRACTION

    def _compute_code_values(
        self, row_slice: slice, center: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        """Return the standardized value of each code, for each variant in `row_slice`."""
        code_values = np.subtract(packed.ALLELE_COUNTS_BY_CODE, center[:, None], dtype=float)
        code_values[:, packed.MISSING] = self.fill_values[row_slice] - center
        return np.multiply(code_values, scale[:, None], out=code_values)

    def _decode_tile(
        self, row_slice: slice, center: np.ndarray, scale: np.ndarray, out: np.ndarray
    ) -> None:
        code_values = self._compute_code_values(row_slice, center, scale).astype(out.dtype)
        packed.decode_calls(self.encoded[row_slice].view(np.uint32), code_values, out)

    def _uses_lookup_tables(self, affine: Affine) -> bool:
        """Return whether products with `affine` can use lookup tables, and are faster with them."""
        return affine.axis == self.variant_axis and min(self.shape) >= _MIN_TABLE_LOOKUPS

    def matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        if self.variant_axis == COLUMNS == affine.axis:
            return self._filled_transpose.rmatmat(affine.transpose(), operand)
        if not self._uses_lookup_tables(affine):
            return super().matmat(affine, operand)
        return compute_affine_product(
            lambda right: packed_products.matmat(self.encoded, self.fill_values, right),
            COLUMNS,
            affine,
            operand,
        )

    def rmatmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        if self.variant_axis == COLUMNS == affine.axis:
            return self._filled_transpose.matmat(affine.transpose(), operand)
        if not self._uses_lookup_tables(affine):
            return super().rmatmat(affine, operand)
        code_values = self._compute_code_values(slice(None), *affine.to_vectors(self.shape[0]))
        right = simd.ensure_aligned(operand, operand.dtype)
        product = packed_products.rmatmat(self.encoded, code_values, right)
        return product[: self.shape[1], : operand.shape[1]]

    def compute_sum_squares(self, affine: Affine, axis: int) -> np.ndarray:
        if not (self.variant_axis == ROWS and axis == COLUMNS and self._uses_lookup_tables(affine)):
            return super().compute_sum_squares(affine, axis)
        code_values = self._compute_code_values(slice(None), *affine.to_vectors(self.shape[0]))
        return packed_products.sum_columns(self.encoded, code_values**2)[: self.shape[1]]

    def normal_matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        return self.rmatmat(affine, self.matmat(affine, operand))

    @property
    def _filled_transpose(self) -> Self:
        return self._transposed_block.fill_missing(self.fill_values)
