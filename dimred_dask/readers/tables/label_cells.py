"""Conversion of the label cells of a table to strings, without a Python object for each cell."""

from collections.abc import Iterable

import numpy as np

from ...kernels.text_fields import SPACE, pad_fields
from ...storage.labels import STRING_DTYPE
from ..field_decoding import decode_fields

_MAX_PADDED_LENGTH = 64
_MAX_ASCII = 0x7F
_LOWER_CASE_BIT = 0x20


class LabelCells:
    """The cells of one column of the UTF-8 `characters`, at `bounds`."""

    def __init__(self, characters: np.ndarray, bounds: np.ndarray) -> None:
        self._characters = characters
        self._bounds = bounds
        starts, stops = bounds
        self._lengths = stops - starts
        self._first_bytes = characters[starts]
        # A plain cell is short and needs no stripping, because its first and last bytes are visible
        # ASCII characters. Only the other cells are decoded to Python strings.
        has_plain_ends = _is_visible(self._first_bytes) & _is_visible(characters[stops - 1])
        self._is_plain = has_plain_ends & (self._lengths <= _MAX_PADDED_LENGTH)
        self._is_plain |= self._lengths == 0

    def decode(self) -> np.ndarray:
        """Return the cells without leading and trailing whitespace."""
        lengths = self._lengths * self._is_plain
        width = lengths.max(initial=1)
        padded = np.zeros((len(lengths), width), np.uint8)
        pad_fields(self._characters, self._bounds[0], lengths, padded)
        labels = padded.view(f"S{width}").ravel().astype(STRING_DTYPE)
        if not self._is_plain.all():
            cells = decode_fields(self._characters, self._bounds[:, ~self._is_plain])
            labels[~self._is_plain] = np.fromiter(map(str.strip, cells), STRING_DTYPE, len(cells))
        return labels

    def find_possible_matches(self, names: Iterable[str]) -> np.ndarray:
        """Return a mask that includes every cell that equals one of `names`, ignoring case."""
        is_possible = np.zeros((_MAX_PADDED_LENGTH + 1, 256), bool)  # By length and first byte.
        for name in map(str.encode, names):
            initial = slice(None) if not name else name[0] | _LOWER_CASE_BIT
            is_possible[min(len(name), _MAX_PADDED_LENGTH), initial] = True
        keys = 256 * self._lengths * self._is_plain + (self._first_bytes | _LOWER_CASE_BIT)
        return is_possible.ravel()[keys] | ~self._is_plain


def _is_visible(codes: np.ndarray) -> np.ndarray:
    return (codes > SPACE) & (codes < _MAX_ASCII)
