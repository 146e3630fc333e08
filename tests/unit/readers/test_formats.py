"""Tests of the single-cell and NumPy formats, and of their concatenation."""

import gzip
import shutil
from itertools import islice, product

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.api import ExecutionConfig
from dimred_dask.jobs.conversion import convert
from dimred_dask.readers import deferred_source, matrix_market
from helpers.common import (
    allow_dominant_samples,
    allow_raw_counts,
    allow_warning,
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    simulate_counts,
    to_dense_float64,
    write_adata,
)

pytestmark = pytest.mark.filterwarnings("ignore:Variable names are not unique")


def convert_and_read(data, directory):
    """Convert `data` to Zarr, and read the store with anndata."""
    convert(data, ExecutionConfig(), directory / "converted.zarr", True)
    return anndata.read_zarr(directory / "converted.zarr")


def write_10x(directory, X, prefix="", is_v2=False, order=None):
    """Write the genes of `X` at the indices `order` as a Cell Ranger directory.

    Consecutive pairs of genes share a symbol. Version 2 is uncompressed and has no feature types.
    """
    directory.mkdir(parents=True, exist_ok=True)
    gene_indices = np.arange(X.shape[1]) if order is None else order
    genes = pd.DataFrame(
        {"id": [f"E{j}" for j in gene_indices], "symbol": [f"G{j // 2}" for j in gene_indices]}
    )
    if not is_v2:
        genes["type"] = "Gene Expression"
    sequences = islice(product("ACGT", repeat=8), len(X))
    barcodes = pd.Series(["".join(bases) + "-1" for bases in sequences])
    suffix = "" if is_v2 else ".gz"
    for name, table in ("genes" if is_v2 else "features", genes), ("barcodes", barcodes):
        table.to_csv(directory / f"{prefix}{name}.tsv{suffix}", sep="\t", header=False, index=False)
    open_file = open if is_v2 else gzip.open
    with open_file(directory / f"{prefix}matrix.mtx{suffix}", "wb") as file:
        scipy.io.mmwrite(file, sp.csc_array(X[:, gene_indices].T.astype(int)))
    return directory


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning", "ignore:Moving element")
@allow_raw_counts
@allow_warning("and its labels are converted")
@allow_warning("features of type")
@allow_dominant_samples
def test_real_files_match_reference_readers(reference_data, tmp_path):
    import scanpy as sc

    directory = reference_data / "single_cell"
    for path in [
        *directory.glob("*/*.h5*"),
        *directory.glob("*/*/*.h5ad"),
        *directory.glob("10x*/*/"),
    ]:
        genome = "hg19_chr21" if "multiple" in path.name else None
        if path.is_dir():
            expected = sc.io.read_10x_mtx(path, gex_only=False)
        elif path.suffix == ".h5":
            expected = sc.io.read_10x_h5(path, genome=genome)
        else:
            expected = anndata.read_h5ad(path)
        data = dr.open(path, genome=genome)
        converted = convert_and_read(data, tmp_path)
        assert (sp.csr_array(converted.X) != sp.csr_array(expected.X)).nnz == 0, path
        assert_array_equal(data.sample_names, expected.obs_names)
        assert_array_equal(data.feature_names, anndata.utils.make_index_unique(expected.var_names))
        assert np.isfinite(dr.PCA(2).fit(data).explained_variance_).all()

    old = dr.open(directory / "pbmc68k_reduced/legacy_pre0.7.h5ad")
    new = dr.open(directory / "pbmc68k_reduced/10x_pbmc68k_reduced.zarr.zip")
    assert_array_equal(*(data.samples.annotations["bulk_labels"][:] for data in (old, new)))
    assert_models_close(dr.PCA(3).fit(old), dr.PCA(3).fit(new), 1e-5)
    assert (
        dr.open(directory / "pbmc68k_reduced/legacy_pre0.7.h5ad", layer="raw").source.nnz == 174_400
    )
    for version in directory.glob("anndata_archives/*"):
        assert_models_close(
            *(dr.PCA(3).fit(version / name) for name in ("adata.zarr.zip", "adata.h5ad"))
        )
    loom_path = directory / "loom_starmap/mpfc-starmap.loom"
    model = dr.PCA(3).fit(loom_path)
    with h5py.File(loom_path) as file:
        assert_models_close(model, compute_reference_pca(file["matrix"][:].T, 3))
        assert_array_equal(model.feature_names_, file["row_attrs/Gene"].asstr()[:])
    with pytest.raises(dr.InputError, match="another_genome, hg19_chr21.*--genome"):
        dr.open(directory / "10x_v2_chr21/multiple_genomes.h5")


