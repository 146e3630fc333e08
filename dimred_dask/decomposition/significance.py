"""The number of components above the noise, by deterministic parallel analysis.

Permuting each feature independently gives noise with the variances of the data. Random matrix
theory predicts the largest eigenvalue of that noise from the variances alone (Dobriban and Owen
2019), so no permutation and no pass is needed. `sample_noise` then excludes the components that
unequal noise variances of the samples explain.
"""

from dataclasses import dataclass

import numpy as np

from ..blocks import Moments

# The key of `ComponentCounts.above_permutation` in the report of a fit.
PERMUTATION_COUNT_KEY = "n_components_above_permutation"

_TRACY_WIDOM_95_PERCENTILE = 0.9793
# Strong components inflate the feature variances, and thereby the threshold. A component below the
# threshold is tested again without them if it is at least this many times the next eigenvalue.
_MIN_GAP_RATIO = 1.25
# That ratio also occurs by chance within a slowly decaying spectrum of signal. It must therefore be
# at least this large if the next component exceeds its deflated threshold too.
_MIN_SIGNAL_GAP_RATIO = 1.5
# The eigenvalue after the last computed one is unknown, so the last one must exceed its threshold
# by this factor instead.
_MIN_LAST_RATIO = 2
# The leverage of a feature is the sum of its squared loadings on the deflated components. Above
# this limit, its residual variance is unreliable.
_MAX_LEVERAGE = 0.99

_SLICE_VALUES = 1 << 16  # The squares of this many loadings stay in the CPU cache.

_BINS_PER_LOG_UNIT = 8
_MIN_BIN_DISTANCE = 1e-6
# The arguments of the moment generating function, as multiples of the largest variance.
_GRID = 1 + np.geomspace(1e5, 1e-6, 256)


@dataclass(frozen=True)
class ComponentCounts:
    """The numbers of leading components that exceed two models of the noise."""

    significant: int  # The noise variance can differ between features and between samples.
    # The noise variance differs only between features. This count includes the components that
    # consist of the noise of a few samples, which the outlier diagnostics examine.
    above_permutation: int


