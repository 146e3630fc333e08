"""The fit of an iterator by method `single_pass`, which keeps the sketch and discards the rows."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from pydantic import InstanceOf

from ..blocks import FLOAT64, Moments, Totals
from ..errors import NoSamplesError
from ..execution import Reduction
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.inputs import check_size, create_matrix, select_score_dtype
from ..matrix.iterator_source import SOURCE_NAME, IteratorReader
from ..preprocessing.counts import check_droplets_filtered, compute_fractions
from ..preprocessing.normalization import NormalizeSamples, NormalizeTotal
from ..preprocessing.quality_metrics import add_quality_metrics, create_metrics_reduction
from ..reductions import Sketch, SketchReduction
from ..solvers.operator import MatrixOperator
from ..solvers.single_pass import SinglePassSolver, create_range_sketch
from ..solvers.sketch import compute_sketch_svd, draw_gaussian_matrices
from ..solvers.solver import RangeSketch, SolverOptions, SVDResult
from .certification import CertifiedSolve
from .client_memory import reserve_fit_memory
from .fit import create_pending_scores
from .incremental.from_sketch import create_incremental_model
from .incremental.model import IncrementalModel
from .iterator_plan import plan_iterator
from .iterator_range import RangeStack
from .iterator_sketch import IteratorSketch
from .options import DecompositionOptions
from .planner import ExecutionPlan, FitProblem, check_component_count
from .scores import PendingScores

_REASON = "it was requested; the iterator's blocks update the sketch and are not copied"


@dataclass(frozen=True)
class IteratorFit:
    """The model of an iterator with its pending scores, and the state to continue it with."""

    pending: PendingScores
    incremental_model: IncrementalModel


class _FinishedSolver(SinglePassSolver):
    """Returns the SVD that was computed from the iterator's sketch."""

    svd: InstanceOf[SVDResult]

    def solve(self, operator: MatrixOperator, options: SolverOptions) -> SVDResult:
        return self.svd


def fit_iterator(
    context: ExecutionContext, reader: IteratorReader, options: DecompositionOptions
) -> IteratorFit:
    """Fit the rows of `reader` in one pass. `find_copy_reason(options)` must be None."""
    solver = options.method
    assert isinstance(solver, SinglePassSolver)
    # Until the iterator is exhausted, the number of samples is unknown. No step depends on it.
    data = reader.describe_unread()
    options = options.resolve_defaults(data)
    reserve_fit_memory(context, data, options.recipe)
    matrix, metrics_reduction = _fit_recipe(context, create_matrix(context, data), options)
    feature_count = matrix.feature_count
    check_component_count(data, options.requested_count, None, feature_count)
    component_count = min(options.initial_component_count, feature_count)
    plan = plan_iterator(context, solver, feature_count, component_count)

    test_matrix, probes = draw_gaussian_matrices(feature_count, plan.sketch_size, options.seed)
    reduction = SketchReduction(
        context.backend, test_matrix, probes, None, FLOAT64, solver.refresh_count
    )
    ranges = RangeStack(context, plan.range_bytes, component_count)
    state = IteratorSketch(context, matrix, reduction, plan, ranges, metrics_reduction)
    state.consume(reader)

    data = reader.describe_discarded()
    check_size(data, min_sample_count=2 if options.needs_variance else 1)
    if not state.chain_sketches:
        raise NoSamplesError(
            f"{SOURCE_NAME}: no sample is left after filtering. Relax the thresholds."
        )
    reduction = replace(reduction, precision=state.precision)
    sketch = reduce(reduction.merge, state.chain_sketches.values())
    assert sketch.moments is not None
    moments = {**state.transform_moments, len(matrix.transforms): sketch.moments}
    matrix = _add_count_fractions(replace(matrix, data=data, input_checks={}), moments)
    context.memoize_statistics(matrix, sketch.moments, state.profile)
    if state.metrics:
        metrics = Totals.concatenate(state.metrics)
        check_droplets_filtered(matrix, metrics.nonzero_count)
        matrix = add_quality_metrics(context, matrix, metrics)

    svd = _compute_svd(context, matrix, reduction, sketch, state, ranges, component_count)
    assert svd.range_sketch is not None
    matrix = _align_partitions(matrix, svd.range_sketch)
    execution_plan = ExecutionPlan(
        _FinishedSolver(svd=svd),
        transpose=False,
        max_concurrency=plan.max_concurrency,
        estimated_seconds=0,
        peak_bytes=0,
        solver_bytes=0,
        cache_limit_bytes=0,
        matrix_bytes=0,
        reason=_REASON,
    )
    solution = CertifiedSolve(context, matrix, execution_plan, options, state.precision).run()
    problem = FitProblem(options, matrix, state.precision, feature_count)
    pending = create_pending_scores(context, problem, solution)
    incremental_model = create_incremental_model(
        pending.model, data, options, sketch, probes, moments
    )
    return IteratorFit(pending, incremental_model)


