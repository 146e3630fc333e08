"""Regions that are read directly from an HDF5 file equal those that h5py reads."""

import os
import zlib
from compression import zstd

import h5py
import hdf5plugin
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dimred_dask.errors import InputError
from dimred_dask.storage import hdf5_chunks
from dimred_dask.storage.hdf5_arrays import Hdf5Array

GZIP = {"compression": "gzip"}
LAYOUTS = {
    "contiguous": {},
    "row chunks": {"chunks": (16, 6)},
    "appendable row chunks": {"chunks": (16, 6), "maxshape": (None, 6)},
    "appendable columns": {"chunks": (16, 6), "maxshape": (100, None)},
    "tiles": {"chunks": (16, 4)},
    "gzipped row chunks": {"chunks": (16, 6), **GZIP},
    "shuffled row chunks": {"chunks": (16, 6), "shuffle": True, **GZIP},
    "shuffled tiles": {"chunks": (16, 4), "shuffle": True, **GZIP},
    "appendable gzipped tiles": {"chunks": (16, 4), "maxshape": (None, 6), **GZIP},
    "gzipped appendable columns": {"chunks": (16, 4), "maxshape": (100, None), **GZIP},
    "zstd tiles": {"chunks": (64, 1), **hdf5plugin.Zstd()},
    "lzf": {"chunks": (16, 6), "compression": "lzf"},
}


def open_array(path):
    with h5py.File(path) as file:
        return Hdf5Array("x", file["x"])


def read_region(array, *region):
    out = np.empty([axis_slice.stop - axis_slice.start for axis_slice in region], array.dtype)
    with array.open_reader() as read:
        return read(region, out)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "file_options", [{}, {"libver": "latest"}, {"userblock_size": 512}], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_regions_equal_the_written_values(tmp_path, rng, layout, file_options):
    for index, dtype in enumerate(["<f4", ">i8", "u1", "?"]):
        values = rng.integers(0, 3 if dtype == "?" else 200, (100, 6)).astype(dtype)
        path = tmp_path / f"{index}.h5"
        with h5py.File(path, "w", **file_options) as file:
            dataset = file.create_dataset("x", values.shape, dtype, **LAYOUTS[layout])
            for start in 48, 0:  # The chunks are out of order, with other data between them.
                dataset[start:] = values[start:]
                file[f"other{start}"] = np.ones(5)
                file.flush()
        for rows in slice(0, 100), slice(5, 7), slice(16, 48), slice(47, 99):
            for columns in slice(0, 6), slice(1, 5):
                actual = read_region(open_array(path), rows, columns)
                assert_array_equal(actual, values[rows, columns])


@pytest.mark.parametrize("options", [{}, {"chunks": (64,)}, {"chunks": (64,), **GZIP}], ids=str)
@pytest.mark.parametrize("user_block_bytes", [0, 512])
def test_h5py_does_not_read_the_values(tmp_path, monkeypatch, options, user_block_bytes):
    with h5py.File(tmp_path / "x.h5", "w", userblock_size=user_block_bytes) as file:
        file.create_dataset("x", data=np.arange(1000), **options)
    monkeypatch.delattr(h5py.Dataset, "read_direct")
    assert_array_equal(read_region(open_array(tmp_path / "x.h5"), slice(3, 1000)), range(3, 1000))


@pytest.mark.parametrize("options", [{}, GZIP], ids=str)
def test_unallocated_chunks_have_the_fill_value(tmp_path, options):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (12,), "i4", chunks=(4,), fillvalue=7, **options)[4:8] = 1
    actual = read_region(open_array(tmp_path / "x.h5"), slice(0, 12))
    assert_array_equal(actual, np.repeat([7, 1, 7], 4))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("options", [GZIP, hdf5plugin.Zstd()], ids=["gzip", "zstd"])
def test_regions_span_several_batches(tmp_path, monkeypatch, rng, options, shuffle):
    monkeypatch.setattr(hdf5_chunks, "_BATCH_BYTES", 3 * 4 * 3 * 4)
    values = rng.integers(3, size=(50, 31), dtype=np.int32)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(4, 3), shuffle=shuffle, **options)
    with open_array(tmp_path / "x.h5").open_reader() as read:
        for region in np.s_[0:50, 0:31], np.s_[5:9, 2:31], np.s_[3:49, 30:31], np.s_[0:12, 3:6]:
            assert_array_equal(read(region, np.empty_like(values[region])), values[region])


