"""Sums of the squared standardized values of a CSR matrix, which stays sparse."""

import numpy as np

from .jit import summing_kernel


@summing_kernel
def sum_stored_terms(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    sum_count: int,
    by_row: bool,
    center: np.ndarray,
    scale: np.ndarray,
) -> np.ndarray:
    """Return the sum of ((x − c)² − c²) · s² over the stored values x of each row or column.

    The entries c of `center` and s of `scale` belong to the other axis.
    """
    sums = np.zeros(sum_count)
    for row in range(len(indptr) - 1):
        total = 0.0
        for offset in range(indptr[row], indptr[row + 1]):
            value = np.float64(values[offset])
            column = indices[offset]
            if by_row:
                total += value * (value - 2 * center[column]) * scale[column] ** 2
            else:
                sums[column] += value * (value - 2 * center[row]) * scale[row] ** 2
        if by_row:
            sums[row] = total
    return sums
