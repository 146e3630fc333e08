"""Memory accounting: the client's memory for an input, and the concurrency within the budget."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace

import numpy as np
from dask.utils import parse_bytes

from ..errors import BudgetError
from ..execution.memory import MemoryBudget, format_bytes
from ..readers.labeled_matrix import LabeledMatrix
from ..storage.labels import STRING_DTYPE
from .block_source import BlockSource
from .context import ExecutionContext
from .matrix import TransformedMatrix

_SAMPLE_BYTES = 4  # Per sample, for the masks of kept samples and their copies.
_FEATURE_BYTES = 24  # Per feature, for its index and the hashes that detect repeated names.
_MAX_INLINE_LENGTH = 15  # NumPy stores a longer string outside its array, in an arena.
_ARENA_GROWTH = 1.25
_SAMPLED_STRING_COUNT = 1000


def measure_bytes(*values: object) -> int:
    """Return the bytes of the distinct arrays and buffers in nested dataclasses and containers."""
    pending = list(values)
    visited: dict[int, object] = {}  # Holding each object prevents the reuse of its id.
    byte_count = 0
    while pending:
        value = pending.pop()
        if id(value) in visited:
            continue
        visited[id(value)] = value
        if isinstance(value, np.ndarray):
            byte_count += value.nbytes + _estimate_arena_bytes(value)
        elif isinstance(value, bytes):
            byte_count += len(value)
        elif isinstance(value, Mapping):
            pending.extend(value.values())
        elif isinstance(value, list | tuple):
            pending.extend(value)
        elif is_dataclass(value):
            pending.extend(getattr(value, field.name) for field in fields(value))
    return byte_count


def _estimate_arena_bytes(array: np.ndarray) -> int:
    if array.dtype != STRING_DTYPE or array.ndim != 1 or array.size == 0:
        return 0
    stride = math.ceil(array.size / _SAMPLED_STRING_COUNT)
    lengths = np.strings.str_len(array[::stride])
    mean_bytes = np.mean(np.where(lengths > _MAX_INLINE_LENGTH, lengths + 1, 0))
    return int(_ARENA_GROWTH * mean_bytes * array.size)


def estimate_name_bytes(data: LabeledMatrix) -> int:
    """Estimate the bytes of the feature names of `data` as one array."""
    identifiers = data.features.identifiers
    if identifiers is None or data.shape[1] == 0:
        return 0
    # Sample the last names, which are the longest if the names are numbered.
    names = identifiers[max(data.shape[1] - _SAMPLED_STRING_COUNT, 0) : data.shape[1]]
    return measure_bytes(names) * data.shape[1] // len(names)


def reserve_input_memory(context: ExecutionContext, data: LabeledMatrix) -> None:
    """Deduct the memory of the labels, masks and index vectors of `data` from the budget."""
    sample_count, feature_count = data.shape
    vector_bytes = _SAMPLE_BYTES * sample_count + _FEATURE_BYTES * feature_count
    context.reserve_memory("input", measure_bytes(data.samples, data.features) + vector_bytes)


def find_sufficient_budget(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    estimate_bytes: Callable[[TransformedMatrix, MemoryBudget], int],
) -> int:
    """Return a total budget under which `estimate_bytes` of `matrix` fits.

    Blocks grow with the budget, so each candidate is verified with the blocks that it would give.
    """
    budget = context.budget
    required_bytes = estimate_bytes(matrix, budget)
    while not budget.fits(required_bytes):
        budget = replace(
            budget,
            total_bytes=parse_bytes(format_bytes(budget.compute_required_total(required_bytes))),
        )
        worker_bytes = budget.compute_reader_bytes(context.scheduler.thread_count)
        request = replace(matrix.input_blocks.request, worker_bytes=worker_bytes)
        blocks = BlockSource.from_source(matrix.source, request)
        resized = replace(matrix, blocks=replace(blocks, feature_major=matrix.feature_major))
        required_bytes = estimate_bytes(resized, budget)
    return budget.total_bytes


def limit_concurrency(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    purpose: str,
    task_bytes: int = 0,
    shared_bytes: int = 0,
    block_copies: int = 0,
) -> tuple[TransformedMatrix, int]:
    """Return `matrix` with the largest `max_concurrency` that fits, and the bytes that remain.

    Each task needs `task_bytes` and `block_copies` blocks besides its reader, and the job needs
    `shared_bytes`. Raises a `BudgetError` that names `purpose` if the minimum concurrency does not
    fit.
    """
    budget = context.budget

    def estimate_task_bytes(matrix: TransformedMatrix) -> int:
        copy_bytes = block_copies * matrix.blocks.block_bytes
        return context.estimate_reader_bytes(matrix) + task_bytes + copy_bytes

    def estimate_min_bytes(matrix: TransformedMatrix, _: MemoryBudget) -> int:
        return estimate_task_bytes(matrix) * context.scheduler.min_concurrency + shared_bytes

    bytes_per_task = estimate_task_bytes(matrix)
    if not budget.fits(estimate_min_bytes(matrix, budget)):
        shortfall = budget.describe_shortfall(
            find_sufficient_budget(context, matrix, estimate_min_bytes)
        )
        if matrix.blocks.buffer_bytes > max(bytes_per_task, budget.available_bytes) / 2:
            shortfall += ", or store the input in smaller chunks"
        raise BudgetError(f"{matrix.source.name}: {purpose} needs {shortfall}.")
    available_bytes = budget.available_bytes - shared_bytes
    concurrency = min(context.scheduler.thread_count, available_bytes // bytes_per_task)
    return matrix.with_max_concurrency(concurrency), available_bytes - concurrency * bytes_per_task
