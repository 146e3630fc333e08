"""Application of Q and Qᵀ from the stored Householder reflectors.

Each tile column of the operand is processed independently, with one task per segment of the
schedule. A task holds only the tiles of the pivot rows and of one other row. Q itself is formed
by applying it to the identity.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from dask.task_spec import List, Task, TaskRef

from ...execution import Executor
from ...execution.graphs import Graph, add_shared_value, create_unique_name
from ...kernels import lapack
from .factorization import TiledFactors
from .schedule import Segment, Step
from .steps import load_reflectors
from .tile_layout import TileLayout

Tiles = dict[int, np.ndarray]  # Keyed by tile row. An absent tile is zero.


def apply_q(
    executor: Executor,
    factors: TiledFactors,
    operand: np.ndarray | None,
    target: Any,
    max_concurrency: int,
) -> None:
    """Write Q · `operand` to `target`, or Q itself if `operand` is None.

    The chunks of `target` must coincide with the tiles.
    """
    name = create_unique_name("apply_q")
    graph = Graph()
    keys = []
    shared = (
        add_shared_value(graph, "reflectors", factors.reflectors),
        add_shared_value(graph, "target", target),
    )
    layout = factors.layout
    segments = factors.layout.schedule.segments
    for column in range(-(-target.shape[1] // layout.tile_size)):
        columns = layout.get_slice(column, target.shape[1])
        operand_columns = None if operand is None else operand[:, columns]
        pivots: dict[int, Any] = {
            0: Task(None, _create_initial_tiles, layout, factors.signs, operand_columns, columns)
        }
        for segment_index, segment in reversed(list(enumerate(segments))):
            key = name, column, segment_index
            graph[key] = Task(
                key, _apply_segment, layout, segment, pivots[segment.top_row], columns, *shared
            )
            if segment.merged_top_row is None:
                keys.append(key)
            else:
                pivots[segment.top_row] = pivots[segment.merged_top_row] = TaskRef(key)
    results = executor.run_graph("applying Q", graph, keys, keys, False, max_concurrency)
    executor.scheduler.gather(results)


def apply_qt(executor: Executor, factors: TiledFactors, operand: Any) -> np.ndarray:
    """Return Qᵀ · `operand`, for any `operand` that a task can slice."""
    name = create_unique_name("apply_qt")
    graph = Graph()
    keys = []
    shared = (
        add_shared_value(graph, "reflectors", factors.reflectors),
        add_shared_value(graph, "operand", operand),
    )
    layout = factors.layout
    for column in range(-(-operand.shape[1] // layout.tile_size)):
        columns = layout.get_slice(column, operand.shape[1])
        pivots: dict[int, TaskRef] = {}
        for segment_index, segment in enumerate(layout.schedule.segments):
            key = name, column, segment_index
            top_rows = (
                [] if segment.merged_top_row is None else [segment.top_row, segment.merged_top_row]
            )
            input_tiles = List(*(pivots[top] for top in top_rows))
            graph[key] = Task(
                key, _apply_segment_transposed, layout, segment, input_tiles, columns, *shared
            )
            pivots[segment.top_row] = TaskRef(key)
        keys.append(pivots[0].key)
    results = executor.scheduler.gather(executor.run_graph("applying Qᵀ", graph, keys, keys, False))
    columns_of_tiles = [np.vstack([tiles[row] for row in sorted(tiles)]) for tiles in results]
    return np.hstack(columns_of_tiles)[: layout.rank] * factors.signs[:, None]


def _apply_step(
    step: Step,
    reflectors: Any,
    tiles: Tiles,
    create_tile: Callable[[int], np.ndarray],
    transpose: bool,
) -> None:
    """Apply the reflectors of `step` to `tiles` in place. `create_tile` supplies absent tiles."""
    for row, _ in step.tiles:
        if row not in tiles:
            tiles[row] = create_tile(row)
    if step.row == step.pivot:
        lapack.apply_reflectors(
            *load_reflectors(reflectors[step]), tiles[step.row], transpose=transpose
        )
    else:
        pair = tiles[step.pivot], tiles[step.row]
        lapack.apply_reflectors_to_pair(
            *load_reflectors(reflectors[step]), *pair, transpose=transpose
        )


def _create_zero_tile(layout: TileLayout, row: int, columns: slice) -> np.ndarray:
    rows = layout.get_slice(row, layout.row_count)
    return np.zeros((rows.stop - rows.start, columns.stop - columns.start), order="F")


def _create_initial_tiles(
    layout: TileLayout, signs: np.ndarray, operand: np.ndarray | None, columns: slice
) -> Tiles:
    """Return the rows of `operand`, or of the identity, in the tiles that hold R."""
    tiles = {}
    for row in range(min(layout.grid_shape)):
        rows = layout.get_slice(row, layout.rank)
        if operand is not None or rows.start == columns.start:
            tiles[row] = _create_zero_tile(layout, row, columns)
            values = np.diag(signs[rows]) if operand is None else operand[rows] * signs[rows, None]
            tiles[row][: len(values)] = values
    return tiles


def _apply_segment(
    layout: TileLayout,
    segment: Segment,
    pivots: Tiles,
    columns: slice,
    reflectors: Any,
    target: Any,
) -> Tiles:
    """Apply the reflectors of `segment` in reverse order, and write finished rows to `target`."""
    pivot_rows = range(segment.top_row, segment.top_row + layout.grid_shape[1])
    tiles = {row: tile.copy(order="F") for row, tile in pivots.items() if row in pivot_rows}
    for step in (step for step in reversed(segment.steps) if step == step.source):
        if step.pivot in tiles or step.row in tiles:
            _apply_step(
                step, reflectors, tiles, lambda row: _create_zero_tile(layout, row, columns), False
            )
        # Steps are applied in reverse, so stage 0 is the last to modify this row's tile.
        if step.stage == 0 and segment.merged_top_row is None:
            tile = (
                tiles.pop(step.row)
                if step.row in tiles
                else _create_zero_tile(layout, step.row, columns)
            )
            target[layout.get_slice(step.row, layout.row_count), columns] = tile
    return tiles


def _apply_segment_transposed(
    layout: TileLayout,
    segment: Segment,
    input_tiles: list[Tiles],
    columns: slice,
    reflectors: Any,
    operand: Any,
) -> Tiles:
    """Apply the transposed reflectors of `segment` in order, and return the pivot tiles."""

    def read_tile(row: int) -> np.ndarray:
        return np.array(
            operand[layout.get_slice(row, layout.row_count), columns], np.float64, order="F"
        )

    tiles = {row: tile.copy(order="F") for pivots in input_tiles for row, tile in pivots.items()}
    for step in (step for step in segment.steps if step == step.source):
        _apply_step(step, reflectors, tiles, read_tile, True)
        if step.row != step.pivot and step.stage == layout.grid_shape[1] - 1:
            del tiles[step.row]  # The remainder is orthogonal to the columns of Q.
    return tiles
