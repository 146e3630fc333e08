"""A kernel that computes the area of the bounding box of the cells in a worksheet's XML."""

import numpy as np

from .jit import kernel

_OPEN, _CLOSE, _COLON, _SLASH, _SPACE, _EQUALS, _ZERO, _NINE = b"<>:/ =09"
_UPPER_A, _UPPER_Z, _LOWER_C, _LOWER_O, _LOWER_R, _LOWER_W = b"AZcorw"
_LOWER_CASE_BIT = 0x20
_LETTER_COUNT = 26
_MAX_POSITION = 1 << 30  # Limits a row or column number, so that the area cannot overflow.
_LOOKAHEAD = 4  # The length of "row" and the character after it.


@kernel
def _parse_reference(xml: np.ndarray, offset: int) -> tuple[int, int]:
    """Return the row and the column of the attribute r of the tag at `offset`, or 0 if absent."""
    row = column = 0
    while offset + 2 < len(xml) and xml[offset] != _CLOSE:
        is_name_end = xml[offset + 2] == _EQUALS or xml[offset + 2] <= _SPACE
        if xml[offset] <= _SPACE and xml[offset + 1] == _LOWER_R and is_name_end:
            break
        offset += 1
    else:
        return row, column
    for character in xml[offset + 2 :]:
        letter = character & ~_LOWER_CASE_BIT
        if _ZERO <= character <= _NINE:
            row = min(10 * row + character - _ZERO, _MAX_POSITION)
        elif row or character == _CLOSE:
            break
        elif _UPPER_A <= letter <= _UPPER_Z:
            column = min(_LETTER_COUNT * column + letter - _UPPER_A + 1, _MAX_POSITION)
    return row, column


@kernel
def _is_name_terminator(character: int) -> bool:
    return character <= _SPACE or character in (_CLOSE, _SLASH)


@kernel
def compute_cell_area(xml: np.ndarray) -> int:
    """Return an upper bound on the area of the cells in the bytes `xml`, measured from column A.

    A row or a cell without a reference follows the previous one. Tags may have a namespace prefix.
    """
    min_row = _MAX_POSITION
    max_row = max_column = row = column = name_start = 0
    for offset in range(len(xml) - _LOOKAHEAD):
        if xml[offset] == _OPEN:
            name_start = offset + 1 if xml[offset + 1] != _SLASH else 0
        elif xml[offset] == _COLON and name_start:
            name_start = offset + 1
        else:
            continue
        if not name_start:
            continue
        if xml[name_start] == _LOWER_C and _is_name_terminator(xml[name_start + 1]):
            cell_row, cell_column = _parse_reference(xml, name_start + 1)
            column = cell_column or column + 1
            min_row = min(min_row, cell_row or row)
            max_row = max(max_row, cell_row or row)
            max_column = max(max_column, column)
        elif (
            xml[name_start] == _LOWER_R
            and xml[name_start + 1] == _LOWER_O
            and xml[name_start + 2] == _LOWER_W
            and _is_name_terminator(xml[name_start + 3])
        ):
            row = _parse_reference(xml, name_start + 3)[0] or row + 1
            column = 0
    return max(max_row - min_row + 1, 0) * max_column
