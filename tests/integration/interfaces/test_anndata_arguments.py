"""`dr.pca` with scanpy's accessors, step flags, filters and `return_model`."""

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from anndata.acc import A
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from helpers.common import make_anndata, make_low_rank_matrix, simulate_counts, write_adata


@pytest.fixture
def adata(rng):
    adata = make_anndata(make_low_rank_matrix(rng, 60, 12))
    adata.layers["root"] = np.sqrt(np.abs(adata.X))
    adata.obsm["protein"] = make_low_rank_matrix(rng, 60, 7)
    adata.var["hv"] = np.arange(12) < 8
    adata.varm["sets"] = np.arange(24).reshape(12, 2) > 5
    return adata


@pytest.fixture
def counts(rng):
    return make_anndata(sp.csr_matrix(simulate_counts(rng, 200, 150)))


@pytest.mark.parametrize(
    "arguments",
    [
        {"use": A.X},
        {"use": A.layers["root"]},
        {"use": "layers.root"},
        {"use": "obsm.protein"},
        {"out": A.obsm["mine"]},
        {"out": "obsm.X_pca"},
        {"out": {"embedding": "obsm.mine"}},
        {"out": {"embedding": A.obsm["X_pca"], "loadings": A.varm["weights"]}},
        {"mask": A.var["hv"]},
        {"mask": "var.hv"},
        {"mask": A.varm["sets"][:, 0]},
    ],
    ids=str,
)
def test_accessors_write_the_keys_and_values_of_scanpy(adata, arguments):
    expected = adata.copy()
    sc.pp.pca(expected, 3, **arguments)
    dr.pca(adata, 3, **arguments)
    assert adata.uns.keys() == expected.uns.keys()
    for actual_arrays, expected_arrays in (adata.obsm, expected.obsm), (adata.varm, expected.varm):
        assert set(actual_arrays) == set(expected_arrays)
        for key, values in expected_arrays.items():
            assert_allclose(np.abs(actual_arrays[key]), np.abs(values), atol=1e-4)


def test_out_true_returns_the_arrays_and_writes_nothing(adata):
    expected = sc.pp.pca(adata, 3, mask="var.hv", out=True)
    actual = dr.pca(adata, 3, mask="hv", out=True)
    assert_allclose(np.abs(actual.embedding), np.abs(expected.embedding), atol=1e-4)
    assert_allclose(np.abs(actual.loadings), np.abs(expected.loadings), atol=1e-6)
    assert not adata.uns


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"use": "root"}, "use='root' is not an AnnData accessor"),
        ({"use": A.varm["sets"]}, "an entry of obsm"),
        ({"use": A.X, "layer": "root"}, "only one"),
        ({"out": "layers.mine"}, "an entry of obsm"),
        ({"out": {"loadings": "varm.mine"}}, "'embedding'"),
        ({"out": "obsm.mine", "key_added": "mine"}, "only one"),
        ({"mask": "var.hw"}, "'hw' is not a column of var"),
        ({"min_gene": 3}, "Did you mean 'min_genes'"),
        ({"project_rest": True}, "project_rest requires"),
    ],
    ids=str,
)
def test_invalid_argument_is_rejected(adata, arguments, message):
    with pytest.raises(dr.InputError, match=message):
        dr.pca(adata, 3, **arguments)
    assert not adata.uns


def test_filtered_cells_get_nan_and_the_others_match_scanpy(counts, tmp_path):
    min_genes = int(np.quantile((counts.X > 0).sum(1).A1, 0.2))
    expected = counts.copy()
    sc.pp.filter_cells(expected, min_genes=min_genes)
    sc.pp.normalize_total(expected, target_sum=1e4)
    sc.pp.log1p(expected)
    sc.pp.pca(expected, 3)
    dr.pca(counts, 3, recipe=["normalize_total", "log1p"], min_genes=min_genes)
    is_kept = counts.obs["pca_samples"].to_numpy()
    assert_array_equal(counts.obs_names[is_kept], expected.obs_names)
    assert_allclose(
        np.abs(counts.obsm["X_pca"][is_kept]), np.abs(expected.obsm["X_pca"]), atol=1e-3
    )
    assert np.isnan(counts.obsm["X_pca"][~is_kept]).all()
    write_adata(counts, tmp_path / "cells.h5ad")
    dr.pca(counts, 3, recipe=["normalize_total", "log1p"])
    assert "pca_samples" not in counts.obs


