"""Splitting lines into cells: detection of the separator and of the lines above the header."""

import csv
import re
import string
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, compress, count, islice, pairwise
from pathlib import Path
from typing import IO, Any

from ...errors import InputError
from ...storage.text_files import MAX_TABLE_LINE_LENGTH, check_line_length

Row = tuple[int, list[str]]  # A line number and the cells of that line.

NUMBER_PATTERN = re.compile(r"[-+−]?(\d[\d.,]*(['’\s]\d{3}[\d.,]*)*|[.,]\d+)([eE][-+]?\d+)?")
MISSING_VALUE_STRINGS = {"", "na", "nan", "n/a", "#n/a", "null"}  # In lower case.
MISSING_NUMBER_STRINGS = MISSING_VALUE_STRINGS | {"filtered"}  # Spectronaut writes "Filtered".
MAX_COLUMN_COUNT = 5_000_000
BLOCK_LENGTH = 3 << 17  # The number of characters that are read and parsed at once.
# A prior that is added to the score of each candidate separator. It is low for characters that also
# occur inside cells.
_SEPARATOR_PRIORS = {"\t": 1.8, ";": 0.8, ",": 0.6, "|": 0.3, " ": -0.4}
_SEPARATOR_NAMES = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_VALID_SEPARATORS = set(f"\t {string.punctuation}") - set('"+-.?')
_NUMBER_WITH_COMMA = re.compile(r"[-+]?(\d[\d.'\s]*,\d+|\d{1,3}(,\d{3})+(\.\d+)?)([eE][-+]?\d+)?")
_SAMPLED_LINE_COUNT = 200
_SAMPLED_ROW_COUNT = 50  # The rows that show the typical number of cells.
_SAMPLED_PREFIX_LENGTH = 2000  # The characters that are used from each sampled line.
_MAX_SAMPLED_LENGTH = 1 << 24  # The total length of the sampled lines, which are held in memory.


def split_rows(
    path: Path, lines: Iterable[str], first_line_number: int = 1, separator: str | None = None
) -> tuple[str, Iterator[Row]]:
    """Return the separator of `lines`, and an iterator over their non-empty rows.

    `separator` is the value of the option of that name. If it is None, the separator is detected.
    """
    lines = iter(lines)
    head = list(take_lines(lines, _SAMPLED_LINE_COUNT, _MAX_SAMPLED_LENGTH))
    sample = [line for line in head if line.strip() and not line.startswith("#")]
    separator = _detect_separator(sample) if separator is None else _parse_separator(separator)
    rows = parse_rows(path, chain(head, lines), separator, first_line_number)
    return separator, filter(has_content, rows)


def take_lines(lines: Iterator[str], max_count: int, max_length: int) -> Iterator[str]:
    """Yield up to `max_count` lines, and stop once their total length exceeds `max_length`."""
    total_length = 0
    for line in islice(lines, max_count):
        yield line
        total_length += len(line)
        if total_length > max_length:
            return


def read_table_blocks(path: Path, file: IO[str]) -> Iterator[str]:
    """Yield blocks of whole lines. Raise `InputError` at a line that is too long to split."""
    blocks = iter(partial(_read_block, file), "")
    for block_index, text in enumerate(blocks):
        # Only the last line of a block can exceed a limit.
        last_line = text[text.rfind("\n", 0, -1) + 1 :] if len(text) > MAX_COLUMN_COUNT else ""
        if _has_too_many_cells(last_line) or len(last_line) > MAX_TABLE_LINE_LENGTH:
            file.seek(0)  # Counting the lines of every block would slow down valid files.
            earlier_count = sum(block.count("\n") for block in islice(blocks, block_index))
            line_number = earlier_count + text.count("\n", 0, -1) + 1
            check_line_length(path, line_number, last_line, MAX_TABLE_LINE_LENGTH)
            raise InputError(
                f"{path}, line {line_number:,} has more than the limit of {MAX_COLUMN_COUNT:,} "
                "columns. Check its line breaks, or store the matrix as Zarr or AnnData."
            )
        yield text


def _read_block(file: IO[str]) -> str:
    text = file.read(min(BLOCK_LENGTH, MAX_COLUMN_COUNT))
    return text + file.readline(MAX_TABLE_LINE_LENGTH + 1)


def _has_too_many_cells(line: str) -> bool:
    # Spaces may be padding, and a run of them is one separator.
    space_count = line.count(" ") - 2 * line.count("  ")
    return max(space_count, *map(line.count, "\t;,|")) > MAX_COLUMN_COUNT


def has_content(row: Row) -> bool:
    """Return whether any cell of `row` is not blank."""
    _, cells = row
    return any(map(str.strip, cells))


def strip_padding(lines: Iterable[str], separator: str) -> Iterable[str]:
    """Strip `lines` if `separator` is a space, so that padding does not create empty cells."""
    return map(str.strip, lines) if separator == " " else lines


