"""Tests that each input type gives the same values and labels as its own library."""

import doctest
import pickle

import anndata
import dask
import dask.array as da
import h5py
import numcodecs
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from zarr import codecs

import dimred_dask as dr
from dimred_dask.readers import inputs, labeled_matrix, registry
from dimred_dask.readers.source import ReadRequest
from dimred_dask.storage.labels import Labels
from helpers.common import (
    allow_dominant_samples,
    allow_raw_counts,
    allow_warning,
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    make_low_rank_matrix,
    simulate_counts,
    write_adata,
)

ZARR_LAYOUTS = {
    "default": {},
    "format 2": {"zarr_format": 2},
    "format 2, blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "format 2, Fortran": {"zarr_format": 2, "order": "F"},
    "format 2, filtered": {"zarr_format": 2, "filters": [numcodecs.Shuffle(8)]},
    "format 2, nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "uncompressed": {"compressors": None},
    "checksummed": {"compressors": [codecs.BloscCodec(), codecs.Crc32cCodec()]},
    "gzip": {"compressors": codecs.GzipCodec()},
    "big-endian": {"serializer": codecs.BytesCodec(endian="big")},
    "transposed": {"filters": codecs.TransposeCodec(order=(1, 0))},
    "sharded": {"shards": (64, 26)},
    "index first": {"shards": {"shape": (64, 26), "index_location": "start"}},
    "nonzero fill value": {"fill_value": 7.0},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ZARR_LAYOUTS)
@pytest.mark.parametrize("shape", [(150, 40), (40, 150)])
@allow_warning("has no stored data for")
def test_zarr_arrays(rng, tmp_path, small_blocks, layout, shape):
    X = make_low_rank_matrix(rng, *shape)
    # Zarr omits the chunk that equals the fill value.
    X[:32, :13] = 0
    X[:32, 13:26] = 7
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(32, 13), **ZARR_LAYOUTS[layout])
    assert_models_close(dr.PCA(4).fit(tmp_path / "x.zarr"), compute_reference_pca(X, 4))


def make_sparse_dask_array(X, kind, chunks):
    return da.from_array(X, chunks).map_blocks(kind, meta=kind((0, 0)))


CONVERTERS = {
    "list": np.ndarray.tolist,
    "Fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "read-only": lambda X: np.broadcast_to(X, X.shape),
    "object": lambda X: X.astype(object),
    "csr_matrix": sp.csr_matrix,
    "csc": sp.csc_array,
    "coo": sp.coo_array,
    "dok": sp.dok_array,
    "pandas": pd.DataFrame,
    "xarray": lambda X: xr.DataArray(X, dims=["a", "b"]),
    "anndata": make_anndata,
    "anndata view": lambda X: make_anndata(sp.csr_matrix(np.vstack([X, X])))[: len(X)],
    "zarr in memory": lambda X: zarr.create_array({}, data=X, chunks=(17, 11)),
    "dask": lambda X: da.from_array(X, (17, 11)),
    "dask, empty chunk": lambda X: da.from_array(X, ((0, 9, 0, len(X) - 9), -1)),
    "dask, unknown shape": lambda X: da.from_array(X, 30)[da.ones(len(X), chunks=30) > 0],
    "dask csr": lambda X: make_sparse_dask_array(X, sp.csr_matrix, (17, -1)),
    "dask csr grid": lambda X: make_sparse_dask_array(X, sp.csr_array, (17, 11)),
    "dask csc": lambda X: make_sparse_dask_array(X, sp.csc_matrix, (-1, 11)),
    "lazy xarray": lambda X: xr.DataArray(X).chunk(25),
}


@pytest.mark.parametrize("kind", CONVERTERS)
@pytest.mark.parametrize("shape", [(150, 40), (40, 150)])
def test_in_memory_objects(rng, small_blocks, kind, shape):
    X = make_low_rank_matrix(rng, *shape, density=0.2)
    model = dr.PCA(4).fit(CONVERTERS[kind](X))
    assert_models_close(model, compute_reference_pca(X, 4))
    is_lazy = kind.startswith(("dask", "lazy", "zarr"))
    assert isinstance(model.scores_, da.Array if is_lazy else np.ndarray)
    transposed_model = dr.PCA(4).fit(dr.open(CONVERTERS[kind](X), samples="columns"))
    assert_models_close(transposed_model, compute_reference_pca(X.T, 4))


