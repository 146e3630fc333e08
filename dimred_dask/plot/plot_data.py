"""A common view of an estimator, a saved result, a stream, a Dataset or an AnnData for plotting."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from .. import streams
from ..decomposition.model import Result
from ..errors import InputError, format_suggestion
from ..execution import ExecutionConfig
from ..matrix.annotations import AnnotationType, collect_types
from ..preprocessing.regression import find_covariate_types
from ..results.store import read_result
from ..storage.labels import Labels
from ..storage.locations import Location, Url, parse_location
from ..storage.object_storage import StorageOptions
from ..storage.result_group import choose_row_chunks
from ..storage.stream_layout import is_stream
from ..streams.states import read_current_version

ColumnNames = str | Iterable[str]

# A component is rounding noise if its standard deviation, relative to that of all components
# together, is below 16 times the machine epsilon of float32, or 4,096 times that of float64.
_FLOAT32_NOISE_LEVEL = 2.0**-19
_FLOAT64_NOISE_LEVEL = 2.0**-40

_DEFAULT_ANNDATA_KEYS = ("X_pca", "PCs", "pca")  # In obsm, varm and uns.


@dataclass(frozen=True, eq=False)
class PlotData:
    """The parts of a result that plots and reports use. Components are numbered from 1."""

    name: str  # Identifies the result in error messages.
    variance_ratios: np.ndarray
    components: np.ndarray | None
    features: Labels
    scores: Any  # Any array that supports row slicing.
    samples: Labels
    report: Mapping[str, Any] = field(default_factory=dict)
    history: Sequence[Mapping[str, Any]] | None = None  # One record per version, for a stream.
    result: Result | None = None  # None for a Dataset or an AnnData.
    # The types that regress_out used.
    covariate_types: Mapping[str, AnnotationType] = field(default_factory=dict)
    type_overrides: Mapping[str, AnnotationType] = field(default_factory=dict)

    @property
    def component_count(self) -> int:
        return len(self.variance_ratios)

    @cached_property
    def has_variance(self) -> np.ndarray:
        """Mask of the components whose variance exceeds rounding noise."""
        is_float32 = getattr(self.scores, "dtype", None) == np.float32
        noise_level = _FLOAT32_NOISE_LEVEL if is_float32 else _FLOAT64_NOISE_LEVEL
        return self.variance_ratios > noise_level**2 * self.variance_ratios.sum()

    @property
    def rank(self) -> int:
        """The number of leading components with variance. Later ones are arbitrary directions."""
        return int(np.flatnonzero(self.has_variance).max(initial=0)) + 1

    @property
    def annotation_types(self) -> dict[str, AnnotationType]:
        """Types of the annotations for which the fit or the caller specifies one."""
        return {**self.covariate_types, **self.type_overrides}

    @property
    def component_prefix(self) -> str:
        is_svd = self.report.get("config", {}).get("task") == "svd"
        return "SV" if is_svd else "PC"

    def override_types(self, categorical: ColumnNames, numeric: ColumnNames) -> PlotData:
        """Return a copy in which the named sample annotations are categorical or numeric."""
        types = collect_types(categorical, numeric)
        for name, annotation_type in types.items():
            if name not in self.samples.annotations:
                raise InputError(
                    f"--{annotation_type} ({annotation_type}=): {self.name} has no sample "
                    f"annotation '{name}'. {format_suggestion(name, self.samples.annotations)}"
                )
        return replace(self, type_overrides={**self.type_overrides, **types})

    def format_name(self, component: int) -> str:
        """Return a name such as "PC1"."""
        return f"{self.component_prefix}{component}"

    def format_axis_label(self, component: int) -> str:
        """Return a label with the explained variance, such as "PC1 (12.5%)"."""
        percentage = 100 * self.variance_ratios[component - 1]
        text = f"{percentage:.2g}" if 0 < percentage < 0.1 else f"{percentage:.1f}"
        return f"{self.format_name(component)} ({text}%)"

    def validate_component(self, component: Any) -> int:
        """Return `component` as an int, or raise `InputError` if there is no such component."""
        if not isinstance(component, Integral) or not 1 <= int(component) <= self.component_count:
            raise InputError(
                f"{self.name} has no component {component!r}. Its components are numbered from 1 "
                f"to {self.component_count}."
            )
        return int(component)

    def get_loadings(self, component: int) -> np.ndarray:
        """Return the loadings of `component`, which must have nonzero variance."""
        if self.components is None:
            raise InputError(f"{self.name} contains no loadings. Pass the complete result.")
        if self.validate_component(component) > self.rank:
            raise InputError(
                f"{self.name}: {self.format_name(component)} has no variance, so its loadings are "
                f"arbitrary. Choose a component up to {self.rank}."
            )
        return self.components[component - 1]

    def check_has_samples(self) -> None:
        """Raise `InputError` if the result is a model without scores."""
        if len(self.samples):
            return
        if self.history is not None:
            hint = "Pass the result of `dimred stream snapshot` or `Stream.snapshot()`."
        else:
            hint = "Project samples with `dimred project`, and pass that result."
        raise InputError(f"{self.name} stores no scores. {hint}")

    def iter_score_chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield row slices and their scores, aligned with the chunks of a saved result."""
        chunk_rows, _ = choose_row_chunks((len(self.samples), self.component_count))
        for start in range(0, len(self.samples), chunk_rows):
            rows = slice(start, start + chunk_rows)
            yield rows, np.asarray(self.scores[rows])[:, : self.component_count]

    def read_score_mask(self) -> np.ndarray:
        """Return a mask of the samples with finite scores.

        A projected sample with too few genotype calls has NaN scores.
        """
        mask = np.concatenate([np.isfinite(chunk).all(1) for _, chunk in self.iter_score_chunks()])
        self._check_any_scores(mask)
        return mask

    def read_scores(self, components: Sequence[int]) -> np.ndarray:
        """Return an array of shape (len(components), n_samples), NaN for samples without scores."""
        indices = [self.validate_component(component) - 1 for component in components]
        scores = np.empty((len(indices), len(self.samples)))
        has_scores = np.empty(len(self.samples), bool)
        for rows, chunk in self.iter_score_chunks():
            scores[:, rows] = chunk[:, indices].T
            has_scores[rows] = np.isfinite(chunk).all(1)
        self._check_any_scores(has_scores)
        scores[np.array(indices) >= self.rank] = 0  # Autoscaling would magnify rounding noise.
        scores[:, ~has_scores] = np.nan
        return scores

    def _check_any_scores(self, has_scores: np.ndarray) -> None:
        if not has_scores.any():
            raise InputError(f"{self.name} has missing scores for every sample.")


