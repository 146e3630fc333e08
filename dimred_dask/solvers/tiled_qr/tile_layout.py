"""Selects the tile size and the number of resident tiles that fit the memory budget."""

from dataclasses import dataclass, replace
from functools import cached_property

from ...errors import BudgetError
from ...matrix import ExecutionContext, TransformedMatrix
from .schedule import BlockQRSchedule

_MAX_TILE_SIZE = 800
_MIN_TILE_SIZE = 32
_MAX_TALL_TILE_ELEMENTS = 1 << 21  # Applies if the grid has one column of tiles.
# Above this many rows of small tiles, the scheduling overhead exceeds the factorization time.
_MAX_SMALL_TILE_ROWS = 500
_VALUE_BYTES = 8  # Tiles are float64.
_TASK_BYTES = 3000  # The memory of one step in the graph and in the scheduler.
_MIN_RESIDENT_TILE_ROWS = 10  # The rows of tiles that must fit in the budget.


@dataclass(frozen=True)
class TileLayout:
    """Square tiles of a `row_count` × `column_count` matrix, smaller at its edges."""

    row_count: int
    column_count: int
    tile_size: int
    domain_count: int = 1  # A domain is a group of tile rows that is factored independently.
    window_size: int = 1  # The number of tile rows that a domain processes concurrently.
    spills_r_factor: bool = False  # Whether the tiles of R are kept in scratch files.

    @staticmethod
    def select_tile_height(column_count: int, available_bytes: int) -> int:
        """Return the tile height for a layout with a single column of tiles."""
        # The resident tiles use at most half of `available_bytes`.
        max_value_count = available_bytes // (2 * _VALUE_BYTES * _MIN_RESIDENT_TILE_ROWS)
        value_count = min(_MAX_TALL_TILE_ELEMENTS, max_value_count)
        return max(column_count, value_count // column_count)

    @classmethod
    def select_tile_size(cls, row_count: int, column_count: int, available_bytes: int) -> int:
        """Return a size that gives at least two columns of tiles, unless those would be tiny."""
        if (
            column_count < _MAX_TILE_SIZE // 2
            and 2 * row_count > _MAX_SMALL_TILE_ROWS * column_count
        ):
            return cls.select_tile_height(column_count, available_bytes)
        memory_limited_size = available_bytes // (
            _VALUE_BYTES * _MIN_RESIDENT_TILE_ROWS * column_count
        )
        max_size = max(_MIN_TILE_SIZE, min(_MAX_TILE_SIZE, memory_limited_size))
        return _divide_rounding_up(
            column_count, max(2, _divide_rounding_up(column_count, max_size))
        )

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns of tiles."""
        tile_row_count = _divide_rounding_up(self.row_count, self.tile_size)
        return tile_row_count, _divide_rounding_up(self.column_count, self.tile_size)

    @property
    def rank(self) -> int:
        """The number of rows of R, and of columns of Q."""
        return min(self.row_count, self.column_count)

    @cached_property
    def schedule(self) -> BlockQRSchedule:
        return BlockQRSchedule(*self.grid_shape, self.domain_count)

    def get_slice(self, index: int, stop: int) -> slice:
        """Return the matrix indices in tile row or column `index`, on an axis of length `stop`."""
        return slice(index * self.tile_size, min((index + 1) * self.tile_size, stop))

    def list_candidates(self, thread_count: int) -> list[TileLayout]:
        """Return the layouts with this tile size, by decreasing parallelism and memory use."""
        tile_row_count, tile_column_count = self.grid_shape
        # A row of n tiles keeps about n / 2 threads busy.
        useful_domain_count = _divide_rounding_up(2 * thread_count, tile_column_count + 1)
        max_domain_count = max(
            1, min(useful_domain_count, tile_row_count // (tile_column_count + 1))
        )
        window_sizes = range(min(thread_count, tile_column_count) + 1, 0, -1)
        in_memory = [
            replace(self, domain_count=domain_count, window_size=window_size)
            for domain_count in range(max_domain_count, 0, -1)
            for window_size in window_sizes
        ]
        return in_memory + [
            replace(self, window_size=window_size, spills_r_factor=True)
            for window_size in window_sizes
        ]

    def estimate_bytes(self, context: ExecutionContext, matrix: TransformedMatrix) -> int:
        """Return the peak memory of factoring `matrix` in this layout."""
        tile_row_count, tile_column_count = self.grid_shape
        blocks = matrix.blocks
        tile_row_bytes = _VALUE_BYTES * min(self.tile_size, self.row_count) * self.column_count
        # A domain also holds the row of tiles that last updated R, and the one being read.
        tile_bytes = min(self.window_size + 2, tile_row_count) * tile_row_bytes
        if not self.spills_r_factor:
            # The upper trapezoid of R, with its diagonal tiles stored in full.
            subdiagonal_element_count = (
                self.rank * (self.rank - min(self.tile_size, self.rank)) // 2
            )
            tile_bytes += _VALUE_BYTES * (self.rank * self.column_count - subdiagonal_element_count)
        if context.scheduler.is_remote:
            tile_bytes *= 2  # A tile is also held in serialized form.
        partition_rows = _divide_rounding_up(self.row_count, len(blocks.partitions.partitions))
        reader_count = 1 + (self.window_size - 1) * self.tile_size // partition_rows
        reader_bytes = min(context.scheduler.thread_count, reader_count) * blocks.buffer_bytes
        partition_bytes = max(blocks.buffer_bytes // 2, 2 * blocks.block_bytes)
        graph_bytes = (
            _TASK_BYTES * tile_row_count * tile_column_count * (min(self.grid_shape) + 3) // 2
        )
        return self.domain_count * (tile_bytes + reader_bytes + partition_bytes) + graph_bytes


def select_tile_layout(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    shape: tuple[int, int],
    tile_size: int | None,
) -> TileLayout:
    """Return the most parallel layout that fits the budget, for blocks that stack to `shape`."""
    budget = context.budget
    default_layout = TileLayout(
        *shape, tile_size or TileLayout.select_tile_size(*shape, budget.available_bytes)
    )
    tile_sizes = [default_layout.tile_size]
    if not tile_size and default_layout.grid_shape[1] > 1:
        # Smaller tiles are faster than spilling R to disk, or than a window of one tile row.
        tile_sizes = [
            _divide_rounding_up(default_layout.tile_size, divisor) for divisor in (1, 2, 3)
        ]
    candidates = [
        layout
        for size in tile_sizes
        for layout in replace(default_layout, tile_size=size).list_candidates(
            context.scheduler.thread_count
        )
    ]
    # Spilling is unsafe on a cluster: a step deletes its input file, and so cannot be retried.
    if context.scheduler.is_remote:
        candidates = [layout for layout in candidates if not layout.spills_r_factor]
    candidates.sort(key=lambda layout: (layout.spills_r_factor, layout.window_size == 1))
    for layout in candidates:
        if (
            layout.estimate_bytes(context, matrix) + matrix.blocks.cached_bytes
            <= budget.available_bytes
        ):
            return layout
    min_bytes = min(layout.estimate_bytes(context, matrix) for layout in candidates)
    tile_shape = (
        f"{min(default_layout.tile_size, shape[0]):,} × {min(default_layout.tile_size, shape[1]):,}"
    )
    remedy = "set method='block'" if default_layout.grid_shape[1] == 1 else "change tile_size"
    raise BudgetError(
        f"{matrix.source.name}: a QR in tiles of {tile_shape} needs "
        f"{budget.describe_shortfall(budget.compute_required_total(min_bytes))}, or {remedy}."
    )


def _divide_rounding_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
