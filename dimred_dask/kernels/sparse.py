"""Validation, statistics and elementwise kernels for CSR matrices.

`indptr` and `indices` are unsigned, so that Numba omits its check for negative indices at every
access. The indices of a row are distinct, and may be unsorted.
"""

import numpy as np

from .bits import count_ones, count_trailing_zeros
from .jit import kernel, summing_kernel

_SUBSET_CHUNK_LENGTH = np.uint64(64)
_WORD_BITS = np.uint64(64)


@kernel
def narrow_indices(
    indptr: np.ndarray, indices: np.ndarray, column_count: int, out: np.ndarray
) -> tuple[bool, bool]:
    """Copy `indices` to the unsigned array `out`.

    Return whether all are in range, and whether they are strictly increasing within each row.
    """
    if not len(indices):
        return True, True
    min_index = max_index = out[0] = indices[0]
    descent_count = np.uint32(0)
    for p in range(len(indices) - 1):
        index = indices[p + 1]
        min_index = min(min_index, index)
        max_index = max(max_index, index)
        descent_count = np.uint32(descent_count + (index <= indices[p]))
        out[p + 1] = index
    # In sorted rows, the indices decrease or repeat only at the start of a row.
    boundary_descent_count = 0
    for i in range(len(indptr) - 1):
        if 0 < indptr[i] < indptr[i + 1]:
            boundary_descent_count += indices[indptr[i]] <= indices[indptr[i] - 1]
    return min_index >= 0 and max_index < column_count, descent_count == boundary_descent_count


@kernel
def has_duplicate_indices(indptr: np.ndarray, indices: np.ndarray, column_count: int) -> bool:
    """Return whether any row contains a column index twice."""
    last_row = np.zeros(column_count, np.uint32)
    for i in range(len(indptr) - 1):
        for p in range(indptr[i], indptr[i + 1]):
            if last_row[indices[p]] == i + 1:
                return True
            last_row[indices[p]] = i + 1
    return False


