"""The negative binomial dispersion trend of DESeq2 (Love, Huber and Anders 2014)."""

import numpy as np
import scipy  # Imports scipy.special on first use.

_MIN_DISPERSION = 1e-8
_MIN_MEAN = 0.5
_GRID_SIZE = 14
_SEARCH_ITERATIONS = 16
_INVERSE_GOLDEN_RATIO = (np.sqrt(5) - 1) / 2
# The trend is fitted to the genes whose ratio of dispersion to trend is in this range.
_MIN_RESIDUAL_RATIO = 1e-4
_MAX_RESIDUAL_RATIO = 15
_MAX_OUTLIER_ITERATIONS = 12
_MIN_INLIER_COUNT = 3
_IRLS_ITERATIONS = 25
# The fit has converged if the sum of squared changes of the log coefficients is below this.
_TREND_TOLERANCE = 1e-6


def estimate_gene_dispersions(counts: np.ndarray, size_factors: np.ndarray) -> np.ndarray:
    """Return each column's maximum Cox–Reid likelihood dispersion, with an intercept only."""
    normalized_counts = counts / size_factors[:, None]
    means = normalized_counts.mean(0)
    expected = np.maximum(size_factors[:, None] * means, _MIN_MEAN)

    def compute_log_likelihood(log_dispersion: np.ndarray) -> np.ndarray:
        size = np.exp(-log_dispersion)
        log_ratio = np.log1p(expected / size)
        terms = scipy.special.gammaln(counts + size) - (counts + size) * log_ratio
        total = (
            terms.sum(0)
            - len(counts) * scipy.special.gammaln(size)
            + counts.sum(0) * log_dispersion
        )
        return total - np.log(np.sum(expected / (1 + expected / size), 0)) / 2

    grid = np.linspace(np.log(_MIN_DISPERSION), np.log(max(10, len(counts))), _GRID_SIZE)
    best_indices = np.argmax(
        [compute_log_likelihood(np.full(counts.shape[1], point)) for point in grid], axis=0
    )
    low = grid[np.maximum(best_indices - 1, 0)]
    high = grid[np.minimum(best_indices + 1, _GRID_SIZE - 1)]
    # A golden-section search, for all genes at once. `best` is the best point so far.
    best = low + _INVERSE_GOLDEN_RATIO * (high - low)
    best_likelihood = compute_log_likelihood(best)
    for _ in range(_SEARCH_ITERATIONS):
        candidate = low + high - best
        candidate_likelihood = compute_log_likelihood(candidate)
        is_better = candidate_likelihood > best_likelihood
        best, worse = np.where(is_better, candidate, best), np.where(is_better, best, candidate)
        low = np.where(worse < best, worse, low)
        high = np.where(worse < best, high, worse)
        best_likelihood = np.maximum(best_likelihood, candidate_likelihood)
    # DESeq2 starts from the method-of-moments estimate, and keeps the minimum dispersion if that
    # shows no overdispersion.
    poisson_variance = means * max(np.mean(1 / size_factors), len(counts) / (len(counts) - 1))
    return np.where(
        normalized_counts.var(0, ddof=1) > poisson_variance, np.exp(best), _MIN_DISPERSION
    )


def fit_dispersion_trend(means: np.ndarray, dispersions: np.ndarray) -> tuple[float, float] | None:
    """Fit dispersion = a + b / mean by gamma regression, iteratively excluding outliers.

    Returns (a, b), or None if the fit fails.
    """
    is_usable = dispersions > 100 * _MIN_DISPERSION
    design = np.column_stack([np.ones(len(means)), 1 / means])[is_usable]
    dispersions = dispersions[is_usable]
    trend = np.array([0.1, 1])
    for _ in range(_MAX_OUTLIER_ITERATIONS):
        ratios = dispersions / (design @ trend)
        previous_trend = trend
        is_inlier = (ratios > _MIN_RESIDUAL_RATIO) & (ratios < _MAX_RESIDUAL_RATIO)
        if np.count_nonzero(is_inlier) < _MIN_INLIER_COUNT:
            return None
        for _ in range(_IRLS_ITERATIONS):
            weights = 1 / (design[is_inlier] @ trend)
            weighted_design = design[is_inlier] * weights[:, None]
            step = np.linalg.lstsq(weighted_design, dispersions[is_inlier] * weights)[0] - trend
            while (design[is_inlier] @ (trend + step) <= 0).any():
                step /= 2
            trend = trend + step
        if (trend <= 0).any():
            return None
        if np.sum(np.log(trend / previous_trend) ** 2) < _TREND_TOLERANCE:
            return float(trend[0]), float(trend[1])
    return None
