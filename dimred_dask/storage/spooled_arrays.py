"""Parsed values, which stay in memory if they are small and otherwise go to a scratch file.

For a small table, creating and deleting a scratch file takes longer than parsing the values.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from .raw_arrays import AppendableArray
from .stored_array import MemoryArray, Region, RegionReader, StoredArray
from .temporary_arrays import ScratchDirectory

# The limit on the total size of all such arrays in this process, so that it also holds when
# thousands of files are open. It is below the size of a task graph at which Dask warns.
MAX_RESIDENT_BYTES = 8_000_000

_resident_bytes_by_id: dict[int, int] = {}  # The size of each live array that has not spilled.


class SpooledArray:
    """An array that is built by appending rows, and spills to a file below `scratch`."""

    def __init__(self, name: str, scratch: Path | None, dtype: type | np.dtype) -> None:
        self._dtype = dtype
        self._name = name
        self._scratch = scratch
        self._buffer = bytearray()
        self._shape: tuple[int, ...] = (0,)
        self._file: AppendableArray | None = None
        self._available_bytes = MAX_RESIDENT_BYTES - sum(_resident_bytes_by_id.values())

    def append(self, rows: np.ndarray) -> None:
        """Copy `rows`. If they exceed the available memory, move all rows to a scratch file."""
        rows = np.ascontiguousarray(rows, self._dtype)
        if self._file is None and len(self._buffer) + rows.nbytes <= self._available_bytes:
            self._buffer += rows.data
            self._shape = (self._shape[0] + len(rows), *rows.shape[1:])
            return
        if self._file is None:
            self._file = AppendableArray(self._name, ScratchDirectory(self._scratch), self._dtype)
            self._file.append(np.ndarray(self._shape, self._dtype, self._buffer))
            self._buffer = bytearray()
        self._file.append(rows)

    def to_stored_array(self) -> StoredArray:
        """Return the appended rows. No rows may be appended afterward."""
        if self._file is not None:
            return self._file.to_raw_array()
        values = np.ndarray(self._shape, self._dtype, self._buffer)
        _resident_bytes_by_id[id(values)] = values.nbytes
        weakref.finalize(values, _resident_bytes_by_id.pop, id(values))
        return _ResidentArray(self._name, values)


class _ResidentArray(MemoryArray):
    """An array that is read like a file, so that results do not depend on whether it spilled."""

    in_memory = False

    @contextmanager
    def open_reader(self) -> Iterator[RegionReader]:
        yield self._copy_region

    def _copy_region(self, region: Region, out: np.ndarray) -> np.ndarray:
        out[...] = self._get_view(region)
        return out
