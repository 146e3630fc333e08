"""Kernels for genotype calls in PLINK's 2-bit encoding: four per byte, low bits first.

Rows are padded with `NONE` to a multiple of `ROW_BYTES`, so that they consist of whole words.
"""

import numpy as np

from .bits import CALLS_PER_WORD, count_ones, count_trailing_zeros, store_code_values
from .jit import kernel

TWO, MISSING, ONE, NONE = range(4)  # The codes, named by the count of the counted allele.
ALLELE_COUNTS_BY_CODE = np.array([2, -1, 1, 0], np.int8)  # A missing call is −1.
ROW_BYTES = 16
LOW_BITS = np.uint64(0x5555555555555555)


def allocate_packed(row_count: int, column_count: int) -> np.ndarray:
    """Return a packed matrix of the given shape in which every call is `NONE`."""
    return np.full((row_count, -(-column_count // (4 * ROW_BYTES)) * ROW_BYTES), 0xFF, np.uint8)


@kernel
def pack_codes(codes: np.ndarray, out: np.ndarray, first_byte: int) -> None:
    """Pack `codes`, which has one code per byte, into the rows of `out` from `first_byte`."""
    full_byte_count, remainder = divmod(codes.shape[1], 4)
    for i in range(len(codes)):
        row = codes[i]
        target = out[i, first_byte:]
        for p in range(full_byte_count):
            target[p] = row[4 * p] | row[4 * p + 1] << 2 | row[4 * p + 2] << 4 | row[4 * p + 3] << 6
        if remainder:
            last_byte = 0xFF << 2 * remainder
            for slot in range(remainder):
                last_byte |= row[4 * full_byte_count + slot] << 2 * slot
            target[full_byte_count] = last_byte


def pack_mask(mask: np.ndarray) -> np.ndarray:
    """Return a packed row in which both bits are set for the calls where `mask` is true."""
    complement = allocate_packed(1, len(mask))
    pack_codes(np.where(mask, 0, 3).astype(np.uint8)[None], complement, 0)
    return ~complement[0]


@kernel
def encode_allele_counts(allele_counts: np.ndarray) -> np.ndarray:
    """Return the code of each allele count. A negative count is a missing call."""
    out = np.empty(allele_counts.shape, np.uint8)
    for i in range(len(allele_counts)):
        for j in range(allele_counts.shape[1]):
            count = allele_counts[i, j]
            out[i, j] = MISSING if count < 0 else NONE if count == 0 else ONE if count == 1 else TWO
    return out


@kernel
def unpack_allele_counts(packed: np.ndarray) -> np.ndarray:
    """Return int8 allele counts, including the padding, with −1 for a missing call."""
    out = np.empty(packed.shape, np.uint32)
    for i in range(len(packed)):
        for p in range(packed.shape[1]):
            byte = np.uint32(packed[i, p])
            codes = np.uint32(byte | byte << 6 | byte << 12 | byte << 18)
            low = codes & 0x01010101
            high = codes >> 1 & 0x01010101
            out[i, p] = (low | high) * 2 ^ 0x02020202 | high & ~low | (low & ~high) * 0xFF
    return out.view(np.int8)


@kernel
def count_codes(words: np.ndarray) -> np.ndarray:
    """Return each row's counts of the codes `TWO`, `MISSING` and `ONE`, as three rows."""
    counts = np.empty((3, len(words)), np.int64)
    for i in range(len(words)):
        low_count = high_count = both_count = 0
        for p in range(words.shape[1]):
            low_bits = words[i, p] & LOW_BITS
            high_bits = (words[i, p] >> np.uint64(1)) & LOW_BITS
            low_count += count_ones(low_bits)
            high_count += count_ones(high_bits)
            both_count += count_ones(low_bits & high_bits)
        counts[TWO, i] = 32 * words.shape[1] - low_count - high_count + both_count
        counts[MISSING, i] = low_count - both_count
        counts[ONE, i] = high_count - both_count
    return counts


@kernel
def find_missing_bits(word: np.uint64) -> np.uint64:
    """Return a word in which the low bit of each missing call of `word` is set."""
    return word & ~(word >> np.uint64(1)) & LOW_BITS


@kernel
def add_rows_at_missing(words: np.ndarray, operand: np.ndarray, out: np.ndarray) -> None:
    """Add row i of `operand` to row j of `out` for each missing call (i, j)."""
    for i in range(len(words)):
        for p in range(words.shape[1]):
            remaining = find_missing_bits(words[i, p])
            while remaining:
                column = 32 * p + (count_trailing_zeros(remaining) >> 1)
                for c in range(operand.shape[1]):
                    out[column, c] += operand[i, c]
                remaining &= remaining - np.uint64(1)


@kernel
def decode_calls(words: np.ndarray, code_values: np.ndarray, out: np.ndarray) -> None:
    """Decode the 32-bit `words` into `out`. `code_values` has each row's value for each code."""
    column_count = out.shape[1]
    full_word_count = column_count // CALLS_PER_WORD
    for i in range(len(out)):
        row_code_values = code_values[i, 0], code_values[i, 1], code_values[i, 2], code_values[i, 3]
        for p in range(full_word_count):
            store_code_values(
                out, i * column_count + p * CALLS_PER_WORD, words[i, p], row_code_values
            )
        for j in range(full_word_count * CALLS_PER_WORD, column_count):
            out[i, j] = code_values[i, (words[i, full_word_count] >> 2 * (j % CALLS_PER_WORD)) & 3]


@kernel
def encode_allele_pairs(alleles: np.ndarray, out: np.ndarray) -> None:
    """Encode pairs of VCF allele indices, in which −1 is missing and −2 pads a haploid call."""
    for i in range(len(out)):
        for j in range(out.shape[1]):
            first = alleles[i, j, 0]
            second = alleles[i, j, -1]
            second = first if second == -2 else second
            code = NONE if first == 0 and second == 0 else TWO if first and second else ONE
            out[i, j] = MISSING if first < 0 or second < 0 else code


@kernel
def transpose_4x4(a: np.uint8, b: np.uint8, c: np.uint8, d: np.uint8) -> np.uint32:
    """Transpose a 4 × 4 tile of calls, given as one byte per row, with two delta swaps."""
    x = np.uint32(a | np.uint32(b) << 8 | np.uint32(c) << 16 | np.uint32(d) << 24)
    swap = np.uint32((x ^ x >> 6) & 0x00CC00CC)
    x = np.uint32(x ^ swap ^ swap << 6)
    swap = np.uint32((x ^ x >> 12) & 0x0000F0F0)
    return np.uint32(x ^ swap ^ swap << 12)


@kernel
def transpose(packed: np.ndarray, out: np.ndarray) -> None:
    """Write the transpose of `packed` to `out`.

    `out` must come from `allocate_packed`, with one row for each unpadded column of `packed`.
    """
    row_count, byte_count = packed.shape
    padding = np.full(byte_count, 0xFF, np.uint8)
    tiles = np.empty((64, byte_count), np.uint32)
    tile_bytes = tiles.view(np.uint8)
    for start in range(0, row_count, 256):  # 256 calls fill one cache line of a row of `out`.
        group_count = min(64, -(-(row_count - start) // 4))
        for group in range(group_count):
            row_start = start + 4 * group
            a = packed[row_start]
            b = packed[row_start + 1] if row_start + 1 < row_count else padding
            c = packed[row_start + 2] if row_start + 2 < row_count else padding
            d = packed[row_start + 3] if row_start + 3 < row_count else padding
            for p in range(byte_count):
                tiles[group, p] = transpose_4x4(a[p], b[p], c[p], d[p])
        for j in range(len(out)):
            for group in range(group_count):
                out[j, start // 4 + group] = tile_bytes[group, j]
