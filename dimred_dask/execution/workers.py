"""Task cancellation, allocator tuning and file checks that run on workers."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .blas import limit_blas_threads
from .memory import find_libc_function, release_freed_memory
from .tls import patch_tls_close, uses_tls

# Parameter numbers of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TUNED_TRIM_BYTES = 64 << 20
_TUNED_MMAP_BYTES = 32 << 20
_DEFAULT_MMAP_BYTES = 128 << 10
_MIN_TUNED_WORKER_BYTES = 900_000_000  # A smaller worker cannot afford to retain freed memory.

_thread_state = threading.local()


def set_cancel_event(cancel_event: threading.Event) -> None:
    """Make `check_cancelled` raise on this thread once `cancel_event` is set."""
    _thread_state.is_cancelled = cancel_event.is_set


def check_cancelled() -> None:
    """Raise `CancelledError` if the task on this thread has been cancelled."""
    is_cancelled = getattr(_thread_state, "is_cancelled", None)
    if is_cancelled and is_cancelled():
        raise CancelledError


@contextmanager
def enter_worker_task() -> Iterator[None]:
    """Run a task on a cluster worker with one BLAS thread and cooperative cancellation.

    Dask itself lets a cancelled task run to completion.
    """
    from distributed import get_worker

    worker = get_worker()
    if uses_tls(worker.address):
        patch_tls_close()
    task = worker.state.tasks.get(worker.get_current_task())
    _thread_state.is_cancelled = lambda: task is None or task.state == "cancelled"
    try:
        with limit_blas_threads(1):
            yield
    finally:
        del _thread_state.is_cancelled


def ignore_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def has_cancelled_tasks(dask_worker: Any) -> bool:
    """Return whether `dask_worker` is still executing a cancelled task."""
    return any(task.state == "cancelled" for task in dask_worker.state.executing)


def tune_allocator(is_enabled: bool, dask_worker: Any) -> None:
    """Make glibc retain freed memory during a job, or restore its thresholds afterward.

    Dask's nanny sets MALLOC_TRIM_THRESHOLD_ so that glibc returns each freed block at once, and
    each new block then causes page faults. Workers without that setting, and those with a low
    memory limit, are not changed.
    """
    memory_limit = dask_worker.memory_manager.memory_limit
    has_spare_memory = not memory_limit or memory_limit >= _MIN_TUNED_WORKER_BYTES
    original_trim_bytes = _read_environment_bytes("MALLOC_TRIM_THRESHOLD_")
    mallopt = find_libc_function("mallopt")
    if mallopt and has_spare_memory and original_trim_bytes is not None:
        original_mmap_bytes = _read_environment_bytes("MALLOC_MMAP_THRESHOLD_")
        if original_mmap_bytes is None:
            original_mmap_bytes = _DEFAULT_MMAP_BYTES
        mallopt(_M_TRIM_THRESHOLD, _TUNED_TRIM_BYTES if is_enabled else original_trim_bytes)
        mallopt(_M_MMAP_THRESHOLD, _TUNED_MMAP_BYTES if is_enabled else original_mmap_bytes)
    release_freed_memory()


def _read_environment_bytes(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def find_missing_paths(paths: Sequence[Any]) -> list[str]:
    """Return the `paths` that do not exist on this machine."""
    return [str(path) for path in paths if not path.exists()]


def is_directory_shared(probe_file: Path) -> bool:
    """Return whether `probe_file` exists on this machine and its directory is writable."""
    return probe_file.exists() and os.access(probe_file.parent, os.W_OK)
