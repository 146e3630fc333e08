"""A drop-in replacement for `scanpy.pp.pca`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from . import api
from .anndata_keys import OutputKeys, resolve_input, resolve_mask, resolve_output
from .decomposition.model import FITTED
from .decomposition.sample_weights import SAMPLE_WEIGHT, attach_sample_weights
from .errors import InputError, format_suggestion
from .matrix.transforms import find_kept_features
from .preprocessing.regression import find_covariate_types
from .preprocessing.selection import FeatureType, SelectFeatures
from .preprocessing.variable_features import VariableFeatures
from .readers.inputs import is_instance
from .readers.tenx import FEATURE_TYPES
from .results.exports.h5ad import INGEST_GUARD, is_plain_projection
from .step_flags import STEP_FLAGS
from .storage.labels import as_frame

_HIGHLY_VARIABLE = "highly_variable"
_SCANPY_DEFAULT_COMPONENTS = 50
# The default of `mask_var`. It is a string so that it is readable in the signature.
_DEFAULT_MASK: Any = "<highly_variable, if present>"
# scanpy's solver options do not affect the result. `method` replaces them.
_IGNORED_SCANPY_OPTIONS = ("svd_solver", "chunked", "chunk_size")

_RecipeLike = str | list[Any] | dict[str, Any] | None


class PcaResult(NamedTuple):
    """The scores and the loadings, which `pca` returns with ``out=True`` as scanpy does."""

    embedding: np.ndarray
    loadings: np.ndarray


def pca(
    data: Any,
    n_comps: float | str | None = None,
    *,
    recipe: _RecipeLike = None,
    use: Any = None,
    out: Any = False,
    layer: str | None = None,
    obsm: str | None = None,
    zero_center: bool | None = True,
    mask_var: Any = _DEFAULT_MASK,
    use_highly_variable: bool | None = None,
    key_added: str | None = None,
    dtype: Any = "float32",
    copy: bool = False,
    return_info: bool = False,
    return_model: bool = False,
    random_state: Any = 0,
    **settings: Any,
) -> Any:
    """Compute the PCA of an AnnData, with the arguments and output keys of ``scanpy.pp.pca``.

    The results are written to ``obsm["X_pca"]``, ``varm["PCs"]`` and ``uns["pca"]``, and the
    warnings of the fit to ``uns["pca"]["warnings"]``. A repeated call replaces everything that
    the previous one wrote under the same key. The data matrices are never modified.

    Parameters
    ----------
    data : AnnData or matrix-like of shape (n_obs, n_vars)
        An AnnData, which may be in memory, backed or lazy; or any other input of `PCA.fit`.
    n_comps : int, float or "auto", default=None
        Number of components, a fraction of the variance, or "auto" for those above the noise. If
        None, 50, or one less than the smaller dimension if that is less.
    recipe : str, list or dict, default=None
        Preprocessing as in `PCA`, such as "scanpy" for raw counts. The genes that it selects are
        marked in ``var["pca_features"]``. If it filters cells, the fitted ones are marked in
        ``obs["pca_samples"]``, and the others have NaN scores.
    use : accessor or str, default=None
        The matrix to use instead of ``X``, such as ``A.layers["log"]`` or "obsm.protein". It is
        scanpy's newer form of `layer` and `obsm`.
    out : accessor, str, dict or bool, default=False
        scanpy's newer form of `key_added`: an entry of ``obsm``, such as "obsm.mine", or a dict
        with the entries "embedding" and "loadings". If True, those two arrays are returned and
        nothing is written.
    layer : str, default=None
        The layer to use instead of ``X``.
    obsm : str, default=None
        The entry of ``obsm`` to use instead of ``X``. The loadings are then written to
        ``uns["pca"]["components"]``.
    zero_center : bool or None, default=True
        If False, compute the truncated SVD.
    mask_var : str, accessor, array-like of bool or None, optional
        The genes to use, as a column of ``var`` or a boolean mask. None selects all genes.
        If omitted, ``var["highly_variable"]`` is used if it exists and the recipe does not select
        genes.
    use_highly_variable : bool, default=None
        scanpy's older form of `mask_var`: True means "highly_variable", and False means None.
    key_added : str, default=None
        A key to use instead of all of "X_pca", "PCs" and "pca".
    dtype : data-type, default="float32"
        Data type of the scores.
    copy : bool, default=False
        Whether to write the results to a copy of the AnnData and return it.
    return_info : bool, default=False
        For an input other than an AnnData, whether to return more than the scores.
    return_model : bool, default=False
        Whether to also return the fitted estimator, whose `transform` projects new samples.
    random_state : int, Generator, RandomState or None, default=0
        Seed of the iterative and randomized solvers.
    **settings : dict
        Step flags, such as `min_genes`, `max_mito`, `batch_key`, `n_top_genes`, `regress_out` or
        `keep`, and `project_rest`, as on the command line. Parameters of `PCA` and of its `fit`,
        such as `method`, `memory`, `balance_by` or `sample_weight`. scanpy's `mask` and `rng` are
        synonyms of `mask_var` and `random_state`. Its `svd_solver`, `chunked` and `chunk_size` are
        accepted and ignored.

    Returns
    -------
    result : None, AnnData, ndarray, estimator or tuple
        For an AnnData, None, or the copy if `copy` is True. For any other input, the scores of
        shape (n_obs, n_comps), or ``(scores, components, variance_ratio, variance)`` if
        `return_info` is True. With `return_model`, the estimator follows these values in a tuple,
        or replaces None.

    Examples
    --------
    >>> import anndata
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> adata = anndata.AnnData(np.random.default_rng(0).standard_normal((100, 20)))
    >>> dr.pca(adata, n_comps=3)
    >>> adata.obsm["X_pca"].shape, adata.varm["PCs"].shape
    ((100, 3), (20, 3))
    >>> model = dr.pca(adata, n_comps=3, keep=np.arange(100) < 80, return_model=True)
    >>> model.n_samples_, int(adata.obs["pca_samples"].sum())
    (80, 80)
    """
    mask_var = settings.pop("mask", mask_var)
    if use_highly_variable is not None:
        mask_var = _HIGHLY_VARIABLE if use_highly_variable else None
    random_state = settings.pop("rng", random_state)
    sample_weight = settings.get("sample_weight")
    is_weight_array = not isinstance(sample_weight, str | None)
    if is_weight_array:
        settings["sample_weight"] = SAMPLE_WEIGHT
    options = _parse_options(n_comps, recipe, zero_center, random_state, settings)

    is_anndata = is_instance(data, "anndata", "AnnData")
    if not is_anndata and out is not False:
        raise InputError(f"out requires an AnnData, not a {type(data).__name__}.")
    if copy and out is True:
        raise InputError("copy=True has no effect with out=True, which writes nothing. Omit one.")
    keys = resolve_output(out, key_added)
    layer, obsm = resolve_input(use, layer, obsm)
    matrix = api.open_data(_get_obsm(data, obsm) if obsm else data, options.compute, layer=layer)
    if is_anndata:
        _check_feature_count(data, matrix, layer)
        mask_var = resolve_mask(data, mask_var)
    if is_weight_array:
        matrix = attach_sample_weights(matrix, sample_weight)

    steps = options.recipe.steps
    selects_features = any(isinstance(step, VariableFeatures | SelectFeatures) for step in steps)
    if mask_var is _DEFAULT_MASK:
        has_default_mask = _HIGHLY_VARIABLE in matrix.features.annotations
        mask_var = _HIGHLY_VARIABLE if has_default_mask and not selects_features else None
    if mask_var is not None:
        mask = _read_mask(matrix, mask_var)
        matrix, options = _add_mask_step(matrix, options, mask)
        # `mask_var` is written to `uns`, which cannot store a Series.
        if not isinstance(mask_var, str):
            mask_var = mask.copy()
    if recipe is None or mask_var is not None:
        options = _keep_all_feature_types(matrix, options)  # As scanpy does.
    result = api.fit(matrix, options, eager=True)

    component_count = len(result.model.components)
    min_dimension = min(result.model.sample_count, len(result.model.features))
    if n_comps is None and min_dimension <= _SCANPY_DEFAULT_COMPONENTS:
        component_count = min(component_count, max(min_dimension - 1, 1))
    if return_model and component_count < len(result.model.components):
        # The estimator must have as many components as the stored scores.
        options = options.model_copy(update={"n_components": component_count})
        result = api.fit(matrix, options, eager=True)
    fit = _Fit(result, options, component_count, layer, obsm, mask_var, selects_features)

    values: tuple[Any, ...] = ()
    if not is_anndata:
        values = (np.array(result.scores[:, :component_count], dtype, order="C"),)
        if return_info:
            model = result.model
            arrays = model.components, model.explained_variance_ratio, model.explained_variance
            values += tuple(array[:component_count] for array in arrays)
    elif keys is None:
        values = (PcaResult(fit.expand_scores(dtype), fit.expand_loadings()),)
    elif copy:
        values = (data.to_memory(copy=True) if data.isbacked else data.copy(),)
        _write_output(values[0], keys, fit, dtype)
    else:
        _write_output(data, keys, fit, dtype)
    if return_model:
        from .estimators.decomposition import create_fitted_estimator  # Imports scikit-learn.

        compute = {name: settings[name] for name in settings.keys() & dict(options.compute).keys()}
        values += (create_fitted_estimator(result).set_params(**compute),)
    return values if len(values) > 1 else next(iter(values), None)


@dataclass(frozen=True)
class _Fit:
    """A result, with the arguments of `pca` that are stored beside it."""

    result: api.Result
    options: api.DecompositionOptions
    component_count: int  # The number of leading components to store.
    layer: str | None
    obsm: str | None
    mask_var: str | np.ndarray | None
    selects_features: bool  # Whether the recipe does, as opposed to `mask_var`.

    @property
    def feature_mask(self) -> np.ndarray:
        model = self.result.model
        indices = find_kept_features(model.transforms, model.input_feature_count)
        return np.isin(np.arange(model.input_feature_count), indices)

    @property
    def fitted_sample_mask(self) -> np.ndarray:
        samples = self.result.samples
        if self.options.project_rest:
            return np.asarray(samples.annotations[FITTED][:])
        return np.ones(samples.size, bool) if samples.mask is None else samples.mask.copy()

    def expand_scores(self, dtype: Any) -> np.ndarray:
        """Return a row of scores for each input sample, with NaN for those that were dropped."""
        samples = self.result.samples
        kept_scores = self.result.scores[:, : self.component_count]
        if samples.mask is None:
            return np.array(kept_scores, dtype, order="C")
        scores = np.full((samples.size, self.component_count), np.nan, dtype)
        scores[samples.mask] = kept_scores
        return scores

    def expand_loadings(self) -> np.ndarray:
        """Return a row of loadings for each input feature, with 0 for those that were dropped."""
        model = self.result.model
        loadings = np.zeros((model.input_feature_count, self.component_count))
        loadings[self.feature_mask] = model.components[: self.component_count].T
        return loadings


def _write_output(adata: Any, keys: OutputKeys, fit: _Fit, dtype: Any) -> None:
    """Store `fit` in `adata` under `keys`, replacing the output of an earlier call."""
    model = fit.result.model
    mask_var = fit.mask_var
    feature_column = f"{keys.uns}_features"
    # Assigned first, because this converts an AnnData view to a copy.
    adata.obsm[keys.obsm] = fit.expand_scores(dtype)
    is_mask_column = isinstance(mask_var, str) and mask_var == feature_column
    _remove_previous_output(adata, keys, keep_feature_column=is_mask_column)
    if any(step.filters_samples for step in fit.options.recipe.steps):
        adata.obs[f"{keys.uns}_samples"] = fit.fitted_sample_mask

    params = {"zero_center": fit.options.centers, "mask_var": mask_var}
    params |= {name: value for name, value in [("layer", fit.layer), ("obsm", fit.obsm)] if value}
    params |= {"recipe": str(fit.options.recipe), "method": model.solver_name}
    covariate_types = find_covariate_types(model.transforms)
    if covariate_types:  # Stored as pairs, because a key of `uns` cannot contain a slash.
        params["covariate_types"] = np.array(list(covariate_types.items()), object)
    output = {
        "params": params,
        "variance": model.explained_variance[: fit.component_count],
        "variance_ratio": model.explained_variance_ratio[: fit.component_count],
        "n_significant_components": min(model.significant_count or 0, fit.component_count),
        "warnings": np.array(fit.result.report["warnings"], object),
    }
    if fit.obsm:
        output["components"] = fit.expand_loadings()
        adata.varm.pop(keys.varm, None)
    elif keys.varm:
        adata.varm[keys.varm] = fit.expand_loadings()
        if model.input_loadings is not None:
            all_loadings = model.input_loadings.values[: fit.component_count]
            adata.varm[f"{keys.varm}_all"] = all_loadings.T.copy()
    if fit.selects_features and not fit.obsm:
        params["mask_var"] = feature_column
        adata.var[feature_column] = fit.feature_mask
    if fit.obsm or fit.layer not in (None, "X") or not is_plain_projection(model):
        # scanpy.tl.ingest would multiply X by the loadings and return wrong scores. Make it fail.
        params["feature_mask"] = params["mask_var"]
        params["mask_var"] = INGEST_GUARD
    else:
        params["use_highly_variable"] = isinstance(mask_var, str) and mask_var == _HIGHLY_VARIABLE
    adata.uns[keys.uns] = output


def _parse_options(
    n_comps: float | str | None,
    recipe: _RecipeLike,
    zero_center: bool | None,
    random_state: Any,
    settings: Mapping[str, Any],
) -> api.DecompositionOptions:
    parameters = {
        name: value for name, value in settings.items() if name not in _IGNORED_SCANPY_OPTIONS
    }
    flags = {name: parameters.pop(name) for name in STEP_FLAGS if name in parameters}
    known_names = [*api.DecompositionOptions.model_fields, *api.ExecutionConfig.model_fields]
    for name in sorted(parameters.keys() - known_names):
        suggestion = format_suggestion(name, [*known_names, *STEP_FLAGS])
        raise InputError(f"pca: unknown key '{name}'. {suggestion}")
    parameters |= {
        "task": "svd" if zero_center is False else "pca",
        "n_components": n_comps,
        "recipe": {"name": recipe, **flags} if flags else recipe,
        "seed": api.create_seed(random_state),
    }
    return api.DecompositionOptions.parse(api.ExecutionConfig.nest_keywords(parameters), "pca")


def _get_obsm(adata: Any, key: str) -> Any:
    obsm = getattr(adata, "obsm", {})
    if key not in obsm:
        raise InputError(f"obsm='{key}' is not a key of adata.obsm. {format_suggestion(key, obsm)}")
    return obsm[key]


def _check_feature_count(adata: Any, matrix: api.LabeledMatrix, layer: str | None) -> None:
    """Raise `InputError` if the loadings would not align with `adata.var`."""
    if layer == "raw" and matrix.shape[1] != adata.n_vars:
        raise InputError(
            f"layer='raw' has {matrix.shape[1]:,} genes, but the AnnData has {adata.n_vars:,}. "
            "Pass adata.raw.to_adata() instead."
        )


def _read_mask(matrix: api.LabeledMatrix, mask_var: Any) -> np.ndarray:
    """Return `mask_var`, a column name or an array, as a validated boolean mask."""
    values = mask_var
    if isinstance(mask_var, str):
        annotations = matrix.features.annotations
        if mask_var not in annotations:
            raise InputError(
                f"mask_var='{mask_var}' is not a column of var. "
                + format_suggestion(mask_var, annotations)
            )
        values = annotations[mask_var][:]
    mask = np.asarray(values)
    if mask.dtype.kind == "f" and np.isin(mask, (0, 1)).all():
        mask = mask == 1  # A nullable boolean column is read as floats.
    if mask.dtype != bool or mask.shape != matrix.shape[1:] or not mask.any():
        raise InputError(
            f"mask_var must be a boolean mask of length {matrix.shape[1]:,} with at least one "
            f"True. It has dtype {mask.dtype} and shape {mask.shape}."
        )
    return mask


def _add_mask_step(
    matrix: api.LabeledMatrix, options: api.DecompositionOptions, mask: np.ndarray
) -> tuple[api.LabeledMatrix, api.DecompositionOptions]:
    """Express `mask` as a `select_features` step, so that the matrix is never copied."""
    if options.recipe.has_step(SelectFeatures):
        raise InputError(
            "mask_var and the recipe step select_features both select genes. Use only one."
        )
    features = matrix.features.make_unique()
    selected_names = features.read_column(features.coordinate)[mask].tolist()
    recipe = options.recipe.with_step(SelectFeatures.name, keep=selected_names)
    return replace(matrix, features=features), options.model_copy(update={"recipe": recipe})


def _keep_all_feature_types(
    matrix: api.LabeledMatrix, options: api.DecompositionOptions
) -> api.DecompositionOptions:
    """Disable the default restriction to gene expression, unless the recipe sets a type."""
    if FEATURE_TYPES not in matrix.features.annotations or options.recipe.has_step(FeatureType):
        return options
    recipe = options.recipe.with_step(FeatureType.name, keep="all")
    return options.model_copy(update={"recipe": recipe})


def _remove_previous_output(adata: Any, keys: OutputKeys, keep_feature_column: bool) -> None:
    """Delete the entries of `uns`, `varm`, `obs` and `var` that belong to the replaced scores."""
    previous_keys = [(keys.obsm, keys.obsm)]
    if keys.obsm == OutputKeys.obsm:  # The default keys also write to obsm["X_pca"].
        previous_keys.append(("PCs", "pca"))
    for varm_key, uns_key in previous_keys:
        previous_output = adata.uns.get(uns_key)
        if not isinstance(previous_output, Mapping) or "variance_ratio" not in previous_output:
            continue
        del adata.uns[uns_key]
        adata.varm.pop(varm_key, None)
        adata.varm.pop(f"{varm_key}_all", None)
        if f"{uns_key}_samples" in adata.obs.columns:
            del adata.obs[f"{uns_key}_samples"]
        feature_column = f"{uns_key}_features"
        if feature_column in adata.var.columns and not keep_feature_column:
            adata.var = as_frame(adata.var).drop(columns=feature_column)
