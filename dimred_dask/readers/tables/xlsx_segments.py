"""Splitting of an .xlsx worksheet into segments that calamine can load in bounded memory.

calamine loads a worksheet as one dense array that spans all its cells. The rows are therefore
copied, unparsed, to a scratch workbook with a worksheet for each segment. The segments keep their
cell references, and share one table of strings.
"""

import re
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree
from zipfile import ZipFile

import numpy as np

from ...errors import InputError
from ...kernels.worksheets import compute_cell_area
from ...parser_threads import parse_in_threads

WORKBOOK_MEMBER = "xl/workbook.xml"
# Limits on the uncompressed sizes that the archive declares.
MAX_WORKSHEET_BYTES = 4_000_000_000
MAX_SHARED_BYTES = 64_000_000  # For each member that is held in memory, and for one row.
SEGMENT_BYTES = 1 << 20
_PEEK_BYTES = 1 << 16  # The size of a read if only the first rows may be needed.
# The limit on the rectangle that the cells of a segment span, which a stray cell can make large.
MAX_SEGMENT_AREA = 1 << 19

_RELATIONSHIPS_MEMBER = "xl/_rels/workbook.xml.rels"
_SHARED_MEMBERS = "xl/sharedstrings.xml", "xl/styles.xml"  # In lower case.
# The tags may have a namespace prefix. A pattern that starts with a literal is much faster.
_ROW_END = re.compile(rb"row>(?<=[/:]row>)")
_UP_TO_LAST_ROW_END = re.compile(rb".*[/:]row>", re.DOTALL)
_VALUE_END = re.compile(rb"[^>]</(?:\w+:)?v>|</(?:\w+:)?is>")
_REFERENCE = re.compile(rb' r="([A-Z]*\d+)"')
# The end of a formula whose result is absent or empty. With t="str", an empty one is empty text.
_FORMULA_WITHOUT_RESULT = re.compile(rb"</f>(<v ?/>|<v></v>)?</c>")
_FORMULA_END = b"</f>"
_FORMULA_WITH_ZERO = b"</f><v>0</v>"


