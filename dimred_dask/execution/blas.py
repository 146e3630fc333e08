"""Process-wide limits on BLAS threads.

Without a limit, BLAS would start one thread per core in every concurrent task.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_active_limits: list[int] = []  # The `thread_count` of each active `limit_blas_threads` context.
# The thread limit of each library before any context was entered, keyed by the library's path.
_original_limits: dict[str, int] = {}


@cache
def _get_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  Loads SciPy's separate BLAS, so that it is found.

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads(thread_count: int) -> Iterator[None]:
    """Limit BLAS to at most `thread_count` threads inside the context.

    The limit is process-wide, so the lowest of all active contexts applies. A lower limit of the
    user's, such as OPENBLAS_NUM_THREADS, is kept.
    """
    with _lock:
        if not _active_limits:
            for library in _get_controller().lib_controllers:
                _original_limits[library.filepath] = library.num_threads
        _active_limits.append(thread_count)
        _apply_limits()
    try:
        yield
    finally:
        with _lock:
            _active_limits.remove(thread_count)
            _apply_limits()


def get_blas_limit() -> int | None:
    """Return the lowest `thread_count` of the active `limit_blas_threads` contexts."""
    with _lock:
        return min(_active_limits, default=None)


def apply_blas_limit_to_current_thread() -> None:
    """Apply the active limit in the calling thread. MKL and OpenMP store it for each thread."""
    with _lock:
        _apply_limits()


def _apply_limits() -> None:
    controller = _get_controller()
    controller.limit(
        limits={path: min([limit, *_active_limits]) for path, limit in _original_limits.items()}
    )
    # After one thread sets a limit, threadpoolctl ignores all others until that thread exits a
    # ``with`` block.
    with controller.limit(limits=None):
        pass
