"""Measures the peak memory of `dimred pca` on each format, with a matrix larger than the budget."""

import subprocess
import sys
import tempfile
from pathlib import Path

import zarr

import dimred_dask as dr

from .arguments import parse_case_arguments
from .readers import FORMATS, open_file_object
from .tables import print_header, print_row

_CELL_COUNT = 100_000
_BUDGET_BYTES = 550_000_000
# A child inherits the peak memory of its parent, so a small process starts the command.
_LAUNCHER = (
    "import os, subprocess, sys; process = subprocess.Popen(sys.argv[1:]);"
    "_, status, usage = os.wait4(process.pid, 0); print(usage.ru_maxrss); sys.exit(status > 0)"
)
# The command line cannot take a file object.
CASES = [name for name, entry in FORMATS.items() if entry.provide_input is not open_file_object]


def measure_peak_bytes(source, options):
    with tempfile.TemporaryDirectory() as directory:
        command = [Path(sys.executable).with_name("dimred"), "pca", source, "--recipe=scanpy"]
        command += ["-k10", f"--memory={_BUDGET_BYTES}", "--workers=2", "-o", f"{directory}/x.zarr"]
        command += [f"--{key}={value}" for key, value in options.items()]
        launcher = [sys.executable, "-c", _LAUNCHER]
        completed = subprocess.run(launcher + command, capture_output=True, text=True)
    if completed.returncode:
        sys.exit(completed.stderr)
    return 1024 * int(completed.stdout.split()[-1])  # Linux reports KiB.


def main():
    zarr.config.set({"array.rectilinear_chunks": True})
    with parse_case_arguments("benchmarks.reader_memory", __doc__, CASES) as (names, directory):
        print_header("Format", "Decoded size", "Peak memory", "Budget")
        for name in names:
            file_format = FORMATS[name]
            path = file_format.prepare_file(directory, _CELL_COUNT)
            with file_format.provide_input(path) as source:
                peak_bytes = measure_peak_bytes(source, file_format.options)
                matrix = dr.open(source, **file_format.options).source
            decoded_bytes = matrix.nnz * (8 if matrix.is_sparse else 4)  # In float32, with indices.
            sizes = decoded_bytes, peak_bytes, _BUDGET_BYTES
            print_row(name, *(f"{size / 1e6:.0f} MB" for size in sizes))


if __name__ == "__main__":
    main()
