"""A block whose samples have weights.

In every product, a sample is first centered and scaled, and then multiplied by the square root of
its weight. The moments are weighted too, and their count is the sum of the weights. A reduction
over such blocks therefore computes its weighted result, for any encoding of the inner block.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from .block import COLUMNS, FLOAT64, MIN_PRODUCT_ROWS, ROWS, Affine, Block
from .corrected import LowRankCorrectedBlock
from .dense import DenseBlock
from .indexed_block import IndexedBlock
from .sparse import DENSE_TILE_MIN_DENSITY, SparseBlock
from .statistics import Moments, Totals

# A sum of squared deviations below this fraction of the sum of squares has lost significant digits.
_CANCELLATION_RATIO = 1e-4


def apply_weights(sample_weights: np.ndarray | None, indexed_block: IndexedBlock) -> IndexedBlock:
    """Return `indexed_block` with `sample_weights`, which have one entry per source sample."""
    if sample_weights is None:
        return indexed_block
    weights = sample_weights[indexed_block.samples]
    return indexed_block.with_block(
        WeightedBlock(indexed_block.block, indexed_block.sample_axis, weights)
    )


class WeightedBlock(DenseBlock):
    """The block `inner`, with `weights` along `sample_axis`. It is only an input to reductions."""

    def __init__(self, inner: Block, sample_axis: int, weights: np.ndarray) -> None:
        self._inner = inner
        self._sample_axis = sample_axis
        self._weights = weights
        self._root_weights = np.sqrt(weights)
        self.shape = inner.shape

    @cached_property
    def _scaled_block(self) -> Block:
        return self._inner.astype(FLOAT64).scale(self._sample_axis, self._root_weights)

    @property
    def values(self) -> np.ndarray:  # type: ignore[override]
        return self._scaled_block.to_dense()

    @property
    def dtype(self) -> np.dtype:
        return self._inner.dtype

    @property
    def _is_sparse(self) -> bool:
        max_nnz = DENSE_TILE_MIN_DENSITY * self.shape[0] * self.shape[1]
        return isinstance(self._inner, SparseBlock) and len(self._inner.indices) <= max_nnz

    def compute_totals(self, axis: int) -> Totals:
        return self._scaled_block.compute_totals(axis)

    def compute_column_max_abs(self) -> np.ndarray:
        return self._scaled_block.compute_column_max_abs()

    def compute_moments(self, axis: int) -> Moments:
        assert axis != self._sample_axis, "Only the moments of features are weighted."
        if not self._is_sparse:
            return self._compute_tile_moments(self._inner)
        inner = self._inner
        assert isinstance(inner, SparseBlock)
        by_feature = inner.astype(FLOAT64).to_scipy()
        by_feature = by_feature if axis == ROWS else by_feature.T
        with np.errstate(over="ignore"):
            squares = by_feature.power(2) @ self._weights
        moments = Moments.from_power_sums(
            0.0, self._weights.sum(), by_feature @ self._weights, squares
        )
        is_inaccurate = moments.sum_squared_deviations < _CANCELLATION_RATIO * squares
        if is_inaccurate.any():
            recomputed = self._compute_tile_moments(inner.take(axis, is_inaccurate))
            moments.mean[is_inaccurate] = recomputed.mean
            moments.sum_squared_deviations[is_inaccurate] = recomputed.sum_squared_deviations
        return moments

    def _compute_tile_moments(self, block: Block) -> Moments:
        # Subtracting the values of one sample avoids cancellation, and gives a variance of exactly
        # 0 for a constant feature.
        weights = self._weights
        reference = int(weights.argmax())
        feature_axis = 1 - self._sample_axis
        shift, sums, squares = np.zeros((3, block.shape[feature_axis]))
        if feature_axis == COLUMNS:
            shift[:] = block.slice_rows(reference, reference + 1).to_dense()[0]
        with np.errstate(over="ignore", invalid="ignore"):
            for rows, tile in block.iter_tiles(Affine(feature_axis), FLOAT64, min_row_count=1):
                if feature_axis == COLUMNS:
                    tile -= shift
                    sums += weights[rows] @ tile
                    squares += weights[rows] @ np.square(tile, out=tile)
                else:
                    shift[rows] = tile[:, reference]
                    tile -= shift[rows, None]
                    sums[rows] = tile @ weights
                    squares[rows] = np.square(tile, out=tile) @ weights
        return Moments.from_power_sums(shift, weights.sum(), sums, squares)

    def compute_sum_squares(self, affine: Affine, axis: int) -> np.ndarray:
        if axis != self._sample_axis:
            return super().compute_sum_squares(affine, axis)
        return self._weights * self._inner.compute_sum_squares(affine, axis)

    def iter_tiles(
        self, affine: Affine, precision: np.dtype, min_row_count: int = MIN_PRODUCT_ROWS
    ) -> Iterator[tuple[slice, np.ndarray]]:
        factors = self._root_weights.astype(precision)
        for rows, tile in self._inner.iter_tiles(affine, precision, min_row_count):
            tile *= factors[rows, None] if self._sample_axis == ROWS else factors
            yield rows, tile

    def _scale_samples(self, array: np.ndarray) -> np.ndarray:
        """Multiply each row of `array` by the square root of its sample's weight."""
        return array * self._root_weights.astype(array.dtype)[:, None]

    def matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        if self._sample_axis == ROWS:
            return self._scale_samples(self._inner.matmat(affine, operand))
        return self._inner.matmat(affine, self._scale_samples(operand))

    def rmatmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        if self._sample_axis == ROWS:
            return self._inner.rmatmat(affine, self._scale_samples(operand))
        return self._scale_samples(self._inner.rmatmat(affine, operand))

    def normal_matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        if self._sample_axis == ROWS:
            return self.rmatmat(affine, self.matmat(affine, operand))
        return self._scale_samples(self._inner.normal_matmat(affine, self._scale_samples(operand)))

    def add_gram(self, affine: Affine, precision: np.dtype, gram: np.ndarray) -> np.dtype:
        if not self._is_sparse:
            return super().add_gram(affine, precision, gram)
        block = self._scaled_block
        if affine.center is not None:  # The weighted center is a rank-one correction.
            left, right = self._root_weights, affine.center
            if self._sample_axis == COLUMNS:
                left, right = right, left
            block = LowRankCorrectedBlock(block, left[:, None], right[None])
        return block.add_gram(Affine(affine.axis, None, affine.scale), precision, gram)
