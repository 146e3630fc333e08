"""The exact test of Hardy-Weinberg equilibrium (Wigginton, Cutler and Abecasis 2005).

For fixed allele counts, the p-value is the total probability of the heterozygote counts that are at
most as probable as the observed count. Probabilities are computed relative to that of the observed
count, by the ratio of consecutive terms.
"""

import numpy as np

from .jit import kernel

_TIE_TOLERANCE = 1e-9  # Relative probabilities within this distance of 1 are equal to it.
_NEGLIGIBLE_PROBABILITY = 1e-18


@kernel
def _sum_relative_probabilities(
    heterozygous: float, first_homozygous: float, second_homozygous: float, is_increasing: bool
) -> tuple[float, float]:
    """Sum the relative probabilities on one side of the observed count: those ≤ 1, those > 1."""
    term = 1.0
    tail_sum = central_sum = 0.0
    # The distribution is unimodal, so the terms that follow a negligible term are smaller still.
    while _NEGLIGIBLE_PROBABILITY < term < np.inf:
        step = 1 if is_increasing else -1
        if is_increasing:
            numerator = 4 * first_homozygous * second_homozygous
            denominator = (heterozygous + 1) * (heterozygous + 2)
        else:
            numerator = heterozygous * (heterozygous - 1)
            denominator = 4 * (first_homozygous + 1) * (second_homozygous + 1)
        term *= numerator / denominator
        heterozygous += 2 * step
        first_homozygous -= step
        second_homozygous -= step
        if term > 1 + _TIE_TOLERANCE:
            central_sum += term
        else:
            tail_sum += term
    return tail_sum, central_sum


@kernel
def compute_p_values(genotype_counts: np.ndarray) -> np.ndarray:
    """Return the p-value for each row of heterozygous, first and second homozygous counts."""
    p_values = np.empty(len(genotype_counts))
    for i in range(len(p_values)):
        tail_sum = 1.0
        central_sum = 0.0
        for side in range(2):
            side_sums = _sum_relative_probabilities(
                genotype_counts[i, 0], genotype_counts[i, 1], genotype_counts[i, 2], side == 1
            )
            tail_sum += side_sums[0]
            central_sum += side_sums[1]
        p_values[i] = tail_sum / (tail_sum + central_sum)
    return p_values
