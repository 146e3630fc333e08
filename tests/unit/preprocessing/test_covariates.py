"""Covariate handling in `regress_out`, compared with NumPy's least squares in float64."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import dimred_dask as dr
from helpers.common import (
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    make_low_rank_matrix,
    override_block_size,
    write_adata,
)

SAMPLE_COUNT = 120
INDICES = np.arange(SAMPLE_COUNT)
BATCHES = INDICES % 3 + 1
CONTINUOUS_VALUES = np.random.default_rng(1).uniform(5, 10, SAMPLE_COUNT).round(3)


@pytest.fixture
def adata(rng):
    return make_anndata(make_low_rank_matrix(rng, SAMPLE_COUNT, 30, density=0.25))


def fit_regression(data, **options):
    return dr.PCA(3, recipe=[{"regress_out": {"covariates": "x", **options}}]).fit(data)


def compute_residuals(values, categorical=(), numeric=()):
    indicators = [pd.get_dummies(np.asarray(column)).to_numpy(float) for column in categorical]
    numeric_columns = [np.asarray(column, float) for column in numeric]
    design = np.column_stack([np.ones(len(values)), *indicators, *numeric_columns])
    return values - design @ np.linalg.lstsq(design, values)[0]


@pytest.mark.parametrize(
    ("column", "options", "expected_type"),
    [
        (BATCHES, {}, "categorical"),
        (BATCHES * 100.0, {}, "categorical"),
        (INDICES % 40 + 1, {}, "categorical"),
        (INDICES % 40 + 30, {}, "numeric"),
        (pd.Categorical(INDICES % 40 + 30), {}, "categorical"),
        (pd.Categorical(BATCHES / 2), {}, "categorical"),
        (BATCHES / 2, {}, "numeric"),
        (CONTINUOUS_VALUES.astype(str), {}, "numeric"),
        (BATCHES, {"numeric": "x"}, "numeric"),
        (BATCHES.astype(str), {"numeric": "x"}, "numeric"),
        (BATCHES / 2, {"categorical": ["x"]}, "categorical"),
    ],
)
def test_covariate_type_is_inferred_or_overridden(adata, column, options, expected_type):
    adata.obs["x"] = column
    model = fit_regression(adata, **options)
    assert_models_close(
        model, compute_reference_pca(compute_residuals(adata.X, **{expected_type: [column]}), 3)
    )
    assert model.report_["steps"][0]["covariate_types"] == {"x": expected_type}
    assert f"x ({expected_type})" in str(model.describe())
    # The association is zero only if the plots use the same covariate type as the regression.
    assert_allclose(dr.plot.association_table(model).loc["x"], 0, atol=1e-9)


@pytest.mark.parametrize("encode", [np.asarray, sp.csr_matrix, sp.csc_matrix])
@pytest.mark.parametrize("method", ["gram", "krylov", "tsqr"])
@pytest.mark.parametrize("max_value", [None, 2])
def test_many_levels_with_other_covariates(adata, encode, method, max_value):
    donors = INDICES % 30 + 1
    residuals = compute_residuals(adata.X, [donors, INDICES // 60], [CONTINUOUS_VALUES])
    expected = residuals / residuals.std(0, ddof=1)
    if max_value:
        expected = expected.clip(-max_value, max_value)
    data = make_anndata(encode(adata.X))
    data.obs = data.obs.assign(donor=donors, site=INDICES // 60, rin=CONTINUOUS_VALUES + 1e4)
    recipe = [
        {"regress_out": {"covariates": ["donor", "rin", "site"]}},
        {"scale": {"max_value": max_value}},
    ]
    with override_block_size(400):
        model = dr.PCA(3, recipe=recipe, method=method, tol=1e-9).fit(data)
        scores = model.transform(data[5:9, ::-1].copy())
    assert_models_close(model, compute_reference_pca(expected, 3), 1e-8)
    assert_allclose(scores, model.scores_[5:9], atol=1e-7)


def test_cli_flags_override_covariate_type(adata, invoke_cli, tmp_path):
    adata.obs["x"] = BATCHES
    write_adata(adata, tmp_path / "x.h5ad")
    arguments = "pca", "x.h5ad", "-k", 3, "--regress-out", "x", "-o", "out.zarr"
    assert "not among the covariates" in invoke_cli(*arguments, "--numeric", "y").stderr
    assert "both" in invoke_cli(*arguments, "--numeric", "x", "--categorical", "x").stderr
    assert "x (numeric)" in invoke_cli(*arguments, "--numeric", "x").stdout
    expected = compute_reference_pca(compute_residuals(adata.X, numeric=[BATCHES]), 3)
    assert_models_close(dr.load(tmp_path / "out.zarr"), expected)


@pytest.mark.parametrize("cell", ["#DIV/0!", "53 years", "NA"])
@pytest.mark.parametrize("numbers", [CONTINUOUS_VALUES, INDICES % 50 + 20])
@pytest.mark.parametrize("convert", [list, pd.Categorical])
def test_one_invalid_cell_does_not_make_numeric_column_categorical(adata, cell, numbers, convert):
    adata.obs["x"] = convert([cell if index == 7 else str(x) for index, x in enumerate(numbers)])
    with pytest.raises(dr.InputError, match=f"such as cell7, whose cell '{cell}'"):
        fit_regression(adata)
    recipe = [{"select_samples": {"remove": ["cell7"]}}, {"regress_out": {"covariates": "x"}}]
    residuals = compute_residuals(adata.X[INDICES != 7], numeric=[numbers[INDICES != 7]])
    assert_models_close(dr.PCA(3, recipe=recipe).fit(adata), compute_reference_pca(residuals, 3))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (np.where(INDICES == 7, np.nan, BATCHES), "no 'x', such as cell7"),
        (np.where(INDICES == 7, "#N/A", BATCHES.astype(str)), "cell7, whose cell is '#N/A'"),
        ((INDICES + 1000).astype(str), "120 levels for 120 samples.*--numeric x"),
    ],
)
def test_invalid_covariates_raise(adata, column, message):
    adata.obs["x"] = column
    with pytest.raises(dr.InputError, match=message):
        fit_regression(adata)


def test_mixed_text_and_numeric_levels_are_categorical(adata):
    for levels in ["10", "20", "control"], ["NA", "EU", "AS"]:
        adata.obs["x"] = np.array(levels)[BATCHES - 1]
        assert_models_close(
            fit_regression(adata), compute_reference_pca(compute_residuals(adata.X, [BATCHES]), 3)
        )


def test_levels_match_across_dtypes(adata):
    representations = BATCHES, BATCHES * 1.0, BATCHES.astype(str), pd.Categorical(BATCHES * 1.0)
    for fitted in representations:
        adata.obs["x"] = fitted
        model = fit_regression(adata)
        for projected in representations:
            adata.obs["x"] = projected
            assert_allclose(model.transform(adata[:2].copy()), model.scores_[:2], atol=1e-9)


def test_unseen_level_raises_in_projection_and_append(adata, tmp_path):
    adata.obs["x"] = np.where(INDICES < 110, BATCHES, 4)
    fitted = adata[:100].copy()
    recipe = [{"regress_out": {"covariates": "x"}}]
    stream = dr.Stream.init(tmp_path / "stream", fitted, n_components=3, recipe=recipe)
    for method in fit_regression(fitted).transform, stream.append:
        with pytest.raises(dr.InputError, match="10 sample.*'4' for cell110.*fit again"):
            method(adata[100:].copy())
    stream.append(adata[100:110].copy())
    assert stream.status()["samples"] == 110


@pytest.mark.parametrize(
    "step",
    [
        {"regress_out": {"covariates": "x"}},
        {"variable_features": {"batch_key": "x", "flavor": "variance"}},
    ],
)
def test_plan_raises_when_level_count_exceeds_budget(step):
    data = make_anndata(sp.random(1000, 30_000, 1e-4, "csr", rng=0))
    data.obs["x"] = np.arange(1000) % 500
    with pytest.raises(dr.InputError, match="Raise --memory"):
        dr.PCA(3, recipe=[step], memory="600MB").plan(data)
    data.obs["x"] %= 5
    assert "of a budget of 600MB" in str(dr.PCA(3, recipe=[step], memory="600MB").plan(data))


@pytest.mark.parametrize(
    ("name", "level_count", "expected_type"),
    [
        ("age", 16, "numeric"),
        ("Age (years)", 16, "numeric"),
        ("n_genes", 16, "numeric"),
        ("age", 3, "categorical"),
        ("age_group", 8, "categorical"),
        ("plate", 16, "categorical"),
    ],
)
def test_integer_covariate_type_depends_on_name_and_level_count(
    adata, name, level_count, expected_type
):
    adata.obs[name] = column = 60 + INDICES % level_count
    model = fit_regression(adata, covariates=name)
    assert_models_close(
        model, compute_reference_pca(compute_residuals(adata.X, **{expected_type: [column]}), 3)
    )


@pytest.mark.parametrize("is_concatenated", [False, True])
def test_missing_covariate_chunk_warns(adata, tmp_path, is_concatenated):
    adata.obs["x"] = pd.Categorical(BATCHES)
    paths = [write_adata(adata, tmp_path / "damaged.zarr")]
    for path in (paths[0] / "obs/x/codes").rglob("0"):
        path.unlink()
    if is_concatenated:
        adata.obs_names += "b"
        adata.obs["x"] = pd.Categorical([4] * SAMPLE_COUNT)
        paths.append(write_adata(adata, tmp_path / "intact.zarr"))
    with pytest.warns(dr.DimredWarning, match="'x' has no stored data for 1 of its chunks"):
        fit_regression(dr.open(paths))
