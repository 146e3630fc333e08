"""Caching of blocks between passes: in memory up to a limit, and in scratch files beyond it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from uuid import uuid4

import numpy as np

from ..blocks import Block, IndexedBlock
from ..storage.scratch import create_scratch_error
from ..storage.temporary_arrays import ScratchDirectory

_ALIGNMENT = 64


@dataclass(frozen=True)
class _SpilledBlock:
    """A block whose arrays are stored in one file, which is memory-mapped for reading."""

    path: Path
    encoding: type[Block]
    shape: tuple[int, int]
    feature_major: bool
    # The file offset, dtype and shape of each array.
    arrays: list[tuple[int, np.dtype, tuple[int, ...]]]
    owner: ScratchDirectory | None  # Holding this reference prevents the deletion of the file.

    @classmethod
    def write(
        cls, directory: Path | ScratchDirectory, indexed_block: IndexedBlock
    ) -> _SpilledBlock:
        owner = None
        if isinstance(directory, ScratchDirectory):
            owner, directory = directory, directory.path
        path = directory / uuid4().hex
        block = indexed_block.block
        arrays = [*indexed_block.axis_indices, *block.to_arrays()]
        padded_sizes = (-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)
        offsets = accumulate(padded_sizes, initial=0)
        array_specs = [
            (offset, array.dtype, array.shape)
            for offset, array in zip(offsets, arrays, strict=False)
        ]
        try:
            with path.open("wb") as file:
                for array in arrays:
                    file.write(np.ascontiguousarray(array).data)
                    file.write(bytes(-array.nbytes % _ALIGNMENT))
        except OSError as error:
            raise create_scratch_error(directory.parent, error) from error
        return cls(path, type(block), block.shape, indexed_block.feature_major, array_specs, owner)

    def read(self) -> IndexedBlock:
        # Copy-on-write, because read-only arrays would make Numba compile every kernel twice.
        buffer = np.memmap(self.path, mode="c")
        rows, columns, *arrays = (
            np.ndarray(shape, dtype, buffer, offset) for offset, dtype, shape in self.arrays
        )
        block = self.encoding.from_arrays(self.shape, arrays)
        return IndexedBlock.from_axis_indices(block, rows, columns, self.feature_major)


@dataclass(frozen=True)
class CachedPartition:
    """The cached blocks of one partition."""

    indexed_blocks: list[IndexedBlock | _SpilledBlock]

    def __iter__(self) -> Iterator[IndexedBlock]:
        return (
            entry if isinstance(entry, IndexedBlock) else entry.read()
            for entry in self.indexed_blocks
        )

    @property
    def uses_job_scratch(self) -> bool:
        """Whether any block is in a file that is deleted when the job ends."""
        return any(
            isinstance(entry, _SpilledBlock) and entry.owner is None
            for entry in self.indexed_blocks
        )

    def __sizeof__(self) -> int:
        return sum(entry.nbytes for entry in self.indexed_blocks if isinstance(entry, IndexedBlock))


def cache_partition(
    indexed_blocks: Iterable[IndexedBlock],
    available_bytes: float,
    directory: Path | ScratchDirectory | None,
) -> CachedPartition:
    """Cache `indexed_blocks`, which must own their memory.

    Blocks that exceed `available_bytes` are spilled to `directory`, unless it is None. A
    `ScratchDirectory` is kept for as long as any of its blocks is referenced.
    """
    entries: list[IndexedBlock | _SpilledBlock] = []
    for indexed_block in indexed_blocks:
        if indexed_block.nbytes <= available_bytes or directory is None:
            available_bytes -= indexed_block.nbytes
            entries.append(indexed_block)
        else:
            entries.append(_SpilledBlock.write(directory, indexed_block))
    return CachedPartition(entries)
