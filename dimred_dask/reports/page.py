"""Rendering and writing of the HTML report."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
from dask.utils import format_bytes

from ..api import read_report
from ..errors import InputError
from ..plot.association import compute_associations
from ..plot.palettes import Palette
from ..plot.plot_data import ColumnNames, PlotData, load_plot_data, locate_result
from ..plot.samples import load_with_reference
from ..results.summary import describe_result, describe_task
from ..storage.atomic_writes import has_header, stage_files
from ..storage.locations import Location, LocationLike, parse_location
from ..storage.object_storage import StorageOptions
from ..storage.result_group import is_result
from ..version import __version__
from .figures import ScoreStyle, render_model_figures, render_quality_figures, render_sample_figures
from .quality import find_depth_component, find_outliers
from .tables import build_stage_rows, build_step_rows

# Matches the start of a report from any release, to identify files that `overwrite` may replace.
_PAGE_HEADER_PATTERN = (
    r"(?s)\s*<!DOCTYPE html>.{0,500}content=\"default-src 'none'; img-src data:; style-src "
    r"'unsafe-inline'\">"
)


def report(
    result: Any,
    path: LocationLike,
    color: Any = None,
    *,
    marker: Any = None,
    label: bool | str | None = None,
    label_samples: str | Iterable[Any] = (),
    palette: Palette | None = None,
    reference: Any = None,
    categorical: ColumnNames = (),
    numeric: ColumnNames = (),
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
) -> Location:
    """Write a self-contained HTML report, which has no scripts and needs no network.

    It shows the warnings, the scores, their association with the sample annotations and with
    sequencing depth, the outliers, the explained variance, the loadings, the recipe, the accuracy,
    and the time and memory of each stage.

    Parameters
    ----------
    result : estimator, path, Stream, xarray.Dataset or AnnData
        A PCA or SVD result. For the path of a result without a model, such as a QR factorization,
        the report describes only the run.
    path : str or path-like
        Path or URL of the HTML file.
    color : str or array-like of shape (n_samples,), default=None
        Color of the samples, as in `plot.scores`. If None, the annotation that is most strongly
        associated with the first two components.
    marker : str or array-like of shape (n_samples,), default=None
        The annotation that selects the marker shapes, as in `plot.scores`.
    label : bool or str, default=None
        The text to write beside the samples, as in `plot.scores`.
    label_samples : str or list of str, default=()
        The names of the only samples to label.
    palette : str, Colormap, list or dict, default=None
        The colors for `color`, as in `plot.scores`.
    reference : estimator, path, xarray.Dataset or AnnData, default=None
        The result whose samples are drawn behind the projected ones, as in `plot.scores`.
    categorical : str or list of str, default=()
        Annotations to treat as categorical instead of inferring their type.
    numeric : str or list of str, default=()
        Annotations to treat as numeric instead of inferring their type.
    overwrite : bool, default=False
        Whether to replace an existing report at `path`.
    storage_options : dict, default=None
        Endpoint and credentials for object storage.

    Returns
    -------
    path : pathlib.Path or URL
        Location of the report.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> model = dr.PCA(2).fit(np.random.default_rng(0).standard_normal((100, 5)))
    >>> dr.report(model, "report.html").name
    'report.html'
    """
    output = parse_location(path, storage_options)
    location = locate_result(result, storage_options)
    result = location or result
    input_paths = [location] if location else []
    staging = stage_files(
        [output], overwrite, *input_paths, description="a report", is_earlier_output=_is_report
    )
    with staging as (temporary_path,):
        variables = _collect_run_variables(location, color) if location else None
        if variables is None:
            if reference is None:
                data = load_plot_data(result).override_types(categorical, numeric)
            else:
                data, reference = load_with_reference(result, reference, categorical, numeric)
            score_style = ScoreStyle(color, marker, label, label_samples, palette, reference)
            variables = _collect_model_variables(data, score_style)
        name = location.resolve().name if location else ""
        # A file name may contain bytes that are not valid Unicode.
        temporary_path.write_text(_render_page(name=name, **variables), "utf-8", errors="replace")
    return output


def _is_report(paths: Sequence[Location]) -> bool:
    return has_header(paths[0], _PAGE_HEADER_PATTERN)


def _collect_run_variables(path: Location, color: Any) -> dict[str, Any] | None:
    """Return the template variables if `path` is a result without a model, and else None."""
    if not is_result(path):
        return None
    run_report = read_report(path)
    if "model" in run_report:
        return None
    if color is not None:
        raise InputError(
            f"{path} holds no PCA or SVD model, so --color (color=) has no scores to apply to."
        )
    return {"run": run_report, "summary": describe_task(run_report, ""), "figures": {}}


def _collect_model_variables(data: PlotData, score_style: ScoreStyle) -> dict[str, Any]:
    """Return the template variables for a PCA or SVD result."""
    if any(
        value is not None for value in (score_style.color, score_style.marker, score_style.label)
    ):
        data.check_has_samples()
    summary = describe_result(data.result) if data.result else {}
    variables: dict[str, Any] = {"run": data.report, "summary": summary, "data": data}
    figures = render_model_figures(data)
    if len(data.samples):
        associations, skip_reasons = compute_associations(data)
        figures |= render_sample_figures(data, score_style, associations)
        depth = find_depth_component(data)
        outliers = find_outliers(data)
        figures |= render_quality_figures(data, depth, outliers)
        variables |= {"depth": depth, "outliers": outliers}
        variables |= {"associations": associations, "skip_reasons": skip_reasons}
    return variables | {"figures": figures}


def _render_page(run: Mapping[str, Any], **variables: Any) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "thousands": "{:,}".format,
        "percent": "{:.1%}".format,
        "bytes": format_bytes,
    }
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        run=run,
        version=__version__,
        steps=build_step_rows(run),
        stages=build_stage_rows(run),
        **variables,
    )
