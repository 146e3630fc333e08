"""Measures the time of an append and the disk usage as a stream grows. Prints a Markdown table."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import dimred_dask as dr

from .tables import print_header, print_row

MEDIAN_WINDOW = 5  # Each reported time is the median of this many most recent appends.


def format_directory_size(directory):
    total_bytes = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
    return f"{total_bytes / 1e6:.1f} MB"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.appending", description=__doc__)
    parser.add_argument("--rows", type=int, default=200, help="the number of rows per batch")
    parser.add_argument("--columns", type=int, default=500)
    parser.add_argument("--appends", type=int, default=1000)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)

    def generate_batch():
        values = rng.standard_normal((arguments.rows, arguments.columns))
        return values * np.arange(1, arguments.columns + 1) ** -0.5

    print_header("Append", "Time", "States on disk", "Batches on disk")
    with tempfile.TemporaryDirectory() as directory:
        stream = dr.Stream.init(directory, generate_batch())
        durations = []
        for append_count in range(1, arguments.appends + 1):
            batch = generate_batch()
            start_time = time.perf_counter()
            stream.append(batch)
            durations.append(time.perf_counter() - start_time)
            if append_count in (10, 100, arguments.appends):
                print_row(
                    f"{append_count:,}",
                    f"{np.median(durations[-MEDIAN_WINDOW:]):.3f} s",
                    format_directory_size(Path(directory, "states")),
                    format_directory_size(Path(directory, "batches")),
                )
        start_time = time.perf_counter()
        stream.snapshot()
        print(f"\nA snapshot of all rows takes {time.perf_counter() - start_time:.1f} s.")


if __name__ == "__main__":
    main()
