"""Checksums and durable writes for directories that are immutable once written."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from isal.isal_zlib import crc32

from ..errors import CorruptionError

_CHECKSUM_FILE = "checksums.json"
_READ_BYTES = 1 << 22
_FSYNC_THREAD_COUNT = 8


def compute_checksum(content: bytes) -> str:
    """Return the CRC-32 of `content` as eight hexadecimal digits."""
    return f"{crc32(content):08x}"


def write_checksums(directory: Path) -> str:
    """Record the size and checksum of each file in `directory`, and flush all of it to disk.

    Return the checksum of the checksum file.
    """
    files = {
        file.relative_to(directory).as_posix(): _compute_size_and_checksum(file)
        for file in _list_files(directory)
    }
    checksum_json = json.dumps(files).encode()
    (directory / _CHECKSUM_FILE).write_bytes(checksum_json)
    fsync_tree(directory)
    fsync_path(directory.parent)
    return compute_checksum(checksum_json)


def verify_checksums(directory: Path, expected_checksum: str, read_chunks: bool) -> list[str]:
    """Return a message for each file in `directory` that changed after `write_checksums`.

    `expected_checksum` is the return value of `write_checksums`. Sizes are always compared. Unless
    `read_chunks` is true, only JSON files are read: Zarr chunks have their own checksums, which
    each read verifies.
    """
    try:
        checksum_json = (directory / _CHECKSUM_FILE).read_bytes()
    except OSError as error:
        return [_describe_read_error(directory / _CHECKSUM_FILE, error)]
    if compute_checksum(checksum_json) != expected_checksum:
        return [f"{directory / _CHECKSUM_FILE} does not match its checksum"]
    messages = []
    for name, (size, file_checksum) in json.loads(checksum_json).items():
        file = directory / name
        try:
            actual_size = file.stat().st_size
            if actual_size != size:
                messages.append(f"{file} has {actual_size:,} bytes, expected {size:,}")
            elif read_chunks or file.suffix == ".json":
                _, actual_checksum = _compute_size_and_checksum(file)
                if actual_checksum != file_checksum:
                    messages.append(f"{file} does not match its checksum")
        except OSError as error:
            messages.append(_describe_read_error(file, error))
    return messages


def _describe_read_error(file: Path, error: OSError) -> str:
    is_missing = isinstance(error, FileNotFoundError)
    return f"{file} is missing" if is_missing else f"{file} cannot be read: {error.strerror}"


def check_integrity(directory: Path, expected_checksum: str, remedy: str) -> None:
    """Raise `CorruptionError`, ending with `remedy`, if a file size or the metadata changed."""
    messages = verify_checksums(directory, expected_checksum, read_chunks=False)
    if messages:
        raise CorruptionError(f"{messages[0]}. {remedy}")


def replace_file(file: Path, content: bytes) -> None:
    """Replace the content of `file` atomically and durably. Concurrent writers are unsupported."""
    temporary_file = file.with_name(f"{file.name}.new")
    temporary_file.write_bytes(content)
    fsync_path(temporary_file)
    temporary_file.replace(file)
    fsync_path(file.parent)


def fsync_path(path: Path) -> None:
    """Flush a file, or the entries of a directory, to disk."""
    if os.name == "posix" or path.is_file():  # Windows cannot open a directory.
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def fsync_tree(directory: Path) -> None:
    """Flush `directory` and everything below it to disk."""
    # The file system commits concurrent requests together.
    with ThreadPoolExecutor(_FSYNC_THREAD_COUNT) as pool:
        list(pool.map(fsync_path, [*directory.rglob("*"), directory]))


def _list_files(directory: Path) -> list[Path]:
    return sorted(filter(Path.is_file, directory.rglob("*")))


def _compute_size_and_checksum(file: Path) -> tuple[int, str]:
    size = 0
    crc = 0
    with file.open("rb") as handle:
        for buffer in iter(partial(handle.read, _READ_BYTES), b""):
            size += len(buffer)
            crc = crc32(buffer, crc)
    return size, f"{crc:08x}"
