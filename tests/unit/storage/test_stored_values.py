"""Stored values are decoded as their format specifies, or rejected."""

import gzip
import io
import os
import resource
import shutil
import tempfile
import zipfile
from pathlib import Path

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_allclose

import dimred_dask as dr
from dimred_dask.storage.text_files import MAX_LINE_LENGTH

PACKING = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 20, "_FillValue": -9999}
NOBODY_USER_ID = 65534


@pytest.fixture
def values(rng):
    return np.round(rng.normal(20, 3, (40, 6)), 2)


def assert_gram_matches(data, expected):
    assert_allclose(dr.gram(data), expected.T @ expected, rtol=1e-9)


def write_xarray(path, values, encoding, zarr_format):
    dataset = xr.Dataset({"x": (("a", "b"), values)})
    encoding = {"x": {"chunks": (10, 6), **encoding}}
    dataset.to_zarr(path, encoding=encoding, zarr_format=zarr_format, consolidated=False)


def open_xarray(path, **options):
    return xr.open_zarr(path, consolidated=False, **options).x


OPENERS = {
    "path": lambda path: path / "x",
    "zarr": lambda path: zarr.open_array(path / "x"),
    "dask": lambda path: da.from_zarr(path / "x"),
    "dask selection": lambda path: da.from_zarr(path / "x")[::-1].T.T,
    "xarray": open_xarray,
    "xarray without dask": lambda path: open_xarray(path, chunks=None),
    "undecoded xarray": lambda path: open_xarray(path, mask_and_scale=False),
    "undecoded selection": lambda path: open_xarray(path, mask_and_scale=False)[::-1],
    "undecoded, loaded": lambda path: open_xarray(path, mask_and_scale=False).load(),
}


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("input_type", OPENERS)
def test_cf_encoding_is_decoded_once(tmp_path, values, input_type, zarr_format):
    write_xarray(tmp_path / "packed.zarr", values, PACKING, zarr_format)
    assert_gram_matches(OPENERS[input_type](tmp_path / "packed.zarr"), values)

    values[13, 4] = np.nan
    write_xarray(tmp_path / "masked.zarr", values, {"_FillValue": -9999.0}, zarr_format)
    with pytest.raises(dr.InputError, match=r"NaN\)? at row (13|26), column 4"):
        dr.gram(OPENERS[input_type](tmp_path / "masked.zarr"))


def test_dask_arithmetic_on_packed_values_is_not_decoded_again(tmp_path, values):
    write_xarray(tmp_path / "x.zarr", values, PACKING, 3)
    assert_gram_matches(da.from_zarr(tmp_path / "x.zarr/x") * 0.01 + 20, values)
    with pytest.raises(dr.InputError, match="scale_factor.*decode_cf"):
        dr.open(xr.DataArray(values, attrs={"scale_factor": 0.01}))


def test_netcdf_attributes_in_hdf5(tmp_path):
    stored = np.array([[200, 3], [7, 130], [1, 2]], np.uint8)
    with h5py.File(tmp_path / "x.nc", "w") as file:
        file["x"] = stored.view(np.int8)
        file["x"].attrs.update(scale_factor=[0.5], _Unsigned=np.bytes_("true"))
        file["y"] = np.float32([[1, 2], [1e20, 3]])
        file["y"].attrs["missing_value"] = [-1.0, 1e20]
        file["z"] = stored
        file["z"].attrs["scale_factor"] = "large"
    with h5py.File(tmp_path / "x.nc") as file:
        assert_gram_matches(file["x"], stored / 2)
        with pytest.raises(dr.InputError, match="missing value .* row 1, column 0"):
            dr.gram(file["y"])
        with pytest.raises(dr.InputError, match="scale_factor='large'"):
            dr.open(file["z"])


