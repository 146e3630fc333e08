"""Parallel reading of HDF5 datasets that are uncompressed, or compressed with gzip or Zstandard.

h5py reads and decompresses under a process-wide lock. Here it only locates the bytes, which are
then read from the file without any lock. The file is not memory-mapped: mapped pages count toward
the resident set size, and an access to a truncated mapping kills the process.
"""

import math
import os
import threading
from collections.abc import Buffer, Callable, Sequence
from compression import zstd
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from io import FileIO
from itertools import pairwise
from operator import floordiv
from typing import Any
from weakref import ReferenceType, ref

import numpy as np
from h5py import h5t, h5z
from h5py.version import hdf5_version_tuple
from isal import isal_zlib

from .stored_array import (
    Region,
    RegionReader,
    StoredArray,
    create_chunk_reader,
    translate_read_errors,
)
from .zarr_chunks import decompress_into

_ZSTD_FILTER = 32015  # The identifier that The HDF Group has registered for Zstandard.
# Earlier versions of HDF5 omit the user block, which every .h5mu file has, from chunk offsets.
_USER_BLOCK_OFFSETS_VERSION = 1, 14, 5
_NO_OFFSET = -1  # For a chunk that is unallocated, or for which a filter was skipped.
# The chunks per table and the number of cached tables, which together bound the cache's memory.
_MAX_TABLE_CHUNKS = 1 << 17
_CACHED_TABLE_COUNT = 16
_BATCH_BYTES = 1 << 19  # The size of the chunks that are decoded together, unless one is larger.

_table_lock = threading.Lock()  # Prevents concurrent threads from each building the same table.


@dataclass(frozen=True)
class _ChunkTable:
    """The byte offset and the stored size of each chunk, in the shape of the chunk grid."""

    chunk_rows: int
    offsets: np.ndarray
    sizes: np.ndarray


def get_filters(dataset: Any) -> list[int]:
    """Return the identifiers of the filters of `dataset`, in the order of writing."""
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]


