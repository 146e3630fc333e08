"""The source for CSR and CSC matrices. It validates all indices, which the kernels do not."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..blocks import FLOAT32, ROWS, IndexedBlock, SparseBlock
from ..blocks.sparse import select_index_dtype
from ..errors import InputError
from ..kernels.sparse import has_duplicate_indices, narrow_indices
from ..storage.hdf5_arrays import Hdf5Array
from ..storage.stored_array import MemoryArray, RegionReader, StoredArray
from .source import BlockValidator, PartitionLayout, ReadRequest, Source

STATISTICS_KEY = "dimred_statistics"  # The subgroup of a converted matrix with its statistics.
_PREFERRED_BLOCK_NNZ = 1 << 21
_INDPTR_BATCH_LENGTH = 1 << 20


class SparseArrays(NamedTuple):
    """The arrays of a CSR or CSC matrix, with the names that SciPy and AnnData use."""

    indptr: StoredArray
    indices: StoredArray
    data: StoredArray


def create_sparse_block(
    validator: BlockValidator,
    start: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    index_buffer: np.ndarray | None = None,
) -> SparseBlock:
    """Return the block from row `start`, with `indices` checked and duplicate entries summed.

    `indptr` must start at 0 and be non-decreasing. The block's indices are written to
    `index_buffer`, unless it is None.
    """
    if indices.dtype not in (np.uint16, np.int32, np.int64):
        indices = indices.astype(np.int64)
    column_count = validator.column_count
    if index_buffer is None:
        index_buffer = np.empty(len(indices), select_index_dtype(column_count))
    block_indices = index_buffer[: len(indices)]
    indptr = indptr.astype(np.uint32)
    is_in_range, is_sorted = narrow_indices(
        indptr, np.ascontiguousarray(indices), column_count, block_indices
    )
    if not is_in_range:
        offset = np.argmax((indices < 0) | (indices >= column_count))
        row = start + np.searchsorted(indptr, offset, "right") - 1
        major_name, minor_name = validator.axis_names
        raise InputError(
            f"{validator.name}: {major_name} {row} has the {minor_name} index {indices[offset]}, "
            f"outside the range 0 to {column_count - 1}. The matrix is corrupt, or its declared "
            "shape is wrong."
        )
    # A block treats 16-bit integers as float32, and converts only those that a transform needs.
    is_compact = data.dtype == np.uint16 and validator.dtype == FLOAT32
    values = np.asarray(data, data.dtype if is_compact else validator.dtype, "C")
    block = SparseBlock((len(indptr) - 1, column_count), indptr, block_indices, values)
    if not is_sorted and has_duplicate_indices(block.indptr, block.indices, column_count):
        matrix = block.to_scipy().copy()
        matrix.sum_duplicates()
        return SparseBlock.from_scipy(matrix)
    return block


def to_csr_or_csc(matrix: Any) -> Any:
    """Return `matrix` if it is a SciPy CSR or CSC matrix, and otherwise convert it to CSR."""
    sparse_format = getattr(matrix, "format", None)
    if sparse_format in ("csr", "csc"):
        return matrix
    if sparse_format == "coo" and matrix.dtype.kind in "biu":
        # The conversion sums duplicate entries, which could overflow a narrow integer type.
        return csr_array((matrix.data.astype(np.float64), matrix.coords), matrix.shape)
    return matrix.tocsr() if hasattr(matrix, "tocsr") else csr_array(matrix)


def check_indptr_ends(validator: BlockValidator, first: int, last: int, nnz: int) -> None:
    """Raise `InputError` unless the `first` and `last` values of indptr are 0 and `nnz`."""
    if first != 0 or last != nnz:
        raise InputError(
            f"{validator.name}: indptr runs from {first} to {last}, but must run from 0 to {nnz}, "
            "the number of stored values. The matrix is corrupt, or a 32-bit indptr overflowed."
        )


def check_indptr_order(validator: BlockValidator, start: int, indptr: np.ndarray) -> None:
    """Raise `InputError` if `indptr`, which begins at row `start`, decreases."""
    decreasing_rows = np.flatnonzero(indptr[1:] < indptr[:-1])
    if len(decreasing_rows):
        row = decreasing_rows[0]
        raise InputError(
            f"{validator.name}: indptr decreases from {indptr[row]} to {indptr[row + 1]} at "
            f"{validator.axis_names[0]} {start + row}. The matrix is corrupt, or a 32-bit indptr "
            "overflowed when it was written. Write it again with a 64-bit indptr."
        )


class SparseSource(Source):
    """A CSR matrix, or a CSC matrix if `by_columns`. It is read only along its compressed axis."""

    is_sparse = True

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        arrays: SparseArrays,
        by_columns: bool,
        is_transposed: bool,
        statistics_directory: Path | None = None,
    ) -> None:
        super().__init__(name, shape, arrays.data.dtype, is_transposed)
        self._arrays = arrays
        self._by_columns = by_columns
        self._major_length = self.file_shape[1 if by_columns else 0]
        self.supports_sample_major = by_columns == is_transposed
        if not (by_columns or is_transposed):
            self.statistics_directory = statistics_directory
        self.in_memory = arrays.data.in_memory
        self.is_compressed = arrays.data.is_compressed
        self.nnz = int(arrays.data.shape[0])
        expected_lengths = self._major_length + 1, self.nnz, self.nnz
        for field, array, length in zip(arrays._fields, arrays, expected_lengths, strict=True):
            if array.shape != (length,):
                raise InputError(
                    f"{name}: {field} has shape {array.shape}, but the shape {self.file_shape} "
                    f"and {self.nnz} values require ({length},). The matrix is corrupt."
                )
            if field != "data" and array.dtype.kind not in "iu":
                raise InputError(f"{name}: {field} holds {array.dtype}; it must hold integers.")
            # HDF5 stores a chunk even if it is all zeros, so an unallocated one was never written.
            # Zarr chunks are checked when they are read.
            if isinstance(array, Hdf5Array) and array.count_unwritten_chunks():
                raise InputError(
                    f"{name}: some chunks of {field} were never written, so entries are missing. "
                    "Write the file again."
                )

    @classmethod
    def from_scipy(cls, name: str, matrix: Any, is_transposed: bool = False) -> SparseSource:
        """Create a source from a SciPy sparse `matrix` in any format."""
        matrix = to_csr_or_csc(matrix)
        arrays = (MemoryArray(name, getattr(matrix, field)) for field in SparseArrays._fields)
        return cls(name, matrix.shape, SparseArrays(*arrays), matrix.format == "csc", is_transposed)

    def create_layout(self, request: ReadRequest) -> PartitionLayout:
        validator = self.create_validator(self._by_columns, request.dtype)
        indptr, indices, data = self._arrays
        entry_bytes = request.dtype.itemsize + select_index_dtype(validator.column_count).itemsize
        stored_entry_bytes = indices.dtype.itemsize + data.dtype.itemsize
        block_nnz = request.compute_block_values(
            self.nnz, _PREFERRED_BLOCK_NNZ, entry_bytes + stored_entry_bytes // 2
        )
        # A multiple of the chunk length minimizes the entries carried over to the next block.
        if block_nnz >= data.chunks[0]:
            block_nnz -= block_nnz % data.chunks[0]
        row_bounds, entry_bounds = self._find_block_bounds(
            validator, block_nnz, request.max_partition_rows
        )

        partitions = []
        for bounds in request.group_blocks(row_bounds):
            start, stop = entry_bounds[np.searchsorted(row_bounds, bounds[[0, -1]])]
            entry_region = (slice(int(start), int(stop)),)
            indptr_region = (slice(int(bounds[0]), int(bounds[-1]) + 1),)
            arrays = SparseArrays(
                indptr.restrict_to_region(indptr_region),
                indices.restrict_to_region(entry_region),
                data.restrict_to_region(entry_region),
            )
            partitions.append(_SparsePartition(arrays, validator, bounds))
        max_nnz = int(np.diff(entry_bounds).max())
        chunk_bytes = indptr.chunk_bytes + indices.chunk_bytes + data.chunk_bytes
        return PartitionLayout(
            partitions,
            np.array([*(partition.block_bounds[0] for partition in partitions), row_bounds[-1]]),
            validator.feature_major,
            block_bytes=max_nnz * entry_bytes,
            buffer_bytes=0 if self.in_memory else max_nnz * stored_entry_bytes + 2 * chunk_bytes,
        )

    def _find_block_bounds(
        self, validator: BlockValidator, block_nnz: int, max_rows: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds of the blocks in rows and in entries, and validate all of indptr."""
        array = self._arrays.indptr
        row_bounds = []
        entry_bounds = []
        with array.open_reader() as read:
            for start in range(0, self._major_length, _INDPTR_BATCH_LENGTH):
                stop = min(start + _INDPTR_BATCH_LENGTH, self._major_length)
                indptr = _read_indptr(read, array, start, stop)
                check_indptr_order(validator, start, indptr)
                self._check_indptr_chunks(start, indptr, validator.column_count)
                # A block starts at each row that crosses a multiple of `block_nnz`.
                crossings = np.flatnonzero(np.diff((np.maximum(indptr, 1) - 1) // block_nnz))
                first_rows = np.union1d(crossings, np.arange(0, len(indptr) - 1, max_rows))
                row_bounds.append(start + first_rows)
                entry_bounds.append(indptr[first_rows])
        check_indptr_ends(validator, entry_bounds[0][0], indptr[-1], self.nnz)
        return (
            np.concatenate([*row_bounds, [self._major_length]]),
            np.concatenate([*entry_bounds, [self.nnz]]),
        )

    def _check_indptr_chunks(self, start: int, indptr: np.ndarray, column_count: int) -> None:
        # Leading empty rows give an all-zero chunk, which Zarr does not write. If an absent chunk
        # was not all zeros, the next row appears to have more than `column_count` entries.
        for chunk, file_name in self._arrays.indptr.find_absent_chunks(start, indptr):
            if (indptr[chunk.stop : chunk.stop + 1] > column_count).any():
                raise _make_missing_chunk_error(file_name)


def _read_indptr(read: RegionReader, array: StoredArray, start: int, stop: int) -> np.ndarray:
    """Return the values of indptr for the rows from `start` to `stop`, as int64."""
    region = (slice(int(start), int(stop) + 1),)
    return read(region, np.empty(stop + 1 - start, array.dtype)).astype(np.int64)


def _make_missing_chunk_error(file_name: str) -> InputError:
    return InputError(
        f"{file_name} is missing, so the matrix is incomplete. Copy the store again. (If that "
        "chunk held only zeros, Zarr omitted it: write the store with write_empty_chunks=True.)"
    )


class _BufferedReader:
    """Reads consecutive ranges of a 1-D array into one buffer, decoding each chunk once."""

    def __init__(self, array: StoredArray, read: RegionReader, max_length: int) -> None:
        self._array = array
        self._read = read
        self._buffer = np.empty(max_length + array.chunks[0], array.dtype)
        self._start = self._stop = 0  # The range of `array` that is in the buffer.

    def read_range(self, start: int, stop: int) -> np.ndarray:
        """Return the values from `start` to `stop`, which are valid until the next call."""
        if self._array.in_memory:
            return self._read((slice(start, stop),), self._buffer)
        if stop > max(self._stop, start):
            carried = self._buffer[start - self._start : self._stop - self._start]
            self._buffer[: len(carried)] = carried
            chunk_padding = -stop % self._array.chunks[0]
            self._start = start
            self._stop = min(stop + chunk_padding, self._array.shape[0])
            output = self._buffer[len(carried) : self._stop - start]
            values = self._read((slice(start + len(carried), self._stop),), output)
            if values is not output:
                output[:] = values
        return self._buffer[start - self._start : stop - self._start]


@dataclass(frozen=True)
class _SparsePartition:
    """Consecutive blocks of a CSR or CSC matrix."""

    arrays: SparseArrays
    validator: BlockValidator
    block_bounds: np.ndarray

    def __iter__(self) -> Iterator[IndexedBlock]:
        arrays = self.arrays
        first_row = self.block_bounds[0]
        with arrays.indptr.open_reader() as read:
            indptr = _read_indptr(read, arrays.indptr, first_row, self.block_bounds[-1])
        max_nnz = np.diff(indptr[self.block_bounds - first_row]).max()
        index_buffer = np.empty(max_nnz, select_index_dtype(self.validator.column_count))
        with arrays.indices.open_reader() as read_indices, arrays.data.open_reader() as read_data:
            indices_reader = _BufferedReader(arrays.indices, read_indices, max_nnz)
            data_reader = _BufferedReader(arrays.data, read_data, max_nnz)
            for start, stop in pairwise(self.block_bounds):
                offsets = indptr[start - first_row : stop - first_row + 1]
                entry_start = int(offsets[0])
                entry_stop = int(offsets[-1])
                block_indptr = offsets - entry_start
                indices = indices_reader.read_range(entry_start, entry_stop)
                data = data_reader.read_range(entry_start, entry_stop)
                self._check_chunks(entry_start, block_indptr, indices, data)
                block = create_sparse_block(
                    self.validator, start, block_indptr, indices, data, index_buffer
                )
                yield self._validate_values(start, block)

    def _validate_values(self, start: int, block: SparseBlock) -> IndexedBlock:
        if self.arrays.data.dtype.kind == "f":
            # A NaN or an infinity makes its row's sum non-finite. Recipes for counts need these
            # totals anyway, so this saves a loop over the values.
            block = block.with_row_totals()
            if not np.isfinite(block.compute_totals(ROWS).sum).all():
                return self.validator.validate_block(start, block)
        return self.validator.index_block(start, block)

    def _check_chunks(
        self, entry_start: int, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray
    ) -> None:
        """Raise `InputError` if `indices` or `data` includes the fill values of a lost chunk."""
        for _, file_name in self.arrays.data.find_absent_chunks(entry_start, data):
            raise _make_missing_chunk_error(file_name)
        # Zarr omits an all-zero chunk of indices, which is valid if no row has two entries in it.
        for chunk, file_name in self.arrays.indices.find_absent_chunks(entry_start, indices):
            if np.diff(np.clip(indptr, chunk.start, chunk.stop)).max() > 1:
                raise _make_missing_chunk_error(file_name)
