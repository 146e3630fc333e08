"""An iterator of row blocks: the validation of its blocks, and its copy for repeated passes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..blocks import DenseBlock, IndexedBlock, SparseBlock
from ..blocks.block import select_exact_float_dtype
from ..blocks.indexed_block import coalesce_blocks
from ..errors import DimredError, InputError
from ..execution.cache import CachedPartition, cache_partition
from ..readers.inputs import open_matrix
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.source import PartitionLayout, ReadRequest, Source
from ..storage.labels import Labels
from ..storage.temporary_arrays import ScratchDirectory

SOURCE_NAME = "The iterator"
_BLOCK_BYTES = 1 << 23
_BLOCK_ROWS = 1 << 14
_IN_MEMORY_BYTES = 1 << 24  # Only blocks beyond this size go to files.


def consume_iterator(blocks: Iterator[Any], scratch_parent: Path) -> LabeledMatrix:
    """Store `blocks`, each an in-memory matrix of any type that `open` accepts, as one input."""
    reader = IteratorReader(blocks)
    indexed_blocks = coalesce_blocks(chain.from_iterable(reader.iter_blocks()), _BLOCK_BYTES)
    cache = cache_partition(indexed_blocks, _IN_MEMORY_BYTES, ScratchDirectory(scratch_parent))
    return reader.add_labels(_CopiedSource(reader, cache))


class IteratorReader:
    """Checks that the blocks have the features of the first one, and indexes their rows.

    The constructor requests the first block. The counts describe the rows that have been read.
    """

    def __init__(self, blocks: Iterator[Any]) -> None:
        self._blocks = blocks
        self._sample_names: list[Any] = []  # An entry for each block.
        # A list, so that `iter_blocks` can release the block.
        self._unread = [self._open_block(block) for block in islice(blocks, 1)]
        if not self._unread:
            raise InputError(
                f"{SOURCE_NAME} yielded no blocks. It can be consumed only once: create a new one."
            )
        self.features = self._unread[0].features.load()
        # The feature names of the first block that has any.
        self._feature_names = self.features.read_names()
        self.is_sparse = self._unread[0].source.is_sparse
        self.dtype = self._unread[0].dtype
        self.row_count = 0
        self.nnz = 0

    def iter_blocks(self, max_bytes: int = _BLOCK_BYTES) -> Iterator[Iterator[IndexedBlock]]:
        """Yield each block of the iterator as row slices of up to about `max_bytes`.

        A slice may share the memory of the block, which the iterator may reuse.
        """
        yield self._split_block(self._unread.pop(), max_bytes)
        # Unlike a loop variable, `map` holds no block while the iterator creates the next one.
        yield from map(
            partial(self._split_block, max_bytes=max_bytes), map(self._open_block, self._blocks)
        )

    def describe_discarded(self) -> LabeledMatrix:
        """Return the shape and the labels of the rows that have been read, without their values."""
        return self.add_labels(_DiscardedSource(self, self.row_count))

    def describe_unread(self) -> LabeledMatrix:
        """Return the features, with one placeholder sample, for use before any row is read."""
        return LabeledMatrix(_DiscardedSource(self, 1), Labels(1), self.features)

    def add_labels(self, source: Source) -> LabeledMatrix:
        """Return `source` with the labels of the rows that have been read."""
        has_names = all(names is not None for names in self._sample_names)
        names = np.concatenate(self._sample_names) if has_names else None
        return LabeledMatrix(source, Labels(self.row_count, names), self.features)

    @property
    def _block_name(self) -> str:
        return f"{SOURCE_NAME}'s block {len(self._sample_names)} (counting from 0)"

    def _open_block(self, block: Any) -> LabeledMatrix:
        try:
            return open_matrix(block.tocsr() if hasattr(block, "tocsr") else block)
        except ValueError as error:  # NumPy raises it for a tuple such as (X, y).
            raise InputError(f"{self._block_name}: {error}") from None

    def _split_block(self, data: LabeledMatrix, max_bytes: int) -> Iterator[IndexedBlock]:
        block_name = self._block_name
        self._check_features(block_name, data)
        self._sample_names.append(data.sample_names if data.shape[0] else np.empty(0, str))
        self.dtype = np.result_type(self.dtype, data.dtype)
        if not data.shape[0]:
            return
        request = ReadRequest(select_exact_float_dtype(data.dtype), 1, 4 * max_bytes, _BLOCK_ROWS)
        layout = data.source.with_name(block_name).create_layout(request)
        if layout.feature_major or layout.graph:
            raise InputError(
                f"{block_name} is lazy or stored by columns. Yield NumPy or CSR arrays."
            )
        first_row = self.row_count
        for indexed_block in chain.from_iterable(layout.partitions):
            encoded = (
                SparseBlock.from_block(indexed_block.block)
                if self.is_sparse
                else DenseBlock(indexed_block.block.to_dense())
            )
            self.nnz += encoded.values.size
            self.row_count += encoded.shape[0]
            yield replace(
                indexed_block.with_block(encoded), samples=indexed_block.samples + first_row
            )

    def _check_features(self, block_name: str, data: LabeledMatrix) -> None:
        if data.shape[1] != self.features.size or not data.shape[1]:
            raise InputError(
                f"{block_name} has {data.shape[1]} features; the first has {self.features.size}."
            )
        names = data.features.read_names()
        if self._feature_names is None:
            self._feature_names = names
        elif names is not None and not np.array_equal(self._feature_names, names):
            raise InputError(
                f"{block_name} differs from an earlier block in its feature names or their order."
            )


class _IteratorSource(Source):
    in_memory = False

    def __init__(self, reader: IteratorReader, row_count: int) -> None:
        super().__init__(SOURCE_NAME, (row_count, reader.features.size), reader.dtype, False)
        self.is_sparse = reader.is_sparse
        self.nnz = reader.nnz


class _DiscardedSource(_IteratorSource):
    """The shape of an iterator whose rows are not kept."""

    def create_layout(self, request: ReadRequest) -> PartitionLayout:
        return PartitionLayout([_DiscardedPartition()], np.array([0, self.shape[0]]), False, 0, 0)


class _DiscardedPartition:
    def __iter__(self) -> Iterator[IndexedBlock]:
        raise DimredError(f"{SOURCE_NAME} cannot be read again, because its rows were not kept.")


class _CopiedSource(_IteratorSource):
    def __init__(self, reader: IteratorReader, cache: CachedPartition) -> None:
        super().__init__(reader, reader.row_count)
        self._cache = cache

    def create_layout(self, request: ReadRequest) -> PartitionLayout:
        bounds = np.cumsum([0, *(indexed_block.block.shape[0] for indexed_block in self._cache)])
        boundaries = np.array([*(group[0] for group in request.group_blocks(bounds)), bounds[-1]])
        partitions = [
            _Partition(CachedPartition(self._cache.indexed_blocks[start:stop]), request.dtype)
            for start, stop in pairwise(np.searchsorted(bounds, boundaries))
        ]
        return PartitionLayout(partitions, boundaries, False, 2 * _BLOCK_BYTES, 0)


@dataclass(frozen=True)
class _Partition:
    indexed_blocks: Iterable[IndexedBlock]
    dtype: np.dtype

    def __iter__(self) -> Iterator[IndexedBlock]:
        return (
            indexed_block.with_block(indexed_block.block.astype(self.dtype))
            for indexed_block in self.indexed_blocks
        )
