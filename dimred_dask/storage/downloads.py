"""Local copies of remote files, for formats whose libraries read only local files."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import InputError
from .fingerprints import Fingerprinter
from .locations import Location, Url
from .scratch import create_scratch_error, get_temp_directory
from .temporary_arrays import ScratchDirectory

log = logging.getLogger(__name__)

# A gzipped prefix of this size decompresses to more than the head that identifies a format.
_PREFIX_BYTES = 1 << 20

# The download directories, keyed by the fingerprint of the remote files. They are kept until exit,
# because lazy scores and labels refer to a downloaded file only by its path.
_download_directories: dict[str | None, list[ScratchDirectory]] = {}


def download_files(
    files: Sequence[Url], scratch: Path | None, check_prefix: Callable[[Path], None] | None = None
) -> tuple[Path, Fingerprinter]:
    """Download `files`, which share one prefix, unless an up-to-date copy exists.

    Return the directory with the copies, and the fingerprinter of the remote files. If a server
    sends neither an ETag nor a modification time, a change cannot be detected. The files are then
    downloaded for each call, and the fingerprinter is that of the copies.

    `check_prefix` is called with the partial copy of the first file once that has `_PREFIX_BYTES`.
    It raises an exception to cancel the download.
    """
    fingerprinter = Fingerprinter.from_locations(*files)
    fingerprint = fingerprinter()
    directories = _download_directories.setdefault(fingerprint, [])
    has_validators = all(map(_has_validator, files))
    reusable_directories = (
        directory
        for directory in directories
        if has_validators and scratch in (None, directory.path.parent) and directory.path.exists()
    )
    try:
        directory = next(reusable_directories, None)
        if directory is None:
            directory = ScratchDirectory(scratch)
            for file in files:
                log.info("Downloading %s", file)
                check = check_prefix if file == files[0] else None
                download = partial(_download_object, file.key, directory.path / file.name, check)
                if file.send_request(download) is None:
                    raise InputError(f"{file} does not exist. Check the URL.")
            directories.append(directory)
    except OSError as error:
        raise create_scratch_error(scratch or get_temp_directory(), error) from error
    if not has_validators:
        return directory.path, Fingerprinter.from_locations(directory.path)
    return directory.path, fingerprinter.with_context(fingerprint)


def _has_validator(file: Url) -> bool:
    metadata = file.fetch_metadata() if file.bucket.is_http else None
    return metadata is None or bool(metadata["e_tag"] or metadata["last_modified"])


def _download_object(
    key: str, local_path: Path, check_prefix: Callable[[Path], None] | None, client: Any
) -> Path:
    response = client.get(key)
    with local_path.open("wb") as file:
        for piece in response.stream():
            file.write(piece)
            if check_prefix and file.tell() >= _PREFIX_BYTES:
                file.flush()
                check_prefix(local_path)
                check_prefix = None
    return local_path


def ensure_local_copy(location: Location, scratch: Path | None) -> Path:
    """Return `location` if it is local, and otherwise the path of a downloaded copy."""
    if not isinstance(location, Url):
        return location
    directory, _ = download_files([location], scratch)
    return directory / location.name
