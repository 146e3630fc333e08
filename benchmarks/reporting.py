"""Measures the time, memory and output size of `dimred report`. Prints a Markdown table."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

import dimred_dask as dr

from .tables import print_header, print_row

# Runs the command line, and prints its peak memory at exit.
CLI_SCRIPT = """
import atexit
from benchmarks.measure import get_peak_memory_bytes
from dimred_dask.pipeline.cli import main
atexit.register(lambda: print(get_peak_memory_bytes()))
main()
"""
EFFECT_SIZES = {"kind": 1.5, "batch": 0.4, "donor": 0.15}


def generate_cells(sample_count, feature_count, cell_type_count=12):
    """Return an AnnData of common and rare cell types, with batch, donor and depth effects."""
    rng = np.random.default_rng(0)
    frequencies = np.geomspace(1, 2e-4, cell_type_count)
    codes_by_annotation = {
        "kind": rng.choice(cell_type_count, sample_count, p=frequencies / frequencies.sum()),
        "batch": rng.integers(4, size=sample_count),
        "donor": rng.integers(200, size=sample_count),
    }
    values = rng.standard_normal((sample_count, feature_count), np.float32)
    annotations = {}
    for name, codes in codes_by_annotation.items():
        level_count = codes.max() + 1
        effects = rng.normal(0, EFFECT_SIZES[name], (level_count, feature_count))
        values += effects.astype(np.float32)[codes]
        levels = [f"{name}{index}" for index in range(level_count)]
        annotations[name] = pd.Categorical.from_codes(codes, levels)
    depth = rng.normal(size=sample_count)
    values[:, :5] += depth[:, None]
    sample_names = [f"cell{index}" for index in range(sample_count)]
    annotations["depth"] = np.where(rng.random(sample_count) < 0.01, np.nan, depth)
    annotations["barcode"] = sample_names
    return anndata.AnnData(values, obs=pd.DataFrame(annotations, index=sample_names))


def write_readme_figure(path):
    from matplotlib import pyplot

    model = dr.PCA(10).fit(generate_cells(1_000_000, 60, cell_type_count=6))
    batch_associations = dr.plot.association_table(model).loc["batch"].to_numpy()
    batch_components = 1 + batch_associations.argsort()[-2:]
    figure, (left_axes, right_axes) = pyplot.subplots(1, 2, figsize=(10, 3.9), layout="constrained")
    dr.plot.scores(model, "kind", ax=left_axes)
    dr.plot.scores(model, "batch", sorted(batch_components), ax=right_axes)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reporting", description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("-k", type=int, default=50)
    parser.add_argument("--figure", metavar="FILE", help="only write the README's figure to FILE")
    arguments = parser.parse_args()
    if arguments.figure:
        write_readme_figure(arguments.figure)
        return

    print_header("Samples", "Time", "Peak memory", "Page")
    for sample_count in arguments.samples:
        with tempfile.TemporaryDirectory() as directory:
            result_path = Path(directory, "result.zarr")
            report_path = Path(directory, "report.html")
            feature_count = arguments.k + 10
            dr.PCA(arguments.k).fit(generate_cells(sample_count, feature_count)).save(result_path)
            command = [sys.executable, "-c", CLI_SCRIPT, "report", result_path, "-o", report_path]
            start_time = time.perf_counter()
            peak_bytes = int(subprocess.check_output(command).split()[-1])
            seconds = time.perf_counter() - start_time
            report_bytes = report_path.stat().st_size
        print_row(
            f"{sample_count:,}",
            f"{seconds:.1f} s",
            f"{peak_bytes / 2**30:.2f} GiB",
            f"{report_bytes / 1e6:.1f} MB",
        )


if __name__ == "__main__":
    main()
