"""The Gram matrix XᵀX of a CSR matrix, in float64.

A pair of sparse columns costs one scalar multiplication for each row in which both are non-zero.
A column with many non-zeros is cheaper in a dense panel that SIMD instructions multiply. Real
data has both kinds: a few genes are expressed in most cells, and most genes in few.
"""

import numpy as np

from . import simd
from .jit import kernel
from .sparse import take_columns
from .sparse_products import CsrArrays

_MIN_PANEL_DENSITY = 0.08  # Columns with at least this density are multiplied in dense panels.
_PANEL_WIDTH = 32  # The sums of one column with a panel fit in the SIMD registers.
# More rows cause more L1 cache misses, and fewer rows cause more loads and stores of the sums. The
# maximum is 256, because row offsets within a panel are stored as uint8.
_PANEL_ROWS = 256
_PREFETCH_DISTANCE = 2  # In columns.
# Each row slice traverses the whole Gram matrix, while its own entries stay in the CPU cache.
_SLICE_NNZ = 1 << 19


def add_gram(gram: np.ndarray, csr: CsrArrays) -> None:
    """Add XᵀX to `gram`, with each off-diagonal product at either (i, j) or (j, i)."""
    indptr, indices, values = csr
    column_nnz = _count_column_entries(indices, len(gram))
    order = np.argsort(-column_nnz, kind="stable")
    dense_count = np.count_nonzero(
        column_nnz >= _MIN_PANEL_DENSITY * max(len(indptr) - 1, _PANEL_ROWS)
    )
    dense_count = dense_count // _PANEL_WIDTH * _PANEL_WIDTH
    if dense_count:
        ranks = np.argsort(order).astype(np.uint32)
        csc_slices = _convert_slices_to_csc(*csr, ranks)
        panel = simd.aligned_zeros(_PANEL_ROWS, _PANEL_WIDTH, gram.dtype)
        sums = simd.aligned_zeros(len(gram), _PANEL_WIDTH, gram.dtype)
        _add_panel_products(
            *csc_slices,
            order[:dense_count],
            ranks,
            panel,
            sums,
            gram,
            simd.create_width_tag(_PANEL_WIDTH),
        )
        is_sparse = np.ones(len(gram), bool)
        is_sparse[order[:dense_count]] = False
        indptr, sparse_indices, values = take_columns(*csr, is_sparse)
        indices = np.flatnonzero(is_sparse).astype(indices.dtype)[sparse_indices]
    slice_nnz = max(_SLICE_NNZ, 32 * len(gram))
    slice_starts = np.searchsorted(indptr, np.arange(0, indptr[-1], slice_nnz))
    for start, stop in zip(slice_starts, [*slice_starts[1:], len(indptr) - 1], strict=False):
        _add_sparse_products(indptr[start : stop + 1], indices, values, gram)


@kernel
def _count_column_entries(indices: np.ndarray, column_count: int) -> np.ndarray:
    counts = np.zeros(column_count, np.int64)
    for p in range(len(indices)):
        counts[indices[p]] += 1
    return counts


@kernel
def _convert_slices_to_csc(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, ranks: np.ndarray
) -> CsrArrays:
    """Convert each slice of `_PANEL_ROWS` rows to CSC, with column j at index ``ranks[j]``."""
    row_count = len(indptr) - 1
    column_count = len(ranks)
    starts = np.zeros((-(-row_count // _PANEL_ROWS), column_count + 1), np.uint32)
    rows = np.empty(len(values), np.uint8)
    sorted_values = np.empty_like(values)
    cursor = np.empty(column_count, np.uint32)
    for slice_index in range(len(starts)):
        row_start = slice_index * _PANEL_ROWS
        row_stop = min((slice_index + 1) * _PANEL_ROWS, row_count)
        starts[slice_index, 0] = indptr[row_start]
        for p in range(indptr[row_start], indptr[row_stop]):
            starts[slice_index, ranks[indices[p]] + 1] += 1
        for j in range(column_count):
            cursor[j] = starts[slice_index, j]
            starts[slice_index, j + 1] += starts[slice_index, j]
        for i in range(row_start, row_stop):
            for p in range(indptr[i], indptr[i + 1]):
                j = ranks[indices[p]]
                offset = cursor[j]
                cursor[j] = offset + 1
                rows[offset] = i - row_start
                sorted_values[offset] = values[p]
    return starts, rows, sorted_values


@kernel
def _add_panel_products(
    starts: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    dense_columns: np.ndarray,
    ranks: np.ndarray,
    panel: np.ndarray,
    sums: np.ndarray,
    gram: np.ndarray,
    width_tag: tuple[int, ...],
) -> None:
    """Add the products of each of `dense_columns` with itself and the columns of higher rank."""
    for panel_start in range(0, len(dense_columns), _PANEL_WIDTH):
        for slice_starts in starts:
            for c in range(_PANEL_WIDTH):
                for p in range(slice_starts[panel_start + c], slice_starts[panel_start + c + 1]):
                    panel[rows[p], c] = values[p]
            offset = np.uint64(slice_starts[panel_start])
            stops = slice_starts[panel_start + 1 :]
            for k in range(len(stops)):
                stop = np.uint64(stops[k])
                if offset == stop:
                    continue
                sum_offset = (panel_start + k) * _PANEL_WIDTH
                simd.prefetch(sums, sum_offset + _PREFETCH_DISTANCE * _PANEL_WIDTH, width_tag)
                total = simd.load(sums, sum_offset, width_tag)
                while True:
                    panel_row = simd.load(panel, rows[offset] * _PANEL_WIDTH, width_tag)
                    total = simd.add_scaled(total, values[offset], panel_row)
                    offset += np.uint64(1)
                    if offset == stop:
                        break
                simd.store(sums, sum_offset, total)
            panel.fill(0)
        for c in range(_PANEL_WIDTH):
            # The products with the panel's earlier columns are already in those columns' rows.
            sums[panel_start : panel_start + c, c] = 0
            gram_row = gram[dense_columns[panel_start + c]]
            for j in range(len(ranks)):
                gram_row[j] += sums[ranks[j], c]
        sums.fill(0)


@kernel
def _add_sparse_products(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, gram: np.ndarray
) -> None:
    """Add the products of all pairs of entries that share a row."""
    # In row order, the writes would be scattered over `gram`. In column order they go to one row of
    # it at a time, which stays in the L1 cache.
    column_count = len(gram)
    cursor = np.zeros(column_count + 1, np.uint32)
    for p in range(indptr[0], indptr[-1]):
        cursor[indices[p] + 1] += 1
    for j in range(column_count):
        cursor[j + 1] += cursor[j]
    # For each stored entry, grouped by column: its offset, and the end offset of its row.
    ranges = np.empty((cursor[column_count], 2), np.uint32)
    for i in range(len(indptr) - 1):
        for p in range(indptr[i], indptr[i + 1]):
            slot = cursor[indices[p]]
            ranges[slot, 0] = p
            ranges[slot, 1] = indptr[i + 1]
            cursor[indices[p]] += 1
    for slot in range(len(ranges)):
        start = np.uint64(ranges[slot, 0])
        stop = np.uint64(ranges[slot, 1])
        j = indices[start]
        factor = np.float64(values[start])
        for p in range(start, stop):
            gram[j, indices[p]] += factor * values[p]
