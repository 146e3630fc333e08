"""Solves and inverts many small positive definite systems, with one system in each SIMD lane.

LAPACK takes one call for each system, which takes two to seven times as long for these sizes.
"""

import numpy as np

from .jit import kernel

_LANE_COUNT = 32


@kernel
def solve_and_invert(
    triangles: np.ndarray,
    ridge: np.ndarray,
    right_hand_sides: np.ndarray,
    solutions: np.ndarray,
    inverses: np.ndarray,
) -> None:
    """For each A = triangle + diag(`ridge`), write A⁻¹b to `solutions` and A⁻¹ to `inverses`.

    The matrices have the layout of `kernels.triangles`. The method is the sweep operator
    (Goodnight 1979), on the triangle of A with b as a further row.
    """
    system_count, entry_count = triangles.shape
    size = len(ridge)
    # The lanes beyond the last system keep earlier values, and their results are discarded.
    work = np.ones((entry_count + size + 1, _LANE_COUNT))
    column = np.empty((size + 1, _LANE_COUNT))
    scaled_column = np.empty((size + 1, _LANE_COUNT))
    for start in range(0, system_count, _LANE_COUNT):
        lane_count = min(_LANE_COUNT, system_count - start)
        for lane in range(lane_count):
            for entry in range(entry_count):
                work[entry, lane] = triangles[start + lane, entry]
            for i in range(size):
                work[_get_offset(i, i), lane] += ridge[i]
                work[entry_count + i, lane] = right_hand_sides[start + lane, i]
        for pivot in range(size):
            _sweep_pivot(work, pivot, column, scaled_column)
        for lane in range(lane_count):
            for entry in range(entry_count):
                inverses[start + lane, entry] = -work[entry, lane]
            for i in range(size):
                solutions[start + lane, i] = work[entry_count + i, lane]


@kernel
def convert_to_second_moments(
    inverses: np.ndarray, variance: float, means: np.ndarray, grams: np.ndarray
) -> np.ndarray:
    """Replace each triangle of `inverses` by M = `variance` · inverse + mmᵀ, with m from `means`.

    Return the trace of the product of each M with its triangle of `grams`.
    """
    traces = np.empty(len(means))
    for system in range(len(means)):
        trace = 0.0
        entry = 0
        for i in range(means.shape[1]):
            for j in range(i + 1):
                moment = variance * inverses[system, entry] + means[system, i] * means[system, j]
                inverses[system, entry] = moment
                trace += (1 if i == j else 2) * moment * grams[system, entry]
                entry += 1
        traces[system] = trace
    return traces


@kernel
def _get_offset(row: int, column: int) -> int:
    high = max(row, column)
    return high * (high + 1) // 2 + min(row, column)


@kernel
def _sweep_pivot(
    work: np.ndarray, pivot: int, column: np.ndarray, scaled_column: np.ndarray
) -> None:
    """Sweep the triangles in `work` on `pivot`. The other two arrays are buffers."""
    lane_count = work.shape[1]
    diagonal = _get_offset(pivot, pivot)
    for lane in range(lane_count):
        scaled_column[pivot, lane] = -1 / work[diagonal, lane]
    for i in range(len(column)):
        offset = _get_offset(i, pivot)
        if i != pivot:
            for lane in range(lane_count):
                column[i, lane] = work[offset, lane]
                scaled_column[i, lane] = -work[offset, lane] * scaled_column[pivot, lane]
    offset = 0
    for i in range(len(column)):
        for j in range(i + 1):
            if i == pivot or j == pivot:
                for lane in range(lane_count):
                    work[offset, lane] = scaled_column[i + j - pivot, lane]
            else:
                for lane in range(lane_count):
                    work[offset, lane] -= column[i, lane] * scaled_column[j, lane]
            offset += 1
