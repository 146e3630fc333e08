"""A text column that stays compressed in memory, for axes with millions of labels."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import batched
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from numcodecs import VLenUTF8, Zstd

from .vlen_utf8 import COUNT_BYTES, join_entries

if TYPE_CHECKING:
    from .encoded_text import EncodedText

_CHUNK_LENGTH = 1 << 16
_SERIALIZER = VLenUTF8()
_COMPRESSOR = Zstd(level=1)


@dataclass(frozen=True)
class _Chunk:
    encoded: bytes

    def decode(self) -> np.ndarray:
        return _SERIALIZER.decode(_COMPRESSOR.decode(self.encoded))


# Equal chunks are stored once: every raw Cell Ranger directory lists the same barcodes.
_interned_chunks: WeakValueDictionary[bytes, _Chunk] = WeakValueDictionary()


def _compress_chunk(entries: list[bytes], entry_count: int) -> _Chunk:
    encoded = bytes(_COMPRESSOR.encode(join_entries(entries, entry_count, entry_count)))
    return _interned_chunks.setdefault(encoded, _Chunk(encoded))


def _serialize_strings(strings: np.ndarray) -> bytes:
    return bytes(_SERIALIZER.encode(strings.astype(object, copy=False))[COUNT_BYTES:])


@dataclass(frozen=True)
class CompressedText:
    """A `Column` of strings. A barcode takes about 6 bytes, against 35 in a NumPy array."""

    size: int
    chunks: tuple[_Chunk, ...]
    is_known_unique: bool = False  # Whether the strings were checked, and none is repeated.

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> CompressedText:
        """Consume `strings`, holding one chunk of them uncompressed at a time."""
        batches = batched(strings, _CHUNK_LENGTH, strict=False)
        return cls.from_batches(np.fromiter(batch, object, len(batch)) for batch in batches)

    @classmethod
    def from_identifiers(cls, batches: Iterable[EncodedText]) -> CompressedText:
        """Concatenate `batches`, and set `is_known_unique` if the hashes of all strings differ.

        The hashes take 8 bytes per string. They avoid decompressing the column to find duplicates.
        """
        hashes = array("q")

        def hash_and_serialize(batch: EncodedText) -> bytes:
            hashes.frombytes(batch.compute_hashes().tobytes())
            return batch.to_entries()

        text = cls._compress(batches, hash_and_serialize)
        sorted_hashes = np.frombuffer(hashes, np.int64)
        sorted_hashes.sort()
        return replace(text, is_known_unique=not (sorted_hashes[1:] == sorted_hashes[:-1]).any())

    @classmethod
    def from_batches(cls, batches: Iterable[np.ndarray]) -> CompressedText:
        """Concatenate string arrays of any lengths."""
        return cls._compress(batches, _serialize_strings)

    @classmethod
    def _compress(cls, batches: Iterable[Any], serialize: Callable[[Any], bytes]) -> CompressedText:
        """Concatenate `batches`. `serialize` returns the vlen-utf8 entries of a slice of one."""
        size = 0
        chunks = []
        entries = []
        for batch in batches:
            while len(batch):
                length = min(len(batch), _CHUNK_LENGTH - size % _CHUNK_LENGTH)
                entries.append(serialize(batch[:length]))
                batch = batch[length:]
                size += length
                if size % _CHUNK_LENGTH == 0:
                    chunks.append(_compress_chunk(entries, _CHUNK_LENGTH))
                    entries = []
        if entries:
            chunks.append(_compress_chunk(entries, size % _CHUNK_LENGTH))
        return cls(size, tuple(chunks))

    def __len__(self) -> int:
        return self.size

    def read_encoded(self, rows: slice) -> EncodedText | None:
        """Return the strings of `rows` without decoding them, or None if `rows` is empty."""
        from .encoded_text import EncodedText

        def read_chunk(index: int) -> bytes:
            return _COMPRESSOR.decode(self.chunks[index].encoded)

        return EncodedText.from_chunks(read_chunk, _CHUNK_LENGTH, *rows.indices(self.size)[:2])

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.size)
        strings = np.empty(max(stop - start, 0), np.dtypes.StringDType())
        if start >= stop:
            return strings
        for chunk_start in range(start - start % _CHUNK_LENGTH, stop, _CHUNK_LENGTH):
            decoded = self.chunks[chunk_start // _CHUNK_LENGTH].decode()
            overlap_start = max(start, chunk_start)
            overlap_stop = min(stop, chunk_start + _CHUNK_LENGTH)
            strings[overlap_start - start : overlap_stop - start] = decoded[
                overlap_start - chunk_start : overlap_stop - chunk_start
            ]
        return strings
