"""Reading of text genotype files in blocks of whole lines, which threads can parse."""

import re
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from ...errors import InputError
from ...kernels import newlines, text_fields
from ...storage.labels import CategoryColumn
from ...storage.stored_array import translate_read_errors
from ...storage.text_files import GZIP_MAGIC, MAX_TABLE_LINE_LENGTH
from ..field_decoding import decode_fields, decode_text

_BLOCK_BYTES = 1 << 21
_LINE_END_BYTES = 1 << 16  # The end of a block's last line is added without a copy up to this size.
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_UTF8_BOM = b"\xef\xbb\xbf"
# R writes the position 100000 as 1e+05. As in PLINK, characters after the number are ignored.
_IRREGULAR_POSITION = re.compile(r"[+-]?\d{1,12}(?!\d)(\.\d*)?([eE]\+?0*\d(?!\d))?")
_MAX_QUOTED_LENGTH = 80


@contextmanager
def open_decompressed(path: Path) -> Iterator[BufferedIOBase]:
    """Open a plain, gzip, bgzip or Zstandard file, and report read errors as `InputError`."""
    with translate_read_errors(path), path.open("rb") as file:
        magic = file.peek(len(_ZSTD_MAGIC))
        if not magic.startswith((GZIP_MAGIC, _ZSTD_MAGIC)):
            yield file
            return
        opener: Any = igzip.open if magic.startswith(GZIP_MAGIC) else zstd.open
        with opener(file) as decompressed:
            yield decompressed


def decode_categories(text: np.ndarray, bounds: np.ndarray) -> CategoryColumn:
    """Return the fields of `text` at `bounds`, and decode each distinct one only once."""
    field_count = bounds.shape[1]
    slots = np.full(2 << field_count.bit_length(), -1, np.int32)
    codes = np.empty(field_count, np.intp)
    distinct_bounds = np.empty_like(bounds)
    distinct_count = text_fields.factorize_fields(text, bounds, slots, codes, distinct_bounds)
    return CategoryColumn(codes, decode_fields(text, distinct_bounds[:, :distinct_count]))


@dataclass(frozen=True)
class TextBlock:
    """Consecutive lines of a file. A line index counts only the non-blank lines."""

    path: Path
    first_line_number: int
    text: np.ndarray  # The bytes, which end with a newline.
    newline_offsets: np.ndarray
    is_terminated: bool  # Whether the last line ends with a newline in the file, too.

    @cached_property
    def lines(self) -> np.ndarray:
        """The bounds of the non-blank lines."""
        bounds = np.empty((2, len(self.newline_offsets)), np.int64)
        text_fields.find_lines(self.text, self.newline_offsets, bounds)
        return bounds.compress(bounds[0] < bounds[1], axis=1)

    def format_location(self, line_index: int) -> str:
        """Return the file and the number of a line, for a message."""
        newline_count = self.newline_offsets.searchsorted(self.lines[0, line_index])
        return f"{self.path}, line {self.first_line_number + newline_count}"

    def get_line(self, line_index: int) -> bytes:
        """Return a line without its leading and trailing whitespace."""
        return self.text[slice(*self.lines[:, line_index])].tobytes()

    def split_fields(self, names: tuple[str, ...], is_tab_separated: bool = False) -> np.ndarray:
        """Return the bounds of the leading columns `names`, of shape (n_columns, 2, n_lines)."""
        bounds = np.empty((len(names), *self.lines.shape), np.int64)
        line_index = text_fields.split_fields(self.text, self.lines, is_tab_separated, bounds)
        if line_index >= 0:
            separators = "tabs" if is_tab_separated else "spaces or tabs"
            line = decode_text(self.get_line(line_index)[:_MAX_QUOTED_LENGTH])
            raise InputError(
                f"{self.format_location(line_index)}: expected the fields {' '.join(names)}, "
                f"separated by {separators}, but found '{' '.join(line.split())}'."
            )
        return bounds

    def find_remaining_fields(self, last_column: np.ndarray) -> np.ndarray:
        """Return the bounds of the part of each line that follows the bounds `last_column`."""
        return np.array([np.minimum(last_column[1] + 1, self.lines[1]), self.lines[1]])

    def find_short_line(self, min_length: int) -> int | None:
        """Return the first line that is shorter than `min_length`, or None.

        This check bounds the size of an array that has a row for each line.
        """
        is_short = self.lines[1] - self.lines[0] < min_length
        return int(is_short.argmax()) if is_short.any() else None

    def parse_positions(self, bounds: np.ndarray) -> np.ndarray:
        """Return the base-pair positions in the column at `bounds`."""
        positions = np.empty(bounds.shape[1], np.int64)
        text_fields.parse_integers(self.text, bounds, positions)
        line_indices = np.flatnonzero(positions == text_fields.NOT_AN_INTEGER)
        for line_index in line_indices.tolist():
            field = decode_text(self.text[slice(*bounds[:, line_index])].tobytes())
            match = _IRREGULAR_POSITION.match(field)
            if match is None or abs(float(match[0])) > np.iinfo(np.int64).max:
                raise InputError(
                    f"{self.format_location(line_index)}: expected an integer POS, but found "
                    f"'{field[:_MAX_QUOTED_LENGTH]}'."
                )
            positions[line_index] = float(match[0])
        return positions


