"""The parser for the data rows of a table.

A compiled kernel parses the simple lines. Any line that it rejects goes to the `csv` module.
"""

import csv
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...kernels.delimited import scan_lines
from ...kernels.newlines import find_newlines
from ...parser_threads import parse_in_threads
from ...storage.spooled_arrays import SpooledArray
from ...storage.stored_array import StoredArray
from . import numbers
from .cells import Row, has_content, parse_rows, strip_padding
from .label_cells import LabelCells
from .layout import COUNTER_ROW_NAMES, TOTAL_NAMES, TableLayout
from .line_blocks import split_lines
from .numbers import NumberFormat

BATCH_CELL_COUNT = 1 << 18  # The maximum number of cells that are parsed at once.


class ParsedBody(NamedTuple):
    """The data rows of a table."""

    values: StoredArray  # NaN where a value is missing.
    labels: list[np.ndarray]  # The columns in `TableLayout.label_columns`.
    skipped_names: list[str]  # The names of the rows that hold no values.
    missing_value_message: str | None  # Describes the first missing value.


class _LineBatch(NamedTuple):
    """Consecutive lines in UTF-8, each of which ends with a newline."""

    characters: np.ndarray
    line_starts: np.ndarray

    def iter_lines(self) -> Iterator[str]:
        return split_lines([self.characters.tobytes().decode()])


class _ScannedBatch(NamedTuple):
    lines: _LineBatch
    values: np.ndarray
    label_bounds: np.ndarray  # The bounds of the cells of each label column.
    is_parsed: np.ndarray  # Whether the kernel parsed each line.


class _BatchQueue:
    """A queue of scanned batches. It also yields raw lines, for quoted cells that span batches."""

    def __init__(
        self, scan_text: Callable[[str], _ScannedBatch], batches: Iterator[_ScannedBatch]
    ) -> None:
        self._scan_text = scan_text
        self._batches = batches
        # The unread lines of the batch that `iter_lines` started.
        self._remaining_lines: Iterator[str] = iter(())

    def __iter__(self) -> Iterator[_ScannedBatch]:
        for batch in self._batches:
            yield batch
            while text := "".join(self._remaining_lines):
                yield self._scan_text(text)

    def iter_lines(self) -> Iterator[str]:
        """Yield the lines that follow the current batch, and remove them from the queue."""
        yield from self._remaining_lines
        for batch in self._batches:
            self._remaining_lines = batch.lines.iter_lines()
            yield from self._remaining_lines