def locate_result(result: Any, storage_options: StorageOptions | None) -> Location | None:
    """Return the location of `result` if it is a path or a URL, and otherwise None."""
    is_path = isinstance(result, str | os.PathLike | Url)
    return parse_location(result, storage_options) if is_path else None


def load_plot_data(result: Any, refit: bool = True) -> PlotData:
    """Convert any supported kind of `result` to `PlotData`.

    For a stream, use the model of a snapshot if `refit` is true, and else the running model.
    """
    if isinstance(result, PlotData):
        return result
    if isinstance(result, str | os.PathLike | Url):
        return _load_from_path(parse_location(result), refit)
    # Duck typing avoids importing xarray, anndata and scikit-learn.
    if hasattr(result, "data_vars"):
        return _load_from_dataset(result)
    if hasattr(result, "obsm"):
        return _load_from_anndata(result)
    estimator_result = getattr(result, "_result", None)
    if isinstance(estimator_result, Result):
        return _load_from_result(f"The {type(result).__name__}", estimator_result)
    raise InputError(
        f"This {type(result).__name__} holds no PCA or SVD model. Pass a fitted dimred_dask PCA "
        "or TruncatedSVD, a result or its path, a stream, or an AnnData after pca."
    )


def load_scored_data(result: Any, categorical: ColumnNames, numeric: ColumnNames) -> PlotData:
    """Convert `result`, which must have scores, and apply the type overrides."""
    data = load_plot_data(result)
    data.check_has_samples()
    return data.override_types(categorical, numeric)


def _load_from_result(name: str, result: Result) -> PlotData:
    model = result.model
    return PlotData(
        name,
        model.explained_variance_ratio,
        model.components,
        model.features,
        result.scores,
        result.samples,
        result.report,
        result=result,
        covariate_types=find_covariate_types(model.transforms),
    )


