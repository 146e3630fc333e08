"""Reading of plain and gzip-compressed text files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

from isal import igzip

from ..errors import InputError
from .locations import Location
from .stored_array import translate_read_errors

# The line length limit of a table, in characters. A row of a million float64 values at full
# precision has about 25 million.
MAX_TABLE_LINE_LENGTH = 64_000_000
# The limit for other text files, in which a line describes one sample or feature.
MAX_LINE_LENGTH = 1_000_000
GZIP_MAGIC = b"\x1f\x8b"


def get_format_suffix(path: Location) -> str:
    """Return the lowercase suffix of `path`, ignoring a final ".gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text_file(path: Path, mode: str = "rt") -> Iterator[IO[Any]]:
    """Open a plain or gzip-compressed file, and report read errors as `InputError`."""
    with translate_read_errors(path), path.open("rb") as raw_file:
        file: Any = raw_file
        if raw_file.peek().startswith(GZIP_MAGIC):
            file = igzip.open(raw_file)
        if "t" in mode:
            file = TextIOWrapper(file, encoding="utf-8-sig")
        try:
            with file:
                yield file
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text. In Excel, save it as CSV UTF-8.") from None


def read_lines[Text: (str, bytes)](
    path: object, file: IO[Text], max_length: int = MAX_LINE_LENGTH
) -> Iterator[Text]:
    """Yield the lines of `file`. Raise `InputError` at one that is longer than `max_length`."""
    lines = iter(partial(file.readline, max_length + 1), file.read(0))
    for line_number, line in enumerate(lines, 1):
        check_line_length(path, line_number, line, max_length)
        yield line


def check_line_length(path: object, line_number: int, line: str | bytes, max_length: int) -> None:
    """Raise `InputError` if `line` is longer than `max_length`."""
    if len(line) > max_length:
        raise InputError(
            f"{path}, line {line_number:,} is longer than the limit of {max_length:,} "
            "characters. Check that the file is text in the expected format, with line breaks."
        )
