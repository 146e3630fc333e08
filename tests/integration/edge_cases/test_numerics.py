"""Numerically difficult inputs: large offsets, extreme magnitudes, ties and degenerate shapes."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.blocks import Moments
from helpers.common import (
    CERTIFIED_METHODS,
    allow_dominant_samples,
    allow_raw_counts,
    assert_models_close,
    compute_reference_pca,
    make_low_rank_matrix,
    make_matrix_with_spectrum,
)

ENCODINGS = [np.asarray, sp.csr_array, sp.csc_array]


@pytest.fixture(params=["float64", "float32"])
def both_precisions(request):
    """Run the test once with the default precision, and once with float32 arithmetic enabled."""
    if request.param == "float32":
        request.getfixturevalue("float32_enabled")


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", CERTIFIED_METHODS)
@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize("recipe", ["none", "standardize"])
def test_float32_with_large_offset(rng, small_blocks, both_precisions, method, encode, recipe):
    X = (make_low_rank_matrix(rng) + 1e4).astype(np.float32)
    expected_input = X.astype(np.float64) - 1e4
    expected_input /= expected_input.std(0, ddof=1) if recipe == "standardize" else 1
    model = dr.PCA(5, method=method, recipe=recipe).fit(encode(X))
    assert_models_close(model, compute_reference_pca(expected_input, 5), 1e-5)


@pytest.mark.parametrize("method", ["auto", "krylov"])
@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e4), ("f8", 1e9)])
def test_sparse_matrix_with_one_large_offset_column(rng, float32_enabled, method, dtype, offset):
    X = make_low_rank_matrix(rng, density=0.1)
    X[:, 3] = offset + rng.normal(0, 3, len(X))
    X = X.astype(dtype)
    model = dr.PCA(5, method=method).fit(sp.csr_array(X))
    assert_models_close(model, compute_reference_pca(X, 5), 1e-5)


@pytest.mark.parametrize("shape", [(500, 30), (31, 500)])
@pytest.mark.parametrize("encode", ENCODINGS)
def test_singular_values_spanning_1e10(rng, small_blocks, shape, encode):
    values = np.geomspace(1, 1e-10, 30)
    model = dr.PCA(30).fit(encode(make_matrix_with_spectrum(rng, *shape, values)))
    assert_allclose(model.singular_values_, values, rtol=1e-4)
    assert_allclose(np.linalg.norm(model.scores_, axis=0), values, rtol=1e-4)
    assert_allclose(model.components_ @ model.components_.T, np.eye(30), atol=1e-12)
    assert model.report_["method"] == "tsqr"


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "i8", "bool", "f2", ">f4"])
@pytest.mark.parametrize("encode", [np.asarray, sp.csr_array])
@allow_raw_counts
def test_any_dtype_matches_float64_reference(rng, dtype, encode):
    if encode is sp.csr_array and dtype in ("f2", ">f4"):
        dtype = "f4"  # SciPy sparse arrays support neither float16 nor big-endian data.
    max_value = {"u1": 255, "u2": 65535, "i4": 2**31 - 1, "i8": 2**50}.get(dtype, 100)
    X = (rng.random((400, 20)) * max_value * (rng.random((400, 20)) < 0.2)).astype(dtype)
    model = dr.PCA(5).fit(encode(X))
    assert_models_close(model, compute_reference_pca(X, 5))
    assert model.scores_.dtype.kind == "f"


def test_large_integers_are_not_rounded_to_float32(rng, float32_enabled):
    X = 2**30 + rng.integers(-20, 20, (300, 10), dtype=np.int32)
    assert_models_close(dr.PCA(3).fit(X), compute_reference_pca(X, 3))


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", CERTIFIED_METHODS)
@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize(
    ("dtype", "magnitude"), [("f4", 1e25), ("f4", 1e-25), ("f8", 1e130), ("f8", 1e-130)]
)
def test_extreme_magnitudes(rng, both_precisions, method, encode, dtype, magnitude):
    X = (make_low_rank_matrix(rng, density=0.2) * magnitude).astype(dtype)
    assert_models_close(dr.PCA(4, method=method).fit(encode(X)), compute_reference_pca(X, 4), 1e-5)


@pytest.mark.parametrize("method", CERTIFIED_METHODS)
def test_standardize_columns_of_very_different_magnitudes(rng, float32_enabled, method):
    X = make_low_rank_matrix(rng, column_count=20)
    rescaled = (X * np.geomspace(1e-28, 1e28, 20)).astype(np.float32)
    model = dr.PCA(4, recipe="standardize", method=method).fit(rescaled)
    assert_models_close(model, compute_reference_pca(X / X.std(0, ddof=1), 4), 1e-5)


@pytest.mark.parametrize("method", CERTIFIED_METHODS)
@pytest.mark.parametrize("recipe", ["none", "standardize"])
@pytest.mark.parametrize(("magnitude", "message"), [(1e200, "overflow"), (1e-200, "no variance")])
def test_magnitudes_with_unrepresentable_squares_raise(rng, method, recipe, magnitude, message):
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(2, method=method, recipe=recipe).fit(make_low_rank_matrix(rng) * magnitude)


@pytest.mark.parametrize("encode", [*ENCODINGS, lambda X: da.from_array(X, chunks=(70, 9))])
@pytest.mark.parametrize("shape", [(300, 40), (200, 400)])
@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_non_finite_value_error_reports_row_and_column(
    rng, small_blocks, encode, shape, value, description
):
    X = make_low_rank_matrix(rng, *shape)
    X[187, 23] = value
    with pytest.raises(ValueError, match=f"{description} at row 187, column 23"):
        dr.PCA(2).fit(encode(X))


def test_masked_and_missing_values_raise(rng):
    X = make_low_rank_matrix(rng)
    frame = pd.DataFrame(X).astype("Float64")
    frame.iloc[4, 2] = pd.NA
    for data in np.ma.masked_array(X, frame.isna().to_numpy()), frame:
        with pytest.raises(ValueError, match="NaN at row 4, column 2"):
            dr.PCA(2).fit(data)


@pytest.mark.parametrize("encode", [*ENCODINGS, da.from_array])
def test_complex_values_raise(rng, encode):
    with pytest.raises(ValueError, match="Complex data not supported"):
        dr.PCA(2).fit(encode(make_low_rank_matrix(rng) + 1j))


@pytest.mark.parametrize("method", CERTIFIED_METHODS)
@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize("recipe", ["none", "standardize"])
def test_constant_column_zero_sample_and_duplicate(rng, small_blocks, method, encode, recipe):
    X = make_low_rank_matrix(rng, density=0.2)
    X[7] = 0
    X[9] = X[8]
    X[:, 3] = 0.1
    X[:, 4] = 0
    std = np.where(np.ptp(X, axis=0) > 0, X.std(0, ddof=1), 1) if recipe == "standardize" else 1
    model = dr.PCA(5, method=method, recipe=recipe, tol=1e-8).fit(encode(X))
    assert_models_close(model, compute_reference_pca(X / std, 5))


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", CERTIFIED_METHODS)
@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize(
    ("X", "recipe", "message"),
    [
        (np.full((50, 4), 0.1), "none", "every feature is constant"),
        (np.zeros((4, 50)), "standardize", "every feature is constant"),
        (np.ones((50, 4)), "scanpy", "no feature that varies"),
        (np.ones((1, 4)), "none", "1 sample"),
        (np.ones((0, 4)), "none", "0 sample"),
        (np.ones((4, 0)), "none", "0 feature"),
        (np.eye(5), [{"filter_samples": {"min_features": 2}}], "no sample is left"),
        (np.eye(5, 900), [{"filter_samples": {"min_features": 2}}], "no sample is left"),
        (np.eye(5), [{"filter_features": {"min_samples": 2}}], "no feature is left"),
        (np.tri(5), [{"filter_samples": {"min_features": 5}}], "1 sample is left"),
    ],
)
def test_empty_or_constant_input_raises(method, encode, X, recipe, message):
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(method=method, recipe=recipe).fit(encode(X))


def test_too_many_components_raises(rng):
    with pytest.raises(ValueError, match="at most 40"):
        dr.PCA(41).fit(make_low_rank_matrix(rng))
    with pytest.raises(ValueError, match="after the recipe give at most 4"):
        dr.PCA(6, recipe=[{"filter_samples": {"min_features": 7}}]).fit(np.tri(10))


@pytest.mark.parametrize("shape", [(200, 30), (30, 200)])
@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("encode", ENCODINGS)
def test_whitening_leaves_null_components_at_zero(rng, shape, offset, encode):
    X = make_matrix_with_spectrum(rng, *shape, [300, 100]) + offset
    model = dr.PCA(10, whiten=True).fit(encode(X))
    assert_array_equal(model.explained_variance_[2:], 0)
    assert_allclose(model.components_ @ model.components_.T, np.eye(10), atol=1e-12)
    for scores in model.scores_, model.transform(X):
        assert_allclose(scores.std(0, ddof=1), [1, 1] + [0] * 8, atol=1e-9)
    assert_allclose(model.inverse_transform(model.scores_), X, atol=1e-9)


@pytest.mark.parametrize("method", ["auto", "krylov"])
def test_flat_spectrum_converges(rng, method):
    X = rng.random((1000, 1000))
    model = dr.PCA(5, method=method).fit(X)
    assert model.report_["accuracy"]["status"] in ("exact", "converged")
    assert_allclose(
        model.explained_variance_, compute_reference_pca(X, 5).explained_variance_, rtol=1e-4
    )


@allow_dominant_samples
@pytest.mark.parametrize("method", CERTIFIED_METHODS)
@pytest.mark.parametrize("encode", ENCODINGS)
def test_rare_population_in_one_block_is_found(rng, small_blocks, method, encode):
    X = make_low_rank_matrix(rng, 600, 120, density=0.15)
    X[:, 110:] = 0
    X[400:405, 110:] = 12
    model = dr.PCA(6, method=method).fit(encode(X))
    assert (model.components_[:, 110:] ** 2).sum(1).max() > 0.9
    assert_allclose(
        model.explained_variance_, compute_reference_pca(X, 6).explained_variance_, rtol=1e-4
    )


def test_isolated_singular_value_above_flat_spectrum_is_found():
    # The residuals of a random start block are below `tol` before the largest value is found.
    values = np.ones(100_000)
    values[777] = 1.02
    model = dr.TruncatedSVD(1, method="krylov").fit(sp.diags_array(values))
    assert_allclose(model.singular_values_, 1.02, rtol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", CERTIFIED_METHODS)
@pytest.mark.parametrize("chunks", [(1000, 120), (333, 47), (1, 120), (1041, 1)])
def test_result_is_independent_of_chunking(rng, tmp_path, method, chunks):
    X = make_low_rank_matrix(rng, 1041, 120)
    expected = dr.PCA(100, method=method).fit(X)
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=chunks)
    for chunked in tmp_path / "x.zarr", da.from_array(X, chunks):
        assert_models_close(
            dr.PCA(100, method=method, memory="16MB").fit(chunked), expected, 1e-8, 1e-5
        )


@pytest.mark.parametrize("layout", ["memory", "rows", "columns", "csr"])
@pytest.mark.long
@allow_dominant_samples
def test_very_wide_matrix_under_small_memory_budget(rng, tmp_path, layout):
    X = make_low_rank_matrix(rng, 50, 200_000, density=0.1 if layout == "csr" else 1).astype(
        np.float32
    )
    data = sp.csr_array(X) if layout == "csr" else X
    if layout in ("rows", "columns"):
        chunks = (1, 200_000) if layout == "rows" else (50, 7000)
        data = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=chunks)
    assert_models_close(dr.PCA(5, memory="100MB").fit(data), compute_reference_pca(X, 5), 1e-6)


@allow_dominant_samples
def test_matrix_with_more_than_2_to_the_31_elements(rng):
    X = sp.random_array((70_000, 40_000), density=2e-5, format="lil", rng=rng)
    X[69_999, 39_999] = 100
    X[0, 0] = 50
    model = dr.PCA(2).fit(X.tocsr())
    assert_allclose(model.singular_values_, [100, 50], rtol=1e-3)
    assert np.abs(model.scores_).argmax(0).tolist() == [69_999, 0]


def test_moments_row_count_does_not_overflow():
    first_half = Moments(3 * 2**31, np.zeros(1), np.zeros(1))
    pooled = first_half + Moments(first_half.count, np.full(1, 2.0), np.zeros(1))
    assert_allclose([pooled.mean, pooled.variance], 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", CERTIFIED_METHODS)
@pytest.mark.parametrize("shape", [(900, 90), (90, 900)])
@allow_dominant_samples
def test_result_is_independent_of_thread_count(rng, small_blocks, method, shape):
    X = sp.csr_array(make_low_rank_matrix(rng, *shape, density=0.2))
    expected, *models = (dr.PCA(10, method=method, workers=n).fit(X) for n in (1, 2, 5))
    for model in models:
        assert_models_close(model, expected, 1e-11, 1e-9)


def test_tied_loadings_have_deterministic_signs(rng):
    X = rng.standard_normal((100, 2)) @ [[1, -0.5], [0, 1]]
    for order in [rng.permutation(100) for _ in range(10)]:
        components = dr.PCA(recipe="standardize").fit(X[order]).components_
        assert_array_equal(np.sign(components), [[1, -1], [1, 1]])
        assert_array_equal(np.abs(components).argmax(1), 0)


@pytest.mark.parametrize(("n", "k"), [(64, 5), (100, 2), (229, 50), (256, 10)])
@pytest.mark.parametrize("method", CERTIFIED_METHODS)
def test_tied_variances(n, k, method):
    model = dr.PCA(k, method=method).fit(np.tile(np.eye(n), (3, 1)))
    assert_allclose(model.singular_values_, np.full(k, np.sqrt(3)))
    assert_allclose(model.scores_.T @ model.scores_, 3 * np.eye(k), atol=1e-10)