@pytest.mark.parametrize(
    ("options", "compress"), [(GZIP, zlib.compress), (hdf5plugin.Zstd(), zstd.compress)]
)
def test_chunks_of_the_wrong_size_are_an_error(tmp_path, options, compress):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", (16,), "u1", chunks=(8,), **options)
        for offset, size in (0, 7), (8, 9):  # Their total size is correct.
            dataset.id.write_direct_chunk((offset,), compress(bytes(size)))
    with pytest.raises(InputError, match="x cannot be read: .* holds (7 bytes|fewer values)"):
        read_region(open_array(tmp_path / "x.h5"), slice(0, 16))


@pytest.mark.parametrize(
    ("options", "is_compressed"),
    [({"shuffle": True}, False), (GZIP, True), (hdf5plugin.Zstd(), True), (hdf5plugin.LZ4(), True)],
)
def test_plugin_filters_count_as_compression(tmp_path, options, is_compressed):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=np.zeros(100), **options)
    assert open_array(tmp_path / "x.h5").is_compressed == is_compressed


@pytest.mark.parametrize("length", [None, 4])
@pytest.mark.parametrize("encoding", ["ascii", "utf-8"])
def test_strings_are_decoded_as_utf8(tmp_path, encoding, length):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = np.array(["é".encode(), b"ab"], h5py.string_dtype(encoding, length))
    assert open_array(tmp_path / "x.h5")[:].tolist() == ["é", "ab"]


def test_invalid_utf8_is_an_input_error(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=[b"a\xff"], dtype=h5py.string_dtype())
    with pytest.raises(InputError, match="cannot be read.*invalid start byte"):
        open_array(tmp_path / "x.h5")[:]


def test_unallocated_dataset_after_a_user_block_has_the_fill_value(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w", userblock_size=512) as file:
        file.create_dataset("x", (4,), "i8", fillvalue=7)
    assert read_region(open_array(tmp_path / "x.h5"), slice(0, 4)).tolist() == [7] * 4


def test_space_padding_of_strings_is_removed(tmp_path):
    stored_type = h5py.h5t.FORTRAN_S1.copy()
    stored_type.set_size(4)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", stored_type, h5py.h5s.create_simple((2,)))
        file["x"][:] = np.array([b"ab", b"abcd"])
    assert open_array(tmp_path / "x.h5")[:].tolist() == ["ab", "abcd"]


def test_type_with_padding_bits_is_converted(tmp_path):
    stored_type = h5py.h5t.STD_I32LE.copy()
    stored_type.set_precision(16)
    stored_type.set_offset(8)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", stored_type, h5py.h5s.create_simple((3,)))
        file["x"][:] = 1, -2, 3
    assert_array_equal(read_region(open_array(tmp_path / "x.h5"), slice(0, 3)), [1, -2, 3])


@pytest.mark.parametrize("options", [{}, {"chunks": (4,)}], ids=str)
def test_unflushed_and_rewritten_values_are_read(tmp_path, options):
    path = tmp_path / "x.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.zeros(10), **options)
    array = open_array(path)
    assert not read_region(array, slice(0, 10)).any()
    with h5py.File(path, "r+") as file:
        dataset = file["x"]
        dataset[2] = 1
        assert_array_equal(read_region(array, slice(1, 4)), [0, 1, 0])
    with h5py.File(path, "w") as file:
        file["earlier"] = np.ones(1000)
        file.create_dataset("x", data=np.arange(10.0), **options)
    assert_array_equal(read_region(array, slice(0, 10)), range(10))


@pytest.mark.parametrize("options", [{}, {"chunks": (512,)}, {"chunks": (512,), **GZIP}], ids=str)
def test_truncation_while_reading_is_an_error(tmp_path, rng, options):
    path = tmp_path / "x.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=rng.random(10_000), **options)
    with open_array(path).open_reader() as read:
        os.truncate(path, path.stat().st_size // 2)
        with pytest.raises(InputError, match="x cannot be read: the file ends before byte"):
            read((slice(0, 10_000),), np.empty(10_000))
