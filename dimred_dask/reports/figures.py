"""Selection of the report's figures, and their rendering as embedded PNG images."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from .. import plot
from ..matrix.annotations import Annotation, CategoricalAnnotation
from ..plot.association import Association
from ..plot.colors import MAX_GROUPS, ColorMapping
from ..plot.features import has_genomic_positions
from ..plot.fit import get_drift_records
from ..plot.palettes import Palette
from ..plot.plot_data import PlotData
from ..plot.samples import create_color_mapping
from .quality import DepthComponent, OutlierSummary

_DPI = 170
_DIAGNOSTIC_FIGSIZE = (5.2, 3.3)
_MIN_R2_FOR_FIGURE = 0.1  # An annotation with this R² on any component gets a score plot.
_MAX_ANNOTATION_FIGURES = 4
_MAX_PAIR_COMPONENTS = 4
_MAX_LOADING_FIGURES = 4
_MAX_GENOME_FIGURES = 6
_TOP_FEATURE_COUNT = 15
# Weights for choosing the annotation that colors the scores by default.
_R2_OFFSET = 0.01  # Annotations whose R² is 0 are then ranked by the other weights.
_LEGEND_PRIORITY_FACTOR = 3
_COLOR_LEVEL_STEP = 5  # The 8-bit color channels are rounded to multiples of this.


@dataclass(frozen=True)
class EmbeddedFigure:
    """A rendered figure. `width` and `height` are in pixels."""

    caption: str
    data_url: str
    width: int
    height: int
    # The page renders this legend as HTML, so that it stays legible on small screens.
    color_mapping: ColorMapping | None = None


@dataclass(frozen=True)
class ScoreStyle:
    """The arguments of `plot.scores` that the caller sets for the first figures."""

    color: Any
    marker: Any
    label: bool | str | None
    label_samples: str | Iterable[Any]
    palette: Palette | None
    reference: PlotData | None


def render_sample_figures(
    data: PlotData, score_style: ScoreStyle, associations: list[Association]
) -> dict[str, list[EmbeddedFigure]]:
    """Return the score plots by section of the page."""
    color = score_style.color
    if color is None:
        default_color = _choose_default_color(data, associations)
        color = default_color and default_color.name
    reference = score_style.reference
    color_mapping = create_color_mapping(
        data, reference, color, score_style.marker, score_style.palette
    )
    components = list(range(1, min(_MAX_PAIR_COMPONENTS, data.rank) + 1))
    caption_suffix = f", by {color_mapping.name}" if color_mapping.name else ""
    caption = " and ".join(map(data.format_name, components[:2])) + caption_suffix
    score_figures = [
        _render_scores(
            data,
            color_mapping,
            components[:2],
            caption,
            label=score_style.label,
            label_samples=score_style.label_samples,
            reference=reference,
        )
    ]
    if len(components) > 2:
        caption = f"Pairs of the first {len(components)} components{caption_suffix}"
        draw = partial(
            plot.pairs, data, color_mapping, components, reference=reference, legend=False
        )
        score_figures.append(_render_figure(caption, (6, 5.3), draw))

    strong_associations = [
        association
        for association in associations
        if association.adjusted_r2.max() >= _MIN_R2_FOR_FIGURE
        and association.annotation.name != color_mapping.name
    ]
    annotation_figures = [
        _render_association(data, association)
        for association in strong_associations[:_MAX_ANNOTATION_FIGURES]
    ]
    return {"scores": score_figures, "annotations": annotation_figures}


def render_quality_figures(
    data: PlotData, depth: DepthComponent | None, outliers: OutlierSummary | None
) -> dict[str, list[EmbeddedFigure]]:
    """Return the plots of the depth component and of the outliers, by section of the page."""
    figures = {}
    color_mapping = ColorMapping.from_annotation(None, len(data.samples))
    if depth:
        caption = f"{data.format_name(depth.component)} against sequencing depth"
        draw = partial(depth.draw, data, color_mapping)
        figures["depth"] = [_render_figure(caption, _DIAGNOSTIC_FIGSIZE, draw)]
    if outliers and outliers.most_extreme:
        # Plot two components: first those of the most extreme outliers, then the leading ones.
        candidates = [outlier.component for outlier in outliers.most_extreme]
        components = sorted(list(dict.fromkeys([*candidates, *range(1, data.rank + 1)]))[:2])
        names = [
            outlier.name for outlier in outliers.most_extreme if outlier.component in components
        ]
        caption = f"Outliers on {' and '.join(map(data.format_name, components))}"
        figures["outliers"] = [
            _render_scores(data, color_mapping, components, caption, label_samples=names)
        ]
    return figures


def render_model_figures(data: PlotData) -> dict[str, list[EmbeddedFigure]]:
    """Return the plots that need no scores, by section of the page."""

    def render_diagnostic(caption: str, plot_function: Callable[..., Any]) -> list[EmbeddedFigure]:
        return [_render_figure(caption, _DIAGNOSTIC_FIGSIZE, partial(plot_function, data))]

    figures = {"variance": render_diagnostic("Explained variance by component", plot.scree)}
    if data.report.get("accuracy", {}).get("history"):
        figures["convergence"] = render_diagnostic("Error by iteration", plot.convergence)
    if get_drift_records(data):
        figures["drift"] = render_diagnostic("Drift by version", plot.drift)
    if data.components is None:
        return figures

    leading_components = list(range(1, min(_MAX_LOADING_FIGURES, data.rank) + 1))
    height = 0.8 + 0.19 * min(_TOP_FEATURE_COUNT, len(data.features))
    figures["loadings"] = [
        _render_figure(
            data.format_name(component),
            (3.2, height),
            partial(plot.loadings, data, component, top=_TOP_FEATURE_COUNT),
        )
        for component in leading_components
    ]
    if has_genomic_positions(data):
        # Plot PC1, PC2 and each component that one genomic region dominates. If there are none of
        # those, plot the leading components.
        dominated_components = [region["component"] for region in data.report.get("regions", ())]
        components = {*leading_components[:2], *(dominated_components or leading_components)}
        figures["genome"] = [
            _render_figure(
                f"{data.format_name(component)} along the genome",
                (6, 2.4),
                partial(plot.genome, data, component),
            )
            for component in sorted(components)[:_MAX_GENOME_FIGURES]
        ]
    return figures


def _choose_default_color(data: PlotData, associations: list[Association]) -> Annotation | None:
    """Return the annotation that best explains the first two components.

    Annotations with few missing values, and categorical ones that fit a legend, are preferred.
    """

    def compute_priority(association: Association) -> float:
        annotation = association.annotation
        fits_legend = (
            isinstance(annotation, CategoricalAnnotation) and len(annotation.levels) <= MAX_GROUPS
        )
        r2 = association.compute_weighted_r2(data.variance_ratios[:2])
        legend_factor = _LEGEND_PRIORITY_FACTOR if fits_legend else 1
        return (r2 + _R2_OFFSET) * association.sample_count * legend_factor

    return max(associations, key=compute_priority).annotation if associations else None


def _render_association(data: PlotData, association: Association) -> EmbeddedFigure:
    """Render the scores on the component with the highest R², colored by the annotation."""
    r2 = association.adjusted_r2
    best_component = int(r2.argmax()) + 1
    # The second axis is the other component on which the annotation explains the most variance.
    ranked_components = np.argsort(-r2 * data.variance_ratios, kind="stable") + 1
    other_components = ranked_components[ranked_components != best_component]
    components = sorted([best_component, *other_components[:1].tolist()])
    caption = f"{association.annotation.name}: {r2.max():.0%} of {data.format_name(best_component)}"
    color_mapping = ColorMapping.from_annotation(association.annotation, len(data.samples))
    return _render_scores(data, color_mapping, components, caption)


def _render_scores(
    data: PlotData, color_mapping: ColorMapping, components: list[int], caption: str, **options: Any
) -> EmbeddedFigure:
    draw = partial(plot.scores, data, color_mapping, components, legend=False, **options)
    return replace(_render_figure(caption, (5.2, 4.6), draw), color_mapping=color_mapping)


def _render_figure(
    caption: str, figsize: tuple[float, float], draw: Callable[..., Any]
) -> EmbeddedFigure:
    """Call ``draw(ax=...)`` on a new figure in the default style, and encode it as PNG."""
    with style.context("default"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        canvas = FigureCanvasAgg(Figure(figsize, dpi=_DPI, layout="constrained"))
        draw(ax=canvas.figure.add_subplot())
        canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    # A palette reduces a scatter plot to a third of its size. MAXCOVERAGE keeps rare colors, and
    # is several times faster after rounding has merged indistinguishable shades.
    rounded_image = image.point(lambda level: _COLOR_LEVEL_STEP * round(level / _COLOR_LEVEL_STEP))
    buffer = io.BytesIO()
    rounded_image.quantize(method=Image.Quantize.MAXCOVERAGE).save(buffer, "PNG")
    data_url = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return EmbeddedFigure(caption, data_url, *image.size)
