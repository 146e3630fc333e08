"""Kernels that locate and convert the fields of text files, which are arrays of bytes.

The `bounds` of a column have the shape (2, n_fields): the start and the stop offset of each field.
Text must end with a newline, which terminates every loop. The functions that convert one field take
the text as a pointer.
"""

from typing import Any

import numpy as np

from .binary import get_data_pointer
from .bits import count_trailing_zeros
from .byte_masks import MASK_LENGTH, match_bytes
from .jit import kernel

TAB, NEWLINE, SPACE, PLUS, MINUS, DOT, ZERO, NINE = b"\t\n +-.09"
NOT_AN_INTEGER = np.iinfo(np.int64).min
_MAX_INTEGER_DIGITS = 18
_EXPONENT_MARKS = tuple(b"eE")
_FNV_OFFSET = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)


@kernel
def find_lines(text: np.ndarray, newline_offsets: np.ndarray, bounds: np.ndarray) -> None:
    """Write the bounds of each line, without leading and trailing whitespace, to `bounds`."""
    start = 0
    for line in range(len(newline_offsets)):
        stop = newline_offsets[line]
        while start < stop and text[start] <= SPACE:
            start += 1
        while start < stop and text[stop - 1] <= SPACE:
            stop -= 1
        bounds[0, line] = start
        bounds[1, line] = stop
        start = newline_offsets[line] + 1


@kernel
def _find_separator(text: Any, offset: int, text_length: int, max_separator: int) -> int:
    """Return the offset of the next byte that is at most `max_separator`, which a newline is."""
    while offset + MASK_LENGTH <= text_length:
        separators = match_bytes(text, offset, 0, max_separator)
        if separators:
            return offset + count_trailing_zeros(separators)
        offset += MASK_LENGTH
    while text[offset] > max_separator:
        offset += 1
    return offset


@kernel
def split_fields(
    text: np.ndarray, lines: np.ndarray, is_tab_separated: bool, bounds: np.ndarray
) -> int:
    """Write the bounds of the leading fields to `bounds`, of shape (n_columns, 2, n_lines).

    Return the index of the first line that has too few fields, or -1.
    """
    # A field ends at any byte <= `max_separator`. Only a tab-separated field can hold a space.
    max_separator = SPACE - 1 if is_tab_separated else SPACE
    pointer = get_data_pointer(text)
    for line in range(lines.shape[1]):
        offset = lines[0, line]
        line_stop = lines[1, line]
        for column in range(len(bounds)):
            while offset < line_stop and text[offset] <= SPACE and not is_tab_separated:
                offset += 1
            if offset >= line_stop:
                return line
            bounds[column, 0, line] = offset
            offset = min(_find_separator(pointer, offset, len(text), max_separator), line_stop)
            bounds[column, 1, line] = offset
            offset += 1
    return -1


@kernel
def join_fields(text: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
    """Copy the fields to `out`, each followed by a newline. A newline in a field is replaced."""
    length = 0
    for index in range(bounds.shape[1]):
        for offset in range(bounds[0, index], bounds[1, index]):
            out[length] = SPACE if text[offset] == NEWLINE else text[offset]
            length += 1
        out[length] = NEWLINE
        length += 1


@kernel
def pad_fields(text: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> None:
    """Copy each field to the start of its row of `out`."""
    for index in range(len(out)):
        for offset in range(np.uint64(lengths[index])):
            out[index, offset] = text[np.uint64(starts[index]) + offset]


@kernel
def hash_field(text: Any, start: int, stop: int) -> np.uint64:
    """Return the 64-bit FNV-1a hash of a field."""
    value = _FNV_OFFSET
    for offset in range(start, stop):
        value = (value ^ np.uint64(text[offset])) * _FNV_PRIME
    return value


@kernel
def factorize_fields(
    text: np.ndarray, bounds: np.ndarray, slots: np.ndarray, codes: np.ndarray, out: np.ndarray
) -> int:
    """Assign a code to each distinct hash of the fields, and return the number of codes.

    The code of each field is written to `codes`, and the bounds of the first field with each code
    to `out`. `slots` is an open-addressing table that holds only -1, and whose length is a power of
    two above the number of fields.
    """
    pointer = get_data_pointer(text)
    hashes = np.empty(len(codes), np.uint64)
    mask = len(slots) - 1
    distinct_count = 0
    for index in range(len(codes)):
        field_hash = hash_field(pointer, bounds[0, index], bounds[1, index])
        slot = np.int64(field_hash) & mask
        while slots[slot] >= 0 and hashes[slots[slot]] != field_hash:
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            slots[slot] = distinct_count
            hashes[distinct_count] = field_hash
            out[0, distinct_count] = bounds[0, index]
            out[1, distinct_count] = bounds[1, index]
            distinct_count += 1
        codes[index] = slots[slot]
    return distinct_count


@kernel
def parse_integers(text: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
    """Parse each field into `out`, as `NOT_AN_INTEGER` unless it consists only of digits."""
    for index in range(len(out)):
        start = bounds[0, index]
        stop = bounds[1, index]
        is_valid = 0 < stop - start <= _MAX_INTEGER_DIGITS
        value = 0
        for offset in range(start, stop):
            is_valid &= ZERO <= text[offset] <= NINE
            value = 10 * value + text[offset] - ZERO
        out[index] = value if is_valid else NOT_AN_INTEGER


@kernel
def format_integers(values: np.ndarray, out: np.ndarray, bounds: np.ndarray) -> None:
    """Write `values` as decimal text to the end of `out`, and the bounds of each to `bounds`."""
    offset = len(out)
    for index in range(len(values)):
        bounds[1, index] = offset
        magnitude = np.uint64(abs(values[index]))
        while magnitude or offset == bounds[1, index]:
            offset -= 1
            out[offset] = np.uint64(ZERO) + magnitude % np.uint64(10)
            magnitude //= np.uint64(10)
        if values[index] < 0:
            offset -= 1
            out[offset] = MINUS
        bounds[0, index] = offset


@kernel
def parse_dosage(text: Any, offset: int) -> tuple[float, int]:
    """Return the number at `offset`, or infinity if there is none, and the offset of its end.

    The last bits are not rounded correctly, which does not affect a 16-bit dosage.
    """
    sign = -1.0 if text[offset] == MINUS else 1.0
    offset += text[offset] in (PLUS, MINUS)
    mantissa = 0.0
    divisor = 1.0
    start = offset
    while ZERO <= text[offset] <= NINE:
        mantissa = 10 * mantissa + (text[offset] - ZERO)
        offset += 1
    if text[offset] == DOT:
        offset += 1
        start += 1
        while ZERO <= text[offset] <= NINE:
            mantissa = 10 * mantissa + (text[offset] - ZERO)
            divisor *= 10
            offset += 1
    if offset == start:
        return np.inf, offset
    if text[offset] in _EXPONENT_MARKS:
        exponent_sign = -1.0 if text[offset + 1] == MINUS else 1.0
        offset += 2 if text[offset + 1] in (PLUS, MINUS) else 1
        exponent = 0.0
        while ZERO <= text[offset] <= NINE:
            exponent = 10 * exponent + (text[offset] - ZERO)
            offset += 1
        mantissa *= 10.0 ** (exponent_sign * exponent)
    value = sign * mantissa / divisor
    return np.inf if np.isnan(value) else value, offset
