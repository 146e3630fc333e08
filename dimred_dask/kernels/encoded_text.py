"""Kernels for UTF-8 strings that are byte ranges of one buffer, each with a start and a length."""

import numpy as np

from .jit import kernel

LENGTH_BYTES = 4  # The size of the little-endian byte count that precedes a vlen-utf8 entry.


@kernel
def locate_entries(
    chunk: np.ndarray, skipped_count: int, starts: np.ndarray, lengths: np.ndarray
) -> bool:
    """Fill `starts` and `lengths` from the entries of a vlen-utf8 `chunk` after `skipped_count`.

    Return False if the chunk ends before the last of those entries.
    """
    offset = LENGTH_BYTES  # The chunk starts with its entry count.
    for index in range(-skipped_count, len(starts)):
        if offset + LENGTH_BYTES > len(chunk):
            return False
        length = np.int64(0)
        for byte_index in range(LENGTH_BYTES):
            length |= np.int64(chunk[np.uint64(offset + byte_index)]) << 8 * byte_index
        offset += LENGTH_BYTES
        if index >= 0:
            starts[index] = offset
            lengths[index] = length
        offset += int(length)
    return offset <= len(chunk)


@kernel
def copy_strings(
    data: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    out: np.ndarray,
    out_starts: np.ndarray,
) -> None:
    """Copy the bytes of each string to its offset in `out`."""
    for index in range(len(starts)):
        start = np.uint64(starts[index])
        out_start = np.uint64(out_starts[index])
        for offset in range(np.uint64(lengths[index])):
            out[out_start + offset] = data[start + offset]


@kernel
def hash_strings(
    data: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray
) -> None:
    """Write a 64-bit hash of each string to the unsigned array `out`."""
    for index in range(len(starts)):
        start = np.uint64(starts[index])
        state = np.uint64(0xBF58476D1CE4E5B9)
        for offset in range(np.uint64(lengths[index])):
            state = (state ^ np.uint64(data[start + offset])) * np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(29)
        out[index] = state
