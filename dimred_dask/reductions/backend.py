"""The device on which reductions allocate their states and multiply their blocks."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from ..blocks import Block
from ..kernels import dense, lapack, simd


class Backend(Protocol):
    """The operations that a linear-algebra reduction needs besides the products of a `Block`.

    A backend is pickled with its reduction. Arrays are in its own memory unless stated otherwise.
    """

    def allocate_zeros(self, shape: tuple[int, ...], order: Literal["C", "F"] = "C") -> np.ndarray:
        """Return a float64 array of zeros."""

    def prepare_operand(self, operand: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Return the host matrix `operand` in the layout for products.

        The result may be padded with columns of zeros.
        """

    def to_device(self, block: Block) -> Block:
        """Return a block whose products run on the device. No other call transfers input data."""

    def to_host(self, array: np.ndarray) -> np.ndarray:
        """Return `array` as a NumPy array."""

    def symmetrize(self, matrix: np.ndarray) -> None:
        """Set entries (i, j) and (j, i) of `matrix` to their sum, for i ≠ j."""

    def add_symmetric_outer(self, matrix: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        """Add left·rightᵀ + right·leftᵀ to a `matrix` that `symmetrize` will complete."""

    def merge_r_factors(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the R factor of two stacked R factors, which are not modified."""

    def orthonormalize(self, matrix: np.ndarray) -> np.ndarray:
        """Return an orthonormal basis of the columns of `matrix`.

        `matrix` must be Fortran-ordered, and is overwritten.
        """


@dataclass(frozen=True)
class CpuBackend:
    """Host memory, with the Numba and LAPACK kernels that release the GIL."""

    def allocate_zeros(self, shape: tuple[int, ...], order: Literal["C", "F"] = "C") -> np.ndarray:
        return np.zeros(shape, order=order)

    def prepare_operand(self, operand: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return simd.ensure_aligned(operand, dtype)

    def to_device(self, block: Block) -> Block:
        return block

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def symmetrize(self, matrix: np.ndarray) -> None:
        dense.symmetrize(matrix)

    def add_symmetric_outer(self, matrix: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        lapack.add_symmetric_outer(matrix, left, right)

    def merge_r_factors(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        merged = left.copy(order="F")
        lapack.update_r_factor(merged, right.copy(order="F"), triangular=True)
        return merged

    def orthonormalize(self, matrix: np.ndarray) -> np.ndarray:
        return lapack.compute_orthonormal_basis(matrix)
