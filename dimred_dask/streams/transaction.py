"""Write transactions on a stream.

A writer holds an exclusive lock, adds files that no manifest references, and commits by atomically
replacing the manifest. Unreferenced files are garbage collected at the end of each transaction.
"""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import DimredError, InputError
from ..notices import issue_warning
from ..storage.atomic_writes import check_output_location
from ..storage.checksums import fsync_path
from ..storage.locations import Location
from ..storage.stream_layout import (
    BASELINES_DIRECTORY,
    BATCHES_DIRECTORY,
    FEATURES_DIRECTORY,
    REMOVAL_MARKER,
    STATES_DIRECTORY,
    UNFINISHED_MARKER,
    is_stream,
)
from .manifest import Manifest, check_stream

RECIPE_FILES_DIRECTORY = "lists"  # Copies of the files that the recipe references.
_LOCK_FILE = "lock"
# Keeping the previous state avoids a rebuild for a rollback by one version.
_RETAINED_STATE_COUNT = 2

logger = logging.getLogger(__name__)


@contextmanager
def begin_transaction(path: Path) -> Iterator[Manifest]:
    """Lock the stream at `path` and yield its manifest. The caller commits a new one."""
    check_stream(path)
    with lock_stream(path):
        manifest = Manifest.read(path)
        try:
            yield manifest
        finally:
            # After an interrupt, only the manifest on disk shows whether the commit happened.
            _collect_garbage(Manifest.read(path))


@contextmanager
def begin_creation(path: Path, input_paths: Sequence[Location]) -> Iterator[None]:
    """Create and lock a stream directory, and clean it up unless the caller commits a manifest.

    `path` must be absent, empty, or left by an interrupted creation, and must not overlap
    `input_paths`.
    """
    _check_path_available(path)
    check_output_location(path, *input_paths)
    is_new_directory = not path.exists()
    try:
        with lock_stream(path):
            _check_path_available(path)  # A concurrent writer may have held the lock first.
            try:
                (path / UNFINISHED_MARKER).touch()
                _remove_subdirectories(path)
                (path / BATCHES_DIRECTORY).mkdir()
                (path / STATES_DIRECTORY).mkdir()
                fsync_path(path)
                fsync_path(path.resolve().parent)
                yield
            finally:
                if not Manifest.exists(path):
                    _remove_subdirectories(path)
                (path / UNFINISHED_MARKER).unlink(missing_ok=True)
    finally:
        with suppress(OSError):
            if is_new_directory and [entry.name for entry in path.iterdir()] == [_LOCK_FILE]:
                shutil.rmtree(path)


@contextmanager
def lock_stream(path: Path) -> Iterator[None]:
    """Hold the writer lock of the stream at `path`, and convert `OSError` to `DimredError`.

    The operating system releases the lock if the process dies.
    """
    lock = FileLock(path / _LOCK_FILE)
    try:
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logger.info("Waiting for another writer of %s", path)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        raise DimredError(
            f"{path} could not be written: {error}. No committed data is lost, and the command can "
            "be repeated."
        ) from error


def complete_interrupted_removal(path: Path) -> None:
    """Delete the files that a killed removal left, unless a writer is active and will do so."""
    if not (path / REMOVAL_MARKER).exists():
        return
    try:
        with FileLock(path / _LOCK_FILE, timeout=0):
            _collect_garbage(Manifest.read(path))
    except Timeout:
        pass
    except (DimredError, OSError) as error:  # A reader may have no write permission.
        issue_warning(f"An interrupted removal from {path} could not be completed: {error}")


def remove_directory(directory: Path) -> None:
    """Delete `directory` recursively if it exists."""
    if directory.exists():
        shutil.rmtree(directory)


def _remove_subdirectories(stream_path: Path) -> None:
    for name in BATCHES_DIRECTORY, STATES_DIRECTORY, BASELINES_DIRECTORY, RECIPE_FILES_DIRECTORY:
        remove_directory(stream_path / name)


def _check_path_available(path: Path) -> None:
    if is_stream(path):
        raise InputError(
            f"{path} is already a stream. Add rows with `dimred stream append`, or choose "
            "another path."
        )
    is_empty = path.is_dir() and all(entry.name == _LOCK_FILE for entry in path.iterdir())
    if path.exists() and not is_empty and not (path / UNFINISHED_MARKER).exists():
        raise InputError(f"{path} already exists. A stream requires a new or empty directory.")


def _collect_garbage(manifest: Manifest) -> None:
    """Delete the files that `manifest` does not reference, which also completes a removal.

    A batch that was rolled back is kept, because it may be the only copy and may have readers.
    """
    path = manifest.path
    directories = _list_garbage(manifest)
    if not (path / REMOVAL_MARKER).exists():
        for directory in directories:
            shutil.rmtree(directory, ignore_errors=True)  # These files only waste space.
        return
    try:
        fsync_path(path)  # A killed writer may have replaced the manifest without a sync.
        for directory in directories:
            shutil.rmtree(directory)
        for parent in {directory.parent for directory in directories}:
            fsync_path(parent)
        (path / REMOVAL_MARKER).unlink()
    except OSError as error:
        raise DimredError(
            f"Version {manifest.current_version.number} of {path} is committed, but files with "
            f"removed rows cannot be deleted: {error}. Correct that, then run `dimred stream "
            "verify` to delete them."
        ) from error


def _list_garbage(manifest: Manifest) -> list[Path]:
    path = manifest.path
    retained_numbers = {
        STATES_DIRECTORY: {
            version.number for version in manifest.versions[-_RETAINED_STATE_COUNT:]
        },
        BASELINES_DIRECTORY: {
            version.number for version in manifest.versions if version.baseline_checksum
        },
        BATCHES_DIRECTORY: set(range(manifest.next_batch)) - set(manifest.deleted_batches),
    }
    directories = [
        directory
        for name, numbers in retained_numbers.items()
        for number, directory in list_numbered_directories(path / name)
        if number not in numbers
    ]
    if manifest.features_checksum is None and (path / FEATURES_DIRECTORY).exists():
        directories.append(path / FEATURES_DIRECTORY)
    return directories


def list_numbered_directories(parent: Path) -> list[tuple[int, Path]]:
    """Return the number and the path of each batch, state or baseline directory in `parent`."""
    return [(int(entry.name), entry) for entry in parent.glob("*") if entry.name.isdecimal()]