def count_chunks_per_axis(shape: tuple[int, ...], chunk_shape: tuple[int, ...]) -> list[int]:
    """Return the shape of the chunk grid."""
    return [-(-length // size) for length, size in zip(shape, chunk_shape, strict=True)]


def create_direct_reader(
    array: StoredArray, dataset: Any, file: FileIO | None, fallback_read: RegionReader
) -> RegionReader:
    """Return a reader of `dataset` from the open `file`, or `fallback_read` if unsupported.

    If `file` is None, h5py reads the compressed chunks.
    """
    if not dataset.size or dataset.id.get_type() != h5t.py_create(dataset.dtype, logical=True):
        return fallback_read  # The stored bytes are not those of the NumPy type.
    filters = get_filters(dataset)
    is_shuffled = filters[:1] == [h5z.FILTER_SHUFFLE]
    if filters[is_shuffled:] in ([h5z.FILTER_DEFLATE], [_ZSTD_FILTER]):
        read_chunk = _create_encoded_chunk_reader(dataset, file)
        decompress = _decompress_zstd if filters[-1] == _ZSTD_FILTER else _decompress_gzip
        return _create_decoding_reader(array, read_chunk, decompress, is_shuffled, fallback_read)
    spans_rows = dataset.chunks is None or dataset.chunks[1:] == dataset.shape[1:]
    if filters or file is None or not spans_rows:
        return fallback_read
    table = _load_chunk_table(dataset, file)
    return _create_raw_reader(array, file, table, fallback_read) if table else fallback_read


def _load_chunk_table(dataset: Any, file: FileIO) -> _ChunkTable | None:
    """Return the locations of the bytes of `dataset`, or None if only h5py can read them."""
    # A file that this process has open for writing may have changes that are not on disk.
    hdf5_file = dataset.file
    if hdf5_file.mode != "r" or dataset.is_virtual:
        return None
    if hdf5_file.userblock_size and hdf5_version_tuple < _USER_BLOCK_OFFSETS_VERSION:
        return None
    if dataset.chunks is None:
        offset = dataset.id.get_offset()  # None for compact or external storage.
        # With a user block, the offset of unallocated storage is not None.
        if offset is None or not dataset.id.get_storage_size():
            return None
        return _ChunkTable(len(dataset), np.array([offset]), np.array([dataset.nbytes]))
    chunk_count = math.prod(count_chunks_per_axis(dataset.shape, dataset.chunks))
    if dataset.shape[1:] != dataset.maxshape[1:] or chunk_count > _MAX_TABLE_CHUNKS:
        return None
    status = os.fstat(file.fileno())
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    with _table_lock:
        return _list_chunks(_DatasetVersion(file.name, dataset.name, version, ref(dataset)))


@dataclass(frozen=True)
class _DatasetVersion:
    """The cache key of a chunk table. `dataset` is a weak reference, which keeps no file open."""

    path: str
    key: str
    file_version: tuple[int, ...]
    dataset: ReferenceType[Any] = field(compare=False)


@lru_cache(_CACHED_TABLE_COUNT)
def _list_chunks(version: _DatasetVersion) -> _ChunkTable:
    """Return the table of a chunked dataset. It is cached, because h5py lists all chunks."""
    dataset: Any = version.dataset()
    chunk_shape = dataset.chunks
    offsets = np.full(count_chunks_per_axis(dataset.shape, chunk_shape), _NO_OFFSET, np.int64)
    sizes = np.zeros_like(offsets)

    def record_chunk(chunk: Any) -> None:
        if not chunk.filter_mask:
            chunk_index = tuple(map(floordiv, chunk.chunk_offset, chunk_shape, strict=True))
            offsets[chunk_index] = chunk.byte_offset
            sizes[chunk_index] = chunk.size

    dataset.id.chunk_iter(record_chunk)
    return _ChunkTable(chunk_shape[0], offsets, sizes)


def _read_bytes(file: FileIO, offset: int, out: memoryview) -> None:
    """Fill `out` from byte `offset` of `file`, or raise `ValueError`."""
    file.seek(offset)
    while out:
        byte_count = file.readinto(out)
        if not byte_count:
            raise ValueError(f"the file ends before byte {file.tell() + len(out):,}")
        out = out[byte_count:]


def _create_raw_reader(
    array: StoredArray, file: FileIO, table: _ChunkTable, fallback_read: RegionReader
) -> RegionReader:
    """Return a reader of whole rows, which makes one system call for each run of chunks."""
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    chunk_bytes = table.chunk_rows * row_bytes
    if (table.sizes != chunk_bytes).any():
        return fallback_read
    offsets = table.offsets.ravel()
    # A run is a maximal sequence of chunks that are adjacent in the file. `run_starts` are byte
    # offsets in the array, and `run_offsets` are byte offsets in the file.
    first_chunks = np.flatnonzero(np.append(True, np.diff(offsets) != chunk_bytes))
    run_starts = first_chunks * chunk_bytes
    run_offsets = offsets[first_chunks]

    def read_region(region: Region, out: np.ndarray) -> np.ndarray:
        is_raw = out.dtype == array.dtype and out.shape[1:] == array.shape[1:]
        if not (is_raw and out.flags.c_contiguous):
            return fallback_read(region, out)
        start = int(region[0].start) * row_bytes
        remaining = out.reshape(-1).view(np.uint8).data
        run_index = int(np.searchsorted(run_starts, start, "right")) - 1
        with translate_read_errors(array.name):
            while remaining:
                is_last_run = run_index + 1 == len(run_starts)
                size = len(remaining) if is_last_run else run_starts[run_index + 1] - start
                offset = run_offsets[run_index] + start - run_starts[run_index]
                _read_bytes(file, offset, remaining[:size])
                remaining = remaining[size:]
                start += size
                run_index += 1
        return out

    return read_region


# Returns the stored bytes of the chunks at the grid indices, or None to request the fallback.
type _EncodedChunkReader = Callable[[list[tuple[int, ...]]], Sequence[Buffer] | None]
# Decodes each chunk into the corresponding row of an array of bytes.
type _Decompressor = Callable[[Sequence[Buffer], np.ndarray], None]


def _create_encoded_chunk_reader(dataset: Any, file: FileIO | None) -> _EncodedChunkReader:
    chunk_shape = dataset.chunks

    def read_with_h5py(chunk_indices: list[tuple[int, ...]]) -> list[bytes] | None:
        offsets = map(tuple, np.multiply(chunk_indices, chunk_shape).tolist())
        try:
            skipped_filters, chunks = zip(*map(dataset.id.read_direct_chunk, offsets), strict=True)
        except OSError, RuntimeError:  # Unallocated or corrupt. The fallback handles both.
            return None
        return None if any(skipped_filters) else list(chunks)

    table = None if file is None else _load_chunk_table(dataset, file)
    if file is None or table is None:
        return read_with_h5py
    file_size = os.fstat(file.fileno()).st_size

    def read_from_file(chunk_indices: list[tuple[int, ...]]) -> list[memoryview] | None:
        index = tuple(np.transpose(chunk_indices))
        offsets = table.offsets[index]
        sizes = table.sizes[index]
        if offsets.min() == _NO_OFFSET or sizes.sum() > file_size:
            return None
        bounds = [0, *sizes.cumsum().tolist()]
        encoded = np.empty(bounds[-1], np.uint8).data
        run_starts = np.flatnonzero(np.diff(offsets) != sizes[:-1]) + 1
        for first, stop in pairwise([0, *run_starts.tolist(), len(sizes)]):
            _read_bytes(file, int(offsets[first]), encoded[bounds[first] : bounds[stop]])
        return [encoded[start:stop] for start, stop in pairwise(bounds)]

    return read_from_file


def _decompress_gzip(chunks: Sequence[Buffer], out: np.ndarray) -> None:
    size = out.shape[1]
    out_bytes = out.reshape(-1).data  # Unlike NumPy, a memoryview copies without releasing the GIL.
    for index, chunk in enumerate(chunks):
        decoded = isal_zlib.decompress(chunk, bufsize=size)
        if len(decoded) != size:
            raise ValueError(f"a chunk holds {len(decoded)} bytes, expected {size}")
        out_bytes[index * size : (index + 1) * size] = decoded


def _decompress_zstd(chunks: Sequence[Buffer], out: np.ndarray) -> None:
    """Decode the chunks with one call if the header of each declares the expected size."""
    if all(zstd.get_frame_info(chunk).decompressed_size == out.shape[1] for chunk in chunks):
        chunks, out = [b"".join(chunks)], out.reshape(1, -1)
    for chunk, row in zip(chunks, out, strict=True):
        decompress_into("zstd", np.frombuffer(chunk, np.uint8), row)


def _create_decoding_reader(
    array: StoredArray,
    read_chunks: _EncodedChunkReader,
    decompress: _Decompressor,
    is_shuffled: bool,
    fallback_read: RegionReader,
) -> RegionReader:
    """Return a reader that decodes batches of consecutive chunks along one axis.

    With chunks of a few kilobytes, separate calls would keep the threads waiting for the GIL.
    """
    chunk_bytes = array.chunk_bytes
    chunk_counts = count_chunks_per_axis(array.shape, array.chunks)

    def decode_batch(axis: int, batch_index: tuple[int, ...], out: np.ndarray) -> bool:
        length = out.shape[axis] // array.chunks[axis]
        first = batch_index[axis] * length
        chunk_indices = [
            (*batch_index[:axis], index, *batch_index[axis + 1 :])
            for index in range(first, min(first + length, chunk_counts[axis]))
        ]
        # A view of `out` whose first index selects a chunk.
        split_shape = *out.shape[:axis], length, *array.chunks[axis:]
        targets = np.moveaxis(out.reshape(split_shape), axis, 0)[: len(chunk_indices)]
        is_in_place = targets.flags.c_contiguous and not is_shuffled
        decoded = targets if is_in_place else np.empty(targets.shape, out.dtype)
        decoded_bytes = decoded.reshape(-1).view(np.uint8).reshape(-1, chunk_bytes)
        with translate_read_errors(array.name):
            chunks = read_chunks(chunk_indices)
            if chunks is None:
                return False
            decompress(chunks, decoded_bytes)
        if is_shuffled:  # The filter stores byte 0 of a chunk's elements, then byte 1, and so on.
            planes = decoded_bytes.reshape(len(chunks), out.itemsize, *array.chunks)
            target_bytes = targets[..., None].view(np.uint8)
            for index in range(out.itemsize):
                target_bytes[..., index] = planes[:, index]
        elif not is_in_place:
            targets[...] = decoded
        return True

    @cache
    def create_batch_reader(axis: int) -> RegionReader:
        batch_shape = list(array.chunks)
        batch_shape[axis] *= max(min(_BATCH_BYTES // chunk_bytes, chunk_counts[axis]), 1)
        return create_chunk_reader(array, partial(decode_batch, axis), fallback_read, batch_shape)

    def read_region(region: Region, out: np.ndarray) -> np.ndarray:
        longest_axis = int(np.argmax(np.divide(out.shape, array.chunks)))
        return create_batch_reader(longest_axis)(region, out)

    return read_region
