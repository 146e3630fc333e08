"""The column statistics of sample-major data that entry sampling requires."""

from dataclasses import dataclass

import numpy as np

from ..blocks import COLUMNS, ROWS, IndexedBlock, Moments
from ..execution import Reduction


def count_products(indexed_block: IndexedBlock) -> int:
    """Return the number of pairs of non-zeros that share a row: the cost of an exact Gram."""
    return _count_pairs(indexed_block.block.compute_totals(ROWS).nonzero_count)


def _count_pairs(nonzero_counts: np.ndarray) -> int:
    return int(nonzero_counts @ (nonzero_counts - 1) / 2)


@dataclass(frozen=True)
class ColumnStatistics:
    """The moments and maximum absolute value of each column, and the total product count."""

    moments: Moments
    max_abs: np.ndarray
    product_count: int
    has_negative_values: bool

    def select(self, mask: np.ndarray) -> ColumnStatistics:
        """Return the statistics of the columns in `mask`, with the same `product_count`."""
        return ColumnStatistics(
            self.moments[mask], self.max_abs[mask], self.product_count, self.has_negative_values
        )

    @property
    def norms(self) -> np.ndarray:
        return np.sqrt(
            self.moments.sum_squared_deviations + self.moments.count * self.moments.mean**2
        )


class ColumnStatisticsReduction(Reduction[ColumnStatistics | None, ColumnStatistics]):
    """Computes `ColumnStatistics` in one pass."""

    def start(self) -> None:
        return None

    def update(
        self, state: ColumnStatistics | None, indexed_block: IndexedBlock
    ) -> ColumnStatistics | None:
        block = indexed_block.block
        totals = block.compute_totals(ROWS)
        statistics = ColumnStatistics(
            block.compute_moments(COLUMNS),
            block.compute_column_max_abs(),
            _count_pairs(totals.nonzero_count),
            bool(totals.negative_count.any()),
        )
        return self.merge(state, statistics)

    def merge(
        self, left: ColumnStatistics | None, right: ColumnStatistics | None
    ) -> ColumnStatistics | None:
        if left is None or right is None:
            return left or right
        max_abs = np.maximum(left.max_abs, right.max_abs)
        return ColumnStatistics(
            left.moments + right.moments,
            max_abs,
            left.product_count + right.product_count,
            left.has_negative_values or right.has_negative_values,
        )

    def finish(self, state: ColumnStatistics | None) -> ColumnStatistics:
        return state  # type: ignore[return-value]  # The caller raises if there are no blocks.
