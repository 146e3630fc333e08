"""Scratch directories and arrays that are deleted when they are garbage-collected."""

import io
import os
import pickle
import shutil
import weakref
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from .result_group import choose_row_chunks
from .scratch import (
    create_private_directory,
    create_scratch_error,
    get_temp_directory,
    report_full_scratch,
)


class ScratchDirectory:
    """A directory that is removed on garbage collection or exit. Unpickled copies do not own it."""

    def __init__(self, parent: Path | None) -> None:
        try:
            self.path = create_private_directory(parent)
        except OSError as error:
            raise create_scratch_error(parent or get_temp_directory(), error) from error
        weakref.finalize(self, _remove_directory, self.path, os.getpid())

    def create_file_path(self) -> Path:
        """Return an unused file path in the directory."""
        return self.path / uuid4().hex


def _remove_directory(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child inherits the finalizer.
        shutil.rmtree(directory, ignore_errors=True)


def uses_scratch(partitions: object) -> bool:
    """Return whether a pickle of `partitions` refers to a `ScratchDirectory`."""
    directories: list[ScratchDirectory] = []

    class DirectoryFinder(pickle.Pickler):
        def persistent_id(self, value: object) -> None:
            if isinstance(value, ScratchDirectory):
                directories.append(value)

    DirectoryFinder(io.BytesIO()).dump(partitions)
    return bool(directories)


class TemporaryArray:
    """A Zarr array in its own scratch directory below `parent`."""

    def __init__(
        self,
        parent: Path,
        shape: tuple[int, ...],
        dtype: np.dtype,
        chunks: tuple[int, ...] | None = None,
    ) -> None:
        import zarr

        chunks = chunks or choose_row_chunks(shape)
        self.shape = shape
        self.chunks = chunks
        self.dtype = dtype
        self.ndim = len(shape)
        self._directory = ScratchDirectory(parent)
        self._array = zarr.create_array(
            self._directory.path, shape=shape, chunks=chunks, dtype=dtype, compressors=None
        )

    def __getitem__(self, region: Any) -> Any:
        return self._get_array()[region]

    def __setitem__(self, region: Any, values: np.ndarray) -> None:
        with report_full_scratch(self._directory.path.parent):
            self._get_array()[region] = values

    def _get_array(self) -> Any:
        # Zarr would read zeros, and would recreate the directory on a write.
        if not self._directory.path.exists():
            raise FileNotFoundError(f"The scratch directory {self._directory.path} does not exist.")
        return self._array


def as_dask(array: Any, token: str | None = None) -> Any:
    """Wrap a NumPy, Zarr or temporary `array` in a Dask array, which keeps it alive.

    `token` identifies the values of a NumPy array. By default it is random.
    """
    # With query planning, `dask.array` exports arrays that NumPy cannot convert or multiply.
    from dask.array.core import Array, from_array

    if isinstance(array, np.ndarray):  # As one chunk, because `from_array` would copy it.
        name = f"array-{token or uuid4().hex}"
        chunks = [(length,) for length in array.shape]
        return Array({(name, 0, 0): array}, name, chunks, meta=array[:0])
    meta = np.empty((0, 0), array.dtype)
    return from_array(array, array.chunks, name=False, meta=meta)