class XlsxArchive:
    """The members of the workbook at `path`, which is open as `archive`."""

    def __init__(self, path: Path, archive: ZipFile) -> None:
        self._path = path
        self._archive = archive
        self._shared_members = [
            name for name in archive.namelist() if name.lower() in _SHARED_MEMBERS
        ]
        for member in WORKBOOK_MEMBER, _RELATIONSHIPS_MEMBER, *self._shared_members:
            self._check_size(member, MAX_SHARED_BYTES)
        self._workbook = ElementTree.fromstring(archive.read(WORKBOOK_MEMBER))
        relationships = ElementTree.fromstring(archive.read(_RELATIONSHIPS_MEMBER))
        # A target is relative to xl/, unless it starts with a slash.
        members_by_id = {
            element.attrib["Id"]: str(PurePosixPath("/xl", element.attrib["Target"]))[1:]
            for element in relationships
        }
        self._members: dict[str, str] = {}
        self.hidden_names: set[str] = set()
        for element in self._workbook.iterfind("{*}sheets/{*}sheet"):
            attributes = {key.rpartition("}")[2]: value for key, value in element.items()}
            self._members[attributes["name"]] = members_by_id[attributes["id"]]
            if attributes.get("state", "visible") != "visible":
                self.hidden_names.add(attributes["name"])

    @property
    def names(self) -> list[str]:
        """The names of all worksheets."""
        return list(self._members)

    def iter_value_counts(self, name: str) -> Iterator[int]:
        """Yield the number of cells with a value in each row of worksheet `name`."""
        for chunk in self._iter_chunks(name, _PEEK_BYTES):
            row_ends = (match.end() for match in _ROW_END.finditer(chunk))
            for start, stop in pairwise(chain([0], row_ends)):
                yield len(_VALUE_END.findall(chunk, start, stop))

    def write_segments(self, name: str, output_path: Path) -> None:
        """Write a workbook whose worksheets are the consecutive segments of worksheet `name`."""
        with ZipFile(output_path, "w") as output:
            segment_count = 0
            chunks = self._check_formulas(name, self._iter_chunks(name, SEGMENT_BYTES))
            parts = parse_in_threads(partial(self._split_by_area, name), chunks)
            for xml in chain.from_iterable(parts):
                # The first segment has the original opening tags, and the last the closing tags.
                opening_tags = b"<worksheet><sheetData>" if segment_count else b""
                closing_tags = b"</sheetData></worksheet>" if xml.endswith(b"row>") else b""
                segment = opening_tags + xml + closing_tags
                output.writestr(f"xl/worksheets/{segment_count}.xml", segment)
                segment_count += 1
            for member in self._shared_members:
                with self._archive.open(member) as source, output.open(member, "w") as target:
                    shutil.copyfileobj(source, target)
            date_system = "1" if self._is_flag_set("workbookPr", "date1904") else "0"
            _write_workbook_members(output, segment_count, date_system)

    def _is_flag_set(self, tag: str, attribute: str) -> bool:
        elements = self._workbook.iterfind(f"{{*}}{tag}")
        return any(element.get(attribute) in ("1", "true") for element in elements)

    def _check_size(self, member: str, max_bytes: int) -> None:
        declared_bytes = self._archive.getinfo(member).file_size  # zipfile stops at this size.
        if declared_bytes > max_bytes:
            raise InputError(
                f"{self._path} declares {declared_bytes:,} bytes for {member}, which is more than "
                f"the limit of {max_bytes:,}. Save the worksheet as CSV UTF-8."
            )

    def _iter_chunks(self, name: str, read_bytes: int) -> Iterator[bytes]:
        """Yield the XML of worksheet `name` in chunks. All but the last end with a row."""
        member = self._members[name]
        self._check_size(member, MAX_WORKSHEET_BYTES)
        remainder = b""
        with self._archive.open(member) as file:
            while content := file.read(min(max(read_bytes, len(remainder)), SEGMENT_BYTES)):
                remainder += content
                if match := _UP_TO_LAST_ROW_END.match(remainder):
                    yield match[0]
                    remainder = remainder[match.end() :]
                if len(remainder) > MAX_SHARED_BYTES:
                    raise InputError(
                        f"{self._path}: a row of worksheet '{name}' takes more than the limit of "
                        f"{MAX_SHARED_BYTES:,} bytes. Save the worksheet as CSV UTF-8."
                    )
        yield remainder

    def _split_by_area(self, name: str, xml: bytes) -> list[bytes]:
        """Return parts of `xml` that end with a row, and span at most `MAX_SEGMENT_AREA` cells."""
        if compute_cell_area(np.frombuffer(xml, np.uint8)) <= MAX_SEGMENT_AREA:
            return [xml]
        inner_ends = [match.end() for match in _ROW_END.finditer(xml, 0, len(xml) - 1)]
        if not inner_ends:
            raise InputError(
                f"{self._path}: the cell references in one row of worksheet '{name}' span more "
                f"than the limit of {MAX_SEGMENT_AREA:,} cells. Open the workbook in Excel or "
                "LibreOffice, and save it again."
            )
        middle = inner_ends[len(inner_ends) // 2]
        return self._split_by_area(name, xml[:middle]) + self._split_by_area(name, xml[middle:])

    def _check_formulas(self, name: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield `chunks`. Raise `InputError` if a program wrote formulas without computing them.

        openpyxl stores no result. XlsxWriter stores 0 for all, and requests a recalculation.
        """
        first_zero_cell = None
        could_be_placeholders = self._is_flag_set("calcPr", "fullCalcOnLoad")
        for chunk in chunks:
            # A search for one byte is much faster, and most numeric worksheets have no "f".
            formula_count = chunk.count(_FORMULA_END) if b"f" in chunk else 0
            for match in _FORMULA_WITHOUT_RESULT.finditer(chunk) if formula_count else ():
                cell = _find_enclosing_cell(chunk, match.start())
                if not match[1] or b't="str"' not in cell:
                    raise self._create_formula_error(name, cell)
            if formula_count and could_be_placeholders:
                could_be_placeholders = chunk.count(_FORMULA_WITH_ZERO) == formula_count
                cell = _find_enclosing_cell(chunk, chunk.index(_FORMULA_END))
                first_zero_cell = first_zero_cell or cell
            yield chunk
        if first_zero_cell and could_be_placeholders:
            raise self._create_formula_error(name, first_zero_cell)

    def _create_formula_error(self, name: str, cell: bytes) -> InputError:
        match = _REFERENCE.search(cell)
        location = f"cell {match[1].decode()}" if match else "a cell"
        return InputError(
            f"{self._path}, worksheet '{name}': {location} has a formula whose result was never "
            "computed. Recalculate the workbook in Excel or LibreOffice, and save it."
        )


def _find_enclosing_cell(xml: bytes, offset: int) -> bytes:
    """Return the XML from the start of the cell that contains `offset` up to `offset`."""
    return xml[xml.rfind(b"<c", 0, offset) : offset]


def _write_workbook_members(output: ZipFile, segment_count: int, date_system: str) -> None:
    """Write the members that list the worksheets of `output`."""
    schema = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    indices = range(segment_count)
    sheets = "".join(f'<sheet name="{index}" r:id="id{index}"/>' for index in indices)
    relationships = "".join(
        f'<Relationship Id="id{index}" Type="{schema}/worksheet" Target="worksheets/{index}.xml"/>'
        for index in indices
    )
    output.writestr(
        WORKBOOK_MEMBER,
        f'<workbook xmlns:r="{schema}"><workbookPr date1904="{date_system}"/>'
        f"<sheets>{sheets}</sheets></workbook>",
    )
    output.writestr(_RELATIONSHIPS_MEMBER, f"<Relationships>{relationships}</Relationships>")
    output.writestr(
        "_rels/.rels",
        f'<Relationships><Relationship Id="id" Type="{schema}/officeDocument" '
        f'Target="{WORKBOOK_MEMBER}"/></Relationships>',
    )
