"""`partial_fit` over batches gives the same model as one `fit` over all rows."""

import pickle
from itertools import pairwise

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimred_dask as dr
from dimred_dask.decomposition.incremental import exact
from dimred_dask.solvers import eigen
from helpers.common import (
    apply_frozen_scanpy_recipe,
    compute_reference_pca,
    make_low_rank_matrix,
    make_matrix_with_spectrum,
    simulate_counts,
)


def fit_in_batches(model, matrix, boundaries, **options):
    for start, stop in pairwise(boundaries):
        model.partial_fit(matrix[start:stop], **options)
    return model


def assert_same_components(model, expected, rtol=1e-9):
    for name in "singular_values_", "explained_variance_", "explained_variance_ratio_":
        assert_allclose(getattr(model, name), getattr(expected, name), rtol, err_msg=name)
    assert_allclose(model.components_, expected.components_, 0, rtol)


@settings(max_examples=25)
@given(
    st.sets(st.integers(1, 119), max_size=8),
    st.sampled_from([np.asarray, sp.csr_array, sp.csc_array, da.from_array]),
    st.sampled_from(["auto", "gram", "tsqr"]),
    st.booleans(),
    st.booleans(),
)
def test_any_batch_split_matches_full_fit(split_indices, encode, method, center, scale):
    X = make_low_rank_matrix(np.random.default_rng(0), 120, 15, density=0.25)
    estimator_class = dr.PCA if center else dr.TruncatedSVD
    recipe = [{"scale": {"center": center}}] if scale else []
    model = fit_in_batches(
        estimator_class(4, method=method, recipe=recipe),
        encode(X),
        [0, *sorted(split_indices), 120],
    )
    expected = compute_reference_pca(X / X.std(0, ddof=1) if scale else X, 4, center)
    assert_same_components(model, expected)
    assert_allclose(model.transform(X), expected.scores_, atol=1e-8)
    assert model.n_samples_ == 120
    assert model.report_["accuracy"]["status"] == "exact"


def test_single_row_batches_with_large_offset(rng):
    X = make_low_rank_matrix(rng, 60, 10) + 1e4
    model = dr.PCA(5)
    for row_count in range(1, 61):
        model.partial_fit(X[row_count - 1 : row_count])
        assert model.n_components_ == min(row_count, 5)
        assert np.isfinite(model.explained_variance_ratio_).all()
    assert_same_components(model, compute_reference_pca(X, 5))


@pytest.mark.parametrize("boundaries", [[0, 400], [0, 1, 3, 200, 201, 400]])
def test_singular_values_below_gram_precision(rng, boundaries):
    X = make_matrix_with_spectrum(rng, 400, 12, np.geomspace(1, 1e-10, 12))
    model = fit_in_batches(dr.PCA(12), X, boundaries)
    assert_allclose(model.singular_values_, np.geomspace(1, 1e-10, 12), 1e-4)


def test_large_magnitude_batch_preserves_earlier_batches(rng):
    X = make_low_rank_matrix(rng, 300, 8)
    X[200:] += 1e9 * np.outer(rng.standard_normal(100), rng.standard_normal(8))
    for recipe, preprocessed in ("none", X), ("standardize", X / X.std(0, ddof=1)):
        model = fit_in_batches(dr.PCA(5, recipe=recipe), X, [0, 100, 200, 300])
        assert_allclose(
            model.singular_values_, compute_reference_pca(preprocessed, 5).singular_values_, 1e-5
        )


def test_null_components(rng):
    X = make_matrix_with_spectrum(rng, 200, 10, [5.0, 2.0])
    model = fit_in_batches(dr.PCA(6, whiten=True), X, range(0, 201, 20))
    assert_allclose(model.singular_values_, [5, 2, 0, 0, 0, 0], atol=1e-12)
    assert_allclose(model.components_ @ model.components_.T, np.eye(6), atol=1e-12)
    assert np.abs(model.transform(X)).max() < 10


