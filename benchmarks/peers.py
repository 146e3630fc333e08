"""Runs other tools as their documentation recommends, from the stored input to the scores.

The last two parameters of each `run_*` function are those of `Contender.run`: the input and a
scratch directory. Imports are local, so that they do not add to the peak memory of other tools.
"""

import math
import os
import subprocess
import sys

import numpy as np

COMPONENT_COUNT = 50
SINGLE_PASS_COMPONENT_COUNT = 20
PROJECTION_DIMENSION = 1000
BATCH_COUNT = 100


def get_counts_store(path):
    """Return the Zarr store of generated counts, of which `path` is a copy in any format."""
    return path.with_name(f"counts-{path.stem.rpartition('-')[2]}.zarr")


def run_r_script(*arguments):
    """Run `Rscript`, and return the variances and then the seconds that it prints."""
    completed = subprocess.run(["Rscript", *arguments], check=True, capture_output=True)
    *variances, seconds = map(float, completed.stdout.split())
    return {"seconds": seconds, "result": variances}


def read_anndata_lazily(source):
    """Return the Zarr store `source` as a Dask-backed AnnData. An AnnData is returned as is."""
    import anndata
    import zarr

    if isinstance(source, anndata.AnnData):
        return source
    root = zarr.open_group(source, mode="r")
    obs, var = (anndata.io.read_elem(root[name]) for name in ("obs", "var"))
    is_csc = root["X"].attrs["encoding-type"] == "csc_matrix"
    X = anndata.experimental.read_elem_lazy(root["X"], (-1, 500) if is_csc else (10_000, -1))
    return anndata.AnnData(X, obs, var)


def read_anndata(source):
    """Read the Zarr store `source` into memory. An AnnData is returned as is."""
    import anndata

    return source if isinstance(source, anndata.AnnData) else anndata.read_zarr(source)


def read_matrix(path):
    """Read a Zarr array, or the X of an AnnData store, into memory."""
    import anndata
    import zarr

    if (path / "X").exists():
        return anndata.read_zarr(path).X
    return zarr.open_array(path, mode="r")[:]


def read_fortran_matrix(path):
    return np.asfortranarray(read_matrix(path))


def read_sorted_log_counts(path):
    """Return the log-normalized counts of an .h5ad file, sorted by cell type."""
    import anndata
    import scipy.sparse as sp

    adata = anndata.read_h5ad(path)
    X = sp.csr_array(adata.X[np.argsort(adata.obs.celltype.to_numpy(), kind="stable")])
    return (X * (1e4 / X.sum(1))[:, None]).tocsr().log1p()


def annotate_variable_genes(source):
    """Return the log-normalized, Dask-backed AnnData, with `var.highly_variable`."""
    import scanpy as sc

    adata = read_anndata_lazily(source)
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, flavor="seurat")
    return adata


def compute_scaled_pca(adata):
    """Scale the highly variable genes, compute the scores, and return the explained variances."""
    import scanpy as sc

    adata = adata[:, adata.var.highly_variable].copy()
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, n_comps=COMPONENT_COUNT, svd_solver="covariance_eigh")
    np.asarray(adata.obsm["X_pca"])
    return adata.uns["pca"]["variance"]


def run_scanpy_on_dask(source, _scratch):
    return compute_scaled_pca(annotate_variable_genes(source))


def select_brisc_genes(path):
    """Read the .h5ad file at `path`, and annotate its variable genes by Seurat's method."""
    import brisc

    return brisc.SingleCell(str(path)).skip_qc().hvg()


def run_brisc(path, _scratch):
    """Run brisc, which has neither scanpy's default gene selection nor clipping."""
    cells = select_brisc_genes(path).normalize(method="logCP10k", inplace=True)
    return cells.pca(num_PCs=COMPONENT_COUNT).obsm["pca"].var(0, np.float64, ddof=1)


def run_crest(path, _scratch):
    import crest

    cells = crest.read_h5ad(path)
    crest.pp.normalize_total(cells, target_sum=1e4)
    crest.pp.log1p(cells)
    crest.pp.highly_variable_genes(cells, n_top_genes=2000, flavor="seurat")
    crest.pp.scale(cells, max_value=10)
    crest.tl.pca(cells, n_comps=COMPONENT_COUNT)
    return cells.uns["pca"]["variance"]


