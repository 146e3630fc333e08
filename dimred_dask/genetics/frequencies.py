"""Selecting variants by allele frequency."""

import numpy as np

_MIN_COMMON_FREQUENCY = 0.05
_MIN_COMMON_COUNT = 256


def select_common_variants(means: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of up to `max_count` evenly spaced common variants.

    `means` are mean allele counts. If few variants are common, all polymorphic ones qualify.
    """
    minor_frequencies = np.minimum(means, 2 - means) / 2
    candidates = np.flatnonzero(minor_frequencies >= _MIN_COMMON_FREQUENCY)
    if len(candidates) < _MIN_COMMON_COUNT:
        candidates = np.flatnonzero(minor_frequencies > 0)
    positions = np.linspace(0, len(candidates) - 1, min(len(candidates), max_count))
    return candidates[positions.round().astype(int)]
