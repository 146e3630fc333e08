"""Type inference for annotation columns: numbers or text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...storage.labels import STRING_DTYPE
from .cells import MISSING_VALUE_STRINGS
from .numbers import NumberFormat, find_decimal_marks

# Leading zeros, as in 007, or more digits than a float64 holds indicate an identifier.
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,14})(\.\d+)?|\.\d+)([eE][-+]?\d+)?")
_AMBIGUOUS_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
# The start of a number whose first separator is followed by another one, as in 1,234.5.
_TWO_SEPARATORS = re.compile(r"[-+−]?\d+[,.'’\s]\d+[,.'’\s]\d")
# Excel's error values in English, German, French and Spanish, and LibreOffice's.
_SPREADSHEET_ERROR = re.compile(
    r"#[¡¿]?[A-Z][A-Z/_]+0?[!?]|#(N/A|N/D|NV|GETTING_DATA|#+)|Err:5\d\d"
)
_MISSING_MARKER = re.compile(
    r"n[./]? ?[ad]\.?|<na>|none|missing|unknown|undetermined|not[ _]\w+|[-–—.?]+|[-+]?inf",
    re.IGNORECASE,
)
_CENSORED = re.compile(r"[<>≤≥]=? ?(-?[\d.,]+([eE][-+]?\d+)?|[a-zA-Z]{2,4})")  # <5, <LOD
_STARTS_WITH_NUMBER = re.compile(r"[-+−~(]?\d")
_MAX_CODE_COUNT = 10  # Up to this many distinct integers may be codes, such as 0, 1, 2 and ">2".


@dataclass(frozen=True)
class ParsedColumn:
    """The values of an annotation column, and the cells to report in warnings."""

    values: np.ndarray
    # Indices of cells that were read as missing, although they are neither empty nor NA.
    replaced_indices: list[int] = field(default_factory=list)
    # Indices of cells that force a mostly numeric column to be read as text.
    non_numeric_indices: list[int] = field(default_factory=list)


def parse_column(
    cells: Sequence[str], decimal_mark: str, specified_format: NumberFormat | None = None
) -> ParsedColumn:
    """Return numbers if every cell is a number or a marker of a missing one, and otherwise text.

    A decimal point is always accepted, and so is `decimal_mark`. `specified_format` applies only
    if the numbers are ambiguous, as 1,234 is.
    """
    cells = _remove_thousands_separators(cells, decimal_mark, specified_format)
    distinct = set(cells)
    errors = set(filter(_SPREADSHEET_ERROR.fullmatch, distinct))
    present = {cell for cell in distinct - errors if cell.lower() not in MISSING_VALUE_STRINGS}
    numbers = {cell for cell in present if _NUMBER.fullmatch(cell.replace(decimal_mark, "."))}
    markers = set(filter(_MISSING_MARKER.fullmatch, present - numbers))
    others = present - numbers - markers
    is_measurement = _is_measurement(cells, numbers, others)
    if is_measurement:
        markers |= set(filter(_CENSORED.fullmatch, others))
        others -= markers

    if numbers and not others and _are_unambiguous(numbers, decimal_mark):
        number_strings = [
            cell.replace(decimal_mark, ".") if cell in numbers else "nan" for cell in cells
        ]
        values = np.array(number_strings, np.float64)
        is_integer = all(cell.lstrip("+-").isdecimal() for cell in distinct)
        return ParsedColumn(
            values.astype(int) if is_integer else values, _find_cells(cells, errors | markers)
        )
    # The column is text. Warn about cells that look like data-entry errors, such as "5 mg" or a
    # word among decimal numbers, but not about a mix of identifiers such as 1005 and LAL5.
    has_decimals = not all(map(str.isdecimal, numbers))
    non_numeric = {
        cell
        for cell in others
        if is_measurement
        and not cell.isdecimal()
        and (has_decimals or _STARTS_WITH_NUMBER.match(cell))
    }
    if is_measurement and not others:  # The numbers are ambiguous, as 1,234 is.
        non_numeric = set(filter(_AMBIGUOUS_THOUSANDS.fullmatch, numbers))
    text = np.array(["" if cell in errors else cell for cell in cells], STRING_DTYPE)
    return ParsedColumn(text, _find_cells(cells, errors), _find_cells(cells, non_numeric))


def _remove_thousands_separators(
    cells: Sequence[str], decimal_mark: str, specified_format: NumberFormat | None
) -> Sequence[str]:
    """Return plain numbers if `specified_format`, or a cell such as 1,234.5, shows the format."""
    distinct = set(cells)
    has_evidence = any(map(_TWO_SEPARATORS.match, distinct))
    if not has_evidence and specified_format is None:
        return cells
    marks_by_number = {cell: marks for cell in distinct if (marks := find_decimal_marks(cell))}
    valid_marks = {".", ","}.intersection(*marks_by_number.values())
    if valid_marks and any(map(_TWO_SEPARATORS.match, marks_by_number)):
        number_format = NumberFormat(max(valid_marks), is_certain=True)
    elif (
        specified_format
        and len(valid_marks) > 1
        and (decimal_mark == "," or any("," in cell for cell in marks_by_number))
    ):
        number_format = specified_format
    else:
        return cells
    return [
        number_format.remove_grouping(cell).replace(",", ".") if cell in marks_by_number else cell
        for cell in cells
    ]


def _find_cells(cells: Sequence[str], targets: set[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if cell in targets] if targets else []


def _is_measurement(cells: Sequence[str], numbers: set[str], others: set[str]) -> bool:
    """Return whether most cells are numbers, and those are not a few repeated integer codes."""
    number_count = sum(cell in numbers for cell in cells)
    if number_count <= sum(cell in others for cell in cells):
        return False
    has_many_values = len(numbers) > min(_MAX_CODE_COUNT, number_count / 2)
    return has_many_values or not all(map(str.isdecimal, numbers))


def _are_unambiguous(numbers: set[str], decimal_mark: str) -> bool:
    """Return false if distinct cells are equal numbers (1.1, 1.10), or if 1,234 is ambiguous."""
    number_strings = {re.sub(r"\.0+$", "", cell.replace(decimal_mark, ".")) for cell in numbers}
    if len(set(map(float, number_strings))) < len(number_strings):
        return False
    with_comma = [cell for cell in numbers if "," in cell]
    return not with_comma or not all(map(_AMBIGUOUS_THOUSANDS.fullmatch, with_comma))
