"""Alignment of a new batch's features with those of earlier batches."""

from collections.abc import Callable

import numpy as np

from ...matrix.transforms import Transform
from ...readers.feature_alignment import is_identity_mapping, mark_matched_features
from ...readers.labeled_matrix import LabeledMatrix
from ...readers.stacked_source import Alignment
from ...storage.labels import Labels
from ..feature_overlap import can_match_by_alleles, check_overlap, match_model_features


def align_features(
    data: LabeledMatrix,
    features: Labels,
    transforms: tuple[Transform, ...],
    model_name: str,
    get_means: Callable[[], np.ndarray] | None,
) -> Alignment | None:
    """Return the alignment of `data` with `features`, or None if they are identical.

    Absent features are filled with the result of `get_means`, or with zeros if `get_means` is None.
    """
    features = features.make_unique()
    feature_match = match_model_features(features, data, model_name)
    feature_count = features.size
    if (
        is_identity_mapping(feature_match.feature_indices, feature_count)
        and not feature_match.is_swapped.any()
    ):
        return None
    is_present = mark_matched_features(feature_match.feature_indices, feature_count)
    check_overlap(
        features.read_names(),
        transforms,
        data,
        model_name,
        is_present,
        "at its mean" if get_means else "as zero",
    )
    fill_values = (
        np.where(is_present, 0, get_means())
        if get_means and not is_present.all()
        else np.zeros(feature_count)
    )
    return Alignment(
        feature_match.feature_indices,
        fill_values,
        feature_match.is_swapped if can_match_by_alleles(features, data) else None,
    )
