"""Least-squares projection, shrinkage correction, sample recognition and privacy of results."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.decomposition import genotype_projection
from dimred_dask.genetics.sample_identity import NOT_FITTED, FittedSamples
from helpers.common import allow_dominant_samples, allow_warning
from helpers.genotypes import (
    compute_variant_means,
    make_sample_ids,
    make_variant_table,
    read_bed,
    simulate_genotypes,
    simulate_linked_genotypes,
    standardize_calls,
    write_bed,
    write_pgen,
)


def project_calls(model, directory, calls, table=None, **options):
    path = write_bed(directory / "new", calls, table, make_sample_ids(len(calls), "new"))
    return np.asarray(model.transform(path, **options))


def solve_least_squares(components, values, calls):
    is_called = np.isfinite(calls)
    return np.array(
        [
            np.linalg.lstsq(components.T[mask], row[mask])[0]
            for row, mask in zip(values, is_called, strict=True)
        ]
    )


def read_all_text(path):
    """Return the attributes and text arrays of a store as one string."""
    group = zarr.open_group(path, mode="r")
    arrays = [array for _, array in group.members(max_depth=None) if isinstance(array, zarr.Array)]
    return str(dict(group.attrs)) + "".join(str(array[...].tolist()) for array in arrays)


@pytest.mark.parametrize("write", [write_bed, write_pgen])
def test_missing_calls_and_absent_variants_are_solved_by_least_squares(
    rng, tmp_path, monkeypatch, write
):
    calls = simulate_genotypes(rng, 110, 600, population_count=4)
    fitted = calls[:80]
    new = calls[80:]
    model = dr.PCA(4).fit(write_bed(tmp_path / "fitted", fitted))
    new[:20, model.components_[0] * model.components_[1] > 0] = np.nan
    if write is write_pgen:
        new = np.clip(new + rng.choice([-0.25, 0.25], new.shape), 0, 2)
    path = write(tmp_path / "new", new[:, 50:], make_variant_table(600)[50:])
    new[:, :50] = np.nan
    expected = solve_least_squares(model.components_, standardize_calls(new, fitted), new)
    with pytest.warns(dr.DimredWarning, match="lacks 50 of"):
        assert_allclose(model.transform(path, shrinkage_correction=False), expected, atol=1e-8)

    solve = genotype_projection.compute_least_squares_scores
    monkeypatch.setattr(
        genotype_projection,
        "compute_least_squares_scores",
        lambda *arguments: solve(*arguments[:-1], available_bytes=4000),
    )
    with pytest.warns(dr.DimredWarning, match="lacks 50 of"):
        assert_allclose(model.transform(path, shrinkage_correction=False), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("estimator", "recipe"),
    [
        (dr.PCA, ["impute"]),
        (dr.PCA, ["impute", {"scale": {"max_value": 2}}]),
        (dr.TruncatedSVD, ["impute"]),
    ],
)
def test_any_recipe_with_impute_is_solved_by_least_squares(rng, tmp_path, estimator, recipe):
    calls = simulate_genotypes(rng, 70)
    model = estimator(3, recipe=recipe).fit(write_bed(tmp_path / "fitted", calls[:60]))
    new = np.where(rng.random((10, 400)) < 0.5, np.nan, calls[60:])
    values = (new - model.mean_) / model.scale_
    if len(recipe) > 1:  # The clipping limits are centered on the mean before clipping.
        center = np.nanmean(calls[:60], axis=0)
        clipped = np.clip(new, center - 2 * model.scale_, center + 2 * model.scale_)
        values = (clipped - model.mean_) / model.scale_
    expected = solve_least_squares(model.components_, values, new)
    assert_allclose(project_calls(model, tmp_path, new), expected, atol=1e-8)


def test_too_few_calls_give_nan_and_a_warning(rng, tmp_path):
    calls = simulate_genotypes(rng, 64, 2000, missing_rate=0)
    model = dr.PCA(10).fit(write_bed(tmp_path / "fitted", calls[:60]))
    new = calls[60:]
    new[0, 5:] = new[1, 11:] = np.nan
    with pytest.warns(dr.DimredWarning, match="2 sample.*new0, new1.*NaN"):
        scores = project_calls(model, tmp_path, new)
    assert np.isnan(scores[:2]).all()
    assert np.isfinite(scores[2:]).all()


@allow_warning("linkage disequilibrium, not ancestry")
@pytest.mark.parametrize("linkage", ["none", "blocks", "without structure"])
def test_noise_components_are_not_inflated(rng, tmp_path, linkage):
    calls = simulate_genotypes(rng, 300, 3000 if linkage == "none" else 700, fst=0.04)
    if linkage == "blocks":
        calls = np.repeat(calls, rng.geometric(0.2, 700), axis=1)
    if linkage == "without structure":
        calls = simulate_linked_genotypes(rng, 300, 3000)
    model = dr.PCA(5).fit(write_bed(tmp_path / "fitted", calls[:150]))
    corrected = project_calls(model, tmp_path, calls[150:])
    uncorrected = project_calls(model, tmp_path, calls[150:], shrinkage_correction=False)
    count = 0 if linkage == "without structure" else 2
    assert_array_equal(corrected[:, count:], uncorrected[:, count:])
    assert_allclose(corrected.std(0)[:count], np.std(model.scores_, 0)[:count], 0.1)


def test_project_rest_puts_children_at_the_midpoint_of_their_parents(rng, tmp_path, invoke_cli):
    calls = simulate_genotypes(rng, 240, 3000, missing_rate=0, fst=0.02)
    fitted = calls[:120]
    unrelated = calls[120:]
    children = rng.binomial(1, fitted[:60] / 2) + rng.binomial(1, fitted[60:] / 2)
    write_bed(tmp_path / "all", np.vstack([fitted, children, fitted[:3], unrelated]))
    (tmp_path / "keep").write_text("\n".join(make_sample_ids(120)))
    command = ["pca", "all.bed", "-k", "5", "--keep", "keep", "--project-rest", "-o"]
    assert invoke_cli(*command, "out.zarr").returncode == 0
    result = xr.open_zarr(tmp_path / "out.zarr")
    scores = result.scores.values
    midpoints = (scores[:60] + scores[60:120]) / 2
    assert min(result.projection["inflation"][:2]) > 1.4
    assert_allclose(np.sum(scores[120:180] * midpoints, 0) / np.sum(midpoints**2, 0), 1, 0.07)
    assert_allclose(scores[180:183], scores[:3], atol=1e-3)
    assert_allclose(scores[183:].std(0)[:2], scores[:120].std(0)[:2], 0.1)
    assert result.projection["related"] == 63

    assert invoke_cli(*command, "off.zarr", "--no-shrinkage-correction").returncode == 0
    uncorrected = standardize_calls(unrelated, fitted) @ result.components.values.T
    assert_allclose(xr.open_zarr(tmp_path / "off.zarr").scores[183:], uncorrected, atol=1e-8)
    reloaded = dr.load(tmp_path / "out.zarr")
    assert_allclose(project_calls(reloaded, tmp_path, fitted), scores[:120], atol=1e-9)
    assert_allclose(project_calls(reloaded, tmp_path, unrelated), scores[183:], atol=1e-9)


@pytest.mark.parametrize("method", ["gram", "krylov"])
@pytest.mark.usefixtures("float32_enabled")
def test_fitted_samples_are_recognized_after_whitening_and_saving(rng, tmp_path, method):
    calls = simulate_genotypes(rng, 90, 2000, missing_rate=0.1, fst=0.03)
    model = dr.PCA(3, whiten=True, method=method).fit(write_bed(tmp_path / "fitted", calls))
    model.save(tmp_path / "first.zarr")
    dr.load(tmp_path / "first.zarr").save(tmp_path / "second.zarr")
    scores = project_calls(dr.load(tmp_path / "second.zarr"), tmp_path, calls)
    assert_allclose(scores, model.scores_, atol=1e-9)


def test_one_component_does_not_match_by_chance(rng):
    fitted = FittedSamples(None, rng.standard_normal((20_000, 1)))
    no_id_matches = np.full(2000, NOT_FITTED)
    chance_matches = fitted.match_scores(rng.standard_normal((2000, 1)), no_id_matches)
    assert np.mean(chance_matches != NOT_FITTED) < 0.005
    assert_array_equal(
        fitted.match_scores(fitted.scores[:2000] + 1e-14, no_id_matches), range(2000)
    )


def test_projected_result_contains_no_reference_sample_data(rng, tmp_path, invoke_cli):
    calls = simulate_genotypes(rng, 67, 128)
    names = make_sample_ids(61, "private")
    recipe = [{"select_samples": {"keep": [*names[:59], "private_absent"]}}, "impute"]
    path = write_bed(tmp_path / "fitted", calls[:61], sample_ids=names)
    with pytest.warns(dr.DimredWarning, match="private_absent"):
        dr.PCA(2, recipe=[*recipe, "scale_genotypes"]).fit(path).save(tmp_path / "fit.zarr")
    write_bed(tmp_path / "new", calls[61:])
    assert invoke_cli("project", "fit.zarr", "new.bed", "-o", "new.zarr").returncode == 0
    assert "private" not in read_all_text(tmp_path / "new.zarr")
    for store in "fit.zarr", "new.zarr":
        arrays = dict(zarr.open_group(tmp_path / store, mode="r")["model"].arrays())
        assert arrays.pop("score_means").shape == (2,)  # One value for each component.
        assert {array.shape for array in arrays.values()} == {(128,)}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("sample_count", "fills_reference"), [(1, True), (3, True), (30, False)])
def test_variant_sites_only_file_is_rejected(rng, tmp_path, sample_count, fills_reference):
    calls = simulate_genotypes(rng, 60 + sample_count, 2000, missing_rate=0)
    path = write_bed(tmp_path / "fitted", calls[:60])
    model = dr.PCA(2).fit(path)
    new = calls[60:]
    stream = dr.Stream.init(tmp_path / "stream", path, n_components=2, method="single_pass")
    assert np.isfinite(project_calls(model, tmp_path, new)).all()

    is_listed = new.any(axis=0)
    is_listed[0] = False
    new = new if fills_reference else np.where(new == 0, np.nan, new)
    path = write_bed(tmp_path / "sites", new[:, is_listed], make_variant_table(2000)[is_listed])
    for operation in model.transform, stream.append:
        with (
            pytest.warns(dr.DimredWarning, match="missing call"),
            pytest.raises(dr.InputError, match="variant sites only.*gVCF"),
        ):
            operation(path)
    assert stream.status()["samples"] == 60


def test_parents_and_f1_of_a_cross_pass_variant_sites_check(rng, tmp_path):
    offspring = rng.binomial(2, 0.5, (40, 4000)).astype(float)
    model = dr.PCA(2).fit(write_bed(tmp_path / "fitted", offspring))
    founders = np.repeat([[2.0], [1.0], [0.0]], 4000, axis=1)
    scores = project_calls(model, tmp_path, founders, shrinkage_correction=False)
    assert_allclose(scores, standardize_calls(founders, offspring) @ model.components_.T, atol=1e-8)

    # The file is rejected even if it has all of the model's sites.
    with pytest.raises(dr.InputError, match="variant sites only"):
        project_calls(model, tmp_path, rng.choice([1.0, 1.0, 2.0], (1, 4000)))
    inbred_calls = rng.choice([np.nan, 2.0], (1, 4000))
    with pytest.raises(dr.InputError, match="variant sites only"):
        project_calls(model, tmp_path, inbred_calls)


@allow_dominant_samples
def test_hapmap_samples_keep_their_position_on_an_informative_panel(reference_data, tmp_path):
    directory = reference_data / "genotypes/hapmap3"
    calls, table = read_bed(directory / "hapmap3")
    populations = pd.read_csv(directory / "labels.tsv", sep="\t").POP.to_numpy()
    model = dr.PCA().fit(write_bed(tmp_path / "fitted", calls[::2], table))
    new = calls[1::2][populations[1::2] == "CEU"]
    expected = project_calls(model, tmp_path, new, table).mean(axis=0)
    differences = compute_variant_means(calls[populations == "CEU"]) - compute_variant_means(
        calls[populations == "YRI"]
    )
    new[:, np.abs(differences) < np.quantile(np.abs(differences), 0.8)] = np.nan
    positions = project_calls(model, tmp_path, new, table).mean(axis=0)
    shifts = (positions - expected) / np.asarray(model.scores_).std(axis=0)
    assert np.abs(shifts[:5]).max() < 0.3
