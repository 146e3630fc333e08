"""Saving and loading results: round trips, xarray compatibility, overwriting and corruption."""

import gc
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask import api
from dimred_dask.results import store
from dimred_dask.storage import labels, result_group
from helpers.common import (
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    make_low_rank_matrix,
    simulate_counts,
    write_adata,
)

RECIPE = [
    {"filter_samples": {"min_counts": 150}},
    "normalize_total",
    "log1p",
    {"variable_features": {"n_top": 80}},
    {"scale": {"max_value": 3}},
]


@pytest.fixture
def model_path(rng, tmp_path):
    """Return the path of a saved model with three components."""
    dr.PCA(3).fit(make_low_rank_matrix(rng)).save(tmp_path / "model.zarr")
    return tmp_path / "model.zarr"


@pytest.mark.parametrize("estimator_class", [dr.PCA, dr.TruncatedSVD])
@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.filterwarnings("ignore:The recipe dropped")
def test_save_and_load_round_trip(rng, tmp_path, estimator_class, has_labels):
    X = make_anndata(simulate_counts(rng)) if has_labels else simulate_counts(rng)
    model = estimator_class(4, recipe=RECIPE, whiten=True).fit(X)
    model.save(tmp_path / "model.zarr")
    dr.load(tmp_path / "model.zarr").save(tmp_path / "model.zarr", overwrite=True)
    loaded = dr.load(tmp_path / "model.zarr")
    assert type(loaded) is estimator_class
    assert loaded.report_ == model.report_
    for name in "components_", "mean_", "scale_", "scores_", "sample_names_", "feature_names_":
        assert_array_equal(getattr(loaded, name), getattr(model, name))
    assert_array_equal(loaded.transform(X), model.transform(X))
    assert_array_equal(
        loaded.inverse_transform(model.scores_), model.inverse_transform(model.scores_)
    )
    assert_models_close(loaded.fit(X), model, 1e-12)


