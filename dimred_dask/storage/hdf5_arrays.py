"""`StoredArray` for HDF5 datasets."""

import gc
import io
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from ..errors import InputError, import_optional
from .declared_sizes import check_dense_size
from .hdf5_chunks import count_chunks_per_axis, create_direct_reader, get_filters
from .hdf5_links import count_mapped_values, find_source_files
from .stored_array import Region, RegionReader, StoredArray, translate_read_errors

if TYPE_CHECKING:
    from .encoded_text import EncodedText

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# A user block, whose size is a power of two of at least 512, may precede the signature.
_SIGNATURE_OFFSETS = 0, *(2**exponent for exponent in range(9, 16))
# The filters that h5py includes: those of HDF5 itself, whose identifiers are below 256, and LZF.
_BUILT_IN_FILTERS = frozenset((*range(256), h5py.h5z.FILTER_LZF))


def has_hdf5_signature(content: bytes) -> bool:
    """Return whether `content` is the start of an HDF5 file."""
    return any(content.startswith(_SIGNATURE, offset) for offset in _SIGNATURE_OFFSETS)


def open_hdf5(path: Path, locking: bool | str | None = None) -> Any:
    """Open `path` read-only, or raise `InputError`. `locking` is passed to `h5py.File`."""
    with translate_read_errors(path):
        return h5py.File(path, "r", locking=locking)


def can_reopen(file: Any) -> bool:
    """Return whether opening the name of the `h5py.File` again gives the same values.

    It does not if `file` is in memory, wraps a file object, or was renamed or replaced.
    """
    if file.driver != "sec2" or file.id.get_intent() & h5py.h5f.ACC_SWMR_READ or file.swmr_mode:
        return False
    return _is_same_file(file.id.get_vfd_handle(), Path(file.filename))


def _is_same_file(descriptor: int, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())


def _get_locking(file: Any) -> bool | str:
    """Return the `locking` argument of `file`. All handles of a file must have the same one."""
    uses_locks, ignores_failure = file.id.get_access_plist().get_file_locking()
    return "best-effort" if uses_locks and ignores_failure else bool(uses_locks)


def _load_filters(name: str, dataset: Any) -> None:
    """Register the third-party compression filters, such as Zstandard, if `dataset` uses any."""
    for filter_id in set(get_filters(dataset)) - _BUILT_IN_FILTERS:
        if not h5py.h5z.filter_avail(filter_id):
            import_optional("hdf5plugin", "hdf5", f"{name} has the HDF5 filter {filter_id}, so it")
        if not h5py.h5z.filter_avail(filter_id):
            raise InputError(
                f"{name} is compressed with the HDF5 filter {filter_id}, which hdf5plugin lacks. "
                "Set HDF5_PLUGIN_PATH to the directory of that filter."
            )


class _OpenDataset:
    """A dataset that this process reads through the caller's handle."""

    def __init__(self, name: str, dataset: Any) -> None:
        self._name = name
        self._dataset = dataset

    def get_dataset(self) -> Any:
        if not self._dataset.id.valid:
            raise InputError(
                f"{self._name} is in an h5py.File that is closed and cannot be reopened by name. "
                "Keep it open for as long as the input or its lazy scores are used."
            )
        return self._dataset

    @cached_property
    def _file_objects(self) -> list[Any]:
        """The read-only file objects on disk that the `h5py.File` may wrap.

        h5py exposes only the `repr` of the wrapped object, as the file name.
        """
        file = self.get_dataset().file
        if file.driver != "fileobj":
            return []
        file_name = file.filename
        return [
            candidate
            for candidate in gc.get_objects()
            if type(candidate) in (io.BufferedReader, io.FileIO)
            and repr(candidate).encode("ascii", "replace").decode() == file_name
        ]

    def resolve_path(self) -> Path:
        """Return the path at which other processes can open the file, or raise `InputError`."""
        self.get_dataset()
        if self._file_objects and all(map(_matches_its_path, self._file_objects)):
            return Path(self._file_objects[0].name).resolve()
        raise InputError(
            f"{self._name} is in an h5py.File that other processes cannot open by name. Pass the "
            "path or URL of the file, or use scheduler='threads'."
        )


def _matches_its_path(file: Any) -> bool:
    """Return whether the file object is read-only and its name still refers to the same file."""
    if file.closed or file.writable() or not isinstance(file.name, str | os.PathLike):
        return False
    return _is_same_file(file.fileno(), Path(file.name))


