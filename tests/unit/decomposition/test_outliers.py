"""The coordinate `outlier_score`, and the warning about components that a few samples dominate."""

import pickle

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from scipy.stats import zscore

import dimred_dask as dr
from helpers.common import make_anndata, make_low_rank_matrix, override_block_size, write_adata
from helpers.genotypes import simulate_genotypes, write_bed


def compute_max_abs_z_scores(scores):
    return np.abs(zscore(np.asarray(scores), ddof=1)).max(1)


@pytest.mark.parametrize("estimator", [dr.PCA, dr.TruncatedSVD])
@pytest.mark.parametrize("container", [np.asarray, sp.csc_array, da.from_array])
@pytest.mark.parametrize("whiten", [False, True])
def test_outlier_score_is_the_largest_z_score(rng, tmp_path, estimator, container, whiten):
    model = estimator(4, whiten=whiten).fit(container(make_low_rank_matrix(rng)))
    model.save(tmp_path / "r.zarr")
    expected = compute_max_abs_z_scores(model.scores_)
    np.testing.assert_allclose(model.outlier_score_, expected)
    np.testing.assert_allclose(model.to_xarray()["outlier_score"], expected)
    np.testing.assert_allclose(xr.open_zarr(tmp_path / "r.zarr")["outlier_score"], expected)


def test_saving_a_loaded_result_keeps_one_coordinate(rng, tmp_path):
    adata = make_anndata(make_low_rank_matrix(rng))
    adata.obs["outlier_score"] = -1.0
    dr.PCA(3).fit(adata).save(tmp_path / "a.zarr")
    dr.load(tmp_path / "a.zarr").save(tmp_path / "b.zarr")
    result = xr.open_zarr(tmp_path / "b.zarr")
    assert {name for name in result.coords if "outlier" in name} == {
        "outlier_score",
        "input_outlier_score",
    }
    assert (result["input_outlier_score"] == -1).all()
    np.testing.assert_allclose(result["outlier_score"], compute_max_abs_z_scores(result["scores"]))


def test_projected_samples_are_scored_against_the_fitted_ones(rng, tmp_path, invoke_cli):
    X = make_low_rank_matrix(rng)
    model = dr.PCA(3).fit(X[:200])
    model.export_model(tmp_path / "model.zarr")
    np.save(tmp_path / "new.npy", X[200:])
    assert invoke_cli("project", "model.zarr", "new.npy", "-o", "p.zarr").returncode == 0
    expected = np.abs(model.transform(X[200:]) / np.sqrt(model.explained_variance_)).max(1)
    np.testing.assert_allclose(xr.open_zarr(tmp_path / "p.zarr")["outlier_score"], expected)


def test_outlier_ranks_first_when_the_components_span_the_samples(rng):
    X = rng.standard_normal((12, 2000))
    X[5] *= 3
    with pytest.warns(dr.DimredWarning, match=r"PC1 has 9\d% of its variance on sample 5\."):
        model = dr.PCA().fit(X)
    assert model.outlier_score_[5] > 5 * np.delete(model.outlier_score_, 5).max()


def test_one_wrong_value_is_reported_by_name_after_a_filter(rng, tmp_path, small_blocks):
    X = make_low_rank_matrix(rng)
    X[:10] = 0
    X[123, 7] = 1e5
    path = write_adata(make_anndata(X), tmp_path / "x.h5ad")
    with pytest.warns(dr.DimredWarning, match=r"PC1 has 100% .* sample cell123\. .*--remove"):
        dr.PCA(3, recipe=[{"filter_samples": {"min_features": 1}}]).fit(path)


def test_duplicate_pair_is_named_unless_one_is_only_projected(rng, tmp_path, invoke_cli):
    calls = simulate_genotypes(rng, 100, 4000, population_count=2)
    calls[7] = calls[3]
    write_bed(tmp_path / "cohort", calls)
    output = invoke_cli("pca", "cohort.bed", "-k", 4, "-o", "a.zarr")
    assert "PC2 has 9" in output.stderr
    assert "samples s3, s7." in output.stderr or "samples s7, s3." in output.stderr
    assert "--king-cutoff" in output.stderr
    assert set(np.argsort(xr.open_zarr(tmp_path / "a.zarr")["outlier_score"].values)[-2:]) == {3, 7}

    (tmp_path / "remove.txt").write_text("s7\n")
    arguments = "--remove", "remove.txt", "--project-rest", "-o", "b.zarr"
    assert invoke_cli("pca", "cohort.bed", "-k", 4, *arguments).returncode == 0
    assert xr.open_zarr(tmp_path / "b.zarr").attrs["warnings"] == []


def test_every_sample_of_a_small_cluster_is_named(rng):
    X = rng.standard_normal((200, 50))
    X[:6] += 20
    with pytest.warns(dr.DimredWarning, match=r"on samples (\d, ){5}\d\."):
        dr.PCA(2).fit(X)


@pytest.mark.parametrize("group_sizes", [(3, 3), (2, 10), (4, 4, 4), (10, 300)])
def test_experimental_groups_are_not_reported(rng, group_sizes):
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    X = 3 * rng.standard_normal((len(group_sizes), 300))[groups]
    X += rng.standard_normal(X.shape)
    assert dr.PCA(5).fit(X).report_["warnings"] == []


def test_project_returns_the_coordinates_that_the_command_writes(rng, tmp_path, invoke_cli):
    X = make_low_rank_matrix(rng)
    X[250] = 0
    model = dr.PCA(3, recipe=[{"filter_samples": {"min_features": 1}}]).fit(X[:200])
    model.save(tmp_path / "model.zarr")
    np.save(tmp_path / "new.npy", X[200:])
    invoke_cli("project", "model.zarr", "new.npy", "-o", "p.zarr")
    result = model.project(tmp_path / "new.npy")
    assert result["residual_fraction"].shape == (99,)
    xr.testing.assert_allclose(result, xr.open_zarr(tmp_path / "p.zarr"))


@pytest.mark.parametrize("action", ["scores", "outlier_score", "save"])
def test_lazy_scores_warn_once_when_they_are_computed(rng, tmp_path, monkeypatch, action):
    monkeypatch.setattr("dimred_dask.decomposition.planner.MAX_SINGLE_USE_CACHE_BYTES", 0)
    X = rng.standard_normal((4000, 20))
    X[1234] = 300
    zarr.create_array(tmp_path / "X.zarr", data=X, chunks=(250, 20), compressors=None)
    with override_block_size(40_000):
        model = dr.PCA(1).fit(tmp_path / "X.zarr")
    assert model.report_["passes"] == 1
    assert model.scores_.numblocks[0] > 1
    with pytest.warns(dr.DimredWarning, match="PC1 has .* on sample 1234") as records:
        if action == "save":
            model.save(tmp_path / "r.zarr")
        else:
            getattr(model, f"{action}_").compute()
    assert len(records) == 1
    expected = (X - X.mean(0)) @ model.components_.T
    np.testing.assert_allclose(model.scores_, expected, atol=1e-8)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model.scores_)), expected, atol=1e-8)
