"""Dense blocks in which some values are missing."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from ..kernels import dense
from ..kernels.masks import fill_where
from .block import COLUMNS, MAX_SPARSE_MISSING_FRACTION, ROWS, Block
from .dense import DenseBlock
from .statistics import Moments, ObservedMoments, Totals


class MaskedBlock(DenseBlock):
    """A dense block with the mask `is_missing`, which every transform preserves.

    Until `fill_missing` is called, a missing value is stored as 0, so that it adds nothing to a
    total, and the moments of the features are those after mean imputation.
    """

    def __init__(
        self, values: np.ndarray, is_missing: np.ndarray, feature_axis: int, is_filled: bool = False
    ) -> None:
        super().__init__(values)
        self._is_missing = np.ascontiguousarray(is_missing)
        self._feature_axis = feature_axis
        self._is_filled = is_filled

    @classmethod
    def from_nan(cls, values: np.ndarray, feature_axis: int) -> Self:
        """Return a block in which each NaN of `values` is missing. `values` is not modified."""
        block = cls(values, np.isnan(values), feature_axis)
        return block.with_values(block._fill(np.zeros(values.shape[feature_axis])))

    def to_arrays(self) -> tuple[np.ndarray, ...]:
        return self.values, self._is_missing, np.array([self._feature_axis, self._is_filled])

    @classmethod
    def from_arrays(cls, shape: tuple[int, int], arrays: Sequence[np.ndarray]) -> Self:
        values, is_missing, (feature_axis, is_filled) = arrays
        return cls(values, is_missing, int(feature_axis), bool(is_filled))

    @classmethod
    def concatenate(cls, blocks: Sequence[Block], axis: int) -> Any:
        """Concatenate dense `blocks`, of which at least one is a `MaskedBlock`."""
        template = next(block for block in blocks if isinstance(block, MaskedBlock))
        return template._with_arrays(
            np.concatenate([block.values for block in blocks], axis),
            np.concatenate([block.find_missing() for block in blocks], axis),
        )

    def _with_arrays(self, values: np.ndarray, is_missing: np.ndarray) -> Self:
        return type(self)(values, is_missing, self._feature_axis, self._is_filled)

    def with_values(self, values: np.ndarray) -> Self:
        return self._with_arrays(values, self._is_missing)

    def slice_rows(self, start: int, stop: int) -> Self:
        return self._with_arrays(self.values[start:stop], self._is_missing[start:stop])

    def transpose(self) -> Self:
        values = DenseBlock(self.values).transpose().values
        return type(self)(values, self._is_missing.T, 1 - self._feature_axis, self._is_filled)

    def take(self, axis: int, mask: np.ndarray) -> Self:
        return self._with_arrays(
            self.values.compress(mask, axis), self._is_missing.compress(mask, axis)
        )

    def reindex_columns(self, column_indices: np.ndarray, fill_values: np.ndarray) -> Self:
        values = DenseBlock(self.values).reindex_columns(column_indices, fill_values)
        is_missing = DenseBlock(self._is_missing).reindex_columns(
            column_indices, np.zeros(len(fill_values), bool)
        )
        return self._with_arrays(values.values, is_missing.values)

    def find_missing(self) -> np.ndarray:
        return self._is_missing

    def to_allele_counts(self) -> np.ndarray:
        return np.where(self._is_missing, -1, self.values)

    def count_missing(self, axis: int) -> Totals:
        counts = self._is_missing.sum(1 - axis, np.float64)
        return Totals.from_missing_counts(counts, self.shape[1 - axis])

    def matmat_observed(self, axis: int, operand: np.ndarray) -> np.ndarray:
        if np.count_nonzero(self._is_missing) > MAX_SPARSE_MISSING_FRACTION * self.values.size:
            return self._multiply_indicator(axis, operand)
        indicator = csr_array(self._is_missing, dtype=np.float64)
        missing_terms = (indicator if axis == ROWS else indicator.T) @ operand
        return np.subtract(operand.sum(0, np.float64), missing_terms, out=missing_terms)

    def fill_missing(self, fill_values: np.ndarray) -> Self:
        return type(self)(self._fill(fill_values), self._is_missing, self._feature_axis, True)

    def _fill(self, fill_values: np.ndarray) -> np.ndarray:
        filled = np.empty_like(self.values)
        by_row = self._feature_axis == ROWS
        fill_where(self.values, self._is_missing, by_row, fill_values.astype(self.dtype), filled)
        return filled

    def compute_moments(self, axis: int) -> Moments:
        if self._is_filled or axis != self._feature_axis:
            return super().compute_moments(axis)
        # The power sums are shifted by each feature's first value. Filling with the first observed
        # value therefore makes the missing values contribute exactly 0.
        first_indices = self._is_missing.argmin(1 - axis, keepdims=True)
        shift = np.take_along_axis(self.values, first_indices, 1 - axis).ravel()
        sum_powers = (
            dense.compute_row_power_sums if axis == ROWS else dense.compute_column_power_sums
        )
        count = self.shape[1 - axis]
        observed_counts = count - self.count_missing(axis).sum
        divisors: Any = np.maximum(observed_counts, 1)
        moments = Moments.from_power_sums(shift, divisors, *sum_powers(self._fill(shift)))
        if axis == COLUMNS:  # Other blocks have further samples of these features.
            return ObservedMoments(
                count, moments.mean, moments.sum_squared_deviations, observed_counts
            )
        return Moments(count, moments.mean, moments.sum_squared_deviations)
