"""Runs passes over a `TransformedMatrix`, and memoizes its statistics.

A method whose name starts with `get` or `estimate` never starts a pass.
"""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from ..blocks import COLUMNS, FLOAT64, ROWS, Block, IndexedBlock, Moments, Totals
from ..errors import InputError, NoSamplesError
from ..execution import ExecutionConfig, Executor, PartitionSet, Reduction
from ..readers.labeled_matrix import LabeledMatrix
from ..reductions import (
    AxisReduction,
    Backend,
    CpuBackend,
    DataProfile,
    FusedReduction,
    MappedReduction,
    ProfileReduction,
    Scaling,
)
from ..storage.fingerprints import ChangeDetector
from .block_source import RowSizeReduction, cache_transformed_partition
from .matrix import FEATURES, SAMPLES, MemoKey, TransformedMatrix
from .standardization import FeatureStatistics
from .transforms import (
    BoundSampleTransform,
    ReindexFeatures,
    SampleTransform,
    Transform,
    compose_transforms,
    compute_sample_totals,
)

if TYPE_CHECKING:
    from ..execution.cluster import ClusterScheduler
    from ..execution.threads import ThreadScheduler

# A function of a block and an axis. It must be defined at module level, so that it can be pickled.
BlockStatistic = Callable[[Block, int], Totals]

# The range of sums of squares within which float64 products neither underflow nor overflow.
_MIN_SUM_OF_SQUARES = 1e-290
_MAX_SUM_OF_SQUARES = 1e300
# A cache that every task reads may be sent to each worker up to this size. Beyond it, the workers
# need a shared disk.
_MAX_BROADCAST_BYTES = 200_000_000
_STATISTICS_BYTES_PER_COLUMN = 64


class AnnotationTransform(Transform):
    """A transform that cannot run until it is bound to annotations of the samples."""

    @abstractmethod
    def bind_samples(self, context: ExecutionContext, matrix: TransformedMatrix) -> Transform:
        """Return the transform for the samples of `matrix`."""


