"""Time estimates by which the planner compares solvers.

All are seconds on one core of a recent machine. Only the ratios between them matter.
"""

from dataclasses import dataclass, replace

import numpy as np

FLOP_SECONDS = {4: 1 / 120e9, 8: 1 / 60e9}  # In BLAS, keyed by the itemsize of the dtype.
FACTORING_FLOP_SECONDS = 1 / 15e9  # In LAPACK's eigensolvers, which are memory-bound.


@dataclass(frozen=True)
class CostHints:
    """The size of a problem, and the time of the basic operations on its matrix."""

    row_count: int
    column_count: int
    nnz: int
    component_count: int
    precision: np.dtype
    read_seconds: float  # The time of one pass without arithmetic.
    gram_entry_seconds: float  # A Gram matrix takes this time × row_count × column_count².
    normal_column_seconds: float  # The time of `normal_matmat` per operand column.
    # From this many operand columns, products take most of the time of a pass. With fewer, the
    # number of passes dominates.
    min_operand_columns: int

    def transpose(self) -> CostHints:
        return replace(self, row_count=self.column_count, column_count=self.row_count)
