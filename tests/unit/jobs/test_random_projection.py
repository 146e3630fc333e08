"""Random projection and its Johnson–Lindenstrauss guarantees."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist
from sklearn.random_projection import johnson_lindenstrauss_min_dim

import dimred_dask as dr
from helpers.common import make_low_rank_matrix, to_dense_float64

PROJECTION_METHODS = ["gaussian", "sign", "sparse"]


def test_jl_dimension():
    assert dr.jl_dimension(10**6, 0.1, "short") == 11_053
    assert dr.jl_dimension(30, 0.3, "short") == 303
    for sample_count, eps in (10**6, 0.1), (30, 0.3), (777, 0.95):
        assert dr.jl_dimension(sample_count, eps) == johnson_lindenstrauss_min_dim(
            sample_count, eps=eps
        )
    with pytest.raises(ValueError, match="0 < eps < 1"):
        dr.jl_dimension(100, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["gaussian", "sign"])
@pytest.mark.parametrize("density", [0.002, 1])
@pytest.mark.parametrize("seed", range(5))
def test_distances_stay_within_eps(rng, method, density, seed):
    X = rng.standard_normal((60, 3000)) * (rng.random((60, 3000)) < density)
    data = X if density == 1 else sp.csr_array(X)
    model = dr.RandomProjection(eps=0.25, method=method, random_state=seed)
    ratios = pdist(model.fit_transform(data), "sqeuclidean") / pdist(X, "sqeuclidean")
    assert np.abs(ratios - 1).max() < 0.25
    distortion = model.distortion(data)
    assert_allclose([distortion["least"], distortion["most"]], [ratios.min(), ratios.max()])
    assert (distortion["pairs"], distortion["share_outside"]) == (len(ratios), 0)


def test_distortion_detects_failure_of_sparse_projection(rng):
    X = sp.random_array((500, 20_000), density=5 / 20_000, format="csr", rng=rng)
    model = dr.RandomProjection(eps=0.2, method="sparse").fit(X)
    assert model.distortion(X)["share_outside"] > 0.05


@pytest.mark.parametrize("method", PROJECTION_METHODS)
@pytest.mark.parametrize("encode", [np.asarray, sp.csr_array, sp.csc_array, da.from_array])
@pytest.mark.parametrize("memory", ["4MB", "1GB"])
def test_projection_matrix_is_consistent_across_budgets(rng, method, encode, memory):
    X = make_low_rank_matrix(rng, 60, 900, density=0.2)
    model = dr.RandomProjection(150, method=method, memory=memory)
    scores = model.fit_transform(encode(X))
    matrix = to_dense_float64(model.components_)
    assert isinstance(scores, da.Array if encode is da.from_array else np.ndarray)
    assert_allclose(scores, X @ matrix.T, atol=1e-10)
    assert_allclose([matrix.mean(), matrix.var() * 150], [0, 1], atol=0.06)
    assert len(pickle.dumps(model)) < 2000


@pytest.mark.parametrize(
    ("method", "expected_scores"),
    [
        ("gaussian", [156.952491, -295.468521, -76.168461, -126.133385]),
        ("sign", [142.233704, 126.55697, -24.984795, -3.429286]),
        ("sparse", [145.542628, -155.061238, 4.298727, 215.243422]),
    ],
)
def test_seed_gives_the_projection_of_the_first_release(method, expected_scores):
    X = np.tile(np.arange(1.0, 201), (2, 1))
    scores = dr.RandomProjection(150, method=method, random_state=7).fit_transform(X)
    assert_allclose(scores[0, [0, 63, 64, 149]], expected_scores, atol=1e-6)


def test_features_are_matched_by_name(rng):
    frame = pd.DataFrame(make_low_rank_matrix(rng)).add_prefix("gene")
    for method in PROJECTION_METHODS:
        model = dr.RandomProjection(7, method=method).fit(frame)
        assert_allclose(model.transform(frame.iloc[:, ::-1]), model.transform(frame))
    with pytest.raises(dr.InputError, match="lacks 1 of the features"):
        model.transform(frame.iloc[:, 1:])


def test_auto_raises_when_dimension_would_increase(rng):
    with pytest.raises(dr.InputError, match="require 4,888 dimensions, and it has 40"):
        dr.RandomProjection().fit(make_low_rank_matrix(rng))
