"""The source for genotype calls from one or more files."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...blocks import ROWS, DosageBlock, GenotypeBlock, IndexedBlock, PackedGenotypeBlock
from ..source import PartitionLayout, ReadRequest, Source

# A block of this size has several thousand rows, which amortize the lookup tables of a packed
# matrix product.
_BLOCK_BYTES = 10 << 20
# Each variant also needs a few hundred bytes for its standardized values and products.
_MAX_BLOCK_VARIANTS = 1 << 15
_UNPACKED_CALL_BYTES = 8  # As float64.


class GenotypeFile(ABC):
    """A file of genotype calls. An instance is cheap to pickle, and holds no open file."""

    shape: tuple[int, int]  # The shape in the file's orientation.
    encoding: type[GenotypeBlock] = PackedGenotypeBlock
    variant_axis = ROWS
    chunk_rows = 1  # The unit of decoding: reading fewer rows costs the same.
    is_directly_readable = False  # Whether the file has the same encoding as the blocks.
    is_seekable = True  # Whether the time to reach a row is independent of its index.
    can_skip_rows = False  # Whether `read_rows` is efficient for any subset of the rows.

    @abstractmethod
    def read_slabs(self, bounds: np.ndarray) -> Iterator[GenotypeBlock]:
        """Yield the rows between each two consecutive `bounds` as one block, called a slab.

        Each slab is valid only until the next is read.
        """

    def read_rows(self, row_indices: np.ndarray, block_rows: int) -> Iterator[GenotypeBlock]:
        """Yield the rows at the ascending `row_indices`, in blocks of at most `block_rows`."""
        for run in np.split(row_indices, np.flatnonzero(np.diff(row_indices) > 1) + 1):
            bounds = np.append(run[:: max(block_rows, self.chunk_rows)], run[-1] + 1)
            for slab in self.read_slabs(bounds):
                for start in range(0, slab.shape[0], block_rows):
                    yield slab.slice_rows(start, start + block_rows)

    def get_buffer_bytes(self, row_count: int) -> int:
        """Return the memory needed to read `row_count` rows, in addition to their block."""
        return 0

    def count_unwritten_chunks(self) -> int:
        """Return the number of chunks that the store lacks."""
        return 0


class GenotypeSource(Source):
    """The concatenation of the rows of `files`."""

    is_sparse = False
    in_memory = False

    def __init__(self, name: str, files: Sequence[GenotypeFile]) -> None:
        shape = sum(file.shape[0] for file in files), files[0].shape[1]
        super().__init__(name, shape, np.dtype(np.int8), files[0].variant_axis == ROWS)
        self.files = files
        self.nnz = shape[0] * shape[1]
        has_dosages = any(file.encoding is DosageBlock for file in files)
        self.encoding = DosageBlock if has_dosages else PackedGenotypeBlock
        self.is_directly_readable = all(file.is_directly_readable for file in files)
        self.can_skip_features = all(file.can_skip_rows for file in files)

    def count_unwritten_chunks(self) -> int:
        return sum(file.count_unwritten_chunks() for file in self.files)

    def read_rows(self, row_indices: np.ndarray) -> Iterator[GenotypeBlock]:
        """Yield the rows at the ascending `row_indices`, without reading the others."""
        file_start = 0
        block_rows = max(1, _BLOCK_BYTES // self.file_shape[1])
        for file in self.files:
            indices = row_indices - file_start
            indices = indices[(indices >= 0) & (indices < file.shape[0])]
            file_start += file.shape[0]
            if len(indices):
                yield from file.read_rows(indices, block_rows)

    def create_layout(self, request: ReadRequest) -> PartitionLayout:
        assert self.encoding is not None
        total_rows, column_count = self.file_shape
        packed_bytes = self.encoding.bytes_per_call
        call_bytes = packed_bytes if request.keep_packed else _UNPACKED_CALL_BYTES
        block_calls = request.compute_block_values(
            self.nnz, int(_BLOCK_BYTES / call_bytes), call_bytes
        )
        row_limit = _MAX_BLOCK_VARIANTS if self.is_transposed else request.max_partition_rows
        block_rows = max(1, min(block_calls // column_count, row_limit))
        if self.is_transposed:
            # `max_partition_rows` bounds the scores of a partition of samples, so it does not apply
            # to a partition of variants.
            request = replace(request, max_partition_rows=total_rows)

        partitions = []
        boundaries = []
        row_offset = 0
        max_block_rows = 0
        buffer_bytes = 0
        for file in self.files:
            row_count = file.shape[0]
            slab_rows = max(block_rows // file.chunk_rows, 1) * file.chunk_rows
            if row_count:
                worker_count = math.ceil(request.worker_count * row_count / total_rows)
                file_request = replace(request, worker_count=worker_count)
                slab_bounds = np.append(np.arange(0, row_count, slab_rows), row_count)
                for bounds in _group_slabs(file, file_request, slab_bounds):
                    partitions.append(
                        _GenotypePartition(file, bounds, row_offset, self.encoding, block_rows)
                    )
                    boundaries.append(row_offset + bounds[0])
            row_offset += row_count
            slab_rows = min(slab_rows, row_count)
            # A slab needs memory of its own only if it is split into several blocks.
            is_split = slab_rows > block_rows
            slab_bytes = int(slab_rows * column_count * packed_bytes) if is_split else 0
            max_block_rows = max(max_block_rows, min(slab_rows, block_rows))
            buffer_bytes = max(buffer_bytes, slab_bytes + file.get_buffer_bytes(slab_rows))
        return PartitionLayout(
            partitions,
            np.array([*boundaries, row_offset]),
            feature_major=self.is_transposed,
            block_bytes=int(max_block_rows * column_count * call_bytes) + 1,
            buffer_bytes=buffer_bytes,
        )


def _group_slabs(file: GenotypeFile, request: ReadRequest, bounds: np.ndarray) -> list[np.ndarray]:
    """Return the slab bounds of each partition. A non-seekable file has a partition per worker."""
    if file.is_seekable:
        return request.group_blocks(bounds)
    slab_groups = np.array_split(np.arange(len(bounds) - 1), request.worker_count)
    return [bounds[slabs[0] : slabs[-1] + 2] for slabs in slab_groups if len(slabs)]


@dataclass(frozen=True)
class _GenotypePartition:
    """Consecutive slabs of one file, whose first row has the index `row_offset` in the source."""

    file: GenotypeFile
    slab_bounds: np.ndarray
    row_offset: int
    encoding: type[GenotypeBlock]
    max_block_rows: int

    def select_features(self, indices: np.ndarray) -> _SelectedVariants:
        """Return the partition with only those of its variants that are in the sorted `indices`."""
        start, stop = np.searchsorted(indices, self.row_offset + self.slab_bounds[[0, -1]])
        return _SelectedVariants(self, indices[start:stop])

    def __iter__(self) -> Iterator[IndexedBlock]:
        column_indices = np.arange(self.file.shape[1])
        feature_major = self.file.variant_axis == ROWS
        start = self.row_offset + self.slab_bounds[0]
        for slab in map(self.encoding.from_block, self.file.read_slabs(self.slab_bounds)):
            for offset in range(0, slab.shape[0], self.max_block_rows):
                block = slab.slice_rows(offset, offset + self.max_block_rows)
                row_indices = np.arange(start, start + block.shape[0])
                start += block.shape[0]
                yield IndexedBlock.from_axis_indices(
                    block, row_indices, column_indices, feature_major
                )


@dataclass(frozen=True)
class _SelectedVariants:
    """The variants of `partition` at the ascending `feature_indices` of the source."""

    partition: _GenotypePartition
    feature_indices: np.ndarray

    def select_features(self, indices: np.ndarray) -> _SelectedVariants:
        return self.partition.select_features(indices)

    def __iter__(self) -> Iterator[IndexedBlock]:
        partition = self.partition
        indices = self.feature_indices
        if len(indices) == 0:
            return
        sample_indices = np.arange(partition.file.shape[1])
        blocks = partition.file.read_rows(indices - partition.row_offset, partition.max_block_rows)
        for block in map(partition.encoding.from_block, blocks):
            yield IndexedBlock(block, sample_indices, indices[: block.shape[0]], feature_major=True)
            indices = indices[block.shape[0] :]
