"""The residuals of a sparse block under a design with many levels."""

from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np

from ..blocks import ROWS, Affine, Block, Moments
from ..blocks.block import FLOAT64, compute_tile_row_count
from ..blocks.corrected import LowRankCorrectedBlock
from ..blocks.dense import DenseBlock

# The minimum is small, because a row of a feature-major block may span a million samples.
_MIN_TILE_ROWS = 4


class GroupCorrectedBlock(LowRankCorrectedBlock):
    """`inner − left · right`, where one factor, the design, is a SciPy sparse array.

    Products never expand it. Moments, sums of squares and Gram matrices expand one tile at a time,
    because their closed forms would need dense arrays with an entry for each sample and level.
    """

    @cached_property
    def values(self) -> np.ndarray:  # type: ignore[override]
        residuals = np.empty(self.shape, self.dtype)
        # Process slices of rows, to avoid a float64 array of fitted values as large as the block.
        row_count = compute_tile_row_count(self.shape, FLOAT64, _MIN_TILE_ROWS)
        for start in range(0, self.shape[0], row_count):
            stop = start + row_count
            fitted = self._left[start:stop] @ self._right
            np.subtract(
                self._inner.slice_rows(start, stop).to_dense(), fitted, out=residuals[start:stop]
            )
        return residuals

    def slice_rows(self, start: int, stop: int) -> Any:
        return type(self)(self._inner.slice_rows(start, stop), self._left[start:stop], self._right)

    def compute_moments(self, axis: int) -> Moments:
        tiles = self.iter_tiles(Affine(axis), FLOAT64, _MIN_TILE_ROWS)
        tile_moments = (DenseBlock(tile).compute_moments(axis) for _, tile in tiles)
        return (
            Moments.concatenate(list(tile_moments)) if axis == ROWS else reduce(add, tile_moments)
        )

    def compute_sum_squares(self, affine: Affine, axis: int) -> np.ndarray:
        return Block.compute_sum_squares(self, affine, axis)

    def matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        row_scale, column_scale = _split_scale(affine)
        correction = row_scale * (self._left @ (self._right @ (column_scale * operand)))
        return (self._inner.matmat(affine, operand) - correction).astype(operand.dtype)

    def rmatmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        row_scale, column_scale = _split_scale(affine)
        correction = column_scale * (self._right.T @ (self._left.T @ (row_scale * operand)))
        return (self._inner.rmatmat(affine, operand) - correction).astype(operand.dtype)

    def add_gram(self, affine: Affine, precision: np.dtype, gram: np.ndarray) -> np.dtype:
        return Block.add_gram(self, affine, precision, gram)


def _split_scale(affine: Affine) -> tuple[np.ndarray | float, np.ndarray | float]:
    """Return the factors of the rows and of the columns, each as a column vector or 1."""
    scale = 1.0 if affine.scale is None else affine.scale[:, None]
    return (scale, 1.0) if affine.axis == ROWS else (1.0, scale)
