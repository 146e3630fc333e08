"""The workloads: an input, the contenders that run on it, and an error metric."""

import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import zarr

from dimred_dask import examples

from . import bpcells, dimred_runners, metrics, peers, references, transcriptomics

WARM_UP_SCALE = 0.1  # The warm-up input has this fraction of the rows.
DIMRED_TITLE = "dimred-dask"
_MAX_GENOTYPE_REFERENCE_SAMPLES = 10_000


@dataclass(frozen=True)
class GeneratedDataset:
    """An input that `write(path, row_count, column_count)` generates."""

    write: Callable
    row_count: int
    column_count: int
    suffix: str = ".zarr"

    def prepare_file(self, directory: Path, scale: float = 1) -> Path:
        """Return the path of the input with `scale` times the rows, writing it if it is missing."""
        row_count = int(self.row_count * scale)
        name = self.write.__name__.removeprefix("write_")
        path = directory / f"{name}-{row_count}x{self.column_count}{self.suffix}"
        if not path.exists():
            self.write(path, row_count, self.column_count)
        return path


class SortedPbmcDataset:
    """Public counts of ten FACS-sorted blood cell populations (Zheng 2017)."""

    def prepare_file(self, _directory: Path, _scale: float = 1) -> Path | None:
        """Return the path of the counts, or None if DIMRED_REFERENCE_DATA is not set."""
        data_directory = os.environ.get("DIMRED_REFERENCE_DATA")
        if not data_directory:
            return None
        return Path(data_directory, "single_cell/pbmc_facs/counts.h5ad").resolve()


@dataclass(frozen=True)
class Contender:
    """One implementation. `run(load(path), scratch_directory)` is called, and `run` is timed.

    `program` is a required executable, and `module` a required module outside the `bench` extra.
    `r_package` is a package that `program`, which is then Rscript, must find.
    `reference` overrides `Workload.reference`, for a peer whose preprocessing differs.
    """

    run: Callable
    load: Callable = Path
    program: str | None = None
    module: str | None = None
    reference: Contender | None = None
    r_package: str | None = None

    def describe_missing_requirement(self) -> str | None:
        if self.program and not shutil.which(self.program):
            return f"{self.program} is not on PATH"
        if self.module and not find_spec(self.module):
            return f"the module {self.module} is not installed"
        if self.r_package:
            command = [self.program, "-e", f"cat(system.file(package = '{self.r_package}'))"]
            if not subprocess.check_output(command):
                return f"the R package {self.r_package} is not installed"
        return None


@dataclass(frozen=True)
class Workload:
    """A comparison of several contenders on one input.

    Attributes
    ----------
    dataset
        The input.
    contenders
        The contenders by title. The first that can run is the baseline for the speed-up.
    reference
        Computes the expected result. If it is None, the result of the baseline is expected.
    compute_summary
        Reduces a result and the loaded input to a list of numbers.
    format_error
        Compares a summary with the expected summary.
    interfaces
        Additional contenders, which run only with `--interfaces`.
    """

    dataset: GeneratedDataset | SortedPbmcDataset
    contenders: dict[str, Contender]
    reference: Contender | None
    compute_summary: Callable = metrics.summarize_unchanged
    format_error: Callable = metrics.format_max_relative_error
    interfaces: dict[str, Contender] = field(default_factory=dict)


def write_gaussian(path: Path, row_count: int, column_count: int) -> None:
    values = np.random.default_rng(0).standard_normal((row_count, column_count))
    zarr.create_array(path, data=values, chunks=(1000, 1000))


def write_linked(path: Path, row_count: int, column_count: int) -> None:
    """Write genotypes with strong linkage disequilibrium."""
    examples.write_genotypes(path, row_count, column_count, linkage=0.9)


COUNTS_DATASET = GeneratedDataset(examples.write_counts, 300_000, 20_000)
DENSE_DATASET = GeneratedDataset(examples.write_dense, 1_000_000, 1_000)
BULK_DATASET = GeneratedDataset(examples.write_bulk, 420, 18_000, ".csv")
BULK_OPTIONS = {"k": transcriptomics.BULK_COMPONENT_COUNT, "input": {"samples": "columns"}}


def _create_config_contender(options, **compute):
    return Contender(partial(dimred_runners.run_config, options, **compute))


def _create_interface_contenders(options, names):
    return {
        f"{DIMRED_TITLE}, {name}": Contender(partial(dimred_runners.INTERFACES[name], options))
        for name in names
    }


def _create_decomposition_workload(
    dataset, options, peer_title, run_peer, compute_reference, extra_contenders=None
):
    contenders = {
        peer_title: Contender(run_peer),
        DIMRED_TITLE: _create_config_contender(options),
        **(extra_contenders or {}),
        "decoding the store once": Contender(dimred_runners.run_decoding),
    }
    interfaces = _create_interface_contenders(options, dimred_runners.INTERFACES)
    return Workload(dataset, contenders, Contender(compute_reference), interfaces=interfaces)