class TextReader:
    """Reads the header of an open file line by line, and then the rest in blocks.

    Attributes
    ----------
    line
        The first non-blank line that has not been consumed. It is empty at the end of the file.
    line_number
        The number of that line.
    """

    def __init__(
        self, path: Path, file: BufferedIOBase, max_line_length: int = MAX_TABLE_LINE_LENGTH
    ) -> None:
        self.path = path
        self._file = file
        self._max_line_length = max_line_length
        self.line_number = 0
        self.line = b""
        self.consume_line()

    def consume_line(self) -> bytes:
        """Return `line`, and advance to the next non-blank line."""
        consumed_line = self.line
        while True:
            self.line_number += 1
            self.line = self._read_line(self.line_number).removeprefix(_UTF8_BOM)
            if not self.line.isspace():
                return consumed_line

    def consume_comments(self) -> Iterator[str]:
        """Yield the leading lines that start with "#", without their line breaks."""
        while self.line.startswith(b"#"):
            yield decode_text(self.line).rstrip()
            self.consume_line()

    def skip_comments(self) -> None:
        """Consume the leading lines that start with "#"."""
        for _ in self.consume_comments():
            pass

    def read_blocks(self) -> Iterator[TextBlock]:
        """Yield the rest of the file, from `line` on."""
        line_number = self.line_number
        first_line = np.frombuffer(self.line, np.uint8)
        while True:
            text = np.empty(len(first_line) + _BLOCK_BYTES + _LINE_END_BYTES, np.uint8)
            text[: len(first_line)] = first_line
            stop = len(first_line) + self._file.readinto(text[len(first_line) : -_LINE_END_BYTES])
            if stop == 0:
                return
            offsets = newlines.find_newlines(text[:stop])
            line_end = self._read_line(line_number + len(offsets))
            is_terminated = (line_end or text[stop - 1 : stop].tobytes()).endswith(b"\n")
            line_end = line_end.removesuffix(b"\n") + b"\n"
            if len(line_end) > _LINE_END_BYTES:
                text = np.resize(text, stop + len(line_end))
            text[stop : stop + len(line_end)] = np.frombuffer(line_end, np.uint8)
            stop += len(line_end)
            offsets = np.append(offsets, stop - 1)
            yield TextBlock(self.path, line_number, text[:stop], offsets, is_terminated)
            line_number += len(offsets)
            first_line = first_line[:0]

    def _read_line(self, line_number: int) -> bytes:
        line = self._file.readline(self._max_line_length + 1)
        if len(line) > self._max_line_length:
            raise InputError(
                f"{self.path}, line {line_number} is longer than the limit of "
                f"{self._max_line_length:,} characters. Check that the file is text in the "
                "expected format, with line breaks."
            )
        return line


@contextmanager
def open_text(path: Path, max_line_length: int = MAX_TABLE_LINE_LENGTH) -> Iterator[TextReader]:
    """Yield a reader of the plain or compressed text file at `path`."""
    with open_decompressed(path) as file:
        yield TextReader(path, file, max_line_length)
