"""Tests of the files that PLINK 2 exports, and of the variations that it accepts."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.readers.genotypes import encoded_calls, text_blocks
from helpers.genotypes import (
    compute_genotype_pca,
    make_sample_ids,
    read_bed,
    read_calls,
    simulate_genotypes,
    write_bed,
)

EXPORT_DIRECTORY = Path(__file__).parent / "plink_exports"
CALLS, VARIANTS = read_bed(EXPORT_DIRECTORY / "cohort")
EXPORT_NAMES = [
    *("cohort.vcf.gz", "cohort.bcf", "zlib.bgen", "zstd.bgen", "layout1.bgen"),
    *("cohort.ped", "cohort.raw", "dominance.raw", "cohort.traw", "sample_major.bed"),
]
RAW_HEADER = "FID IID PAT MAT SEX PHENOTYPE"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """A copy of the exports, which are read in many small blocks."""
    monkeypatch.setattr(text_blocks, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(text_blocks, "_LINE_END_BYTES", 100)
    monkeypatch.setattr(encoded_calls, "_TRANSPOSED_BYTES", 300)
    shutil.copytree(EXPORT_DIRECTORY, tmp_path, dirs_exist_ok=True)
    for suffix in ".bim", ".fam":
        shutil.copy(tmp_path / f"cohort{suffix}", tmp_path / f"sample_major{suffix}")
    return tmp_path


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


@pytest.mark.parametrize("name", EXPORT_NAMES)
def test_export_gives_the_components_of_the_bed_file(directory, name, small_blocks):
    data = dr.open(directory / name)
    alts = data.features.annotations["alt"][:]
    is_swapped = alts != VARIANTS.alt.to_numpy(str)
    assert_array_equal(alts[is_swapped], VARIANTS.ref[is_swapped])
    assert_array_equal(read_calls(data), np.where(is_swapped, 2 - CALLS, CALLS))
    assert_array_equal(data.sample_names, make_sample_ids(51))
    assert_array_equal(data.feature_names, VARIANTS.id)
    if not name.endswith(".raw"):
        assert_array_equal(data.features.annotations["position"][:], VARIANTS.pos)
        assert_array_equal(data.features.annotations["chromosome"][:], VARIANTS.chrom.astype(str))

    model = dr.PCA(3).fit(data)
    eigenvalues = np.loadtxt(directory / "cohort.eigenval")
    assert_allclose(model.singular_values_**2 / len(VARIANTS), eigenvalues, 1e-5)
    assert_allclose(abs(model.scores_), abs(compute_genotype_pca(CALLS, 3).scores_), atol=1e-8)
    assert_allclose(model.transform(directory / "cohort.bed"), model.scores_, atol=1e-8)


@pytest.mark.parametrize(
    "name", ["cohort.vcf.gz", "cohort.bcf", "zstd.bgen", "cohort.ped", "cohort.raw", "cohort.traw"]
)
def test_format_is_recognized_without_its_suffix(directory, name):
    path = (directory / name).rename(directory / "cohort.txt")
    assert_array_equal(read_calls(dr.open(path)) == 1, CALLS == 1)


@pytest.mark.parametrize("name", ["cohort.ped", "cohort.raw", "cohort.traw"])
def test_gzipped_export_with_spaces_and_carriage_returns(directory, name):
    text = (directory / name).read_bytes().replace(b"\t", b"  ").replace(b"\n", b" \r\n\r\n")
    (directory / f"{name}.gz").write_bytes(gzip.compress(text.rstrip()))
    expected_calls = read_calls(dr.open(directory / name))
    assert_array_equal(read_calls(dr.open(directory / f"{name}.gz")), expected_calls)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("cohort.ped", b"\nfs7\t", b"\tG\nfs7\t", "cohort.ped, line 7 has 131 fields.*62 variants"),
        ("cohort.ped", b"\nfs7\t", b"\nfs s 0 0 1 1\nfs7\t", "cohort.ped, line 8 has 6 fields"),
        ("cohort.ped", b"s7\t0\t0\t1\t-9\t", b"s7\t0\t0\t1\t-9\tC", "line 8: variant rs0 .* third"),
        ("cohort.raw", b"\nfs7\t", b"\t1\nfs7\t", "cohort.raw, line 8 has 63 genotypes"),
        ("cohort.raw", b"s7\t0\t0\t1\t-9\t", b"s7\t0\t0\t1\t-9\t3", "line 9, column rs0_G.*'3"),
        ("cohort.traw", b"\t8000\tG\tAT\t", b"\t8000\tG\tAT\tx", "line 9, column fs0_s0.*'x"),
        ("cohort.traw", b"\t8000\t", b"\tunknown\t", "line 9: expected an integer POS"),
    ],
)
def test_invalid_line_is_located(directory, name, old, new, message):
    replace_bytes(directory / name, old, new)
    with pytest.raises(dr.InputError, match=message):
        dr.open(directory / name)


def test_ped_with_the_alleles_0_and_1_is_rejected(tmp_path):
    """`--recode 01` writes the allele 0, which would otherwise make most calls missing."""
    (tmp_path / "x.ped").write_text("f a 0 0 1 -9 1 1 0 0\nf b 0 0 1 -9 1 1 0 1\n")
    (tmp_path / "x.map").write_text("1 v1 1\n1 v2 2\n")
    with pytest.raises(dr.InputError, match="line 2: variant v2 .* only one allele is missing"):
        dr.open(tmp_path / "x.ped")


def test_ped_requires_its_map(directory):
    (directory / "cohort.map").unlink()
    with pytest.raises(dr.InputError, match="PLINK file .*cohort.ped requires cohort.map"):
        dr.open(directory / "cohort.ped")


@pytest.mark.parametrize("separator", [" ", ""])
def test_ped_counts_the_less_frequent_allele(tmp_path, separator):
    rows = ["AA 12 CC 00", "AG 22 CC 00", "GG 22 00 00", "GG 00 CC 00"]
    lines = [
        f"f s{index} 0 0 1 -9 {' '.join(map(separator.join, row.split()))}\n"
        for index, row in enumerate(rows)
    ]
    (tmp_path / "x.ped").write_text("# A comment\n" + "".join(lines))
    (tmp_path / "x.map").write_text("".join(f"1 v{index} {index + 1}\n" for index in range(4)))
    data = dr.open(tmp_path / "x")
    nan = np.nan
    expected_calls = [[2, 1, 0, nan], [1, 0, 0, nan], [0, 0, nan, nan], [0, nan, 0, nan]]
    assert_array_equal(read_calls(data), expected_calls)
    assert data.features.annotations["ref"][:].tolist() == ["G", "2", "C", "."]
    assert data.features.annotations["alt"][:].tolist() == ["A", "1", ".", "."]


def test_raw_with_dosages_after_hard_calls(rng, directory):
    values = simulate_genotypes(rng, 30, 21)
    values[20:] = np.round(values[20:] * 0.875, 3)
    lines = [f"{RAW_HEADER} {' '.join(f'1_{index}_A' for index in range(21))}"]
    for index, row in enumerate(values):
        fields = (f"{value:g}".replace("nan", "NA") for value in row)
        lines.append(f"f s{index} 0 0 1 70.5 {' '.join(fields)}")
    (directory / "x.raw").write_text("\n".join(lines))
    data = dr.open(directory / "x.raw")
    assert_array_equal(read_calls(data), values)
    assert data.feature_names[:2].tolist() == ["1_0", "1_1"]


@pytest.mark.parametrize(
    ("titles", "expected_names"),
    [("0_a_1 b_2_b_2 f_c", ["a_1", "b_2", "c"]), ("f_a f_b_2 f_c", ["f_a", "f_b_2", "f_c"])],
)
def test_traw_titles_are_split_only_if_unambiguous(tmp_path, titles, expected_names):
    (tmp_path / "x.traw").write_text(f"CHR SNP (C)M POS COUNTED ALT {titles}\n1 v 0 1 A G 0 1 2\n")
    assert dr.open(tmp_path / "x.traw").sample_names.tolist() == expected_names


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace(b"\t0\t", b"\t"),
        lambda text: text.replace(b"\t10000\t", b"\t1e+04\t").replace(b"\t2000\t", b"\t+2000.0\t"),
        lambda text: b"# A comment\n" + text.replace(b"\n", b"\textra\r\n  ", 5),
        gzip.compress,
    ],
    ids=["without centimorgans", "positions from R", "comment and extra fields", "gzipped"],
)
def test_bim_variations_are_accepted(directory, rewrite):
    bim = directory / "cohort.bim"
    bim.write_bytes(rewrite(bim.read_bytes()))
    variants = dr.open(directory / "cohort.bed").features
    assert_array_equal(variants.annotations["position"][:], VARIANTS.pos)
    assert_array_equal(variants.annotations["ref"][:], VARIANTS.ref)


def test_labels_need_not_be_utf8(directory):
    replace_bytes(directory / "cohort.bim", b"rs0", "é".encode("latin-1"))
    replace_bytes(directory / "cohort.fam", b" s0", " é\u00a0".encode())
    data = dr.open(directory / "cohort.bed")
    assert (data.feature_names[0], data.sample_names[0]) == ("\\xe9", "é\u00a0")


def test_last_sample_that_resembles_padding_is_a_warning(rng, tmp_path):
    calls = simulate_genotypes(rng, 62)
    calls[-1] = 2
    with pytest.warns(dr.DimredWarning, match="inbred line.* fewer samples than the 62 in x.fam"):
        model = dr.PCA(2).fit(write_bed(tmp_path / "x", calls))
    assert_allclose(model.singular_values_, compute_genotype_pca(calls, 2).singular_values_)
    assert not dr.open(write_bed(tmp_path / "y", calls[1:])).notes


@pytest.mark.parametrize(
    ("name", "text", "command"),
    [
        ("x.tped", "1 v1 0 1 A A A G\n1 v2 0 2 C C C T\n", "plink2 --tfile"),
        ("x.lgen", "f s1 v1 A G\nf s2 v1 A A\n", "plink --lfile"),
        ("x.gen", "1 v1 1 A G 1 0 0 0 0.9 0.1\n1 v2 2 C T 1 0 0 0 1 0\n", "plink2 --gen"),
    ],
)
def test_other_text_genotypes_are_not_read_as_tables(tmp_path, name, text, command):
    (tmp_path / name).write_text(text)
    with pytest.raises(dr.InputError, match=command):
        dr.open(tmp_path / name, samples="columns")