@pytest.mark.parametrize(("min_singular_value", "precision"), [(0.3, "float32"), (1e-4, "float64")])
def test_float32_is_used_only_when_accurate_enough(
    rng, float32_enabled, min_singular_value, precision
):
    X = make_matrix_with_spectrum(rng, 3000, 10, np.geomspace(1, min_singular_value, 10)).astype(
        np.float32
    )
    model = fit_in_batches(dr.PCA(10), X, range(0, 3001, 300))
    assert_allclose(
        model.explained_variance_, compute_reference_pca(X, 10).explained_variance_, 1e-5
    )
    assert model.report_["score_precision"] == precision


def test_few_wide_rows_avoid_square_state(rng, monkeypatch):
    monkeypatch.setattr(exact, "_MAX_NARROW_FEATURE_COUNT", 100)
    X = make_low_rank_matrix(rng, 200, 300)
    model = dr.PCA(3)
    fit_in_batches(model, X, [0, 20, 90])
    assert len(pickle.dumps(model)) < 8 * 300**2 / 2
    assert_same_components(model, compute_reference_pca(X[:90], 3))
    assert_same_components(fit_in_batches(model, X, [90, 170, 200]), compute_reference_pca(X, 3))


def test_large_gram_matrix_uses_iterative_eigensolver(rng, monkeypatch):
    monkeypatch.setattr(eigen, "_MIN_LANCZOS_SIZE", 100)
    monkeypatch.setattr(eigen, "eigh", None)
    X = make_low_rank_matrix(rng, 600, 300)
    assert_same_components(fit_in_batches(dr.PCA(4), X, [0, 350, 600]), compute_reference_pca(X, 4))


def test_n_components_as_variance_fraction(rng):
    X = rng.standard_normal((400, 90)) * np.linspace(1, 2, 90)
    model = fit_in_batches(dr.PCA(0.9), X, [0, 7, 400])
    assert model.n_components_ == dr.PCA(0.9).fit(X).n_components_ > 50


def test_unsupported_configurations_raise(rng):
    with pytest.raises(dr.BudgetError, match="single_pass.*stream"):
        dr.PCA(5, memory="500MB").partial_fit(np.ones((10, 20_000)))
    with pytest.raises(dr.InputError, match="features and clip limits.*single_pass.*stream"):
        dr.PCA(5, recipe="scanpy").partial_fit(simulate_counts(rng))
    with pytest.raises(dr.InputError, match="method krylov"):
        dr.PCA(5, method="krylov").partial_fit(simulate_counts(rng))
    with pytest.raises(dr.InputError, match="at most 300"):
        dr.PCA(301).partial_fit(simulate_counts(rng))


@pytest.mark.exhaustive
@pytest.mark.parametrize("encode", [np.asarray, sp.csr_array])
def test_frozen_recipe(rng, encode):
    X = simulate_counts(rng, 600, 2300)
    model = fit_in_batches(dr.PCA(3, recipe="scanpy"), encode(X), [0, 200, 201, 600], freeze=True)
    assert_same_components(
        model,
        compute_reference_pca(apply_frozen_scanpy_recipe(X, 200, model.feature_names_), 3),
        1e-8,
    )


def test_filtered_samples_are_excluded(rng):
    X = simulate_counts(rng)
    recipe = [{"filter_samples": {"min_features": 70}}, "normalize_total", "log1p"]
    X[100] = 0
    model = fit_in_batches(dr.PCA(3, recipe=recipe), X, [0, 100, 101, 400])
    expected = dr.PCA(3, recipe=recipe).fit(X)
    assert_same_components(model, expected)
    assert model.n_samples_ == expected.n_samples_ < 399


@pytest.mark.parametrize("recipe", ["none", "standardize"])
@pytest.mark.parametrize("estimator_class", [dr.PCA, dr.TruncatedSVD])
def test_single_pass_reported_error_bounds_true_error(rng, estimator_class, recipe):
    X = make_low_rank_matrix(rng, 600, 400) + np.linspace(0, 2, 600)[:, None]
    model = fit_in_batches(
        estimator_class(5, method="single_pass", recipe=recipe), X, [0, 30, 31, 300, 600]
    )
    expected = estimator_class(5, recipe=recipe).fit(X)
    error = np.abs((model.singular_values_ / expected.singular_values_) ** 2 - 1).max()
    assert error < model.report_["accuracy"]["error"] < 1e-2
    assert model.report_["accuracy"]["status"] == "approximate"