@dataclass(frozen=True)
class BodyParser:
    """Parses the data rows of the table at `path`, whose layout and dialect are known."""

    path: Path
    layout: TableLayout
    separator: str
    number_format: NumberFormat
    annotation_rows: frozenset[str] = frozenset()  # The names of rows that hold no values.

    def parse_blocks(
        self, blocks: Iterator[str], first_line_number: int, scratch: Path | None
    ) -> ParsedBody:
        """Parse the text `blocks` in batches, and spill their values to a file in `scratch`."""
        layout = self.layout
        array = SpooledArray(str(self.path), scratch, np.float64)
        line_number = first_line_number
        label_batches = []
        skipped_names = []
        missing_value_message = None
        # Replaced once cells with a decimal or group mark determine the number format.
        parser = self

        def scan_batch(batch: _LineBatch) -> _ScannedBatch:
            return parser._scan_batch(batch)

        scanned_batches = parse_in_threads(
            scan_batch,
            self._split_batches(blocks),
            threads_per_batch=math.ceil(layout.column_count / BATCH_CELL_COUNT),
        )
        queue = _BatchQueue(lambda text: scan_batch(self._encode_lines(text)), scanned_batches)
        for batch, values, label_bounds, is_row in queue:
            columns = [LabelCells(batch.characters, bounds) for bounds in label_bounds]
            labels = [column.decode() for column in columns]
            next_lines = queue.iter_lines()
            csv_rows, line_count = self._split_rejected_lines(
                batch, next_lines, line_number, is_row
            )
            for index, (_, cells) in csv_rows.items():
                for label_cells, column in zip(labels, layout.label_columns, strict=True):
                    label_cells[index] = cells[column].strip() if column < len(cells) else ""
            if layout.name_column is not None:
                for index in self._find_skipped_rows(labels[0], columns[0], csv_rows):
                    if is_row[index]:
                        skipped_names.append(labels[0][index])
                    is_row[index] = False
                    csv_rows.pop(index, None)
            if csv_rows:
                rows = list(csv_rows.values())
                parser = parser._with_number_format_of(rows)
                values[list(csv_rows)] = parser._parse_csv_rows(rows)
            row_values = values if is_row.all() else values[is_row]
            if missing_value_message is None and np.isnan(row_values.min(initial=0)):
                index = int(np.argmax(is_row & np.isnan(values).any(axis=1)))
                lines = islice(batch.iter_lines(), index, None)
                rows_at_index = parse_rows(self.path, lines, self.separator, line_number + index)
                row = csv_rows.get(index) or next(rows_at_index)
                missing_value_message = self._describe_missing_value(row, values[index])
            line_number += line_count
            if is_row.any():
                array.append(row_values)
                label_batches.append(
                    labels if is_row.all() else [cells[is_row] for cells in labels]
                )
        if not label_batches:
            raise InputError(f"{self.path} has no rows of values.")
        label_columns = [
            np.concatenate(batches) if len(batches) > 1 else batches[0]
            for batches in zip(*label_batches, strict=True)
        ]
        stored_values = array.to_stored_array()
        return ParsedBody(stored_values, label_columns, skipped_names, missing_value_message)

    def _with_number_format_of(self, rows: list[Row]) -> BodyParser:
        """Return a parser with the number format of `rows`, unless this one has a decimal mark."""
        if self.number_format.decimal_mark is not None:
            return self
        value_rows = self.layout.select_value_cells(rows)
        number_format = numbers.detect_number_format(self.path, value_rows, self.separator)
        return replace(self, number_format=number_format)

    def _find_skipped_rows(
        self, names: np.ndarray, cells: LabelCells, csv_rows: dict[int, Row]
    ) -> list[int]:
        """Return the indices of the `names` of annotation rows, counter rows and totals.

        `cells` are the source of `names`, except at the indices of `csv_rows`.
        """
        exact_names = COUNTER_ROW_NAMES | self.annotation_rows
        is_candidate = cells.find_possible_matches(exact_names | TOTAL_NAMES)
        is_candidate[list(csv_rows)] = True
        indices = np.flatnonzero(is_candidate)
        return [
            index
            for index, name in zip(indices.tolist(), names[indices].tolist(), strict=True)
            if name in exact_names or name.lower() in TOTAL_NAMES
        ]

    @cached_property
    def _output_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """For each column, its index among the value columns and among the label columns, or -1."""
        layout = self.layout
        return (
            _invert_indices(layout.value_columns, layout.column_count),
            _invert_indices(layout.label_columns, layout.column_count),
        )

    def _encode_lines(self, block: str) -> _LineBatch:
        text = block if block.endswith("\n") else f"{block}\n"
        if self.separator == " ":
            text = "\n".join(strip_padding(text.split("\n"), self.separator))
        characters = np.frombuffer(text.encode(), np.uint8)
        return _LineBatch(characters, np.append(0, find_newlines(characters)[:-1] + 1))

    def _split_batches(self, blocks: Iterator[str]) -> Iterator[_LineBatch]:
        """Yield batches of lines, with at most `BATCH_CELL_COUNT` cells or else one line."""
        max_line_count = max(1, BATCH_CELL_COUNT // self.layout.column_count)
        for characters, line_starts in map(self._encode_lines, filter(None, blocks)):
            for first in range(0, len(line_starts), max_line_count):
                starts = line_starts[first : first + max_line_count + 1]
                stop = starts[-1] if len(starts) > max_line_count else len(characters)
                yield _LineBatch(characters[starts[0] : stop], starts[:max_line_count] - starts[0])

    def _scan_batch(self, batch: _LineBatch) -> _ScannedBatch:
        layout = self.layout
        characters, line_starts = batch
        values = np.empty((len(line_starts), len(layout.value_columns)))
        label_bounds = np.zeros((len(layout.label_columns), 2, len(line_starts)), np.int64)
        is_parsed = np.zeros(len(line_starts), bool)
        scan_lines(
            characters,
            line_starts,
            ord(self.separator),
            _encode_mark(self.number_format.decimal_mark),
            _encode_mark(self.number_format.group_mark),
            csv.field_size_limit(),
            *self._output_indices,
            values,
            label_bounds,
            is_parsed,
        )
        return _ScannedBatch(batch, values, label_bounds, is_parsed)

    def _split_rejected_lines(
        self, batch: _LineBatch, next_lines: Iterator[str], line_number: int, is_row: np.ndarray
    ) -> tuple[dict[int, Row], int]:
        """Split with `csv` the rows that start on the lines of `batch` where `is_row` is false.

        A quoted cell may span several lines, and continue into `next_lines`. `is_row` is updated
        in place to mark the lines on which a non-empty row starts. Return the rows by their index
        in `batch`, and the number of lines consumed.
        """
        if is_row.all():
            return {}, len(is_row)
        batch_lines = list(batch.iter_lines())
        rows = {}
        next_index = 0
        for index in np.flatnonzero(~is_row).tolist():
            if index < next_index:
                continue
            lines = chain(map(batch_lines.__getitem__, range(index, len(is_row))), next_lines)
            row = next(parse_rows(self.path, lines, self.separator, line_number + index))
            last_line_number, _ = row
            next_index = last_line_number - line_number + 1
            is_row[index:next_index] = False
            if has_content(row):
                rows[index] = row
                is_row[index] = True
        return rows, max(next_index, len(is_row))

    def _parse_csv_rows(self, rows: list[Row]) -> np.ndarray:
        """Return the values of `rows`. Raise `InputError` with the location of an invalid cell."""
        column_count = self.layout.column_count
        for line_number, cells in rows:
            if len(cells) < column_count or any(map(str.strip, cells[column_count:])):
                raise InputError(
                    f"{self.path}, line {line_number} has {len(cells)} cell(s), but the table has "
                    f"{column_count} columns. It starts with '{cells[0][:40]}'. Correct the line, "
                    f"or set --separator (separator=) if that is not {self.separator!r}."
                )
        try:
            return self._parse_values(rows)
        except ValueError:
            raise InputError(next(filter(None, map(self._describe_invalid_row, rows)))) from None

    def _parse_values(self, rows: list[Row]) -> np.ndarray:
        columns = self.layout.value_columns
        value_cells = [[cells[column] for column in columns] for _, cells in rows]
        return numbers.parse_cells(value_cells, self.number_format)

    def _describe_invalid_row(self, row: Row) -> str | None:
        """Return the error message for `row`, or None if it is valid."""
        with suppress(ValueError):
            self._parse_values([row])
            return None
        line_number, cells = row
        for column in self.layout.value_columns:
            cause = numbers.describe_invalid_cell(cells[column], self.number_format)
            if cause:
                return f"{self._format_location(line_number, column)}: {cause}."
        return f"{self.path}, line {line_number}: a cell is not a number."

    def _describe_missing_value(self, row: Row, values: np.ndarray) -> str:
        line_number, cells = row
        column = self.layout.value_columns[int(np.isnan(values).argmax())]
        location = self._format_location(line_number, column)
        return f"{location}: the value is missing ('{cells[column].strip()}')"

    def _format_location(self, line_number: int, column: int) -> str:
        label = f" ({self.layout.header[column]})" if self.layout.header else ""
        return f"{self.path}, line {line_number}, column {column + 1}{label}"


def _encode_mark(mark: str | None) -> int:
    return -1 if mark is None else ord(mark)


def _invert_indices(indices: list[int], length: int) -> np.ndarray:
    """Return the position in `indices` of each integer below `length`, or -1 if it is absent."""
    positions = np.full(length, -1)
    positions[indices] = np.arange(len(indices))
    return positions
