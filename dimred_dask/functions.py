"""Matrix factorizations and products as functions."""

from typing import Any, ClassVar, Self

import numpy as np

from . import api
from .decomposition.components import normalize_signs
from .decomposition.reconstruction import rechunk_scores
from .errors import InputError
from .jobs.gram import GramJob
from .jobs.iterator_fit import can_fit_without_copy, run_iterator_fit
from .jobs.qr import QrJob
from .jobs.similarity import SimilarityJob

_ORTHONORMALITY_TOLERANCE = 1e-4  # Accepts a Vt that was rounded to float32.


class _SvdOptions(api.DecompositionOptions):
    """Options of `svd`, which factors the matrix without any default preprocessing."""

    needs_variance: ClassVar[bool] = False  # A constant matrix has a valid SVD.

    def resolve_defaults(self, data: api.LabeledMatrix) -> Self:
        """Return a copy whose recipe only imputes missing genotype calls."""
        is_genotype_input = data.source.encoding is not None
        return self.model_copy(
            update={"recipe": api.Recipe().add_genotype_steps(is_genotype_input)}
        )


def svd(
    X: Any,
    k: float | None = None,
    method: str | dict[str, Any] = "auto",
    *,
    tol: float = 1e-3,
    random_state: Any = 0,
    **compute: Any,
) -> tuple[Any, np.ndarray, np.ndarray]:
    """Compute the `k` leading singular triplets of `X`, without centering.

    Parameters
    ----------
    X : matrix-like of shape (m, n)
        A path, a list of paths, an array, a table, an AnnData, the result of `open`, or an
        iterator of row blocks.
    k : int or float, default=None
        Number of singular triplets, or a fraction of the variance, as `n_components` in `PCA`.
    method : str or dict, default="auto"
        The solver, as in `PCA`.
    tol : float, default=1e-3
        Relative error to which each triplet is certified.
    random_state : int, Generator, RandomState or None, default=0
        Seed of the iterative and randomized solvers.
    **compute : dict
        The execution options `memory`, `workers`, `scheduler` and `scratch`, as in `PCA`.

    Returns
    -------
    U : array of shape (m, k)
        Left singular vectors, as orthonormal columns. A NumPy array for an in-memory input, and a
        Dask array for one that is on disk or lazy.
    s : ndarray of shape (k,)
        Singular values, in descending order.
    Vt : ndarray of shape (k, n)
        Right singular vectors, as orthonormal rows.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> U, s, Vt = dr.svd(np.diag([3.0, 2.0, 1.0]), k=2)
    >>> s
    array([3., 2.])
    """
    parameters = {
        "task": "svd",
        "n_components": k,
        "method": method,
        "tol": tol,
        "compute": compute,
        "seed": api.create_seed(random_state),
    }
    options = _SvdOptions.parse(parameters, "svd")
    if can_fit_without_copy(X, options):
        result, _ = run_iterator_fit(X, options)
    else:
        result = api.fit(api.open_data(X, options.compute), options)
    scores = result.scores
    s = result.model.singular_values
    Vt = result.model.components
    is_approximate = result.model.status == "approximate"
    if not is_approximate and result.model.solver_name in ("gram", "krylov") and s[-1] > 0:
        return scores / s.astype(scores.dtype), s, Vt
    # X·V/σ loses orthogonality as σ decreases, and is not orthogonal at all if V is approximate.
    # Householder reflectors give an orthonormal U at any condition number.
    factors = qr(scores, mode="factors", **compute)
    if not is_approximate:
        return factors.apply_q(), s, Vt
    left_rotation, s, right_rotation = np.linalg.svd(factors.R)
    Vt, signs = normalize_signs(right_rotation @ Vt, s == 0, options.seed, orthonormalize=False)
    return factors.apply_q(left_rotation * signs), s, Vt


