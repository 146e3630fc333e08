"""Parsing of the numbers in a table: decimal marks, thousands separators and missing values."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np

from ...errors import InputError
from .cells import MISSING_NUMBER_STRINGS, Row

_DELIMITER = ";"  # Cells are joined again, because NumPy parses lines faster than single cells.
_OTHER_MARKS = {".": ",", ",": "."}
_MAX_EVIDENCE_CELL_COUNT = 101
_THREE_DECIMALS = re.compile(r"\.\d{3}(?=[\t\n])")
_PADDED_NUMBER = re.compile(r"-?\d+\.\d{3}0")
_DECIMAL_REMEDY = "Set the decimal mark with --decimal (decimal=)"


def _compile_number_pattern(decimal_mark: str) -> re.Pattern[str]:
    """Return the pattern of a number. Group 1 is its thousands separator, if it has one."""
    # Inner groups have two digits in the Indian convention.
    grouped = rf"[1-9]\d{{0,2}}([{_OTHER_MARKS[decimal_mark]}'’\s])(?:\d{{2,3}}\1)*\d{{3}}"
    return re.compile(rf"[-+−]?(?:{grouped}|\d*)(?:\{decimal_mark}\d*)?(?:[eE][-+]?\d+)?")


_NUMBER_PATTERNS = {mark: _compile_number_pattern(mark) for mark in _OTHER_MARKS}


@dataclass(frozen=True)
class NumberFormat:
    """The notation of the value cells of a table.

    Attributes
    ----------
    decimal_mark
        "." or ",", or None if no cell with a mark has been read yet.
    is_certain
        Whether `decimal_mark` was specified or inferred from a cell, not a default. Only then
        is the other mark accepted as a thousands separator.
    """

    decimal_mark: str | None
    is_certain: bool = False

    @classmethod
    def from_option(cls, decimal: str) -> NumberFormat:
        """Return the format for the option `decimal`. Raise `InputError` if it is invalid."""
        if decimal not in _OTHER_MARKS:
            raise InputError(f"--decimal (decimal=) must be '.' or ',', got {decimal!r}.")
        return cls(decimal, is_certain=True)

    @property
    def group_mark(self) -> str | None:
        """The point or comma that may separate thousands, or None."""
        return _OTHER_MARKS[self.decimal_mark] if self.decimal_mark and self.is_certain else None

    def remove_grouping(self, cell: str) -> str:
        """Return `cell` without thousands separators, and with an ASCII minus sign."""
        match = _NUMBER_PATTERNS[self.decimal_mark or "."].fullmatch(cell)
        if match and match[1] and (self.is_certain or match[1] not in _OTHER_MARKS):
            cell = cell.replace(match[1], "")
        return cell.replace("−", "-")


def detect_number_format(path: Path, rows: list[Row], separator: str) -> NumberFormat:
    """Return the format of the value cells in `rows`.

    Raise `InputError` if the marks may be thousands separators in every cell, as in 1,234.
    """
    marked_cells = [
        (line_number, cell)
        for line_number, cells in rows
        if _has_mark("".join(cells))
        for cell in cells
        if "." in cell or "," in cell
    ]
    possible_marks = (find_decimal_marks(cell) for _, cell in marked_cells)
    evidence = filter(lambda marks: len(marks) == 1, possible_marks)
    counts = Counter(marks[0] for marks in islice(evidence, _MAX_EVIDENCE_CELL_COUNT))
    if counts:
        return NumberFormat("," if counts[","] > counts["."] else ".", is_certain=True)
    # Locales that separate cells with ";" use "." as the thousands separator. In a tab-separated
    # table, that is possible if every number without a "." is below 1,000.
    is_point_ambiguous = separator == ";" or (separator == "\t" and _has_only_short_integers(rows))
    for line_number, cell in marked_cells:
        mark = "," if "," in cell else "."
        if (mark == "," or is_point_ambiguous) and find_decimal_marks(cell):
            raise InputError(
                f"{path}, line {line_number}: in '{cell.strip()}', the '{mark}' may separate "
                f"thousands or be a decimal mark. {_DECIMAL_REMEDY}: '{_OTHER_MARKS[mark]}' if it "
                f"separates thousands, and otherwise '{mark}'."
            )
    return NumberFormat(None if is_point_ambiguous else ".")


def pad_three_decimals(text: str) -> str:
    """Write 1.234 as 1.2340 in the tab-separated numbers `text`, so that "." is unambiguous."""
    return _THREE_DECIMALS.sub(r"\g<0>0", text)


def has_padded_number(labels: np.ndarray) -> bool:
    """Return whether any of `labels` may be a number that `pad_three_decimals` has changed."""
    candidates = labels[np.strings.endswith(labels, "0")]
    return any(map(_PADDED_NUMBER.fullmatch, candidates.tolist()))


def _has_mark(text: str) -> bool:
    return "." in text or "," in text


def find_decimal_marks(cell: str) -> list[str]:
    """Return the decimal marks with which `cell` is a number."""
    cell = cell.strip()
    if not any(map(str.isdecimal, cell)):
        return []
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell)]


def _has_only_short_integers(rows: list[Row]) -> bool:
    """Return whether some cells are plain integers, and all those have up to three digits."""
    cells = map(str.strip, chain.from_iterable(cells for _, cells in rows), repeat(" -"))
    return 0 < max(map(len, filter(str.isdecimal, cells)), default=0) <= 3


def parse_cells(rows: Sequence[Sequence[str]], number_format: NumberFormat) -> np.ndarray:
    """Return `rows` as floats, with NaN if missing. Raise `ValueError` for any other non-number."""

    def normalize_cell(cell: str) -> str:
        cell = cell.strip()
        is_missing = cell.lower() in MISSING_NUMBER_STRINGS
        return "nan" if is_missing else number_format.remove_grouping(cell)

    try:
        values = _parse_plain_cells(rows, number_format.decimal_mark)
    except ValueError:
        plain_rows = [list(map(normalize_cell, cells)) for cells in rows]
        values = _parse_plain_cells(plain_rows, number_format.decimal_mark)
    if np.isinf(values).any():
        raise ValueError("a cell is infinite")
    return values


def _parse_plain_cells(rows: Sequence[Sequence[str]], decimal_mark: str | None) -> np.ndarray:
    lines = list(map(_DELIMITER.join, rows))
    if decimal_mark == ",":  # A "." could only be a thousands separator, so make it invalid.
        lines = [line.replace(".", "!").replace(",", ".") for line in lines]
    if not all(map(str.strip, lines)):  # NumPy would skip the line.
        raise ValueError("a value is missing")
    values = np.loadtxt(lines, delimiter=_DELIMITER, comments=None, ndmin=2)
    if values.shape != (len(rows), len(rows[0])):
        raise ValueError("a cell is not one number")
    return values


def describe_invalid_cell(cell: str, number_format: NumberFormat) -> str | None:
    """Return the reason that `cell` cannot be parsed, or None if it can."""
    with suppress(ValueError):
        parse_cells([[cell]], number_format)
        return None
    if _has_mark(cell) and find_decimal_marks(cell):
        return (
            f"'{cell[:40]}' is not a number with the decimal mark "
            f"'{number_format.decimal_mark}'. Correct the cell. {_DECIMAL_REMEDY} if it differs"
        )
    return (
        f"'{cell[:40]}' is not a number. Correct the cell, or exclude its column with "
        "--value-columns REGEX (value_columns=)"
    )
