"""The interface of arrays in any storage format, which are read by region into a buffer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import product
from typing import Self

import numpy as np

from ..errors import DimredError, InputError
from .scratch import is_disk_full

Region = tuple[slice, ...]
# The chunks along one axis: their common length, or the start of each followed by the last stop.
AxisGrid = int | np.ndarray
# Returns a region's values, in the buffer (which has the region's shape) or in another array.
RegionReader = Callable[[Region, np.ndarray], np.ndarray]
# Decodes the chunk at a grid index into the buffer. Returns False to request the fallback.
ChunkDecoder = Callable[[tuple[int, ...], np.ndarray], bool]


class StoredArray(ABC):
    """An array in a file, an object store or memory. `name` identifies it in messages."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...]  # The unit of decoding.
    in_memory = False
    is_compressed = False

    @property
    def chunk_bytes(self) -> int:
        return int(np.prod(self.chunks)) * self.dtype.itemsize

    @abstractmethod
    def __getitem__(self, rows: slice) -> np.ndarray:
        """Read `rows` with the format's library. This supports every dtype, including strings."""

    @abstractmethod
    def open_reader(self) -> AbstractContextManager[RegionReader]:
        """Open a fast `RegionReader` for numeric values. It is not thread-safe."""

    def restrict_to_region(self, region: Region) -> Self:
        """Return the smallest array that a worker needs in order to read `region`."""
        return self

    def align_slab_bounds(self, bounds: np.ndarray, axis: int) -> np.ndarray:
        """Return `bounds`, adjusted to irregular chunks. No slab is longer than the longest one."""
        return bounds

    def count_unwritten_chunks(self) -> int:
        """Return the number of chunks that the storage lacks, which read as the fill value."""
        return 0

    def find_absent_chunks(self, start: int, values: np.ndarray) -> Iterator[tuple[slice, str]]:
        """Yield the slice of `values` and the file name for each absent chunk.

        `values` were read from this one-dimensional array at index `start`.
        """
        return iter(())


class MemoryArray(StoredArray):
    """A NumPy array. `origin` is the index of its first element in its parent array."""

    in_memory = True

    def __init__(
        self, name: str, values: np.ndarray, origin: tuple[int, ...] | None = None
    ) -> None:
        self.name = name
        self.shape = values.shape
        self.dtype = values.dtype
        self.chunks = (1,) * values.ndim
        self._values = values
        self._origin = origin or (0,) * values.ndim

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._values[rows]

    def _get_view(self, region: Region) -> np.ndarray:
        local_region = tuple(
            slice(axis_slice.start - offset, axis_slice.stop - offset)
            for axis_slice, offset in zip(region, self._origin, strict=True)
        )
        return self._values[local_region]

    @contextmanager
    def open_reader(self) -> Iterator[RegionReader]:
        yield lambda region, _: self._get_view(region)

    def restrict_to_region(self, region: Region) -> Self:
        origin = tuple(axis_slice.start for axis_slice in region)
        return type(self)(self.name, self._get_view(region), origin)


@contextmanager
def translate_read_errors(name: object) -> Iterator[None]:
    """Convert any decoder's exception in the context to an `InputError` about the file `name`."""
    try:
        yield
    except DimredError, MemoryError:
        raise
    except Exception as error:
        if is_disk_full(error):  # From writing a scratch copy, which the job reports as such.
            raise
        raise InputError(
            f"{name} cannot be read: {error}. If it is corrupt or truncated, copy it again."
        ) from error


def create_chunk_reader(
    array: StoredArray,
    decode: ChunkDecoder,
    fallback_read: RegionReader,
    grid: Sequence[AxisGrid] | None = None,
) -> RegionReader:
    """Return a `RegionReader` that calls `decode` for each chunk of a region.

    A chunk is decoded directly into the output if that is contiguous and has the chunk's shape.
    `fallback_read` reads the chunks for which `decode` returns False. `grid` defaults to the
    regular grid of `array.chunks`.
    """
    buffer = np.empty(0, array.dtype)
    buffered_index = None  # Consecutive regions can overlap the same chunk.

    def read_region(region: Region, out: np.ndarray) -> np.ndarray:
        nonlocal buffer, buffered_index
        axis_overlaps = map(_iter_chunk_overlaps, region, grid or array.chunks, strict=True)
        for overlaps in product(*axis_overlaps):
            chunk_index, shape, in_array, in_chunk, in_out = zip(*overlaps, strict=True)
            target = out[in_out]
            if target.shape == shape and target.flags.c_contiguous:
                is_decoded = decode(chunk_index, target)
            else:
                if len(buffer) < math.prod(shape):
                    buffer = np.empty(max(math.prod(shape), math.prod(array.chunks)), array.dtype)
                chunk = buffer[: math.prod(shape)].reshape(shape)
                is_decoded = chunk_index == buffered_index or decode(chunk_index, chunk)
                buffered_index = chunk_index if is_decoded else None
                if is_decoded:
                    target[...] = chunk[in_chunk]
            if not is_decoded:
                target[...] = fallback_read(in_array, np.empty(target.shape, array.dtype))
        return out

    return read_region


def iter_chunk_ranges(start: int, stop: int, grid: AxisGrid) -> Iterator[tuple[int, int, int]]:
    """Yield the index, the start and the stop of each chunk that overlaps `start` to `stop`."""
    if isinstance(grid, np.ndarray):
        for index in range(grid.searchsorted(start, "right") - 1, grid.searchsorted(stop)):
            yield index, int(grid[index]), int(grid[index + 1])
    else:
        for index in range(start // grid, -(-stop // grid)):
            yield index, index * grid, (index + 1) * grid


def _iter_chunk_overlaps(
    requested: slice, grid: AxisGrid
) -> Iterator[tuple[int, int, slice, slice, slice]]:
    """Yield each chunk's index and length, and its overlap within array, chunk and output."""
    for index, chunk_start, chunk_stop in iter_chunk_ranges(requested.start, requested.stop, grid):
        start = max(requested.start, chunk_start)
        stop = min(requested.stop, chunk_stop)
        yield (
            index,
            chunk_stop - chunk_start,
            slice(start, stop),
            slice(start - chunk_start, stop - chunk_start),
            slice(start - requested.start, stop - requested.start),
        )
