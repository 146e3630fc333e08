"""Plots of the loadings."""

import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..errors import InputError
from ..genetics.loci import Loci
from ..preprocessing.covariates import GENE_SYMBOL_KEYS
from ..readers.genotypes.variants import POSITION, has_loci
from ..storage.labels import Labels, as_text
from .annotations import get_natural_sort_key
from .downsampling import assign_grid_cells, downsample_points
from .plot_data import PlotData, load_plot_data
from .style import (
    BLUE,
    LIGHT_BLUE,
    LITERAL_TEXT,
    MAX_VECTOR_POINTS,
    ORANGE,
    RED,
    prepare_axes,
    shorten_label,
)

_CHARACTER_WIDTH_INCHES = 0.085  # In a chromosome's tick label.
_CHROMOSOME_GAP_FRACTION = 0.1  # Relative to the mean chromosome width.


def loadings(result: Any, component: int = 1, *, top: int = 20, ax: Axes | None = None) -> Axes:
    """Plot the loadings of largest magnitude of one component as horizontal bars.

    Features are labeled by gene symbol if an annotation such as ``symbol`` or ``gene_name`` has
    one, and by name otherwise.

    Parameters
    ----------
    result : estimator, path, Stream, xarray.Dataset or AnnData
        A PCA or SVD result.
    component : int, default=1
        The component, numbered from 1. It must have nonzero variance.
    top : int, default=20
        Number of features to show.
    ax : matplotlib.axes.Axes, default=None
        Axes to draw on. If None, a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes of the plot.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> model = dr.PCA(2).fit(np.random.default_rng(0).standard_normal((100, 30)))
    >>> ax = dr.plot.loadings(model, component=2, top=10)
    """
    data = load_plot_data(result)
    weights = data.get_loadings(component)
    if not isinstance(top, int | np.integer) or top < 1:
        raise InputError(f"top must be a positive integer, not {top!r}.")
    top_indices = np.argsort(-np.abs(weights), kind="stable")[:top]
    top_indices = top_indices[np.argsort(weights[top_indices], kind="stable")]
    top_weights = weights[top_indices]
    bar_count = len(top_indices)
    ax = prepare_axes(ax, (4.8, 1.0 + 0.2 * bar_count))
    bar_positions = np.arange(bar_count)
    ax.barh(bar_positions, top_weights, color=np.where(top_weights < 0, RED, BLUE), height=0.72)
    ax.axvline(0, color=ax.spines["bottom"].get_edgecolor(), linewidth=0.8)
    tick_labels = _read_feature_labels(data.features, top_indices)
    ax.set_yticks(bar_positions, tick_labels, size="small", **LITERAL_TEXT)
    ax.set_ylim(-0.7, bar_count - 0.3)
    ax.set_xlabel(f"Loading on {data.format_axis_label(component)}", **LITERAL_TEXT)
    ax.locator_params(axis="x", nbins=4)
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0)
    return ax


def _read_feature_labels(features: Labels, indices: np.ndarray) -> list[str]:
    """Return the gene symbol of each feature in `indices`, or its name if it has no symbol."""
    names = as_text(features.read_column(features.coordinate)[indices])
    for annotation_name, column in features.annotations.items():
        if re.sub(r"\W", "_", annotation_name.lower()) in GENE_SYMBOL_KEYS:
            symbols = as_text(features.read_column(column)[indices])
            names = np.where((symbols == "") | (symbols == "nan"), names, symbols)
            break
    return [shorten_label(name) for name in names]


def has_genomic_positions(data: PlotData) -> bool:
    """Return whether every feature has a chromosome and a finite numeric position."""
    features = data.features
    if not has_loci(features):
        return False
    positions = features.read_column(features.annotations[POSITION])
    return positions.dtype.kind in "iuf" and bool(np.isfinite(positions).all())


