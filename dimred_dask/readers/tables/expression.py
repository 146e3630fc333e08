"""The reader for text tables of values, which are parsed when they are opened."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...storage.labels import STRING_DTYPE, Labels
from ...storage.text_files import MAX_TABLE_LINE_LENGTH, open_text_file
from ..dense import DenseSource
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from ..single_samples import create_single_sample_labels
from .annotation_values import parse_column
from .body import BATCH_CELL_COUNT, BodyParser
from .cells import (
    Row,
    get_trimmed_length,
    read_table_blocks,
    skip_rows_above_header,
    split_rows,
    take_lines,
)
from .column_titles import ANNOTATION_COLUMNS, Role, classify_titles, format_titles
from .layout import (
    COUNTER_ROW_NAMES,
    TOTAL_PATTERN,
    TableLayout,
    find_index_column,
    format_default_title,
    infer_layout,
)
from .line_blocks import peek_lines, skip_lines
from .numbers import NumberFormat, detect_number_format, has_padded_number
from .preambles import Preamble, read_preamble
from .proteomics import ANNOTATION_TITLE_PATTERN, describe_flagged_rows, find_proteomics_format
from .value_checks import check_value_columns, describe_date_names

# Limits on the head of a table, from which its layout is inferred.
_MAX_HEAD_ROWS = 300
_PROTEOMICS_HEAD_ROWS = 30  # The titles already determine the value columns.
_MAX_HEAD_LINES = 100_000  # Including blank lines.
_MAX_HEAD_CELLS = 8 * BATCH_CELL_COUNT
# The count columns of salmon, STAR, kallisto and RSEM. A file with one of them is a single sample,
# and its other columns are layers.
_COUNT_TITLES = "NumReads", "unstranded", "est_counts", "expected_count"
_STAR_HEADER = ["gene", "unstranded", "forward", "reverse"]


def open_table(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Parse the text table at `path`."""
    return parse_table(path, options, lambda _: _open_blocks(path))


@contextmanager
def _open_blocks(path: Path) -> Iterator[Iterator[str]]:
    with open_text_file(path) as file:
        yield read_table_blocks(path, file)


