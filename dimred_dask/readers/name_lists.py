"""Text files that list samples, features or regions, one per line."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from ..errors import InputError
from ..storage.text_files import open_text_file, read_lines

_DEFAULT_SEPARATORS = re.compile(r"[\s,;]+")


def read_nonblank_lines(path: Path, file: IO[str]) -> Iterator[tuple[int, str]]:
    """Yield the line number and the unstripped text of each non-blank line of `file`."""
    for line_number, line in enumerate(read_lines(path, file), 1):
        if not line.isspace():
            yield line_number, line


def read_list_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and the stripped text of each non-blank line of the list at `path`."""
    path = path.expanduser()
    if not path.exists():
        raise InputError(f"{path} cannot be read: it does not exist.")
    with open_text_file(path) as file:
        for line_number, line in read_nonblank_lines(path, file):
            yield line_number, line.strip()


def compile_separators(name_batches: Iterable[np.ndarray]) -> re.Pattern[str]:
    """Return a pattern for tabs, and for spaces, commas and semicolons unless a name has them."""
    separators = [" ", ",", ";"]
    for names in name_batches:
        separators = [
            separator
            for separator in separators
            if not (np.strings.find(names, separator) >= 0).any()
        ]
    return re.compile(rf"[\t{''.join(separators)}]+")


def split_fields(line: str, separators: re.Pattern[str] = _DEFAULT_SEPARATORS) -> list[str]:
    """Return the non-empty fields of `line`, without quotes."""
    fields = (field.strip().strip('"').strip() for field in separators.split(line))
    return list(filter(None, fields))


def read_list_fields(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and the fields of each line that is neither blank nor a comment."""
    rows = []
    for line_number, line in read_list_lines(path):
        fields = split_fields(line)
        if fields and not fields[0].startswith("#"):
            rows.append((line_number, fields))
    return rows
