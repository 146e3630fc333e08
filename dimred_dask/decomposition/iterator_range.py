"""The sketch Y of an iterator, from which the scores are computed after its rows are discarded.

`iterator_sketch` defines the terms chain, archive and transfer.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np

from ..blocks import DenseBlock, IndexedBlock
from ..execution.cache import CachedPartition, cache_partition
from ..matrix import ExecutionContext
from ..reductions.sketch import BlockRange
from ..storage.scratch import report_full_scratch
from ..storage.temporary_arrays import ScratchDirectory

# On disk, Y is truncated to this fraction of the size of its input rows, but keeps at least
# `_MIN_OVERSAMPLING` more columns than there are components.
_MAX_SCRATCH_FRACTION = 1 / 16
_MIN_OVERSAMPLING = 10
_BLOCKS_PER_PARTITION = 8

ARCHIVE = -1  # The chain index of the sketch to which the other chains transfer their weight.


@dataclass(frozen=True)
class Transfer:
    """The linear map from the sketches of `chain` and the archive after a transfer to before it."""

    chain: int
    # The stack of both earlier sketches is about `transition` times the stack of the later ones.
    transition: np.ndarray


@dataclass(frozen=True)
class _Entry:
    chain: int
    arrays: dict[str, np.ndarray] | Path  # The samples and the fields of a `BlockRange`.


class RangeStack:
    """The `BlockRange` of each update: in memory up to `memory_limit_bytes`, and then on disk."""

    def __init__(
        self, context: ExecutionContext, memory_limit_bytes: int, component_count: int
    ) -> None:
        self._context = context
        self._memory_limit_bytes = memory_limit_bytes
        self._min_column_count = component_count + _MIN_OVERSAMPLING
        self._entries: list[_Entry | Transfer] = []
        self._byte_count = 0

    @cached_property
    def _directory(self) -> ScratchDirectory:
        # The workers read the scores from it, possibly after the job has ended.
        self._context.require_scratch_directory("Keeping the sketch")
        return ScratchDirectory(self._context.scratch_parent)

    def push(
        self, chain: int, samples: np.ndarray, block_range: BlockRange, input_bytes: int
    ) -> None:
        """Store the result of an update of `chain` with `samples`, of size `input_bytes`."""
        arrays = {"samples": samples, "rows": block_range.rows, "mean": block_range.mean}
        if block_range.transition is not None:
            arrays["transition"] = block_range.transition
        self._byte_count += sum(array.nbytes for array in arrays.values())
        if self._byte_count <= self._memory_limit_bytes:
            self._entries.append(_Entry(chain, arrays))
            return
        if block_range.transition is not None:
            # The rows of a refreshed sketch are in descending order of their norms, so the first
            # columns of Y contribute the most to the scores.
            column_count = int(_MAX_SCRATCH_FRACTION * input_bytes / block_range.rows[:, 0].nbytes)
            arrays["rows"] = block_range.rows[:, : max(column_count, self._min_column_count)]
        path = self._directory.create_file_path()
        with report_full_scratch(self._context.scratch_parent), path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        self._entries.append(_Entry(chain, path))

    def push_transfer(self, transfer: Transfer) -> None:
        """Store `transfer` in memory. The number of transfers is logarithmic in the row count."""
        self._entries.append(transfer)

    def convert_to_scores(
        self,
        chain_coefficients: Mapping[int, np.ndarray],
        center: np.ndarray,
        weights: np.ndarray,
        dtype: np.dtype,
    ) -> list[list[CachedPartition]]:
        """Empty the stack, and return the partitions of the scores, as in a `RangeSketch`.

        The scores of a block are its rows of Y multiplied by coefficients, plus the scores of its
        mean, (mean − `center`) · `weights`. `chain_coefficients` apply to the last block of each
        chain. Each transition converts them to those of the chain's previous block.
        """
        coefficients = dict(chain_coefficients)
        components = np.arange(weights.shape[1])
        available_bytes = self._memory_limit_bytes
        blocks = []
        while self._entries:
            entry = self._entries.pop()
            chain = entry.chain
            if isinstance(entry, Transfer):
                stacked = entry.transition @ np.vstack([coefficients[chain], coefficients[ARCHIVE]])
                coefficients[chain], coefficients[ARCHIVE] = np.split(stacked, 2)
                continue
            samples, block_range = _load_entry(entry)
            scores = block_range.rows @ coefficients[chain][: block_range.rows.shape[1]]
            scores += (block_range.mean - center) @ weights
            if block_range.transition is not None:
                coefficients[chain] = block_range.transition @ coefficients[chain]
            block = IndexedBlock(DenseBlock(scores.astype(dtype)), samples, components, False)
            available_bytes -= block.nbytes
            directory = None if available_bytes >= 0 else self._directory
            blocks.append(cache_partition([block], 0, directory))
        return [list(group) for group in batched(blocks[::-1], _BLOCKS_PER_PARTITION, strict=False)]


def _load_entry(entry: _Entry) -> tuple[np.ndarray, BlockRange]:
    """Return the samples and the range of `entry`, and delete its file."""
    arrays = entry.arrays
    if isinstance(arrays, Path):
        path = arrays
        with np.load(path) as file_arrays:
            arrays = dict(file_arrays)
        path.unlink()
    return arrays["samples"], BlockRange(arrays["rows"], arrays["mean"], arrays.get("transition"))
