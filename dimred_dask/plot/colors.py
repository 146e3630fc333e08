"""Colors, markers and legends for scatter plots of samples."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.offsetbox import DrawingArea

from ..errors import InputError
from ..matrix.annotations import Annotation, CategoricalAnnotation, NumericAnnotation
from .annotations import get_natural_sort_key
from .downsampling import assign_grid_cells, downsample_points
from .palettes import Palette, assign_group_colors, select_colormap, select_single_color
from .style import (
    BLACK,
    BLUE,
    GRAY,
    LIGHT_GRAY,
    LITERAL_TEXT,
    MAX_VECTOR_POINTS,
    PALETTE,
    shorten_label,
)

MAX_GROUPS = 40
_TOP_GROUP_COUNT = 20  # Above MAX_GROUPS, only this many of the largest groups get a color.
_MARKERS = "o^sDvPX*<>"
_MARKER_LEGEND_COLOR = "#555555"
_GROUPS_PER_MARKER = 8  # Only eight colors of the palette are colorblind-safe.
_MAX_LEGEND_ROWS = 21
_MAX_COLUMNS_ABOVE_AXES = 4
_OPACITY = 0.9
_REFERENCE_OPACITY = 0.4

# Downsampling parameters for full-size axes.
_GRID_SIZE = 250
_SAMPLE_SIZE = 30_000

# A group with at most this fraction of the samples is drawn on top, with larger markers.
_RARE_GROUP_FRACTION = 0.005
_RARE_GROUP_TOTAL_AREA = 2400  # In points², divided among the group's markers.
_RARE_GROUP_MAX_MARKER_AREA = 16

# Above this many samples, the color scale excludes extreme values, which would compress it.
_MAX_SAMPLES_FOR_FULL_RANGE = 500
_COLOR_SCALE_PERCENTILES = (0.5, 99.5)


@dataclass(frozen=True)
class PointStyle:
    """The color and marker of a group of samples. It is in the legend if it has a label."""

    label: str
    sample_count: int
    color: str
    marker: str = "o"
    is_background: bool = False
    edge_color: str | None = None  # Only for the legend.


@dataclass(frozen=True, eq=False)
class ColorMapping:
    """The assignment of a `PointStyle` to each sample.

    For a numeric annotation, `color_scale` maps `values` to the colors of the first style's
    samples.
    """

    name: str
    styles: list[PointStyle]
    style_indices: np.ndarray  # One index into `styles` per sample.
    values: np.ndarray | None = None
    color_scale: ScalarMappable | None = None
    markers: ColorMapping | None = None  # If set, its styles replace the markers of `styles`.
    reference_count: int = 0  # The number of leading samples that are drawn behind the others.

    @classmethod
    def from_annotation(
        cls,
        annotation: Annotation | None,
        sample_count: int,
        palette: Palette | None = None,
        marker: Annotation | None = None,
    ) -> ColorMapping:
        """Return the mapping that colors by `annotation`, and selects shapes by `marker`."""
        if isinstance(annotation, CategoricalAnnotation):
            mapping = _map_categorical(annotation, palette, has_markers=marker is not None)
        elif annotation is not None:
            mapping = _map_numeric(annotation, palette)
        else:
            color = BLUE if palette is None else select_single_color(palette)
            styles = [PointStyle("", sample_count, color)]
            mapping = cls("", styles, np.zeros(sample_count, np.int8))
        if marker is None:
            return mapping
        assert isinstance(marker, CategoricalAnnotation)
        markers = _map_markers(marker)
        is_same_annotation = (
            isinstance(annotation, CategoricalAnnotation)
            and annotation.levels == marker.levels
            and np.array_equal(annotation.codes, marker.codes)
        )
        if not is_same_annotation:
            return replace(mapping, markers=markers)
        # One legend entry then shows both the color and the shape of a group.
        shapes = {style.label: style.marker for style in markers.styles}
        styles = [replace(style, marker=shapes.get(style.label, "o")) for style in mapping.styles]
        return replace(mapping, styles=styles)

    def with_reference(self, reference_count: int) -> ColorMapping:
        """Return the mapping in which the first `reference_count` samples are the reference.

        Samples without a value get the style "reference" or "query".
        """
        is_reference = np.arange(len(self.style_indices)) < reference_count
        is_colored = len(self.styles) > 1
        # The last style of an annotation is that of missing values.
        is_plain = self.style_indices == len(self.styles) - 1
        query_color = BLACK if is_colored else self.styles[0].color
        if not (is_plain & ~is_reference).any():
            query_color = "#FFFFFF"  # The legend then shows only the outline.
        styles = [
            *self.styles[:-1],
            PointStyle("reference", reference_count, LIGHT_GRAY, is_background=True),
            PointStyle("query", int(np.sum(~is_reference)), query_color, edge_color=BLACK),
        ]
        style_indices = (self.style_indices + (is_plain & ~is_reference)).astype(np.int8)
        markers = self.markers
        if markers is not None:  # An annotation of only one side is not missing in the other.
            markers = replace(markers, styles=[*markers.styles[:-1], PointStyle("", 0, BLACK)])
        return replace(
            self,
            styles=styles,
            style_indices=style_indices,
            markers=markers,
            reference_count=reference_count,
        )

    @property
    def legend_entries(self) -> list[PointStyle]:
        """The labeled styles, followed by a heading and the styles of `markers`."""
        entries = [style for style in self.styles if style.label and style.sample_count]
        if self.markers is None:
            return entries
        heading = PointStyle(self.markers.name, 0, BLACK, marker="")
        # A heading without a name still separates the markers from the colors.
        return [*entries, *([heading] if entries else []), *self.markers.legend_entries]

    @property
    def legend_title(self) -> str:
        has_color_entries = self.color_scale is None and len(self.styles) > 1
        if self.markers is not None and self.legend_entries == self.markers.legend_entries:
            return self.markers.name
        return self.name if has_color_entries else ""

    @property
    def legend_column_count(self) -> int:
        return math.ceil(len(self.legend_entries) / _MAX_LEGEND_ROWS)

    def draw_points(
        self, ax: Axes, x: np.ndarray, y: np.ndarray, width_fraction: float = 1
    ) -> None:
        """Draw the samples with finite `x` as one scatter plot, downsampled if they are many.

        `width_fraction` is the width of `ax` relative to a full-size plot.
        """
        has_scores = np.isfinite(x)
        is_reference = np.arange(len(x)) < self.reference_count
        layers = [(has_scores, _OPACITY, "white")]
        if self.reference_count:
            layers = [
                (has_scores & is_reference, _REFERENCE_OPACITY, "white"),
                (has_scores & ~is_reference, _OPACITY, BLACK),
            ]
        for mask, opacity, edge_color in layers:
            layer = self._select_samples(mask)
            layer._draw_layer(ax, x[mask], y[mask], width_fraction, opacity, edge_color)

    def _select_samples(self, mask: np.ndarray) -> ColorMapping:
        return replace(
            self,
            style_indices=self.style_indices[mask],
            values=None if self.values is None else self.values[mask],
            markers=self.markers and self.markers._select_samples(mask),
        )

    def _draw_layer(
        self,
        ax: Axes,
        x: np.ndarray,
        y: np.ndarray,
        width_fraction: float,
        opacity: float,
        edge_color: str,
    ) -> None:
        grid_size = int(_GRID_SIZE * width_fraction)
        sample_size = int(_SAMPLE_SIZE * width_fraction)
        cell_indices = assign_grid_cells(x, y, grid_size, grid_size)
        indices = downsample_points(cell_indices, sample_size, self.style_indices)

        # Background styles have z-order -1, rare groups 1, and all others 0.
        is_rare = [style.sample_count <= _RARE_GROUP_FRACTION * len(x) for style in self.styles]
        z_orders = np.where([style.is_background for style in self.styles], -1, is_rare)
        indices = indices[np.argsort(z_orders[self.style_indices[indices]], kind="stable")]
        style_indices = self.style_indices[indices]

        colors = to_rgba_array([style.color for style in self.styles])[style_indices]
        if self.color_scale is not None and self.values is not None:
            has_value = style_indices == 0
            colors[has_value] = self.color_scale.to_rgba(self.values[indices][has_value])
        elif not self.legend_entries and len(x) > sample_size:
            # A single color would saturate, so the shade shows the density instead.
            coarse_cells = assign_grid_cells(x, y, grid_size // 3, grid_size // 3)
            log_density = np.log1p(np.bincount(coarse_cells)[coarse_cells[indices]])
            colors = colormaps["Blues"](0.4 + 0.6 * log_density / log_density.max())

        default_area = np.clip(500 / np.sqrt(len(indices)), 2, 45)
        group_sizes = np.bincount(style_indices)[style_indices]
        rare_areas = np.minimum(
            _RARE_GROUP_TOTAL_AREA * width_fraction / group_sizes, _RARE_GROUP_MAX_MARKER_AREA
        )
        min_areas = np.where(z_orders[style_indices] > 0, rare_areas, 0)
        areas = np.maximum(default_area, min_areas) * np.sqrt(width_fraction)
        edge_width = 0.3 if areas.min() > 12 else 0
        if edge_color == BLACK:  # An outline of a small marker would hide its color.
            edge_width = 0.8 if areas.min() > 12 else 0.15
        collection = ax.scatter(
            x[indices],
            y[indices],
            s=areas,
            c=colors,
            alpha=opacity,
            edgecolors=edge_color,
            linewidths=edge_width,
            rasterized=len(indices) > MAX_VECTOR_POINTS,
        )
        shapes = self.markers or self
        if any(style.marker != "o" for style in shapes.styles):
            # One collection holds all marker shapes. With one collection per shape, the last shape
            # would hide the others.
            markers = (MarkerStyle(style.marker) for style in shapes.styles)
            paths = [marker.get_path().transformed(marker.get_transform()) for marker in markers]
            collection.set_paths([paths[index] for index in shapes.style_indices[indices]])
        collection.set_in_layout(False)

    def add_colorbar(self, ax: Axes) -> None:
        """Add a colorbar beside `ax` if the annotation is numeric."""
        if self.color_scale is None or self.values is None:
            return
        low, high = self.color_scale.get_clim()
        extend = _choose_colorbar_extension((self.values < low).any(), (self.values > high).any())
        colorbar = ax.figure.colorbar(self.color_scale, ax=ax, shrink=0.7, aspect=25, extend=extend)
        colorbar.set_label(shorten_label(self.name), **LITERAL_TEXT)

    def add_legend(self, ax: Axes) -> None:
        """Add a legend outside `ax`, where it hides no sample, if any style has a label."""
        entries = self.legend_entries
        if not entries:
            return
        handles = [
            Line2D(
                [],
                [],
                color=entry.color,
                marker=entry.marker,
                markeredgecolor=entry.edge_color or entry.color,
                linestyle="",
            )
            for entry in entries
        ]
        has_colorbar = self.color_scale is not None
        legend = ax.legend(
            handles,
            # The labels are set below: some Matplotlib versions omit one that starts with "_".
            ["entry"] * len(handles),
            title=shorten_label(self.legend_title),
            loc="lower right" if has_colorbar else "upper left",
            bbox_to_anchor=(1, 1),
            ncols=min(len(entries), _MAX_COLUMNS_ABOVE_AXES)
            if has_colorbar
            else self.legend_column_count,
            alignment="left",
            frameon=False,
            fontsize="small",
            labelspacing=0.35,
            handletextpad=0.1,
            columnspacing=0.6,
        )
        legend.get_title().set(**LITERAL_TEXT)
        for text, entry in zip(legend.get_texts(), entries, strict=True):
            text.set(text=shorten_label(entry.label), **LITERAL_TEXT)
            if not entry.marker:  # The heading of the marker entries is formatted like the title.
                text.set_fontsize(legend.get_title().get_fontsize())
        for handle_box, entry in zip(legend.findobj(DrawingArea), entries, strict=True):
            handle_box.set_visible(bool(entry.marker))


def _choose_colorbar_extension(
    has_lower: np.bool_, has_higher: np.bool_
) -> Literal["neither", "min", "max", "both"]:
    if has_lower:
        return "both" if has_higher else "min"
    return "max" if has_higher else "neither"


def _create_missing_style(annotation: Annotation) -> PointStyle:
    missing_count = int(np.sum(~annotation.is_present))
    return PointStyle("no value", missing_count, LIGHT_GRAY, is_background=True)


def _map_markers(annotation: CategoricalAnnotation) -> ColorMapping:
    """Return a mapping with one marker shape for each group."""
    if len(annotation.levels) > len(_MARKERS):
        raise InputError(
            f"--marker (marker=): '{annotation.name}' has {len(annotation.levels):,} groups, but "
            f"there are only {len(_MARKERS)} marker shapes. Use it as --color (color=) instead."
        )
    mapping = _map_categorical(annotation, None, has_markers=True)
    *group_styles, other_style, missing_style = mapping.styles
    styles = [
        replace(style, color=_MARKER_LEGEND_COLOR, marker=marker)
        for style, marker in zip(group_styles, _MARKERS, strict=False)
    ]
    missing_style = replace(missing_style, color=_MARKER_LEGEND_COLOR, marker=".")
    return replace(mapping, styles=[*styles, other_style, missing_style])


def _map_categorical(
    annotation: CategoricalAnnotation, palette: Palette | None, has_markers: bool
) -> ColorMapping:
    """Return a color for each group. Unless `has_markers`, shapes distinguish repeated colors."""
    sizes = annotation.sizes
    levels = annotation.levels
    largest_codes = np.argsort(-sizes, kind="stable")
    if len(sizes) > MAX_GROUPS:
        largest_codes = largest_codes[:_TOP_GROUP_COUNT]
    shown_codes = sorted(
        largest_codes.tolist(), key=lambda code: get_natural_sort_key(levels[code])
    )
    if palette is None and has_markers and len(shown_codes) > len(PALETTE):
        palette = "turbo"
    if palette is None:
        styles = [
            PointStyle(
                levels[code],
                int(sizes[code]),
                PALETTE[index % len(PALETTE)],
                "o" if has_markers else _MARKERS[index // _GROUPS_PER_MARKER],
            )
            for index, code in enumerate(shown_codes)
        ]
    else:
        codes_by_level = {levels[code]: code for code in shown_codes}
        colors = assign_group_colors(palette, list(codes_by_level))
        shown_codes = [codes_by_level[level] for level in colors]
        styles = [
            PointStyle(levels[code], int(sizes[code]), color, is_background=color == LIGHT_GRAY)
            for code, color in zip(shown_codes, colors.values(), strict=True)
        ]
    shown_count = len(shown_codes)
    other_label = f"{len(levels) - shown_count:,} other levels"
    other_sample_count = int(sizes.sum() - sizes[largest_codes].sum())
    styles.append(PointStyle(other_label, other_sample_count, GRAY, is_background=True))
    styles.append(_create_missing_style(annotation))

    style_by_code = np.full(len(levels) + 1, shown_count, np.int8)
    style_by_code[shown_codes] = range(shown_count)
    style_by_code[-1] = shown_count + 1  # A missing value has the code -1.
    return ColorMapping(annotation.name, styles, style_by_code[annotation.codes])


def _map_numeric(annotation: NumericAnnotation, palette: Palette | None) -> ColorMapping:
    finite_values = annotation.values[annotation.is_present]
    low, high = np.percentile(finite_values, _COLOR_SCALE_PERCENTILES)
    if len(finite_values) <= _MAX_SAMPLES_FOR_FULL_RANGE or low == high:
        low = finite_values.min()
        high = finite_values.max()
    styles = [PointStyle("", len(finite_values), BLUE), _create_missing_style(annotation)]
    style_indices = (~annotation.is_present).astype(np.int8)
    colormap = select_colormap("viridis" if palette is None else palette, annotation.name)
    color_scale = ScalarMappable(Normalize(low, high), colormap)
    return ColorMapping(annotation.name, styles, style_indices, annotation.values, color_scale)
