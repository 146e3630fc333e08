"""A reduction that writes a Zarr array from the workers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..blocks import IndexedBlock
from ..execution import Reduction

ArraySlice = tuple[int, np.ndarray]  # A start index on an array's first axis, and the values.
_PendingChunks = dict[int, list[np.ndarray]]  # The ordered pieces of each incomplete chunk.


class ZarrWriteReduction(Reduction[_PendingChunks, None]):
    """Writes the slice that `compute_slice` returns for each block to `array`.

    Each chunk is buffered and written once, because concurrent writes to a chunk lose data.
    """

    has_side_effects = True

    def __init__(self, array: Any, compute_slice: Callable[[IndexedBlock], ArraySlice]) -> None:
        self._array = array
        self._compute_slice = compute_slice
        self.state_bytes = 2 * int(np.prod(array.chunks)) * array.dtype.itemsize

    def start(self) -> _PendingChunks:
        return {}

    def update(self, state: _PendingChunks, indexed_block: IndexedBlock) -> _PendingChunks:
        start, values = self._compute_slice(indexed_block)
        if len(values) == 0:
            return state
        chunk_length = self._array.chunks[0]
        last_chunk_index = (start + len(values) - 1) // chunk_length
        for chunk_index in range(start // chunk_length, last_chunk_index + 1):
            offset = chunk_index * chunk_length - start  # The chunk's start, relative to `values`.
            piece = values[max(offset, 0) : offset + chunk_length]
            state = self.merge(
                state, {chunk_index: [piece if len(piece) == chunk_length else piece.copy()]}
            )
        return state

    def merge(self, left: _PendingChunks, right: _PendingChunks) -> _PendingChunks:
        pending = left | right
        chunk_length = self._array.chunks[0]
        for chunk_index in right:
            pieces = left.get(chunk_index, []) + right[chunk_index]
            pending[chunk_index] = pieces
            start = chunk_index * chunk_length
            stop = min(start + chunk_length, self._array.shape[0])
            if sum(map(len, pieces)) == stop - start:
                self._array[start:stop] = np.concatenate(pending.pop(chunk_index))
        return pending

    def finish(self, state: _PendingChunks) -> None:
        assert not state, "The slices must cover the array."
