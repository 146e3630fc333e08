"""Measures PCA with missing values against PCAone's EMU and scikit-learn. Prints a Markdown table.

Half of the samples lack 5% of their values, and the others lack 60%. In the cases "merged", each
half lacks a different 30% of the features instead. Each time is that of a whole process. The error
is the largest relative error of the variances of the true components, against the complete data.
"""

import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .arguments import parse_case_arguments
from .tables import print_header, print_row

COMPONENT_COUNT = 10
MISSING_RATES = 0.05, 0.6
ABSENT_FRACTION = 0.3
POPULATION_COUNT = 5
FIXATION_INDEX = 0.05
TRUE_COUNT = POPULATION_COUNT - 1  # The number of components above the noise.
# The standard deviation that each true component adds to a feature. The noise has unit variance.
TABLE_STANDARD_DEVIATIONS = 1.0, 0.7, 0.5, 0.3
BATCH_LENGTH = 5000  # The number of features that are generated at a time.
DIMRED = Path(sys.executable).with_name("dimred")

SKLEARN_SCRIPT = """
import sys
import numpy as np
from sklearn.decomposition import PCA
from sklearn.impute import KNNImputer

imputed = KNNImputer().fit_transform(np.load(sys.argv[1]))
np.save(sys.argv[2], PCA(int(sys.argv[3]), random_state=0).fit(imputed).explained_variance_)
"""


class Case(NamedTuple):
    is_genotypes: bool
    sample_count: int
    feature_count: int
    is_merged: bool = False


CASES = {
    "genotypes, small": Case(True, 300, 10_000),
    "genotypes, merged": Case(True, 300, 10_000, is_merged=True),
    "genotypes, medium": Case(True, 1000, 40_000),
    "genotypes, large": Case(True, 2000, 100_000),
    "table, small": Case(False, 200, 2000),
    "table, large": Case(False, 500, 100_000),
}


def generate_batches(case, rng):
    """Yield (values, standardized) batches of features × samples, without missing values."""
    populations = rng.integers(POPULATION_COUNT, size=case.sample_count)
    scores = rng.standard_normal((TRUE_COUNT, case.sample_count))
    for start in range(0, case.feature_count, BATCH_LENGTH):
        length = min(BATCH_LENGTH, case.feature_count - start)
        if case.is_genotypes:
            ancestral = rng.uniform(0.1, 0.9, (length, 1))
            concentration = (1 - FIXATION_INDEX) / FIXATION_INDEX
            shape = length, POPULATION_COUNT
            frequencies = rng.beta(
                concentration * ancestral, concentration * (1 - ancestral), shape
            )
            values = rng.binomial(2, frequencies[:, populations]).astype(np.float32)
            means = values.mean(1, np.float64, keepdims=True)
            yield values, (values - means) / np.sqrt(means * (1 - means / 2))
        else:
            values = rng.standard_normal((length, TRUE_COUNT)) * TABLE_STANDARD_DEVIATIONS @ scores
            values += rng.standard_normal(values.shape)
            yield values.astype(np.float32), values - values.mean(1, keepdims=True)


def draw_missing_mask(case, rng, length):
    halves = np.arange(case.sample_count) % 2
    if case.is_merged:
        return rng.random((length, 1)) // ABSENT_FRACTION == halves
    return rng.random((length, case.sample_count)) < np.take(MISSING_RATES, halves)


def write_bed(path, calls):
    """Write the variants × samples `calls`, whose sample count is a multiple of 4."""
    codes = np.array([3, 2, 0, 1], np.uint8)[np.nan_to_num(calls, nan=3).astype(np.uint8)]
    packed = sum(codes[:, slot::4] << 2 * slot for slot in range(4))
    path.write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    variants = (f"1\tv{index}\t0\t{1000 * (index + 1)}\tA\tG\n" for index in range(len(calls)))
    path.with_suffix(".bim").write_text("".join(variants))
    samples = (f"s{index} s{index} 0 0 0 -9\n" for index in range(calls.shape[1]))
    path.with_suffix(".fam").write_text("".join(samples))


def prepare_input(name, directory):
    """Return the path of the input of a case, and the variances of its complete data."""
    case = CASES[name]
    path = directory / f"missing_{name.replace(', ', '_')}.{'bed' if case.is_genotypes else 'npy'}"
    variances_path = path.with_suffix(".variances")
    if not variances_path.exists():
        rng = np.random.default_rng(0)
        gram = np.zeros((case.sample_count, case.sample_count))
        batches = []
        for values, standardized in generate_batches(case, rng):
            gram += standardized.T @ standardized
            batches.append(np.where(draw_missing_mask(case, rng, len(values)), np.nan, values))
        if case.is_genotypes:
            write_bed(path, np.concatenate(batches))
        else:
            np.save(path, np.concatenate(batches).T.copy())
        variances = np.linalg.eigvalsh(gram)[::-1] / (case.sample_count - 1)
        np.savetxt(variances_path, variances[:COMPONENT_COUNT])
    return path, np.loadtxt(variances_path)


def time_command(*command):
    start_time = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - start_time


def run_dimred(_case, path, missing):
    import zarr

    output = path.with_suffix(".zarr")
    options = "-k", COMPONENT_COUNT, "--missing", missing, "--overwrite"
    seconds = time_command(DIMRED, "pca", path, "-o", output, *options)
    return seconds, zarr.open_array(output / "explained_variance")[:]


def run_emu(case, path):
    prefix = path.with_suffix("")
    options = "--emu", "--pc", COMPONENT_COUNT, "--threads", os.process_cpu_count()
    seconds = time_command("PCAone", "--bfile", prefix, "--out", prefix, *options)
    # PCAone reports the eigenvalues of the genetic relationship matrix.
    eigenvalues = np.loadtxt(path.with_suffix(".eigvals"))
    return seconds, eigenvalues * case.feature_count / (case.sample_count - 1)


def run_knn(_case, path):
    output = path.with_suffix(".knn.npy")
    seconds = time_command(sys.executable, "-c", SKLEARN_SCRIPT, path, output, COMPONENT_COUNT)
    return seconds, np.load(output)


def main():
    with parse_case_arguments("benchmarks.missing_values", __doc__, CASES) as (names, directory):
        print_header(
            "Case", "Shape", "Method", "Time", "Error", f"PC{TRUE_COUNT + 1} / PC{COMPONENT_COUNT}"
        )
        for name in names:
            case = CASES[name]
            path, expected = prepare_input(name, directory)
            contenders = {
                f"`--missing {missing}`": partial(run_dimred, missing=missing)
                for missing in ("mean", "em")
            }
            if not case.is_genotypes:
                contenders["scikit-learn `KNNImputer` and `PCA`"] = run_knn
            elif shutil.which("PCAone"):
                contenders["PCAone `--emu`"] = run_emu
            else:
                print("PCAone is skipped, because it is not on PATH.", file=sys.stderr)
            for title, run in contenders.items():
                seconds, variances = run(case, path)
                error = np.abs(variances / expected - 1)[:TRUE_COUNT].max()
                print_row(
                    name,
                    f"{case.sample_count:,} × {case.feature_count:,}",
                    title,
                    f"{seconds:.1f} s",
                    f"{error:.1%}",
                    f"{variances[TRUE_COUNT] / variances[-1]:.2f}",
                )


if __name__ == "__main__":
    main()
