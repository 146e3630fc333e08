"""Sample sheets with several rows for a sample, one for each lane or sequencing run."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

_RUN_TITLE = re.compile(
    r"(lane|run|unit|flow.?cell|fcid|tech(nical)?.?rep(licate)?|read.?group)"
    r"(.?(id|name|no|number|accession))?",
    re.IGNORECASE,
)
_READ_FILE = re.compile(r".*\.(fastq|fq|bam|cram|sra)(\.\w+)?", re.IGNORECASE)
_VALUE_SEPARATOR = ";"


class Conflict(NamedTuple):
    """Two rows that have the same key, and differ in the column `title`."""

    earlier_row: int
    later_row: int
    title: str


@dataclass(frozen=True)
class RepeatedKeys:
    """The `row_groups` of `columns` that have the same value in the key column `key`."""

    columns: Mapping[str, list[str]]
    key: str
    row_groups: list[list[int]]

    @classmethod
    def find(
        cls, columns: Mapping[str, list[str]], key: str, normalize: Callable[[str], str]
    ) -> RepeatedKeys:
        """Group the rows by their normalized `key`, and keep the groups of several rows."""
        rows_by_key = defaultdict(list)
        for row, cell in enumerate(columns[key]):
            if cell:
                rows_by_key[normalize(cell)].append(row)
        return cls(columns, key, [rows for rows in rows_by_key.values() if len(rows) > 1])

    def find_conflict(self) -> Conflict | None:
        """Return two rows of one sample that disagree, unless they describe different runs.

        Runs may differ in the columns that identify them, and in columns that differ within every
        sample, such as the number of reads. They may leave any column blank.
        """
        run_titles = self.find_run_titles()
        for title in self.columns:
            if title == self.key or title in run_titles:
                continue
            conflicts = []
            for rows in self.row_groups:
                rows_by_value = self._index_values(title, rows, skip_blank=bool(run_titles))
                if len(rows_by_value) > 1:
                    earlier_row, later_row, *_ = rows_by_value.values()
                    conflicts.append(Conflict(earlier_row, later_row, title))
            is_run_property = run_titles and 1 < len(conflicts) == len(self.row_groups)
            if conflicts and not is_run_property:
                return conflicts[0]
        return None

    def find_run_titles(self) -> list[str]:
        """Return the titles of the columns that identify a run, and differ within a sample."""
        return [
            title
            for title in self.find_varying_titles()
            if _RUN_TITLE.fullmatch(title)
            or all(map(_READ_FILE.fullmatch, filter(None, self.columns[title])))
        ]

    def find_varying_titles(self) -> list[str]:
        """Return the titles of the columns in which a sample has several values."""
        return [
            title
            for title in self.columns
            if title != self.key
            and any(len(self._index_values(title, rows)) > 1 for rows in self.row_groups)
        ]

    def merge_column(self, title: str) -> list[str]:
        """Return the column `title`, with the distinct values of a sample in each of its rows."""
        cells = list(self.columns[title])
        for rows in self.row_groups:
            merged_cell = _VALUE_SEPARATOR.join(self._index_values(title, rows))
            for row in rows:
                cells[row] = merged_cell
        return cells

    def _index_values(self, title: str, rows: list[int], skip_blank: bool = True) -> dict[str, int]:
        """Return the first of `rows` that has each value of the column `title`."""
        cells = self.columns[title]
        rows_by_value: dict[str, int] = {}
        for row in rows:
            if cells[row] or not skip_blank:
                rows_by_value.setdefault(cells[row], row)
        return rows_by_value
