"""The loadings of every input feature, including those that feature selection dropped.

A component is the regression of the preprocessed features on its scores: v = ZᵀWs / σ², where W
holds the sample weights. The same formula gives a loading to a feature that was not fitted.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..blocks import FLOAT64, IndexedBlock
from ..matrix import FEATURES, SAMPLES, ExecutionContext, TransformedMatrix
from ..matrix.memory import limit_concurrency
from ..matrix.rows import RowIndex
from ..matrix.transforms import MAX_DENSE_VALUES, MaskSamples
from ..preprocessing import Recipe
from ..preprocessing.genotypes import LdPrune
from ..preprocessing.selection import SelectFeatures
from ..preprocessing.variable_features import VariableFeatures
from ..reductions import Scaling, SumByFeature
from ..storage.temporary_arrays import TemporaryArray
from .missing_values import impute_low_rank, impute_means
from .model import InputLoadings
from .planner import FitProblem
from .sample_weights import fit_post_cache_steps
from .scores import PendingScores

_SELECTION_STEPS = VariableFeatures, LdPrune, SelectFeatures
# Scores above this fraction of the available memory are written to scratch files.
_MAX_SCORES_FRACTION = 1 / 8
_MAX_CACHE_FRACTION = 1 / 3  # The same for the cache of the fit.
_STATE_COPIES = 3  # A task's sum, the product of one block, and a merged sum.
_DENSE_SLICE_COPIES = 3


def spill_large_cache(context: ExecutionContext, pending: PendingScores) -> PendingScores:
    """Move a large cache of the fit to scratch files, to free memory for `add_input_loadings`."""
    matrix = pending.matrix
    if matrix.blocks.cached_bytes <= _MAX_CACHE_FRACTION * context.budget.available_bytes:
        return pending
    return replace(pending, matrix=context.cache(matrix, 0))


def add_input_loadings(
    context: ExecutionContext, problem: FitProblem, pending: PendingScores
) -> PendingScores:
    """Return `pending` with the `input_loadings` of its model."""
    model = pending.model
    fitted = pending.matrix
    loadings = np.full((len(model.components), model.input_feature_count), np.nan)
    # The count of components can exceed the one that was reserved before the fit.
    context.reserve_memory("all loadings", loadings.nbytes)
    is_fitted = np.zeros(model.input_feature_count, bool)
    is_fitted[fitted.feature_indices] = True
    has_selection = any(isinstance(step, _SELECTION_STEPS) for step in model.recipe.steps)
    if has_selection and not is_fitted.all():
        pending, scores = _store_scores(context, pending)
        matrix = _fit_without_selection(context, problem, fitted, scores)
        mask = context.compute_sample_mask(fitted)
        multiply = _ScoreProduct(
            scores,
            None if mask is None else RowIndex.from_mask(mask),
            pending.sample_weights,
            context.compute_scaling(matrix),
        )
        reduction = SumByFeature(multiply, matrix.feature_count, len(model.components))
        products = context.reduce(matrix.with_sample_weights(None), "all loadings", reduction)
        divisors = model.singular_values**2 * model.score_factors
        products /= np.where(divisors > 0, divisors, np.inf)
        loadings[:, matrix.feature_indices] = products.T
    loadings[:, fitted.feature_indices] = model.components
    features = model.features.with_mask(None)
    model = replace(model, input_loadings=InputLoadings(loadings, features, is_fitted))
    return replace(pending, model=model)


def _store_scores(context: ExecutionContext, pending: PendingScores) -> tuple[PendingScores, Any]:
    """Return the scores in memory, where `pending` keeps them too, or else in a scratch array."""
    sample_count = context.get_shape(pending.matrix)[0]
    byte_count = FLOAT64.itemsize * sample_count * len(pending.model.components)
    byte_count *= context.scheduler.thread_count  # Each task copies the rows that it multiplies.
    if byte_count <= _MAX_SCORES_FRACTION * context.budget.available_bytes:
        scores = pending.compute_unwhitened(context)
        return replace(pending, known_scores=scores), scores * pending.model.score_factors
    context.require_scratch_directory("Keeping the scores for all_loadings")
    return pending, pending.write_array(context, partial(TemporaryArray, context.scratch_parent))


def _fit_without_selection(
    context: ExecutionContext, problem: FitProblem, fitted: TransformedMatrix, scores: Any
) -> TransformedMatrix:
    """Return the samples of `fitted`, preprocessed by its recipe without the selection steps."""
    recipe = _remove_selection_steps(problem.options.recipe, fitted)
    matrix = problem.matrix
    feature_count = matrix.feature_count
    task_bytes = _STATE_COPIES * FLOAT64.itemsize * feature_count * scores.shape[1]
    if recipe.densifies:
        task_bytes += _DENSE_SLICE_COPIES * FLOAT64.itemsize * MAX_DENSE_VALUES
    shared_bytes = fitted.blocks.cached_bytes
    shared_bytes += sum(step.estimate_memory(matrix.data, feature_count) for step in recipe.steps)
    is_in_memory = isinstance(scores, np.ndarray)
    shared_bytes += 3 * scores.nbytes if is_in_memory else 0
    matrix, available_bytes = limit_concurrency(
        context, matrix, "all_loadings", task_bytes, shared_bytes
    )

    if matrix.source.encoding:
        matrix = context.ensure_major_axis(matrix, FEATURES, available_bytes // 2)
    mask = context.compute_sample_mask(fitted)
    if mask is not None:
        matrix = context.append_transform(matrix, MaskSamples(mask))
    matrix = impute_means(context, recipe.fit_pre_cache_steps(context, matrix), problem.options)
    matrix = impute_low_rank(context, matrix, problem.options)
    if not is_in_memory:  # A feature-major block would need the scores of all samples.
        matrix = context.ensure_major_axis(matrix, SAMPLES, available_bytes // 2)
    matrix = fit_post_cache_steps(context, matrix, problem.options, recipe)
    # Centered scores are orthogonal to a constant, so the center only has to be near the mean. A
    # fixed center is, and computing the exact one would take another pass.
    centers = problem.options.centers and matrix.standardization.fixed.center is None
    return matrix.with_standardization(matrix.standardization.extend(center=centers))


def _remove_selection_steps(recipe: Recipe, fitted: TransformedMatrix) -> Recipe:
    """Return `recipe` without the steps that select features or dropped samples of `fitted`."""
    steps = []
    last_filter = None
    for step, record in zip(recipe.pre_cache_steps, fitted.step_records, strict=True):
        if not isinstance(step, _SELECTION_STEPS) and record.last_filter is last_filter:
            steps.append(step)
        last_filter = record.last_filter
    return replace(recipe, steps=(*steps, *recipe.post_cache_steps))


@dataclass(frozen=True)
class _ScoreProduct:
    """The function that returns ZᵀWS for the samples and features of one block Z."""

    scores: Any  # S, with a row for each kept sample.
    row_index: RowIndex | None
    sample_weights: np.ndarray | None
    scaling: Scaling

    def __call__(self, indexed_block: IndexedBlock) -> np.ndarray:
        samples = indexed_block.samples
        start = int(samples[0]) if self.row_index is None else self.row_index[int(samples[0])]
        operand = np.asarray(self.scores[start : start + len(samples)], FLOAT64)
        if self.sample_weights is not None:
            operand = operand * self.sample_weights[samples, None]
        block = indexed_block.block
        multiply = block.matmat if indexed_block.feature_major else block.rmatmat
        return multiply(self.scaling.to_affine(indexed_block), operand)
