"""The statistics that `dimred convert` saves with counts, which replace the first pass of a fit.

They are in a subgroup of X, which anndata ignores. They are used only if a digest shows that
neither they nor the arrays of X have changed.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dask.task_spec import Task

from ..blocks import COLUMNS, FLOAT64, ROWS, IndexedBlock, Moments, SparseBlock, Totals
from ..errors import InputError
from ..execution import Executor, Reduction
from ..matrix import FEATURES, ExecutionContext, TransformedMatrix
from ..readers.sparse import STATISTICS_KEY, SparseArrays
from ..reductions import DataProfile, FusedReduction
from ..storage.chunk_digests import list_array_files, sum_file_digests
from ..storage.result_group import GroupWriter
from .covariates import search_mitochondrial_genes
from .quality_metrics import ScaleToTotal, add_quality_metrics, create_metrics_reduction

_VERSION = 1
_ARRAY_DIMS = {
    # The rows are the means and the sums of squared deviations of the counts, and then those of
    # the counts divided by their samples' totals.
    "moments": ("statistic", "var"),
    "metrics": ("obs", "metric"),
    "is_mitochondrial": ("var",),
}
_METRICS_BYTES_PER_SAMPLE = 48  # Three float64 values, and their copy in a concatenation.
_MIN_FILES_PER_TASK = 256


def create_statistics_reduction(
    context: ExecutionContext, matrix: TransformedMatrix
) -> Reduction[Any, Any]:
    """Return the reduction whose result `save_statistics` stores, for sample-major counts."""
    context.reserve_memory("saved statistics", _METRICS_BYTES_PER_SAMPLE * matrix.source.shape[0])
    return FusedReduction(
        context.create_axis_reduction(matrix, _compute_count_moments, FEATURES),
        context.create_axis_reduction(matrix, _compute_fraction_moments, FEATURES),
        create_metrics_reduction(context, matrix),
    )


def _compute_count_moments(indexed_block: IndexedBlock) -> Moments:
    return indexed_block.block.compute_moments(COLUMNS)


def _compute_fraction_moments(indexed_block: IndexedBlock) -> Moments:
    block = SparseBlock.from_block(indexed_block.block).astype(FLOAT64)
    factors = ScaleToTotal(ROWS, block.compute_totals(ROWS), 1).factors
    return block.compute_scaled_moments(factors, np.zeros(block.shape[1], bool))[0]


def save_statistics(
    executor: Executor,
    matrix: TransformedMatrix,
    statistics: tuple[Moments, Moments, Totals],
    matrix_group: GroupWriter,
    directory: Path,
) -> None:
    """Add `statistics` to `matrix_group`, which is in `directory` and has all of its chunks."""
    counts, fractions, metrics = statistics
    moment_rows = [
        row for item in (counts, fractions) for row in (item.mean, item.sum_squared_deviations)
    ]
    arrays = np.stack(moment_rows), metrics.table, search_mitochondrial_genes(matrix.data)
    group = matrix_group.create_subgroup(STATISTICS_KEY)
    for (name, dims), values in zip(_ARRAY_DIMS.items(), arrays, strict=True):
        group.write_array(name, dims, values)
    group.update_attributes(_describe_content(executor, directory, matrix.source.shape))


def _describe_content(
    executor: Executor, directory: Path, shape: tuple[int, int]
) -> dict[str, Any]:
    """Return the attributes that identify the current matrix and statistics in `directory`."""
    array_keys = [*SparseArrays._fields, *(f"{STATISTICS_KEY}/{name}" for name in _ARRAY_DIMS)]
    keys = list_array_files(directory, array_keys)
    task_count = min(executor.scheduler.thread_count, len(keys) // _MIN_FILES_PER_TASK + 1)
    tasks = [
        Task(None, partial(sum_file_digests, directory, keys[index::task_count]))
        for index in range(task_count)
    ]
    digests = executor.scheduler.gather(executor.run_tasks("checksums", tasks, task_count))
    return {"version": _VERSION, "shape": list(shape), "digest": f"{sum(digests):x}"}


@dataclass(frozen=True)
class SavedStatistics:
    """The valid statistics of the untransformed matrix `counts`."""

    counts: TransformedMatrix
    count_moments: Moments
    fraction_moments: Moments
    metrics: Totals

    def apply(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        dtype: np.dtype = FLOAT64,
        target_sum: float | None = None,
    ) -> tuple[TransformedMatrix, Totals]:
        """Memoize the moments and return the result of `measure_counts`, without a pass.

        `matrix` must have the values of `counts`, scaled to `target_sum` unless that is None.
        """
        moments = self.count_moments
        profile = DataProfile([], is_sparse=True)
        context.memoize_statistics(self.counts, moments, profile)
        if target_sum is not None:
            moments = self.fraction_moments.standardize(np.zeros(1), np.array([target_sum]))
        context.memoize_statistics(matrix, moments, profile)
        metrics = Totals(self.metrics.table.astype(dtype, copy=False))
        return add_quality_metrics(context, matrix, metrics), metrics


def load_statistics(context: ExecutionContext, matrix: TransformedMatrix) -> SavedStatistics | None:
    """Return the saved statistics of `matrix`, or None if there are none or they are outdated."""
    directory = matrix.source.statistics_directory
    is_input = not matrix.transforms and matrix.sample_weights is None and not matrix.feature_major
    if directory is None or not is_input:
        return None
    from ..storage.zarr_arrays import ZarrArray, open_zarr

    with suppress(InputError, OSError):  # A pass recomputes unreadable statistics.
        group = open_zarr(directory)
        if dict(group.attrs) != _describe_content(context, directory.parent, matrix.source.shape):
            return None
        moments, metrics, is_mitochondrial = (
            ZarrArray(name, group[name])[:] for name in _ARRAY_DIMS
        )
        if np.array_equal(is_mitochondrial, search_mitochondrial_genes(matrix.data)):
            sample_count = matrix.source.shape[0]
            count_moments = Moments(sample_count, *moments[:2])
            fraction_moments = Moments(sample_count, *moments[2:])
            return SavedStatistics(matrix, count_moments, fraction_moments, Totals(metrics))
    return None