def _count_chunks(dataset: Any) -> tuple[int, int]:
    """Return the allocated and total chunk counts, or mapped and total values if virtual."""
    if dataset.is_virtual:
        return min(count_mapped_values(dataset), dataset.size), dataset.size
    if dataset.chunks is None:
        return int(dataset.size == 0 or dataset.id.get_storage_size() > 0), 1
    grid = count_chunks_per_axis(dataset.shape, dataset.chunks)
    return dataset.id.get_num_chunks(), math.prod(grid)


class Hdf5Array(StoredArray):
    """An HDF5 dataset. It holds an open file only if `can_reopen` is false.

    With `is_complete`, `count_unwritten_chunks` raises `InputError` if a chunk is absent.
    """

    def __init__(self, name: str, dataset: Any, is_complete: bool = False) -> None:
        self.name = name
        self.shape = dataset.shape
        self.dtype = dataset.dtype
        self.chunks = dataset.chunks or (1,) * dataset.ndim
        self.is_compressed = dataset.compression is not None
        file = dataset.file  # Each access creates an object.
        self._path = Path(file.filename).resolve()
        self._key = dataset.name
        self._locking = _get_locking(file)
        self._handle = None if can_reopen(file) else _OpenDataset(name, dataset)
        self._is_complete = is_complete
        with translate_read_errors(name):
            _load_filters(name, dataset)
            list(find_source_files(name, dataset))  # Raises if a source file is missing.
            stored_count, chunk_count = _count_chunks(dataset)
        self._unwritten_count = chunk_count - stored_count
        check_dense_size(name, self.shape, lambda: stored_count / max(chunk_count, 1))
        # A virtual dataset has no chunks, so its unmapped values count as one unwritten chunk.
        if dataset.is_virtual:
            self._unwritten_count = min(self._unwritten_count, 1)

    def __getstate__(self) -> dict[str, Any]:
        if self._handle is None:
            return vars(self)
        return vars(self) | {"_handle": None, "_path": self._handle.resolve_path()}

    def count_unwritten_chunks(self) -> int:
        if self._unwritten_count and self._is_complete:
            raise InputError(
                f"{self.name} is incomplete: {self._unwritten_count:,} of its chunks were never "
                "written, so their data is missing. Write the file again."
            )
        return self._unwritten_count

    @contextmanager
    def _open_dataset(self) -> Iterator[Any]:
        if self._handle:
            yield self._handle.get_dataset()
            return
        with open_hdf5(self._path, self._locking) as file:
            with translate_read_errors(self.name):
                dataset = file[self._key]
                _load_filters(self.name, dataset)  # A worker process has not registered them yet.
            yield dataset

    def __getitem__(self, rows: slice) -> np.ndarray:
        with self._open_dataset() as dataset, translate_read_errors(self.name):
            string_type = h5py.check_string_dtype(self.dtype)
            if string_type is None:
                return dataset[rows]
            # `astype("T")` is faster, but keeps padding, and can fail for ASCII strings.
            if string_type == ("utf-8", None):
                strings = dataset.astype("T")[rows]
                strings.tolist()  # Only this conversion detects invalid UTF-8.
                return strings
            return dataset.asstr("utf-8")[rows]

    @property
    def is_file_backed(self) -> bool:
        return self._handle is None

    def read_encoded(self, rows: slice) -> EncodedText | None:
        """Return the strings of `rows` without decoding them, or None if it holds no strings."""
        from .encoded_text import EncodedText

        if h5py.check_string_dtype(self.dtype) is None or len(self.shape) != 1:
            return None
        with self._open_dataset() as dataset, translate_read_errors(self.name):
            return EncodedText.from_bytes(dataset[rows])

    @contextmanager
    def open_reader(self) -> Iterator[RegionReader]:
        with self._open_dataset() as dataset, ExitStack() as stack:

            def read_with_h5py(region: Region, out: np.ndarray) -> np.ndarray:
                with translate_read_errors(self.name):
                    dataset.read_direct(out, region)
                return out

            with translate_read_errors(self.name):
                file = None if self._handle else stack.enter_context(self._path.open("rb", 0))
                read = create_direct_reader(self, dataset, file, read_with_h5py)
            yield read
