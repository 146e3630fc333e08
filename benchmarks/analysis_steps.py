"""Compares the kinship, Hardy-Weinberg, batch correction and count steps with their peers.

Each case has a small and a large input, and prints one row of a Markdown table. The times of
dimred-dask are measured after a warm-up, and include opening the input.
"""

import shutil
import subprocess
import time
from functools import partial

import anndata
import numpy as np
import pandas as pd

import dimred_dask as dr
from dimred_dask import api, examples
from dimred_dask.matrix.inputs import create_matrix
from dimred_dask.preprocessing import Recipe

from .arguments import parse_case_arguments
from .dimred_runners import MEMORY_BUDGET
from .tables import print_header, print_row

KING_CUTOFF = 0.0884
HWE_P_VALUE = 1e-3
COMPONENT_COUNT = 10
RARE_CARRIER_BYTE_FRACTION = 0.08  # The fraction of groups of four samples with a heterozygote.
_BED_HEADER_BYTES = 3
_LIMMA_SCRIPT = """
arguments <- commandArgs(TRUE)
sheet <- read.csv(arguments[2])
start <- Sys.time()
values <- matrix(readBin(arguments[1], "double", file.size(arguments[1]) / 8), ncol = nrow(sheet))
design <- model.matrix(~condition, sheet)
corrected <- limma::removeBatchEffect(values, sheet$batch, design = design)
gram <- crossprod(corrected - rowMeans(corrected))
variances <- eigen(gram, TRUE, TRUE)$values / (nrow(sheet) - 1)
cat(format(c(variances[1:10], as.numeric(Sys.time() - start, units = "secs")), digits = 15))
"""


def time_call(function, *arguments):
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def format_relative_error(actual, expected):
    return f"{np.max(np.abs(actual / expected - 1)):.0e}"


def write_cohort(directory, shape, has_rare_variants=False):
    """Write genotypes in which every tenth sample shares half of the calls of another sample.

    With `has_rare_variants`, nine of ten variants have about one allele in a hundred.
    """
    path = directory / "cohort_{}_{}{}.bed".format(*shape, "_rare" * has_rare_variants)
    if not path.exists():
        examples.write_genotypes(path, *shape)
        calls = np.memmap(path, np.uint8, "r+", _BED_HEADER_BYTES).reshape(shape[1], -1)
        rng = np.random.default_rng(0)
        for row in np.flatnonzero(np.arange(shape[1]) % 10 * has_rare_variants):
            is_carrier = rng.random(calls.shape[1]) < RARE_CARRIER_BYTE_FRACTION
            calls[row] = 0xFF - (is_carrier << 2 * rng.integers(4, size=calls.shape[1]))
        calls[::2, 1::10] = calls[::2, :-1:10]
        calls.flush()
    return path


def write_counts(directory, shape):
    path = directory / "counts_{}_{}.zarr".format(*shape)
    if not path.exists():
        examples.write_counts(path, *shape)
    return path


def fit_steps(path, recipe):
    """Fit only the steps of `recipe`, and return the matrix and its mask of kept samples."""
    data = dr.open(path)
    with api.create_context(data, api.ExecutionConfig.parse({"memory": MEMORY_BUDGET})) as context:
        matrix = create_matrix(context, data, keep_packed=True)
        matrix = Recipe.parse(recipe).fit_pre_cache_steps(context, matrix)
        return matrix, context.compute_sample_mask(matrix)


def run_plink(path, *options):
    prefix = path.with_suffix("")
    command = ["plink2", "--bfile", prefix, "--out", prefix, *map(str, options)]
    subprocess.run(command, check=True, capture_output=True)


def compare_kinship(directory, shape, has_rare_variants=False):
    path = write_cohort(directory, shape, has_rare_variants)
    seconds, (matrix, mask) = time_call(fit_steps, path, {"king_cutoff": KING_CUTOFF})
    options = "--king-cutoff", KING_CUTOFF, "--make-king-table", "--king-table-filter", KING_CUTOFF
    peer_seconds, _ = time_call(run_plink, path, *options)
    removed = pd.read_csv(path.with_suffix(".king.cutoff.out.id"), sep="\t")["IID"]
    mismatch_count = len(set(removed) ^ set(matrix.data.sample_names[~mask]))
    kinships = np.sort(matrix.transforms[-1].pairs, order=["second", "first"])["kinship"]
    expected = pd.read_csv(path.with_suffix(".kin0"), sep="\t")["KINSHIP"]
    error = f"{np.max(np.abs(kinships - expected)):.0e}"
    return seconds, peer_seconds, f"{mismatch_count} of {len(removed):,} removed samples; {error}"


def compare_hardy_weinberg(directory, shape):
    path = write_cohort(directory, shape)
    seconds, (matrix, _) = time_call(fit_steps, path, {"hwe": HWE_P_VALUE})
    peer_seconds, _ = time_call(run_plink, path, "--hwe", HWE_P_VALUE, 0, "--write-snplist")
    kept = set(path.with_suffix(".snplist").read_text().split())
    mismatch_count = len(kept ^ set(matrix.data.feature_names[matrix.feature_indices]))
    return seconds, peer_seconds, f"{mismatch_count} of {shape[1] - len(kept):,} removed variants"