@pytest.mark.exhaustive
@pytest.mark.parametrize("encode", [np.asarray, sp.csr_matrix, sp.csc_matrix])
@pytest.mark.parametrize("file", ["x.zarr", "x.h5ad", "gzip.h5ad", "lzf.h5ad"])
@allow_raw_counts
@allow_dominant_samples
def test_anndata_layers(rng, tmp_path, small_blocks, encode, file):
    raw = simulate_counts(rng, 80, 50)
    X = simulate_counts(rng, 80, 30)
    layer = simulate_counts(rng, 80, 30)
    adata = make_anndata(encode(X), layers={"counts": encode(layer)}, raw=make_anndata(encode(raw)))
    options = {} if file.startswith("x") else {"compression": file.split(".")[0]}
    path = write_adata(adata, tmp_path / file, **options)
    for data in path, adata:
        for name, values in (None, X), ("counts", layer), ("raw", raw):
            matrix = dr.open(data, layer=name)
            assert_array_equal(matrix.sample_names, adata.obs_names)
            assert_array_equal(matrix.feature_names, adata.raw.var_names[: values.shape[1]])
            assert_models_close(dr.PCA(3).fit(matrix), compute_reference_pca(values, 3))
        with pytest.raises(dr.InputError, match="no layer 'count'. Did you mean 'counts'"):
            dr.open(data, layer="count")


@pytest.mark.parametrize("encode", [np.asarray, sp.csr_matrix, sp.csc_matrix])
@pytest.mark.filterwarnings("ignore::FutureWarning")
@allow_raw_counts
@allow_dominant_samples
def test_backed_and_lazy_anndata(rng, tmp_path, encode):
    X = simulate_counts(rng, 80, 30)
    path = write_adata(make_anndata(encode(X)), tmp_path / "x.h5ad")
    store = write_adata(make_anndata(encode(X)), tmp_path / "x.zarr")
    for adata in anndata.read_h5ad(path, backed="r"), anndata.experimental.read_lazy(store):
        model = dr.PCA(3).fit(adata)
        assert_models_close(model, compute_reference_pca(X, 3))
        assert model.sample_names_[1] == "cell1"


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "u2"])
@allow_raw_counts
def test_shuffled_and_partly_written_hdf5(rng, tmp_path, dtype):
    X = simulate_counts(rng, 80, 30)
    X[60:] = 0
    path = write_adata(make_anndata(X), tmp_path / "x.h5ad")
    with h5py.File(path, "r+") as file:
        del file["X"]
        options = {"chunks": (20, 7), "compression": "gzip", "shuffle": True}
        file.create_dataset("X", X.shape, dtype, **options)[:60] = X[:60]
    with pytest.warns(dr.DimredWarning, match="5 of its chunks"):
        assert_models_close(dr.PCA(3).fit(path), compute_reference_pca(X, 3))


def test_opening_reads_no_values(rng, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=rng.random((9, 4)))
    (tmp_path / "x.zarr/c/0/0").write_bytes(b"unreadable")
    assert "9 samples × 4 features, dense float64" in repr(dr.open(tmp_path / "x.zarr"))


def test_invalid_inputs_are_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("1,2")
    (tmp_path / "fake.h5ad").write_text("1,2")
    zarr.create_group(tmp_path / "group.zarr").create_array("values", data=np.eye(3))
    causes = {
        "absent.zarr": "does not exist",
        "notes.txt": "no rows of values",
        "fake.h5ad": "cannot be read",
        "group.zarr": "not AnnData.*values",
    }
    for name, cause in causes.items():
        with pytest.raises(dr.InputError, match=f"{name}.*{cause}"):
            dr.open(tmp_path / name)
    for data, cause in [
        (np.ones(3), "Expected 2D array"),
        (np.array([["a"]]), "not numbers"),
        (pd.DataFrame({"x": [1], "name": ["a"]}), "Column 'name'"),
        (np.broadcast_to(0, (2**31, 1)), "at most 2,147,483,647"),
    ]:
        with pytest.raises(dr.InputError, match=cause):
            dr.open(data)


def test_repeated_names_become_unique():
    labels = Labels.from_pandas(pd.Index(["a", "b", "a", "a-1", "a"]))
    assert labels.make_unique().read_names().tolist() == ["a", "b", "a-2", "a-1", "a-3"]


@pytest.mark.parametrize("version", ["v0.7.0", "v0.7.8"])
@pytest.mark.filterwarnings("ignore")
def test_files_from_older_anndata(reference_data, version):
    path = reference_data / "single_cell/anndata_archives" / version / "adata.h5ad"
    adata = anndata.read_h5ad(path)
    matrix = dr.open(path)
    assert_models_close(dr.PCA(3).fit(matrix), compute_reference_pca(adata.X, 3))
    for name, column in matrix.samples.annotations.items():
        expected = Labels.from_pandas(adata.obs_names, adata.obs.to_dict("series")).annotations
        assert_array_equal(column[:], expected[name][:])


