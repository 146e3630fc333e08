"""Exact and sampled Gram matrices and column similarities."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.jobs import similarity
from helpers.common import make_low_rank_matrix, override_block_size

ENCODINGS = [np.asarray, sp.csr_array, sp.csc_array, lambda X: da.from_array(X, (70, 9))]


def make_ratings(rng, row_count, column_count=40):
    """Return ratings of 1 to 5 from four user groups, each of which mostly rates its own items."""
    is_preferred = np.arange(column_count) % 4 == rng.integers(4, size=(row_count, 1))
    probabilities = np.where(is_preferred, rng.permutation(np.linspace(0.3, 1, column_count)), 0.03)
    return (
        rng.integers(1, 6, (row_count, column_count))
        * (rng.random((row_count, column_count)) < probabilities)
        * 1.0
    )


def compute_cosine_similarities(A):
    """Return the strict upper triangle of the cosine similarities between columns."""
    norms = np.linalg.norm(A, axis=0)
    normalized = A / np.where(norms > 0, norms, 1)
    return np.triu(normalized.T @ normalized, 1)


@pytest.fixture(params=["dense", "sparse"])
def both_accumulators(request, monkeypatch):
    if request.param == "sparse":
        monkeypatch.setattr(similarity, "_MAX_ENTRIES_PER_VALUE", 0)


@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize("dtype", ["f8", "f4", "u1"])
def test_exact_gram_matrix(rng, small_blocks, encode, dtype):
    A = make_ratings(rng, 300) * 50
    assert_allclose(dr.gram(encode(A.astype(dtype))), A.T @ A, rtol=1e-13)


@pytest.mark.exhaustive
def test_sampled_gram_is_unbiased(rng):
    A = (1 + make_ratings(rng, 400, 12)) * rng.choice([-1, 0, 1], (400, 12), p=[0.1, 0.5, 0.4])
    estimates = np.array([dr.gram(A, gamma=10, random_state=seed) for seed in range(400)])
    pairs = np.triu_indices(12, 1)
    bias = (estimates.mean(0) - A.T @ A)[pairs]
    standard_error = estimates.std(0)[pairs] / np.sqrt(400)
    assert np.abs(bias / standard_error).max() < 4
    assert abs(np.mean(bias / standard_error)) < 0.5
    assert_allclose(estimates[0].diagonal(), (A**2).sum(0))


def test_error_scales_with_inverse_square_root_of_gamma(rng):
    A = sp.csr_array(make_ratings(rng, 100_000))
    exact = (A.T @ A).toarray()
    gammas = [20, 80, 320]
    errors = [
        np.mean([np.linalg.norm(dr.gram(A, gamma, random_state=seed) - exact) for seed in range(8)])
        for gamma in gammas
    ]
    assert_allclose(np.polyfit(np.log(gammas), np.log(errors), 1)[0], -0.5, atol=0.06)


def test_sampled_product_count_is_independent_of_row_count(rng):
    A = make_ratings(rng, 2000)
    small, large = (
        dr.gram(sp.csr_array(np.tile(A, (repeat_count, 1))), 30, return_report=True)[1]["sampling"]
        for repeat_count in (1, 50)
    )
    assert_allclose(large["products"], small["products"], rtol=0.15)
    row_nnz = np.count_nonzero(A, axis=1)
    assert_allclose(large["products_saved"], 1 - large["products"] / (25 * row_nnz @ (row_nnz - 1)))


def test_tolerance_bounds_spectral_error(rng):
    A = make_ratings(rng, 50_000)
    estimate, report = dr.gram(A, tolerance=0.2, return_report=True)
    assert np.linalg.norm(estimate - A.T @ A, 2) < 0.2 * np.linalg.norm(A, 2) ** 2
    assert report["sampling"]["products_saved"] > 0.5


@pytest.mark.parametrize("encode", ENCODINGS)
def test_sampling_is_independent_of_blocks_and_column_scales(rng, encode):
    A = make_ratings(rng, 600)
    column_scales = 2.0 ** rng.integers(-30, 30, 40)
    with override_block_size(500):
        estimate = dr.gram(encode(A * column_scales), gamma=20, workers=3)
    assert_allclose(estimate / np.outer(column_scales, column_scales), dr.gram(A, gamma=20))


@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize("density", [0.1, 1])
@pytest.mark.parametrize("threshold", [None, 0.3, 1])
def test_exact_cosine_similarities(
    rng, small_blocks, both_accumulators, encode, density, threshold
):
    A = make_low_rank_matrix(rng, 200, 60, density)
    if density == 1:
        A -= 1
    A[:, 5] = 0
    A[:, 9] = -3 * A[:, 2]
    expected = compute_cosine_similarities(A)
    expected[np.abs(expected) < (threshold or 0) - 1e-13] = 0
    similarities = dr.column_similarities(encode(A), threshold, method="exact")
    assert_allclose(similarities.toarray(), expected, atol=1e-13)
    assert similarities.nnz == np.count_nonzero(expected)


def test_sampled_similarities_find_similar_pairs(rng, both_accumulators):
    A = make_ratings(rng, 30_000)
    expected = compute_cosine_similarities(A)
    similarities, report = dr.column_similarities(
        sp.csr_array(A), 0.4, method="sampled", return_report=True
    )
    assert (expected > 0.6).sum() > 20
    assert_array_equal(similarities.toarray()[expected > 0.6] > 0, True)
    assert_array_equal(similarities.toarray()[expected < 0.2], 0)
    assert report["sampling"]["products_saved"] > 0.9


@pytest.mark.parametrize("threshold", [0.5, 0.9, 1])
def test_default_method_verifies_sampled_candidates(rng, both_accumulators, threshold):
    A = rng.random((20_000, 200)) < 0.1
    assert dr.column_similarities(sp.csr_array(A), threshold).nnz == 0
    similarities, report = dr.column_similarities(
        sp.csr_array(np.hstack([A, A[:, :20]])), threshold, return_report=True
    )
    assert similarities.nnz == 20
    assert_allclose(similarities.diagonal(200), 1)
    assert report["sampling"]["products_saved"] > 0.8


def test_similarities_when_gram_matrix_exceeds_budget(rng):
    A = sp.random_array((3000, 150_000), density=1e-3, format="csc", rng=rng)
    A = sp.hstack([A, A[:, :20] * 2], format="csr")
    similarities = dr.column_similarities(A, 0.999, method="exact", memory="600MB")
    duplicated_columns = np.flatnonzero(A[:, :20].count_nonzero(axis=0))
    assert_allclose(similarities[duplicated_columns, 150_000 + duplicated_columns], 1)
    with pytest.raises(dr.BudgetError, match="Gram matrix of 150,020 features"):
        dr.gram(A, memory="600MB")


def test_screening_keeps_pairs_with_mixed_signs(rng):
    """Columns of ±1 maximize the variance of the sampled estimate."""
    first = rng.choice([-1.0, 1.0], (2000, 100))
    second = first * np.where(np.arange(2000) < 499, -1, 1)[:, None]
    X = np.hstack([first, second])
    pair_count = sum(dr.column_similarities(X, 0.5, random_state=seed).nnz for seed in range(8))
    assert pair_count >= 0.99 * 800
