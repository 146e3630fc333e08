"""Other tools' equivalents of the transcriptomics recipes and readers, and input generation."""

import gzip
import shutil

import numpy as np

import dimred_dask as dr
from dimred_dask import examples

from .dimred_runners import MEMORY_BUDGET
from .peers import (
    COMPONENT_COUNT,
    compute_scaled_pca,
    get_counts_store,
    read_anndata,
    read_anndata_lazily,
    run_r_script,
)

BULK_COMPONENT_COUNT = 10
_DESEQ2_SCRIPT = """
suppressMessages(library(DESeq2))
start <- Sys.time()
values <- vst(as.matrix(read.csv(commandArgs(TRUE)[1], row.names = 1)))
top <- order(rowVars(values), decreasing = TRUE)[1:500]
cat(prcomp(t(values[top, ]))$sdev[1:10]^2, as.numeric(Sys.time() - start, units = "secs"))
"""


def run_deseq2(path, _scratch):
    """Return the variances and a time that excludes starting R and loading DESeq2."""
    return run_r_script("-e", _DESEQ2_SCRIPT, path)


def run_pandas_expression(path, _scratch):
    import pandas as pd
    from sklearn.decomposition import PCA

    values = np.log2(pd.read_csv(path, index_col=0).to_numpy().T + 1.0)
    top_genes = np.argsort(-values.var(0))[:500]
    model = PCA(BULK_COMPONENT_COUNT, svd_solver="full")
    return model.fit(values[:, top_genes]).explained_variance_


def run_scanpy_seurat(source, _scratch):
    """Approximate Seurat on Dask. Unlike Seurat, scanpy clips on both sides and centers again."""
    import scanpy as sc

    adata = read_anndata_lazily(source)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, flavor="seurat_v3")
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return compute_scaled_pca(adata)


def run_scanpy_pearson(source, _scratch):
    """Run in memory, because scanpy's Pearson residuals do not support Dask."""
    import scanpy as sc

    adata = read_anndata(source)
    pca_options = {"svd_solver": "covariance_eigh"}
    sc.experimental.pp.recipe_pearson_residuals(adata, n_top_genes=2000, kwargs_pca=pca_options)
    return adata.uns["pca"]["variance"]


def run_sklearn_lsi(source, _scratch):
    from sklearn.decomposition import TruncatedSVD
    from sklearn.preprocessing import normalize

    X = read_anndata(source).X
    idf = X.shape[0] / np.maximum(np.asarray(X.sum(0)).ravel(), 1)
    X = normalize(X, "l1", copy=False)
    X.data = np.log1p(X.data * (1e4 * idf).astype(X.dtype)[X.indices])
    model = TruncatedSVD(COMPONENT_COUNT, algorithm="arpack", random_state=0)
    model.fit_transform(X)
    return model.explained_variance_


def _read_generated_counts(path, row_count, column_count):
    """Return the counts to write to `path`, generating their store if it is missing."""
    store_path = get_counts_store(path)
    if not store_path.exists():
        examples.write_counts(store_path, row_count, column_count)
    return read_anndata(store_path)


def write_uncompressed_counts(path, row_count, column_count):
    _write_h5ad(path, _read_generated_counts(path, row_count, column_count))


def write_converted_counts(path, row_count, column_count):
    """Write generated counts in the format that the suffix of `path` selects."""
    import scipy.sparse as sp

    adata = _read_generated_counts(path, row_count, column_count)
    X = adata.X.astype(np.int32)
    match path.suffix:
        case ".10x":
            _write_10x_directory(path, X, adata.obs_names, adata.var_names)
        case ".h5":
            _write_10x_h5(path, X, adata.obs_names, adata.var_names)
        case ".loom":
            _write_loom(path, X, adata.obs_names, adata.var_names)
        case ".npz":
            sp.save_npz(path, X)
        case ".npy":
            np.save(path, X.toarray())
        case ".zip":
            shutil.make_archive(path.with_suffix(""), "zip", get_counts_store(path))
        case _:
            _write_h5ad(path, adata, compression="gzip")


def _write_h5ad(path, adata, compression=None):
    import anndata

    # crest-sc cannot read nullable string arrays.
    with anndata.settings.override(allow_write_nullable_strings=False):
        adata.write_h5ad(path, compression=compression)


def _write_10x_directory(path, X, cell_names, gene_names):
    import scipy.io

    path.mkdir()
    with gzip.open(path / "matrix.mtx.gz", "wb", 1) as file:
        scipy.io.mmwrite(file, X.T)
    feature_lines = gene_names + "\t" + gene_names + "\tGene Expression"
    for name, lines in ("barcodes", cell_names), ("features", feature_lines):
        (path / f"{name}.tsv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))


def _write_10x_h5(path, X, cell_names, gene_names):
    arrays = {
        "matrix/data": X.data,
        "matrix/indices": X.indices.astype(int),
        "matrix/indptr": X.indptr,
        "matrix/shape": X.shape[::-1],
        "matrix/barcodes": np.array(cell_names, "S"),
        "matrix/features/id": np.array(gene_names, "S"),
        "matrix/features/name": np.array(gene_names, "S"),
        "matrix/features/genome": np.full(len(gene_names), b"synthetic"),
        "matrix/features/feature_type": np.full(len(gene_names), b"Gene Expression"),
    }
    _write_hdf5(path, arrays)


def _write_loom(path, X, cell_names, gene_names):
    arrays = {
        "matrix": X.T.toarray(),
        "row_attrs/Gene": np.array(gene_names, "S"),
        "col_attrs/CellID": np.array(cell_names, "S"),
    }
    _write_hdf5(path, arrays)


def _write_hdf5(path, arrays):
    import h5py

    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            chunks = (64, 64) if np.ndim(values) == 2 else (min(len(values), 80_000),)
            file.create_dataset(
                key, data=values, chunks=chunks, compression="gzip", compression_opts=2
            )


def read_with_peer(path):
    """Read the samples × features matrix at `path` with the usual library for its format."""
    import anndata
    import h5py
    import pandas as pd
    import scanpy as sc
    import scipy.sparse as sp
    import zarr

    readers = {
        ".10x": lambda: sc.io.read_10x_mtx(path).X,
        ".h5": lambda: sc.io.read_10x_h5(path).X,
        ".h5ad": lambda: anndata.read_h5ad(path).X,
        ".loom": lambda: h5py.File(path)["matrix"][:].T,
        ".zip": lambda: anndata.read_zarr(zarr.storage.ZipStore(path)).X,
        ".zarr": lambda: anndata.read_zarr(path).X,
        ".npz": lambda: sp.load_npz(path),
        ".npy": lambda: np.load(path),
        ".csv": lambda: pd.read_csv(path, index_col=0).to_numpy().T,
    }
    return readers[path.suffix]()


def run_dimred_reader(path, _scratch):
    """Return the column sums plus 1, from one pass of dimred-dask."""
    from dimred_dask import api
    from dimred_dask.matrix.inputs import create_matrix

    data = dr.open(path, samples="columns" if path.suffix == ".csv" else None)
    execution_config = api.ExecutionConfig.parse({"memory": MEMORY_BUDGET})
    with api.create_context(data, execution_config) as context:
        moments = context.compute_moments(create_matrix(context, data))
    return 1 + moments.mean * moments.count
