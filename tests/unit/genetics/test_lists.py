"""Keep, remove, extract and exclude lists, compared with PLINK 2."""

import subprocess

import numpy as np
import pandas as pd
import pytest

import dimred_dask as dr
from helpers.common import make_anndata
from helpers.genotypes import (
    make_variant_table,
    requires_plink,
    simulate_genotypes,
    write_bed,
    write_pgen,
)

SAMPLE_TABLES = {
    "families": "#FID IID\n" + "".join(f"F{i // 4} {i % 4 + 1}\n" for i in range(12)),
    "unique": "#FID IID\n" + "".join(f"F{i} s{i}\n" for i in range(12)),
    "no_fid": "#IID\n" + "".join(f"s{i}\n" for i in range(12)),
    "fid_zero": "#FID IID\n" + "".join(f"{i % 2} s{i // 2}\n" for i in range(12)),
    "replicates": "#IID SID\n" + "".join(f"s{i // 2} {'ab'[i % 2]}\n" for i in range(12)),
    "all": "#FID IID SID\n" + "".join(f"F{i // 4} s{i // 2 % 2} {i % 2}\n" for i in range(12)),
}


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_inputs(rng, directory, table_name, list_text):
    write_pgen(directory / "x", simulate_genotypes(rng, 12, 30))
    (directory / "x.psam").write_text(SAMPLE_TABLES[table_name])
    (directory / "list.txt").write_text(list_text)


def fit_selection(step, option, data="x.pgen"):
    return dr.PCA(1, recipe=[{step: {option: "list.txt"}}]).fit(data)


def run_plink(arguments):
    subprocess.run(f"plink2 --silent --threads 1 --memory 640 {arguments}".split(), check=True)


@requires_plink
@pytest.mark.parametrize(
    ("table_name", "list_text"),
    [
        ("families", "F0 1\nF1\t1\textra\nF2 3\n"),
        ("families", "# comment\n#FID IID SID\nF0 1 a\nF1 2 b\n"),
        ("no_fid", "s1\n0 s2\ns3\n"),
        ("no_fid", "#IID group\ns1 s4\ns2 s5\n"),
        ("fid_zero", "s1\ns2\n1 s3\n"),
        ("replicates", "s0\ns1\n"),
        ("replicates", "#IID SID\ns0 b\ns1 a\ns2 b\n"),
        ("all", "F0 s0 1\nF1 s1 0\n"),
        ("all", "#FID IID SID\nF0 s0 1\nF1 s1 0\n"),
    ],
)
def test_sample_list_selects_what_plink_selects(rng, tmp_path, table_name, list_text):
    write_inputs(rng, tmp_path, table_name, list_text)
    all_names = dr.open("x.pgen").sample_names
    run_plink("--pfile x --keep list.txt --write-samples")
    kept_rows = [line.split() for line in (tmp_path / "plink2.id").read_text().splitlines()[1:]]
    is_kept = np.array([r.split() in kept_rows for r in SAMPLE_TABLES[table_name].splitlines()[1:]])
    assert len(set(all_names)) == 12
    for option, mask in ("keep", is_kept), ("remove", ~is_kept):
        assert list(fit_selection("select_samples", option).sample_names_) == list(all_names[mask])


def test_unmatched_line_does_not_change_parsing_of_other_lines(rng, tmp_path):
    write_inputs(rng, tmp_path, "families", "F0 1\nF98 1\nF99 1\n")
    with pytest.warns(dr.DimredWarning, match="2 of the 3 lines.*'F98 1'"):
        assert len(fit_selection("select_samples", "remove").sample_names_) == 11


@pytest.mark.parametrize(
    ("table_name", "list_text", "message"),
    [
        ("families", "1\n", "line 1: IID '1' is in 3 families"),
        ("families", "1 F0\n", "matches none"),
        ("families", "F0\n", "matches none"),
        ("families", "#FID IID\nF0\n", "line 2: expected the fields FID IID"),
        ("unique", "s1 case\ns2 control\n", "matches none"),
        ("unique", "0 s1\n", "matches none"),
        ("unique", "S1\n", "matches none"),
        ("no_fid", "F1 s1\n", "matches none"),
        ("replicates", "s0 a\n", "matches none"),
        pytest.param("unique", "s" * 2_000_000, "longer than the limit", id="overlong line"),
    ],
)
def test_remove_list_in_wrong_format_is_rejected(rng, tmp_path, table_name, list_text, message):
    write_inputs(rng, tmp_path, table_name, list_text)
    with pytest.raises(dr.InputError, match=message):
        fit_selection("select_samples", "remove")


def test_remove_list_of_another_cohort_warns(rng, tmp_path):
    write_inputs(rng, tmp_path, "families", "F98 1\nF99 2\n")
    with pytest.warns(dr.DimredWarning, match="matches none"):
        assert len(fit_selection("select_samples", "remove").sample_names_) == 12


@requires_plink
def test_variant_list_selects_what_plink_selects(rng, tmp_path):
    table = make_variant_table(30)
    table.loc[[4, 20], "id"] = "repeated"
    table.loc[5, "id"] = "rs6;rs7"
    write_bed(tmp_path / "x", simulate_genotypes(rng, 12, 30), table)
    (tmp_path / "list.txt").write_text("rs1 rs2\trs3\n1 repeated 0 5000 A G\nrs6;rs7\n")
    for flag, option in ("--extract", "keep"), ("--exclude", "remove"):
        run_plink(f"--bfile x {flag} list.txt --make-just-bim")
        expected = pd.read_csv("plink2.bim", sep="\t", header=None)[1].tolist()
        names = fit_selection("select_features", option, "x.bed").feature_names_
        assert [name.removesuffix("-1") for name in names] == expected


@pytest.mark.parametrize("list_text", ["1:2000:G:A\n", "rs1,rs2\n", "RS1\n"])
def test_exclude_list_in_wrong_format_is_rejected(rng, tmp_path, list_text):
    write_inputs(rng, tmp_path, "unique", list_text)
    with pytest.raises(dr.InputError, match="matches none of the features"):
        fit_selection("select_features", "remove")


def test_gene_list_mixes_names_and_ids(rng, tmp_path):
    adata = make_anndata(rng.random((6, 5)))
    adata.var_names = ["A", "A 1", "B", "C", "E4"]
    adata.var["gene_ids"] = ["E0", "E1", "E2", "E4", "E5"]
    (tmp_path / "list.txt").write_text("A 1\nE2\tnote\n")
    assert list(fit_selection("select_features", "keep", adata).feature_names_) == ["A 1", "B"]
    (tmp_path / "list.txt").write_text("E4\n")
    with pytest.raises(dr.InputError, match="'E4' is the name of one feature"):
        fit_selection("select_features", "remove", adata)
