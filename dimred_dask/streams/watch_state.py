"""The record of the files that the directory watcher has processed.

Losing the record costs only time, because appending a stored batch again changes nothing.
"""

import json
from collections.abc import Callable, Collection
from pathlib import Path

from ..storage.checksums import replace_file
from .manifest import digest_file_name
from .transaction import lock_stream

_STATE_FILE = "watched.json"
_ERASED_REASON = "The reason named removed samples or their batch, and was erased."


def describe_rejection(path: str, reason: str) -> str:
    """Return the warning for a watched file that could not be appended."""
    return f"Rejected {Path(path).name}, which is not in the stream: {reason}"


class WatchState:
    """The file `watched.json` of a stream.

    It maps each processed path to its ``signature`` when it was processed, and to the ``reason``
    for which it was rejected, which is null for an accepted file.
    """

    def __init__(self, stream_path: Path) -> None:
        self._stream_path = stream_path
        self._file = stream_path / _STATE_FILE

    def read_entries(self) -> dict[str, dict[str, str | None]]:
        """Return all entries by path, or an empty dict if the file is missing or invalid."""
        try:
            return json.loads(self._file.read_bytes())
        except FileNotFoundError, ValueError:
            return {}

    def read_rejected_files(self) -> dict[str, str]:
        """Return the reason for the rejection of each rejected file that still exists."""
        reasons = {path: entry["reason"] for path, entry in self.read_entries().items()}
        return {path: reason for path, reason in reasons.items() if reason and Path(path).exists()}

    def write_entry(self, path: Path, signature: str | None, reason: str | None) -> None:
        """Record that `path` was processed. With `signature=None`, the next run retries it."""
        with lock_stream(self._stream_path):
            entries = self.read_entries()
            entries[str(path)] = {"signature": signature, "reason": reason}
            self._write_entries(entries)

    def erase_entries(
        self, excluded_files: Collection[str], is_sensitive: Callable[[str], bool]
    ) -> None:
        """Delete the entries of `excluded_files`, and each reason that `is_sensitive`.

        The caller must hold the lock of the stream.
        """
        entries = {
            path: entry
            for path, entry in self.read_entries().items()
            if digest_file_name(Path(path)) not in excluded_files
        }
        for entry in entries.values():
            if entry["reason"] and is_sensitive(entry["reason"]):
                entry["reason"] = _ERASED_REASON
        # Writing also replaces the temporary file of a killed watcher.
        if any(self._stream_path.glob(f"{_STATE_FILE}*")):
            self._write_entries(entries)

    def _write_entries(self, entries: dict[str, dict[str, str | None]]) -> None:
        replace_file(self._file, json.dumps(entries, indent=1).encode())
