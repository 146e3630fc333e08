"""Kernels for C-ordered dense matrices. Sums and differences are computed in float64."""

import numpy as np

from .jit import kernel, summing_kernel

_TILE_SIZE = 32  # The side length of the tiles that keep `symmetrize` in the CPU cache.
# The tiles of `transpose`. With a power of two as the row stride, all rows compete for one set of
# the L1 cache, which holds eight lines.
_TRANSPOSE_ROWS = 8
_TRANSPOSE_COLUMNS = 256
_UNROLLED_ROWS = 4  # Column sums stay in registers across this many rows.


@kernel
def all_finite(values: np.ndarray) -> bool:
    """Return whether the vector `values` contains neither NaN nor infinity."""
    has_non_finite = False
    for i in range(len(values)):
        has_non_finite |= values[i] - values[i] != 0
    return not has_non_finite


@kernel
def compute_column_power_sums(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's sum and sum of squares, after subtracting its first value."""
    column_count = values.shape[1]
    shift = np.empty(column_count)
    sums = np.zeros(column_count)
    squares = np.zeros(column_count)
    for j in range(column_count):
        shift[j] = values[0, j]
    unrolled_row_count = len(values) // _UNROLLED_ROWS * _UNROLLED_ROWS
    for row_start in range(0, unrolled_row_count, _UNROLLED_ROWS):
        for j in range(column_count):
            total = sums[j]
            sum_squares = squares[j]
            for i in range(_UNROLLED_ROWS):
                difference = values[row_start + i, j] - shift[j]
                total += difference
                sum_squares += difference * difference
            sums[j] = total
            squares[j] = sum_squares
    for i in range(unrolled_row_count, len(values)):
        for j in range(column_count):
            difference = values[i, j] - shift[j]
            sums[j] += difference
            squares[j] += difference * difference
    return sums, squares


@summing_kernel
def compute_row_power_sums(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's sum and sum of squares, after subtracting its first value."""
    sums = np.empty(len(values))
    squares = np.empty(len(values))
    for i in range(values.shape[0]):
        shift = np.float64(values[i, 0])
        total = 0.0
        sum_squares = 0.0
        for j in range(values.shape[1]):
            difference = _subtract(values[i, j], shift)
            total += difference
            sum_squares += difference * difference
        sums[i] = total
        squares[i] = sum_squares
    return sums, squares


@kernel
def _subtract(x: float, y: float) -> float:
    # Compiled without reassociation, so that a summing kernel cannot hoist the subtraction out of
    # its sum.
    return x - y


@kernel
def standardize(
    values: np.ndarray, by_row: bool, center: np.ndarray, scale: np.ndarray, out: np.ndarray
) -> None:
    """Compute ``out = (values - center) * scale``.

    `center` and `scale` have one entry per row if `by_row` is true, and otherwise one per column.
    """
    for i in range(values.shape[0]):
        if by_row:
            row_center = center[i]
            row_scale = scale[i]
            for j in range(values.shape[1]):
                out[i, j] = (values[i, j] - row_center) * row_scale
        else:
            for j in range(values.shape[1]):
                out[i, j] = (values[i, j] - center[j]) * scale[j]


@kernel
def subtract_outer(values: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Subtract the outer product of `left` and `right` from `values` in place."""
    for i in range(values.shape[0]):
        factor = left[i]
        for j in range(values.shape[1]):
            values[i, j] -= factor * right[j]


@kernel
def transpose(values: np.ndarray, out: np.ndarray) -> None:
    """Write the transpose of `values` to `out`."""
    row_count, column_count = values.shape
    tiled_row_count = row_count // _TRANSPOSE_ROWS * _TRANSPOSE_ROWS
    for column_start in range(0, column_count, _TRANSPOSE_COLUMNS):
        column_stop = min(column_start + _TRANSPOSE_COLUMNS, column_count)
        for row_start in range(0, tiled_row_count, _TRANSPOSE_ROWS):
            for j in range(np.uint64(column_start), np.uint64(column_stop)):
                for row_offset in range(_TRANSPOSE_ROWS):
                    i = np.uint64(row_start + row_offset)
                    out[j, i] = values[i, j]
        for row in range(tiled_row_count, row_count):
            for j in range(np.uint64(column_start), np.uint64(column_stop)):
                out[j, row] = values[row, j]


@kernel
def symmetrize(gram: np.ndarray) -> None:
    """Replace the off-diagonal entries (i, j) and (j, i) of `gram` by their sum, in place."""
    size = len(gram)
    for row_start in range(0, size, _TILE_SIZE):
        for column_start in range(row_start, size, _TILE_SIZE):
            for i in range(row_start, min(row_start + _TILE_SIZE, size)):
                for j in range(max(column_start, i + 1), min(column_start + _TILE_SIZE, size)):
                    gram[i, j] = gram[j, i] = gram[i, j] + gram[j, i]
