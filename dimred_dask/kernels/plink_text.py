"""Kernels that parse the whitespace-separated genotypes of .ped, .raw and .traw files.

`bounds` delimits the genotypes of each line. Each kernel returns a status, and the line and the
column to which an error applies.
"""

import numpy as np

from .binary import get_data_pointer
from .jit import kernel
from .text_fields import DOT, SPACE, ZERO, hash_field, parse_dosage

VALID, WRONG_FIELD_COUNT, INVALID_VALUE, HALF_CALL = range(4)
_N, _A, _TWO = b"NA2"
# The key of an allele is its byte value if it is one character, and otherwise its hash.
_MISSING_KEYS = np.uint64(ZERO), np.uint64(DOT)


@kernel
def parse_additive(
    characters: np.ndarray, bounds: np.ndarray, out: np.ndarray
) -> tuple[int, int, int]:
    """Parse allele counts from 0 to 2 into `out`, with -1 for NA."""
    text = get_data_pointer(characters)
    for line in range(len(out)):
        offset = bounds[0, line]
        stop = bounds[1, line]
        for column in range(out.shape[1]):
            if offset >= stop:
                return WRONG_FIELD_COUNT, line, column
            while text[offset] <= SPACE:
                offset += 1
            if text[offset + 1] <= SPACE and ZERO <= text[offset] <= _TWO:
                out[line, column] = text[offset] - ZERO
                offset += 2
                continue
            if text[offset] == _N and text[offset + 1] == _A:
                value = -1.0
                offset += 2
            else:
                value, offset = parse_dosage(text, offset)
                if not 0 <= value <= 2:
                    return INVALID_VALUE, line, column
            if text[offset] > SPACE:
                return INVALID_VALUE, line, column
            out[line, column] = value
            offset += 1
        if offset < stop:
            return WRONG_FIELD_COUNT, line, out.shape[1]
    return VALID, 0, 0


@kernel
def parse_allele_pairs(
    characters: np.ndarray,
    bounds: np.ndarray,
    is_compound: bool,
    allele_keys: np.ndarray,
    new_alleles: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int, int]:
    """Count the second allele of each variant in `out`, with -1 for a missing call.

    Parameters
    ----------
    characters, bounds
        The lines of a .ped file.
    is_compound
        Whether each allele is one character, with no separator inside a pair.
    allele_keys
        The keys of each variant's two alleles in order of appearance, or 0, of shape
        (n_variants, 2). It carries over from one call to the next. A third allele is invalid.
    new_alleles
        Output of shape (2, n_variants, 2): the bounds of the alleles added to `allele_keys`.
    out
        Output of shape (n_lines, n_variants).
    """
    text = get_data_pointer(characters)
    for line in range(len(out)):
        offset = bounds[0, line]
        stop = bounds[1, line]
        for variant in range(out.shape[1]):
            count = 0
            missing_count = 0
            for _ in range(2):
                if offset >= stop:
                    return WRONG_FIELD_COUNT, line, variant
                while text[offset] <= SPACE:
                    offset += 1
                start = offset
                key = np.uint64(text[start])
                offset += 1
                if text[offset] > SPACE and not is_compound:
                    while text[offset] > SPACE:
                        offset += 1
                    key = hash_field(text, start, offset)
                is_second = key == allele_keys[variant, 1]
                if not (is_second | (key == allele_keys[variant, 0])):
                    if key in _MISSING_KEYS:
                        missing_count += 1
                    elif allele_keys[variant, 1]:
                        return INVALID_VALUE, line, variant
                    else:
                        is_second = allele_keys[variant, 0] != 0
                        allele_keys[variant, int(is_second)] = key
                        new_alleles[0, variant, int(is_second)] = start
                        new_alleles[1, variant, int(is_second)] = offset
                count += is_second
                offset += not is_compound
            if missing_count == 1:
                return HALF_CALL, line, variant
            out[line, variant] = -1 if missing_count else count
        if offset < stop:
            return WRONG_FIELD_COUNT, line, out.shape[1]
    return VALID, 0, 0
