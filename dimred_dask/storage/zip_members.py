"""Access to the chunk files of a zipped Zarr store through the interface of a path."""

import os
from dataclasses import dataclass
from functools import cached_property
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Self
from zipfile import ZIP_STORED, ZipFile


class _Archive:
    """A ZIP archive that stays open, because opening it parses the list of all members."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[type[Self], tuple[Path]]:
        return type(self), (self.path,)

    @cached_property
    def file(self) -> ZipFile:
        return ZipFile(self.path)


@dataclass(frozen=True)
class ZipPath:
    """The member or directory `name` in `archive`. Unlike `zipfile.Path`, it can be pickled."""

    archive: _Archive
    name: str

    def __str__(self) -> str:
        return f"{self.archive.path}/{self.name}"

    def __truediv__(self, name: str) -> ZipPath:
        return ZipPath(self.archive, f"{self.name}/{name}".lstrip("/"))

    def is_dir(self) -> bool:
        """Return whether the archive still exists. It needs no entries for its directories."""
        return self.archive.path.is_file()

    def open(self, _mode: str) -> Any:
        """Open the member for reading bytes, or raise `FileNotFoundError`."""
        try:
            return self.archive.file.open(self.name)
        except KeyError:
            raise FileNotFoundError(str(self)) from None


def get_file_size(path: Path | ZipPath, file: BufferedIOBase) -> int:
    """Return the size of `file`, which is the open `path`."""
    if isinstance(path, ZipPath):  # Seeking to the end would disable the check of the CRC.
        return path.archive.file.getinfo(path.name).file_size
    return os.fstat(file.fileno()).st_size


def find_array_directory(array: Any, is_sharded: bool) -> Path | ZipPath | None:
    """Return the directory of the Zarr `array`, or None if only its store can read the files."""
    from zarr.storage import LocalStore, ZipStore

    store = array.store
    if isinstance(store, LocalStore):
        return (store.root / array.path).absolute()
    if not (isinstance(store, ZipStore) and store.read_only and store.path):
        return None
    archive = _Archive(store.path.absolute())
    # Seeking to a chunk in a deflated shard would decompress all the chunks before it.
    if is_sharded and any(member.compress_type != ZIP_STORED for member in archive.file.infolist()):
        return None
    return ZipPath(archive, array.path)
