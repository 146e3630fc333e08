"""Outputs are written to a staging location and then published, so none is ever partial."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import DimredError, InputError
from .checksums import fsync_path, fsync_tree
from .downloads import ensure_local_copy
from .locations import Location, Url, require_local_path
from .ownership import (
    StoreType,
    check_no_collisions,
    check_no_foreign_nodes,
    find_foreign_keys,
    get_store_type,
)
from .remote_writes import PrefixContents, check_writable, stage_remote_store
from .scratch import get_error_cause, is_disk_full, use_private_directory
from .stream_layout import is_stream

_NON_ZARR_SUFFIXES = (
    ".h5ad",
    ".h5",
    ".loom",
    ".csv",
    ".tsv",
    ".txt",
    ".xlsx",
    ".npy",
    ".npz",
    ".zip",
)
_STAGING_PREFIX = ".dimred-"
_HEADER_BYTES = 1 << 16


def check_output(
    path: Location,
    overwrite: bool,
    *inputs: Location | None,
    store_type: StoreType = StoreType.RESULT,
) -> None:
    """Raise `InputError` if the store `path` cannot be written or would destroy other data."""
    check_output_location(path, *inputs)
    _check_replaceable(path, overwrite, store_type)
    if path.suffix.lower() in _NON_ZARR_SUFFIXES:
        raise InputError(
            f"The output is a Zarr store, but {path.name} has the suffix of another format. Use "
            "the suffix .zarr."
        )
    if isinstance(path, Url):
        check_writable(path)


def _check_replaceable(path: Location, overwrite: bool, store_type: StoreType) -> set[str]:
    """Raise `InputError` unless `path` is absent or may be replaced.

    Return the keys of the files in it that this package did not write, which a replacement keeps.
    """
    store = path
    note = ""
    if isinstance(path, Url):
        contents = PrefixContents(path)
        if contents.backup and not contents.has_root_metadata:
            store = contents.backup
            note = f" (an interrupted run left it in {store})"
        elif not (
            contents.has_root_metadata or contents.keys - contents.leftover_keys or path.is_file()
        ):
            return set()
    elif not os.path.lexists(path):
        try:  # Restore the backup of a run that was killed between its two renames.
            _get_backup_path(path.resolve()).rename(path)
        except OSError:
            return set()
    if not overwrite:
        raise InputError(
            f"{path} already exists{note}. Choose another path, or replace it with --overwrite "
            "(overwrite=True)."
        )
    if isinstance(path, Path) and path.suffix == ".zarr" and _is_empty_output(path):
        return set()
    existing_type = get_store_type(store)
    if not store_type.can_replace(existing_type):
        description = f"but {existing_type}" if existing_type else "that dimred-dask wrote"
        raise InputError(
            f"{path} is not {store_type} {description}, so it is not replaced. Choose another "
            "path, or delete it yourself."
        )
    keys = contents.keys - contents.leftover_keys if isinstance(path, Url) else _list_keys(path)
    foreign_keys = find_foreign_keys(store, keys)
    check_no_foreign_nodes(path, foreign_keys)
    return foreign_keys


def _is_empty_output(path: Path) -> bool:
    """Return whether `path` is a dangling symbolic link or an empty directory."""
    with suppress(OSError):
        return not path.resolve().exists(follow_symlinks=False) or not any(path.iterdir())
    return False


def _list_keys(store: Path) -> set[str]:
    """Return the relative paths of all files and symbolic links below `store`."""

    def raise_unreadable(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed, so {store} is not replaced.")

    root = store.resolve()
    return {
        (directory / name).relative_to(root).as_posix()
        for directory, _, names in root.walk(on_error=raise_unreadable)
        for name in names
    }


def check_output_location(path: Location, *inputs: Location | None) -> None:
    """Raise `InputError` if `path` is not writable, or overlaps one of `inputs` or a stream."""
    resolved_path = path.resolve()
    for input_path in filter(None, inputs):
        resolved_input = input_path.resolve()
        if _is_within(resolved_path, resolved_input) or _is_within(resolved_input, resolved_path):
            raise InputError(
                f"The output {path} overlaps the input {input_path}. Choose another path."
            )
    if isinstance(resolved_path, Url):
        if resolved_path.bucket.is_http or not resolved_path.key:
            raise InputError(f"{path} cannot be written. Use a key in a bucket, or a local path.")
        return
    require_local_path(path, "This output")
    stream = next(filter(is_stream, [resolved_path, *resolved_path.parents]), None)
    if stream:
        raise InputError(
            f"The output {path} would change the stream {stream}. Choose another path."
        )
    ancestor = next(parent for parent in resolved_path.parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"{path} cannot be written: {ancestor} is not a writable directory.")


def _is_within(inner: Any, outer: Location) -> bool:
    return isinstance(inner, Url) == isinstance(outer, Url) and inner.is_relative_to(outer)


def check_recorded_inputs(outputs: Iterable[Location], report: Mapping[str, Any]) -> None:
    """Refuse an existing output that is, or contains, an input that a result's `report` names.

    The working directory of the fit is not recorded, so a relative path matches as a suffix,
    unless it names another file in the current directory.
    """
    configured_paths = (report["config"].get("input") or {}).get("path", [])
    if isinstance(configured_paths, str):
        configured_paths = [configured_paths]
    for output in outputs:
        output_parts = PurePosixPath(str(output.resolve())).parts
        for recorded_path in filter(None, [report.get("input"), *configured_paths]):
            parts = tuple(part for part in PurePosixPath(recorded_path).parts if part != "..")
            # The input can be an array inside a store.
            store_ends = [end for end, part in enumerate(parts, 1) if part.endswith(".zarr")]
            is_input = any(output_parts[-end:] == parts[:end] for end in [*store_ends, len(parts)])
            if is_input and output.exists() and not _is_other_path(recorded_path, output):
                raise InputError(
                    f"The output {output} overlaps the input {recorded_path} of this result. "
                    "Choose another path."
                )


def _is_other_path(recorded_path: str, output: Location) -> bool:
    """Return whether `recorded_path` is an existing local path outside `output`."""
    path = Path(recorded_path)
    return path.exists() and not _is_within(path.resolve(), output.resolve())


@contextmanager
def stage_store(
    path: Location, overwrite: bool, store_type: StoreType = StoreType.RESULT
) -> Iterator[Any]:
    """Yield a staging location that is published as `path` if the `with` body succeeds.

    The location is a `Url` if `path` is one, and otherwise a `Path`.
    """
    check_output(path, overwrite, store_type=store_type)
    # The output is checked again before publishing, because another run can publish first.
    check_replaceable = partial(_check_replaceable, path, overwrite, store_type)
    if isinstance(path, Url):
        with stage_remote_store(path, check_replaceable) as prefix:
            yield prefix
        return
    resolved_path = path.resolve()
    with _create_staging_directory(path, resolved_path.parent) as staging_directory:
        new_store = staging_directory / "new"
        backup = _get_backup_path(resolved_path)
        yield new_store
        check_output_location(path)
        foreign_keys = check_replaceable()
        try:
            if resolved_path.exists():
                # The new store must be durable before the old one is removed.
                fsync_tree(new_store)
                _copy_foreign_files(resolved_path, new_store, foreign_keys)
                with suppress(FileNotFoundError):
                    backup.rename(staging_directory / "stale-backup")
                resolved_path.rename(backup)
            new_store.rename(resolved_path)
        finally:
            # On success the backup is deleted with the staging directory. Otherwise restore it.
            if os.path.lexists(backup):
                backup.rename(
                    staging_directory / "old" if resolved_path.exists() else resolved_path
                )


def _copy_foreign_files(old_store: Path, new_store: Path, foreign_keys: set[str]) -> None:
    """Copy the files at `foreign_keys`. A move would corrupt `old_store` if the run is killed."""
    if foreign_keys:
        check_no_collisions(old_store, foreign_keys, _list_keys(new_store))
    for key in foreign_keys:
        (new_store / key).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(old_store / key, new_store / key, follow_symlinks=False)
        if not (new_store / key).is_symlink():
            fsync_path(new_store / key)


def _get_backup_path(resolved_path: Path) -> Path:
    """Return where the old store is kept while `resolved_path` is replaced.

    It is outside the staging directory, which the next run deletes if this one is killed.
    """
    return resolved_path.with_name(f".{resolved_path.name}.replaced")


@contextmanager
def stage_files(
    files: Sequence[Location],
    overwrite: bool,
    *inputs: Location,
    description: str,
    is_earlier_output: Callable[[Sequence[Location]], bool],
) -> Iterator[list[Path]]:
    """Yield local paths to publish as `files`, in one directory, if the `with` body succeeds.

    Existing files are replaced only if `is_earlier_output(files)` recognizes them as an output
    of the same kind, which messages call `description`.
    """
    for file in files:
        check_output_location(file, *inputs)
    check_replaceable = partial(
        _check_files_replaceable, files, overwrite, description, is_earlier_output
    )
    check_replaceable()
    first_file = files[0]
    parent = first_file.parent if isinstance(first_file, Path) else None
    with _create_staging_directory(first_file, parent) as staging_directory:
        staged_paths = [staging_directory / file.name for file in files]
        yield staged_paths
        check_replaceable()
        for staged_path, file in zip(staged_paths, files, strict=True):
            if isinstance(file, Url):
                file.write(staged_path)
            else:
                staged_path.replace(file)


def _check_files_replaceable(
    files: Sequence[Location],
    overwrite: bool,
    description: str,
    is_earlier_output: Callable[[Sequence[Location]], bool],
) -> None:
    existing_files = [
        file
        for file in files
        if (file.exists() if isinstance(file, Url) else os.path.lexists(file))
    ]
    if existing_files and not overwrite:
        raise InputError(
            f"{existing_files[0]} already exists. Choose another path, or replace it with "
            "--overwrite (overwrite=True)."
        )
    for file in existing_files:
        is_empty = isinstance(file, Path) and file.is_file() and not file.stat().st_size
        if not (is_empty or (file.is_file() and is_earlier_output(files))):
            raise InputError(
                f"{file} is not {description} that dimred-dask wrote, so it is not replaced. "
                "Choose another path, or delete it yourself."
            )


def has_header(file: Location, pattern: str) -> bool:
    """Return whether `file` is readable and starts with a match of the regular expression."""
    with suppress(OSError):
        if file.is_file():
            with ensure_local_copy(file, None).open("rb") as handle:
                return re.match(pattern.encode(), handle.read(_HEADER_BYTES)) is not None
    return False


@contextmanager
def _create_staging_directory(output: Location, parent: Path | None) -> Iterator[Path]:
    """Yield a private directory in `parent`, and report an `OSError` as a failure of `output`."""
    try:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        with use_private_directory(parent, _STAGING_PREFIX) as staging_directory:
            yield staging_directory
    except OSError as error:
        if not is_disk_full(error):
            raise DimredError(f"{output} could not be written: {error}") from error
        directory = parent.absolute() if parent else "the temporary directory (TMPDIR)"
        raise DimredError(
            f"{output} could not be written: {get_error_cause(error)}. The disk is full, or a "
            f"quota is exceeded. Free space in {directory}, or choose another output; if scratch "
            "files fill that disk, move them with --scratch (scratch=)."
        ) from error