def test_boolean_mask_with_project_rest_scores_every_sample(adata):
    is_fitted = adata.obs["batch"] == "a"
    dr.pca(adata, 3, keep=is_fitted, project_rest=True)
    expected = dr.PCA(3).fit(adata[is_fitted]).transform(adata)
    assert_allclose(adata.obsm["X_pca"], expected, atol=1e-4)
    assert_array_equal(adata.obs["pca_samples"], is_fitted)


def test_step_flags_set_the_options_of_the_recipe(counts):
    model = dr.pca(counts, 3, recipe="scanpy", batch_key="batch", n_top_genes=40, return_model=True)
    steps = {step["name"]: step["options"] for step in model.report_["steps"]}
    assert steps["variable_features"]["batch_key"] == "batch"
    assert counts.var["pca_features"].sum() == 40
    assert_allclose(model.transform(counts), counts.obsm["X_pca"], atol=1e-4)


def test_returned_model_reproduces_the_stored_scores(adata):
    copy, model = dr.pca(
        adata, use="layers.root", mask="hv", copy=True, return_model=True, workers=1
    )
    assert model.workers == 1
    assert copy.obsm["X_pca"].shape == (60, 7)
    assert_allclose(model.transform(adata), copy.obsm["X_pca"], atol=1e-5)
    scores, model = dr.pca(adata.X, 2, zero_center=False, return_model=True)
    assert isinstance(model, dr.TruncatedSVD)
    assert_allclose(model.transform(adata.X), scores, atol=1e-4)


def test_weights_auto_and_all_loadings_match_the_estimator(adata, rng):
    weights = rng.random(60)
    dr.pca(adata, "auto", mask="hv", sample_weight=weights, all_loadings=True)
    recipe = {"extract": adata.var["hv"]}
    expected = dr.PCA("auto", recipe=recipe, all_loadings=True).fit(adata, sample_weight=weights)
    assert_allclose(adata.obsm["X_pca"], expected.scores_, atol=1e-4)
    assert_allclose(adata.varm["PCs_all"], expected.all_loadings_.T, atol=1e-8)
    assert adata.uns["pca"]["n_significant_components"] == expected.n_significant_components_


def test_harmony_removes_a_batch_effect_from_the_scores(rng):
    harmonypy = pytest.importorskip("harmonypy")
    kinds = np.arange(600) // 200
    rates = rng.lognormal(0, 1, 200) * np.exp(rng.normal(0, 0.8, (3, 200)))
    batch_factors = np.exp(rng.normal(0, 0.5, (2, 200)))
    adata = make_anndata(rng.poisson(rates[kinds] * batch_factors[np.arange(600) % 2]).astype("f4"))
    dr.pca(adata, 10, recipe="scanpy", batch_key="batch", n_top_genes=150)
    harmony = harmonypy.run_harmony(
        adata.obsm["X_pca"], adata.obs, "batch", verbose=False, ncores=1
    )

    def compute_explained_fraction(scores, groups):
        group_means = pd.DataFrame(scores).groupby(np.asarray(groups)).transform("mean")
        return group_means.var().sum() / scores.var(0, ddof=1).sum()

    assert harmony.Z_corr.shape == (600, 10)
    assert compute_explained_fraction(adata.obsm["X_pca"], adata.obs["batch"]) > 0.1
    assert compute_explained_fraction(harmony.Z_corr, adata.obs["batch"]) < 0.01
    original_fraction = compute_explained_fraction(adata.obsm["X_pca"], kinds)
    assert compute_explained_fraction(harmony.Z_corr, kinds) > original_fraction
