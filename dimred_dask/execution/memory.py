"""Memory budgets, memory measurement, and the memory limits of this process."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

import psutil

# The memory of Python, the libraries and the compiler, with a margin for allocator overhead. A
# small job peaks at 275 MB, or at 300 MB if it compiles its kernels.
RUNTIME_BYTES = 350_000_000
_MIN_DATA_BYTES = 50_000_000  # The parsers' buffers need this much.
_SMALL_JOB_BYTES = 150_000_000
_UNRESERVED_DIVISOR = 8  # Reservations must leave at least 1/8 of the data memory for blocks.
_MIN_TASK_BYTES = 100_000_000
_DEFAULT_BUDGET_FRACTION = 0.5
# Two thresholds, each as (fraction of a worker's memory limit, runtime bytes to subtract). Cached
# data must stay below the first, at which Dask spills. A running task must stay below the second,
# at which Dask kills the worker.
_WORKER_THRESHOLDS = (0.6, 100_000_000), (0.9, 275_000_000)
_SAMPLING_SECONDS = 0.05
_MIN_SECONDS_FOR_MEMORY_RELEASE = 0.1  # A shorter pass or job frees too little to release.
_MAX_RETAINING_FRACTION = 0.85  # Of the budget. Above it, freed memory is released after each pass.

# The mount point and the limit files (hard and soft) of cgroups v1 and v2.
_CGROUP_V1 = "sys/fs/cgroup/memory", ("memory.limit_in_bytes", "memory.soft_limit_in_bytes")
_CGROUP_V2 = "sys/fs/cgroup", ("memory.max", "memory.high")
# memory.low is a reclaim protection, not a limit. systemd sets it on slices, so it is used only in
# the root group, which is the container's own group.
_CGROUP_V2_PROTECTION = "sys/fs/cgroup/memory.low"


@dataclass(frozen=True)
class MemoryBudget:
    """A memory budget in bytes, summed over all processes of a job."""

    total_bytes: int
    process_count: int = 1
    # The memory limit of one worker, if the budget derives from a cluster's limits; otherwise 0.
    worker_limit: int = 0
    # The cluster's capacity, in units of a worker with `worker_limit` bytes.
    equivalent_worker_count: float = 0
    # Whether `total_bytes` must cover the runtime. If not, a smaller total bounds only the data.
    is_strict: bool = False
    reserved_bytes: int = 0  # The client's memory for labels, models and vectors.
    # The client's separate budget, if the workers may be on other machines; otherwise 0.
    client_limit: int = 0

    @classmethod
    def from_worker_limit(cls, limit: int, worker_count: float, process_count: int) -> MemoryBudget:
        """Return the budget of a cluster whose workers each have `limit` bytes of memory."""
        data_bytes_per_worker = max(
            min(fraction * limit - runtime for fraction, runtime in _WORKER_THRESHOLDS), limit / 20
        )
        total = cls(0, process_count + 1).compute_required_total(
            int(data_bytes_per_worker * worker_count)
        )
        return cls(total, process_count + 1, limit, worker_count)

    def describe_shortfall(self, required_bytes: int) -> str:
        """Describe a budget that is below `required_bytes`, and how to raise it.

        The text continues a sentence that ends in "needs". It has no final period, so that the
        caller can append other remedies.
        """
        message = (
            f"a memory budget of {format_bytes(required_bytes)}, "
            f"and it is {format_bytes(self.total_bytes)}. "
        )
        if self.is_strict and self.total_bytes < self.runtime_bytes + _SMALL_JOB_BYTES:
            message += f"Python and its libraries take {format_bytes(self.runtime_bytes)}. "
        if self.reserved_bytes > self.available_bytes:
            reserved_text = format_bytes(self.reserved_bytes)
            message += f"Labels and per-sample or per-feature vectors take {reserved_text}. "
        if not self.worker_limit:
            return message + "Raise --memory (memory=)"
        data_bytes_per_worker = (
            replace(self, total_bytes=required_bytes)._data_bytes / self.equivalent_worker_count
        )
        required_limit = max(
            (data_bytes_per_worker + runtime) / fraction for fraction, runtime in _WORKER_THRESHOLDS
        )
        current_text = format_bytes(self.worker_limit)
        required_text = format_bytes(required_limit + 1e6)
        return message + f"Raise the workers' limit from {current_text} to {required_text}"

    @property
    def client_bytes(self) -> int:
        """The budget for what only the client holds, such as the basis of an iterative solver."""
        return min(self.total_bytes, self.client_limit or self.total_bytes)

    @property
    def runtime_bytes(self) -> int:
        return RUNTIME_BYTES * self.process_count

    @property
    def _data_bytes(self) -> int:
        if self.is_strict:
            return max(self.total_bytes - self.runtime_bytes, _MIN_DATA_BYTES)
        return max(
            self.total_bytes - self.runtime_bytes, min(self.total_bytes // 2, _SMALL_JOB_BYTES)
        )

    @property
    def available_bytes(self) -> int:
        """The bytes available for blocks, states and caches.

        It is positive even if the budget is insufficient.
        """
        return max(self._data_bytes - self.reserved_bytes, self._data_bytes // _UNRESERVED_DIVISOR)

    def fits(self, required_bytes: int) -> bool:
        """Return whether `required_bytes` are available besides the runtime and reservations."""
        return self.compute_required_total(required_bytes) <= self.total_bytes

    def compute_reader_bytes(self, thread_count: int) -> int:
        """Return the bytes per task for reading. All tasks share half of the available memory.

        With little memory it assumes fewer than `thread_count` tasks, which is faster than giving
        each task too little.
        """
        task_count = min(thread_count, max(2, self.available_bytes // _MIN_TASK_BYTES))
        return self.available_bytes // (2 * task_count)

    def compute_required_total(self, required_bytes: int) -> int:
        """Return the minimum total that leaves `required_bytes` for blocks, states and caches."""
        data_bytes = self.reserved_bytes + max(
            required_bytes, self.reserved_bytes // (_UNRESERVED_DIVISOR - 1)
        )
        if self.is_strict:
            return self.runtime_bytes + max(data_bytes, _MIN_DATA_BYTES)
        return 2 * data_bytes if data_bytes <= _SMALL_JOB_BYTES else data_bytes + self.runtime_bytes


class PeakMemory:
    """A context manager that polls `measure` and records its maximum in `bytes`."""

    def __init__(self, measure: Callable[[], int]) -> None:
        self._measure = measure
        self._stop_event = threading.Event()
        self.bytes = 0

    def __enter__(self) -> Self:
        threading.Thread(target=self._poll, daemon=True).start()
        return self

    def _poll(self) -> None:
        while not self._stop_event.wait(_SAMPLING_SECONDS):
            self.bytes = max(self._measure(), self.bytes)

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self.bytes = max(self._measure(), self.bytes)


class HeapTrimmer:
    """Calls `release_freed_memory` between the passes of a job, and after the job.

    The passes of an iteration reuse what the previous one has freed. That memory is retained while
    the resident size is well below `budget_bytes`, which avoids its page faults in each pass.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._max_retaining_bytes = _MAX_RETAINING_FRACTION * budget_bytes
        self._pass_name: str | None = None
        self._is_repeated_pass = False
        self._is_retaining = False

    def start_pass(self, name: str) -> None:
        self._is_repeated_pass = name == self._pass_name
        self._pass_name = name
        if self._is_retaining and not self._is_repeated_pass:
            self._is_retaining = False
            release_freed_memory()

    def finish_pass(self, seconds: float, peak_bytes: int) -> None:
        if seconds > _MIN_SECONDS_FOR_MEMORY_RELEASE:
            self._is_retaining = self._is_repeated_pass and peak_bytes < self._max_retaining_bytes
            if not self._is_retaining:
                release_freed_memory()

    def finish_job(self, seconds: float) -> None:
        """Release the freed caches, which would count against the budget of the next job."""
        if seconds > _MIN_SECONDS_FOR_MEMORY_RELEASE:
            release_freed_memory()


