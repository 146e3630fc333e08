"""Sources that are converted to a scratch copy before their blocks can be read."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from ..blocks import SparseBlock
from ..blocks.block import select_exact_float_dtype
from ..blocks.entries import CooEntries
from ..storage.raw_arrays import AppendableArray, RawArray
from ..storage.temporary_arrays import ScratchDirectory
from .source import PartitionLayout, ReadRequest, Source
from .sparse import SparseArrays, SparseSource

_SORT_BATCH_LENGTH = 1 << 21  # The number of entries that are sorted in memory at once.
_SCAN_BATCH_LENGTH = 1 << 20  # The number of entries that are read from scratch at once.


class DeferredSource(Source):
    """A source of known shape that calls `build_source` when its values are first needed.

    `nnz` is None for a dense matrix.
    """

    in_memory = False

    def __init__(
        self,
        name: str,
        shape: tuple[int, int],
        dtype: np.dtype,
        nnz: int | None,
        build_source: Callable[[], Source],
        is_transposed: bool = False,
        supports_sample_major: bool = True,
    ) -> None:
        super().__init__(name, shape, dtype, is_transposed)
        self.is_sparse = nnz is not None
        self.nnz = shape[0] * shape[1] if nnz is None else nnz
        self.supports_sample_major = supports_sample_major
        self._build_source = build_source
        self._source: Source | None = None

    def create_layout(self, request: ReadRequest) -> PartitionLayout:
        if self._source is None:
            self._source = self._build_source()
        return self._source.create_layout(request)


def build_csr_source(
    name: str,
    shape: tuple[int, int],
    dtype: np.dtype,
    scratch: Path | None,
    read_entries: Callable[[], Iterable[CooEntries]],
) -> Source:
    """Write a CSR matrix of samples × features to `scratch`, and return its source.

    `read_entries` yields batches of entries in any order. Their indices must be in bounds.
    """
    directory = ScratchDirectory(scratch)
    writers = [AppendableArray(name, directory, type_) for type_ in (np.int32, np.int32, dtype)]
    row_sizes = np.zeros(shape[0] + 1, np.int64)  # With a leading 0, as indptr has.
    is_sorted = True
    last_row = 0
    for entries in read_entries():
        rows = entries[0]
        if len(rows) == 0:
            continue
        is_sorted = is_sorted and last_row <= rows[0] and bool((rows[1:] >= rows[:-1]).all())
        last_row = rows[-1]
        np.add.at(row_sizes[1:], rows, 1)
        for writer, values in zip(writers, entries, strict=True):
            writer.append(values)
    indptr = _write_indptr(name, directory, row_sizes)
    row_indices, indices, data = (writer.to_raw_array() for writer in writers)
    if not is_sorted:
        indices, data = _sort_by_row(name, directory, indptr, row_indices, indices, data)
    arrays = SparseArrays(indptr, indices, data)
    return SparseSource(name, shape, arrays, by_columns=False, is_transposed=False)


def _write_indptr(name: str, directory: ScratchDirectory, row_sizes: np.ndarray) -> RawArray:
    """Write the cumulative sum in batches, so that all-zero pages of `row_sizes` use no memory."""
    indptr = AppendableArray(name, directory, np.int64)
    total = 0
    for start in range(0, len(row_sizes), _SCAN_BATCH_LENGTH):
        offsets = total + row_sizes[start : start + _SCAN_BATCH_LENGTH].cumsum()
        indptr.append(offsets)
        total = offsets[-1]
    return indptr.to_raw_array()


def _find_rows(indptr: RawArray, offsets: np.ndarray) -> np.ndarray:
    """Return the row of the entry at each of `offsets`."""
    rows = np.full(len(offsets), -1)
    for start in range(0, indptr.shape[0], _SCAN_BATCH_LENGTH):
        rows += np.searchsorted(indptr[start : start + _SCAN_BATCH_LENGTH], offsets, "right")
    return rows


def _sort_by_row(
    name: str,
    directory: ScratchDirectory,
    indptr: RawArray,
    row_indices: RawArray,
    column_indices: RawArray,
    data: RawArray,
) -> tuple[RawArray, RawArray]:
    """Return `column_indices` and `data`, stably sorted by row out of core.

    Each range of rows that fits in memory collects its entries from the batches that overlap it.
    """
    nnz = row_indices.shape[0]
    batches = [
        slice(start, start + _SCAN_BATCH_LENGTH) for start in range(0, nnz, _SCAN_BATCH_LENGTH)
    ]
    row_ranges = [(rows.min(), rows.max()) for rows in (row_indices[batch] for batch in batches)]
    row_starts = np.unique(_find_rows(indptr, np.arange(0, nnz, _SORT_BATCH_LENGTH)))
    sorted_indices = AppendableArray(name, directory, column_indices.dtype)
    sorted_data = AppendableArray(name, directory, data.dtype)
    for start, stop in pairwise([*row_starts, indptr.shape[0] - 1]):
        selections = []
        for batch, (min_row, max_row) in zip(batches, row_ranges, strict=True):
            if min_row < stop and max_row >= start:
                rows = row_indices[batch]
                offsets = np.flatnonzero((rows >= start) & (rows < stop))
                selections.append(
                    (rows[offsets], column_indices[batch][offsets], data[batch][offsets])
                )
        rows, columns, values = map(np.concatenate, zip(*selections, strict=True))
        order = np.argsort(rows, kind="stable")
        sorted_indices.append(columns[order])
        sorted_data.append(values[order])
    return sorted_indices.to_raw_array(), sorted_data.to_raw_array()


def ensure_sample_major(source: Source, scratch: Path | None) -> Source:
    """Return `source`, or a deferred CSR copy if it can only be read feature-major."""
    if source.supports_sample_major:
        return source
    dtype = select_exact_float_dtype(source.dtype)
    read_entries = partial(_read_entries, source, dtype)
    build = partial(build_csr_source, source.name, source.shape, dtype, scratch, read_entries)
    return DeferredSource(source.name, source.shape, source.dtype, source.nnz, build)


def _read_entries(source: Source, dtype: np.dtype) -> Iterator[CooEntries]:
    """Yield the sample indices, feature indices and values of a feature-major `source`."""
    request = ReadRequest(
        dtype,
        worker_count=1,
        worker_bytes=64 * _SCAN_BATCH_LENGTH,
        max_partition_rows=source.shape[1],
        feature_major=True,
    )
    for indexed_block in chain.from_iterable(source.create_layout(request).partitions):
        block = SparseBlock.from_block(indexed_block.block)
        yield (
            block.indices.astype(np.int32),
            np.repeat(indexed_block.features, block.count_row_entries()),
            block.values,
        )