def test_matrix_market_directories(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(matrix_market, "_BATCH_BYTES", 1000)
    X = simulate_counts(rng, 60, 40)
    X[[0, 30, 59]] = 0
    write_10x(tmp_path / "geo", X, "GSM1_")
    paths = (
        write_10x(tmp_path / "new", X),
        write_10x(tmp_path / "old/hg19", X, is_v2=True).parent,
        *(tmp_path / name for name in ("geo", "geo/GSM1_", "geo/GSM1_matrix.mtx.gz")),
    )
    for path in paths:
        data = dr.open(path)
        assert_array_equal(to_dense_float64(convert_and_read(data, tmp_path).X), X)
        assert_array_equal(data.feature_names[:3], ["G0", "G0-1", "G1"])
    for path, message in [
        (write_10x(tmp_path / "geo", X, "GSM2_"), "several matrices"),
        (write_10x(tmp_path / "old/mm10", X, is_v2=True).parent, "hg19, mm10.*--genome"),
    ]:
        with pytest.raises(dr.InputError, match=message):
            dr.open(path)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("matrix.mtx", lambda text: text[: text.rindex("\n", 0, -30)], "truncated"),
        ("matrix.mtx", lambda text: text + "41 1 1\n", "entry .*out of bounds"),
        ("matrix.mtx", lambda text: text + "1 1 x\n", "matrix.mtx, entry"),
        ("matrix.mtx", lambda text: text.replace("general", "symmetric"), "general"),
        ("barcodes.tsv", lambda text: "barcode\n" + text, "barcodes.tsv has 61"),
    ],
)
def test_malformed_matrix_market_is_rejected(rng, tmp_path, name, corrupt, message):
    file = write_10x(tmp_path, simulate_counts(rng, 60, 40), is_v2=True) / name
    file.write_text(corrupt(file.read_text()))
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(2).fit(tmp_path)


