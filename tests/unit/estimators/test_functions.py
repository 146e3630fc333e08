"""`svd`, `reconstruct` and `reconstruction_error`, checked against NumPy."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimred_dask as dr
from helpers.common import (
    ALL_METHODS,
    allow_approximation,
    allow_dominant_samples,
    allow_warning,
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    make_low_rank_matrix,
    make_matrix_with_spectrum,
    override_block_size,
)
from helpers.genotypes import simulate_genotypes, write_bed

ENCODINGS = {
    "dense": lambda X, _: X,
    "csr": lambda X, _: sp.csr_array(X),
    "csc": lambda X, _: sp.csc_array(X),
    "zarr": lambda X, chunks: zarr.create_array({}, data=X, chunks=chunks),
    "dask": da.from_array,
    "sparse dask": lambda X, chunks: da.from_array(X, chunks).map_blocks(sp.csr_array),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ALL_METHODS, ids=str)
@pytest.mark.parametrize("encoding", ENCODINGS)
@settings(max_examples=6)
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([(90, 25), (25, 90), (40, 40)]),
    samples=st.sampled_from(["rows", "columns"]),
    chunks=st.sampled_from([(100, 100), (7, 100), (100, 9), (13, 11)]),
    block_size=st.sampled_from([100, 10**6]),
)
@allow_warning("has no stored data for")
@allow_dominant_samples
def test_result_is_independent_of_method_encoding_orientation_and_chunks(
    method, encoding, seed, shape, samples, chunks, block_size
):
    # X is sparse and has rank 6, so the approximate methods must be exact too.
    rng = np.random.default_rng(seed)
    left, right = (
        rng.normal(1, 1, (n, 6)) * (np.arange(n)[:, None] % 6 == np.arange(6)) for n in shape
    )
    X = rng.permutation(left * 2.0 ** np.arange(6) @ right.T)
    data = dr.open(ENCODINGS[encoding](X if samples == "rows" else X.T, chunks), samples=samples)
    with override_block_size(block_size):
        model = dr.PCA(3, method=method, tol=1e-9).fit(data)
        U, s, Vt = dr.svd(data, 3, method=method, tol=1e-9)
    assert_models_close(model, compute_reference_pca(X, 3), 1e-8)
    expected = compute_reference_pca(X, 3, center=False)
    assert isinstance(U, np.ndarray if encoding in ("dense", "csr", "csc") else da.Array)
    assert_allclose(s, expected.singular_values_, rtol=1e-8)
    assert_allclose(Vt, expected.components_, atol=1e-6)
    assert_allclose(np.asarray(U), expected.scores_ / s, atol=1e-6)


@pytest.mark.parametrize("method", ["auto", "tsqr", "block_qr"])
@pytest.mark.parametrize("shape", [(900, 30), (31, 900)])
def test_thin_svd_is_backward_stable(rng, small_blocks, method, shape):
    A = make_matrix_with_spectrum(rng, *shape, np.r_[np.geomspace(1, 1e-11, 27), 0, 0, 0])
    U, s, Vt = dr.svd(A, 30, method=method)
    assert np.linalg.norm(U.T @ U - np.eye(30)) < 1e-12
    assert np.linalg.norm(Vt @ Vt.T - np.eye(30)) < 1e-12
    assert np.linalg.norm(U * s @ Vt - A) < 1e-12


@pytest.mark.parametrize("method", ALL_METHODS, ids=str)
@allow_approximation
def test_u_is_orthonormal_on_noisy_data(rng, method):
    A = rng.random((400, 300))
    U, s, Vt = dr.svd(A, 5, method=method)
    assert_allclose(U.T @ U, np.eye(5), atol=1e-10)
    assert_allclose(np.diag(U.T @ A @ Vt.T), s)


def test_svd_accepts_a_matrix_without_variance():
    for A in np.ones((10, 4)), np.array([[3.0, 4.0]]):
        assert_allclose(dr.reconstruct(*dr.svd(A, 1)), A)


@pytest.mark.parametrize("encode", [np.asarray, sp.csr_array, sp.csc_array, da.from_array])
@pytest.mark.parametrize("noise", [1, 1e-10])
def test_reconstruction_error_equals_the_norm_of_the_discarded_spectrum(
    rng, small_blocks, encode, noise
):
    A = make_matrix_with_spectrum(rng, 200, 30, [9, 8, 7, 2 * noise, noise])
    U, s, Vt = dr.svd(encode(A), 3)
    approximation = dr.reconstruct(U, s, Vt)
    assert isinstance(approximation, da.Array)
    assert_allclose(np.linalg.norm(A - approximation.compute()), 5**0.5 * noise, rtol=1e-4)
    assert_allclose(dr.reconstruction_error(encode(A), Vt), 5**0.5 * noise, rtol=1e-4)


@pytest.mark.parametrize("encode", [np.asarray, sp.csr_array, sp.csc_array])
def test_estimator_reconstruction_matches_its_error(rng, encode):
    X = make_low_rank_matrix(rng, density=0.2)
    model = dr.PCA(4, recipe="standardize").fit(encode(X))
    residuals = (X - model.reconstruction().compute()) / X.std(0, ddof=1)
    assert_allclose(model.reconstruction_error(encode(X)), np.linalg.norm(residuals))
    assert_allclose(np.sum(residuals**2), 299 * 40 - np.sum(model.singular_values_**2))


def test_misspelled_keyword_gets_a_suggestion():
    with pytest.raises(dr.InputError, match="Did you mean 'memory'"):
        dr.svd(np.eye(3), 1, memroy="1GB")


def test_svd_applies_no_default_preprocessing(rng, tmp_path):
    calls = simulate_genotypes(rng, 30, 50, missing_rate=0)
    adata = make_anndata(calls.astype(float))
    adata.var["feature_types"] = ["Gene Expression"] * 30 + ["Antibody Capture"] * 20
    for data in adata, write_bed(tmp_path / "g", calls):
        assert_allclose(dr.svd(data, 3, "gram")[1], np.linalg.svd(adata.X)[1][:3])
