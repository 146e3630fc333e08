"""The reported error must bound the true error, and no leading component may be missing."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import chi

import dimred_dask as dr
from dimred_dask.blocks import Moments
from dimred_dask.kernels import simd, sparse_products
from dimred_dask.solvers.error_bounds import compute_schur_bounds
from dimred_dask.solvers.lanczos import iterate_block_lanczos
from dimred_dask.solvers.tall_products import TallProducts
from helpers.common import (
    ALL_METHODS,
    CERTIFIED_METHODS,
    compute_reference_pca,
    make_matrix_with_spectrum,
    override_block_size,
)

EPS = np.finfo(np.float64).eps


def make_one_hot(category_counts, dtype=np.float32):
    column_indices = np.repeat(np.arange(len(category_counts), dtype="i4"), category_counts)
    row_count = len(column_indices)
    arrays = np.ones(row_count, dtype), column_indices, np.arange(row_count + 1, dtype="i4")
    return sp.csr_array(arrays, shape=(row_count, len(category_counts)))


def make_clustered_spectrum(rng, row_count, column_count):
    """Return a matrix whose largest eigenvalue is just above a tight cluster of eigenvalues."""
    rank = min(row_count - 1, column_count)
    eigenvalues = 1 - rng.choice([0, 1e-4, 1e-2]) * np.linspace(0, 1, rank)
    eigenvalues[0] = 1 + rng.choice([0.002, 0.01, 0.05])
    eigenvalues[rank * 3 // 4 :] *= 0.3
    return make_matrix_with_spectrum(rng, row_count, column_count, np.sqrt(eigenvalues))


def make_graded_spectrum(rng, row_count, column_count):
    values = np.geomspace(1, rng.choice([1e-1, 1e-3, 1e-9]), 12)
    return make_matrix_with_spectrum(rng, row_count, column_count, values)


def make_repeated_rows(rng, row_count, column_count):
    distinct_rows = rng.random((10, column_count)) * (rng.random((10, column_count)) < 0.2)
    distinct_rows[:, :10] += np.diag(np.geomspace(3, 1, 10))
    return np.repeat(distinct_rows, 2 * row_count, axis=0)


def make_sparse_noise(rng, row_count, column_count):
    return rng.random((row_count, column_count)) * (rng.random((row_count, column_count)) < 0.15)


def make_noise_with_offset(rng, row_count, column_count):
    return rng.standard_normal((row_count, column_count)) + rng.choice([1, 30, 1e4])


MATRIX_FACTORIES = [
    make_clustered_spectrum,
    make_graded_spectrum,
    make_repeated_rows,
    make_sparse_noise,
    make_noise_with_offset,
]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("float32_enabled")
@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    make_matrix=st.sampled_from(MATRIX_FACTORIES),
    shape=st.sampled_from([(400, 160), (160, 400), (1000, 30)]),
    dtype=st.sampled_from([np.float32, np.float64]),
    encode=st.sampled_from([np.asarray, sp.csr_array, sp.csc_array]),
    method=st.sampled_from([*ALL_METHODS, "krylov", "gram"]),
    estimator_class=st.sampled_from([dr.PCA, dr.TruncatedSVD]),
    k=st.sampled_from([1, 2, 6]),
    tol=st.sampled_from([1e-2, 1e-3, 1e-6]),
    block_values=st.sampled_from([20_000, 10**7]),
)
def test_reported_error_bounds_the_true_error(
    seed, make_matrix, shape, dtype, encode, method, estimator_class, k, tol, block_values
):
    X = make_matrix(np.random.default_rng(seed), *shape).astype(dtype)
    with (
        override_block_size(block_values),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", dr.DimredWarning)
        model = estimator_class(k, recipe="none", method=method, tol=tol, random_state=seed)
        model.fit(encode(X))
    error = model.report_["accuracy"]["error"]
    X = X.astype(np.float64)
    assert bool(caught) == (error > tol)
    assert error <= tol or method != "auto"

    expected = compute_reference_pca(X, k, center=estimator_class is dr.PCA).singular_values_
    reference_error = 20 * EPS * np.linalg.norm(X) / expected
    # QR methods report the relative error of a singular value, which doubles when it is squared.
    bound = error * (2 if "qr" in model.report_["method"] else 1) + reference_error
    assert (np.abs(model.singular_values_**2 / expected**2 - 1) <= bound).all()
    variances = ((X - X.mean(0)) @ model.components_.T).var(0, ddof=1)
    assert (np.abs(model.explained_variance_ / variances - 1) <= bound).all()


@pytest.mark.parametrize("memory", ["20MB", "1GB"], ids=["restarts", "no restarts"])
@pytest.mark.parametrize("seed", range(3))
def test_krylov_finds_top_eigenvalue_not_evident_from_feature_variances(memory, seed):
    # Each eigenvector is spread over two features, so the bound from the feature variances (Schur's
    # inequality) cannot detect a missed eigenvalue.
    eigenvalues = np.r_[1.01, np.ones(2999), np.linspace(0.2, 0, 500)]
    diagonal = sp.diags_array(np.sqrt(eigenvalues / 2))
    X = sp.hstack([diagonal, diagonal], format="csr")
    model = dr.TruncatedSVD(2, method="krylov", tol=2e-3, random_state=seed, memory=memory).fit(X)
    assert model.report_["accuracy"]["status"] == "converged"
    assert_allclose(model.singular_values_**2, [1.01, 1], rtol=model.report_["accuracy"]["error"])


def test_auto_finds_the_most_frequent_category_among_ties():
    category_counts = np.r_[
        50, 51, np.full(9_998, 50), np.random.default_rng(0).integers(1, 25, 10_000)
    ]
    model = dr.PCA(5).fit(make_one_hot(category_counts))
    assert model.report_["method"] == "krylov"
    assert model.components_[0, 1] > 0.99
    assert_allclose(model.explained_variance_[0] * (category_counts.sum() - 1), 51, rtol=1e-3)


def test_krylov_does_not_certify_when_top_eigenvalue_may_be_missing():
    X = sp.diags_array(np.sqrt(np.r_[1.01, np.ones(20_000), np.linspace(0.1, 0, 5_000)]))
    with pytest.warns(dr.DimredWarning, match="first 0 of 1 components"):
        model = dr.TruncatedSVD(1, method={"name": "krylov", "max_passes": 3}).fit(X)
    assert model.report_["accuracy"]["error"] >= 1 - model.singular_values_[0] ** 2 / 1.01 > 1e-3


@pytest.mark.parametrize("capacity", [48, 300], ids=["restarts", "no restarts"])
def test_start_overlap_bounds_cover_true_overlaps(capacity):
    eigenvalues = np.linspace(1, 0, 300)
    start = np.random.default_rng(0).standard_normal((300, 16))
    steps = iterate_block_lanczos(
        lambda block: eigenvalues[:, None] * block,
        TallProducts(),
        300,
        3,
        16,
        capacity,
        np.random.default_rng(0),
    )
    true_overlaps = np.linalg.norm(start[:3], axis=1)
    for _, ritz in zip(range(9), steps, strict=False):
        overlap = ritz.compute_start_overlap()
        assert (overlap.compute_bounds(eigenvalues[:3]) >= true_overlaps * (1 - 1e-9)).all()
    assert overlap.compute_bounds(np.array([1.1]))[0] < chi.ppf(1e-6, 16)


def test_schur_bounds_compare_partial_sums_with_the_largest_variances():
    moments = Moments(10, np.array([0.0, 1, 0]), np.array([4.0, 0, 6]))
    assert_allclose(compute_schur_bounds(moments, np.array([9.0, 7, 2])), [0.1, 0, 0.1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("operand_column_count", [16, 80])
def test_sparse_products_stay_accurate_over_many_equal_terms(rng, dtype, operand_column_count):
    category_counts = np.array([100_000, 0, 255, 256, 257, 3])
    X = make_one_hot(category_counts, dtype)
    row = rng.random(operand_column_count).astype(dtype)
    operand = simd.ensure_aligned(np.tile(row, (X.shape[0], 1)), np.dtype(dtype))
    transposed = X.T.tocsr()
    for product in (
        sparse_products.rmatmat((X.indptr, X.indices, X.data), operand, len(category_counts)),
        sparse_products.matmat((transposed.indptr, transposed.indices, transposed.data), operand),
    ):
        assert_allclose(product, np.outer(category_counts, row), rtol=128 * np.finfo(dtype).eps)


@pytest.mark.parametrize("method", CERTIFIED_METHODS)
@pytest.mark.parametrize("encode", [np.asarray, sp.csc_array])
@pytest.mark.parametrize("shape", [(300, 40), (40, 300)])
def test_svd_variance_with_large_offset(rng, method, encode, shape):
    X = rng.standard_normal(shape) + 1e7
    model = dr.TruncatedSVD(1, method=method).fit(encode(X))
    expected = ((X - X.mean(0)) @ model.components_.T).var(0, ddof=1)
    assert_allclose(model.explained_variance_, expected, rtol=1e-6)


@pytest.mark.parametrize("method", ["auto", "tsqr", "single_pass"])
def test_partial_fit_svd_variance_with_large_offset(rng, method):
    X = rng.standard_normal((300, 20)) + 1e7
    model = dr.TruncatedSVD(1, method=method)
    for batch in np.split(X, 3):
        model.partial_fit(batch)
    expected = ((X - X.mean(0)) @ model.components_.T).var(0, ddof=1)
    assert_allclose(model.explained_variance_, expected, rtol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["randomized", "single_pass", "sampled_gram"])
def test_approximate_method_warns_only_above_tol(rng, method):
    X = make_matrix_with_spectrum(rng, 3000, 400, 1 / np.arange(1, 401))
    options = {"name": method, "gamma": 20} if method == "sampled_gram" else method
    error = dr.PCA(3, method=options, tol=0.999).fit(X).report_["accuracy"]["error"]
    with pytest.warns(dr.DimredWarning, match=f"{method} certifies only") as caught:
        model = dr.PCA(3, method=options, tol=error / 2).fit(X)
    assert model.report_["warnings"] == [str(caught[0].message)]
    assert dr.PCA(3, method=options, tol=1.01 * error).fit(X).report_["warnings"] == []
