"""The batch fit: fits the recipe, runs the solver, and builds the components and the model."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from ..blocks import FLOAT32, FLOAT64
from ..genetics.loci import Loci, find_dominant_regions
from ..genetics.sample_identity import FittedSamples
from ..matrix import FEATURES, ExecutionContext, TransformedMatrix
from ..notices import issue_warning
from ..preprocessing.step import StepOrder
from ..readers.genotypes.variants import has_loci
from ..solvers.solver import SVDResult
from .certification import CertifiedSolve, Solution
from .client_memory import reserve_option_memory
from .components import compute_components
from .missing_pattern import report_missing_values
from .missing_values import impute_low_rank, impute_means, reserve_imputation_memory
from .model import FeaturePipeline, create_model
from .operator import BlockOperator
from .options import DecompositionOptions
from .planner import FitProblem, apply_plan, check_component_count, create_fit_problem, plan_fit
from .sample_noise import count_components
from .sample_weights import fit_post_cache_steps, match_repeated_samples
from .scores import PendingScores
from .significance import PERMUTATION_COUNT_KEY, ComponentCounts

REGION_TEMPLATE = (
    "PC{component} has {share:.0%} of its weight on {variants:,} variants in "
    "{chromosome}:{start}-{end}"
)
_FLOAT32_EPS = float(np.finfo(FLOAT32).eps)
# The maximum float32 rounding error in transformed values and in scores, as fractions of `tol`.
_RECIPE_TOL_FRACTION = 1e-3
_SCORE_TOL_FRACTION = 1e-2
# With n_components='auto', the component count grows by this factor until it reaches the noise.
_AUTO_GROWTH_FACTOR = 3

log = logging.getLogger(__name__)


def fit_model(context: ExecutionContext, problem: FitProblem) -> PendingScores:
    """Fit a model, and return it with the pending scores of the fitted samples."""
    data = problem.matrix.data
    options = problem.options
    reserve_option_memory(context, data, options)
    with context.defer_input_checks():
        solve = _fit_recipe(context, problem)
        solution = solve.run()
    if _is_recipe_rounding_significant(context, options, solution):
        log.info("float32 is not accurate enough for the recipe's values: repeating in float64")
        del solve, solution  # Frees their cache.
        problem = create_fit_problem(context, data, options, allow_float32=False)
        solve = _fit_recipe(context, problem)
        solution = solve.run()
    if options.n_components != "auto":
        return create_pending_scores(context, problem, match_repeated_samples(solution, options))

    max_count = context.compute_statistics(solution.matrix).max_rank
    component_count = options.initial_component_count
    factors = _compute_factors(context, problem, solution)
    # Signal can rank after the components of noisy samples, so those do not end the search.
    while factors.counts.above_permutation == component_count < max_count:
        component_count = min(_AUTO_GROWTH_FACTOR * component_count, max_count)
        log.info("All components pass the permutation test: computing %s", component_count)
        del solution, factors
        solve.increase_component_count(component_count)
        solution = solve.run()
        factors = _compute_factors(context, problem, solution)
    if not factors.counts.significant:
        issue_warning(
            f"{data.name}: no component is above the noise, so n_components='auto' keeps only the "
            "first. To keep more, set n_components (-k) to a number."
        )
    return _build_model(
        context, problem, solution, factors.truncate(factors.counts.significant or 1)
    )


@dataclass(frozen=True)
class _Factors:
    """The components of a solution, with the scores if the solver has provided them."""

    svd: SVDResult  # Its errors include the rounding of `score_precision`.
    score_precision: np.dtype
    components: np.ndarray
    scores: np.ndarray | None
    counts: ComponentCounts

    def truncate(self, count: int) -> _Factors:
        return replace(
            self,
            svd=self.svd.truncate(count),
            components=self.components[:count].copy(),
            scores=None if self.scores is None else self.scores[:, :count].copy(),
        )


def create_pending_scores(
    context: ExecutionContext, problem: FitProblem, solution: Solution
) -> PendingScores:
    """Build the model of `solution`, and return it with the pending scores of its samples."""
    return _build_model(context, problem, solution, _compute_factors(context, problem, solution))


def _compute_factors(
    context: ExecutionContext, problem: FitProblem, solution: Solution
) -> _Factors:
    options = problem.options
    matrix = solution.matrix
    if options.needs_variance:
        context.check_variance(matrix)
    warn_about_raw_counts(context, matrix, options)

    precision, svd = _select_score_precision(context, problem, solution)
    components, scores, norms = compute_components(context, matrix, svd, precision, options.seed)
    counts, scores = count_components(context, solution, precision, components, scores, norms)
    return _Factors(svd, precision, components, scores, counts)


def _build_model(
    context: ExecutionContext, problem: FitProblem, solution: Solution, factors: _Factors
) -> PendingScores:
    data = problem.matrix.data
    matrix = solution.matrix
    model = create_model(
        FeaturePipeline.from_fit(data, matrix.serializable_transforms, matrix.feature_indices),
        problem.options,
        context.compute_statistics(matrix),
        factors.svd,
        components=factors.components,
        variances=solution.variances[: len(factors.components)],
        solver=solution.plan.solver,
        reason=solution.plan.reason,
        status=solution.status,
        score_precision=factors.score_precision,
        significant_count=factors.counts.significant,
        details={
            PERMUTATION_COUNT_KEY: factors.counts.above_permutation,
            "layer": data.layer,
            "steps_from": list(data.shape),
            "steps": problem.options.recipe.report_steps(context, matrix),
        },
    )
    model = replace(model, layer=data.layer)
    weights = matrix.sample_weights
    pending = PendingScores(
        model,
        data,
        matrix.with_sample_weights(None),
        # The solver's scores and sketch are those of the weighted samples.
        factors.scores if weights is None else None,
        model.report,
        solution.svd.range_sketch if weights is None else None,
        is_fit=True,
        sample_weights=weights,
    )
    is_for_genotypes = problem.options.recipe.is_for_genotypes
    pending = _add_genotype_details(context, pending) if is_for_genotypes else pending
    return report_missing_values(context, pending)


def _fit_recipe(context: ExecutionContext, problem: FitProblem) -> CertifiedSolve:
    """Fit the steps, cache as planned, and return a `CertifiedSolve` for the final shape."""
    options = problem.options
    reserve_imputation_memory(context, problem.matrix, options)
    if problem.matrix.source.can_skip_features:  # Only the selected features are then cached.
        selected = options.recipe.fit_selection_steps(context, problem.matrix)
        feature_count = min(problem.feature_count, selected.feature_count)
        problem = replace(problem, matrix=selected, feature_count=feature_count)
        check_component_count(selected.data, options.requested_count, *context.get_shape(selected))
    plan = plan_fit(context, problem)
    matrix = problem.matrix.with_max_concurrency(plan.max_concurrency)
    if plan.cache_input:
        matrix = context.cache(matrix, plan.cache_limit_bytes // 2)
    if matrix.source.encoding:  # A missing call is imputed from all samples of its variant.
        matrix = context.ensure_major_axis(matrix, FEATURES)
    matrix = impute_means(context, options.recipe.fit_pre_cache_steps(context, matrix), options)

    check_component_count(matrix.data, options.requested_count, *context.get_shape(matrix))
    plan = plan_fit(context, problem, matrix)
    if plan.cache_transformed:
        matrix = context.cache(matrix, plan.cache_limit_bytes, plan.matrix_bytes)
    matrix, plan = apply_plan(context, matrix, plan)
    matrix = impute_low_rank(context, matrix, options)
    matrix = fit_post_cache_steps(context, matrix, options, options.recipe)
    matrix = matrix.with_standardization(matrix.standardization.extend(center=options.centers))
    return CertifiedSolve(context, matrix, plan, options, problem.precision)


def _is_recipe_rounding_significant(
    context: ExecutionContext, options: DecompositionOptions, solution: Solution
) -> bool:
    """Return whether values that steps rounded to float32 inflate the smallest variance."""
    matrix = solution.matrix
    if not options.recipe.changes_values or matrix.dtype != FLOAT32:
        return False
    statistics = context.compute_statistics(matrix)
    sum_of_squares = (
        statistics.centering_sum_squares + statistics.scaled_moments.sum_squared_deviations.sum()
    )
    rounding_noise = _FLOAT32_EPS**2 * sum_of_squares / min(context.get_shape(matrix))
    smallest_value = solution.svd.values[: statistics.max_rank][-1]
    return rounding_noise > _RECIPE_TOL_FRACTION * options.tol * smallest_value**2


def _select_score_precision(
    context: ExecutionContext, problem: FitProblem, solution: Solution
) -> tuple[np.dtype, SVDResult]:
    """Return the precision of the scores, and the SVD with errors that include its rounding.

    The precision is float32 only if its rounding is far below `tol` in the smallest component.
    """
    operator = BlockOperator(context, solution.matrix)
    values = solution.svd.values
    rounding_noise = _FLOAT32_EPS * np.sqrt(
        values[0] ** 2 + operator.compute_implicit_centering_sum_squares()
    )
    is_accurate = rounding_noise < _SCORE_TOL_FRACTION * problem.options.tol * values[-1]
    fits_float32 = operator.compute_statistics().fits_float32
    precision = problem.precision if fits_float32 and is_accurate else FLOAT64
    if precision == FLOAT32 and solution.matrix.feature_major:
        # For feature-major data, the components need one more matrix product. Include its float32
        # rounding error in the bounds.
        errors = np.maximum(solution.svd.errors, 2 * rounding_noise / values)
        return precision, replace(solution.svd, errors=errors)
    return precision, solution.svd


def warn_about_raw_counts(
    context: ExecutionContext, matrix: TransformedMatrix, options: DecompositionOptions
) -> None:
    """Warn if a PCA with the default recipe gets values that look like raw counts."""
    only_filters = all(step.order < StepOrder.NORMALIZE for step in options.recipe.steps)
    is_default = options.task == "pca" and only_filters and not options.recipe.is_explicit
    if is_default and context.compute_profile(matrix).resembles_counts:
        issue_warning(
            f"{matrix.source.name}: these look like raw counts, and recipe none only centers them. "
            "Recipes for counts are scanpy, seurat and pearson (cells), bulk (bulk RNA-seq) and "
            "lsi (peaks). To analyze raw counts, set recipe='none' (--recipe none) explicitly."
        )


def _add_genotype_details(context: ExecutionContext, pending: PendingScores) -> PendingScores:
    """Add the fitted samples, which projection needs, and the regions that dominate components."""
    model = pending.model
    if model.status == "approximate":
        # Projection identifies a fitted sample by its exact scores, and the solver's scores are
        # only estimates. Known scores of a sample-major matrix come from a pass, and are exact.
        known_scores = None if pending.matrix.feature_major else pending.known_scores
        pending = replace(pending, known_scores=known_scores, range_sketch=None)
    scores = pending.compute_unwhitened(context)
    report = model.report
    if has_loci(model.features):
        components = model.components[: np.count_nonzero(model.singular_values)]
        regions = find_dominant_regions(components, Loci.from_labels(model.features))
        report = report | {"regions": regions}
        if regions:
            issue_warning(
                f"{'; '.join(map(REGION_TEMPLATE.format_map, regions))}. This indicates linkage "
                "disequilibrium, not ancestry. Use --ld-prune (step ld_prune) or "
                "--exclude-regions (step select_features)."
            )
    identifiers = pending.data.samples.with_mask(
        context.compute_sample_mask(pending.matrix)
    ).read_names()
    model = replace(model, report=report, fitted_samples=FittedSamples(identifiers, scores))
    return replace(pending, model=model, known_scores=scores, report=report)
