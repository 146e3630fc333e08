"""The lifetime of the threads and of the freed memory of a job."""

import threading
import time
from concurrent.futures import CancelledError

import pytest
from dask.task_spec import Task

from dimred_dask.execution import ExecutionConfig, Executor
from dimred_dask.execution import memory as memory_module
from dimred_dask.execution.workers import check_cancelled

TIMEOUT_SECONDS = 30


def collect_threads(executor):
    """Return the threads that run two simultaneous tasks."""
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def get_thread(_):
        barrier.wait()
        return threading.current_thread()

    return set(executor.map_on_client(get_thread, [0, 1]))


def test_graphs_share_threads_until_the_job_ends():
    with Executor.start(ExecutionConfig(workers=2)) as executor:
        threads = collect_threads(executor)
        assert collect_threads(executor) == threads
    assert not any(thread.is_alive() for thread in threads)


def test_error_cancels_running_tasks_but_not_later_graphs():
    has_started = threading.Event()
    cancellations = []

    def run_task(should_fail):
        if should_fail:
            has_started.wait(TIMEOUT_SECONDS)
            raise ValueError("failed task")
        has_started.set()
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while time.monotonic() < deadline:
                check_cancelled()
        except CancelledError as error:
            cancellations.append(error)

    with Executor.start(ExecutionConfig(workers=2)) as executor:
        with pytest.raises(ValueError, match="failed task"):
            executor.map_on_client(run_task, [False, True])
        assert len(cancellations) == 1
        assert executor.map_on_client(lambda _: check_cancelled(), [0, 1]) == [None, None]


def test_client_map_preserves_order():
    with Executor.start(ExecutionConfig(workers=3)) as executor:
        assert executor.map_on_client(str, range(7)) == list("0123456")


@pytest.mark.parametrize(
    ("memory", "expected_events"),
    [
        ("1TB", "step release step step release scores release"),
        ("1MB", "step release step release step release scores release"),
    ],
)
def test_iteration_retains_freed_memory_only_within_budget(monkeypatch, memory, expected_events):
    events = []
    monkeypatch.setattr(memory_module, "_MIN_SECONDS_FOR_MEMORY_RELEASE", -1)
    monkeypatch.setattr(memory_module, "release_freed_memory", lambda: events.append("release"))
    with Executor.start(ExecutionConfig(memory=memory)) as executor:
        for name in "step", "step", "step", "scores":
            graph = {"task": Task("task", events.append, name)}
            executor.run_graph(name, graph, ["task"], ["task"], reads_input=False)
        assert events == expected_events.split()
