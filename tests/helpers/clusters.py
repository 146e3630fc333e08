"""Real `dask scheduler` and `dask worker` processes on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import distributed

DASK_EXECUTABLE = str(Path(sys.executable).with_name("dask"))
LOOPBACK_OPTIONS = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"


def wait_until(condition, timeout=60):
    """Poll `condition` until it is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} seconds."
        time.sleep(0.02)


class LoopbackCluster:
    """A scheduler process with a connected client. Start workers with `add_worker`.

    Every process runs in `directory`, logs to a file there, and receives the command-line
    `options`. Leaving the context manager kills the processes.
    """

    def __init__(self, directory, *options, security=None):
        self.directory = directory
        self.options = options
        self.processes = []
        info_path = directory / "scheduler.json"
        self.scheduler = self._start_process(
            "scheduler", "--port", "0", "--scheduler-file", info_path
        )
        wait_until(lambda: info_path.exists() and info_path.read_text().rstrip().endswith("}"))
        self.address = json.loads(info_path.read_text())["address"]
        self.client = distributed.Client(self.address, set_as_default=False, security=security)

    def _start_process(self, *arguments, command_prefix=()):
        command = map(
            str, [*command_prefix, DASK_EXECUTABLE, *arguments, *LOOPBACK_OPTIONS, *self.options]
        )
        with (self.directory / f"{len(self.processes)}.log").open("w") as log_file:
            process = subprocess.Popen(
                list(command), stderr=log_file, cwd=self.directory, process_group=0
            )
        self.processes.append(process)
        return process

    def add_worker(self, memory_limit="1GB", command_prefix=()):
        """Start a single-threaded worker, wrapped in `command_prefix`, and return its process."""
        options = "--nthreads", "1", "--memory-limit", memory_limit, "--no-nanny"
        return self._start_process("worker", self.address, *options, command_prefix=command_prefix)

    def wait_for_workers(self, worker_count):
        wait_until(lambda: len(self.client.nthreads()) >= worker_count)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(Exception):
            self.client.close(timeout=1)
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
