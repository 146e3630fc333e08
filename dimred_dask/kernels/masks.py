"""Masked copies without branches, which are several times faster than NumPy for random masks."""

import numpy as np

from .jit import kernel


@kernel
def copy_where(source: np.ndarray, mask: np.ndarray, out: np.ndarray) -> None:
    """Copy the entries of the matrix `source` to `out` where `mask` is true."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            replacement = source[i, j]
            original = out[i, j]
            out[i, j] = replacement if mask[i, j] else original


@kernel
def fill_where(
    values: np.ndarray, mask: np.ndarray, by_row: bool, fill_values: np.ndarray, out: np.ndarray
) -> None:
    """Copy `values` to `out`, with the row's or column's fill value where `mask` is true."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            replacement = fill_values[i] if by_row else fill_values[j]
            original = values[i, j]
            out[i, j] = replacement if mask[i, j] else original
