"""Thresholded cosine similarities between features, as a sparse upper-triangular matrix."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np
from dask.task_spec import Task
from scipy.sparse import csr_array

from ..blocks import FLOAT64, ROWS, IndexedBlock
from ..blocks.entries import CooEntries, concatenate_entries, threshold_entries
from ..decomposition.planner import limit_single_use_cache
from ..execution import PartitionSet
from ..execution.cache import CachedPartition
from ..execution.graphs import Graph
from ..matrix import FEATURES, ExecutionContext, TransformedMatrix
from ..matrix.block_source import add_gather_task
from ..matrix.entry_sampling import SampledMatrix, sample_entries
from ..matrix.inputs import create_matrix
from ..matrix.memory import limit_concurrency
from ..readers.labeled_matrix import LabeledMatrix
from ..reductions import CollectReduction
from ..reductions.column_statistics import count_products
from ..storage.result_group import GroupWriter
from .gram import SampledJob, estimate_gram_bytes
from .matrix_job import JobOutput, MatrixJobPlan

# A Gram matrix with more entries than this for each stored value is mostly zeros.
_MAX_ENTRIES_PER_VALUE = 100
# The number of stored values is raised to this minimum when `_MAX_ENTRIES_PER_VALUE` is applied, so
# that a small Gram matrix is never treated as mostly zeros.
_MIN_VALUE_COUNT = 10_000
_SLICE_ROWS = 64
_SCREENING_MARGIN = 2.5  # The standard deviations by which screening lowers the threshold.
_THRESHOLD_TOLERANCE = 1e-12  # Lets identical features reach threshold=1 despite rounding error.
_CACHE_FRACTION = 0.5  # The fraction of the available memory that a cache may use.
# A task that compares two blocks holds `_PAIR_BLOCK_COPIES` blocks, plus `_SAMPLE_BYTES` per
# sample.
_PAIR_BLOCK_COPIES = 4
_SAMPLE_BYTES = 32


class SimilarityJob(SampledJob):
    """Finds the pairs of similar features."""

    stored_names = "similarity", "pair", "first", "second", "feature"

    task: Literal["similarity"] = "similarity"

    def create_plan(self, context: ExecutionContext, data: LabeledMatrix) -> MatrixJobPlan:
        matrix = create_matrix(context, data)
        if _should_use_gram(context, matrix):
            task_bytes = estimate_gram_bytes(context, matrix)
            reason = "one Gram matrix holds all pairs"
            pass_count = 2
        else:
            task_bytes = (
                _PAIR_BLOCK_COPIES * matrix.blocks.block_bytes + _SAMPLE_BYTES * data.shape[0]
            )
            reason = "blocks of columns are compared in pairs"
            pass_count = 3
        task_bytes += self._estimate_sampling_bytes(matrix)
        matrix, available_bytes = limit_concurrency(
            context, matrix, "comparing columns", task_bytes
        )
        gamma = self._select_gamma(matrix)
        if gamma is None:
            return MatrixJobPlan(matrix, "exact", reason, pass_count, available_bytes)
        if self._screens_features:
            pass_count = 1 if self._should_cache(matrix, available_bytes) else pass_count + 1
        method = "screened" if self._screens_features else "sampled"
        return MatrixJobPlan(
            matrix, method, f"γ is {gamma:.4g}; {reason}", pass_count, available_bytes
        )

    @property
    def _screens_features(self) -> bool:
        """Whether sampling only selects candidate features, whose cosines are then exact."""
        return self.method == "auto" and bool(self.threshold)

    def _should_cache(self, matrix: TransformedMatrix, available_bytes: int) -> bool:
        """Return whether to cache for screening, whose three passes are dominated by decoding."""
        is_lazy = not matrix.source.in_memory and not matrix.feature_major
        fits_cache = matrix.input_bytes <= limit_single_use_cache(
            matrix.source, available_bytes * _CACHE_FRACTION
        )
        return self._screens_features and is_lazy and fits_cache

    def _compute_output(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        available_bytes: int,
        writer: GroupWriter | None,
    ) -> JobOutput:
        if self._should_cache(matrix, available_bytes):
            matrix = context.cache(matrix, int(available_bytes * _CACHE_FRACTION))
        sample = sample_entries(context, matrix, self._select_gamma(matrix), self.seed)
        threshold = self.threshold or 0
        search_bytes = int(available_bytes * (1 - _CACHE_FRACTION))
        if self._screens_features and sample.gamma:
            entries, sampling = _screen_cosines(context, matrix, sample, threshold, search_bytes)
        else:
            entries, sampling = _find_cosines(context, sample, threshold, search_bytes)
        first, second, cosines = entries
        np.clip(cosines, -1, 1, out=cosines)

        report: dict[str, Any] = {"pairs": len(cosines)}
        if sample.gamma:
            report["sampling"] = sampling
        if writer is None:
            shape = matrix.feature_count, matrix.feature_count
            return JobOutput(csr_array((cosines, (first, second)), shape), report)
        writer.write_labels("feature", matrix.data.features.make_unique())
        for name, values in ("first", first), ("second", second), ("similarity", cosines):
            writer.write_array(name, ("pair",), values)
        return JobOutput(None, report)


def _screen_cosines(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    sample: SampledMatrix,
    threshold: float,
    available_bytes: int,
) -> tuple[CooEntries, dict[str, Any]]:
    """Return the exact cosines among the candidate features that `sample` identifies."""
    assert sample.gamma is not None
    # An estimated cosine has a standard deviation of at most √(c/γ), where c is the cosine of the
    # absolute values. For non-negative data, c is the cosine itself. Otherwise it is at most 1.
    deviation = np.sqrt((1 if sample.columns.has_negative_values else threshold) / sample.gamma)
    lower_threshold = threshold - _SCREENING_MARGIN * deviation
    (first, second, _), report = _find_cosines(context, sample, lower_threshold, available_bytes)
    candidates = np.union1d(first, second).astype(np.int32)
    if not len(candidates):
        return concatenate_entries([]), report
    mask = np.isin(np.arange(matrix.feature_count), candidates)
    exact = SampledMatrix(context.select_features(matrix, mask), sample.columns.select(mask), None)
    (first, second, cosines), exact_report = _find_cosines(
        context, exact, threshold, available_bytes
    )
    report = sample.create_report(report["products"] + exact_report["products"])
    return (candidates[first], candidates[second], cosines), report


def _find_cosines(
    context: ExecutionContext, sample: SampledMatrix, threshold: float, available_bytes: int
) -> tuple[CooEntries, dict[str, Any]]:
    """Return the cosines of `sample` that reach `threshold` in magnitude, and its report."""
    norms = sample.columns.norms
    inverse_norms = 1 / np.where(norms > 0, norms, np.inf)  # A zero feature has no cosine.
    threshold = max(threshold * (1 - _THRESHOLD_TOLERANCE), float(np.finfo(FLOAT64).tiny))
    if _should_use_gram(context, sample.matrix):
        gram, report = sample.compute_gram(context)
        entry_chunks = _threshold_gram(gram, inverse_norms, threshold)
        del gram
    else:
        counts = context.reduce(
            sample.matrix, "counting products", CollectReduction(count_products)
        )
        report = sample.create_report(sum(counts))
        compare = partial(_compare_partition, inverse_norms, threshold)
        entry_chunks = _compare_all_partitions(context, sample.matrix, compare, available_bytes)
    return concatenate_entries(entry_chunks), report


def _should_use_gram(context: ExecutionContext, matrix: TransformedMatrix) -> bool:
    """Return whether the whole Gram matrix fits the budget, and is not nearly all zeros."""
    required_bytes = estimate_gram_bytes(context, matrix) + context.estimate_reader_bytes(matrix)
    value_count = max(matrix.source.nnz, _MIN_VALUE_COUNT)
    is_dense = matrix.feature_count**2 <= _MAX_ENTRIES_PER_VALUE * value_count
    return required_bytes <= context.budget.available_bytes and is_dense


def _threshold_gram(
    gram: np.ndarray, inverse_norms: np.ndarray, threshold: float
) -> list[CooEntries]:
    entry_chunks = []
    for start in range(0, len(gram), _SLICE_ROWS):
        rows = slice(start, start + _SLICE_ROWS)
        cosines = np.triu(gram[rows, start:] * inverse_norms[start:] * inverse_norms[rows, None], 1)
        entry_chunks.append(threshold_entries(cosines, threshold, start, start))
    return entry_chunks


@dataclass(frozen=True)
class _Comparison:
    partition: Iterable[IndexedBlock]
    all_partitions: list[CachedPartition]


def _compare_all_partitions(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    compare: partial[CooEntries],
    available_bytes: int,
) -> list[CooEntries]:
    """Compare all pairs of feature-major blocks, and return the entries of each partition.

    A pair of blocks gives complete cosines, so those below the threshold are discarded at once.
    """
    matrix = context.ensure_major_axis(matrix, FEATURES, available_bytes)
    memory_limit_bytes = context.limit_broadcast_cache(
        "Comparing these columns", available_bytes // 2, matrix.input_bytes
    )
    cache = context.cache(matrix, memory_limit_bytes).blocks.partitions
    graph = Graph()
    all_partitions = add_gather_task(graph, cache)
    tasks = [Task(None, _Comparison, partition, all_partitions) for partition in cache.partitions]
    comparisons = PartitionSet(tasks, reads_input=False, graph=graph)
    results = context.map_partitions("cosines", comparisons, compare, matrix.max_concurrency)
    return context.scheduler.gather(results.partitions)


def _compare_partition(
    inverse_norms: np.ndarray, threshold: float, comparison: _Comparison
) -> CooEntries:
    def normalize_rows(indexed_block: IndexedBlock) -> IndexedBlock:
        factors = inverse_norms[indexed_block.features]
        block = indexed_block.block.astype(FLOAT64).scale(ROWS, factors)
        return replace(indexed_block, raw_block=block)

    entry_chunks = []
    for indexed_block in map(normalize_rows, comparison.partition):
        transposed = indexed_block.block.transpose()
        for other in chain.from_iterable(comparison.all_partitions):
            if other.features[0] >= indexed_block.features[0]:
                other_block = normalize_rows(other).block
                rows, columns, cosines = other_block.compute_thresholded_product(
                    transposed, threshold
                )
                first = indexed_block.features[columns].astype(np.int32)
                second = other.features[rows].astype(np.int32)
                is_upper = first < second
                entry_chunks.append((first[is_upper], second[is_upper], cosines[is_upper]))
    return concatenate_entries(entry_chunks)
