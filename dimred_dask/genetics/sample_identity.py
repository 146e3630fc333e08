"""Identification of fitted samples among projected samples, from identifiers and scores."""

from dataclasses import dataclass

import numpy as np
import scipy  # Imports scipy.special on first use.

NOT_FITTED = -1

# The tolerance for equal scores, in standard deviations of a component. It covers float32 rounding
# in the fit and the projection.
_SCORE_TOLERANCE = 1e-3
_MAX_CHANCE_PROBABILITY = 1e-3
_TREE_DIMENSIONS = 4  # A k-d tree degrades to a linear scan in many dimensions.
_DENSITY_NEIGHBORS = 8  # More than one, because the fit may hold duplicates of a sample.
# The variance that genotyping a sample again adds to its score, relative to the residual variance.
# This value corresponds to about 10% discordant calls.
_REGENOTYPING_VARIANCE = 0.2
_DECISIVE_LOG_RATIO = float(np.log(1 / _MAX_CHANCE_PROBABILITY))
_MAX_REJECTION_PROBABILITY = 1e-6


@dataclass(frozen=True, eq=False)
class FittedSamples:
    """The identifiers and unwhitened scores of a fit. Only a fit result stores them."""

    identifiers: np.ndarray | None
    scores: np.ndarray

    def match_identifiers(self, identifiers: np.ndarray | None, sample_count: int) -> np.ndarray:
        """Return the index of the fitted sample with each identifier, or `NOT_FITTED`."""
        if identifiers is None or self.identifiers is None:
            return np.full(sample_count, NOT_FITTED)
        index_by_name = {name: index for index, name in enumerate(self.identifiers.tolist())}
        return np.array([index_by_name.get(name, NOT_FITTED) for name in identifiers.tolist()])

    def match_scores(self, uncorrected_scores: np.ndarray, indices_by_id: np.ndarray) -> np.ndarray:
        """Return the index of the fitted sample whose scores equal each row, or `NOT_FITTED`.

        With few components and many samples, scores can be equal by chance. A match therefore
        needs the same identifier (`indices_by_id`), or a distance that is improbable for the local
        density of fitted samples.
        """
        scales = np.sqrt(np.mean(self.scores**2, axis=0))
        has_variance = scales > 1e-6 * scales.max()
        fitted = self.scores[:, has_variance] / scales[has_variance]
        projected = uncorrected_scores[:, has_variance] / scales[has_variance]

        def equals_fitted(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
            return np.abs(projected[rows] - fitted[indices]).max(axis=1) <= _SCORE_TOLERANCE

        matches = np.full(len(projected), NOT_FITTED)
        rows = np.flatnonzero(indices_by_id != NOT_FITTED)
        rows = rows[equals_fitted(rows, indices_by_id[rows])]
        matches[rows] = indices_by_id[rows]

        from scipy.spatial import KDTree  # Slow to import, and only projection needs it.

        rows = np.flatnonzero(matches == NOT_FITTED)
        dimensions = min(_TREE_DIMENSIONS, fitted.shape[1])
        tree = KDTree(fitted[:, :dimensions])
        distances, nearest = tree.query(
            projected[rows, :dimensions], p=np.inf, distance_upper_bound=_SCORE_TOLERANCE
        )
        is_near = np.isfinite(distances)
        rows = rows[is_near]
        distances = distances[is_near]
        nearest = nearest[is_near]
        neighbor_count = min(_DENSITY_NEIGHBORS, len(fitted))
        radii = tree.query(projected[rows, :dimensions], [neighbor_count], p=np.inf)[0][:, 0]
        is_improbable = (
            neighbor_count * distances**dimensions <= _MAX_CHANCE_PROBABILITY * radii**dimensions
        )
        is_match = is_improbable & equals_fitted(rows, nearest)
        matches[rows[is_match]] = nearest[is_match]
        return matches


def confirm_identities(
    scores: np.ndarray,
    fitted_scores: np.ndarray,
    shrinkage: np.ndarray,
    gram_diagonals: np.ndarray,
    residual_variance: float,
) -> np.ndarray:
    """Return whether each sample is the same individual as the fitted one with its identifier.

    The sample's calls differ from the fitted calls, so `scores` differ from `fitted_scores`. A
    likelihood ratio compares two hypotheses: the same individual, centered on `fitted_scores`;
    and another one of the same ancestry, centered on `shrinkage * fitted_scores`. `gram_diagonals`
    is the fraction of each component's squared loadings at which the sample has calls.
    """
    other_variance = residual_variance / gram_diagonals
    same_variance = other_variance - residual_variance * (1 - _REGENOTYPING_VARIANCE)
    same_distance = np.sum((scores - fitted_scores) ** 2 / same_variance, axis=1)
    other_distance = np.sum((scores - shrinkage * fitted_scores) ** 2 / other_variance, axis=1)
    log_determinants = np.log(other_variance / same_variance).sum(axis=1)
    log_ratios = (other_distance - same_distance + log_determinants) / 2
    is_consistent = same_distance <= scipy.special.chdtri(
        scores.shape[1], _MAX_REJECTION_PROBABILITY
    )
    log_ratios = np.where(is_consistent, log_ratios, -np.inf)
    # Equal identifiers either denote the same samples, or collide because both files number their
    # samples. The pooled likelihood ratio decides which.
    pooled = np.clip(log_ratios, -_DECISIVE_LOG_RATIO, _DECISIVE_LOG_RATIO).sum()
    shares_namespace = pooled >= _DECISIVE_LOG_RATIO
    return log_ratios > (0 if shares_namespace else _DECISIVE_LOG_RATIO)
