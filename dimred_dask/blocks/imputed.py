"""A block whose missing values are the entries of a low-rank matrix."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ..kernels.masks import copy_where
from .block import FLOAT64, MIN_PRODUCT_ROWS, ROWS, Affine, Block
from .dense import DenseBlock, LazyDenseBlock
from .statistics import Moments


class ImputedBlock(LazyDenseBlock):
    """`inner`, with each missing value replaced by ``center + scores · loadingsᵀ``.

    `scores` has a row for each sample, and `center` and `loadings` have one for each feature.
    Products and moments impute one tile at a time, so that packed genotypes stay packed.
    """

    def __init__(
        self,
        inner: Block,
        feature_axis: int,
        center: np.ndarray,
        loadings: np.ndarray,
        scores: np.ndarray,
    ) -> None:
        super().__init__(inner)
        self._feature_axis = feature_axis
        self._center = center
        self._loadings = loadings
        self._scores = scores

    @cached_property
    def values(self) -> np.ndarray:  # type: ignore[override]
        values = np.empty(self.shape, self.dtype)
        for rows, tile in self.iter_tiles(Affine(self._feature_axis), FLOAT64):
            values[rows] = tile
        return values

    def slice_rows(self, start: int, stop: int) -> Any:
        rows, columns = slice(start, stop), slice(None)
        features, samples = (rows, columns) if self._feature_axis == ROWS else (columns, rows)
        return ImputedBlock(
            self._inner.slice_rows(start, stop),
            self._feature_axis,
            self._center[features],
            self._loadings[features],
            self._scores[samples],
        )

    def iter_tiles(
        self, affine: Affine, precision: np.dtype, min_row_count: int = MIN_PRODUCT_ROWS
    ) -> Iterator[tuple[slice, np.ndarray]]:
        if affine.axis != self._feature_axis:
            yield from super().iter_tiles(affine, precision, min_row_count)
            return
        # Standardizing the factors before they are rounded keeps data with a large offset accurate.
        center, scale = affine.to_vectors(len(self._center))
        feature_factors = np.column_stack([self._center - center, self._loadings]) * scale[:, None]
        sample_factors = np.column_stack([np.ones(len(self._scores)), self._scores])
        factors = feature_factors.astype(precision), sample_factors.astype(precision)
        left, right = factors if affine.axis == ROWS else factors[::-1]
        for rows, tile in self._inner.iter_tiles(affine, precision, min_row_count):
            is_missing = self._inner.slice_rows(rows.start, rows.stop).find_missing()
            copy_where(left[rows] @ right.T, is_missing, tile)
            yield rows, tile

    def compute_moments(self, axis: int) -> Moments:
        tiles = self.iter_tiles(Affine(self._feature_axis), FLOAT64)
        moments = (DenseBlock(tile).compute_moments(axis) for _, tile in tiles)
        return Moments.concatenate(list(moments)) if axis == ROWS else sum(moments, next(moments))

    def matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        return Block.matmat(self, affine, operand)  # `DenseBlock.matmat` may use `values`.
