"""The chunk decoder returns the written values, and rejects a corrupt chunk or shard index."""

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ShardingCodec

from dimred_dask.errors import InputError
from dimred_dask.storage import zarr_chunks
from dimred_dask.storage.zarr_arrays import ZarrArray

VALUES = np.arange(1000, dtype=np.uint16)
ENCODINGS = {
    "checksum": {"compressors": Crc32cCodec()},
    "lz4": {"compressors": (BloscCodec(cname="lz4"), Crc32cCodec())},
    "compressed shards": {"shards": (800,), "compressors": (BloscCodec(), Crc32cCodec())},
    **{
        f"index at {location}": {
            "serializer": ShardingCodec(
                chunk_shape=(100,),
                codecs=[BytesCodec(), Crc32cCodec()],
                index_location=location,
            ),
            "compressors": None,
        }
        for location in ("start", "end")
    },
}
CORRUPTIONS = {
    "first byte": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "last byte": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "truncated": lambda data: data[:-2],
    "empty": lambda _: b"",
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("min_mapped_bytes", [1, 10**6], ids=["mapped", "copied"])
def test_corrupt_file_is_named_in_the_error(
    monkeypatch, tmp_path, encoding, corruption, min_mapped_bytes
):
    monkeypatch.setattr(zarr_chunks, "_MIN_MAPPED_BYTES", min_mapped_bytes)
    array = zarr.create_array(tmp_path, data=VALUES, chunks=(400,), **ENCODINGS[encoding])

    def read_values():
        with ZarrArray("x", array).open_reader() as read:
            return read((slice(50, 1000),), np.empty(950, np.uint16))

    assert_array_equal(read_values(), VALUES[50:])
    chunk_file = tmp_path / "c" / "1"
    chunk_file.write_bytes(CORRUPTIONS[corruption](chunk_file.read_bytes()))
    with pytest.raises(InputError, match=r"c/1 cannot be read"):
        read_values()