def write_matrix_market(directory, field, entry):
    path = directory / "x.mtx"
    other_entries = "2 2\n3 1" if field == "pattern" else "2 2 1\n3 1 1"
    path.write_text(
        f"%%MatrixMarket matrix coordinate {field} general\n3 2 3\n{other_entries}\n{entry}\n"
    )
    return path


@pytest.mark.parametrize(
    ("field", "entry", "expected"),
    [
        ("integer", "1 1 7", 7),
        ("integer", "1\t1\t-7", -7),
        ("integer", "1 1 7\r", 7),
        ("integer", "1 1 1e+05", 100_000),
        ("integer", "\n  1e+00  1.0 +3.0 ", 3),
        ("real", "1 1 -2.5e-01", -0.25),
        ("real", "\n1 1 0.2500000000000000000000001", 0.25),
        ("real", "1 1.0 3", 3),
        ("pattern", "1 1", 1),
    ],
)
def test_matrix_market_numbers(tmp_path, field, entry, expected):
    data = dr.open(write_matrix_market(tmp_path, field, entry), samples="rows")
    assert_gram_matches(data, np.array([[expected, 0], [0, 1], [1, 0]], float))


@pytest.mark.parametrize(
    ("field", "entry", "cause"),
    [
        ("integer", "1 1 2.7", "not an integer. Change 'integer' to 'real'"),
        ("integer", "1 1.5 2", "index"),
        ("integer", "0 1 2", "out of bounds"),
        ("pattern", "1 1 5", "expected 2 numbers"),
        *(
            ("real", f"1 1 {value}", "expected 3")
            for value in ("2,7", "3 4", "1D2", "1-2", "1.2.3")
        ),
    ],
)
def test_malformed_matrix_market_entries(tmp_path, field, entry, cause):
    with pytest.raises(dr.InputError, match=f"x.mtx, entry 3 .*{cause}"):
        dr.gram(dr.open(write_matrix_market(tmp_path, field, entry), samples="rows"))


@pytest.mark.parametrize("kind", ["real symmetric", "integer skew-symmetric", "complex general"])
def test_unsupported_matrix_market_headers(tmp_path, kind):
    (tmp_path / "x.mtx").write_text(f"%%MatrixMarket matrix coordinate {kind}\n2 2 1\n2 1 5\n")
    with pytest.raises(dr.InputError, match=f"{kind}.*Expected"):
        dr.open(tmp_path / "x.mtx", samples="rows")


def write_linked_h5ad(directory, values, kind, mapped_row_count=None):
    with h5py.File(directory / "source.h5", "w") as file:
        file["values"] = values
    anndata.AnnData(values).write_h5ad(directory / "x.h5ad")
    with h5py.File(directory / "x.h5ad", "r+") as file:
        del file["X"]
        if kind == "link":
            file["X"] = h5py.ExternalLink("source.h5", "values")
        elif kind == "raw":
            external = [(directory / "source.raw", 0, h5py.h5f.UNLIMITED)]
            file.create_dataset("X", data=values, external=external)
        else:
            layout = h5py.VirtualLayout(values.shape, values.dtype)
            source = h5py.VirtualSource("source.h5", "values", values.shape)
            layout[:mapped_row_count] = source[:mapped_row_count]
            file.create_virtual_dataset("X", layout)
    return directory / "x.h5ad"


@pytest.mark.parametrize("kind", ["virtual", "link", "raw"])
def test_hdf5_source_must_exist(tmp_path, values, kind):
    path = write_linked_h5ad(tmp_path, values, kind)
    assert_gram_matches(path, values)
    (tmp_path / "source.h5").unlink()
    (tmp_path / "source.raw").write_bytes(b"short")
    with pytest.raises(dr.InputError, match=r"x.h5ad/X takes its values from .*source\..* missing"):
        dr.gram(path)


