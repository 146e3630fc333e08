"""The number of significant components, compared with planted ranks and with permutation."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr

import dimred_dask as dr
from dimred_dask.decomposition.significance import VarianceProfile, compute_noise_threshold
from helpers.genotypes import simulate_genotypes, standardize_calls, write_bed


def make_spiked_matrix(rng, shape, strengths):
    """Return noise with unequal column variances, plus one rank-1 spike for each of `strengths`.

    A strength is the spike's squared singular value, relative to the largest of the noise.
    """
    noise = rng.standard_normal(shape) * rng.lognormal(0, 0.4, shape[1])
    left, right = (np.linalg.qr(rng.standard_normal((size, len(strengths)))).Q for size in shape)
    return noise + left * np.sqrt(strengths) * np.linalg.norm(noise, 2) @ right.T


def count_by_permutation(rng, A, repeat_count):
    """Count the singular values above the 95th percentile of the largest after permutation."""
    A = A - A.mean(0)
    maxima = [np.linalg.norm(rng.permuted(A, axis=0), 2) for _ in range(repeat_count)]
    return np.count_nonzero(np.linalg.svdvals(A) > np.quantile(maxima, 0.95))


@pytest.mark.parametrize(("row_count", "column_count"), [(50, 4000), (300, 300), (10**7, 20)])
def test_threshold_of_equal_variances_is_that_of_tracy_and_widom(row_count, column_count):
    root_sum = np.sqrt(row_count) + np.sqrt(column_count)
    scale = root_sum * np.cbrt(row_count**-0.5 + column_count**-0.5)
    threshold = compute_noise_threshold(
        VarianceProfile.from_variances(np.full(column_count, 4.0)),
        VarianceProfile(np.ones(1), np.array([row_count])),
    )
    assert (threshold / 4 - root_sum**2) / scale == pytest.approx(0.98, abs=0.1)


def test_threshold_of_unequal_rows_and_columns_matches_simulation(rng):
    rows, columns = np.repeat([1.0, 9.0], [60, 20]), rng.uniform(0.2, 3, 120)
    noise = rng.standard_normal((200, 80, 120)) * np.sqrt(np.outer(rows, columns))
    maxima = np.linalg.eigvalsh(noise @ noise.mT)[:, -1]
    threshold = compute_noise_threshold(*map(VarianceProfile.from_variances, (columns, rows)))
    assert threshold == pytest.approx(np.quantile(maxima, 0.95), rel=0.03)


@pytest.mark.parametrize("shape", [(60, 900), (200, 200), (900, 80)])
@pytest.mark.parametrize("strengths", [[2, 3, 4], [2, 3, 10, 100, 1000]])
@pytest.mark.parametrize("recipe", ["none", "standardize"])
def test_planted_rank_is_found(rng, shape, strengths, recipe):
    X = make_spiked_matrix(rng, shape, np.array(strengths))
    assert dr.PCA(20, recipe=recipe).fit(X).n_significant_components_ == len(strengths)


@pytest.mark.parametrize("recipe", ["none", "standardize"])
def test_noise_rarely_has_a_significant_component(rng, recipe):
    counts = [
        dr.PCA(5, recipe=recipe)
        .fit(make_spiked_matrix(rng, (40, 200), []))
        .n_significant_components_
        for _ in range(40)
    ]
    assert max(counts) <= 1
    assert sum(counts) <= 5  # The level of the test is 5%, so two are expected.


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("method", ["gram", "krylov"])
def test_auto_equals_a_fit_with_the_significant_count(rng, container, method):
    X = make_spiked_matrix(rng, (150, 90), np.array([9, 6, 4, 3]))
    model = dr.PCA("auto", method=method, tol=1e-8).fit(container(X))
    expected = dr.PCA(4).fit(X)
    assert model.n_components_ == model.n_significant_components_ == 4
    np.testing.assert_allclose(model.explained_variance_, expected.explained_variance_)
    np.testing.assert_allclose(model.scores_, expected.scores_, atol=1e-5)


def test_auto_computes_more_than_the_default_count(rng, tmp_path, invoke_cli):
    calls = simulate_genotypes(rng, 280, 1500, population_count=14)
    write_bed(tmp_path / "cohort", calls)
    output = invoke_cli("pca", "cohort.bed", "-k", "auto", "-o", "r.zarr")
    assert "13 component(s) above the noise" in output.stdout
    assert count_by_permutation(rng, standardize_calls(calls), 3) == 13
    assert xr.open_zarr(tmp_path / "r.zarr")["scores"].shape == (280, 13)
    model = dr.load(tmp_path / "r.zarr")
    assert (model.n_components, model.n_significant_components_) == ("auto", 13)


def test_auto_keeps_one_component_of_noise(rng):
    with pytest.warns(dr.DimredWarning, match="no component is above the noise"):
        model = dr.PCA("auto").fit(make_spiked_matrix(rng, (100, 60), np.array([])))
    assert (model.n_components_, model.n_significant_components_) == (1, 0)


def test_unequal_weights_do_not_make_noise_significant(rng):
    weights = np.repeat([1, 19], [190, 10])
    model = dr.PCA(15).fit(rng.standard_normal((200, 1000)), sample_weight=weights)
    assert model.n_significant_components_ == 0


def test_partial_fit_reports_the_count_but_rejects_auto(rng):
    X = make_spiked_matrix(rng, (300, 50), np.array([5, 3]))
    assert dr.PCA(6).partial_fit(X[:100]).partial_fit(X[100:]).n_significant_components_ == 2
    with pytest.raises(dr.InputError, match="does not support n_components='auto'"):
        dr.PCA("auto").partial_fit(X)


def test_count_on_leukemia_expression_agrees_with_permutation(rng, reference_data):
    X = pd.read_csv(reference_data / "bulk/ALL/expression.csv.gz", index_col=0).T.to_numpy()
    expected = count_by_permutation(rng, X, 10)
    assert dr.PCA().fit(X).n_significant_components_ == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize(("recipe", "expected"), [("scanpy", 12), ("pearson", 5)])
def test_count_on_blood_cells_agrees_with_permutation(reference_data, recipe, expected):
    # `expected` is the result of `count_by_permutation` for the preprocessed matrix.
    model = dr.PCA(20, recipe=recipe).fit(reference_data / "single_cell/pbmc3k/counts.h5ad")
    assert model.n_significant_components_ == pytest.approx(expected, rel=0.2)
