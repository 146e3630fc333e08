"""Times reading a Zarr array with the chunk decoder of dimred-dask and with Zarr's own pipeline.

Each thread reads its part of the array, one block at a time, as the tasks of a pass do.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

from dimred_dask.storage.zarr_arrays import ZarrArray

from .arguments import parse_case_arguments
from .shapes import measure_min_time
from .tables import print_header, print_row

_VALUE_COUNT = 1 << 25
_BLOCK_LENGTH = 1 << 21
_LZ4 = BloscCodec(cname="lz4", shuffle="shuffle")
CASES = {
    "zstd": {"chunks": (1 << 21,), "compressors": ZstdCodec()},
    "zstd, small chunks in shards": {"chunks": (1 << 16,), "shards": (1 << 23,)},
    "lz4 and checksum": {"chunks": (1 << 19,), "compressors": (_LZ4, Crc32cCodec())},
    "checksum only": {"chunks": (1 << 19,), "compressors": Crc32cCodec()},
}


def sum_with_zarr(array, regions):
    return sum(int(array[region].sum()) for region in regions)


def sum_with_decoder(array, regions):
    buffer = np.empty(_BLOCK_LENGTH, array.dtype)
    with ZarrArray("array", array).open_reader() as read:
        return sum(int(read(region, buffer).sum()) for region in regions)


def sum_in_threads(sum_regions, array):
    thread_count = os.process_cpu_count()
    starts = range(0, _VALUE_COUNT, _BLOCK_LENGTH)
    regions = [(slice(start, start + _BLOCK_LENGTH),) for start in starts]
    region_groups = [regions[index::thread_count] for index in range(thread_count)]
    with ThreadPoolExecutor(thread_count) as pool:
        return sum(pool.map(partial(sum_regions, array), region_groups))


def main():
    counts = np.random.default_rng(0).geometric(0.6, _VALUE_COUNT).astype(np.float32)
    with parse_case_arguments("benchmarks.zarr_decoding", __doc__, CASES) as (names, directory):
        print_header("Encoding", "Zarr", "dimred-dask", "Speed-up")
        for name in names:
            path = directory / "decoding.zarr"
            array = zarr.create_array(path, data=counts, overwrite=True, **CASES[name])
            zarr_seconds, expected_sum = measure_min_time(sum_in_threads, sum_with_zarr, array)
            seconds, actual_sum = measure_min_time(sum_in_threads, sum_with_decoder, array)
            assert actual_sum == expected_sum
            speedup = zarr_seconds / seconds
            print_row(name, f"{zarr_seconds:.3f} s", f"{seconds:.3f} s", f"{speedup:.1f}×")


if __name__ == "__main__":
    main()
