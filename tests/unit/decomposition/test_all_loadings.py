"""The loadings of unselected features, compared with a regression on the scores in NumPy."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr

import dimred_dask as dr
from dimred_dask.decomposition import all_loadings
from helpers.common import make_anndata, simulate_counts, write_adata
from helpers.genotypes import simulate_linked_genotypes, standardize_calls, write_bed

RECIPE = [
    {"filter_samples": {"min_counts": 200}},
    {"filter_features": {"min_samples": 5}},
    {"normalize_total": {"target_sum": 1000}},
    "log1p",
    {"variable_features": {"n_top": 60}},
    {"scale": {"max_value": 3}},
]


def compute_expected_loadings(counts, scores, weights):
    """Apply `RECIPE` without its selection, and regress each gene on `scores`."""
    is_kept = counts.sum(1) >= 200
    assert not is_kept.all()
    counts, weights = counts[is_kept].astype(float), weights[is_kept]
    is_detected = np.count_nonzero(counts, axis=0) >= 5
    assert not is_detected.all()
    counts = counts[:, is_detected]
    Z = np.log1p(1000 * counts / counts.sum(1, keepdims=True))
    Z -= np.average(Z, 0, weights)
    Z = np.clip(Z / np.sqrt(np.average(Z**2, 0, weights) * len(Z) / (len(Z) - 1)), -3, 3)
    roots = np.sqrt(weights)[:, None]
    loadings = np.full((scores.shape[1], len(is_detected)), np.nan)
    loadings[:, is_detected] = np.linalg.lstsq(roots * scores, roots * Z)[0]
    return loadings


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("uses_scratch", [False, True])
def test_loadings_are_regressions_on_the_scores(
    rng, monkeypatch, container, is_weighted, uses_scratch
):
    if uses_scratch:
        monkeypatch.setattr(all_loadings, "_MAX_SCORES_FRACTION", 0)
        monkeypatch.setattr(all_loadings, "_MAX_CACHE_FRACTION", 0)
    counts = simulate_counts(rng)
    weights = rng.uniform(1, 3, 400) if is_weighted else None
    model = dr.PCA(3, recipe=RECIPE, all_loadings=True, whiten=is_weighted)
    model.fit(container(counts), sample_weight=weights)
    scores = model.scores_ * (np.sqrt(model.explained_variance_) if is_weighted else 1)
    expected = compute_expected_loadings(counts, scores, weights if is_weighted else np.ones(400))
    np.testing.assert_allclose(model.all_loadings_, expected, atol=1e-5)
    np.testing.assert_array_equal(model.all_loadings_[:, model.feature_names_], model.components_)


def test_loadings_are_stored_and_exported(rng, tmp_path, invoke_cli, small_blocks):
    write_adata(make_anndata(sp.csr_array(simulate_counts(rng, 80))), tmp_path / "x.h5ad")
    arguments = "--recipe", "scanpy", "--n-top-genes", 50, "-k", 3, "--all-loadings"
    assert invoke_cli("pca", "x.h5ad", *arguments, "-o", "r.zarr").returncode == 0
    result = xr.open_zarr(tmp_path / "r.zarr")
    assert result["all_loadings"].shape == (3, 300)
    selected = result["all_loadings"].sel(input_feature=result["feature"].values)
    np.testing.assert_array_equal(selected, result["components"])

    invoke_cli("export", "r.zarr", "--to", "model", "-o", "model.zarr")
    loadings = dr.load(tmp_path / "model.zarr").all_loadings_
    np.testing.assert_array_equal(loadings, result["all_loadings"])
    for _ in range(2):
        output = invoke_cli("export", "r.zarr", "--to", "csv", "-o", "tables", "--overwrite")
        assert output.returncode == 0
    table = pd.read_csv(tmp_path / "tables/loadings.csv", index_col=0)
    np.testing.assert_allclose(table[["PC1", "PC2", "PC3"]].T, loadings)
    assert table.index[table["in_components"]].tolist() == result["feature"].values.tolist()


def test_result_with_all_loadings_can_be_overwritten(rng, tmp_path):
    X = rng.standard_normal((30, 8))
    dr.PCA(2, all_loadings=True).fit(X).save(tmp_path / "r.zarr")
    dr.PCA(3).fit(X).save(tmp_path / "r.zarr", overwrite=True)
    result = xr.open_zarr(tmp_path / "r.zarr")
    assert result["scores"].shape == (30, 3)
    assert not {"all_loadings", "input_feature"} & set(result.variables)


def test_pruned_variants_get_loadings(rng, tmp_path):
    calls = simulate_linked_genotypes(rng, 150, 600)
    recipe = [{"ld_prune": {"r2": 0.2}}]
    model = dr.PCA(2, recipe=recipe, all_loadings=True).fit(write_bed(tmp_path / "cohort", calls))
    assert model.components_.shape[1] < 400
    expected = np.linalg.lstsq(np.asarray(model.scores_), standardize_calls(calls))[0]
    np.testing.assert_allclose(model.all_loadings_, expected, atol=1e-6)


def test_without_selection_they_are_the_components(rng):
    X = rng.standard_normal((50, 6))
    model = dr.PCA(2, all_loadings=True).fit(X)
    np.testing.assert_array_equal(model.all_loadings_, model.components_)
    assert not hasattr(dr.PCA(2).fit(X), "all_loadings_")
