"""Tests of unusual and damaged sparse stores."""

import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose

import dimred_dask as dr
from dimred_dask.readers.source import ReadRequest
from dimred_dask.readers.sparse import SparseArrays, SparseSource
from dimred_dask.storage.stored_array import MemoryArray
from helpers.common import (
    allow_raw_counts,
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    simulate_counts,
    write_adata,
    write_raw_sparse_store,
)

LOG_NORMALIZE_RECIPE = [{"normalize_total": {"target_sum": 100}}, "log1p"]
SHAPE = 60, 30


@pytest.fixture
def matrix(rng):
    return sp.csr_array(simulate_counts(rng, *SHAPE))


@pytest.fixture(params=["x.zarr", "x.h5ad"])
def path(request, tmp_path):
    return tmp_path / request.param


def compute_log_normalized_reference(matrix):
    values = matrix.toarray().astype(float)
    return compute_reference_pca(np.log1p(100 * values / values.sum(1, keepdims=True)), 4)


@pytest.mark.parametrize("encoding", ["csr", "csc"])
def test_unsorted_duplicate_and_zero_entries_do_not_change_result(
    rng, small_blocks, matrix, path, encoding
):
    entries = matrix.tocoo()
    major, minor = entries.coords if encoding == "csr" else entries.coords[::-1]
    major_length, minor_length = SHAPE if encoding == "csr" else SHAPE[::-1]
    # Each value is split in two entries, and zeros are added.
    major = np.concatenate([major, major, rng.integers(major_length, size=40)])
    minor = np.concatenate([minor, minor, rng.integers(minor_length, size=40)])
    data = np.concatenate([entries.data - 1, np.ones(entries.nnz), np.zeros(40)])
    order = np.lexsort((rng.random(len(data)), major))
    indptr = np.searchsorted(major[order], np.arange(major_length + 1))
    write_raw_sparse_store(path, SHAPE, indptr, minor[order], data[order], encoding=encoding)
    assert_models_close(
        dr.PCA(4, recipe=LOG_NORMALIZE_RECIPE).fit(path), compute_log_normalized_reference(matrix)
    )


@allow_raw_counts
def test_duplicates_are_summed_without_overflow_or_mutation():
    data = np.array([200, 200, 3, 9], "u1")
    indices = [1, 1, 0, 1]
    indptr = [0, 2, 3, 4]
    rows = sp.csr_array((data, indices, indptr), (3, 2))
    for X in rows, sp.coo_array((data, ([0, 0, 1, 2], indices))):
        assert_models_close(dr.PCA(2).fit(X), compute_reference_pca([[0, 400], [3, 0], [0, 9]], 2))
    assert rows.data.tolist() == [200, 200, 3, 9]


def test_explicit_zeros_do_not_count_as_detected():
    X = sp.csr_array(([1.0, 0, 2, 3, 5, 1], [0, 1] * 3, [0, 2, 4, 6]))
    model = dr.PCA(1, recipe=[{"filter_samples": {"min_features": 2}}]).fit(X)
    assert model.sample_names_.tolist() == [1, 2]


@pytest.mark.parametrize("index", [-1, 30, 65_536 + 3, 2**32 + 3])
def test_index_out_of_range_is_rejected(small_blocks, matrix, path, index):
    indices = matrix.indices.astype(np.int64)
    indices[matrix.indptr[41] + 1] = index
    write_raw_sparse_store(path, SHAPE, matrix.indptr, indices, matrix.data)
    with pytest.raises(dr.InputError, match=f"{path.name}: row 41 has the column index {index},"):
        dr.PCA(2).fit(path)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("encoding", ["csr", "csc"])
@pytest.mark.parametrize(("field", "cause"), [("indices", "index 10000000"), ("indptr", "indptr")])
def test_corrupt_scipy_matrix_is_rejected(matrix, is_lazy, encoding, field, cause):
    matrix = matrix.asformat(encoding)
    getattr(matrix, field)[5] = 10_000_000
    if is_lazy:
        meta = sp.csr_array((0, 0))
        matrix = da.Array({("x", 0, 0): matrix}, "x", ((60,), (30,)), meta=meta)
    with pytest.raises(dr.InputError, match=cause):
        dr.PCA(2).fit(matrix)


@pytest.mark.parametrize(
    ("index", "value", "cause"),
    [
        (20, -(2**31) + 5, "decreases from .* at row 19"),
        (0, 1, "must run from 0"),
        (60, 10**6, "must run from 0"),
    ],
)
def test_invalid_indptr_is_rejected(matrix, path, index, value, cause):
    matrix.indptr[index] = value
    write_raw_sparse_store(path, SHAPE, matrix.indptr, matrix.indices, matrix.data)
    with pytest.raises(dr.InputError, match=f"{path.name}: indptr.*{cause}"):
        dr.PCA(2).fit(path)


def test_arrays_of_unequal_length_are_rejected(matrix, path):
    write_raw_sparse_store(path, SHAPE, matrix.indptr, matrix.indices[:-1], matrix.data)
    with pytest.raises(dr.InputError, match="indices has shape"):
        dr.open(path)


def list_chunk_files(directory):
    files = [f for f in directory.rglob("*") if f.is_file() and f.name.isdigit()]
    return sorted(files, key=lambda file: int(file.name))


