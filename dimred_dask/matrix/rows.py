"""Outputs with a row for each sample of a sample-major matrix, such as scores."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from ..blocks import IndexedBlock
from ..errors import ClusterError
from ..execution import Executor
from ..execution.blas import limit_blas_threads
from ..execution.graphs import build_partition_graph, create_unique_name
from ..reductions import CollectReduction
from ..reductions.zarr_output import ArraySlice, ZarrWriteReduction
from ..storage.temporary_arrays import TemporaryArray, as_dask
from .context import ExecutionContext
from .matrix import TransformedMatrix
from .transforms import BlockFunction

ArrayFactory = Callable[[tuple[int, ...], np.dtype], Any]  # Creates a Zarr array to fill.

_MAX_GATHERED_BYTES = 1 << 24  # The limit for rows that a cluster sends to the client.
# With the threaded scheduler, rows up to this fraction of the available memory are computed
# eagerly.
_MAX_EAGER_FRACTION = 1 / 4
_INDEX_INTERVAL = 1 << 16


@dataclass(frozen=True)
class RowOutput:
    """The rows that `function` returns for each block of `matrix`, not computed yet."""

    name: str
    matrix: TransformedMatrix
    function: Callable[[IndexedBlock], np.ndarray]
    column_count: int
    dtype: np.dtype

    def compute_array(self, context: ExecutionContext) -> np.ndarray:
        """Return all rows in memory, from one pass."""
        if context.scheduler.is_remote:
            return np.concatenate(
                context.reduce(self.matrix, self.name, CollectReduction(self.function))
            )
        # Threads write their rows in place, which saves a second copy of all of them.
        locate_rows = self._create_row_locator(context)
        rows = np.empty(self._get_shape(context), self.dtype)
        write_block = partial(_write_block_rows, rows, locate_rows)
        context.reduce(self.matrix, self.name, CollectReduction(write_block, writes=True))
        return rows

    def compute_detached(self, context: ExecutionContext) -> Any:
        """Return rows that outlive `context`: NumPy for an input in memory, otherwise Dask."""
        rows = self.compute_stored(context)
        if rows is None:
            return self.create_lazy_array(context)
        return rows if self.matrix.source.in_memory else as_dask(rows)

    def compute_stored(self, context: ExecutionContext) -> np.ndarray | TemporaryArray | None:
        """Return the rows in memory or in scratch files, or None if they are best left lazy."""
        matrix = self.matrix
        if matrix.source.in_memory:
            return self.compute_array(context)
        max_bytes = (
            _MAX_GATHERED_BYTES
            if context.scheduler.is_remote
            else _MAX_EAGER_FRACTION * context.budget.available_bytes
        )
        byte_count = self._get_shape(context)[0] * self.column_count * self.dtype.itemsize
        if not matrix.blocks.partitions.reads_input and byte_count <= max_bytes:
            return self.compute_array(context)
        needs_cache = (
            matrix.input_blocks.feature_major
            or matrix.input_blocks.applied_transform_count > 0
            or matrix.input_blocks.uses_job_scratch
        )
        if needs_cache:
            context.require_scratch_directory(f"Keeping the {self.name}")
        # Pending input checks need the whole matrix and cannot run in lazy tasks, so they run in
        # the pass that writes the rows.
        if needs_cache or (context.get_pending_checks(matrix) and context.scheduler.shares_disk):
            return self.write_array(context, partial(TemporaryArray, context.scratch_parent))
        return None

    def write_array(self, context: ExecutionContext, create_array: ArrayFactory) -> Any:
        """Fill and return the array from `create_array`, in one pass."""
        locate_rows = self._create_row_locator(context)
        target = create_array(self._get_shape(context), self.dtype)
        context.reduce(self.matrix, self.name, ZarrWriteReduction(target, locate_rows))
        check_chunks_written(context, self.name, target)
        return target

    def _get_shape(self, context: ExecutionContext) -> tuple[int, int]:
        return context.get_shape(self.matrix)[0], self.column_count

    def _create_row_locator(
        self, context: ExecutionContext
    ) -> Callable[[IndexedBlock], ArraySlice]:
        mask = context.compute_sample_mask(self.matrix)
        row_index = None if mask is None else RowIndex.from_mask(mask)
        return partial(_compute_located_rows, row_index, self.function)

    def create_lazy_array(self, context: ExecutionContext) -> Any:
        """Return a Dask array whose tasks read the input."""
        from dask.array.core import Array

        matrix = replace(self.matrix, blocks=self.matrix.input_blocks)
        name = create_unique_name(self.name)
        empty = np.empty((0, self.column_count), self.dtype)
        apply_transforms = matrix.compose_pending_transforms()
        function = partial(_compute_partition_rows, apply_transforms, self.function, empty)
        chunks = tuple(context.compute_partition_lengths(matrix).tolist()), (self.column_count,)
        graph, keys = build_partition_graph(
            name, matrix.blocks.partitions, function, key_suffix=(0,)
        )
        guard = context.input_guard
        if guard and guard.fingerprint:
            # The rows may be computed long after the fit, when the input may have changed.
            check_key = create_unique_name("check")
            graph[check_key] = Task(check_key, guard.check_unchanged)
            for key in keys:
                rows_task = Task(None, graph[key].func, *graph[key].args)
                graph[key] = Task(key, _return_after_check, TaskRef(check_key), rows_task)
        return Array(graph, name, chunks, meta=empty)


@dataclass(frozen=True)
class RowIndex:
    """Maps a source's sample to its index among the kept samples, using one bit per sample."""

    bits: np.ndarray
    offsets: np.ndarray  # The number of kept samples before each multiple of `_INDEX_INTERVAL`.

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> RowIndex:
        starts = range(0, len(mask), _INDEX_INTERVAL)
        counts = [np.count_nonzero(mask[start : start + _INDEX_INTERVAL]) for start in starts]
        return cls(np.packbits(mask), np.cumsum([0, *counts]))

    def __getitem__(self, sample: int) -> int:
        interval, remainder = divmod(sample, _INDEX_INTERVAL)
        bits = self.bits[interval * _INDEX_INTERVAL // 8 : sample // 8 + 1]
        return int(self.offsets[interval] + np.count_nonzero(np.unpackbits(bits)[:remainder]))


def _compute_located_rows(
    row_index: RowIndex | None,
    function: Callable[[IndexedBlock], np.ndarray],
    indexed_block: IndexedBlock,
) -> ArraySlice:
    first_sample = int(indexed_block.samples[0])
    return first_sample if row_index is None else row_index[first_sample], function(indexed_block)


def _write_block_rows(
    rows: np.ndarray, locate_rows: Callable[[IndexedBlock], ArraySlice], indexed_block: IndexedBlock
) -> None:
    start, values = locate_rows(indexed_block)
    rows[start : start + len(values)] = values


def _return_after_check(_check: None, rows: np.ndarray) -> np.ndarray:
    return rows


def _compute_partition_rows(
    apply_transforms: BlockFunction,
    function: Callable[[IndexedBlock], np.ndarray],
    empty: np.ndarray,
    partition: Iterable[IndexedBlock],
) -> np.ndarray:
    with limit_blas_threads(1):  # Users compute these tasks themselves, outside any executor.
        block_rows = [
            function(indexed_block)
            for indexed_block in chain.from_iterable(map(apply_transforms, partition))
        ]
    return block_rows[0] if len(block_rows) == 1 else np.concatenate([empty, *block_rows])


def write_rows(
    executor: Executor,
    name: str,
    rows: Any,
    target: Any,
    reads_input: bool,
    max_concurrency: int | None = None,
) -> None:
    """Copy a NumPy or Dask array to the Zarr array `target`."""
    if isinstance(rows, np.ndarray):
        target[:] = rows
        return
    from dask.array.core import store
    from dask.core import flatten

    # Align the chunks with those of `target`, because concurrent writes to one chunk lose data.
    chunked = rows.rechunk(target.chunks, method="tasks")
    writes = store(chunked, target, lock=False, compute=False)
    keys = list(flatten(writes.__dask_keys__()))
    graph = dict(writes.__dask_graph__())
    results = executor.run_graph(name, graph, keys, keys, reads_input, max_concurrency)
    executor.scheduler.gather(results)
    check_chunks_written(executor, name, target)


def check_chunks_written(executor: Executor, name: str, target: Any) -> None:
    """Raise `ClusterError` if a worker that joined late wrote chunks to its local disk."""
    if not executor.scheduler.is_remote:
        return
    if getattr(target, "nchunks_initialized", np.inf) < getattr(target, "nchunks", 0):
        raise ClusterError(f"A worker wrote chunks of the {name} to a disk that is not shared.")
