"""64-bit hashes of indices and matrix rows."""

import numpy as np

from .jit import kernel


@kernel
def splitmix64(state: np.uint64, index: int | np.uint64) -> np.uint64:
    """Return output number `index` of the SplitMix64 generator with the seed `state`."""
    x = state + (np.uint64(index) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def compute_salts(feature_indices: np.ndarray) -> np.ndarray:
    """Return a salt for each feature index.

    A negative index gets the salt 0, which excludes the feature's values from a row hash.
    """
    salts = np.zeros(len(feature_indices), np.uint64)
    for j in range(len(feature_indices)):
        if feature_indices[j] >= 0:
            salts[j] = splitmix64(np.uint64(0), feature_indices[j]) | np.uint64(1)
    return salts


@kernel
def hash_entry(value: float, salt: np.uint64) -> np.uint64:
    """Return the hash of one entry, or 0 if `value` or `salt` is 0.

    A row's hash is the sum over its entries, so it depends neither on explicit zeros nor on the
    order of the entries.
    """
    bits = np.float64(value).view(np.uint64)
    entry_hash = splitmix64(salt ^ bits ^ (bits >> np.uint64(32)), 0)
    return entry_hash * np.uint64((value != 0) & (salt != 0))


@kernel
def hash_dense_rows(values: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Return the hash of each row of a dense matrix."""
    row_hashes = np.empty(len(values), np.uint64)
    for i in range(len(row_hashes)):
        row_hash = np.uint64(0)
        for j in range(values.shape[1]):
            row_hash += hash_entry(values[i, j], salts[j])
        row_hashes[i] = row_hash
    return row_hashes


@kernel
def hash_sparse_rows(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, salts: np.ndarray
) -> np.ndarray:
    """Return the hash of each row of a CSR matrix."""
    row_hashes = np.empty(len(indptr) - 1, np.uint64)
    for i in range(len(row_hashes)):
        row_hash = np.uint64(0)
        for p in range(indptr[i], indptr[i + 1]):
            row_hash += hash_entry(values[p], salts[indices[p]])
        row_hashes[i] = row_hash
    return row_hashes
