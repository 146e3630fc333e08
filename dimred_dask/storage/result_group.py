"""The Zarr group of a result, with named dimensions and coordinates that xarray reads."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..errors import InputError, check_exists
from ..version import __version__
from .fingerprints import ChangeCheckedArray, ChangeDetector, Fingerprinter
from .labels import Column, Labels, restrict_column
from .locations import Location, Url
from .stored_array import translate_read_errors
from .zarr_markers import is_zarr
from .zarr_nodes import (
    CRC32C_CODEC,
    ZSTD_CODEC,
    ArrayNode,
    LocalRowArray,
    Metadata,
    NodePath,
    create_array_metadata,
    write_metadata,
)

if TYPE_CHECKING:
    from .column_writes import ColumnWrite

FORMAT_VERSION = 2
# Version 2 only added and removed optional keys, so one reader serves both.
READABLE_FORMAT_VERSIONS = 1, FORMAT_VERSION

_IMPORTED_LIBRARIES = "dask", "numba", "numpy", "scipy"
_CHUNK_VALUES = 1 << 20
_VECTOR_CHUNK_LENGTH = 1 << 16
_MAX_KEY_LENGTH = 100
_MAX_KEY_BYTES = 230  # A file name has at most 255 bytes, and a key can get prefixes.


def read_root_attributes(path: Location) -> dict[str, Any]:
    """Return the attributes of the Zarr array or group at `path`, or raise `InputError`."""
    # Parsing the metadata of a local store directly avoids the slow import of Zarr.
    if isinstance(path, Path) and (path / "zarr.json").is_file():
        with translate_read_errors(path):
            match json.loads((path / "zarr.json").read_bytes()):
                case {"zarr_format": 3, "attributes": dict(attributes)}:
                    return attributes
    from .zarr_arrays import open_zarr

    return dict(open_zarr(path).attrs)


def is_result(path: Location) -> bool:
    """Return whether `path` is a result store that this package wrote."""
    return is_zarr(path) and has_result_attributes(read_root_attributes(path))


def has_result_attributes(attributes: Mapping[str, Any]) -> bool:
    """Return whether the root `attributes` are those of a result.

    Other programs' stores have a `format_version` too, so `versions` must name this package.
    """
    versions = attributes.get("versions")
    names_package = isinstance(versions, dict) and "dimred-dask" in versions
    return names_package and "format_version" in attributes


@cache
def _get_versions() -> dict[str, str]:
    # For a library that is imported already, this is faster than parsing its package metadata.
    versions = {name: import_module(name).__version__ for name in _IMPORTED_LIBRARIES}
    return {"dimred-dask": __version__, **versions, "zarr": version("zarr")}


def choose_row_chunks(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the default chunk shape, of whole rows, for an array of `shape`."""
    row_count = _CHUNK_VALUES // shape[1] if len(shape) == 2 else _VECTOR_CHUNK_LENGTH
    return max(1, min(row_count, shape[0])), *shape[1:]


class ColumnRunner(Protocol):
    """Runs the writes of long columns in parallel."""

    @property
    def max_concurrency(self) -> int: ...

    def run_writes(self, writes: Sequence[ColumnWrite]) -> None: ...


class _StoreState:
    """The metadata and the pending writes that the writers of all groups of one store share."""

    def __init__(self, runner: ColumnRunner | None) -> None:
        self.nodes: dict[str, Metadata] = {}  # The metadata of each array and group, by path.
        self._runner = runner
        self._pending_writes: list[ColumnWrite] | None = None

    @contextmanager
    def defer_writes(self) -> Iterator[None]:
        writes: list[ColumnWrite] = []
        self._pending_writes = writes
        try:
            yield
        finally:
            self._pending_writes = None
        self._run_writes(writes)

    def fill_array(
        self, array: ArrayNode, column: Column, size: int, mask: np.ndarray | None
    ) -> None:
        """Write the rows of `column` in `mask` to `array`, now or at the end of `defer_writes`."""
        from .column_writes import split_column_write  # Deferred, because it imports Numba.

        max_count = self._runner.max_concurrency if self._runner else 1
        self._run_writes(split_column_write(array, column, size, mask, max_count))

    def _run_writes(self, writes: list[ColumnWrite]) -> None:
        if self._pending_writes is not None:
            self._pending_writes += writes
        elif self._runner:
            self._runner.run_writes(writes)
        else:
            for write in writes:
                write()


