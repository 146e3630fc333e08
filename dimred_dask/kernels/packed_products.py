"""Products of packed calls with a thin matrix, by the method of the Four Russians.

A byte holds four calls, so a lookup table of the 256 combinations of four operand rows replaces
four multiplications by one addition. The calls are never decoded.

The kernels process one panel of operand columns, which starts at `panel_start` and has the width
that `create_width_tag` encodes.
"""

import numpy as np

from . import simd
from .bits import count_trailing_zeros
from .jit import kernel
from .packed import LOW_BITS, ROW_BYTES, find_missing_bits, transpose_4x4
from .sparse_products import RUN_LENGTH

# The number of lookup tables that `matmat` uses at once. They stay in the CPU cache.
_TABLE_COUNT = ROW_BYTES
# Blocked summation: this many calls are accumulated in a partial sum, which is then added to the
# result. That reduces the bound on the rounding error by about the same factor.
CALLS_PER_PARTIAL_SUM = 4 * _TABLE_COUNT
_PANEL_WIDTH = 32
# `matmat` indexes its tables by the allele counts of four calls, as a base-3 number. These tables
# need a third of the CPU cache that tables for all four codes need.
_ALLELE_COUNTS = np.array([[0.0, 1, 2]] * 4)
_COUNT_TABLE_ENTRIES = 3**4
# The tables of `matmat` are followed by an operand row for each call of a partial sum, and by a
# row of zeros.
_FIRST_MISSING_ENTRY = _TABLE_COUNT * _COUNT_TABLE_ENTRIES
# `rmatmat` indexes its tables by four codes. Without the padding, the most used entries of all
# tables would map to the same cache sets.
_CODE_TABLE_ENTRIES = 4**4 + 11
_CODE_TABLE_COUNT = 8  # These tables are larger, so fewer of them fit the CPU cache.
# `rmatmat` sums slices of this many rows separately, which limits sequential sums to `RUN_LENGTH`.
_SLICE_ROWS = 4 * _CODE_TABLE_COUNT * RUN_LENGTH
# `matmat` copies the calls of this many partial sums from each row at a time, because reading only
# `ROW_BYTES` would cause a TLB miss for each partial sum.
_STRIPE_GROUPS = 8
_TILE_BYTES = 512  # `rmatmat` transposes this many bytes of each row at a time.
_TILE_STRIDE = _TILE_BYTES + 16  # Padded like the tables, against cache conflicts.


def matmat(packed: np.ndarray, fill_values: np.ndarray, operand: np.ndarray) -> np.ndarray:
    """Return G · `operand`, where G[i, j] is the allele count, or `fill_values[i]` if missing.

    The operand and the result have the layout of `simd.aligned_zeros`.
    """
    dtype = operand.dtype
    width = operand.shape[1]
    out = simd.aligned_zeros(len(packed), width, dtype)
    entry_count = _FIRST_MISSING_ENTRY + CALLS_PER_PARTIAL_SUM + 1
    for panel_start in range(0, width, _PANEL_WIDTH):
        width_tag, tables = _allocate_tables(entry_count, width - panel_start, dtype)
        _add_product(
            packed.view(np.uint64),
            _ALLELE_COUNTS.astype(dtype),
            fill_values.astype(dtype),
            operand,
            out,
            tables,
            panel_start,
            width_tag,
        )
    return out


def rmatmat(packed: np.ndarray, code_values: np.ndarray, operand: np.ndarray) -> np.ndarray:
    """Return Bᵀ · `operand`, where B[i, j] is `code_values[i, code]` for the call's 2-bit code.

    The result includes rows for the padding of `packed`.
    """
    out = _multiply_row_slice(
        packed[:_SLICE_ROWS], code_values[:_SLICE_ROWS], operand[:_SLICE_ROWS]
    )
    for start in range(_SLICE_ROWS, len(packed), _SLICE_ROWS):
        rows = slice(start, start + _SLICE_ROWS)
        out += _multiply_row_slice(packed[rows], code_values[rows], operand[rows])
    return out


def _multiply_row_slice(
    packed: np.ndarray, code_values: np.ndarray, operand: np.ndarray
) -> np.ndarray:
    """Return `rmatmat` for at most `_SLICE_ROWS` rows."""
    dtype = operand.dtype
    width = operand.shape[1]
    out = simd.aligned_zeros(4 * packed.shape[1], width, dtype)
    entry_count = _CODE_TABLE_COUNT * _CODE_TABLE_ENTRIES
    for panel_start in range(0, width, _PANEL_WIDTH):
        width_tag, tables = _allocate_tables(entry_count, width - panel_start, dtype)
        _add_transposed_product(
            packed, code_values.astype(dtype), operand, out, tables, panel_start, width_tag
        )
    return out


