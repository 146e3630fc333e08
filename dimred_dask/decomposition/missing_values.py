"""The option `missing` of a fit: imputation between the steps of the recipe, and its report."""

from dataclasses import replace
from functools import reduce

import numpy as np

from ..blocks import FLOAT64
from ..errors import InputError
from ..matrix import FEATURES, SAMPLES, ExecutionContext, TransformedMatrix
from ..matrix.inputs import is_large
from ..matrix.standardization import Standardization
from ..notices import issue_warning
from ..preprocessing import Recipe
from ..preprocessing.genotypes import FillMissing, Impute, check_samples_have_calls
from ..preprocessing.low_rank_imputation import ImputeLowRank
from ..preprocessing.observed_counts import (
    COUNT_BYTES_PER_SAMPLE,
    OBSERVED_COUNT,
    count_missing,
    expand_observed_counts,
    get_observed_counts,
)
from ..preprocessing.step import PostCacheStep
from ..reductions import Scaling
from ..reductions.observed_products import BATCH_TASK_BYTES
from .em import EmProblem, estimate_em_bytes, fit_imputation
from .options import DecompositionOptions

# The limits on the rank of the imputation model, which is otherwise `n_components`.
_MIN_RANK = 10
_MAX_RANK = 50
_MAX_DEFAULT_RANK = 20  # Without `n_components`. The time grows with the square of the rank.
# The rank is at most this fraction of the mean number of observed values along the shorter axis.
_MAX_RANK_FRACTION = 2 / 3
_MAX_BUDGET_FRACTION = 1 / 4  # For the normal equations.
# The number of arrays with a row of loadings for each feature, or of scores for each sample.
_FACTOR_COPIES = 3


def reserve_imputation_memory(
    context: ExecutionContext, matrix: TransformedMatrix, options: DecompositionOptions
) -> None:
    """Deduct the memory that imputing the raw `matrix` needs from the budget."""
    if options.missing not in ("mean", "em"):
        return
    sample_count, feature_count = matrix.source.shape
    byte_count = COUNT_BYTES_PER_SAMPLE * sample_count
    if options.missing == "em":
        column_count = context.get_column_count(matrix)
        rank = min(_get_max_rank(options), _find_max_rank_in_budget(context, column_count))
        factor_count = feature_count + (sample_count if matrix.feature_major else 0)
        byte_count += _FACTOR_COPIES * FLOAT64.itemsize * factor_count * (rank + 1)
        byte_count += (
            estimate_em_bytes(column_count, rank) + matrix.max_concurrency * BATCH_TASK_BYTES
        )
    context.reserve_memory("imputation", byte_count)


def impute_means(
    context: ExecutionContext, matrix: TransformedMatrix, options: DecompositionOptions
) -> TransformedMatrix:
    """Return `matrix`, the output of the pre-cache steps, with mean-imputed missing values.

    Its blocks still record which values were missing. Genotypes are imputed by the step `impute`.
    """
    if options.recipe.has_step(Impute):
        if options.missing == "error":
            _check_complete_calls(context, matrix)
        return matrix
    if options.missing not in ("mean", "em"):
        return matrix
    missing = context.compute_totals_and_moments(matrix, count_missing, SAMPLES)
    check_samples_have_calls(context, matrix, missing)
    if missing.sum.any():
        _check_sample_totals(matrix.source.name, options.recipe)
    counts = expand_observed_counts(context, matrix, missing)
    matrix = matrix.add_sample_coordinates({OBSERVED_COUNT: counts})
    fill = FillMissing(context.compute_moments(matrix).mean)
    return context.append_identity_transform(matrix, fill)


def _check_sample_totals(input_name: str, recipe: Recipe) -> None:
    """Report the steps of `recipe` that normalize by totals, which missing values bias."""
    for step in recipe.steps:
        if not (step.uses_sample_totals and step.changes_values):
            continue
        remedy = "Normalize the data before the fit, and use a recipe without that step."
        if isinstance(step, PostCacheStep):
            raise InputError(
                f"{input_name} has missing values, but {step.name} requires raw counts, which "
                f"imputed values are not. {remedy}"
            )
        issue_warning(
            f"{input_name}: {step.name} counts a missing value as 0 in the total of its sample, "
            f"which is valid only for values below a detection limit. {remedy}"
        )


def _check_complete_calls(context: ExecutionContext, matrix: TransformedMatrix) -> None:
    missing_count = context.compute_totals_and_moments(matrix, count_missing, FEATURES).sum.sum()
    if missing_count:
        raise InputError(
            f"{matrix.source.name} has {missing_count:,.0f} missing call(s) at the variants in "
            "use, and --missing (missing=) is 'error'. Set it to mean or em, or exclude those "
            "variants with --geno 0."
        )


