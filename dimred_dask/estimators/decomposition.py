"""PCA and truncated SVD as scikit-learn estimators."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from dask.tokenize import tokenize
from sklearn.utils import estimator_html_repr
from sklearn.utils.validation import check_is_fitted

from .. import api
from ..decomposition.incremental import IncrementalModel
from ..decomposition.outliers import OutlierScorer
from ..decomposition.reconstruction import rechunk_scores
from ..decomposition.sample_weights import SAMPLE_WEIGHT, attach_sample_weights
from ..display import SummaryTable
from ..errors import InputError
from ..jobs.iterator_fit import can_fit_without_copy, describe_iterator_plan, run_iterator_fit
from ..notices import issue_warning, record_warnings
from ..preprocessing.sample_tables import DROPPED_SAMPLES, RELATED_PAIRS
from ..readers.inputs import is_instance
from ..results.exports.model import write_model
from ..results.sample_tables import convert_to_frame
from ..results.store import to_dataset
from ..results.summary import describe_result
from ..storage.atomic_writes import check_recorded_inputs
from ..storage.locations import LocationLike, parse_location
from ..storage.object_storage import StorageOptions
from ..storage.temporary_arrays import as_dask
from .base import OutOfCoreTransformer
from .docstrings import SHARED_SECTIONS
from .incremental_fit import resume_from_fit, solve_model, update_model

# `fit` keeps a reference to in-memory training data up to this size, for a later `partial_fit`.
_MAX_RETAINED_INPUT_BYTES = 100_000_000

# Estimator parameters that have the same name in `DecompositionOptions`.
_OPTION_NAMES = (
    "n_components",
    "recipe",
    "method",
    "tol",
    "whiten",
    "missing",
    "balance_by",
    "all_loadings",
    "project_rest",
    "shrinkage_correction",
)
# Attributes that `partial_fit` invalidates, and that `__getattr__` computes on the next access.
_DEFERRED_ATTRIBUTES = (
    "_result",
    "components_",
    "singular_values_",
    "explained_variance_",
    "explained_variance_ratio_",
    "mean_",
    "scale_",
    "report_",
    "n_components_",
    "n_significant_components_",
)


class _BaseDecomposition(OutOfCoreTransformer):
    """Implementation of `PCA` and `TruncatedSVD`, which differ only in `_task`."""

    report_: dict[str, Any]
    _task: ClassVar[str]
    _result: api.Result
    _incremental_model: IncrementalModel | None  # The state of `partial_fit`.
    _training_data: api.LabeledMatrix | None  # The input of `fit`, if it was retained.
    _scores_store: api.Location | None  # The saved result that lazy scores are read from.

    def __init__(
        self,
        n_components: float | str | None = None,
        *,
        recipe: str | list[Any] | dict[str, Any] | None = None,
        method: str | dict[str, Any] = "auto",
        tol: float = 1e-3,
        whiten: bool = False,
        missing: str | None = None,
        balance_by: str | None = None,
        all_loadings: bool = False,
        project_rest: bool = False,
        shrinkage_correction: bool = True,
        random_state: Any = 0,
        sample_dim: str | None = None,
        memory: str | int | None = None,
        workers: int | None = None,
        scheduler: str | None = None,
        scratch: str | os.PathLike[str] | None = None,
    ) -> None:
        self.n_components = n_components
        self.recipe = recipe
        self.method = method
        self.tol = tol
        self.whiten = whiten
        self.missing = missing
        self.balance_by = balance_by
        self.all_loadings = all_loadings
        self.project_rest = project_rest
        self.shrinkage_correction = shrinkage_correction
        self.random_state = random_state
        self.sample_dim = sample_dim
        self.memory = memory
        self.workers = workers
        self.scheduler = scheduler
        self.scratch = scratch

    def fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Fit the recipe and the components to `X`.

        Parameters
        ----------
        X : matrix-like of shape (n_samples, n_features)
            A path, a list of paths, an array, a table, an AnnData, the result of `open`, or an
            iterator of row blocks.
        y : None
            Ignored. Present for compatibility with scikit-learn.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            Non-negative weights, of which only the ratios matter, or the name of a sample
            annotation that holds them. They apply to the means, the scales and the covariances,
            but not to filters, feature selection or regression. Scores are not weighted.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        InputError
            If the data or a parameter is invalid.
        BudgetError
            If the fit cannot run within `memory`.
        AccuracyError
            If no solver reaches `tol`.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> dr.PCA(2).fit(X).components_.shape
        (2, 5)
        """
        is_weight_array = not isinstance(sample_weight, str | None)
        options = self._parse_options(SAMPLE_WEIGHT if is_weight_array else sample_weight)
        if can_fit_without_copy(X, options):
            return self._fit_iterator(X, options)
        data = self._open_for_fit(X)
        if is_weight_array:
            data = attach_sample_weights(data, sample_weight)
        self._set_fitted_attributes(api.fit(data, options))
        self._incremental_model = None
        self._scores_store = None
        # Keep the input for a later `partial_fit`, unless it is a large in-memory array.
        is_small = data.source.nnz * data.dtype.itemsize <= _MAX_RETAINED_INPUT_BYTES
        self._training_data = data if is_small or not data.source.in_memory else None
        return self

    def partial_fit(self, X: Any, y: None = None, *, freeze: bool = False) -> Self:
        """Update the fit with the rows of `X`, without storing them.

        The result is exact unless ``method="single_pass"``. The components are computed on first
        access. Because no rows are stored, `scores_` and `sample_names_` are not available.

        After `fit`, the first call reads the training data again. It raises an error if that data
        was not retained: after unpickling or `load`, or for an in-memory array above 100 MB.
        After `fit` of an iterator by method "single_pass", it continues from the sketch.

        Parameters
        ----------
        X : matrix-like of shape (n_samples, n_features)
            A batch of rows, in any form that `fit` accepts except genotype files.
        y : None
            Ignored. Present for compatibility with scikit-learn.
        freeze : bool, default=False
            Whether the recipe may estimate its selected features, target sum or clip limits from
            the first batch only. If False, a recipe with such parameters raises `InputError`.

        Returns
        -------
        self : object
            The updated estimator.

        See Also
        --------
        Stream : Incremental fit that also stores the rows.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> model = dr.PCA(2).partial_fit(X[:60]).partial_fit(X[60:])
        >>> np.allclose(model.components_, dr.PCA(2).fit(X).components_)
        True
        """
        is_fitted = hasattr(self, "n_samples_")
        data = self._open_for_transform(X) if is_fitted else self._open_for_fit(X)
        options = self._parse_options()
        options.check_incremental()
        estimator_name = type(self).__name__
        incremental_model = getattr(self, "_incremental_model", None)
        if incremental_model is None and "_result" in vars(self):
            config = self.report_["config"]
            if config.get("sample_weight") or config.get("balance_by"):
                raise InputError(
                    f"{estimator_name}.partial_fit cannot continue a fit with sample weights. "
                    "Call `fit` on all rows."
                )
            incremental_model = resume_from_fit(
                self._result.model, self._training_data, options, freeze, estimator_name
            )
        incremental_model = update_model(incremental_model, data, options, freeze, estimator_name)
        for name in _DEFERRED_ATTRIBUTES:
            self.__dict__.pop(name, None)
        self._incremental_model = incremental_model
        self._training_data = None
        self.n_samples_ = incremental_model.sample_count
        self._record_input_features(
            incremental_model.input_feature_count, incremental_model.input_names
        )
        return self

    def fit_transform(self, X: Any, y: None = None, sample_weight: Any = None) -> Any:
        """Fit the model to `X` and return the scores of the samples that the recipe kept.

        Parameters
        ----------
        X : matrix-like of shape (n_samples, n_features)
            Training data, in any form that `fit` accepts.
        y : None
            Ignored. Present for compatibility with scikit-learn.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            The weight of each sample, as in `fit`.

        Returns
        -------
        scores : array of shape (n_kept_samples, n_components)
            A NumPy array for an in-memory input, and a Dask array for one that is on disk or
            lazy. A DataFrame for a DataFrame, and a DataArray for a DataArray.

        Warns
        -----
        DimredWarning
            If the recipe dropped samples, so that the rows no longer correspond to those of `X`.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> dr.PCA(2).fit_transform(X).shape
        (100, 2)
        """
        result = self.fit(X, sample_weight=sample_weight)._result
        with record_warnings() as messages:
            scores = self._format_scores(X, replace(result, scores=result.scores.copy()))
        result.report["warnings"] = [*result.report["warnings"], *messages]
        return scores

    def transform(
        self,
        X: Any,
        *,
        absent: str = "mean",
        min_overlap: float | None = None,
        correct: bool = True,
        shrinkage_correction: bool = True,
    ) -> Any:
        """Apply the fitted recipe to new samples and project them onto the components.

        Sample filters are applied too, and nothing is refitted. For an input with layers, the layer
        that was used in `fit` is read. Features are matched by name if both sides have names, and
        by position otherwise. Extra features are ignored, and absent ones are reported in a
        warning. A sample with too few calls or observed values gets NaN.

        Parameters
        ----------
        X : matrix-like of shape (n_samples, n_features)
            New data, in any form that `fit` accepts.
        absent : {"mean", "zero"}, default="mean"
            The value of a feature that `X` lacks: its fitted mean, or 0 before the recipe. With
            "mean", a model of genotypes or one with ``missing="em"`` treats it as a missing value.
        min_overlap : float, default=None
            The minimum fraction of the features with loadings, and of the fitted counts, that `X`
            must have. If None, 0.5, or 0 for genotypes.
        correct : bool, default=True
            For genotypes, whether to compute the scores of samples with missing calls by least
            squares and to correct shrinkage. If False, missing calls are imputed as in `fit`,
            and the scores are the preprocessed data multiplied by ``components_.T``.
        shrinkage_correction : bool, default=True
            For genotypes with ``correct=True``, whether to correct the shrinkage of projected
            scores toward the origin.

        Returns
        -------
        scores : array of shape (n_kept_samples, n_components)
            The scores, in the same container type as from `fit_transform`.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> dr.PCA(2).fit(X[:80]).transform(X[80:]).shape
        (20, 2)
        """
        result = self._project(X, absent, min_overlap, correct, shrinkage_correction, eager=False)
        return self._format_scores(X, result)

    def project(
        self,
        X: Any,
        *,
        absent: str = "mean",
        min_overlap: float | None = None,
        correct: bool = True,
        shrinkage_correction: bool = True,
    ) -> Any:
        """Project new samples as `transform` does, and return the scores with their diagnostics.

        Parameters
        ----------
        X : matrix-like of shape (n_samples, n_features)
            New data, in any form that `fit` accepts.
        absent : {"mean", "zero"}, default="mean"
            The value of a feature that `X` lacks, as in `transform`.
        min_overlap : float, default=None
            The minimum fraction of the features that `X` must have, as in `transform`.
        correct : bool, default=True
            For genotypes, whether to correct for missing calls and shrinkage.
        shrinkage_correction : bool, default=True
            For genotypes with ``correct=True``, whether to correct shrinkage.

        Returns
        -------
        dataset : xarray.Dataset
            The result that ``dimred project`` would write, in memory. Its samples have coordinates
            such as `residual_fraction` and `outlier_score`.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> dr.PCA(2).fit(X[:80]).project(X[80:])["outlier_score"].shape
        (20,)
        """
        result = self._project(X, absent, min_overlap, correct, shrinkage_correction, eager=True)
        return to_dataset(result)

    def inverse_transform(self, X: Any) -> Any:
        """Map scores back to the space of the features that the recipe kept.

        Whitening, scaling and centering are inverted. The recipe's other steps are not.

        Parameters
        ----------
        X : array-like, Dask array or DataArray of shape (n_samples, n_components)
            Scores.

        Returns
        -------
        X_original : array of shape (n_samples, n_kept_features)
            A Dask array if `X` is lazy, and a NumPy array otherwise.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> model = dr.PCA(5).fit(X)
        >>> np.allclose(model.inverse_transform(model.scores_), X)
        True
        """
        check_is_fitted(self)
        if is_instance(X, "xarray", "DataArray"):
            X = X.transpose(..., "component", missing_dims="ignore").data
        return self._result.model.inverse_transform(X if hasattr(X, "dask") else np.asarray(X))

    def reconstruction(self) -> Any:
        """Return `inverse_transform` of the fitted samples' scores as a Dask array.

        Returns
        -------
        X_original : dask.array.Array of shape (n_kept_samples, n_kept_features)
            The low-rank approximation. Only the chunks that are used are computed.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> dr.PCA(2).fit(X).reconstruction()[:3].compute().shape
        (3, 5)
        """
        check_is_fitted(self)
        return self.inverse_transform(rechunk_scores(self.scores_, self.components_.shape[1]))

    def reconstruction_error(self, X: Any) -> float:
        """Compute the residual norm of `X` after projection onto the components, in one pass.

        Parameters
        ----------
        X : matrix-like of shape (n_samples, n_features)
            Data, in any form that `fit` accepts.

        Returns
        -------
        error : float
            The Frobenius norm of ``A - A @ components_.T @ components_``, where ``A`` is `X`
            after the recipe.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> model = dr.PCA(2).fit(X)
        >>> residuals = X - model.inverse_transform(model.scores_)
        >>> np.allclose(model.reconstruction_error(X), np.linalg.norm(residuals))
        True
        """
        check_is_fitted(self)
        return api.compute_model_error(
            self._result.model,
            self._open_for_transform(X),
            self._parse_execution_config(),
            type(self).__name__,
        )

    def save(
        self,
        path: LocationLike,
        *,
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Write the model and its scores to a Zarr store that `load` and xarray can open.

        Parameters
        ----------
        path : str or path-like
            Path or URL of the result.
        overwrite : bool, default=False
            Whether to replace an existing result at `path`.
        storage_options : dict, default=None
            Endpoint and credentials for object storage.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> dr.PCA(2).fit(X).save("model.zarr")
        >>> dr.load("model.zarr").scores_.shape
        (100, 2)
        """
        check_is_fitted(self)
        output = parse_location(path, storage_options)
        check_recorded_inputs([output], self.report_)
        api.write_result(self._result, self._parse_execution_config(), output, overwrite)
        if output.resolve() == vars(self).get("_scores_store"):
            # The store behind the lazy scores was replaced, so they are reopened.
            saved = api.read_result(output)
            self._result = replace(
                self._result,
                samples=saved.samples,
                scores=as_dask(saved.scores),
                sample_tables=saved.sample_tables,
            )

    def export_model(
        self,
        path: LocationLike,
        *,
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Write the model without per-sample data, for `load` and ``dimred project``.

        Scores, sample identifiers, sample annotations and input paths are omitted.

        Parameters
        ----------
        path : str or path-like
            Path or URL of the exported model.
        overwrite : bool, default=False
            Whether to replace an existing result at `path`.
        storage_options : dict, default=None
            Endpoint and credentials for object storage.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> dr.PCA(2).fit(X).export_model("model.zarr")
        >>> hasattr(dr.load("model.zarr"), "scores_")
        False
        """
        check_is_fitted(self)
        output = parse_location(path, storage_options)
        write_model(self._result.model, output, overwrite, *self._result.input_paths)

    def to_xarray(self) -> Any:
        """Return the model and its scores as a Dataset.

        Returns
        -------
        dataset : xarray.Dataset
            The same variables and attributes as in a saved result.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> dr.PCA(2).fit(X).to_xarray()["scores"].dims
        ('sample', 'component')
        """
        check_is_fitted(self)
        return to_dataset(self._result)

    def plan(self, X: Any) -> SummaryTable:
        """Describe how `fit` would process `X`, without reading its values.

        Parameters
        ----------
        X : matrix-like of shape (n_samples, n_features)
            Training data, in any form that `fit` accepts.

        Returns
        -------
        plan : dict
            The solver, the number of passes and the memory requirement. It prints as a table.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> dr.PCA(2).plan(X)["Method"].startswith("gram")
        True
        """
        if isinstance(X, Iterator):
            return describe_iterator_plan(self._parse_options())
        return api.describe_plan(self._open_input(X), self._parse_options())

    def describe(self) -> SummaryTable:
        """Summarize the fit, as ``dimred info`` does.

        Returns
        -------
        summary : dict
            The fitted data, the explained variance and the accuracy. It prints as a table.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> "in 2 component" in str(dr.PCA(2).fit(X).describe())
        True
        """
        check_is_fitted(self)
        return describe_result(self._result)

    @property
    def scores_(self) -> Any:
        """Scores of the fitted samples, of shape (n_kept_samples, n_components).

        A NumPy array for an in-memory input, and a Dask array otherwise. Not available after
        `partial_fit`.
        """
        self._check_has_samples()
        return self._result.scores

    @property
    def outlier_score_(self) -> Any:
        """Largest absolute z-score of each fitted sample over the leading components.

        An array of shape (n_kept_samples,), of the same type as `scores_`.
        """
        scorer = OutlierScorer.from_model(self._result.model)
        if scorer is None:
            raise AttributeError("This result was saved without outlier scores. Fit it again.")
        return scorer.score_array(self.scores_)

    @property
    def all_loadings_(self) -> np.ndarray:
        """Loadings of all input features, of shape (n_components, `n_features_in_`).

        They equal `components_` for the fitted features, and are NaN for features that a quality
        filter dropped. Available only with ``all_loadings=True``.
        """
        loadings = self._result.model.input_loadings
        if loadings is None:
            raise AttributeError("all_loadings_ requires a fit with all_loadings=True.")
        return loadings.values

    @property
    def sample_names_(self) -> np.ndarray:
        """Names of the samples that the recipe kept, or their indices if they have no names.

        Not available after `partial_fit`.
        """
        self._check_has_samples()
        samples = self._result.samples
        return samples.read_column(samples.coordinate)

    @property
    def dropped_samples_(self) -> Any:
        """A DataFrame of the samples that filters removed, with the columns sample, step, reason.

        Not available after `partial_fit`.
        """
        self._check_has_samples()
        return convert_to_frame(self._result, DROPPED_SAMPLES)

    @property
    def related_pairs_(self) -> Any:
        """A DataFrame of the pairs above `king_cutoff`, with the columns sample, relative, kinship.

        Not available after `partial_fit`.
        """
        self._check_has_samples()
        return convert_to_frame(self._result, RELATED_PAIRS)

    @property
    def feature_names_(self) -> np.ndarray:
        """Names of the features that the recipe kept, or their indices if they have no names."""
        features = self._result.model.features
        return features.read_column(features.coordinate)

    def __getattr__(self, name: str) -> Any:
        incremental_model = vars(self).get("_incremental_model")
        if name in _DEFERRED_ATTRIBUTES and incremental_model is not None:
            with self._parse_execution_config().limit_blas_threads():
                self._set_fitted_attributes(solve_model(incremental_model, type(self).__name__))
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        # A pickle must not depend on files, which may be deleted before it is loaded.
        state = dict(super().__getstate__())
        if "_result" in state:
            state["_result"] = _load_scores(self._result)
            state["_scores_store"] = None
        if "_training_data" in state:
            state["_training_data"] = None
        return state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing in ("mean", "em")
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "n_samples_" in vars(self)

    def __repr__(self) -> str:
        constructor_call = super().__repr__()
        if "_result" in vars(self):
            shape = "{:,} × {:,}".format(*self.report_["fitted_shape"])
            variance_ratio = self.explained_variance_ratio_.sum()
            status = self.report_["accuracy"]["status"]
            summary = f"fitted on {shape}: {variance_ratio:.1%} of the variance, {status}"
            return f"{constructor_call} <{summary}>"
        if "n_samples_" in vars(self):
            return f"{constructor_call} <fitted on {self.n_samples_:,} samples>"
        return constructor_call

    def _html_repr(self) -> str:
        """Return scikit-learn's diagram and the summary, without triggering a deferred solve."""
        summary = self.describe()._repr_html_() if "_result" in vars(self) else ""
        return estimator_html_repr(self) + summary

    @classmethod
    def _from_result(
        cls,
        result: api.Result,
        incremental_model: IncrementalModel | None,
        scores_store: api.Location | None,
    ) -> Self:
        config = result.report["config"]
        parameters = {name: config[name] for name in _OPTION_NAMES if name in config}
        estimator = cls(random_state=config["seed"], **parameters)
        estimator._incremental_model = incremental_model
        estimator._training_data = None
        estimator._scores_store = scores_store
        estimator._fitted_layer = result.model.layer
        estimator._set_fitted_attributes(result)
        return estimator

    def _project(
        self,
        X: Any,
        absent: str,
        min_overlap: float | None,
        correct: bool,
        shrinkage_correction: bool,
        eager: bool,
    ) -> api.Result:
        check_is_fitted(self)
        estimator_name = type(self).__name__
        overlap = {"absent": absent, "min_overlap": min_overlap}
        return api.project(
            self._result.model,
            self._open_for_transform(X),
            self._parse_execution_config(),
            model_name=estimator_name,
            correct=correct,
            shrinkage_correction=shrinkage_correction,
            overlap=api.OverlapOptions.parse(overlap, estimator_name),
            eager=eager,
        )

    def _fit_iterator(self, blocks: Iterator[Any], options: api.DecompositionOptions) -> Self:
        """Fit `blocks` without keeping their rows. `partial_fit` continues from their sketch."""
        result, self._incremental_model = run_iterator_fit(blocks, options)
        self._set_fitted_attributes(result)
        self._training_data = None
        self._scores_store = None
        self._fitted_sample_dim = None
        self._fitted_layer = result.model.layer
        return self

    def _parse_options(self, sample_weight: str | None = None) -> api.DecompositionOptions:
        parameters = {name: getattr(self, name) for name in _OPTION_NAMES}
        parameters["sample_weight"] = sample_weight
        parameters["task"] = self._task
        parameters["seed"] = api.create_seed(self.random_state)
        parameters["compute"] = self._parse_execution_config()
        return api.DecompositionOptions.parse(parameters, type(self).__name__)

    def _set_fitted_attributes(self, result: api.Result) -> None:
        model = result.model
        self._result = result
        self.components_ = model.components
        self.singular_values_ = model.singular_values
        self.explained_variance_ = model.explained_variance
        self.explained_variance_ratio_ = model.explained_variance_ratio
        self.mean_ = model.mean
        self.scale_ = model.scale
        self.report_ = result.report
        self.n_components_ = len(model.components)
        self.n_significant_components_ = model.significant_count
        self._record_input_features(model.input_feature_count, model.input_names)
        self.n_samples_ = model.sample_count

    def _check_has_samples(self) -> None:
        if not len(self._result.samples):
            raise AttributeError("This model stores no samples. Compute scores with `transform`.")

    def _format_scores(self, X: Any, result: api.Result) -> Any:
        """Return the labeled scores, and warn if their rows differ from those of `X`."""
        input_count = result.report["input_shape"][0]
        dropped_count = input_count - len(result.samples)
        if dropped_count:
            issue_warning(f"The recipe dropped {dropped_count:,} of {input_count:,} samples.")
        return self._label_output(result.scores, X, result.samples)


class PCA(_BaseDecomposition):
    __doc__ = f"""Out-of-core principal component analysis with certified accuracy.

    {SHARED_SECTIONS}

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> X = np.random.default_rng(0).standard_normal((200, 4)) * [10, 5, 1, 1]
    >>> model = dr.PCA(n_components=2).fit(X)
    >>> model.scores_.shape
    (200, 2)
    >>> print(model.explained_variance_ratio_.sum().round(2))
    0.98
    """
    _task = "pca"


class TruncatedSVD(_BaseDecomposition):
    __doc__ = f"""Out-of-core truncated singular value decomposition with certified accuracy.

    Unlike `PCA`, this estimator does not center the data.

    {SHARED_SECTIONS}

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> X = np.diag([3.0, 2.0, 1.0])
    >>> dr.TruncatedSVD(n_components=2).fit(X).singular_values_
    array([3., 2.])
    """
    _task = "svd"


def create_fitted_estimator(
    result: api.Result,
    *,
    incremental_model: IncrementalModel | None = None,
    scores_store: api.Location | None = None,
) -> PCA | TruncatedSVD:
    """Return an estimator with the class, the parameters and the fitted state of `result`."""
    estimator_class = PCA if result.report["config"]["task"] == "pca" else TruncatedSVD
    return estimator_class._from_result(result, incremental_model, scores_store)


def _load_scores(result: api.Result) -> api.Result:
    """Return `result` with its scores and labels in memory, independent of any file."""
    try:
        loaded = result.load_into_memory()
    except InputError as error:  # The model is still usable without its scores.
        issue_warning(f"The pickle omits the scores, which can no longer be computed: {error}")
        return replace(api.Result.from_model(result.model), report=result.report)
    scores = loaded.scores
    if not isinstance(result.scores, np.ndarray):
        # Equal estimators must have equal pickles, because joblib's cache hashes those.
        scores = as_dask(scores, tokenize(scores))
    return replace(loaded, scores=scores, input_paths=result.input_paths)
