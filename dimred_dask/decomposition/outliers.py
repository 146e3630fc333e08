"""The outlier score of each sample, and the components that a few samples dominate."""

import math
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

import numpy as np

from ..execution.graphs import create_unique_name
from ..kernels.outliers import compute_max_abs_z_scores
from ..notices import issue_warning
from ..storage.labels import Labels, as_text
from .model import Model

OUTLIER_SCORE = "outlier_score"  # The name of the sample coordinate.

# If the components nearly span the samples, every sample is extreme on one of them. The outlier
# score therefore uses one component per this many samples, or all components above the permutation
# threshold if they are more. The warning checks one per this many samples, or at least
# `_MIN_CHECKED_COMPONENTS`.
_SAMPLES_PER_COMPONENT = 10
_MIN_CHECKED_COMPONENTS = 3
# A component is dominated if at most `_MAX_SAMPLE_COUNT` samples, each with at least
# `_MIN_SAMPLE_FRACTION` of its variance, together have more than `_MIN_TOTAL_FRACTION`, and if
# normally distributed scores would do so with a probability below `_MAX_PROBABILITY`.
_MAX_SAMPLE_COUNT = 4
_MIN_SAMPLE_FRACTION = 0.05
_MIN_TOTAL_FRACTION = 0.5
_MAX_PROBABILITY = 1e-3
# One wrong value raises the noise threshold as much as its component. Components within the noise
# are therefore reported too, as long as the samples have this fraction of each.
_MIN_NOISE_FRACTION = 0.9
_MAX_LISTED_COMPONENTS = 5
_MIN_REST_FRACTION = 1e-7  # The rounding error of float32 scores.
_BATCH_VALUES = 1 << 20