def qr(
    X: Any,
    method: str = "tsqr",
    mode: str = "reduced",
    *,
    tile_size: int | None = None,
    **compute: Any,
) -> Any:
    """Compute the QR factorization of `X` by Householder reflections in float64, in one pass.

    Parameters
    ----------
    X : matrix-like of shape (m, n)
        A path, a list of paths, an array, a table, an AnnData, or the result of `open`.
    method : {"tsqr", "block"}, default="tsqr"
        "tsqr" is for tall matrices. "block" splits a matrix of any shape into square tiles.
    mode : {"reduced", "r", "factors"}, default="reduced"
        Whether to return ``(Q, R)``, only `R`, or `factors`.
    tile_size : int, default=None
        Side length of the tiles. If None, it is derived from the shape and the memory budget.
    **compute : dict
        The execution options `memory`, `workers`, `scheduler` and `scratch`, as in `PCA`.

    Returns
    -------
    Q : array of shape (m, min(m, n))
        Orthonormal columns, also if `X` is rank-deficient; float32 for float32 input. A NumPy
        array for an in-memory input, and a Dask array for one that is on disk or lazy. Returned
        if ``mode="reduced"``.
    R : array of shape (min(m, n), n)
        Upper triangular, with a non-negative diagonal. Returned unless ``mode="factors"``.
    factors : object
        The factorization with Q in implicit form. It has the attributes ``R`` and ``schedule``,
        and the methods ``apply_q(C)`` and ``apply_qt(C)``. Returned if ``mode="factors"``.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> X = np.random.default_rng(0).standard_normal((100, 5))
    >>> Q, R = dr.qr(X)
    >>> np.allclose(Q @ R, X)
    True
    """
    parameters = {"method": method, "mode": mode, "tile_size": tile_size, "compute": compute}
    return _run_job(X, QrJob.parse(parameters, "qr"), return_report=False)


def gram(
    X: Any,
    gamma: float | None = None,
    *,
    threshold: float | None = None,
    tolerance: float | None = None,
    random_state: Any = 0,
    return_report: bool = False,
    **compute: Any,
) -> Any:
    """Compute the Gram matrix ``X.T @ X`` in float64.

    With `gamma`, `threshold` or `tolerance`, the result is an unbiased estimate from a sample of
    the products (DIMSUM, Zadeh and Carlsson 2013). Its guarantees hold for non-negative data, and
    it need not be positive semi-definite.

    Parameters
    ----------
    X : matrix-like of shape (m, n)
        A path, a list of paths, an array, a table, an AnnData, or the result of `open`.
    gamma : float, default=None
        Oversampling parameter. The error is proportional to ``1 / sqrt(gamma)``.
    threshold : float, default=None
        Sets ``gamma = 10 * log(n) / threshold``, so that cosine similarities above `threshold`
        are estimated accurately.
    tolerance : float, default=None
        Sets ``gamma = n / tolerance**2``, so that the error in the 2-norm is at most about this
        fraction of the squared 2-norm of `X`.
    random_state : int, Generator, RandomState or None, default=0
        Seed of the sampling.
    return_report : bool, default=False
        Whether to also return `report`.
    **compute : dict
        The execution options `memory`, `workers`, `scheduler` and `scratch`, as in `PCA`.

    Returns
    -------
    gram_matrix : ndarray of shape (n, n)
        The Gram matrix or its estimate.
    report : dict
        Description of the run. After sampling, ``report["sampling"]["products_saved"]`` is the
        fraction of products that was skipped. Returned if `return_report` is True.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> dr.gram(np.array([[1.0, 2.0], [3.0, 4.0]]))
    array([[10., 14.],
           [14., 20.]])
    """
    parameters = {
        "gamma": gamma,
        "threshold": threshold,
        "tolerance": tolerance,
        "compute": compute,
        "seed": api.create_seed(random_state),
    }
    return _run_job(X, GramJob.parse(parameters, "gram"), return_report)


