"""Times reference mapping and figures beside their peers. Prints a Markdown table.

Each time is measured in this process after a warm-up, and includes reading the input and, for a
figure, writing the file. The time of PLINK 2 is that of its process.
"""

import shutil
from functools import partial

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import dimred_dask as dr
from dimred_dask import examples

from .analysis_steps import run_plink, time_call
from .arguments import parse_case_arguments
from .dimred_runners import MEMORY_BUDGET
from .tables import print_header, print_row
from .workloads import GeneratedDataset

COMPONENT_COUNT = 20
GENE_COUNT = 20_000
VARIANT_COUNT = 50_000
REFERENCE_CELL_COUNT = 3_000
REFERENCE_SAMPLE_COUNT = 1_000
TARGET_SUM = 10_000
CLIP_LIMIT = 10
GROUP_COUNT = 12
FIGURE_DPI = 300
WARM_UP_SAMPLE_COUNT = 200


def format_score_error(actual, expected):
    return f"{np.abs(actual - expected).max() / np.abs(expected).max():.0e}"


def compare_cell_mapping(directory, cell_count):
    """Map cells, with their residual fractions. The peer computes only their scores."""
    import scanpy as sc

    def run_scanpy():
        adata = anndata.read_zarr(path)
        sc.pp.normalize_total(adata, target_sum=TARGET_SUM)
        values = sc.pp.log1p(adata[:, model.feature_names_].X.copy()).toarray()
        values -= means
        values /= deviations
        np.clip(values, -CLIP_LIMIT, CLIP_LIMIT, out=values)
        scores = values @ model.components_.T.astype(values.dtype)
        return scores - scores_of_mean

    reference_path, path = (
        GeneratedDataset(examples.write_counts, count, GENE_COUNT).prepare_file(directory)
        for count in (REFERENCE_CELL_COUNT, cell_count)
    )
    model = dr.PCA(COMPONENT_COUNT, recipe="scanpy", memory=MEMORY_BUDGET).fit(reference_path)
    reference = anndata.read_zarr(reference_path)
    sc.pp.normalize_total(reference, target_sum=TARGET_SUM)
    selected = np.log1p(reference[:, model.feature_names_].X.toarray().astype(np.float64))
    means, deviations = np.float32(selected.mean(0)), np.float32(selected.std(0, ddof=1))
    scores_of_mean = model.components_ @ sc.pp.scale(selected, max_value=CLIP_LIMIT).mean(0)

    seconds, result = time_call(model.project, path)
    peer_seconds, expected = time_call(run_scanpy)
    return seconds, peer_seconds, format_score_error(result["scores"].values, expected)


def compare_genotype_mapping(directory, sample_count, correct):
    """Map genotypes. PLINK 2 imputes means, so only the uncorrected scores are comparable."""
    paths = []
    for seed, count in enumerate((REFERENCE_SAMPLE_COUNT, sample_count)):
        paths.append(directory / f"mapping_{seed}_{count}.bed")
        if not paths[-1].exists():
            examples.write_genotypes(paths[-1], count, VARIANT_COUNT, seed)
    reference_path, path = paths
    model = dr.PCA(COMPONENT_COUNT, memory=MEMORY_BUDGET).fit(reference_path)

    variants = pd.read_csv(reference_path.with_suffix(".bim"), sep=r"\s+", header=None, index_col=1)
    weights = pd.DataFrame((model.components_ / model.scale_).T, model.feature_names_)
    weights.insert(0, "allele", variants[4])
    weights_path = directory / "mapping_weights.tsv"
    weights.to_csv(weights_path, sep="\t", header=False, float_format="%.7g")
    run_plink(reference_path, "--freq")
    options = (
        *("--read-freq", reference_path.with_suffix(".afreq")),
        *("--score", weights_path, 1, 2, "center", "cols=scoresums"),
        *("--score-col-nums", f"3-{COMPONENT_COUNT + 2}"),
    )

    seconds, scores = time_call(lambda: np.asarray(model.transform(path, correct=correct)))
    peer_seconds, _ = time_call(run_plink, path, *options)
    expected = pd.read_csv(path.with_suffix(".sscore"), sep="\t").filter(like="_SUM").to_numpy()
    return (
        seconds,
        peer_seconds,
        "" if correct else format_score_error(scores, expected),
    )


