"""Tests of the readers for VCF and BCF, against htslib and a NumPy reference."""

import gzip
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.readers.genotypes import bcf, text_blocks
from dimred_dask.storage import spooled_arrays
from helpers.common import assert_models_close
from helpers.genotypes import (
    compute_genotype_pca,
    make_sample_ids,
    make_variant_table,
    read_calls,
    simulate_genotypes,
    write_bcf,
    write_bed,
    write_vcf,
)

HEADER = """##fileformat=VCFv4.3
##contig=<ID=1>
##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">
##FORMAT=<ID=DP,Number=1,Type=Integer,Description="Depth">
##FORMAT=<ID=FT,Number=1,Type=String,Description="Filter">
##FORMAT=<ID=DS,Number=A,Type=Float,Description="Dosage">
"""
BOTH_FORMATS = pytest.mark.parametrize(
    "convert", [lambda path: path, write_bcf], ids=["vcf", "bcf"]
)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(text_blocks, "_BLOCK_BYTES", 2000)
    monkeypatch.setattr(bcf, "_MAX_BATCH_LENGTH", 7)


def write_records(path, records, sample_count=3):
    """Write `records`, each of which is ALT, FORMAT and the sample columns, separated by spaces."""
    fixed_titles = "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT"
    lines = ["\t".join([fixed_titles, *make_sample_ids(sample_count)])]
    for position, record in enumerate(records, 1):
        alt, columns = record.split(maxsplit=1)
        lines.append(f"1 {position} . A {alt} . . . {columns}".replace(" ", "\t"))
    path.write_text(HEADER + "\n".join(lines) + "\n")
    return path


def read_calls_with_htslib(path):
    import cyvcf2

    rows = []
    with closing(cyvcf2.VCF(path)) as records:
        for record in records:
            calls = [np.array(genotype[:-1]) for genotype in record.genotypes]
            rows.append([np.nan if call.min() < 0 else 2 * np.mean(call > 0) for call in calls])
    return np.transpose(rows)


@BOTH_FORMATS
def test_irregular_calls_match_htslib(rng, tmp_path, convert):
    simple_calls = ["0/0", "0|1", "1/0", "1/2", "9|9", "./.", "./1", "0|."]
    other_calls = [*simple_calls, "0", "2", ".", "10/0", "11|70"]
    alt = ",".join("C" * length for length in range(1, 71))
    records = []
    for _ in range(15):
        records.append(f"{alt} GT {' '.join(rng.choice(simple_calls, 70))}")
        records.append(f"{alt} GT {' '.join(rng.choice(other_calls, 70))}")
        columns = rng.choice(other_calls, 70) + rng.choice(["", ":7", ":.", ":12:0.5"], 70)
        records.append(f"{alt} GT:DP:DS {' '.join(columns)}")
    path = write_records(tmp_path / "x.vcf", records, 70)
    data = dr.open(convert(path))
    assert_array_equal(read_calls(data), read_calls_with_htslib(path))
    assert data.feature_names[1] == f"1:2:A:{alt}"


@BOTH_FORMATS
def test_dosages(tmp_path, convert):
    records = [
        *["G GT 0/0 0/1 ./."] * 100,
        "G GT:DS 0/0:0.25 0/1 ./.:1.5",
        "G GT:DP:DS 0:3:0.125 1:.:1 1/1:4:.",
        "G,T GT:DS 1/2:0.75,1 0/0:0,1.25e-1 2/2:0.002,2",
        "G DS .5 . 2",
        ". DP 1 2 3",
    ]
    path = convert(write_records(tmp_path / "x.vcf", records))
    nan = np.nan
    last_rows = [[0.5, nan, 2], [nan, nan, nan]]
    assert_array_equal(
        read_calls(dr.open(path)).T[99:], [*[[0, 1, nan]] * 2, [0, 2, 2], [2, 0, 2], *last_rows]
    )
    assert_array_equal(
        read_calls(dr.open(path, layer="DS")).T[99:],
        [[0, 1, nan], [0.25, 1, 1.5], [0.25, 2, 2], [1.75, 0.125, 2], *last_rows],
    )


@BOTH_FORMATS
def test_haploid_dosage_without_a_call_counts_twice(tmp_path, convert):
    """PLINK 2 exports an uncertain haploid call as ".", and imports these expected values."""
    records = ["G GT:DS .:0.25 ./.:0.25 1:0.75", "G GT:DS .:0.5 .:. .:1"]
    data = dr.open(convert(write_records(tmp_path / "x.vcf", records)), layer="DS")
    assert_array_equal(read_calls(data).T, [[0.5, 0.25, 1.5], [1, np.nan, 2]])


