"""The PLINK export, read back by PLINK 2."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dimred_dask as dr
from helpers.genotypes import (
    compute_variant_means,
    make_sample_ids,
    make_variant_table,
    requires_plink,
    simulate_genotypes,
    write_bed,
    write_pgen,
    write_vcf_zarr,
)

GENOTYPE_DOCS_PATH = Path(__file__).parents[3] / "docs/genotypes.md"


def fit_and_export(invoke_cli, data):
    model = dr.PCA(10).fit(data)
    model.save("result.zarr")
    return model, invoke_cli("export", "result.zarr", "--to", "plink", "-o", "cohort")


def assert_plink_scores_equal(model, data, *extra_arguments):
    docs_text = GENOTYPE_DOCS_PATH.read_text()
    command = re.search(r"^plink2 --pfile .*?[^\\]$", docs_text, re.M | re.S)[0]
    arguments = shlex.split(command.replace("\\\n", " "))
    subprocess.run([*arguments, "--silent", "--memory", "640", *extra_arguments], check=True)
    sums = pd.read_csv("projected.sscore", sep="\t").filter(like="_SUM").filter(like="PC")
    expected = model.transform(data, correct=False)
    assert_allclose(sums / np.sqrt(model.components_.shape[1]), expected, atol=1e-3)


@requires_plink
def test_documented_score_command_gives_the_uncorrected_projection(rng, tmp_path, invoke_cli):
    genotypes = simulate_genotypes(rng, 90)
    model, _ = fit_and_export(invoke_cli, write_bed(tmp_path / "x", genotypes[:70]))
    frequencies = pd.read_csv("cohort.afreq", sep="\t").ALT_FREQS
    assert_allclose(frequencies, compute_variant_means(genotypes[:70]) / 2, atol=1e-8)
    assert_plink_scores_equal(model, write_pgen(tmp_path / "new_samples", genotypes[70:]))


@requires_plink
def test_multiallelic_sites_score_as_fitted(rng, tmp_path, invoke_cli):
    alleles = np.sort(rng.integers(3, size=(60, 40, 2)))
    genotypes = (alleles > 0).sum(2).T.astype(float)
    pgen = write_pgen(
        tmp_path / "new_samples", genotypes, make_variant_table(60, alt="A,T"), alleles
    )
    model, _ = fit_and_export(invoke_cli, pgen)
    assert_plink_scores_equal(model, pgen)


@requires_plink
def test_repeated_identifiers_are_replaced_by_loci(rng, tmp_path, invoke_cli):
    table = make_variant_table(400)
    table.loc[[3, 9], "id"] = "repeated"
    pgen = write_pgen(tmp_path / "new_samples", simulate_genotypes(rng), table)
    model, completed = fit_and_export(invoke_cli, pgen)
    assert "--set-all-var-ids '@:#:$r:$a'" in " ".join(completed.stderr.split())
    assert_plink_scores_equal(model, pgen, "--set-all-var-ids", "@:#:$r:$a")


def test_sid_is_exported(rng, tmp_path, invoke_cli):
    pgen = write_pgen(tmp_path / "x", simulate_genotypes(rng, 20))
    rows = "".join(f"p{i // 2} {'ab'[i % 2]}\n" for i in range(20))
    (tmp_path / "x.psam").write_text("#IID SID\n" + rows)
    model, _ = fit_and_export(invoke_cli, pgen)
    assert list(model.sample_names_[:3]) == ["p0_a", "p0_b", "p1_a"]
    lines = Path("cohort.eigenvec").read_text().splitlines()
    assert [line.split()[:2] for line in lines[:3]] == [["#IID", "SID"], ["p0", "a"], ["p0", "b"]]


@pytest.mark.parametrize("name", ["a\tb", "a b", "a\nb"])
def test_sample_name_with_whitespace_is_rejected(rng, tmp_path, invoke_cli, name):
    group = write_vcf_zarr(tmp_path / "x.vcz", simulate_genotypes(rng, 20), make_variant_table(400))
    group["sample_id"][:] = np.array([name, *make_sample_ids(19)])
    _, completed = fit_and_export(invoke_cli, tmp_path / "x.vcz")
    assert completed.returncode == 2
    assert "whitespace" in completed.stderr
    assert not list(tmp_path.glob("cohort*"))
