"""The Dask graph of a block QR: a task for each step, named after its phase.

A scheduler would read the whole matrix ahead of the arithmetic. So the read of tile row i depends
on a *gate*: a task that completes once tile row i − `TileLayout.window_size` has updated R.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from dask.task_spec import List, Task, TaskRef

from ...blocks import FLOAT64, ROWS, IndexedBlock
from ...blocks.weighted import apply_weights
from ...execution import Executor
from ...execution.cache import CachedPartition
from ...execution.graphs import Graph, add_shared_value, mark_complete
from ...execution.memory import release_freed_memory
from ...matrix import ExecutionContext, TransformedMatrix
from ...matrix.transforms import BlockFunction
from ...reductions import Scaling
from ...storage.temporary_arrays import TemporaryArray
from .schedule import Step, Tile
from .steps import PhaseTasks, Reflectors, StepResult, TileReference, load_array, spill_array
from .tile_layout import TileLayout


@dataclass(frozen=True)
class TiledFactors:
    """The result of `factor_tiles`."""

    layout: TileLayout
    r_factor: Any  # A NumPy or a temporary array, with a non-negative diagonal.
    signs: np.ndarray  # The factor ±1 of each row of R that made the diagonal non-negative.
    reflectors: dict[Step, Reflectors]


def create_tiled_array(
    executor: Executor, shape: tuple[int, int], dtype: np.dtype, tile_size: int, fits_memory: bool
) -> Any:
    """Return an array of zeros in which tasks can write whole tiles concurrently."""
    if fits_memory and not executor.scheduler.is_remote:
        return np.zeros(shape, dtype)
    executor.require_scratch_directory("A QR")
    return TemporaryArray(executor.scratch_parent, shape, dtype, get_tile_chunks(shape, tile_size))


def get_tile_chunks(shape: tuple[int, ...], tile_size: int) -> tuple[int, ...]:
    return tuple(min(tile_size, length) for length in shape)


def factor_tiles(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    layout: TileLayout,
    scaling: Scaling,
    keep_reflectors: bool = False,
    directory: Path | None = None,
) -> TiledFactors:
    """Factor `matrix` in one pass. Kept reflectors go to `directory`, or else stay in memory."""
    if matrix.blocks.partitions.has_eager_dependencies:
        # The tasks that compute a Dask array input cannot be throttled by gate tasks.
        available_bytes = context.budget.available_bytes - layout.estimate_bytes(context, matrix)
        matrix = context.cache(matrix, available_bytes // 2)
    shape = layout.rank, layout.column_count
    fits_memory = (
        not layout.spills_r_factor
        and FLOAT64.itemsize * shape[0] * shape[1] <= context.budget.available_bytes / 2
    )
    r_factor = create_tiled_array(context, shape, FLOAT64, layout.tile_size, fits_memory)
    spill_directory = context.require_scratch_directory("A QR") if layout.spills_r_factor else None
    phases = PhaseTasks(context.scheduler.is_remote, spill_directory)

    builder = _GraphBuilder(context, matrix, layout, scaling, phases)
    builder.add_steps()
    source_steps = [step for step in layout.schedule if step == step.source]
    reflector_keys = [
        builder.add_reflector_task(step, directory) for step in source_steps if keep_reflectors
    ]
    output_keys = reflector_keys + builder.add_write_tasks(r_factor)
    step_keys = [builder.get_key(step) for step in layout.schedule]
    # The gates bound the memory, so the concurrency is not limited.
    results = context.run_graph(
        "QR", builder.tasks, output_keys, step_keys, matrix.blocks.partitions.reads_input
    )
    results = context.scheduler.gather(results)
    reflectors = dict(zip(source_steps, results[: len(reflector_keys)], strict=False))
    return TiledFactors(
        layout, r_factor, np.concatenate(results[len(reflector_keys) :]), reflectors
    )


class _GraphBuilder:
    def __init__(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        layout: TileLayout,
        scaling: Scaling,
        phases: PhaseTasks,
    ) -> None:
        self._partitions = matrix.blocks.partitions
        self._layout = layout
        self._phases = phases
        self._token = uuid4().hex
        self.tasks: Graph = dict(self._partitions.graph)
        self._boundaries = np.cumsum([0, *context.compute_partition_lengths(matrix)])
        self._transforms = add_shared_value(
            self.tasks, "transforms", matrix.compose_pending_transforms()
        )
        self._scaling = add_shared_value(self.tasks, "scaling", scaling)
        self._weights = add_shared_value(self.tasks, "weights", matrix.sample_weights)
        self._last_step: dict[Tile, Step] = {}
        self._gates: dict[int, TaskRef] = {}  # The dependency of the read of each tile row.
        self._next_gates: dict[Step, TaskRef] = {}  # The gate that depends on each step's row.

    def get_key(self, step: Step) -> tuple[Any, ...]:
        return f"{step.phase}-{self._token}", step.stage, step.row, step.column

    def _add_task(
        self, name: str, index: tuple[int, ...], function: Any, *arguments: Any
    ) -> TaskRef:
        key: Any = f"{name}-{self._token}", *map(int, index)
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def add_steps(self) -> None:
        for segment in self._layout.schedule.segments[: self._layout.domain_count]:
            # The last step of a row depends on all its other steps, so the gate needs only it.
            for row, step in {step.row: step for step in segment.steps}.items():
                if row + self._layout.window_size <= segment.steps[-1].row:
                    gate = self._add_task(
                        "row_done", (row,), mark_complete, TaskRef(self.get_key(step))
                    )
                    self._gates[row + self._layout.window_size] = gate
            for step in segment.steps:
                next_gate = self._gates.get(step.row + self._layout.window_size)
                if next_gate:
                    self._next_gates[step] = next_gate
        for step in self._layout.schedule:
            source = None if step == step.source else TaskRef(self.get_key(step.source))
            references = map(self._add_tile_reference, step.tiles)
            self._add_task(
                step.phase,
                self.get_key(step)[1:],
                getattr(self._phases, f"run_{step.phase}_step"),
                source,
                *references,
            )
            self._last_step.update(dict.fromkeys(step.tiles, step))

    def _add_tile_reference(self, tile: Tile) -> List:
        writer = self._last_step.get(tile)
        if writer:
            return List(TaskRef(self.get_key(writer)), writer.tiles.index(tile))
        layout = self._layout
        rows = layout.get_slice(tile[0], layout.row_count)
        columns = layout.get_slice(tile[1], layout.column_count)
        first, last = np.searchsorted(self._boundaries, [rows.start, rows.stop - 1], "right") - 1
        partitions = List(*(self._add_read_task(partition) for partition in range(first, last + 1)))
        relative_rows = slice(
            rows.start - self._boundaries[first], rows.stop - self._boundaries[first]
        )
        tile_task = self._add_task(
            "tile",
            tile,
            _create_tile,
            partitions,
            relative_rows,
            columns,
            self._scaling,
            self._weights,
            self._gates.get(tile[0]),
        )
        return List(tile_task, 0)

    def _add_read_task(self, partition: int) -> TaskRef:
        first_row = int(self._boundaries[partition]) // self._layout.tile_size
        last_row = int(self._boundaries[partition + 1] - 1) // self._layout.tile_size
        # A partition that overlaps the first tile rows of a domain has no gate.
        gates = [self._gates.get(row) for row in range(first_row, max(first_row, last_row) + 1)]
        gate = gates[0] if all(gates) else None
        return self._add_task(
            "read",
            (partition,),
            _read_partition,
            self._transforms,
            self._partitions.partitions[partition],
            gate,
        )

    def add_reflector_task(self, step: Step, directory: Path | None) -> Any:
        """Add a task that stores the reflectors of `step`, and return its key.

        The next gate depends on it, so that reflectors do not accumulate in memory.
        """
        reflector_task = self._add_task(
            "reflectors",
            (step.stage, step.pivot, step.row),
            _store_reflectors,
            TaskRef(self.get_key(step)),
            directory,
        )
        gate = self._next_gates.get(step)
        if gate:
            self.tasks[gate.key] = Task(
                gate.key, mark_complete, *self.tasks[gate.key].args, reflector_task
            )
        return reflector_task.key

    def add_write_tasks(self, r_factor: Any) -> list[Any]:
        """Add tasks that write the tiles of R. Those on the diagonal give their rows' signs."""
        target = add_shared_value(self.tasks, "r_factor", r_factor)
        keys = []
        last_step = TaskRef(self.get_key(self._layout.schedule.segments[-1].steps[-1]))
        released = self._add_task("release_memory", (0,), _release_memory, last_step)
        for row in range(min(self._layout.grid_shape)):
            for column in range(row, self._layout.grid_shape[1]):
                offset = row * self._layout.tile_size, column * self._layout.tile_size
                references = (
                    self._add_tile_reference((row, row)),
                    self._add_tile_reference((row, column)),
                )
                keys.append(
                    self._add_task(
                        "write", (row, column), _write_tile, *references, target, offset, released
                    ).key
                )
        return keys


