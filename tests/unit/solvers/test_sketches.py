"""The approximate methods: `randomized`, `single_pass` and `sampled_gram`."""

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import dimred_dask as dr
from dimred_dask import api
from helpers.common import (
    FIXED_SINGLE_PASS,
    allow_approximation,
    allow_raw_counts,
    assert_models_close,
    compute_reference_pca,
    make_low_rank_matrix,
    make_matrix_with_spectrum,
    override_block_size,
)


def make_randomized_options(power_iterations, oversampling=10):
    return {
        "name": "randomized",
        "power_iterations": power_iterations,
        "oversampling": oversampling,
    }


def compute_captured_variance_ratio(X, model):
    """Return the variance along the model's components, divided by that of the exact PCA."""
    optimal_variance = compute_reference_pca(X, model.n_components_).explained_variance_.sum()
    return (X @ model.components_.T).var(0, ddof=1).sum() / optimal_variance


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "singular_values", [0.8 ** np.arange(80), 1 / np.arange(1, 81), np.r_[[9] * 5, [1] * 75]]
)
@allow_approximation
def test_mean_error_is_within_frobenius_and_spectral_bounds(rng, singular_values):
    A = make_matrix_with_spectrum(rng, 200, 80, singular_values)
    errors = []
    for seed in range(60):
        # With no truncation, the rows of diag(s)·Vt are those of QᵀA.
        model = dr.TruncatedSVD(10, method=make_randomized_options(0, 0), random_state=seed).fit(A)
        projected = model.singular_values_[:, None] * model.components_
        residual_eigenvalues = np.linalg.eigvalsh(A.T @ A - projected.T @ projected)
        errors.append(np.sqrt([residual_eigenvalues.sum(), residual_eigenvalues[-1]]))
    frobenius, spectral = np.mean(errors, axis=0)
    assert (
        np.linalg.norm(singular_values[10:])
        < frobenius
        < dr.frobenius_error_bound(singular_values, 5, 5)
    )
    assert singular_values[10] < spectral < dr.spectral_error_bound(singular_values, 5, 5)


def test_error_bound_formulas():
    assert_allclose(dr.frobenius_error_bound([9, 8, 7, 4, 3], 3, 2), 2 * 5)
    assert_allclose(dr.spectral_error_bound([9] * 4 + [4, 3], 4, 5), 2 * 4 + np.e * 3)


@allow_approximation
def test_power_iterations_preserve_small_singular_values(rng, small_blocks):
    values = 0.6 ** np.arange(60)
    model = dr.TruncatedSVD(45, method=make_randomized_options(8)).fit(
        make_matrix_with_spectrum(rng, 300, 100, values)
    )
    assert_allclose(model.singular_values_, values[:45], rtol=1e-5)
    assert sum(stage["name"] != "scores" for stage in model.report_["stages"]) == 9


