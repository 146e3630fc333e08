"""Opening of Zarr stores, and `StoredArray` for Zarr formats 2 and 3."""

import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.codecs import Crc32cCodec
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, StorePath, ZipStore

from ..errors import InputError, check_accessible
from .declared_sizes import check_dense_size
from .locations import Location
from .remote_chunks import create_remote_reader
from .remote_zarr import RemoteStore, create_missing_chunk_error, to_zarr_store
from .stored_array import (
    AxisGrid,
    Region,
    RegionReader,
    StoredArray,
    create_chunk_reader,
    iter_chunk_ranges,
    translate_read_errors,
)
from .zarr_chunks import ChunkFiles
from .zarr_listing import can_list_keys, find_absent_keys
from .zarr_markers import ZARR_METADATA_FILES
from .zip_members import find_array_directory

if TYPE_CHECKING:
    from .encoded_text import EncodedText

# In an array with this attribute, an absent chunk is an error and not the fill value.
COMPLETE_ATTRIBUTES: dict[str, Any] = {"every_chunk_written": True}
_MAX_SAMPLED_CHUNKS = 1024


@contextmanager
def allow_rectilinear_chunks() -> Iterator[None]:
    """Let Zarr parse the metadata of rectilinear chunk grids, which it refuses by default."""
    with zarr.config.set({"array.rectilinear_chunks": True}):
        yield


@allow_rectilinear_chunks()
def _open_read_only(
    store: Any, node: str | None = None, zarr_format: Literal[2, 3] | None = None
) -> Any:
    # Consolidated metadata goes stale when a store is edited, and it includes arrays that are
    # never read, whose data types the installed Zarr may not support.
    return zarr.open(store, path=node, mode="r", zarr_format=zarr_format, use_consolidated=False)


def open_zarr(path: Location, zarr_format: Literal[2, 3] | None = None) -> Any:
    """Open the Zarr array or group at `path` read-only, or raise `InputError`.

    A known `zarr_format` saves the requests for the metadata files of the other format.
    """
    with translate_read_errors(path):
        # An absolute path, because workers and later calls can have another working directory.
        return _open_read_only(to_zarr_store(path.resolve(), read_only=True), None, zarr_format)


def reopen_without_fsspec(node: Any) -> Any:
    """Reopen `node` in a `LocalStore` if it accesses local files through fsspec.

    `dask.array.from_zarr` opens such nodes. Only a `LocalStore` has fast decoding and fingerprints.
    """
    store = node.store
    file_system = getattr(store.fs, "sync_fs", None) if isinstance(store, FsspecStore) else None
    if type(file_system).__name__ != "LocalFileSystem":
        return node
    with translate_read_errors(store.path):
        return _open_read_only(to_zarr_store(Path(store.path).resolve(), read_only=True), node.path)


def open_zipped_zarr(path: Path) -> Any:
    """Open the outermost Zarr array or group in the ZIP archive at `path`."""
    with translate_read_errors(path):
        with zipfile.ZipFile(path) as archive:
            members = map(PurePosixPath, archive.namelist())
        node_paths = [member.parent for member in members if member.name in ZARR_METADATA_FILES]
        if not node_paths:
            raise InputError(f"{path} is an archive with no Zarr store in it. Unpack it.")
        root_path = min(node_paths, key=lambda node_path: len(node_path.parts))
        return _open_read_only(ZipStore(path.resolve(), mode="r"), "/".join(root_path.parts))


def _check_permissions(directory: Path) -> None:
    """Raise `InputError` for an unreadable subdirectory, whose chunks Zarr lists as absent."""

    def raise_permission_error(error: OSError) -> None:
        if isinstance(error, PermissionError):
            raise InputError(
                f"{error.filename} cannot be listed: permission denied. Check its permissions."
            ) from None

    for subdirectory, _, _ in os.walk(directory, onerror=raise_permission_error):
        check_accessible(Path(subdirectory))


def _read_file_axes(array: Any) -> tuple[AxisGrid, ...]:
    """Return the grid of the chunk files, or of the shard files, along each axis."""
    if array.metadata.zarr_format == 3 and hasattr(array.metadata.chunk_grid, "chunk_shapes"):
        return tuple(
            lengths if isinstance(lengths, int) else np.cumsum([0, *lengths.expand()])
            for lengths in array.metadata.chunk_grid.chunk_shapes
        )
    return tuple(max(1, length) for length in array.shards or array.chunks)


