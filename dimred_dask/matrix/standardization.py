"""How features are centered and scaled, as a function of their moments."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from ..blocks import Moments
from ..reductions import Scaling

# A feature whose standard deviation is below this fraction of its mean is treated as constant.
_MIN_RELATIVE_DEVIATION = 4 * np.finfo(np.float64).eps


@dataclass(frozen=True)
class Standardization:
    """The options from which a `Scaling` is computed once the features' moments are known."""

    is_centered: bool = False
    # The divisor: the sample standard deviation, or √(2p(1 − p)) for the allele frequency p.
    deviation: Literal["sample", "binomial"] | None = None
    fixed: Scaling = field(default_factory=Scaling)  # The center or scale that is not fitted.
    # The clipped value of zero, which is subtracted after clipping to preserve sparsity.
    offset: np.ndarray | float = 0.0
    # The variance of each feature that imputed values lack, because they have no noise.
    unimputed_variance: np.ndarray | float = 0.0

    @property
    def requires_moments(self) -> bool:
        return self.is_centered or self.deviation is not None

    def extend(self, *, center: bool, scale: bool = False) -> Standardization:
        """Return a copy that also centers if `center`, and scales to unit variance if `scale`."""
        deviation = "sample" if scale else self.deviation
        return replace(self, is_centered=self.is_centered or center, deviation=deviation)

    def compute_scaling(self, moments: Moments) -> Scaling:
        """Return the center and the scale for features with these `moments`."""
        mean = moments.mean
        center = mean if self.is_centered else self.fixed.center
        if self.deviation is None:
            return Scaling(center, self.fixed.scale)
        if self.deviation == "sample":
            deviations = np.sqrt(moments.variance + self.unimputed_variance)
        else:
            deviations = np.sqrt(np.abs(mean * (1 - mean / 2)))
        is_constant = deviations <= _MIN_RELATIVE_DEVIATION * np.abs(mean)
        return Scaling(center, 1 / np.where(is_constant, 1, deviations))

    def freeze(self, scaling: Scaling, low: np.ndarray, high: np.ndarray) -> Standardization:
        """Return a standardization fixed at `scaling`, for values clipped to [`low`, `high`]."""
        center, scale = scaling.to_vectors(len(low))
        clipped_zero = np.clip(0, low, high)
        return Standardization(
            fixed=Scaling(center - clipped_zero, scale),
            offset=self.offset + clipped_zero,
            unimputed_variance=self.unimputed_variance,
        )


@dataclass(frozen=True)
class FeatureStatistics:
    """The moments of the transformed features, and statistics of the standardized matrix."""

    moments: Moments
    standardization: Standardization

    @cached_property
    def scaling(self) -> Scaling:
        return self.standardization.compute_scaling(self.moments)

    @property
    def sample_count(self) -> int:
        """The number of samples, excluding those with a weight of zero.

        `moments.count` is the sum of the weights, and the positive weights have a mean of 1.
        """
        return round(self.moments.count)

    @property
    def scale(self) -> np.ndarray:
        """The scale factor of each feature, or ones if the matrix is not scaled."""
        return self.scaling.to_vectors(len(self.moments.mean))[1]

    @cached_property
    def scaled_moments(self) -> Moments:
        """The moments of the matrix that is factored."""
        return self.moments.standardize(*self.scaling.to_vectors(len(self.moments.mean)))

    @property
    def total_variance(self) -> float:
        unimputed_variance = self.standardization.unimputed_variance * self.scale * self.scale
        return float(np.sum(self.scaled_moments.variance + unimputed_variance))

    @cached_property
    def centering_sum_squares(self) -> float:
        """The part of the scaled values' sum of squares that centering removes."""
        return self.moments.count * float(np.sum((self.moments.mean * self.scale) ** 2))

    @property
    def mean_row(self) -> np.ndarray:
        """The row r for which the factored matrix's Gram matrix is its scatter matrix plus rᵀr."""
        return np.sqrt(self.moments.count) * self.scaled_moments.mean

    @property
    def max_rank(self) -> int:
        """The largest possible number of components with a non-zero variance."""
        return min(self.sample_count - self.standardization.is_centered, len(self.moments.mean))

    @cached_property
    def fits_float32(self) -> bool:
        """Whether products of the values neither overflow nor underflow in float32."""
        return self.scaled_moments.is_float32_safe and self.moments.is_float32_safe