def parse_table(
    path: Path,
    options: OpenOptions,
    open_blocks: Callable[[OpenOptions], AbstractContextManager[Iterator[str]]],
    annotation_rows: frozenset[str] = frozenset(),
    is_worksheet: bool = False,
) -> LabeledMatrix:
    """Parse the text blocks of the table at `path`, skipping the rows named in `annotation_rows`.

    Which rows and columns are annotations depends on the sample axis, and inferring that needs all
    labels. If the inferred axis changes the layout, the table is parsed a second time. So is a
    worksheet whose labels or titles were changed by `pad_three_decimals`.
    """
    with open_blocks(options) as blocks:
        preamble, blocks = read_preamble(path, blocks)
        first_line_number = preamble.first_line_number if preamble else 1
        separator, rows, blocks = _peek_rows(path, blocks, first_line_number, options.separator)
        head = list(islice(rows, _PROTEOMICS_HEAD_ROWS))
        options, is_proteomics = _apply_proteomics_defaults(path, head, options)
        if not is_proteomics:
            head += rows
        full_layout = _determine_layout(path, head, preamble, options)
        layout, layer, other_layers = _select_layer_column(path, full_layout, options)
        if is_proteomics:
            layout = _drop_proteomics_statistics(layout)
        data_head = layout.select_data_rows(head)
        detects_annotation_rows = options.value_columns is None and not preamble
        if detects_annotation_rows and options.samples == "rows":
            # Identify rows of text, such as Chr, first: parsing them as numbers would fail.
            annotation_rows |= _find_annotation_rows(_get_row_names(data_head, layout))
        if options.decimal is None:
            value_cells = layout.select_value_cells(data_head)
            number_format = detect_number_format(path, value_cells, separator)
        else:
            number_format = NumberFormat.from_option(options.decimal)
        body_line_number = max(
            (line_number + 1 for line_number, _ in head if line_number < layout.first_data_line),
            default=first_line_number,
        )
        body_blocks = skip_lines(blocks, body_line_number - first_line_number)
        parser = BodyParser(path, layout, separator, number_format, annotation_rows)
        body = parser.parse_blocks(body_blocks, body_line_number, options.scratch)
    array, labels, skipped, missing_value_message = body
    if preamble and preamble.shape not in (None, array.shape):
        raise InputError(
            f"{path} has {array.shape[0]:,} rows and {array.shape[1]:,} samples, but its second "
            f"line declares {preamble.shape}. It is truncated or was modified."
        )
    if is_worksheet and options.decimal is None and _has_padded_labels(layout, labels):
        # With an explicit decimal mark, no number is padded.
        exact_options = replace(options, decimal=number_format.decimal_mark or ".")
        return parse_table(path, exact_options, open_blocks, annotation_rows, is_worksheet)
    row_names = None if layout.name_column is None else labels.pop(0)
    titles = _get_annotation_titles(layout)
    row_labels = Labels(array.shape[0], row_names, dict(zip(titles, labels, strict=True)))
    column_labels = _create_column_labels(path, layout, preamble, layer)
    counter_rows = [name for name in skipped if name in COUNTER_ROW_NAMES]
    if counter_rows and options.samples == "rows" and not preamble:
        raise InputError(
            f"{path} has the row '{counter_rows[0]}', which indicates that its rows are genes, but "
            "--samples (samples=) is 'rows'. Omit that option, or rename that sample."
        )

    is_axis_fixed = bool(preamble or layer != "X" or _is_single_sample(layout) or counter_rows)
    is_transposed = True
    if not is_axis_fixed:
        shape = row_labels.size, column_labels.size
        is_transposed = options.infer_is_transposed(
            path, shape, row_names, column_labels.read_names(), layout.has_gene_annotations
        )
        oriented_options = replace(options, samples="columns" if is_transposed else "rows")
        new_annotation_rows: frozenset[str] = frozenset()
        if detects_annotation_rows and not is_transposed and row_names is not None:
            new_annotation_rows = _find_annotation_rows(row_names)
        has_layout_changed = (
            options.samples is None
            and _determine_layout(path, head, None, oriented_options) != full_layout
        )
        if new_annotation_rows or has_layout_changed:
            annotation_rows |= new_annotation_rows
            return parse_table(path, oriented_options, open_blocks, annotation_rows, is_worksheet)
        if options.value_columns is None:
            head_values = array[: len(data_head)]
            check_value_columns(
                path, data_head, layout, head_values, is_transposed, options.count_known_samples
            )

    notes = [
        f"{path}: the row '{name}' is skipped." for name in filter(TOTAL_PATTERN.fullmatch, skipped)
    ]
    if not is_axis_fixed and layout.header is None:
        notes.append(f"{path} has no header: its first row is read as values.")
    if annotation_rows:
        notes.append(
            f"{path}: the row(s) {format_titles(sorted(annotation_rows))} are annotations and not "
            "samples, and are skipped."
        )
    if is_proteomics:
        notes += describe_flagged_rows(path, row_labels)
    if is_transposed and row_names is not None:
        notes += describe_date_names(path, row_names)
    elif layout.header:
        notes += describe_date_names(path, np.array(layout.header, STRING_DTYPE))
    details = {ANNOTATION_COLUMNS: format_titles(titles)} if titles else {}
    source = DenseSource(array, is_transposed).with_missing_value_message(missing_value_message)
    data = LabeledMatrix.from_source(source, row_labels, column_labels, other_layers, layer)
    return replace(data, notes=tuple(notes), details=details)


def _has_padded_labels(layout: TableLayout, label_columns: list[np.ndarray]) -> bool:
    titles = np.array(layout.header or (), STRING_DTYPE)
    return any(map(has_padded_number, [titles, *label_columns]))


def _peek_rows(
    path: Path, blocks: Iterator[str], first_line_number: int, separator: str | None
) -> tuple[str, Iterator[Row], Iterator[str]]:
    """Return the separator, an iterator over the first rows, and one over all `blocks`.

    The rows must not be read after the iteration over the blocks has started.
    """
    lines, blocks = peek_lines(blocks)
    head_lines = take_lines(lines, _MAX_HEAD_LINES, 2 * MAX_TABLE_LINE_LENGTH)
    separator, rows = split_rows(path, head_lines, first_line_number, separator)
    return separator, _take_head_rows(rows), blocks


def _take_head_rows(rows: Iterator[Row]) -> Iterator[Row]:
    cell_count = 0
    for row_count, row in enumerate(islice(rows, _MAX_HEAD_ROWS), 1):
        yield row
        cell_count += len(row[1])
        min_row_count = 10 if cell_count <= _MAX_HEAD_CELLS else 3
        if cell_count > BATCH_CELL_COUNT and row_count >= min_row_count:
            return


def _apply_proteomics_defaults(
    path: Path, head: list[Row], options: OpenOptions
) -> tuple[OpenOptions, bool]:
    """Return `options` with the defaults for a proteomics table, and whether it is such a table."""
    _, header_cells = next(iter(skip_rows_above_header(head)), (0, []))
    titles = list(map(str.strip, header_cells))
    proteomics_format = find_proteomics_format(path, titles)
    if proteomics_format is None or options.samples == "rows":
        return options, False
    if options.index_column is None and proteomics_format.index_title in titles:
        options = replace(options, index_column=proteomics_format.index_title)
    value_pattern = options.value_columns or proteomics_format.find_value_pattern(path, titles)
    return replace(options, samples="columns", value_columns=value_pattern), bool(value_pattern)


