"""Times unusual shapes and chunkings against scikit-learn, with the gram and krylov solvers."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
import scipy.sparse as sp
import zarr
from sklearn.decomposition import PCA

import dimred_dask as dr

from .arguments import parse_case_arguments
from .dimred_runners import run_decoding
from .in_memory import generate_matrix
from .metrics import format_max_relative_error
from .peers import read_matrix
from .tables import print_header, print_row

_MIN_CALL_COUNT = 2
_MAX_CALL_COUNT = 5
_TARGET_SECONDS = 2  # Calls are repeated until their total time reaches this.
_SLOW_SECONDS = 6  # A call that takes longer is not repeated.
_MAX_GRAM_SIZE = 10_000  # A larger Gram matrix takes minutes in both libraries.
_COLUMN_TITLES = (
    "Case",
    "Shape",
    "k",
    "Decoding",
    "scikit-learn",
    "`auto`",
    "The other method",
    "Difference",
    "Speed-up",
)


class Case(NamedTuple):
    shape: tuple[int, int]
    component_count: int
    write: Callable  # Called with the shape and the path.


def write_dense(dtype, chunks, shape, path):
    zarr.create_array(path, data=generate_matrix(*shape, dtype), chunks=chunks)


def write_sparse(density, sparse_format, shape, path):
    """Write counts with skewed feature frequencies and groups of similar samples."""
    rng = np.random.default_rng(0)
    row_count, column_count = shape
    entry_count = int(density * row_count * column_count)
    rows = rng.integers(row_count, size=entry_count)
    columns = (column_count * rng.random(entry_count) ** 3).astype(int)
    is_group_specific = rng.random(entry_count) < 0.3
    groups = np.sqrt(rows[is_group_specific] % 4000).astype(int)
    columns[is_group_specific] = (columns[is_group_specific] + 37 * groups) % column_count
    X = sp.coo_matrix((np.ones(entry_count, "f4"), (rows, columns)), shape)
    adata = anndata.AnnData(X.asformat(sparse_format))
    if path.suffix == ".h5ad":
        adata.write_h5ad(path, compression="gzip")
    else:
        adata.write_zarr(path)


CASES = {
    "tiny": Case((200, 50), 10, partial(write_dense, "float64", (200, 50))),
    "wide": Case((500, 200_000), 20, partial(write_dense, "float32", (500, 4000))),
    "wide, in rows": Case((500, 200_000), 20, partial(write_dense, "float32", (10, 200_000))),
    "nearly square": Case((8_000, 7_000), 50, partial(write_dense, "float32", (1000, 1000))),
    "float64": Case((200_000, 500), 50, partial(write_dense, "float64", (5000, 500))),
    "k = 2": Case((50_000, 3_000), 2, partial(write_dense, "float32", (2000, 3000))),
    "k = 200": Case((50_000, 3_000), 200, partial(write_dense, "float32", (2000, 3000))),
    "small chunks": Case((100_000, 1_000), 50, partial(write_dense, "float32", (333, 77))),
    "chunks of columns": Case((100_000, 1_000), 50, partial(write_dense, "float32", (100_000, 10))),
    "very sparse": Case((200_000, 50_000), 50, partial(write_sparse, 0.0005, "csr")),
    "sparse, k = 2": Case((100_000, 5_000), 2, partial(write_sparse, 0.05, "csr")),
    "sparse, k = 200": Case((100_000, 5_000), 200, partial(write_sparse, 0.05, "csr")),
    "sparse, wide": Case((2_000, 200_000), 50, partial(write_sparse, 0.03, "csr")),
    "CSC": Case((100_000, 3_000), 50, partial(write_sparse, 0.05, "csc")),
    "gzip .h5ad": Case((100_000, 3_000), 50, partial(write_sparse, 0.05, "csr")),
}


def run_fit(model, load, path):
    """Fit `model` on `load(path)`, compute the scores, and return the model."""
    np.asarray(model.fit_transform(load(path)))
    return model


def read_into_memory(path):
    return anndata.read_h5ad(path).X if path.suffix == ".h5ad" else read_matrix(path)


def measure_min_time(function, *arguments):
    """Return the minimum time of repeated calls, and the last result."""
    durations = []
    while len(durations) < _MAX_CALL_COUNT and (
        len(durations) < _MIN_CALL_COUNT or sum(durations) < _TARGET_SECONDS
    ):
        start_time = time.perf_counter()
        result = function(*arguments)
        durations.append(time.perf_counter() - start_time)
        if durations[-1] > _SLOW_SECONDS:
            break
    return min(durations), result


def prepare_file(case_name, directory):
    """Return the path of the input of a case in `directory`, writing it if it is missing."""
    file_name = case_name.replace(" ", "")
    path = directory / (file_name if file_name.endswith(".h5ad") else f"{file_name}.zarr")
    if not path.exists():
        case = CASES[case_name]
        case.write(case.shape, path)
    return path


def run_case(case_name, directory):
    shape, component_count, _ = CASES[case_name]
    path = prepare_file(case_name, directory)
    peer_solvers = []
    if component_count < 200:
        peer_solvers.append("arpack")
    if shape[1] <= 5_000:
        peer_solvers.append("covariance_eigh")
    peer_runs = {
        solver: measure_min_time(
            run_fit, PCA(component_count, svd_solver=solver), read_into_memory, path
        )
        for solver in peer_solvers
    }
    peer_solver = min(peer_runs, key=lambda solver: peer_runs[solver][0])
    peer_seconds, peer_model = peer_runs[peer_solver]

    seconds, model = measure_min_time(run_fit, dr.PCA(component_count, memory="2GB"), Path, path)
    method = model.report_["method"]
    other_method_time = "not run"
    if min(shape) <= _MAX_GRAM_SIZE:
        other_method = "krylov" if method == "gram" else "gram"
        other_model = dr.PCA(component_count, method=other_method, memory="2GB")
        other_method_time = f"{measure_min_time(run_fit, other_model, Path, path)[0]:.2f}"
    decoding_seconds, _ = measure_min_time(run_decoding, path, None)
    print_row(
        case_name,
        f"{shape[0]:,} × {shape[1]:,}",
        component_count,
        f"{decoding_seconds:.2f}",
        f"{peer_seconds:.2f} ({peer_solver})",
        f"{seconds:.2f} ({method})",
        other_method_time,
        format_max_relative_error(model.explained_variance_, peer_model.explained_variance_),
        f"{peer_seconds / seconds:.1f}×",
    )


def main():
    with parse_case_arguments("benchmarks.shapes", __doc__, CASES) as (case_names, directory):
        print_header(*_COLUMN_TITLES)
        for case_name in case_names:
            run_case(case_name, directory)


if __name__ == "__main__":
    main()
