"""The pass that sketches an iterator, one batch of rows at a time.

The rows of a batch are divided among a few chains, each of which updates its own sketch in one
task. The client holds the sketches between batches, so a task depends on no earlier task: the
scheduler retains no block for recomputation, and a worker may be lost at any time.

Once the smallest row norm of a sketch exceeds the norm of a block, updates add a new direction only
slowly. At growing intervals, each chain therefore scales its sketch down and adds the remainder to
a shared sketch, the archive. This transfer keeps it sensitive to a population that arrives late.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from dask.task_spec import Task

from ..blocks import COLUMNS, FLOAT32, FLOAT64, ROWS, Block, IndexedBlock, Moments, Totals
from ..execution import Reduction
from ..execution.workers import enter_worker_task
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.inputs import is_large
from ..matrix.iterator_source import IteratorReader
from ..matrix.transforms import Transform
from ..preprocessing.normalization import NormalizeSamples
from ..reductions import DataProfile, ProfileReduction, Sketch, SketchReduction
from ..reductions.sketch import BlockRange
from .iterator_plan import IteratorPlan
from .iterator_range import ARCHIVE, RangeStack, Transfer

# A batch is read while the previous one is processed, so block i has updated the sketch before
# block i + 2 · 4 is requested.
_MAX_BATCH_BLOCKS = 4
_SLICES_PER_BATCH = 8
# The fixed cost of an update equals that of several times the sketch size in rows, and each merge
# of two chains loses some accuracy. This maps a number of tasks to the rows that a batch needs for
# it, as a multiple of the sketch size.
_MIN_ROW_MULTIPLES = {1: 0, 2: 12, 4: 48}
# A block is refined by power iterations while it has at least this fraction of its chain's rows.
# After that, the chain's sketch is a better test matrix than iterations on one block would give,
# unless the distribution has changed.
_MIN_REFINED_FRACTION = 1 / 8
# The limit of the squared mean shift of a block, as a multiple of its expectation for rows from
# the same distribution. That expectation is the total variance.
_MAX_STATIONARY_SHIFT = 4
# A chain transfers weight when it holds this many times that of its last block, and this fraction
# of all rows that it has received. It retains a fraction of its weight as a test matrix.
_MIN_TRANSFER_BLOCKS = 6
_MIN_TRANSFER_FRACTION = 1 / 6
_RETAINED_FRACTION = 1 / 8

Batch = list[IndexedBlock]


@dataclass(frozen=True)
class _SharedArguments:
    """The arguments of all tasks, which are sent to each worker once."""

    reduction: SketchReduction
    transforms: tuple[Transform, ...]
    profiler: ProfileReduction
    # Measures the quality metrics of the samples, if a transform normalizes their counts.
    metrics_reduction: Reduction[Any, Totals] | None
    is_remote: bool


@dataclass(frozen=True)
class _Update:
    """The result of a task on the samples that the filters keep."""

    samples: np.ndarray
    sketch: Sketch
    block_range: BlockRange
    profile: DataProfile
    metrics: Totals | None


# The moments of the input of each transform, keyed by the transform's index.
_TransformMoments = dict[int, Moments]


class IteratorSketch:
    """The sketches, the statistics and the rows of Y of an iterator, which `consume` computes."""

    def __init__(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        reduction: SketchReduction,
        plan: IteratorPlan,
        ranges: RangeStack,
        metrics_reduction: Reduction[Any, Totals] | None,
    ) -> None:
        self._context = context
        self._plan = plan
        self._ranges = ranges
        self._profiler = ProfileReduction(matrix.filters_samples, matrix.has_input_values)
        arguments = _SharedArguments(
            reduction,
            matrix.transforms,
            self._profiler,
            metrics_reduction,
            context.scheduler.is_remote,
        )
        (self._arguments,) = context.run_tasks("arguments", [Task(None, _identity, arguments)])
        self._nnz = 0
        self._chain_weights: defaultdict[int, float] = defaultdict(float)  # In rows.
        self.precision: np.dtype = FLOAT64  # The lowest precision of any product.
        self.chain_sketches: dict[int, Sketch] = {}
        self.profile = self._profiler.start()
        self.transform_moments: _TransformMoments = {}
        self.metrics: list[Totals] = []

    def consume(self, reader: IteratorReader) -> None:
        """Add all rows of `reader`, in one pass."""
        batches = _iter_batches(reader, self._plan)
        self._context.run_iterator_pass("sketch", batches, self._add_batch)

    def _add_batch(self, batch: Batch) -> None:
        plan = self._plan
        self._nnz += sum(row_slice.block.values.size for row_slice in batch)
        shape = int(batch[-1].samples[-1]) + 1, len(batch[0].features)
        is_float32 = all(row_slice.block.dtype == FLOAT32 for row_slice in batch)
        precision = FLOAT32 if is_float32 and is_large(shape, self._nnz) else FLOAT64
        self.precision = min(self.precision, precision)

        task_batches = _split_batch(batch, _select_task_count(_count_rows(batch), plan))
        sketches = self.chain_sketches
        tasks = [
            Task(None, _update_chain, self._arguments, sketches.get(chain), rows, precision)
            for chain, rows in enumerate(task_batches)
        ]
        results = self._context.run_tasks("sketch", tasks, plan.max_concurrency)
        for chain, (input_moments, update) in enumerate(self._context.scheduler.gather(results)):
            for index, moments in input_moments.items():
                previous = self.transform_moments.get(index)
                self.transform_moments[index] = moments if previous is None else previous + moments
            if update is None:
                continue
            self.chain_sketches[chain] = update.sketch
            self.profile = self._profiler.merge(self.profile, update.profile)
            if update.metrics is not None:
                self.metrics.append(update.metrics)
            input_bytes = sum(row_slice.block.nbytes for row_slice in task_batches[chain])
            self._ranges.push(chain, update.samples, update.block_range, input_bytes)
            if update.block_range.transition is not None:
                self._transfer_if_due(chain, len(update.samples))

    def _transfer_if_due(self, chain: int, added_row_count: int) -> None:
        """Move most of the weight of `chain` to the archive, if it has accumulated enough."""
        sketch = self.chain_sketches[chain]
        assert sketch.moments is not None
        self._chain_weights[chain] += added_row_count
        if self._chain_weights[chain] < max(
            _MIN_TRANSFER_BLOCKS * added_row_count, _MIN_TRANSFER_FRACTION * sketch.moments.count
        ):
            return
        self._chain_weights[chain] *= _RETAINED_FRACTION
        retained, moved = np.sqrt([_RETAINED_FRACTION, 1 - _RETAINED_FRACTION])
        # The moments and the probe products are exact sums, so they remain with the chain.
        archive = self.chain_sketches.get(ARCHIVE) or Sketch(
            np.zeros_like(sketch.rows), np.zeros_like(sketch.probe_products)
        )
        size = len(sketch.rows)
        stacked = np.vstack([moved * sketch.rows, archive.rows])
        basis = np.linalg.eigh(stacked @ stacked.T).eigenvectors[:, size:]
        self.chain_sketches[ARCHIVE] = replace(archive, rows=basis.T.copy() @ stacked)
        self.chain_sketches[chain] = replace(sketch, rows=retained * sketch.rows)
        transition = np.block(
            [
                [retained * np.eye(size), moved * basis[:size]],
                [np.zeros((size, size)), basis[size:]],
            ]
        )
        self._ranges.push_transfer(Transfer(chain, transition))


def _iter_batches(reader: IteratorReader, plan: IteratorPlan) -> Iterator[Batch]:
    """Yield copies of consecutive rows, from at most `_MAX_BATCH_BLOCKS` blocks at a time.

    The exception is a batch with fewer rows than the sketch, which takes further blocks.
    """
    batch: Batch = []
    batch_bytes = 0
    block_count = 0
    range_row_bytes = FLOAT64.itemsize * plan.sketch_size
    slice_bytes = plan.batch_bytes // _SLICES_PER_BATCH
    for block in reader.iter_blocks(slice_bytes):
        for row_slice in _copy_slices(block, max(slice_bytes // range_row_bytes, 1)):
            byte_count = row_slice.nbytes + range_row_bytes * len(row_slice.samples)
            if batch and batch_bytes + byte_count > plan.batch_bytes:
                yield batch
                batch, batch_bytes, block_count = [], 0, 0
            batch.append(row_slice)
            batch_bytes += byte_count
        block_count += 1
        if block_count >= _MAX_BATCH_BLOCKS and _count_rows(batch) >= plan.sketch_size:
            yield batch
            batch, batch_bytes, block_count = [], 0, 0
    if batch:
        yield batch


def _copy_slices(block: Iterator[IndexedBlock], max_row_count: int) -> Iterator[IndexedBlock]:
    """Yield the rows of `block` in new memory, because an iterator may reuse its buffer."""
    for row_slice in block:
        for start in range(0, len(row_slice.samples), max_row_count):
            yield IndexedBlock.concatenate(
                [row_slice.slice_rows(start, start + max_row_count)], ROWS
            )


def _count_rows(batch: Batch) -> int:
    return int(batch[-1].samples[-1] - batch[0].samples[0]) + 1 if batch else 0


def _select_task_count(row_count: int, plan: IteratorPlan) -> int:
    return max(
        task_count
        for task_count, multiple in _MIN_ROW_MULTIPLES.items()
        if task_count <= plan.chain_count and row_count >= multiple * plan.sketch_size
    )


def _split_batch(batch: Batch, count: int) -> list[Batch]:
    """Divide `batch` into `count` batches of views, with equally many rows."""
    bounds = batch[0].samples[0] + np.arange(count + 1) * _count_rows(batch) // count
    return [
        [
            row_slice.slice_rows(*np.searchsorted(row_slice.samples, [start, stop]).tolist())
            for row_slice in batch
            if row_slice.samples[0] < stop and row_slice.samples[-1] >= start
        ]
        for start, stop in pairwise(bounds)
    ]


def _identity[Value](value: Value) -> Value:
    return value


def _update_chain(
    arguments: _SharedArguments, sketch: Sketch | None, batch: Batch, precision: np.dtype
) -> tuple[_TransformMoments, _Update | None]:
    """Transform the rows of `batch` and add them to `sketch`, which is None for a new chain.

    The update is None if the filters drop every row.
    """
    with enter_worker_task() if arguments.is_remote else nullcontext():
        indexed_block, moments, metrics = _apply_transforms(
            arguments, IndexedBlock.concatenate(batch, ROWS)
        )
        samples = indexed_block.samples
        if not len(samples):
            return moments, None
        refresh_count = _select_refresh_count(arguments.reduction, sketch, indexed_block.block)
        reduction = replace(arguments.reduction, precision=precision, refresh_count=refresh_count)
        sketch = sketch or reduction.start()
        sketch, block_range = reduction.add_block(sketch, indexed_block.block)
        if block_range.transition is not None:
            sketch, block_range = _rotate_to_singular_vectors(sketch, block_range)
        profile = arguments.profiler.update(arguments.profiler.start(), indexed_block)
    return moments, _Update(samples, sketch, block_range, profile, metrics)


def _select_refresh_count(
    reduction: SketchReduction, sketch: Sketch | None, block: Block
) -> int | None:
    """Return the number of power iterations for adding `block` to `sketch`."""
    if not reduction.refresh_count:
        return reduction.refresh_count
    if sketch is None or sketch.moments is None:
        return reduction.refresh_count + 1  # The first test matrix is random.
    if block.shape[0] >= _MIN_REFINED_FRACTION * (sketch.moments.count + block.shape[0]):
        return reduction.refresh_count
    shift = sketch.moments.compute_mean_shift(block.compute_moments(COLUMNS))
    with np.errstate(over="ignore"):
        is_stationary = shift @ shift <= _MAX_STATIONARY_SHIFT * sketch.moments.variance.sum()
    return 0 if is_stationary else reduction.refresh_count


def _rotate_to_singular_vectors(
    sketch: Sketch, block_range: BlockRange
) -> tuple[Sketch, BlockRange]:
    """Return an equivalent sketch with orthogonal rows by descending norm, and its range."""
    rotation = np.linalg.eigh(sketch.rows @ sketch.rows.T).eigenvectors[:, ::-1].copy()
    rotated_sketch = replace(sketch, rows=rotation.T @ sketch.rows)
    rotation = rotation.astype(block_range.rows.dtype)
    return rotated_sketch, BlockRange(
        block_range.rows @ rotation, block_range.mean, block_range.transition @ rotation
    )


def _apply_transforms(
    arguments: _SharedArguments, indexed_block: IndexedBlock
) -> tuple[IndexedBlock, _TransformMoments, Totals | None]:
    """Return the transformed block, the moments before each transform, and the quality metrics.

    A check of a transform's whole input is applied to each block.
    """
    moments = {}
    metrics = None
    for index, transform in enumerate(arguments.transforms):
        samples = indexed_block.samples
        if not len(samples):
            break
        check = transform.create_input_check(np.array([samples[0], samples[-1] + 1]))
        if check:
            _reduce_block(check, indexed_block)
        indexed_block = indexed_block.with_block(indexed_block.block)
        moments[index] = indexed_block.block.compute_moments(COLUMNS)
        is_first_normalization = isinstance(transform, NormalizeSamples) and metrics is None
        if is_first_normalization and arguments.metrics_reduction:
            metrics = _reduce_block(arguments.metrics_reduction, indexed_block)
        indexed_block = transform(indexed_block)
        if metrics is not None and transform.filters_samples:
            metrics = Totals(metrics.table[np.isin(samples, indexed_block.samples)])
    return indexed_block, moments, metrics


def _reduce_block[Result](reduction: Reduction[Any, Result], indexed_block: IndexedBlock) -> Result:
    return reduction.finish(reduction.update(reduction.start(), indexed_block))
