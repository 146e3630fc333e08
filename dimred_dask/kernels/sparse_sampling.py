"""CSR kernels for the sampled Gram matrix and the column similarity search."""

import numpy as np

from .hashing import splitmix64
from .jit import kernel
from .sparse_products import CsrArrays


@kernel
def compute_column_max_abs(
    indices: np.ndarray, values: np.ndarray, column_count: int
) -> np.ndarray:
    """Return each column's maximum absolute value."""
    max_abs = np.zeros(column_count, values.dtype)
    for p in range(len(values)):
        max_abs[indices[p]] = max(max_abs[indices[p]], abs(values[p]))
    return max_abs


@kernel
def sample_entries(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    row_indices: np.ndarray,
    probabilities: np.ndarray,
    seed: np.uint64,
) -> CsrArrays:
    """Keep each entry with its column's probability, and divide it by that probability.

    The random number of an entry is a hash of `seed` and the entry's row and column indices, so
    the result does not depend on the block boundaries.
    """
    new_indptr = np.zeros_like(indptr)
    kept_offsets = np.empty(len(values) + 1, np.uint32)
    kept_count = np.uint64(0)
    for i in range(len(row_indices)):
        row_seed = splitmix64(seed, row_indices[i])
        for p in range(indptr[i], indptr[i + 1]):
            # The top 53 bits of the hash give a uniform float64 in [0, 1).
            uniform = np.int64(splitmix64(row_seed, indices[p]) >> np.uint64(11)) * 2.0**-53
            kept_offsets[kept_count] = p
            kept_count += np.uint64(uniform < probabilities[indices[p]])
        new_indptr[i + 1] = kept_count
    new_indices = np.empty(kept_count, indices.dtype)
    new_values = np.empty(kept_count, np.float64)
    for q in range(len(new_values)):
        new_indices[q] = indices[kept_offsets[q]]
        new_values[q] = values[kept_offsets[q]] / probabilities[new_indices[q]]
    return new_indptr, new_indices, new_values


@kernel
def compute_thresholded_product(
    left: CsrArrays, right: CsrArrays, column_count: int, threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the entries of `left` · `right` with a magnitude of at least `threshold`, as COO.

    Each row is filtered as soon as it is computed, so the full product is never in memory.
    """
    indptr, indices, values = left
    right_indptr, right_indices, right_values = right
    sums = np.zeros(column_count)
    last_row = np.full(column_count, -1)
    touched_columns = np.empty(column_count, np.uint32)
    entries = [(0, np.int64(0), 0.0) for _ in range(0)]  # An empty list that Numba can type.
    for i in range(len(indptr) - 1):
        touched_count = 0
        for p in range(indptr[i], indptr[i + 1]):
            factor = np.float64(values[p])
            inner = indices[p]
            for q in range(right_indptr[inner], right_indptr[inner + 1]):
                j = right_indices[q]
                if last_row[j] != i:
                    last_row[j] = i
                    sums[j] = 0.0
                    touched_columns[touched_count] = j
                    touched_count += 1
                sums[j] += factor * right_values[q]
        for j in touched_columns[:touched_count]:
            if abs(sums[j]) >= threshold:
                entries.append((i, np.int64(j), sums[j]))
    row_indices = np.empty(len(entries), np.int32)
    column_indices = np.empty(len(entries), np.int32)
    products = np.empty(len(entries))
    for index, (row, column, value) in enumerate(entries):
        row_indices[index] = row
        column_indices[index] = column
        products[index] = value
    return row_indices, column_indices, products
