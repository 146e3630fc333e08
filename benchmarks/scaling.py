"""Measures cluster runs on inputs much larger than memory, and on graphs with many blocks."""

import argparse
import math
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import dask
import numpy as np
import zarr
from distributed import Client

import dimred_dask as dr
from dimred_dask.execution import Executor
from dimred_dask.pipeline import config, runner

from .dimred_runners import get_cluster
from .tables import print_header, print_row

WORKER_COUNT = 2
WORKER_MEMORY_BYTES = 400_000_000
INPUT_TO_MEMORY_RATIO = 10
COLUMN_COUNT = 200
CHUNK_ROW_COUNT = 10_000
BLOCK_COUNT = 100_000
_MAX_HARD_LINKS = 50_000  # File systems limit the hard links per file: ext4 to 65,000.


class WorkerStatistics(NamedTuple):
    sent_bytes: int  # Summed over the workers.
    peak_memory_bytes: int  # The maximum over the workers.
    addresses: set[str]


def write_repeated_chunk(path, chunk, repeat_count):
    """Write a Zarr array of `repeat_count` stacked copies of `chunk`, stored as hard links."""
    shape = (repeat_count * len(chunk), chunk.shape[1])
    array = zarr.create_array(path, shape=shape, chunks=chunk.shape, dtype=chunk.dtype)
    array[: len(chunk)] = chunk
    for index in range(1, repeat_count):
        chunk_directory = path / f"c/{index}"
        chunk_directory.mkdir()
        source_index = (index - 1) // _MAX_HARD_LINKS * _MAX_HARD_LINKS
        link_or_copy = os.link if index % _MAX_HARD_LINKS else shutil.copy
        link_or_copy(path / f"c/{source_index}/0", chunk_directory / "0")


def collect_worker_statistics(client):
    def read_counters(dask_worker):
        peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        return dask_worker.transfer_outgoing_bytes_total, 1024 * peak_kib

    counters_by_address = client.run(read_counters)
    sent_bytes, peak_bytes = zip(*counters_by_address.values(), strict=True)
    return WorkerStatistics(sum(sent_bytes), max(peak_bytes), set(counters_by_address))


def run_larger_than_memory(directory):
    """Run PCA and QR on an input of `INPUT_TO_MEMORY_RATIO` times the memory of the cluster."""
    cluster = get_cluster(WORKER_COUNT, WORKER_MEMORY_BYTES)
    chunk = np.random.default_rng(0).standard_normal((CHUNK_ROW_COUNT, COLUMN_COUNT))
    chunk = (chunk / np.arange(1, COLUMN_COUNT + 1) ** 0.7).astype("f4")
    input_bytes = INPUT_TO_MEMORY_RATIO * WORKER_COUNT * WORKER_MEMORY_BYTES
    repeat_count = math.ceil(input_bytes / chunk.nbytes)
    write_repeated_chunk(directory / "x.zarr", chunk, repeat_count)

    # Stacking n copies of a matrix multiplies its singular values and its R factor by sqrt(n).
    values = chunk.astype("f8")
    singular_values = np.linalg.svd(values - values.mean(0), compute_uv=False)[:10]
    expected_singular_values = singular_values * repeat_count**0.5
    expected_r_diagonal = np.abs(np.linalg.qr(values, "r").diagonal()) * repeat_count**0.5

    print(
        f"{repeat_count * chunk.nbytes / 1e9:.0f} GB on {WORKER_COUNT} workers of "
        f"{WORKER_MEMORY_BYTES / 1e6:.0f} MB\n"
    )
    print_header(
        "Job",
        "Time",
        "Passes",
        "Peak worker memory",
        "Sent between workers",
        "Workers lost",
        "Error",
    )
    common_config = {
        "input": directory / "x.zarr",
        "output": directory / "out.zarr",
        "overwrite": True,
        "compute": {"scheduler": cluster.scheduler_address, "scratch": directory},
    }
    job_configs = {
        "gram": {"method": "gram", "k": 10},
        "krylov": {"method": "krylov", "k": 10},
        "TSQR with Q": {"task": "qr"},
    }
    with Client(cluster, set_as_default=False) as client:
        for name, job_config in job_configs.items():
            before = collect_worker_statistics(client)
            start_time = time.perf_counter()
            runner.run_job(config.parse_job(job_config | common_config))
            seconds = time.perf_counter() - start_time
            after = collect_worker_statistics(client)
            result = zarr.open_group(common_config["output"], mode="r")
            if job_config.get("task") == "qr":
                ratios = result["R"][:].diagonal() / expected_r_diagonal
            else:
                ratios = result["singular_values"][:] / expected_singular_values
            print_row(
                name,
                f"{seconds:.0f} s",
                len(result.attrs["stages"]),
                f"{after.peak_memory_bytes / 1e6:.0f} MB",
                f"{(after.sent_bytes - before.sent_bytes) / 1e6:.0f} MB",
                len(before.addresses - after.addresses),
                f"{np.abs(ratios - 1).max():.0e}",
            )


def time_gram_graph(path, scheduler, block_value_count):
    """Return the task count, the seconds until the graph is built, and the seconds of the pass."""
    task_count = graph_time = None
    original_run = Executor.run_graph

    def record_graph(self, name, graph, *arguments, **keywords):
        nonlocal task_count, graph_time
        task_count = len(graph)
        graph_time = time.perf_counter()
        return original_run(self, name, graph, *arguments, **keywords)

    start_time = time.perf_counter()
    with (
        dask.config.set({"dimred.block-values": block_value_count}),
        mock.patch.object(Executor, original_run.__name__, record_graph),
    ):
        _, report = dr.gram(path, scheduler=scheduler, return_report=True)
    return task_count, graph_time - start_time, report["stages"][0]["seconds"]


def run_many_blocks(directory):
    """Measure the scheduling overhead of a pass, using blocks with negligible arithmetic."""
    chunk = np.random.default_rng(0).standard_normal((20, 10))
    write_repeated_chunk(directory / "x.zarr", chunk, BLOCK_COUNT)
    print(f"{BLOCK_COUNT:,} blocks\n")
    print_header("Runs on", "Tasks", "Until the pass starts", "The pass")
    schedulers = {"threads": "threads", "two workers": get_cluster().scheduler_address}
    for name, scheduler in schedulers.items():
        task_count, setup_seconds, pass_seconds = time_gram_graph(
            directory / "x.zarr", scheduler, chunk.size
        )
        print_row(name, f"{task_count:,}", f"{setup_seconds:.1f} s", f"{pass_seconds:.1f} s")


def main():
    benchmarks = {"memory": run_larger_than_memory, "blocks": run_many_blocks}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmarks[arguments.benchmark](Path(directory))


if __name__ == "__main__":
    main()
