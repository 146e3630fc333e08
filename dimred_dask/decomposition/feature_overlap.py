"""Matching of new data's features to a model's, and handling of absent features."""

import logging
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field

from ..errors import InputError
from ..genetics.variant_matching import FeatureMatch, has_alleles, match_variants
from ..matrix.transforms import ReindexFeatures, Transform
from ..notices import issue_warning
from ..preprocessing.log_ratio import CenterSamples
from ..preprocessing.normalization import NormalizeSamples
from ..preprocessing.pearson import PearsonTransform
from ..readers.feature_alignment import MIN_OVERLAP_FRACTION, match_features
from ..readers.labeled_matrix import LabeledMatrix
from ..settings import ConfigModel
from ..storage.labels import Column, Labels

log = logging.getLogger(__name__)


class OverlapOptions(ConfigModel):
    """How a projection treats the model's features that the new data lacks."""

    absent: Literal["mean", "zero"] = "mean"
    # None selects `MIN_OVERLAP_FRACTION`, or no limit for genotypes.
    min_overlap: float | None = Field(default=None, ge=0, le=1)


def can_match_by_alleles(fitted_features: Labels, data: LabeledMatrix) -> bool:
    """Return whether `data` are genotypes that can be matched by their alleles."""
    return (
        bool(data.source.encoding) and has_alleles(fitted_features) and has_alleles(data.features)
    )


def match_model_features(
    fitted_features: Labels, data: LabeledMatrix, model_name: str
) -> FeatureMatch:
    """Match the features of `data` to `fitted_features`. Errors mention `model_name`."""
    if can_match_by_alleles(fitted_features, data):
        feature_match = match_variants(fitted_features, data.features)
        log.info("%s: %s.", data.name, feature_match)
        return feature_match
    return FeatureMatch(
        match_features(fitted_features, data, model_name), np.zeros(data.shape[1], bool), {}
    )


def check_overlap(
    names: Column | None,
    fitted_transforms: tuple[Transform, ...],
    data: LabeledMatrix,
    model_name: str,
    is_present: np.ndarray,
    fill_description: str = "at its mean",
    min_overlap: float | None = None,
) -> tuple[Transform, ...]:
    """Warn about absent features, or raise `InputError` if too many are absent.

    `fill_description` describes the imputed value in the warning. `min_overlap` is None if the
    caller has no such option. Returns `fitted_transforms`, adjusted on the assumption that absent
    features account for their fitted fraction of each sample's total count.
    """
    if is_present.all():
        return fitted_transforms
    # Without names, either all features are present or matching has already failed.
    assert names is not None
    fill_description = "as a missing call" if data.source.encoding else fill_description
    transforms = []
    # `is_present`, restricted to the features that the preceding transforms keep.
    is_kept_present = is_present
    count_fraction = 1.0
    for transform in fitted_transforms:
        if isinstance(transform, ReindexFeatures):
            is_kept_present = is_kept_present[transform.new_indices >= 0]
        elif isinstance(transform, NormalizeSamples) and transform.count_fractions is not None:
            count_fraction = float(transform.count_fractions[is_kept_present].sum())
            transform = replace(transform, target_sum=transform.target_sum * count_fraction)
        elif isinstance(transform, PearsonTransform):
            fractions = transform.count_fractions
            present_fraction = fractions[is_kept_present].sum() or 1
            transform = replace(transform, count_fractions=fractions / present_fraction)
        elif isinstance(transform, CenterSamples):
            transform = transform.restrict_to(is_kept_present)
        transforms.append(transform)
    message = (
        f"{data.name} lacks {(~is_present).sum():,} of the {len(is_present):,} features that "
        f"{model_name} was fitted on (such as {', '.join(names[:][~is_present][:3].tolist())}), or "
        f"repeats their names. They include {(~is_kept_present).sum():,} of the "
        f"{len(is_kept_present):,} that have loadings"
    )
    if count_fraction < 1:
        message += f", and held {1 - count_fraction:.1%} of the counts"
    overlap = min(float(is_kept_present.mean()), count_fraction)
    if not overlap or overlap < (MIN_OVERLAP_FRACTION if min_overlap is None else min_overlap):
        remedy = "Provide the data with all of its features, under the same type of identifier"
        if data.source.encoding:
            remedy += ", or fit on the shared variants with --extract (step select_features)"
        if overlap and min_overlap is not None:
            remedy += (
                f". To accept an overlap of {overlap:.1%}, lower --min-overlap (min_overlap=) "
                f"from {min_overlap:g}"
            )
        raise InputError(f"{message}. That is too little overlap. {remedy}.")
    issue_warning(f"{message}. Each is imputed {fill_description}.")
    return tuple(transforms)
