"""Joins of a small table to an axis of any length, in memory proportional to the matches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from ...storage.labels import Column, Labels, as_text


@dataclass(frozen=True)
class RowMatches:
    """A `Column` of the table row of each entry of an axis, with -1 where there is none."""

    size: int
    indices: np.ndarray  # The entries that have a row, ascending.
    rows: np.ndarray  # The table row for each of `indices`.

    def __getitem__(self, entries: slice) -> np.ndarray:
        start, stop, _ = entries.indices(self.size)
        low, high = np.searchsorted(self.indices, [start, stop])
        rows = np.full(stop - start, -1)
        rows[self.indices[low:high] - start] = self.rows[low:high]
        return rows


@dataclass(frozen=True)
class IndexedColumn:
    """A `Column` of `values[indices]`. The last value is the one for an index of -1."""

    values: np.ndarray
    indices: Column

    def __getitem__(self, entries: slice) -> np.ndarray:
        return self.values[self.indices[entries]]


def match_rows(
    names: Column,
    size: int,
    rows_by_name: Sequence[Mapping[str, int]],
    normalize: Callable[[str], str] | None = None,
) -> list[RowMatches]:
    """Look up the `size` entries of `names` in each mapping of `rows_by_name`, in one scan."""
    index_batches: list[list[np.ndarray]] = [[] for _ in rows_by_name]
    row_batches: list[list[np.ndarray]] = [[] for _ in rows_by_name]
    start = 0
    for batch in Labels(size).iter_batches(names):
        keys = as_text(batch).tolist()
        if normalize is not None:
            keys = list(map(normalize, keys))
        for table_index, table in enumerate(rows_by_name):
            rows = np.fromiter(map(table.get, keys, repeat(-1)), np.int32, len(keys))
            matched = np.flatnonzero(rows >= 0)
            index_batches[table_index].append((start + matched).astype(np.int32))
            row_batches[table_index].append(rows[matched])
        start += len(keys)
    return [
        RowMatches(size, np.concatenate(indices), np.concatenate(rows))
        for indices, rows in zip(index_batches, row_batches, strict=True)
    ]
