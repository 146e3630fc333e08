"""Resolution of the arguments `color` and `marker` to sample annotations."""

import re
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, format_suggestion
from ..matrix.annotations import (
    Annotation,
    AnnotationType,
    CategoricalAnnotation,
    NumericAnnotation,
    read_annotation,
)
from ..storage.labels import Labels
from .plot_data import PlotData, to_series


def get_natural_sort_key(text: str) -> list[Any]:
    """Return a sort key that orders "batch2" before "batch10"."""
    tokens = re.split(r"([0-9]{1,18})", text.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def check_annotation_name(data: PlotData, name: str, option: str) -> None:
    """Raise `InputError`, which names `option`, unless the samples have the annotation `name`."""
    if name not in data.samples.annotations:
        raise InputError(
            f"--{option} ({option}=): {data.name} has no sample annotation '{name}'. "
            + format_suggestion(name, data.samples.annotations)
        )


def resolve_annotation(data: PlotData, value: Any, option: str) -> Annotation | None:
    """Return the annotation for `option`, whose `value` is a name, values per sample, or None."""
    samples = data.samples
    if value is None:
        return None
    # Markers cannot show a numeric scale.
    required_type: AnnotationType | None = "categorical" if option == "marker" else None
    if isinstance(value, str):
        check_annotation_name(data, value, option)
        return _read_annotation(samples, value, required_type or data.annotation_types.get(value))
    if isinstance(value, pd.Series) and samples.identifiers is not None:
        value = _align_by_index(value, samples.read_column(samples.identifiers), option)
    shape = np.shape(value)
    if shape != (len(samples),):
        raise InputError(
            f"{option} has shape {shape}, but there are {len(samples):,} samples with scores. Pass "
            "the name of an annotation, or one value for each sample that the recipe kept."
        )
    name = "" if getattr(value, "name", None) is None else str(value.name)
    labels = Labels.from_pandas(pd.RangeIndex(len(samples)), {name: to_series(value)})
    return _read_annotation(labels, name, required_type or data.annotation_types.get(name))


def _align_by_index(values: pd.Series, sample_names: np.ndarray, option: str) -> pd.Series:
    """Reorder `values` by `sample_names`. If its index has none of them, keep its order."""
    value_index = values.index.map(str)
    sample_index = pd.Index(sample_names.astype(object)).map(str)
    if value_index.equals(sample_index):
        return values
    has_value = sample_index.isin(value_index)
    if not has_value.any():
        return values
    if has_value.all() and value_index.is_unique:
        return values.set_axis(value_index).loc[sample_index]
    if values.index.equals(pd.RangeIndex(len(sample_index))):
        return values
    raise InputError(
        f"The index of {option} must contain each sample name exactly once. To match by position, "
        f"pass {option}.to_numpy()."
    )


def _read_annotation(
    samples: Labels, name: str, annotation_type: AnnotationType | None
) -> Annotation:
    """Read the annotation `name`. A column of identifiers becomes one group per sample."""
    column = samples.annotations[name]
    annotation = read_annotation(samples, name, column, annotation_type)
    if annotation is None:
        annotation = read_annotation(samples, name, column, "categorical")
    assert annotation is not None
    if isinstance(annotation, NumericAnnotation) and not annotation.is_present.any():
        # A color scale needs at least one value, so every sample gets the code for "missing".
        return CategoricalAnnotation(name, np.full(len(samples), -1, np.int8), [])
    return annotation
