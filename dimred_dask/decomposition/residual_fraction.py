"""The fraction of a projected sample's sum of squares that the components do not explain."""

from functools import partial

import numpy as np

from ..blocks import IndexedBlock
from ..reductions import Scaling
from .model import Model
from .scores import ScoreCoordinate

RESIDUAL_FRACTION = "residual_fraction"


def compute_squared_norms(scaling: Scaling, indexed_block: IndexedBlock) -> np.ndarray:
    """Return each sample's sum of squared standardized values in `indexed_block`."""
    affine = scaling.to_affine(indexed_block)
    return indexed_block.block.compute_sum_squares(affine, indexed_block.sample_axis)


def compute_residual_fractions(
    explained_squares: np.ndarray, squared_norms: np.ndarray
) -> np.ndarray:
    """Return 1 − `explained_squares` / `squared_norms`, or 0 for a sample at the center."""
    residuals = np.maximum(squared_norms - explained_squares, 0)
    return residuals / np.where(squared_norms > 0, squared_norms, 1)


def create_residual_coordinate(model: Model) -> ScoreCoordinate:
    """Return the coordinate for scores that are the product of the data with the components."""
    factors = model.score_factors
    return ScoreCoordinate(
        RESIDUAL_FRACTION,
        partial(compute_squared_norms, model.scaling),
        partial(_compute_from_scores, np.where(factors > 0, factors, 1)),
    )


def _compute_from_scores(
    score_factors: np.ndarray, scores: np.ndarray, squared_norms: np.ndarray
) -> np.ndarray:
    unwhitened = scores / score_factors
    return compute_residual_fractions(np.vecdot(unwhitened, unwhitened), squared_norms)
