"""The source for dense arrays, in memory or in chunked storage."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ..blocks import DenseBlock, IndexedBlock
from ..storage.stored_array import Region, StoredArray
from .source import BlockValidator, PartitionLayout, ReadRequest, Source

# Enough rows to amortize the O(n_features²) work per block, within the two limits below.
_PREFERRED_BLOCK_ROWS = 8192
_MIN_BLOCK_VALUES = 1 << 21
_MAX_BLOCK_VALUES = 1 << 24
# An array in memory needs no decoding, so its blocks are sized for the CPU cache.
_CPU_CACHE_VALUES = 1 << 19


def to_ndarray(values: Any) -> np.ndarray:
    """Convert `values` to an ndarray. Masked values become NaN, so that they are rejected."""
    if np.ma.is_masked(values):
        return np.ma.filled(values.astype(np.float64), np.nan)
    return np.asarray(values)


def compute_block_rows(
    request: ReadRequest, row_count: int, column_count: int, in_memory: bool = False
) -> tuple[int, int]:
    """Return the preferred and the maximum number of rows in a dense block."""
    target = min(max(_PREFERRED_BLOCK_ROWS * column_count, _MIN_BLOCK_VALUES), _MAX_BLOCK_VALUES)
    if in_memory:
        target = min(target, max(4 * column_count**2, _CPU_CACHE_VALUES))
    total_values = row_count * column_count
    preferred_values = request.compute_block_values(total_values, target, request.dtype.itemsize)
    max_values = request.compute_block_values(
        total_values, _MAX_BLOCK_VALUES, request.dtype.itemsize
    )
    return max(1, preferred_values // column_count), max(1, max_values // column_count)


def split_slab(
    validator: BlockValidator, start: int, slab: np.ndarray, max_rows: int
) -> Iterator[IndexedBlock]:
    """Yield evenly sized blocks of `slab`, a range of rows or columns in the file's orientation."""
    rows = slab.T if validator.by_columns else slab
    for low, high in pairwise(_split_evenly(len(rows), max_rows)):
        values = rows[low:high]
        is_column_major = abs(values.strides[0]) < abs(values.strides[1])
        if is_column_major:
            block = DenseBlock(np.asarray(values.T, validator.dtype, "C")).transpose()
        else:
            block = DenseBlock(np.asarray(values, validator.dtype, "C"))
        yield validator.validate_block(start + low, block)


def _split_evenly(length: int, max_length: int) -> list[int]:
    """Return the bounds of the fewest near-equal ranges of at most `max_length`."""
    range_count = math.ceil(length / max_length)
    return [length * index // range_count for index in range(range_count + 1)]


class DenseSource(Source):
    """A dense stored array, read in slabs of whole chunks so that each is decoded once."""

    is_sparse = False

    def __init__(self, array: StoredArray, is_transposed: bool = False) -> None:
        super().__init__(array.name, array.shape, array.dtype, is_transposed)
        self._array = array
        self.in_memory = array.in_memory
        self.is_compressed = array.is_compressed
        self.nnz = self.shape[0] * self.shape[1]

    def count_unwritten_chunks(self) -> int:
        return self._array.count_unwritten_chunks()

    def create_layout(self, request: ReadRequest) -> PartitionLayout:
        array = self._array
        by_columns = self.should_read_by_columns(request, array.chunks, self.dtype.itemsize)
        validator = self.create_validator(by_columns, request.dtype, request.allow_missing)
        major_axis = int(by_columns)
        row_count = self.file_shape[major_axis]
        column_count = validator.column_count
        row_bytes = column_count * self.dtype.itemsize
        preferred_rows, max_rows = compute_block_rows(
            request, row_count, column_count, self.in_memory
        )

        chunk_rows = min(array.chunks[major_axis], row_count)
        slab_rows = max(preferred_rows // chunk_rows, 1) * chunk_rows
        max_slab_rows = max(request.worker_bytes, array.chunk_bytes) // row_bytes
        workers_per_chunk = request.worker_count // math.ceil(row_count / chunk_rows)
        part_count = min(workers_per_chunk, chunk_rows // max_rows)
        if part_count > 1 and 2 * array.chunk_bytes <= request.worker_bytes:
            # Workers that would be idle decode the same chunks, and each processes a part of them.
            max_slab_rows = min(max_slab_rows, math.ceil(chunk_rows / part_count))
        slab_bounds = _compute_slab_bounds(row_count, slab_rows, chunk_rows, max(max_slab_rows, 1))
        slab_bounds = array.align_slab_bounds(slab_bounds, major_axis)
        slab_rows = int(np.diff(slab_bounds).max())

        partitions = []
        for bounds in request.group_blocks(slab_bounds):
            region = _get_slab_region(validator, bounds[0], bounds[-1])
            partitions.append(
                _DensePartition(array.restrict_to_region(region), validator, bounds, max_rows)
            )
        slab_bytes = 0 if self.in_memory else min(slab_rows, row_count) * row_bytes
        # Decoding holds the encoded chunk, and a decoded copy unless it can write into the slab.
        decodes_in_place = (
            array.chunks == (chunk_rows, column_count)
            and row_count % chunk_rows == 0
            and slab_rows % chunk_rows == 0
            and not by_columns
        )
        return PartitionLayout(
            partitions,
            np.array([*(partition.slab_bounds[0] for partition in partitions), row_count]),
            validator.feature_major,
            block_bytes=min(slab_rows, max_rows, row_count) * column_count * request.dtype.itemsize,
            buffer_bytes=slab_bytes + (1 if decodes_in_place else 2) * array.chunk_bytes,
        )


def _compute_slab_bounds(
    row_count: int, slab_rows: int, chunk_rows: int, max_slab_rows: int
) -> np.ndarray:
    """Return the bounds of slabs of whole chunks, or of equal parts of a chunk that is too tall."""
    if chunk_rows <= max_slab_rows:
        slab_rows = min(slab_rows, max_slab_rows // chunk_rows * chunk_rows)
        return np.append(np.arange(0, row_count, slab_rows), row_count)
    starts = [
        start + offset
        for start in range(0, row_count, chunk_rows)
        for offset in _split_evenly(min(chunk_rows, row_count - start), max_slab_rows)[:-1]
    ]
    return np.array([*starts, row_count])


def _get_slab_region(validator: BlockValidator, start: int, stop: int) -> Region:
    """Return the region of the file from `start` to `stop` along the major axis."""
    region = slice(int(start), int(stop)), slice(0, validator.column_count)
    return region[::-1] if validator.by_columns else region


@dataclass(frozen=True)
class _DensePartition:
    """Consecutive slabs of a dense array, which are read into one reused buffer."""

    array: StoredArray
    validator: BlockValidator
    slab_bounds: np.ndarray
    max_block_rows: int

    @property
    def reuses_memory(self) -> bool:
        """Whether reading a block overwrites an earlier one."""
        return len(self.slab_bounds) > 2 and not self.array.in_memory

    def __iter__(self) -> Iterator[IndexedBlock]:
        max_slab_values = np.diff(self.slab_bounds).max() * self.validator.column_count
        buffer = np.empty(max_slab_values, self.array.dtype)
        with self.array.open_reader() as read:
            for start, stop in pairwise(self.slab_bounds):
                region = _get_slab_region(self.validator, start, stop)
                row_count, column_count = (extent.stop - extent.start for extent in region)
                output = buffer[: row_count * column_count].reshape(row_count, column_count)
                slab = read(region, output)
                yield from split_slab(self.validator, start, slab, self.max_block_rows)