class GroupWriter:
    """A writer of checksummed arrays in a new Zarr group at `path`.

    An annotation whose name is in `reserved` is stored under a prefixed key.
    """

    def __init__(
        self,
        store: _StoreState,
        path: NodePath,
        reserved: Iterable[str],
        attributes: dict[str, Any] | None,
    ) -> None:
        self._store = store
        self._path = path
        self._used_keys = set(reserved)
        self._attributes: dict[str, Any] = {}
        self._coordinates: list[str] = []
        self._created_coordinates: list[str] = []
        self.update_attributes(attributes or {})

    @classmethod
    def create(
        cls,
        path: Location,
        reserved: Iterable[str],
        attributes: dict[str, Any] | None = None,
        runner: ColumnRunner | None = None,
    ) -> GroupWriter:
        """Create a root group at the unused `path`. Without `runner`, all writes are serial."""
        return cls(_StoreState(runner), NodePath(path), reserved, attributes)

    def create_subgroup(
        self, name: str, attributes: dict[str, Any] | None = None, reserved: Iterable[str] = ()
    ) -> GroupWriter:
        return GroupWriter(self._store, self._path / name, reserved, attributes)

    def defer_writes(self) -> AbstractContextManager[None]:
        """Return a context on whose exit the long arrays of all groups are written together."""
        return self._store.defer_writes()

    def update_attributes(self, attributes: dict[str, Any]) -> None:
        """Add `attributes` to the group."""
        self._attributes |= attributes
        self._write_node(self._path, self._create_metadata())

    def _create_metadata(self) -> Metadata:
        return {"attributes": self._attributes, "zarr_format": 3, "node_type": "group"}

    def _write_node(self, path: NodePath, metadata: Metadata) -> None:
        self._store.nodes[path.key] = metadata
        write_metadata(path, metadata)

    def _create_node(
        self,
        name: str,
        dims: tuple[str, ...],
        shape: tuple[int, ...],
        dtype: np.dtype,
        attributes: dict[str, Any],
        chunks: tuple[int, ...] | None = None,
        compressors: Sequence[Metadata] | None = None,
    ) -> ArrayNode:
        assert (self._path / name).key not in self._store.nodes, f"The key {name} is in use."
        # Scores and loadings are incompressible, so matrices get only a checksum.
        compressors = compressors or [CRC32C_CODEC if len(shape) == 2 else ZSTD_CODEC]
        chunks = chunks or choose_row_chunks(shape)
        metadata = create_array_metadata(dims, shape, dtype, chunks, compressors, attributes)
        self._write_node(self._path / name, metadata)
        return ArrayNode(self._path / name, metadata, dtype)

    def create_array(
        self,
        name: str,
        dims: tuple[str, ...],
        shape: tuple[int, ...],
        dtype: np.dtype,
        chunks: tuple[int, ...] | None = None,
        compressors: Sequence[Metadata] | None = None,
        **attrs: Any,
    ) -> Any:
        """Create an array for the caller to fill. By default, chunks span whole rows."""
        return self._create_node(name, dims, shape, dtype, attrs, chunks, compressors).open()

    def create_row_array(
        self,
        name: str,
        dims: tuple[str, ...],
        shape: tuple[int, ...],
        dtype: np.dtype,
        chunk_length: int | None = None,
        **attrs: Any,
    ) -> Any:
        """Create a numeric array for the caller to fill in whole chunks of `chunk_length` rows."""
        chunks = (chunk_length, *shape[1:]) if chunk_length else None
        node = self._create_node(name, dims, shape, dtype, attrs, chunks)
        return LocalRowArray(node) if isinstance(self._path.root, Path) else node.open()

    def write_array(
        self, name: str, dims: tuple[str, ...], values: np.ndarray, **attrs: Any
    ) -> None:
        array = self._create_node(name, dims, values.shape, values.dtype, attrs)
        if len(values) <= array.chunks[0]:
            if len(values):
                array.write_values(0, values)
        elif isinstance(self._path.root, Url):
            array.open()[...] = values  # Zarr uploads the chunks concurrently.
        else:
            self._store.fill_array(array, values, len(values), None)

    def write_labels(self, dim: str, labels: Labels) -> None:
        """Write the identifiers and annotations in `labels` as coordinates of `dim`."""
        self.write_column(dim, dim, labels, labels.coordinate)
        for name, column in labels.annotations.items():
            key = self.reserve_key(name, dim)
            self._coordinates.append(key)
            self.write_column(key, dim, labels, column, long_name=name)

    def create_coordinate(
        self, name: str, dim: str, length: int, dtype: np.dtype, chunk_length: int
    ) -> Any:
        """Create a coordinate of `dim` for the caller to fill. It is listed after annotations."""
        key = self.reserve_key(name, dim)
        self._created_coordinates.append(key)
        return self.create_row_array(key, (dim,), (length,), dtype, chunk_length, long_name=name)

    def reserve_key(self, name: str, dim: str) -> str:
        """Reserve and return an unused, valid key for the annotation `name` of `dim`.

        xarray separates coordinate names with spaces, and Zarr keys become file names.
        """
        key = re.sub(r'^[._]+|[\s/\\:*?"<>|\x00-\x1f]', "_", name)[:_MAX_KEY_LENGTH]
        key = key.encode()[:_MAX_KEY_BYTES].decode(errors="ignore")
        while not key or key.lower() in self._used_keys or key.lower() == "zarr.json":
            key = f"{dim}_{key}"
        self._used_keys.add(key.lower())
        return key

    def write_column(
        self, key: str, dim: str, labels: Labels, column: Column, **attrs: Any
    ) -> None:
        """Write the selected entries of `column` as the array `key`."""
        # For a short column, loading the kernels for text would take longer than they save.
        if labels.size <= _VECTOR_CHUNK_LENGTH:
            self.write_array(key, (dim,), labels.read_column(column), **attrs)
            return
        column = restrict_column(column, labels.mask)
        array = self._create_node(key, (dim,), (len(labels),), column[:0].dtype, attrs)
        self._store.fill_array(array, column, labels.size, labels.mask)

    def finalize(self, attributes: Mapping[str, Any]) -> None:
        """Write the root `attributes` with the format version, and consolidate the metadata."""
        keys = [*self._coordinates, *self._created_coordinates]
        coordinates = {"coordinates": " ".join(keys)} if keys else {}
        versions = {"format_version": FORMAT_VERSION, "versions": _get_versions()}
        self._attributes |= {**versions, **attributes, **coordinates}
        # xarray looks for consolidated metadata, which stays valid: a result is immutable.
        members = {
            path: node if node["node_type"] == "array" else _add_consolidated_metadata(node, {})
            for path, node in sorted(self._store.nodes.items(), key=_get_sort_key)
            if path
        }
        write_metadata(self._path, _add_consolidated_metadata(self._create_metadata(), members))


