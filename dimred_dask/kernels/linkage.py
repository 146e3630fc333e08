"""Greedy LD pruning on bit planes.

Each variant has three bit planes: whether a call is homozygous, whether it is the homozygote with
no counted allele, and whether it is non-missing. With x = allele count − 1, every sum in a
correlation is then a population count.
"""

import numpy as np

from .bits import count_ones
from .jit import kernel
from .packed import LOW_BITS

HOMOZYGOUS, NEGATIVE, CALLED = range(3)
CALL_COUNT, SUM, SUM_SQUARES = range(3)  # The columns of `sums`.


@kernel
def compute_bit_planes(
    words: np.ndarray, valid_mask: np.ndarray, planes: np.ndarray, sums: np.ndarray
) -> None:
    """Fill `planes` and `sums` from the packed calls `words`.

    `valid_mask` is a packed row that is 0 only in the padding. Two words of calls yield one word
    of each plane.
    """
    one = np.uint64(1)
    for i in range(len(words)):
        call_count = homozygous_count = negative_count = 0
        for p in range(planes.shape[2]):
            first_word = words[i, 2 * p]
            second_word = words[i, 2 * p + 1]
            valid_bits = (valid_mask[2 * p] & LOW_BITS) | (valid_mask[2 * p + 1] & ~LOW_BITS)
            low = (first_word & LOW_BITS) | (second_word & LOW_BITS) << one
            high = (first_word >> one & LOW_BITS) | (second_word & ~LOW_BITS)
            planes[i, HOMOZYGOUS, p] = homozygous_bits = ~(low ^ high) & valid_bits
            planes[i, NEGATIVE, p] = negative_bits = low & high & valid_bits
            planes[i, CALLED, p] = called_bits = (~low | high) & valid_bits
            call_count += count_ones(called_bits)
            homozygous_count += count_ones(homozygous_bits)
            negative_count += count_ones(negative_bits)
        sums[i, CALL_COUNT] = call_count
        sums[i, SUM] = homozygous_count - 2 * negative_count
        sums[i, SUM_SQUARES] = homozygous_count


@kernel
def _sum_shared_calls(planes: np.ndarray, i: int, j: int) -> tuple[int, int, int]:
    """Return the count, sum and sum of squares of variant `i` where both variants have calls."""
    call_count = homozygous_count = negative_count = 0
    for p in range(planes.shape[2]):
        called_bits = planes[j, CALLED, p]
        call_count += count_ones(planes[i, CALLED, p] & called_bits)
        homozygous_count += count_ones(planes[i, HOMOZYGOUS, p] & called_bits)
        negative_count += count_ones(planes[i, NEGATIVE, p] & called_bits)
    return call_count, homozygous_count - 2 * negative_count, homozygous_count


@kernel
def _are_correlated(
    planes: np.ndarray, sums: np.ndarray, sample_count: int, i: int, j: int, max_r2: float
) -> bool:
    """Return whether the squared correlation of variants `i` and `j` exceeds `max_r2`."""
    homozygous_count = opposite_count = 0
    for p in range(planes.shape[2]):
        homozygous_bits = planes[i, HOMOZYGOUS, p] & planes[j, HOMOZYGOUS, p]
        homozygous_count += count_ones(homozygous_bits)
        opposite_count += count_ones(
            homozygous_bits & (planes[i, NEGATIVE, p] ^ planes[j, NEGATIVE, p])
        )
    dot = homozygous_count - 2 * opposite_count
    # Excluding a sample changes each sum by at most 1. The resulting bound on r² rules out most
    # pairs without the exact sums.
    excluded_i = sample_count - sums[j, CALL_COUNT]
    excluded_j = sample_count - sums[i, CALL_COUNT]
    covariance_slack = 3 * (excluded_i + excluded_j)
    max_covariance = abs(dot - sums[i, SUM] * sums[j, SUM] / sample_count) + covariance_slack
    min_variance_i = sums[i, SUM_SQUARES] - sums[i, SUM] ** 2 / sums[i, CALL_COUNT] - 4 * excluded_i
    min_variance_j = sums[j, SUM_SQUARES] - sums[j, SUM] ** 2 / sums[j, CALL_COUNT] - 4 * excluded_j
    if (
        min_variance_i > 0
        and min_variance_j > 0
        and max_covariance * max_covariance < 0.999 * max_r2 * min_variance_i * min_variance_j
    ):
        return False
    count, sum_i, squares_i = _sum_shared_calls(planes, i, j)
    _, sum_j, squares_j = _sum_shared_calls(planes, j, i)
    covariance = float(count * dot - sum_i * sum_j)
    variance_product = float(count * squares_i - sum_i**2) * float(count * squares_j - sum_j**2)
    return covariance**2 > max_r2 * variance_product * (1 + 1e-12)


@kernel
def prune_variants(
    planes: np.ndarray,
    sums: np.ndarray,
    sample_count: int,
    variant_indices: np.ndarray,
    window_starts: np.ndarray,
    start: int,
    max_r2: float,
    is_kept: np.ndarray,
) -> None:
    """Compare each variant from `start` with the preceding kept variants, nearest first.

    Of a correlated pair, the variant with the lower minor allele frequency is removed from
    `is_kept`, or the later one in a tie. Monomorphic variants are removed too. `window_starts`
    holds the lowest of the `variant_indices` in each variant's window.
    """
    for j in range(start, len(is_kept)):
        is_kept[j] = sums[j, CALL_COUNT] * sums[j, SUM_SQUARES] > sums[j, SUM] ** 2
        i = j - 1
        while is_kept[j] and i >= 0 and variant_indices[i] >= window_starts[j]:
            if is_kept[i] and _are_correlated(planes, sums, sample_count, i, j, max_r2):
                is_earlier_rarer = (
                    abs(sums[i, SUM]) * sums[j, CALL_COUNT]
                    > abs(sums[j, SUM]) * sums[i, CALL_COUNT]
                )
                is_kept[i if is_earlier_rarer else j] = False
            i -= 1