def compare_protected_regression(directory, shape):
    rng = np.random.default_rng(0)
    conditions = np.arange(shape[0]) % 3
    batches = np.where(rng.random(shape[0]) < 0.5, conditions, rng.integers(4, size=shape[0]))
    effects = rng.normal(size=(7, shape[1]))
    values = rng.normal(size=shape) + effects[conditions] + effects[3 + batches]
    sheet = pd.DataFrame({"condition": conditions, "batch": batches}).map("level{}".format)
    files = directory / "values.bin", directory / "sheet.csv"
    values.tofile(files[0])
    sheet.to_csv(files[1])
    recipe = {"name": "none", "regress_out": "batch", "protect": "condition"}
    model = dr.PCA(COMPONENT_COUNT, recipe=recipe, memory=MEMORY_BUDGET)
    seconds, _ = time_call(
        lambda: model.fit(anndata.AnnData(np.fromfile(files[0]).reshape(shape), sheet))
    )
    command = ["Rscript", "-e", _LIMMA_SCRIPT, *files]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    *variances, peer_seconds = map(float, output.split())
    return seconds, peer_seconds, format_relative_error(model.explained_variance_, variances)


def compare_shifted_clr(directory, shape):
    import scanpy as sc

    def run_scanpy():
        adata = anndata.read_zarr(path)
        sc.pp.normalize_shifted_clr(adata)
        sc.pp.pca(adata, COMPONENT_COUNT)
        return adata.uns["pca"]["variance"]

    path = write_counts(directory, shape)
    model = dr.PCA(COMPONENT_COUNT, recipe="shifted_clr", memory=MEMORY_BUDGET)
    seconds, _ = time_call(lambda: np.asarray(model.fit_transform(path)))
    peer_seconds, variances = time_call(run_scanpy)
    return seconds, peer_seconds, format_relative_error(model.explained_variance_, variances)


def compare_quality_metrics(directory, shape):
    """Time the whole pass of `normalize_total`, which also computes the moments of the genes."""
    import scanpy as sc

    def run_scanpy():
        adata = anndata.read_zarr(path)
        adata.var["mt"] = adata.var_names.str.startswith(prefix)
        return sc.pp.calculate_qc_metrics(adata, qc_vars=["mt"], percent_top=None)[0]

    path = write_counts(directory, shape)
    prefix = str(dr.open(path).feature_names[shape[1] // 10])
    recipe = [{"filter_mito": {"max_share": 1, "prefix": prefix}}, "normalize_total"]
    seconds, (matrix, _) = time_call(fit_steps, path, recipe)
    peer_seconds, metrics = time_call(run_scanpy)
    metrics["mito_fraction"] = metrics["pct_counts_mt"] / 100
    metrics["feature_count"] = metrics["n_genes_by_counts"]
    error = max(
        np.max(np.abs(column[:] - metrics[name]))
        for name, column in matrix.sample_coordinates.items()
    )
    return seconds, peer_seconds, f"{error:.0e}"


# For each step: its comparison, the peer, the program that the peer needs, and two shapes.
STEPS = {
    "kinship": (compare_kinship, "PLINK 2", "plink2", (1_000, 14_000), (4_000, 50_000)),
    "kinship-rare": (
        partial(compare_kinship, has_rare_variants=True),
        "PLINK 2",
        "plink2",
        (1_000, 14_000),
        (4_000, 50_000),
    ),
    "hwe": (compare_hardy_weinberg, "PLINK 2", "plink2", (1_000, 14_000), (4_000, 50_000)),
    "protect": (compare_protected_regression, "limma", "Rscript", (48, 20_000), (1_000, 20_000)),
    "shifted-clr": (compare_shifted_clr, "scanpy", None, (2_700, 14_000), (20_000, 14_000)),
    "metrics": (compare_quality_metrics, "scanpy", None, (2_700, 14_000), (20_000, 14_000)),
}
WARM_UP_SHAPE = 400, 2_000


def main():
    with parse_case_arguments(__spec__.name, __doc__, STEPS) as (names, directory):
        print_header("Step", "Shape", "dimred-dask", "Peer", "Peer's time", "Difference")
        for name in names:
            compare, peer_title, program, *shapes = STEPS[name]
            if program and not shutil.which(program):
                print_row(name, "", "", peer_title, f"{program} is not on PATH", "")
                continue
            compare(directory, WARM_UP_SHAPE)
            for shape in shapes:
                seconds, peer_seconds, difference = compare(directory, shape)
                shape_text = "{:,} × {:,}".format(*shape)
                cells = f"{seconds:.2f} s", peer_title, f"{peer_seconds:.2f} s", difference
                print_row(name, shape_text, *cells)


if __name__ == "__main__":
    main()