class ExecutionContext(Executor):
    """An `Executor` for matrices. It owns their caches and their memoized statistics."""

    def __init__(
        self,
        scheduler: ThreadScheduler | ClusterScheduler,
        config: ExecutionConfig,
        stack: ExitStack,
    ) -> None:
        super().__init__(scheduler, config, stack)
        self.backend: Backend = CpuBackend()
        self._profiles = WeakKeyDictionary[MemoKey, DataProfile]()
        self._moments = WeakKeyDictionary[MemoKey, Moments]()
        self._passed_checks = WeakKeyDictionary[MemoKey, set[int]]()
        self._statistics = WeakKeyDictionary[TransformedMatrix, FeatureStatistics]()

    def watch_input(self, data: LabeledMatrix) -> None:
        """Check that the workers can access `data`, and after each pass that it is unchanged."""
        guard = self.input_guard
        if not isinstance(guard, ChangeDetector) or guard.fingerprinter is not data.fingerprinter:
            self.scheduler.check_input(data.locations)
            self.input_guard = ChangeDetector(data.name, data.fingerprinter, data.fingerprinter())

    # Shapes and sizes

    def get_shape(self, matrix: TransformedMatrix) -> tuple[int, int]:
        """Return the numbers of samples and features.

        The sample count is an upper bound until a pass has applied the last sample filter.
        """
        sample_count = matrix.source.shape[0]
        profile = self._profiles.get(matrix.profile_key)
        if profile is not None and matrix.filters_samples:
            sample_count = int(profile.build_sample_mask(sample_count).sum())
        return sample_count, matrix.feature_count

    def get_column_count(self, matrix: TransformedMatrix) -> int:
        """Return the number of columns of each block: samples if feature-major, else features."""
        return self.get_shape(matrix)[0] if matrix.feature_major else matrix.feature_count

    def get_step_shapes(self, matrix: TransformedMatrix) -> list[tuple[int | None, int]]:
        """Return the shape after each recorded step, with None for samples that no pass counted."""
        source_count = matrix.source.shape[0]
        shapes = []
        for record in matrix.step_records:
            sample_count: int | None = source_count
            if record.last_filter is not None:
                profile = self._profiles.get(record.profile_key)
                sample_count = None
                if profile:
                    sample_count = int(profile.build_sample_mask(source_count).sum())
            shapes.append((sample_count, record.feature_count))
        return shapes

    def estimate_reader_bytes(self, matrix: TransformedMatrix) -> int:
        """Return the bytes that a task needs to read: buffers, three blocks and statistics."""
        statistics_bytes = _STATISTICS_BYTES_PER_COLUMN * self.get_column_count(matrix)
        return matrix.blocks.buffer_bytes + 3 * matrix.blocks.block_bytes + statistics_bytes

    # Transforms

    def append_transform(
        self, matrix: TransformedMatrix, *transforms: Transform
    ) -> TransformedMatrix:
        """Return `matrix` followed by `transforms`. Binding one to the samples may take a pass."""
        for transform in transforms:
            if transform.requires_sample_major:
                matrix = self.ensure_major_axis(matrix, SAMPLES)
            # The input check is added first, so that it also runs in any pass of `_bind_samples`.
            matrix = matrix.add_input_check(transform)
            matrix = matrix.append_bound_transform(self._bind_samples(matrix, transform))
        return matrix

    def _bind_samples(self, matrix: TransformedMatrix, transform: Transform) -> Transform:
        if isinstance(transform, AnnotationTransform):
            return transform.bind_samples(self, matrix)
        if isinstance(transform, SampleTransform) and matrix.feature_major:
            totals = self.compute_sample_totals(matrix, transform.compute_totals)
            return BoundSampleTransform(transform, totals)
        return transform

    def append_identity_transform(
        self, matrix: TransformedMatrix, transform: Transform
    ) -> TransformedMatrix:
        """Append a `transform` that changes no value, so that both matrices share their moments."""
        return replace(self.append_transform(matrix, transform), moments_key=matrix.moments_key)

    def select_features(self, matrix: TransformedMatrix, mask: np.ndarray) -> TransformedMatrix:
        """Return `matrix` with the features where `mask` is true, and any memoized moments."""
        reindex = ReindexFeatures(np.where(mask, np.cumsum(mask) - 1, -1))
        selected = replace(
            matrix.append_bound_transform(reindex), feature_indices=matrix.feature_indices[mask]
        )
        if self.has_moments(matrix):
            self._moments[selected.moments_key] = self._moments[matrix.moments_key][mask]
        return selected

    # Passes

    def reduce[Result](
        self, matrix: TransformedMatrix, name: str, reduction: Reduction[Any, Result]
    ) -> Result:
        """Run one pass over the transformed blocks, fused with pending profiles and checks."""
        checks = self.get_pending_checks(matrix)
        # Each entry is (number of preceding transforms, reduction, memo key of its result or None).
        observers: list[tuple[int, Reduction[Any, Any], MemoKey | None]] = [
            (index, check, None) for index, check in checks.items()
        ]
        if matrix.profile_key not in self._profiles:
            profiler = ProfileReduction(matrix.filters_samples, matrix.has_input_values)
            observers.append((len(matrix.transforms), profiler, matrix.profile_key))
            for index, profile_key in self._find_uncounted_filters(matrix).items():
                observers.append((index, ProfileReduction(True), profile_key))
        observers.sort(key=itemgetter(0))

        fused: Reduction[Any, Any] = matrix.apply_sample_weights(reduction)
        stop = len(matrix.transforms)
        for index, observer, _ in reversed(observers):
            later_transforms = compose_transforms(matrix.transforms[index:stop])
            fused = FusedReduction(observer, MappedReduction(later_transforms, fused))
            stop = index
        fused = MappedReduction(matrix.compose_pending_transforms(stop), fused)
        run_pass = partial(
            self.reduce_partitions, name, matrix.blocks.partitions, fused, matrix.max_concurrency
        )
        result: Any
        if fused.has_side_effects:
            result = run_pass()
        else:
            result = self.load_or_compute_pass(matrix, name, fused, run_pass)

        for _, _, key in observers:
            observation, result = result
            if key is not None:
                self._profiles[key] = observation
        self._mark_checks_passed(matrix)
        if observers and self.get_shape(matrix)[0] == 0:
            raise NoSamplesError(
                f"{matrix.source.name}: no sample is left after filtering. Relax the thresholds."
            )
        return result

    def reduce_with_moments[Result](
        self, matrix: TransformedMatrix, name: str, reduction: Reduction[Any, Result]
    ) -> Result:
        """Run a pass whose result has an attribute `moments`, and memoize those moments."""
        result: Any = self.reduce(matrix, name, reduction)
        self._moments.setdefault(matrix.moments_key, result.moments)
        return result

    def memoize_statistics(
        self, matrix: TransformedMatrix, moments: Moments, profile: DataProfile
    ) -> None:
        """Memoize what a pass outside `reduce` has computed."""
        self._moments[matrix.moments_key] = moments
        self._profiles[matrix.profile_key] = profile

    def load_or_compute_pass[Result](
        self, matrix: TransformedMatrix, name: str, task: object, compute: Callable[[], Result]
    ) -> Result:
        """Return the checkpointed result of an equal `task` on an equal matrix, or `compute()`."""
        blocks = matrix.blocks
        depends_on_blocks = isinstance(task, Reduction) and task.requires_fixed_tree
        boundaries = blocks.boundaries if depends_on_blocks else None
        applied_transforms = matrix.transforms[: blocks.applied_transform_count]
        identity = applied_transforms, blocks.feature_major, blocks.request.dtype, boundaries
        return self.load_or_compute(name, (identity, task), compute)

    def _find_uncounted_filters(self, matrix: TransformedMatrix) -> dict[int, MemoKey]:
        """Return the items of `get_filter_keys` for earlier filters that have no profile yet."""
        return {
            prefix_length: key
            for prefix_length, key in matrix.get_filter_keys().items()
            if key is not matrix.profile_key
            and key not in self._profiles
            and prefix_length >= matrix.blocks.applied_transform_count
        }

    def get_pending_checks(self, matrix: TransformedMatrix) -> dict[int, Reduction[Any, None]]:
        """Return the input checks that no pass has run yet, keyed by transform index."""
        passed_indices = self._passed_checks.get(matrix.checks_key, ())
        return {
            index: check
            for index, check in matrix.input_checks.items()
            if index not in passed_indices and index <= len(matrix.transforms)
        }

    def _mark_checks_passed(self, matrix: TransformedMatrix) -> None:
        indices = self.get_pending_checks(matrix)
        self._passed_checks.setdefault(matrix.checks_key, set()).update(indices)

    # Statistics. Each takes at most one pass.

    def compute_profile(self, matrix: TransformedMatrix) -> DataProfile:
        """Return the memoized `DataProfile`, which the first pass over `matrix` collects."""
        if matrix.profile_key not in self._profiles:
            self.reduce(matrix, "counting samples", FusedReduction())
        return self._profiles[matrix.profile_key]

    def compute_sample_mask(self, matrix: TransformedMatrix) -> np.ndarray | None:
        """Return a mask of the source's samples that are kept, or None if there is no filter.

        Raises `NoSamplesError` if the filters keep no sample.
        """
        if not matrix.filters_samples:
            return None
        return self.compute_profile(matrix).build_sample_mask(matrix.source.shape[0])

    def read_sample_names(self, matrix: TransformedMatrix) -> np.ndarray:
        """Return the names of the samples that are kept."""
        samples = matrix.data.samples.with_mask(self.compute_sample_mask(matrix))
        return samples.read_column(samples.coordinate)

    def compute_partition_lengths(self, matrix: TransformedMatrix) -> np.ndarray:
        """Return the number of rows of each partition after the transforms."""
        if self.get_pending_checks(matrix):  # The caller reads the partitions without `reduce`.
            self.reduce(matrix, "checking the counts", FusedReduction())
        boundaries = matrix.blocks.boundaries
        if matrix.feature_major:
            return np.diff(np.searchsorted(matrix.feature_indices, boundaries))
        mask = self.compute_sample_mask(matrix)
        if mask is None:
            return np.diff(boundaries)
        return np.add.reduceat(mask[: boundaries[-1]], boundaries[:-1], dtype=int)

    def has_moments(self, matrix: TransformedMatrix) -> bool:
        """Return whether `compute_moments` would take no pass."""
        return matrix.moments_key in self._moments

    def compute_moments(self, matrix: TransformedMatrix) -> Moments:
        """Return the moments of each feature before centering and scaling. They are memoized."""
        if not self.has_moments(matrix):
            reduction = self.create_moments_reduction(matrix)
            self._moments[matrix.moments_key] = self.reduce(matrix, "feature statistics", reduction)
        return self._moments[matrix.moments_key]

    def compute_totals_and_moments(
        self, matrix: TransformedMatrix, statistic: BlockStatistic, axis_name: str
    ) -> Totals:
        """Return a `statistic` of each sample or feature, and memoize the moments of that pass."""
        measure = partial(_compute_block_statistic, statistic, axis_name)
        fused = FusedReduction(
            self.create_moments_reduction(matrix),
            self.create_axis_reduction(matrix, measure, axis_name),
        )
        self._moments[matrix.moments_key], totals = self.reduce(matrix, "feature statistics", fused)
        return totals

    def compute_feature_totals(self, matrix: TransformedMatrix) -> Totals:
        measure = partial(_compute_block_statistic, compute_totals, FEATURES)
        reduction = self.create_axis_reduction(matrix, measure, FEATURES)
        return self.reduce(matrix, "feature totals", reduction)

    def compute_sample_totals(
        self,
        matrix: TransformedMatrix,
        measure: Callable[[IndexedBlock], Totals] = compute_sample_totals,
    ) -> Totals:
        reduction = self.create_axis_reduction(matrix, measure, SAMPLES)
        return self.reduce(matrix, "sample totals", reduction)

    def create_moments_reduction(self, matrix: TransformedMatrix) -> Reduction[Any, Moments]:
        measure = partial(_compute_block_statistic, _compute_moments, FEATURES)
        return self.create_axis_reduction(matrix, measure, FEATURES)

    def create_axis_reduction(
        self, matrix: TransformedMatrix, measure: Callable[[IndexedBlock], Any], axis_name: str
    ) -> Reduction[Any, Any]:
        """Return the reduction of `measure`, which has an entry for each sample or feature."""
        axis = ROWS if (axis_name == FEATURES) == matrix.feature_major else COLUMNS
        return AxisReduction(measure, axis, self.get_column_count(matrix))

    def compute_scaling(self, matrix: TransformedMatrix) -> Scaling:
        """Return the center and the scale. That takes no pass if both are fixed."""
        if not matrix.standardization.requires_moments:
            return matrix.standardization.fixed
        return self._compute_unchecked_statistics(matrix).scaling

    def compute_statistics(self, matrix: TransformedMatrix) -> FeatureStatistics:
        """Return the feature statistics. Raise `InputError` if `matrix` is zero or overflows."""
        self.check_magnitudes(matrix)
        statistics = self._compute_unchecked_statistics(matrix)
        if not statistics.scaled_moments.sum_of_squares > _MIN_SUM_OF_SQUARES:
            raise self._create_variance_error(matrix)
        return statistics

    def _compute_unchecked_statistics(self, matrix: TransformedMatrix) -> FeatureStatistics:
        if matrix not in self._statistics:
            moments = self.compute_moments(matrix)
            self._statistics[matrix] = FeatureStatistics(moments, matrix.standardization)
        return self._statistics[matrix]

    def check_magnitudes(self, matrix: TransformedMatrix) -> None:
        """Raise `InputError` if the sum of the squared values overflows."""
        if not self.compute_moments(matrix).sum_of_squares < _MAX_SUM_OF_SQUARES:
            raise InputError(
                f"{matrix.source.name} has values so large that their squares overflow. "
                "Rescale it to lie between 1e-140 and 1e140."
            )

    def check_variance(self, matrix: TransformedMatrix) -> None:
        """Raise `InputError` if every feature is constant."""
        scaled_moments = self.compute_statistics(matrix).scaled_moments
        if not scaled_moments.sum_squared_deviations.sum() > _MIN_SUM_OF_SQUARES:
            raise self._create_variance_error(matrix)

    def _create_variance_error(self, matrix: TransformedMatrix) -> InputError:
        cause = "every feature is constant (to 1e-145)"
        if self.get_shape(matrix)[0] == 1:
            cause = "1 sample is left"
        return InputError(f"{matrix.source.name} has no variance to explain: {cause}.")

    # Caching and transposing. `size_bytes` estimates the transformed blocks, and defaults to the
    # size of the input. Blocks beyond `memory_limit_bytes` go to scratch files.

    def cache(
        self, matrix: TransformedMatrix, memory_limit_bytes: int, size_bytes: int | None = None
    ) -> TransformedMatrix:
        """Return `matrix` backed by a cache of its transformed blocks. It takes one pass."""
        size_bytes = size_bytes or matrix.input_bytes
        convert_block = IndexedBlock.to_compact if size_bytes > memory_limit_bytes else None
        blocks = replace(
            matrix.blocks,
            partitions=self._store_blocks(matrix, "caching", memory_limit_bytes, convert_block),
            buffer_bytes=0,
            applied_transform_count=len(matrix.transforms),
            cached_bytes=min(memory_limit_bytes, size_bytes),
        )
        return replace(matrix, blocks=blocks)

    def transpose(
        self, matrix: TransformedMatrix, memory_limit_bytes: int, size_bytes: int | None = None
    ) -> TransformedMatrix:
        """Return `matrix` with the other major axis. It reads the input and a cache once each."""
        self.compute_sample_mask(matrix)  # Raises if no sample is left.
        size_bytes = size_bytes or matrix.input_bytes
        memory_limit_bytes = self.limit_broadcast_cache(
            "Transposing this matrix", memory_limit_bytes, size_bytes
        )
        cache = self._store_blocks(
            matrix, "transposing", memory_limit_bytes, IndexedBlock.transpose
        )
        # Size the blocks for float64 if a later transform unpacks the genotypes.
        unpacks_genotypes = (
            matrix.source.encoding is not None and not matrix.input_blocks.request.keep_packed
        )
        reduction = RowSizeReduction(min_value_bytes=FLOAT64.itemsize if unpacks_genotypes else 0)
        row_sizes = self.reduce_partitions(
            "sizing blocks", cache, reduction, matrix.max_concurrency
        )
        blocks = matrix.blocks.create_transposed(cache, row_sizes)
        boundaries = blocks.boundaries
        # Convert indices among the kept features to indices among the source's features.
        if blocks.feature_major:
            boundaries = np.append(matrix.feature_indices, matrix.source.shape[1])[boundaries]
        blocks = replace(
            blocks,
            boundaries=boundaries,
            applied_transform_count=len(matrix.transforms),
            cached_bytes=min(memory_limit_bytes, size_bytes),
        )
        return replace(matrix, blocks=blocks)

    def ensure_major_axis(
        self, matrix: TransformedMatrix, axis_name: str, available_bytes: int | None = None
    ) -> TransformedMatrix:
        """Return `matrix` with blocks whose rows are `axis_name`, transposed if necessary.

        With `available_bytes`, the transposed copy takes half of that. Without it, the copy is
        also cached for repeated passes, in memory that the readers leave unused.
        """
        if matrix.feature_major == (axis_name == FEATURES):
            return matrix
        if available_bytes is not None:
            return self.transpose(matrix, available_bytes // 2)
        reader_bytes = matrix.max_concurrency * self.estimate_reader_bytes(matrix)
        # The transpose and the cache each use a quarter of the remaining memory, which leaves half
        # for the caller's reduction states.
        memory_limit_bytes = (self.budget.available_bytes - reader_bytes) // 4
        return self.cache(self.transpose(matrix, memory_limit_bytes), memory_limit_bytes)

    def limit_broadcast_cache(self, purpose: str, memory_limit_bytes: int, size_bytes: int) -> int:
        """Return the memory limit of a cache that every task reads: 0 on a cluster."""
        if size_bytes > _MAX_BROADCAST_BYTES:
            self.require_scratch_directory(purpose)
        return 0 if self.scheduler.is_remote else memory_limit_bytes

    def _store_blocks(
        self,
        matrix: TransformedMatrix,
        name: str,
        memory_limit_bytes: int,
        convert_block: Callable[[IndexedBlock], IndexedBlock] | None,
    ) -> PartitionSet:
        """Cache the transformed blocks, and run the pending input checks in the same pass."""
        partitions = matrix.blocks.partitions
        store = partial(
            cache_transformed_partition,
            matrix.compose_pending_transforms(),
            matrix.blocks.block_bytes,
            convert_block,
            memory_limit_bytes / len(partitions.partitions),
            self.scratch_directory,
        )
        checks = [
            MappedReduction(matrix.compose_pending_transforms(index), check)
            for index, check in self.get_pending_checks(matrix).items()
        ]
        if not checks:
            return self.map_partitions(name, partitions, store, matrix.max_concurrency)
        cache, _ = self.map_and_reduce_partitions(
            name, partitions, store, FusedReduction(*checks), matrix.max_concurrency
        )
        self._mark_checks_passed(matrix)
        return cache


def compute_totals(block: Block, axis: int) -> Totals:
    """Return the sums and the counts of non-zero and negative values, as a `BlockStatistic`."""
    return block.compute_totals(axis)


def _compute_moments(block: Block, axis: int) -> Moments:
    return block.compute_moments(axis)


def _compute_block_statistic(
    statistic: Callable[[Block, int], Any], axis_name: str, indexed_block: IndexedBlock
) -> Any:
    axis = indexed_block.feature_axis if axis_name == FEATURES else indexed_block.sample_axis
    return statistic(indexed_block.block, axis)
