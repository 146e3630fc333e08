"""Parsers for the metadata above the table in GCT files and GEO series matrices."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from pathlib import Path

from ...errors import InputError
from .line_blocks import peek_lines, skip_lines

_GEO_TABLE_BEGIN = "!series_matrix_table_begin"
_GEO_TABLE_END = "!series_matrix_table_end"
_GEO_TABLE_END_PATTERN = re.compile(_GEO_TABLE_END, re.IGNORECASE)
_GCT_HEADER_LINE_NUMBER = 3
_MAX_PREAMBLE_LINES = 100_000


@dataclass
class Preamble:
    """The metadata above a table. Both formats store the samples as columns."""

    table_blocks: Iterator[str]
    first_line_number: int  # The line number at which `table_blocks` starts.
    shape: tuple[int, int] | None = None  # The shape of the values, if the file declares it.
    annotation_column_count: int = 0  # The columns between the identifiers and the values.
    sample_annotations: dict[str, list[str]] = field(default_factory=dict)

    @property
    def first_value_column(self) -> int:
        """The index of the first column of values."""
        return 1 + self.annotation_column_count


def read_preamble(path: Path, blocks: Iterator[str]) -> tuple[Preamble | None, Iterator[str]]:
    """Return the preamble, or None for a plain table, and the text blocks of the table."""
    first_block = next(blocks, "")
    blocks = chain([first_block], blocks)
    if first_block.startswith(("#1.2", "#1.3")):
        preamble = _read_gct_preamble(path, blocks)
    elif first_block.lstrip('"').startswith("!"):
        preamble = _read_geo_preamble(path, blocks)
    else:
        return None, blocks
    return preamble, preamble.table_blocks


def _split_line(line: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter="\t"), [])


def _read_gct_preamble(path: Path, blocks: Iterator[str]) -> Preamble:
    """Read GCT 1.2 or 1.3."""
    lines, blocks = peek_lines(blocks)
    sizes = next(islice(lines, 1, None), "").split()
    if len(sizes) not in (2, 4) or not all(map(str.isdecimal, sizes)):
        raise InputError(f"{path}, line 2: expected the numbers of rows and columns of a GCT file.")
    if len(sizes) == 2:  # Version 1.2 has one annotation column and no annotation rows.
        sizes += ["1", "0"]
    row_count, column_count, annotation_column_count, annotation_row_count = map(int, sizes)
    header_line = next(lines, "")
    annotation_rows = [
        _split_line(line) or [""]
        for line in islice(lines, min(annotation_row_count, _MAX_PREAMBLE_LINES))
    ]
    if len(annotation_rows) < annotation_row_count:
        raise InputError(
            f"{path}, line 2 declares {annotation_row_count:,} rows of annotations, which is more "
            f"than the file has or than the limit of {_MAX_PREAMBLE_LINES:,}."
        )
    annotations = {
        cells[0]: cells[1 + annotation_column_count :][:column_count] for cells in annotation_rows
    }
    # Blank lines replace the annotation rows, so that the line numbers stay correct.
    data_blocks = skip_lines(blocks, _GCT_HEADER_LINE_NUMBER + annotation_row_count)
    return Preamble(
        chain([header_line + "\n" * annotation_row_count], data_blocks),
        first_line_number=_GCT_HEADER_LINE_NUMBER,
        shape=(row_count, column_count),
        annotation_column_count=annotation_column_count,
        sample_annotations=annotations,
    )


def _read_geo_preamble(path: Path, blocks: Iterator[str]) -> Preamble:
    lines, blocks = peek_lines(blocks)
    head = islice(lines, _MAX_PREAMBLE_LINES)
    metadata_lines = list(takewhile(lambda line: _GEO_TABLE_BEGIN not in line.lower(), head))
    if len(metadata_lines) == _MAX_PREAMBLE_LINES:
        raise InputError(
            f"{path} has no {_GEO_TABLE_BEGIN} in its first {_MAX_PREAMBLE_LINES:,} lines."
        )
    annotations: dict[str, list[str]] = {}
    for line in metadata_lines:
        if not line.lstrip('"').startswith("!Sample_"):
            continue
        key, *cells = _split_line(line)
        key = key.removeprefix("!Sample_")
        if key.startswith("characteristics"):
            # Each cell is "name: value", and the order of the names may differ between samples.
            for index, cell in enumerate(cells):
                name, colon, value = cell.partition(": ")
                if colon:
                    annotations.setdefault(name, [""] * len(cells))[index] = value
        elif key == "title" or len(set(cells)) > 1:
            annotations.setdefault(key, cells)
    first_line_number = len(metadata_lines) + 2
    table_blocks = _read_geo_table(path, skip_lines(blocks, first_line_number - 1))
    return Preamble(table_blocks, first_line_number, sample_annotations=annotations)


def _read_geo_table(path: Path, blocks: Iterator[str]) -> Iterator[str]:
    """Yield `blocks` up to the line with the marker that ends the table."""
    line_count = 0
    for block in blocks:
        marker = _GEO_TABLE_END_PATTERN.search(block)
        text = block[: block.rfind("\n", 0, marker.start()) + 1] if marker else block
        line_count += text.count("\n")
        if marker and line_count < 2:
            raise InputError(
                f"{path} is a GEO series matrix with an empty table, as for most sequencing "
                "studies. Their counts are among the supplementary files."
            )
        yield text
        if marker:
            return
    raise InputError(f"{path} has no {_GEO_TABLE_END} line. It is truncated: download it again.")
