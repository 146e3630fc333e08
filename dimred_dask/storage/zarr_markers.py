"""Detection of Zarr stores by their metadata files, without the slow import of Zarr."""

from contextlib import suppress
from typing import Literal

from ..errors import InputError
from .locations import Location, Url

ZarrFormat = Literal[2, 3]

ZARR_METADATA_FILES = "zarr.json", ".zarray", ".zgroup"


def is_zarr(path: Location) -> bool:
    """Return whether `path` is a Zarr array or group."""
    return detect_zarr_format(path) is not None


def detect_zarr_format(path: Location) -> ZarrFormat | None:
    """Return the format version of the Zarr array or group at `path`, or None if it is neither."""
    if not (isinstance(path, Url) and path.bucket.is_http):
        markers = (name for name in ZARR_METADATA_FILES if (path / name).is_file())
    elif path.suffix == ".zarr" or not _is_web_file(path):
        markers = (name for name in ZARR_METADATA_FILES if _is_zarr_metadata(path / name))
    else:
        return None
    marker = next(markers, None)
    if marker is None:
        return None
    return 3 if marker == "zarr.json" else 2


def _is_web_file(url: Url) -> bool:
    """Return whether `url` is a file. For a directory, a server sends HTML or refuses access."""
    with suppress(InputError):
        metadata = url.fetch_metadata()
        return metadata is not None and "html" not in (metadata["content_type"] or "")
    return False


def _is_zarr_metadata(url: Url) -> bool:
    """Return whether `url` holds Zarr metadata. Some servers send the same page for any path."""
    with suppress(InputError):
        head = url.send_request(lambda client: client.get(url.key, {"range": (0, 64)}).bytes())
        return head is not None and head.lstrip().startswith(b"{")
    return False
