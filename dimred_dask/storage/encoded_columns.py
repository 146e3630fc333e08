"""Reading of any text `Column` as `EncodedText`, directly from its stored bytes where possible."""

from typing import Protocol, runtime_checkable

import numpy as np

from .encoded_text import EncodedText
from .labels import CategoryColumn, Column, PlainColumn, as_text


@runtime_checkable
class EncodedColumn(Protocol):
    """A text column that can be read without creating a Python object for each string."""

    def read_encoded(self, rows: slice) -> EncodedText | None:
        """Return the text of `rows`, or None if it can be read only by indexing."""


def read_encoded_text(column: Column, rows: slice) -> EncodedText:
    """Return ``column[rows]`` as text."""
    text = _read_directly(column, rows)
    return EncodedText.from_strings(as_text(column[rows])) if text is None else text


def _read_directly(column: Column, rows: slice) -> EncodedText | None:
    if isinstance(column, CategoryColumn):
        codes = column.read_codes(rows)
        if len(column.categories) > len(codes):
            return None  # Encoding all categories would take longer than encoding these rows.
        return EncodedText.from_strings(np.append(as_text(column.categories), ""))[codes]
    if isinstance(column, PlainColumn):
        text = _read_directly(column.values, rows)
        if text is None or column.missing is None:
            return text
        return text.clear_entries(column.missing[rows])
    return column.read_encoded(rows) if isinstance(column, EncodedColumn) else None