def _create_bpcells_contenders(run_bpcells, recipe):
    """Return BPCells and dimred-dask, each on its converted input, and dimred-dask on the file."""
    run_dimred = partial(dimred_runners.run_config, {"recipe": recipe})
    return {
        "BPCells, converted": Contender(
            run_bpcells, bpcells.import_counts, program="Rscript", r_package="BPCells"
        ),
        DIMRED_TITLE: Contender(run_dimred),
        f"{DIMRED_TITLE}, converted": Contender(run_dimred, dimred_runners.convert_to_store),
    }


def _create_all_gene_workload(run_bpcells, recipe):
    dataset = GeneratedDataset(transcriptomics.write_uncompressed_counts, 300_000, 20_000, ".h5ad")
    return Workload(dataset, _create_bpcells_contenders(run_bpcells, recipe), None)


def _create_h5ad_workload(write, cell_count):
    brisc_reference = Contender(references.compute_brisc_pca)
    contenders = {
        "brisc, in memory": Contender(peers.run_brisc, module="brisc", reference=brisc_reference),
        "crest-sc, in memory": Contender(peers.run_crest, module="crest"),
        **_create_bpcells_contenders(bpcells.run_scanpy_recipe, "scanpy"),
        "decoding the file once": Contender(dimred_runners.run_decoding),
    }
    dataset = GeneratedDataset(write, cell_count, 20_000, ".h5ad")
    return Workload(dataset, contenders, Contender(references.compute_scanpy_pca))


def _create_genotype_workload(
    sample_count, variant_count, component_count, plink_mode, write=examples.write_genotypes
):
    """Compare with PCAone, and PLINK 2 in `plink_mode`, the faster of its modes at this shape."""
    options = {"k": component_count}
    run_plink = partial(peers.run_plink_pca, component_count, plink_mode)
    contenders = {
        "PCAone, in core": Contender(partial(peers.run_pcaone, component_count), program="PCAone"),
        f"plink2 --pca {component_count} {plink_mode}": Contender(run_plink, program="plink2"),
        DIMRED_TITLE: _create_config_contender(options),
        f"{DIMRED_TITLE}, whole process": _create_config_contender(options, new_process=True),
    }
    reference = None
    if sample_count <= _MAX_GENOTYPE_REFERENCE_SAMPLES:
        reference = Contender(partial(references.compute_genotype_pca, component_count))
    interfaces = _create_interface_contenders(options, ("estimator", "two workers", "one worker"))
    dataset = GeneratedDataset(write, sample_count, variant_count, ".bed")
    return Workload(dataset, contenders, reference, interfaces=interfaces)


def _create_recipe_workload(dataset, options, peer_title, run_peer, program=None):
    contenders = {
        peer_title: Contender(run_peer, program=program),
        DIMRED_TITLE: _create_config_contender(options),
    }
    return Workload(dataset, contenders, None)


def _create_projection_workload(dataset):
    contenders = {
        "scikit-learn": Contender(peers.run_random_projection, peers.read_matrix),
        DIMRED_TITLE: Contender(dimred_runners.run_random_projection, peers.read_matrix),
    }
    return Workload(
        dataset, contenders, None, metrics.summarize_distance_ratios, metrics.format_max_distortion
    )


def _create_methods_workload(dataset, options, compute_reference):
    contenders = {
        name: _create_config_contender(options | {"method": method}, memory="2GB")
        for name, method in dimred_runners.METHODS.items()
    }
    return Workload(dataset, contenders, Contender(compute_reference))


