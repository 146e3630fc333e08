"""Divides the scores of each sample by an estimate of the norm of its noise."""

import numpy as np

from .jit import kernel

EXTRA_COLUMN_COUNT = 3


@kernel
def whiten_scores(
    scores: np.ndarray,
    squared_norms: np.ndarray,
    sample_weights: np.ndarray,
    leverage_factors: np.ndarray,
    prior_squares: float,
    out: np.ndarray,
) -> None:
    """Fill `out` with `EXTRA_COLUMN_COUNT` columns and the scores, for each whitened sample.

    The extra columns are the sum of squares of the noise, its square root, and the square root of
    the weight. Before whitening, that sum is the minimum of residual / (1 − leverage) over the
    number of deflated components, where the leverage sums `leverage_factors` · `scores`².
    """
    for row in range(len(out)):
        residual = min_residual = squared_norms[row]
        divisor = min_divisor = 1.0
        for column in range(len(leverage_factors)):
            square = scores[row, column] ** 2
            residual -= square
            divisor -= square * leverage_factors[column]
            if divisor <= 0:
                break
            if residual * min_divisor < min_residual * divisor:
                min_residual, min_divisor = residual, divisor
        noise_squares = max(min_residual / min_divisor, 0.0)
        factor = 1 / np.sqrt(noise_squares + prior_squares)
        out[row, 0] = noise_squares * factor * factor
        out[row, 1] = np.sqrt(noise_squares) * factor
        out[row, 2] = np.sqrt(sample_weights[row]) * factor
        for column in range(len(leverage_factors)):
            out[row, EXTRA_COLUMN_COUNT + column] = scores[row, column] * factor
