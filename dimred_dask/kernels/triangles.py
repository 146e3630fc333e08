"""Batches of small symmetric matrices, each stored as one row: its lower triangle, by rows."""

import math

import numpy as np


def count_triangle_entries(size: int) -> int:
    """Return the length of the row that stores a symmetric matrix of `size` × `size`."""
    return size * (size + 1) // 2


def pack_outer_products(vectors: np.ndarray) -> np.ndarray:
    """Return the triangle of vvᵀ for each row v of `vectors`."""
    rows, columns = np.tril_indices(vectors.shape[1])
    return vectors.take(rows, axis=1) * vectors.take(columns, axis=1)


def unpack_triangles(triangles: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix of each triangle along the last axis of `triangles`."""
    size = math.isqrt(2 * triangles.shape[-1])
    rows, columns = np.tril_indices(size)
    offsets = np.empty((size, size), np.intp)
    offsets[rows, columns] = offsets[columns, rows] = np.arange(len(rows))
    return triangles.take(offsets, axis=-1)


def create_congruence_map(matrix: np.ndarray) -> np.ndarray:
    """Return K such that triangle(S) · K is the triangle of `matrix` · S · `matrix`ᵀ."""
    rows, columns = np.tril_indices(matrix.shape[1])
    left, right = (matrix.T[:, indices] for indices in np.tril_indices(len(matrix)))
    is_off_diagonal = (rows != columns)[:, None]
    return left[rows] * right[columns] + is_off_diagonal * left[columns] * right[rows]
