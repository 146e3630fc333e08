"""Products of tall matrices in the client's memory, computed in parallel on slices of rows.

BLAS threads would be simpler, but after each call they busy-wait and slow the next pass. Slices
also keep the temporary arrays small enough for the CPU cache.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

# Calls a function on each slice, possibly in parallel, and returns the results in order.
SliceMap = Callable[[Callable[[slice], Any], Sequence[slice]], Iterable[Any]]

# The slices do not depend on the number of threads, so the rounding errors do not either.
_SLICE_ROWS = 1024
# Scheduling tasks takes longer than a product with fewer multiplications than this.
_MIN_PARALLEL_MULTIPLICATIONS = 4_000_000


@dataclass(frozen=True)
class TallProducts:
    """Multiplies matrices with many rows and few columns, with `map_slices` for parallelism."""

    map_slices: SliceMap = map

    def compute_inner_products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return `left`ᵀ · `right`."""
        terms = self._run_on_slices(lambda rows: left[rows].T @ right[rows], left, right.shape[1])
        return reduce(np.add, terms)  # `np.sum` would first copy all terms into one array.

    def multiply(
        self, tall: np.ndarray, coefficients: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return `tall` · `coefficients`. `out` may consist of columns of `tall`."""
        product = np.empty((len(tall), coefficients.shape[1])) if out is None else out

        def multiply_slice(rows: slice) -> None:
            np.matmul(tall[rows], coefficients, out=product[rows])

        self._run_on_slices(multiply_slice, tall, coefficients.shape[1])
        return product

    def compute_product_norms(self, tall: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return the norm of each column of `tall` · `coefficients`."""

        def sum_squares(rows: slice) -> np.ndarray:
            product = tall[rows] @ coefficients
            return np.einsum("ij,ij->j", product, product)

        terms = self._run_on_slices(sum_squares, tall, coefficients.shape[1])
        return np.sqrt(reduce(np.add, terms))

    def project_out(self, basis: np.ndarray, block: np.ndarray) -> np.ndarray:
        """Subtract from `block` its projection on the orthonormal `basis`. Return the overlaps."""
        overlaps = self.compute_inner_products(basis, block)

        def subtract_slice(rows: slice) -> None:
            block[rows] -= basis[rows] @ overlaps

        self._run_on_slices(subtract_slice, basis, block.shape[1])
        return overlaps

    def _run_on_slices(
        self, function: Callable[[slice], Any], tall: np.ndarray, width: int
    ) -> list[Any]:
        """Return the results of `function`, which multiplies rows of `tall` by `width` columns."""
        slices = [slice(start, start + _SLICE_ROWS) for start in range(0, len(tall), _SLICE_ROWS)]
        is_parallel = len(slices) > 1 and tall.size * width >= _MIN_PARALLEL_MULTIPLICATIONS
        return list((self.map_slices if is_parallel else map)(function, slices))