def genome(result: Any, component: int = 1, *, ax: Axes | None = None) -> Axes:
    """Plot the loadings of one component by genomic position.

    A region that dominates the component is shaded.

    Parameters
    ----------
    result : estimator, path, Stream, xarray.Dataset or AnnData
        A PCA or SVD result whose features have the annotations ``chromosome`` and ``position``,
        as the variants of genotype files do.
    component : int, default=1
        The component, numbered from 1. It must have nonzero variance.
    ax : matplotlib.axes.Axes, default=None
        Axes to draw on. If None, a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes of the plot.

    Examples
    --------
    >>> import dimred_dask as dr
    >>> from dimred_dask.examples import write_genotypes
    >>> write_genotypes("cohort.bed", samples=60, features=400)
    >>> ax = dr.plot.genome(dr.PCA(2).fit("cohort.bed"), component=1)
    """
    data = load_plot_data(result)
    weights = data.get_loadings(component)
    if not has_genomic_positions(data):
        raise InputError(
            f"{data.name} has no genomic positions: every feature needs the annotations "
            "chromosome and position, as in genotype files. Use plot.loadings instead."
        )
    variants = Loci.from_labels(data.features)
    names = variants.names.tolist()
    # Some files have 0 for every position. Their variants are drawn in file order.
    positions = variants.position if variants.position.any() else np.arange(len(weights))
    min_positions = np.full(len(names), np.inf)
    max_positions = np.full(len(names), -np.inf)
    np.minimum.at(min_positions, variants.chromosome, positions.astype(float))
    np.maximum.at(max_positions, variants.chromosome, positions.astype(float))

    # Concatenate the chromosomes that have variants along the x-axis, with gaps between them.
    order = np.array(
        sorted(range(len(names)), key=lambda code: _get_chromosome_sort_key(names[code]))
    )
    order = order[np.isfinite(min_positions[order])]
    lengths = (max_positions - min_positions)[order]
    widths = lengths + 1
    widths += _CHROMOSOME_GAP_FRACTION * widths.mean()
    starts = np.cumsum(widths) - widths
    offsets = np.zeros(len(names))
    offsets[order] = starts - min_positions[order]
    has_light_color = np.zeros(len(names), bool)
    has_light_color[order[1::2]] = True

    x = positions + offsets[variants.chromosome]
    ax = prepare_axes(ax, (9, 2.8))
    cell_indices = assign_grid_cells(x, weights, x_bins=500, y_bins=100)
    indices = downsample_points(cell_indices, sample_size=20_000)
    ax.scatter(
        x[indices],
        weights[indices],
        s=np.clip(400 / np.sqrt(len(indices)), 3, 20),
        c=np.where(has_light_color[variants.chromosome[indices]], LIGHT_BLUE, BLUE).tolist(),
        linewidths=0,
        rasterized=len(indices) > MAX_VECTOR_POINTS,
    )
    for region in data.report.get("regions", ()):
        if region["component"] == component and region["chromosome"] in names:
            offset = offsets[names.index(region["chromosome"])]
            x_range = (offset + region["start"], offset + region["end"])
            ax.axvspan(*x_range, color=ORANGE, alpha=0.35, linewidth=3, zorder=0)
    ax.set_xlim(-0.01 * widths.sum(), 1.01 * widths.sum())
    _set_chromosome_ticks(ax, starts + lengths / 2, [names[code] for code in order])
    ax.set_xlabel("Chromosome")
    ax.set_ylabel(f"Loading on\n{data.format_axis_label(component)}", **LITERAL_TEXT)
    return ax


def _get_chromosome_sort_key(name: str) -> tuple[Any, ...]:
    """Return a key that sorts numbered chromosomes first, then X and Y, then all others."""
    return not name.isdecimal(), name not in ("X", "Y"), get_natural_sort_key(name)


def _set_chromosome_ticks(ax: Axes, centers: np.ndarray, names: list[str]) -> None:
    """Label the chromosomes, skipping any label that would overlap the previous one."""
    character_width = (
        _CHARACTER_WIDTH_INCHES * np.ptp(ax.get_xlim()) * ax.figure.dpi / ax.bbox.width
    )
    labels_by_position = {}
    previous_end = -np.inf
    for center, name in zip(centers, names, strict=True):
        label = shorten_label(name, max_length=10)
        half_width = character_width * (len(label) + 0.3) / 2
        if center - half_width >= previous_end:
            labels_by_position[center] = label
            previous_end = center + half_width
    ax.set_xticks(
        list(labels_by_position), list(labels_by_position.values()), size="small", **LITERAL_TEXT
    )
