"""Statistics that detect raw counts."""

import numpy as np

from .jit import summing_kernel


@summing_kernel
def summarize_integers(values: np.ndarray) -> tuple[int, int, float]:
    """Return the numbers of invalid and of non-zero `values`, and their sum.

    A value is invalid unless it is a non-negative integer.
    """
    invalid_count = 0
    nonzero_count = 0
    total = 0.0
    for index in range(len(values)):
        value = values[index]
        invalid_count += np.abs(np.rint(value)) != value
        nonzero_count += value != 0
        total += value
    return invalid_count, nonzero_count, total