def test_features_are_matched_by_name(rng):
    frame = pd.DataFrame(make_low_rank_matrix(rng, 100, 8), columns=list("abcdefgh"))
    model = dr.PCA(3).partial_fit(frame[:40]).partial_fit(frame[40:70].iloc[:, ::-1].assign(z=1))
    with pytest.warns(dr.DimredWarning, match="lacks 1 of the 8.*at its mean"):
        model.partial_fit(frame[70:].drop(columns="c"))
    frame.loc[70:, "c"] = frame.c[:70].mean()
    assert_same_components(model, compute_reference_pca(frame, 3))


def test_invalid_batch_leaves_model_unchanged(rng):
    X = make_low_rank_matrix(rng)
    model = dr.PCA(3).partial_fit(X[:100])
    invalid_batch = X[100:].copy()
    invalid_batch[-1, 2] = np.nan
    for batch, message in (
        (invalid_batch, "NaN at row 199"),
        (X[:, 1:], "39 features"),
        (X[:0], "0 sample"),
    ):
        with pytest.raises(dr.InputError, match=message):
            model.partial_fit(batch)
    with pytest.raises(dr.InputError, match="recipe has changed"):
        model.set_params(recipe="standardize").partial_fit(X)
    assert_same_components(
        model.set_params(recipe="none").partial_fit(X[100:]), compute_reference_pca(X, 3)
    )


@pytest.mark.parametrize("method", ["auto", "single_pass"])
def test_partial_fit_resumes_after_serialization(rng, tmp_path, method):
    X = make_low_rank_matrix(rng)
    model = dr.PCA(3, method=method, recipe="standardize").partial_fit(X[:100])
    model.save(tmp_path / "model.zarr")
    for restored in dr.load(tmp_path / "model.zarr"), pickle.loads(pickle.dumps(model)):
        assert_same_components(
            restored.partial_fit(X[100:]), compute_reference_pca(X / X.std(0, ddof=1), 3)
        )
        assert not hasattr(restored, "scores_")


def test_partial_fit_continues_fit_and_fit_resets(rng):
    X = make_low_rank_matrix(rng)
    model = dr.PCA(3).partial_fit(X + 5).fit(X[:100]).partial_fit(X[100:])
    assert_same_components(model, compute_reference_pca(X, 3))
    with pytest.raises(dr.InputError, match="no longer available"):
        pickle.loads(pickle.dumps(model.fit(X))).partial_fit(X)
    X[0] += 1
    with pytest.raises(dr.InputError, match="has changed since"):
        model.partial_fit(X)


def test_modified_fit_input_with_same_mean_is_detected(rng):
    X = make_matrix_with_spectrum(rng, 50, 5, [3.0, 2, 1])
    model = dr.PCA(2).fit(X)
    X *= 2
    with pytest.raises(dr.InputError, match="has changed since"):
        model.partial_fit(X)


def test_variance_fraction_including_small_components(rng, float32_enabled):
    X = (rng.standard_normal((4000, 200)) * np.geomspace(10, 0.01, 200)).astype(np.float32)
    model = fit_in_batches(dr.PCA(0.9999), X, [0, 2000, 4000])
    assert model.n_components_ == dr.PCA(0.9999).fit(X).n_components_
    with pytest.raises(dr.InputError, match="less than n_components=0.9"):
        dr.PCA(0.9, method="single_pass").partial_fit(rng.standard_normal((400, 600))).transform(X)


def test_first_named_batch_defines_feature_names(rng):
    frame = pd.DataFrame(make_low_rank_matrix(rng, 90, 8), columns=list("abcdefgh"))
    model = dr.PCA(3).partial_fit(frame[:30].to_numpy()).partial_fit(frame[30:60])
    assert_same_components(
        model.partial_fit(frame[60:].iloc[:, ::-1]), compute_reference_pca(frame, 3)
    )
