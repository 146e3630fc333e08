"""Recognition of cells in an annotation column that spell the same date differently."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, timedelta
from itertools import combinations
from typing import NamedTuple

_MONTH_NAMES = (
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
)  # fmt: skip
_MONTHS_BY_NAME = {
    name[:length]: str(number)
    for number, name in enumerate(_MONTH_NAMES, 1)
    for length in (3, 4, len(name))
}
_MONTH_NAME = "|".join(_MONTHS_BY_NAME)
_YEAR = r"(?P<year>(?:19|20)?\d\d)"
_FULL_YEAR = r"(?P<year>(?:19|20)\d\d)"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH = r"(?P<month>\d\d?)"
_NAMED_MONTH = rf"(?P<month>{_MONTH_NAME})"
_SEPARATOR = r"[-/._, ]{1,2}"
# The spellings that have one interpretation, in lower case.
_UNAMBIGUOUS_PATTERNS = (
    rf"{_FULL_YEAR}{_SEPARATOR}(?P<month>\d\d?|{_MONTH_NAME}){_SEPARATOR}{_DAY}",
    rf"{_FULL_YEAR}(?P<month>\d\d)(?P<day>\d\d)",
    rf"{_DAY}(?:{_SEPARATOR})?{_NAMED_MONTH}(?:{_SEPARATOR})?{_YEAR}",
    rf"{_NAMED_MONTH}{_SEPARATOR}{_DAY}{_SEPARATOR}{_YEAR}",
    rf"{_DAY}\. ?{_MONTH}\. ?{_FULL_YEAR}",  # Locales that use points write the day first.
)
_PATTERNS_BY_ORDER = {
    "day first": rf"{_DAY}{_SEPARATOR}{_MONTH}{_SEPARATOR}{_YEAR}",
    "month first": rf"{_MONTH}{_SEPARATOR}{_DAY}{_SEPARATOR}{_YEAR}",
    "year first": rf"(?P<year>\d\d)-{_MONTH}-{_DAY}",
}
_MIDNIGHT = re.compile(r"[t ]0?0:00(:00(\.0+)?)?z?$")
# Excel shows a date cell without a date format as the number of days since its epoch.
_EXCEL_SERIAL = re.compile(r"[3-5]\d{4}")
_ALL_PATTERNS = *_UNAMBIGUOUS_PATTERNS, *_PATTERNS_BY_ORDER.values(), _EXCEL_SERIAL.pattern
# The union of all patterns, as a fast prefilter. Its groups are unnamed, because the names repeat.
_POSSIBLE_DATE = re.compile(
    re.sub(r"P<\w+>", ":", f"(?:{'|'.join(_ALL_PATTERNS)})(?:{_MIDNIGHT.pattern})?"), re.IGNORECASE
)
# Such a cell may be a code for a rack, a row and a column.
_POSSIBLE_CODE = re.compile(r"\d\d?([-._, ]+\d\d?){2}")
_EXCEL_EPOCH = date(1899, 12, 30)
_FIRST_SHORT_YEAR = 1969  # As in POSIX, two digits denote a year from 1969 to 2068.


class DateSpellings(NamedTuple):
    """The cells of a column that denote the same date, or that may do so."""

    replacements: dict[str, str]  # The preferred spelling for each other spelling of a date.
    ambiguous_pair: tuple[str, str] | None  # Whether these are equal depends on the field order.


def find_date_spellings(cells: list[str]) -> DateSpellings:
    """Compare the dates in `cells`. A cell such as 13/04/2024 shows the order of day and month."""
    counts = Counter(cells)
    candidates = filter(_POSSIBLE_DATE.fullmatch, counts)
    dates_by_cell = {cell: dates for cell in candidates if (dates := _parse_date(cell))}
    orders = [
        order
        for order in _PATTERNS_BY_ORDER
        if all(order in dates for dates in dates_by_cell.values())
    ]
    # The key of a cell lists its possible dates, as (order, date). If no order is valid for the
    # whole column, cells of different orders can be equal, so the key omits the order.
    cells_by_key = defaultdict(list)
    layout_counts = Counter[str]()
    for cell, dates in dates_by_cell.items():
        if not orders and _POSSIBLE_CODE.fullmatch(cell):
            continue
        layout_counts[_get_layout(cell)] += counts[cell]
        interpretations = [(order if orders else "", dates[order]) for order in orders or dates]
        cells_by_key[tuple(dict.fromkeys(interpretations))].append(cell)

    replacements: dict[str, str] = {}
    for spellings in cells_by_key.values():
        preferred_spelling = max(
            spellings, key=lambda cell: (layout_counts[_get_layout(cell)], counts[cell])
        )
        replacements |= {
            cell: preferred_spelling for cell in spellings if cell != preferred_spelling
        }

    cells_by_interpretation = defaultdict(list)
    for key, spellings in cells_by_key.items():
        for interpretation in key:
            cells_by_interpretation[interpretation].append(spellings[0])
    pairs = (pair for group in cells_by_interpretation.values() for pair in combinations(group, 2))
    return DateSpellings(replacements, min(pairs, default=None))


def _get_layout(cell: str) -> str:
    """Return `cell` with 0 for each digit and "a" for each word."""
    return re.sub(r"\d", "0", re.sub("[A-Za-z]+", "a", cell))


def _parse_date(cell: str) -> dict[str, date]:
    """Return the date of `cell` for each field order with which it is valid."""
    text = _MIDNIGHT.sub("", cell.lower())
    if _EXCEL_SERIAL.fullmatch(text):
        return dict.fromkeys(_PATTERNS_BY_ORDER, _EXCEL_EPOCH + timedelta(days=int(text)))
    dates = {
        order: _match_date(text, [*_UNAMBIGUOUS_PATTERNS, pattern])
        for order, pattern in _PATTERNS_BY_ORDER.items()
    }
    return {order: parsed_date for order, parsed_date in dates.items() if parsed_date}


def _match_date(text: str, patterns: Iterable[str]) -> date | None:
    """Return the date for the first of `patterns` with which `text` is valid, or None."""
    for pattern in patterns:
        if match := re.fullmatch(pattern, text):
            year = int(match["year"])
            if year < 100:
                year = _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100
            month = _MONTHS_BY_NAME.get(match["month"], match["month"])
            with suppress(ValueError):
                return date(year, int(month), int(match["day"]))
    return None
