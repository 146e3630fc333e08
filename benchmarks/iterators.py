"""Fits an iterator of dense blocks with `single_pass` and IncrementalPCA. Prints a Markdown table.

The blocks are generated as they are requested, and that time is included. IncrementalPCA takes the
same time for each block, so it gets only the first blocks, and rates are compared.
"""

import argparse
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from sklearn.decomposition import IncrementalPCA

import dimred_dask as dr

from .measure import get_peak_memory_bytes
from .tables import print_header, print_row

COMPONENT_COUNT = 20
SIGNAL_RANK = 30
MEMORY_BUDGET = "700MB"
NOISE_VARIANCE = 1 / 12  # The noise is uniform on [0, 1).


def generate_blocks(loadings, row_count, block_count):
    """Yield float32 blocks whose covariance is loadingsᵀ·loadings plus that of the noise."""
    rng = np.random.default_rng(1)
    block = np.empty((row_count, loadings.shape[1]), np.float32)
    for _ in range(block_count):
        rng.random(dtype=np.float32, out=block)
        block += rng.standard_normal((row_count, SIGNAL_RANK), np.float32) @ loadings
        yield block


def compute_captured_fraction(components, loadings):
    """Return the true variance along `components`, as a fraction of the best possible."""
    noise_variance = COMPONENT_COUNT * NOISE_VARIANCE
    best_variance = np.sum(np.linalg.svdvals(loadings)[:COMPONENT_COUNT] ** 2)
    variance = np.sum((loadings @ components.T) ** 2)
    return (variance + noise_variance) / (best_variance + noise_variance)


def measure_directory_bytes(directory):
    total_bytes = 0
    for file in Path(directory).rglob("*"):
        with suppress(FileNotFoundError):
            total_bytes += file.stat().st_size
    return total_bytes


def fit_single_pass(blocks):
    """Return the components, and the size of the scratch files at its peak."""
    with tempfile.TemporaryDirectory() as scratch:
        sizes = []

        def yield_and_measure():
            yield from blocks
            sizes.append(measure_directory_bytes(scratch))

        model = dr.PCA(COMPONENT_COUNT, method="single_pass", memory=MEMORY_BUDGET, scratch=scratch)
        model.fit(yield_and_measure())
        return model.components_, max(*sizes, measure_directory_bytes(scratch))


def fit_incremental_pca(blocks):
    model = IncrementalPCA(COMPONENT_COUNT)
    for block in blocks:
        model.partial_fit(block)
    return model.components_, 0


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.iterators", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=20, help="the size of all blocks")
    parser.add_argument("--rows", type=int, default=5000, help="the number of rows per block")
    parser.add_argument("--columns", type=int, default=2000)
    parser.add_argument("--peer-blocks", type=int, default=5, help="the blocks for IncrementalPCA")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", dr.DimredWarning)
    block_bytes = 4 * arguments.rows * arguments.columns
    block_count = round(arguments.gigabytes * 1e9 / block_bytes)
    directions = np.random.default_rng(0).standard_normal((arguments.columns, SIGNAL_RANK))
    loadings = (np.linalg.qr(directions).Q * np.geomspace(3, 0.5, SIGNAL_RANK)).T.astype(np.float32)

    fit_single_pass(generate_blocks(loadings, arguments.rows, 1))  # Loads the kernels.
    print_header("Tool", "Input", "Time", "Rate", "Peak memory", "Scratch", "Captured variance")
    # The peak memory of a process never decreases, so the tool that needs less runs first.
    for title, fit, count in (
        ("dimred-dask", fit_single_pass, block_count),
        ("IncrementalPCA", fit_incremental_pca, min(arguments.peer_blocks, block_count)),
    ):
        if not count:
            continue
        start_time = time.perf_counter()
        components, scratch_bytes = fit(generate_blocks(loadings, arguments.rows, count))
        seconds = time.perf_counter() - start_time
        print_row(
            title,
            f"{count * block_bytes / 1e9:.2f} GB",
            f"{seconds:.1f} s",
            f"{count * block_bytes / 1e6 / seconds:.0f} MB/s",
            f"{get_peak_memory_bytes() / 1e6:.0f} MB",
            f"{scratch_bytes / 1e6:.0f} MB",
            f"{compute_captured_fraction(components, loadings):.5f}",
        )


if __name__ == "__main__":
    main()
