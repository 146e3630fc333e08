"""Times `dimred pca` and an equivalent scanpy script on 2,700 cells, including process start-up."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anndata
import numpy as np

from dimred_dask.examples import write_counts

from .tables import print_header, print_row

SCANPY_SCRIPT = """
import numpy as np, scanpy as sc
cells = sc.read_h5ad("cells.h5ad")
sc.pp.normalize_total(cells, target_sum=1e4)
sc.pp.log1p(cells)
sc.pp.highly_variable_genes(cells, n_top_genes=2000, subset=True)
sc.pp.scale(cells, max_value=10)
sc.pp.pca(cells, n_comps=50)
np.savez("scanpy.npz", cells.obsm["X_pca"], cells.varm["PCs"])
"""
COMMANDS = {
    "scanpy": [sys.executable, "-W", "ignore", "-c", SCANPY_SCRIPT],
    "dimred-dask": [
        Path(sys.executable).with_name("dimred"),
        *shlex.split("pca cells.h5ad --recipe scanpy -o result.zarr --overwrite"),
    ],
}


def time_command(command, directory):
    """Return the seconds that `command` takes. Its first run fills an empty Numba cache."""
    environment = os.environ | {"NUMBA_CACHE_DIR": f"{directory}/numba"}
    start_time = time.perf_counter()
    subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cold_start", description=__doc__)
    parser.add_argument("--repeat", type=int, default=5, help="the number of later runs")
    arguments = parser.parse_args()
    durations = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as directory:
        write_counts(Path(directory, "cells.zarr"), 2_700, 32_738)
        anndata.settings.allow_write_nullable_strings = True
        cells = anndata.read_zarr(Path(directory, "cells.zarr"))
        cells.write_h5ad(Path(directory, "cells.h5ad"), compression="gzip")
        for _ in range(1 + arguments.repeat):
            for name, command in COMMANDS.items():
                durations[name].append(time_command(command, directory))
    print_header("Contender", "First run", "Later runs")
    for name, (first_duration, *later_durations) in durations.items():
        print_row(name, f"{first_duration:.1f} s", f"{np.median(later_durations):.1f} s")


if __name__ == "__main__":
    main()
