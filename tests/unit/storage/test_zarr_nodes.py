"""Arrays that are written without Zarr, compared with what Zarr writes and reads."""

import json

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from zarr.codecs import Crc32cCodec, ZstdCodec

from dimred_dask.errors import InputError
from dimred_dask.storage.result_group import GroupWriter, read_root_attributes


@pytest.mark.parametrize("dtype", ["?", "i1", ">i4", "u8", "f2", "f4", ">f8", "c8", "M8[s]", "T"])
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_metadata_and_chunk_match_zarr(tmp_path, dtype, shape):
    values = np.arange(6).astype(dtype).reshape(shape)
    dims = ("row", "column")[: len(shape)]
    GroupWriter.create(tmp_path / "actual", []).write_array("x", dims, values)
    zarr.create_array(
        tmp_path / "expected/x",
        data=values,
        chunks=shape,
        compressors=ZstdCodec(level=1, checksum=True) if len(shape) == 1 else Crc32cCodec(),
        fill_value=np.nan if values.dtype.kind == "f" else None,
        dimension_names=dims,
    )
    directories = tmp_path / "actual/x", tmp_path / "expected/x"
    actual, expected = (json.loads((path / "zarr.json").read_text()) for path in directories)
    if values.itemsize == 1:  # Zarr omits the byte order, which is optional for these types.
        del actual["codecs"][0]["configuration"]
    assert json.dumps(actual, sort_keys=True) == json.dumps(expected, sort_keys=True)
    actual, expected = ((path / "c").joinpath(*"0" * len(shape)) for path in directories)
    assert actual.read_bytes() == expected.read_bytes()
    assert_array_equal(zarr.open_array(tmp_path / "actual/x")[:], values)


@pytest.mark.parametrize("row_shape", [(), (3,)])
def test_row_array_stores_chunks_that_zarr_reads(tmp_path, rng, row_shape):
    values = rng.standard_normal((10, *row_shape))
    dims = ("row", "column")[: values.ndim]
    array = GroupWriter.create(tmp_path / "out", []).create_row_array(
        "x", dims, values.shape, np.dtype("float32"), chunk_length=4
    )
    array[4:10] = values[4:]
    assert (array.nchunks_initialized, array.nchunks) == (2, 3)
    array[:4] = values[:4]
    expected = values.astype("float32")
    assert_array_equal(zarr.open_array(tmp_path / "out/x")[:], expected)
    for rows in slice(None), slice(3, 9), slice(8, 50), slice(4, 4):
        assert_array_equal(array[rows], expected[rows])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_root_attributes_are_read_in_both_formats(tmp_path, zarr_format):
    zarr.create_group(tmp_path / "x", zarr_format=zarr_format, attributes={"key": [1]})
    assert read_root_attributes(tmp_path / "x") == {"key": [1]}


@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff"])
def test_invalid_root_metadata_is_an_input_error(tmp_path, content):
    (tmp_path / "zarr.json").write_bytes(content)
    with pytest.raises(InputError, match=tmp_path.name):
        read_root_attributes(tmp_path)
