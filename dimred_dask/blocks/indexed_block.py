"""A block with the indices of its samples and features in the matrix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .block import COLUMNS, ROWS, Block
from .masked import MaskedBlock


@dataclass(frozen=True)
class IndexedBlock:
    """All features of some samples or, if `feature_major`, all samples of some features.

    It may be a view of a reader's buffer, and is then valid only until the next block is read.
    """

    raw_block: Block  # Before the deferred transforms.
    samples: np.ndarray  # Sample indices in the input.
    features: np.ndarray  # Feature indices, among the features that earlier transforms kept.
    feature_major: bool
    # Transforms that do not depend on the feature are deferred, so that they are never applied to
    # features that a later transform drops.
    deferred_transforms: tuple[Callable[[Block], Block], ...] = ()

    @classmethod
    def from_axis_indices(
        cls, block: Block, rows: np.ndarray, columns: np.ndarray, feature_major: bool
    ) -> IndexedBlock:
        """Create an instance from the indices of the block's `rows` and `columns`."""
        samples, features = (columns, rows) if feature_major else (rows, columns)
        return cls(block, samples, features, feature_major)

    @classmethod
    def concatenate(cls, indexed_blocks: Sequence[IndexedBlock], axis: int) -> IndexedBlock:
        """Return the concatenation of `indexed_blocks` along `axis`, in new memory."""
        first = indexed_blocks[0]
        blocks = [indexed_block.block for indexed_block in indexed_blocks]
        # A reader returns a `MaskedBlock` only for the blocks that have a missing value.
        is_masked = any(isinstance(block, MaskedBlock) for block in blocks)
        block = (MaskedBlock if is_masked else type(blocks[0])).concatenate(blocks, axis)
        axis_indices = [indices.copy() for indices in first.axis_indices]
        axis_indices[axis] = np.concatenate(
            [indexed_block.axis_indices[axis] for indexed_block in indexed_blocks]
        )
        return cls.from_axis_indices(
            block, axis_indices[ROWS], axis_indices[COLUMNS], first.feature_major
        )

    @cached_property
    def block(self) -> Block:
        """The block with the deferred transforms applied."""
        block = self.raw_block
        for transform in self.deferred_transforms:
            block = transform(block)
        return block

    @property
    def feature_axis(self) -> int:
        return ROWS if self.feature_major else COLUMNS

    @property
    def sample_axis(self) -> int:
        return 1 - self.feature_axis

    @property
    def axis_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the block's rows and of its columns."""
        return (
            (self.features, self.samples) if self.feature_major else (self.samples, self.features)
        )

    @property
    def nbytes(self) -> int:
        return self.raw_block.nbytes + self.samples.nbytes + self.features.nbytes

    def with_block(self, block: Block) -> IndexedBlock:
        """Return a copy with `block` in place of the block and its deferred transforms."""
        return replace(self, raw_block=block, deferred_transforms=())

    def defer_transform(self, transform: Callable[[Block], Block]) -> IndexedBlock:
        """Return a copy with `transform` appended to the deferred transforms."""
        return replace(self, deferred_transforms=(*self.deferred_transforms, transform))

    def select_samples(self, mask: np.ndarray) -> IndexedBlock:
        block = self.block if mask.all() else self.block.take(self.sample_axis, mask)
        return replace(self, raw_block=block, samples=self.samples[mask], deferred_transforms=())

    def reindex_features(self, feature_indices: np.ndarray) -> IndexedBlock:
        """Assign the features new `feature_indices`, and drop those with a negative index."""
        mask = feature_indices >= 0
        block = self.raw_block if mask.all() else self.raw_block.take(self.feature_axis, mask)
        return replace(self, raw_block=block, features=feature_indices[mask])

    def slice_rows(self, start: int, stop: int) -> IndexedBlock:
        rows, columns = self.axis_indices
        return self.from_axis_indices(
            self.block.slice_rows(start, stop), rows[start:stop], columns, self.feature_major
        )

    def select_columns(self, mask: np.ndarray) -> IndexedBlock:
        rows, columns = self.axis_indices
        block = self.block if mask.all() else self.block.take(COLUMNS, mask)
        return self.from_axis_indices(block, rows, columns[mask], self.feature_major)

    def transpose(self) -> IndexedBlock:
        return IndexedBlock(
            self.block.transpose(), self.samples, self.features, not self.feature_major
        )

    def to_compact(self) -> IndexedBlock:
        return self.with_block(self.block.to_compact())

    def locate_value(self, offset: int) -> tuple[int, int]:
        """Return the sample and feature indices of the stored value at flat index `offset`."""
        cell = self.block.locate_value(offset)
        return self.samples[cell[self.sample_axis]], self.features[cell[self.feature_axis]]


def coalesce_blocks(
    indexed_blocks: Iterable[IndexedBlock], block_bytes: int
) -> Iterator[IndexedBlock]:
    """Yield copies of `indexed_blocks`, with adjacent small ones concatenated up to `block_bytes`.

    Fewer blocks make a pass faster, because each block has a fixed overhead.
    """
    pending: list[IndexedBlock] = []
    for indexed_block in indexed_blocks:
        copy = IndexedBlock.concatenate([indexed_block], ROWS)
        if pending and sum(buffered.nbytes for buffered in pending) + copy.nbytes > block_bytes:
            yield _flush(pending)
        pending.append(copy)
    if pending:
        yield _flush(pending)


def _flush(pending: list[IndexedBlock]) -> IndexedBlock:
    """Return the concatenation of `pending`, and clear that list to free its memory."""
    joined = pending[0] if len(pending) == 1 else IndexedBlock.concatenate(pending, ROWS)
    pending.clear()
    return joined
