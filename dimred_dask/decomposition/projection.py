"""Projection of new samples onto a fitted model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..blocks import FLOAT32, FLOAT64
from ..errors import InputError
from ..matrix import SAMPLES, ExecutionContext, TransformedMatrix
from ..matrix.inputs import check_size, create_matrix, select_block_dtype
from ..matrix.memory import limit_concurrency
from ..matrix.transforms import (
    AlignFeatures,
    ReindexFeatures,
    SwapAlleles,
    Transform,
    find_kept_features,
)
from ..preprocessing.genotypes import FillMissing
from ..preprocessing.low_rank_imputation import ImputeLowRank
from ..preprocessing.observed_counts import CALL_COUNT, OBSERVED_COUNT
from ..readers.feature_alignment import (
    MIN_OVERLAP_FRACTION,
    create_reference_labels,
    is_identity_mapping,
    mark_matched_features,
)
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.stacked_source import Alignment
from .client_memory import reserve_projection_memory
from .feature_overlap import (
    OverlapOptions,
    can_match_by_alleles,
    check_overlap,
    match_model_features,
)
from .genotype_projection import Corrections, project_genotypes
from .incomplete_samples import (
    accepts_missing_values,
    count_observed_values,
    impute_absent_features,
    invalidate_undetermined_samples,
    reserve_imputation_memory,
)
from .model import FITTED, Model
from .residual_fraction import create_residual_coordinate
from .scores import PendingScores

_WIDENED_BLOCK_COPIES = 3


@dataclass(frozen=True)
class ProjectionPlan:
    """New data whose features are matched to a model's. No value has been read."""

    model: Model
    matrix: TransformedMatrix  # Before `transforms`.
    # Any transforms that reorder the features, followed by the model's transforms.
    transforms: tuple[Transform, ...]
    is_present: np.ndarray  # A mask of the model's input features that the data has.
    task_bytes: int  # The size of a task's copy of the components.
    report: dict[str, Any]


def plan_projection(
    context: ExecutionContext,
    model: Model,
    data: LabeledMatrix,
    model_name: str,
    overlap: OverlapOptions | None = None,
) -> ProjectionPlan:
    """Match the features of `data` to those of `model`. Errors mention `model_name`."""
    overlap = overlap or OverlapOptions()
    check_size(data)
    reserve_projection_memory(context, model, data)
    recipe = model.recipe
    transforms, is_present, report = _match_features(model, data, model_name, overlap)
    dtype = select_block_dtype(data.source, recipe.changes_values, model.score_precision == FLOAT32)
    matrix = create_matrix(
        context,
        data,
        dtype,
        len(model.components),
        keep_packed=not recipe.unpacks_genotypes,
        allow_missing=accepts_missing_values(model),
    )
    reserve_imputation_memory(context, model, matrix)
    # A task copies the components to reorder them, or to align them for sparse products.
    is_reordered = len(transforms) > len(model.transforms)
    copies_components = not matrix.feature_major and (is_reordered or data.source.is_sparse)
    task_bytes = model.components.nbytes if copies_components else 0
    if is_reordered and not data.source.is_sparse:
        # Inserting absent features widens a dense block.
        width_ratio = np.count_nonzero(~is_present) / data.shape[1]
        if overlap.absent == "zero" or _imputes_low_rank(model):
            task_bytes += int(_WIDENED_BLOCK_COPIES * width_ratio * matrix.blocks.block_bytes)
    matrix = recipe.add_allele_count_check(matrix, transforms)
    return ProjectionPlan(model, matrix, transforms, is_present, task_bytes, report)


def project_samples(
    context: ExecutionContext, plan: ProjectionPlan, corrections: Corrections | None = None
) -> PendingScores:
    """Return the scores for `plan`, with a copy of the model that omits the fitted samples.

    `corrections` apply if the recipe is for genotypes.
    """
    model = plan.model
    shared_model = model.without_samples()
    data = plan.matrix.data
    if corrections is not None and model.recipe.is_for_genotypes:
        is_present = plan.is_present[
            find_kept_features(model.transforms, model.input_feature_count)
        ]
        result = project_genotypes(
            context, model, plan.matrix, plan.transforms, is_present, corrections, plan.task_bytes
        )
        report = shared_model.report | {"projection": plan.report | result.report}
        pending = PendingScores(shared_model, data, result.matrix, result.scores, report)
        return pending.add_sample_coordinates(result.sample_coordinates)

    matrix, unimputed_matrix = _apply_transforms(context, plan, sample_major=False)
    report = shared_model.report | {"projection": plan.report}
    coordinates = {}
    if unimputed_matrix is not None:
        counts = count_observed_values(context, unimputed_matrix)
        coordinates[CALL_COUNT if model.recipe.is_for_genotypes else OBSERVED_COUNT] = counts
        matrix = invalidate_undetermined_samples(context, matrix, model, counts)
    return PendingScores(
        shared_model,
        data,
        matrix,
        None,
        report,
        sample_coordinates=coordinates,
        score_coordinates=(create_residual_coordinate(model),),
    )


