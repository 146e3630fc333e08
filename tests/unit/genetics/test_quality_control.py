"""Kinship, the removal of relatives and the Hardy-Weinberg test, against NumPy and PLINK 2."""

import subprocess
from fractions import Fraction
from math import factorial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.genetics import kinship
from dimred_dask.genetics.unrelated_set import select_unrelated
from dimred_dask.kernels.hardy_weinberg import compute_p_values
from helpers.common import allow_dominant_samples, allow_warning
from helpers.genotypes import (
    compute_genotype_pca,
    requires_plink,
    simulate_genotypes,
    write_bed,
    write_pgen,
)

CUTOFF = 0.0884

allow_uneven_call_rates = allow_warning("Mean imputation moves each sample")


@pytest.fixture(scope="module")
def cohort():
    """Calls of 150 samples, with a duplicate, two families and uneven rates of missing calls."""
    rng = np.random.default_rng(0)
    calls = simulate_genotypes(rng, 150, 9000, missing_rate=0, fst=0.05)
    for child, *parents in (140, 0, 3), (9, 0, 3), (70, 0, 3), (71, 140, 6), (30, 133, 136):
        calls[child] = rng.binomial(1, calls[parents] / 2).sum(0)
    calls[149] = calls[20]
    calls[rng.random(calls.shape) < rng.choice([0, 0.02, 0.4], (150, 1))] = np.nan
    return calls


def compute_reference_pairs(calls, cutoff):
    """Evaluate equation 11 of Manichaikul and others (2010) for each pair."""
    is_called = np.isfinite(calls).astype(float)
    low, heterozygous, high = ((calls == count).astype(float) for count in range(3))
    opposite = low @ high.T + high @ low.T
    counts = heterozygous @ is_called.T
    smaller = np.minimum(counts, counts.T)
    with np.errstate(divide="ignore", invalid="ignore"):
        kinships = (heterozygous @ heterozygous.T - 2 * opposite) / (2 * smaller)
        kinships += 0.5 - (counts + counts.T) / (4 * smaller)
    first, second = np.nonzero(np.triu(kinships > cutoff, 1))
    return first, second, kinships[first, second]


@pytest.fixture
def found_pairs(monkeypatch):
    """A list that receives the pairs of each search."""
    results = []
    find_related_pairs = kinship.find_related_pairs

    def find_and_record(*arguments):
        pairs, homozygous_samples = find_related_pairs(*arguments)
        results.append(pairs)
        return pairs, homozygous_samples

    monkeypatch.setattr(kinship, "find_related_pairs", find_and_record)
    return results


def assert_pairs_equal(pairs, expected):
    assert len(pairs)
    assert_array_equal(pairs["first"], expected[0])
    assert_array_equal(pairs["second"], expected[1])
    assert_allclose(pairs["kinship"], expected[2], atol=1e-12)


@pytest.mark.parametrize(("tile_size", "cutoff"), [(7, CUTOFF), (1024, CUTOFF), (64, 0.0107)])
@allow_uneven_call_rates
def test_fit_leaves_no_related_pair(cohort, tmp_path, monkeypatch, found_pairs, tile_size, cutoff):
    monkeypatch.setattr(kinship, "_MAX_TILE_SAMPLES", tile_size)
    model = dr.PCA(2, recipe={"king_cutoff": cutoff, "remove": ["s9"]}, tol=1e-6)
    model.fit(write_bed(tmp_path / "cohort", cohort))
    calls = cohort.copy()
    calls[9] = np.nan
    assert_pairs_equal(found_pairs[0], compute_reference_pairs(calls, cutoff))
    kept_calls = cohort[[int(name[1:]) for name in model.sample_names_]]
    assert len(compute_reference_pairs(kept_calls, cutoff)[0]) == 0
    expected = compute_genotype_pca(kept_calls, 2)
    assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-5)


@pytest.mark.parametrize("is_file", [False, True])
@allow_dominant_samples
def test_uncertain_dosages_count_as_missing_calls(cohort, tmp_path, found_pairs, is_file):
    calls = cohort[::10, :2000]
    dosages = np.where(np.isnan(calls), 0.7, np.abs(calls - 0.05))
    data = write_pgen(tmp_path / "cohort", dosages) if is_file else dosages
    dr.PCA(2, recipe={"name": "genotype", "king_cutoff": CUTOFF}).fit(data)
    assert_pairs_equal(found_pairs[0], compute_reference_pairs(calls, CUTOFF))


@allow_dominant_samples
def test_samples_without_heterozygous_calls_cause_a_warning(cohort, tmp_path):
    calls = cohort[40:60, :2000].copy()
    calls[5] = 2 * (calls[5] > 0)
    with pytest.warns(dr.DimredWarning, match=r"1 sample\(s\), such as s5, have no heterozygous"):
        model = dr.PCA(2, recipe=["filter_relatives"]).fit(write_bed(tmp_path / "cohort", calls))
    assert model.n_samples_ == 20


