"""A sparse block whose samples are centered implicitly."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ..blocks import ROWS, SparseBlock
from ..blocks.corrected import LowRankCorrectedBlock


class SampleCenteredBlock(LowRankCorrectedBlock):
    """A sparse block minus one constant per sample, as the rank-one product `left · right`.

    Unlike its base class, it stays sparse when it is subset, transposed or cached.
    """

    @classmethod
    def from_means(cls, inner: SparseBlock, sample_axis: int, means: np.ndarray) -> Self:
        """Return `inner` minus `means`, which has an entry for each index of `sample_axis`."""
        ones = np.ones(inner.shape[1 - sample_axis])
        left, right = (means, ones) if sample_axis == ROWS else (ones, means)
        return cls(inner, left[:, None], right[None])

    def to_arrays(self) -> tuple[np.ndarray, ...]:
        return self._left, self._right, *self._inner.to_arrays()

    @classmethod
    def from_arrays(cls, shape: tuple[int, int], arrays: Sequence[np.ndarray]) -> Self:
        left, right, *inner_arrays = arrays
        return cls(SparseBlock.from_arrays(shape, inner_arrays), left, right)

    @classmethod
    def concatenate(cls, blocks: Sequence[Any], axis: int) -> Self:
        inner = SparseBlock.concatenate([block._inner for block in blocks], axis)
        # The blocks share the factor of the other axis.
        left_blocks, right_blocks = (blocks, blocks[:1]) if axis == ROWS else (blocks[:1], blocks)
        left = np.vstack([block._left for block in left_blocks])
        return cls(inner, left, np.hstack([block._right for block in right_blocks]))

    def count_row_entries(self) -> np.ndarray:
        return self._inner.count_row_entries()

    def slice_rows(self, start: int, stop: int) -> Self:
        return type(self)(self._inner.slice_rows(start, stop), self._left[start:stop], self._right)

    def transpose(self) -> Self:
        return type(self)(self._inner.transpose(), self._right.T, self._left.T)

    def take(self, axis: int, mask: np.ndarray) -> Self:
        inner = self._inner.take(axis, mask)
        if axis == ROWS:
            return type(self)(inner, self._left[mask], self._right)
        return type(self)(inner, self._left, self._right[:, mask])

    def astype(self, dtype: np.dtype) -> Self:
        return type(self)(self._inner.astype(dtype), self._left, self._right)
