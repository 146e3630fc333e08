"""Projection of new samples with a fitted model, including feature matching."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose

import dimred_dask as dr
from dimred_dask.pipeline import config, runner
from helpers.common import (
    allow_raw_counts,
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    make_low_rank_matrix,
    simulate_counts,
    write_adata,
)

RECIPE = [
    "normalize_total",
    "log1p",
    {"variable_features": {"n_top": 80}},
    {"scale": {"max_value": 3}},
]


@pytest.fixture(params=[np.asarray, sp.csr_matrix, sp.csc_matrix])
def encode(request):
    return request.param


def test_score_is_independent_of_other_samples(rng, encode):
    X = simulate_counts(rng)
    model = dr.PCA(5, recipe=RECIPE).fit(X)
    for i in 0, 17, 399:
        assert_allclose(model.transform(encode(X[[i]])), model.scores_[[i]], atol=1e-5)


def test_features_are_matched_by_name(rng, small_blocks, encode):
    X = simulate_counts(rng, gene_count=320)
    model = dr.PCA(5, recipe=RECIPE).fit(make_anndata(X[:, :300]))
    reordered_with_extras = make_anndata(encode(X))[:, rng.permutation(320)].copy()
    assert_allclose(model.transform(reordered_with_extras), model.scores_, atol=1e-5)


def test_missing_features_warn_and_contribute_zero(rng, small_blocks, encode):
    X = make_low_rank_matrix(rng, density=0.2)
    model = dr.PCA(3, recipe="standardize").fit(make_anndata(X))
    with pytest.warns(dr.DimredWarning, match="lacks 4 of the 40 features .*such as gene0"):
        scores = model.transform(make_anndata(encode(X))[:, :3:-1].copy())
    X[:, :4] = X[:, :4].mean(0)
    assert_allclose(scores, model.transform(X), atol=1e-10)


def test_insufficient_feature_overlap_raises(rng):
    frame = pd.DataFrame(make_low_rank_matrix(rng)).add_prefix("gene")
    model = dr.PCA(3).fit(frame)
    for incompatible_frame in frame.iloc[:, :19], frame.add_prefix("other_"):
        with pytest.raises(ValueError, match="too little overlap"):
            model.transform(incompatible_frame)


def test_input_with_only_variable_genes_raises(rng):
    adata = make_anndata(simulate_counts(rng, gene_count=400))
    model = dr.PCA(3, recipe=RECIPE).fit(adata)
    with pytest.raises(ValueError, match="too little overlap"):
        model.transform(adata[:, model.feature_names_.tolist()].copy())


def test_unnamed_input_requires_same_feature_count(rng):
    X = make_low_rank_matrix(rng)
    with pytest.raises(ValueError, match="X has 39 features, but PCA is expecting 40"):
        dr.PCA(3).fit(X).transform(X[:, 1:])


@allow_raw_counts
def test_dropped_samples_are_reported(rng):
    X = simulate_counts(rng)
    model = dr.PCA(3, recipe=[{"filter_samples": {"min_counts": 150}}]).fit(X)
    with pytest.warns(dr.DimredWarning, match=f"dropped {(X.sum(1) < 150).sum()} of 400"):
        model.transform(X)


def test_tall_feature_major_input_is_transposed_when_scores_exceed_budget(rng, tmp_path):
    from dimred_dask import api

    X = make_low_rank_matrix(rng, 20_000, 60)
    model = api.fit(dr.open(X), api.DecompositionOptions.parse({})).model
    compute = api.ExecutionConfig(memory=20_000_000)
    result = api.project(model, dr.open(sp.csc_array(X)), compute, tmp_path / "out.zarr")
    assert "transposing" in [stage["name"] for stage in result.report["stages"]]
    expected = (X - X.mean(0)) @ model.components.T
    assert_allclose(zarr.open_array(tmp_path / "out.zarr/scores")[:], expected, atol=1e-9)


def test_total_counts_are_corrected_for_missing_features(rng):
    adata = make_anndata(simulate_counts(rng, gene_count=2000))
    model = dr.PCA(3, recipe=RECIPE).fit(adata)
    feature_mask = adata.var_names.isin(model.feature_names_) | (rng.random(2000) < 0.6)
    with pytest.warns(dr.DimredWarning, match=r"held \d\d\.\d% of the counts"):
        scores = model.transform(adata[:, feature_mask].copy())
    assert np.linalg.norm(scores - model.scores_) < 0.06 * np.linalg.norm(model.scores_)


def test_integer_column_labels_are_matched_by_value(rng):
    frame = pd.DataFrame(make_low_rank_matrix(rng))
    model = dr.PCA(3).fit(frame)
    assert_allclose(model.transform(frame.iloc[:, ::-1]), model.scores_, atol=1e-10)


def test_reordered_duplicate_names_are_treated_as_missing(rng):
    frame = pd.DataFrame(make_low_rank_matrix(rng, column_count=6), columns=list("aabcde"))
    model = dr.PCA(3).fit(frame)
    assert_allclose(model.transform(frame), model.scores_)
    with pytest.warns(dr.DimredWarning, match="lacks 2 of the 6 .* repeats their names"):
        model.transform(frame.iloc[:, ::-1])


def test_single_sample_count_check_accepts_low_depth_and_rejects_logarithms(rng):
    X = simulate_counts(rng, gene_count=600)
    corrected = X * rng.uniform(0.8, 1, X.shape)
    low_depth_index = X.max(1).argmin()
    model = dr.PCA(3, recipe=RECIPE).fit(corrected)
    assert_allclose(model.transform(corrected[[low_depth_index]]), model.scores_[[low_depth_index]])
    for log_values in np.log1p(X[:1] * 7.3), np.log2(1 + X[:1]):
        with pytest.raises(dr.InputError, match="holds logarithms of counts"):
            model.transform(log_values)


def test_transform_reads_fitted_layer(rng, tmp_path):
    adata = make_anndata(rng.random((40, 9)))
    X = rng.random((40, 9))
    adata.layers["other"] = X
    path = write_adata(adata, tmp_path / "a.h5ad")
    model = dr.PCA(3).fit(dr.open(path, layer="other"))
    model.save(tmp_path / "m.zarr")
    scores = np.asarray(model.scores_)
    runner.run_projection(
        config.ProjectionJob(model=tmp_path / "m.zarr", input=path, output=tmp_path / "p")
    )
    loaded = dr.load(tmp_path / "m.zarr")
    for actual in model.transform(adata), loaded.transform(path), loaded.transform(X):
        assert_allclose(actual, scores, atol=1e-12)
    assert_allclose(dr.load(tmp_path / "p").scores_, scores, atol=1e-12)
    with pytest.raises(dr.InputError, match="has no layer 'other'"):
        model.transform(make_anndata(X))
    assert model.plan(make_anndata(X)) == dr.PCA(3).plan(make_anndata(X))
    assert_models_close(model.fit(adata), compute_reference_pca(adata.X, 3))
