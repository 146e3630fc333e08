import io
import pickle

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose

import dimred_dask as dr
from dimred_dask.storage.zarr_arrays import allow_rectilinear_chunks
from helpers.common import allow_warning, make_anndata, override_block_size, write_adata
from helpers.formats import COUNTS, assert_matches_counts

pytestmark = allow_warning("raw counts")


@pytest.fixture
def h5ad_path(tmp_path):
    adata = make_anndata(sp.csr_matrix(COUNTS), layers={"dense": COUNTS})
    return write_adata(adata, tmp_path / "x.h5ad", compression="gzip")


@pytest.mark.parametrize(
    "open_file",
    [
        h5py.File,
        lambda path: h5py.File(io.BytesIO(path.read_bytes())),
        lambda path: h5py.File(path, locking=False),
        lambda path: h5py.File(path, locking=True),
        lambda path: h5py.File(path, swmr=True),
        lambda path: h5py.File(path, "r+"),
        lambda path: h5py.File(path, driver="core"),
    ],
    ids=["default", "file object", "no locking", "locking", "swmr", "writable", "core"],
)
def test_open_h5py_objects(h5ad_path, open_file):
    with open_file(h5ad_path) as file:
        assert_matches_counts(dr.open(file))
        for key in "X", "layers/dense":
            assert_matches_counts(dr.open(file[key]), None, None)


def test_values_edited_in_memory_are_read(h5ad_path):
    with h5py.File(h5ad_path, "r+", driver="core", backing_store=False) as file:
        file["layers/dense"][...] = 2 * COUNTS
        data = dr.open(file["layers/dense"])
        assert_allclose(dr.gram(data), 4 * COUNTS.T @ COUNTS)
        with pytest.raises(dr.InputError, match="other processes cannot open"):
            pickle.dumps(data)
    with pytest.raises(dr.InputError, match="is closed"):
        dr.gram(data)


@pytest.mark.parametrize("buffering", [-1, 0])
def test_file_object_is_pickled_as_its_path(h5ad_path, tmp_path, buffering):
    with h5ad_path.open("rb", buffering) as file_object, h5py.File(file_object) as file:
        data = dr.open(file)
        assert_matches_counts(pickle.loads(pickle.dumps(data)))
        write_adata(make_anndata(COUNTS + 1), tmp_path / "new.h5ad").replace(h5ad_path)
        with pytest.raises(dr.InputError, match="other processes cannot open"):
            pickle.dumps(data)


def test_replaced_file_is_read_through_its_handle(h5ad_path, tmp_path):
    with h5py.File(h5ad_path) as file:
        write_adata(make_anndata(COUNTS + 1), tmp_path / "new.h5ad").replace(h5ad_path)
        assert_matches_counts(dr.open(file))


@pytest.mark.parametrize(
    "grid",
    [{"chunks": [[3, 25, 12], [5, 7]]}, {"chunks": (4, 6), "shards": [[8, 20, 12], [12]]}],
)
def test_rectilinear_dense_array(tmp_path, grid):
    path = tmp_path / "x.zarr"
    with allow_rectilinear_chunks():
        array = zarr.create_array(path, data=COUNTS, **grid)
    with override_block_size(100):
        assert_matches_counts(dr.open(path), None, None)
        assert_matches_counts(dr.open(array), None, None)
    assert not zarr.config.get("array.rectilinear_chunks")
    (path / "c/1/0").unlink()
    with pytest.warns(dr.DimredWarning, match="chunk"):
        dr.gram(path)


def test_rectilinear_sparse_matrix(tmp_path):
    matrix = sp.csr_matrix(COUNTS)
    path = write_adata(make_anndata(matrix), tmp_path / "x.zarr")
    group = zarr.open_group(path, use_consolidated=False)["X"]
    with allow_rectilinear_chunks():
        for field in "data", "indices", "indptr":
            values = np.asarray(getattr(matrix, field))
            chunks = [[7, 20, len(values) - 27]]
            group.create_array(field, data=values, chunks=chunks, overwrite=True)
    with override_block_size(50):
        assert_matches_counts(dr.open(path))
    (path / "X/data/c/1").unlink()
    with pytest.raises(dr.InputError, match="X/data/c/1 is missing"):
        dr.gram(path)