@dataclass(frozen=True)
class VarianceProfile:
    """The noise variances along one axis of a matrix, as distinct `values` with their `counts`."""

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_variances(cls, variances: np.ndarray) -> VarianceProfile:
        """Group `variances`, of which at least one is positive, into at most about 100 bins.

        The bins are narrowest near the maximum, and preserve the sum and the sum of squares.
        """
        maximum = variances.max()
        relative = variances / maximum
        log_distances = np.log(np.maximum(1 - relative, _MIN_BIN_DISTANCE))
        bins = (-_BINS_PER_LOG_UNIT * log_distances).astype(np.intp)
        sums = np.bincount(bins, relative)
        squares = np.bincount(bins, relative**2)
        sums, squares = sums[squares > 0], squares[squares > 0]
        return cls(maximum * squares / sums, sums**2 / squares)

    @classmethod
    def from_constant(cls, variance: float, count: float) -> VarianceProfile:
        return cls(np.array([variance], float), np.array([count], float))

    def scale_counts(self, factor: float) -> VarianceProfile:
        return VarianceProfile(self.values, factor * self.counts)

    def tabulate(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return log ψ in ascending order, log t and −d log t / d log ψ, for ψ = Σ v / (t − v)."""
        maximum = self.values.max()
        relative = self.values / maximum
        terms = relative / (_GRID[:, None] - relative)
        psi = terms @ self.counts
        return np.log(psi), np.log(maximum * _GRID), psi / (psi + terms**2 @ self.counts)


def compute_noise_threshold(features: VarianceProfile, samples: VarianceProfile) -> float:
    """Return the 95th percentile of the largest squared singular value of a noise matrix.

    Its entries are independent, and the variance of each is the product of the values of its
    feature and its sample. The upper edge of the spectrum is the minimum over ψ of ψ·t(ψ)·s(ψ),
    where t and s invert the function ψ of each axis. The curvature at that minimum gives the scale
    of the Tracy–Widom fluctuations.
    """
    log_psi, log_t, feature_slopes = features.tabulate()
    sample_log_psi, log_s, sample_slopes = samples.tabulate()
    slopes = 1 - feature_slopes - np.interp(log_psi, sample_log_psi, sample_slopes)
    minimizer = np.interp(0, slopes, log_psi)
    log_edge = (
        minimizer
        + np.interp(minimizer, log_psi, log_t)
        + np.interp(minimizer, sample_log_psi, log_s)
    )
    curvature = np.interp(minimizer, log_psi, np.gradient(slopes, log_psi))
    relative_scale = np.cbrt(curvature / 2 * np.exp(-2 * minimizer))
    return float(np.exp(log_edge) * (1 + _TRACY_WIDOM_95_PERCENTILE * relative_scale))


def count_significant_components(
    singular_values: np.ndarray,
    components: np.ndarray,
    moments: Moments,
    sample_weights: np.ndarray | None = None,
    observed_fraction: float = 1.0,
) -> int:
    """Return how many of the leading `components` are above the noise.

    `moments` are those of the factored matrix. The positive `sample_weights` have a mean of 1.
    `observed_fraction` is the fraction of the values that are not imputed.
    """
    sample_count = round(moments.count)
    if sample_count < 2:
        return 0
    samples = VarianceProfile.from_constant(1, sample_count)
    if sample_weights is not None:
        samples = VarianceProfile.from_variances(sample_weights)
    eigenvalues = singular_values**2
    max_rank = min(sample_count - 1, len(moments.mean))

    def compute_threshold(sum_squares: np.ndarray, deflated_count: int) -> float:
        degrees_of_freedom = sample_count - 1 - deflated_count
        if not sum_squares.any():
            return 0.0
        return compute_noise_threshold(
            VarianceProfile.from_variances(sum_squares / degrees_of_freedom),
            samples.scale_counts(degrees_of_freedom / sample_count),
        )

    def exceeds_deflated_threshold(index: int, min_ratio: float) -> bool:
        residual_squares = deflate_sum_squares(moments, eigenvalues, components[:index])
        return eigenvalues[index] > min_ratio * compute_threshold(residual_squares, index)

    threshold = compute_threshold(moments.sum_squared_deviations, 0)
    count = int(np.count_nonzero(eigenvalues > threshold))

    # The smallest eigenvalues of noise have large ratios too, so only the upper half is searched.
    stop = min(len(eigenvalues), max_rank // 2)
    for index in reversed(range(max(count, 1), stop)):
        # Deflation correlates the residuals, more so as it removes a larger part of the rank.
        margin = 1 + np.sqrt(index / max_rank)
        if index == len(eigenvalues) - 1:
            if exceeds_deflated_threshold(index, _MIN_LAST_RATIO * margin):
                return index + 1
            continue
        # Imputation creates a gap of up to 1 / `observed_fraction` after the last component that
        # it models.
        eigenvalue, next_eigenvalue = observed_fraction * eigenvalues[index], eigenvalues[index + 1]
        has_gap = eigenvalue > _MIN_GAP_RATIO * next_eigenvalue
        if has_gap and exceeds_deflated_threshold(index, margin):
            has_wide_gap = eigenvalue > _MIN_SIGNAL_GAP_RATIO * next_eigenvalue
            if has_wide_gap or not exceeds_deflated_threshold(index + 1, 1):
                return index + 1
    return count


def deflate_sum_squares(
    moments: Moments, eigenvalues: np.ndarray, components: np.ndarray
) -> np.ndarray:
    """Return each feature's sum of squares without `components`, corrected for its leverage."""
    totals = moments.sum_squared_deviations + moments.count * moments.mean**2
    weights = np.stack([eigenvalues[: len(components)], np.ones(len(components))])
    slices = np.array_split(components, components.size // _SLICE_VALUES + 1, axis=1)
    explained, leverages = np.hstack([weights @ np.square(loadings) for loadings in slices])
    is_reliable = leverages < _MAX_LEVERAGE
    return np.maximum(totals - explained, 0)[is_reliable] / (1 - leverages[is_reliable])
