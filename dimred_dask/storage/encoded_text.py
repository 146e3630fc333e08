"""Text as UTF-8 bytes, which is selected, hashed and written with no Python object per string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numcodecs import VLenBytes, VLenUTF8

from ..kernels import encoded_text as kernels
from ..kernels.encoded_text import LENGTH_BYTES
from .stored_array import iter_chunk_ranges
from .vlen_utf8 import join_entries


@dataclass(frozen=True)
class EncodedText:
    """A sequence of strings, each of which is a range of the bytes `data`."""

    data: bytes
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_chunk(cls, chunk: bytes, start: int, stop: int) -> EncodedText:
        """Return the entries `start` to `stop` of a vlen-utf8 `chunk`, or raise `ValueError`."""
        starts, lengths = np.empty((2, stop - start), np.int64)
        if not kernels.locate_entries(np.frombuffer(chunk, np.uint8), start, starts, lengths):
            raise ValueError(f"a chunk holds fewer than {stop:,} strings")
        if start == stop:
            return cls(b"", starts, lengths)
        return cls(chunk[starts[0] : starts[-1] + lengths[-1]], starts - starts[0], lengths)

    @classmethod
    def from_chunks(
        cls, read_chunk: Callable[[int], bytes | None], chunk_length: int, start: int, stop: int
    ) -> EncodedText | None:
        """Return the entries `start` to `stop` of an array of vlen-utf8 chunks.

        Return None if the range is empty, or if `read_chunk` returns None for a chunk index.
        """
        texts = []
        for index, offset, _ in iter_chunk_ranges(start, stop, chunk_length):
            chunk = read_chunk(index)
            if chunk is None:
                return None
            local_stop = min(stop - offset, chunk_length)
            texts.append(cls.from_chunk(chunk, max(start - offset, 0), local_stop))
        return cls.concatenate(texts) if start < stop else None

    @classmethod
    def from_strings(cls, strings: np.ndarray) -> EncodedText:
        return cls.from_chunk(bytes(VLenUTF8().encode(strings.astype(object))), 0, len(strings))

    @classmethod
    def from_bytes(cls, strings: np.ndarray) -> EncodedText:
        """Convert an array of byte strings. Raise `UnicodeDecodeError` unless they are UTF-8."""
        text = cls.from_chunk(bytes(VLenBytes().encode(strings.astype(object))), 0, len(strings))
        text.check_encoding()
        return text

    @classmethod
    def concatenate(cls, texts: Sequence[EncodedText]) -> EncodedText:
        """Return the strings of `texts`, which must not be empty, in order."""
        offsets = accumulate((len(text.data) for text in texts), initial=0)
        return cls(
            b"".join(text.data for text in texts),
            np.concatenate([text.starts + next(offsets) for text in texts]),
            np.concatenate([text.lengths for text in texts]),
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, selection: np.ndarray | slice) -> EncodedText:
        """Return the strings that a mask, indices or a slice select, without copying `data`."""
        return EncodedText(self.data, self.starts[selection], self.lengths[selection])

    def clear_entries(self, mask: np.ndarray) -> EncodedText:
        """Return a copy with empty strings where `mask` is true."""
        return replace(self, lengths=np.where(mask, 0, self.lengths))

    def append_suffixes(self, suffixes: EncodedText) -> EncodedText:
        """Return each string followed by its entry of `suffixes`."""
        lengths = self.lengths + suffixes.lengths
        starts = np.cumsum(lengths) - lengths
        data = np.empty(lengths.sum(), np.uint8)
        self._copy_to(data, starts)
        suffixes._copy_to(data, starts + self.lengths)
        return EncodedText(data.tobytes(), starts, lengths)

    def to_entries(self) -> bytes:
        """Return the entries of a vlen-utf8 chunk, without its entry count."""
        if not len(self):
            return b""
        stops = np.cumsum(self.lengths + LENGTH_BYTES)
        starts = stops - self.lengths
        entries = np.empty(stops[-1], np.uint8)
        # This view has an unaligned 32-bit integer at every byte offset.
        integers = np.ndarray(len(entries) - LENGTH_BYTES + 1, "<u4", entries, strides=(1,))
        integers[starts - LENGTH_BYTES] = self.lengths
        self._copy_to(entries, starts)
        return entries.tobytes()

    def check_encoding(self) -> None:
        """Raise `UnicodeDecodeError` if a string is not valid UTF-8."""
        if not self.data.isascii():
            VLenUTF8().decode(join_entries([self.to_entries()], len(self), len(self)))

    def compute_hashes(self) -> np.ndarray:
        """Return a 64-bit hash of each string, which is the same in every process."""
        hashes = np.empty(len(self), np.uint64)
        kernels.hash_strings(np.frombuffer(self.data, np.uint8), self.starts, self.lengths, hashes)
        return hashes.view(np.int64)

    def _copy_to(self, out: np.ndarray, out_starts: np.ndarray) -> None:
        data = np.frombuffer(self.data, np.uint8)
        kernels.copy_strings(data, self.starts, self.lengths, out, out_starts)