def test_incremental_fit_rejects_the_step(cohort, tmp_path):
    with pytest.raises(dr.InputError, match="cannot have .*--king-cutoff"):
        dr.Stream.init(
            tmp_path / "stream", write_bed(tmp_path / "x", cohort), recipe={"king_cutoff": 0.1}
        )


@allow_uneven_call_rates
def test_spilled_blocks_give_the_same_pairs(cohort, tmp_path, monkeypatch, found_pairs):
    # This budget leaves no memory for the cache, and only enough for tiles of a few samples.
    monkeypatch.setattr(kinship, "_BUDGET_FRACTION", 1e-4)
    model = dr.PCA(2, recipe={"king_cutoff": CUTOFF}, memory="1GB", workers=2)
    model.fit(write_bed(tmp_path / "cohort", cohort))
    assert_pairs_equal(found_pairs[0], compute_reference_pairs(cohort, CUTOFF))


def test_too_many_related_pairs_exceed_the_budget(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(kinship, "_BYTES_PER_RELATED_PAIR", 10**7)
    with pytest.raises(dr.BudgetError, match="pairs of samples have a kinship above 0,"):
        dr.PCA(2, recipe={"king_cutoff": 0}, memory="1GB").fit(write_bed(tmp_path / "x", cohort))


@pytest.mark.parametrize(
    ("pairs", "removed"),
    [
        ([], []),
        ([(1, 4)], [4]),
        ([(0, 1), (0, 2)], [0]),  # A child and its two parents.
        ([(0, 1), (0, 2), (1, 2)], [0, 2]),
        ([(0, 1), (1, 2), (2, 3), (3, 4)], [1, 3]),
    ],
)
def test_greedy_selection_keeps_the_most_samples(pairs, removed):
    first, second = np.array(pairs, int).reshape(-1, 2).T
    assert np.flatnonzero(~select_unrelated(first, second, 5)).tolist() == removed


def compute_exact_p_value(heterozygous, first, second):
    def compute_weight(shift):
        counts = heterozygous + 2 * shift, first - shift, second - shift
        return Fraction(
            2 ** counts[0], factorial(counts[0]) * factorial(counts[1]) * factorial(counts[2])
        )

    weights = list(map(compute_weight, range(-(heterozygous // 2), min(first, second) + 1)))
    observed_weight = compute_weight(0)
    return float(sum(weight for weight in weights if weight <= observed_weight) / sum(weights))


def test_p_values_equal_exact_rational_arithmetic(rng):
    counts = [*np.ndindex(7, 7, 7), *rng.integers(100, size=(20, 3)).tolist(), (0, 200, 200)]
    expected = [compute_exact_p_value(*row) for row in counts]
    assert_allclose(compute_p_values(np.array(counts, float)), expected, rtol=1e-10)


def test_p_values_underflow_to_zero_in_large_cohorts():
    counts = np.array([[0, 3e5, 2e5], [5e5, 0, 0], [250_000, 125_000, 125_000]])
    assert_allclose(compute_p_values(counts), [0, 0, 1])


@pytest.mark.parametrize("keep_fewhet", [False, True])
def test_hwe_removes_variants_below_the_p_value(cohort, keep_fewhet):
    calls = np.nan_to_num(cohort[:40, :200], nan=0.5)
    counts = np.array([(calls == count).sum(0) for count in (1, 0, 2)]).T
    is_kept = np.array([compute_exact_p_value(*row) >= 0.2 for row in counts.tolist()])
    if keep_fewhet:
        frequencies = (counts[:, 0] / 2 + counts[:, 1]) / counts.sum(1)
        is_kept |= counts[:, 0] / counts.sum(1) < 2 * frequencies * (1 - frequencies)
    recipe = [{"filter_variants": {"hwe": 0.2, "keep_fewhet": keep_fewhet}}]
    assert_array_equal(dr.PCA(2, recipe=recipe).fit(calls).feature_names_, np.flatnonzero(is_kept))


@requires_plink
@pytest.mark.parametrize("cutoff", [CUTOFF, 0.005])
@allow_uneven_call_rates
def test_samples_variants_and_coefficients_match_plink(cohort, tmp_path, found_pairs, cutoff):
    path = write_bed(tmp_path / "cohort", cohort)
    command = f"plink2 --bfile cohort --maf 0.1 --hwe 0.01 --king-cutoff {cutoff} --write-snplist"
    command += f" --make-king-table --king-table-filter {cutoff} --memory 640"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    model = dr.PCA(2, recipe={"maf": 0.1, "hwe": 0.01, "king_cutoff": cutoff}).fit(path)
    assert model.feature_names_.tolist() == (tmp_path / "plink2.snplist").read_text().split()
    kept = pd.read_csv(tmp_path / "plink2.king.cutoff.in.id", sep="\t")
    assert model.sample_names_.tolist() == kept["IID"].tolist()
    table = pd.read_csv(tmp_path / "plink2.kin0", sep="\t")
    pairs = np.sort(found_pairs[0], order=["second", "first"])
    assert_allclose(pairs["kinship"], table["KINSHIP"], rtol=1e-5)