@pytest.mark.exhaustive
@pytest.mark.parametrize("estimator_class", [dr.PCA, dr.TruncatedSVD])
@pytest.mark.parametrize("encode", [np.asarray, sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("block_values", [100, 2000])
@pytest.mark.parametrize("memory", ["2MB", "1GB"])
@allow_approximation
def test_single_pass_with_fixed_test_matrix_matches_two_pass(
    rng, estimator_class, encode, block_values, memory
):
    X = make_low_rank_matrix(rng, 1500, 30, density=0.25)
    A = X - X.mean(0) if estimator_class is dr.PCA else X
    Q = np.linalg.qr(A @ np.random.default_rng(3).standard_normal((30, 14))).Q
    U, s, Vt = np.linalg.svd(Q.T @ A, full_matrices=False)
    with override_block_size(block_values):
        single_pass_model = estimator_class(
            4, method=FIXED_SINGLE_PASS, random_state=3, memory=memory
        ).fit(encode(X))
    two_pass_model = estimator_class(4, method=make_randomized_options(0), random_state=3).fit(X)
    for model in single_pass_model, two_pass_model:
        assert_allclose(model.singular_values_, s[:4])
        assert_allclose(np.abs(model.components_), np.abs(Vt[:4]), atol=1e-10)
    assert_allclose(
        single_pass_model.scores_ @ single_pass_model.components_,
        Q @ U[:, :4] * s[:4] @ Vt[:4],
        atol=1e-9,
    )


@pytest.mark.parametrize(
    ("method", "passes_with_scores"), [("single_pass", 2), (FIXED_SINGLE_PASS, 1)]
)
@pytest.mark.parametrize("shape", [(600, 50), (60, 500)])
@allow_approximation
def test_single_pass_reads_each_block_once(rng, tmp_path, method, passes_with_scores, shape):
    X = make_low_rank_matrix(rng, *shape)
    reads = []

    def record_read(block):
        reads.append(block.shape)
        return block

    dask_array = da.from_array(X, (len(X) // 6, -1)).map_blocks(record_read, meta=X[:0])
    model = dr.PCA(3, method=method).fit(dask_array)
    assert len(reads) == 6
    np.asarray(model.scores_)
    assert len(reads) == 6 * passes_with_scores
    options = api.DecompositionOptions.parse({"method": method})
    assert (
        api.fit(dr.open(dask_array), options, tmp_path / "out.zarr").report["passes"]
        == passes_with_scores
    )


@pytest.mark.parametrize("method", ["single_pass", FIXED_SINGLE_PASS])
@pytest.mark.parametrize("encode", [np.asarray, sp.csr_matrix, sp.csc_matrix, pd.DataFrame])
def test_single_pass_consumes_block_iterator(rng, method, encode):
    X = make_matrix_with_spectrum(rng, 400, 200, [50, 20, 10]) + 1e4
    blocks = (encode(block) for block in np.split(X, [1, 1, 130, 390]))
    assert_models_close(dr.PCA(3, method=method).fit(blocks), compute_reference_pca(X, 3), 1e-8)
    with pytest.raises(dr.InputError, match="consumed only once"):
        dr.PCA(3, method=method).fit(blocks)


def test_invalid_iterator_block_error_reports_its_index():
    for invalid_block, message in (
        (np.ones((2, 3)), "has 3 features"),
        ([[1, np.nan]], "NaN at row 0"),
    ):
        with pytest.raises(dr.InputError, match=f"block 1 .*{message}"):
            dr.PCA(1, method="single_pass").fit(iter([np.eye(2), invalid_block]))


def make_sorted_populations(rng):
    """Return Poisson counts for 12 populations, each in 100 consecutive rows."""
    centers = rng.gamma(0.3, 3, (12, 600)) * np.geomspace(1, 0.2, 12)[:, None]
    return rng.poisson(np.repeat(centers, 100, axis=0) + 0.2).astype(float)


@allow_raw_counts
@allow_approximation
def test_refreshed_sketch_is_more_accurate_than_fixed_and_both_bound_their_error(rng):
    X = make_sorted_populations(rng)
    with override_block_size(40_000):
        refreshed, fixed = (
            dr.PCA(15, method=method).fit(X) for method in ("single_pass", FIXED_SINGLE_PASS)
        )
    assert (
        compute_captured_variance_ratio(X, refreshed)
        > 0.995
        > compute_captured_variance_ratio(X, fixed)
    )
    for model in refreshed, fixed:
        vectors = model.components_.T
        variances = model.explained_variance_
        residuals = np.linalg.norm(np.cov(X.T) @ vectors - vectors * variances, axis=0) / variances
        assert model.report_["accuracy"]["status"] == "approximate"
        # The margin for a failure probability of 1e-6 is a factor of about 4.
        assert min(residuals.max(), 1) <= model.report_["accuracy"]["error"] <= 6 * residuals.max()


@allow_raw_counts
@allow_approximation
def test_refreshed_sketch_is_independent_of_worker_count(rng):
    X = np.tile(make_sorted_populations(rng), (2, 1))
    expected, *models = (
        dr.PCA(15, method="single_pass", workers=n, memory="200MB").fit(X) for n in (1, 2, 9)
    )
    for model in models:
        assert_models_close(model, expected, 1e-10)


@allow_approximation
def test_population_with_disjoint_features_is_found(rng, small_blocks):
    X = np.zeros((420, 300))
    X[:400, :280] = rng.random((400, 280))
    X[400:, 280:] = 5
    method = {"name": "single_pass", "oversampling": 14}
    assert (dr.TruncatedSVD(2, method=method).fit(X).components_[:, 280:] ** 2).sum() > 0.99


@allow_raw_counts
@allow_approximation
def test_pca_from_sampled_gram_matrix(rng):
    X = np.tile(make_sorted_populations(rng)[:, :60], (30, 1))
    model = dr.PCA(3, method={"name": "sampled_gram", "gamma": 300}).fit(sp.csr_array(X))
    assert model.report_["sampling"]["products_saved"] > 0.4
    assert compute_captured_variance_ratio(X, model) > 0.98
    assert_allclose(model.explained_variance_, model.scores_.var(0, ddof=1))


@pytest.mark.parametrize(
    "method", ["sampled_gram", "single_pass", FIXED_SINGLE_PASS, "randomized"], ids=str
)
@pytest.mark.parametrize("offset", [5, 1e4])
def test_low_rank_float32_with_offset(method, offset):
    for rng in map(np.random.default_rng, range(8)):
        X = (rng.normal(size=(5000, 2)) @ rng.normal(size=(2, 20)) + offset).astype(np.float32)
        model = dr.PCA(2, method=method).fit(X)
        assert_allclose(
            model.explained_variance_, compute_reference_pca(X, 2).explained_variance_, rtol=1e-3
        )


@allow_raw_counts
def test_inaccurate_approximation_warns(rng):
    with pytest.warns(dr.DimredWarning, match="single_pass certifies only the first 0 of 15"):
        dr.PCA(15, method=FIXED_SINGLE_PASS).fit(make_sorted_populations(rng))


@allow_approximation
def test_single_pass_on_real_cells_sorted_by_type(reference_data):
    adata = anndata.read_h5ad(reference_data / "single_cell/pbmc_facs/counts.h5ad")
    X = sp.csr_array(adata.X[np.argsort(adata.obs.celltype.to_numpy(), kind="stable")])
    X = (X * (1e4 / X.sum(1))[:, None]).tocsr().log1p()
    approximate = dr.PCA(20, method="single_pass").fit(X)
    exact = dr.PCA(20).fit(X)
    assert approximate.scores_.var(0, ddof=1).sum() > 0.99 * exact.explained_variance_.sum()
