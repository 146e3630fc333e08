"""Base class of the estimators: opening inputs and labeling outputs."""

from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin

from .. import api
from ..execution.config import protect_cluster_options
from ..readers.inputs import find_sample_dimension, is_instance
from ..storage.labels import Column, Labels
from .labeled_output import create_data_array, create_data_frame


class OutOfCoreTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Base class for transformers that accept any input of `open`.

    A subclass must have the parameters `sample_dim`, `memory`, `workers`, `scheduler` and
    `scratch`.
    """

    n_components_: int
    sample_dim: str | None

    def __setattr__(self, name: str, value: Any) -> None:
        # scikit-learn prints and pickles parameters itself, also inside a Pipeline, so cluster
        # options that may hold secrets are wrapped on assignment.
        super().__setattr__(name, protect_cluster_options(value) if name == "scheduler" else value)

    def _parse_execution_config(self) -> api.ExecutionConfig:
        parameters = {name: getattr(self, name) for name in api.ExecutionConfig.model_fields}
        return api.ExecutionConfig.parse(parameters, type(self).__name__)

    def _open_input(self, X: Any) -> api.LabeledMatrix:
        """Open `X` without using or changing the fitted state."""
        is_data_array = is_instance(X, "xarray", "DataArray")
        sample_dim = self.sample_dim if is_data_array else None
        return api.open_data(X, self._parse_execution_config(), samples=sample_dim)

    def _open_for_fit(self, X: Any) -> api.LabeledMatrix:
        """Open `X`, and record its layer and sample dimension for later inputs."""
        data = self._open_input(X)
        # `_find_sample_dim` must not use the sample dimension of a previous fit.
        self._fitted_sample_dim = None
        self._fitted_sample_dim = self._find_sample_dim(X)
        self._fitted_layer = data.layer
        return data

    def _open_for_transform(self, X: Any) -> api.LabeledMatrix:
        """Open `X` with the layer, sample dimension and feature names of the fit."""
        return api.open_data(
            X,
            self._parse_execution_config(),
            vars(self).get("_fitted_layer", "X"),
            samples=self._find_sample_dim(X),
            fitted_names=lambda: vars(self).get("feature_names_in_"),
        )

    def _find_sample_dim(self, X: Any) -> Any:
        """Return the sample dimension of `X`, or None if `X` is not a DataArray.

        Without `sample_dim`, a dimension with the name of the fitted one is preferred.
        """
        if not is_instance(X, "xarray", "DataArray"):
            return None
        fitted_dim = vars(self).get("_fitted_sample_dim")
        default_dim = fitted_dim if fitted_dim in X.dims else None
        return find_sample_dimension(X, self.sample_dim or default_dim)

    def _label_output(self, scores: Any, X: Any, samples: Labels) -> Any:
        """Wrap `scores` in the container that `set_output` selects, or else in that of `X`."""
        estimator_output = getattr(self, "_sklearn_output_config", {}).get("transform")
        output_format = estimator_output or get_config()["transform_output"]
        follows_input = estimator_output is None
        if output_format == "pandas" or (follows_input and is_instance(X, "pandas", "DataFrame")):
            return create_data_frame(scores, X, samples, self.get_feature_names_out())
        if output_format != "default":
            return np.asarray(scores)  # scikit-learn's wrapper converts it, for example to polars.
        sample_dim = self._find_sample_dim(X) if follows_input else None
        if sample_dim is not None:
            return create_data_array(scores, X, sample_dim, samples)
        return scores

    def _record_input_features(self, feature_count: int, feature_names: Column | None) -> None:
        self.n_features_in_ = feature_count
        self.__dict__.pop("feature_names_in_", None)
        if feature_names is not None:
            self.feature_names_in_ = feature_names[:].astype(object)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
