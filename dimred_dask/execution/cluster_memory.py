"""The memory budget of a cluster, from the memory of its workers."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from .memory import MemoryBudget


@dataclass(frozen=True)
class WorkerMemory:
    """The memory of one worker, in bytes."""

    host: str
    thread_count: int
    limit: int  # Dask's memory limit, or 0 if it has none.
    host_budget: int  # The default budget of a process on its host.


def compute_cluster_budget(
    workers: list[WorkerMemory], memory: int | None
) -> tuple[MemoryBudget, int]:
    """Return the budget, and the minimum number of tasks among which a plan must divide it.

    `memory` is the user's total for all processes. A task cannot use the memory of another worker
    with a limit, nor that of another host, and the second value accounts for that.
    """
    process_count = len(workers) + 1
    host_threads = Counter[str]()
    for worker in workers:
        host_threads[worker.host] += worker.thread_count
    thread_count = host_threads.total()
    smallest = min(workers, key=lambda worker: _get_thread_bytes(worker, host_threads))
    thread_bytes = _get_thread_bytes(smallest, host_threads)

    if not any(worker.limit for worker in workers):
        total_bytes = memory or round(thread_bytes * thread_count)
        smallest_host_bytes = min(worker.host_budget for worker in workers)
        host_count = min(math.ceil(total_bytes / smallest_host_bytes), len(host_threads))
        return MemoryBudget(total_bytes, process_count), host_count

    cluster_budget = MemoryBudget.from_worker_limit(
        round(thread_bytes * smallest.thread_count),
        thread_count / smallest.thread_count,
        len(workers),
    )
    budget = cluster_budget
    if memory is not None and memory <= cluster_budget.total_bytes:
        budget = MemoryBudget(memory, process_count)
    return budget, math.ceil(thread_count * budget.available_bytes / cluster_budget.available_bytes)


def _get_thread_bytes(worker: WorkerMemory, host_threads: Mapping[str, int]) -> float:
    """Return the memory of one thread. Workers without a limit share their host's budget."""
    if worker.limit:
        return worker.limit / worker.thread_count
    return worker.host_budget / host_threads[worker.host]
