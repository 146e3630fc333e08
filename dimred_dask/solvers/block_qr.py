"""The SVD of the R factor of a QR on tiles."""

import numpy as np
from pydantic import Field

from .costs import CostHints
from .operator import MatrixOperator
from .tiled_qr.tile_layout import TileLayout
from .tsqr import TsqrSolver


class BlockQrSolver(TsqrSolver):
    """As accurate as `TsqrSolver`, and parallel along both axes."""

    name = "block_qr"

    tile_size: int | None = Field(default=None, ge=1)

    def _compute_r_factor(self, operator: MatrixOperator) -> np.ndarray:
        return operator.compute_tiled_r_factor(self.tile_size)

    def get_max_partition_rows(
        self, row_count: int, column_count: int, available_bytes: int
    ) -> int:
        return self.tile_size or TileLayout.select_tile_size(
            row_count, column_count, available_bytes
        )

    def estimate_bytes(self, hints: CostHints, concurrency: int, budget_bytes: int) -> int:
        # Only the SVD is estimated, because the tile layout is selected to fit the budget.
        return super().estimate_bytes(hints, 1, budget_bytes)
