"""Selects the solver, the orientation, the caches and the concurrency, within the memory budget."""

from dataclasses import dataclass, replace

import numpy as np

from ..blocks import FLOAT32, FLOAT64
from ..blocks.block import GRAM_TILE_ROWS
from ..blocks.sparse import select_index_dtype
from ..errors import BudgetError, InputError
from ..execution.memory import MemoryBudget, format_bytes
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.inputs import check_size, create_matrix, is_large, select_block_dtype
from ..matrix.memory import find_sufficient_budget
from ..matrix.transforms import MAX_DENSE_VALUES
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.source import Source
from ..readers.stacked_labels import estimate_name_scan_bytes
from ..solvers.costs import CostHints
from ..solvers.gram import GramSolver
from ..solvers.krylov import KrylovSolver
from ..solvers.solver import Solver
from .client_memory import reserve_fit_memory
from .operator import estimate_costs
from .options import DecompositionOptions

# Filling a large cache is slower than reading an uncompressed input again. For such an input, a
# cache that saves only one read is therefore limited to this size, whatever the budget.
MAX_SINGLE_USE_CACHE_BYTES = 500_000_000

_TRANSPOSE_READ_COUNT = 15  # Transposing takes as long as this many reads.
# To favor exact solvers, the estimated time of an inexact one is multiplied by this factor, and
# increased by a margin between about these two limits.
_INEXACT_FACTOR = 1.3
_MIN_INEXACT_SECONDS = 0.01
_MAX_INEXACT_SECONDS = 1.0
_CACHE_FRACTION = 0.85  # The rest is for the heap fragmentation that long-lived blocks cause.
_INDEX_BYTES_PER_ROW = 12
_COMPACT_DTYPE = np.dtype(np.uint16)
# A cache of integer counts may be this many times its memory limit. The excess spills to disk.
_MAX_COMPACT_CACHE_RATIO = 3


@dataclass(frozen=True)
class ExecutionPlan:
    """How a matrix is decomposed."""

    solver: Solver
    transpose: bool
    max_concurrency: int
    estimated_seconds: float
    peak_bytes: int  # Excludes the cache.
    solver_bytes: int  # The peak once the input is no longer read.
    cache_limit_bytes: int
    matrix_bytes: int  # The total size of the transformed blocks.
    reason: str = ""
    cache_input: bool = False  # Whether to cache the blocks before the recipe.
    cache_transformed: bool = False  # Whether to cache them after the pre-cache steps.


@dataclass(frozen=True)
class FitProblem:
    """The partitioned input and the resolved options of a fit, before any value is read."""

    options: DecompositionOptions
    matrix: TransformedMatrix
    precision: np.dtype
    feature_count: int  # An upper bound on what the recipe keeps.


def create_fit_problem(
    context: ExecutionContext,
    data: LabeledMatrix,
    options: DecompositionOptions,
    allow_float32: bool = True,
) -> FitProblem:
    """Validate a fit of `data`, reserve its memory, and select its blocks and its precision."""
    options = options.resolve_defaults(data)
    recipe = options.recipe
    solver = options.method
    sample_count, feature_count = data.shape
    check_size(data, min_sample_count=2 if options.needs_variance else 1)
    for step in recipe.steps:
        context.reserve_memory(f"step {step.name}", step.estimate_memory(data, feature_count))
        feature_count = step.get_max_feature_count(feature_count)
    check_component_count(data, options.requested_count, sample_count, feature_count)
    reserve_fit_memory(context, data, recipe)

    short_side, long_side = sorted((sample_count, feature_count))
    max_partition_rows = None
    if solver:
        available_bytes = context.budget.available_bytes
        max_partition_rows = solver.get_max_partition_rows(long_side, short_side, available_bytes)
    prefers_sample_major = recipe.uses_sample_totals or (solver and solver.requires_sample_major)
    matrix = create_matrix(
        context,
        data,
        select_block_dtype(data.source, recipe.changes_values, allow_float32),
        min(options.initial_component_count, short_side),
        feature_major=sample_count < feature_count and not prefers_sample_major,
        keep_packed=not (recipe.unpacks_genotypes or (solver and solver.dense_block_copies)),
        allow_missing=options.allows_missing,
        fixed_blocks=bool(solver and solver.requires_fixed_blocks),
        max_partition_rows=max_partition_rows,
    )
    use_float32 = is_large(data.shape, data.source.nnz) and matrix.dtype == FLOAT32
    return FitProblem(options, matrix, FLOAT32 if use_float32 else FLOAT64, feature_count)