def test_unwritten_chunks_cause_a_warning(rng, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=make_low_rank_matrix(rng), chunks=(100, 40))
    (tmp_path / "x.zarr/c/1/0").unlink()
    with pytest.warns(dr.DimredWarning, match="no stored data for 1 of its chunks"):
        dr.PCA(2).fit(tmp_path / "x.zarr")


def test_missing_chunk_of_names_is_rejected(rng, tmp_path):
    path = write_adata(make_anndata(simulate_counts(rng)), tmp_path / "x.zarr")
    next(file for file in (path / "obs/_index").rglob("0") if file.is_file()).unlink()
    with pytest.raises(dr.InputError, match="obs/_index lacks some of its chunk files"):
        dr.open(path)


@pytest.mark.filterwarnings("ignore:Consolidated metadata:zarr.errors.ZarrUserWarning")
@allow_raw_counts
@allow_dominant_samples
def test_only_unmodified_dask_arrays_are_read_directly(rng, tmp_path):
    X = simulate_counts(rng, 30, 30)
    array = da.from_zarr(zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(7, 30)))
    adata = make_anndata(sp.csr_matrix(X), layers={"dense": X})
    lazy_adatas = [
        anndata.experimental.read_lazy(write_adata(adata, tmp_path / name))
        for name in ("a.zarr", "a.h5ad")
    ]
    dataset = xr.Dataset(dict.fromkeys(["plain", "scaled"], (("a", "b"), X)))
    dataset.to_zarr(tmp_path / "d.zarr", encoding={"scaled": {"scale_factor": np.float32(0.5)}})
    chunked = xr.open_zarr(tmp_path / "d.zarr", chunks={})
    unchunked = xr.open_zarr(tmp_path / "d.zarr", chunks=None)
    edited = array.copy()
    edited[0] = 5
    by_path = da.from_zarr(tmp_path / "x.zarr"), da.from_zarr(tmp_path / "d.zarr", "plain")
    backed_arrays = (
        *by_path,
        array,
        array.rechunk(4),
        chunked.plain,
        *lazy_adatas,
        lazy_adatas[0].layers["dense"],
    )
    derived_arrays = (
        array.T,
        array[::-1],
        2 * array,
        edited,
        chunked.scaled,
        unchunked.plain[::-1],
        chunked.plain.T,
    )
    for data in *backed_arrays, *derived_arrays:
        matrix = dr.open(data)
        assert bool(matrix.locations) == any(data is backed for backed in backed_arrays)
        assert_models_close(
            dr.PCA(3).fit(matrix), compute_reference_pca(X if hasattr(data, "X") else data, 3), 1e-5
        )


@pytest.mark.parametrize("module", [inputs, labeled_matrix])
def test_docstring_examples(module):
    results = doctest.testmod(module)
    assert results.attempted > 0
    assert results.failed == 0


def test_registered_file_format_is_opened(rng, tmp_path, monkeypatch):
    def open_float64_file(path, options):
        return dr.open(np.fromfile(path).reshape(-1, 4), samples=options.samples)

    file_format = registry.FileFormat(
        "raw values",
        open_float64_file,
        lambda head: head.suffix == ".f64",
        prefix_endings=(".f64",),
    )
    monkeypatch.setattr(registry, "FILE_FORMATS", (*registry.FILE_FORMATS, file_format))
    X = rng.standard_normal((20, 4))
    X.tofile(tmp_path / "x.f64")
    for name in "x.f64", "x":
        assert_models_close(dr.PCA(2).fit(tmp_path / name), compute_reference_pca(X, 2))


def test_configured_block_size_is_stored_in_the_request():
    with dask.config.set({"dimred.block-values": 600}):
        request = ReadRequest(np.dtype("f8"), 1, 10**8, 1000)
    layout = dr.open(np.ones((90, 20))).source.create_layout(pickle.loads(pickle.dumps(request)))
    shapes = [indexed.block.shape for partition in layout.partitions for indexed in partition]
    assert shapes == [(30, 20)] * 3


@pytest.mark.parametrize("value", [0, 1.5, "many"])
def test_invalid_block_size_is_rejected(value):
    with (
        dask.config.set({"dimred.block-values": value}),
        pytest.raises(dr.InputError, match="dimred.block-values must be a positive integer"),
    ):
        dr.PCA(1).fit(np.eye(3))