def _fit_recipe(
    context: ExecutionContext, matrix: TransformedMatrix, options: DecompositionOptions
) -> tuple[TransformedMatrix, Reduction[Any, Totals] | None]:
    """Fit the steps without a pass.

    Also return the reduction that computes the quality metrics, if the recipe normalizes counts.
    """
    metrics_reduction = None
    for step in options.recipe.pre_cache_steps:
        if isinstance(step, NormalizeTotal):
            # `NormalizeTotal.fit` would take a pass for statistics that the sketch pass collects.
            assert step.target_sum is not None
            if metrics_reduction is None:
                metrics_reduction = create_metrics_reduction(context, matrix, matrix.dtype)
            transform = NormalizeSamples(step.target_sum, step.check_counts)
            matrix = context.append_transform(matrix, transform)
        else:
            matrix = step.fit(context, matrix)
        matrix = matrix.record_step()
    matrix = options.recipe.fit_post_cache_steps(context, matrix)
    standardization = matrix.standardization.extend(center=options.centers)
    return matrix.with_standardization(standardization), metrics_reduction


def _add_count_fractions(
    matrix: TransformedMatrix, moments: dict[int, Moments]
) -> TransformedMatrix:
    """Set the `count_fractions` of each `NormalizeSamples` from the means of its output.

    `moments[n]` holds the moments after the first n transforms.
    """
    transforms = tuple(
        replace(transform, count_fractions=compute_fractions(moments[prefix_length].mean))
        if isinstance(transform, NormalizeSamples)
        else transform
        for prefix_length, transform in enumerate(matrix.transforms, 1)
    )
    return replace(matrix, transforms=transforms)


def _compute_svd(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    reduction: SketchReduction,
    sketch: Sketch,
    state: IteratorSketch,
    ranges: RangeStack,
    component_count: int,
) -> SVDResult:
    """Return the SVD of the merged `sketch`, with the scores from `ranges` as its range sketch."""
    statistics = context.compute_statistics(matrix)
    svd = compute_sketch_svd(statistics, reduction, sketch, component_count)
    if reduction.refresh_count is None:
        coefficients = create_range_sketch(statistics, reduction, sketch).coefficients @ svd.vectors
        chain_coefficients = dict.fromkeys(state.chain_sketches, coefficients)
        mean_weights = reduction.test_matrix @ coefficients
    else:
        chain_coefficients = {
            chain: chain_sketch.rows @ svd.vectors
            for chain, chain_sketch in state.chain_sketches.items()
        }
        mean_weights = svd.vectors
    center, _ = statistics.scaling.to_vectors(matrix.feature_count)
    partitions = ranges.convert_to_scores(
        chain_coefficients, center, mean_weights, select_score_dtype(matrix.source)
    )
    return replace(
        svd, range_sketch=RangeSketch(partitions, np.zeros(component_count), svd.vectors.T)
    )


def _align_partitions(matrix: TransformedMatrix, range_sketch: RangeSketch) -> TransformedMatrix:
    """Return `matrix` with a partition for each partition of `range_sketch`."""
    starts = [int(next(iter(partition[0])).samples[0]) for partition in range_sketch.partitions]
    boundaries = np.array([0, *starts[1:], matrix.source.shape[0]])
    blocks = replace(matrix.blocks, boundaries=boundaries)
    return replace(matrix, input_blocks=blocks, blocks=blocks)