def column_similarities(
    X: Any,
    threshold: float | None = None,
    *,
    gamma: float | None = None,
    method: str = "auto",
    random_state: Any = 0,
    return_report: bool = False,
    **compute: Any,
) -> Any:
    """Compute the cosine similarities between the columns of `X`.

    Parameters
    ----------
    X : matrix-like of shape (m, n)
        A path, a list of paths, an array, a table, an AnnData, or the result of `open`.
    threshold : float, default=None
        Minimum absolute similarity to return. If None, all pairs are returned.
    gamma : float, default=None
        Oversampling parameter, as in `gram`. Without `threshold`, the sampled estimates are
        returned.
    method : {"auto", "exact", "sampled"}, default="auto"
        With a `threshold`, "auto" samples to find candidate columns and then computes their
        similarities exactly; it misses at most about 1% of the pairs at the threshold, and fewer
        above it. "exact" does not sample. "sampled" returns the estimates.
    random_state : int, Generator, RandomState or None, default=0
        Seed of the sampling.
    return_report : bool, default=False
        Whether to also return `report`.
    **compute : dict
        The execution options `memory`, `workers`, `scheduler` and `scratch`, as in `PCA`.

    Returns
    -------
    similarities : scipy.sparse.csr_array of shape (n, n)
        The similarities of the pairs ``i < j``. An all-zero column has no entries.
    report : dict
        Description of the run, as in `gram`. Returned if `return_report` is True.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> X = np.array([[3.0, 1.0, 0.0], [4.0, 0.0, 1.0]])
    >>> dr.column_similarities(X, threshold=0.7, method="exact").toarray()
    array([[0. , 0. , 0.8],
           [0. , 0. , 0. ],
           [0. , 0. , 0. ]])
    """
    parameters = {
        "threshold": threshold,
        "gamma": gamma,
        "method": method,
        "compute": compute,
        "seed": api.create_seed(random_state),
    }
    return _run_job(X, SimilarityJob.parse(parameters, "column_similarities"), return_report)


def reconstruct(U: Any, s: Any, Vt: Any) -> Any:
    """Return the product ``U @ diag(s) @ Vt`` as a Dask array.

    Parameters
    ----------
    U : array-like or Dask array of shape (m, k)
        Left singular vectors.
    s : array-like of shape (k,)
        Singular values.
    Vt : array-like of shape (k, n)
        Right singular vectors.

    Returns
    -------
    X : dask.array.Array of shape (m, n)
        The rank-k matrix. Only the chunks that are used are computed.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> X = np.outer([1.0, 2.0, 3.0], [1.0, 10.0])
    >>> np.allclose(dr.reconstruct(*dr.svd(X, k=1)).compute(), X)
    True
    """
    return rechunk_scores(U, np.shape(Vt)[1]) @ (np.asarray(s)[:, None] * np.asarray(Vt))


def reconstruction_error(X: Any, Vt: Any, **compute: Any) -> float:
    """Compute the Frobenius norm of ``X - X @ Vt.T @ Vt``, in one pass.

    Parameters
    ----------
    X : matrix-like of shape (m, n)
        A path, a list of paths, an array, a table, an AnnData, or the result of `open`.
    Vt : array-like of shape (k, n)
        Orthonormal rows, such as those from `svd`.
    **compute : dict
        The execution options `memory`, `workers`, `scheduler` and `scratch`, as in `PCA`.

    Returns
    -------
    error : float
        The norm of the residual.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> X = np.diag([3.0, 2.0, 1.0])
    >>> U, s, Vt = dr.svd(X, k=2)
    >>> round(dr.reconstruction_error(X, Vt), 6)
    1.0
    """
    execution_config = api.ExecutionConfig.parse(compute, "reconstruction_error")
    Vt = np.asarray(Vt, np.float64)
    data = api.open_data(X, execution_config)
    if (
        Vt.ndim != 2
        or Vt.shape[1] != data.shape[1]
        or not np.allclose(Vt @ Vt.T, np.eye(len(Vt)), atol=_ORTHONORMALITY_TOLERANCE)
    ):
        raise InputError(
            f"Vt must have orthonormal rows of length {data.shape[1]}, as returned by svd. Its "
            f"shape is {Vt.shape}."
        )
    return api.compute_subspace_error(data, Vt, execution_config)


def _run_job(X: Any, job: api.MatrixJob, return_report: bool) -> Any:
    job_output = api.run_matrix_job(api.open_data(X, job.compute), job)
    return (job_output.value, job_output.report) if return_report else job_output.value