def run_sklearn_pca(path, _scratch):
    import zarr
    from sklearn.decomposition import PCA

    model = PCA(COMPONENT_COUNT)
    model.fit_transform(zarr.open_array(path, mode="r")[:])
    return model.explained_variance_


def run_sklearn_pca_process(path, _scratch):
    """Call `run_sklearn_pca` in a new process, so that the time includes the imports."""
    script = f"import sys, {__name__} as peers; print(*peers.run_sklearn_pca(sys.argv[1], None))"
    return list(map(float, subprocess.check_output([sys.executable, "-c", script, path]).split()))


def run_arpack_svd(path, _scratch):
    import anndata
    from sklearn.decomposition import TruncatedSVD

    model = TruncatedSVD(COMPONENT_COUNT, algorithm="arpack", random_state=0)
    model.fit_transform(anndata.read_zarr(path).X)
    return model.singular_values_**2


def run_dask_tsqr(path, _scratch):
    import dask.array

    return dask.array.linalg.tsqr(dask.array.from_zarr(path))[1].compute()


def run_geqrf(matrix, _scratch):
    from scipy.linalg import lapack

    workspace_size = int(lapack.dgeqrf_lwork(*matrix.shape)[0])
    return lapack.dgeqrf(matrix, lwork=workspace_size, overwrite_a=True)[0]


def run_cosine_similarity(path, _scratch):
    from sklearn.preprocessing import normalize

    unit_columns = normalize(read_matrix(path), axis=0).tocsr()
    return unit_columns.T @ unit_columns


def run_random_projection(matrix, _scratch):
    from sklearn.random_projection import GaussianRandomProjection

    return GaussianRandomProjection(PROJECTION_DIMENSION, random_state=0).fit_transform(matrix)


def fit_in_batches(model, array):
    """Call `partial_fit` on `BATCH_COUNT` batches of rows, and return the explained variances."""
    batch_size = array.shape[0] // BATCH_COUNT
    for start in range(0, array.shape[0], batch_size):
        model.partial_fit(array[start : start + batch_size])
    return model.explained_variance_


def run_partial_fit(array, _scratch):
    from sklearn.decomposition import IncrementalPCA

    return fit_in_batches(IncrementalPCA(COMPONENT_COUNT), array)


def run_incremental_pca(matrix, _scratch):
    from sklearn.decomposition import IncrementalPCA

    model = IncrementalPCA(SINGLE_PASS_COMPONENT_COUNT, batch_size=math.ceil(matrix.shape[0] / 8))
    return model.fit(matrix).components_


def count_lines(path):
    return path.read_bytes().count(b"\n")


def _run_plink(path, scratch, *arguments):
    file_arguments = "--bfile", path.with_suffix(""), "--out", scratch / "out"
    command = ["plink2", *file_arguments, "--nonfounders", *arguments]
    subprocess.run(command, check=True, capture_output=True)


def _read_explained_variances(eigenvalue_file, path):
    """Rescale the eigenvalues of the relationship matrix of `path` to explained variances."""
    variant_count = count_lines(path.with_suffix(".bim"))
    sample_count = count_lines(path.with_suffix(".fam"))
    return np.loadtxt(eigenvalue_file) * variant_count / (sample_count - 1)


def run_plink_pca(component_count, mode, path, scratch):
    _run_plink(path, scratch, "--pca", str(component_count), mode)
    return _read_explained_variances(scratch / "out.eigenval", path)


def run_pcaone(component_count, path, scratch):
    """Run PCAone's default method in core. Its default of 12 threads ignores the core count."""
    file_arguments = "--bfile", path.with_suffix(""), "--out", scratch / "out"
    options = "--pc", str(component_count), "--threads", str(os.process_cpu_count())
    subprocess.run(["PCAone", *file_arguments, *options], check=True, capture_output=True)
    return _read_explained_variances(scratch / "out.eigvals", path)


def run_plink_ld_pruning(path, scratch):
    _run_plink(path, scratch, "--indep-pairwise", "200kb", "0.2")
    return [count_lines(scratch / "out.prune.in")]
