"""Arrays that are stored as uncompressed bytes in a file."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from .scratch import create_scratch_error
from .stored_array import Region, RegionReader, StoredArray, translate_read_errors
from .temporary_arrays import ScratchDirectory

_MAX_BATCH_BYTES = 1 << 24  # Mapped pages count toward the resident set size.


class RawArray(StoredArray):
    """An array in C order at byte `offset` of `path`.

    The reference to `scratch_directory` keeps a temporary file for the lifetime of the array.
    """

    def __init__(
        self,
        name: str,
        path: Path,
        shape: tuple[int, ...],
        dtype: np.dtype,
        offset: int = 0,
        scratch_directory: ScratchDirectory | None = None,
    ) -> None:
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.chunks = (1,) * len(shape)
        self._path = path.resolve()
        self._offset = offset
        self._scratch_directory = scratch_directory

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        region = slice(start, stop), *(slice(0, length) for length in self.shape[1:])
        return self._read_region(region, np.empty((stop - start, *self.shape[1:]), self.dtype))

    @contextmanager
    def open_reader(self) -> Iterator[RegionReader]:
        yield self._read_region

    def _read_region(self, region: Region, out: np.ndarray) -> np.ndarray:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        batch_rows = max(1, _MAX_BATCH_BYTES // max(row_bytes, 1))
        with translate_read_errors(self.name):
            for start in range(0, len(out) if out.size else 0, batch_rows):
                rows = out[start : start + batch_rows]
                offset = self._offset + int(region[0].start + start) * row_bytes
                if rows.shape[1:] == self.shape[1:]:  # For whole rows, a mapping is slower.
                    self._read_rows(offset, rows)
                    continue
                mapped = np.memmap(
                    self._path, self.dtype, "r", offset, (len(rows), *self.shape[1:])
                )
                rows[...] = mapped[(slice(None), *region[1:])]
        return out

    def _read_rows(self, offset: int, out: np.ndarray) -> None:
        is_direct = out.flags.c_contiguous and out.dtype == self.dtype
        target = out if is_direct else np.empty(out.shape, self.dtype)
        with self._path.open("rb") as file:
            file.seek(offset)
            if file.readinto(target.reshape(-1).view(np.uint8).data) < target.nbytes:
                raise ValueError(f"the file ends before byte {offset + target.nbytes:,}")
        if not is_direct:
            out[...] = target


class AppendableArray:
    """An array in a scratch file, built by appending rows."""

    def __init__(
        self, name: str, scratch_directory: ScratchDirectory, dtype: type | np.dtype
    ) -> None:
        self._name = name
        self._scratch_directory = scratch_directory
        self._dtype = np.dtype(dtype)
        self.path = scratch_directory.create_file_path()
        self._shape: tuple[int, ...] = (0,)

    def append(self, rows: np.ndarray) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(np.ascontiguousarray(rows, self._dtype).data)
        except OSError as error:
            raise create_scratch_error(self._scratch_directory.path.parent, error) from error
        self._shape = (self._shape[0] + len(rows), *rows.shape[1:])

    def to_raw_array(self) -> RawArray:
        """Return the appended rows as a read-only array."""
        return RawArray(
            self._name,
            self.path,
            self._shape,
            self._dtype,
            scratch_directory=self._scratch_directory,
        )
