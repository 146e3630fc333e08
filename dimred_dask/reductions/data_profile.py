"""Statistics that the first pass over a matrix collects in addition to its result."""

from dataclasses import astuple, dataclass
from typing import Self

import numpy as np

from ..blocks import GenotypeBlock, IndexedBlock, SparseBlock
from ..execution import Reduction

# Counts have a long tail: their maximum is hundreds of times their mean non-zero value. Ratings,
# scores and pixels fill a bounded range, so that this ratio is small.
_MIN_TAIL_RATIO = 10
_SATURATED_PIXELS = 2**8 - 1, 2**16 - 1


@dataclass(frozen=True)
class IntegerProfile:
    """Exact totals of non-negative integers. They are incomplete unless `is_integer`."""

    is_integer: bool = True
    entry_count: int = 0
    nonzero_count: int = 0
    total: float = 0
    max_value: float = 0

    @classmethod
    def from_block(cls, indexed_block: IndexedBlock) -> Self:
        block = indexed_block.raw_block
        count_sums = None if isinstance(block, GenotypeBlock) else block.sum_counts()
        if count_sums is None:
            return cls(is_integer=False)
        nonzero_count, total = count_sums
        entry_count = len(indexed_block.samples) * len(indexed_block.features)
        return cls(True, entry_count, nonzero_count, total, block.compute_max())

    def __add__(self, other: IntegerProfile) -> IntegerProfile:
        return IntegerProfile(
            self.is_integer and other.is_integer,
            self.entry_count + other.entry_count,
            self.nonzero_count + other.nonzero_count,
            self.total + other.total,
            max(self.max_value, other.max_value),
        )


@dataclass(frozen=True)
class DataProfile:
    """The retained samples, the sparsity and the integer profile of a matrix."""

    # Masks of the retained samples, each with its start index.
    sample_masks: list[tuple[int, np.ndarray]]
    is_sparse: bool = False
    # The fields of an `IntegerProfile`, as a tuple that a checkpoint can store.
    integer_profile: tuple[bool, int, int, float, float] = (False, 0, 0, 0, 0)

    @property
    def resembles_counts(self) -> bool:
        """Whether all values are non-negative integers, with zeros and a long tail."""
        profile = IntegerProfile(*self.integer_profile)
        if not profile.is_integer or not 0 < profile.nonzero_count < profile.entry_count:
            return False
        has_long_tail = profile.max_value >= _MIN_TAIL_RATIO * profile.total / profile.nonzero_count
        return has_long_tail and profile.max_value not in _SATURATED_PIXELS

    def build_sample_mask(self, sample_count: int) -> np.ndarray:
        """Return a mask of the retained samples among `sample_count` input samples."""
        mask = np.zeros(sample_count, bool)
        for start, block_mask in self.sample_masks:
            mask[start : start + len(block_mask)] = block_mask
        return mask


class ProfileReduction(Reduction[DataProfile, DataProfile]):
    """Computes `DataProfile`.

    `filtered` enables the sample mask. `profile_values` enables `DataProfile.resembles_counts`,
    which may require reading every value.
    """

    def __init__(self, filtered: bool, profile_values: bool = False) -> None:
        self._filtered = filtered
        self._profile_values = profile_values

    def start(self) -> DataProfile:
        return DataProfile(
            [], integer_profile=astuple(IntegerProfile(is_integer=self._profile_values))
        )

    def update(self, state: DataProfile, indexed_block: IndexedBlock) -> DataProfile:
        sample_masks = []
        if self._filtered and not (indexed_block.feature_major and state.sample_masks):
            mask = np.zeros(indexed_block.samples[-1] - indexed_block.samples[0] + 1, bool)
            mask[indexed_block.samples - indexed_block.samples[0]] = True
            sample_masks.append((int(indexed_block.samples[0]), mask))
        profile = IntegerProfile(*state.integer_profile)
        if profile.is_integer:
            profile += IntegerProfile.from_block(indexed_block)
        is_sparse = state.is_sparse or isinstance(indexed_block.raw_block, SparseBlock)
        return DataProfile(state.sample_masks + sample_masks, is_sparse, astuple(profile))

    def merge(self, left: DataProfile, right: DataProfile) -> DataProfile:
        profile = IntegerProfile(*left.integer_profile) + IntegerProfile(*right.integer_profile)
        return DataProfile(
            left.sample_masks + right.sample_masks,
            left.is_sparse or right.is_sparse,
            astuple(profile),
        )

    def finish(self, state: DataProfile) -> DataProfile:
        return state
