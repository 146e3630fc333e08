"""The shrinkage of projected scores toward the origin, relative to those of fitted samples.

Each component is partly fitted to the noise of the fitted samples, which a new sample does not
share. In the spiked covariance model (Lee, Zou and Wright 2010), with c = samples / variants, mean
noise eigenvalue d and spike strength θ, a component has the eigenvalue λ = d(1 + θ)(1 + c/θ), and
projected scores are θ/(1 + θ) of fitted ones. θ is undefined if λ is within the noise spectrum.
"""

from dataclasses import dataclass

import numpy as np

_TRACY_WIDOM_QUANTILE = 3.27  # The 0.999 quantile for real matrices (β = 1).
# The minimum eigenvalue gap that separates a component from the noise, in units of the Tracy–Widom
# scale parameter. The mean gap between the two largest noise eigenvalues is about 2.
_SEPARATING_GAP = 16
# Unequal variances of the samples widen the noise spectrum, as if there were up to this many times
# fewer variants. On HapMap 3 the factor is 4.
_MAX_WIDENING = 9
_MIN_PLATEAU_LENGTH = 4
_MAX_LINKAGE_LAG = 1000
_MAX_LINKAGE_COMPONENTS = 10
_MIN_RELATIVE_NOISE = 1e-9


@dataclass(frozen=True)
class Shrinkage:
    """The estimated shrinkage correction of each component."""

    factors: np.ndarray  # For each component, the multiplier of an unrelated sample's score.
    significant_count: int  # The number of components above the noise. The other `factors` are 1.

    @property
    def expected_ratios(self) -> np.ndarray:
        """The expected score of an unrelated sample, relative to a fitted one of equal ancestry."""
        return (np.arange(len(self.factors)) < self.significant_count) / self.factors


def estimate_shrinkage(
    components: np.ndarray, eigenvalues: np.ndarray, trace: float, sample_count: int
) -> Shrinkage:
    """Estimate the shrinkage from the `eigenvalues` and `trace` of the samples' Gram matrix."""
    factors = np.ones(len(eigenvalues))
    rank = sample_count - 1
    # For each number of significant components, the mean of the other eigenvalues.
    counts = np.arange(min(len(eigenvalues) + 1, rank))
    noise_means = (trace - np.append(0, eigenvalues.cumsum())[counts]) / (rank - counts)
    if not noise_means[-1] > _MIN_RELATIVE_NOISE * trace / rank:
        return Shrinkage(factors, 0)  # The components reproduce the data: there is no noise.
    variant_count = int(np.count_nonzero(components[0]))
    effective_count = variant_count / _estimate_linkage_factor(components)
    count = _count_significant(eigenvalues, noise_means, rank, variant_count, effective_count)

    relative_eigenvalues = eigenvalues / noise_means[count]
    aspect_ratio = rank / effective_count
    if count < len(eigenvalues):
        # The linkage factor is biased upward, so bound it by the observed Marchenko–Pastur edge.
        observed_ratio = _invert_noise_edge(relative_eigenvalues[count])
        aspect_ratio = max(min(aspect_ratio, observed_ratio), rank / variant_count)
    # θ is the larger root of θ² − 2hθ + c, which is √c at the Marchenko–Pastur edge.
    h = np.maximum((relative_eigenvalues[:count] - 1 - aspect_ratio) / 2, np.sqrt(aspect_ratio))
    factors[:count] += 1 / (h + np.sqrt(np.maximum(h**2 - aspect_ratio, 0)))
    return Shrinkage(factors, count)


def _count_significant(
    eigenvalues: np.ndarray,
    noise_means: np.ndarray,
    rank: int,
    variant_count: float,
    effective_count: float,
) -> int:
    """Return the number of leading components above the noise.

    The modeled upper edge of the noise spectrum is uncertain, so the observed spectrum overrides it
    in both directions: a component before a wide gap is significant, and a trailing plateau is
    noise.
    """
    ranks = rank - np.arange(len(noise_means))

    def count_above_edge(independent_count: float) -> int:
        center, scale = _compute_noise_edge(ranks[:-1], independent_count)
        edges = (center + _TRACY_WIDOM_QUANTILE * scale) * noise_means[:-1]
        return int(np.argmin(np.append(eigenvalues[: len(edges)] > edges, False)))

    separated_count = 0
    for count in range(1, min(count_above_edge(variant_count) + 1, len(eigenvalues))):
        aspect_ratio = _invert_noise_edge(eigenvalues[count] / noise_means[count])
        implied_count = ranks[count] / max(aspect_ratio, rank / variant_count)
        scale = _compute_noise_edge(ranks[count], implied_count)[1] * noise_means[count]
        if eigenvalues[count - 1] - eigenvalues[count] > _SEPARATING_GAP * scale:
            separated_count = count
    certain_count = max(separated_count, count_above_edge(effective_count / _MAX_WIDENING))
    # Equidistant populations also give a plateau, so one that starts at PC1 may not be noise.
    if 0 < certain_count <= len(eigenvalues) - _MIN_PLATEAU_LENGTH:
        return certain_count
    return max(certain_count, count_above_edge(effective_count))


def _compute_noise_edge(rank: np.ndarray, variant_count: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the Tracy–Widom center and scale of the top noise eigenvalue, at unit noise mean."""
    root_sum = np.sqrt(rank) + np.sqrt(variant_count)
    scale = root_sum * (rank**-0.5 + variant_count**-0.5) ** (1 / 3)
    return root_sum**2 / variant_count, scale / variant_count


def _invert_noise_edge(relative_eigenvalue: float) -> float:
    """Return the aspect ratio c whose Marchenko–Pastur edge (1 + √c)² is `relative_eigenvalue`."""
    return float(np.sqrt(relative_eigenvalue) - 1) ** 2


def _estimate_linkage_factor(components: np.ndarray) -> float:
    """Return the mean sum of r² between a variant and all variants, itself included.

    Linkage widens the noise spectrum as if there were that many times fewer variants. The loadings
    of two variants correlate as their calls do, so the autocorrelation of the squared loadings
    along the genome estimates r² at each lag, from the model alone.
    """
    is_polymorphic = components[0] != 0
    squares = components[-_MAX_LINKAGE_COMPONENTS:, is_polymorphic] ** 2
    variant_count = squares.shape[1]
    squares -= squares.mean(axis=1, keepdims=True)
    squares /= np.maximum(np.linalg.norm(squares, axis=1, keepdims=True), np.finfo(float).tiny)
    # Two standard errors of a mean correlation, without linkage.
    detection_limit = 2 / np.sqrt(squares.size)
    r2_sum = 1.0
    for lag in range(1, min(_MAX_LINKAGE_LAG, variant_count // 4)):
        # The median ignores the few components that one long-range region dominates.
        r2 = float(np.median(np.vecdot(squares[:, :-lag], squares[:, lag:])))
        if r2 < detection_limit:
            break
        r2_sum += 2 * r2
    return r2_sum
