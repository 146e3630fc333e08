"""Threads for parsing a file that must be read sequentially, such as text or a gzip stream."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

PARSER_THREAD_BYTES = 50_000_000  # An upper bound for one batch, with its temporaries.
_MAX_DEFAULT_THREADS = 8  # The limit outside a job, where no memory budget sets one.

_thread_limit = ContextVar[int | None]("parser_thread_limit", default=None)


@contextmanager
def limit_parser_threads(thread_count: int) -> Iterator[None]:
    """Make `parse_in_threads` use `thread_count` threads inside the context."""
    token = _thread_limit.set(thread_count)
    try:
        yield
    finally:
        _thread_limit.reset(token)


def get_parser_thread_count() -> int:
    """Return the number of threads that `parse_in_threads` may use."""
    return _thread_limit.get() or min(os.process_cpu_count() or 1, _MAX_DEFAULT_THREADS)


def parse_in_threads[Batch, Result](
    parse: Callable[[Batch], Result], batches: Iterable[Batch], threads_per_batch: int = 1
) -> Iterator[Result]:
    """Yield the results of `parse` in order, reading ahead one of `batches` for each thread.

    The thread count is divided by `threads_per_batch`, for batches that need that many times the
    usual memory.
    """
    thread_count = get_parser_thread_count() // threads_per_batch
    if thread_count <= 1:
        yield from map(parse, batches)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(parse, batches, buffersize=thread_count)
