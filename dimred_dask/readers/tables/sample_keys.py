"""Inference of the key column of a sample sheet, which holds the sample names."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ...errors import InputError, format_suggestion
from ...storage.labels import Column
from ..file_names import get_short_name
from .cells import MISSING_VALUE_STRINGS, NUMBER_PATTERN
from .column_titles import is_row_number_title, is_row_numbers
from .proteomics import extract_sample_name
from .row_lookup import RowMatches, match_rows
from .sequencing_runs import Conflict, RepeatedKeys

UNTITLED_FIRST_COLUMN = "column1"
_SAMPLE_TITLE = re.compile(r"#?(sample|cell|barcode)s?[ _.-]?(id|name|label)?s?", re.IGNORECASE)
_SAMPLE_NUMBER_TITLE = re.compile(r"sample[ _.-]?(no\.?|nr|num|number|#)", re.IGNORECASE)
_IDENTIFIER_TITLE = re.compile(
    r"i?id|name|(subject|patient|individual|participant|donor|animal|mouse|specimen|library)"
    r"[ _.-]?(id|name)?",
    re.IGNORECASE,
)
_TEXT_IDENTIFIER_TITLE = re.compile(r"(run|file)[ _.-]?(id|name|s)?|label", re.IGNORECASE)
# Names are normalized only up to this count. That takes about 10 µs a name, and only the names of
# bulk samples, which are few, get rewritten by other tools.
_MAX_NORMALIZED_COUNT = 100_000
# Numeric sample names with at least this many digits are unlikely to all match by chance.
_MIN_CODE_LENGTH = 4
# A small number, which programs write as 0.00001, 1e-5, 1e-05 or 1E-05. R may prefix it with X.
_SMALL_NUMBER = re.compile(r"X?(0\.0000\d{1,17}|\d(\.\d+)?[eE]-\d\d?)")
_REMEDY = "Set the key column with --sample-key (sample_key=)"


def normalize_name(name: str) -> str:
    """Return a key that ignores directories, suffixes, case, and renaming by R and Excel."""
    if number_match := _SMALL_NUMBER.fullmatch(name):
        name = repr(float(number_match[1]))
    short_name = get_short_name(Path(extract_sample_name(name) or name)) if name else ""
    plain = re.sub(r"[\W_]+", ".", unicodedata.normalize("NFC", short_name).lower())
    return re.sub(r"^x?0*(?=\d)", "", plain)


@dataclass(frozen=True)
class Join:
    """The row of the sheet that matches each sample, with the column `title` as the key."""

    title: str
    matches: RowMatches
    normalize: Callable[[str], str] = str

    @property
    def match_count(self) -> int:
        return len(self.matches.indices)


@dataclass(frozen=True)
class KeyFinder:
    """Finds the key among the `columns` of the sheet at `path`, or validates `requested_key`."""

    path: object
    line_numbers: list[int]
    columns: Mapping[str, list[str]]
    requested_key: str | None = None

    def __post_init__(self) -> None:
        if self.requested_key is not None and self.requested_key not in self.columns:
            raise InputError(
                f"--sample-key (sample_key=): {self.path} has no column '{self.requested_key}'. "
                f"{format_suggestion(self.requested_key, self.columns)}"
            )

    def count_matching_names(self, names: np.ndarray) -> int:
        """Return how many of `names` the sheet has, as evidence that they are the samples."""
        counts = [
            join.match_count
            for join in self._compute_joins(names, len(names))
            # A numeric column must match most of `names`, because small numbers also occur by
            # chance among the row numbers or Entrez IDs of a gene list.
            if self._is_eligible(join)
            and (join.title not in self._numeric_titles or 2 * join.match_count > len(names))
        ]
        return max(counts, default=0)

    def choose_join(
        self, input_name: str, name_columns: list[Column], sample_count: int, has_names: bool
    ) -> Join:
        """Return the best join on any of `name_columns`. Raise `InputError` if it is ambiguous."""
        joins = [
            join for names in name_columns for join in self._compute_joins(names, sample_count)
        ]
        eligible = [join for join in joins if self._is_eligible(join, has_names)]
        if not eligible:
            raise self._make_no_key_error(input_name, str(name_columns[0][:1][0]), joins)
        max_match_count = max(join.match_count for join in eligible)
        best = max(
            (join for join in eligible if join.match_count == max_match_count),
            key=lambda join: (self._find_conflict(join) is None, _rank_title(join.title)),
        )
        conflict = self._find_conflict(best)
        if conflict is not None:
            earlier, later, title = conflict
            raise InputError(
                f"{self.path}, lines {self.line_numbers[earlier]} and {self.line_numbers[later]} "
                f"both describe '{self.columns[best.title][later]}' (column '{best.title}'), and "
                f"differ in '{title}'. Keep one row per sample, or set another --sample-key "
                "(sample_key=)."
            )
        for other in eligible:
            if other.title != best.title and self._is_competing_key(other, best):
                raise InputError(
                    f"{self.path}: the columns '{best.title}' and '{other.title}' both name "
                    f"samples of {input_name} ({best.match_count:,} and {other.match_count:,} of "
                    f"{sample_count:,}), but assign them different rows. {_REMEDY}."
                )
        return best

    @cached_property
    def _numeric_titles(self) -> set[str]:
        return {title for title, cells in self.columns.items() if _is_numeric(cells)}

    def _compute_joins(self, names: Column, size: int) -> list[Join]:
        """Return a join for each column that has any of `names`, exactly or else normalized."""
        titles = list(self.columns) if self.requested_key is None else [self.requested_key]
        joins = self._match(titles, names, size, str)
        row_count = len(self.line_numbers)
        complete = [join for join in joins if join.match_count >= min(size, row_count)]
        # If an eligible column matches completely, check only columns with a key-like title.
        if any(map(self._is_eligible, complete)):
            titles = list(filter(_rank_title, titles))
        titles = [title for title in titles if all(join.title != title for join in complete)]
        if (
            titles
            and max(size, row_count) <= _MAX_NORMALIZED_COUNT
            and _are_distinct_when_normalized(names)
        ):
            exact_counts = {join.title: join.match_count for join in joins}
            improved_joins = {
                join.title: join
                for join in self._match(titles, names, size, normalize_name)
                if join.match_count > exact_counts[join.title]
            }
            joins = [improved_joins.get(join.title, join) for join in joins]
        return [join for join in joins if join.match_count]

    def _match(
        self, titles: list[str], names: Column, size: int, normalize: Callable[[str], str]
    ) -> list[Join]:
        lookups = []
        for title in titles:
            rows_by_cell = {cell: row for row, cell in enumerate(self.columns[title]) if cell}
            lookups.append({normalize(cell): row for cell, row in rows_by_cell.items()})
        matches = match_rows(names, size, lookups, None if normalize is str else normalize)
        return [Join(*pair, normalize) for pair in zip(titles, matches, strict=True)]

    def _is_eligible(self, join: Join, has_names: bool = True) -> bool:
        """Return whether `join` may be the key. A numeric column can match by accident."""
        if self.requested_key is not None or join.title not in self._numeric_titles:
            return True
        cells = self.columns[join.title]
        sample_count = join.matches.size
        key_count = len(set(cells) - {""})
        # Unnamed samples are numbered from 0, so a key numbered from 1 matches all but one of them
        # by accident. They therefore require a one-to-one match.
        required_count = min(sample_count, key_count) if has_names else max(sample_count, key_count)
        if join.match_count < required_count:
            is_small = all(cell.isdecimal() and int(cell) <= len(cells) for cell in cells)
            if is_small or not has_names:
                return False
        if _SAMPLE_TITLE.fullmatch(join.title):
            return True
        is_untitled = join.title == UNTITLED_FIRST_COLUMN
        if is_row_number_title(join.title) and not is_untitled:
            return False
        if join.match_count == sample_count and min(map(len, cells)) >= _MIN_CODE_LENGTH:
            return True
        # A column of groups, such as the cell line or the donor, cannot be the intended key.
        other_titles = [
            title
            for title, other_cells in self.columns.items()
            if title != join.title and 2 * len(set(other_cells)) > key_count
        ]
        if any(map(_SAMPLE_TITLE.fullmatch, other_titles)):
            return False
        has_row_numbers = is_row_numbers(sorted(cells, key=lambda cell: (len(cell), cell)))
        has_text_key = any(
            _IDENTIFIER_TITLE.fullmatch(title) and title not in self._numeric_titles
            for title in other_titles
        )
        if _IDENTIFIER_TITLE.fullmatch(join.title) or _SAMPLE_NUMBER_TITLE.fullmatch(join.title):
            return not (has_row_numbers and has_text_key)
        return (
            join.title == next(iter(self.columns))
            and 2 * join.match_count > sample_count
            and not _could_be_ranks(cells)
            and not any(map(_rank_title, other_titles))
        )

    def _find_conflict(self, join: Join) -> Conflict | None:
        return RepeatedKeys.find(self.columns, join.title, join.normalize).find_conflict()

    def _is_competing_key(self, other: Join, best: Join) -> bool:
        """Return whether `other` is also a plausible key, and assigns different rows than `best`.

        A column that refers to only a few samples, such as their parents or controls, is not.
        """
        positions = np.searchsorted(best.matches.indices, other.matches.indices)
        positions = positions.clip(max=best.match_count - 1)
        is_same = (best.matches.indices[positions] == other.matches.indices) & (
            best.matches.rows[positions] == other.matches.rows
        )
        if is_same.all():
            return False
        if _rank_title(other.title) > _rank_title(best.title):
            return True
        return 2 * other.match_count > best.match_count and self._find_conflict(other) is None

    def _make_no_key_error(self, input_name: str, example: str, joins: list[Join]) -> InputError:
        subject = (
            "No column" if self.requested_key is None else f"No cell in '{self.requested_key}'"
        )
        message = (
            f"{subject} of {self.path} names the samples of {input_name}, such as '{example}'. "
            f"Its columns are {', '.join(self.columns)}."
        )
        if joins:
            title = max(joins, key=lambda join: join.match_count).title
            message += f" The numbers in '{title}' match, but possibly by coincidence."
        return InputError(f"{message} {_REMEDY}, or correct the names.")


def _rank_title(title: str) -> int:
    """Return 2 for a title like sample_id, 1 for one like id or file, and otherwise 0."""
    if _SAMPLE_TITLE.fullmatch(title):
        return 2
    return int(bool(_IDENTIFIER_TITLE.fullmatch(title) or _TEXT_IDENTIFIER_TITLE.fullmatch(title)))


def _is_numeric(cells: list[str]) -> bool:
    """Return whether most `cells` are numbers, allowing for some text such as n.d. or blank."""
    present = [cell for cell in cells if cell.lower() not in MISSING_VALUE_STRINGS]
    return 2 * sum(map(bool, map(NUMBER_PATTERN.fullmatch, present))) > len(present)


def _could_be_ranks(cells: list[str]) -> bool:
    """Return whether `cells` could be row numbers or a run order, even with rows removed."""
    present = [cell for cell in cells if cell.lower() not in MISSING_VALUE_STRINGS]
    return all(map(str.isdecimal, present)) and min(map(int, present)) <= len(cells)


def _are_distinct_when_normalized(names: Column) -> bool:
    """Return whether distinct `names` remain distinct under `normalize_name`."""
    distinct = set(map(str, names[:].tolist()))
    return len(set(map(normalize_name, distinct))) == len(distinct)
