"""The jobs whose output is a model with scores: a fit, and a projection."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..decomposition.all_loadings import add_input_loadings, spill_large_cache
from ..decomposition.feature_overlap import OverlapOptions
from ..decomposition.fit import fit_model
from ..decomposition.model import Model, Result
from ..decomposition.options import DecompositionOptions
from ..decomposition.outliers import (
    OUTLIER_SCORE,
    OutlierScorer,
    defer_dominant_sample_warning,
    warn_about_dominant_samples,
)
from ..decomposition.planner import FitProblem, create_fit_problem, estimate_input_passes, plan_fit
from ..decomposition.scores import PendingScores
from ..display import SummaryTable
from ..matrix import ExecutionContext
from ..preprocessing.sample_tables import collect_sample_tables, summarize_sample_tables
from ..readers.labeled_matrix import LabeledMatrix
from ..results.column_tasks import ColumnTaskRunner
from ..results.store import ResultWriter
from ..storage.atomic_writes import stage_store
from ..storage.labels import Labels
from ..storage.locations import Location
from ..storage.temporary_arrays import as_dask
from .runtime import create_run_report, summarize_plan

if TYPE_CHECKING:
    from ..decomposition.genotype_projection import Corrections
    from ..decomposition.projection import ProjectionPlan

_MAX_LOADED_LABELS = 1_000_000


@dataclass(frozen=True)
class DecompositionJob:
    """Fits a PCA or a truncated SVD, and scores its samples."""

    options: DecompositionOptions
    eager: bool = False  # Whether returned scores are NumPy for any input.

    @property
    def checkpoint_config(self) -> DecompositionOptions:
        return self.options

    def create_plan(self, context: ExecutionContext, data: LabeledMatrix) -> FitProblem:
        return create_fit_problem(context, data, self.options)

    def describe_plan(self, context: ExecutionContext, data: LabeledMatrix) -> SummaryTable:
        """Return the summary of a dry run."""
        problem = self.create_plan(context, data)
        plan = plan_fit(context, problem)
        pass_count, is_certain = estimate_input_passes(problem, plan)
        recipe = problem.options.recipe
        stored_bytes = plan.matrix_bytes if plan.cache_transformed or plan.transpose else 0
        cached_bytes = min(stored_bytes, plan.cache_limit_bytes)
        return summarize_plan(
            context,
            data,
            method=f"{plan.solver.name}, because {plan.reason}",
            passes=f"{'' if is_certain else 'about '}{pass_count} over the input, scores included",
            max_concurrency=plan.max_concurrency,
            memory_bytes=plan.peak_bytes + cached_bytes,
            scratch_bytes=stored_bytes - cached_bytes,
            recipe=f"{recipe}, which leaves up to {problem.feature_count:,} features",
        )

    def run(
        self, context: ExecutionContext, plan: FitProblem, output: Location | None, overwrite: bool
    ) -> Result:
        pending = fit_model(context, plan)
        if self.options.all_loadings:
            pending = spill_large_cache(context, pending)
            pending = add_input_loadings(context, plan, pending)
        if self.options.project_rest:
            pending = self._project_rest(context, pending)
        return create_result(context, pending, output, overwrite, self.eager)

    def _project_rest(self, context: ExecutionContext, fitted: PendingScores) -> PendingScores:
        from ..decomposition.projection import add_excluded_samples

        pending = add_excluded_samples(context, fitted, self.options.shrinkage_correction)
        matrix = fitted.matrix
        weights = fitted.sample_weights
        return replace(
            pending,
            matrix=pending.matrix.add_sample_coordinates(matrix.sample_coordinates),
            # Only its memoized sample masks are needed, so its cache is released.
            fitted_matrix=replace(matrix, blocks=matrix.input_blocks),
            is_fit=True,
            sample_weights=context.compute_sample_mask(matrix) if weights is None else weights,
        )


@dataclass(frozen=True)
class ProjectionJob:
    """Applies a model's transforms to new samples, and scores them."""

    checkpoint_config = None

    model: Model
    model_name: str  # For messages.
    corrections: Corrections | None = None
    overlap: OverlapOptions | None = None
    eager: bool = False  # Whether returned scores are NumPy, with all of their coordinates.

    def create_plan(self, context: ExecutionContext, data: LabeledMatrix) -> ProjectionPlan:
        from ..decomposition.projection import plan_projection

        return plan_projection(context, self.model, data, self.model_name, self.overlap)

    def run(
        self,
        context: ExecutionContext,
        plan: ProjectionPlan,
        output: Location | None,
        overwrite: bool,
    ) -> Result:
        from ..decomposition.projection import project_samples

        pending = project_samples(context, plan, self.corrections)
        return create_result(context, pending, output, overwrite, self.eager)


