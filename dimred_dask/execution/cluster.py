"""Execution of graphs on a Dask cluster, whose workers and scheduler may fail at any time."""

import logging
import math
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cloudpickle
from dask.base import annotate
from dask.task_spec import Task, TaskRef
from dask.tokenize import TokenizationError
from distributed import KilledWorker, as_completed

from ..errors import ClusterError, InputError
from ..storage.credentials import find_credentials
from ..version import __version__
from . import workers
from .blas import limit_blas_threads
from .cluster_memory import WorkerMemory, compute_cluster_budget
from .config import LOCAL_CLUSTER, ExecutionConfig, SchedulerConfig
from .credential_transfer import CredentialPlugin, check_encrypted
from .dask_settings import get_configured_client_bytes
from .graphs import Graph, create_unique_name, mark_complete
from .memory import get_default_budget, get_resident_bytes, release_freed_memory
from .tls import patch_tls_close, uses_tls

_POLL_SECONDS = 1.0  # The interval between health checks.
# Timeouts in seconds.
_SCHEDULER_TIMEOUT = 45  # For a reply from the scheduler.
_PAUSED_TIMEOUT = 30  # While all workers are paused.
_CANCEL_TIMEOUT = 10  # For cancelled tasks to stop.
_STARTUP_TIMEOUT = 60  # For the remaining workers, after the first has joined.
_MAX_PROGRESS_MARKERS = 200
# Extra tasks for workers that join later. They slow short passes, so a cluster of fixed size gets
# none.
_GROWING_TASKS_PER_THREAD = 4

log = logging.getLogger(__name__)


