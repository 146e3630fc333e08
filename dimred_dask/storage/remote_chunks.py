"""Reading of the compressed chunks of a remote Zarr array directly into the output buffer."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np

from .locations import Url
from .stored_array import (
    AxisGrid,
    Region,
    RegionReader,
    StoredArray,
    create_chunk_reader,
    iter_chunk_ranges,
    translate_read_errors,
)
from .zarr_chunks import ChunkFiles

_MAX_CONCURRENT_REQUESTS = 10  # The default of Zarr.


def create_remote_reader(
    array: StoredArray,
    url: Url,
    chunk_files: ChunkFiles,
    grid: tuple[AxisGrid, ...],
    read_absent: RegionReader,
) -> RegionReader:
    """Return a reader of the unsharded array at `url`, which has the encoding of `chunk_files`.

    It requests the chunks of a region concurrently, and decodes each one when it arrives.
    """

    def fetch_chunk(chunk_index: tuple[int, ...]) -> tuple[Url, bytes | None]:
        chunk_url = url / chunk_files.metadata.encode_chunk_key(chunk_index)
        return chunk_url, chunk_url.send_request(lambda client: client.get(chunk_url.key).bytes())

    def read_region(region: Region, out: np.ndarray) -> np.ndarray:
        axis_indices = (
            [index for index, _, _ in iter_chunk_ranges(extent.start, extent.stop, axis_grid)]
            for extent, axis_grid in zip(region, grid, strict=True)
        )
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            responses = pool.map(
                fetch_chunk, product(*axis_indices), buffersize=_MAX_CONCURRENT_REQUESTS
            )

            # The chunk reader below has no buffered chunk, so it calls `decode` exactly once for
            # each chunk of `region`, in the order of `responses`.
            def decode(_: tuple[int, ...], chunk: np.ndarray) -> bool:
                chunk_url, content = next(responses)
                if content is None:
                    return False
                with translate_read_errors(chunk_url):
                    encoded = np.frombuffer(content, np.uint8)
                    chunk_files.codecs.decompress(encoded, chunk.reshape(-1).view(np.uint8))
                return True

            return create_chunk_reader(array, decode, read_absent, grid)(region, out)

    return read_region