def create_result(
    context: ExecutionContext,
    pending: PendingScores,
    output: Location | None,
    overwrite: bool,
    eager: bool = False,
) -> Result:
    """Compute the scores. With `output`, they are published there and not returned."""
    if output is None:
        return _create_detached_result(context, pending, eager)
    with stage_store(output, overwrite) as store:
        runner = ColumnTaskRunner(context, pending.matrix.max_concurrency)
        writer = ResultWriter(store, pending.model, runner=runner)
        names = pending.score_coordinate_names
        table = pending.write_array(context, partial(writer.create_scores, coordinate_names=names))
        samples = _select_samples(context, pending, pending.data.samples)
        _check_dominant_samples(pending, samples, table.scores, table.outlier_scores)
        result = _assemble_result(context, pending, samples, None)
        writer.finish(result)
    return result


def _create_detached_result(
    context: ExecutionContext, pending: PendingScores, eager: bool
) -> Result:
    """Return a result that outlives `context`, with Dask scores for an input on disk."""
    coordinates: dict[str, np.ndarray] = {}
    if eager:
        stored, coordinates = pending.compute_with_coordinates(context)
    else:
        stored = pending.compute_stored(context)
    scores = pending.create_lazy_array(context) if stored is None else stored
    samples = pending.data.samples
    if len(samples) <= _MAX_LOADED_LABELS:
        samples = samples.load()
    samples = _select_samples(context, pending, samples)
    if stored is not None:
        scorer = OutlierScorer.from_model(pending.model)
        if scorer is not None and isinstance(stored, np.ndarray):
            coordinates[OUTLIER_SCORE] = scorer(stored)
        _check_dominant_samples(pending, samples, stored, coordinates.get(OUTLIER_SCORE))
        if not (eager or pending.data.source.in_memory):
            scores = as_dask(stored)
    elif _is_pca_fit(pending):
        weights = _select_weights(pending, samples)
        scores = defer_dominant_sample_warning(pending.model, samples, scores, weights)
    return _assemble_result(context, pending, _add_coordinates(samples, coordinates), scores)


def _add_coordinates(samples: Labels, coordinates: dict[str, np.ndarray]) -> Labels:
    """Return `samples` with `coordinates`, which have entries only for the selected samples."""
    annotations = {**samples.annotations, **coordinates}
    if samples.mask is not None:
        for name, values in coordinates.items():
            annotations[name] = column = np.full(samples.size, np.nan, values.dtype)
            column[samples.mask] = values
    return replace(samples, annotations=annotations)


def _select_samples(context: ExecutionContext, pending: PendingScores, samples: Labels) -> Labels:
    return pending.annotate_samples(samples).with_mask(context.compute_sample_mask(pending.matrix))


def _check_dominant_samples(
    pending: PendingScores, samples: Labels, scores: Any, outlier_scores: Any | None
) -> None:
    if _is_pca_fit(pending):
        weights = _select_weights(pending, samples)
        warn_about_dominant_samples(pending.model, samples, scores, outlier_scores, weights)


def _is_pca_fit(pending: PendingScores) -> bool:
    return pending.is_fit and pending.model.report["config"]["task"] == "pca"


def _select_weights(pending: PendingScores, samples: Labels) -> np.ndarray | None:
    weights = pending.sample_weights
    return weights if weights is None or samples.mask is None else weights[samples.mask]


def _assemble_result(
    context: ExecutionContext, pending: PendingScores, samples: Labels, scores: Any
) -> Result:
    matrices = filter(None, [pending.fitted_matrix, pending.matrix])
    tables = collect_sample_tables(context, samples.with_mask(None), *matrices)
    report = (
        pending.report | summarize_sample_tables(tables) | create_run_report(context, pending.data)
    )
    # A stream's model comes with the warnings of its batches.
    messages = [*pending.report.get("warnings", ()), *report["warnings"]]
    report["warnings"] = list(dict.fromkeys(messages))
    return Result(
        pending.model, samples, scores, report, pending.data.locations, sample_tables=tables
    )
