"""Writes a synthetic count matrix in each single-cell and array format, with its usual library."""

import shutil
import zipfile

import anndata
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp
import zarr
from isal import igzip

SPARSE_GENE_COUNT = 20_000
DENSE_GENE_COUNT = 2_000
_DETECTED_GENE_COUNT = 850  # As in the 2,700 PBMCs of 10x Genomics.
_BATCH_CELL_COUNT = 900
_FIRST_TOKEN = 3
_MARKER_ENTRY = 1, -2.0  # The token and the value that start each list of Tahoe-100M.


def simulate_cells(cell_count, is_dense):
    """Return an AnnData of float32 counts: all genes as CSR, or the most expressed as an array."""
    rng = np.random.default_rng(0)
    rates = np.sort(rng.lognormal(0, 2, SPARSE_GENE_COUNT))[::-1]
    rates *= 2 * _DETECTED_GENE_COUNT / rates.sum()
    rates = rates[:DENSE_GENE_COUNT] if is_dense else rng.permutation(rates)
    batch = rng.poisson(rates, (_BATCH_CELL_COUNT, len(rates))).astype(np.float32)
    rows = rng.integers(_BATCH_CELL_COUNT, size=cell_count)
    matrix = batch[rows] if is_dense else sp.csr_matrix(batch)[rows]
    obs = pd.DataFrame(index=[f"cell{index}" for index in range(cell_count)])
    var = pd.DataFrame(index=[f"gene{index}" for index in range(len(rates))])
    return anndata.AnnData(matrix, obs, var)


def write_h5ad(adata, path, compression=None):
    if compression == "zstd":
        compression = hdf5plugin.FILTERS["zstd"]
    adata.write_h5ad(path, compression=compression)


def write_anndata_zarr(adata, path):
    adata.write_zarr(path)


def write_zipped_zarr(adata, path):
    store = path.with_suffix(".unzipped")
    adata.write_zarr(store)
    with zipfile.ZipFile(path, "w") as archive:
        for file in filter(lambda file: file.is_file(), store.rglob("*")):
            archive.write(file, file.relative_to(store))
    shutil.rmtree(store)


def write_h5mu(adata, path):
    import mudata

    protein = anndata.AnnData(adata.X[:, :100].toarray(), adata.obs)
    mudata.MuData({"rna": adata, "protein": protein}).write_h5mu(path)


def write_cell_ranger_h5(adata, path):
    arrays = {
        "data": adata.X.data.astype(np.int32),
        "indices": adata.X.indices.astype(np.int64),
        "indptr": adata.X.indptr.astype(np.int64),
        "barcodes": np.array(adata.obs_names, "S"),
        "features/id": np.array(adata.var_names, "S"),
        "features/name": np.array(adata.var_names, "S"),
        "features/genome": np.full(adata.n_vars, b"GRCh38"),
        "features/feature_type": np.full(adata.n_vars, b"Gene Expression"),
    }
    with h5py.File(path, "w") as file:
        file["matrix/shape"] = adata.shape[::-1]
        for key, values in arrays.items():
            chunks = (min(len(values), 80_000),)
            file.create_dataset(
                f"matrix/{key}", data=values, chunks=chunks, compression=1, shuffle=True
            )


def _write_lines(path, lines):
    with (igzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(f"{line}\n" for line in lines)


def write_cell_ranger_directory(adata, path):
    path.mkdir()
    with igzip.open(path / "matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, adata.X.T.astype(np.int32))
    _write_lines(path / "barcodes.tsv.gz", adata.obs_names)
    features = (f"id-{name}\t{name}\tGene Expression" for name in adata.var_names)
    _write_lines(path / "features.tsv.gz", features)


def write_kb_directory(adata, path):
    path.mkdir()
    scipy.io.mmwrite(path / "cells_x_genes.mtx", adata.X)
    _write_lines(path / "cells_x_genes.barcodes.txt", adata.obs_names)
    _write_lines(path / "cells_x_genes.genes.txt", adata.var_names)


def write_loom(adata, path):
    import loompy

    genes, cells = {"Gene": np.array(adata.var_names)}, {"CellID": np.array(adata.obs_names)}
    loompy.create(str(path), adata.X.T, genes, cells)


def write_wide_parquet(adata, path):
    adata.to_df().to_parquet(path)


def write_list_parquet(adata, path):
    """Write the columns and the gene table of Tahoe-100M, in row groups of 1,000 cells."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    matrix = adata.X
    offsets = matrix.indptr + np.arange(len(matrix.indptr))
    entries = matrix.indices.astype(np.int64) + _FIRST_TOKEN, matrix.data
    genes, values = (
        pa.LargeListArray.from_arrays(offsets, np.insert(items, matrix.indptr[:-1], marker))
        for items, marker in zip(entries, _MARKER_ENTRY, strict=True)
    )
    columns = {"genes": genes, "expressions": values, "BARCODE_SUB_LIB_ID": list(adata.obs_names)}
    pq.write_table(pa.table(columns), path, row_group_size=1000)
    tokens = np.arange(adata.n_vars) + _FIRST_TOKEN
    gene_table = pa.table({"token_id": tokens, "gene_symbol": list(adata.var_names)})
    pq.write_table(gene_table, path.with_name("gene_metadata.parquet"))


def write_npy(adata, path):
    np.save(path, adata.X)


def write_npz(adata, path):
    sp.save_npz(path, adata.X)


def write_zarr_array(adata, path):
    zarr.create_array(path, data=adata.X, chunks=(500, adata.n_vars))


def write_rectilinear_zarr(adata, path):
    cuts = np.random.default_rng(0).choice(adata.n_obs, adata.n_obs // 500, replace=False)
    row_counts = np.diff(np.union1d(cuts, [0, adata.n_obs])).tolist()
    zarr.create_array(path, data=adata.X, chunks=[row_counts, [adata.n_vars]])
