"""Plots of the scores and of their association with sample annotations."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..errors import InputError
from ..matrix.annotations import collect_types
from .annotations import check_annotation_name, resolve_annotation
from .association import association_table
from .colors import ColorMapping
from .palettes import Palette
from .plot_data import ColumnNames, PlotData, load_scored_data
from .reference import load_query, resolve_joint_annotation
from .sample_labels import draw_labels, select_labels
from .style import LITERAL_TEXT, prepare_axes, shorten_label

_PANEL_GAP = 0.025  # Between the panels of `pairs`, as a fraction of the parent axes.
_LABEL_MARGIN = 0.1  # Around labeled samples, as a fraction of their range.


def scores(
    result: Any,
    color: Any = None,
    components: int | Sequence[int] | None = None,
    *,
    marker: Any = None,
    label: bool | str | None = None,
    label_samples: str | Iterable[Any] = (),
    palette: Palette | None = None,
    reference: Any = None,
    legend: bool = True,
    categorical: ColumnNames = (),
    numeric: ColumnNames = (),
    ax: Axes | None = None,
) -> Axes:
    """Draw a scatter plot of the samples on two components, or on one against the sample index.

    Samples with NaN scores are skipped. More than 30,000 samples are downsampled, in a way that
    keeps outliers and rare groups.

    Parameters
    ----------
    result : estimator, path, xarray.Dataset or AnnData
        A PCA or SVD result with scores. With `reference`, it may also be the output of `transform`.
    color : str or array-like of shape (n_samples,), default=None
        The name of a sample annotation, or one value for each sample that the recipe kept. A
        Series is aligned by its index. Categorical values get a legend, in which only the 20
        largest of more than 40 groups appear. Numeric values get a colorbar. Missing values are
        light gray.
    components : int or sequence of int, default=None
        One or two components, numbered from 1. If None, the first two.
    marker : str or array-like of shape (n_samples,), default=None
        An annotation with up to ten groups, each of which gets a marker shape. It is passed as
        `color` is.
    label : bool or str, default=None
        The text to write beside the samples: their names for True or "name", or an annotation.
        With more than 60 samples, each of up to 60 groups is labeled once at its median, and
        otherwise only the 15 outermost samples are labeled.
    label_samples : str or list of str, default=()
        The names of the only samples to label.
    palette : str, Colormap, list or dict, default=None
        A Matplotlib colormap or its name, a list of colors, or a color for each group. A dict sets
        the order of the legend, and groups that it omits are light gray.
    reference : estimator, path, xarray.Dataset or AnnData, default=None
        The result onto whose model `result` was projected. Its samples are drawn behind those of
        `result`. An annotation name applies to whichever of the two has it.
    legend : bool, default=True
        Whether to draw the legend.
    categorical : str or list of str, default=()
        Annotations to treat as categorical instead of inferring their type.
    numeric : str or list of str, default=()
        Annotations to treat as numeric instead of inferring their type.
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
    >>> model = dr.PCA(3).fit(np.random.default_rng(0).standard_normal((100, 5)))
    >>> ax = dr.plot.scores(model, color=["a", "b"] * 50, components=(1, 3))
    """
    data, reference = load_with_reference(result, reference, categorical, numeric)
    components = _select_components(data, components, default_count=2)
    if len(components) not in (1, 2):
        raise InputError(
            f"plot.scores requires one or two components, not {len(components)}. Use plot.pairs "
            "for more."
        )
    color_mapping = create_color_mapping(data, reference, color, marker, palette)
    coordinates = _read_coordinates(data, reference, components)
    y_label = "Sample"
    if len(components) == 2:
        y_label = data.format_axis_label(components[1])
    else:
        coordinates = np.vstack([coordinates, np.arange(1, coordinates.shape[1] + 1)])
    labels = select_labels(data, label, label_samples, coordinates.T[-len(data.samples) :])
    legend_width = _estimate_legend_width(color_mapping) if legend else 0
    ax = prepare_axes(ax, (5.6 + legend_width, 4.8))
    color_mapping.draw_points(ax, coordinates[0], coordinates[1])
    ax.set_xlabel(data.format_axis_label(components[0]), **LITERAL_TEXT)
    ax.set_ylabel(y_label, **LITERAL_TEXT)
    ax.locator_params(nbins=6)
    color_mapping.add_colorbar(ax)
    if legend:
        color_mapping.add_legend(ax)
    if labels:
        ax.margins(_LABEL_MARGIN)
        draw_labels(ax, labels, coordinates.T)
    return ax


def pairs(
    result: Any,
    color: Any = None,
    components: Sequence[int] | None = None,
    *,
    marker: Any = None,
    palette: Palette | None = None,
    reference: Any = None,
    legend: bool = True,
    categorical: ColumnNames = (),
    numeric: ColumnNames = (),
    ax: Axes | None = None,
) -> np.ndarray:
    """Draw a scatter plot of the samples for every pair of components.

    Parameters
    ----------
    result : estimator, path, xarray.Dataset or AnnData
        A PCA or SVD result with scores.
    color : str or array-like of shape (n_samples,), default=None
        The name of a sample annotation, or one value per sample, as in `scores`.
    components : sequence of int, default=None
        At least two components, numbered from 1. If None, the first four.
    marker : str or array-like of shape (n_samples,), default=None
        The annotation that selects the marker shapes, as in `scores`.
    palette : str, Colormap, list or dict, default=None
        The colors, as in `scores`.
    reference : estimator, path, xarray.Dataset or AnnData, default=None
        The result whose samples are drawn behind those of `result`, as in `scores`.
    legend : bool, default=True
        Whether to draw the legend.
    categorical : str or list of str, default=()
        Annotations to treat as categorical instead of inferring their type.
    numeric : str or list of str, default=()
        Annotations to treat as numeric instead of inferring their type.
    ax : matplotlib.axes.Axes, default=None
        Axes whose area the panels fill, as the lower triangle of a grid. If None, a new figure is
        created.

    Returns
    -------
    panels : ndarray of matplotlib.axes.Axes
        One panel per pair, in the order of ``itertools.combinations(components, 2)``.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> model = dr.PCA(3).fit(np.random.default_rng(0).standard_normal((100, 5)))
    >>> dr.plot.pairs(model, components=(1, 2, 3)).shape
    (3,)
    """
    data, reference = load_with_reference(result, reference, categorical, numeric)
    components = _select_components(data, components, default_count=4)
    if len(components) < 2:
        raise InputError(
            "plot.pairs requires at least two components, such as components=(1, 2, 3). Use "
            "plot.scores for one."
        )
    color_mapping = create_color_mapping(data, reference, color, marker, palette)
    coordinates = _read_coordinates(data, reference, components)
    grid_size = len(components) - 1
    side_inches = max(5.0, 2.3 * grid_size)
    legend_width = _estimate_legend_width(color_mapping) if legend else 0
    ax = prepare_axes(ax, (side_inches + legend_width, side_inches))
    ax.set_axis_off()
    stride = (1 + _PANEL_GAP) / grid_size
    panel_size = stride - _PANEL_GAP
    panels = []
    for x_index, y_index in combinations(range(len(components)), 2):
        bounds = (x_index * stride, (grid_size - y_index) * stride, panel_size, panel_size)
        panel = prepare_axes(ax.inset_axes(bounds))
        color_mapping.draw_points(
            panel, coordinates[x_index], coordinates[y_index], width_fraction=1 / grid_size
        )
        is_bottom_row = y_index == grid_size
        is_left_column = x_index == 0
        panel.locator_params(nbins=4)
        panel.tick_params(labelsize="small", labelbottom=is_bottom_row, labelleft=is_left_column)
        if is_bottom_row:
            panel.set_xlabel(data.format_axis_label(components[x_index]), **LITERAL_TEXT)
        if is_left_column:
            panel.set_ylabel(data.format_axis_label(components[y_index]), **LITERAL_TEXT)
        panels.append(panel)
    color_mapping.add_colorbar(ax)
    if legend:
        color_mapping.add_legend(ax)
    return np.array(panels)


def associations(
    result: Any,
    components: Sequence[int] | None = None,
    *,
    top: int = 20,
    categorical: ColumnNames = (),
    numeric: ColumnNames = (),
    ax: Axes | None = None,
) -> Axes:
    """Draw `association_table` as a heat map of annotations against components.

    Parameters
    ----------
    result : estimator, path, xarray.Dataset or AnnData
        A PCA or SVD result with scores and sample annotations.
    components : sequence of int, default=None
        The components, numbered from 1. If None, the first ten.
    top : int, default=20
        Maximum number of annotations to show, starting with the strongest.
    categorical : str or list of str, default=()
        Annotations to treat as categorical instead of inferring their type.
    numeric : str or list of str, default=()
        Annotations to treat as numeric instead of inferring their type.
    ax : matplotlib.axes.Axes, default=None
        Axes to draw on. If None, a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes of the plot.

    Examples
    --------
    >>> import anndata
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> adata = anndata.AnnData(np.random.default_rng(0).standard_normal((100, 5)))
    >>> adata.obs["batch"] = ["a", "b"] * 50
    >>> ax = dr.plot.associations(dr.PCA(3).fit(adata))
    """
    data = load_scored_data(result, categorical, numeric)
    components = _select_components(data, components, default_count=10)
    column_indices = [component - 1 for component in components]
    table = 100 * association_table(data).iloc[:top, column_indices]
    if table.empty:
        raise InputError(f"{data.name} has no usable categorical or numeric sample annotation.")
    ax = prepare_axes(ax, (3.5 + 0.45 * len(components), 1.6 + 0.3 * len(table)))
    ax.imshow(table, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    for (row, column), percentage in np.ndenumerate(table):
        text_color = "white" if percentage > 55 else "black"
        text = f"{percentage:.0f}"
        ax.text(column, row, text, ha="center", va="center", color=text_color, size="small")
    x_labels = [data.format_axis_label(component).replace(" ", "\n") for component in components]
    ax.set_xticks(range(len(components)), x_labels, size="x-small", **LITERAL_TEXT)
    ax.set_yticks(range(len(table)), [shorten_label(name) for name in table.index], **LITERAL_TEXT)
    ax.set_title("Variance explained (adjusted R², %)", size="medium", **LITERAL_TEXT)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    return ax


def _select_components(data: PlotData, components: Any, default_count: int) -> list[int]:
    """Validate `components`. If it is None, return up to `default_count` with nonzero variance."""
    if components is None:
        return list(range(1, min(default_count, data.rank) + 1))
    if np.ndim(components) == 0:
        components = [components]
    return [data.validate_component(component) for component in components]


def load_with_reference(
    result: Any, reference: Any, categorical: ColumnNames, numeric: ColumnNames
) -> tuple[PlotData, PlotData | None]:
    """Return `result` and `reference`. A type override applies to whichever has the annotation."""
    if reference is None:
        return load_scored_data(result, categorical, numeric), None
    reference = load_scored_data(reference, (), ())
    query = load_query(result, reference)
    query.check_has_samples()
    types = collect_types(categorical, numeric)
    for name in types.keys() - reference.samples.annotations.keys():
        check_annotation_name(query, name, types[name])
    query, reference = (
        replace(data, type_overrides={**data.type_overrides, **types})
        for data in (query, reference)
    )
    return query, reference


def _read_coordinates(
    data: PlotData, reference: PlotData | None, components: list[int]
) -> np.ndarray:
    """Return one row for each of `components`, with the reference's samples first."""
    if reference is None:
        return data.read_scores(components)
    return np.hstack([reference.read_scores(components), data.read_scores(components)])


def create_color_mapping(
    data: PlotData, reference: PlotData | None, color: Any, marker: Any, palette: Palette | None
) -> ColorMapping:
    if isinstance(color, ColorMapping):  # The report reuses one mapping for several plots.
        return color
    resolve = partial(resolve_annotation, data)
    reference_count = 0
    if reference is not None:
        resolve = partial(resolve_joint_annotation, reference, data)
        reference_count = len(reference.samples)
    mapping = ColorMapping.from_annotation(
        resolve(color, "color"),
        reference_count + len(data.samples),
        palette,
        resolve(marker, "marker"),
    )
    return mapping.with_reference(reference_count) if reference_count else mapping


def _estimate_legend_width(color_mapping: ColorMapping) -> float:
    """Return the inches to add to a figure's width, so that the legend does not shrink the axes."""
    labels = [color_mapping.name, *(entry.label for entry in color_mapping.legend_entries)]
    colorbar_count = 0 if color_mapping.color_scale is None else 1
    column_count = max(color_mapping.legend_column_count, colorbar_count)
    return column_count * (0.5 + 0.075 * max(len(shorten_label(label)) for label in labels))
