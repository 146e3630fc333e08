"""Projection of new genotypes onto a fitted model, and variant matching."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from helpers.common import (
    allow_dominant_samples,
    allow_warning,
    assert_models_close,
    compute_reference_pca,
)
from helpers.genotypes import (
    compute_genotype_pca,
    impute_missing_calls,
    make_sample_ids,
    make_variant_table,
    read_bed,
    simulate_genotypes,
    standardize_calls,
    write_bed,
    write_pgen,
)

COMPLEMENTS = str.maketrans("ACGT", "TGCA")


@pytest.fixture
def panel(rng, tmp_path):
    """Return a model fitted on 90 samples, their calls, and the calls of 90 new samples."""
    calls = simulate_genotypes(rng, 180, 3000, fst=0.02)
    return dr.PCA(2).fit(write_bed(tmp_path / "panel", calls[:90])), calls[:90], calls[90:]


def project_calls(model, directory, calls, table=None, names=None, **options):
    return np.asarray(model.transform(write_bed(directory / "new", calls, table, names), **options))


def test_corrected_scores_match_fitted_standard_deviation(panel, tmp_path):
    model, fitted_calls, new_calls = panel
    uncorrected = project_calls(model, tmp_path, new_calls, correct=False)
    fitted_std = np.std(model.scores_, 0)
    assert_allclose(
        uncorrected, standardize_calls(new_calls, fitted_calls) @ model.components_.T, atol=1e-9
    )
    assert (uncorrected.std(0) < 0.65 * fitted_std).all()
    assert_allclose(project_calls(model, tmp_path, new_calls).std(0), fitted_std, 0.1)
    assert_allclose(
        project_calls(model, tmp_path, new_calls[7:8]),
        project_calls(model, tmp_path, new_calls)[7:8],
    )


@allow_dominant_samples
def test_hapmap_projection_preserves_scale_and_populations(reference_data, tmp_path):
    directory = reference_data / "genotypes/hapmap3"
    rng = np.random.default_rng(1)
    ratios = []
    calls, table = read_bed(directory / "hapmap3")
    for _ in range(10):
        fitted_indices, new_indices = np.array_split(rng.permutation(len(calls)), 2)
        model = dr.PCA().fit(write_bed(tmp_path / "old", calls[fitted_indices], table))
        projected = project_calls(model, tmp_path, calls[new_indices], table)
        ratios.append(projected.std(0) / np.std(model.scores_, 0))
    assert_allclose(np.mean(ratios, 0)[:5], 1, 0.15)

    # With half of their calls missing, samples keep their nearest population center.
    populations = pd.read_csv(directory / "labels.tsv", sep="\t").POP.to_numpy()
    centers = (
        pd.DataFrame(np.asarray(model.scores_)[:, :5]).groupby(populations[fitted_indices]).mean()
    )
    distinct_centers = centers.loc[["CEU", "CHB", "GIH", "MEX", "MKK", "YRI"]].to_numpy()
    half_missing_calls = np.where(rng.random(calls.shape) < 0.5, np.nan, calls)
    # A fitted sample with changed calls is recognized by its identifier.
    names = np.array(make_sample_ids(len(calls), "t"))
    names[fitted_indices] = make_sample_ids(len(fitted_indices))
    full_scores, half_call_scores = (
        project_calls(model, tmp_path, values, table, names.tolist())[:, :5]
        for values in (calls, half_missing_calls)
    )
    nearest = [
        np.linalg.norm(values[:, None] - distinct_centers, axis=2).argmin(1)
        for values in (full_scores, half_call_scores)
    ]
    assert np.mean(nearest[0] == nearest[1]) > 0.98
    for indices in fitted_indices, new_indices:
        assert_allclose(
            np.sum(half_call_scores[indices] * full_scores[indices], 0)
            / np.sum(full_scores[indices] ** 2, 0),
            1,
            0.05,
        )


def test_fitted_samples_are_recognized_by_calls(rng, panel, tmp_path, invoke_cli):
    model, fitted_calls, new_calls = panel
    model.save(tmp_path / "model.zarr")
    # A child has one allele from a fitted parent.
    child = rng.binomial(1, impute_missing_calls(fitted_calls)[:5] / 2) + rng.binomial(
        1, impute_missing_calls(new_calls)[:5] / 2
    )
    mixed = np.vstack([new_calls[:5], child, fitted_calls[::-1]])
    write_bed(tmp_path / "mixed", mixed)
    stdout = invoke_cli("project", "model.zarr", "mixed", "-o", "out.zarr").stdout
    assert "90 sample(s) have the calls of fitted samples" in stdout
    projected = xr.open_zarr(tmp_path / "out.zarr").scores
    assert_allclose(projected[10:], np.asarray(model.scores_)[::-1], atol=1e-9)
    assert_allclose(
        projected[:5], project_calls(model, tmp_path, new_calls, names=make_sample_ids(90, "t"))[:5]
    )


def test_missing_calls_and_absent_variants_do_not_shrink_scores(rng, panel, tmp_path):
    model, fitted_calls, new_calls = panel
    for calls in fitted_calls, new_calls:
        full_scores = project_calls(model, tmp_path, calls)
        is_present = rng.random(3000) < 0.6
        half_call_scores = project_calls(
            model, tmp_path, np.where(rng.random(calls.shape) < 0.5, np.nan, calls)
        )
        with pytest.warns(dr.DimredWarning, match="missing call"):
            subset_scores = project_calls(
                model, tmp_path, calls[:, is_present], make_variant_table(3000)[is_present]
            )
        for projected in half_call_scores, subset_scores:
            assert np.sum(projected * full_scores) / np.sum(full_scores**2) == pytest.approx(
                1, abs=0.07
            )


@pytest.mark.exhaustive
@pytest.mark.parametrize("renamed", ["nothing", "identifiers", "positions"])
def test_allele_swaps_strand_flips_and_reordering_preserve_scores(
    rng, panel, tmp_path, renamed, invoke_cli
):
    model, fitted_calls, new_calls = panel
    calls = np.vstack([fitted_calls[:3], new_calls[:10]])
    table = make_variant_table(3000)
    expected = project_calls(model, tmp_path, calls)
    is_swapped, is_flipped = rng.random((2, 3000)) < 0.3
    table.loc[is_swapped, ["ref", "alt"]] = table.loc[is_swapped, ["alt", "ref"]].to_numpy()
    for column in "ref", "alt":
        table.loc[is_flipped, column] = (
            table.loc[is_flipped, column].str.translate(COMPLEMENTS).str.lower()
        )
    table.chrom = "chr" + table.chrom.astype(str)
    if renamed == "identifiers":
        table = table.assign(id=".")
    elif renamed == "positions":
        table = table.assign(pos=table.pos + 1000)
    order = rng.permutation(3000)
    write_bed(tmp_path / "new", np.where(is_swapped, 2 - calls, calls)[:, order], table.iloc[order])
    model.save(tmp_path / "model.zarr")
    completed = invoke_cli("project", "model.zarr", "new", "-o", "out.zarr")
    assert completed.returncode == 0, completed.stderr
    result = xr.open_zarr(tmp_path / "out.zarr")
    assert_allclose(result.scores, expected, atol=1e-9)
    counts = result.projection["variants"]
    assert (counts["swapped"], counts["flipped"]) == (is_swapped.sum(), is_flipped.sum())
    assert counts["by_position"] == (3000 if renamed == "identifiers" else 0)


def test_strand_ambiguous_and_mismatched_sites_are_excluded(rng, tmp_path):
    calls = simulate_genotypes(rng, 70)
    table = make_variant_table(400, ref=["T"] * 50 + ["G"] * 350)
    model = dr.PCA(2).fit(write_bed(tmp_path / "x", calls[:60], table))
    new_calls = calls[60:]
    swapped = table.rename(columns={"ref": "alt", "alt": "ref"})[table.columns]
    assert_allclose(
        project_calls(model, tmp_path, 2 - new_calls, swapped),
        project_calls(model, tmp_path, new_calls, table),
    )

    changed = table.copy()
    changed.loc[50, "alt"] = "GA"
    changed.loc[399, ["ref", "alt"]] = ["C", "T"]
    with pytest.warns(dr.DimredWarning, match="lacks 51 of the 400"):
        expected = project_calls(model, tmp_path, new_calls[:, 51:], table[51:])
        assert_allclose(project_calls(model, tmp_path, new_calls, changed), expected)


def test_plink1_missing_allele_code_matches_any_allele(panel, tmp_path):
    model, _, new_calls = panel
    sample_calls = new_calls[:1]
    table = make_variant_table(3000)
    table.loc[sample_calls[0] == 2, "ref"] = "A"
    table.loc[sample_calls[0] != 1, "alt"] = "0"
    table.loc[np.isnan(sample_calls[0]), "ref"] = "0"
    assert_allclose(
        project_calls(model, tmp_path, sample_calls % 2, table),
        project_calls(model, tmp_path, sample_calls),
    )


def test_project_rest_matches_separate_fit_and_transform(panel, tmp_path, invoke_cli):
    model, fitted_calls, new_calls = panel
    write_bed(tmp_path / "all", np.vstack([fitted_calls, new_calls]))
    (tmp_path / "unrelated").write_text("\n".join(make_sample_ids(90)))
    flags = "pca all -k 2 --keep unrelated --project-rest -o out.zarr"
    assert invoke_cli(*flags.split()).returncode == 0
    result = xr.open_zarr(tmp_path / "out.zarr")
    assert_array_equal(result.fitted, np.arange(180) < 90)
    assert_allclose(
        result.scores,
        np.vstack([model.scores_, project_calls(model, tmp_path, new_calls)]),
        atol=1e-9,
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("variant_count", "state"), [(200, "exact"), (5000, "sketch")])
@allow_warning("already in the stream")
def test_genotype_stream_matches_batch_fit(rng, tmp_path, variant_count, state):
    calls = simulate_genotypes(rng, 150, variant_count)
    table = make_variant_table(variant_count)
    half = variant_count // 2
    initial_paths = [
        write_bed(tmp_path / f"a{i}", calls[:61, columns], table[columns])
        for i, columns in enumerate(np.s_[:half, half:])
    ]
    recipe = [{"filter_variants": {"min_maf": 0.2}}, {"ld_prune": {"r2": 0.3}}, "scale_genotypes"]
    stream = dr.Stream.init(
        tmp_path / "s", *initial_paths, n_components=2, recipe=recipe, memory="500MB"
    )
    swapped = table.rename(columns={"ref": "alt", "alt": "ref"})[table.columns]
    stream.append(write_bed(tmp_path / "b", 2 - calls[61:62, ::-1], swapped[::-1]))
    with pytest.warns(dr.DimredWarning, match="missing call"):
        stream.append(write_pgen(tmp_path / "c", calls[62:, 10:], table[10:]))
    assert stream.append(write_bed(tmp_path / "d", calls[61:62])).repeated
    calls[62:, :10] = np.nan

    combined_path = write_bed(tmp_path / "all", calls)
    assert_models_close(stream.snapshot(), dr.PCA(2, recipe=recipe).fit(combined_path))
    assert_models_close(dr.PCA(2).fit(stream), compute_genotype_pca(calls, 2))
    model = stream.model(frozen=True)
    status = stream.status(drift=True)
    kept = calls[:, table.id.isin(model.feature_names_)]
    frozen = compute_reference_pca(standardize_calls(impute_missing_calls(kept, kept[:61])), 2)
    assert_models_close(stream.snapshot(frozen=True), frozen)
    assert_allclose(model.transform(combined_path), frozen.scores_, atol=1e-8)
    assert_allclose(
        status["explained_variance"], frozen.explained_variance_, 1e-9 if state == "exact" else 0.02
    )
    assert (status["state"], status["refit_features"]["added"] > 0) == (state, True)
    with pytest.raises(dr.InputError, match="not a genotype file"):
        stream.append(impute_missing_calls(calls))


def test_sequential_identifiers_do_not_override_loci(panel, tmp_path):
    model, _, new_calls = panel
    with pytest.warns(dr.DimredWarning, match="lacks 1 of"):
        expected = project_calls(model, tmp_path, new_calls[:, 1:], make_variant_table(3000)[1:])
        renumbered = make_variant_table(3000)[1:].assign(id=make_variant_table(2999).id.to_numpy())
        assert_allclose(project_calls(model, tmp_path, new_calls[:, 1:], renumbered), expected)


def test_regenotyped_fitted_sample_is_not_inflated(rng, panel, tmp_path):
    model, fitted_calls, new_calls = panel
    regenotyped = np.where(rng.random(fitted_calls.shape) < 0.05, new_calls, fitted_calls)
    assert_allclose(
        project_calls(model, tmp_path, regenotyped).std(0), np.std(model.scores_, 0), 0.07
    )
    with pytest.raises(dr.InputError, match="from 0 to 2"):
        model.transform(np.nan_to_num(new_calls, nan=-1))


def test_project_overrides_fitted_mind_threshold(rng, tmp_path, invoke_cli):
    calls = simulate_genotypes(rng)
    write_bed(tmp_path / "x", calls)
    calls[:9, :200] = np.nan
    write_bed(tmp_path / "y", calls)
    invoke_cli("pca", "x", "--mind", 0.1, "-o", "x.zarr")
    for extra_flags, expected_count in ([], "52 of 61"), (["--mind", 0.9], "61,"):
        completed = invoke_cli(
            "project", "x.zarr", "y", "-o", "y.zarr", "--overwrite", *extra_flags
        )
        assert f"Samples:  {expected_count}" in completed.stdout
