"""Compares the time per non-zero of `dimred pca` on 50 and on 500 files of 20,000 cells each.

Each file has distinct barcodes. To save disk space, its matrix is an HDF5 external link to one
shared matrix, so every file is read from the page cache.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anndata
import h5py
import numpy as np
import zarr

from dimred_dask import examples

from .tables import print_header, print_row

CELLS_PER_FILE = 20_000
GENE_COUNT = 20_000
MEMORY_BUDGET = "2GB"
_BARCODE_LENGTH = 16


def write_files(directory, file_count, count_fraction):
    """Write the files, and return their paths and the number of non-zeros in each."""
    rng = np.random.default_rng(0)
    examples.write_counts(directory / "counts.zarr", CELLS_PER_FILE, GENE_COUNT)
    adata = anndata.read_zarr(directory / "counts.zarr")
    adata.X.data[:] = rng.binomial(adata.X.data.astype(int), count_fraction)
    adata.X.eliminate_zeros()
    shared_path = directory / "shared.h5"
    adata.write_h5ad(shared_path)
    paths = [directory / f"sample{index:03}.h5ad" for index in range(file_count)]
    with h5py.File(shared_path) as shared_file:
        for path in paths:
            bases = rng.choice(np.array(list("ACGT")), (CELLS_PER_FILE, _BARCODE_LENGTH))
            barcodes = bases.view(f"U{_BARCODE_LENGTH}").ravel()
            obs = adata.obs.set_axis(np.strings.add(barcodes, f"-{path.stem}"))
            with h5py.File(path, "w") as file:
                file["X"] = h5py.ExternalLink(shared_path.name, "X")
                shared_file.copy("var", file)
                anndata.io.write_elem(file, "obs", obs)
    return paths, adata.X.nnz


def run_pca(paths, output):
    """Return the seconds of the whole process, and its result."""
    executable = Path(sys.executable).with_name("dimred")
    options = "--recipe", "scanpy", "-k", "50", "--memory", MEMORY_BUDGET, "--overwrite"
    start_time = time.perf_counter()
    subprocess.run(
        [executable, "pca", *paths, *options, "-o", output], check=True, capture_output=True
    )
    return time.perf_counter() - start_time, zarr.open_group(output, mode="r")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.many_files", description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[50, 500], help="file counts")
    parser.add_argument(
        "--count-fraction", type=float, default=1, help="the fraction of the counts to keep"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        paths, nnz = write_files(Path(directory), max(arguments.files), arguments.count_fraction)
        output = Path(directory, "out.zarr")
        # Copies of a matrix have its explained variance ratios, except that the n − 1 in the
        # standard deviations moves the clipping limits slightly. This run also warms up.
        expected_ratios = run_pca(paths[:1], output)[1]["explained_variance_ratio"][:]
        print(f"{nnz / CELLS_PER_FILE:.0f} non-zeros per cell\n")
        print_header("Files", "Cells", "Time", "Per non-zero", "Peak in a pass", "Difference")
        for file_count in arguments.files:
            seconds, result = run_pca(paths[:file_count], output)
            ratios = result["explained_variance_ratio"][:]
            peak_bytes = max(stage["memory"] for stage in result.attrs["stages"])
            print_row(
                file_count,
                f"{file_count * CELLS_PER_FILE:,}",
                f"{seconds:.1f} s",
                f"{1e9 * seconds / (file_count * nnz):.1f} ns",
                f"{peak_bytes / 1e9:.2f} GB",
                f"{np.abs(ratios / expected_ratios - 1).max():.0e}",
            )


if __name__ == "__main__":
    main()
