"""Runs the R package BPCells from its bit-packed format, on all cores.

Each `run_*` function returns the variances of the scores, and a time that excludes starting R.
"""

import os
import subprocess

from .peers import COMPONENT_COUNT, run_r_script

_IMPORT_SCRIPT = """
paths <- commandArgs(TRUE)
counts <- BPCells::open_matrix_anndata_hdf5(paths[1])
invisible(BPCells::write_matrix_dir(BPCells::convert_matrix_type(counts, "uint32_t"), paths[2]))
"""
# BPCells has genes in rows. A preprocessing script sets `X`.
_SETUP_SCRIPT = """
suppressMessages(library(BPCells))
arguments <- commandArgs(TRUE)
threads <- as.integer(arguments[3])
start <- Sys.time()
counts <- open_matrix_dir(arguments[1])
compute_stats <- function(X, ...) matrix_stats(X, ..., threads = threads)
totals <- nrow(counts) * compute_stats(counts, col_stats = "mean")$col_stats["mean", ]
normalized <- multiply_cols(counts, 1e4 / totals)
"""
_SVD_SCRIPT = """
svd <- svds(X, k = as.integer(arguments[4]), threads = threads)
scores <- multiply_cols(svd$v, svd$d)
cat(format(apply(scores, 2, var), digits = 15), as.numeric(Sys.time() - start, units = "secs"))
"""
# The selected genes are written to a temporary matrix, as the tutorial of BPCells recommends.
_SCANPY_SCRIPT = """
stats <- compute_stats(normalized, row_stats = "variance")$row_stats
means <- pmax(stats["mean", ], 1e-12)
dispersions <- log(ifelse(stats["variance", ] > 0, stats["variance", ], NA) / means)
bins <- cut(log1p(means), 20)
bin_means <- ave(dispersions, bins, FUN = function(x) mean(x, na.rm = TRUE))
bin_deviations <- ave(dispersions, bins, FUN = function(x) sd(x, na.rm = TRUE))
z_scores <- ifelse(is.na(bin_deviations), 1, (dispersions - bin_means) / bin_deviations)
X <- log1p(normalized)[sort(order(-z_scores)[1:2000]), ]
X <- write_matrix_dir(X, file.path(arguments[2], "selected"))
stats <- compute_stats(X, row_stats = "variance")$row_stats
deviations <- sqrt(stats["variance", ])
X <- min_by_row(X, stats["mean", ] + 10 * deviations)
X <- (X - compute_stats(X, row_stats = "mean")$row_stats["mean", ]) / deviations
"""
_ALL_GENES_SCRIPT = """
X <- log1p(normalized)
X <- X - compute_stats(X, row_stats = "mean")$row_stats["mean", ]
"""
_LSI_SCRIPT = """
means <- compute_stats(counts, row_stats = "mean")$row_stats["mean", ]
X <- log1p(multiply_rows(normalized, ifelse(means > 0, 1 / means, 1)))
"""


def import_counts(path):
    """Return the BPCells matrix of the .h5ad file `path`, cached in the same directory."""
    matrix_path = path.with_suffix(".bpcells")
    if not matrix_path.exists():
        partial_path = path.with_suffix(f".bpcells-{os.getpid()}")
        subprocess.run(["Rscript", "-e", _IMPORT_SCRIPT, path, partial_path], check=True)
        partial_path.rename(matrix_path)
    return matrix_path


def _run_svd(preprocessing_script, matrix_path, scratch):
    script_file = scratch / "bpcells.R"
    script_file.write_text(_SETUP_SCRIPT + preprocessing_script + _SVD_SCRIPT)
    thread_count = os.process_cpu_count()
    return run_r_script(script_file, matrix_path, scratch, str(thread_count), str(COMPONENT_COUNT))


def run_scanpy_recipe(matrix_path, scratch):
    return _run_svd(_SCANPY_SCRIPT, matrix_path, scratch)


def run_all_gene_pca(matrix_path, scratch):
    return _run_svd(_ALL_GENES_SCRIPT, matrix_path, scratch)


def run_lsi(matrix_path, scratch):
    return _run_svd(_LSI_SCRIPT, matrix_path, scratch)