@pytest.mark.exhaustive
@pytest.mark.parametrize("field", ["data", "indices", "indptr"])
@pytest.mark.parametrize("chunk_index", [0, 1, -1])
@pytest.mark.parametrize("array_options", [{}, {"compressors": None}])
def test_deleted_chunk_is_detected(
    tmp_path, small_blocks, matrix, field, chunk_index, array_options
):
    path = tmp_path / "x.zarr"
    write_raw_sparse_store(
        path, SHAPE, matrix.indptr, matrix.indices, matrix.data, 17, **array_options
    )
    list_chunk_files(path / "X" / field)[chunk_index].unlink()
    with pytest.raises(dr.InputError, match=r"x\.zarr.*(is missing|indptr)"):
        dr.PCA(2).fit(path)


@pytest.mark.parametrize("field", ["data", "indices"])
def test_deleted_chunk_in_anndata_store_is_detected(tmp_path, matrix, field):
    path = write_adata(make_anndata(sp.csr_matrix(matrix)), tmp_path / "x.zarr")
    list_chunk_files(path / "X" / field)[0].unlink()
    with pytest.raises(dr.InputError, match=f"X/{field}/.*0 is missing"):
        dr.PCA(2).fit(path)


@allow_raw_counts
def test_omitted_all_zero_chunks_are_accepted(tmp_path, matrix):
    matrix = sp.vstack([sp.csr_array((5, 30)), matrix[5:, ::-1]], format="csr")
    matrix.sort_indices()
    path = write_raw_sparse_store(
        tmp_path / "x.zarr", SHAPE, matrix.indptr, matrix.indices, matrix.data, 1
    )
    assert len(list_chunk_files(path / "X/indices")) < matrix.nnz
    assert_models_close(dr.PCA(3).fit(path), compute_reference_pca(matrix, 3))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("codec", ["zstd", "blosc", "gzip", None, "sharded"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.99])
def test_truncated_chunk_is_detected(rng, tmp_path, zarr_format, codec, kept_fraction):
    options = {"compressors": codec and {"id": codec}}
    if zarr_format == 3 or codec == "sharded":
        codecs = {"zstd": "ZstdCodec", "blosc": "BloscCodec", "gzip": "GzipCodec"}
        options = {
            "compressors": getattr(zarr.codecs, codecs[codec])() if codec in codecs else None
        }
        options["shards"] = (100, 20) if codec == "sharded" else None
        zarr_format = 3
    X = rng.poisson(3, (200, 20)).astype("f4")
    path = tmp_path / "x.zarr"
    zarr.create_array(path, data=X, chunks=(50, 20), zarr_format=zarr_format, **options)
    file = path / ("1.0" if zarr_format == 2 else "c/1/0")
    file.write_bytes(file.read_bytes()[: int(kept_fraction * file.stat().st_size)])
    with pytest.raises(dr.InputError, match=r"x\.zarr.* cannot be read"):
        dr.PCA(2).fit(path)


def test_chunk_with_too_few_values_is_detected(rng, tmp_path):
    X = rng.random((200, 20))
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(50, 20))
    zarr.create_array(tmp_path / "y.zarr", data=X, chunks=(40, 20))
    (tmp_path / "y.zarr/c/1/0").replace(tmp_path / "x.zarr/c/1/0")
    with pytest.raises(dr.InputError, match="c/1/0 cannot be read: it holds fewer values"):
        dr.PCA(2).fit(tmp_path / "x.zarr")


def test_truncated_hdf5_file_is_detected(tmp_path, matrix):
    path = write_adata(make_anndata(sp.csr_matrix(matrix)), tmp_path / "x.h5ad")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(dr.InputError, match=r"x\.h5ad cannot be read.*truncated"):
        dr.PCA(2).fit(path)


def test_corrupt_hdf5_chunk_is_detected(tmp_path, matrix):
    path = write_adata(make_anndata(sp.csr_matrix(matrix)), tmp_path / "x.h5ad", compression="gzip")
    with h5py.File(path) as file:
        offset = file["X/data"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        file.seek(offset + 50)
        file.write(b"damage")
    with pytest.raises(dr.InputError, match=r"x\.h5ad/X/data cannot be read"):
        dr.PCA(2).fit(path)


def test_nnz_above_int32_range():
    # Only the last rows are read, so views that repeat one value stand in for the rest.
    row_count = 2**31 // 1000 + 10
    nnz = row_count * 1000

    class CyclicIndices(MemoryArray):
        def restrict_to_region(self, region):
            (requested,) = region
            if requested.stop < nnz:
                return self
            return MemoryArray(
                "x", np.arange(requested.start, requested.stop) % 1000, (requested.start,)
            )

    indices = CyclicIndices("x", np.broadcast_to(np.int32(0), nnz))
    data = MemoryArray("x", np.broadcast_to(np.float32(2), nnz))
    arrays = SparseArrays(MemoryArray("x", np.arange(row_count + 1) * 1000), indices, data)
    source = SparseSource("x", (row_count, 1000), arrays, by_columns=False, is_transposed=False)
    layout = source.create_layout(ReadRequest(np.dtype("f4"), 2, 10**8, 2000))
    *_, last = layout.partitions[-1]
    assert source.nnz > 2**31
    assert last.samples[-1] == row_count - 1
    assert_allclose(last.block.to_dense(), 2)