def _get_max_length(grid: AxisGrid) -> int:
    return int(np.diff(grid).max(initial=1)) if isinstance(grid, np.ndarray) else max(grid, 1)


def _count_axis_files(length: int, grid: AxisGrid) -> int:
    return int(grid.searchsorted(length)) if isinstance(grid, np.ndarray) else -(-length // grid)


class ZarrArray(StoredArray):
    """A Zarr array.

    For a rectilinear grid, `chunks` has the largest size along each axis.
    With `is_complete`, `count_unwritten_chunks` raises `InputError` if a chunk is absent.
    """

    def __init__(self, name: str, array: Any, is_complete: bool = False) -> None:
        self.name = name
        self.shape = array.shape
        self.dtype = np.dtype(array.dtype)
        self.is_compressed = not all(isinstance(codec, Crc32cCodec) for codec in array.compressors)
        self._array = array
        self._chunk_files: ChunkFiles | None = None
        self._is_complete = is_complete or self._is_marked_complete
        self._file_axes = _read_file_axes(array)
        self._is_rectilinear = any(isinstance(axis, np.ndarray) for axis in self._file_axes)
        is_sharded = getattr(array.metadata, "sharding_codec", None) is not None
        self.chunks = tuple(map(_get_max_length, array.chunks if is_sharded else self._file_axes))
        self._chunk_axes = self.chunks if is_sharded else self._file_axes
        self._file_grid = tuple(map(_count_axis_files, self.shape, self._file_axes, strict=True))
        check_dense_size(name, self.shape, self._compute_stored_fraction)
        directory = find_array_directory(array, is_sharded)
        if directory is not None and not (is_sharded and self._is_rectilinear):
            self._chunk_files = ChunkFiles.from_array(directory, array)
        elif isinstance(array.store, RemoteStore) and self._is_marked_complete:
            strict_store = RemoteStore(array.store.root, read_only=True, is_complete=True)
            strict_path = StorePath(strict_store, array.path)
            self._array = zarr.Array(zarr.AsyncArray(array.metadata, strict_path))

    @property
    def _is_marked_complete(self) -> bool:
        return COMPLETE_ATTRIBUTES.items() <= dict(self._array.attrs).items()

    def __getitem__(self, rows: slice) -> np.ndarray:
        is_numeric_vector = len(self.shape) == 1 and self.dtype.kind in "biuf"
        if self._chunk_files and is_numeric_vector and isinstance(rows, slice) and not rows.step:
            start, stop, _ = rows.indices(self.shape[0])
            if start < stop:
                with self.open_reader() as read:
                    return read((slice(start, stop),), np.empty(stop - start, self.dtype))
        with translate_read_errors(self.name):
            return self._array[rows]

    @property
    def is_file_backed(self) -> bool:
        return isinstance(self._array.store, LocalStore | RemoteStore)

    def read_encoded(self, rows: slice) -> EncodedText | None:
        """Return the strings of `rows`, or None if only Zarr can decode them."""
        from .encoded_text import EncodedText

        is_text_vector = self.dtype.kind == "T" and len(self.shape) == 1
        if self._chunk_files is None or self._is_rectilinear or not is_text_vector:
            return None
        start, stop, _ = rows.indices(self.shape[0])
        read_chunk = self._chunk_files.read_text_chunk
        with translate_read_errors(self.name):
            text = EncodedText.from_chunks(read_chunk, self.chunks[0], start, stop)
            if text is not None:
                text.check_encoding()
        return text

    def _read_with_zarr(self, region: Region, out: np.ndarray) -> np.ndarray:
        buffer = default_buffer_prototype().nd_buffer.from_numpy_array(out)
        with translate_read_errors(self.name):
            self._array.get_basic_selection(region, out=buffer)
        return out

    @contextmanager
    def open_reader(self) -> Iterator[RegionReader]:
        store = self._array.store
        if isinstance(store, LocalStore) and not (store.root / self._array.path).is_dir():
            # Zarr would read the whole array as the fill value.
            raise InputError(f"{self.name} no longer exists, or a worker cannot access it.")
        if self._chunk_files is None:
            yield self._create_remote_reader() or self._read_with_zarr
        else:
            read_absent = (
                self._raise_missing_chunk if self._is_marked_complete else self._read_with_zarr
            )
            decode = self._chunk_files.create_decoder()
            yield create_chunk_reader(self, decode, read_absent, self._chunk_axes)

    def align_slab_bounds(self, bounds: np.ndarray, axis: int) -> np.ndarray:
        grid = self._chunk_axes[axis]
        max_length = np.diff(bounds).max()
        if not isinstance(grid, np.ndarray) or max_length < self.chunks[axis]:
            return bounds
        aligned = [0]
        while aligned[-1] < bounds[-1]:
            stop = grid[grid.searchsorted(aligned[-1] + max_length, "right") - 1]
            aligned.append(min(stop, bounds[-1]))
        return np.array(aligned)

    def _create_remote_reader(self) -> RegionReader | None:
        """Return a direct reader if the chunks are compressed objects of a `RemoteStore`."""
        store = self._array.store
        if not isinstance(store, RemoteStore):
            return None
        files = ChunkFiles.from_array(Path(self._array.path), self._array)
        if files is None or files.shards or files.codecs.compressor is None:
            return None
        url = store.root / self._array.path
        return create_remote_reader(self, url, files, self._chunk_axes, self._read_with_zarr)

    def _raise_missing_chunk(self, region: Region, _: np.ndarray) -> np.ndarray:
        chunk_index = tuple(
            axis_slice.start // size for axis_slice, size in zip(region, self.chunks, strict=True)
        )
        key = self._array.metadata.encode_chunk_key(chunk_index)
        raise create_missing_chunk_error(f"{self.name}/{key}")

    def count_unwritten_chunks(self) -> int:
        """Return the number of absent chunk files. A shard is one file."""
        if self._is_marked_complete and self._is_on_web_server:
            return 0  # Reading an absent chunk raises, which saves a request for each chunk.
        absent_count = math.prod(self._file_grid) - self._count_files()
        if absent_count and self._is_complete:
            raise create_missing_chunk_error(f"{self.name}/{self._find_absent_key()}")
        return absent_count

    @property
    def _is_on_web_server(self) -> bool:
        return isinstance(self._array.store, RemoteStore) and not self._can_list

    @property
    def _can_list(self) -> bool:
        return can_list_keys(self._array.store)

    def _iter_keys(self) -> Iterator[str]:
        return map(self._array.metadata.encode_chunk_key, np.ndindex(self._file_grid))

    def _compute_stored_fraction(self) -> float:
        file_count = math.prod(self._file_grid)
        if self._can_list or file_count <= _MAX_SAMPLED_CHUNKS:
            return self._count_files() / max(file_count, 1)
        shape = _MAX_SAMPLED_CHUNKS, len(self._file_grid)
        indices = np.random.default_rng(0).integers(self._file_grid, size=shape).tolist()
        keys = map(self._array.metadata.encode_chunk_key, map(tuple, indices))
        return 1 - len(list(find_absent_keys(self._array, keys))) / _MAX_SAMPLED_CHUNKS

    def _count_files(self) -> int:
        expected_count = math.prod(self._file_grid)
        if self._can_list and not self._is_rectilinear:
            file_shape = self._array.shards or self.chunks
            chunks_per_file = math.prod(file_shape) // math.prod(self.chunks)
            file_count = self._array.nchunks_initialized // max(chunks_per_file, 1)
        else:
            file_count = expected_count - len(self._probed_absent_keys)
        store = self._array.store
        if isinstance(store, LocalStore) and file_count < expected_count:
            _check_permissions(store.root / self._array.path)
        return file_count

    @cached_property
    def _probed_absent_keys(self) -> list[str]:
        with translate_read_errors(self.name):
            return list(find_absent_keys(self._array, self._iter_keys()))

    def _find_absent_key(self) -> str:
        return next(find_absent_keys(self._array, self._iter_keys()), "a chunk")

    def find_absent_chunks(self, start: int, values: np.ndarray) -> Iterator[tuple[slice, str]]:
        if self._chunk_files and self._is_marked_complete:
            return  # Reading an absent chunk has already raised.
        fill_value = self._array.fill_value or 0
        file_ranges = iter_chunk_ranges(start, start + len(values), self._file_axes[0])
        for file_index, file_start, file_stop in file_ranges:
            overlap = slice(max(file_start - start, 0), min(file_stop - start, len(values)))
            # An absent chunk reads as the fill value, so other chunks need no existence check.
            end_values = values[overlap][:1], values[overlap][-1:]
            if np.array_equal(end_values, [[fill_value], [fill_value]], equal_nan=True):
                key = self._array.metadata.encode_chunk_key((file_index,))
                if not sync((self._array.store_path / key).exists()):
                    yield overlap, f"{self.name}/{key}"
