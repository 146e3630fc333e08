"""Projected samples together with the reference whose model they were projected onto."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from ..matrix.annotations import Annotation, CategoricalAnnotation, NumericAnnotation
from ..readers.inputs import is_instance
from ..storage.labels import Labels
from .annotations import resolve_annotation
from .plot_data import PlotData, load_plot_data

_VARIANCE_RATIO_RTOL = 1e-5  # An AnnData may hold the ratios in float32.


def load_query(query: Any, reference: PlotData) -> PlotData:
    """Convert `query`, a result or the output of `transform`, and check it against `reference`."""
    if (
        is_instance(query, "anndata", "AnnData")
        and "X_pca" in query.obsm
        and "pca" not in query.uns
    ):
        return _wrap_scores(query.obsm["X_pca"], Labels.from_table(query.obs), reference)
    if isinstance(query, pd.DataFrame):
        return _wrap_scores(query.to_numpy(), Labels.from_pandas(query.index), reference)
    if hasattr(query, "ndim"):
        return _wrap_scores(query, Labels(len(query)), reference)
    data = load_plot_data(query)
    ratios = data.variance_ratios, reference.variance_ratios
    if len(ratios[0]) != len(ratios[1]) or not np.allclose(*ratios, rtol=_VARIANCE_RATIO_RTOL):
        raise InputError(
            f"--reference (reference=): {data.name} was not projected onto the model of "
            f"{reference.name}, so their axes differ. Use `dimred project` or `transform` first."
        )
    return data


def _wrap_scores(scores: Any, samples: Labels, reference: PlotData) -> PlotData:
    if scores.ndim != 2 or scores.shape[1] != reference.component_count:
        raise InputError(
            f"The query scores have shape {scores.shape}, but the reference has "
            f"{reference.component_count} components. Pass the output of its `transform`."
        )
    return replace(reference, name="The query", scores=scores, samples=samples, result=None)


def resolve_joint_annotation(
    reference: PlotData, query: PlotData, value: Any, option: str
) -> Annotation | None:
    """Return the annotation of the reference's samples, followed by those of the query.

    If `value` is an annotation name, it is looked up in both. An array annotates only the query.
    """
    if value is None:
        return None
    in_reference = isinstance(value, str) and value in reference.samples.annotations
    first = resolve_annotation(reference, value, option) if in_reference else None
    second = None
    if not in_reference or value in query.samples.annotations:
        # Use the reference's annotation type, because inference from a small query is unreliable.
        if first is not None:
            is_numeric = isinstance(first, NumericAnnotation)
            query = query.override_types(*(((), value) if is_numeric else (value, ())))
        second = resolve_annotation(query, value, option)
    template = first or second
    assert template is not None
    parts = (first, len(reference.samples)), (second, len(query.samples))
    if isinstance(template, NumericAnnotation):
        values = [
            part.values if isinstance(part, NumericAnnotation) else np.full(count, np.nan)
            for part, count in parts
        ]
        return NumericAnnotation(template.name, np.concatenate(values))

    codes_by_level: dict[str, int] = {}
    codes = []
    for part, count in parts:
        if isinstance(part, CategoricalAnnotation):
            table = [codes_by_level.setdefault(level, len(codes_by_level)) for level in part.levels]
            codes.append(np.array([*table, -1])[part.codes])
        else:
            codes.append(np.full(count, -1))
    return CategoricalAnnotation(template.name, np.concatenate(codes), list(codes_by_level))
