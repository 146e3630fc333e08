"""Colors, axes setup and label formatting that all plots share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# The eight colorblind-safe colors of Okabe and Ito, with a darker yellow, followed by four more.
PALETTE = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#222222", "#E3D320"),
    *("#882255", "#785EF0", "#8F8F1E", "#8FE0C0"),
)
BLUE = PALETTE[0]
ORANGE = PALETTE[1]
LIGHT_BLUE = PALETTE[4]
RED = PALETTE[5]
BLACK = PALETTE[6]
GRAY = "#8C8C8C"
LIGHT_GRAY = "#CFCFCF"
# Text properties for strings from the data, in which `$` must not start mathtext.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
# Scatter plots with more points are rasterized, to keep vector files small.
MAX_VECTOR_POINTS = 5000

FigureFactory = Callable[[tuple[float, float]], Figure]  # Takes a plot's default size in inches.


def _create_pyplot_figure(size: tuple[float, float]) -> Figure:
    from matplotlib import pyplot  # Imported here, so that writing a file needs no backend.

    return pyplot.figure(figsize=size, layout="constrained")


_figure_factory = ContextVar[FigureFactory]("figure_factory", default=_create_pyplot_figure)


@contextmanager
def use_figure_factory(create_figure: FigureFactory) -> Iterator[None]:
    """Make plots without `ax` call `create_figure`, instead of opening a pyplot figure."""
    with _figure_factory.set(create_figure):
        yield


def prepare_axes(ax: Axes | None, figsize: tuple[float, float] = (6.4, 4.0)) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None, without top and right spines."""
    if ax is None:
        ax = _figure_factory.get()(figsize).add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_secondary_y_axis(ax: Axes, label: str) -> Axes:
    """Return twin axes with a y-axis on the right, colored like the line drawn on them."""
    twin_ax = ax.twinx()
    twin_ax.spines[["top", "left", "bottom"]].set_visible(False)
    twin_ax.set_ylabel(label, color=RED, **LITERAL_TEXT)
    twin_ax.tick_params(axis="y", labelcolor=RED)
    return twin_ax


def set_integer_x_axis(ax: Axes, label: str, first: int, last: int) -> None:
    """Show the range from `first` to `last` on the x-axis, with integer ticks."""
    ax.set(xlabel=label, xlim=(first - 0.7, last + 0.7))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def shorten_label(text: object, max_length: int = 32) -> str:
    """Return `text` as one printable line of at most `max_length` characters.

    The middle is elided, because long names usually differ at their start or end.
    """
    line = "".join(character if character.isprintable() else " " for character in str(text))
    if len(line) <= max_length:
        return line
    head_length = max_length // 2
    tail_length = max_length - head_length - 1
    return f"{line[:head_length]}…{line[-tail_length:]}"