def _drop_proteomics_statistics(layout: TableLayout) -> TableLayout:
    """Return `layout` with only those annotation columns that identify or flag a protein."""
    titles = _get_annotation_titles(layout)
    is_kept = map(ANNOTATION_TITLE_PATTERN.fullmatch, titles)
    return replace(layout, annotation_columns=list(compress(layout.annotation_columns, is_kept)))


def _determine_layout(
    path: Path, head: list[Row], preamble: Preamble | None, options: OpenOptions
) -> TableLayout:
    """Return the layout that `preamble` declares, or otherwise infer it from `head`."""
    if preamble and len(head) > 1:
        return _get_declared_layout(path, head, preamble, options)
    layout = infer_layout(path, head, options)
    _, first_cells = head[0]
    is_star_output = (
        layout.header is None
        and layout.column_count == len(_STAR_HEADER)
        and first_cells[0] == "N_unmapped"
    )
    return replace(layout, header=_STAR_HEADER) if is_star_output else layout


def _get_declared_layout(
    path: Path, head: list[Row], preamble: Preamble, options: OpenOptions
) -> TableLayout:
    header_line_number, header_cells = head[0]
    header = [cell.strip() for cell in header_cells]
    column_count = get_trimmed_length(header)
    sample_columns = range(preamble.first_value_column, column_count)
    if not sample_columns:
        raise InputError(f"{path}, line {header_line_number}: the header names no samples.")
    value_pattern = options.value_columns or re.compile("")
    value_columns = [index for index in sample_columns if value_pattern.search(header[index])]
    if not value_columns:
        raise InputError(
            f"{path}: --value-columns (value_columns=) '{value_pattern.pattern}' matches no sample."
        )
    label_titles = header[: preamble.first_value_column]
    name_column = 0
    if options.index_column is not None:
        name_column = find_index_column(path, label_titles, options.index_column)
    return TableLayout(
        header,
        column_count,
        first_data_line=head[1][0],
        name_column=name_column,
        annotation_columns=[index for index in range(len(label_titles)) if index != name_column],
        value_columns=value_columns,
    )


def _select_layer_column(
    path: Path, layout: TableLayout, options: OpenOptions
) -> tuple[TableLayout, str, tuple[str, ...]]:
    """Return the layout, the layer and the other layers.

    If the value columns are different measures of a single sample, one of them is selected.
    """
    header = layout.header
    columns_by_title = {header[index]: index for index in layout.value_columns} if header else {}
    default_titles = list(_COUNT_TITLES)
    if "FPKM" in columns_by_title:  # StringTie reports no counts.
        default_titles.append("TPM")
    default_title = next((title for title in default_titles if title in columns_by_title), None)
    # If the samples are rows, a column such as NumReads is an ordinary feature.
    if default_title is None or options.samples == "rows":
        options.check_no_layer(path)
        return layout, "X", ()
    layer, other_layers = options.select_layer(path, columns_by_title, default_title)
    return replace(layout, value_columns=[columns_by_title[layer]]), layer, other_layers


def _get_row_names(rows: list[Row], layout: TableLayout) -> list[str]:
    column = layout.name_column
    if column is None:
        return []
    return [cells[column].strip() for _, cells in rows if column < len(cells)]


def _find_annotation_rows(names: Any) -> frozenset[str]:
    """Return the `names` of rows that describe genes, in a table whose other rows are samples."""
    roles = Role.GENE_PROPERTY, Role.DESCRIPTION
    matches = frozenset(
        names[index] for index, role in enumerate(classify_titles(names)) if role in roles
    )
    are_time_points = {name.lower() for name in matches} <= {"start", "end", "stop"}
    return frozenset() if are_time_points else matches


def _get_annotation_titles(layout: TableLayout) -> list[str]:
    header = layout.header or [""] * layout.column_count
    return [header[index] or format_default_title(index) for index in layout.annotation_columns]


def _is_single_sample(layout: TableLayout) -> bool:
    """Return whether there is one value column, and its title cannot be a sample's name."""
    title = layout.header[layout.value_columns[0]] if layout.header else ""
    return len(layout.value_columns) == 1 and title.lower() in ("", "count", "counts", "reads")


def _create_column_labels(
    path: Path, layout: TableLayout, preamble: Preamble | None, layer: str
) -> Labels:
    """Return the labels of the value columns. A single sample is named after its file."""
    if layer != "X" or _is_single_sample(layout):
        return create_single_sample_labels(path)
    annotations = {}
    if preamble:
        offset = preamble.first_value_column
        for key, cells in preamble.sample_annotations.items():
            if len(cells) == layout.column_count - offset:
                selected_cells = [cells[index - offset] for index in layout.value_columns]
                annotations[key] = parse_column(selected_cells, ".").values
    names = np.array(layout.header, STRING_DTYPE)[layout.value_columns] if layout.header else None
    return Labels(len(layout.value_columns), names, annotations)