@pytest.mark.parametrize("file_name", ["x.h5ad", "x.zarr", None])
@pytest.mark.filterwarnings("error")
def test_xarray_opens_a_result_with_its_labels(rng, tmp_path, monkeypatch, file_name):
    monkeypatch.setattr(labels, "_BATCH_LENGTH", 70)
    X = simulate_counts(rng)
    adata = make_anndata(sp.csr_matrix(X))
    sample_mask = X.sum(1) >= 150
    adata.obs["cell type"] = pd.Categorical(["T", None, "<b>é", "=1+1"] * 100)
    adata.obs["age"] = pd.array([1, None] * 200, dtype="Int64")
    adata.obs["scores"] = 0
    adata.obs["ok"] = True
    adata.obs["depth"] = X.sum(1)
    adata.var["depth"] = X.sum(0)
    data = dr.open(write_adata(adata.copy(), tmp_path / file_name) if file_name else adata)
    api.fit(
        data,
        api.DecompositionOptions.parse({"recipe": RECIPE, "n_components": 4}),
        tmp_path / "out.zarr",
    )

    result = xr.open_zarr(tmp_path / "out.zarr")
    assert {name: values.dims for name, values in result.items()} == {
        "scores": ("sample", "component"),
        "components": ("component", "feature"),
        "explained_variance": ("component",),
        "explained_variance_ratio": ("component",),
        "singular_values": ("component",),
    }
    assert_array_equal(result["sample"], adata.obs_names[sample_mask])
    assert_array_equal(result.cell_type, np.array(["T", "", "<b>é", "=1+1"] * 100)[sample_mask])
    assert_array_equal(result.age, np.array([1, np.nan] * 200)[sample_mask])
    assert_array_equal(result.sample_scores, 0)
    assert result.ok.dtype == bool
    assert_array_equal(result.depth, X.sum(1)[sample_mask])
    assert_array_equal(result.feature_depth, adata.var.depth[result.feature.values.tolist()])
    assert result.scores.sel(sample=adata.obs_names[sample_mask][3]).shape == (4,)
    assert {"format_version", "config", "method", "passes", "accuracy", "versions"} <= set(
        result.attrs
    )
    for metadata in (tmp_path / "out.zarr").rglob("zarr.json"):
        json.loads(metadata.read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("encode", [np.asarray, sp.csr_matrix, sp.csc_matrix])
def test_scores_are_written_when_partitions_cross_chunk_boundaries(
    rng, tmp_path, small_blocks, monkeypatch, encode
):
    monkeypatch.setattr(result_group, "_CHUNK_VALUES", 3 * 37)
    X = make_low_rank_matrix(rng, 3000, 20, density=0.25)
    X[900:2600] = X[-5:] = 0  # Whole partitions are filtered out.
    recipe = [{"filter_samples": {"min_features": 1}}]
    options = api.DecompositionOptions.parse(
        {"recipe": recipe, "n_components": 3, "method": "gram"}
    )
    api.fit(
        dr.open(write_adata(make_anndata(encode(X)), tmp_path / "x.h5ad")),
        options,
        tmp_path / "out.zarr",
    )
    assert_models_close(dr.load(tmp_path / "out.zarr"), compute_reference_pca(X[X.any(1)], 3))


def test_existing_output_requires_overwrite(rng, model_path):
    other_model = dr.PCA(2).fit(make_low_rank_matrix(rng))
    with pytest.raises(dr.InputError, match="already exists"):
        other_model.save(model_path)
    assert dr.load(model_path).n_components_ == 3
    other_model.save(model_path, overwrite=True)
    assert dr.load(model_path).n_components_ == 2


def test_save_does_not_overwrite_the_input(rng, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=make_low_rank_matrix(rng))
    with pytest.raises(dr.InputError, match="overlaps the input"):
        dr.PCA(2).fit(tmp_path / "x.zarr").save(tmp_path / "x.zarr", overwrite=True)


def test_save_does_not_overwrite_a_data_store(rng, tmp_path):
    array = zarr.create_array(tmp_path / "x.zarr", data=make_low_rank_matrix(rng))
    with pytest.raises(dr.InputError, match="not a result"):
        dr.PCA(2).fit(array[:]).save(tmp_path / "x.zarr", overwrite=True)
    with pytest.raises(dr.InputError, match="overlaps the input"):
        dr.PCA(2).fit(array).save(tmp_path / "x.zarr/inside.zarr")


def test_large_scores_of_column_major_input_spill_to_scratch(rng, tmp_path):
    X = make_low_rank_matrix(rng, 30_000, 40, density=0.2)
    scratch = tmp_path / "scratch"
    path = write_adata(make_anndata(sp.csc_matrix(X)), tmp_path / "x.h5ad")
    scratch.mkdir()
    scores = dr.PCA(30, memory="40MB", scratch=scratch).fit_transform(path)
    gc.collect()
    assert list(scratch.iterdir())
    assert_allclose(scores, compute_reference_pca(X, 30).scores_, atol=1e-7)
    del scores
    gc.collect()
    assert not list(scratch.iterdir())


def test_save_does_not_overwrite_an_unrelated_directory(rng, tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    with pytest.raises(dr.InputError, match="not a result"):
        dr.PCA(2).fit(make_low_rank_matrix(rng)).save(tmp_path, overwrite=True)


def test_failed_write_keeps_the_old_result_and_cleans_up(rng, model_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store.ResultWriter, "finish", raise_disk_full)
    with pytest.raises(dr.DimredError, match="model.zarr could not be written.*No space"):
        dr.PCA(2).fit(make_low_rank_matrix(rng)).save(model_path, overwrite=True)
    assert list(model_path.parent.iterdir()) == [model_path]
    assert dr.load(model_path).n_components_ == 3


@pytest.mark.parametrize(
    "file_name", ["components/c/0/0", "model/center/c/0", "singular_values/c/0"]
)
def test_load_detects_corruption(model_path, file_name):
    content = bytearray((model_path / file_name).read_bytes())
    content[len(content) // 2] ^= 1
    (model_path / file_name).write_bytes(content)
    with pytest.raises(dr.InputError, match="cannot be read"):
        dr.load(model_path)
    (model_path / file_name).unlink()
    with pytest.raises(dr.InputError, match="chunks are missing"):
        dr.load(model_path)
    shutil.rmtree(model_path / file_name.split("/c/")[0])
    with pytest.raises(dr.InputError, match="cannot be read"):
        dr.load(model_path)


def test_load_rejects_a_newer_format_version(model_path):
    zarr.open_group(model_path, mode="r+").attrs["format_version"] = 3
    with pytest.raises(dr.InputError, match="format version 3.*Upgrade"):
        dr.load(model_path)


def test_lazy_scores_are_saved(rng, tmp_path, monkeypatch):
    from dimred_dask.decomposition import planner

    monkeypatch.setattr(planner, "MAX_SINGLE_USE_CACHE_BYTES", 0)
    X = make_low_rank_matrix(rng)
    model = dr.PCA(3).fit(zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(64, 40)))
    assert model.report_["passes"] == 1
    model.save(tmp_path / "model.zarr")
    assert_allclose(
        xr.open_zarr(tmp_path / "model.zarr").scores, compute_reference_pca(X, 3).scores_, atol=1e-9
    )


def test_lazy_scores_raise_after_their_store_is_replaced(rng, tmp_path, lazy_loading):
    first_model = dr.PCA(2).fit(rng.random((30, 5)))
    first_model.save(tmp_path / "out.zarr")
    loaded = dr.load(tmp_path / "out.zarr")
    np.testing.assert_array_equal(loaded.scores_, first_model.scores_)
    dr.PCA(2).fit(rng.random((30, 5))).save(tmp_path / "out.zarr", overwrite=True)
    with pytest.raises(dr.InputError, match="has changed since it was opened"):
        loaded.scores_.compute()
