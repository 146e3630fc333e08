"""Regression test: results and passes must equal those in `recorded_outputs.npz`.

Other tests compare results with independent references. This one detects any unintended change,
also of the solver that the planner selects and of the sequence of passes. After an intended
change, record the outputs again:

    python tests/integration/recorded_outputs/test_recorded_outputs.py
"""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import anndata
import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import dimred_dask as dr

ARCHIVE_PATH = Path(__file__).with_name("recorded_outputs.npz")
COMPONENT_COUNT = 3
# Relative to the largest magnitude in each array. It covers other BLAS builds and float32 scores.
TOLERANCE = 1e-6
# The execution plan depends on these options, whose defaults vary by machine.
EXECUTION_OPTIONS = {"workers": 2, "memory": "2GB"}

METHODS = {
    name: name
    for name in (
        "auto",
        "gram",
        "tsqr",
        "block_qr",
        "krylov",
        "randomized",
        "single_pass",
        "sampled_gram",
    )
} | {"single_pass_fixed": {"name": "single_pass", "test_matrix": "fixed"}}
RECIPES = {
    name: name
    for name in ("standardize", "scanpy", "seurat", "pearson", "bulk", "expression", "lsi")
} | {
    "filters": [
        {"filter_samples": {"min_counts": 80}},
        {"filter_features": {"min_samples": 20}},
        {"filter_samples": {"min_features": 23}},
        {"normalize_total": {"target_sum": None}},
        "log1p",
        {"variable_features": {"n_top": 20, "batch_key": "batch"}},
        {"regress_out": {"covariates": ["batch", "total_counts"]}},
        {"scale": {"max_value": 3}},
    ]
}
GENOTYPE_FILTERS = [
    {"filter_missing_samples": {"max_missing": 0.04}},
    {"filter_variants": {"min_maf": 0.1}},
    {"ld_prune": {"r2": 0.1}},
]
ENCODINGS = {
    "dense": np.asarray,
    "csr": scipy.sparse.csr_matrix,
    "csc": scipy.sparse.csc_matrix,
    "dask": partial(dask.array.from_array, chunks=(16, -1)),
}


def make_counts(sample_count=60, feature_count=40, seed=0):
    rng = np.random.default_rng(seed)
    rates = rng.lognormal(0.5, 1.5, feature_count) * rng.lognormal(0, 0.8, (4, feature_count))
    depths = rng.lognormal(0, 0.4, (sample_count, 1))
    return rng.poisson(rates[np.arange(sample_count) % 4] * depths).astype(np.float64)


def make_anndata(encoding, seed=0):
    counts = make_counts(seed=seed)
    obs = pd.DataFrame(index=[f"cell{index}" for index in range(len(counts))])
    obs["batch"] = pd.Categorical(np.where(np.arange(len(counts)) % 3, "a", "b"))
    return anndata.AnnData(ENCODINGS[encoding](counts), obs)


def write_bed(directory, name, sample_count):
    """Write a PLINK 1 fileset of three populations, with 2% of the calls missing."""
    rng = np.random.default_rng(0)
    variant_count = 150
    frequencies = rng.uniform(0.1, 0.9, (3, variant_count))
    allele_counts = rng.binomial(2, frequencies[np.arange(sample_count) % 3])
    codes = np.array([3, 2, 0])[allele_counts]  # The 2-bit codes of the .bed format.
    codes[rng.random(codes.shape) < 0.02] = 1  # The code of a missing call.
    packed = (codes.T.reshape(variant_count, -1, 4) << np.arange(0, 8, 2)).sum(axis=2)
    path = directory / f"{name}.bed"
    path.write_bytes(b"\x6c\x1b\x01" + packed.astype(np.uint8).tobytes())
    variants = (f"{1 + j // 50} rs{j} 0 {1000 * (j + 1)} A G\n" for j in range(variant_count))
    path.with_suffix(".bim").write_text("".join(variants))
    samples = (f"{name}{i} {name}{i} 0 0 1 -9\n" for i in range(sample_count))
    path.with_suffix(".fam").write_text("".join(samples))
    return path


def summarize_report(report):
    return {"method": report["method"], "passes": [stage["name"] for stage in report["stages"]]}


def summarize_model(model):
    return {"variances": model.explained_variance_, "components": model.components_}


def summarize_fit(model):
    return summarize_model(model) | summarize_report(model.report_) | {"scores": model.scores_}


def fit_method(method, encoding, shape, estimator_type, directory):
    estimator = estimator_type(COMPONENT_COUNT, method=METHODS[method], **EXECUTION_OPTIONS)
    return summarize_fit(estimator.fit(ENCODINGS[encoding](make_counts(*shape))))


def fit_recipe(recipe, encoding, directory):
    model = dr.PCA(COMPONENT_COUNT, recipe=RECIPES[recipe], **EXECUTION_OPTIONS).fit(
        make_anndata(encoding)
    )
    return summarize_fit(model) | {"projection": model.transform(make_anndata(encoding, seed=1))}


