"""The reader for Excel workbooks. calamine parses the cells, and they are read as a text table."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import batched, islice
from pathlib import Path
from threading import Lock
from typing import Any
from zipfile import ZipFile

from pydantic_core import to_json

from ...errors import InputError, format_suggestion, import_optional
from ...parser_threads import parse_in_threads
from ...storage.stored_array import translate_read_errors
from ...storage.temporary_arrays import ScratchDirectory
from ..file_formats import FileHead
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from .cells import Row, has_content, parse_rows
from .expression import parse_table
from .line_blocks import split_lines
from .numbers import pad_three_decimals
from .xlsx_segments import WORKBOOK_MEMBER, XlsxArchive

# calamine loads all worksheets of an .xls file at once, in several times the size of the file.
MAX_XLS_BYTES = 32_000_000
_COMPOUND_FILE_MAGIC = b"\xd0\xcf\x11\xe0"  # Starts .xls files and encrypted .xlsx files.
_SEPARATOR = "\t"
_BATCH_CELL_COUNT = 1 << 16  # The number of cells that are converted to text at once.
_BLANK_LINE_BATCH_LENGTH = 1 << 16


@dataclass(frozen=True)
class Worksheet:
    """A worksheet of the file at `path`, stored as the `segment_names` of a calamine `workbook`."""

    path: Path
    workbook: Any
    segment_names: list[str]
    # This reference prevents the removal of the scratch file of `workbook`.
    scratch_directory: ScratchDirectory | None = None

    def iter_blocks(self, decimal_mark: str | None) -> Generator[str]:
        """Yield tab-separated text with a line for each row, so line numbers equal row numbers.

        Without a `decimal_mark`, 1.234 is written as 1.2340, so that "." is detected as the mark.
        """
        line_count = 0
        for segment in self._iter_segments():
            if segment.start is None:
                continue
            first_row, first_column = segment.start
            for start in range(line_count, first_row, _BLANK_LINE_BATCH_LENGTH):
                yield "\n" * min(first_row - start, _BLANK_LINE_BATCH_LENGTH)
            line_count = max(first_row, line_count) + segment.height
            indent = _SEPARATOR * first_column
            rows = segment.to_python(preserve_errors=True)
            # The segment of an .xls file is a whole worksheet, so it is formatted in batches.
            for batch in batched(rows, max(1, _BATCH_CELL_COUNT // segment.width), strict=False):
                yield _format_rows(batch, indent, decimal_mark)

    def read_rows(self, decimal_mark: str) -> list[Row]:
        """Return the non-empty rows. A cell that is merged across rows is repeated in each."""
        rows = parse_rows(self.path, split_lines(self.iter_blocks(decimal_mark)), _SEPARATOR, 1)
        cells_by_number = dict(filter(has_content, rows))
        # The merged ranges are stored after the last row.
        with translate_read_errors(self.path):
            segment = self.workbook.get_sheet_by_name(
                self.segment_names[-1], load_merged_cells=True
            )
        for (first_row, column), (last_row, _) in segment.merged_cell_ranges:
            merged_cell = cells_by_number.get(first_row + 1, [])[column : column + 1]
            for row_number in cells_by_number.keys() & range(first_row + 2, last_row + 2):
                cells_by_number[row_number][column : column + 1] = merged_cell or [""]
        return list(cells_by_number.items())

    def _iter_segments(self) -> Iterator[Any]:
        """Yield the segments. calamine releases the GIL, so it loads them ahead of their use."""
        lock = Lock()  # A calamine workbook loads one worksheet at a time.

        def load_segment(name: str) -> Any:
            with lock, translate_read_errors(self.path):
                return self.workbook.get_sheet_by_name(name, load_merged_cells=False)

        return parse_in_threads(load_segment, self.segment_names)


def _format_rows(rows: Sequence[list[Any]], indent: str, decimal_mark: str | None) -> str:
    """Return a line for each of `rows`, in which all cells but the numbers are quoted."""
    # pydantic writes the shortest round-trip decimals in an eighth of the time that `repr` takes.
    # Its output becomes a template, with a placeholder for each other cell.
    numbers = [[cell if type(cell) is float else None for cell in row] for row in rows]
    template = f"\n{indent}{to_json(numbers).decode()[2:-2]}\n".replace("],[", f"\n{indent}")
    template = template.replace(",", _SEPARATOR).replace("null", "%s")
    template = template.replace(".0\t", "\t").replace(".0\n", "\n")  # Excel has no integer type.
    if decimal_mark is None:
        template = pad_three_decimals(template)
    texts = [_quote_cell(cell) for row in rows for cell in row if type(cell) is not float]
    return template[1:].replace(".", decimal_mark or ".") % tuple(texts)


def _quote_cell(cell: object) -> str:
    text = str(cell)
    if '"' in text or not text.isprintable():
        text = " ".join(text.splitlines()).replace('"', '""')
    return f'"{text}"' if text else ""


def is_workbook(head: FileHead) -> bool:
    """Return whether a file is an Excel workbook: .xlsx, .xlsm or the older binary .xls."""
    return WORKBOOK_MEMBER in head.zip_members or head.content.startswith(_COMPOUND_FILE_MAGIC)


class Workbook:
    """An open workbook. `resources` closes its files.

    Attributes
    ----------
    names
        The names of the worksheets that hold a table.
    default_names
        The visible ones among `names`, or all if none is visible.
    """

    def __init__(self, path: Path, scratch: Path | None, resources: ExitStack) -> None:
        self._calamine = import_optional("python_calamine", "excel", path)
        self._path = path
        self._scratch = scratch
        self._resources = resources
        self._archive: XlsxArchive | None = None
        with translate_read_errors(path), path.open("rb") as file:
            if file.read(len(_COMPOUND_FILE_MAGIC)) == _COMPOUND_FILE_MAGIC:
                self._xls_workbook = self._load_xls()
                visible = self._calamine.SheetVisibleEnum.Visible
                sheets = self._xls_workbook.sheets_metadata
                names = [sheet.name for sheet in sheets]
                hidden_names = {sheet.name for sheet in sheets if sheet.visible != visible}
            else:
                self._archive = XlsxArchive(path, resources.enter_context(ZipFile(path)))
                names, hidden_names = self._archive.names, self._archive.hidden_names
            self.names = list(filter(self._is_table, names))
        if not self.names:
            raise InputError(f"{path} has no worksheet with at least two rows and two columns.")
        self.default_names = [name for name in self.names if name not in hidden_names] or self.names

    def select_name(self, requested_name: str | None, option: str) -> str:
        """Return `requested_name`, which `option` sets, or else the only one of `default_names`."""
        if requested_name is None and len(self.default_names) > 1:
            raise InputError(
                f"{self._path} has several worksheets: {', '.join(self.default_names)}. Select one "
                f"with {option}."
            )
        if requested_name is not None and requested_name not in self.names:
            raise InputError(
                f"{option}: {self._path} has no worksheet '{requested_name}' with a table. "
                f"{format_suggestion(requested_name, self.names)}"
            )
        return requested_name or self.default_names[0]

    def load_worksheet(self, name: str) -> Worksheet:
        """Return the worksheet `name`, which is valid while the workbook is open."""
        if self._archive is None:
            return Worksheet(self._path, self._xls_workbook, [name])
        directory = ScratchDirectory(self._scratch)
        segments_path = directory.path / "segments.xlsx"
        with translate_read_errors(self._path):
            self._archive.write_segments(name, segments_path)
            workbook = self._resources.enter_context(self._calamine.load_workbook(segments_path))
        return Worksheet(self._path, workbook, workbook.sheet_names, directory)

    def _load_xls(self) -> Any:
        if self._path.stat().st_size > MAX_XLS_BYTES:
            raise InputError(
                f"{self._path} is larger than the limit of {MAX_XLS_BYTES:,} bytes for an .xls or "
                "encrypted workbook. Save it as .xlsx, without a password."
            )
        try:
            with self._path.open("rb") as file:  # For a path, calamine would trust the suffix.
                return self._resources.enter_context(self._calamine.load_workbook(file))
        except self._calamine.CalamineError as error:
            raise InputError(
                f"{self._path} cannot be read as an .xls workbook: {error}. If it has a password, "
                "save it without one."
            ) from None

    def _is_table(self, name: str) -> bool:
        """Return whether worksheet `name` has at least two rows with two or more values each."""
        if self._archive:
            value_counts = self._archive.iter_value_counts(name)
        else:
            worksheet = self._xls_workbook.get_sheet_by_name(name, load_merged_cells=False)
            value_counts = (len(row) - row.count("") for row in worksheet.to_python())
        table_row_counts = (count for count in value_counts if count > 1)
        return len(list(islice(table_row_counts, 2))) == 2


def open_workbook(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Parse the table in a worksheet. If there are several, `options.layer` selects one."""
    with ExitStack() as resources:
        workbook = Workbook(path, options.scratch, resources)
        # If there is no worksheet to select, the layer may name a column, as for a text table.
        is_layer_a_worksheet = options.layer in workbook.names or len(workbook.default_names) > 1
        requested_name = options.layer if is_layer_a_worksheet else None
        name = workbook.select_name(requested_name, "--layer (layer=)")
        worksheet = workbook.load_worksheet(name)
        table_options = replace(
            options, separator=_SEPARATOR, layer=None if is_layer_a_worksheet else options.layer
        )
        data = parse_table(
            path,
            table_options,
            lambda parse_options: closing(worksheet.iter_blocks(parse_options.decimal)),
            is_worksheet=True,
        )
    details = {"Worksheet": name, **data.details}
    return replace(data, layer=requested_name or data.layer, details=details)


def read_worksheet_rows(
    path: Path, requested_name: str | None, decimal: str | None, scratch: Path | None
) -> list[Row]:
    """Return the non-empty rows of the worksheet that holds a sample sheet."""
    with ExitStack() as resources:
        workbook = Workbook(path, scratch, resources)
        name = workbook.select_name(requested_name, "--sample-worksheet (sample_worksheet=)")
        return workbook.load_worksheet(name).read_rows("," if decimal == "," else ".")
