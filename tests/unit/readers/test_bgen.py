"""Tests of the BGEN reader, on files that the package bgen writes."""

import logging

import bgen
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from helpers.common import assert_models_close
from helpers.genotypes import (
    compute_genotype_pca,
    make_sample_ids,
    make_variant_table,
    read_calls,
    standardize_calls,
    write_bgen,
)


def simulate_probabilities(rng, sample_count=30, variant_count=60):
    """Return genotype probabilities that are exact at 8 bits, with NaN for a missing call."""
    shape = sample_count, variant_count
    probabilities = rng.multinomial(255, rng.dirichlet([0.3] * 3, shape)) / 255
    probabilities[rng.random(shape) < 0.02] = np.nan
    return probabilities


def write_sample_file(path, names):
    lines = ["ID_1 ID_2 missing sex", "0 0 0 D", *(f"{name} {name} 0 2" for name in names)]
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize("compression", ["zlib", "zstd"])
def test_chromosomes_with_one_sample_file(rng, tmp_path, small_blocks, compression):
    probabilities = simulate_probabilities(rng)
    table = make_variant_table(60)
    paths = [
        write_bgen(
            tmp_path / f"ukb_c{chromosome}_b0_v3.bgen",
            probabilities[:, variants.index],
            variants,
            compression=compression,
        )
        for chromosome, variants in table.groupby("chrom")
    ]
    names = make_sample_ids(30, "-")
    write_sample_file(tmp_path / "ukb_c1_b0_v3_s28.sample", names)
    write_sample_file(tmp_path / "ukb_cX_b0_v3_s27.sample", names[:29])
    model = dr.PCA(3, workers=3).fit(paths)
    dosages = np.round(probabilities @ [0, 1, 2] * 2**14) / 2**14
    assert_models_close(model, compute_genotype_pca(dosages, 3), 1e-5)
    assert_array_equal(model.sample_names_, names)
    assert_array_equal(model.feature_names_, table.id)


def test_withdrawn_participants_can_be_excluded(rng, tmp_path):
    path = write_bgen(tmp_path / "x.bgen", simulate_probabilities(rng, 6))
    write_sample_file(tmp_path / "x.sample", ["1000011", "-1", "1000025", "1000032", "-2", "17"])
    assert dr.open(path).details["Negative sample IDs"].startswith("2, which mark withdrawn")
    model = dr.PCA(2, recipe={"where": "negative_id=False"}).fit(path)
    assert model.sample_names_.tolist() == ["1000011", "1000025", "1000032", "17"]


def write_with_triploid_variants(path, probabilities, variant_table, is_triploid):
    """Write a BGEN file in which decoding any variant of the mask `is_triploid` is an error."""
    sample_count = len(probabilities)
    with bgen.BgenWriter(path, sample_count, make_sample_ids(sample_count)) as writer:
        for index, site in variant_table.iterrows():
            labels = site.id, site.id, str(site.chrom), site.pos, [site.ref, site.alt]
            if is_triploid[index]:
                writer.add_variant(*labels, np.full((sample_count, 4), 0.25), 3)
            else:
                writer.add_variant(*labels, probabilities[:, index].copy())
    return path


