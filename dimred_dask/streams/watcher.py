"""Polls a directory and appends its new files to a stream, without moving or modifying them."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from ..errors import BudgetError, CorruptionError, InputError
from ..execution import ExecutionConfig
from ..notices import issue_warning
from ..readers.genotypes.plink_tables import TABLE_SUFFIXES, list_fileset
from ..readers.labeled_matrix import LabeledMatrix
from ..storage.result_group import is_result
from ..storage.stream_layout import is_stream
from .commits import Change
from .manifest import Manifest
from .operations import append_batches, open_batch_input
from .removal import describe_exclusion
from .watch_state import WatchState, describe_rejection

# Browsers, editors and copy tools give these suffixes to incomplete files.
_TEMPORARY_SUFFIXES = (
    ".part",
    ".partial",
    ".filepart",
    ".tmp",
    ".temp",
    ".crdownload",
    ".download",
    "~",
)
_HIDDEN_PREFIXES = (".", "~")
_MIN_POLL_SECONDS = 0.05
_MAX_POLL_SECONDS = 5

logger = logging.getLogger(__name__)


class _ExcludedFileError(Exception):
    """A watched file has the name of one from which samples were removed."""


@dataclass(frozen=True)
class _Observation:
    """The signature of a file, and the monotonic time at which it was first observed."""

    signature: str
    start_time: float


def watch_directory(
    path: Path,
    directory: Path,
    execution_config: ExecutionConfig,
    open_options: dict[str, Any] | None = None,
    settle: float = 2.0,
    once: bool = False,
) -> Iterator[Change]:
    """Append each complete file or store in `directory` to a stream, and yield the changes.

    A file that cannot be appended is recorded as rejected, and is retried when it changes.

    Parameters
    ----------
    path
        The stream directory.
    directory
        The directory to poll.
    execution_config
        The scheduler and the memory budget.
    open_options
        Keyword arguments for opening each file.
    settle
        A file is complete when it has been unchanged for this many seconds and no process has it
        open for writing.
    once
        Whether to return after the complete files are processed.
    """
    Manifest.read(path)  # Fail immediately if the stream is missing or corrupt.
    if not directory.is_dir() or directory.resolve().is_relative_to(path.resolve()):
        raise InputError(f"Cannot watch {directory}: it must be a directory outside the stream.")
    if not settle >= 0:  # Also rejects NaN.
        raise InputError(f"--settle (settle=) must be a non-negative number, not {settle}.")
    logger.info("Watching %s", directory)
    watch_state = WatchState(path)
    observations: dict[Path, _Observation] = {}
    attempted: set[tuple[Path, str]] = set()
    open_file = partial(open_batch_input, path, **(open_options or {}))
    poll_seconds = min(max(settle / 2, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
    while True:
        processed_entries = watch_state.read_entries()
        has_unsettled_files = False
        for file in _iterate_candidates(directory.resolve()):
            signature = _compute_signature(file)
            processed_signature = processed_entries.get(str(file), {}).get("signature")
            if signature is None or signature == processed_signature:
                continue
            if (file, signature) in attempted:
                continue
            if file not in observations or observations[file].signature != signature:
                observations[file] = _Observation(signature, time.monotonic())
            if time.monotonic() - observations[file].start_time < settle:
                has_unsettled_files = True
            elif not _is_open_for_writing(file):
                attempted.add((file, signature))
                change = _append_file(path, file, signature, execution_config, open_file)
                if change is not None:
                    yield change
        if once and not has_unsettled_files:
            return
        time.sleep(poll_seconds)


def _append_file(
    stream_path: Path,
    file: Path,
    signature: str,
    execution_config: ExecutionConfig,
    open_file: Callable[[Path], LabeledMatrix],
) -> Change | None:
    """Append `file` and record the outcome. Return None if it is rejected or excluded."""

    def check_not_excluded() -> None:
        if Manifest.read(stream_path).excludes_file(file):
            raise _ExcludedFileError

    def check_before_commit() -> None:
        # Check again, because `stream remove` may have run before the append acquired the lock.
        check_not_excluded()
        if _compute_signature(file) != signature:
            raise InputError(f"{file} changed while it was read.")

    watch_state = WatchState(stream_path)
    try:
        check_not_excluded()
        with execution_config.limit_parser_threads():
            data = open_file(file)
        missing_chunk_count = data.source.count_unwritten_chunks()
        if missing_chunk_count:
            raise InputError(
                f"{file} is missing {missing_chunk_count} of its chunk files, so it may be "
                "incomplete. If those chunks are all zero, add it with `dimred stream append`."
            )
        change = append_batches(
            stream_path, [data], execution_config, before_commit=check_before_commit
        )
    except _ExcludedFileError:
        # This is not recorded, because the path may identify a removed sample.
        logger.warning("%s", describe_exclusion(file))
        return None
    except CorruptionError:
        raise  # The stream is corrupt, so every other file would fail too.
    except InputError as error:
        # The next run may have a larger memory budget, so it retries the file.
        recorded_signature = None if isinstance(error, BudgetError) else signature
        watch_state.write_entry(file, recorded_signature, str(error))
        issue_warning(describe_rejection(str(file), str(error)))
        return None
    watch_state.write_entry(file, signature, reason=None)
    return change


def _iterate_candidates(directory: Path) -> Iterator[Path]:
    """Yield the entries of `directory`, except temporary files, PLINK tables and outputs."""
    for entry in sorted(directory.iterdir()):
        has_ignored_suffix = entry.name.lower().endswith((*_TEMPORARY_SUFFIXES, *TABLE_SUFFIXES))
        is_hidden = entry.name.startswith(_HIDDEN_PREFIXES)
        if not (has_ignored_suffix or is_hidden or _is_stream_or_result(entry)):
            yield entry


def _is_stream_or_result(path: Path) -> bool:
    with suppress(InputError):
        return is_stream(path) or is_result(path)
    return False


def _compute_signature(path: Path) -> str | None:
    """Return a string that changes with every write to the file, fileset or store at `path`.

    Return None for a broken link, or if a file is deleted during the scan.
    """
    try:
        stats = [file.stat() for file in (*list_fileset(path), *path.rglob("*"))]
    except OSError:
        return None
    total_bytes = sum(stat.st_size for stat in stats)
    last_change_ns = max(max(stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
    return f"{len(stats)} files, {total_bytes} bytes, at {last_change_ns}"


def _is_open_for_writing(path: Path) -> bool:
    """Return whether a local process has `path`, or a file below it, open for writing.

    Only Linux reports the mode of an open file. On other systems every open file counts.
    """
    for process in psutil.process_iter(["open_files"]):
        for file in process.info["open_files"] or ():
            if getattr(file, "mode", "w") != "r" and Path(file.path).is_relative_to(path):
                return True
    return False
