"""The KING-robust kinship coefficient (Manichaikul and others 2010), on bit planes.

For two samples, let D be the sum of the squared differences of their allele counts, and H the
smaller of their counts of heterozygous calls, both over the variants at which both have a call.
The coefficient is 1/2 − D/(4H), so it exceeds a cutoff c only if D < (2 − 4c)H. A partial sum is a
lower bound on D, and the heterozygous calls at all variants are an upper bound on H. Most pairs are
therefore rejected before their last variant, without any approximation.

The planes are those of `linkage.compute_bit_planes`, with a row for each sample.
"""

import numpy as np

from .bits import count_ones
from .jit import kernel
from .linkage import CALLED, HOMOZYGOUS, NEGATIVE

_CHUNK_WORDS = 96  # The number of words between two tests of the bound.
_GROUP_ROWS = 32  # One chunk of two groups of this many samples fits in the level 2 cache.


@kernel
def _sum_squared_differences(
    left: np.ndarray, right: np.ndarray, i: int, j: int, start: int, stop: int
) -> int:
    """Return D for the samples `i` and `j`, over the words from `start` to `stop`."""
    total = 0
    # An unsigned index omits Numba's check for negative indices, so that the loop vectorizes.
    for p in range(np.uint64(start), np.uint64(stop)):
        left_homozygous = left[i, HOMOZYGOUS, p]
        right_homozygous = right[j, HOMOZYGOUS, p]
        both_called = left[i, CALLED, p] & right[j, CALLED, p]
        is_opposite = left[i, NEGATIVE, p] ^ right[j, NEGATIVE, p]
        total += count_ones((left_homozygous ^ right_homozygous) & both_called)
        total += 4 * count_ones(left_homozygous & right_homozygous & is_opposite)
    return total


@kernel
def _count_shared_heterozygous(left: np.ndarray, right: np.ndarray, i: int, j: int) -> int:
    """Return H for the samples `i` and `j`."""
    left_count = right_count = 0
    for p in range(left.shape[2]):
        both_called = left[i, CALLED, p] & right[j, CALLED, p]
        left_count += count_ones(both_called & ~left[i, HOMOZYGOUS, p])
        right_count += count_ones(both_called & ~right[j, HOMOZYGOUS, p])
    return min(left_count, right_count)


@kernel
def compute_high_kinships(
    left: np.ndarray,
    right: np.ndarray,
    left_limits: np.ndarray,
    right_limits: np.ndarray,
    is_diagonal: bool,
    out: np.ndarray,
) -> None:
    """Write the coefficient of each sample of `left` with each sample of `right` to `out`.

    The entry is −inf if D reaches the limit of either sample, or if H is 0. If `is_diagonal`, both
    tiles have the same samples, and only the entries below the diagonal are computed.
    """
    word_count = left.shape[2]
    for row_start in range(0, len(left), _GROUP_ROWS):
        row_stop = min(row_start + _GROUP_ROWS, len(left))
        for column_start in range(0, len(right), _GROUP_ROWS):
            column_stop = min(column_start + _GROUP_ROWS, len(right))
            # `out` first accumulates D, which is infinite for the pairs that are not computed.
            for i in range(row_start, row_stop):
                for j in range(column_start, column_stop):
                    out[i, j] = np.inf if is_diagonal and j >= i else 0
            for start in range(0, word_count, _CHUNK_WORDS):
                stop = min(start + _CHUNK_WORDS, word_count)
                has_candidates = False
                for i in range(row_start, row_stop):
                    for j in range(column_start, column_stop):
                        if out[i, j] < min(left_limits[i], right_limits[j]):
                            out[i, j] += _sum_squared_differences(left, right, i, j, start, stop)
                            has_candidates = True
                if not has_candidates:
                    break
    for i in range(len(left)):
        for j in range(len(right)):
            is_candidate = out[i, j] < min(left_limits[i], right_limits[j])
            shared_count = _count_shared_heterozygous(left, right, i, j) if is_candidate else 0
            out[i, j] = 0.5 - out[i, j] / (4 * shared_count) if shared_count else -np.inf
