"""Shortcuts that set one option of one recipe step.

Each is a command-line flag, a config key, a key of `recipe={"name": ...}` and a keyword of `pca`.
`Recipe.with_flags` applies them. This module imports no library, so that `--help` is fast.
"""

from pathlib import Path
from typing import Any, NamedTuple


class StepFlag(NamedTuple):
    """A flag that sets `option` of the recipe step named `step`."""

    step: str
    option: str
    value_type: Any
    metavar: str | None
    help: str


_REGIONS_METAVAR = "FILE|6:1000-2000"

STEP_FLAGS = {
    "min_genes": StepFlag(
        "filter_samples",
        "min_features",
        int,
        "N",
        "Drop samples with fewer than N nonzero features.",
    ),
    "max_genes": StepFlag(
        "filter_samples",
        "max_features",
        int,
        "N",
        "Drop samples with more than N nonzero features.",
    ),
    "min_counts": StepFlag(
        "filter_samples", "min_counts", float, "N", "Drop samples with a total count below N."
    ),
    "max_mito": StepFlag(
        "filter_mito",
        "max_share",
        float,
        "F",
        "Drop samples whose fraction of mitochondrial (MT-) counts exceeds F.",
    ),
    "min_cells": StepFlag(
        "filter_features",
        "min_samples",
        int,
        "N",
        "Drop features that are nonzero in fewer than N samples.",
    ),
    "feature_type": StepFlag(
        "feature_type",
        "keep",
        str,
        "TYPE|all",
        "The Cell Ranger feature type to keep.  [default: Gene Expression]",
    ),
    "log2": StepFlag(
        "log1p", "base", bool, None, "Apply log2(x + 1) first, for example to TPM values."
    ),
    "n_top_genes": StepFlag(
        "variable_features",
        "n_top",
        int,
        "N",
        "The number of highly variable genes to keep.  [default: 2000]",
    ),
    "batch_key": StepFlag(
        "variable_features",
        "batch_key",
        str,
        "COLUMN",
        "Select highly variable genes within each level of this annotation.",
    ),
    "regress_out": StepFlag(
        "regress_out", "covariates", list[str], "COLUMN", "Regress out this covariate. Repeatable."
    ),
    "protect": StepFlag(
        "regress_out",
        "protect",
        list[str],
        "COLUMN",
        "Preserve the effect of this annotation when regressing out covariates. Repeatable.",
    ),
    "categorical": StepFlag(
        "regress_out",
        "categorical",
        list[str],
        "COLUMN",
        "Treat this covariate or protected annotation as categorical. Repeatable.",
    ),
    "numeric": StepFlag(
        "regress_out",
        "numeric",
        list[str],
        "COLUMN",
        "Treat this covariate or protected annotation as numeric. Repeatable.",
    ),
    "where": StepFlag(
        "select_samples",
        "where",
        list[str],
        "COLUMN=VALUE",
        "Fit only on samples with this annotation value. Repeatable.",
    ),
    "keep": StepFlag(
        "select_samples", "keep", Path, "FILE", "Fit only on the samples listed in FILE."
    ),
    "remove": StepFlag(
        "select_samples", "remove", Path, "FILE", "Exclude the samples listed in FILE."
    ),
    "extract": StepFlag(
        "select_features", "keep", Path, "FILE", "Use only the features listed in FILE."
    ),
    "exclude": StepFlag(
        "select_features", "remove", Path, "FILE", "Exclude the features listed in FILE."
    ),
    "regions": StepFlag(
        "select_features",
        "regions",
        list[str],
        _REGIONS_METAVAR,
        "Use only the variants in these regions. Repeatable.",
    ),
    "exclude_regions": StepFlag(
        "select_features",
        "exclude_regions",
        list[str],
        _REGIONS_METAVAR,
        "Exclude the variants in these regions. Repeatable.",
    ),
    "autosomes": StepFlag(
        "autosomes",
        "count",
        int,
        "N",
        "The number of autosomes of the species.  [default: inferred]",
    ),
    "mind": StepFlag(
        "filter_missing_samples",
        "max_missing",
        float,
        "F",
        "Drop samples whose fraction of missing calls exceeds F.",
    ),
    "geno": StepFlag(
        "filter_variants",
        "max_missing",
        float,
        "F",
        "Drop variants whose fraction of missing calls exceeds F.",
    ),
    "maf": StepFlag(
        "filter_variants",
        "min_maf",
        float,
        "F",
        "Drop variants with a minor allele frequency below F.",
    ),
    "hwe": StepFlag(
        "filter_variants",
        "hwe",
        float,
        "P",
        "Drop variants whose Hardy-Weinberg exact test has a p-value below P.",
    ),
    "king_cutoff": StepFlag(
        "filter_relatives",
        "king_cutoff",
        float,
        "F",
        "Fit on samples of which no pair has a KING-robust kinship above F, such as 0.0884.",
    ),
    "ld_prune": StepFlag(
        "ld_prune",
        "r2",
        float,
        "R2",
        "Drop one of each pair of nearby variants whose r² exceeds R2.",
    ),
}
