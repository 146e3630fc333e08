"""Lazy subsets of stored rows. Unlike a sample filter, a subset numbers its rows consecutively."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..blocks import IndexedBlock
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.source import PartitionLayout, ReadRequest, Source
from ..storage.labels import CategoryColumn, Column, GatheredColumn, Labels


def select_rows(data: LabeledMatrix, row_indices: np.ndarray) -> LabeledMatrix:
    """Return the rows of the stored matrix `data` at the ascending, non-empty `row_indices`."""
    if len(row_indices) == data.shape[0]:
        return data
    identifiers = data.samples.identifiers
    samples = Labels(
        len(row_indices),
        None if identifiers is None else _select_entries(identifiers, row_indices),
        {
            name: _select_entries(column, row_indices)
            for name, column in data.samples.annotations.items()
        },
    )
    return replace(data, source=_SubsetSource(data.source, row_indices), samples=samples)


def _select_entries(column: Column, row_indices: np.ndarray) -> Column:
    """Return the entries at `row_indices`, without the categories that only other rows have."""
    if not isinstance(column, CategoryColumn):
        return GatheredColumn(column, row_indices)
    codes = column.codes[:][row_indices]
    used_codes = np.unique(codes[codes >= 0])
    new_codes = np.where(codes >= 0, np.searchsorted(used_codes, codes), -1)
    return CategoryColumn(new_codes.astype(codes.dtype), column.categories[used_codes])


class _SubsetSource(Source):
    """The rows of `source` at `row_indices`. A partition without any of them is not read."""

    in_memory = False

    def __init__(self, source: Source, row_indices: np.ndarray) -> None:
        shape = len(row_indices), source.shape[1]
        super().__init__(source.name, shape, source.dtype, is_transposed=False)
        self._source = source
        self._row_indices = row_indices
        self.is_sparse = source.is_sparse
        self.encoding = source.encoding
        self.nnz = math.ceil(source.nnz * len(row_indices) / source.shape[0])  # An estimate.

    def create_layout(self, request: ReadRequest) -> PartitionLayout:
        layout = self._source.create_layout(
            replace(request, feature_major=False, force_orientation=True)
        )
        boundaries = np.searchsorted(self._row_indices, layout.boundaries)
        bounds = zip(layout.partitions, boundaries, boundaries[1:], strict=False)
        partitions = [
            _SubsetPartition(partition, self._row_indices[start:stop], int(start))
            for partition, start, stop in bounds
            if start < stop
        ]
        return replace(
            layout,
            partitions=partitions,
            boundaries=np.unique(boundaries),
            buffer_bytes=layout.buffer_bytes + layout.block_bytes,  # The selected rows are a copy.
        )


@dataclass(frozen=True)
class _SubsetPartition:
    blocks: Iterable[IndexedBlock]
    row_indices: np.ndarray  # The indices of the selected rows in the whole matrix.
    first_sample: int  # The index of the first selected row in the subset.

    def __iter__(self) -> Iterator[IndexedBlock]:
        start = self.first_sample
        for indexed_block in self.blocks:
            is_selected = np.isin(indexed_block.samples, self.row_indices)
            stop = start + int(np.count_nonzero(is_selected))
            if start < stop:
                selected = indexed_block.select_samples(is_selected)
                yield replace(selected, samples=np.arange(start, stop))
            start = stop
