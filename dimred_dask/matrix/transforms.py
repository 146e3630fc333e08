"""Transforms: fitted functions of one block. This module has the base classes and the selections.

A transform that a model stores is a dataclass of numbers and arrays, whose field names are keys of
the stored format. Each transform that belongs to one preprocessing step is defined beside it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ..blocks import GenotypeBlock, IndexedBlock, Totals
from ..execution import Reduction
from ..execution.workers import check_cancelled
from ..readers.stacked_source import Alignment
from ..stored_fields import stored_as

BlockFunction = Callable[[IndexedBlock], Iterator[IndexedBlock]]

# A transform that makes sparse blocks dense gets slices of at most this many values.
MAX_DENSE_VALUES = 1 << 22


class Transform(ABC):
    """A function from one block to another."""

    runs_after_cache: ClassVar[bool] = False  # True if its output is dense or needs the moments.
    requires_sample_major: ClassVar[bool] = False
    only_selects: ClassVar[bool] = False  # True if it only moves or drops features.
    # Whether the moments of its input stay memoized, for a later step that undoes it.
    retains_input_moments: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock: ...

    @property
    def filters_samples(self) -> bool:
        """Whether the transform may drop samples."""
        return False

    def densifies(self, later_transforms: tuple[Transform, ...]) -> bool:
        """Return whether the transform densifies sparse blocks if `later_transforms` follow it."""
        return False

    def create_input_check(self, member_boundaries: np.ndarray) -> Reduction[Any, None] | None:
        """Return a reduction that validates its whole input, and raises in `finish`."""
        return None

    def to_serializable(self) -> Transform | None:
        """Return the transform to store, without per-sample data, or None if it is not stored."""
        return self


class SampleTransform(Transform):
    """A transform that depends on per-sample totals, which it computes from each block."""

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return self.apply_totals(self.compute_totals(indexed_block), indexed_block)

    def compute_totals(self, indexed_block: IndexedBlock) -> Totals:
        """Return totals that are additive over features, unless `requires_sample_major`."""
        return compute_sample_totals(indexed_block)

    @abstractmethod
    def apply_totals(self, totals: Totals, indexed_block: IndexedBlock) -> IndexedBlock:
        """Transform a block, given the `totals` of its samples over all features."""


@dataclass(frozen=True)
class BoundSampleTransform(Transform):
    """A `SampleTransform` for feature-major blocks, with the totals from an earlier pass."""

    transform: SampleTransform
    totals: Totals

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return self.transform.apply_totals(self.totals, indexed_block)

    @property
    def filters_samples(self) -> bool:
        return self.transform.filters_samples

    def densifies(self, later_transforms: tuple[Transform, ...]) -> bool:
        return self.transform.densifies(later_transforms)

    def to_serializable(self) -> Transform:
        return self.transform


@dataclass(frozen=True)
class ReindexFeatures(Transform):
    """Moves feature j to the index `new_indices[j]`, or drops it if that is negative."""

    only_selects = True

    new_indices: np.ndarray = field(metadata=stored_as("numbers"))

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.reindex_features(self.new_indices[indexed_block.features])


@dataclass(frozen=True)
class AlignFeatures(Transform):
    """Moves the values into another feature order, and fills in the features that are absent."""

    only_selects = True

    alignment: Alignment

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return self.alignment(indexed_block)


@dataclass(frozen=True)
class SwapAlleles(Transform):
    """Counts the other allele at the variants where `is_swapped` is true."""

    is_swapped: np.ndarray

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        assert isinstance(indexed_block.block, GenotypeBlock)
        is_swapped = self.is_swapped[indexed_block.features]
        return (
            indexed_block.with_block(indexed_block.block.swap_alleles(is_swapped))
            if is_swapped.any()
            else indexed_block
        )


@dataclass(frozen=True)
class MaskSamples(Transform):
    """Keeps the source's samples where `mask` is true. It is not stored with a model."""

    filters_samples = True

    mask: np.ndarray

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.select_samples(self.mask[indexed_block.samples])

    def to_serializable(self) -> None:
        return None


def compute_sample_totals(indexed_block: IndexedBlock) -> Totals:
    """Return the sum and the counts of non-zero and negative values of each sample."""
    return indexed_block.block.compute_totals(indexed_block.sample_axis)


def find_kept_features(transforms: tuple[Transform, ...], feature_count: int) -> np.ndarray:
    """Return the input indices of the features that `transforms` keep."""
    indices = np.arange(feature_count)
    for transform in transforms:
        if isinstance(transform, ReindexFeatures):
            indices = indices[transform.new_indices >= 0]
    return indices


def compose_transforms(transforms: tuple[Transform, ...]) -> BlockFunction:
    """Return a function that applies `transforms` to a block, and yields the resulting blocks.

    It yields no block if filters drop everything, and one per row slice if a transform densifies.
    """
    return partial(_apply_transforms, transforms)


def _apply_transforms(
    transforms: tuple[Transform, ...], indexed_block: IndexedBlock
) -> Iterator[IndexedBlock]:
    check_cancelled()  # This runs for every block of every pass, so it is the cancellation point.
    for index, transform in enumerate(transforms):
        row_count, column_count = map(len, indexed_block.axis_indices)
        max_row_count = max(1, MAX_DENSE_VALUES // column_count)
        if row_count > max_row_count and transform.densifies(transforms[index + 1 :]):
            for start in range(0, row_count, max_row_count):
                rows = indexed_block.slice_rows(start, start + max_row_count)
                yield from _apply_transforms(transforms[index:], rows)
            return
        indexed_block = transform(indexed_block)
        if not len(indexed_block.samples) or not len(indexed_block.features):
            return
    yield indexed_block
