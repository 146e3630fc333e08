"""Writing of a long column or a matrix to Zarr, with a range of chunks for each task."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .encoded_columns import read_encoded_text
from .labels import STRING_DTYPE, Column, iter_batch_slices
from .vlen_utf8 import join_entries
from .zarr_nodes import ArrayNode

_Batch = tuple[slice, np.ndarray | slice]  # Rows of a column, and the selection among them.


@dataclass(frozen=True)
class ColumnWrite:
    """Writes consecutive chunks of `array`, from `first_chunk`, with the selected rows of `column`.

    Attributes
    ----------
    row_bounds
        The row of `column` at which each chunk starts, followed by the stop of the last chunk.
    mask_bits
        The packed mask of the selected rows from ``row_bounds[0]``, or None if all are selected.
    """

    array: ArrayNode
    column: Column
    first_chunk: int
    row_bounds: list[int]
    mask_bits: np.ndarray | None

    def __call__(self) -> None:
        is_text = self.array.dtype == STRING_DTYPE
        for index, (start, stop) in enumerate(pairwise(self.row_bounds), self.first_chunk):
            batches = self._iter_batches(start, stop)
            if is_text and not isinstance(self.column, np.ndarray):
                self.array.write_bytes(index, self._encode_text(batches))
            elif self.mask_bits is None:
                self.array.write_values(index, self.column[start:stop])
            else:
                pieces = [self.column[rows][selection] for rows, selection in batches]
                self.array.write_values(index, np.concatenate(pieces))

    def _iter_batches(self, start: int, stop: int) -> Iterator[_Batch]:
        """Yield the batches from `start` to `stop` that have a selected row."""
        for rows in iter_batch_slices(start, stop):
            if self.mask_bits is None:
                yield rows, slice(None)
                continue
            byte_offset, bit_offset = divmod(rows.start - self.row_bounds[0], 8)
            bit_count = bit_offset + rows.stop - rows.start
            mask = np.unpackbits(self.mask_bits[byte_offset:], count=bit_count)[bit_offset:]
            if mask.any():
                yield rows, mask.view(bool)

    def _encode_text(self, batches: Iterator[_Batch]) -> bytes:
        entries = []
        entry_count = 0
        for rows, selection in batches:
            text = read_encoded_text(self.column, rows)[selection]
            entries.append(text.to_entries())
            entry_count += len(text)
        return join_entries(entries, entry_count, self.array.chunks[0])


def split_column_write(
    array: ArrayNode, column: Column, size: int, mask: np.ndarray | None, max_count: int
) -> list[ColumnWrite]:
    """Return up to `max_count` writes that fill `array` from the `size` rows of `column`."""
    row_bounds = [*_find_chunk_starts(size, mask, array.chunks[0]), size]
    chunk_count = len(row_bounds) - 1
    chunk_bounds = np.linspace(0, chunk_count, min(max_count, chunk_count) + 1).astype(int)
    writes = []
    for first, last in pairwise(chunk_bounds.tolist()):
        bits = None if mask is None else np.packbits(mask[row_bounds[first] : row_bounds[last]])
        writes.append(ColumnWrite(array, column, first, row_bounds[first : last + 1], bits))
    return writes


def _find_chunk_starts(size: int, mask: np.ndarray | None, chunk_length: int) -> list[int]:
    """Return the rows whose index among the selected rows is a multiple of `chunk_length`."""
    if mask is None:
        return list(range(0, size, chunk_length))
    starts = []
    selected_count = 0
    for rows in iter_batch_slices(0, size):
        selected_rows = rows.start + np.flatnonzero(mask[rows])
        starts += selected_rows[-selected_count % chunk_length :: chunk_length].tolist()
        selected_count += len(selected_rows)
    return starts