def get_resident_bytes() -> int:
    """Return the resident set size of this process."""
    return _get_process(os.getpid()).memory_info().rss


_get_process = cache(psutil.Process)


def find_libc_function(name: str) -> Callable[..., int] | None:
    """Return the function `name` of the C library, or None if it is absent or this is not Linux."""
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """Return freed heap memory to the operating system.

    glibc retains what each thread has freed, which would count against the next pass.
    """
    malloc_trim = find_libc_function("malloc_trim")
    if malloc_trim:
        malloc_trim(0)


def get_default_budget() -> int:
    """Return the default budget in bytes, as a fraction of this process's memory limit."""
    return int(_DEFAULT_BUDGET_FRACTION * get_memory_limit())


def format_bytes(size: float) -> str:
    """Format `size` bytes in the syntax of --memory, rounded up."""
    for unit, scale in ("TB", 10**12), ("GB", 10**9):
        if size >= scale:
            return f"{-(-size * 10 // scale) / 10:g}{unit}"
    return f"{-(-size // 10**6):.0f}MB" if size >= 10**6 else f"{-(-size // 1000):.0f}kB"


def get_memory_limit() -> int:
    """Return the minimum of the physical memory and the cgroup and RSS limits, in bytes."""
    return min([psutil.virtual_memory().total, *_get_cgroup_limits(), *_read_rss_limits()])


@cache
def _get_cgroup_limits() -> tuple[int, ...]:
    """Return `read_cgroup_limits` as of the first call, because reading them slows small fits."""
    return tuple(read_cgroup_limits())


def read_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits of this process's control groups and of their parents."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group_name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, file_names = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(group_name.lstrip("/"))
        for directory in group, *group.parents:
            for file_name in file_names:
                yield from _read_limit_file(root / mount / directory / file_name)
    yield from _read_limit_file(root / _CGROUP_V2_PROTECTION)


def _read_limit_file(path: Path) -> Iterator[int]:
    """Yield the limit in `path`, unless the file is unreadable or holds "max" or 0."""
    try:
        limit = int(path.read_text())
    except OSError, ValueError:
        return
    if limit > 0:
        yield limit


def _read_rss_limits() -> list[int]:
    """Return the soft and the hard RLIMIT_RSS where set, as by `ulimit -m` or a batch system."""
    if sys.platform == "win32":
        return []
    import resource

    return [limit for limit in resource.getrlimit(resource.RLIMIT_RSS) if limit > 0]
