"""Statistics with one entry per feature or per sample."""

from collections.abc import Callable

from ..blocks import ROWS, IndexedBlock, Moments, Totals
from ..execution import Reduction

_BYTES_PER_COLUMN = 24  # Three float64 values.


class AxisReduction[Statistic: (Moments, Totals)](Reduction[list[Statistic], Statistic | None]):
    """Combines the statistic that `compute_statistic` computes for each block.

    Per-row statistics are concatenated, and per-column statistics are added. The result is None
    if there are no blocks.
    """

    def __init__(
        self, compute_statistic: Callable[[IndexedBlock], Statistic], axis: int, column_count: int
    ) -> None:
        self._compute_statistic: Callable[[IndexedBlock], Statistic] = compute_statistic
        self._axis = axis
        self.state_bytes = 0 if axis == ROWS else _BYTES_PER_COLUMN * column_count

    def start(self) -> list[Statistic]:
        return []

    def update(self, state: list[Statistic], indexed_block: IndexedBlock) -> list[Statistic]:
        return self.merge(state, [self._compute_statistic(indexed_block)])

    def merge(self, left: list[Statistic], right: list[Statistic]) -> list[Statistic]:
        if self._axis == ROWS or not left or not right:
            return left + right
        return [left[0] + right[0]]

    def finish(self, state: list[Statistic]) -> Statistic | None:
        return type(state[0]).concatenate(state) if state else None
