"""The framing of Zarr's vlen-utf8 chunks, which can be imported without Numba.

A chunk is its entry count, followed by each entry's byte count and UTF-8 bytes.
"""

from collections.abc import Sequence

COUNT_BYTES = 4  # Both counts are little-endian integers of this size.


def join_entries(entries: Sequence[bytes], entry_count: int, chunk_length: int) -> bytes:
    """Return the chunk of `entry_count` encoded `entries`, padded with empty strings."""
    padding = bytes(COUNT_BYTES * (chunk_length - entry_count))
    return b"".join([chunk_length.to_bytes(COUNT_BYTES, "little"), *entries, padding])
