"""Resolution of the `palette` argument to the colors of groups or of a numeric scale."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap, LinearSegmentedColormap, is_color_like, to_hex

from ..errors import InputError, format_suggestion
from ..matrix.annotations import normalize_level
from .style import LIGHT_GRAY

Palette = str | Colormap | Sequence[Any] | Mapping[Any, Any]

_OPTION = "--palette (palette=)"
_MAX_QUALITATIVE_COLORS = 32  # A colormap with more colors is a continuous scale.


def assign_group_colors(palette: Palette, levels: Sequence[str]) -> dict[str, str]:
    """Return the color of each of `levels`, in the order of the legend."""
    palette = _parse_palette(palette)
    if isinstance(palette, dict):
        for level in palette.keys() - set(levels):
            raise InputError(
                f"{_OPTION}: there is no group '{level}'. {format_suggestion(level, levels)}"
            )
        return palette | {level: LIGHT_GRAY for level in levels if level not in palette}
    if isinstance(palette, Colormap):
        is_qualitative = palette.N <= _MAX_QUALITATIVE_COLORS
        positions = np.arange(palette.N) if is_qualitative else np.linspace(0, 1, len(levels))
        palette = [to_hex(color) for color in palette(positions)]
    if len(palette) < len(levels):
        raise InputError(
            f"{_OPTION} has {len(palette)} colors, but there are {len(levels)} groups. Pass more "
            "colors, or a continuous colormap such as turbo."
        )
    return dict(zip(levels, palette, strict=False))


def select_single_color(palette: Palette) -> str:
    """Return the first color of `palette`, for samples that are not colored by an annotation."""
    if isinstance(_parse_palette(palette), dict):
        raise InputError(f"{_OPTION} names groups, so it requires --color (color=).")
    return assign_group_colors(palette, [""])[""]


def select_colormap(palette: Palette, annotation_name: str) -> Colormap:
    """Return the colormap for a numeric annotation. A list of colors is interpolated."""
    palette = _parse_palette(palette)
    if isinstance(palette, Colormap):
        return palette
    if isinstance(palette, dict) or len(palette) < 2:
        raise InputError(
            f"{_OPTION}: '{annotation_name}' is numeric, so it needs a colormap or at least two "
            "colors. To color its values as groups, set --categorical (categorical=)."
        )
    return LinearSegmentedColormap.from_list("palette", palette)


def _parse_palette(palette: Palette) -> Colormap | list[str] | dict[str, str]:
    """Validate `palette`. Text is a colormap's name, "red,blue", or "WT=red,KO=blue"."""
    if isinstance(palette, Colormap):
        return palette
    if isinstance(palette, str):
        if palette in colormaps:
            return colormaps[palette]
        items = [item.strip() for item in palette.split(",")]
        if len(items) == 1 and "=" not in palette and not is_color_like(palette):
            raise InputError(
                f"{_OPTION}: '{palette}' is neither a colormap nor a color. "
                + format_suggestion(palette, colormaps)
            )
        has_levels = all("=" in item for item in items)
        palette = dict(item.rsplit("=", 1) for item in items) if has_levels else items
    if isinstance(palette, Mapping):
        return {
            normalize_level(str(level)): _parse_color(color) for level, color in palette.items()
        }
    return [_parse_color(color) for color in palette]


def _parse_color(color: Any) -> str:
    if not is_color_like(color):
        raise InputError(f"{_OPTION}: {color!r} is not a color. Use a name or a code like #0072B2.")
    return to_hex(color)
