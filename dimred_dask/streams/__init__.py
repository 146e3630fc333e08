"""Streams: durable, versioned logs of row batches, with an incrementally updated model."""

from .commits import Change
from .inspection import read_options, read_status, verify_stream
from .operations import (
    append_batches,
    create_stream,
    open_batch_input,
    refit_stream,
    roll_back_stream,
)
from .removal import describe_exclusion, list_excluded_files, remove_batch, remove_samples
from .snapshots import compute_snapshot_model, create_snapshot
from .watcher import watch_directory

__all__ = [
    "Change",
    "append_batches",
    "compute_snapshot_model",
    "create_snapshot",
    "create_stream",
    "describe_exclusion",
    "list_excluded_files",
    "open_batch_input",
    "read_options",
    "read_status",
    "refit_stream",
    "remove_batch",
    "remove_samples",
    "roll_back_stream",
    "verify_stream",
    "watch_directory",
]
