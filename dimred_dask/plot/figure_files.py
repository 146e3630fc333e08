"""Writing of one plot to a PDF, SVG or PNG file."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from ..errors import InputError, format_suggestion
from ..storage.atomic_writes import has_header, stage_files
from ..storage.locations import Location, LocationLike, parse_location
from ..storage.object_storage import StorageOptions
from .features import genome, loadings
from .fit import convergence, drift, scree
from .plot_data import locate_result
from .samples import associations, pairs, scores
from .style import use_figure_factory

_PLOTS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (scores, pairs, scree, loadings, associations, genome, convergence, drift)
}
# The metadata of each format omits the date, so that equal figures give equal files.
_METADATA_BY_SUFFIX = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}, ".png": {}}
# Journals require embedded TrueType fonts, and text that remains editable.
_VECTOR_SETTINGS: Any = {"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "dimred"}
_IMAGE_HEADER_PATTERN = r"(?s)%PDF-|.PNG\r\n|\s*<\?xml.{0,300}<svg"
_MAX_PIXELS = 200_000_000


def save_figure(
    result: Any,
    path: LocationLike,
    kind: str = "scores",
    *,
    width: float | None = None,
    height: float | None = None,
    dpi: float = 300,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
    **options: Any,
) -> Location:
    """Draw one plot and write it to a file, as ``dimred plot`` does.

    Parameters
    ----------
    result : estimator, path, Stream, xarray.Dataset or AnnData
        A PCA or SVD result.
    path : str or path-like
        Path or URL of the figure, ending in ``.pdf``, ``.svg`` or ``.png``. The text of a PDF or
        SVG file remains editable.
    kind : str, default="scores"
        The name of the plot function: "scores", "pairs", "scree", "loadings", "associations",
        "genome", "convergence" or "drift".
    width : float, default=None
        Width in inches. If None, the default of the plot.
    height : float, default=None
        Height in inches. If None, the default of the plot.
    dpi : float, default=300
        Resolution of a PNG file, and of scatter plots of more than 5,000 points in other formats.
    overwrite : bool, default=False
        Whether to replace an existing figure at `path`.
    storage_options : dict, default=None
        Endpoint and credentials for object storage.
    **options : dict
        Arguments of the plot function, such as `color`.

    Returns
    -------
    path : pathlib.Path or URL
        Location of the figure.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> model = dr.PCA(3).fit(np.random.default_rng(0).standard_normal((20, 5)))
    >>> dr.plot.save_figure(model, "scores.pdf", label=True, width=4, height=4).name
    'scores.pdf'
    """
    draw = _select_plot(kind, options)
    output = parse_location(path, storage_options)
    suffix = PurePath(output.name).suffix.lower()
    if suffix not in _METADATA_BY_SUFFIX:
        raise InputError(f"The figure {output} must end in .pdf, .svg or .png.")
    for name, value in ("width", width), ("height", height), ("dpi", dpi):
        if value is not None and not 0 < value < float("inf"):
            raise InputError(f"--{name} ({name}=) must be a positive number, not {value}.")
    location = locate_result(result, storage_options)
    input_paths = [location] if location else []
    staging = stage_files(
        [output], overwrite, *input_paths, description="a figure", is_earlier_output=_is_image
    )
    figures: list[Figure] = []

    def create_figure(default_size: tuple[float, float]) -> Figure:
        size = width or default_size[0], height or default_size[1]
        if size[0] * size[1] * dpi**2 > _MAX_PIXELS:
            raise InputError(
                f"A figure of {size[0]:g} × {size[1]:g} inches at {dpi:g} dpi is too large. "
                "--width (width=) and --height (height=) are in inches."
            )
        figures.append(Figure(size, layout="constrained"))
        return figures[-1]

    with staging as (temporary_path,), rc_context(_VECTOR_SETTINGS):
        with use_figure_factory(create_figure):
            draw(location or result, **options)
        figures[0].savefig(temporary_path, dpi=dpi, metadata=_METADATA_BY_SUFFIX[suffix])
    return output


def _select_plot(kind: str, options: dict[str, Any]) -> Callable[..., Any]:
    """Return the function for `kind`, or raise `InputError` unless it accepts `options`."""
    if kind not in _PLOTS:
        raise InputError(
            f"--kind (kind=): unknown plot '{kind}'. {format_suggestion(kind, _PLOTS)}"
        )
    _, *parameters = (name for name in inspect.signature(_PLOTS[kind]).parameters if name != "ax")
    for name in options:
        if name not in parameters:
            raise InputError(
                f"The plot '{kind}' has no option {name}. Its options are: "
                f"{', '.join(parameters) or 'none'}."
            )
    return _PLOTS[kind]


def _is_image(paths: Sequence[Location]) -> bool:
    return has_header(paths[0], _IMAGE_HEADER_PATTERN)
