"""A recipe's results, errors and warnings are independent of block size, workers and encoding."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.preprocessing import bulk
from helpers.common import (
    allow_dominant_samples,
    assert_models_close,
    make_anndata,
    override_block_size,
    simulate_counts,
    write_adata,
)

ONE_BLOCK = 10**7
# Each layout is (encode, block_values, worker_count).
LAYOUTS = [
    (np.asarray, 700, 3),
    (sp.csr_matrix, 1500, 2),
    (sp.csr_matrix, 400, 1),
    (sp.csc_matrix, 500, 2),
    (sp.csc_matrix, ONE_BLOCK, 1),
]
LOG_NORMALIZE = ["normalize_total", "log1p"]
RECIPES = {
    "scanpy": [*LOG_NORMALIZE, {"variable_features": {"n_top": 25}}, {"scale": {"max_value": 4}}],
    "seurat": [*LOG_NORMALIZE, {"variable_features": {"n_top": 25, "flavor": "vst"}}, "scale"],
    "pearson": "pearson",
    "lsi": "lsi",
    "expression": [{"variable_features": {"n_top": 25, "flavor": "variance"}}],
    "tied means": ["log1p", {"variable_features": {"n_top": 25, "flavor": "cell_ranger"}}],
    "bulk": [{"filter_samples": {"min_counts": 20}}, "variance_stabilize"],
    "batches": [
        {"filter_samples": {"min_counts": 20}},
        *LOG_NORMALIZE,
        {"variable_features": {"n_top": 25, "batch_key": "batch"}},
        {"regress_out": {"covariates": ["batch", "total_counts"]}},
    ],
}


def fit_in_layout(values, recipe, encode, block_values, worker_count):
    with override_block_size(block_values):
        return dr.PCA(3, recipe=recipe, workers=worker_count).fit(make_anndata(encode(values)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RECIPES)
def test_result_is_independent_of_layout(rng, monkeypatch, name):
    monkeypatch.setattr(bulk, "_TREND_SAMPLES", 25)
    values = simulate_counts(rng, 90, 70).astype(np.float64)
    if name == "bulk":
        means = rng.lognormal(3, 1.5, 70)
        sizes = 1 / (0.1 + 3 / means)
        values = rng.negative_binomial(sizes, sizes / (sizes + means), (90, 70)).astype(float)
        values[[3, 40]] = 0
    expected = fit_in_layout(values, RECIPES[name], np.asarray, ONE_BLOCK, 1)
    for layout in LAYOUTS:
        model = fit_in_layout(values, RECIPES[name], *layout)
        assert_array_equal(model.feature_names_, expected.feature_names_)
        assert_models_close(model, expected, 1e-7)


def make_fractional_counts(rng):
    """Return fractional counts as small as logarithms, except in the last feature of 30 samples."""
    values = np.minimum(simulate_counts(rng, 90, 70), 20) * rng.uniform(0.9, 1.1, (90, 70))
    values[60:, -1] = rng.uniform(40, 90, 30)
    return values


@pytest.mark.parametrize("layout", LAYOUTS)
def test_low_depth_fractional_counts_are_accepted(rng, layout):
    values = make_fractional_counts(rng)
    model = fit_in_layout(values, LOG_NORMALIZE, *layout)
    encode, block_values, _ = layout
    with override_block_size(block_values):
        scores = model.transform(make_anndata(encode(values)))
    assert_allclose(scores, model.scores_, atol=1e-8)


@pytest.mark.parametrize(
    ("encode", "block_values", "worker_count"), [(np.asarray, 70, 2), *LAYOUTS]
)
def test_log_transformed_input_raises(rng, encode, block_values, worker_count):
    raw = make_fractional_counts(rng)
    integers = np.rint(raw)
    mixed = np.vstack([integers, np.log1p(integers[:12] * 1.7)])
    for values, message in (np.log1p(raw), "non-integers no larger"), (mixed, "holds logarithms"):
        with pytest.raises(dr.InputError, match=message):
            fit_in_layout(values, LOG_NORMALIZE, encode, block_values, worker_count)


@pytest.mark.exhaustive
@pytest.mark.parametrize("encode", [sp.csr_matrix, sp.csc_matrix])
def test_projection_and_append_check_entire_input(rng, tmp_path, encode):
    training_data = make_anndata(encode(np.rint(make_fractional_counts(rng))))
    raw = make_anndata(encode(make_fractional_counts(rng)))
    log_path = write_adata(make_anndata(raw.X.log1p()), tmp_path / "logged.h5ad")
    model = dr.PCA(3, recipe="scanpy").fit(training_data)
    stream = dr.Stream.init(tmp_path / "stream", training_data, n_components=3, recipe="scanpy")
    with override_block_size(300):
        for method in model.transform, stream.append:
            with pytest.raises(dr.InputError, match="logged.h5ad: .*raw counts"):
                method(log_path)
        stream.append(raw)
    assert stream.status()["samples"] == 180


def test_count_check_adds_no_pass_to_projection(rng, invoke_cli, tmp_path):
    write_adata(make_anndata(sp.csr_matrix(simulate_counts(rng, 90, 70))), tmp_path / "x.h5ad")
    fit = invoke_cli("pca", "x.h5ad", "--recipe", "scanpy", "-o", "fit.zarr", "-k", 3)
    assert fit.returncode == 0
    projection = invoke_cli("project", "fit.zarr", "x.h5ad", "-o", "new.zarr")
    assert "1 over the input" in projection.stdout


@pytest.mark.parametrize("layout", LAYOUTS)
@allow_dominant_samples
def test_raw_count_warning_checks_every_value(rng, layout):
    values = simulate_counts(rng, 90, 70).astype(np.float64)
    values[70, 50] = 400
    with pytest.warns(dr.DimredWarning, match="look like raw counts"):
        fit_in_layout(values, None, *layout)
    values[-1, -1] = 0.5
    messages = fit_in_layout(values, None, *layout).report_["warnings"]
    assert not any("look like raw counts" in message for message in messages)


def test_ratings_and_pixels_do_not_trigger_raw_count_warning(rng):
    ratings = rng.integers(1, 11, (80, 40)) * (rng.random((80, 40)) < 0.2)
    dark_pixels = np.minimum(rng.geometric(0.1, (80, 40)) - 1, 255)
    dark_pixels[0, 0] = 255
    for values in ratings, dark_pixels, rng.integers(0, 17, (80, 40)):
        assert dr.PCA(2).fit(values).report_["warnings"] == []


def test_small_log_transformed_file_among_raw_files_raises(rng, tmp_path):
    raw = np.rint(make_fractional_counts(rng)).repeat(8, axis=0)
    values_by_name = {"first": raw[:350], "logged": np.log1p(raw[:2] * 1.7), "last": raw[350:]}
    paths = [
        write_adata(make_anndata(values), tmp_path / f"{key}.h5ad")
        for key, values in values_by_name.items()
    ]
    with pytest.raises(dr.InputError, match="sample 350 .* holds logarithms"):
        dr.PCA(3, recipe=LOG_NORMALIZE).fit(dr.open(paths))
