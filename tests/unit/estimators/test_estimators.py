"""`PCA` and `TruncatedSVD`: agreement with scikit-learn, parameter validation and pickling."""

import pickle
import shutil

import dask.array as da
import joblib
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition
from sklearn.exceptions import NotFittedError

import dimred_dask as dr
from helpers.common import compute_reference_pca, make_low_rank_matrix


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("shape", [(300, 40), (40, 300)])
def test_pca_matches_scikit_learn(rng, whiten, shape):
    X = make_low_rank_matrix(rng, *shape)
    X_new = make_low_rank_matrix(rng, *shape)
    model = dr.PCA(6, whiten=whiten)
    sklearn_model = decomposition.PCA(6, whiten=whiten, svd_solver="full")
    assert_allclose(model.fit_transform(X), sklearn_model.fit_transform(X), atol=1e-8)
    for name in "components_", "explained_variance_", "explained_variance_ratio_", "mean_":
        assert_allclose(getattr(model, name), getattr(sklearn_model, name), atol=1e-9)
    scores = sklearn_model.transform(X_new)
    assert_allclose(model.transform(X_new), scores, atol=1e-8)
    assert_allclose(
        model.inverse_transform(scores), sklearn_model.inverse_transform(scores), atol=1e-8
    )


def test_truncated_svd_matches_scikit_learn(rng):
    X = sp.csr_array(make_low_rank_matrix(rng, density=0.2))
    model = dr.TruncatedSVD(5)
    sklearn_model = decomposition.TruncatedSVD(5, algorithm="arpack")
    assert_allclose(model.fit_transform(X), sklearn_model.fit_transform(X), atol=1e-8)
    assert_allclose(model.explained_variance_ratio_, sklearn_model.explained_variance_ratio_)
    assert_allclose(model.singular_values_, sklearn_model.singular_values_)


def test_full_rank_inverse_transform_restores_the_input(rng):
    X = make_low_rank_matrix(rng, column_count=12) + 30
    model = dr.PCA(recipe=[{"scale": {"max_value": 50}}], whiten=True).fit(da.from_array(X, 100))
    restored = model.inverse_transform(model.scores_)
    assert isinstance(restored, da.Array)
    assert_allclose(restored, X)
    assert_allclose([model.mean_, model.scale_], [X.mean(0), X.std(0, ddof=1)])


@pytest.mark.parametrize(("shape", "expected"), [((300, 70), 50), ((300, 9), 9), ((7, 300), 7)])
def test_default_n_components(rng, shape, expected):
    model = dr.PCA().fit(make_low_rank_matrix(rng, *shape))
    assert model.n_components_ == expected
    assert model.report_["method"] == "gram"


def test_fit_does_not_modify_the_input(rng):
    X = np.abs(np.rint(make_low_rank_matrix(rng)))
    for data in X.copy(), sp.csr_array(X):
        dr.PCA(3, recipe="scanpy").fit(data)
        assert_array_equal(sp.csr_array(data).toarray(), X)


def test_random_state_makes_the_fit_reproducible(rng):
    X = rng.random((400, 300))
    first, same_seed, other_seed = (
        dr.PCA(3, method="krylov", random_state=seed).fit(X) for seed in (1, 1, 2)
    )
    assert_array_equal(first.components_, same_seed.components_)
    assert not np.array_equal(first.components_, other_seed.components_)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"n_components": k}, "n_components: should be") for k in (0, -1, 1.0, 2.5, True, "mle")),
        ({"method": "gramm"}, "Did you mean 'gram'"),
        ({"method": {"name": "krylov", "max_pases": 3}}, "Did you mean 'max_passes'"),
        ({"tol": 0}, "tol: should be greater than 0"),
        ({"memory": "lots"}, "not a size"),
        ({"workers": 0}, "workers: should be greater"),
        ({"scheduler": "thread"}, "Did you mean 'threads'"),
        ({"scratch": "no/such/directory"}, "scratch directory .* does not exist"),
    ],
)
def test_invalid_parameter_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        dr.PCA(**options).fit(np.eye(3))


def test_transform_before_fit_raises_not_fitted_error():
    with pytest.raises(NotFittedError):
        dr.PCA().transform(np.eye(3))


@pytest.mark.parametrize("origin", ["input", "scratch", "store"])
def test_pickle_keeps_scores_after_their_files_are_deleted(
    rng, tmp_path, lazy_loading, monkeypatch, origin
):
    monkeypatch.setattr("dimred_dask.decomposition.planner.MAX_SINGLE_USE_CACHE_BYTES", 0)
    X = make_low_rank_matrix(rng, 60, 8)
    if origin == "scratch":
        path = tmp_path / "x.npz"
        np.savez(path, X)
    else:
        path = tmp_path / "x.npy"
        np.save(path, X)
    model = dr.PCA(3, scratch=tmp_path).fit(path)
    if origin == "store":
        model.save(tmp_path / "model.zarr")
        model = dr.load(tmp_path / "model.zarr")
    pickled_model = pickle.dumps(model)
    shutil.rmtree(tmp_path)
    assert_allclose(
        pickle.loads(pickled_model).scores_.compute(),
        compute_reference_pca(X, 3).scores_,
        atol=1e-9,
    )


def test_pickle_keeps_the_model_if_the_input_was_deleted_first(rng, tmp_path, monkeypatch):
    monkeypatch.setattr("dimred_dask.decomposition.planner.MAX_SINGLE_USE_CACHE_BYTES", 0)
    X = rng.standard_normal((60, 8))  # Without a significant component, the scores stay lazy.
    np.save(tmp_path / "x.npy", X)
    model = dr.PCA(3).fit(tmp_path / "x.npy")
    (tmp_path / "x.npy").unlink()
    with pytest.warns(dr.DimredWarning, match="omits the scores"):
        restored = pickle.loads(pickle.dumps(model))
    assert_allclose(restored.transform(X), compute_reference_pca(X, 3).scores_, atol=1e-9)


def test_warning_about_dropped_samples_is_stored(rng, tmp_path):
    X = make_low_rank_matrix(rng, 30, 8)
    X[:4] = 0
    model = dr.PCA(2, recipe=[{"filter_samples": {"min_features": 1}}])
    with pytest.warns(dr.DimredWarning, match="dropped 4 of 30"):
        model.fit_transform(X)
    model.save(tmp_path / "model.zarr")
    assert dr.load(tmp_path / "model.zarr").report_["warnings"] == [
        "The recipe dropped 4 of 30 samples."
    ]


def test_estimator_with_lazy_scores_has_a_stable_hash(rng, tmp_path):
    np.save(tmp_path / "values.npy", make_low_rank_matrix(rng, 30, 6))
    model = dr.PCA(2).fit(tmp_path / "values.npy")
    assert joblib.hash(model) == joblib.hash(model)
