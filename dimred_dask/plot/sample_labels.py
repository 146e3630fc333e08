"""Selection of the text labels of a score plot, and their placement without overlap."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes

from ..errors import InputError, format_suggestion
from ..storage.labels import as_text
from .annotations import check_annotation_name
from .plot_data import PlotData
from .style import GRAY, LITERAL_TEXT, shorten_label

SAMPLE_NAME = "name"  # The value of `label` that selects the identifiers.

_MAX_LABEL_COUNT = 60
_OUTERMOST_COUNT = 15
# Lengths are in points.
_MARKER_RADIUS = 4
_DISTANCES = np.array([6, 12, 22, 34, 50])  # From a sample to the nearest edge of its label.
_MIN_LEADER_DISTANCE = 10  # A more distant label is connected to its sample by a line.
_DIRECTIONS = np.array([(1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1)])
_MAX_OBSTACLE_COUNT = 2000
# The cost of a position is its distance, plus these penalties.
_COVERED_SAMPLE_COST = 15
_OVERLAP_COST = 1000


@dataclass(frozen=True)
class PointLabels:
    """Texts and their positions, in data coordinates."""

    texts: list[str]
    positions: np.ndarray  # One row for each text.
    is_group: bool = False  # Whether each text is centered on a group, not beside one sample.


def select_labels(
    data: PlotData, label: Any, label_samples: str | Iterable[Any], points: np.ndarray
) -> PointLabels | None:
    """Return the labels for `points`, which has the two plotted coordinates of each sample."""
    requested = [label_samples] if isinstance(label_samples, str) else list(map(str, label_samples))
    if (label is None or label is False) and not requested:
        return None
    texts = _read_texts(data, label)
    indices = np.flatnonzero(np.isfinite(points).all(1) & (texts != ""))
    if requested:
        indices = np.intersect1d(indices, _find_samples(data, requested))
    elif len(indices) > _MAX_LABEL_COUNT:
        groups = np.unique(texts[indices])
        if len(groups) <= _MAX_LABEL_COUNT:
            medians = [np.nanmedian(points[texts == group], axis=0) for group in groups]
            return PointLabels(groups.tolist(), np.array(medians), is_group=True)
        deviations = points[indices] - np.median(points[indices], axis=0)
        distances = np.linalg.norm(deviations / np.maximum(deviations.std(0), 1e-300), axis=1)
        indices = indices[np.argsort(-distances, kind="stable")[:_OUTERMOST_COUNT]]
    return PointLabels(texts[indices].tolist(), points[indices])


def _read_texts(data: PlotData, label: Any) -> np.ndarray:
    samples = data.samples
    if label is None or isinstance(label, bool):
        return _read_names(data)
    if not isinstance(label, str):
        raise InputError(
            f"label must be True or the name of an annotation, not a {type(label).__name__}. To "
            "select samples, pass their names as label_samples."
        )
    if label == SAMPLE_NAME and label not in samples.annotations:
        return _read_names(data)
    check_annotation_name(data, label, "label")
    values = samples.read_column(samples.annotations[label])
    if values.dtype.kind == "f":
        return as_text(np.where(np.isnan(values), "", np.strings.mod("%.6g", values)))
    return as_text(values)


def _read_names(data: PlotData) -> np.ndarray:
    return as_text(data.samples.read_column(data.samples.coordinate))


def _find_samples(data: PlotData, requested: list[str]) -> np.ndarray:
    names = _read_names(data)
    indices = np.flatnonzero(np.logical_or.reduce([names == name for name in requested]))
    for name in sorted(set(requested) - set(names[indices].tolist())):
        raise InputError(
            f"--label-samples (label_samples=): {data.name} has no sample '{name}'. "
            + format_suggestion(name, names[:_MAX_OBSTACLE_COUNT].tolist())
        )
    return indices


def draw_labels(ax: Axes, labels: PointLabels, points: np.ndarray) -> None:
    """Draw each label at the nearest position where it covers no other label and few `points`."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()  # The layout determines the size of the axes.
    points_per_pixel = 72 / figure.dpi
    obstacles = points[:: len(points) // _MAX_OBSTACLE_COUNT + 1]
    obstacles = points_per_pixel * ax.transData.transform(
        obstacles[: 0 if labels.is_group else None]
    )
    frame = points_per_pixel * ax.bbox.get_points()
    directions = np.tile(_DIRECTIONS, (len(_DISTANCES), 1))
    distances = np.repeat(_DISTANCES, len(_DIRECTIONS))
    if labels.is_group:
        directions = np.vstack([(0, 0), directions])
        distances = np.append(0, distances)
    lengths = np.maximum(np.linalg.norm(directions, axis=1), 1)
    gaps = directions * (distances / lengths)[:, None]

    # The center and the half size of each label that has been drawn.
    centers = np.empty((0, 2))
    half_sizes = np.empty((0, 2))
    for text, position in zip(labels.texts, labels.positions, strict=True):
        annotation = ax.annotate(
            shorten_label(text),
            position,
            (0, 0),
            textcoords="offset points",
            ha="center",
            va="center",
            size="small" if labels.is_group else "x-small",
            weight="bold" if labels.is_group else "normal",
            path_effects=[patheffects.withStroke(linewidth=2, foreground="white")],
            in_layout=False,
            **LITERAL_TEXT,
        )
        half_size = points_per_pixel * np.array(annotation.get_window_extent().size) / 2
        offsets = gaps + directions * half_size
        candidates = points_per_pixel * ax.transData.transform(position) + offsets
        is_outside = (candidates - half_size < frame[0]) | (candidates + half_size > frame[1])
        costs = (
            distances
            + _COVERED_SAMPLE_COST
            * _count_overlaps(candidates, obstacles, half_size + _MARKER_RADIUS)
            + _OVERLAP_COST * _count_overlaps(candidates, centers, half_size + half_sizes)
            + _OVERLAP_COST * is_outside.any(1)
        )
        best = int(np.argmin(costs))
        annotation.set_position(offsets[best])
        centers = np.vstack([centers, candidates[best]])
        half_sizes = np.vstack([half_sizes, half_size])
        if distances[best] >= _MIN_LEADER_DISTANCE:
            line = {"arrowstyle": "-", "color": GRAY, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 3}
            ax.annotate(
                "",
                position,
                gaps[best],
                textcoords="offset points",
                arrowprops=line,
                in_layout=False,
            )


def _count_overlaps(candidates: np.ndarray, centers: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Count, for each of `candidates`, the `centers` that are within `limits` on both axes."""
    return (np.abs(candidates[:, None] - centers) < limits).all(2).sum(1)