def _allocate_tables(
    entry_count: int, width: int, dtype: np.dtype
) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the width tag and the lookup tables for one panel."""
    width = min(width, _PANEL_WIDTH)
    return simd.create_width_tag(width), simd.aligned_zeros(entry_count, width, dtype)


@kernel
def _fill_table(
    tables: np.ndarray,
    first_entry: int,
    code_values: np.ndarray,
    operand: np.ndarray,
    start: int,
    panel_start: int,
    width_tag: tuple[int, ...],
) -> None:
    """Fill the lookup table at `first_entry` for the four rows of `operand` from `start`.

    An entry's index has one digit for each row, in the base `code_values.shape[1]`. Rows past the
    end of `operand` count as zeros.
    """
    width = len(width_tag) * simd.WIDTH_MULTIPLE
    table_offset = first_entry * width
    code_count = code_values.shape[1]
    entry_count = 1
    simd.store(tables, table_offset, simd.zeros(tables, width_tag))
    for slot in range(4):
        row = simd.zeros(tables, width_tag)
        value_row = 0
        if start + slot < len(operand):
            row = simd.load(operand, (start + slot) * operand.shape[1] + panel_start, width_tag)
            value_row = slot
        # Code 0 is last, because it overwrites the partial sums of the earlier rows.
        for code in range(code_count - 1, -1, -1):
            value = code_values[value_row, code]
            for entry in range(entry_count):
                partial_sum = simd.load(tables, table_offset + entry * width, width_tag)
                offset = table_offset + (code * entry_count + entry) * width
                simd.store(tables, offset, simd.add_scaled(partial_sum, value, row))
        entry_count *= code_count


@kernel
def _convert_to_base_3(word: np.uint64) -> np.uint64:
    """Replace each byte of `word` by the base-3 number of its allele counts, 0 if missing."""
    has_allele = ~word & LOW_BITS
    digits = has_allele + (has_allele & ~word >> np.uint64(1))
    pairs = digits - (digits >> np.uint64(2) & np.uint64(0x3333333333333333))  # Weights 1 and 3.
    high_pairs = pairs >> np.uint64(4) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return pairs - np.uint64(16 - 9) * high_pairs  # Weights 1 and 9.


@kernel
def _add_product(
    words: np.ndarray,
    allele_counts: np.ndarray,
    fill_values: np.ndarray,
    operand: np.ndarray,
    out: np.ndarray,
    tables: np.ndarray,
    panel_start: int,
    width_tag: tuple[int, ...],
) -> None:
    """Add the product of the imputed calls with `operand` to `out`.

    A group is the calls of one partial sum, which are two words of each row.
    """
    width = len(width_tag) * simd.WIDTH_MULTIPLE
    group_count = words.shape[1] // 2
    stripe = np.empty((min(_STRIPE_GROUPS, group_count), 2 * len(words)), np.uint64)
    missing_masks = np.empty(len(words), np.uint64)
    for stripe_start in range(0, group_count, _STRIPE_GROUPS):
        stripe_length = min(_STRIPE_GROUPS, group_count - stripe_start)
        for i in range(len(words)):
            for group in range(stripe_length):
                for half in range(2):
                    word_index = np.uint64(2 * (stripe_start + group) + half)
                    stripe[group, 2 * i + half] = words[i, word_index]
        for group in range(stripe_length):
            group_words = stripe[group]
            # Bit 2j + h of a mask is set if call j of word h is missing.
            for i in range(len(words)):
                odd_bits = find_missing_bits(group_words[2 * i + 1]) << np.uint64(1)
                missing_masks[i] = find_missing_bits(group_words[2 * i]) | odd_bits
            for p in range(len(group_words)):
                group_words[p] = _convert_to_base_3(group_words[p])

            start = (stripe_start + group) * CALLS_PER_PARTIAL_SUM
            for table_index in range(_TABLE_COUNT):
                _fill_table(
                    tables,
                    table_index * _COUNT_TABLE_ENTRIES,
                    allele_counts,
                    operand,
                    start + 4 * table_index,
                    panel_start,
                    width_tag,
                )
            for call in range(min(CALLS_PER_PARTIAL_SUM, len(operand) - start)):
                row = simd.load(operand, (start + call) * operand.shape[1] + panel_start, width_tag)
                bit = 2 * (call % 32) + call // 32
                simd.store(tables, (_FIRST_MISSING_ENTRY + bit) * width, row)
            _add_partial_sums(
                group_words.view(np.uint8),
                missing_masks,
                fill_values,
                tables,
                out,
                panel_start,
                width_tag,
            )


@kernel
def _add_partial_sums(
    table_indices: np.ndarray,
    missing_masks: np.ndarray,
    fill_values: np.ndarray,
    tables: np.ndarray,
    out: np.ndarray,
    panel_start: int,
    width_tag: tuple[int, ...],
) -> None:
    """Add to each row of `out` one entry of each table, and the terms of its missing calls."""
    width = len(width_tag) * simd.WIDTH_MULTIPLE
    for i in range(len(out)):
        total = simd.load(tables, table_indices[np.uint64(_TABLE_COUNT * i)] * width, width_tag)
        for table_index in range(1, _TABLE_COUNT):
            index = table_indices[np.uint64(_TABLE_COUNT * i + table_index)]
            entry = table_index * _COUNT_TABLE_ENTRIES + index
            total = simd.add(total, simd.load(tables, entry * width, width_tag))
        # An empty mask selects the row of zeros. Adding it is faster than a mispredicted branch.
        mask = missing_masks[i]
        while True:
            entry = _FIRST_MISSING_ENTRY + count_trailing_zeros(mask)
            row = simd.load(tables, entry * width, width_tag)
            total = simd.add_scaled(total, fill_values[i], row)
            mask &= mask - np.uint64(1)
            if not mask:
                break
        offset = i * out.shape[1] + panel_start
        simd.store(out, offset, simd.add(total, simd.load(out, offset, width_tag)))


@kernel
def _add_transposed_product(
    packed: np.ndarray,
    code_values: np.ndarray,
    operand: np.ndarray,
    out: np.ndarray,
    tables: np.ndarray,
    panel_start: int,
    width_tag: tuple[int, ...],
) -> None:
    """Add the product of the transposed calls with `operand` to `out`."""
    row_count, byte_count = packed.shape
    last_row = len(packed) - 1
    width = len(width_tag) * simd.WIDTH_MULTIPLE
    tiles = np.empty(_CODE_TABLE_COUNT * _TILE_STRIDE, np.uint32)
    tile_bytes = tiles.view(np.uint8)
    for start in range(0, row_count, 4 * _CODE_TABLE_COUNT):
        for table_index in range(_CODE_TABLE_COUNT):
            row_start = start + 4 * table_index
            _fill_table(
                tables,
                table_index * _CODE_TABLE_ENTRIES,
                code_values[min(row_start, last_row) :],
                operand,
                row_start,
                panel_start,
                width_tag,
            )
        for first_byte in range(0, byte_count, _TILE_BYTES):
            for j in range(_transpose_tiles(packed, start, first_byte, tiles)):
                total = simd.load(tables, tile_bytes[j] * width, width_tag)
                for table_index in range(1, _CODE_TABLE_COUNT):
                    index = tile_bytes[np.uint64(4 * table_index * _TILE_STRIDE + j)]
                    entry = table_index * _CODE_TABLE_ENTRIES + index
                    total = simd.add(total, simd.load(tables, entry * width, width_tag))
                offset = (4 * first_byte + j) * out.shape[1] + panel_start
                simd.store(out, offset, simd.add(total, simd.load(out, offset, width_tag)))


@kernel
def _transpose_tiles(packed: np.ndarray, start: int, first_byte: int, tiles: np.ndarray) -> int:
    """Write a byte to `tiles` for each table and column, and return the number of columns.

    The byte holds the calls of the table's four rows. The rows begin at `start`, and the columns at
    `first_byte`. The last row of `packed` is repeated as padding.
    """
    last_row = len(packed) - 1
    tile_length = min(_TILE_BYTES, packed.shape[1] - first_byte)
    for table_index in range(_CODE_TABLE_COUNT):
        row_start = start + 4 * table_index
        a = packed[min(row_start, last_row), first_byte:]
        b = packed[min(row_start + 1, last_row), first_byte:]
        c = packed[min(row_start + 2, last_row), first_byte:]
        d = packed[min(row_start + 3, last_row), first_byte:]
        tile = tiles[table_index * _TILE_STRIDE :]
        for p in range(tile_length):
            tile[p] = transpose_4x4(a[p], b[p], c[p], d[p])
    return 4 * tile_length


@kernel
def sum_columns(packed: np.ndarray, code_values: np.ndarray) -> np.ndarray:
    """Return `rmatmat` with a vector of ones, in float64. Its tables hold scalars."""
    row_count, byte_count = packed.shape
    sums = np.zeros(4 * byte_count)
    tables = np.zeros(_CODE_TABLE_COUNT * 256)
    tiles = np.empty(_CODE_TABLE_COUNT * _TILE_STRIDE, np.uint32)
    tile_bytes = tiles.view(np.uint8)
    for start in range(0, row_count, 4 * _CODE_TABLE_COUNT):
        for table_index in range(_CODE_TABLE_COUNT):
            table = tables[256 * table_index :]
            table[0] = 0
            for slot in range(4):
                row = start + 4 * table_index + slot
                entry_count = 4**slot
                for code in range(3, -1, -1):
                    value = code_values[row, code] if row < row_count else 0.0
                    for entry in range(entry_count):
                        table[np.uint64(code * entry_count + entry)] = table[entry] + value
        for first_byte in range(0, byte_count, _TILE_BYTES):
            tile_sums = sums[4 * first_byte :]
            for j in range(_transpose_tiles(packed, start, first_byte, tiles)):
                total = tile_sums[j]
                for table_index in range(_CODE_TABLE_COUNT):
                    index = tile_bytes[np.uint64(4 * table_index * _TILE_STRIDE + j)]
                    total += tables[np.uint64(256 * table_index + index)]
                tile_sums[j] = total
    return sums
