"""Blocks that store every value."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ..kernels import dense, hashing, sparse
from .block import COLUMNS, ROWS, Affine, Block
from .statistics import Moments, Totals


class DenseBlock(Block):
    """A block backed by a C-ordered array."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = np.ascontiguousarray(values)
        self.shape = values.shape[0], values.shape[1]

    def to_arrays(self) -> tuple[np.ndarray, ...]:
        return (self.values,)

    @classmethod
    def from_arrays(cls, shape: tuple[int, int], arrays: Sequence[np.ndarray]) -> Self:
        return cls(arrays[0])

    @classmethod
    def concatenate(cls, blocks: Sequence[Self], axis: int) -> Self:
        return cls(np.concatenate([block.values for block in blocks], axis))

    def with_values(self, values: np.ndarray) -> Self:
        return type(self)(values)

    def locate_value(self, offset: int) -> tuple[int, int]:
        return divmod(offset, self.shape[1])

    def count_row_entries(self) -> np.ndarray:
        return np.full(self.shape[0], self.shape[1])

    def slice_rows(self, start: int, stop: int) -> Self:
        return self.with_values(self.values[start:stop])

    def transpose(self) -> Self:
        out = np.empty(self.shape[::-1], self.dtype)
        dense.transpose(self.values, out)
        return self.with_values(out)

    def take(self, axis: int, mask: np.ndarray) -> Self:
        return self.with_values(self.values.take(np.flatnonzero(mask), axis))

    def reindex_columns(self, column_indices: np.ndarray, fill_values: np.ndarray) -> Self:
        source_indices = np.full(len(fill_values), -1)
        source_indices[column_indices[column_indices >= 0]] = np.flatnonzero(column_indices >= 0)
        values = self.values.take(source_indices, COLUMNS)
        values[:, source_indices < 0] = fill_values[source_indices < 0]
        return self.with_values(values)

    def hash_rows(self, column_indices: np.ndarray) -> np.ndarray:
        return hashing.hash_dense_rows(self.values, hashing.compute_salts(column_indices))

    def scale(self, axis: int, factors: np.ndarray) -> Self:
        out = np.empty_like(self.values)
        dense.standardize(self.values, axis == ROWS, np.zeros(len(factors)), factors, out)
        return self.with_values(out)

    def clip(self, axis: int, low: np.ndarray, high: np.ndarray) -> Self:
        low = np.expand_dims(low, 1 - axis)
        high = np.expand_dims(high, 1 - axis)
        values = np.minimum(self.values, high)
        np.maximum(values, low, out=values)
        values -= np.clip(0, low, high)
        return self.with_values(values.astype(self.dtype, copy=False))

    def compute_totals(self, axis: int) -> Totals:
        if axis == COLUMNS:
            columns = (
                self.values.sum(0, np.float64),
                (self.values != 0).sum(0),
                (self.values < 0).sum(0),
            )
            return Totals(np.column_stack(columns))
        indptr = np.arange(self.shape[0] + 1, dtype=np.uint32) * np.uint32(self.shape[1])
        return Totals(sparse.compute_row_totals(indptr, self.values.ravel()))

    def compute_moments(self, axis: int) -> Moments:
        # Subtracting the first value before summing avoids cancellation, and gives a variance of
        # exactly 0 for a constant feature.
        if axis == COLUMNS:
            shift = self.values[0]
            sums = dense.compute_column_power_sums(self.values)
        else:
            shift = self.values[:, 0]
            sums = dense.compute_row_power_sums(self.values)
        return Moments.from_power_sums(shift, self.shape[1 - axis], *sums)

    def compute_column_max_abs(self) -> np.ndarray:
        return np.maximum(self.values.max(0), -self.values.min(0))

    def matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        if affine.center is None and affine.scale is None and operand.dtype == self.dtype:
            return self.values @ operand
        return super().matmat(affine, operand)

    def to_dense(self) -> np.ndarray:
        return self.values


class LazyDenseBlock(DenseBlock):
    """The base class of blocks that compute their `values` from the block `inner` on demand."""

    def __init__(self, inner: Block) -> None:
        self._inner = inner
        self.shape = inner.shape

    @property
    def dtype(self) -> np.dtype:
        return self._inner.dtype

    @classmethod
    def concatenate(cls, blocks: Sequence[Any], axis: int) -> Any:
        return DenseBlock.concatenate(blocks, axis)

    def with_values(self, values: np.ndarray) -> Any:
        return DenseBlock(values)