def test_unsorted_matrix_market_without_label_files(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(deferred_source, "_SORT_BATCH_LENGTH", 100)
    monkeypatch.setattr(deferred_source, "_SCAN_BATCH_LENGTH", 70)
    X = simulate_counts(rng, 60, 40) / 3
    entries = sp.coo_array(X)
    order = rng.permutation(np.count_nonzero(X))
    shuffled = sp.coo_array(
        (entries.data[order], (entries.row[order], entries.col[order])), X.shape
    )
    scipy.io.mmwrite(tmp_path / "x.mtx", shuffled)
    with pytest.raises(dr.InputError, match="--samples rows +for 60 samples × 40 features"):
        dr.open(tmp_path / "x.mtx")
    assert_allclose(
        to_dense_float64(
            convert_and_read(dr.open(tmp_path / "x.mtx", samples="columns"), tmp_path).X
        ),
        X.T,
        1e-6,
    )


@pytest.mark.parametrize("samples", ["rows", "columns"])
@allow_raw_counts
@allow_warning("in several files")
@allow_warning("Only X and its labels are converted")
@allow_dominant_samples
def test_numpy_files_and_zipped_zarr(rng, tmp_path, small_blocks, samples):
    X = simulate_counts(rng, 70, 30)
    np.save(tmp_path / "c.npy", X)
    np.save(tmp_path / "f.npy", np.asfortranarray(X, ">i4"))
    np.savez_compressed(tmp_path / "dense.npz", X=X, labels=np.arange(70))
    for sparse_format in "csr", "csc", "coo":
        sp.save_npz(tmp_path / f"{sparse_format}.npz", sp.csr_array(X).asformat(sparse_format))
    write_adata(make_anndata(sp.csr_matrix(X)), tmp_path / "x.zarr")
    shutil.make_archive(tmp_path / "top.zarr", "zip", tmp_path / "x.zarr")
    shutil.make_archive(tmp_path / "inside", "zip", tmp_path, "x.zarr")
    files = sorted(path for path in tmp_path.iterdir() if path.is_file())
    values = X if samples == "rows" else X.T
    for file in files:
        assert_models_close(
            dr.PCA(3).fit(dr.open(file, samples=samples)), compute_reference_pca(values, 3), 1e-6
        )
    concatenated = convert_and_read(dr.open(files, samples=samples), tmp_path)
    assert_array_equal(to_dense_float64(concatenated.X), np.vstack([values] * 8))


def test_invalid_numpy_files_are_rejected(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([[{}]]))
    np.savez(tmp_path / "two.npz", a=np.eye(3), b=np.eye(4))
    truncated_path = tmp_path / "truncated.npy"
    np.save(truncated_path, np.eye(30))
    truncated_path.write_bytes(truncated_path.read_bytes()[:-8])
    for name, message in (
        ("objects.npy", "not numbers"),
        ("two.npz", "a, b.*--layer"),
        ("truncated.npy", "too short"),
    ):
        with pytest.raises(dr.InputError, match=message):
            dr.open(tmp_path / name)


@allow_raw_counts
@allow_warning("features of type")
def test_hdf5_from_cell_ranger_and_loom(rng, tmp_path, invoke_cli):
    X = simulate_counts(rng, 50, 20)
    names = np.array([f"G{j}" for j in range(20)], "S")
    cells = np.array([f"AC{i}" for i in range(50)], "S")
    csr = sp.csr_array(X.astype(np.int32))
    arrays = {
        "data": csr.data,
        "indices": csr.indices,
        "indptr": csr.indptr,
        "shape": [20, 50],
        "barcodes": cells,
    }
    types = np.array(["Gene Expression"] * 17 + ["Antibody Capture"] * 3, "S")
    contents = {
        "v2.h5": {
            f"mm10/{k}": v for k, v in (arrays | {"genes": names, "gene_names": names}).items()
        },
        "v3.h5": {f"matrix/{k}": v for k, v in arrays.items()}
        | {
            "matrix/features/id": names,
            "matrix/features/name": names,
            "matrix/features/feature_type": types,
        },
        "x.loom": {"matrix": X.T, "row_attrs/Gene": names, "col_attrs/CellID": cells},
    }
    for name, content in contents.items():
        with h5py.File(tmp_path / name, "w") as file:
            file.update(content)
        model = dr.PCA(3).fit(dr.open(tmp_path / name, samples="columns"))
        assert_models_close(model, compute_reference_pca(X[:, : 17 if name == "v3.h5" else 20], 3))
        assert (model.sample_names_[1], model.feature_names_[1]) == ("AC1", "G1")
    stderr = invoke_cli("pca", "v3.h5", "-o", "out.zarr").stderr
    assert "50 samples × 20 features" in stderr.splitlines()[0]
    assert "not the 3 Antibody Capture" in stderr
    assert (
        len(dr.PCA(2, recipe=[{"feature_type": {"keep": "all"}}]).fit(tmp_path / "v3.h5").mean_)
        == 20
    )


def test_concatenation_with_repeated_symbols_and_barcodes(rng, tmp_path, invoke_cli):
    X = simulate_counts(rng, 90, 40)
    write_10x(tmp_path / "a/outs/filtered_feature_bc_matrix", X[:30])
    write_10x(tmp_path / "b/outs/filtered_feature_bc_matrix", X[30:60], order=rng.permutation(40))
    write_10x(tmp_path / "c", X[60:], order=np.arange(2, 40), is_v2=True)
    (tmp_path / "sheet.csv").write_text("run,donor\nc,7\nb,007\na,1\n")
    inputs = *sorted(tmp_path.glob("*/outs/*")), tmp_path / "c"
    process = invoke_cli("pca", *inputs, "-k", 3, "-o", "out.zarr", "--sample-sheet", "sheet.csv")
    assert "90 samples × 38 features" in process.stderr.splitlines()[0]
    assert "2 features, such as E0, are not in every file" in process.stderr
    assert_models_close(dr.load(tmp_path / "out.zarr"), compute_reference_pca(X[:, 2:], 3))
    result = xr.open_zarr(tmp_path / "out.zarr")
    assert_array_equal(result["sample"][::30], ["AAAAAAAA-1", "AAAAAAAA-1@b", "AAAAAAAA-1@c"])
    assert_array_equal(result.file[::30], ["a", "b", "c"])
    assert_array_equal(result.donor[::30], ["1", "007", "7"])
    assert len(set(result.feature.values)) == 38
    with pytest.raises(dr.InputError, match="too little overlap"):
        dr.open([inputs[0], write_adata(make_anndata(X), tmp_path / "other.h5ad")])
    with pytest.raises(dr.InputError, match="listed twice"):
        dr.open([inputs[0], inputs[0]])


@allow_raw_counts
def test_new_data_matches_by_gene_identifier(rng, tmp_path):
    X = simulate_counts(rng, 60, 40)
    first = write_10x(tmp_path / "a", X[:30])
    second = write_10x(tmp_path / "b", X[30:], order=rng.permutation(40))
    model = dr.PCA(3).fit(first)
    model.save(tmp_path / "model.zarr")
    assert_allclose(
        dr.load(tmp_path / "model.zarr").transform(second), model.transform(X[30:]), atol=1e-5
    )
    stream = dr.Stream.init(tmp_path / "s", first, n_components=3)
    stream.append(second)
    assert_models_close(stream.snapshot(), compute_reference_pca(X, 3))


@allow_warning("not in every file")
@allow_warning("in several files")
def test_concatenation_excludes_ambiguous_duplicate_features(rng, tmp_path):
    X = rng.random((20, 6))
    names = np.array(list("abcdaf"))
    for name, rows, order in ("1", X[:10], range(6)), ("2", X[10:], [4, 3, 2, 1, 0, 5]):
        adata = make_anndata(rows[:, order])
        adata.var_names = names[order]
        write_adata(adata, tmp_path / f"{name}.h5ad")
    model = dr.PCA(2).fit([tmp_path / "1.h5ad", tmp_path / "2.h5ad"])
    assert_array_equal(model.feature_names_, list("bcdf"))
    assert_models_close(model, compute_reference_pca(X[:, [1, 2, 3, 5]], 2))
