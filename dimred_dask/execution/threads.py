"""Execution of graphs on threads of this process."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import dask.local
import dask.threaded
from dask.callbacks import Callback
from dask.system import CPU_COUNT

from .blas import apply_blas_limit_to_current_thread, get_blas_limit, limit_blas_threads
from .config import ExecutionConfig
from .dask_settings import select_thread_count
from .graphs import Graph
from .memory import MemoryBudget, get_default_budget, get_resident_bytes
from .workers import set_cancel_event


class _ThreadPool(ThreadPoolExecutor):
    """Threads with the current BLAS limit, whose tasks can be cancelled cooperatively."""

    def __init__(self, thread_count: int) -> None:
        self.settings = thread_count, get_blas_limit()
        self._cancel_event = threading.Event()
        super().__init__(
            thread_count, initializer=_initialize_thread, initargs=(self._cancel_event,)
        )

    def cancel_and_join(self) -> None:
        self._cancel_event.set()
        self.shutdown()


class ThreadScheduler:
    """Runs graphs on a thread pool. It has the same interface as the cluster scheduler.

    Consecutive graphs share the pool, because starting threads takes longer than a small graph.
    """

    is_remote = False
    shares_disk = True
    has_grown = False
    min_concurrency = 1
    tasks_per_thread = 1

    def __init__(self, config: ExecutionConfig) -> None:
        self.thread_count = select_thread_count(config.workers)
        self.budget = MemoryBudget(config.memory or get_default_budget())
        self.description = f"{self.thread_count} threads" if self.thread_count > 1 else "1 thread"
        self._pool: _ThreadPool | None = None

    def run(
        self,
        graph: Graph,
        keys: list[Any],
        progress_keys: list[Any],
        advance_progress: Callable[[int], None],
        max_concurrency: int,
    ) -> list[Any]:
        """Compute and return `keys`, and report each completed progress key."""
        progress_key_set = set(progress_keys)

        def on_task_finished(key: Any, *_: Any) -> None:
            if key in progress_key_set:
                advance_progress(1)

        callbacks = [(None, None, None, on_task_finished, None), *Callback.active]
        with limit_blas_threads(max(1, min(self.thread_count, CPU_COUNT) // max_concurrency)):
            if max_concurrency == 1:
                return list(dask.local.get_sync(graph, keys, callbacks=callbacks))
            if self._pool is None or self._pool.settings != (max_concurrency, get_blas_limit()):
                self.close()
                self._pool = _ThreadPool(max_concurrency)
            try:
                return list(dask.threaded.get(graph, keys, pool=self._pool, callbacks=callbacks))
            except BaseException:
                self.close()  # No task may outlive an error or an interrupt.
                raise

    def close(self) -> None:
        """Cancel the running tasks, and wait for the threads to exit."""
        pool, self._pool = self._pool, None
        if pool:
            pool.cancel_and_join()

    def check_input(self, paths: Sequence[Any]) -> None:
        """Do nothing: threads can access the same paths as the caller."""

    def check_output(self, path: Any) -> None:
        """Do nothing: threads can access the same paths as the caller."""

    def annotate_placement(self, chains: list[list[Any]]) -> AbstractContextManager[None]:
        return nullcontext()

    def scale_concurrency(self, max_concurrency: int) -> int:
        return max_concurrency

    def measure_memory(self) -> int:
        return get_resident_bytes()

    def gather(self, results: Sequence[Any]) -> list[Any]:
        return list(results)


def _initialize_thread(cancel_event: threading.Event) -> None:
    set_cancel_event(cancel_event)
    apply_blas_limit_to_current_thread()
