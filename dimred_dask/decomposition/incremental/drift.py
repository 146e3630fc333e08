"""Measures of how much new rows have changed a model. Their keys are stored in reports."""

from typing import Any

import numpy as np

from ...errors import NoSamplesError
from ...matrix import ExecutionContext
from ...matrix.standardization import FeatureStatistics
from ...matrix.transforms import Transform, find_kept_features
from ...readers.labeled_matrix import LabeledMatrix
from ..model import Model
from ..projection import transform_input
from ..reconstruction import compute_residual_sum_of_squares

_REPORTED_ANGLE_COUNT = 5


def measure_rotation(old: Model, new: Model) -> dict[str, Any]:
    """Return, in degrees, the rotation of the subspace and the `angles` of the first components.

    The key "turn" is the rotation angle of the subspace. It weights each component by its
    variance, and does not change if components swap or mix.
    """
    cosines = new.components @ old.components.T
    weights = new.singular_values**2
    squared_sine = np.clip(1 - np.sum(cosines**2, axis=1), 0, 1) @ weights / (weights.sum() or 1)
    leading_cosines = np.abs(cosines.diagonal()[:_REPORTED_ANGLE_COUNT])
    return {
        "turn": round(float(np.degrees(np.arcsin(np.sqrt(min(squared_sine, 1))))), 4),
        "angles": np.degrees(np.arccos(np.minimum(leading_cosines, 1))).round(4).tolist(),
    }


def measure_explained_fraction(
    context: ExecutionContext, model: Model, data: LabeledMatrix
) -> float | None:
    """Return the fraction of the sum of squares of `data` that `model` explains, if it has any."""
    try:
        matrix = transform_input(context, model, data, "the model")
        residual, total = compute_residual_sum_of_squares(
            context, matrix, model.components, model.scaling
        )
    except NoSamplesError:
        return None
    return round(1 - residual / total, 6) if total else None


def compute_fitted_fraction(model: Model, statistics: FeatureStatistics) -> float:
    """Return the fraction of the sum of squares that `model` explains in its training rows."""
    total = statistics.scaled_moments.sum_of_squares
    return float(np.sum(model.singular_values**2) / total) if total else 0.0


def count_feature_changes(
    old: tuple[Transform, ...], new: tuple[Transform, ...], input_feature_count: int
) -> dict[str, int]:
    """Return how many features the `new` transforms keep, drop and add, relative to the `old`."""
    old_indices = find_kept_features(old, input_feature_count)
    new_indices = find_kept_features(new, input_feature_count)
    kept_count = len(np.intersect1d(old_indices, new_indices))
    return {
        "kept": kept_count,
        "dropped": len(old_indices) - kept_count,
        "added": len(new_indices) - kept_count,
    }
