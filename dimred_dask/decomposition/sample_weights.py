"""The weight of each sample in a fit, from the options `sample_weight` and `balance_by`."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..matrix import ExecutionContext, TransformedMatrix
from ..preprocessing import Recipe
from ..preprocessing.covariates import read_batches, read_covariates, read_sample_column
from ..preprocessing.scaling import ScalingStep
from ..readers.inputs import is_instance
from ..readers.labeled_matrix import LabeledMatrix
from ..solvers.solver import SVDResult
from ..storage.labels import as_text
from .certification import Solution
from .options import DecompositionOptions

SAMPLE_WEIGHT = "sample_weight"  # The sample coordinate that holds the weights.


def attach_sample_weights(data: LabeledMatrix, sample_weight: Any) -> LabeledMatrix:
    """Return `data` with the array-like `sample_weight` as its annotation `SAMPLE_WEIGHT`."""
    try:
        weights = np.array(sample_weight, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"sample_weight must be an array of numbers: {error}") from None
    if weights.shape != data.shape[:1]:
        raise InputError(
            f"sample_weight has shape {weights.shape}, but {data.name} has {data.shape[0]:,} "
            "samples. Pass one weight for each sample, including those that the recipe drops."
        )
    if np.isinf(weights).any():
        index = np.isinf(weights).argmax()
        raise InputError(f"sample_weight[{index}] is {weights[index]}. Weights must be finite.")
    if is_instance(sample_weight, "pandas", "Series"):
        _check_index_order(data, sample_weight.index.to_numpy())
    annotations = {**data.samples.annotations, SAMPLE_WEIGHT: weights}
    return replace(data, samples=replace(data.samples, annotations=annotations))


def _check_index_order(data: LabeledMatrix, index: np.ndarray) -> None:
    """Raise `InputError` if `index` has the names of the samples of `data` in another order."""
    names = data.samples.read_names()
    # An integer index usually holds row numbers, which do not identify samples.
    if names is None or index.dtype.kind in "iu":
        return
    names, index = as_text(names), as_text(index)
    if not np.array_equal(names, index) and np.array_equal(np.sort(names), np.sort(index)):
        raise InputError(
            f"The index of sample_weight has the samples of {data.name} in another order, but "
            "weights are matched by position. Reorder the Series with `reindex`."
        )


def fit_post_cache_steps(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    options: DecompositionOptions,
    recipe: Recipe,
) -> TransformedMatrix:
    """Fit the post-cache steps of `recipe`. Sample weights apply from the scaling steps onward."""
    if not options.is_weighted:
        return recipe.fit_post_cache_steps(context, matrix)
    steps = recipe.post_cache_steps
    for step in steps:
        if not isinstance(step, ScalingStep):
            matrix = step.fit(context, matrix)
    weights = _compute_weights(context, matrix, options)
    matrix = matrix.add_sample_coordinates({SAMPLE_WEIGHT: weights}).with_sample_weights(weights)
    for step in steps:
        if isinstance(step, ScalingStep):
            matrix = step.fit(context, matrix)
    return matrix


def match_repeated_samples(solution: Solution, options: DecompositionOptions) -> Solution:
    """Return `solution` with the default number of components of a fit on repeated samples.

    scikit-learn requires integer weights to give the same output as repeating the samples. The
    components that this adds have no variance.
    """
    matrix = solution.matrix
    if options.sample_weight is None or options.n_components or options.balance_by:
        return solution
    counts = read_sample_column(matrix.data, options.sample_weight)[matrix.sample_weights != 0]
    if counts.dtype.kind not in "biuf" or (counts % 1).any():
        return solution
    count = int(min(options.initial_component_count, counts.sum(), matrix.feature_count))

    def pad(array: Any) -> Any:
        missing_count = max(count - len(solution.variances), 0)
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing_count)])[..., :count]

    svd = solution.svd
    products = None if svd.operator_products is None else pad(svd.operator_products)
    svd = SVDResult(
        pad(svd.values),
        pad(svd.vectors),
        pad(svd.errors),
        svd.precision,
        products,
        svd.history,
        svd.report,
    )
    return replace(solution, svd=svd, variances=pad(solution.variances))


def _compute_weights(
    context: ExecutionContext, matrix: TransformedMatrix, options: DecompositionOptions
) -> np.ndarray:
    """Return a weight for each source sample. The positive weights have a mean of 1."""
    mask = context.compute_sample_mask(matrix)
    weights = np.ones(context.get_shape(matrix)[0])
    if options.sample_weight is not None:
        weights = _read_weights(context, matrix, options.sample_weight)
    if options.balance_by is not None:
        groups = read_batches(context, matrix, options.balance_by).codes
        totals = np.bincount(groups, weights)
        weights /= np.where(totals > 0, totals, 1)[groups]
    source_weights = np.zeros(matrix.source.shape[0])
    source_weights[slice(None) if mask is None else mask] = weights
    source_weights *= np.count_nonzero(weights) / weights.sum()
    return source_weights


def _read_weights(context: ExecutionContext, matrix: TransformedMatrix, key: str) -> np.ndarray:
    """Return the validated annotation `key` of the kept samples, relative to its maximum."""
    [annotation] = read_covariates(context, matrix, {key: "numeric"})
    weights = annotation.values.astype(np.float64)  # type: ignore[union-attr]
    if weights.min() < 0:
        index = int(weights.argmin())
        raise InputError(
            f"{matrix.source.name}: sample {context.read_sample_names(matrix)[index]} has the "
            f"negative weight {weights[index]:g} in '{key}'. Weights must be zero or positive."
        )
    if np.count_nonzero(weights) < 2:
        raise InputError(
            f"{matrix.source.name}: the weights in '{key}' are zero for all samples, or for all "
            "but one sample. At least two weights must be positive."
        )
    return weights / weights.max()