def fit_file(directory):
    path = directory / "counts.h5ad"
    with anndata.settings.override(allow_write_nullable_strings=True):
        make_anndata("csr").write_h5ad(path)
    model = dr.PCA(COMPONENT_COUNT, recipe="scanpy", **EXECUTION_OPTIONS).fit(path)
    return summarize_fit(model) | {"projection": model.transform(path)}


def fit_genotypes(method, recipe, directory):
    model = dr.PCA(COMPONENT_COUNT, recipe=recipe, method=METHODS[method], **EXECUTION_OPTIONS)
    model.fit(write_bed(directory, "panel", 48))
    return summarize_fit(model) | {"projection": model.transform(write_bed(directory, "new", 12))}


def fit_variance_fraction(method, directory):
    return summarize_fit(
        dr.PCA(0.9, method=method, whiten=True, **EXECUTION_OPTIONS).fit(make_counts())
    )


def fit_incrementally(method, encoding, directory):
    model = dr.PCA(COMPONENT_COUNT, recipe="standardize", method=method, **EXECUTION_OPTIONS)
    for batch in np.array_split(make_counts(), 3):
        model.partial_fit(ENCODINGS[encoding](batch))
    return summarize_model(model) | {"method": model.report_["method"]}


def compute_qr(method, directory):
    q_factor, r_factor = dr.qr(make_counts(30, 12), method, tile_size=5, **EXECUTION_OPTIONS)
    return {"Q": q_factor, "R": r_factor}


def compute_gram(gamma, directory):
    matrix = scipy.sparse.csr_matrix(make_counts(60, 12))
    gram, report = dr.gram(matrix, gamma, return_report=True, **EXECUTION_OPTIONS)
    return summarize_report(report) | {"gram": gram}


def compute_similarities(method, directory):
    matrix = scipy.sparse.csr_matrix(make_counts(60, 12))
    cosines, report = dr.column_similarities(
        matrix, 0.6, method=method, return_report=True, **EXECUTION_OPTIONS
    )
    return summarize_report(report) | {"cosines": cosines.toarray()}


def project_randomly(method, directory):
    estimator = dr.RandomProjection(4, method=method, **EXECUTION_OPTIONS)
    return {"scores": estimator.fit_transform(make_counts())}


def collect_cases():
    """Return the functions that compute the outputs in a temporary directory, keyed by name."""
    cases = {"file-scanpy": fit_file}
    for method in METHODS:
        for encoding in ENCODINGS:
            cases[f"pca-{method}-{encoding}"] = partial(
                fit_method, method, encoding, (60, 24), dr.PCA
            )
        cases[f"wide_svd-{method}"] = partial(
            fit_method, method, "dense", (20, 60), dr.TruncatedSVD
        )
        cases[f"genotypes-{method}"] = partial(fit_genotypes, method, "genotype")
    cases["genotypes-filters"] = partial(fit_genotypes, "auto", GENOTYPE_FILTERS)
    for recipe in RECIPES:
        for encoding in "dense", "csr", "csc":
            cases[f"recipe-{recipe}-{encoding}"] = partial(fit_recipe, recipe, encoding)
    for method in "gram", "krylov":
        cases[f"fraction-{method}"] = partial(fit_variance_fraction, method)
    for method in "auto", "tsqr", "single_pass":
        for encoding in "dense", "csr":
            cases[f"partial_fit-{method}-{encoding}"] = partial(fit_incrementally, method, encoding)
    for method in "tsqr", "block":
        cases[f"qr-{method}"] = partial(compute_qr, method)
    for name, gamma in ("exact", None), ("sampled", 5):
        cases[f"gram-{name}"] = partial(compute_gram, gamma)
    for method in "auto", "exact", "sampled":
        cases[f"similarity-{method}"] = partial(compute_similarities, method)
    for method in "gaussian", "sign", "sparse":
        cases[f"random_projection-{method}"] = partial(project_randomly, method)
    return cases


CASES = collect_cases()


def compute_outputs(case_name, directory):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dr.DimredWarning)
        outputs = CASES[case_name](directory)
        return {f"{case_name}.{name}": np.asarray(value) for name, value in outputs.items()}


def record_outputs():
    outputs = {}
    for case_name in CASES:
        with tempfile.TemporaryDirectory() as directory:
            outputs |= compute_outputs(case_name, Path(directory))
    np.savez_compressed(ARCHIVE_PATH, **outputs)


@pytest.fixture(scope="module")
def recorded_outputs():
    with np.load(ARCHIVE_PATH) as archive:
        yield archive


@pytest.mark.parametrize("case_name", CASES)
def test_outputs_equal_recorded_outputs(case_name, recorded_outputs, tmp_path):
    for key, actual in compute_outputs(case_name, tmp_path).items():
        expected = recorded_outputs[key]
        if expected.dtype.kind == "U":
            assert actual.tolist() == expected.tolist(), key
        else:
            tolerance = TOLERANCE * np.abs(expected).max()
            assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=key, strict=True)


if __name__ == "__main__":
    record_outputs()
