"""Compatibility of the estimators with scikit-learn's checks, pipelines and `set_output`."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks as checks

import dimred_dask as dr
from helpers.common import make_anndata, make_low_rank_matrix, write_adata

ESTIMATORS = [dr.PCA(), dr.TruncatedSVD(), dr.RandomProjection(n_components=2)]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_estimator_passes_check_estimator(estimator):
    statuses = [result["status"] for result in checks.check_estimator(estimator)]
    assert statuses.count("passed") > 40
    assert set(statuses) <= {"passed", "skipped"}


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        checks.check_set_output_transform,
        checks.check_set_output_transform_pandas,
        checks.check_global_output_transform_pandas,
        checks.check_transformer_get_feature_names_out,
        checks.check_transformer_get_feature_names_out_pandas,
        checks.check_get_feature_names_out_error,
    ],
)
def test_estimator_passes_output_checks(estimator, check):
    check(type(estimator).__name__, estimator)


def test_grid_search_over_a_pipeline_matches_scikit_learn(rng):
    X = pd.DataFrame(make_low_rank_matrix(rng, 120, 12)).add_prefix("f")
    y = X.f0 + X.f3 > (X.f0 + X.f3).median()
    search, sklearn_search = [
        GridSearchCV(
            make_pipeline(StandardScaler(), pca_class(), LogisticRegression()).set_output(
                transform="pandas"
            ),
            {"pca__n_components": [1, 3, 6]},
            cv=3,
        ).fit(X, y)
        for pca_class in (dr.PCA, decomposition.PCA)
    ]
    assert_allclose(
        search.cv_results_["mean_test_score"], sklearn_search.cv_results_["mean_test_score"]
    )
    unpickled = pickle.loads(pickle.dumps(search.best_estimator_))
    assert_allclose(unpickled.predict_proba(X), sklearn_search.predict_proba(X), atol=1e-6)


def test_clone_is_unfitted_and_keeps_the_parameters(rng):
    model = dr.PCA(3, recipe=["scale"], method={"name": "krylov"}).fit(make_low_rank_matrix(rng))
    assert clone(model).get_params() == model.get_params()
    assert not hasattr(clone(model), "components_")


def test_pandas_output_is_indexed_by_the_sample_names_of_a_file(rng, tmp_path):
    X = make_low_rank_matrix(rng)
    path = write_adata(make_anndata(X), tmp_path / "x.h5ad")
    frame = dr.PCA(2).set_output(transform="pandas").fit_transform(path)
    assert frame.index[:2].tolist() == ["cell0", "cell1"]
    assert_allclose(frame, decomposition.PCA(2).fit_transform(X), atol=1e-8)
    with sklearn.config_context(transform_output="pandas"):
        assert dr.PCA(2).fit_transform(da.from_array(X)).columns.tolist() == ["pca0", "pca1"]


def test_set_output_default_returns_an_array_for_a_data_frame(rng):
    model = dr.PCA(2).set_output(transform="default")
    assert type(model.fit_transform(pd.DataFrame(make_low_rank_matrix(rng)))) is np.ndarray