def _add_consolidated_metadata(group: Metadata, members: dict[str, Metadata]) -> Metadata:
    """Return the metadata of `group` with consolidated `members`, in the format of zarr-python."""
    consolidated = {"kind": "inline", "must_understand": False, "metadata": members}
    return group | {"consolidated_metadata": consolidated}


def _get_sort_key(node: tuple[str, Metadata]) -> tuple[int, str]:
    """Return the key by which zarr-python orders the nodes in consolidated metadata."""
    path, _ = node
    return path.count("/"), unicodedata.normalize("NFKC", path).casefold()


class ResultReader:
    """A reader of the result store at `path`, which detects missing chunks and replacement."""

    def __init__(self, path: Location) -> None:
        from .zarr_arrays import open_zarr

        if not is_result(path):
            check_exists(path)
            raise InputError(f"{path} is not a result. Expected the output of a fit or of save().")
        fingerprinter = Fingerprinter.from_locations(path / "zarr.json")
        self._change_detector = ChangeDetector(str(path), fingerprinter, fingerprinter())
        self.path = path
        self._group = open_zarr(path)
        self.attributes = dict(self._group.attrs)
        format_version = self.attributes["format_version"]
        if format_version not in READABLE_FORMAT_VERSIONS:
            raise InputError(
                f"{path} has format version {format_version}, and this release of dimred-dask "
                f"reads versions up to {FORMAT_VERSION}. Upgrade dimred-dask."
            )

    def open_array(self, name: str) -> Any:
        """Return the array `name` without reading its values."""
        return self._add_change_check(name, self._open_complete_array(name))

    def _open_complete_array(self, name: str) -> Any:
        from .zarr_arrays import ZarrArray

        with translate_read_errors(f"{self.path}/{name}"):
            array = self._group[name]
            if ZarrArray(name, array).count_unwritten_chunks():
                raise ValueError("some of its chunks are missing")
        return array

    def _add_change_check(self, name: str, array: Any) -> ChangeCheckedArray:
        from .zarr_arrays import ZarrArray

        return ChangeCheckedArray(ZarrArray(f"{self.path}/{name}", array), self._change_detector)

    def read_array(self, name: str) -> np.ndarray:
        return self.open_array(name)[:]

    def open_labels(self, dim: str) -> Labels:
        """Return the lazily read identifiers and annotations of `dim`."""
        annotations: dict[str, Column] = {}
        for key in self.attributes.get("coordinates", "").split():
            array = self._open_complete_array(key)
            if array.metadata.dimension_names == (dim,):
                annotations[array.attrs["long_name"]] = self._add_change_check(key, array)
        identifiers = self._add_change_check(dim, self._open_complete_array(dim))
        return Labels(identifiers.shape[0], identifiers, annotations)
