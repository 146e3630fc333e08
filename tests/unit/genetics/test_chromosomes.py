"""The chromosomes that the genotype recipe keeps."""

import gzip
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dimred_dask as dr
from helpers.genotypes import (
    make_variant_table,
    simulate_genotypes,
    write_bed,
    write_pgen,
    write_vcf,
    write_vcf_zarr,
)

SAMPLE_COUNT = 60
IS_MALE = np.arange(SAMPLE_COUNT) % 2 == 0


def make_genome(rng, names, *, hemizygous=(), haploid=(), megabases=None, variant_count=40):
    """Return calls and a variant table.

    The chromosomes in `hemizygous` are haploid in males, and those in `haploid` in all samples.
    """
    chromosomes = np.repeat(list(names), variant_count)
    calls = simulate_genotypes(rng, SAMPLE_COUNT, len(chromosomes))
    is_haploid = np.isin(chromosomes, hemizygous) & IS_MALE[:, None] | np.isin(chromosomes, haploid)
    calls[is_haploid] = 2 * rng.binomial(1, np.nan_to_num(calls[is_haploid]) / 2)
    lengths = [1e6 * (megabases or {}).get(name, 50 if megabases else 0.1) for name in names]
    positions = np.concatenate([np.linspace(1, n, variant_count, dtype=int) for n in lengths])
    return calls, make_variant_table(len(chromosomes), chrom=chromosomes, pos=positions)


def write_fileset(prefix, calls, table, has_sex=False):
    bed = write_bed(prefix, calls, table)
    sexes = np.where(IS_MALE, 1, 2) * has_sex
    prefix.with_suffix(".fam").write_text(
        "".join(f"0 s{i} 0 0 {s} -9\n" for i, s in enumerate(sexes))
    )
    return bed


def list_kept_chromosomes(data, table, recipe=None):
    names = dr.PCA(2, recipe=recipe).fit(data).feature_names_
    return list(dict.fromkeys(table.chrom[table.id.isin(names)]))


@pytest.mark.parametrize("has_sex", [False, True])
@pytest.mark.parametrize(
    ("names", "options", "dropped", "is_inferred"),
    [
        (range(1, 27), {"hemizygous": [23], "haploid": [24, 26]}, [23, 24, 26], False),
        (range(1, 27), {"megabases": {23: 155}}, [23, 24, 26], False),
        ([*range(1, 25), 26], {}, [23, 24, 26], False),
        (range(1, 27), {}, [], False),
        (range(1, 30), {}, [], False),
        (range(1, 31), {"hemizygous": [30]}, [30], True),
        (range(1, 28), {"hemizygous": [27]}, [27], True),
        (range(1, 21), {"hemizygous": [20]}, [20], True),
        (range(1, 23), {"hemizygous": [19], "haploid": [20, 22]}, [19, 20, 22], True),
        (range(1, 27), {"haploid": [26]}, [26], True),
        (range(1, 22), {"hemizygous": [19]}, [19], True),
        (range(1, 25), {"haploid": [24], "megabases": {23: 30}}, [24], True),
        ([21, 22, 23, 25, 26], {"megabases": {23: 60}}, [], False),
    ],
)
def test_numeric_codes_are_inferred_from_heterozygosity_and_extent(
    rng, tmp_path, names, options, dropped, is_inferred, has_sex
):
    calls, table = make_genome(rng, names, **options)
    bed = write_fileset(tmp_path / "x", calls, table, has_sex)
    with pytest.warns(dr.DimredWarning, match="--autosomes") if is_inferred else nullcontext():
        assert list_kept_chromosomes(bed, table) == [name for name in names if name not in dropped]


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (26, {"haploid": range(1, 27)}),
        (30, {}),
        (19, {"megabases": {19: 125}}),
        (23, {}),
        (24, {"haploid": [24]}),
    ],
    ids=["inbred lines", "female cattle", "female pigs", "diploid 23", "haploid 24"],
)
def test_ambiguous_numbers_need_the_autosome_count(rng, tmp_path, count, options):
    calls, table = make_genome(rng, range(1, count + 1), **options)
    bed = write_fileset(tmp_path / "x", calls, table)
    with pytest.raises(dr.InputError, match="x.bed: cannot infer.*--autosomes"):
        dr.PCA(2).fit(bed)
    assert list_kept_chromosomes(bed, table, [{"autosomes": {"count": count - 1}}]) == list(
        range(1, count)
    )


@pytest.mark.parametrize(
    ("kept", "dropped"),
    [
        ("1 23 24 26 29", "Z W chrM"),
        ("Chr1 Chr5", "ChrC Pt chloroplast mitochondria"),
        ("NC_000001.11 NT_187361.1", "NC_000023.11 NC_000024.10 NC_012920.1"),
        ("chr1_KI270706v1_random PAR1", "chrX_KI270880v1_alt chrY_KI270740v1_random"),
        ("chrIX chrX chrXI", "chrmt"),
    ],
)
def test_non_autosomal_contigs_are_dropped_by_name(rng, tmp_path, kept, dropped):
    calls, table = make_genome(rng, f"{kept} {dropped}".split(), variant_count=5)
    assert list_kept_chromosomes(write_bed(tmp_path / "x", calls, table), table) == kept.split()


