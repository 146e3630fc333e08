"""Tests of variant and sample tables: layouts, memory use and size limits."""

import tracemalloc
from compression import zstd

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dimred_dask as dr
from dimred_dask.readers.genotypes import text_blocks, variant_tables
from dimred_dask.storage import compressed_text
from helpers.genotypes import (
    make_variant_table,
    simulate_genotypes,
    write_bed,
    write_pgen,
    write_vcf_zarr,
)


def test_variant_table_layouts_agree(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(text_blocks, "_BLOCK_BYTES", 1000)
    table = make_variant_table(
        400, alt=["A" * (1 + index % 200) for index in range(400)], info="a b"
    )
    pgen = write_pgen(tmp_path / "x", simulate_genotypes(rng), table)
    (tmp_path / "x.pvar").unlink()
    for header, columns in [
        ("#CHROM ID ALT REF POS INFO\n", "chrom id alt ref pos info"),
        ("", "chrom id cm pos alt ref"),
        ("", "chrom id pos alt ref"),
    ]:
        text = header + table[columns.split()].to_csv(sep="\t", header=False, index=False)
        (tmp_path / "x.pvar.zst").write_bytes(zstd.compress(text.encode()))
        variants = dr.open(pgen).features
        assert_array_equal(variants.coordinate[:], table.id)
        assert_array_equal(variants.annotations["alt"][:], table.alt)
        assert_array_equal(variants.annotations["position"][:], table.pos)


@pytest.mark.parametrize(("field", "name"), [(b"rs1", "rs1"), (b"\xc3\xa9\xe9", "\xe9\\xe9")])
def test_missing_identifiers_become_loci(tmp_path, field, name):
    lines = b"1 . 0 0 C A", b"1 %s 0 7 C A" % field, b"X . 0 -10 CT .", b"2 x 0 1 C A"
    (tmp_path / "x.bim").write_bytes(b"\n".join([*lines, b"2 . 0 123456789012345678 G T"]))
    names = variant_tables.read_variants(tmp_path / "x.bim").read_names().tolist()
    assert names == ["1:0:A:C", name, "X:-10:.:CT", "x", "2:123456789012345678:T:G"]


def test_compressed_variant_names_are_saved_with_the_model(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(compressed_text, "_CHUNK_LENGTH", 64)
    table = make_variant_table(400)
    path = write_bed(tmp_path / "x", simulate_genotypes(rng), table)
    model = dr.PCA(2, recipe={"maf": 0.3}).fit(path)
    model.save(tmp_path / "model.zarr")
    assert len(model.feature_names_) < len(table)
    assert_array_equal(model.feature_names_in_, table.id)
    assert_array_equal(dr.load(tmp_path / "model.zarr").feature_names_in_, table.id)


def test_error_in_later_block_reports_line_number(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(text_blocks, "_BLOCK_BYTES", 1000)
    bed = write_bed(tmp_path / "x", simulate_genotypes(rng))
    bim = tmp_path / "x.bim"
    bim.write_text(bim.read_text().replace("\t321000\t", "\tunknown\t"))
    with pytest.raises(dr.InputError, match="x.bim, line 321"):
        dr.open(bed)


def test_variant_table_is_compact(tmp_path):
    variant_count = 200_000
    bim = tmp_path / "x.bim"
    bim.write_text("".join(f"1\t1:{j}:ACGT:A\t0\t{j}\tA\tACGT\n" for j in range(variant_count)))
    variant_tables.read_variants(bim)  # Excludes imports from the measurement.
    tracemalloc.start()
    variants = variant_tables.read_variants(bim)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert variants.size == variant_count
    assert retained_bytes < 20 * variant_count


@pytest.mark.parametrize("suffix", [".bim", ".fam", ".pvar", ".psam"])
@pytest.mark.parametrize("is_appended", [False, True])
def test_oversized_line_is_rejected(rng, tmp_path, suffix, is_appended):
    write_fileset = write_pgen if suffix.startswith(".p") else write_bed
    path = write_fileset(tmp_path / "x", simulate_genotypes(rng, 8, 20))
    with (tmp_path / f"x{suffix}").open("ab" if is_appended else "wb") as file:
        file.truncate(100_000_000)
    with pytest.raises(dr.InputError, match=rf"x\{suffix}, line \d+ is longer than the limit"):
        dr.open(path)


def test_vcf_zarr_with_inconsistent_shape_is_rejected(rng, tmp_path):
    group = write_vcf_zarr(
        tmp_path / "x.vcz", simulate_genotypes(rng, 8, 20), make_variant_table(20)
    )
    group["variant_position"].resize((10**8,))
    with pytest.raises(dr.InputError, match="variant_position has shape"):
        dr.open(tmp_path / "x.vcz")


@pytest.mark.parametrize(
    ("key", "index", "value", "message"),
    [
        ("call_genotype", (7, 3, 1), 9, "variant 7, sample 3 .* allele index 9"),
        ("variant_contig", 5, -1, "variant 5 .* contig index -1"),
    ],
)
def test_vcf_zarr_with_invalid_index_is_rejected(rng, tmp_path, key, index, value, message):
    group = write_vcf_zarr(
        tmp_path / "x.vcz", simulate_genotypes(rng, 8, 20), make_variant_table(20)
    )
    group[key][index] = value
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(2).fit(tmp_path / "x.vcz")


def test_vcf_zarr_padding_and_missing_alleles(rng, tmp_path):
    pairs = np.array([[0, 0], [0, 1], [1, 1], [0, -2], [1, -2], [-1, -2], [-2, -2], [1, -1]])
    allele_counts = np.array([0, 1, 2, 0, 2, np.nan, np.nan, np.nan])
    choices = rng.integers(len(pairs), size=(20, 30))
    calls = allele_counts[choices].T
    group = write_vcf_zarr(tmp_path / "x.vcz", calls, make_variant_table(20))
    group["call_genotype"][:] = pairs[choices]
    assert dr.PCA(2).fit(tmp_path / "x.vcz").mean_ == pytest.approx(np.nanmean(calls, 0))
