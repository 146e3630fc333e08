"""The number of significant components if the noise variance differs between samples."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import zarr

import dimred_dask as dr
from dimred_dask.decomposition import sample_noise
from helpers.genotypes import simulate_genotypes, write_bed

STRENGTHS = np.array([2, 3, 4, 10])
DEVIATIONS = {
    "lognormal": lambda rng, shape: rng.lognormal(0, 0.5, (shape[0], 1)),
    "two_batches": lambda rng, shape: rng.choice([1, 2], (shape[0], 1)),
    "five_noisy_samples": lambda _, shape: np.where(np.arange(shape[0]) < 5, 3, 1)[:, None],
    "samples_and_features": lambda rng, shape: np.outer(
        *(rng.lognormal(0, 0.5, size) for size in shape)
    ),
}


def make_noise(rng, shape, profile="lognormal"):
    return rng.standard_normal(shape) * DEVIATIONS[profile](rng, shape)


def add_spikes(rng, noise, strengths=STRENGTHS):
    """Add components whose squared singular values are `strengths` times the largest of `noise`."""
    left, right = (np.linalg.qr(rng.standard_normal((n, len(strengths)))).Q for n in noise.shape)
    return noise + left * np.sqrt(strengths) * np.linalg.norm(noise, 2) @ right.T


def fit_noisy(X, sample_weight=None, n_components=20, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"PC\d+ has .* of its variance on sample")
        return dr.PCA(n_components, **options).fit(X, sample_weight=sample_weight)


@pytest.mark.parametrize("shape", [(60, 1000), (150, 150), (1000, 60)])
@pytest.mark.parametrize("profile", DEVIATIONS)
def test_planted_rank_is_found(rng, shape, profile):
    noise = make_noise(rng, shape, profile)
    assert fit_noisy(noise).n_significant_components_ <= 1
    assert abs(fit_noisy(add_spikes(rng, noise)).n_significant_components_ - len(STRENGTHS)) <= 1


@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("shape", [(60, 1000), (200, 150)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_count_is_independent_of_the_encoding(rng, container, shape, is_weighted):
    X = add_spikes(rng, make_noise(rng, shape, "five_noisy_samples")) + 3
    weights = rng.choice([0, 1, 1.5], shape[0], p=[0.1, 0.5, 0.4]) if is_weighted else None
    model = fit_noisy(container(X), weights)
    assert model.report_["n_components_above_permutation"] > len(STRENGTHS)
    assert model.n_significant_components_ == len(STRENGTHS)


def test_poisson_noise_of_unequal_depths_is_not_significant(rng):
    depths = rng.choice([1, 10], (80, 1), p=[0.1, 0.9])
    counts = rng.poisson(depths * rng.lognormal(0, 0.5, 1000))
    model = fit_noisy(counts, recipe=["normalize_total"])
    assert model.report_["n_components_above_permutation"] > 3
    assert model.n_significant_components_ == 0


def test_genotyping_errors_of_some_samples_are_not_significant(rng, tmp_path):
    calls = simulate_genotypes(rng, 150, 4000, missing_rate=0, fst=0.02)
    # Random homozygous calls raise the variances of these samples, and correlate none of them.
    frequencies = calls.mean(0) / 2
    calls[:8] = 2 * (rng.random((8, calls.shape[1])) < frequencies)
    write_bed(tmp_path / "cohort", calls)
    model = fit_noisy(tmp_path / "cohort.bed")
    assert model.report_["n_components_above_permutation"] > 5
    assert model.n_significant_components_ == 2


def test_auto_keeps_the_signal_that_ranks_after_a_noisy_sample(rng):
    X = add_spikes(rng, rng.standard_normal((100, 1000)), np.array([2, 3]))
    X[7] += 5 * rng.standard_normal(1000)
    with pytest.warns(dr.DimredWarning, match="PC1 has .* on sample 7"):
        assert dr.PCA("auto").fit(X).n_components_ == 3


@pytest.mark.parametrize(("strong_count", "noisy_count"), [(0, 6), (4, 1)])
def test_auto_continues_if_the_last_computed_component_is_a_noisy_sample(
    rng, monkeypatch, strong_count, noisy_count
):
    monkeypatch.setattr("dimred_dask.decomposition.options._DEFAULT_COMPONENT_COUNT", 5)
    strengths = np.r_[np.linspace(25, 20, strong_count), 3, 2]
    X = add_spikes(rng, rng.standard_normal((100, 1000)), strengths)
    X[:noisy_count] += 4 * rng.standard_normal((noisy_count, 1000))
    assert fit_noisy(X, n_components="auto").n_components_ == len(strengths) + noisy_count


def test_count_is_a_lower_bound_if_the_last_component_is_a_noisy_sample(rng, tmp_path, invoke_cli):
    X = add_spikes(rng, rng.standard_normal((100, 1000)), np.array([25, 2]))
    X[7] += 4 * rng.standard_normal(1000)
    fit_noisy(X, n_components=2).save(tmp_path / "r.zarr")
    assert "at least 1 component(s) above the noise" in invoke_cli("info", "r.zarr").stdout


@pytest.mark.parametrize(
    ("max_fraction", "expected_passes"),
    [(1 / 4, ["Gram matrix", "scores"]), (0, ["Gram matrix", "sample noise", "scores"])],
)
def test_scores_come_from_the_same_pass_if_they_fit(
    rng, monkeypatch, max_fraction, expected_passes
):
    monkeypatch.setattr(sample_noise, "_MAX_SCORES_FRACTION", max_fraction)
    X = add_spikes(rng, make_noise(rng, (400, 60), "five_noisy_samples"))
    model = fit_noisy(X, method="gram", whiten=True)
    assert [stage["name"] for stage in model.report_["stages"]] == expected_passes
    assert model.n_significant_components_ == len(STRENGTHS)
    np.testing.assert_allclose(model.scores_, model.transform(X), atol=1e-10)


def test_strong_components_need_no_second_pass(rng, tmp_path, monkeypatch):
    monkeypatch.setattr("dimred_dask.decomposition.planner.MAX_SINGLE_USE_CACHE_BYTES", 0)
    X = add_spikes(rng, rng.standard_normal((2000, 30)), np.array([20, 30]))
    zarr.create_array(tmp_path / "X.zarr", data=X, compressors=None)
    model = dr.PCA(5, method="gram").fit(tmp_path / "X.zarr")
    assert (model.n_significant_components_, model.report_["passes"]) == (2, 1)