def test_residual_heterozygosity_of_inbred_lines_drops_no_chromosome(rng, tmp_path):
    calls, table = make_genome(rng, range(1, 11), haploid=range(1, 11), variant_count=100)
    calls[:10, 400:450] = 1
    assert list_kept_chromosomes(write_fileset(tmp_path / "x", calls, table), table) == list(
        range(1, 11)
    )


def test_declared_chromosome_set_is_used(rng, tmp_path):
    calls, table = make_genome(rng, range(1, 28), haploid=range(1, 28), variant_count=4)
    declaration = "<autosomePairCt=26,X,Y,XY,M>"
    pgen = write_pgen(tmp_path / "a", calls[:, 80:], table[80:])
    pvar = tmp_path / "a.pvar"
    pvar.write_text(f"##chrSet={declaration}\n{pvar.read_text()}")
    paths = [write_bed(tmp_path / "b", calls[:, :80], table[:80]), pgen]
    store = write_vcf_zarr(tmp_path / "c.vcz", calls, table)
    store.attrs["vcf_meta_information"] = [["chrSet", declaration]]
    contigs = [*map(str, range(1, 27)), "X"]
    write_vcf_zarr(tmp_path / "d.vcz", calls[:, :104], table[:104], contigs)
    for data in paths, tmp_path / "c.vcz", tmp_path / "d.vcz":
        assert list_kept_chromosomes(data, table) == list(range(1, 27))


def test_convert_keeps_the_chromosome_set_of_a_vcf(rng, tmp_path, invoke_cli):
    calls, table = make_genome(rng, [26, 27], variant_count=5)
    text = write_vcf(tmp_path / "x.vcf", calls, table).read_text()
    text = text.replace("\n", "\n##chrSet=<ID=1,autosomePairCt=26,X,Y>\n", 1)
    (tmp_path / "x.vcf.gz").write_bytes(gzip.compress(text.encode()))
    assert invoke_cli("convert", "x.vcf.gz", "-o", "x.zarr").returncode == 0
    assert list_kept_chromosomes(tmp_path / "x.zarr", table) == [26]


def test_numbering_is_inferred_for_concatenated_files_and_streams(rng, tmp_path):
    calls, table = make_genome(rng, range(20, 27), hemizygous=[23], haploid=[24, 26])
    files = [
        write_pgen(tmp_path / f"chr{name}", calls[:, rows.index], rows)
        for name, rows in table.groupby("chrom")
    ]
    assert list_kept_chromosomes(files, table) == [20, 21, 22, 25]
    dr.Stream.init(tmp_path / "stream", write_bed(tmp_path / "x", calls, table), n_components=2)
    assert list_kept_chromosomes(tmp_path / "stream", table) == [20, 21, 22, 25]


def test_region_on_x_follows_the_autosome_count(rng, tmp_path):
    calls, table = make_genome(rng, range(22, 28), variant_count=5)
    steps = [{"select_features": {"regions": ["22", "23", "X"]}}, {"autosomes": {"count": 26}}]
    assert list_kept_chromosomes(write_bed(tmp_path / "x", calls, table), table, steps) == [22, 23]
    calls, table = make_genome(rng, ["1", "X"], variant_count=5)
    steps = [{"select_features": {"exclude_regions": ["23"]}}, "impute"]
    assert list_kept_chromosomes(write_bed(tmp_path / "y", calls, table), table, steps) == ["1"]


def test_excluded_region_on_an_absent_chromosome_warns(rng, tmp_path):
    calls, table = make_genome(rng, ["CM000668.2"])
    steps = [{"select_features": {"exclude_regions": ["6:1-5000"]}}]
    with pytest.warns(dr.DimredWarning, match="No region is on a chromosome"):
        dr.PCA(2, recipe=steps).fit(write_bed(tmp_path / "x", calls, table))


@pytest.mark.parametrize(
    ("fitted_names", "new_names"), [("22 23 24 26 X", "22 23 24 26 27"), ("21 22 X", "21 22 23")]
)
def test_projection_matches_numeric_codes_to_names(rng, tmp_path, fitted_names, new_names):
    calls, table = make_genome(rng, fitted_names.split())
    model = dr.PCA(2, recipe="none").fit(write_bed(tmp_path / "x", calls, table))
    new_table = table.assign(id="new_" + table.id, chrom=np.repeat(new_names.split(), 40))
    scores = model.transform(write_bed(tmp_path / "y", calls, new_table), correct=False)
    assert_allclose(scores, model.scores_, atol=1e-9)