def fit_groups(directory, sample_count):
    """Return the path of a result with clustered samples, and the same result as an AnnData."""
    rng = np.random.default_rng(0)
    groups = rng.integers(GROUP_COUNT, size=sample_count)
    shape = sample_count, 2 * COMPONENT_COUNT
    values = rng.standard_normal(shape, np.float32)
    values += rng.standard_normal((GROUP_COUNT, shape[1]))[groups]
    adata = anndata.AnnData(values)
    adata.obs["group"] = pd.Categorical.from_codes(
        groups, list(map("g{}".format, range(GROUP_COUNT)))
    )
    path = directory / "groups.zarr"
    model = dr.PCA(COMPONENT_COUNT).fit(adata)
    model.save(path, overwrite=True)
    return path, anndata.AnnData(obs=adata.obs, obsm={"X_pca": model.scores_})


def compare_score_figure(directory, sample_count):
    """Draw scores by group as PDF. The peer starts with the scores in memory."""
    import scanpy as sc

    def run_scanpy():
        figure = sc.pl.pca(adata, color="group", return_fig=True)
        figure.savefig(outputs[1], dpi=FIGURE_DPI, bbox_inches="tight")
        plt.close(figure)

    path, adata = fit_groups(directory, sample_count)
    outputs = directory / "scores.pdf", directory / "scanpy_scores.pdf"
    seconds, _ = time_call(
        partial(dr.plot.save_figure, path, outputs[0], color="group", overwrite=True)
    )
    peer_seconds, _ = time_call(run_scanpy)
    sizes = " against ".join(f"{output.stat().st_size / 1e3:,.0f} kB" for output in outputs)
    return seconds, peer_seconds, sizes


def measure_report(directory, sample_count):
    path, _ = fit_groups(directory, sample_count)
    seconds, output = time_call(partial(dr.report, path, directory / "groups.html", overwrite=True))
    return seconds, None, f"{output.stat().st_size / 1e3:,.0f} kB"


# For each task: its comparison, the peer, and the small and the large number of samples.
TASKS = {
    "cells": (compare_cell_mapping, "scanpy and NumPy", 2_700, 100_000),
    "genotypes": (partial(compare_genotype_mapping, correct=False), "PLINK 2", 500, 10_000),
    "corrected-genotypes": (
        partial(compare_genotype_mapping, correct=True),
        "PLINK 2",
        500,
        10_000,
    ),
    "figure": (compare_score_figure, "scanpy", 3_000, 300_000),
    "report": (measure_report, "", 3_000, 300_000),
}


def main():
    plt.switch_backend("agg")
    with parse_case_arguments(__spec__.name, __doc__, TASKS) as (names, directory):
        print_header("Task", "Samples", "dimred-dask", "Peer", "Peer's time", "Difference")
        for name in names:
            compare, peer_title, *sample_counts = TASKS[name]
            if peer_title == "PLINK 2" and not shutil.which("plink2"):
                print_row(name, "", "", peer_title, "plink2 is not on PATH", "")
                continue
            compare(directory, WARM_UP_SAMPLE_COUNT)
            for sample_count in sample_counts:
                seconds, peer_seconds, difference = compare(directory, sample_count)
                peer_time = "" if peer_seconds is None else f"{peer_seconds:.2f} s"
                cells = f"{seconds:.2f} s", peer_title, peer_time, difference
                print_row(name, f"{sample_count:,}", *cells)


if __name__ == "__main__":
    main()