def test_virtual_dataset_with_a_gap_or_a_changed_source(tmp_path, values):
    path = write_linked_h5ad(tmp_path, values, "virtual", mapped_row_count=30)
    with pytest.warns(dr.DimredWarning, match="fill value"):
        assert_gram_matches(path, values[:30])
    for key, cause in ("other", "values in .*source.h5, which is missing"), ("values", "maps more"):
        with h5py.File(tmp_path / "source.h5", "w") as file:
            file[key] = values[:20]
        with pytest.raises(dr.InputError, match=cause):
            dr.open(path)


@pytest.mark.parametrize("key", ["X", "layers/sparse/data"])
def test_unallocated_chunks_in_h5ad_are_an_error(tmp_path, values, key):
    path = tmp_path / "x.h5ad"
    anndata.AnnData(values, layers={"sparse": sp.csr_matrix(values)}).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        stored = file[key][...]
        attributes = dict(file[key].attrs)
        del file[key]
        dataset = file.create_dataset(key, stored.shape, float, chunks=(10, *stored.shape[1:]))
        dataset[:10] = stored[:10]
        dataset.attrs.update(attributes)
    with pytest.raises(dr.InputError, match="never written"):
        dr.gram(dr.open(path, layer=None if key == "X" else "sparse"))


def read_lazy_anndata(path):
    return anndata.experimental.read_lazy(zarr.open_group(path, use_consolidated=False))


def write_store_without_a_chunk(path, values, **options):
    anndata.AnnData(values).write_zarr(path)
    attributes = dict(zarr.open_array(path / "X").attrs)
    zarr.create_array(
        path / "X", data=values, chunks=(10, 6), attributes=attributes, overwrite=True, **options
    )
    shutil.copytree(path, path.with_name("complete.zarr"))
    shutil.rmtree(path / "X/c/1")
    return path


@pytest.mark.parametrize(
    "open_input",
    [
        lambda path: path,
        lambda path: [path.with_name("complete.zarr"), path],
        lambda path: da.from_zarr(path / "X") * 2,
        lambda path: read_lazy_anndata(path)[1:],
    ],
)
def test_missing_chunk_warns_for_every_input_type(tmp_path, values, open_input):
    data = open_input(write_store_without_a_chunk(tmp_path / "x.zarr", values))
    with pytest.warns(dr.DimredWarning) as caught:
        dr.gram(data)
    assert any("no stored data for 1 of its chunks" in str(warning.message) for warning in caught)


def test_missing_shard_warns_when_shards_extend_past_the_array(tmp_path, values):
    zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(10, 1), shards=(10, 12))
    shutil.rmtree(tmp_path / "x.zarr/c/1")
    with pytest.warns(dr.DimredWarning, match="no stored data for 1 of its chunks"):
        dr.gram(tmp_path / "x.zarr")


def test_missing_chunk_with_a_nan_fill_value_is_an_error(tmp_path, values):
    path = write_store_without_a_chunk(tmp_path / "x.zarr", values, fill_value=np.nan)
    with pytest.raises(dr.InputError, match="X/c/1/0 is missing"):
        dr.gram(path)
    assert_gram_matches(da.from_zarr(path / "X")[:10], values[:10])


@pytest.mark.parametrize("key", ["X", "obs/depth"])
def test_missing_chunk_of_a_converted_store_is_an_error(tmp_path, values, invoke_cli, key):
    obs = pd.DataFrame({"depth": np.arange(40)}, index=list(map(str, range(40))))
    anndata.AnnData(values, obs).write_h5ad(tmp_path / "x.h5ad")
    assert invoke_cli("convert", "x.h5ad", "-o", "x.zarr").returncode == 0
    shutil.rmtree(tmp_path / "x.zarr" / key / "c")
    with pytest.raises(dr.InputError, match=f"{key}/c/0.* is missing"):
        dr.gram(tmp_path / "x.zarr")