def _apply_transforms(
    context: ExecutionContext, plan: ProjectionPlan, sample_major: bool
) -> tuple[TransformedMatrix, TransformedMatrix | None]:
    """Return the transformed matrix of `plan`, in sample-major blocks if `sample_major`.

    Also return the matrix just before its missing values are imputed, if the model imputes them.
    """
    model = plan.model
    matrix, available_bytes = limit_concurrency(
        context, plan.matrix, "projecting", plan.task_bytes, 2 * model.components.nbytes
    )
    transforms = plan.transforms
    if isinstance(transforms[0] if transforms else None, AlignFeatures):
        matrix = context.ensure_major_axis(matrix, SAMPLES, available_bytes)
    elif not plan.is_present.all() and not matrix.source.encoding:
        transforms = impute_absent_features(transforms)
    unimputed_matrix = None
    for transform in transforms:
        if isinstance(transform, FillMissing):
            unimputed_matrix = matrix
        matrix = context.append_transform(matrix, transform)
    # For feature-major blocks, each task holds two arrays with scores for all samples: its
    # accumulator, and the partial scores of one block.
    task_score_bytes = 2 * FLOAT64.itemsize * matrix.source.shape[0] * len(model.components)
    if sample_major or task_score_bytes * matrix.max_concurrency > available_bytes:
        matrix = context.ensure_major_axis(matrix, SAMPLES, available_bytes)
    return matrix, unimputed_matrix


def transform_input(
    context: ExecutionContext, model: Model, data: LabeledMatrix, model_name: str
) -> TransformedMatrix:
    """Return `data` after the transforms of `model`, in sample-major blocks."""
    plan = plan_projection(context, model, data, model_name)
    return _apply_transforms(context, plan, sample_major=True)[0]


def add_excluded_samples(
    context: ExecutionContext, fitted: PendingScores, shrinkage_correction: bool
) -> PendingScores:
    """Return the scores of all samples of the input, annotated with whether each was fitted."""
    data = fitted.data
    fitted_mask = context.compute_sample_mask(fitted.matrix)
    if fitted_mask is None:
        fitted_mask = np.ones(data.shape[0], bool)
    annotations = {**data.samples.annotations, FITTED: fitted_mask}
    annotated = replace(data, samples=replace(data.samples, annotations=annotations))
    plan = plan_projection(context, fitted.model, annotated, "the model")
    pending = project_samples(context, plan, Corrections(shrinkage_correction, fitted_mask))
    # This is the result of the fit, so it keeps the fit's samples and config.
    return replace(pending, model=fitted.model, report=pending.report | fitted.model.report)


def _match_features(
    model: Model, data: LabeledMatrix, model_name: str, overlap: OverlapOptions
) -> tuple[tuple[Transform, ...], np.ndarray, dict[str, Any]]:
    """Return the `transforms`, `is_present` and `report` of a `ProjectionPlan`."""
    is_for_genotypes = model.recipe.is_for_genotypes
    if data.source.encoding and not (is_for_genotypes and accepts_missing_values(model)):
        raise InputError(
            f"{data.name} holds genotypes, and {model_name} was not fitted on genotypes."
        )
    if overlap.absent == "zero" and is_for_genotypes:
        raise InputError(
            f"{model_name} was fitted on genotypes, so an absent variant is a missing call. Omit "
            "--absent zero (absent='zero')."
        )
    input_feature_count = model.input_feature_count
    report: dict[str, Any] = {}
    reordering: tuple[Transform, ...]
    if can_match_by_alleles(model.features, data):  # Only the variants with loadings are matched.
        feature_match = match_model_features(model.features, data, model_name)
        kept_indices = find_kept_features(model.transforms, input_feature_count)
        indices = np.append(kept_indices, -1)[feature_match.feature_indices]
        report["variants"] = feature_match.counts
        is_kept = mark_matched_features(kept_indices, input_feature_count)
        is_present = mark_matched_features(indices, input_feature_count) | ~is_kept
        reordering = SwapAlleles(feature_match.is_swapped), ReindexFeatures(indices)
    else:
        input_features = create_reference_labels(
            input_feature_count, model.input_names, model.input_ids
        )
        indices = match_model_features(input_features, data, model_name).feature_indices
        is_present = mark_matched_features(indices, input_feature_count)
        reordering = (
            () if is_identity_mapping(indices, input_feature_count) else (ReindexFeatures(indices),)
        )
    min_overlap = overlap.min_overlap
    if min_overlap is None:
        min_overlap = 0 if is_for_genotypes else MIN_OVERLAP_FRACTION
    fill_description = "as a missing value" if _imputes_low_rank(model) else "at its mean"
    if overlap.absent == "zero":
        fill_description = "as zero"
    transforms = check_overlap(
        model.input_names,
        model.transforms,
        data,
        model_name,
        is_present,
        fill_description,
        min_overlap,
    )
    if overlap.absent == "zero" and not is_present.all():
        # The zeros are values of the input, so the totals of the samples need no adjustment.
        reordering = (AlignFeatures(Alignment(indices, np.zeros(input_feature_count))),)
        transforms = model.transforms
    report["absent_features"] = int((~is_present).sum())
    return (*reordering, *transforms), is_present, report


def _imputes_low_rank(model: Model) -> bool:
    return any(isinstance(transform, ImputeLowRank) for transform in model.transforms)
