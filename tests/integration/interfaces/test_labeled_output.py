"""DataFrame and DataArray inputs and outputs, and the notebook representations."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from helpers.common import (
    allow_raw_counts,
    allow_warning,
    compute_reference_pca,
    make_anndata,
    make_low_rank_matrix,
    simulate_counts,
)


@pytest.fixture
def data_array(rng):
    coords = {
        "day": pd.date_range("2020-01-01", periods=60),
        "gene": [f"g{j}" for j in range(12)],
        "site": ("day", np.arange(60) % 3),
    }
    return xr.DataArray(make_low_rank_matrix(rng, 60, 12), coords, ("day", "gene"))


@pytest.mark.parametrize("estimator_class", [dr.PCA, dr.TruncatedSVD, dr.RandomProjection])
def test_data_frame_input_gives_a_data_frame_with_the_same_index(rng, estimator_class):
    index = pd.MultiIndex.from_product([["a", "b"], range(20)], names=["donor", "visit"])
    frame = pd.DataFrame(make_low_rank_matrix(rng, 40, 6), index, list("uvwxyz"))
    model = estimator_class(2)
    scores = model.fit_transform(frame)
    assert scores.index.equals(index)
    assert_allclose(scores, estimator_class(2).fit_transform(frame.to_numpy()), atol=1e-9)
    pd.testing.assert_frame_equal(model.transform(frame.iloc[::-1, ::-1]), scores.iloc[::-1])


@allow_raw_counts
@allow_warning("The recipe dropped")
def test_output_index_omits_dropped_samples(rng):
    values = simulate_counts(rng, 30, 40)
    values[[3, 7]] = 0
    model = dr.PCA(2, recipe=[{"filter_samples": {"min_features": 1}}])
    expected_index = np.delete(np.arange(100, 130), [3, 7])
    assert_array_equal(
        model.fit_transform(pd.DataFrame(values, range(100, 130))).index, expected_index
    )
    data_array = xr.DataArray(values, {"i": range(100, 130)}, ("i", "j"))
    assert_array_equal(model.fit_transform(data_array).i, expected_index)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_data_array_output_keeps_coordinates_and_stays_lazy(data_array, is_lazy):
    X = data_array.T.chunk(day=25) if is_lazy else data_array.T
    scores = dr.PCA(3, sample_dim="day").fit_transform(X)
    assert scores.dims == ("day", "component")
    assert isinstance(scores.data, da.Array) == is_lazy
    xr.testing.assert_identical(scores.site, data_array.site)
    assert_allclose(scores, compute_reference_pca(data_array.values, 3).scores_, atol=1e-8)


def test_transform_finds_the_fitted_sample_dimension_by_name(data_array):
    model = dr.PCA(3).fit(data_array)
    xr.testing.assert_allclose(model.transform(data_array.T), model.transform(data_array))
    assert_allclose(
        model.inverse_transform(model.transform(data_array).T),
        model.inverse_transform(model.scores_),
    )


def test_dimension_named_sample_is_the_default_sample_axis(data_array):
    assert dr.open(data_array.rename(day="sample").T).shape == (60, 12)
    assert dr.open(data_array.T).shape == (12, 60)
    assert dr.open(data_array.T, samples="day").shape == (60, 12)
    with pytest.raises(dr.InputError, match="none is 'dya'"):
        dr.PCA(sample_dim="dya").fit(data_array)


def test_other_dimensions_are_flattened_into_features(rng):
    cube = xr.DataArray(
        make_low_rank_matrix(rng, 30, 12).reshape(30, 3, 4), dims=("time", "x", "y")
    )
    model = dr.PCA(2, sample_dim="time").fit(cube)
    expected = compute_reference_pca(cube.values.reshape(30, 12), 2).scores_
    assert_allclose(model.transform(cube.transpose("y", "time", "x")), expected, atol=1e-8)
    with pytest.raises(dr.InputError, match="sample_dim"):
        dr.PCA(2).fit(cube)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_lazily_indexed_data_array_is_not_loaded(data_array, tmp_path):
    data_array.drop_vars("gene").to_dataset(name="x").to_zarr(tmp_path / "x.zarr")
    stored = xr.open_zarr(tmp_path / "x.zarr", chunks=None).x
    assert not dr.open(stored).source.in_memory
    assert_allclose(
        dr.PCA(2).fit_transform(stored),
        compute_reference_pca(data_array.values, 2).scores_,
        atol=1e-8,
    )


def test_to_xarray_equals_the_saved_result(rng, tmp_path):
    model = dr.PCA(4, recipe="scanpy").fit(make_anndata(simulate_counts(rng)))
    model.save(tmp_path / "model.zarr")
    xr.testing.assert_equal(model.to_xarray(), xr.open_zarr(tmp_path / "model.zarr").load())
    assert model.to_xarray().attrs["method"] == "gram"
    assert dr.PCA(2).partial_fit(make_low_rank_matrix(rng)).to_xarray().components.shape == (2, 40)


@allow_raw_counts
def test_text_and_html_representations(rng, tmp_path):
    adata = make_anndata(simulate_counts(rng))
    adata.obs["<script>"] = 1
    model = dr.PCA(3, recipe="scanpy")
    stream = dr.Stream.init(tmp_path / "stream", adata, n_components=2)
    assert repr(model) == "PCA(n_components=3, recipe='scanpy')"
    assert "Method:   gram" in repr(model.plan(adata))
    assert "<td" in model.plan(adata)._repr_html_()
    percentage = f"{model.fit(adata).explained_variance_ratio_.sum():.1%}"
    assert percentage in repr(model)
    assert f"{percentage} in 3 component" in model._repr_mimebundle_()["text/html"]
    assert "&lt;script&gt;" in dr.open(adata)._repr_html_()
    assert "400, in 1 batch" in stream._repr_html_()


@pytest.mark.parametrize("is_csc", [False, True])
def test_report_records_the_shape_after_each_step(rng, is_csc, small_blocks):
    values = simulate_counts(rng)
    adata = make_anndata((sp.csc_matrix if is_csc else sp.csr_matrix)(values))
    adata.var_names = [f"MT-{name}" if j < 30 else name for j, name in enumerate(adata.var_names)]
    has_enough_genes = (values > 0).sum(1) >= 70
    passes_both_filters = has_enough_genes & (values[:, :30].sum(1) <= 0.05 * values.sum(1))
    recipe = [
        {"filter_samples": {"min_features": 70}},
        {"filter_mito": {"max_share": 0.05}},
        "normalize_total",
        "log1p",
        {"variable_features": {"n_top": 50}},
        "scale",
    ]
    report = dr.PCA(2, recipe=recipe).fit(adata).report_
    assert 400 > has_enough_genes.sum() > passes_both_filters.sum()
    assert [step["samples"] for step in report["steps"]] == [
        has_enough_genes.sum(),
        *[passes_both_filters.sum()] * 5,
    ]
    assert [step["features"] for step in report["steps"]] == [300] * 4 + [50] * 2
    assert min(stage["memory"] for stage in report["stages"]) > 50e6