def test_inaccessible_chunk_directory_is_a_permission_error(values):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        path = Path(directory) / "x.zarr"
        zarr.create_array(path, data=values, chunks=(10, 6))
        source = dr.open(path).source
        assert source.count_unwritten_chunks() == 0
        user_id = os.geteuid()
        (path / "c/1").chmod(0)
        os.seteuid(user_id or NOBODY_USER_ID)  # Root may enter any directory.
        try:
            with pytest.raises(dr.InputError, match="c/1 .*permission denied"):
                source.count_unwritten_chunks()
        finally:
            os.seteuid(user_id)
            (path / "c/1").chmod(0o700)


def make_npy_header(shape):
    buffer = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, header)
    return buffer.getvalue()


def test_oversized_declared_shapes_are_rejected(tmp_path):
    length = 2 * 10**9
    zarr.create_array(tmp_path / "a.zarr", shape=(length, length), chunks=(1000, 1000), dtype="f4")
    zarr.create_array(tmp_path / "b.zarr", shape=(10**6, 10**6), chunks=(1000, 1000), dtype="f4")
    with h5py.File(tmp_path / "c.loom", "w") as file:
        file.create_dataset("matrix", (length, length), "f4", chunks=(64, 64))
        file.create_group("row_attrs")
        file.create_group("col_attrs")
    banner = "%%MatrixMarket matrix coordinate integer general\n"
    (tmp_path / "d.mtx").write_text(f"{banner}{length} {length} 1\n1 1 1\n")
    (tmp_path / "e.mtx").write_text(f"{banner}{length} {length} {length}\n1 1 1\n")
    (tmp_path / "f.npy").write_bytes(make_npy_header((length, length)))
    with zipfile.ZipFile(tmp_path / "g.npz", "w") as archive:
        archive.writestr("x.npy", make_npy_header((length, length)))
    sp.save_npz(tmp_path / "h.npz", sp.coo_array(([1.0], ([0], [0])), (length, length)))
    group = zarr.create_group(tmp_path / "i.zarr")
    anndata.io.write_elem(group, "X", sp.csr_matrix(np.eye(3)))
    group["X"].attrs["shape"] = [3, length]
    for path in [*sorted(tmp_path.iterdir())[:-1], tmp_path / "i.zarr/X"]:
        with pytest.raises(dr.InputError, match=f"{path.name}.*(declares|too short)"):
            dr.open(path, samples="rows")

    (tmp_path / "cells.mtx").write_text(f"{banner}100000000 30000 1\n1 1 1\n")
    assert dr.open(tmp_path / "cells.mtx", samples="rows").shape == (10**8, 30_000)


def test_feature_count_beyond_the_budget_is_rejected_before_allocation(tmp_path):
    shape = 3, 2 * 10**9
    zarr.create_array(tmp_path / "x.zarr", shape=shape, chunks=shape, dtype="f4")
    (tmp_path / "x.zarr/c/0").mkdir(parents=True)
    (tmp_path / "x.zarr/c/0/0").write_bytes(b"x")
    with pytest.raises(dr.InputError, match="2,000,000,000 features alone need a memory budget"):
        dr.PCA(2, memory="700MB").fit(tmp_path / "x.zarr")


@pytest.mark.parametrize("prefix", ["", "%%MatrixMarket matrix coordinate real general\n2 2 1\n"])
def test_overlong_matrix_market_line_is_rejected(tmp_path, prefix):
    content = prefix.encode() + b"1" * (6 * MAX_LINE_LENGTH)
    (tmp_path / "x.mtx.gz").write_bytes(gzip.compress(content, 1))
    with pytest.raises(dr.InputError, match="x.mtx.gz.* longer than the limit of 1,000,000"):
        dr.gram(dr.open(tmp_path / "x.mtx.gz", samples="rows"))


def test_failed_scratch_write_is_not_an_input_error(tmp_path, rng):
    np.savez(tmp_path / "x.npz", rng.random((20_000, 30)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, limits[1]))
    try:
        with pytest.raises(dr.DimredError, match="--scratch") as caught:
            dr.gram(tmp_path / "x.npz")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not isinstance(caught.value, dr.InputError)