class ClusterScheduler:
    """Runs graphs through a Dask `client`, and monitors the cluster's health.

    `ClusterError` is raised after `worker_timeout` seconds with zero workers. The constructor
    waits up to `_STARTUP_TIMEOUT` for `expected_worker_count` workers, because the plan is sized
    for the workers that are present.
    """

    is_remote = True  # Tasks run in other processes, and may be retried.

    def __init__(
        self,
        client: Any,
        config: ExecutionConfig,
        worker_timeout: float,
        expected_worker_count: int,
    ) -> None:
        self._client = client
        self._config = config
        self._worker_timeout = worker_timeout
        self._address = client.scheduler.address
        self._workers: dict[str, dict[str, Any]] = {}
        self._listening_address = self._address  # Differs from `_address` behind a tunnel.
        self._credential_plugins: dict[str, CredentialPlugin] = {}  # Keyed by credential token.
        self._configured_workers: set[str] = set()
        self._last_poll_time = time.monotonic()
        # When the cluster last dropped to zero workers, and when all of its workers became paused.
        # Each is None while its condition is false.
        self._empty_since: float | None = None
        self._paused_since: float | None = None
        if uses_tls(self._address):
            patch_tls_close()
        self._poll_status()
        initial_worker_count = len(self._workers)
        # An adaptive cluster starts a worker only if a task is pending, and does not retire a
        # worker that holds a result. This placeholder task starts one worker and keeps it alive.
        self._placeholder = client.submit(int, key=create_unique_name("dimred-placeholder"))
        try:
            self._wait_for_workers(expected_worker_count)
            self._check_package()
            if uses_tls(self._listening_address):
                self._call_with_health_check(partial(client.run_on_scheduler, patch_tls_close))
            workers_memory = self._measure_workers()
        except BaseException:
            self._placeholder.release()
            raise
        worker_count = len(workers_memory)
        self.thread_count = sum(worker.thread_count for worker in workers_memory)
        self.description = (
            f"{worker_count} Dask workers" if worker_count > 1 else f"{worker_count} Dask worker"
        )
        self.budget, self.min_concurrency = compute_cluster_budget(workers_memory, config.memory)
        # A local cluster has a fixed size, and runs on the client's host.
        is_local = config.scheduler == LOCAL_CLUSTER
        if not is_local:
            client_limit = get_configured_client_bytes() or get_default_budget()
            self.budget = replace(self.budget, client_limit=client_limit)
        is_starting = initial_worker_count <= 1 and expected_worker_count == 1 and not is_local
        may_grow = is_starting or worker_count < expected_worker_count
        self.tasks_per_thread = _GROWING_TASKS_PER_THREAD if may_grow else 1

    def _wait_for_workers(self, expected_worker_count: int) -> None:
        """Wait for the expected workers, until `_STARTUP_TIMEOUT` after the first has joined."""
        if len(self._workers) >= expected_worker_count:
            return
        log.info("Waiting for workers to join %s", self._address)
        for _ in self._iter_completed([self._placeholder]):
            pass
        with suppress(TimeoutError):
            self._call_with_health_check(
                partial(self._client.wait_for_workers, expected_worker_count, _STARTUP_TIMEOUT)
            )

    def _measure_workers(self) -> list[WorkerMemory]:
        """Wait until there is at least one worker, and return the memory of each."""
        host_budgets = self.run_on_workers(get_default_budget)
        self._poll_status()  # Workers that were started together have all joined by now.
        while not self._workers:
            time.sleep(_POLL_SECONDS / 10)
            self._poll_status()
        min_host_budget = min(host_budgets.values(), default=get_default_budget())
        return [
            WorkerMemory(
                worker["host"],
                worker["nthreads"],
                worker["memory_limit"] or 0,
                host_budgets.get(name, min_host_budget),
            )
            for name, worker in self._workers.items()
        ]

    @property
    def has_grown(self) -> bool:
        """Whether workers have been added since the plan was made."""
        return self._current_thread_count > self.thread_count

    @property
    def _current_thread_count(self) -> int:
        return sum(worker["nthreads"] for worker in self._workers.values())

    def scale_concurrency(self, max_concurrency: int) -> int:
        """Scale `max_concurrency` up for the workers that have joined since the plan was made."""
        self._poll_status_if_due()
        return max(
            max_concurrency, max_concurrency * self._current_thread_count // self.thread_count
        )

    def measure_memory(self) -> int:
        """Return the resident bytes of the client and all workers."""
        return get_resident_bytes() + sum(
            worker["metrics"].get("memory", 0) for worker in self._workers.values()
        )

    @contextmanager
    def configure_workers(self) -> Iterator[None]:
        """Tune the workers' allocators. On exit, restore them and release the job's resources."""
        try:
            self._configured_workers.update(self._workers)
            self.run_on_workers(workers.tune_allocator, True)
            yield
        finally:
            self._placeholder.release()
            self.try_run_on_workers(workers.tune_allocator, False)
            self._unregister_credentials()

    def _configure_new_workers(self) -> None:
        """Check and tune the workers that have joined since the last pass."""
        if self._workers.keys() - self._configured_workers:
            self._configured_workers.update(self._workers)
            self._check_package()
            self.run_on_workers(workers.tune_allocator, True)

    def _send_credentials(self, value: Any) -> None:
        """Send the credentials that `value` references to all current and future workers."""
        scheduler = self._config.scheduler
        is_allowed = (
            isinstance(scheduler, SchedulerConfig) and scheduler.allow_unencrypted_credentials
        )
        for token, options in find_credentials(value).items():
            if token in self._credential_plugins:
                continue
            if not is_allowed:
                check_encrypted([self._address, self._listening_address, *self._workers])
            plugin = CredentialPlugin({token: options})
            self._credential_plugins[token] = plugin
            self._call_with_health_check(partial(self._client.register_plugin, plugin))

    def _unregister_credentials(self) -> None:
        """Remove the credentials from the scheduler.

        The workers keep them, because lazy scores are computed after the job.
        """
        for plugin in self._credential_plugins.values():
            with suppress(Exception):  # Cleanup must not mask the job's own error.
                unregister = partial(self._client.unregister_worker_plugin, plugin.name)
                _submit_to_daemon_thread(unregister).result(2 * _POLL_SECONDS)

    # Checks before the first pass.

    def _check_package(self) -> None:
        """Raise `InputError` unless the scheduler and all workers have this package version."""

        # A nested function is pickled by value, so it runs without the package.
        def get_installed_version() -> str:
            from importlib import import_module

            try:
                import_module("dimred_dask.api")
                return import_module("dimred_dask").__version__
            except ImportError as error:
                return f"none that can be imported ({error})"

        versions = {
            f"Worker {name}": version
            for name, version in self.run_on_workers(get_installed_version).items()
        }
        versions["The scheduler"] = self._call_with_health_check(
            partial(self._client.run_on_scheduler, get_installed_version)
        )
        for process_name, version in versions.items():
            if version != __version__:
                raise InputError(
                    f"{process_name} needs dimred-dask {__version__}, and has {version}. "
                    "Install the same version on the scheduler and the workers, and restart them."
                )

    def check_input(self, paths: Sequence[Any]) -> None:
        """Raise `InputError` unless all workers can access `paths`."""
        self._send_credentials(paths)
        if not paths:
            return
        missing_by_worker = self.run_on_workers(workers.find_missing_paths, paths)
        for worker, missing_paths in missing_by_worker.items():
            if missing_paths:
                raise InputError(
                    f"Worker {worker} cannot access the input {missing_paths[0]}. Put it on a file "
                    "system that all workers mount at the same path, or in object storage."
                )

    def check_output(self, path: Any) -> None:
        """Raise `InputError` unless all workers can write to the directory of a local `path`."""
        if not isinstance(path, Path):
            self._send_credentials(path)
            return
        directory = next(parent for parent in path.resolve().parents if parent.exists())
        worker = self._find_worker_without_access(directory)
        if worker:
            raise InputError(
                f"Worker {worker} cannot write in {directory}, where the output is written. "
                "Choose a file system that all workers mount at the same path, or object storage."
            )

    @cached_property
    def shares_disk(self) -> bool:
        """Whether all workers can write to the client's scratch directory."""
        worker = self._find_worker_without_access(self._config.scratch_parent)
        if worker and self._config.scratch:
            raise InputError(
                f"Worker {worker} cannot write in the scratch directory "
                f"{self._config.scratch}. Set --scratch (scratch=) to a directory that all "
                "workers mount at the same path."
            )
        return worker is None

    def _find_worker_without_access(self, directory: Path) -> str | None:
        """Return a worker that does not share `directory` or cannot write to it, or None."""
        with tempfile.NamedTemporaryFile(prefix=".dimred-", dir=directory) as probe:
            can_write = self.run_on_workers(workers.is_directory_shared, Path(probe.name))
        return next((worker for worker in can_write if not can_write[worker]), None)

    # Passes.

    def annotate_placement(self, chains: list[list[Any]]) -> AbstractContextManager[None]:
        """Annotate tasks so that adjacent `chains` share a worker, with equally many per thread.

        By default, Dask assigns a small number of tasks to the one worker that holds their shared
        input. It also interleaves cached partitions, so that every merge transfers a state.
        """
        thread_workers = [
            name for name, worker in self._workers.items() for _ in range(worker["nthreads"])
        ]
        workers_by_key = {
            key: [thread_workers[chain_index * len(thread_workers) // len(chains)]]
            for chain_index, chain in enumerate(chains if thread_workers else ())
            for key in chain
        }
        return annotate(
            workers=partial(_get_preferred_workers, workers_by_key), allow_other_workers=True
        )

    def run(
        self,
        graph: Graph,
        keys: list[Any],
        progress_keys: list[Any],
        advance_progress: Callable[[int], None],
        max_concurrency: int,
    ) -> list[Any]:
        """Compute `keys`, report each completed progress key, and return the futures."""
        self._send_credentials(graph)
        self._configure_new_workers()
        # A future would keep a task's result in memory, so progress is tracked by small marker
        # tasks.
        stride = math.ceil(len(progress_keys) / _MAX_PROGRESS_MARKERS)
        markers = {("done-" + key[0], *key[1:]): TaskRef(key) for key in progress_keys[::stride]}
        graph = graph | {key: Task(key, mark_complete, task) for key, task in markers.items()}
        # In-process workers share the client's BLAS thread pool.
        with warnings.catch_warnings(), self._translate_errors(), limit_blas_threads(1):
            warnings.filterwarnings("ignore", "Sending large graph")
            try:
                futures = self._client.get(graph, [*keys, *markers], sync=False)
            except TokenizationError:
                cloudpickle.dumps(graph)  # Raises the pickling error that Dask has discarded.
                raise
            try:
                for future in self._iter_completed(futures):
                    if future.status == "error":
                        self._call_with_health_check(future.result)
                    if future.status == "cancelled":
                        raise CancelledError
                    advance_progress(stride if future.key in markers else 0)
            except BaseException:
                self._cancel_and_wait(futures)
                raise
        return futures[: len(keys)]

    def gather(self, results: Sequence[Any]) -> list[Any]:
        """Return the values of the futures `results`."""
        return self._call_with_health_check(partial(self._client.gather, list(results)))

    def _iter_completed(self, futures: list[Any]) -> Iterator[Any]:
        """Yield `futures` as they complete, with periodic health checks."""
        pending = as_completed(futures, loop=self._client.loop)
        while not pending.is_empty():
            with pending.thread_condition:
                pending.thread_condition.wait_for(pending.has_ready, _POLL_SECONDS / 10)
            yield from pending.next_batch(block=False)
            self._poll_status_if_due()

    def _cancel_and_wait(self, futures: list[Any]) -> None:
        """Cancel `futures`, and wait for their running tasks to stop.

        Otherwise a task could write to a directory that is about to be deleted.
        """
        for future in futures:
            future.release()
        deadline = time.monotonic() + _CANCEL_TIMEOUT
        is_running = True
        while is_running and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)
            is_running = any(self.try_run_on_workers(workers.has_cancelled_tasks).values())

    # Every blocking call to the cluster includes health checks.

    def run_on_workers[Result](
        self, function: Callable[..., Result], *arguments: Any
    ) -> dict[str, Result]:
        """Call `function` on all workers, and omit those that are lost during the call."""
        results = self._call_with_health_check(
            partial(self._client.run, function, *arguments, on_error="return")
        )
        for result in results.values():
            if isinstance(result, BaseException) and not isinstance(result, OSError):
                raise result
        return {
            worker: result for worker, result in results.items() if not isinstance(result, OSError)
        }

    def try_run_on_workers[Result](
        self, function: Callable[..., Result], *arguments: Any, **run_options: Any
    ) -> dict[str, Result]:
        """Call `function` on the workers for cleanup, with a short timeout, and ignore errors."""
        client = self._client
        with suppress(Exception):
            if client.status == "running":
                call = partial(client.run, function, *arguments, on_error="ignore", **run_options)
                return _submit_to_daemon_thread(call).result(2 * _POLL_SECONDS)
        return {}

    def _call_with_health_check[Result](self, call: Callable[[], Result]) -> Result:
        """Return ``call()``, and check the cluster's health while it blocks."""
        future = _submit_to_daemon_thread(call)
        while not wait([future], _POLL_SECONDS).done:
            self._poll_status()
        with self._translate_errors():
            return future.result()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Translate Dask's exceptions for killed workers and cancelled tasks to `ClusterError`."""
        try:
            yield
        except KilledWorker as error:
            raise ClusterError(
                f"{error.allowed_failures + 1} workers died on one task, the last of them "
                f"{error.last_worker.address}. If their logs show that memory ran out, give them "
                "more, or set --memory (memory=) below their total limit."
            ) from None
        except Exception as error:
            if not isinstance(error, ClusterError):
                self._poll_status()  # If the scheduler was lost, report that as the root cause.
            if isinstance(error, CancelledError):
                raise ClusterError(f"The job was cancelled on {self._address}.") from None
            raise

    def _poll_status_if_due(self) -> None:
        if time.monotonic() > self._last_poll_time + _POLL_SECONDS:
            self._poll_status()

    def _poll_status(self) -> None:
        """Refresh the worker list, and raise `ClusterError` if the cluster cannot make progress."""
        client = self._client
        identity = None
        with suppress(OSError, RuntimeError, CancelledError):
            if client.status == "running":
                request_identity = partial(client.scheduler.identity, n_workers=-1)
                identity = client.sync(request_identity, callback_timeout=_SCHEDULER_TIMEOUT)
        if identity is None:
            raise ClusterError(f"The scheduler at {self._address} is not responding.")
        self._workers = identity["workers"]
        self._last_poll_time = time.monotonic()
        self._listening_address = identity["address"]
        now = self._last_poll_time
        self._empty_since = None if self._workers else self._empty_since or now
        paused = [name for name, worker in self._workers.items() if worker["status"] == "paused"]
        are_all_paused = 0 < len(paused) == len(self._workers)
        self._paused_since = (self._paused_since or now) if are_all_paused else None
        if paused:
            self.try_run_on_workers(release_freed_memory, workers=paused)
        if self._empty_since and now > self._empty_since + self._worker_timeout:
            raise ClusterError(
                f"{self._address} has had no worker for {self._worker_timeout:g} seconds. "
                "The option scheduler.wait sets this timeout."
            )
        if self._paused_since and now > self._paused_since + _PAUSED_TIMEOUT:
            raise ClusterError(
                f"All workers of {self._address} are paused for lack of memory. Raise their "
                "memory limits, or release the other data that they hold."
            )


def _get_preferred_workers(workers_by_key: dict[Any, list[str]], key: Any) -> list[str]:
    return workers_by_key.get(key, [])


def _submit_to_daemon_thread[Result](call: Callable[[], Result]) -> Future[Result]:
    """Run `call` on a daemon thread.

    A pool thread would prevent Python from exiting if `call` never returns.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
