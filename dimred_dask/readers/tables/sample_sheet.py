"""The reader for sample sheets: tables of annotations with one row per sample."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, check_exists
from ...storage.downloads import ensure_local_copy
from ...storage.fingerprints import Fingerprinter
from ...storage.labels import STRING_DTYPE, Column, Labels, convert_series
from ...storage.locations import Location
from ...storage.text_files import open_text_file, read_lines
from ..concatenation import FILE_ANNOTATION
from ..file_formats import FileHead
from ..labeled_matrix import LabeledMatrix
from ..stacked_labels import list_name_columns
from ..unsupported_formats import check_supported_format
from .annotation_values import parse_column
from .cells import Row, get_trimmed_length, skip_rows_above_header, split_rows
from .dates import find_date_spellings
from .layout import format_default_title
from .numbers import NumberFormat, find_decimal_marks
from .row_lookup import IndexedColumn, RowMatches
from .sample_keys import Join, KeyFinder
from .sequencing_runs import RepeatedKeys
from .workbooks import is_workbook, read_worksheet_rows

_EXAMPLE_COUNT = 5
_FRAME_NAME = "sample_sheet"  # The name of a DataFrame in messages.
_DATA_SECTION_TITLE = re.compile(r"\[(BCLConvert_)?Data\]")  # In Illumina's sample sheets.


@dataclass(frozen=True)
class SampleSheet:
    """The cells of a sample sheet as text, by column title."""

    name: str  # The path, or a description of a DataFrame.
    line_numbers: list[int]
    columns: dict[str, list[str]]
    separator: str | None  # None for a workbook or a DataFrame.
    fingerprinter: Fingerprinter
    key_finder: KeyFinder
    specified_format: NumberFormat | None = None  # Resolves numbers such as 1,234.
    # The columns of a DataFrame whose type is not inferred from their text.
    typed_columns: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def read(
        cls,
        path: Location,
        scratch: Path | None = None,
        sample_key: str | None = None,
        worksheet: str | None = None,
        decimal: str | None = None,
    ) -> SampleSheet:
        """Read the text file or workbook at `path`. If it is a URL, it is downloaded to `scratch`.

        `decimal` is the decimal mark of columns in which it is ambiguous.
        """
        check_exists(path, require_file=True, description="The sample sheet")
        fingerprinter = Fingerprinter.from_locations(path).with_current_fingerprint()
        local_path = ensure_local_copy(path, scratch)
        head = FileHead.read(local_path)
        if is_workbook(head):
            separator, rows = None, read_worksheet_rows(local_path, worksheet, decimal, scratch)
        else:
            check_supported_format(head)
            _check_no_worksheet(path, worksheet)
            with open_text_file(local_path) as file:
                separator, row_iterator = split_rows(local_path, read_lines(path, file))
                rows = list(row_iterator)
        table = skip_rows_above_header(_select_data_section(rows))
        if len(table) < 2:
            raise InputError(f"{path} needs a header, and a row for each sample below it.")
        (_, header), *body = table
        columns = _collect_columns(path, header, body)
        if sample_key is not None and sample_key not in columns:
            sample_key = sample_key.lstrip("#")  # A leading "#" is also stripped from the titles.
        line_numbers = [line_number for line_number, _ in body]
        if worksheet or decimal:
            fingerprinter = fingerprinter.with_context(worksheet, decimal)
        return cls(
            str(path),
            line_numbers,
            columns,
            separator,
            fingerprinter,
            KeyFinder(path, line_numbers, columns, sample_key),
            None if decimal is None else NumberFormat.from_option(decimal),
        )

    @classmethod
    def from_frame(
        cls, frame: Any, sample_key: str | None = None, worksheet: str | None = None
    ) -> SampleSheet:
        """Return the sheet of a DataFrame, whose index is a column unless it is the default one."""
        _check_no_worksheet(_FRAME_NAME, worksheet)
        if len(frame) == 0:
            raise InputError(f"{_FRAME_NAME} needs a row for each sample, but is empty.")
        series = [frame.iloc[:, index] for index in range(frame.shape[1])]
        titles = list(map(str, frame.columns))
        for level in reversed(range(frame.index.nlevels)):
            index = frame.index.get_level_values(level)
            # Unnamed integers are row numbers, which remain after sorting or filtering.
            is_default = index.name is None and index.dtype.kind in "iu"
            title = format_default_title(level) if index.name is None else str(index.name)
            if title not in titles and (not is_default or title == sample_key):
                series.insert(0, index.to_series())
                titles.insert(0, title)
        _check_distinct_titles(_FRAME_NAME, titles)
        columns = dict(zip(titles, map(_format_series, series), strict=True))
        typed_columns = {
            title: convert_series(column)[:]
            for title, column in zip(titles, series, strict=True)
            if column.dtype != object
        }
        line_numbers = list(range(1, len(frame) + 1))
        key_finder = KeyFinder(_FRAME_NAME, line_numbers, columns, sample_key)
        return cls(
            _FRAME_NAME,
            line_numbers,
            columns,
            None,
            Fingerprinter(),
            key_finder,
            None,
            typed_columns,
        )

    def annotate(self, data: LabeledMatrix) -> LabeledMatrix:
        """Return `data` with the sheet's columns, joined on the sample names or file names."""
        samples = data.samples
        name_columns = list_name_columns(samples)
        if FILE_ANNOTATION in samples.annotations:
            name_columns.append(samples.annotations[FILE_ANNOTATION])
        has_names = samples.identifiers is not None
        join = self.key_finder.choose_join(data.name, name_columns, samples.size, has_names)
        # Rows that describe no sample must not affect the type of a column.
        used_rows, positions = np.unique(join.matches.rows, return_inverse=True)
        matches = RowMatches(samples.size, join.matches.indices, positions)
        annotations: dict[str, Column] = dict(samples.annotations)
        notes = [*data.notes, *self._describe_unmatched(samples, join)]
        sheet = self._merge_runs(join, notes)
        for title in self.columns:
            if title != join.title:
                values = sheet._parse_column(
                    title, used_rows, join.match_count < samples.size, notes
                )
                if values.dtype == STRING_DTYPE:
                    values = self._unify_dates(title, values, notes)
                column = IndexedColumn(values, matches)
                annotations[title] = column[:] if samples.size <= len(self.line_numbers) else column
        if self.fingerprinter.locations:
            fingerprinter = Fingerprinter.combine([data.fingerprinter, self.fingerprinter])
        else:
            fingerprinter = data.fingerprinter.with_context(self.columns)
        return replace(
            data,
            samples=replace(samples, annotations=annotations),
            notes=tuple(notes),
            details={**data.details, "Sample key": f"column '{join.title}' of {self.name}"},
            fingerprinter=fingerprinter.with_context(join.title),
        )

    def _merge_runs(self, join: Join, notes: list[str]) -> SampleSheet:
        """Merge the rows of each sample's sequencing runs, and append warnings to `notes`.

        In the returned sheet, all rows of one sample have the same, merged values.
        """
        repeated_keys = RepeatedKeys.find(self.columns, join.title, join.normalize)
        run_titles = repeated_keys.find_run_titles()
        if not run_titles:
            return self
        other_titles = [
            title for title in repeated_keys.find_varying_titles() if title not in run_titles
        ]
        if other_titles:
            notes.append(
                f"{self.name}: the column(s) {', '.join(other_titles)} differ between the runs of "
                "each sample, so their values are joined as text."
            )
        columns = {title: repeated_keys.merge_column(title) for title in self.columns}
        typed_columns = {
            title: values
            for title, values in self.typed_columns.items()
            if columns[title] == self.columns[title]
        }
        return replace(self, columns=columns, typed_columns=typed_columns)

    def _parse_column(
        self, title: str, rows: np.ndarray, append_missing: bool, notes: list[str]
    ) -> np.ndarray:
        """Return the values of `rows` in column `title`, and append any warnings to `notes`."""
        if title in self.typed_columns:
            values = self.typed_columns[title][rows]
            missing_value = "" if values.dtype == STRING_DTYPE else np.nan
            return np.append(values, missing_value) if append_missing else values
        cells = [self.columns[title][row] for row in rows.tolist()]
        decimal_mark = "." if self.separator == "," else ","
        parsed = parse_column(
            [*cells, ""] if append_missing else cells, decimal_mark, self.specified_format
        )
        # Locales that separate cells with ";" use "." as the thousands separator.
        if self.separator == ";" and not self.specified_format and parsed.values.dtype.kind == "f":
            marked_cells = [cell for cell in cells if "." in cell]
            if marked_cells and all(len(find_decimal_marks(cell)) > 1 for cell in marked_cells):
                notes.append(
                    f"{self.name}, column '{title}': in '{marked_cells[0]}', the '.' is read as a "
                    "decimal mark. If it separates thousands, set --decimal (decimal=) to ','."
                )
        outcomes = {
            "is read as a missing value": parsed.replaced_indices,
            "is not a plain number, so the column is read as text": parsed.non_numeric_indices,
        }
        for outcome, indices in outcomes.items():
            if indices:
                first = indices[0]
                others = f" (as are {len(indices) - 1:,} more cells)" if len(indices) > 1 else ""
                is_ambiguous = "," in cells[first] and len(find_decimal_marks(cells[first])) > 1
                remedy = " Set the decimal mark with --decimal (decimal=)." if is_ambiguous else ""
                notes.append(
                    f"{self.name}, line {self.line_numbers[rows[first]]}, column '{title}': "
                    f"'{cells[first]}' {outcome}{others}.{remedy}"
                )
        return parsed.values

    def _unify_dates(self, title: str, values: np.ndarray, notes: list[str]) -> np.ndarray:
        """Return `values` with one spelling for each date, and append any warnings to `notes`."""
        cells = values.tolist()
        replacements, ambiguous_pair = find_date_spellings(cells)
        if ambiguous_pair:
            first, second = ambiguous_pair
            notes.append(
                f"{self.name}, column '{title}': '{first}' and '{second}' may be the same date, "
                "depending on the order of day and month. They are read as different values. "
                "Write all dates as YYYY-MM-DD."
            )
        if not replacements:
            return values
        spelling, replacement = next(iter(replacements.items()))
        others = f" ({len(replacements):,} spellings are replaced)" if len(replacements) > 1 else ""
        notes.append(
            f"{self.name}, column '{title}': '{spelling}' is read as '{replacement}', which is the "
            f"same date{others}."
        )
        return np.array([replacements.get(cell, cell) for cell in cells], STRING_DTYPE)

    def _describe_unmatched(self, samples: Labels, join: Join) -> list[str]:
        notes = []
        if join.match_count < samples.size:
            batches = zip(
                samples.iter_batches(samples.coordinate),
                samples.iter_batches(join.matches),
                strict=True,
            )
            unmatched = (str(name) for names, rows in batches for name in names[rows < 0])
            examples = _format_examples(list(islice(unmatched, _EXAMPLE_COUNT + 1)))
            unmatched_count = samples.size - join.match_count
            notes.append(f"{unmatched_count:,} sample(s) are not in {self.name}: {examples}")
        keys = self.columns[join.title]
        used_keys = {keys[row] for row in np.unique(join.matches.rows).tolist()}
        unused = [key for key in dict.fromkeys(keys) if key and key not in used_keys]
        if unused:
            notes.append(
                f"{len(unused):,} name(s) in {self.name} are not among the samples: "
                f"{_format_examples(unused)}"
            )
        return notes


