"""Creation of a `TransformedMatrix` from an input, with its dtype and block size."""

import logging

import numpy as np

from ..blocks import FLOAT32, FLOAT64
from ..blocks.block import select_exact_float_dtype
from ..errors import BudgetError, InputError
from ..notices import issue_warning
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.source import ReadRequest, Source
from ..storage.temporary_arrays import uses_scratch
from .context import ExecutionContext
from .matrix import TransformedMatrix
from .memory import reserve_input_memory

# Below these sizes float32 saves almost nothing, so small jobs use float64.
_LARGE_VALUES = 4_000_000
_LARGE_SIDE = 64
_MAX_PARTITION_OUTPUT_BYTES = 1 << 25
# The fraction of a worker's reader memory that the output of one partition may use.
_MAX_OUTPUT_FRACTION = 1 / 4
# The fraction of the budget that all readers of fixed-size blocks share.
_FIXED_READER_FRACTION = 1 / 4
# Blocks whose boundaries must not depend on the worker count are sized for 4 workers, and grouped
# into enough tasks for up to 64 workers. Each merge of two sketches loses some accuracy, so a task
# has a minimum number of rows.
_FIXED_BLOCKS_WORKER_COUNT = 4
_MAX_FIXED_TASKS_PER_WORKER = 16
_MIN_FIXED_TASK_ROWS = 16_000
_FEATURE_INDEX_BYTES = np.dtype(np.intp).itemsize

log = logging.getLogger(__name__)


def is_large(shape: tuple[int, int], nnz: int) -> bool:
    """Return whether a matrix is large enough for float32 to be worth its rounding error."""
    return nnz >= _LARGE_VALUES and min(shape) >= _LARGE_SIDE


def select_score_dtype(source: Source) -> np.dtype:
    return FLOAT32 if source.dtype.kind == "f" and source.dtype.itemsize <= 4 else FLOAT64


def select_block_dtype(source: Source, changes_values: bool, allow_float32: bool) -> np.dtype:
    """Return float32 if it is exact, or for a large input whose recipe rounds the values."""
    if not changes_values:
        return select_exact_float_dtype(source.dtype)
    is_narrow = select_exact_float_dtype(source.dtype) == FLOAT32 or source.dtype.kind in "iu"
    use_float32 = allow_float32 and is_narrow and is_large(source.shape, source.nnz)
    return FLOAT32 if use_float32 else FLOAT64


def check_size(data: LabeledMatrix, min_sample_count: int = 1) -> None:
    """Raise `InputError` if `data` has too few samples or features, with scikit-learn's message."""
    axes = zip(("sample", "feature"), data.shape, (min_sample_count, 1), strict=True)
    for axis_name, count, min_count in axes:
        if count < min_count:
            raise InputError(
                f"{data.name} has {count} {axis_name}(s) (shape={data.shape}) while a minimum of "
                f"{min_count} is required."
            )


def log_input(data: LabeledMatrix) -> None:
    """Log the description of `data`, and issue the warnings of its reader."""
    log.info("%s", data)
    for note in data.notes:
        issue_warning(note)
    for title, text in data.details.items():
        log.info("%s: %s", title, text)


def create_matrix(
    context: ExecutionContext,
    data: LabeledMatrix,
    dtype: np.dtype | None = None,
    output_width: int = 1,
    *,
    feature_major: bool = False,
    keep_packed: bool = False,
    allow_missing: bool = False,
    fixed_blocks: bool = False,
    max_partition_rows: int | None = None,
) -> TransformedMatrix:
    """Describe `data` in blocks that fit the budget. No value is read.

    Parameters
    ----------
    dtype
        The type of the blocks. By default, the narrowest that holds the values exactly.
    output_width
        The number of output columns, which limits the rows of a partition.
    feature_major
        The preferred major axis, for a source that supports both.
    keep_packed
        Whether genotypes stay packed, so that a block may hold more of them.
    allow_missing
        Whether NaN in a dense input is a missing value, instead of an error.
    fixed_blocks
        Whether the blocks must be the same for any number of workers.
    max_partition_rows
        A further limit on the rows of a partition.
    """
    check_size(data)
    reserve_input_memory(context, data)
    budget = context.budget
    # The planner checks the budget only after the feature indices are allocated, so check their
    # size here.
    index_bytes = _FEATURE_INDEX_BYTES * data.shape[1]
    if index_bytes > max(budget.total_bytes - budget.runtime_bytes, budget.total_bytes // 2):
        shortfall = budget.describe_shortfall(budget.compute_required_total(index_bytes))
        raise BudgetError(
            f"{data.name}: the indices of its {data.shape[1]:,} features alone need {shortfall}."
        )
    context.watch_input(data)
    _warn_of_missing_chunks(data)

    worker_count = context.scheduler.thread_count
    worker_bytes = budget.compute_reader_bytes(worker_count)
    tasks_per_worker = context.scheduler.tasks_per_thread
    if fixed_blocks:
        worker_count = _FIXED_BLOCKS_WORKER_COUNT
        tasks_per_worker = data.shape[0] // (worker_count * _MIN_FIXED_TASK_ROWS)
        tasks_per_worker = min(max(tasks_per_worker, 1), _MAX_FIXED_TASKS_PER_WORKER)
        worker_bytes = int(_FIXED_READER_FRACTION * budget.total_bytes) // worker_count
    output_bytes = min(_MAX_PARTITION_OUTPUT_BYTES, int(_MAX_OUTPUT_FRACTION * worker_bytes))
    partition_rows = max(1, output_bytes // (FLOAT64.itemsize * output_width))
    request = ReadRequest(
        select_exact_float_dtype(data.source.dtype) if dtype is None else dtype,
        worker_count,
        worker_bytes,
        min(partition_rows, max_partition_rows or partition_rows),
        feature_major,
        keep_packed=keep_packed,
        allow_missing=allow_missing and not data.source.is_sparse,
        tasks_per_worker=tasks_per_worker,
    )
    matrix = TransformedMatrix.from_data(data, request, context.scheduler.thread_count)
    is_accessible = data.source.in_memory or context.scheduler.shares_disk
    if not is_accessible and uses_scratch(matrix.blocks.partitions.partitions):
        context.require_scratch_directory(f"The parsed copy of {data.name}")
    return matrix


def _warn_of_missing_chunks(data: LabeledMatrix) -> None:
    missing_count = data.source.count_unwritten_chunks()
    if missing_count:
        issue_warning(
            f"{data.name} has no stored data for {missing_count} of its chunks, "
            "which read as the fill value. A writer may omit chunks that hold only that value; if "
            "these held other values, the input is incomplete."
        )
