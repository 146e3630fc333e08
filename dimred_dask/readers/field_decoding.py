"""Conversion of the fields of a text, which is an array of bytes, to strings."""

import numpy as np

from ..kernels import text_fields


def decode_text(data: bytes) -> str:
    """Decode UTF-8, and escape any other byte, because PLINK accepts labels in any encoding."""
    return data.decode(errors="backslashreplace")


def decode_fields(text: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the fields of `text` at `bounds` as an array of Python strings."""
    joined = np.empty((bounds[1] - bounds[0] + 1).sum(), np.uint8)
    text_fields.join_fields(text, np.ascontiguousarray(bounds), joined)
    return np.fromiter(decode_text(joined.tobytes()).split("\n"), object, bounds.shape[1])