def test_dosages_are_a_layer_beside_hard_calls(rng, tmp_path):
    calls = simulate_genotypes(rng, 30, 50, missing_rate=0)
    dosages = calls * 0.75 + rng.integers(5, size=calls.shape) / 8
    columns = np.array(["0/0:", "0/1:", "1/1:"])[calls.astype(int)] + dosages.astype(str)
    path = write_records(tmp_path / "x.vcf", [f"G GT:DS {' '.join(row)}" for row in columns.T], 30)
    assert dr.open(path).other_layers == ("DS",)
    assert_models_close(dr.PCA(3).fit(path), compute_genotype_pca(calls, 3))
    model = dr.PCA(3).fit(dr.open(path, layer="DS"))
    assert_models_close(model, compute_genotype_pca(dosages, 3))
    assert_allclose(model.transform(path), model.scores_, atol=1e-9)
    with pytest.raises(dr.InputError, match="no layer 'DS'"):
        dr.open(write_vcf(tmp_path / "y.vcf", calls), layer="DS")


def test_unsorted_undeclared_contigs(rng, tmp_path):
    calls = simulate_genotypes(rng, 20, 600)
    table = make_variant_table(600, chrom=[f"locus {index % 500}" for index in range(600)])
    lines = write_vcf(tmp_path / "x.vcf", calls, table).read_text().splitlines()
    text = "\r\n".join(line for line in lines if not line.startswith("##contig"))
    (tmp_path / "x.vcf.gz").write_bytes(gzip.compress(text.encode()))
    data = dr.open(tmp_path / "x.vcf.gz")
    assert_array_equal(data.features.annotations["chromosome"][:], table.chrom)
    assert_models_close(dr.PCA(3).fit(data), compute_genotype_pca(calls, 3))


def test_fields_of_any_length(rng, tmp_path):
    """The lengths put the separators at every offset of the 64 bytes that are compared at once."""
    calls = rng.integers(0, 3, (140, 3))
    alts = ["C" * length for length in range(1, 141)]
    records = [
        f"{alt} GT:FT " + " ".join(f"{call // 2}/{min(call, 1)}:{alt}" for call in row)
        for alt, row in zip(alts, calls, strict=True)
    ]
    data = dr.open(write_records(tmp_path / "x.vcf", records))
    assert_array_equal(read_calls(data), calls.T)
    assert data.features.annotations["alt"][:].tolist() == alts


@pytest.mark.parametrize("column_count", [39, 41, 400])
def test_long_record_with_wrong_column_count_is_rejected(tmp_path, column_count):
    path = write_records(tmp_path / "x.vcf", ["C GT:DP" + " 0/1:7" * column_count], 40)
    with pytest.raises(dr.InputError, match=f"line 8 has {column_count} sample columns"):
        dr.open(path)


@pytest.mark.parametrize("max_resident_bytes", [0, 1500])
def test_dosages_after_hard_calls_in_scratch(tmp_path, monkeypatch, max_resident_bytes):
    monkeypatch.setattr(spooled_arrays, "MAX_RESIDENT_BYTES", max_resident_bytes)
    records = ["C GT 0/0 0/1 ./."] * 200 + ["C DS 0.5 2 ."]
    (scratch := tmp_path / "scratch").mkdir()
    data = dr.open(write_records(tmp_path / "x.vcf", records), scratch=scratch)
    assert_array_equal(read_calls(data).T, [[0, 1, np.nan]] * 200 + [[0.5, 2, np.nan]])
    assert len(list(scratch.iterdir())) <= 1  # The copy of the hard calls is deleted.


def test_genotype_need_not_be_the_first_field(tmp_path):
    path = write_records(tmp_path / "x.vcf", ["G DP:GT 5:0/1 5:|1|1 5"])
    assert_array_equal(read_calls(dr.open(path)).T, [[1, 2, np.nan]])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("G GT 0/0 0/1", "x.vcf, line 208 has 2 sample columns, but the header names 3"),
        ("G GT 0/0 0/1 0/0 0/0", "line 208 has 4 sample columns"),
        ("G GT", "line 208 has 0 sample columns"),
        ("G GT 0/0 0/x 0/0", "line 208: the GT field of sample s1 is not a call"),
        ("G GT 0/0 0/0 0/", "line 208: the GT field of sample s2 is not a call"),
        ("G GT 0/0 0/2 0/0", "line 208: the GT field of sample s1 refers to an allele"),
        (f"G GT 0/0 0/{2**64} 0/0", "sample s1 refers to an allele"),
        (". GT 0/0 0/1 0/0", "sample s1 refers to an allele"),
        ("G GT 0/0 0/0 0/0/1", "sample s2 has more than two alleles"),
        ("G DS 0 2.5 1", "line 208: the DS field of sample s1 is not a number from 0 to 2"),
        ("G DS 0 1 -1", "the DS field of sample s2"),
        ("G DS 1x 1 1", "the DS field of sample s0"),
        ("G DS 1 0e999 1", "the DS field of sample s1"),
    ],
)
def test_invalid_record_is_located(tmp_path, record, message):
    path = write_records(tmp_path / "x.vcf", [*["G GT 0/0 0/1 1/1"] * 200, record])
    with pytest.raises(dr.InputError, match=message):
        dr.open(path)


