"""Mergeable statistics with one entry per row, or per column, of a block."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ..stored_fields import stored_as

# Squared values in this range, and long sums of them, are normal float32 numbers.
_FLOAT32_SQUARE_RANGE = 1e-20, 1e20


@dataclass(frozen=True)
class Moments:
    """Means and sums of squared deviations from them, each over `count` values."""

    count: int
    mean: np.ndarray
    sum_squared_deviations: np.ndarray = field(metadata=stored_as("deviations"))

    @classmethod
    def from_power_sums(
        cls, shift: np.ndarray | float, count: int, sums: np.ndarray, sum_squares: np.ndarray
    ) -> Self:
        """Compute the moments from the `sums` and `sum_squares` of the values minus `shift`."""
        with np.errstate(over="ignore", invalid="ignore"):
            return cls(
                count, shift + sums / count, np.maximum(sum_squares - sums * (sums / count), 0)
            )

    @property
    def variance(self) -> np.ndarray:
        return self.sum_squared_deviations / max(self.count - 1, 1)

    @property
    def squared_mean_norm(self) -> float:
        # einsum avoids BLAS, whose threads would busy-wait and slow the next pass.
        return float(np.einsum("i,i->", self.mean, self.mean))

    @property
    def sum_of_squares(self) -> float:
        """The sum of squares of all values."""
        with np.errstate(over="ignore"):
            return float(self.sum_squared_deviations.sum() + self.count * self.squared_mean_norm)

    @property
    def is_float32_safe(self) -> bool:
        """Whether products of the values neither overflow nor underflow in float32."""
        variance = self.variance
        with np.errstate(over="ignore"):
            mean_squares = self.mean**2 + variance
        low, high = _FLOAT32_SQUARE_RANGE
        return all(
            ((squares == 0) | (low < squares) & (squares < high)).all()
            for squares in (variance, mean_squares)
        )

    def standardize(self, center: np.ndarray, scale: np.ndarray) -> Moments:
        """Return the moments of ``(x - center) * scale``."""
        return Moments(
            self.count, (self.mean - center) * scale, self.sum_squared_deviations * scale * scale
        )

    def __getitem__(self, index: np.ndarray) -> Moments:
        return Moments(self.count, self.mean[index], self.sum_squared_deviations[index])

    def __add__(self, other: Moments) -> Moments:
        """Return the pooled moments, by the update of Chan, Golub and LeVeque."""
        count = self.count + other.count
        mean_difference = other.mean - self.mean
        with np.errstate(over="ignore", invalid="ignore"):
            between_group_sum = mean_difference**2 * (self.count * other.count / count)
            mean = self.mean + mean_difference * (other.count / count)
            return Moments(
                count,
                mean,
                self.sum_squared_deviations + other.sum_squared_deviations + between_group_sum,
            )

    def compute_mean_shift(self, other: Moments) -> np.ndarray:
        """Return the weighted difference d of the means.

        The pooled scatter matrix is the sum of both scatter matrices plus ddᵀ.
        """
        return (other.mean - self.mean) * np.sqrt(
            self.count * other.count / (self.count + other.count)
        )

    @classmethod
    def concatenate(cls, statistics: Sequence[Self]) -> Self:
        mean = np.concatenate([statistic.mean for statistic in statistics])
        return cls(
            statistics[0].count,
            mean,
            np.concatenate([statistic.sum_squared_deviations for statistic in statistics]),
        )


@dataclass(frozen=True)
class ObservedMoments(Moments):
    """The moments after mean imputation, for features with `observed_counts` of `count` values.

    Pooling them weights each mean by its observed count.
    """

    observed_counts: np.ndarray

    def __add__(self, other: Moments) -> Moments:
        other_counts = other.observed_counts if isinstance(other, ObservedMoments) else other.count
        counts = self.observed_counts + other_counts
        weights = other_counts / np.maximum(counts, 1)
        mean_difference = other.mean - self.mean
        with np.errstate(over="ignore", invalid="ignore"):
            between_group_sum = mean_difference**2 * self.observed_counts * weights
            return ObservedMoments(
                self.count + other.count,
                self.mean + mean_difference * weights,
                self.sum_squared_deviations + other.sum_squared_deviations + between_group_sum,
                counts,
            )

    def __radd__(self, other: Moments) -> Moments:
        return self + other

    @classmethod
    def concatenate(cls, statistics: Sequence[Moments]) -> Any:
        return Moments.concatenate(statistics)


@dataclass(frozen=True)
class Totals:
    """Sums, non-zero counts and negative counts, as the three columns of `table`."""

    table: np.ndarray

    @classmethod
    def from_missing_counts(cls, missing_counts: np.ndarray, entry_count: int) -> Self:
        """Return the totals of a missing-value indicator, with `entry_count` in column 2."""
        return cls(
            np.column_stack(
                [missing_counts, missing_counts, np.full(len(missing_counts), entry_count)]
            )
        )

    @property
    def missing_fraction(self) -> np.ndarray:
        """The fraction of missing values, for an instance from `from_missing_counts`."""
        return self.table[:, 0] / self.table[:, 2]

    @property
    def observed_count(self) -> np.ndarray:
        """The number of values that are not missing, for an instance from `from_missing_counts`."""
        return self.table[:, 2] - self.table[:, 0]

    @property
    def sum(self) -> np.ndarray:
        return self.table[:, 0]

    @property
    def nonzero_count(self) -> np.ndarray:
        return self.table[:, 1]

    @property
    def negative_count(self) -> np.ndarray:
        return self.table[:, 2]

    def __add__(self, other: Totals) -> Totals:
        return Totals(self.table + other.table)

    @classmethod
    def concatenate(cls, statistics: Sequence[Self]) -> Self:
        return cls(np.concatenate([statistic.table for statistic in statistics]))
