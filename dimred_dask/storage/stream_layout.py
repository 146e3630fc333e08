"""The directory layout of a stream, which outputs must not overwrite and readers must detect."""

from pathlib import Path
from typing import TypeGuard

from .locations import Location

BATCHES_DIRECTORY = "batches"
STATES_DIRECTORY = "states"
BASELINES_DIRECTORY = "baselines"
FEATURES_DIRECTORY = "features"
MANIFEST_FILE = "manifest.json"
UNFINISHED_MARKER = "unfinished"  # Marks a directory in which the first version is being written.
# Exists from before the commit of a removal until all files with the removed rows are deleted.
REMOVAL_MARKER = "removing"


def is_stream(path: Location) -> TypeGuard[Path]:
    """Return whether `path` is the directory of a stream, even if its manifest is missing."""
    if not isinstance(path, Path):
        return False
    is_committed = (path / STATES_DIRECTORY).is_dir() and not (path / UNFINISHED_MARKER).exists()
    return (path / BATCHES_DIRECTORY).is_dir() and (
        is_committed or (path / MANIFEST_FILE).is_file()
    )
