"""Linkage disequilibrium (LD) pruning, in parallel segments of the variants.

The greedy rule is sequential: its state is the set of kept variants in the current window. A
segment that starts inside a chromosome therefore first prunes a warm-up range, after which its
state almost always equals that of the preceding segment. If it does not, the segment is pruned
again from the preceding segment's state, so the result never depends on the segments.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise

import numpy as np
from dask.task_spec import List, Task

from ..blocks import Block, IndexedBlock, PackedGenotypeBlock
from ..errors import InputError
from ..execution import PartitionSet
from ..kernels import linkage, packed
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.transforms import BlockFunction
from .loci import Loci

_SEGMENTS_PER_THREAD = 4
# The warm-up range before a segment spans `_WARM_UP_VARIANTS` variants plus `_WARM_UP_WINDOWS` LD
# windows.
_WARM_UP_VARIANTS = 256
_WARM_UP_WINDOWS = 4


def prune_ld(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    loci: Loci,
    max_r2: float,
    window_variants: int,
    window_bases: int,
) -> np.ndarray:
    """Return a mask of the variants of a feature-major `matrix` that remain after LD pruning.

    Two variants share a window if they are at most `window_variants` − 1 variants or
    `window_bases` base pairs apart. Takes one pass, and rarely reads a segment again.
    """
    context.compute_sample_mask(matrix)  # Raises if the filters left no sample.
    chromosome_starts = np.flatnonzero(np.diff(loci.chromosome, prepend=-1))
    _check_order(matrix, loci, chromosome_starts)
    bounds = np.append(chromosome_starts, len(loci.position))
    window_starts = np.concatenate(
        [
            start + _find_window_starts(loci.position[start:stop], window_variants, window_bases)
            for start, stop in pairwise(bounds)
        ]
    )
    prune = partial(_prune_segment, matrix.compose_pending_transforms(), max_r2)

    def run_pruning() -> np.ndarray:
        partition_set = matrix.blocks.partitions
        partition_bounds = np.searchsorted(matrix.feature_indices, matrix.blocks.boundaries)
        segment_count = _SEGMENTS_PER_THREAD * matrix.max_concurrency
        pending = _create_segments(window_starts, bounds, partition_bounds, segment_count)
        # Keyed by `_Segment.warm_up_stop`, in ascending order.
        results: dict[int, _PrunedSegment] = {}
        while True:
            tasks = [_create_task(segment, partition_set, partition_bounds) for segment in pending]
            inputs = replace(partition_set, partitions=tasks, has_eager_dependencies=False)
            outputs = context.map_partitions("pruning", inputs, prune, matrix.max_concurrency)
            for segment, masks in zip(
                pending, context.scheduler.gather(outputs.partitions), strict=True
            ):
                results[segment.warm_up_stop] = _PrunedSegment(segment, *masks)
            is_kept, pending = _join_segments(results.values(), len(window_starts))
            if not pending:
                return is_kept

    return context.load_or_compute_pass(matrix, "pruning", (prune, window_starts), run_pruning)


def _check_order(matrix: TransformedMatrix, loci: Loci, chromosome_starts: np.ndarray) -> None:
    """Raise `InputError` unless each chromosome is contiguous and sorted by position."""
    _, first_occurrences = np.unique(loci.chromosome[chromosome_starts], return_index=True)
    positioned = np.flatnonzero(loci.position > 0)
    is_same_chromosome = np.diff(loci.chromosome[positioned]) == 0
    is_decreasing = is_same_chromosome & (np.diff(loci.position[positioned]) < 0)
    repeated_starts = np.delete(chromosome_starts, first_occurrences)
    unsorted = np.union1d(repeated_starts, positioned[1:][is_decreasing])
    if len(unsorted):
        index = int(matrix.feature_indices[unsorted[0]])
        name = matrix.data.features.coordinate[index : index + 1][0]
        raise InputError(
            f"{matrix.source.name}: ld_prune requires variants sorted by chromosome and position, "
            f"but {name} is out of order. Sort them, for example with `plink2 --sort-vars`."
        )


def _find_window_starts(
    positions: np.ndarray, window_variants: int, window_bases: int
) -> np.ndarray:
    """Return the index of the first variant in each variant's window.

    The window of a variant without a position is limited by `window_variants` only.
    """
    indices = np.arange(len(positions))
    max_positions = np.maximum.accumulate(positions)
    first_in_range = np.searchsorted(max_positions, np.maximum(positions - window_bases, 1))
    by_bases = np.where((positions > 0) & (window_bases > 0), first_in_range, indices)
    return np.minimum(by_bases, np.maximum(indices - max(window_variants - 1, 0), 0))


@dataclass(frozen=True)
class _Segment:
    """The variants that one task prunes. All indices count the variants of the matrix."""

    start: int
    # The variants from `state_start` to `warm_up_stop` are those that later windows include.
    state_start: int
    warm_up_stop: int  # The preceding segment stops here.
    # The first index of each variant's LD window, for the variants from `start` on.
    window_starts: np.ndarray
    initial_state: np.ndarray | None = None  # If not None, this mask replaces the warm-up.

    @property
    def stop(self) -> int:
        return self.start + len(self.window_starts)


@dataclass(frozen=True)
class _PrunedSegment:
    """A segment with two masks of kept variants, which both begin at its `state_start`."""

    segment: _Segment
    initial_state: np.ndarray  # The mask of kept variants at the end of the warm-up.
    is_kept: np.ndarray  # The mask of kept variants at the end of the segment.


def _compute_state_starts(window_starts: np.ndarray) -> np.ndarray:
    """Return the lowest index in the windows of each variant and of all subsequent ones."""
    return np.minimum.accumulate(window_starts[::-1])[::-1]


def _create_segments(
    window_starts: np.ndarray,
    chromosome_bounds: np.ndarray,
    partition_bounds: np.ndarray,
    max_count: int,
) -> list[_Segment]:
    """Return segments that start at partition boundaries, because partitions are not seekable."""
    variant_count = len(window_starts)
    state_starts = _compute_state_starts(window_starts)
    starts = [0]
    warm_up_stops = [0]
    # Dividing by `max_count + 1` lets a segment be slightly shorter than an equal split, so that
    # partitions of nearly equal length can each start a segment.
    min_length = variant_count / (max_count + 1)
    for start in partition_bounds.tolist():
        if start < max(starts[-1] + min_length, warm_up_stops[-1]):
            continue
        stop = start + _WARM_UP_VARIANTS
        for _ in range(_WARM_UP_WINDOWS):
            stop = int(np.searchsorted(state_starts, stop))
        next_chromosome = int(chromosome_bounds[np.searchsorted(chromosome_bounds, start)])
        stop = min(stop, next_chromosome)
        if warm_up_stops[-1] < stop < variant_count:
            starts.append(stop if stop == next_chromosome else start)
            warm_up_stops.append(stop)
    stops = [*warm_up_stops[1:], variant_count]
    return [
        _Segment(start, int(state_starts[warm_up_stop]), warm_up_stop, window_starts[start:stop])
        for start, warm_up_stop, stop in zip(starts, warm_up_stops, stops, strict=True)
    ]


def _join_segments(
    results: Iterable[_PrunedSegment], variant_count: int
) -> tuple[np.ndarray, list[_Segment]]:
    """Return the mask of kept variants, and the segments whose initial state was wrong.

    The mask is valid if there are no such segments.
    """
    is_kept = np.zeros(variant_count, bool)
    mismatched = []
    for result in results:
        segment = result.segment
        expected_state = is_kept[segment.state_start : segment.warm_up_stop].copy()
        if not np.array_equal(result.initial_state, expected_state):
            mismatched.append(replace(segment, initial_state=expected_state))
        is_kept[segment.state_start : segment.stop] = result.is_kept
    return is_kept, mismatched


def _create_task(
    segment: _Segment, partition_set: PartitionSet, partition_bounds: np.ndarray
) -> Task:
    """Return a task that yields `segment` and the partitions that contain its variants."""
    first_partition = np.searchsorted(partition_bounds, segment.start, "right") - 1
    stop_partition = np.searchsorted(partition_bounds, segment.stop)
    partitions = partition_set.partitions[first_partition:stop_partition]
    return Task(None, _SegmentInput, segment, List(*partitions))


@dataclass(frozen=True)
class _SegmentInput:
    segment: _Segment
    partitions: list[Iterable[IndexedBlock]]

    def iter_blocks(self, apply_transforms: BlockFunction) -> Iterator[tuple[np.ndarray, Block]]:
        """Yield the segment's variant indices and blocks, split at the end of the warm-up."""
        segment = self.segment
        bounds = segment.start, segment.warm_up_stop, segment.stop
        for indexed_block in chain.from_iterable(
            map(apply_transforms, chain.from_iterable(self.partitions))
        ):
            indices = indexed_block.features
            for low, high in pairwise(np.searchsorted(indices, bounds)):
                if low < high:
                    yield indices[low:high], indexed_block.block.slice_rows(low, high)
            if len(indices) and indices[-1] + 1 >= segment.stop:
                return


