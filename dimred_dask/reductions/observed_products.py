"""Sums over the observed values of each sample, for least-squares scores."""

import numpy as np

from ..blocks import COLUMNS, FLOAT64, IndexedBlock
from ..blocks.block import MIN_PRODUCT_ROWS
from ..kernels.triangles import count_triangle_entries, pack_outer_products

# The size of the symmetric matrices of one batch of samples or features.
_BATCH_BYTES = 1 << 21
# The temporary arrays with which a task builds and solves the systems of one batch.
BATCH_TASK_BYTES = 6 * _BATCH_BYTES


def compute_batch_size(vector_length: int) -> int:
    """Return how many outer products of vectors of `vector_length` to process at a time."""
    return max(MIN_PRODUCT_ROWS, _BATCH_BYTES // (FLOAT64.itemsize * vector_length**2))


def sum_observed_outer_products(loadings: np.ndarray, indexed_block: IndexedBlock) -> np.ndarray:
    """Return, for each sample, the triangle of the sum of vvᵀ over its observed features.

    `loadings` has the row v for each feature of the matrix.
    """
    block = indexed_block.block if indexed_block.feature_major else indexed_block.block.transpose()
    sums = np.zeros((block.shape[1], count_triangle_entries(loadings.shape[1])))
    batch_size = compute_batch_size(loadings.shape[1])
    for start in range(0, block.shape[0], batch_size):
        products = pack_outer_products(loadings[indexed_block.features[start : start + batch_size]])
        sums += block.slice_rows(start, start + batch_size).matmat_observed(COLUMNS, products)
    return sums
