"""Divides the time of a job into its Dask tasks and the work outside them.

Everything outside tasks counts as serial, including linear algebra on several BLAS threads. The
job lasts from opening the input to publishing the result. Besides passes over the matrix, tasks
multiply the Krylov basis and write long labels, although h5py reads strings on one thread at a
time. The last column counts those tasks as serial too.
"""

import io
import tempfile
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np

from dimred_dask.execution import Executor
from dimred_dask.execution.threads import ThreadScheduler
from dimred_dask.pipeline import runner

from .arguments import parse_case_arguments
from .tables import print_header, print_row
from .workloads import DIMRED_TITLE, WARM_UP_SCALE, WORKLOADS

WORKLOAD_NAMES = "cells", "cells-h5ad", "genotypes", "ratings"
_RUN_COUNT = 5


@contextmanager
def record_durations(owner, name):
    """Yield a list, to which each call of the function `name` of `owner` appends its seconds."""
    durations = []
    function = getattr(owner, name)

    def call_timed(*arguments):
        start_time = time.perf_counter()
        result = function(*arguments)
        durations.append(time.perf_counter() - start_time)
        return result

    with mock.patch.object(owner, name, call_timed):
        yield durations


def time_job(workload, path):
    """Return the seconds of the job, and its fractions outside all tasks and outside passes."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        record_durations(runner, "run_job") as job_durations,
        record_durations(ThreadScheduler, "run") as graph_durations,
        record_durations(Executor, "run_graph") as pass_durations,
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        workload.contenders[DIMRED_TITLE].run(path, Path(scratch))
    (seconds,) = job_durations
    return seconds, 1 - sum(graph_durations) / seconds, 1 - sum(pass_durations) / seconds


def main():
    with parse_case_arguments(__spec__.name, __doc__, WORKLOAD_NAMES) as (names, directory):
        print_header("Workload", "Job", "Outside tasks", "Range", "Outside passes over the matrix")
        for name in names:
            workload = WORKLOADS[name]
            time_job(workload, workload.dataset.prepare_file(directory, WARM_UP_SCALE))
            path = workload.dataset.prepare_file(directory)
            runs = np.array([time_job(workload, path) for _ in range(_RUN_COUNT)])
            seconds, outside_tasks, outside_passes = np.median(runs, axis=0)
            print_row(
                name,
                f"{seconds:.2f} s",
                f"{outside_tasks:.1%}",
                f"{runs[:, 1].min():.1%} to {runs[:, 1].max():.1%}",
                f"{outside_passes:.1%}",
            )


if __name__ == "__main__":
    main()
