"""A parser for the simple lines of a delimited table.

It splits cells as the `csv` module does, and rounds numbers as `float` does. A line that holds
anything else is rejected without an error, so that the caller can parse it or report it.

On batches of lines, it is faster than `pandas.read_csv`, which has a fixed cost for each column of
each batch.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from .binary import get_data_pointer
from .jit import kernel

_NEWLINE, _SPACE, _QUOTE, _PLUS, _MINUS, _ZERO, _NINE, _LOWER_E, _UPPER_E = b'\n "+-09eE'
_UPPER_N, _UPPER_A, _LOWER_A = b"NAa"
_MANTISSA_LIMIT = np.uint64(10**18)  # From this value, another digit could overflow 64 bits.
_MAX_EXACT_DIGITS = 15  # A float64 holds every integer of this length.
_MAX_EXACT_INTEGER = np.uint64(2**53)
_EXACT_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])
_GROUP_LENGTH = 3  # The digits between two thousands separators.
_VECTOR_BYTES = 16
_LONG_VECTOR_BYTES = 64
_MAX_EXPONENT = 64
_MAX_EXPONENT_DIGITS = 4
# The relative error of the sum in `_scale_mantissa` is below 2⁻⁷⁴.
_RELATIVE_ERROR_BOUND = 2.0**-73


def _split_high_low(value: Fraction) -> tuple[float, float]:
    """Return the leading 29 bits of `value` and the remainder.

    The product of the leading bits and a float32 is exact in float64.
    """
    mantissa, exponent = math.frexp(value)
    high = math.ldexp(round(mantissa * 2**29), exponent - 29)
    return high, float(value - Fraction(high))


_POWERS_OF_TEN = np.array(
    [_split_high_low(Fraction(10) ** n) for n in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)]
)


@kernel
def _scale_mantissa(mantissa: np.uint64, exponent: int) -> float:
    """Return the float nearest to `mantissa * 10**exponent`, or NaN if rounding is uncertain."""
    if mantissa <= _MAX_EXACT_INTEGER and abs(exponent) < len(_EXACT_POWERS_OF_TEN):
        # All operands are exact, and one of the powers is 1, so the result is rounded only once.
        product = np.int64(mantissa) * _EXACT_POWERS_OF_TEN[max(exponent, 0)]
        return product / _EXACT_POWERS_OF_TEN[max(-exponent, 0)]
    if exponent == 0:
        return float(mantissa)
    if abs(exponent) > _MAX_EXPONENT:
        return np.nan
    high = np.float64(np.float32(mantissa))
    low = np.float64(np.int64(mantissa - np.uint64(high)))
    power_high = _POWERS_OF_TEN[exponent + _MAX_EXPONENT, 0]
    power_low = _POWERS_OF_TEN[exponent + _MAX_EXPONENT, 1]
    product = high * power_high
    correction = high * power_low + low * (power_high + power_low)
    lower_bound = product + (correction - product * _RELATIVE_ERROR_BOUND)
    upper_bound = product + (correction + product * _RELATIVE_ERROR_BOUND)
    return lower_bound if lower_bound == upper_bound else np.nan


@kernel
def _parse_digits(text: Any, offset: int, value: np.uint64) -> tuple[np.uint64, int]:
    """Append the digits at `offset` to `value`, stopping before overflow; also return their end."""
    while _ZERO <= text[offset] <= _NINE and value < _MANTISSA_LIMIT:
        value = value * np.uint64(10) + np.uint64(text[offset] - _ZERO)
        offset += 1
    return value, offset


@kernel
def _parse_sign(character: int) -> tuple[int, int]:
    """Return the sign as 1 or -1, and the number of characters that it occupies."""
    return -1 if character == _MINUS else 1, int((character == _MINUS) | (character == _PLUS))


@kernel
def _find_cell_end(text: Any, offset: int, terminator: int) -> int:
    """Return the offset of the next `terminator` or newline."""
    while text[offset] != terminator and text[offset] != _NEWLINE:
        offset += 1
    return offset


@kernel
def _skip_vectors(
    text: Any, length: int, offset: int, separator: int, max_count: int, width: int
) -> tuple[int, int]:
    """Skip ranges of `width` bytes that have no quote or newline, and count their separators.

    Return the next offset and that count, which stays below `max_count`.
    """
    total_count = 0
    while offset + width <= length:  # The inner loop compiles to vector instructions.
        separator_count = stop_count = np.uint8(0)
        for index in range(width):
            character = text[offset + index]
            separator_count = np.uint8(separator_count + (character == np.uint8(separator)))
            stop_count = np.uint8(stop_count + ((character == _QUOTE) | (character == _NEWLINE)))
        if stop_count or total_count + separator_count >= max_count:
            break
        total_count += int(separator_count)
        offset += width
    return offset, total_count


@kernel
def _skip_cells(
    text: Any, length: int, offset: int, separator: int, max_count: int
) -> tuple[int, int]:
    """Skip up to `max_count` cells, stopping at one that has a quote or ends the line.

    Return the offset of the next cell and the number of skipped cells. `text` has `length` bytes.
    """
    end, cell_count = _skip_vectors(text, length, offset, separator, max_count, _LONG_VECTOR_BYTES)
    end, count = _skip_vectors(text, length, end, separator, max_count - cell_count, _VECTOR_BYTES)
    cell_count += count
    while cell_count < max_count and text[end] != _QUOTE and text[end] != _NEWLINE:
        cell_count += text[end] == separator
        end += 1
    while end > offset and text[end - 1] != separator:
        end -= 1
    return end, cell_count


@kernel
def _skip_missing_marker(text: Any, offset: int) -> int:
    """Return the end of NA or NaN at `offset`, or `offset` if neither is there."""
    if text[offset] != _UPPER_N:
        return offset
    if text[offset + 1] == _UPPER_A:
        return offset + 2
    return offset + 3 if text[offset + 1] == _LOWER_A and text[offset + 2] == _UPPER_N else offset


@kernel
def _parse_number(text: Any, offset: int, decimal_mark: int, group_mark: int) -> tuple[float, int]:
    """Return the number at `offset`, or NaN if it is rejected, and the offset of its end."""
    sign, sign_length = _parse_sign(text[offset])
    mantissa, end = _parse_digits(text, offset + sign_length, np.uint64(0))
    integer_digits = end - offset - sign_length
    if text[end] == group_mark:
        if not 0 < integer_digits <= _GROUP_LENGTH or text[offset + sign_length] == _ZERO:
            return np.nan, end
        while text[end] == group_mark:
            offset = end + 1
            mantissa, end = _parse_digits(text, offset, mantissa)
            if end - offset != _GROUP_LENGTH:
                return np.nan, end
    fraction_digits = 0
    exponent = 0
    if text[end] == decimal_mark:
        offset = end + 1
        mantissa, end = _parse_digits(text, offset, mantissa)
        fraction_digits = end - offset
    if text[end] == _LOWER_E or text[end] == _UPPER_E:
        exponent_sign, sign_length = _parse_sign(text[end + 1])
        offset = end + 1 + sign_length
        magnitude, end = _parse_digits(text, offset, np.uint64(0))
        if not 0 < end - offset <= _MAX_EXPONENT_DIGITS:
            return np.nan, end
        exponent = exponent_sign * int(np.int64(magnitude))
    if integer_digits + fraction_digits == 0:
        return np.nan, end
    return sign * _scale_mantissa(mantissa, exponent - fraction_digits), end


@kernel
def _parse_plain_cells(
    text: Any, offset: int, separator: int, decimal_mark: int, out: Any, start: int, stop: int
) -> tuple[int, int, bool]:
    """Parse cells that are empty or short unsigned decimals into `out`, from `start` to `stop`.

    Stop at any other cell, and at the last cell of a line. Return the offset of the next cell, the
    number of parsed cells, and whether any of them is a number.
    """
    has_number = False
    for index in range(start, stop):
        mantissa, end = _parse_digits(text, offset, np.uint64(0))
        if text[end] == separator and 0 < end - offset <= _MAX_EXACT_DIGITS:
            out[index] = np.int64(mantissa)
            has_number = True
        elif text[offset] == separator and separator != _SPACE:
            out[index] = np.nan
        elif text[end] == decimal_mark and decimal_mark != separator:
            fraction_start = end + 1
            mantissa, end = _parse_digits(text, fraction_start, mantissa)
            if text[end] != separator or not 0 < end - offset - 1 <= _MAX_EXACT_DIGITS:
                return offset, index - start, has_number
            out[index] = np.int64(mantissa) / _EXACT_POWERS_OF_TEN[end - fraction_start]
            has_number = True
        else:
            return offset, index - start, has_number
        offset = end + 1
    return offset, stop - start, has_number


@kernel
def scan_lines(
    characters: np.ndarray,
    line_starts: np.ndarray,
    separator: int,
    decimal_mark: int,
    group_mark: int,
    max_cell_length: int,
    value_indices: np.ndarray,
    label_indices: np.ndarray,
    values: np.ndarray,
    label_bounds: np.ndarray,
    is_parsed: np.ndarray,
) -> None:
    """Parse lines of UTF-8 text into `values` and `label_bounds`.

    An empty cell, NA and NaN are read as NaN. A line without any number is rejected.

    Parameters
    ----------
    characters
        The text as bytes. It must end with a newline, which terminates every loop.
    line_starts
        The offset of each line in `characters`.
    separator, decimal_mark, group_mark
        Character codes. `group_mark` separates thousands. Either mark may be -1 for none.
    max_cell_length
        A line with a longer quoted cell is rejected.
    value_indices, label_indices
        For each column of the table, its index in `values` or in `label_bounds`, or -1. The
        value columns must be numbered from left to right.
    values
        C-contiguous output of shape (n_lines, n_value_columns).
    label_bounds
        Output of shape (n_label_columns, 2, n_lines): the start and stop offset of each cell.
    is_parsed
        Output of shape (n_lines,), initially false. The other outputs are valid where it is true.
    """
    text = get_data_pointer(characters)
    column_count = len(value_indices)
    out = get_data_pointer(values)
    # The numbers of consecutive unused columns, and of value columns, that start at each column.
    unused_run_lengths = np.zeros(column_count + 1, np.int64)
    value_run_lengths = np.zeros(column_count + 1, np.int64)
    for column in range(column_count - 1, -1, -1):
        if value_indices[column] >= 0:
            value_run_lengths[column] = value_run_lengths[column + 1] + 1
        elif label_indices[column] < 0 and separator != _SPACE:
            unused_run_lengths[column] = unused_run_lengths[column + 1] + 1
    for line, offset in enumerate(line_starts):
        column = 0
        has_number = False
        expects_plain_cells = True
        while True:
            # The next two steps take less than half the time of the general case below. They skip
            # unquoted cells of unused columns, and parse the plain cells that most tables have.
            if column < column_count and unused_run_lengths[column]:
                offset, cell_count = _skip_cells(
                    text, len(characters), offset, separator, unused_run_lengths[column]
                )
                column += cell_count
            if expects_plain_cells and column < column_count and value_run_lengths[column]:
                start = line * values.shape[1] + value_indices[column]
                stop = start + value_run_lengths[column]
                offset, cell_count, has_plain_number = _parse_plain_cells(
                    text, offset, separator, decimal_mark, out, start, stop
                )
                has_number |= has_plain_number
                expects_plain_cells = cell_count == stop - start
                column += cell_count
            while text[offset] == _SPACE:
                offset += 1
            is_quoted = text[offset] == _QUOTE
            terminator = _QUOTE if is_quoted else separator
            offset += is_quoted
            start = offset
            if column < column_count and value_indices[column] >= 0:
                # In an unquoted cell, a comma that is also the separator ends the number.
                mark = -1 if decimal_mark == terminator else decimal_mark
                group = -1 if group_mark == terminator else group_mark
                value, offset = _parse_number(text, offset, mark, group)
                if np.isnan(value):  # Any other text fails the check for the separator below.
                    offset = _skip_missing_marker(text, start)
                else:
                    has_number = True
                values[line, value_indices[column]] = value
                while text[offset] == _SPACE and terminator != _SPACE:
                    offset += 1
            elif column < column_count:
                offset = _find_cell_end(text, offset, terminator)
                if label_indices[column] >= 0:
                    label_bounds[label_indices[column], 0, line] = start
                    label_bounds[label_indices[column], 1, line] = offset
            if is_quoted and (offset - start > max_cell_length or text[offset] != _QUOTE):
                break
            offset += is_quoted
            column += 1
            if text[offset] != separator:
                is_parsed[line] = has_number and text[offset] == _NEWLINE and column >= column_count
                break
            offset += 1
