"""Generates the inputs, times dimred-dask and its peers on them, and prints a Markdown table."""

import argparse
import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np

import dimred_dask as dr

from .tables import print_header, print_row
from .workloads import WARM_UP_SCALE, WORKLOADS

# These environment variables pin OpenBLAS to the kernels of an older processor.
OPENBLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
COLUMN_TITLES = ("Workload", "Contender", "Time", "Peak memory", "Passes", "Error", "Speed-up")


def measure_in_subprocess(workload_name, title, *paths):
    """Return the output of `benchmarks.measure`, with the number of passes if it is reported."""
    command = [sys.executable, "-m", "benchmarks.measure", workload_name, title, *paths]
    environment = {key: value for key, value in os.environ.items() if key not in OPENBLAS_OVERRIDES}
    completed = subprocess.run(command, capture_output=True, text=True, env=environment)
    if completed.returncode:
        sys.exit(f"{title} failed on {workload_name}:\n{completed.stderr}")
    pass_counts = re.findall(r"passes=(\d+)", completed.stderr)
    measurement = json.loads(completed.stdout.splitlines()[-1])
    return measurement | {"passes": pass_counts[-1] if pass_counts else ""}


def load_or_compute_reference(workload_name, title, path):
    """Return the summary of the reference result for a contender, which is cached beside `path`."""
    contender = WORKLOADS[workload_name].contenders.get(title)
    contender_suffix = f".{contender.run.__name__}" if contender and contender.reference else ""
    cache_file = path.with_name(f"{path.stem}.{workload_name}{contender_suffix}.json")
    if not cache_file.exists():
        measurement = measure_in_subprocess(workload_name, title, path)
        cache_file.write_text(json.dumps(measurement["summary"]))
    return json.loads(cache_file.read_text())


def select_titles(workload_name, arguments):
    """Return the titles of the contenders to run, and print a row for each that cannot run."""
    workload = WORKLOADS[workload_name]
    contenders = workload.contenders | (workload.interfaces if arguments.interfaces else {})
    titles = []
    for index, (title, contender) in enumerate(contenders.items()):
        is_peer = index == 0 or contender.program or contender.module
        if title.startswith(tuple(arguments.skip)) or (arguments.no_peers and is_peer):
            continue
        skip_reason = contender.describe_missing_requirement()
        if skip_reason:
            print_row(workload_name, f"{title}, skipped: {skip_reason}", *[""] * 5)
        else:
            titles.append(title)
    return titles


def run_workload(workload_name, arguments, scale):
    """Measure each contender of a workload, and print one table row for each."""
    workload = WORKLOADS[workload_name]
    warm_up_path = workload.dataset.prepare_file(arguments.data, WARM_UP_SCALE)
    path = workload.dataset.prepare_file(arguments.data, scale)
    if path is None:
        print_row(workload_name, "skipped: DIMRED_REFERENCE_DATA is not set", *[""] * 5)
        return
    titles = select_titles(workload_name, arguments)
    if not titles:
        return

    # Interleaving the contenders spreads variations in the machine's speed over all of them.
    measurements = {title: [] for title in titles}
    for _ in range(arguments.repeat):
        for title in titles:
            measurement = measure_in_subprocess(workload_name, title, path, warm_up_path)
            measurements[title].append(measurement)
    median_seconds = {
        title: np.median([run["seconds"] for run in runs]) for title, runs in measurements.items()
    }
    baseline_title = titles[0]
    shape = dr.open(path, samples="columns" if path.suffix == ".csv" else None).shape
    for title, runs in measurements.items():
        seconds = median_seconds[title]
        summary = runs[-1]["summary"]
        is_baseline = title == baseline_title
        is_compared = bool(summary) and not arguments.no_peers
        expected_summary = measurements[baseline_title][-1]["summary"]
        if is_compared and workload.reference:
            expected_summary = load_or_compute_reference(workload_name, title, path)
        shows_error = is_compared and (workload.reference or len(titles) > 1)
        speedup = median_seconds[baseline_title] / seconds
        print_row(
            f"{workload_name}, {shape[0]:,} × {shape[1]:,}" if is_baseline else "",
            title,
            f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s",
            f"{max(run['peak_bytes'] for run in runs) / 2**30:.2f} GiB",
            runs[-1]["passes"],
            workload.format_error(summary, expected_summary) if shows_error else "",
            f"{speedup:.2f}×" if is_compared and not is_baseline else "",
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"any of: {', '.join(WORKLOADS)}"
    )
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(__file__).parent / "data",
        help="the directory in which the inputs are cached",
    )
    parser.add_argument(
        "--scale", type=float, nargs="+", default=[1], help="multipliers of the row count"
    )
    parser.add_argument("--repeat", type=int, default=3, help="report the median of this many runs")
    parser.add_argument("--interfaces", action="store_true", help="time every interface")
    parser.add_argument("--no-peers", action="store_true", help="skip the peers and the references")
    parser.add_argument(
        "--skip",
        nargs="+",
        default=[],
        metavar="PREFIX",
        help="skip the contenders whose titles start with one of these",
    )
    arguments = parser.parse_args()
    arguments.data = arguments.data.resolve()
    unknown_names = set(arguments.names) - set(WORKLOADS)
    if unknown_names:
        parser.error(f"unknown workload: {', '.join(unknown_names)}")

    libraries = (f"{name} {version(name)}" for name in ("scanpy", "scikit-learn", "zarr", "dask"))
    print(f"{os.cpu_count()} cores, Python {sys.version.split()[0]}, {', '.join(libraries)}\n")
    print_header(*COLUMN_TITLES)
    for workload_name in arguments.names or WORKLOADS:
        for scale in arguments.scale:
            run_workload(workload_name, arguments, scale)


if __name__ == "__main__":
    main()
