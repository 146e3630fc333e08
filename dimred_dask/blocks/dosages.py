"""Blocks of imputed genotype dosages, at 16 bits per call as in PLINK 2."""

from typing import Self

import numpy as np

from ..kernels import dosages
from .genotypes import GenotypeBlock


class DosageBlock(GenotypeBlock):
    """Genotype dosages from 0 to 2, in 16-bit fixed point."""

    bytes_per_call = 2

    @classmethod
    def from_allele_counts(cls, allele_counts: np.ndarray, variant_axis: int) -> Self:
        encoded = np.empty(allele_counts.shape, np.uint16)
        dosages.encode_dosages(np.ascontiguousarray(allele_counts, np.float32), encoded)
        return cls(encoded, allele_counts.shape[1], variant_axis)

    def to_allele_counts(self) -> np.ndarray:
        allele_counts = self.encoded * np.float32(1 / dosages.ONE)
        allele_counts[self.encoded == dosages.MISSING] = -1
        return allele_counts

    def compute_row_sums(self) -> np.ndarray:
        return dosages.compute_row_sums(self.encoded)

    def swap_alleles(self, variant_mask: np.ndarray) -> Self:
        is_swapped = np.expand_dims(variant_mask, 1 - self.variant_axis) & (
            self.encoded != dosages.MISSING
        )
        encoded = np.where(is_swapped, 2 * dosages.ONE - self.encoded, self.encoded)
        return self._with_encoded(encoded, self.shape[1], None)

    def _transpose_encoded(self) -> np.ndarray:
        return np.ascontiguousarray(self.encoded.T)

    def find_missing(self) -> np.ndarray:
        return self.encoded == dosages.MISSING

    def matmat_observed(self, axis: int, operand: np.ndarray) -> np.ndarray:
        return self._multiply_indicator(axis, operand)

    def _decode_tile(
        self, row_slice: slice, center: np.ndarray, scale: np.ndarray, out: np.ndarray
    ) -> None:
        dosages.decode_dosages(
            self.encoded[row_slice], self.fill_values[row_slice], center, scale, out
        )