@dataclass(frozen=True)
class OutlierScorer:
    """Computes the largest absolute z-score of each sample over the leading components."""

    means: np.ndarray
    inverse_stds: np.ndarray  # 0 for a component without variance.

    @classmethod
    def from_model(cls, model: Model) -> OutlierScorer | None:
        """Return the scorer, or None for a stored model that lacks the means of its scores."""
        if model.score_means is None:
            return None
        count = max(model.permutation_count, 1, model.sample_count // _SAMPLES_PER_COMPONENT)
        deviations = np.sqrt(model.explained_variance) * model.score_factors
        has_variance = (deviations > 0) & (model.singular_values > 0)
        inverse_stds = has_variance / np.where(has_variance, deviations, 1)
        return cls((model.score_means * model.score_factors)[:count], inverse_stds[:count])

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        out = np.empty(len(scores), scores.dtype)
        compute_max_abs_z_scores(np.ascontiguousarray(scores), self.means, self.inverse_stds, out)
        return out

    def score_array(self, scores: Any) -> Any:
        """Return the outlier scores of a NumPy array, or lazily those of a Dask array."""
        if isinstance(scores, np.ndarray):
            return self(scores)
        return scores.rechunk({1: -1}).map_blocks(self, drop_axis=1, meta=np.empty(0, scores.dtype))


@dataclass(frozen=True)
class _DominatedComponent:
    index: int
    rows: np.ndarray  # Indices among the samples of the result, the most extreme first.
    variance_fraction: float


def warn_about_dominant_samples(
    model: Model,
    samples: Labels,
    scores: Any,
    outlier_scores: Any | None,
    weights: np.ndarray | None,
) -> None:
    """Warn if a few `samples` have most of the variance of a leading component.

    `scores` and `outlier_scores` are arrays in memory or on disk. The latter are computed if they
    are None. `weights` are those of `samples` in the fit, or None if they are all 1.
    """
    _warn_about_candidates(
        model, samples, *_find_candidates(model, scores, outlier_scores, weights)
    )


def defer_dominant_sample_warning(
    model: Model, samples: Labels, scores: Any, weights: np.ndarray | None
) -> Any:
    """Wrap the Dask array `scores`, so that computing its last chunk checks for the warning."""
    check = _DominantSampleCheck(model, samples, np.cumsum([0, *scores.chunks[0]]), weights)
    name = create_unique_name("checked-scores")
    return scores.map_blocks(check, name=name, meta=np.empty((0, 0), scores.dtype))


class _DominantSampleCheck:
    """Returns each chunk of scores unchanged, and collects its candidates for the warning."""

    def __init__(
        self, model: Model, samples: Labels, boundaries: np.ndarray, weights: np.ndarray | None
    ) -> None:
        self._model = model
        self._samples = samples
        self._boundaries = boundaries
        self._weights = weights
        self._candidates: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._lock = Lock()

    def __call__(self, scores: np.ndarray, block_id: tuple[int, int]) -> np.ndarray:
        index = block_id[0]
        if index in self._candidates:
            return scores
        start, stop = self._boundaries[index : index + 2]
        weights = None if self._weights is None else self._weights[start:stop]
        rows, fractions = _find_candidates(self._model, scores, None, weights)
        with self._lock:
            is_new = index not in self._candidates
            self._candidates[index] = start + rows, fractions
            is_last = is_new and len(self._candidates) == len(self._boundaries) - 1
        if is_last:
            chunks = (self._candidates[key] for key in sorted(self._candidates))
            rows, fractions = map(np.concatenate, zip(*chunks, strict=True))
            _warn_about_candidates(self._model, self._samples, rows, fractions)
        return scores

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy in another process would see only some chunks, and could not warn the user.
        return partial, (_return_scores,)


def _return_scores(scores: np.ndarray, **_options: Any) -> np.ndarray:
    return scores


def _warn_about_candidates(
    model: Model, samples: Labels, rows: np.ndarray, fractions: np.ndarray
) -> None:
    checked_count = max(_MIN_CHECKED_COMPONENTS, model.sample_count // _SAMPLES_PER_COMPONENT)
    dominated: list[_DominatedComponent] = []
    for index, column in enumerate(fractions.T[:checked_count]):
        selected = _select_dominant_samples(column, model.sample_count)
        if index >= model.permutation_count and column[selected].sum() < _MIN_NOISE_FRACTION:
            break
        if len(selected):
            dominated.append(_DominatedComponent(index, rows[selected], column[selected].sum()))
    if dominated:
        issue_warning(_format_warning(dominated, samples, model.recipe.is_for_genotypes))


def _find_candidates(
    model: Model,
    scores: Any,
    outlier_scores: Any | None,
    weights: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows with `_MIN_SAMPLE_FRACTION` of any component, and their fraction of each."""
    scorer = OutlierScorer.from_model(model)
    assert scorer is not None
    component_count = len(scorer.means)
    rows = [np.empty(0, np.intp)]
    fractions = [np.empty((0, component_count))]
    batch_length = max(1, _BATCH_VALUES // scores.shape[1])
    for start in range(0, scores.shape[0], batch_length):
        batch = slice(start, start + batch_length)
        maxima = scorer(scores[batch]) if outlier_scores is None else outlier_scores[batch]
        # A weight above 1 does not make a sample an outlier.
        factors = np.ones(len(maxima)) if weights is None else np.minimum(weights[batch], 1.0)
        factors = factors / max(model.sample_count - 1, 1)
        offsets = np.flatnonzero(factors * maxima.astype(np.float64) ** 2 >= _MIN_SAMPLE_FRACTION)
        if len(offsets):
            deviations = scores[batch][offsets, :component_count] - scorer.means
            rows.append(start + offsets)
            fractions.append(factors[offsets, None] * (deviations * scorer.inverse_stds) ** 2)
    return np.concatenate(rows), np.concatenate(fractions)


def _select_dominant_samples(fractions: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the indices of the `fractions` that dominate a component, or none."""
    max_count = min(_MAX_SAMPLE_COUNT, sample_count // 4)
    order = np.argsort(-fractions, kind="stable")
    order = order[fractions[order] >= _MIN_SAMPLE_FRACTION]
    totals = fractions[order[:max_count]].cumsum()
    log_probabilities = {
        count: _bound_log_probability(total, count, sample_count)
        for count, total in enumerate(totals.tolist(), 1)
        if total > _MIN_TOTAL_FRACTION
    }
    if min(log_probabilities.values(), default=0) >= math.log(_MAX_PROBABILITY):
        return order[:0]
    count = min(log_probabilities, key=log_probabilities.__getitem__)
    # Samples that are nearly as extreme would dominate the component once these are removed.
    return order[fractions[order] >= fractions[order[count - 1]] / 2]


def _bound_log_probability(fraction: float, subset_size: int, sample_count: int) -> float:
    """Bound the log probability that `subset_size` normal scores have this variance `fraction`.

    For one subset, the rest of the variance has a beta distribution, whose lower tail is bounded
    by the leading term of its series.
    """
    # Centering leaves 1/n of one extreme sample's variance with the other samples.
    rest = max(1 - fraction * sample_count / (sample_count - 1), _MIN_REST_FRACTION)
    a, b = (sample_count - 1 - subset_size) / 2, subset_size / 2
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    log_tail = a * math.log(rest) + min(b - 1, 0) * math.log1p(-rest) - math.log(a) - log_beta
    return math.log(math.comb(sample_count, subset_size)) + log_tail


def _format_warning(
    dominated: list[_DominatedComponent], samples: Labels, is_for_genotypes: bool
) -> str:
    indices = None if samples.mask is None else np.flatnonzero(samples.mask)
    clauses = []
    for component in dominated[:_MAX_LISTED_COMPONENTS]:
        rows = component.rows if indices is None else indices[component.rows]
        names = [as_text(samples.coordinate[row : row + 1])[0] for row in rows.tolist()]
        clauses.append(
            f"PC{component.index + 1} has {min(component.variance_fraction, 1):.0%} of its "
            f"variance on sample{'s' * (len(names) > 1)} {', '.join(names)}"
        )
    if len(dominated) > _MAX_LISTED_COMPONENTS:
        clauses.append(f"{len(dominated) - _MAX_LISTED_COMPONENTS} more component(s) are similar")
    cause = "outliers or duplicates"
    remedy = "--remove (step select_samples)"
    if is_for_genotypes:
        cause = "duplicates, relatives or outliers"
        remedy = f"--king-cutoff 0.0884 (option king_cutoff) or {remedy}"
    return (
        f"{'; '.join(clauses)}. Such samples are often {cause}: see the coordinate "
        f"{OUTLIER_SCORE}. To fit without them, use {remedy}. --project-rest still scores them."
    )
