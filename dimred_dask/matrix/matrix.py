"""The immutable description of a preprocessed matrix."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..blocks import IndexedBlock
from ..blocks.weighted import apply_weights
from ..execution import Reduction
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.source import ReadRequest, Source
from ..reductions import MappedReduction
from ..storage.labels import Column
from .block_source import BlockSource
from .feature_skipping import skip_dropped_features
from .standardization import Standardization
from .transforms import BlockFunction, ReindexFeatures, Transform, compose_transforms

SAMPLES = "samples"
FEATURES = "features"


class MemoKey:
    """The identity under which an `ExecutionContext` memoizes a statistic.

    Matrices for which the statistic is equal share one key, and therefore the pass that computes
    it. The context frees the statistic when no matrix has its key any more.
    """


@dataclass(frozen=True)
class StepRecord:
    """The state from which the shape of a matrix after one recipe step is derived."""

    last_filter: Transform | None
    profile_key: MemoKey
    feature_count: int


@dataclass(frozen=True, eq=False)
class TransformedMatrix:
    """The lazy matrix (transforms(source) − center) · scale, which an `ExecutionContext` reads.

    The transforms run on each block. The center and the scale enter only in products, so sparse
    blocks stay sparse. `standardization` specifies how to derive them from the feature moments
    instead of holding the vectors, so that one pass can compute the moments and a Gram matrix.
    """

    data: LabeledMatrix
    input_blocks: BlockSource  # Reads the source.
    blocks: BlockSource  # The blocks that passes read: `input_blocks`, a cache or a transpose.
    max_concurrency: int  # The maximum number of tasks that process its blocks at once.
    feature_indices: np.ndarray  # The source's features that the transforms keep.
    transforms: tuple[Transform, ...] = ()
    standardization: Standardization = field(default_factory=Standardization)
    step_records: tuple[StepRecord, ...] = ()
    # Checks of a transform's whole input, keyed by the transform's index. The next pass runs them.
    input_checks: Mapping[int, Reduction[Any, None]] = field(default_factory=dict)
    # The columns that steps add to the samples of a result, with one entry per source sample.
    sample_coordinates: Mapping[str, Column] = field(default_factory=dict)
    # The weight of each source sample, which applies to the blocks that a reduction gets.
    sample_weights: np.ndarray | None = None

    checks_key: MemoKey = field(default_factory=MemoKey)  # Shared with all derived matrices.
    profile_key: MemoKey = field(default_factory=MemoKey)  # Changes with each filter of samples.
    filter_keys: tuple[MemoKey, ...] = ()  # The `profile_key` after each filter of samples.
    moments_key: MemoKey = field(default_factory=MemoKey)  # Changes with each transform.
    # The `moments_key` before each transform that `retains_input_moments`, keyed by its index.
    prefix_moments_keys: Mapping[int, MemoKey] = field(default_factory=dict)

    @classmethod
    def from_data(
        cls, data: LabeledMatrix, request: ReadRequest, max_concurrency: int
    ) -> TransformedMatrix:
        """Describe `data` without transforms, divided into blocks according to `request`."""
        blocks = BlockSource.from_source(data.source, request)
        return cls(data, blocks, blocks, max_concurrency, np.arange(data.shape[1]))

    @property
    def source(self) -> Source:
        return self.data.source

    @property
    def feature_major(self) -> bool:
        """Whether the rows of its blocks are features."""
        return self.blocks.feature_major

    @property
    def feature_count(self) -> int:
        return len(self.feature_indices)

    @property
    def dtype(self) -> np.dtype:
        """The type in which the source is read."""
        return self.input_blocks.request.dtype

    @property
    def input_bytes(self) -> int:
        """An estimate of the total size of the blocks that are read from the source."""
        source = self.source
        value_count = source.nnz
        if source.can_skip_features:
            value_count = source.shape[0] * self.feature_count
        return int(value_count * source.get_bytes_per_value(self.dtype))

    @property
    def filters_samples(self) -> bool:
        return any(transform.filters_samples for transform in self.transforms)

    @property
    def has_input_values(self) -> bool:
        """Whether the transforms only select samples and features."""
        return all(
            transform.filters_samples or transform.only_selects for transform in self.transforms
        )

    @property
    def serializable_transforms(self) -> tuple[Transform, ...]:
        """The transforms as a model stores them, without per-sample data."""
        return tuple(filter(None, (transform.to_serializable() for transform in self.transforms)))

    def get_filter_keys(self) -> dict[int, MemoKey]:
        """Map each `n` where `transforms[:n]` ends with a sample filter to its `profile_key`."""
        prefix_lengths = (
            length for length, item in enumerate(self.transforms, 1) if item.filters_samples
        )
        return dict(zip(prefix_lengths, self.filter_keys, strict=False))

    def compose_pending_transforms(self, stop: int | None = None) -> BlockFunction:
        """Return the transforms before index `stop` that `blocks` has not applied yet."""
        return compose_transforms(self.transforms[self.blocks.applied_transform_count : stop])

    def add_input_check(self, transform: Transform) -> TransformedMatrix:
        """Return the matrix with the input check, if any, of the `transform` that comes next."""
        check = transform.create_input_check(self.source.member_boundaries)
        if check is None:
            return self
        return replace(self, input_checks={**self.input_checks, len(self.transforms): check})

    def append_bound_transform(self, transform: Transform) -> TransformedMatrix:
        """Append a `transform` that needs no per-sample data, or is already bound to it."""
        prefix_keys = dict(self.prefix_moments_keys)
        if (transform.to_serializable() or transform).retains_input_moments:
            prefix_keys[len(self.transforms)] = self.moments_key
        new_filter_keys = (MemoKey(),) if transform.filters_samples else ()
        transforms = *self.transforms, transform
        blocks = self.blocks
        # An input check needs the features that a later transform drops.
        if isinstance(transform, ReindexFeatures) and not self.input_checks:
            blocks = skip_dropped_features(self.source, blocks, transforms)
        return replace(
            self,
            blocks=blocks,
            transforms=transforms,
            profile_key=new_filter_keys[0] if new_filter_keys else self.profile_key,
            filter_keys=self.filter_keys + new_filter_keys,
            moments_key=MemoKey(),
            prefix_moments_keys=prefix_keys,
        )

    def remove_transforms(self, indices: Collection[int]) -> TransformedMatrix:
        """Return the matrix without the transforms at `indices`, none of which may be a filter."""
        transforms = tuple(
            transform for index, transform in enumerate(self.transforms) if index not in indices
        )
        first_index = min(indices)
        is_prefix = len(transforms) == first_index
        prefix_key = self.prefix_moments_keys.get(first_index) if is_prefix else None
        return replace(self, transforms=transforms, moments_key=prefix_key or MemoKey())

    def add_sample_coordinates(self, columns: Mapping[str, Column]) -> TransformedMatrix:
        """Return the matrix with `columns` added to its `sample_coordinates`."""
        return replace(self, sample_coordinates={**self.sample_coordinates, **columns})

    def with_sample_weights(self, sample_weights: np.ndarray | None) -> TransformedMatrix:
        if sample_weights is self.sample_weights:
            return self
        return replace(self, sample_weights=sample_weights, moments_key=MemoKey())

    def apply_sample_weights[State, Result](
        self, reduction: Reduction[State, Result]
    ) -> Reduction[State, Result]:
        """Return `reduction` over the weighted blocks."""
        if self.sample_weights is None:
            return reduction
        return MappedReduction(partial(_iter_weighted_block, self.sample_weights), reduction)

    def with_standardization(self, standardization: Standardization) -> TransformedMatrix:
        return replace(self, standardization=standardization)

    def with_max_concurrency(self, max_concurrency: int) -> TransformedMatrix:
        return replace(self, max_concurrency=max_concurrency)

    def record_step(self) -> TransformedMatrix:
        """Return the matrix with a `StepRecord` of its current shape."""
        filters = (
            transform for transform in reversed(self.transforms) if transform.filters_samples
        )
        record = StepRecord(next(filters, None), self.profile_key, self.feature_count)
        return replace(self, step_records=(*self.step_records, record))


def _iter_weighted_block(
    sample_weights: np.ndarray, indexed_block: IndexedBlock
) -> Iterator[IndexedBlock]:
    """Yield the weighted block, or nothing if all weights are zero: its mean is undefined."""
    if sample_weights[indexed_block.samples].any():
        yield apply_weights(sample_weights, indexed_block)
