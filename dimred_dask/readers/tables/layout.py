"""Inference of a table's layout: its header, and its identifier, annotation and value columns."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from itertools import filterfalse, islice, pairwise, zip_longest
from pathlib import Path

from ...errors import InputError, format_suggestion
from ..options import Axis, OpenOptions
from .cells import (
    MISSING_NUMBER_STRINGS,
    NUMBER_PATTERN,
    Row,
    count_leading_blank_columns,
    get_trimmed_length,
    skip_rows_above_header,
)
from .column_titles import (
    IDENTIFIER_PATTERN,
    Role,
    classify_title,
    find_annotation_titles,
    is_generated_title,
    is_row_number_title,
    is_row_numbers,
)

# The number of consecutive integers that identifies a column as row numbers. Fewer may occur by
# chance. The first column, and a column with a title such as "No.", need less evidence.
MIN_ROW_NUMBER_COUNT = 10
_MIN_FIRST_COLUMN_ROW_NUMBER_COUNT = 5
_MIN_TITLED_ROW_NUMBER_COUNT = 3
_MAX_SUGGESTED_TITLES = 40
_NUMBER_LIKE_PATTERN = re.compile(r"[-+−(]?[.,]?\d[\d\s.,'’]*([eE][-+]?\d+)?\s?[%)]?")
# Matches all cells of a typical value column at once, which is faster than matching each.
_PLAIN_NUMBERS_PATTERN = re.compile(r"(?:(?:-?\d[\d.,]*+(?:e[-+]\d++)?|NaN|NA)?\n)*+", re.ASCII)
# The rows in which HTSeq and STAR count the reads that were not assigned to a gene.
_HTSEQ_COUNTERS = "no_feature", "ambiguous", "too_low_aQual", "not_aligned", "alignment_not_unique"
COUNTER_ROW_NAMES = frozenset(
    [prefix + name for prefix in ("", "__") for name in _HTSEQ_COUNTERS]
    + ["N_unmapped", "N_multimapping", "N_noFeature", "N_ambiguous"]
)
# The names of a row or column of sums in a spreadsheet, in lower case.
TOTAL_NAMES = frozenset(["total", "totals", "grand total", "grand totals", "sum"])
TOTAL_PATTERN = re.compile("|".join(TOTAL_NAMES), re.IGNORECASE)


@dataclass(frozen=True)
class TableLayout:
    """The header of a table, and the indices of its columns by role."""

    header: list[str] | None  # One title per column.
    column_count: int
    first_data_line: int  # The line number of the first row of values.
    name_column: int | None  # The column of row identifiers.
    annotation_columns: list[int]
    value_columns: list[int]

    @property
    def label_columns(self) -> list[int]:
        """The name column, if there is one, followed by the annotation columns."""
        if self.name_column is None:
            return self.annotation_columns
        return [self.name_column, *self.annotation_columns]

    @property
    def has_gene_annotations(self) -> bool:
        """Whether an annotation shows that the rows are genes, as in featureCounts and salmon."""
        titles = (self.header[index] for index in self.annotation_columns) if self.header else ()
        return Role.GENE_PROPERTY in map(classify_title, titles)

    def select_data_rows(self, rows: list[Row]) -> list[Row]:
        """Return those of `rows` that are below the header."""
        return [row for row in rows if row[0] >= self.first_data_line]

    def select_value_cells(self, rows: list[Row]) -> list[Row]:
        """Return `rows` with only the cells of the value columns. A row may be short."""
        columns = self.value_columns
        return [
            (line_number, [cells[index] for index in columns[: bisect_left(columns, len(cells))]])
            for line_number, cells in rows
        ]


def infer_layout(path: Path, rows: list[Row], options: OpenOptions) -> TableLayout:
    """Infer the layout from the first few hundred `rows`, and from the layout options that are set.

    If `options.value_columns` is set, the value columns are the numeric ones whose titles match it.
    """
    rows = _skip_to_header(rows, options.index_column)
    if len(rows) < 2:
        raise InputError(f"{path} has no rows of values, or only one and no header.")
    offset = count_leading_blank_columns(rows)
    if offset == 0:
        return _infer_aligned_layout(path, rows, options, offset)
    aligned_rows = [(line_number, cells[offset:]) for line_number, cells in rows]
    layout = _infer_aligned_layout(path, aligned_rows, options, offset)
    return TableLayout(
        layout.header and [""] * offset + layout.header,
        layout.column_count + offset,
        layout.first_data_line,
        None if layout.name_column is None else layout.name_column + offset,
        [index + offset for index in layout.annotation_columns],
        [index + offset for index in layout.value_columns],
    )


def find_index_column(path: Path, titles: list[str], requested_title: str, offset: int = 0) -> int:
    """Return the index of `requested_title` in `titles`, which start at column `offset`.

    A column can also be named by its position, as in "column1".
    """
    default_titles = [format_default_title(offset + index) for index in range(len(titles))]
    for candidates in titles, default_titles:
        if requested_title in candidates:
            return candidates.index(requested_title)
    choices = [title or default for title, default in zip(titles, default_titles, strict=True)]
    raise InputError(
        f"--index-column (index_column=): {path} has no column '{requested_title}'. "
        f"{format_suggestion(requested_title, choices[:_MAX_SUGGESTED_TITLES])}"
    )


def _skip_to_header(rows: list[Row], index_title: str | None) -> list[Row]:
    """Return `rows` from the header on. A row that has `index_title` is the header."""
    table_rows = skip_rows_above_header(rows)
    if not index_title:
        return table_rows
    for candidates in table_rows, rows:
        for index, (_, cells) in enumerate(candidates):
            if index_title in map(str.strip, cells):
                return candidates[index:]
    return table_rows


def _infer_aligned_layout(
    path: Path, rows: list[Row], options: OpenOptions, offset: int
) -> TableLayout:
    """Infer the layout of `rows`, from which `offset` blank columns were removed on the left."""
    samples = options.samples
    value_pattern = options.value_columns
    index_title = options.index_column
    first_line_number, first_cells = rows[0]
    location = f"{path}, line {first_line_number}"
    body = [cells for _, cells in rows[1:]]
    first_row = _align_first_row(first_cells, body)
    column_count = len(first_row)
    gene_rows = [cells for cells in body if cells[0] not in COUNTER_ROW_NAMES]
    has_counter_rows = len(gene_rows) < len(body) or first_row[0] in COUNTER_ROW_NAMES
    columns = get_columns(gene_rows, column_count)
    is_text = list(map(_is_text_column, columns))
    index_column = None
    if index_title is not None:
        index_column = find_index_column(path, first_row, index_title, offset)
    has_header = index_title in first_row or _is_header(first_row, columns, is_text)
    if has_header is None and index_title is None:
        raise InputError(
            f"{location}: '{', '.join(first_row[:4])}, …' could be a header or a row of values. "
            f"Set --index-column (index_column=) to '{first_row[0]}' if it is a header, and "
            f"otherwise to '{format_default_title(offset)}'."
        )
    header = first_row if has_header else None
    titles = header or [""] * column_count
    nonempty_columns = {
        index for index in range(column_count) if titles[index] or any(columns[index])
    }

    row_number_columns = _find_row_number_columns(header, columns, samples)
    first_has_names = is_text[0] or has_counter_rows or index_column == 0
    label_set = set(row_number_columns)
    # With a `value_pattern`, annotation titles matter only for classifying the first column.
    if value_pattern is None or not first_has_names:
        label_set |= find_annotation_titles(titles, samples)
    is_first_selected = bool(header and value_pattern and value_pattern.search(header[0]))
    if not first_has_names and 0 not in label_set and not is_first_selected:
        first_has_names = _has_numeric_identifiers(location, header, columns)
    if value_pattern is None:
        label_set |= {
            index
            for index in range(column_count)
            if is_text[index] or TOTAL_PATTERN.fullmatch(titles[index])
        }
        if first_has_names:
            label_set.add(0)
    else:
        is_first_excluded = first_has_names or bool(IDENTIFIER_PATTERN.fullmatch(titles[0]))
        is_excluded = [is_first_excluded, *is_text[1:]]
        selected = _select_value_columns(path, header, is_excluded, value_pattern)
        label_set = nonempty_columns - selected

    if index_column is not None:
        label_set.add(index_column)
    value_columns = sorted(nonempty_columns - label_set)
    if not value_columns:
        raise InputError(
            f"{path} has no column of numbers. Its first row of values reads as {body[0][:6]}. "
            "If those are not its cells, set --separator (separator=)."
        )
    # A spreadsheet program pads the short header of R's write.table on the right.
    is_last_untitled = header and not header[-1] and value_columns[-1] == column_count - 1
    has_shifted_header = is_last_untitled and titles[0] and classify_title(titles[0]) is None
    if has_shifted_header and 0 in label_set and index_title is None:
        raise InputError(
            f"{location}: the last column has no title, so the titles may be shifted by one "
            f"column. If '{titles[0]}' is the title of the first column of values, insert a cell "
            f"before it. Otherwise, set --index-column (index_column=) to '{titles[0]}'."
        )
    label_columns = sorted(label_set)
    name_column = index_column
    if name_column is None:
        name_column = _find_name_column(titles, columns, label_columns, is_text, row_number_columns)
    annotation_columns = [index for index in label_columns if index != name_column]
    first_data_line = first_line_number if header is None else rows[1][0]
    return TableLayout(
        header, column_count, first_data_line, name_column, annotation_columns, value_columns
    )


def _align_first_row(first_cells: list[str], body: list[list[str]]) -> list[str]:
    """Return `first_cells` stripped, and padded or truncated to the table's number of columns."""
    cells = [cell.strip() for cell in first_cells]
    # A row may end with missing values, and all rows may end with empty columns.
    body_length = min(sorted(map(len, body))[len(body) // 2], max(map(get_trimmed_length, body)))
    column_count = max(body_length, get_trimmed_length(cells))
    # R omits the first cell of a header. A header whose last title is empty is not shifted.
    if get_trimmed_length(cells) == column_count - 1 and cells[0] and len(cells) < len(body[0]):
        cells.insert(0, "")
    return (cells + [""] * column_count)[:column_count]


def get_columns(rows: list[list[str]], column_count: int) -> list[list[str]]:
    """Transpose `rows` and strip the cells. A short row adds nothing to the columns it lacks."""
    if rows and min(map(len, rows)) >= column_count:
        columns = islice(zip(*rows, strict=False), column_count)
        return [list(map(str.strip, column)) for column in columns]
    columns = islice(zip_longest(*rows, [None] * column_count), column_count)
    return [[cell.strip() for cell in column if cell is not None] for column in columns]


def format_default_title(index: int) -> str:
    """Return the title for the untitled column at the zero-based `index`."""
    return f"column{index + 1}"


def is_ascending(cells: list[str]) -> bool:
    """Return whether `cells` are strictly increasing integers."""
    return all(a.isdecimal() and b.isdecimal() and int(a) < int(b) for a, b in pairwise(cells))


def get_name_pattern(name: str) -> str:
    """Return `name` with each run of digits replaced by 0, so that S1 and S22 compare equal."""
    return re.sub(r"\d+", "0", name)


def are_distinct_integers(cells: list[str]) -> bool:
    """Return whether `cells` are non-negative integers without duplicates."""
    return len(set(cells)) == len(cells) and all(map(str.isdecimal, cells))


def _find_row_number_columns(
    titles: list[str] | None, columns: list[list[str]], samples: Axis | None
) -> set[int]:
    """Return the indices of the columns that hold row numbers."""
    indices = set()
    for index, cells in enumerate(columns):
        if is_row_numbers(cells):
            min_count = MIN_ROW_NUMBER_COUNT if index else _MIN_FIRST_COLUMN_ROW_NUMBER_COUNT
            # If the samples are rows, a later column may be a feature such as the day.
            if len(cells) >= min_count and (index == 0 or samples != "rows"):
                indices.add(index)
        # After rows are filtered out, row numbers have gaps but keep their title and order.
        if titles and len(cells) > 1 and is_ascending(cells) and is_row_number_title(titles[index]):
            is_generated = not titles[index] or is_generated_title(titles[index])
            min_count = (
                _MIN_TITLED_ROW_NUMBER_COUNT if is_row_numbers(cells) else MIN_ROW_NUMBER_COUNT
            )
            if is_generated or len(cells) >= min_count:
                indices.add(index)
    return indices


def _select_value_columns(
    path: Path, header: list[str] | None, is_excluded: list[bool], pattern: re.Pattern[str]
) -> set[int]:
    """Return the indices of the columns that are not excluded and whose titles match `pattern`."""
    titles = header or list(map(format_default_title, range(len(is_excluded))))
    indices = {
        index
        for index, title in enumerate(titles)
        if pattern.search(title) and not is_excluded[index]
    }
    if not indices:
        raise InputError(
            f"{path}: --value-columns (value_columns=) '{pattern.pattern}' matches no column of "
            f"numbers. The titles start with {', '.join(titles[:10])}."
        )
    return indices


def _find_name_column(
    titles: list[str],
    columns: list[list[str]],
    label_columns: list[int],
    is_text: list[bool],
    row_number_columns: set[int],
) -> int | None:
    """Return the index of the column of row identifiers, or None.

    This is 0, unless that column holds values, row numbers or a property such as the chromosome.
    """
    is_identifier = IDENTIFIER_PATTERN.fullmatch(titles[0]) and not is_row_number_title(titles[0])
    is_property = classify_title(titles[0]) in (Role.GENE_PROPERTY, Role.DESCRIPTION)
    is_index = 0 in row_number_columns or (
        bool(titles[0]) and is_row_number_title(titles[0]) and not is_text[0]
    )
    if 0 in label_columns and (is_identifier or not (is_index or is_property)):
        return 0
    for index in label_columns:
        could_be_names = is_text[index] or IDENTIFIER_PATTERN.fullmatch(titles[index])
        is_mostly_distinct = 10 * len(set(columns[index])) > 9 * len(columns[index])
        if could_be_names and is_mostly_distinct and index not in row_number_columns:
            return index
    return 0 if 0 in label_columns else None


def _is_text_column(cells: list[str]) -> bool:
    """Return whether most non-missing `cells` are text. A numeric column may have a few typos."""
    if "".join(cells).isdecimal() or _PLAIN_NUMBERS_PATTERN.fullmatch("\n".join([*cells, ""])):
        return False
    non_numbers = filterfalse(_NUMBER_LIKE_PATTERN.fullmatch, cells)
    text_count = sum(cell.lower() not in MISSING_NUMBER_STRINGS for cell in non_numbers)
    return (
        text_count > 0
        and text_count > sum(cell.lower() not in MISSING_NUMBER_STRINGS for cell in cells) / 2
    )


def _is_header(first_row: list[str], columns: list[list[str]], is_text: list[bool]) -> bool | None:
    """Return whether `first_row` holds titles, or None if that is ambiguous."""
    if first_row[0] in COUNTER_ROW_NAMES:
        return False
    if not first_row[0] or IDENTIFIER_PATTERN.fullmatch(first_row[0]):
        return True
    numeric_columns = [index for index in range(len(columns)) if not is_text[index]]
    cells = [first_row[index] for index in numeric_columns]
    if not all(
        NUMBER_PATTERN.fullmatch(cell) or cell.lower() in MISSING_NUMBER_STRINGS for cell in cells
    ):
        return True
    # The remaining case is a header whose titles are integers.
    if not are_distinct_integers(cells):
        return False
    integers = list(map(int, cells))
    is_range = any(integers == list(range(start, start + len(cells))) for start in (0, 1))
    has_integer_column = any(all(map(str.isdecimal, columns[index])) for index in numeric_columns)
    if len(cells) > 2 and (is_range or not has_integer_column):
        return True
    if any(len(cell) > 1 and cell.startswith("0") for cell in cells):
        return True
    name_patterns = set(map(get_name_pattern, columns[0]))
    if not is_text[0] or len(cells) == 1 or get_name_pattern(first_row[0]) in name_patterns:
        return False
    # The identifiers follow a few patterns, and the first cell matches none of them.
    return True if len(name_patterns) <= len(columns[0]) / 2 else None


def _has_numeric_identifiers(
    location: str, header: list[str] | None, columns: list[list[str]]
) -> bool:
    """Return whether a numeric first column holds identifiers, such as Entrez IDs.

    Raise `InputError` if that is ambiguous.
    """
    if header and (not header[0] or IDENTIFIER_PATTERN.fullmatch(header[0])):
        return True
    if len(columns) < 2 or not are_distinct_integers(columns[0]):
        return False
    # The first title has the pattern of a later one, as S1 and S2 do, so it names a sample.
    if header and get_name_pattern(header[0]) in map(get_name_pattern, header[1:]):
        return False
    # A count column can also hold distinct integers, but is rarely the only such column.
    if not any(map(are_distinct_integers, columns[1 if header else 2 :])):
        return True
    if header is None or any(title[:3] == header[0][:3] for title in header[1:]):
        return False
    raise InputError(
        f"{location}: the column '{header[0]}' could hold names or values. If it holds names, "
        f"set --index-column (index_column=) to '{header[0]}'. Otherwise, set --value-columns "
        "(value_columns=) to '.'."
    )
