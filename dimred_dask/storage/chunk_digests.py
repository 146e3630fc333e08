"""A digest of the content of local Zarr arrays, from the checksums that end their chunk files.

It changes whenever Zarr writes other values or metadata, and not when the store is copied. A chunk
whose values do not match its checksum keeps the digest, but raises an error when it is read.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

_CHECKSUM_BYTES = 4  # The size of a CRC-32C, and of the content checksum of a Zstandard frame.
_METADATA_FILE = "zarr.json"
_DIGEST_BYTES = 16


def list_array_files(root: Path, array_keys: Iterable[str]) -> list[str]:
    """Return the metadata and chunk files of the arrays `array_keys`, relative to `root`."""
    keys: list[str] = []
    for array_key in array_keys:
        for directory, _, names in (root / array_key).walk(follow_symlinks=True):
            prefix = directory.relative_to(root).as_posix()
            keys += (
                f"{prefix}/{name}" for name in names if name.isdigit() or name == _METADATA_FILE
            )
    return keys


def sum_file_digests(root: Path, keys: Sequence[str]) -> int:
    """Return the sum of the digests of the files `keys`, which is independent of their order."""
    total = 0
    for key in keys:
        with (root / key).open("rb", buffering=0) as file:
            if not key.endswith(_METADATA_FILE):
                file.seek(max(file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES, 0))
            content = f"{key} {file.tell()} ".encode() + file.read()
        total += int.from_bytes(hashlib.blake2b(content, digest_size=_DIGEST_BYTES).digest())
    return total