@pytest.mark.parametrize("flag", ["extract", "exclude", "regions"])
def test_only_selected_variants_are_decoded(rng, tmp_path, small_blocks, flag):
    probabilities = simulate_probabilities(rng, 30, 200)
    # With other chromosome numbers, a sample of the variants is decoded to identify chrX.
    table = make_variant_table(200, chrom=np.repeat([19, 20, 21, 22], 50))
    is_kept = (rng.random(200) < 0.7) & (table.chrom != 20).to_numpy()
    selectors = {
        "extract": table.id[is_kept].tolist(),
        "exclude": table.id[~is_kept].tolist(),
        "regions": [f"{site.chrom}:{site.pos}-{site.pos}" for site in table[is_kept].itertuples()],
    }
    paths = [
        write_with_triploid_variants(tmp_path / f"{name}.bgen", probabilities, variants, ~is_kept)
        for name, variants in table.groupby(table.index // 50)
    ]
    recipe = {flag: selectors[flag], "remove": ["s0"], "maf": 0.45}
    model = dr.PCA(3, recipe=recipe, workers=2).fit(paths)
    dosages = np.round(probabilities[1:] @ [0, 1, 2] * 2**14) / 2**14
    is_kept &= np.abs(np.nanmean(dosages, 0) / 2 - 0.5) <= 0.05
    assert_array_equal(model.feature_names_, table.id[is_kept])
    assert_models_close(model, compute_genotype_pca(dosages[:, is_kept], 3), 1e-5)

    # Projection decodes only the variants of the model.
    complete_path = write_bgen(tmp_path / "all.bgen", probabilities, table, make_sample_ids(30))
    assert_allclose(model.transform(paths), model.transform(complete_path), atol=1e-5)


@pytest.mark.parametrize(("filters", "cache_count"), [({}, 1), ({"mind": 0.04}, 2)])
def test_cache_is_replaced_only_after_a_later_filter(rng, tmp_path, filters, cache_count):
    path = write_bgen(tmp_path / "x.bgen", simulate_probabilities(rng), None, make_sample_ids(30))
    recipe = {"extract": [f"rs{index}" for index in range(25)], "remove": ["s0"], **filters}
    stages = dr.PCA(2, recipe=recipe).fit(path).report_["stages"]
    assert [stage["name"] for stage in stages].count("caching") == cache_count


def test_all_loadings_decodes_the_excluded_variants(rng, tmp_path):
    probabilities = simulate_probabilities(rng)
    path = write_bgen(tmp_path / "x.bgen", probabilities, None, make_sample_ids(30))
    calls = np.round(probabilities @ [0, 1, 2] * 2**14) / 2**14
    recipe = {"extract": [f"rs{index}" for index in range(0, 60, 3)]}
    model = dr.PCA(2, recipe=recipe, all_loadings=True)
    scores = np.asarray(model.fit_transform(path))
    expected = scores.T @ standardize_calls(calls) / model.singular_values_[:, None] ** 2
    assert_allclose(model.all_loadings_, expected, atol=1e-5)


def test_haploid_phased_and_multiallelic_variants(tmp_path):
    nan = np.nan
    variants = [
        ("AG", False, [[0.2, 0.8, nan], [0, 0.4, 0.6], [nan] * 3]),
        ("AG", True, [[0.2, 0.8, nan, nan], [0.4, 0.6, 0, 1], [nan] * 4]),
        ("AGT", False, [[0.2, 0, 0.8, nan, nan, nan], [0, 0.2, 0.2, 0.2, 0.2, 0.2], [nan] * 6]),
        ("AGT", True, [[0.2, 0, 0.8, nan, nan, nan], [0.2, 0.8, 0, 0.2, 0, 0.8], [nan] * 6]),
    ]
    with bgen.BgenWriter(tmp_path / "x.bgen", 3, make_sample_ids(3)) as writer:
        for index, (alleles, is_phased, rows) in enumerate(variants):
            labels = f"v{index}", ".", "1", index + 1, list(alleles)
            writer.add_variant(*labels, np.array(rows), np.array([1, 2, 2], np.uint8), is_phased)
    data = dr.open(tmp_path / "x.bgen")
    assert_allclose(read_calls(data).T, [[1.6, 1.6, nan]] * 4, atol=1e-4)
    assert data.feature_names.tolist() == ["v0", "v1", "v2", "v3"]
    assert data.features.annotations["alt"][:].tolist() == ["G", "G", "G,T", "G,T"]


@pytest.mark.parametrize("alleles", ["AG", "AGT"])
def test_polyploid_variant_is_rejected(tmp_path, alleles):
    with bgen.BgenWriter(tmp_path / "x.bgen", 3, make_sample_ids(3)) as writer:
        rows = np.eye(4 if alleles == "AG" else 10)[:3]
        writer.add_variant("v", "rs1", "1", 5, list(alleles), rows, 3)
    with pytest.raises(dr.InputError, match="rs1 at 1:5 .* neither haploid nor diploid"):
        read_calls(dr.open(tmp_path / "x.bgen"))


def test_samples_must_be_identified(rng, tmp_path):
    probabilities = simulate_probabilities(rng, 4, 5)
    path = write_bgen(tmp_path / "x.bgen", probabilities)
    with pytest.raises(dr.InputError, match="no .sample file in its directory lists 4 samples"):
        dr.open(path)
    write_sample_file(tmp_path / "a.sample", "abcd")
    write_sample_file(tmp_path / "b.sample", "abce")
    with pytest.raises(dr.InputError, match="a.sample and b.sample list different samples"):
        dr.open(path)
    write_sample_file(tmp_path / "x.sample", "abc")
    with pytest.raises(dr.InputError, match="x.sample lists 3 samples, but x.bgen has 4"):
        dr.open(path)
    (tmp_path / "x.sample").write_text("ID sex\n0 D\nd 1\nc 1\nb 2\na 2\n")
    assert dr.open(path).sample_names.tolist() == list("dcba")
    write_bgen(path, probabilities, sample_ids=list("abcd"))
    with pytest.raises(dr.InputError, match="another order than x.bgen"):
        dr.open(path)


def test_truncated_file_is_rejected(rng, tmp_path):
    path = write_bgen(tmp_path / "x.bgen", simulate_probabilities(rng), None, make_sample_ids(30))
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(dr.InputError, match="x.bgen cannot be read: .*truncated"):
        dr.open(path)


def test_opening_does_not_configure_logging(rng, tmp_path, monkeypatch):
    path = write_bgen(tmp_path / "x.bgen", simulate_probabilities(rng), None, make_sample_ids(30))
    monkeypatch.setattr(logging.root, "handlers", [])
    dr.open(path)
    assert not logging.root.handlers
