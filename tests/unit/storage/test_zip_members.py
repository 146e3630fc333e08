"""Chunks are decoded directly from a zipped Zarr store."""

import pickle
import zipfile

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from dimred_dask.errors import InputError
from dimred_dask.storage.zarr_arrays import ZarrArray, open_zipped_zarr

VALUES = np.arange(60, dtype=np.float32).reshape(12, 5) * (np.arange(12) >= 2)[:, None]


def write_archive(directory, compression=zipfile.ZIP_STORED, prefix="", **options):
    store = directory / "x.zarr"
    zarr.create_array(store, data=VALUES, chunks=(2, 5), **options)
    with zipfile.ZipFile(directory / "x.zip", "w", compression) as archive:
        for file in filter(lambda path: path.is_file(), store.rglob("*")):
            archive.write(file, f"{prefix}{file.relative_to(store)}")
    return directory / "x.zip"


def read_rows(array, start):
    with array.open_reader() as read:
        return read((slice(start, 12), slice(0, 5)), np.empty_like(VALUES[start:]))


@pytest.mark.parametrize("prefix", ["", "x.zarr/"])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("options", [{}, {"shards": (6, 5)}, {"zarr_format": 2}], ids=str)
def test_values_equal_the_written_ones(tmp_path, monkeypatch, options, compression, prefix):
    array = ZarrArray(
        "x", open_zipped_zarr(write_archive(tmp_path, compression, prefix, **options))
    )
    assert_array_equal(read_rows(array, 0), VALUES)  # The first chunk is all zeros, and absent.
    if compression == zipfile.ZIP_STORED or "shards" not in options:
        monkeypatch.delattr(zarr.Array, "get_basic_selection")
    assert_array_equal(read_rows(pickle.loads(pickle.dumps(array)), 3), VALUES[3:])


def test_checksum_of_the_archive_is_verified(tmp_path):
    path = write_archive(tmp_path, compressors=None)
    path.write_bytes(path.read_bytes().replace(VALUES[5].tobytes(), VALUES[6].tobytes()))
    with pytest.raises(InputError, match="x.zip/c/2/0 cannot be read: Bad CRC-32"):
        read_rows(ZarrArray("x", open_zipped_zarr(path)), 0)
