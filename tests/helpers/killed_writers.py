"""Kill writers of a stream at random points, and check the stream after each kill.

Usage, from the directory `tests`: python -m helpers.killed_writers DIRECTORY KILL_COUNT [SEED]

It prints the number of kills for each operation and outcome. Each writer is forked from this
process, so that it repeats no import. It is killed shortly after a random file system call.
"""

import gc
import itertools
import json
import os
import shutil
import signal
import sys
import threading
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import dimred_dask as dr
from helpers.common import compute_reference_pca, make_low_rank_matrix
from helpers.streams import find_names, make_frame

WRITE_EVENTS = {"os.mkdir", "os.remove", "os.rename", "os.rmdir"}
MAX_DELAY_SECONDS = 0.002
REPEAT_INTERVAL = 10  # One in this many operations that did not commit is run again.
ROWS = make_frame(make_low_rank_matrix(np.random.default_rng(0), 80, 6))
ROWS_BEFORE = ROWS[:60]
REMOVED_NAMES = ROWS.index[[5, 45]]
# For each operation: the call, and the rows of the stream after it.
OPERATIONS = {
    "append": (lambda stream: stream.append(ROWS[60:]), ROWS),
    "remove_batch": (lambda stream: stream.remove_batch("batch1"), ROWS[20:60]),
    "remove_samples": (
        lambda stream: stream.remove_samples(REMOVED_NAMES),
        ROWS_BEFORE.drop(REMOVED_NAMES),
    ),
    "refit": (lambda stream: stream.refit(), ROWS_BEFORE),
}


class WriteCounter:
    """An audit hook that counts the file system writes, and kills the process after one of them."""

    def __init__(self):
        self.write_count = 0
        self._fatal_count = None
        self._delay_seconds = 0

    def __call__(self, event, arguments):
        if event in WRITE_EVENTS or (event == "open" and arguments[2] & os.O_CREAT):
            self.write_count += 1
            if self.write_count == self._fatal_count:
                kill_arguments = os.getpid(), signal.SIGKILL
                threading.Timer(self._delay_seconds, os.kill, kill_arguments).start()

    def schedule_kill(self, write_index, delay_seconds):
        self._fatal_count = self.write_count + 1 + write_index
        self._delay_seconds = delay_seconds


def copy_stream(template, path):
    shutil.rmtree(path, ignore_errors=True)
    return dr.Stream(shutil.copytree(template, path))


def list_files(stream):
    return sorted(file.relative_to(stream.path) for file in stream.path.rglob("*"))


def check_stream(stream, rows):
    stream.verify()
    status = stream.status()
    assert status["samples"] == len(rows)
    expected = compute_reference_pca(rows, 3).explained_variance_
    assert_allclose(status["explained_variance"], expected, 1e-9)


def run_writer(operation, stream, counter, write_index, delay_seconds):
    """Run `operation` in a child process, and return whether it was killed before it finished."""
    process_id = os.fork()
    if process_id == 0:
        try:
            counter.schedule_kill(write_index, delay_seconds)
            operation(stream)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0


def kill_writers(directory, kill_count, seed):
    """Return the number of kills by operation, and by whether the operation had committed."""
    rng = np.random.default_rng(seed)
    counter = WriteCounter()
    sys.addaudithook(counter)
    template = dr.Stream.init(directory / "template", ROWS[:20], ROWS[20:40], n_components=3)
    version_before = template.append(ROWS[40:60]).version
    write_counts = {}
    final_files = {}
    for name, (operation, rows_after) in OPERATIONS.items():
        stream = copy_stream(template.path, directory / "stream")
        start_count = counter.write_count
        operation(stream)
        write_counts[name] = counter.write_count - start_count
        final_files[name] = list_files(stream)
        removed_names = ROWS_BEFORE.index.difference(rows_after.index)
        assert removed_names.empty or not find_names(stream.path, removed_names)

    outcomes = Counter()
    gc.freeze()  # Otherwise each child copies the memory pages that its garbage collector visits.
    names = itertools.cycle(OPERATIONS)
    while outcomes.total() < kill_count:
        name = next(names)
        operation, rows_after = OPERATIONS[name]
        stream = copy_stream(template.path, directory / "stream")
        write_index = rng.integers(write_counts[name])
        delay_seconds = rng.uniform(0, MAX_DELAY_SECONDS)
        if not run_writer(operation, stream, counter, write_index, delay_seconds):
            continue
        version = json.loads((stream.path / "manifest.json").read_bytes())["stream"]["versions"][-1]
        is_committed = version["number"] == version_before + 1
        assert is_committed or version["number"] == version_before
        check_stream(stream, rows_after if is_committed else ROWS_BEFORE)
        outcome = f"{name}, version {'after' if is_committed else 'before'}"
        is_repeated = not is_committed and outcomes[outcome] % REPEAT_INTERVAL == 0
        outcomes[outcome] += 1
        if is_repeated:
            operation(stream)
            check_stream(stream, rows_after)
        if is_repeated or (is_committed and name.startswith("remove")):
            assert list_files(stream) == final_files[name]
    return outcomes


if __name__ == "__main__":
    # The other threads are those of Zarr, which are idle and which it replaces after a fork.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    seed = int(sys.argv[3]) if len(sys.argv) > 3 else 0
    print(json.dumps(kill_writers(Path(sys.argv[1]), int(sys.argv[2]), seed), sort_keys=True))
