"""Products of a CSR matrix X with a thin dense matrix.

The rounding error of a float32 sum of m similar terms is up to m·ε. Each sum is therefore split
into runs of at most `RUN_LENGTH` terms, and the runs are added in float64.

The kernels process one contiguous panel of operand columns, whose width `create_width_tag` encodes.
The row stride is then a compile-time constant.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from . import simd
from .jit import kernel

CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # indptr, indices, values
RUN_LENGTH = 256  # `find_run_ends` relies on a uint8 counter that wraps around at this count.
_PREFETCH_DISTANCE = 32  # In stored entries.


def matmat(csr: CsrArrays, operand: np.ndarray) -> np.ndarray:
    """Return X · `operand`. The operand and the result have the layout of `simd.aligned_zeros`."""
    return _multiply_by_panels(_gather, csr, operand, len(csr[0]) - 1)


def rmatmat(
    csr: CsrArrays, operand: np.ndarray, column_count: int, run_ends: np.ndarray | None = None
) -> np.ndarray:
    """Return Xᵀ · `operand`, with the same layout as in `matmat`.

    For repeated products with X, pass the result of `find_run_ends` as `run_ends`.
    """
    if run_ends is None:
        run_ends = find_run_ends(csr[1], column_count)
    return _multiply_by_panels(_scatter, (*csr, run_ends), operand, column_count)


@kernel
def find_run_ends(indices: np.ndarray, column_count: int) -> np.ndarray:
    """Return the ascending offsets of the entries that complete a run of their column."""
    run_ends = np.empty(len(indices) // RUN_LENGTH, np.int64)
    run_lengths = np.zeros(column_count, np.uint8)
    run_count = 0
    for p in range(len(indices)):
        run_length = np.uint8(run_lengths[indices[p]] + 1)
        run_lengths[indices[p]] = run_length
        if run_length == 0:
            run_ends[run_count] = p
            run_count += 1
    return run_ends[:run_count]


def _multiply_by_panels(
    panel_kernel: Callable[..., None],
    arrays: tuple[np.ndarray, ...],
    operand: np.ndarray,
    row_count: int,
) -> np.ndarray:
    """Call `panel_kernel` with `arrays` and each panel of `operand`, and return the product."""
    width = operand.shape[1]
    out = simd.aligned_zeros(row_count, width, operand.dtype)
    panel_width = simd.get_max_width(operand.dtype)
    if width <= panel_width:
        panel_kernel(*arrays, operand, out, simd.create_width_tag(width))
        return out
    for panel_start in range(0, width, panel_width):
        columns = slice(panel_start, panel_start + panel_width)
        panel = simd.ensure_aligned(operand[:, columns], operand.dtype)
        out[:, columns] = _multiply_by_panels(panel_kernel, arrays, panel, row_count)
    return out


@kernel
def _gather(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    operand: np.ndarray,
    out: np.ndarray,
    width_tag: tuple[int, ...],
) -> None:
    """Write X · `operand` to `out`."""
    width = len(width_tag) * simd.WIDTH_MULTIPLE
    run_sums = np.empty(width)
    for i in range(len(indptr) - 1):
        start = indptr[i]
        stop = indptr[i + 1]
        if stop - start <= RUN_LENGTH:
            total = _sum_run(indices, values, operand, start, stop, width_tag)
        else:
            run_sums[:] = 0
            for run_start in range(start, stop, RUN_LENGTH):
                run_stop = min(run_start + RUN_LENGTH, stop)
                run = _sum_run(indices, values, operand, run_start, run_stop, width_tag)
                _add_run(run_sums, 0, run, width_tag)
            total = simd.convert(simd.load(run_sums, 0, width_tag), out)
        simd.store(out, i * width, total)


@kernel
def _scatter(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    run_ends: np.ndarray,
    operand: np.ndarray,
    out: np.ndarray,
    width_tag: tuple[int, ...],
) -> None:
    """Add Xᵀ · `operand` to `out`."""
    width = len(width_tag) * simd.WIDTH_MULTIPLE
    # Only a column with a complete run gets a row of `run_sums`.
    slots = np.full(len(out), -1, np.int32)
    run_sums = np.empty(min(len(out), len(run_ends)) * width)
    slot_count = 0
    run_index = 0
    for i in range(len(indptr) - 1):
        row = simd.load(operand, i * width, width_tag)
        stop = indptr[i + 1]
        distance = _select_prefetch_distance(stop, len(indices))
        for p in range(np.uint64(indptr[i]), np.uint64(stop)):
            simd.prefetch(out, indices[p + distance] * width, width_tag)
            offset = indices[p] * width
            total = simd.add_scaled(simd.load(out, offset, width_tag), values[p], row)
            simd.store(out, offset, total)
        while run_index < len(run_ends) and run_ends[run_index] < stop:
            column = indices[run_ends[run_index]]
            run_index += 1
            if slots[column] < 0:
                slots[column] = slot_count
                simd.store(run_sums, slot_count * width, simd.zeros(run_sums, width_tag))
                slot_count += 1
            run = simd.load(out, column * width, width_tag)
            _add_run(run_sums, slots[column] * width, run, width_tag)
            simd.store(out, column * width, simd.zeros(out, width_tag))
    for column in np.flatnonzero(slots >= 0):
        offset = column * width
        slot_offset = slots[column] * width
        _add_run(run_sums, slot_offset, simd.load(out, offset, width_tag), width_tag)
        simd.store(out, offset, simd.convert(simd.load(run_sums, slot_offset, width_tag), out))


@numba.njit(inline="always")
def _sum_run(
    indices: np.ndarray,
    values: np.ndarray,
    operand: np.ndarray,
    start: int,
    stop: int,
    width_tag: tuple[int, ...],
) -> Any:
    width = len(width_tag) * simd.WIDTH_MULTIPLE
    distance = _select_prefetch_distance(stop, len(indices))
    total = simd.zeros(operand, width_tag)
    for p in range(np.uint64(start), np.uint64(stop)):
        simd.prefetch(operand, indices[p + distance] * width, width_tag)
        total = simd.add_scaled(total, values[p], simd.load(operand, indices[p] * width, width_tag))
    return total


@numba.njit(inline="always")
def _select_prefetch_distance(stop: int, entry_count: int) -> np.uint64:
    """Return a distance that stays within `entry_count` for every entry before `stop`."""
    return np.uint64(min(_PREFETCH_DISTANCE, entry_count - int(stop)))


@numba.njit(inline="always")
def _add_run(run_sums: np.ndarray, offset: int, run: Any, width_tag: tuple[int, ...]) -> None:
    previous_sum = simd.load(run_sums, offset, width_tag)
    simd.store(run_sums, offset, simd.add(previous_sum, simd.convert(run, run_sums)))
