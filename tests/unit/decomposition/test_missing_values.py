"""The option `missing`: mean and EM imputation in a fit, and in the projection of new samples."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.decomposition import em, missing_values
from helpers.common import compute_reference_pca, make_anndata, override_block_size
from helpers.genotypes import compute_genotype_pca, simulate_genotypes, write_bed
from helpers.memory import measure_peak_memory, requires_linux

STANDARD_DEVIATIONS = np.array([30.0, 20, 12])
TALL, WIDE = (400, 60), (80, 500)


def simulate_table(rng, shape, noise=1.0):
    """Return three components with `STANDARD_DEVIATIONS`, plus noise and feature offsets."""
    loadings = np.linalg.qr(rng.standard_normal((shape[1], len(STANDARD_DEVIATIONS)))).Q
    signal = (
        rng.standard_normal((shape[0], len(STANDARD_DEVIATIONS))) * STANDARD_DEVIATIONS @ loadings.T
    )
    return signal + noise * rng.standard_normal(shape) + rng.uniform(20, 40, shape[1])


def remove_values(rng, values, rates=(0.05, 0.6)):
    """Return `values` with NaN at random entries. The samples alternate between the `rates`."""
    is_missing = rng.random(values.shape) < np.resize(rates, len(values))[:, None]
    return np.where(is_missing, np.nan, values)


def merge_batches(rng, values):
    """Return `values` as two batches, each of which lacks a different 30% of the features."""
    feature_groups = np.digitize(rng.random(values.shape[1]), [0.3, 0.6])
    return np.where(np.arange(len(values))[:, None] % 2 == feature_groups, np.nan, values)


def fill_means(values):
    means = np.nanmean(values, axis=0)
    return np.where(np.isnan(values), means, values)


def compute_variances(values):
    return np.linalg.svd(values - values.mean(0), compute_uv=False) ** 2 / (len(values) - 1)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_default_error_names_the_flag(rng):
    values = simulate_table(rng, TALL)
    model = dr.PCA(2).fit(values)
    values[7, 3] = np.nan
    for operation in dr.PCA(2).fit, dr.PCA(2, missing="error").fit, model.transform:
        with pytest.raises(dr.InputError, match="NaN at row 7, column 3.*--missing em"):
            operation(values)


def test_infinity_and_sparse_nan_are_errors(rng):
    values = remove_values(rng, simulate_table(rng, TALL), [0.1])
    with pytest.raises(dr.InputError, match="contains NaN.*dense matrix"):
        dr.PCA(2, missing="mean").fit(sp.csr_array(values))
    values[5, 2] = np.inf
    with pytest.raises(dr.InputError, match="infinity at row 5, column 2"):
        dr.PCA(2, missing="em").fit(values)


def test_sample_without_values_is_an_error_in_a_fit(rng):
    values = simulate_table(rng, TALL)
    values[9] = np.nan
    with pytest.raises(dr.InputError, match="1 sample.* no values.*: 9.*--mind"):
        dr.PCA(2, missing="mean").fit(values)


def test_partial_fit_rejects_imputation(rng):
    with pytest.raises(dr.InputError, match="does not support missing='em'"):
        dr.PCA(2, missing="em").partial_fit(simulate_table(rng, TALL))


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("recipe", ["none", "standardize"])
def test_mean_equals_pca_of_filled_values(rng, shape, recipe):
    values = remove_values(rng, simulate_table(rng, shape), [0.1])
    values[:40] = fill_means(values)[:40]  # Some blocks then have no missing value.
    original = values.copy()
    filled = fill_means(values)
    scale = filled.std(0, ddof=1) if recipe == "standardize" else 1
    expected = compute_reference_pca(filled / scale, 3)
    for data in values, da.from_array(values, (30, 40)):
        with override_block_size(1500):
            model = dr.PCA(3, recipe=recipe, missing="mean").fit(data)
            assert_allclose(model.transform(data), model.scores_, atol=1e-8)
        assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-9)
        assert_allclose(model.components_, expected.components_, atol=1e-8)
    assert_array_equal(model.to_xarray().observed_count, np.isfinite(values).sum(1))
    assert_array_equal(values, original)


def test_mean_is_imputed_after_logarithm_and_selection(rng):
    values = remove_values(rng, np.exp(simulate_table(rng, TALL) / 10), [0.1])
    recipe = ["log1p", {"variable_features": {"n_top": 20, "flavor": "variance"}}]
    with override_block_size(3000):
        model = dr.PCA(3, recipe=recipe, missing="mean").fit(values)
    filled = fill_means(np.log1p(values))
    selected = filled[:, np.argsort(filled.var(0))[-20:]]
    assert_allclose(model.explained_variance_, compute_variances(selected)[:3], rtol=1e-9)


def test_normalization_of_incomplete_totals_warns(rng):
    counts = remove_values(rng, rng.poisson(20, TALL), [0.1])
    with pytest.warns(dr.DimredWarning, match="normalize_total counts a missing value as 0"):
        dr.PCA(2, recipe=["normalize_total", "log1p"], missing="mean").fit(counts)
    with pytest.raises(dr.InputError, match="missing values, but pearson_residuals requires"):
        dr.PCA(2, recipe=["pearson_residuals"], missing="mean").fit(counts)


@pytest.mark.parametrize("missing", ["mean", "em"])
def test_constant_and_empty_features_get_no_loadings(rng, small_blocks, missing):
    values = simulate_table(rng, (100, 30))
    values[:, 0] = 0.1
    values = remove_values(rng, values, [0.1])
    values[:, 1] = np.nan
    model = dr.PCA(3, recipe="standardize", missing=missing).fit(values)
    assert_allclose(model.components_[:, :2], 0, atol=1e-12)
    assert np.isfinite(model.scores_).all()


def test_filters_by_missing_fraction_apply_to_tables(rng):
    values = remove_values(rng, simulate_table(rng, TALL), [0.05])
    values[3, 10:] = values[100:, 5] = np.nan
    recipe = {"name": "none", "mind": 0.5, "geno": 0.5}
    model = dr.PCA(3, recipe=recipe, missing="mean").fit(values)
    expected = compute_variances(fill_means(np.delete(np.delete(values, 3, 0), 5, 1)))
    assert_allclose(model.explained_variance_, expected[:3], rtol=1e-9)


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("recipe", ["none", "standardize"])
def test_em_recovers_variances_of_complete_data(rng, shape, recipe):
    complete = simulate_table(rng, shape)
    values = remove_values(rng, complete)
    model = dr.PCA(5, recipe=recipe, missing="em").fit(values)
    expected = compute_variances(complete / (complete.std(0, ddof=1) if recipe != "none" else 1))
    assert_allclose(model.explained_variance_[:3], expected[:3], rtol=0.03)
    assert_allclose(model.explained_variance_ratio_[:3], expected[:3] / expected.sum(), rtol=0.03)
    assert model.n_significant_components_ == 3
    assert model.report_["missing"]["fraction"] == pytest.approx(np.isnan(values).mean())
    assert_allclose(model.transform(values), model.scores_, atol=1e-8)


def test_em_precedes_regression_and_all_loadings(rng):
    complete = simulate_table(rng, TALL)
    selection = {"select_features": {"keep": [f"gene{index}" for index in range(50)]}}
    recipe = [selection, {"regress_out": {"covariates": ["batch"]}}, "scale"]
    expected, model = (
        dr.PCA(3, recipe=recipe, missing="em", all_loadings=True).fit(make_anndata(values))
        for values in (complete, remove_values(rng, complete))
    )
    assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=0.03)
    assert compute_relative_error(model.all_loadings_, expected.all_loadings_) < 0.05


def test_em_completes_a_matrix_without_noise(rng):
    complete = simulate_table(rng, TALL, noise=0)
    model = dr.PCA(3, missing="em").fit(remove_values(rng, complete))
    assert compute_relative_error(model.inverse_transform(model.scores_), complete) < 1e-4


def test_em_finds_no_component_in_noise(rng):
    model = dr.PCA(3, missing="em").fit(remove_values(rng, rng.standard_normal((200, 100))))
    assert model.report_["missing"]["rank"] == model.n_significant_components_ == 0


@pytest.mark.parametrize("rate", [0.01, 0.3])
def test_em_is_independent_of_blocks_and_solver(rng, rate):
    values = remove_values(rng, simulate_table(rng, TALL), [rate])
    expected = dr.PCA(3, missing="em", workers=1).fit(values)
    for method in "krylov", "tsqr":
        with override_block_size(3000):
            model = dr.PCA(3, missing="em", method=method, workers=2).fit(values)
        assert compute_relative_error(model.scores_, expected.scores_) < 1e-6


def test_em_in_float32_tolerates_a_large_offset(rng, float32_enabled):
    complete = (simulate_table(rng, TALL) + 1e4).astype(np.float32)
    model = dr.PCA(3, missing="em").fit(remove_values(rng, complete))
    expected = compute_variances(complete.astype(np.float64))
    assert_allclose(model.explained_variance_, expected[:3], rtol=0.03)


def test_em_warns_about_its_limits(rng, monkeypatch):
    values = remove_values(rng, simulate_table(rng, TALL))
    with monkeypatch.context() as patch:
        patch.setattr(em, "_MAX_ITERATION_COUNT", 2)
        with pytest.warns(dr.DimredWarning, match="not converged in 2 iterations"):
            dr.PCA(3, missing="em").fit(values)
    monkeypatch.setattr(missing_values, "_MAX_BUDGET_FRACTION", 0)
    with pytest.warns(dr.DimredWarning, match="limits the imputation to 1 component"):
        dr.PCA(3, missing="em").fit(values)


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_saved_em_model_projects_missing_values_and_absent_features(rng, tmp_path, shape):
    complete = pd.DataFrame(simulate_table(rng, (shape[0] + 40, shape[1]))).add_prefix("protein")
    incomplete = complete.mask(np.isnan(remove_values(rng, complete.to_numpy())))
    dr.PCA(3, missing="em").fit(incomplete[40:]).save(tmp_path / "model.zarr")
    model = dr.load(tmp_path / "model.zarr")
    assert model.missing == "em"
    expected = model.transform(complete[:40]).to_numpy()
    assert compute_relative_error(model.transform(incomplete[:40]).to_numpy(), expected) < 0.06

    padded = incomplete[:40].copy()
    padded.iloc[:, :20] = np.nan
    with pytest.warns(dr.DimredWarning, match="lacks 20 .* as a missing value"):
        scores = model.transform(padded.iloc[:, :19:-1])
    assert_allclose(scores, model.transform(padded), atol=1e-9)


@pytest.mark.parametrize("missing", ["mean", "em"])
def test_projected_sample_without_values_gets_nan(rng, missing):
    values = simulate_table(rng, TALL)
    model = dr.PCA(3, missing=missing).fit(values)
    values[1] = np.nan
    with pytest.warns(dr.DimredWarning, match="1 sample.* such as 1, have too few observed"):
        scores = model.transform(values[:3])
    assert np.isnan(scores[1]).all()
    assert_allclose(scores[[0, 2]], model.scores_[[0, 2]], atol=1e-9)


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_mean_warns_only_about_a_pattern(rng, shape):
    complete = simulate_table(rng, shape)
    for rate in 0.02, 0.3:
        model = dr.PCA(6, missing="mean").fit(remove_values(rng, complete, [rate]))
        assert model.report_["missing"]["false_components"] == []
    with pytest.warns(dr.DimredWarning, match="pattern of missing values causes PC.*--missing em"):
        dr.PCA(6, missing="mean").fit(merge_batches(rng, complete))
    with pytest.warns(dr.DimredWarning, match="samples have from .* missing values.*--missing em"):
        dr.PCA(3, missing="mean").fit(remove_values(rng, complete))


def test_command_line_fits_and_projects_a_table(rng, tmp_path, invoke_cli):
    complete = simulate_table(rng, WIDE)
    frame = pd.DataFrame(remove_values(rng, complete).T).add_prefix("s").add_prefix("p", axis=0)
    frame.to_csv(tmp_path / "x.csv", na_rep="NA")
    arguments = "pca", "x.csv", "--samples", "columns", "-k", 3, "-o", "fit.zarr"
    failure = invoke_cli(*arguments)
    assert failure.returncode == 2
    assert "x.csv, line 2" in failure.stderr
    assert "--missing em" in failure.stderr
    assert invoke_cli(*arguments, "--missing", "em").returncode == 0
    assert invoke_cli("project", "fit.zarr", "x.csv", "-o", "new.zarr").returncode == 0
    fitted, projected = (xr.open_zarr(tmp_path / name) for name in ("fit.zarr", "new.zarr"))
    assert_allclose(fitted.explained_variance, compute_variances(complete)[:3], rtol=0.03)
    assert_allclose(projected.scores, fitted.scores, atol=1e-8)
    assert_array_equal(projected.observed_count, frame.count())


@pytest.fixture
def complete_calls(rng):
    return simulate_genotypes(rng, 180, 2500, missing_rate=0)


def test_em_removes_false_components_of_merged_snp_arrays(rng, tmp_path, complete_calls):
    calls = merge_batches(rng, complete_calls)
    path = write_bed(tmp_path / "x", calls)
    with pytest.warns(dr.DimredWarning, match="missing calls causes PC3, PC4.*--missing em"):
        dr.PCA(6).fit(path)
    model = dr.PCA(6, missing="em").fit(path)
    expected = compute_genotype_pca(complete_calls, 2).explained_variance_
    assert_allclose(model.explained_variance_[:2], expected, rtol=0.03)
    assert model.explained_variance_[2] < 1.15 * model.explained_variance_[5]
    assert_array_equal(model.to_xarray().call_count, np.isfinite(calls).sum(1))
    assert_allclose(model.transform(path), model.scores_, atol=1e-4)


def test_em_after_ld_pruning_matches_complete_calls_at_the_same_variants(rng, tmp_path):
    complete = np.repeat(simulate_genotypes(rng, 400, 3000, missing_rate=0), 2, axis=1)
    path = write_bed(tmp_path / "x", remove_values(rng, complete))
    model = dr.PCA(2, recipe=["ld_prune"], missing="em").fit(path)
    is_kept = np.isin(dr.open(path).feature_names, model.feature_names_)
    assert is_kept.sum() <= 3000
    expected = compute_genotype_pca(complete[:, is_kept], 2).explained_variance_
    assert_allclose(model.explained_variance_, expected, rtol=0.03)


def test_em_model_of_genotypes_projects_new_samples(rng, tmp_path, complete_calls):
    calls = remove_values(rng, complete_calls)
    model = dr.PCA(2, missing="em").fit(write_bed(tmp_path / "fitted", calls[30:]))
    expected = compute_genotype_pca(complete_calls[30:], 2).explained_variance_
    assert_allclose(model.explained_variance_, expected, rtol=0.03)
    names = [f"new{index}" for index in range(30)]
    incomplete, complete = (
        np.asarray(model.transform(write_bed(tmp_path / "new", values[:30], sample_ids=names)))
        for values in (calls, complete_calls)
    )
    assert compute_relative_error(incomplete, complete) < 0.12


@pytest.mark.parametrize("shape", [(60, 400), (300, 80)])
@pytest.mark.parametrize("missing", [None, "em"])
def test_genotype_array_with_nan_equals_file(rng, tmp_path, shape, missing):
    calls = simulate_genotypes(rng, *shape, missing_rate=0.1)
    recipe = {"name": "genotype", "maf": 0.1, "geno": 0.15, "mind": 0.15}
    fitted, new = calls[10:], calls[:10]
    file_model = dr.PCA(2, recipe=recipe, missing=missing).fit(write_bed(tmp_path / "x", fitted))
    with override_block_size(4000):
        model = dr.PCA(2, recipe=recipe, missing=missing).fit(fitted)
    # EM stops at a relative change of 1e-3, and the two inputs may differ in their orientation.
    tolerance = 1e-2 if missing else 1e-6
    assert compute_relative_error(model.scores_, np.asarray(file_model.scores_)) < tolerance
    new = new[np.isnan(new).mean(1) < 0.12]
    expected = file_model.transform(
        write_bed(tmp_path / "new", new, sample_ids=list("abcdefghij")[: len(new)])
    )
    assert compute_relative_error(model.transform(new), np.asarray(expected)) < tolerance


def test_explicit_error_rejects_missing_calls(rng, tmp_path):
    path = write_bed(tmp_path / "x", simulate_genotypes(rng))
    with pytest.raises(dr.InputError, match="missing call.*--geno 0"):
        dr.PCA(2, missing="error").fit(path)


@requires_linux
@pytest.mark.long
@pytest.mark.parametrize("shape", [(200_000, 400), (400, 200_000)])
def test_em_stays_within_budget(rng, tmp_path, shape):
    values = rng.standard_normal(shape, np.float32)
    values[::2] += rng.standard_normal(shape[1], np.float32)
    values[rng.random(shape, np.float32) < 0.3] = np.nan
    np.save(tmp_path / "x.npy", values)
    budget = 500_000_000
    arguments = "pca", tmp_path / "x.npy", "-k", 5, "--missing", "em", "-o", tmp_path / "out.zarr"
    assert measure_peak_memory(budget, *arguments) < budget


@pytest.mark.parametrize("true_rank", [3, 14])
def test_em_increases_its_rank_as_needed(rng, true_rank):
    complete = rng.standard_normal((200, true_rank)) @ rng.standard_normal((true_rank, 300))
    complete += rng.standard_normal(complete.shape)
    model = dr.PCA("auto", missing="em").fit(remove_values(rng, complete))
    assert model.report_["missing"]["rank"] == model.n_components_ == true_rank
    assert_allclose(model.explained_variance_, compute_variances(complete)[:true_rank], rtol=0.03)


@pytest.mark.parametrize("shape", [(300, 120), (120, 300)])
@pytest.mark.parametrize("strength_ratio", [10, 100])
def test_em_recovers_weak_components_beside_strong_ones(rng, shape, strength_ratio):
    strengths = np.array([1.3 * strength_ratio, strength_ratio, *np.linspace(1.3, 1, 6)])
    complete = (rng.standard_normal((shape[0], 8)) * strengths) @ rng.standard_normal((8, shape[1]))
    complete += rng.standard_normal(shape)
    model = dr.PCA(12, missing="em").fit(remove_values(rng, complete, rates=(0.3, 0.3)))
    assert model.report_["missing"]["rank"] == 8
    assert_allclose(model.explained_variance_[:8], compute_variances(complete)[:8], rtol=0.03)
