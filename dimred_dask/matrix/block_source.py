"""The origin of a matrix's blocks: the input, a cache, or a transposed copy."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from dask.task_spec import List, Task, TaskRef

from ..blocks import COLUMNS, ROWS, IndexedBlock
from ..blocks.indexed_block import coalesce_blocks
from ..execution import PartitionSet, Reduction
from ..execution.cache import CachedPartition, cache_partition
from ..execution.graphs import Graph, create_unique_name
from ..readers.source import ReadRequest, Source
from .transforms import BlockFunction

RowSizes = tuple[np.ndarray, np.ndarray]  # The indices of rows, and the bytes of each.

_BLOCKS_PER_WORKER = 8  # A worker's memory holds this many blocks: slices, copies and products.


@dataclass(frozen=True)
class BlockSource:
    """The partitions of a matrix, with the sizes that a plan needs."""

    partitions: PartitionSet
    request: ReadRequest
    feature_major: bool
    # The source's row or column index at which each partition starts, followed by the stop index.
    boundaries: np.ndarray
    block_bytes: int
    buffer_bytes: int = 0  # The size of a reader's buffers, excluding its block.
    applied_transform_count: int = 0  # The number of transforms already applied to the blocks.
    cached_bytes: int = 0  # An estimate of the memory that its cache takes.

    @classmethod
    def from_source(cls, source: Source, request: ReadRequest) -> BlockSource:
        layout = source.create_layout(request)
        partitions = PartitionSet(
            layout.partitions,
            reads_input=True,
            graph=layout.graph,
            has_eager_dependencies=bool(layout.graph),
        )
        return cls(
            partitions,
            request,
            layout.feature_major,
            layout.boundaries,
            layout.block_bytes,
            layout.buffer_bytes,
        )

    @property
    def uses_job_scratch(self) -> bool:
        """Whether the client holds partitions whose files are deleted when the job ends."""
        return any(
            isinstance(partition, CachedPartition) and partition.uses_job_scratch
            for partition in self.partitions.partitions
        )

    def create_transposed(self, transposed_cache: PartitionSet, row_sizes: RowSizes) -> BlockSource:
        """Return the blocks along the other axis, from a cache of the transpose of each block.

        Each new block concatenates the same row slice of every cached block. That slice is
        contiguous in a spilled block's file.
        """
        request = self.request
        row_indices, row_bytes = row_sizes
        block_bytes = max(
            self.block_bytes, request.worker_bytes // _BLOCKS_PER_WORKER, int(row_bytes.max())
        )
        bytes_per_worker = max(self.block_bytes, int(row_bytes.sum()) // request.worker_count, 1)
        block_bytes = min(block_bytes, bytes_per_worker)
        byte_limit_offsets = np.flatnonzero(np.diff((np.cumsum(row_bytes) - 1) // block_bytes)) + 1
        row_count = len(row_indices)
        bounds = np.union1d(
            byte_limit_offsets, [*range(0, row_count, request.max_partition_rows), row_count]
        )

        groups = request.group_blocks(bounds)
        graph = Graph()
        cached_partitions = add_gather_task(graph, transposed_cache)
        tasks = [Task(None, _TransposedPartition, cached_partitions, group) for group in groups]
        boundaries = np.array([*(row_indices[group[0]] for group in groups), row_indices[-1] + 1])
        partitions = PartitionSet(tasks, reads_input=False, graph=graph)
        return BlockSource(partitions, request, not self.feature_major, boundaries, block_bytes)


def add_gather_task(graph: Graph, cache: PartitionSet) -> TaskRef:
    """Add a task that lists all partitions of `cache` on a worker, instead of on the client."""
    key = create_unique_name("partitions")
    graph[key] = Task(key, list, List(*cache.partitions))
    return TaskRef(key)


def cache_transformed_partition(
    apply_transforms: BlockFunction,
    block_bytes: int,
    convert_block: Callable[[IndexedBlock], IndexedBlock] | None,
    memory_limit_bytes: float,
    spill_directory: Path | None,
    partition: Iterable[IndexedBlock],
) -> CachedPartition:
    """Store the transformed blocks of `partition`, on disk beyond `memory_limit_bytes`.

    `convert_block` is applied after small blocks have been concatenated up to `block_bytes`.
    """
    indexed_blocks = coalesce_blocks(
        chain.from_iterable(map(apply_transforms, partition)), block_bytes
    )
    if convert_block:
        indexed_blocks = map(convert_block, indexed_blocks)
    return cache_partition(indexed_blocks, memory_limit_bytes, spill_directory)


class RowSizeReduction(Reduction[RowSizes | None, RowSizes]):
    """The total bytes of each row, over blocks that all have the same rows."""

    def __init__(self, min_value_bytes: int) -> None:
        self._min_value_bytes = min_value_bytes

    def start(self) -> None:
        return None

    def update(self, state: RowSizes | None, indexed_block: IndexedBlock) -> RowSizes | None:
        value_counts = indexed_block.block.count_row_entries()
        value_bytes = indexed_block.block.nbytes / max(int(value_counts.sum()), 1)
        row_bytes = (value_counts * max(value_bytes, self._min_value_bytes)).astype(np.int64) + 1
        return self.merge(state, (indexed_block.axis_indices[ROWS].copy(), row_bytes))

    def merge(self, left: RowSizes | None, right: RowSizes | None) -> RowSizes | None:
        return (left[0], left[1] + right[1]) if left and right else left or right

    def finish(self, state: Any) -> RowSizes:
        return state


@dataclass(frozen=True)
class _TransposedPartition:
    cached_partitions: list[CachedPartition]
    bounds: np.ndarray

    def __iter__(self) -> Iterator[IndexedBlock]:
        for start, stop in pairwise(self.bounds):
            # Each slice is copied immediately. Otherwise all scratch files would be open at the
            # same time.
            indexed_blocks = chain.from_iterable(self.cached_partitions)
            slices = [
                IndexedBlock.concatenate([indexed_block.slice_rows(start, stop)], ROWS)
                for indexed_block in indexed_blocks
            ]
            yield IndexedBlock.concatenate(slices, COLUMNS)
