"""Decoding of local Zarr chunks directly into a reused buffer.

Zarr's codec pipeline allocates buffers for every chunk, and spends more time on page faults and
copies than on decoding. This module supports the default codecs of Zarr and AnnData, with or
without sharding. Zarr reads all other arrays.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Self

import numcodecs
import numpy as np

from .stored_array import ChunkDecoder, translate_read_errors
from .zip_members import ZipPath, get_file_size

_COMPRESSORS = {"zstd": numcodecs.Zstd, "blosc": numcodecs.Blosc}
_TEXT_CODEC = "vlen-utf8"
_ABSENT_CHUNK_OFFSET = 2**64 - 1  # A shard's offset for a chunk that it does not hold.
_CRC_BYTES = 4
# Copying a compressed chunk that exceeds the CPU cache takes a quarter of the time to decode it.
_MIN_MAPPED_BYTES = 16_000_000
_BLOSC_LENGTH_FIELD = slice(12, 16)  # `cbytes` in the Blosc chunk header.
_SENTINEL = 0xA5  # An arbitrary byte that is unlikely at the end of a value.


def _create_codec(compressor: str, encoded: np.ndarray) -> Any:
    """Return the codec for `encoded`, or raise `ValueError` for a truncated chunk."""
    # Blosc trusts the length in its header, and would read past the end of a short file.
    if compressor == "blosc":
        declared_length = encoded[_BLOSC_LENGTH_FIELD].tobytes()
        if declared_length != len(encoded).to_bytes(4, "little"):
            raise ValueError("its length differs from that in its Blosc header")
    return _COMPRESSORS[compressor]()


# Dask supplies the threads. Zarr sets this too, but it is not imported for an HDF5 input.
numcodecs.blosc.use_threads = False


def decompress_into(compressor: str, encoded: np.ndarray, out: np.ndarray) -> None:
    """Decode the bytes `encoded` with "zstd" or "blosc". They must fill `out` exactly."""
    codec = _create_codec(compressor, encoded)
    # The codecs accept an `out` that is too long. A sentinel at its end detects that.
    out[-1] = _SENTINEL
    codec.decode(encoded, out)
    if out[-1] == _SENTINEL and len(codec.decode(encoded)) != len(out):
        raise ValueError("it holds fewer values than a chunk")


@dataclass(frozen=True)
class _Codecs:
    """A codec chain: native byte order, an optional compressor and an optional CRC-32C."""

    compressor: str | None
    has_checksum: bool

    @classmethod
    def from_metadata(cls, codecs: Sequence[Mapping[str, Any]]) -> Self | None:
        """Return the chain for the Zarr 3 metadata `codecs`, or None if it is unsupported."""
        names = [codec["name"] for codec in codecs]
        endian = codecs[0].get("configuration", {}).get("endian") or sys.byteorder
        if names.pop(0) not in ("bytes", _TEXT_CODEC) or endian != sys.byteorder:
            return None
        compressor = names.pop(0) if names and names[0] in _COMPRESSORS else None
        return cls(compressor, bool(names)) if names in ([], ["crc32c"]) else None

    @property
    def checksum_bytes(self) -> int:
        return _CRC_BYTES if self.has_checksum else 0

    def read_uncompressed(self, file: BufferedIOBase, size: int, out: np.ndarray) -> None:
        """Read the next `size` bytes directly into `out`. Raise `ValueError` if corrupt."""
        if size != len(out) + self.checksum_bytes or file.readinto(out.data) != len(out):
            raise ValueError(f"it holds {size} bytes, expected {len(out) + self.checksum_bytes}")
        self._verify_checksum(out, file.read(self.checksum_bytes))

    def _verify_checksum(self, payload: np.ndarray, stored: bytes) -> None:
        if self.has_checksum:
            computed = numcodecs.CRC32C.checksum(payload).to_bytes(_CRC_BYTES, "little")
            if stored != computed:
                raise ValueError("its stored and computed crc32c checksum do not match")

    def decompress(self, encoded: np.ndarray, out: np.ndarray) -> None:
        """Decode the bytes `encoded` into `out`. Raise `ValueError` if they are corrupt."""
        assert self.compressor is not None
        decompress_into(self.compressor, self._remove_checksum(encoded), out)

    def decode_bytes(self, encoded: np.ndarray) -> bytes:
        """Return the decoded bytes of `encoded`, whose number is not known in advance."""
        payload = self._remove_checksum(encoded)
        if self.compressor is None:
            return payload.tobytes()
        return _create_codec(self.compressor, payload).decode(payload)

    def _remove_checksum(self, encoded: np.ndarray) -> np.ndarray:
        payload, checksum = np.split(encoded, [max(len(encoded) - self.checksum_bytes, 0)])
        self._verify_checksum(payload, checksum.tobytes())
        return payload


@dataclass(frozen=True)
class _Shards:
    """The layout of the shards of an array."""

    grid: tuple[int, ...]  # Chunks in a shard, along each axis.
    index_codecs: _Codecs
    index_at_end: bool

    def read_index(self, path: Path | ZipPath) -> np.ndarray:
        """Return the byte offset and length of each chunk in the shard at `path`."""
        index = np.empty((*self.grid, 2), np.uint64)
        size = index.nbytes + self.index_codecs.checksum_bytes
        with path.open("rb") as file:
            size = min(size, file.seek(0, os.SEEK_END))
            file.seek(file.tell() - size if self.index_at_end else 0)
            self.index_codecs.read_uncompressed(file, size, index.reshape(-1).view(np.uint8))
        return index


@dataclass(frozen=True)
class ChunkFiles:
    """The chunk or shard files of a local Zarr array."""

    directory: Path | ZipPath
    metadata: Any
    codecs: _Codecs
    shards: _Shards | None = None

    @classmethod
    def from_array(cls, directory: Path | ZipPath, array: Any) -> Self | None:
        """Return the files of `array` in `directory`, or None if its encoding is unsupported."""
        metadata = array.metadata
        if array.dtype.kind not in "biufT" or not array.dtype.isnative:
            return None
        if metadata.zarr_format == 2:
            name = metadata.compressor and metadata.compressor.codec_id
            filters = [codec.codec_id for codec in metadata.filters or ()]
            is_plain = filters in ([], [_TEXT_CODEC]) and metadata.order == "C"
            is_supported = is_plain and name in (None, *_COMPRESSORS)
            return cls(directory, metadata, _Codecs(name, False)) if is_supported else None
        codec_configs = [codec.to_dict() for codec in metadata.codecs]
        if [codec["name"] for codec in codec_configs] != ["sharding_indexed"]:
            codecs = _Codecs.from_metadata(codec_configs)
            return cls(directory, metadata, codecs) if codecs else None
        sharding = codec_configs[0]["configuration"]
        codecs = _Codecs.from_metadata(sharding["codecs"])
        index_codecs = _Codecs.from_metadata(sharding["index_codecs"])
        if codecs is None or index_codecs is None or index_codecs.compressor:
            return None
        grid = tuple(
            shard // chunk for shard, chunk in zip(array.shards, array.chunks, strict=True)
        )
        shards = _Shards(grid, index_codecs, sharding["index_location"] == "end")
        return cls(directory, metadata, codecs, shards)

    @contextmanager
    def _open_chunk(
        self, chunk_index: tuple[int, ...], read_shard_index: Callable[..., np.ndarray] | None
    ) -> Iterator[tuple[Any, int] | None]:
        """Yield the file at the start of a chunk and the chunk's size, or None if it is absent."""
        grid = self.shards.grid if self.shards else (1,) * len(chunk_index)
        file_index, index_in_shard = zip(*map(divmod, chunk_index, grid, strict=True), strict=True)
        path = self.directory / self.metadata.encode_chunk_key(file_index)
        with translate_read_errors(path):
            try:
                file = path.open("rb")
            except FileNotFoundError:
                if not self.directory.is_dir():
                    raise
                yield None
                return
            with file:
                file_size = get_file_size(path, file)
                offset, size = 0, file_size
                if read_shard_index:
                    offset, size = read_shard_index(path)[index_in_shard].tolist()
                if offset == _ABSENT_CHUNK_OFFSET:
                    yield None
                    return
                if offset + size > file_size:
                    raise ValueError("the shard is shorter than its index declares")
                file.seek(offset)
                yield file, size

    def read_text_chunk(self, index: int) -> bytes | None:
        """Return the vlen-utf8 bytes of a chunk of a 1-D array, or None if it is absent."""
        with self._open_chunk((index,), self.shards.read_index if self.shards else None) as chunk:
            if chunk is None:
                return None
            file, size = chunk
            return self.codecs.decode_bytes(np.frombuffer(file.read(size), np.uint8))

    def create_decoder(self) -> ChunkDecoder:
        """Return a `ChunkDecoder` of numbers. It reuses a buffer, so it is not thread-safe."""
        buffer = np.empty(0, np.uint8)
        read_shard_index = lru_cache(maxsize=64)(self.shards.read_index) if self.shards else None

        def decode(chunk_index: tuple[int, ...], out: np.ndarray) -> bool:
            nonlocal buffer
            with self._open_chunk(chunk_index, read_shard_index) as chunk:
                if chunk is None:
                    return False
                file, size = chunk
                out_bytes = out.reshape(-1).view(np.uint8)
                if self.codecs.compressor is None:
                    self.codecs.read_uncompressed(file, size, out_bytes)
                    return True
                if size >= _MIN_MAPPED_BYTES and isinstance(self.directory, Path):
                    # A private mapping also works on file systems that refuse shared ones.
                    encoded = np.memmap(file, np.uint8, "c", file.tell(), size)
                    self.codecs.decompress(encoded, out_bytes)
                    return True
                if size > len(buffer):
                    buffer = np.empty(size + size // 8, np.uint8)
                size = file.readinto(buffer[:size].data)
                self.codecs.decompress(buffer[:size], out_bytes)
            return True

        return decode
