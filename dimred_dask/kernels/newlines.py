"""A kernel that finds the line breaks of a text, several times faster than NumPy's comparison."""

from typing import Any

import numpy as np
from numba import types

from .jit import kernel
from .text_fields import NEWLINE

# The function of the C library, with addresses as integers.
_memchr: Any = types.ExternalFunction("memchr", types.intp(types.intp, types.intc, types.intp))


@kernel
def find_newlines(text: np.ndarray) -> np.ndarray:
    """Return the offset of each newline in the contiguous bytes `text`."""
    address = np.intp(text.ctypes.data)
    offsets: list[Any] = []
    start = 0
    while True:
        match_address = _memchr(address + start, np.intc(NEWLINE), len(text) - start)
        if match_address == 0:
            return np.array(offsets)
        offsets.append(match_address - address)
        start = offsets[-1] + 1
