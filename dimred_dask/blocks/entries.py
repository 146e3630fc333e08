"""Sparse results in coordinate (COO) form: row indices, column indices and values."""

from collections.abc import Iterable

import numpy as np

CooEntries = tuple[np.ndarray, np.ndarray, np.ndarray]


def threshold_entries(
    values: np.ndarray, threshold: float, row_offset: int, column_offset: int = 0
) -> CooEntries:
    """Return the entries of the tile `values` with a magnitude of at least `threshold`.

    The tile starts at (`row_offset`, `column_offset`) of the full matrix.
    """
    rows, columns = np.nonzero(np.abs(values) >= threshold)
    return (
        (rows + row_offset).astype(np.int32),
        (columns + column_offset).astype(np.int32),
        values[rows, columns],
    )


def concatenate_entries(entry_sets: Iterable[CooEntries]) -> CooEntries:
    """Concatenate `entry_sets`, which may be empty."""
    empty = np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0)
    rows, columns, values = map(np.concatenate, zip(empty, *entry_sets, strict=True))
    return rows, columns, values