def impute_low_rank(
    context: ExecutionContext, matrix: TransformedMatrix, options: DecompositionOptions
) -> TransformedMatrix:
    """With ``missing="em"``, replace the means of `impute_means` by a low-rank model's values."""
    if options.missing != "em":
        return matrix
    missing = context.compute_totals_and_moments(matrix, count_missing, FEATURES)
    moments = context.compute_moments(matrix)
    observed_counts = missing.observed_count
    observed_variances = moments.sum_squared_deviations / np.maximum(observed_counts - 1, 1)
    is_variable = observed_variances > 0
    if not is_variable.any():
        return matrix
    context.check_magnitudes(matrix)

    # The model is fitted in the units that the recipe gives to the features.
    standardization = reduce(
        lambda earlier, step: step.extend_standardization(earlier),
        options.recipe.post_cache_steps,
        Standardization(unimputed_variance=observed_variances - moments.variance),
    )
    scale = standardization.compute_scaling(moments).to_vectors(matrix.feature_count)[1]
    observed_count = float(observed_counts[is_variable].sum())
    scale = scale * np.sqrt(observed_count / (moments.sum_squared_deviations @ scale**2))
    variable = matrix if is_variable.all() else context.select_features(matrix, is_variable)
    scaling = Scaling(moments.mean[is_variable], scale[is_variable])
    shape = context.get_shape(variable)
    # The noise of genotypes is far above the rounding error of float32.
    use_float32 = matrix.source.encoding or is_large(shape, shape[0] * shape[1])
    problem = EmProblem(
        variable.with_standardization(Standardization(fixed=scaling)),
        shape,
        observed_count,
        matrix.dtype if use_float32 else FLOAT64,
    )
    transform, explained_squares = _fit_within_budget(context, problem, options)
    center = moments.mean.copy()
    center[is_variable] = transform.center
    loadings = np.zeros((len(center), len(transform.shrinkage)))
    loadings[is_variable] = transform.loadings
    matrix = context.append_transform(
        matrix, replace(transform, center=center, scale=scale, loadings=loadings)
    )
    # Imputed values have no noise, which the scales and the variance ratios must account for.
    residual_squares = moments.sum_squared_deviations.copy()
    residual_squares[is_variable] -= explained_squares
    noise_variances = np.maximum(residual_squares, 0) / np.maximum(observed_counts, 1)
    unimputed_variance = noise_variances * missing.sum / (moments.count - 1)
    return matrix.with_standardization(
        replace(matrix.standardization, unimputed_variance=unimputed_variance)
    )


def _fit_within_budget(
    context: ExecutionContext, problem: EmProblem, options: DecompositionOptions
) -> tuple[ImputeLowRank, np.ndarray]:
    identifiable_rank = int(_MAX_RANK_FRACTION * problem.observed_fraction * min(problem.shape))
    rank = max(min(_get_max_rank(options), identifiable_rank), 1)
    max_rank_in_budget = _find_max_rank_in_budget(context, context.get_column_count(problem.matrix))
    transform, explained_squares = fit_imputation(
        context, problem, min(rank, max_rank_in_budget), options.seed
    )
    if len(transform.shrinkage) == max_rank_in_budget < rank:
        issue_warning(
            f"{problem.matrix.source.name}: the memory budget limits the imputation to "
            f"{max_rank_in_budget} component(s), so the variances of further ones are too low. "
            "Increase --memory (memory=)."
        )
    return transform, explained_squares


def _get_max_rank(options: DecompositionOptions) -> int:
    if options.n_components is None:
        return min(options.initial_component_count, _MAX_DEFAULT_RANK)
    return min(max(options.requested_count or _MAX_RANK, _MIN_RANK), _MAX_RANK)


def _find_max_rank_in_budget(context: ExecutionContext, column_count: int) -> int:
    """Return the largest rank that the budget allows. It is independent of the worker count."""
    max_bytes = _MAX_BUDGET_FRACTION * context.budget.client_bytes
    ranks = range(1, _MAX_RANK + 1)
    return max(
        (rank for rank in ranks if estimate_em_bytes(column_count, rank) <= max_bytes), default=1
    )


def compute_noise_weights(matrix: TransformedMatrix) -> np.ndarray | None:
    """Return the relative noise variance of each source sample, or None if all are equal.

    It is the sample's weight times its observed fraction, because imputed values have no noise.
    The positive entries have a mean of 1.
    """
    counts = get_observed_counts(matrix)
    if counts is None or np.isin(counts, (0, matrix.feature_count)).all():
        return matrix.sample_weights
    weights = counts * (1.0 if matrix.sample_weights is None else matrix.sample_weights)
    return weights / weights[weights > 0].mean()
