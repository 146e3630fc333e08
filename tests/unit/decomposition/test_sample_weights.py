"""Weighted fits, compared with the eigenvectors of NumPy's weighted covariance matrix."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import dimred_dask as dr
from helpers.genotypes import impute_missing_calls, make_sample_ids, simulate_genotypes, write_bed

COMPONENT_COUNT = 3
METHODS = [
    "gram",
    "tsqr",
    {"name": "block_qr", "tile_size": 16},
    "krylov",
    {"name": "randomized", "oversampling": 40},
    "single_pass",
    {"name": "single_pass", "test_matrix": "fixed", "oversampling": 40},
    {"name": "sampled_gram", "gamma": 1e9},
]


def make_matrix(rng, sample_count=120, feature_count=40):
    """Return a matrix with 20% non-zeros, whose features have different scales."""
    shape = sample_count, feature_count
    return (rng.random(shape) < 0.2) * rng.uniform(1, 2, shape) * np.geomspace(9, 1, feature_count)


def make_weights(rng, sample_count=120):
    weights = rng.uniform(0.1, 5, sample_count)
    weights[:3] = 0
    return weights


def check_weighted_pca(model, X, weights, divisor=1.0, is_centered=True):
    positive_count = np.count_nonzero(weights)
    A = (X - is_centered * np.average(X, 0, weights)) / divisor
    components = np.linalg.svd(np.sqrt(weights)[:, None] * A, full_matrices=False).Vh
    components = components[:COMPONENT_COUNT]
    components *= np.sign(np.sum(components * model.components_, axis=1))[:, None]
    scores = A @ components.T
    variances = np.cov(scores.T, aweights=weights, ddof=0).diagonal()
    total_variance = np.cov(A.T, aweights=weights, ddof=0).trace()
    np.testing.assert_allclose(model.components_, components, atol=1e-6)
    np.testing.assert_allclose(model.scores_, scores, atol=1e-5)
    np.testing.assert_allclose(model.explained_variance_ratio_, variances / total_variance, 1e-6)
    np.testing.assert_allclose(
        model.explained_variance_, variances * positive_count / (positive_count - 1), 1e-6
    )


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("container", [np.asarray, sp.csr_array, sp.csc_array])
def test_every_solver_matches_the_weighted_svd(rng, method, container):
    X, weights = make_matrix(rng), make_weights(rng)
    model = dr.PCA(COMPONENT_COUNT, method=method, tol=1e-7)
    check_weighted_pca(model.fit(container(X), sample_weight=weights), X, weights)


@pytest.mark.parametrize("estimator", [dr.PCA, dr.TruncatedSVD])
@pytest.mark.parametrize("method", ["gram", "tsqr", "block_qr", "krylov"])
@pytest.mark.parametrize("container", [np.asarray, sp.csr_array, sp.csc_array])
def test_wide_data_matches_the_weighted_svd(rng, estimator, method, container):
    X, weights = make_matrix(rng, 30, 200), make_weights(rng, 30)
    model = estimator(COMPONENT_COUNT, method=method, tol=1e-7)
    model.fit(container(X), sample_weight=weights)
    check_weighted_pca(model, X, weights, is_centered=estimator is dr.PCA)


def test_tall_truncated_svd_matches_the_weighted_svd(rng):
    X, weights = make_matrix(rng), make_weights(rng)
    model = dr.TruncatedSVD(COMPONENT_COUNT).fit(X, sample_weight=weights)
    check_weighted_pca(model, X, weights, is_centered=False)


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
def test_scale_uses_weighted_moments(rng, container):
    X, weights = make_matrix(rng), make_weights(rng)
    X[:, 0] += 1e5
    X[3:, 1] = 0.1  # Constant among the samples with a positive weight.
    model = dr.PCA(COMPONENT_COUNT, recipe="standardize").fit(container(X), sample_weight=weights)
    deviations = np.sqrt(np.cov(X.T, aweights=weights, ddof=0).diagonal() * 117 / 116)
    deviations[1] = 1
    np.testing.assert_allclose(model.scale_, deviations)
    check_weighted_pca(model, X, weights, deviations)


def test_zero_weights_equal_a_fit_without_those_samples(rng):
    X = make_matrix(rng)
    recipe = [{"scale": {"max_value": 2}}]
    model = dr.PCA(3, recipe=recipe).fit(X, sample_weight=np.arange(120) >= 50)
    expected = dr.PCA(3, recipe=recipe).fit(X[50:])
    np.testing.assert_allclose(model.explained_variance_, expected.explained_variance_)
    np.testing.assert_allclose(model.scores_, expected.transform(X), atol=1e-9)
    assert model.n_samples_ == 70


def make_groups(rng):
    X = make_matrix(rng)
    groups = np.repeat(["a", "b", "c"], [90, 20, 10])
    obs = pd.DataFrame({"batch": groups, "w": make_weights(rng)}).rename(index=str)
    return anndata.AnnData(X, obs)


def test_balance_by_counts_the_samples_that_filters_keep(rng, tmp_path):
    adata = make_groups(rng)
    recipe = [{"filter_samples": {"min_features": 7}}]
    dr.PCA(COMPONENT_COUNT, recipe=recipe, balance_by="batch").fit(adata).save(tmp_path / "r.zarr")
    model = dr.load(tmp_path / "r.zarr")
    kept = adata[np.count_nonzero(adata.X, axis=1) >= 7]
    weights = 1 / kept.obs.groupby("batch").w.transform("size").to_numpy()
    assert len(kept) < len(adata)
    check_weighted_pca(model, np.array(kept.X), weights)
    assert model.balance_by == "batch"
    np.testing.assert_allclose(model.to_xarray()["sample_weight"], weights / weights.mean())
    np.testing.assert_allclose(model.transform(kept.copy()), model.scores_, atol=1e-9)


def test_balance_by_rescales_sample_weights_within_each_group(rng):
    adata = make_groups(rng)
    model = dr.PCA(COMPONENT_COUNT, balance_by="batch").fit(adata, sample_weight="w")
    weights = adata.obs.w / adata.obs.groupby("batch").w.transform("sum")
    check_weighted_pca(model, adata.X, weights.to_numpy())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2, 3], r"shape \(3,\), but .* has 4 samples"),
        ([1, -2, 3, 1], "sample 1 has the negative weight -2"),
        ([1, np.nan, 3, 1], "1 sample.* have no 'sample_weight', such as 1"),
        ([1, np.inf, 3, 1], r"sample_weight\[1\] is inf"),
        ([0, 0, 3, 0], "At least two weights must be positive"),
        (["a", "b", "c", "d"], "must be an array of numbers"),
    ],
)
def test_invalid_weights_are_rejected(rng, weights, message):
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(1).fit(rng.random((4, 3)), sample_weight=weights)


def test_series_of_weights_must_have_the_order_of_the_samples(rng):
    adata = make_groups(rng)
    model = dr.PCA(COMPONENT_COUNT).fit(adata, sample_weight=adata.obs.w)
    check_weighted_pca(model, adata.X, adata.obs.w.to_numpy())
    with pytest.raises(dr.InputError, match="in another order"):
        dr.PCA(COMPONENT_COUNT).fit(adata, sample_weight=adata.obs.w[::-1])


def test_incremental_fits_reject_weights(rng):
    adata = make_groups(rng)
    with pytest.raises(dr.InputError, match="does not support balance_by"):
        dr.PCA(2, balance_by="batch").partial_fit(adata)
    with pytest.raises(dr.InputError, match="cannot continue a fit with sample weights"):
        dr.PCA(2).fit(adata, sample_weight="w").partial_fit(adata)


@pytest.mark.parametrize("method", ["gram", "krylov"])
@pytest.mark.parametrize("shape", [(150, 600), (400, 130)])
def test_genotypes_are_scaled_by_weighted_frequencies(rng, tmp_path, invoke_cli, method, shape):
    calls = simulate_genotypes(rng, *shape, population_count=4)
    write_bed(tmp_path / "cohort", calls)
    sheet = pd.DataFrame({"site": np.arange(shape[0]) < 30}, make_sample_ids(shape[0]))
    sheet.to_csv(tmp_path / "sheet.csv", index_label="sample")
    arguments = "--sample-sheet", "sheet.csv", "--balance-by", "site", "--method", method
    output = invoke_cli("pca", "cohort.bed", *arguments, "-k", 3, "--tol", 1e-7, "-o", "r.zarr")
    assert "equal totals for each site" in output.stdout
    weights = np.where(sheet.site, 1 / 30, 1 / (shape[0] - 30))
    X = impute_missing_calls(calls)
    mean = np.average(X, 0, weights)
    check_weighted_pca(dr.load(tmp_path / "r.zarr"), X, weights, np.sqrt(mean * (1 - mean / 2)))


@pytest.mark.parametrize("method", ["gram", "block_qr", "single_pass"])
def test_blocks_without_weight_are_skipped(rng, small_blocks, method):
    X, weights = make_matrix(rng), make_weights(rng)
    weights[:45] = 0
    model = dr.PCA(COMPONENT_COUNT, method=method).fit(X, sample_weight=weights)
    check_weighted_pca(model, X, weights)
