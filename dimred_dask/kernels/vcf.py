"""Kernels that parse the sample columns of VCF records, and decode the calls of BCF records.

A call is the number of non-REF alleles, or one of the negative codes below. `bounds` delimits all
sample columns of each record.
"""

from typing import Any

import numpy as np

from .binary import get_data_pointer
from .bits import count_ones, count_trailing_zeros
from .byte_masks import MASK_LENGTH, match_bytes
from .jit import kernel
from .text_fields import DOT, NINE, SPACE, TAB, ZERO, parse_dosage

MISSING, MALFORMED, POLYPLOID, UNKNOWN_ALLELE = -1, -2, -3, -4
_COLON, _COMMA, _SLASH, _BAR = b":,/|"
_N, _A = tuple(b"nN"), tuple(b"aA")  # The letters of NaN.
_SIMPLE_COLUMN_LENGTH = 4  # "0/1" and a tab.
_MAX_ALLELE_INDEX = 1 << 30  # Larger indices saturate, so that they cannot overflow.


@kernel
def _count_non_reference(first: int, second: int, allele_count: int) -> int:
    """Return the call for two allele indices, of which a missing one is negative."""
    call = MISSING if min(first, second) < 0 else (first > 0) + (second > 0)
    return UNKNOWN_ALLELE if max(first, second) >= allele_count else call


@kernel
def _is_allele_separator(character: int) -> bool:
    return (character == _SLASH) | (character == _BAR)


@kernel
def _parse_simple_calls(columns: np.ndarray, allele_count: int, out: np.ndarray) -> bool:
    """Parse `columns`, and return whether each is only a valid call of two one-digit alleles.

    The loop has no branch and only 8-bit values, so it is vectorized.
    """
    digit_count = np.uint8(min(allele_count, 10))
    is_valid = True
    for sample in range(len(out)):
        first = columns[4 * sample]
        separator = columns[4 * sample + 1]
        second = columns[4 * sample + 2]
        is_valid &= _is_allele_separator(separator)
        is_valid &= (np.uint8(first - ZERO) < digit_count) | (first == DOT)
        is_valid &= (np.uint8(second - ZERO) < digit_count) | (second == DOT)
        is_valid &= columns[4 * sample + 3] <= SPACE
        call = np.int8(np.int8(first != ZERO) + np.int8(second != ZERO))
        out[sample] = np.int8(MISSING) if (first == DOT) | (second == DOT) else call
    return is_valid


@kernel
def _find_columns(text: Any, start: int, stop: int, column_starts: np.ndarray) -> bool:
    """Find the columns from `start` to `stop`, and return whether `column_starts` has their count.

    The offset of each column is written to `column_starts`.
    """
    column_starts[0] = start
    column_count = 1
    for offset in range(start, stop, MASK_LENGTH):
        tabs = np.uint64(0)
        if offset + MASK_LENGTH <= stop:
            tabs = match_bytes(text, offset, TAB, TAB)
        else:
            for index in range(stop - offset):
                tabs |= np.uint64(text[offset + index] == TAB) << np.uint64(index)
        if column_count + count_ones(tabs) > len(column_starts):
            return False
        while tabs:
            column_starts[column_count] = offset + count_trailing_zeros(tabs) + 1
            column_count += 1
            tabs &= tabs - np.uint64(1)
    return column_count == len(column_starts)


@kernel
def _is_field_end(character: int) -> bool:
    return character == _COLON or character <= SPACE


@kernel
def _skip_fields(text: Any, offset: int, field_count: int) -> int:
    """Return the offset after `field_count` fields of a sample column, or that of its end."""
    while field_count and text[offset] >= SPACE:  # A string field may contain spaces.
        field_count -= text[offset] == _COLON
        offset += 1
    return offset


@kernel
def _parse_call(text: Any, offset: int, allele_count: int) -> tuple[int, int]:
    """Return the call in the GT field at `offset`, and its ploidy."""
    if _is_field_end(text[offset]):
        return MISSING, 0
    offset += _is_allele_separator(text[offset])  # Since VCF 4.4, the first allele can be phased.
    first = allele = ploidy = 0
    while True:
        start = offset
        allele = -1 if text[offset] == DOT else 0
        offset += allele < 0
        while ZERO <= text[offset] <= NINE and allele >= 0:
            allele = min(10 * allele + text[offset] - ZERO, _MAX_ALLELE_INDEX)
            offset += 1
        if offset == start:
            return MALFORMED, 0
        first = first if ploidy else allele
        ploidy += 1
        if not _is_allele_separator(text[offset]):
            break
        offset += 1
    if not _is_field_end(text[offset]):
        return MALFORMED, 0
    return POLYPLOID if ploidy > 2 else _count_non_reference(first, allele, allele_count), ploidy