@summing_kernel
def compute_row_totals(indptr: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each row's sum, non-zero count and negative count, as three columns."""
    totals = np.zeros((len(indptr) - 1, 3))
    for i in range(len(totals)):
        row = values[indptr[i] : indptr[i + 1]]
        total = 0.0
        # The casts to int32 stop Numba from widening the counts to 64 bits, which would halve the
        # number of SIMD lanes.
        nonzero_count = negative_count = np.int32(0)
        for p in range(len(row)):
            total += row[p]
            nonzero_count = np.int32(nonzero_count + (row[p] != 0))
            negative_count = np.int32(negative_count + (row[p] < 0))
        totals[i, 0] = total
        totals[i, 1] = nonzero_count
        totals[i, 2] = negative_count
    return totals


@kernel
def compute_row_subset_sums(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Return each row's sum over the columns where `mask` is true.

    It is fastest if those columns are adjacent, as mitochondrial genes usually are: a vectorized
    range test then skips most chunks of entries without a lookup in `mask`.
    """
    first_column = len(mask)
    last_column = 0
    for j in range(len(mask)):
        if mask[j]:
            first_column = min(first_column, j)
            last_column = j
    # An unsigned difference wraps around for the columns before the first one, so one comparison
    # tests the range. The casts keep the SIMD lanes as narrow as `indices`.
    index_type = indices.dtype.type
    low = index_type(first_column)
    span = index_type(last_column - first_column)
    sums = np.zeros(len(indptr) - 1)
    row = 0
    entry_count = np.uint64(len(indices))
    for start in range(np.uint64(0), entry_count, _SUBSET_CHUNK_LENGTH):
        if start + _SUBSET_CHUNK_LENGTH <= entry_count:
            min_offset = index_type(indices[start] - low)
            for offset in range(_SUBSET_CHUNK_LENGTH):
                min_offset = min(min_offset, index_type(indices[start + offset] - low))
            if min_offset > span:
                continue
        for p in range(start, min(start + _SUBSET_CHUNK_LENGTH, entry_count)):
            if mask[indices[p]]:
                while indptr[row + 1] <= p:
                    row += 1
                sums[row] += values[p]
    return sums


@kernel
def compute_column_totals(indices: np.ndarray, values: np.ndarray, column_count: int) -> np.ndarray:
    """Return each column's sum, non-zero count and negative count, as three columns."""
    totals = np.zeros((column_count, 3))
    for p in range(len(values)):
        totals[indices[p], 0] += values[p]
        totals[indices[p], 1] += values[p] != 0
        totals[indices[p], 2] += values[p] < 0
    return totals


@summing_kernel
def compute_row_power_sums(indptr: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each row's sum and sum of squares, as two columns."""
    sums = np.zeros((len(indptr) - 1, 2))
    for i in range(len(sums)):
        row = values[indptr[i] : indptr[i + 1]]
        total = 0.0
        sum_squares = 0.0
        for p in range(len(row)):
            value = np.float64(row[p])
            total += value
            sum_squares += value * value
        sums[i, 0] = total
        sums[i, 1] = sum_squares
    return sums


@kernel
def compute_column_power_sums(
    indices: np.ndarray, values: np.ndarray, column_count: int
) -> np.ndarray:
    """Return each column's sum and sum of squares, as two columns."""
    # The real part is the sum and the imaginary part the sum of squares, so that one SIMD
    # instruction updates both.
    sums = np.zeros(column_count, np.complex128)
    for p in range(len(values)):
        value = np.float64(values[p])
        sums[indices[p]] += complex(value, value * value)
    return sums.view(np.float64).reshape(column_count, 2)


@kernel
def compute_scaled_power_sums(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    factors: np.ndarray,
    mask: np.ndarray,
    scaled_dtype: np.dtype,
) -> tuple[np.ndarray, np.ndarray]:
    """Fuse `scale_rows`, `compute_column_power_sums` and `compute_row_subset_sums`.

    Return the power sums of the scaled values, each rounded to `scaled_dtype`, and the subset sums
    of the unscaled values.
    """
    sums = np.zeros(len(mask), np.complex128)
    subset_sums = np.zeros(len(factors))
    for i in range(len(factors)):
        factor = factors[i]
        for p in range(indptr[i], indptr[i + 1]):
            j = indices[p]
            value = np.float64(scaled_dtype.type(values[p] * factor))
            sums[j] += complex(value, value * value)
            if mask[j]:
                subset_sums[i] += values[p]
    return sums.view(np.float64).reshape(len(mask), 2), subset_sums


@kernel
def scale_rows(
    indptr: np.ndarray, values: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    """Write `values`, multiplied by their rows' `factors`, to `out`."""
    for i in range(len(factors)):
        start = indptr[i]
        stop = indptr[i + 1]
        factor = factors[i]
        row = values[start:stop]
        scaled = out[start:stop]
        for p in range(len(row)):
            scaled[p] = row[p] * factor


@kernel
def scale_columns(
    indices: np.ndarray, values: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    """Write `values`, multiplied by their columns' `factors`, to `out`."""
    for p in range(len(values)):
        out[p] = values[p] * factors[indices[p]]


@kernel
def clip(
    limit_indices: np.ndarray, values: np.ndarray, limits: np.ndarray, out: np.ndarray
) -> None:
    """Compute ``out = clip(values, low, high) - offset``.

    `limit_indices` selects a row (low, high, offset) of `limits` for each value.
    """
    for p in range(len(values)):
        j = limit_indices[p]
        out[p] = min(max(np.float64(values[p]), limits[j, 0]), limits[j, 1]) - limits[j, 2]


@kernel
def take_rows(indptr: np.ndarray, entries: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Copy the `entries` (indices or values) of the selected `rows` to `out`."""
    out_offset = 0
    for i in rows:
        row = entries[indptr[i] : indptr[i + 1]]
        target = out[out_offset:]
        for p in range(len(row)):
            target[p] = row[p]
        out_offset += len(row)


@kernel
def take_columns(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the CSR arrays of the columns where `mask` is true, with consecutive indices."""
    new_column_indices = np.empty(len(mask), indices.dtype)
    count = 0
    for j in range(len(mask)):
        new_column_indices[j] = count
        count += mask[j]
    # One bit per entry marks it as kept. Building these words needs no branch and few stores.
    entry_count = np.uint64(len(values))
    words = np.zeros(entry_count // _WORD_BITS + np.uint64(1), np.uint64)
    last_word_index = np.uint64(len(words) - 1)
    kept_counts = np.zeros(len(words) + 1, np.int64)  # The kept entries before each word.
    for w in range(last_word_index):
        word = np.uint64(0)
        for bit in range(_WORD_BITS):
            word |= np.uint64(mask[indices[w * _WORD_BITS + bit]]) << bit
        words[w] = word
    for p in range(last_word_index * _WORD_BITS, entry_count):
        words[last_word_index] |= np.uint64(mask[indices[p]]) << p % _WORD_BITS
    for k in range(len(words)):
        kept_counts[k + 1] = kept_counts[k] + count_ones(words[k])

    one = np.uint64(1)
    new_indptr = np.empty_like(indptr)
    for i in range(len(indptr)):
        word_index = np.uint64(indptr[i]) // _WORD_BITS
        earlier_bits = (one << np.uint64(indptr[i]) % _WORD_BITS) - one
        new_indptr[i] = kept_counts[word_index] + count_ones(words[word_index] & earlier_bits)
    new_indices = np.empty(kept_counts[-1], indices.dtype)
    new_values = np.empty(kept_counts[-1], values.dtype)
    q = np.uint64(0)
    for w in range(last_word_index + one):
        word = words[w]
        while word:
            offset = w * _WORD_BITS + np.uint64(count_trailing_zeros(word))
            new_indices[q] = new_column_indices[indices[offset]]
            new_values[q] = values[offset]
            q += one
            word &= word - one
    return new_indptr, new_indices, new_values


@kernel
def scatter_to_dense(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """Write a CSR matrix into the zero matrix `out`."""
    for i in range(len(out)):
        for p in range(indptr[i], indptr[i + 1]):
            out[i, indices[p]] = values[p]
