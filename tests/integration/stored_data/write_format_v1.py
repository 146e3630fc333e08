"""Write `format_v1.zip`: stores of format version 1, their inputs and their expected values.

The archive in the repository was written by commit da2da2b (release 0.1.0). Do not regenerate it
with a later commit. All inputs are generated.
"""

import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import dimred_dask as dr
from helpers.common import (
    DIMRED_EXECUTABLE,
    make_anndata,
    make_low_rank_matrix,
    simulate_counts,
    write_adata,
)
from helpers.genotypes import make_sample_ids, simulate_genotypes, write_bed

ATTRIBUTES = (
    "components_",
    "singular_values_",
    "explained_variance_",
    "explained_variance_ratio_",
    "mean_",
    "scale_",
)


def write_inputs(rng):
    adata = make_anndata(sp.csr_matrix(simulate_counts(rng, 150, 80)))
    adata.obs["plate"] = np.arange(150) % 3 + 1
    for name, rows in (
        ("cells_1", slice(60)),
        ("cells_2", slice(60, 120)),
        ("cells_3", slice(120, 150)),
    ):
        write_adata(adata[rows].copy(), Path(f"{name}.h5ad"))
    genotypes = simulate_genotypes(rng, 80, 300)
    write_bed(Path("cohort_1"), genotypes[:45])
    write_bed(Path("cohort_2"), genotypes[45:65], sample_ids=make_sample_ids(20, "t"))
    write_bed(
        Path("cohort_3"), np.nan_to_num(genotypes[65:], nan=1), sample_ids=make_sample_ids(15, "u")
    )
    np.save("batches.npy", make_low_rank_matrix(rng, 120, 12).reshape(3, 40, 12))


def write_stores():
    for command in (
        "pca cells_1.h5ad --recipe scanpy --n-top-genes 30 -k 4 -o result.zarr",
        "pca cells_1.h5ad --recipe pearson --n-top-genes 30 --regress-out batch --regress-out plate"
        " --min-genes 5 --whiten -k 3 -o regression.zarr",
        "pca cohort_1.bed --maf 0.05 --mind 0.1 -k 3 -o genotypes.zarr",
        "project genotypes.zarr cohort_2.bed -o projected.zarr",
        "stream init stream cells_1.h5ad --recipe scanpy --n-top-genes 30 -k 4",
        "stream append stream cells_2.h5ad",
        "stream init genotype_stream cohort_1.bed -k 3",
        "stream append genotype_stream cohort_2.bed",
    ):
        subprocess.run([DIMRED_EXECUTABLE, *command.split()], check=True)
    for name, method in ("partial_fit", "auto"), ("partial_fit_sketch", "single_pass"):
        model = dr.PCA(3, method=method)
        for batch in np.load("batches.npy")[:2]:
            model.partial_fit(batch)
        model.save(f"{name}.zarr")


def write_expected_values():
    batch = np.load("batches.npy")[2]
    queries = {
        "result.zarr": "cells_3.h5ad",
        "regression.zarr": "cells_3.h5ad",
        "genotypes.zarr": "cohort_3.bed",
        "projected.zarr": "cohort_3.bed",
        "partial_fit.zarr": batch,
        "partial_fit_sketch.zarr": batch,
        "stream": "cells_3.h5ad",
        "genotype_stream": "cohort_3.bed",
    }
    expected = {}
    for name, query in queries.items():
        model = dr.load(name)
        expected |= {f"{name}:{key}": getattr(model, key) for key in ATTRIBUTES}
        expected[f"{name}:transform"] = np.asarray(model.transform(query, correct=False))
        if hasattr(model, "scores_"):
            expected[f"{name}:scores_"] = np.asarray(model.scores_)
    np.savez_compressed("expected.npz", **expected)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve().with_suffix("")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_inputs(np.random.default_rng(0))
        write_stores()
        write_expected_values()
        shutil.make_archive(str(archive), "zip", directory)