def _load_from_path(path: Location, refit: bool) -> PlotData:
    if is_stream(path):
        if refit:
            model = streams.compute_snapshot_model(path, ExecutionConfig())
        else:
            _, model = read_current_version(path)
        data = _load_from_result(str(path), Result.from_model(model))
        return replace(data, history=streams.read_status(path)["history"])
    return _load_from_result(str(path), read_result(path))


def _load_from_dataset(dataset: Any) -> PlotData:
    name = "The Dataset"
    if "explained_variance_ratio" not in dataset:
        raise InputError(f"{name} holds no PCA or SVD model: it has no explained_variance_ratio.")
    variance_ratios = dataset["explained_variance_ratio"].values
    if not np.array_equal(dataset["component"], np.arange(1, variance_ratios.size + 1)):
        raise InputError(
            f"{name} must contain the leading components, numbered from 1. Pass the complete "
            "Dataset, and select components with component= or components=."
        )
    loadings, features = _get_labeled_variable(dataset, "components")
    scores, samples = _get_labeled_variable(dataset, "scores")
    covariate_types: dict[str, AnnotationType] = {}
    for step in dataset.attrs.get("steps", ()):
        covariate_types |= step.get("covariate_types", {})
    return PlotData(
        name,
        variance_ratios,
        None if loadings is None else loadings.values.T,
        features,
        scores,
        samples,
        dataset.attrs,
        covariate_types=covariate_types,
    )


def _get_labeled_variable(dataset: Any, variable_name: str) -> tuple[Any, Labels]:
    """Return a 2-D variable with one column per component, or None, and the labels of its rows."""
    if variable_name not in dataset or dataset[variable_name].ndim != 2:
        return None, Labels(0)
    array = dataset[variable_name].transpose(..., "component")
    row_dim = array.dims[0]
    annotations = {
        coord.attrs.get("long_name", coord_name): to_series(coord.values)
        for coord_name, coord in array.coords.items()
        if coord.dims == (row_dim,) and coord_name != row_dim
    }
    return array.variable, Labels.from_pandas(pd.Index(to_series(array[row_dim])), annotations)


def _load_from_anndata(adata: Any) -> PlotData:
    obsm_key, varm_key, uns_key = _find_pca_keys(adata)
    scores = adata.obsm[obsm_key]
    output = adata.uns[uns_key]
    return PlotData(
        "The AnnData",
        np.asarray(output["variance_ratio"])[: scores.shape[1]],
        np.asarray(adata.varm[varm_key]).T if varm_key in adata.varm else None,
        Labels.from_table(adata.var),
        scores,
        Labels.from_table(adata.obs),
        {
            "warnings": list(output.get("warnings", ())),
            "n_significant_components": output.get("n_significant_components"),
        },
        covariate_types=dict(output.get("params", {}).get("covariate_types", ())),
    )


def _find_pca_keys(adata: Any) -> tuple[str, str, str]:
    """Return the obsm, varm and uns keys of the default PCA, or else of the only one."""
    # With `key_added`, all three keys are equal.
    candidates = [_DEFAULT_ANNDATA_KEYS, *((key, key, key) for key in adata.obsm)]
    matches = []
    for obsm_key, varm_key, uns_key in candidates:
        output = adata.uns.get(uns_key)
        if obsm_key in adata.obsm and isinstance(output, Mapping) and "variance_ratio" in output:
            matches.append((obsm_key, varm_key, uns_key))
    if not matches:
        raise InputError('The AnnData has no obsm["X_pca"] with uns["pca"]. Run pca on it first.')
    if len(matches) > 1 and matches[0] != _DEFAULT_ANNDATA_KEYS:
        raise InputError(
            'The AnnData has several PCA results, and none under the default key obsm["X_pca"]. '
            "Run pca without key_added."
        )
    return matches[0]


def to_series(values: Any) -> pd.Series:
    """Convert a one-dimensional array-like to a Series with an inferred dtype."""
    if not isinstance(values, list | tuple | pd.Series | pd.Categorical | np.ma.MaskedArray):
        values = np.asarray(values)
        if values.dtype.kind == "T":  # pandas does not support NumPy's StringDType.
            values = values.astype(object)
    return pd.Series(values).infer_objects()