WORKLOADS = {
    "cells": _create_decomposition_workload(
        COUNTS_DATASET,
        {"recipe": "scanpy"},
        "scanpy on Dask",
        peers.run_scanpy_on_dask,
        references.compute_scanpy_pca,
    ),
    "cells-h5ad": _create_h5ad_workload(transcriptomics.write_uncompressed_counts, 300_000),
    "cells-gzip": _create_h5ad_workload(transcriptomics.write_converted_counts, 100_000),
    "all-genes": _create_all_gene_workload(bpcells.run_all_gene_pca, ["normalize_total", "log1p"]),
    "lsi-h5ad": _create_all_gene_workload(bpcells.run_lsi, "lsi"),
    "dense": _create_decomposition_workload(
        DENSE_DATASET,
        {},
        "scikit-learn, in memory",
        peers.run_sklearn_pca,
        references.compute_dense_pca,
        # This budget holds the decoded matrix, as the peer's memory does.
        {f"{DIMRED_TITLE}, 6GB": Contender(partial(dimred_runners.run_config, {}, memory="6GB"))},
    ),
    "dense-process": Workload(
        DENSE_DATASET,
        {
            "scikit-learn, whole process": Contender(peers.run_sklearn_pca_process),
            f"{DIMRED_TITLE}, whole process": _create_config_contender({}, new_process=True),
        },
        Contender(references.compute_dense_pca),
    ),
    "ratings": _create_decomposition_workload(
        GeneratedDataset(examples.write_ratings, 480_000, 17_000),
        {"task": "svd"},
        "scikit-learn, ARPACK",
        peers.run_arpack_svd,
        references.compute_sparse_svd,
    ),
    "seurat": _create_recipe_workload(
        COUNTS_DATASET, {"recipe": "seurat"}, "scanpy on Dask", transcriptomics.run_scanpy_seurat
    ),
    "pearson": _create_recipe_workload(  # On COUNTS_DATASET, scanpy would need over 20 GB.
        GeneratedDataset(examples.write_counts, 90_000, 20_000),
        {"recipe": "pearson"},
        "scanpy, in memory",
        transcriptomics.run_scanpy_pearson,
    ),
    "lsi": _create_recipe_workload(
        COUNTS_DATASET, {"recipe": "lsi"}, "scikit-learn, ARPACK", transcriptomics.run_sklearn_lsi
    ),
    "bulk": _create_recipe_workload(
        BULK_DATASET,
        BULK_OPTIONS | {"recipe": "bulk"},
        "DESeq2",
        transcriptomics.run_deseq2,
        "Rscript",
    ),
    "expression": _create_recipe_workload(
        BULK_DATASET,
        BULK_OPTIONS | {"recipe": "expression", "log2": True},
        "pandas and scikit-learn",
        transcriptomics.run_pandas_expression,
    ),
    "genotypes": _create_genotype_workload(10_000, 200_000, 20, "approx"),
    "genotypes-few": _create_genotype_workload(500, 1_000_000, 10, "meanimpute"),
    "genotypes-many": _create_genotype_workload(100_000, 20_000, 10, "approx"),
    "genotypes-linked": _create_genotype_workload(5_000, 100_000, 10, "approx", write_linked),
    "genotypes-noise": _create_genotype_workload(5_000, 100_000, 40, "meanimpute"),
    "ld-prune": Workload(
        GeneratedDataset(write_linked, 5_000, 100_000, ".bed"),
        {
            "plink2 --indep-pairwise 200kb 0.2": Contender(
                peers.run_plink_ld_pruning, program="plink2"
            ),
            DIMRED_TITLE: Contender(dimred_runners.run_ld_pruning),
        },
        None,
    ),
    "partial-fit-in-memory": Workload(
        DENSE_DATASET,
        {
            "scikit-learn IncrementalPCA": Contender(peers.run_partial_fit, peers.read_matrix),
            DIMRED_TITLE: Contender(dimred_runners.run_partial_fit, peers.read_matrix),
        },
        Contender(references.compute_dense_pca),
    ),
    "partial-fit": Workload(
        DENSE_DATASET,
        {
            "scikit-learn IncrementalPCA": Contender(peers.run_partial_fit, zarr.open_array),
            DIMRED_TITLE: Contender(dimred_runners.run_partial_fit, zarr.open_array),
        },
        Contender(references.compute_dense_pca),
    ),
    "tsqr": Workload(
        DENSE_DATASET,
        {
            "dask.array.linalg.tsqr": Contender(peers.run_dask_tsqr),
            DIMRED_TITLE: Contender(dimred_runners.run_tsqr),
        },
        Contender(references.compute_r_factor),
        metrics.summarize_r_diagonal,
    ),
    "block-qr": Workload(
        GeneratedDataset(write_gaussian, 24_000, 4_000),
        {
            "LAPACK geqrf, in memory": Contender(peers.run_geqrf, peers.read_fortran_matrix),
            DIMRED_TITLE: Contender(dimred_runners.run_block_qr),
        },
        Contender(references.compute_r_factor),
        metrics.summarize_r_diagonal,
    ),
    "cosines": Workload(
        GeneratedDataset(examples.write_ratings, 200_000, 4_000),
        {
            "SciPy": Contender(peers.run_cosine_similarity),
            f"{DIMRED_TITLE}, exact": Contender(
                partial(dimred_runners.run_cosine_similarity, None)
            ),
            f"{DIMRED_TITLE}, threshold 0.5": Contender(
                partial(dimred_runners.run_cosine_similarity, metrics.SIMILARITY_THRESHOLD)
            ),
        },
        Contender(peers.run_cosine_similarity),
        metrics.summarize_similar_pairs,
        metrics.format_missed_pairs,
    ),
    "projection-dense": _create_projection_workload(
        GeneratedDataset(examples.write_dense, 100_000, 4_000)
    ),
    "projection-sparse": _create_projection_workload(
        GeneratedDataset(examples.write_counts, 30_000, 20_000)
    ),
    "single-pass": Workload(
        SortedPbmcDataset(),
        {
            "scikit-learn IncrementalPCA": Contender(
                peers.run_incremental_pca, peers.read_sorted_log_counts
            ),
            DIMRED_TITLE: Contender(dimred_runners.run_single_pass, peers.read_sorted_log_counts),
        },
        Contender(references.compute_sparse_components, peers.read_sorted_log_counts),
        metrics.summarize_explained_variance,
    ),
    "methods-dense": _create_methods_workload(
        GeneratedDataset(examples.write_dense, 100_000, 1_000), {}, references.compute_dense_pca
    ),
    "methods-sparse": _create_methods_workload(
        GeneratedDataset(examples.write_ratings, 100_000, 2_000),
        {"task": "svd"},
        references.compute_sparse_svd,
    ),
}