@kernel
def parse_calls(
    text: np.ndarray,
    bounds: np.ndarray,
    field_indices: np.ndarray,
    allele_counts: np.ndarray,
    calls: np.ndarray,
    is_haploid: np.ndarray,
) -> int:
    """Parse the GT field, which has the index `field_indices` in each record, or -1 if absent.

    `is_haploid` must be initially false. Return the index of the first record that has a wrong
    number of columns, or -1.
    """
    pointer = get_data_pointer(text)
    sample_count = calls.shape[1]
    column_starts = np.empty(sample_count, np.int64)
    for record in range(len(calls)):
        start = bounds[0, record]
        stop = bounds[1, record]
        field_index = field_indices[record]
        allele_count = allele_counts[record]
        if (
            field_index == 0
            and stop + 1 - start == _SIMPLE_COLUMN_LENGTH * sample_count
            and _parse_simple_calls(text[start : stop + 1], allele_count, calls[record])
        ):
            continue
        if not _find_columns(pointer, start, stop, column_starts):
            return record
        for sample in range(sample_count):
            call = MISSING
            if field_index >= 0:
                offset = _skip_fields(pointer, column_starts[sample], field_index)
                call, ploidy = _parse_call(pointer, offset, allele_count)
                is_haploid[record, sample] = ploidy == 1
            calls[record, sample] = call
    return -1


@kernel
def _parse_dosage_value(text: Any, offset: int) -> tuple[float, int]:
    """Return one value of a DS field, or NaN if it is "." or NaN, and the offset of its end."""
    if text[offset] == DOT and not ZERO <= text[offset + 1] <= NINE:
        return np.nan, offset + 1
    if text[offset] in _N and text[offset + 1] in _A and text[offset + 2] in _N:
        return np.nan, offset + 3
    return parse_dosage(text, offset)


@kernel
def parse_dosages(
    text: np.ndarray, bounds: np.ndarray, field_indices: np.ndarray, dosages: np.ndarray
) -> None:
    """Write the sum of the values of each DS field to `dosages`, which must be initially NaN.

    The sum is NaN if the first value is missing, and infinite for a malformed field. `parse_calls`
    must have accepted the records.
    """
    pointer = get_data_pointer(text)
    column_starts = np.empty(dosages.shape[1], np.int64)
    for record in range(len(dosages)):
        start = bounds[0, record]
        if field_indices[record] < 0:
            continue
        _find_columns(pointer, start, bounds[1, record], column_starts)
        for sample in range(dosages.shape[1]):
            offset = _skip_fields(pointer, column_starts[sample], field_indices[record])
            if _is_field_end(text[offset]):
                continue
            total, offset = _parse_dosage_value(pointer, offset)
            while text[offset] == _COMMA:
                dosage, offset = _parse_dosage_value(pointer, offset + 1)
                total += 0 if np.isnan(dosage) else dosage
            dosages[record, sample] = total if _is_field_end(text[offset]) else np.inf


@kernel
def _decode_diploid_calls(alleles: np.ndarray, allele_count: int, calls: np.ndarray) -> bool:
    """Decode two values of `alleles` per sample, and return False if any value is padding.

    The loop has no branch, so it is vectorized.
    """
    is_diploid = True
    for sample in range(len(calls)):
        first = alleles[2 * sample]
        second = alleles[2 * sample + 1]
        is_diploid &= (first | second) >= 0
        calls[sample] = _count_non_reference((first >> 1) - 1, (second >> 1) - 1, allele_count)
    return is_diploid


@kernel
def decode_calls(
    alleles: np.ndarray,
    max_ploidies: np.ndarray,
    allele_counts: np.ndarray,
    calls: np.ndarray,
    is_haploid: np.ndarray,
) -> None:
    """Decode the concatenated GT values of BCF records. `is_haploid` must be initially false.

    Record i has `max_ploidies[i]` values per sample, which is 0 if it has no GT field. A value is
    2 * (allele index + 1) + phase bit, or negative as padding after a shorter call.
    """
    stop = 0
    for record in range(len(calls)):
        max_ploidy = max_ploidies[record]
        allele_count = allele_counts[record]
        start, stop = stop, stop + max_ploidy * calls.shape[1]
        values = alleles[start:stop]
        if max_ploidy == 2 and _decode_diploid_calls(values, allele_count, calls[record]):
            continue
        for sample in range(calls.shape[1]):
            first = last = -1
            ploidy = 0
            for index in range(sample * max_ploidy, (sample + 1) * max_ploidy):
                if values[index] >= 0:
                    last = (values[index] >> 1) - 1
                    first = first if ploidy else last
                    ploidy += 1
            call = _count_non_reference(first, last, allele_count)
            calls[record, sample] = POLYPLOID if ploidy > 2 else call
            # A call that consists only of padding is "." in a VCF, which is a missing haploid call.
            is_haploid[record, sample] = ploidy <= 1 <= max_ploidy
