"""Direct writing of the metadata and the chunks of a Zarr 3 array.

Zarr's API checks the parents of each new array and passes each chunk through an event loop, which
takes several times as long as writing the small arrays of a result. Importing Zarr takes longer
still, so arrays of common data types are written to a local directory without it.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import numcodecs
import numpy as np

from .labels import STRING_DTYPE

Metadata = dict[str, Any]  # The content of a file zarr.json, or the description of a codec in it.

CRC32C_CODEC: Metadata = {"name": "crc32c"}
ZSTD_CODEC: Metadata = {"name": "zstd", "configuration": {"level": 1, "checksum": True}}
_BYTES_CODEC: Metadata = {"name": "bytes", "configuration": {"endian": "little"}}
_TEXT_CODEC: Metadata = {"name": "vlen-utf8", "configuration": {}}
# The fill value for each `dtype.kind`. A lost chunk of floats then reads as NaN instead of 0.
_FILL_VALUES = {"b": False, "i": 0, "u": 0, "f": "NaN"}
_MAX_NUMBER_BYTES = 8  # Zarr has no data type for `np.longdouble`.


@dataclass(frozen=True)
class NodePath:
    """The `key` of an array, a group or a file in `root`, which is a location or a Zarr store."""

    root: Any
    key: str = ""

    def __truediv__(self, name: str) -> NodePath:
        return NodePath(self.root, f"{self.key}/{name}".lstrip("/"))

    def to_store_path(self) -> Any:
        from zarr.storage import StorePath

        from .remote_zarr import to_zarr_store

        return StorePath(to_zarr_store(self.root), self.key)

    def write(self, content: bytes) -> None:
        """Store `content` atomically, because a cluster can run a task twice at the same time."""
        if isinstance(self.root, Path):
            file = self.root / self.key
            file.parent.mkdir(parents=True, exist_ok=True)
            partial_file = file.with_name(f"{uuid4().hex}.partial")
            partial_file.write_bytes(content)
            partial_file.replace(file)
            return
        from zarr.buffer import cpu
        from zarr.core.sync import sync

        sync(self.to_store_path().set(cpu.Buffer.from_bytes(content)))


def write_metadata(path: NodePath, metadata: Metadata) -> None:
    """Store `metadata` as that of the array or group at `path`."""
    (path / "zarr.json").write(json.dumps(metadata, indent=2).encode())


def create_array_metadata(
    dims: tuple[str, ...],
    shape: tuple[int, ...],
    dtype: np.dtype,
    chunks: tuple[int, ...],
    compressors: Sequence[Metadata],
    attributes: dict[str, Any],
) -> Metadata:
    """Return the metadata of an array with a regular chunk grid and little-endian values."""
    data_type, fill_value = _describe_data_type(dtype)
    return {
        "shape": list(map(int, shape)),
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(map(int, chunks))}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": fill_value,
        "codecs": [_TEXT_CODEC if dtype == STRING_DTYPE else _BYTES_CODEC, *compressors],
        "attributes": attributes,
        "dimension_names": list(dims),
        "zarr_format": 3,
        "node_type": "array",
        "storage_transformers": [],
    }


def _describe_data_type(dtype: np.dtype) -> tuple[Any, Any]:
    """Return the entries `data_type` and `fill_value` of the metadata of an array."""
    if dtype == STRING_DTYPE:
        return "string", ""
    if dtype.kind in _FILL_VALUES and dtype.itemsize <= _MAX_NUMBER_BYTES:
        return dtype.name, _FILL_VALUES[dtype.kind]
    from zarr.dtype import parse_dtype

    data_type = parse_dtype(dtype, zarr_format=3)
    fill_value = data_type.to_json_scalar(data_type.default_scalar(), zarr_format=3)
    return data_type.to_json(zarr_format=3), fill_value


@dataclass(frozen=True)
class ArrayNode:
    """A new array at `path`, whose `metadata` is stored and whose chunks are still unwritten."""

    path: NodePath
    metadata: Metadata
    dtype: np.dtype

    @property
    def chunks(self) -> tuple[int, ...]:
        return tuple(self.metadata["chunk_grid"]["configuration"]["chunk_shape"])

    def open(self) -> Any:
        """Return the array as a writable `zarr.Array`."""
        import zarr

        metadata: Any = self.metadata
        store_path = self.path.to_store_path()
        return zarr.Array(zarr.AsyncArray(metadata, store_path, {"write_empty_chunks": True}))

    def write_values(self, index: int, values: np.ndarray) -> None:
        """Write `values`, padded to a whole chunk, as the chunk `index` along the first axis."""
        is_text = self.dtype == STRING_DTYPE
        chunk = np.ascontiguousarray(values, object if is_text else self.dtype.newbyteorder("<"))
        if len(chunk) < self.chunks[0]:
            padding_shape = self.chunks[0] - len(chunk), *self.chunks[1:]
            padding = np.full(padding_shape, "" if is_text else 0, chunk.dtype)
            chunk = np.concatenate([chunk, padding])
        entries = chunk.reshape(-1)
        serialized = numcodecs.VLenUTF8().encode(entries) if is_text else entries.view(np.uint8)
        self.write_bytes(index, serialized)

    def write_bytes(self, index: int, serialized: Any) -> None:
        """Write the `serialized` values as the chunk `index` along the first axis."""
        self.get_chunk_path(index).write(self.create_codec().encode(serialized))

    def get_chunk_path(self, index: int) -> NodePath:
        return self.path / (f"c/{index}" + "/0" * (len(self.chunks) - 1))

    def create_codec(self) -> Any:
        """Return the only compressor, which must be `ZSTD_CODEC` or `CRC32C_CODEC`."""
        (compressor,) = self.metadata["codecs"][1:]
        return numcodecs.get_codec({"id": compressor["name"]} | compressor.get("configuration", {}))


class LocalRowArray:
    """A new numeric array in a local directory, with the part of Zarr's API that a pass uses.

    Its chunks must span whole rows, and each write must cover whole chunks.
    """

    def __init__(self, node: ArrayNode) -> None:
        self._node = node
        self.dtype = node.dtype
        self.shape = tuple(node.metadata["shape"])
        self.chunks = node.chunks
        self.nchunks = -(-self.shape[0] // self.chunks[0])

    @property
    def nchunks_initialized(self) -> int:
        return sum(self._get_file(index).is_file() for index in range(self.nchunks))

    def __setitem__(self, rows: slice, values: np.ndarray) -> None:
        start, stop, _ = rows.indices(self.shape[0])
        chunk_length = self.chunks[0]
        assert start % chunk_length == 0 and (stop % chunk_length == 0 or stop == self.shape[0])
        assert values.shape == (stop - start, *self.shape[1:])
        for offset in range(0, len(values), chunk_length):
            chunk = values[offset : offset + chunk_length]
            self._node.write_values((start + offset) // chunk_length, chunk)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        first_index, offset = divmod(start, self.chunks[0])
        codec = self._node.create_codec()
        indices = range(first_index, -(-stop // self.chunks[0]))
        content = b"".join(codec.decode(self._get_file(index).read_bytes()) for index in indices)
        values = np.frombuffer(content, self.dtype.newbyteorder("<")).reshape(-1, *self.shape[1:])
        return values[offset : offset + stop - start]

    def _get_file(self, index: int) -> Path:
        path = self._node.get_chunk_path(index)
        return path.root / path.key