def test_polyploid_bcf_record_is_located(tmp_path):
    path = write_records(tmp_path / "x.vcf", [*["G GT 0/0 0/1 1/1"] * 9, "G GT 0/0 0/1/1 1"])
    with pytest.raises(dr.InputError, match="x.bcf, record 10: .* sample s1 has more than two"):
        dr.open(write_bcf(path))


@pytest.mark.parametrize(
    ("records", "sample_count", "message"),
    [
        ([], 3, "contains no variants"),
        ([], 0, "has no sample columns"),
        (["G DP 1 2 3"], 3, "no value in the fields GT and DS"),
    ],
)
def test_file_without_genotypes_is_rejected(tmp_path, records, sample_count, message):
    with pytest.raises(dr.InputError, match=message):
        dr.open(write_records(tmp_path / "x.vcf", records, sample_count))


def test_truncated_compressed_file(rng, tmp_path):
    path = write_bcf(write_vcf(tmp_path / "x.vcf", simulate_genotypes(rng)))
    content = path.read_bytes()
    path.write_bytes(content[:-28])
    with pytest.raises(dr.InputError, match="x.bcf lacks the end-of-file marker"):
        dr.open(path)
    path.write_bytes(content[:-100] + content[-28:])
    with pytest.raises(dr.InputError, match="x.bcf cannot be read"):
        dr.open(path)


@pytest.mark.parametrize(
    "record", ["G GT 0/0 0/1 1/0", "G GT:DP 0/0:1 0/1:3 1/0:5", "G DP:DS 7:0 7:1 7:1"]
)
def test_truncation_inside_last_sample_column(tmp_path, record):
    path = write_records(tmp_path / "x.vcf", [record] * 200)
    content = path.read_bytes().removesuffix(b"\n")
    path.write_bytes(content)
    assert_array_equal(read_calls(dr.open(path)).T[-1], [0, 1, 1])
    for removed_length in range(1, len(record.split()[-1]) + 1):
        path.write_bytes(content[:-removed_length])
        with pytest.raises(dr.InputError, match="line 207 .* truncated"):
            dr.open(path)


@BOTH_FORMATS
def test_irregular_dosage_fields(tmp_path, convert):
    records = [
        "G GT:FT:DS 0/1:low_depth:0.75 0/0:PASS:+0.25 1/1:.:2.",
        "G GT:DS 0/1:nan 0/0:NaN 1/1:-0",
        "G,T GT:DS 0/1:0.5,. 0/0:.,. 2/2:.,1.5",
    ]
    path = write_records(tmp_path / "x.vcf", records)
    path.write_text(path.read_text().replace("low_depth", "low depth"))
    data = dr.open(convert(path), layer="DS")
    assert_array_equal(read_calls(data).T, [[0.75, 0.25, 2], [1, 0, 0], [0.5, 0, 2]])


def test_converted_chromosomes_are_concatenated(rng, tmp_path, invoke_cli):
    calls = simulate_genotypes(rng)
    table = make_variant_table(400)
    for name, variants in ("a", slice(0, 101)), ("b", slice(101, 300)), ("c", slice(300, 400)):
        write_vcf(tmp_path / f"{name}.vcf", calls[:, variants], table[variants])
    for name in "ab":
        assert invoke_cli("convert", f"{name}.vcf", "-o", f"{name}.zarr").returncode == 0
    model = dr.PCA(3).fit(["a.zarr", "b.zarr", "c.vcf"])
    assert_models_close(model, compute_genotype_pca(calls, 3))


def test_stream_appends_vcf_and_bcf(rng, tmp_path):
    calls = simulate_genotypes(rng, 90, 100)
    paths = []
    for start in 0, 30, 60:
        path = write_vcf(tmp_path / f"batch{start}.vcf", calls[start : start + 30])
        path.write_text(path.read_text().replace("\ts", f"\tbatch{start}_"))
        paths.append(path)
    stream = dr.Stream.init(tmp_path / "stream", paths[0], n_components=3)
    stream.append(paths[1])
    stream.append(write_bcf(paths[2]))
    assert_models_close(stream.snapshot(), dr.PCA(3).fit(write_bed(tmp_path / "x", calls)), 1e-6)
