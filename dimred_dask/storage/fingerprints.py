"""Detection of changes to stored data from file metadata, without reading the data."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from .hdf5_arrays import can_reopen
from .hdf5_links import find_source_files
from .locations import Location, Url


@dataclass(frozen=True)
class Fingerprinter:
    """A callable that returns a digest of the current metadata of `locations`.

    It returns None if `locations` is empty, as it is for data in memory.
    """

    locations: tuple[Location, ...] = ()  # Files, and directories with all their contents.
    context: str = ""  # A digest of all else that determines the matrix, such as reader options.

    @classmethod
    def from_locations(cls, *locations: Location) -> Fingerprinter:
        return cls(tuple(location.absolute() for location in locations))

    @classmethod
    def from_nodes(cls, *nodes: Any) -> Fingerprinter:
        """Track the Zarr or HDF5 arrays and groups in `nodes`, but not the rest of a Zarr store."""
        return cls.combine(map(_create_node_fingerprinter, nodes))

    @classmethod
    def combine(cls, fingerprinters: Iterable[Fingerprinter]) -> Fingerprinter:
        """Combine `fingerprinters`. The result returns None if any of them does."""
        members = list(fingerprinters)
        if not all(member.locations for member in members):
            return cls()
        locations = dict.fromkeys(location for member in members for location in member.locations)
        return cls(tuple(locations)).with_context(*(member.context for member in members))

    def with_context(self, *values: object) -> Fingerprinter:
        """Return a copy whose fingerprint also depends on `values`."""
        return Fingerprinter(self.locations, _compute_digest([self.context, *values]))

    def with_current_fingerprint(self) -> Fingerprinter:
        """Return a copy that also depends on the current fingerprint.

        This is for files that were partly read into memory when they were opened.
        """
        return self.with_context(self())

    def __call__(self) -> str | None:
        if not self.locations:
            return None
        files = (file for location in self.locations for file in _describe_location(location))
        return _compute_digest([self.context, _compute_digest(files)])


@dataclass(frozen=True)
class ChangeDetector:
    """The fingerprint of stored data at the time it was opened."""

    name: str
    fingerprinter: Fingerprinter
    fingerprint: str | None

    def check_unchanged(self) -> None:
        """Raise `InputError` if the current fingerprint differs."""
        if self.fingerprint is not None and self.fingerprinter() != self.fingerprint:
            raise InputError(
                f"{self.name} has changed since it was opened. Run the job again when no "
                "process is writing to it."
            ) from None


class ChangeCheckedArray:
    """A lazily read array that checks after each read that its storage has not changed."""

    def __init__(self, array: Any, change_detector: ChangeDetector) -> None:
        self.shape = array.shape
        self.chunks = array.chunks
        self.dtype = array.dtype
        self.ndim = len(array.shape)
        self._array = array
        self._change_detector = change_detector

    def __getitem__(self, region: Any) -> Any:
        try:
            return self._array[region]
        finally:
            self._change_detector.check_unchanged()


def _compute_digest(values: Iterable[object]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for value in values:
        digest.update(f"{value!a}\n".encode())
    return digest.hexdigest()


def _create_node_fingerprinter(node: Any) -> Fingerprinter:
    store = getattr(node, "store", None)
    if store is not None:
        return _create_zarr_fingerprinter(store, node.path)
    # An HDF5 file that is open for writing may hold changes that are not on the disk yet.
    if hasattr(node, "file") and node.file.mode == "r" and can_reopen(node.file):
        sources = find_source_files(node.name, node) if hasattr(node, "dtype") else ()
        return Fingerprinter.from_locations(Path(node.file.filename), *sources).with_context(
            node.name
        )
    return Fingerprinter()


def _create_zarr_fingerprinter(store: Any, node_path: str) -> Fingerprinter:
    from zarr.storage import LocalStore, ZipStore

    from .remote_zarr import RemoteStore

    # A change to a store cannot be detected if its chunks cannot be listed.
    if isinstance(store, LocalStore | RemoteStore) and store.supports_listing:
        return Fingerprinter.from_locations(store.root / node_path)
    if isinstance(store, ZipStore) and store.path:
        return Fingerprinter.from_locations(store.path).with_context(node_path)
    return Fingerprinter()


def _describe_location(location: Location) -> Iterable[object]:
    if isinstance(location, Url):
        # The same path on another server, or with another query, is a different object.
        query = dict(location.bucket.options).get("query")
        address = str(location), location.bucket.endpoint, query
        return address, location.fetch_size_and_etag() or sorted(location.list_objects().items())
    return _stat_recursively(os.path.realpath(location))


def _stat_recursively(path: str, entry: os.DirEntry[str] | None = None) -> Iterator[object]:
    """Yield the metadata of each file. The ctime and inode detect a copy with the same mtime."""
    try:
        if entry.is_dir() if entry else Path(path).is_dir():
            for child in sorted(os.scandir(path), key=lambda child: child.name):
                yield from _stat_recursively(child.path, child)
        else:
            stat_result = (entry or Path(path)).stat()
            yield (
                path,
                stat_result.st_size,
                stat_result.st_mtime_ns,
                stat_result.st_ctime_ns,
                stat_result.st_ino,
            )
    except OSError:
        yield path, None