def check_component_count(
    data: LabeledMatrix, n_components: float | None, sample_count: int | None, feature_count: int
) -> None:
    """Raise `InputError` if `n_components` exceeds the maximum rank after the recipe.

    `sample_count` is None for an incremental fit, in which it can grow.
    """
    max_count = feature_count if sample_count is None else min(sample_count, feature_count)
    if n_components is not None and n_components > max_count:
        samples = "" if sample_count is None else f"{sample_count:,} samples × "
        is_reduced = (sample_count or data.shape[0], feature_count) != data.shape
        stage = " after the recipe" if is_reduced else ""
        raise InputError(
            f"{data.name}: {n_components} components were requested, but {samples}"
            f"{feature_count:,} features{stage} give at most {max_count}. "
            "Lower n_components (-k)."
        )


def plan_fit(
    context: ExecutionContext, problem: FitProblem, transformed: TransformedMatrix | None = None
) -> ExecutionPlan:
    """Return the plan for `transformed`, the matrix after the pre-cache steps.

    If `transformed` is None, plan for the shape that these steps are expected to produce.
    """
    options = problem.options
    matrix = transformed or problem.matrix
    plan = plan_solver(
        context,
        matrix,
        options.method,
        options.initial_component_count,
        problem.precision,
        None if transformed else problem.feature_count,
    )
    if options.recipe.densifies:
        # Each task holds a dense slice of residuals, a copy of it, and float64 clipped values.
        value_count = min(MAX_DENSE_VALUES, matrix.source.shape[0] * problem.feature_count)
        task_bytes = value_count * (2 * matrix.dtype.itemsize + FLOAT64.itemsize)
        max_task_count = (context.budget.available_bytes - plan.peak_bytes) // task_bytes
        concurrency = max(
            min(plan.max_concurrency, max_task_count), context.scheduler.min_concurrency
        )
        cache_limit_bytes = max(plan.cache_limit_bytes - concurrency * task_bytes, 0)
        plan = replace(plan, max_concurrency=concurrency, cache_limit_bytes=cache_limit_bytes)
    return replace(
        plan,
        cache_input=transformed is None and _should_cache_input(context, problem, plan),
        cache_transformed=_should_cache_transformed(context, problem, plan, matrix),
    )


def limit_single_use_cache(source: Source, available_bytes: float) -> float:
    """Return the maximum size of a cache that saves only one read of `source`."""
    if source.is_compressed:
        return available_bytes
    return min(available_bytes, MAX_SINGLE_USE_CACHE_BYTES)


