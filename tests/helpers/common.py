"""Test inputs, assertions, and reference implementations that are independent of the package."""

import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import anndata
import dask
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose

DIMRED_EXECUTABLE = str(Path(sys.executable).with_name("dimred"))
# The methods whose error is certified to be within `tol`.
CERTIFIED_METHODS = ["auto", "gram", "tsqr", "block_qr", "krylov"]
FIXED_SINGLE_PASS = {"name": "single_pass", "test_matrix": "fixed"}
ALL_METHODS = [*CERTIFIED_METHODS, "randomized", "single_pass", FIXED_SINGLE_PASS, "sampled_gram"]


def override_block_size(value_count):
    """Return a context manager in which readers produce blocks of about `value_count` values."""
    return dask.config.set({"dimred.block-values": value_count})


def run_cli_subprocess(*arguments, cwd=None):
    """Run the `dimred` executable in a subprocess and capture its output."""
    command = [DIMRED_EXECUTABLE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=300)


def to_dense_float64(matrix):
    """Return `matrix` as a dense float64 array."""
    return np.asarray(matrix.toarray() if sp.issparse(matrix) else matrix, np.float64)


def make_matrix_with_spectrum(rng, row_count, column_count, singular_values):
    """Return a random matrix with zero column means and the given `singular_values`."""
    rank = len(singular_values)
    left_vectors = rng.standard_normal((row_count, rank))
    left_vectors = np.linalg.qr(left_vectors - left_vectors.mean(0)).Q
    right_vectors = np.linalg.qr(rng.standard_normal((column_count, rank))).Q
    return left_vectors * singular_values @ right_vectors.T


def make_low_rank_matrix(rng, row_count=300, column_count=40, density=1.0):
    """Return a low-rank signal plus noise and column offsets, sparsified to `density`."""
    rank = min(row_count - 1, column_count, 8)
    signal = make_matrix_with_spectrum(
        rng, row_count, column_count, np.sqrt(row_count * column_count) * 0.7 ** np.arange(rank)
    )
    values = (
        signal
        + 0.1 * rng.standard_normal((row_count, column_count))
        + rng.uniform(0, 3, column_count)
    )
    return values * (rng.random((row_count, column_count)) < density)


def simulate_counts(rng, cell_count=400, gene_count=300):
    """Return float32 Poisson counts, cells × genes, for four cell types of varying depth."""
    rates = rng.lognormal(-1.5, 1.5, gene_count) * np.exp(rng.normal(0, 0.8, (4, gene_count)))
    depths = rng.lognormal(0, 0.4, (cell_count, 1))
    return rng.poisson(rates[rng.integers(4, size=cell_count)] * depths).astype(np.float32)


def make_anndata(matrix, **anndata_options):
    """Wrap `matrix` in an AnnData with names "cell0", "gene0", ... and an alternating `batch`."""
    cell_count, gene_count = matrix.shape
    obs = pd.DataFrame(index=pd.Index([f"cell{i}" for i in range(cell_count)], dtype=object))
    var = pd.DataFrame(index=pd.Index([f"gene{j}" for j in range(gene_count)], dtype=object))
    batch_names = pd.Index(["a", "b"], dtype=object)
    obs["batch"] = pd.Categorical.from_codes(np.arange(cell_count) % 2, batch_names)
    return anndata.AnnData(matrix, obs, var, **anndata_options)


def write_adata(adata, path, **options):
    """Write `adata` as HDF5 if `path` ends in .h5ad and as Zarr otherwise, and return `path`."""
    write_store = adata.write_h5ad if path.suffix == ".h5ad" else adata.write_zarr
    with warnings.catch_warnings(), anndata.settings.override(allow_write_nullable_strings=True):
        warnings.simplefilter("ignore")
        write_store(path, **options)
    return path


