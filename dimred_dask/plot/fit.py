"""Diagnostic plots of a fit: explained variance, convergence and drift."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..decomposition.significance import PERMUTATION_COUNT_KEY
from ..errors import InputError
from .plot_data import PlotData, load_plot_data
from .style import (
    BLUE,
    GRAY,
    LIGHT_GRAY,
    LITERAL_TEXT,
    RED,
    add_secondary_y_axis,
    prepare_axes,
    set_integer_x_axis,
)

_LEGEND_ABOVE_AXES: dict[str, Any] = {
    "loc": "lower left",
    "bbox_to_anchor": (0, 1),
    "ncols": 2,
    "frameon": False,
    "fontsize": "small",
}


def scree(result: Any, *, cumulative: bool = True, ax: Axes | None = None) -> Axes:
    """Plot the percentage of the variance that each component explains.

    If the result records how many components are above the noise, a dashed line marks that number,
    and the later components are gray.

    Parameters
    ----------
    result : estimator, path, Stream, xarray.Dataset or AnnData
        A PCA or SVD result.
    cumulative : bool, default=True
        Whether to also draw the cumulative percentage, on a secondary y-axis.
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
    >>> model = dr.PCA(5).fit(np.random.default_rng(0).standard_normal((100, 30)))
    >>> ax = dr.plot.scree(model)
    """
    data = load_plot_data(result)
    component_count = data.component_count
    components = np.arange(1, component_count + 1)
    percentages = 100 * data.variance_ratios
    ax = prepare_axes(ax)
    significant_count = data.report.get("n_significant_components")
    colors = [
        BLUE if significant_count is None or component <= significant_count else LIGHT_GRAY
        for component in components
    ]
    ax.bar(components, percentages, color=colors, width=0.8 if component_count <= 100 else 1)
    if significant_count is not None:
        # If all components pass the permutation test, later ones may be significant.
        permutation_count = data.report.get(PERMUTATION_COUNT_KEY)
        prefix = "At least " if component_count in (significant_count, permutation_count) else ""
        label = f"{prefix}{significant_count} above the noise"
        ax.axvline(significant_count + 0.5, color=GRAY, linestyle="--", linewidth=1, label=label)
        ax.legend(**_LEGEND_ABOVE_AXES)
    ax.set_ylabel("Variance explained (%)", **LITERAL_TEXT)
    set_integer_x_axis(ax, "Component", 1, component_count)
    if cumulative:
        twin_ax = add_secondary_y_axis(ax, "Cumulative variance (%)")
        marker = "." if component_count <= 60 else ""
        twin_ax.plot(components, percentages.cumsum(), color=RED, marker=marker)
        twin_ax.set_ylim(0, 1.05 * percentages.sum() or 1)
    return ax


def convergence(result: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the largest error of any component after each iteration, and the tolerance.

    A direct solver has a single point.

    Parameters
    ----------
    result : estimator, path, Stream or xarray.Dataset
        A PCA or SVD result. An AnnData does not record its accuracy.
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
    >>> X = np.random.default_rng(0).standard_normal((300, 200))
    >>> ax = dr.plot.convergence(dr.PCA(3, method="krylov").fit(X))
    """
    data = load_plot_data(result)
    accuracy = data.report.get("accuracy")
    if not accuracy:
        raise InputError(f"{data.name} does not record its accuracy. Pass the fitted estimator.")
    errors = np.array(accuracy.get("history") or [accuracy["error"]], float)
    errors = np.maximum(errors, np.finfo(float).eps)  # A log scale cannot show 0.
    iterations = np.arange(1, len(errors) + 1)
    ax = prepare_axes(ax)
    label = f"{data.report['method']}, {accuracy['status']}"
    ax.semilogy(iterations, errors, color=BLUE, marker="o", label=label)
    tolerance = accuracy.get("tol")
    if tolerance:
        ax.axhline(tolerance, color=GRAY, linestyle="--", label=f"tolerance {tolerance:g}")
    ax.set_ylabel("Maximum relative error")
    set_integer_x_axis(ax, "Iteration", 1, len(errors))
    ax.legend(**_LEGEND_ABOVE_AXES)
    return ax


def get_drift_records(data: PlotData) -> list[Mapping[str, Any]]:
    """Return the entries of a stream's history that include drift measurements."""
    return [record for record in data.history or () if "turn" in record]


def drift(stream: Any, *, ax: Axes | None = None) -> Axes:
    """Plot how each append changed the model of a stream.

    Bars show the angle between the new components and the span of the previous ones (``turn``).
    Lines show the percentage of the variance that the previous model explains, in the appended
    rows (``explained``) and, as estimated from held-out rows, in new rows without drift
    (``explained_before``).

    Parameters
    ----------
    stream : Stream, str or path-like
        A stream with at least one append, or its path.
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
    >>> X = np.random.default_rng(0).standard_normal((100, 5))
    >>> stream = dr.Stream.init("atlas", X[:60], n_components=2)
    >>> change = stream.append(X[60:])
    >>> ax = dr.plot.drift(stream)
    """
    data = load_plot_data(stream, refit=False)
    if data.history is None:
        raise InputError(f"{data.name} is not a stream. Pass a Stream or its path.")
    records = get_drift_records(data)
    if not records:
        raise InputError(f"{data.name} has no drift to plot, because nothing has been appended.")

    def get_column(key: str) -> np.ndarray:
        return np.array([record.get(key) for record in records], float)

    versions = get_column("version")
    ax = prepare_axes(ax)
    ax.bar(versions, get_column("turn"), color=BLUE, alpha=0.55)
    ax.set_ylabel("Rotation of the components (°)")
    set_integer_x_axis(ax, "Version", versions[0], versions[-1])
    twin_ax = add_secondary_y_axis(ax, "Explained by previous model (%)")
    twin_ax.plot(versions, 100 * get_column("explained"), ".-", color=RED, label="new rows")
    twin_ax.plot(
        versions, 100 * get_column("explained_before"), ".:", color=GRAY, label="held-out rows"
    )
    twin_ax.set_ylim(0, 1.05 * twin_ax.get_ylim()[1])
    twin_ax.legend(**_LEGEND_ABOVE_AXES)
    return ax
