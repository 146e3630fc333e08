"""Times warm calls on in-memory arrays against scanpy and the fastest exact scikit-learn solver."""

import sys
import time
import warnings
from functools import partial

import anndata
import numpy as np
import scanpy as sc
import scipy.sparse as sp
from sklearn.decomposition import PCA

import dimred_dask as dr

from .metrics import format_max_relative_error
from .tables import print_header, print_row

SHAPES = [
    (1_000, 100),
    (1_000, 500),
    (1_000, 2_000),
    (3_000, 1_000),
    (3_000, 2_000),
    (10_000, 100),
    (10_000, 500),
    (10_000, 2_000),
    (100_000, 100),
    (100_000, 500),
    (100_000, 2_000),
]
MATRIX_TYPES = ("float32", "float64", "sparse")
_SIGNAL_RANK = 60
_MIN_CALL_COUNT = 3
_MAX_CALL_COUNT = 16
_TARGET_SECONDS = 1
# A call is not repeated if it exceeds both `_MAX_SLOWDOWN * best_seconds` and `_SLOW_SECONDS`.
_MAX_SLOWDOWN = 3
_SLOW_SECONDS = 0.5


def generate_matrix(row_count, column_count, matrix_type):
    """Return a low-rank matrix plus noise, of one of `MATRIX_TYPES`."""
    rng = np.random.default_rng(0)
    decay = np.arange(1, _SIGNAL_RANK + 1, dtype="f4") ** 0.7
    factors = rng.standard_normal((row_count, _SIGNAL_RANK), np.float32) / decay
    values = factors @ rng.standard_normal((_SIGNAL_RANK, column_count), np.float32)
    values += rng.standard_normal(values.shape, np.float32)
    if matrix_type == "sparse":  # The density is about 10%.
        return sp.csr_matrix(np.maximum(values - 2.4, 0))
    return values.astype(matrix_type, copy=False)


def run_estimator(model, X):
    model.fit_transform(X)
    return model.explained_variance_


def run_anndata_pca(pca_function, component_count, X):
    adata = anndata.AnnData(X)
    pca_function(adata, component_count)
    return adata.uns["pca"]["variance"]


def measure_median_time(function, X, best_seconds=np.inf):
    """Return the median time of repeated calls, excluding the first one, and the last result."""
    durations = []
    while len(durations) < _MIN_CALL_COUNT or (
        sum(durations[1:]) < _TARGET_SECONDS and len(durations) < _MAX_CALL_COUNT
    ):
        start_time = time.perf_counter()
        result = function(X)
        durations.append(time.perf_counter() - start_time)
        if durations[-1] > max(_MAX_SLOWDOWN * best_seconds, _SLOW_SECONDS):
            return durations[-1], result
    return np.median(durations[1:]), result


def time_fastest_sklearn_solver(X, component_count):
    """Return the time and the name of the fastest exact solver."""
    solvers = ["covariance_eigh", "arpack"]
    if not sp.issparse(X) and X.shape[0] <= 1000:
        solvers.append("full")
    fastest = (np.inf, "")
    for solver in solvers:
        model = PCA(component_count, svd_solver=solver)
        seconds, _ = measure_median_time(partial(run_estimator, model), X, best_seconds=fastest[0])
        fastest = min(fastest, (seconds, solver))
    return fastest


def run_case(shape, matrix_type, component_count):
    X = generate_matrix(*shape, matrix_type)
    sklearn_seconds, sklearn_solver = time_fastest_sklearn_solver(X, component_count)
    reference = PCA(component_count, svd_solver="covariance_eigh").fit(X.astype("f8"))
    estimator_seconds, variances = measure_median_time(
        partial(run_estimator, dr.PCA(component_count)), X
    )
    function_seconds, _ = measure_median_time(partial(run_anndata_pca, dr.pca, component_count), X)
    scanpy_seconds, _ = measure_median_time(
        partial(run_anndata_pca, sc.pp.pca, component_count), X, best_seconds=function_seconds
    )
    print_row(
        f"{shape[0]:,} × {shape[1]:,}",
        matrix_type,
        component_count,
        f"{1e3 * sklearn_seconds:,.0f} ({sklearn_solver})",
        f"{1e3 * estimator_seconds:,.0f}",
        f"{1e3 * scanpy_seconds:,.0f}",
        f"{1e3 * function_seconds:,.0f}",
        format_max_relative_error(variances, reference.explained_variance_),
    )


def main():
    warnings.simplefilter("ignore")
    print_header("Shape", "Values", "k", "scikit-learn, ms", "`PCA`", "scanpy", "`pca`", "Error")
    for component_count in map(int, sys.argv[1:] or [50]):
        for shape in SHAPES:
            for matrix_type in MATRIX_TYPES:
                run_case(shape, matrix_type, component_count)


if __name__ == "__main__":
    main()