def write_raw_sparse_store(
    path, shape, indptr, indices, data, chunk_length=50, encoding="csr", **options
):
    """Write an AnnData store whose sparse `X` has exactly these arrays, without validating them."""
    write_adata(make_anndata(sp.csr_matrix(shape, dtype="f4")), path)
    arrays = {
        "indptr": np.asarray(indptr),
        "indices": np.asarray(indices),
        "data": np.asarray(data),
    }
    attributes = {
        "encoding-type": f"{encoding}_matrix",
        "encoding-version": "0.1.0",
        "shape": shape,
    }
    if path.suffix == ".h5ad":
        with h5py.File(path, "r+") as file:
            del file["X"]
            file.create_group("X").attrs.update(attributes)
            for name, values in arrays.items():
                file["X"].create_dataset(name, data=values, **options)
        return path
    root = zarr.open_group(path, mode="r+", use_consolidated=False)
    group = root.create_group("X", overwrite=True, attributes=attributes)
    for name, values in arrays.items():
        group.create_array(name, data=values, chunks=(chunk_length,), **options)
    return path


def compute_reference_pca(matrix, k, center=True):
    """Compute `k` components with NumPy in float64: PCA if `center`, else truncated SVD."""
    values = to_dense_float64(matrix)
    decomposed = values - values.mean(0) if center else values
    # Both forms take half the time of the direct SVD of `decomposed`, and are as accurate.
    if decomposed.shape[0] >= decomposed.shape[1]:
        _, singular_values, right_vectors = np.linalg.svd(np.linalg.qr(decomposed, mode="r"))
    else:
        right_columns, singular_values, _ = np.linalg.svd(decomposed.T, full_matrices=False)
        right_vectors = right_columns.T
    right_vectors = right_vectors[:k]
    largest_loadings = right_vectors[np.arange(k), np.abs(right_vectors).argmax(1)]
    components = right_vectors * np.sign(largest_loadings)[:, None]
    scores = decomposed @ components.T
    variances = scores.var(0, ddof=1)
    return SimpleNamespace(
        singular_values_=singular_values[:k],
        components_=components,
        scores_=scores,
        explained_variance_=variances,
        explained_variance_ratio_=variances / values.var(0, ddof=1).sum(),
    )


def assert_models_close(model, expected, rtol=1e-9, vector_tolerance=None):
    """Assert that the fitted attributes of `model` match those of `expected`.

    `rtol` applies to singular values and variances. `vector_tolerance` applies to components
    and scores, relative to their largest absolute entry.
    """
    for name in "singular_values_", "explained_variance_", "explained_variance_ratio_":
        assert_allclose(getattr(model, name), getattr(expected, name), rtol, err_msg=name)
    for name in "components_", "scores_":
        expected_values = np.asarray(getattr(expected, name))
        atol = (vector_tolerance or max(100 * rtol, 1e-6)) * np.abs(expected_values).max()
        assert_allclose(np.asarray(getattr(model, name)), expected_values, 0, atol, err_msg=name)


def compute_scanpy_pca(adata, k, n_top=2000):
    """Return a copy of `adata` after the scanpy calls that `recipe="scanpy"` reproduces."""
    import scanpy as sc

    adata = adata.copy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
        sc.pp.highly_variable_genes(adata, n_top_genes=n_top, flavor="seurat")
        adata = adata[:, adata.var.highly_variable].copy()
        sc.pp.scale(adata, max_value=10)
        sc.pp.pca(adata, n_comps=k)
    return adata


def apply_frozen_scanpy_recipe(matrix, fitted_row_count, genes):
    """Apply the scanpy recipe as an incremental fit with frozen preprocessing does.

    The selected `genes` are fixed. Clip limits come from the first `fitted_row_count` rows,
    and scale factors from all rows.
    """
    values = to_dense_float64(matrix)
    log_normalized = np.log1p(values[:, genes] * 1e4 / values.sum(1, keepdims=True))
    mean = log_normalized[:fitted_row_count].mean(0)
    std = log_normalized[:fitted_row_count].std(0, ddof=1)
    return log_normalized.clip(mean - 10 * std, mean + 10 * std) / log_normalized.std(0, ddof=1)


def allow_warning(pattern):
    """Mark a test whose input incidentally causes a `DimredWarning` that matches `pattern`."""
    return pytest.mark.filterwarnings(f"ignore:.*{pattern}:dimred_dask.DimredWarning")


allow_approximation = allow_warning("(randomized|single_pass|sampled_gram) certifies only")
allow_raw_counts = allow_warning("look like raw counts")
allow_dominant_samples = allow_warning("of its variance on sample")
