"""Scores of genotyped samples that are comparable with those of the fitted samples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..blocks import FLOAT64, ROWS, IndexedBlock, PackedGenotypeBlock
from ..genetics.ascertainment import ReferenceCallCounts
from ..genetics.frequencies import select_common_variants
from ..genetics.relatedness import Residuals, compute_inherited_scores, estimate_bytes_per_variant
from ..genetics.sample_identity import NOT_FITTED, confirm_identities
from ..genetics.shrinkage import Shrinkage, estimate_shrinkage
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.memory import limit_concurrency
from ..matrix.transforms import ReindexFeatures, SwapAlleles, Transform
from ..preprocessing.genotypes import FillMissing, FilterByCallRate
from ..preprocessing.low_rank_imputation import ImputeLowRank
from ..preprocessing.observed_counts import CALL_COUNT
from ..reductions import CollectReduction
from .incomplete_samples import warn_about_undetermined_scores
from .least_squares import LeastSquaresScores, compute_least_squares_scores
from .model import Model
from .residual_fraction import RESIDUAL_FRACTION
from .scores import PendingScores

_SELECTING_TRANSFORMS = SwapAlleles, ReindexFeatures, FillMissing, FilterByCallRate
# The number of score-sized arrays: the uncorrected, least-squares and corrected scores, the weights
# of the called variants, and one temporary array.
_SHARED_SCORE_COPIES = 5
_TASK_SCORE_COPIES = 2  # A task's accumulator, and the partial scores of one block.
_SHARED_COMPONENT_COPIES = 3
# The fraction of the budget that is reserved for the normal equations, before the concurrency is
# selected.
_MIN_WORKING_FRACTION = 1 / 16
# Below this shrinkage correction factor, relatives of fitted samples are overcorrected by less than
# 1%, so the search for them is skipped.
_MIN_FACTOR_FOR_RELATIVES = 1.01
# The search for relatives compares all pairs. This limits sample pairs × variants.
_MAX_RELATEDNESS_PRODUCTS = 1e12
# This many variants suffice to separate second-degree relatives from 500,000 unrelated samples.
_MIN_RELATEDNESS_VARIANTS = 1024
_MAX_RELATEDNESS_VARIANTS = 16384


@dataclass(frozen=True)
class Corrections:
    """How genotype scores are corrected. Least squares for missing calls always applies."""

    shrinkage: bool = True
    # A mask of the fitted samples if the projected data is the fit's own input, as with
    # `project_rest`. Otherwise None.
    fitted_mask: np.ndarray | None = None


@dataclass(frozen=True)
class GenotypeScores:
    """The result of `project_genotypes`."""

    matrix: TransformedMatrix  # After the model's transforms.
    scores: np.ndarray  # Unwhitened, with a row for each sample that the recipe keeps.
    sample_coordinates: dict[str, np.ndarray]
    report: dict[str, Any]


def project_genotypes(
    context: ExecutionContext,
    model: Model,
    raw_matrix: TransformedMatrix,
    transforms: tuple[Transform, ...],
    is_present: np.ndarray,
    corrections: Corrections,
    task_bytes: int,
) -> GenotypeScores:
    """Return the corrected scores of `raw_matrix` after `transforms`.

    `is_present` marks the model's variants that the data has. Each task holds `task_bytes` for its
    copy of the loadings.
    """
    raw_matrix, available_bytes = _allocate_budget(
        context, model, raw_matrix, corrections, task_bytes
    )
    all_transforms = transforms
    # Least squares replaces the low-rank imputation of the fit.
    transforms = tuple(
        transform for transform in transforms if not isinstance(transform, ImputeLowRank)
    )
    matrix = calls = context.append_transform(raw_matrix, *transforms)
    if not all(isinstance(transform, _SELECTING_TRANSFORMS) for transform in transforms):
        # Other transforms return floating-point blocks, in which missing calls can no longer be
        # located.
        selections = [
            transform
            for transform in transforms
            if isinstance(transform, SwapAlleles | ReindexFeatures)
        ]
        calls = context.append_transform(raw_matrix, *selections)
    source_sample_count = matrix.source.shape[0]

    reference_calls = None
    if matrix.source.encoding and corrections.fitted_mask is None:
        is_swapped = _locate_swapped_variants(
            transforms, matrix.source.shape[1], len(model.features)
        )
        reference_calls = ReferenceCallCounts(model.fill_values, is_swapped, source_sample_count)
    solution = compute_least_squares_scores(
        context, model, matrix, calls, is_present, reference_calls, available_bytes
    )
    scores = solution.scores
    shrinkage = _estimate_model_shrinkage(model)

    kept_mask = context.compute_sample_mask(matrix)
    kept_rows = slice(None) if kept_mask is None else kept_mask
    is_regenotyped = np.zeros(len(scores), bool)
    if corrections.fitted_mask is None:
        if model.fitted_samples and is_present.all() and len(transforms) < len(all_transforms):
            # A fitted sample is recognized by its scores under the imputation of the fit.
            imputed = context.append_transform(raw_matrix, *all_transforms)
            pending = PendingScores(model, matrix.data, imputed, None, {})
            solution = replace(solution, uncorrected_scores=pending.compute_unwhitened(context))
        fitted_indices, is_regenotyped = _recognize_samples(
            context, model, matrix, solution, shrinkage
        )
    else:
        positions = np.cumsum(corrections.fitted_mask) - 1
        fitted_indices = np.where(corrections.fitted_mask, positions, NOT_FITTED)[kept_rows]
    is_fitted = fitted_indices != NOT_FITTED
    if model.fitted_samples is not None:
        scores[is_fitted] = model.fitted_samples.scores[fitted_indices[is_fitted]]
    is_undetermined = np.isnan(scores[:, 0])
    warn_about_undetermined_scores(context, matrix, is_undetermined, model)

    factors = shrinkage.factors if corrections.shrinkage else np.ones(scores.shape[1])
    new_rows = np.flatnonzero(~(is_fitted | is_regenotyped | is_undetermined))
    inherited = np.zeros((len(new_rows), shrinkage.significant_count))
    can_find_relatives = corrections.fitted_mask is not None and len(new_rows) and is_fitted.any()
    if can_find_relatives and factors.max() >= _MIN_FACTOR_FOR_RELATIVES:
        pair_count = len(new_rows) * int(is_fitted.sum())
        variants = _select_relatedness_variants(
            model, pair_count, source_sample_count, available_bytes
        )
        significant = slice(shrinkage.significant_count)
        residuals = Residuals(
            _read_sample_calls(context, calls, variants, len(model.features), kept_mask),
            model.mean[variants],
            1 / model.scale[variants],
            scores[:, significant],
            model.components[significant, variants],
        )
        inherited = compute_inherited_scores(residuals, np.flatnonzero(is_fitted), new_rows)
    for component in range(shrinkage.significant_count):
        uninherited_scores = scores[new_rows, component] - inherited[:, component]
        scores[new_rows, component] += (factors[component] - 1) * uninherited_scores
    report = {
        "inflation": factors.tolist(),
        "recognised": int(is_fitted.sum()),
        "resembling": int(is_regenotyped.sum()),
        "related": int(inherited.any(axis=1).sum()),
        "undetermined": int(is_undetermined.sum()),
    }
    coordinates = {CALL_COUNT: solution.call_counts, RESIDUAL_FRACTION: solution.residual_fractions}
    return GenotypeScores(matrix, scores, coordinates, report)


def _allocate_budget(
    context: ExecutionContext,
    model: Model,
    matrix: TransformedMatrix,
    corrections: Corrections,
    task_bytes: int,
) -> tuple[TransformedMatrix, int]:
    """Return `matrix` with limited concurrency, and the bytes for least squares and relatedness."""
    sample_count = matrix.source.shape[0]
    score_bytes = FLOAT64.itemsize * sample_count * len(model.components)
    working_bytes = int(_MIN_WORKING_FRACTION * context.budget.available_bytes)
    if corrections.shrinkage and corrections.fitted_mask is not None:
        variant_count = min(_MIN_RELATEDNESS_VARIANTS, len(model.features))
        relatedness_bytes = int(variant_count * estimate_bytes_per_variant(sample_count))
        working_bytes = max(working_bytes, relatedness_bytes)
    shared_bytes = (
        _SHARED_COMPONENT_COPIES * model.components.nbytes
        + _SHARED_SCORE_COPIES * score_bytes
        + working_bytes
    )
    matrix, unused_bytes = limit_concurrency(
        context, matrix, "projecting", task_bytes + _TASK_SCORE_COPIES * score_bytes, shared_bytes
    )
    return matrix, working_bytes + unused_bytes


def _locate_swapped_variants(
    transforms: tuple[Transform, ...], input_feature_count: int, variant_count: int
) -> np.ndarray:
    """Return a mask of the model's variants at which `transforms` swap the input's alleles."""
    is_swapped = np.zeros(variant_count, bool)
    if isinstance(transforms[0], SwapAlleles):
        indices = np.arange(input_feature_count)[transforms[0].is_swapped]
        for transform in transforms:
            if isinstance(transform, ReindexFeatures):
                indices = transform.new_indices[indices]
                indices = indices[indices >= 0]
        is_swapped[indices] = True
    return is_swapped


def _estimate_model_shrinkage(model: Model) -> Shrinkage:
    """Return the shrinkage of projected scores, with factors of 1 for unscaled genotypes."""
    # The spiked covariance model requires centered variants of about equal variance.
    if not model.recipe.scales_genotypes:
        return Shrinkage(np.ones(len(model.components)), 0)
    eigenvalues = model.singular_values**2
    return estimate_shrinkage(
        model.components,
        eigenvalues,
        eigenvalues[0] / model.explained_variance_ratio[0],
        model.sample_count,
    )


def _recognize_samples(
    context: ExecutionContext,
    model: Model,
    matrix: TransformedMatrix,
    solution: LeastSquaresScores,
    shrinkage: Shrinkage,
) -> tuple[np.ndarray, np.ndarray]:
    """Identify the samples of `matrix` that `model` was fitted on.

    Returns the fitted index of each sample with unchanged calls, or `NOT_FITTED`, and a mask of
    the fitted samples whose calls have changed.
    """
    sample_count = len(solution.scores)
    fitted = model.fitted_samples
    is_regenotyped = np.zeros(sample_count, bool)
    if fitted is None:
        return np.full(sample_count, NOT_FITTED), is_regenotyped
    identifiers = matrix.data.samples.with_mask(context.compute_sample_mask(matrix)).read_names()
    indices_by_id = fitted.match_identifiers(identifiers, sample_count)
    fitted_indices = fitted.match_scores(solution.uncorrected_scores, indices_by_id)
    is_candidate = (indices_by_id != NOT_FITTED) & (fitted_indices == NOT_FITTED)
    rows = np.flatnonzero(is_candidate & np.isfinite(solution.scores[:, 0]))
    if shrinkage.factors.max() > 1:
        columns = model.singular_values > 0
        is_regenotyped[rows] = confirm_identities(
            solution.scores[rows][:, columns],
            fitted.scores[indices_by_id[rows]][:, columns],
            shrinkage.expected_ratios[columns],
            solution.gram_diagonals[rows][:, columns],
            model.residual_variance,
        )
    return fitted_indices, is_regenotyped


def _select_relatedness_variants(
    model: Model, pair_count: int, sample_count: int, available_bytes: int
) -> np.ndarray:
    variant_bytes = estimate_bytes_per_variant(sample_count)
    max_variant_count = min(_MAX_RELATEDNESS_PRODUCTS / pair_count, available_bytes / variant_bytes)
    count = np.clip(max_variant_count, _MIN_RELATEDNESS_VARIANTS, _MAX_RELATEDNESS_VARIANTS)
    return select_common_variants(model.mean, int(count))


def _read_sample_calls(
    context: ExecutionContext,
    calls: TransformedMatrix,
    variants: np.ndarray,
    variant_count: int,
    kept_mask: np.ndarray | None,
) -> PackedGenotypeBlock:
    """Read the hard calls at `variants` in one pass, with a row per sample in `kept_mask`."""
    indices = np.full(variant_count, -1)
    indices[variants] = np.arange(len(variants))
    selected = context.append_transform(calls, ReindexFeatures(indices))
    indexed_blocks = context.reduce(selected, "relatedness", CollectReduction(_copy_as_packed))
    joined = IndexedBlock.concatenate(indexed_blocks, ROWS)
    del indexed_blocks
    joined = joined.transpose() if joined.feature_major else joined
    if kept_mask is not None:
        joined = joined.select_samples(kept_mask[joined.samples])
    assert isinstance(joined.block, PackedGenotypeBlock)
    return joined.block


def _copy_as_packed(indexed_block: IndexedBlock) -> IndexedBlock:
    packed = PackedGenotypeBlock.from_block(indexed_block.block)
    block = PackedGenotypeBlock(packed.encoded.copy(), packed.shape[1])
    return IndexedBlock(
        block,
        indexed_block.samples.copy(),
        indexed_block.features.copy(),
        indexed_block.feature_major,
    )
