"""A sparse block minus a low-rank matrix, such as the residuals of a regression.

Products, moments and sums of squares keep the block sparse, as in (X − LR)·W = X·W − L(R·W). All
other operations densify it.
"""

from functools import cached_property
from typing import Any

import numpy as np

from ..kernels import lapack
from .block import COLUMNS, FLOAT64, ROWS, Affine, Block
from .dense import LazyDenseBlock
from .statistics import Moments


class LowRankCorrectedBlock(LazyDenseBlock):
    """The matrix ``inner - left @ right``, which is materialized only on demand."""

    def __init__(self, inner: Block, left: np.ndarray, right: np.ndarray) -> None:
        super().__init__(inner)
        self._left = left
        self._right = right

    @cached_property
    def values(self) -> np.ndarray:  # type: ignore[override]
        values = self._left.astype(self.dtype) @ self._right.astype(self.dtype)
        return np.subtract(self._inner.to_dense(), values, out=values)

    def slice_rows(self, start: int, stop: int) -> Any:
        return LowRankCorrectedBlock(
            self._inner.slice_rows(start, stop), self._left[start:stop], self._right
        )

    def _scale_factors(self, affine: Affine) -> tuple[np.ndarray, np.ndarray]:
        """Return the low-rank factors with the scale of `affine` applied."""
        if affine.scale is None:
            return self._left, self._right
        if affine.axis == ROWS:
            return self._left * affine.scale[:, None], self._right
        return self._left, self._right * affine.scale

    def compute_moments(self, axis: int) -> Moments:
        inner = self._inner
        inner_moments = inner.compute_moments(axis)
        summed_factor, other_factor = (
            (self._left, self._right) if axis == COLUMNS else (self._right.T, self._left.T)
        )
        mean = summed_factor.mean(0)
        centered = summed_factor - mean
        product = inner.rmatmat if axis == COLUMNS else inner.matmat
        cross_products = product(Affine(axis), centered).T
        correction = np.sum(
            other_factor * (centered.T @ centered @ other_factor - 2 * cross_products), axis=0
        )
        return Moments(
            inner_moments.count,
            inner_moments.mean - mean @ other_factor,
            np.maximum(inner_moments.sum_squared_deviations + correction, 0),
        )

    def compute_sum_squares(self, affine: Affine, axis: int) -> np.ndarray:
        left, right = self._scale_factors(affine)
        axis_factor, summed_factor = (left, right.T) if axis == ROWS else (right.T, left)
        product = self._inner.matmat if axis == ROWS else self._inner.rmatmat
        correction = np.vecdot(
            axis_factor,
            axis_factor @ (summed_factor.T @ summed_factor) - 2 * product(affine, summed_factor),
        )
        return np.maximum(self._inner.compute_sum_squares(affine, axis) + correction, 0)

    def matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        left, right = self._scale_factors(affine)
        product = self._inner.matmat(affine, operand)
        return (product - left @ (right @ operand)).astype(operand.dtype)

    def rmatmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        left, right = self._scale_factors(affine)
        product = self._inner.rmatmat(affine, operand)
        return (product - right.T @ (left.T @ operand)).astype(operand.dtype)

    def normal_matmat(self, affine: Affine, operand: np.ndarray) -> np.ndarray:
        return self.rmatmat(affine, self.matmat(affine, operand))

    def add_gram(self, affine: Affine, precision: np.dtype, gram: np.ndarray) -> np.dtype:
        # (B − LR)ᵀ(B − LR) = BᵀB + UR + RᵀUᵀ, where U = RᵀLᵀL/2 − BᵀL.
        left, right = self._scale_factors(affine)
        self._inner.add_gram(affine, FLOAT64, gram)
        u = right.T @ (left.T @ left) / 2 - self._inner.rmatmat(affine, left)
        lapack.add_symmetric_products(gram, np.ascontiguousarray(u.T), np.ascontiguousarray(right))
        return FLOAT64
