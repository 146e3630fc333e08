"""Runs the task graph of each pass on a scheduler, and records the passes."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import batched, chain
from operator import getitem
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from dask.task_spec import Task, TaskRef

from ..blocks import IndexedBlock
from ..errors import BudgetError
from ..process import is_process_dedicated
from ..storage.scratch import use_private_directory
from .checkpoints import Checkpoints
from .config import ExecutionConfig
from .dask_settings import CLIENT_MEMORY_KEY
from .graphs import (
    Graph,
    PartitionSet,
    Reduction,
    build_partition_graph,
    build_reduction_graph,
    create_unique_name,
    mark_complete,
)
from .memory import HeapTrimmer, MemoryBudget, PeakMemory, format_bytes
from .progress import Progress
from .schedulers import open_scheduler
from .threads import ThreadScheduler

if TYPE_CHECKING:
    from .cluster import ClusterScheduler

_SMALL_STATE_BYTES = 1 << 20
# The maximum number of task chains per thread, for load balancing. More chains would mostly add
# merge tasks.
_CHAINS_PER_THREAD = 4
# The memory plan excludes reduction states that are not yet merged, so they are limited to this
# fraction of the memory.
_PENDING_STATE_FRACTION = 1 / 32
_DEFERRED_CHECK_SECONDS = 60  # The interval between the checks of `defer_input_checks`.
# Reservations up to this size are already included in the budget's `runtime_bytes`.
_RUNTIME_RESERVATION_BYTES = 20_000_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PassRecord:
    """A finished pass. The fields are the keys of an entry of `report["stages"]`."""

    name: str
    reads_input: bool
    seconds: float
    memory: int  # The sampled peak resident size of all processes, in bytes.


class InputGuard(Protocol):
    """Detects that an input has changed since the job started."""

    @property
    def fingerprint(self) -> str | None: ...

    def check_unchanged(self) -> None: ...


class Executor:
    """The resources of one job: a scheduler, a memory budget, scratch space and checkpoints.

    It operates on partitions and graphs. `ExecutionContext` adds the operations on matrices.
    """

    def __init__(
        self,
        scheduler: ThreadScheduler | ClusterScheduler,
        config: ExecutionConfig,
        stack: ExitStack,
    ) -> None:
        self.scheduler = scheduler
        is_explicit = config.memory is not None and not scheduler.budget.worker_limit
        self.budget = replace(scheduler.budget, is_strict=is_explicit and is_process_dedicated())
        self.scratch_parent = config.scratch_parent
        self.passes: list[PassRecord] = []
        self.input_guard: InputGuard | None = None
        self._client_scheduler = scheduler
        if scheduler.is_remote:
            self._client_scheduler = stack.enter_context(closing(ThreadScheduler(config)))
        self._checkpoints: Checkpoints | None = None
        self._reservations: dict[str, int] = {}
        self._exit_stack = stack
        self._start_time = time.perf_counter()
        self._progress = Progress()
        self._defers_checks = False
        self._last_check_time = self._start_time
        self._heap_trimmer = HeapTrimmer(self.budget.client_bytes)

    @classmethod
    @contextmanager
    def start(cls, config: ExecutionConfig) -> Iterator[Self]:
        """Yield an executor. On exit, stop any cluster it started and delete its scratch files."""
        with (
            ExitStack() as stack,
            open_scheduler(config) as scheduler,
            config.limit_blas_threads(),
            config.limit_parser_threads(),
        ):
            executor = cls(scheduler, config, stack)
            yield executor
        executor._heap_trimmer.finish_job(executor.elapsed_seconds)

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    @property
    def input_passes(self) -> int:
        """The number of finished passes that read the input, as opposed to a cache."""
        return sum(record.reads_input for record in self.passes)

    @property
    def resumed_passes(self) -> list[str]:
        """The names of the passes whose results were loaded from a checkpoint."""
        return self._checkpoints.resumed_passes if self._checkpoints else []

    def reserve_memory(self, purpose: str, byte_count: int) -> None:
        """Deduct the client's `byte_count` from the budget, keeping the maximum per `purpose`."""
        self._reservations[purpose] = max(byte_count, self._reservations.get(purpose, 0))
        self.check_client_memory("Holding labels and per-sample or per-feature vectors", 0)
        # A budget with a `worker_limit` excludes the client's memory.
        if not self.budget.worker_limit:
            self.budget = replace(self.budget, reserved_bytes=self._client_budget.reserved_bytes)

    @property
    def _client_budget(self) -> MemoryBudget:
        reserved_bytes = sum(self._reservations.values()) - _RUNTIME_RESERVATION_BYTES
        return MemoryBudget(self.budget.client_limit, reserved_bytes=max(reserved_bytes, 0))

    def fits_client(self, required_bytes: int) -> bool:
        """Return whether the client's separate budget, if any, leaves `required_bytes`."""
        return not self.budget.client_limit or self._client_budget.fits(required_bytes)

    def check_client_memory(self, purpose: str, required_bytes: int) -> None:
        """Raise a `BudgetError` that starts with `purpose`, unless `fits_client`."""
        if not self.fits_client(required_bytes):
            total_bytes = self._client_budget.compute_required_total(required_bytes)
            raise BudgetError(
                f"{purpose} needs a memory budget of {format_bytes(total_bytes)} on the client, "
                f"and it is {format_bytes(self.budget.client_limit)}. Raise the Dask config key "
                f"{CLIENT_MEMORY_KEY}, or run the client on a machine with more memory."
            )

    @cached_property
    def scratch_directory(self) -> Path | None:
        """A private directory that all workers can access, or None if they share no disk."""
        if not self.scheduler.shares_disk:
            return None
        return self._exit_stack.enter_context(use_private_directory(self.scratch_parent))

    def require_scratch_directory(self, purpose: str) -> Path:
        """Return `scratch_directory`, or raise a `BudgetError` that starts with `purpose`."""
        if self.scratch_directory is None:
            raise BudgetError(
                f"{purpose} requires a directory that all workers can access. Set one with "
                "--scratch (scratch in Python)."
            )
        return self.scratch_directory

    def measure_scratch_bytes(self) -> int:
        """Return the disk space that a job may use, which is half of the free space."""
        if not self.scheduler.shares_disk:
            return 0
        return shutil.disk_usage(self.scratch_parent).free // 2

    @contextmanager
    def use_checkpoints(self, checkpoints: Checkpoints) -> Iterator[None]:
        """Save and load the results of passes in `checkpoints`, which are kept after a failure."""
        with checkpoints.keep_on_failure():
            self._checkpoints = checkpoints
            yield

    @contextmanager
    def defer_input_checks(self) -> Iterator[None]:
        """Check the input on exit and periodically, instead of after each pass.

        A check lists every chunk file on one thread. Do not commit any output inside the context,
        because the input may have changed since the last check.
        """
        pass_count = self.input_passes
        self._defers_checks = True
        try:
            yield
        except Exception:
            self._check_input()
            raise
        finally:
            self._defers_checks = False
        if self.input_passes > pass_count:
            self._check_input()

    def load_or_compute[Result](
        self, name: str, dependencies: object, compute: Callable[[], Result]
    ) -> Result:
        """Return the checkpointed result of a pass with equal `dependencies`, or `compute()`."""
        if self._checkpoints is None:
            return compute()
        return self._checkpoints.load_or_compute(name, dependencies, compute)

    def reduce_partitions[Result](
        self,
        name: str,
        partitions: PartitionSet,
        reduction: Reduction[Any, Result],
        max_concurrency: int | None = None,
    ) -> Result:
        """Run `reduction` over all blocks of `partitions`, in one pass."""
        self.check_client_memory(f"The result of the pass '{name}'", reduction.state_bytes)
        max_concurrency = max_concurrency or self.scheduler.thread_count
        chain_count = self._select_chain_count(partitions, reduction, max_concurrency)
        graph, result_key, chains = build_reduction_graph(
            name, partitions, reduction, chain_count, self.scheduler.is_remote
        )
        reader_keys = list(chain.from_iterable(chains))
        has_few_chains = chain_count <= 2 * self.scheduler.scale_concurrency(max_concurrency)
        # Without explicit placement, Dask runs each task on the worker that holds its cached
        # partition, and other workers stay idle.
        needs_placement = has_few_chains or (
            self.scheduler.has_grown and not partitions.reads_input
        )
        with self._annotate_placement(partitions, chains if needs_placement else []):
            results = self.run_graph(
                name, graph, [result_key], reader_keys, partitions.reads_input, max_concurrency
            )
        (sized_state,) = self.scheduler.gather(results)
        return reduction.finish(sized_state.state)

    def _select_chain_count(
        self, partitions: PartitionSet, reduction: Reduction[Any, Any], max_concurrency: int
    ) -> int:
        """Return the number of sequential task chains, each of which holds one state.

        One chain per partition is a plain tree reduction, which balances the load best but holds
        the most states in memory.
        """
        partition_count = len(partitions.partitions)
        # With chains, a Dask array's tasks would run before their consumers and accumulate chunks.
        if reduction.requires_fixed_tree or partitions.has_eager_dependencies:
            return partition_count
        use_tree = reduction.state_bytes <= _SMALL_STATE_BYTES
        if self.scheduler.is_remote:  # Merging costs less than waiting for unevenly loaded workers.
            tree_bytes = (2 * max_concurrency + math.log2(partition_count)) * reduction.state_bytes
            tree_fits = (
                max_concurrency == self.scheduler.thread_count
                and tree_bytes < self.budget.available_bytes / 4
            )
            use_tree = tree_fits and (use_tree or partitions.reads_input)
        if use_tree:
            return partition_count
        chain_count = self.scheduler.scale_concurrency(max_concurrency)
        if chain_count > 1 and not self.scheduler.is_remote:
            # A thread that finishes early starts another chain. Sharing partitions among the
            # running chains instead would make the rounding depend on timing.
            pending_bytes = 2 * chain_count * reduction.state_bytes
            if pending_bytes <= _PENDING_STATE_FRACTION * self.budget.available_bytes:
                chain_count *= _CHAINS_PER_THREAD
        return min(partition_count, chain_count)

    def _annotate_placement(
        self, partitions: PartitionSet, chains: list[list[Any]]
    ) -> AbstractContextManager[None]:
        """Distribute `chains` over the workers, unless every worker already holds cached data."""
        is_unplaced = partitions.reads_input or self.scheduler.has_grown
        can_place = is_unplaced and not partitions.has_eager_dependencies
        return self.scheduler.annotate_placement(chains if can_place else [])

    def map_partitions(
        self,
        name: str,
        partitions: PartitionSet,
        function: Callable[[Any], Any],
        max_concurrency: int | None = None,
    ) -> PartitionSet:
        """Apply `function` to each partition. Each result stays on the worker that computed it."""
        graph, keys = build_partition_graph(
            create_unique_name(name), partitions, function, self.scheduler.is_remote
        )
        with self._annotate_placement(partitions, [[key] for key in keys]):
            results = self.run_graph(
                name, graph, keys, keys, partitions.reads_input, max_concurrency
            )
        return PartitionSet(results, reads_input=False)

    def map_and_reduce_partitions[Result](
        self,
        name: str,
        partitions: PartitionSet,
        function: Callable[[Iterable[IndexedBlock]], Any],
        reduction: Reduction[Any, Result],
        max_concurrency: int | None = None,
    ) -> tuple[PartitionSet, Result]:
        """Run `map_partitions`, and in the same pass a `reduction` with a small state."""
        prefix = create_unique_name(name)
        call = partial(_call_and_reduce, function, reduction)
        graph, keys = build_partition_graph(prefix, partitions, call, self.scheduler.is_remote)
        value_keys = [(f"value-{prefix}", index) for index in range(len(keys))]
        state_keys = [(f"state-{prefix}", index) for index in range(len(keys))]
        for key, value_key, state_key in zip(keys, value_keys, state_keys, strict=True):
            graph[value_key] = Task(value_key, getitem, TaskRef(key), 0)
            graph[state_key] = Task(state_key, getitem, TaskRef(key), 1)
        output_keys = value_keys + state_keys
        with self._annotate_placement(partitions, [[key] for key in keys]):
            results = self.run_graph(
                name, graph, output_keys, value_keys, partitions.reads_input, max_concurrency
            )
        state = reduce(reduction.merge, self.scheduler.gather(results[len(keys) :]))
        return PartitionSet(results[: len(keys)], reads_input=False), reduction.finish(state)

    def run_graph(
        self,
        name: str,
        graph: Graph,
        output_keys: list[Any],
        progress_keys: list[Any],
        reads_input: bool,
        max_concurrency: int | None = None,
    ) -> list[Any]:
        """Run one pass, and return values on threads or futures on a cluster.

        The progress bar counts the tasks in `progress_keys`. At most `max_concurrency` tasks run
        at once; None allows one for each thread.
        """
        concurrency = min(max_concurrency or self.scheduler.thread_count, len(progress_keys))
        with (
            self._record_pass(name, reads_input),
            self._progress.open_bar(name, len(progress_keys)) as advance_progress,
        ):
            return self.scheduler.run(
                graph, output_keys, progress_keys, advance_progress, concurrency
            )

    def run_iterator_pass[Batch](
        self, name: str, batches: Iterator[Batch], process_batch: Callable[[Batch], None]
    ) -> None:
        """Call `process_batch` on each of `batches` in order, while the next one is being read.

        At most two batches are in memory. They are read on the calling thread, because an iterator
        may be bound to it, as a database cursor is. `process_batch` should call `run_tasks`.
        """
        with self._record_pass(name, reads_input=True), ThreadPoolExecutor(1) as runner:
            pending = None
            for batch in batches:
                if pending:
                    pending.result()
                pending = runner.submit(process_batch, batch)
            if pending:
                pending.result()

    def run_tasks(self, name: str, tasks: list[Task], max_concurrency: int = 1) -> list[Any]:
        """Run independent `tasks` within a pass. Return values on threads, futures on a cluster."""
        return _run_independent_tasks(self.scheduler, name, tasks, min(max_concurrency, len(tasks)))

    def map_on_client[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `function` of each of `items`, computed on threads even if there is a cluster."""
        scheduler = self._client_scheduler
        # The calls are short, so a task for each would add much scheduling time.
        batches = batched(items, math.ceil(len(items) / scheduler.thread_count), strict=False)
        tasks = [Task(None, partial(_map_batch, function, batch)) for batch in batches]
        # A constant concurrency reuses the thread pool. A single task runs on the calling thread.
        concurrency = scheduler.thread_count if len(tasks) > 1 else 1
        results = _run_independent_tasks(scheduler, "client", tasks, concurrency)
        return list(chain.from_iterable(results))

    @contextmanager
    def _record_pass(self, name: str, reads_input: bool) -> Iterator[None]:
        self._heap_trimmer.start_pass(name)
        start_time = time.perf_counter()
        with (
            PeakMemory(self.scheduler.measure_memory) as peak_memory,
            self._check_input_afterward(reads_input),
        ):
            if self._checkpoints:
                self._checkpoints.start_pending_write()
            yield
        seconds = time.perf_counter() - start_time
        self.passes.append(PassRecord(name, reads_input, seconds, peak_memory.bytes))
        self._heap_trimmer.finish_pass(seconds, peak_memory.bytes)
        origin = f"input pass {self.input_passes}" if reads_input else "from the cache"
        log.info("  %s (%s): %.1f s", name, origin, seconds)

    @contextmanager
    def _check_input_afterward(self, reads_input: bool) -> Iterator[None]:
        """Check that the input is unchanged, even if the pass failed: a change may be the cause."""
        try:
            yield
        except Exception:
            self._check_input()
            raise
        is_due = time.perf_counter() > self._last_check_time + _DEFERRED_CHECK_SECONDS
        if reads_input and (is_due or not self._defers_checks):
            self._check_input()

    def _check_input(self) -> None:
        if self.input_guard:
            self.input_guard.check_unchanged()
        self._last_check_time = time.perf_counter()


def _run_independent_tasks(
    scheduler: ThreadScheduler | ClusterScheduler,
    name: str,
    tasks: list[Task],
    max_concurrency: int,
) -> list[Any]:
    prefix = create_unique_name(name)
    graph = {
        (prefix, index): Task((prefix, index), task.func, *task.args)
        for index, task in enumerate(tasks)
    }
    keys = list(graph)
    return scheduler.run(graph, keys, keys, mark_complete, max_concurrency)


def _map_batch[Item, Result](
    function: Callable[[Item], Result], batch: Iterable[Item]
) -> list[Result]:
    return [function(item) for item in batch]


def _call_and_reduce(
    function: Callable[[Iterable[IndexedBlock]], Any],
    reduction: Reduction[Any, Any],
    partition: Iterable[IndexedBlock],
) -> tuple[Any, Any]:
    """Return `function(partition)`, and the state of `reduction` over the blocks it consumed."""
    state = reduction.start()

    def iter_blocks() -> Iterator[IndexedBlock]:
        nonlocal state
        for indexed_block in partition:
            state = reduction.update(state, indexed_block)
            yield indexed_block

    value = function(iter_blocks())
    return value, state
