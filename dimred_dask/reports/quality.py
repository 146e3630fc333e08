"""The report's checks of the samples: a component that follows sequencing depth, and outliers."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from scipy.special import stdtrit

from ..decomposition.outliers import OutlierScorer
from ..plot.colors import ColorMapping
from ..plot.plot_data import PlotData
from ..plot.style import LITERAL_TEXT, prepare_axes
from ..preprocessing.quality_metrics import TOTAL_COUNTS
from ..storage.labels import as_text

_MAX_DEPTH_COMPONENTS = 10
_MIN_DEPTH_CORRELATION = 0.5
_MIN_SAMPLE_COUNT = 4
# The probability that independent normal scores exceed a limit, on any sample and component.
_FALSE_ALARM_PROBABILITY = 0.01
_MAX_LISTED_OUTLIERS = 10


@dataclass(frozen=True, eq=False)
class DepthComponent:
    """The leading component that correlates most with the logarithm of the total counts."""

    component: int
    correlation: float
    is_strong: bool
    total_counts: np.ndarray  # NaN for a sample without counts or without scores.
    scores: np.ndarray

    def draw(self, data: PlotData, color_mapping: ColorMapping, ax: Axes) -> None:
        """Draw the scores against the total counts."""
        prepare_axes(ax)
        color_mapping.draw_points(ax, self.total_counts, self.scores)
        ax.set_xlabel("Total counts")
        ax.set_ylabel(data.format_axis_label(self.component), **LITERAL_TEXT)
        if np.nanmax(self.total_counts) > 10 * np.nanmin(self.total_counts):
            ax.set_xscale("log")


@dataclass(frozen=True)
class Outlier:
    """A sample, with the component on which its z-score is the most extreme."""

    name: str
    component: int
    z_score: float


@dataclass(frozen=True)
class OutlierSummary:
    """The samples whose outlier score exceeds `limit`."""

    limit: float
    component_count: int  # The number of leading components that are scored.
    count: int
    most_extreme: list[Outlier]


def find_depth_component(data: PlotData) -> DepthComponent | None:
    """Return the depth component, or None if the samples have no varying total counts."""
    column = data.samples.annotations.get(TOTAL_COUNTS)
    if column is None or column[:1].dtype.kind not in "iuf":
        return None
    totals = data.samples.read_column(column).astype(np.float64)
    is_used = np.isfinite(totals) & (totals > 0) & data.read_score_mask()
    sample_count = int(is_used.sum())
    if sample_count < _MIN_SAMPLE_COUNT or np.ptp(totals[is_used]) == 0:
        return None
    totals[~is_used] = np.nan
    depths = np.log(totals)
    depths = (depths - np.nanmean(depths)) / np.nanstd(depths)

    component_count = min(data.rank, _MAX_DEPTH_COMPONENTS)
    sums, sum_squares, products = np.zeros((3, component_count))
    for rows, chunk in data.iter_score_chunks():
        scores = chunk[is_used[rows], :component_count].astype(np.float64)
        sums += scores.sum(0)
        sum_squares += np.einsum("ij,ij->j", scores, scores)
        products += depths[rows][is_used[rows]] @ scores
    norms = np.sqrt(np.maximum(sample_count * sum_squares - sums**2, 0))
    correlations = np.divide(products, norms, out=np.zeros_like(norms), where=norms > 0)
    index = int(np.argmax(np.abs(correlations)))
    # With few samples, one of several components has a high correlation by chance.
    t = _compute_critical_t(sample_count - 2, component_count)
    limit = max(t / np.sqrt(t**2 + sample_count - 2), _MIN_DEPTH_CORRELATION)
    correlation = float(correlations[index])
    scores = data.read_scores([index + 1])[0]
    return DepthComponent(index + 1, correlation, abs(correlation) >= limit, totals, scores)


def find_outliers(data: PlotData) -> OutlierSummary | None:
    """Return the samples that Grubbs's test rejects, or None if there is no model to score them."""
    scorer = OutlierScorer.from_model(data.result.model) if data.result else None
    if data.result is None or scorer is None or data.result.model.sample_count < _MIN_SAMPLE_COUNT:
        return None
    fitted_count = data.result.model.sample_count
    component_count = len(scorer.means)
    test_count = len(data.samples) * component_count
    if "projection" in data.report:  # A projected sample is not part of the standard deviation.
        limit = _compute_critical_t(fitted_count - 1, test_count) * np.sqrt(1 + 1 / fitted_count)
    else:
        t = _compute_critical_t(fitted_count - 2, test_count)
        limit = (fitted_count - 1) * t / np.sqrt(fitted_count * (fitted_count - 2 + t**2))

    count = 0
    rows = np.empty(0, np.intp)
    z_scores = np.empty((0, component_count))
    for chunk_rows, chunk in data.iter_score_chunks():
        offsets = np.flatnonzero(scorer(chunk) > limit)
        count += len(offsets)
        deviations = chunk[offsets, :component_count] - scorer.means
        rows = np.append(rows, chunk_rows.start + offsets)
        z_scores = np.vstack([z_scores, deviations * scorer.inverse_stds])
        order = np.argsort(-np.abs(z_scores).max(1), kind="stable")[:_MAX_LISTED_OUTLIERS]
        rows, z_scores = rows[order], z_scores[order]
    if not count:
        return OutlierSummary(float(limit), component_count, 0, [])
    names = as_text(data.samples.read_column(data.samples.coordinate)[rows]).tolist()
    indices = np.abs(z_scores).argmax(1).tolist()
    outliers = [
        Outlier(name, index + 1, float(row[index]))
        for name, index, row in zip(names, indices, z_scores, strict=True)
    ]
    return OutlierSummary(float(limit), component_count, count, outliers)


def _compute_critical_t(degrees_of_freedom: int, test_count: int) -> float:
    """Return the two-sided critical value of Student's t, with the Bonferroni correction."""
    return -float(stdtrit(degrees_of_freedom, _FALSE_ALARM_PROBABILITY / (2 * test_count)))
