"""Measures removals from a stream against a new fit of the remaining rows. Prints a Markdown table.

scikit-learn cannot remove rows from a model, so the peer fits them again, from memory.
"""

import argparse
import tempfile
import time

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

import dimred_dask as dr

from .tables import print_header, print_row

COMPONENT_COUNT = 20
BATCH_COUNT = 20
BATCH_SHAPES = {"small": (1000, 200), "large": (10_000, 1000)}


def generate_batch(rng, shape, batch_index):
    values = rng.standard_normal(shape, np.float32) * np.arange(1, shape[1] + 1, dtype="f4") ** -0.5
    return pd.DataFrame(values, [f"b{batch_index}_s{index}" for index in range(shape[0])])


def compute_reference_variances(batches):
    """Return the leading eigenvalues of the covariance matrix of `batches`, in float64."""
    row_count = sum(map(len, batches))
    mean = sum(batch.to_numpy().sum(0, np.float64) for batch in batches) / row_count
    centered_batches = (batch.to_numpy() - mean for batch in batches)
    gram = sum(centered.T @ centered for centered in centered_batches)
    return np.linalg.eigvalsh(gram)[::-1][:COMPONENT_COUNT] / (row_count - 1)


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.removal", description=__doc__)
    parser.add_argument("--size", choices=BATCH_SHAPES, default="small")
    shape = BATCH_SHAPES[parser.parse_args().size]
    rng = np.random.default_rng(0)
    batches = [generate_batch(rng, shape, index) for index in range(BATCH_COUNT)]

    def print_result(title, seconds, variances):
        error = np.abs(variances / expected - 1).max()
        print_row(title, f"{seconds:.2f} s", f"{error:.0e}")

    print_header("Operation", "Time", "Largest relative error of a variance")
    with tempfile.TemporaryDirectory() as directory:
        stream = dr.Stream.init(directory, *batches, n_components=COMPONENT_COUNT)
        seconds = measure_seconds(stream.remove_batch, "batch1")
        del batches[0]
        expected = compute_reference_variances(batches)
        print_result("remove_batch", seconds, stream.status()["explained_variance"])

        names = batches[0].index[:10]
        batches[0] = batches[0].drop(names)
        expected = compute_reference_variances(batches)
        seconds = measure_seconds(stream.remove_samples, names)
        print_result(
            "remove_samples, 10 of one batch", seconds, stream.status()["explained_variance"]
        )
        seconds = measure_seconds(stream.refit)
        print_result("refit", seconds, stream.status()["explained_variance"])

    peer = PCA(COMPONENT_COUNT)
    seconds = measure_seconds(peer.fit, np.vstack(batches))
    print_result("scikit-learn PCA, in memory", seconds, peer.explained_variance_)


if __name__ == "__main__":
    main()