def _create_csv_reader(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(strip_padding(lines, separator), delimiter=separator, skipinitialspace=True)


def _parse_separator(option: str) -> str:
    separator = _SEPARATOR_NAMES.get(option.lower(), option)
    if separator not in _VALID_SEPARATORS:
        raise InputError(
            "--separator (separator=) must be 'tab', 'space', or one punctuation character that "
            f"cannot be part of a number, got {option!r}."
        )
    return separator


def _are_commas_in_numbers(rows: list[list[str]]) -> bool:
    """Return whether most cells of `rows` that contain a comma are single numbers."""
    cells = [cell.strip() for row in rows for cell in row if "," in cell]
    return 2 * sum(map(bool, map(_NUMBER_WITH_COMMA.fullmatch, cells))) > len(cells)


def _split_prefix(prefix: str, separator: str) -> list[str]:
    if '"' not in prefix:
        return _split_unquoted_line(prefix, separator)
    return next(_create_csv_reader([prefix], separator), [])


def _detect_separator(lines: list[str]) -> str:
    """Return the separator that splits at least half of `lines` and yields the most numbers."""
    prefixes = [line[:_SAMPLED_PREFIX_LENGTH] for line in lines]
    candidates = [
        separator
        for separator in _SEPARATOR_PRIORS
        if 2 * sum(separator in prefix for prefix in prefixes) >= max(len(lines), 1)
    ]
    if len(candidates) == 1:
        return candidates[0]
    rows_by_separator: dict[str, list[list[str]]] = {}
    for separator in candidates:
        if separator == " " and rows_by_separator.keys() & ";,":
            break  # The score of a space cannot exceed the prior of ";" or ",".
        rows = [_split_prefix(prefix, separator) for prefix in prefixes if separator in prefix]
        if 2 * sum(len(row) > 1 for row in rows) >= max(len(lines), 1):
            if separator == "\t":  # No other separator's score can exceed the prior of a tab.
                return separator
            rows_by_separator[separator] = rows
    # Splitting at decimal commas also yields numbers.
    if "," in rows_by_separator and any(
        _are_commas_in_numbers(rows_by_separator.get(separator, [])) for separator in ";|"
    ):
        del rows_by_separator[","]

    def compute_score(separator: str) -> float:
        cells = [cell.strip() for row in rows_by_separator[separator] for cell in row[1:]]
        number_count = sum(map(bool, map(NUMBER_PATTERN.fullmatch, cells)))
        return number_count / len(cells) + _SEPARATOR_PRIORS[separator]

    if len(rows_by_separator) > 1:
        return max(rows_by_separator, key=compute_score)
    return next(iter(rows_by_separator), "\t")


def parse_rows(
    path: Path, lines: Iterable[str], separator: str, first_line_number: int
) -> Iterator[Row]:
    """Yield every row, including empty ones. A multi-line row has the number of its last line."""
    lines = iter(lines)
    line_number = first_line_number - 1
    for line in lines:
        # The cell length limit of `csv` detects unclosed quotes, but valid cells can exceed it.
        if '"' not in line:
            line_number += 1
            yield line_number, _split_unquoted_line(line, separator)
            continue
        reader = _create_csv_reader(chain([line], lines), separator)
        try:
            cells = next(reader) or [""]
        except csv.Error as error:
            raise InputError(
                f"{path}, near line {line_number + reader.line_num}: {error}. Check for an "
                "unclosed quote."
            ) from None
        line_number += reader.line_num
        yield line_number, cells


def _split_unquoted_line(line: str, separator: str) -> list[str]:
    if separator == " ":
        return re.split(" +", line.strip())
    return line.removesuffix("\n").split(separator)


def count_leading_blank_columns(rows: list[Row]) -> int:
    """Return the number of columns to the left of a table that does not start in the first one."""
    return min(
        (next(compress(count(), map(str.strip, cells)), len(cells)) for _, cells in rows), default=0
    )


def get_trimmed_length(cells: list[str]) -> int:
    """Return the number of `cells` without the trailing blank ones."""
    length = len(cells)
    while length and not cells[length - 1].strip():
        length -= 1
    return length


def skip_rows_above_header(rows: list[Row]) -> list[Row]:
    """Return `rows` from the header on. Captions and comments have far fewer non-blank cells."""
    if not rows:
        return []
    sampled_rows = rows[:: 1 + len(rows) // _SAMPLED_ROW_COUNT]
    median_count = sorted(_count_nonblank(cells) for _, cells in sampled_rows)[
        len(sampled_rows) // 2
    ]
    min_header_count = max(min(median_count, 2), median_count - 1 - median_count // 4)
    data_rows = sampled_rows[len(sampled_rows) // 2 :]
    first_column = count_leading_blank_columns(data_rows)
    width = max(get_trimmed_length(cells) for _, cells in data_rows) - first_column
    cell_lists = (cells[first_column:] or [""] for _, cells in rows)
    for index, (cells, next_cells) in enumerate(pairwise(chain(cell_lists, [[]]))):
        cell_count = _count_nonblank(cells)
        is_comment = cells[0].startswith("#") and not median_count <= cell_count <= width
        # pandas leaves the first cell of a header empty, and R omits it.
        header_count = cell_count + (0 if cells[0].strip() else 1)
        if (
            header_count >= min_header_count
            and not is_comment
            and not _is_group_header(cells, next_cells)
        ):
            return rows[index:]
    return []


def _count_nonblank(cells: list[str]) -> int:
    return len(cells) - list(map(str.strip, cells)).count("")


def _is_group_header(cells: list[str], next_cells: list[str]) -> bool:
    """Return whether `cells` are merged spreadsheet cells that group the titles in `next_cells`."""
    return (
        len(cells) == len(next_cells)
        and not all(map(str.strip, cells[1 : get_trimmed_length(next_cells)]))
        and all(map(str.strip, next_cells))
        and not any(map(NUMBER_PATTERN.fullmatch, next_cells))
    )