def _prune_segment(
    apply_transforms: BlockFunction, max_r2: float, segment_input: _SegmentInput
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two masks of a `_PrunedSegment`."""
    segment = segment_input.segment
    start = segment.start
    state = slice(segment.state_start - start, segment.warm_up_stop - start)
    is_kept = np.zeros(len(segment.window_starts), bool)
    if segment.initial_state is not None:
        is_kept[state] = segment.initial_state
    initial_state = is_kept[state].copy()
    state_starts = np.append(_compute_state_starts(segment.window_starts), segment.stop)
    # The bit planes, sums and indices of the kept variants that later windows include.
    window: list[np.ndarray] = []
    for new_indices, block in segment_input.iter_blocks(apply_transforms):
        planes, sums, indices = _extend_window(window, new_indices, block)
        is_warm_up = new_indices[0] < segment.warm_up_stop
        if is_warm_up and segment.initial_state is not None:
            is_retained = is_kept[indices - start]
        else:
            is_retained = np.ones(len(planes), bool)
            linkage.prune_variants(
                planes,
                sums,
                block.shape[1],
                indices,
                segment.window_starts[indices - start],
                len(indices) - len(new_indices),
                max_r2,
                is_retained,
            )
            is_kept[indices - start] = is_retained
        if is_warm_up:
            initial_state = is_kept[state].copy()
        is_retained &= indices >= state_starts[indices[-1] + 1 - start]
        window = [planes[is_retained], sums[is_retained], indices[is_retained]]
    return initial_state, is_kept[state.start :]


def _extend_window(
    window: list[np.ndarray], new_indices: np.ndarray, block: Block
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the bit planes, sums and indices of `window`, followed by those of `block`."""
    carried_count = len(window[2]) if window else 0
    words = PackedGenotypeBlock.from_block(block).encoded.view(np.uint64)
    valid_mask = packed.pack_mask(np.ones(block.shape[1], bool))
    planes = np.empty((carried_count + len(words), 3, words.shape[1] // 2), np.uint64)
    sums = np.empty((len(planes), 3), np.int64)
    indices = np.empty(len(planes), np.int64)
    for array, carried in zip((planes, sums, indices), window, strict=False):
        array[:carried_count] = carried
    linkage.compute_bit_planes(
        words, valid_mask.view(np.uint64), planes[carried_count:], sums[carried_count:]
    )
    indices[carried_count:] = new_indices
    return planes, sums, indices