def _read_partition(
    apply_transforms: BlockFunction, partition: Iterable[IndexedBlock], _gate: None
) -> CachedPartition:
    indexed_blocks = chain.from_iterable(map(apply_transforms, partition))
    reuses_memory = getattr(partition, "reuses_memory", True)
    return CachedPartition(
        [
            IndexedBlock.concatenate([indexed_block], ROWS) if reuses_memory else indexed_block
            for indexed_block in indexed_blocks
        ]
    )


def _create_tile(
    partitions: list[CachedPartition],
    rows: slice,
    columns: slice,
    scaling: Scaling,
    sample_weights: np.ndarray | None,
    _gate: None,
) -> StepResult:
    """Return one dense, scaled tile. `rows` counts from the start of the first partition."""
    tile = np.empty((rows.stop - rows.start, columns.stop - columns.start), order="F")
    start = 0
    for indexed_block in chain.from_iterable(partitions):
        row_count, column_count = indexed_block.block.shape
        overlap_start = max(rows.start, start)
        overlap_stop = min(rows.stop, start + row_count)
        if overlap_start < overlap_stop:
            column_mask = np.zeros(column_count, bool)
            column_mask[columns] = True
            selection = indexed_block.slice_rows(overlap_start - start, overlap_stop - start)
            selection = apply_weights(sample_weights, selection.select_columns(column_mask))
            target = tile[overlap_start - rows.start :]
            for row_slice, values in selection.block.iter_tiles(
                scaling.to_affine(selection), FLOAT64
            ):
                target[row_slice] = values
        start += row_count
    return StepResult((tile,))


def _store_reflectors(step_result: StepResult, directory: Path | None) -> Reflectors:
    assert step_result.reflectors is not None
    return Reflectors(
        *(spill_array(load_array(array), directory) for array in step_result.reflectors)
    )


def _release_memory(_last_step: StepResult) -> None:
    """Return the freed tile memory to the operating system, before R is assembled."""
    release_freed_memory()


def _write_tile(
    diagonal: TileReference,
    reference: TileReference,
    target: Any,
    offset: tuple[int, int],
    _released: None,
) -> np.ndarray:
    r_factor, tile = (load_array(result.tiles[index]) for result, index in (diagonal, reference))
    signs = np.where(r_factor.diagonal() < 0, -1.0, 1.0)
    top, left = offset
    # Adding 0.0 turns -0.0 into 0.0.
    target[top : top + len(tile), left : left + tile.shape[1]] = tile * signs[:, None] + 0.0
    return signs if top == left else signs[:0]