def _should_cache_input(
    context: ExecutionContext, problem: FitProblem, plan: ExecutionPlan
) -> bool:
    matrix = problem.matrix
    source = matrix.source
    if source.encoding:  # Reading packed calls from scratch files is faster than decoding.
        max_bytes = plan.cache_limit_bytes // 2 + context.measure_scratch_bytes() // 2
        return (
            matrix.input_bytes <= max_bytes
            and not source.is_directly_readable
            and matrix.feature_major
        )
    if source.statistics_directory and not source.is_compressed:
        return False  # The saved statistics replace the pass that a cache would speed up.
    limit_bytes = limit_single_use_cache(source, plan.cache_limit_bytes // 2)
    fits_cache = matrix.input_bytes <= limit_bytes
    if source.is_sparse and source.is_compressed and matrix.dtype == FLOAT32 and not fits_cache:
        # Counts are cached as narrow integers. Scratch files are faster to read than to decompress.
        index_bytes = select_index_dtype(context.get_column_count(matrix)).itemsize
        entry_bytes = source.get_bytes_per_value(_COMPACT_DTYPE, index_bytes)
        fits_cache = (
            source.nnz * entry_bytes <= _MAX_COMPACT_CACHE_RATIO * limit_bytes
            and matrix.input_bytes <= context.measure_scratch_bytes() // 2
        )
    recipe_pass_count = problem.options.recipe.count_pre_cache_passes(matrix.feature_major)
    return fits_cache and not source.in_memory and recipe_pass_count > 0


def _should_cache_transformed(
    context: ExecutionContext, problem: FitProblem, plan: ExecutionPlan, matrix: TransformedMatrix
) -> bool:
    source = matrix.source
    # If the source can skip features, the cache of the input has the leading selections applied.
    applied_count = matrix.blocks.applied_transform_count
    read_feature_count = problem.matrix.feature_count if applied_count else source.shape[1]
    if (
        source.encoding
        and not any(transform.filters_samples for transform in matrix.transforms[applied_count:])
        and 2 * matrix.feature_count > read_feature_count
    ):
        return False  # Selecting whole variants from packed calls costs almost nothing.
    has_steps = bool(problem.options.recipe.pre_cache_steps)
    is_local = source.in_memory and not context.scheduler.is_remote
    # Caching changes the block boundaries, so a solver with `requires_fixed_blocks` gets a cache
    # only if the recipe has pre-cache steps.
    if plan.transpose or (not has_steps and (is_local or plan.solver.requires_fixed_blocks)):
        return False
    if plan.matrix_bytes <= limit_single_use_cache(source, plan.cache_limit_bytes):
        return True
    # A large cache is worth it if it saves repeating the steps, or is read many times.
    is_worthwhile = has_steps or plan.solver.estimate_pass_count(problem.matrix.feature_major) > 2
    spilled_bytes = plan.matrix_bytes - plan.cache_limit_bytes
    return is_worthwhile and 2 * spilled_bytes <= context.measure_scratch_bytes()


def estimate_input_passes(problem: FitProblem, plan: ExecutionPlan) -> tuple[int, bool]:
    """Return the passes over the input, scores included, and whether that number is certain."""
    if plan.cache_input:
        return 1, True
    recipe = problem.options.recipe
    solver = plan.solver
    pass_count = recipe.count_pre_cache_passes(problem.matrix.feature_major)
    # Saved statistics replace a pass, but only if they are valid and the first step can use them.
    is_certain = not (pass_count and problem.matrix.source.statistics_directory)
    if plan.cache_transformed or plan.transpose:
        return pass_count + 1, is_certain
    pass_count += sum(step.pass_count for step in recipe.post_cache_steps)
    pass_count += solver.estimate_pass_count(problem.matrix.feature_major) + solver.score_pass_count
    return pass_count, is_certain and (solver.is_exact or solver.is_approximate)


def plan_solver(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    solver: Solver | None,
    component_count: int,
    precision: np.dtype,
    feature_count: int | None = None,
) -> ExecutionPlan:
    """Return the fastest plan that fits the budget, or raise `BudgetError`.

    If `solver` is None, it is selected too. `feature_count` applies if steps will drop features.
    Times are for one core, so that the number of workers never changes the solver.
    """
    shape = context.get_shape(matrix)[0], feature_count or matrix.feature_count
    hints = estimate_costs(matrix, shape, component_count, precision)
    candidates = [
        _create_candidate(context, matrix, candidate_solver, hints, transpose, context.budget)
        for candidate_solver in ([solver] if solver else [GramSolver(), KrylovSolver()])
        for transpose in _list_orientations(candidate_solver, hints, matrix.feature_major)
    ]
    feasible = [plan for plan in candidates if context.budget.fits(plan.peak_bytes)]
    if not feasible:
        smallest = min(candidates, key=lambda plan: plan.peak_bytes)
        raise _create_budget_error(context, matrix, smallest, hints)

    def estimate_client_bytes(plan: ExecutionPlan) -> int:
        oriented_hints = hints.transpose() if plan.transpose else hints
        return plan.solver.estimate_bytes(oriented_hints, 1, context.budget.client_bytes)

    purpose = f"{matrix.source.name}: solving for {hints.component_count} components"
    context.check_client_memory(purpose, min(map(estimate_client_bytes, feasible)))
    feasible = [plan for plan in feasible if context.fits_client(estimate_client_bytes(plan))]
    best = min(feasible, key=_compute_penalized_seconds)

    axis_name = "samples" if matrix.feature_major != best.transpose else "features"
    gram_size = f"{hints.row_count if best.transpose else hints.column_count:,} {axis_name}"
    exact_bytes = [plan.peak_bytes for plan in candidates if plan.solver.is_exact]
    if solver:
        reason = "it was requested"
    elif best.solver.is_exact:
        reason = f"the Gram matrix of {gram_size} fits the budget and takes one pass"
    elif context.budget.fits(min(exact_bytes)):
        reason = (
            f"iterating for {hints.component_count} components is faster than a Gram matrix of "
            f"{gram_size}"
        )
    else:
        reason = f"a Gram matrix would need {format_bytes(min(exact_bytes))}"
    if best.transpose:
        needs_rows = best.solver.requires_sample_major
        cause = "the method needs rows" if needs_rows else f"it has fewer {axis_name}"
        reason += f"; the data is transposed first, as {cause}"
    return replace(best, reason=reason)


def _list_orientations(solver: Solver, hints: CostHints, feature_major: bool) -> list[bool]:
    """Return the values of `ExecutionPlan.transpose` that are worth comparing."""
    if solver.requires_sample_major:
        return [feature_major]
    return [False, True] if hints.row_count < hints.column_count else [False]


def _create_candidate(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    solver: Solver,
    hints: CostHints,
    transpose: bool,
    budget: MemoryBudget,
) -> ExecutionPlan:
    """Return the plan with the most tasks that fit `budget`, or with the fewest if none does."""
    scheduler = context.scheduler
    blocks = matrix.blocks
    feature_count = hints.row_count if matrix.feature_major else hints.column_count
    transpose_seconds = 0.0
    if transpose:
        transpose_seconds = _TRANSPOSE_READ_COUNT * hints.read_seconds
        hints = hints.transpose()
    index_bytes = select_index_dtype(hints.column_count).itemsize
    value_bytes = matrix.source.get_bytes_per_value(blocks.request.dtype, index_bytes)
    matrix_bytes = int(hints.nnz * value_bytes) + _INDEX_BYTES_PER_ROW * hints.row_count

    # A task holds a block, two transformed copies of it, and one tile or one partition's scores.
    tile_bytes = 0
    if solver.is_exact:
        tile_bytes = FLOAT64.itemsize * min(GRAM_TILE_ROWS, hints.row_count) * hints.column_count
    task_bytes = 2 * blocks.block_bytes + max(tile_bytes, blocks.block_bytes)
    if not matrix.source.is_sparse:
        task_bytes += solver.dense_block_copies * blocks.block_bytes
    model_bytes = (
        2 * FLOAT64.itemsize * hints.component_count * (feature_count + hints.column_count)
    )
    reader_bytes = context.estimate_reader_bytes(matrix)
    # The client searches for repeated names after the last pass, while the caches still exist.
    scan_bytes = 0 if budget.worker_limit else estimate_name_scan_bytes(matrix.data.samples)
    # On a cluster a state is copied for each task, and again when it moves to another worker.
    state_copies = 2 if scheduler.is_remote else 1

    for concurrency in range(scheduler.thread_count, scheduler.min_concurrency - 1, -1):
        state_bytes = solver.estimate_bytes(hints, concurrency * state_copies, budget.client_bytes)
        solver_bytes = max(state_bytes, model_bytes) + concurrency * task_bytes
        reader_count = min(concurrency, len(blocks.partitions.partitions))
        reading_bytes = reader_count * reader_bytes
        peak_bytes = max(
            solver_bytes + reader_count * blocks.buffer_bytes, reading_bytes, scan_bytes
        )
        if peak_bytes <= budget.available_bytes:
            break
    working_bytes = max(solver_bytes, reading_bytes, scan_bytes)
    unused_bytes = budget.available_bytes - working_bytes - blocks.cached_bytes
    return ExecutionPlan(
        solver,
        transpose,
        concurrency,
        transpose_seconds + solver.estimate_seconds(hints),
        peak_bytes,
        solver_bytes,
        int(_CACHE_FRACTION * max(unused_bytes, 0)),
        matrix_bytes,
    )


def _compute_penalized_seconds(plan: ExecutionPlan) -> float:
    seconds = plan.estimated_seconds
    if plan.solver.is_exact:
        return seconds
    return seconds * _INEXACT_FACTOR + min(seconds / 2, _MAX_INEXACT_SECONDS) + _MIN_INEXACT_SECONDS


def _create_budget_error(
    context: ExecutionContext, matrix: TransformedMatrix, plan: ExecutionPlan, hints: CostHints
) -> BudgetError:
    def estimate_bytes(resized: TransformedMatrix, budget: MemoryBudget) -> int:
        candidate = _create_candidate(context, resized, plan.solver, hints, plan.transpose, budget)
        return candidate.peak_bytes

    remedy = "lower n_components (-k) or the number of features"
    if matrix.blocks.buffer_bytes > plan.peak_bytes / 2:
        remedy = "store the input in smaller chunks"
    shortfall = context.budget.describe_shortfall(
        find_sufficient_budget(context, matrix, estimate_bytes)
    )
    return BudgetError(
        f"{matrix.source.name}: {hints.component_count} components by {plan.solver.name} need "
        f"{shortfall}, or {remedy}."
    )


def apply_plan(
    context: ExecutionContext, matrix: TransformedMatrix, plan: ExecutionPlan
) -> tuple[TransformedMatrix, ExecutionPlan]:
    """Return `matrix` with the concurrency and the orientation of `plan`, and the plan for it."""
    matrix = matrix.with_max_concurrency(plan.max_concurrency)
    if plan.transpose:
        limit_bytes = plan.cache_limit_bytes // 2
        matrix = context.transpose(matrix, limit_bytes, plan.matrix_bytes)
        # Caching avoids concatenating the transposed slices in each pass. It saves time with
        # at least two passes if the cache is in memory, and at least three if it is on disk.
        pass_count = plan.solver.estimate_pass_count(matrix.feature_major)
        if pass_count > 2 or (pass_count > 1 and plan.matrix_bytes <= limit_bytes):
            matrix = context.cache(matrix, limit_bytes, plan.matrix_bytes)
    elif plan.solver_bytes + matrix.blocks.cached_bytes > context.budget.available_bytes:
        # The solver needs more memory than was planned, so move the cache to scratch files.
        matrix = context.cache(matrix, 0, plan.matrix_bytes)
    return matrix, replace(plan, transpose=False)
