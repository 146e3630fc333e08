"""Random projection as a scikit-learn estimator."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .. import api
from ..errors import InputError
from ..jobs.random_projection import RandomProjectionJob, measure_distortion, project_rows
from ..matrix import ExecutionContext
from ..matrix.inputs import check_size, create_matrix
from ..matrix.rows import RowOutput
from ..readers.feature_alignment import create_reference_labels, is_identity_mapping, match_features
from .base import OutOfCoreTransformer

# Estimator parameters that have the same name in `RandomProjectionJob`.
_OPTION_NAMES = ("n_components", "eps", "bound", "method", "density")


class RandomProjection(OutOfCoreTransformer):
    """Single-pass random projection that approximately preserves distances between samples.

    The random matrix is never stored or transferred: each process generates it from the seed.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        Dimension of the output. If "auto", ``jl_dimension(n_samples, eps, bound)``.
    eps : float, default=0.1
        Target distortion: squared distances should change by a factor within 1 ± `eps`.
    bound : {"proven", "short"}, default="proven"
        The Johnson-Lindenstrauss bound for ``n_components="auto"``, as in `jl_dimension`.
    method : {"gaussian", "sign", "sparse"}, default="gaussian"
        Distribution of the entries; "sign" is ±1. "sparse" is the fastest on dense data, but has
        no guarantee for sparse samples: check it with `distortion`.
    density : float, default=None
        Fraction of nonzero entries for ``method="sparse"``. If None, ``1 / sqrt(n_features)``.
    random_state : int, Generator, RandomState or None, default=0
        Seed of the random matrix. If None, each fit draws a new seed.
    sample_dim : str, default=None
        The sample dimension of a DataArray, as in `PCA`.
    memory : str or int, default=None
        Memory budget, as in `PCA`.
    workers : int, default=None
        Number of threads or local processes, as in `PCA`.
    scheduler : str, dict or distributed.Client, default=None
        Dask scheduler, as in `PCA`.
    scratch : str or path-like, default=None
        Directory for temporary data, as in `PCA`.

    Attributes
    ----------
    n_components_ : int
        Dimension of the output.
    n_features_in_ : int
        Number of features in the input.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        Names of the features in the input. Defined only if the input has feature names.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> X = np.random.default_rng(0).standard_normal((20, 1000))
    >>> projection = dr.RandomProjection(eps=0.5).fit(X)
    >>> projection.n_components_ == dr.jl_dimension(20, eps=0.5)
    True
    """

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        eps: float = 0.1,
        bound: str = "proven",
        method: str = "gaussian",
        density: float | None = None,
        random_state: Any = 0,
        sample_dim: str | None = None,
        memory: str | int | None = None,
        workers: int | None = None,
        scheduler: str | None = None,
        scratch: str | os.PathLike[str] | None = None,
    ) -> None:
        self.n_components = n_components
        self.eps = eps
        self.bound = bound
        self.method = method
        self.density = density
        self.random_state = random_state
        self.sample_dim = sample_dim
        self.memory = memory
        self.workers = workers
        self.scheduler = scheduler
        self.scratch = scratch

    def fit(self, X: Any, y: None = None) -> Self:
        """Define the random matrix from the shape and the feature names of `X`.

        The values of an in-memory input are validated. Those of any other input are not read.

        Parameters
        ----------
        X : matrix-like of shape (n_samples, n_features)
            Training data, in any form that `PCA.fit` accepts.
        y : None
            Ignored. Present for compatibility with scikit-learn.

        Returns
        -------
        self : object
            The fitted estimator.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((20, 100))
        >>> dr.RandomProjection(10).fit(X).components_.shape
        (10, 100)
        """
        data = self._open_for_fit(X)
        self._fit(data)
        if data.source.in_memory:
            with api.create_context(data, self._parse_execution_config()) as context:
                context.compute_profile(create_matrix(context, data))
        return self

    def fit_transform(self, X: Any, y: None = None) -> Any:
        """Fit the projection to `X` and apply it, in one pass.

        Parameters
        ----------
        X : matrix-like of shape (n_samples, n_features)
            Training data, in any form that `PCA.fit` accepts.
        y : None
            Ignored. Present for compatibility with scikit-learn.

        Returns
        -------
        X_new : array of shape (n_samples, n_components)
            The projected samples, in the same container type as from `transform`.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((20, 100))
        >>> dr.RandomProjection(10).fit_transform(X).shape
        (20, 10)
        """
        data = self._open_for_fit(X)
        self._fit(data)
        return self._transform(X, data)

    def transform(self, X: Any) -> Any:
        """Multiply `X` by the random matrix.

        Parameters
        ----------
        X : matrix-like of shape (n_samples, n_features)
            Data with all fitted features, in any form that `PCA.fit` accepts. Features are
            matched by name if both sides have names.

        Returns
        -------
        X_new : array of shape (n_samples, n_components)
            A NumPy array for an in-memory input, and a Dask array for one that is on disk or
            lazy. A DataFrame for a DataFrame, and a DataArray for a DataArray.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((20, 100))
        >>> projection = dr.RandomProjection(10).fit(X)
        >>> np.allclose(projection.transform(X), X @ projection.components_.T)
        True
        """
        check_is_fitted(self)
        return self._transform(X, self._open_for_transform(X))

    def distortion(self, X: Any) -> dict[str, Any]:
        """Measure the ratio of projected to original squared distances, in one pass.

        All pairs among up to 100 randomly chosen rows are measured.

        Parameters
        ----------
        X : matrix-like of shape (n_samples, n_features)
            Data, as in `transform`.

        Returns
        -------
        distortion : dict
            ``"pairs"`` is the number of pairs, ``"least"`` and ``"most"`` are the minimum and the
            maximum ratio, and ``"share_outside"`` is the fraction of ratios outside
            1 ± ``"eps"``.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((20, 1000))
        >>> dr.RandomProjection(eps=0.5).fit(X).distortion(X)["pairs"]
        190
        """
        with self._open_projected_rows(X) as (context, rows):
            return measure_distortion(context, rows, self.eps, self._random_matrix.seed)

    @property
    def components_(self) -> Any:
        """Random matrix of shape (n_components, n_features), generated on each access."""
        return self._random_matrix.generate_transpose()

    def __sklearn_is_fitted__(self) -> bool:
        return "_random_matrix" in vars(self)

    def _fit(self, data: api.LabeledMatrix) -> None:
        parameters = {name: getattr(self, name) for name in _OPTION_NAMES}
        parameters["seed"] = api.create_seed(self.random_state)
        job = RandomProjectionJob.parse(parameters, type(self).__name__)
        self._random_matrix = job.create_random_matrix(data)
        self.n_components_ = self._random_matrix.dimension_count
        self._record_input_features(data.shape[1], data.feature_names)

    def _transform(self, X: Any, data: api.LabeledMatrix) -> Any:
        with self._open_projected_rows(data) as (context, rows):
            return self._label_output(rows.compute_detached(context), X, data.samples)

    @contextmanager
    def _open_projected_rows(self, X: Any) -> Iterator[tuple[ExecutionContext, RowOutput]]:
        """Match the features of `X` to the fitted ones, and yield a context and its projection."""
        check_is_fitted(self)
        data = self._open_for_transform(X)
        check_size(data)
        estimator_name = type(self).__name__
        feature_count = self.n_features_in_
        fitted_features = create_reference_labels(
            feature_count, vars(self).get("feature_names_in_")
        )
        feature_indices = match_features(fitted_features, data, estimator_name)
        absent_count = feature_count - np.count_nonzero(feature_indices >= 0)
        if absent_count:
            raise InputError(
                f"{data.name} lacks {absent_count:,} of the features that {estimator_name} was "
                "fitted on."
            )
        is_aligned = is_identity_mapping(feature_indices, feature_count)
        reordered_indices = None if is_aligned else feature_indices
        with api.create_context(data, self._parse_execution_config()) as context:
            yield context, project_rows(context, data, self._random_matrix, reordered_indices)