def _check_no_worksheet(name: object, worksheet: str | None) -> None:
    if worksheet is not None:
        raise InputError(
            f"{name} is not a workbook, so --sample-worksheet (sample_worksheet=) does not apply."
        )


def _check_distinct_titles(name: object, titles: list[str]) -> None:
    for title, count in Counter(titles).items():
        if count > 1:
            raise InputError(f"{name} has several columns named '{title}'. Rename them.")


def _normalize_cell(cell: str) -> str:
    """Return `cell` stripped, and in one Unicode form so that equal-looking labels are equal."""
    return unicodedata.normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " ").strip()


def _format_series(series: Any) -> list[str]:
    """Return the cells of a pandas Series as they would appear in a text file."""
    return [
        "" if is_missing else str(value).removesuffix(".0" if isinstance(value, float) else "")
        for value, is_missing in zip(series.tolist(), series.isna().tolist(), strict=True)
    ]


def _select_data_section(rows: list[Row]) -> list[Row]:
    """Return the section of samples if `rows` are an Illumina sample sheet, or else all `rows`."""
    for index, (_, cells) in enumerate(rows):
        if _DATA_SECTION_TITLE.fullmatch(cells[0].strip()):
            return list(takewhile(lambda row: not row[1][0].startswith("["), rows[index + 1 :]))
    return rows


def _collect_columns(path: Location, header: list[str], body: list[Row]) -> dict[str, list[str]]:
    """Return the stripped cells of `body` by title, without empty untitled columns."""
    has_extra_cell = all(len(cells) == len(header) + 1 for _, cells in body)
    if has_extra_cell and any(cells[-1].strip() for _, cells in body):
        header = ["", *header]  # R omits the title of the row names.
    titles = [
        title.strip().lstrip("#") or format_default_title(index)
        for index, title in enumerate(header)
    ]
    _check_distinct_titles(path, titles)
    for line_number, cells in body:
        if get_trimmed_length(cells) > len(titles):
            raise InputError(
                f"{path}, line {line_number} has {len(cells)} cells for {len(titles)} columns."
            )
    padded_rows = ([*map(_normalize_cell, cells), *[""] * len(titles)] for _, cells in body)
    columns = zip(titles, header, zip(*padded_rows, strict=False), strict=False)
    return {
        title: list(cells) for title, raw_title, cells in columns if raw_title.strip() or any(cells)
    }


def _format_examples(names: list[str]) -> str:
    examples = ", ".join(names[:_EXAMPLE_COUNT])
    return f"{examples}, …" if len(names) > _EXAMPLE_COUNT else examples
