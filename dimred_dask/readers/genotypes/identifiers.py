"""Variant identifiers as UTF-8 bytes, which need no Python object for each variant."""

from dataclasses import dataclass

import numpy as np
from numcodecs import VLenUTF8

from ...kernels import text_fields
from ...storage.encoded_text import EncodedText
from ...storage.labels import CategoryColumn, as_text
from ...storage.vlen_utf8 import join_entries
from ..field_decoding import decode_fields

_MAX_INTEGER_LENGTH = len(str(np.iinfo(np.int64).min))


@dataclass(frozen=True)
class IdentifierColumn:
    """A `Column` that decodes `text` only if it is indexed."""

    text: EncodedText

    @classmethod
    def from_fields(cls, text: np.ndarray, bounds: np.ndarray) -> IdentifierColumn:
        """Copy the fields of `text` at `bounds`."""
        lengths = bounds[1] - bounds[0]
        stops = np.cumsum(lengths + 1)
        joined = np.empty(stops[-1:].sum(), np.uint8)
        text_fields.join_fields(text, bounds, joined)
        data = joined.tobytes()
        if data.isascii():
            return cls(EncodedText(data, stops - lengths - 1, lengths))
        return cls(EncodedText.from_strings(decode_fields(text, bounds)))  # Escapes invalid UTF-8.

    def read_encoded(self, rows: slice) -> EncodedText:
        return self.text[rows]

    def __getitem__(self, rows: slice) -> np.ndarray:
        text = self.read_encoded(rows)
        return as_text(VLenUTF8().decode(join_entries([text.to_entries()], len(text), len(text))))


def find_missing_identifiers(identifiers: EncodedText) -> np.ndarray:
    """Return a mask of the `identifiers` that are empty or "."."""
    is_missing = identifiers.lengths == 0
    short_indices = np.flatnonzero(identifiers.lengths == 1)
    characters = np.frombuffer(identifiers.data, np.uint8)[identifiers.starts[short_indices]]
    is_missing[short_indices] = characters == text_fields.DOT
    return is_missing


def encode_loci(
    chromosome: CategoryColumn, position: np.ndarray, ref: CategoryColumn, alt: CategoryColumn
) -> IdentifierColumn:
    """Return chromosome:position:ref:alt for each variant."""
    digits = np.zeros(len(position) * _MAX_INTEGER_LENGTH, np.uint8)
    bounds = np.empty((2, len(position)), np.int64)
    text_fields.format_integers(position.astype(np.int64), digits, bounds)
    encoded_positions = EncodedText(digits.tobytes(), bounds[0], bounds[1] - bounds[0])
    sites = _format_values(chromosome, "{}:").append_suffixes(encoded_positions)
    alleles = _format_values(ref, ":{}").append_suffixes(_format_values(alt, ":{}"))
    return IdentifierColumn(sites.append_suffixes(alleles))


def _format_values(column: CategoryColumn, template: str) -> EncodedText:
    """Return each value of `column` in `template`. Each category is formatted once."""
    categories = list(map(template.format, [*column.categories.tolist(), ""]))
    return EncodedText.from_strings(np.array(categories, object))[column.read_codes(slice(None))]
