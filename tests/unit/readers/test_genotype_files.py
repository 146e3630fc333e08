"""Tests of the genotype formats against PLINK and a NumPy reference."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.api import ExecutionConfig
from dimred_dask.jobs.conversion import convert
from dimred_dask.results.exports.formats import export_result
from helpers.common import (
    ALL_METHODS,
    CERTIFIED_METHODS,
    allow_approximation,
    assert_models_close,
    compute_reference_pca,
    override_block_size,
    run_cli_subprocess,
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
    write_vcf,
)


@pytest.mark.parametrize("name", ["hapmap3", "snprelate_hapmap"])
def test_results_match_plink(reference_data, tmp_path, name, invoke_cli):
    directory = reference_data / "genotypes" / name
    assert invoke_cli("pca", directory / name, "-o", tmp_path / "out.zarr").returncode == 0
    completed = invoke_cli("export", "out.zarr", "--to", "plink", "-o", "out")
    assert completed.returncode == 0, completed.stderr
    values = np.loadtxt(directory / "expected/plink2.eigenval")
    assert_allclose(np.loadtxt(tmp_path / "out.eigenval"), values, 1e-5)
    actual, expected = (
        pd.read_csv(file, sep="\t", index_col=[0, 1], dtype={"#FID": str})
        for file in (tmp_path / "out.eigenvec", directory / "expected/plink2.eigenvec")
    )
    pd.testing.assert_frame_equal(actual * np.sign((actual * expected).sum()), expected, atol=1e-5)
    if name == "snprelate_hapmap":
        calls, table = read_bed(directory / name)
        paths = (
            write_pgen(tmp_path / "x", calls, table),
            write_vcf(tmp_path / "x.vcf", calls, table),
        )
        for path in paths:
            # A few samples dominate some components of this small cohort.
            with pytest.warns(dr.DimredWarning, match="of its variance on samples"):
                model = dr.PCA().fit(path)
            assert_models_close(model, dr.load(tmp_path / "out.zarr"))


def test_allele_weights_reproduce_eigenvectors(rng, tmp_path):
    calls = simulate_genotypes(rng)
    dr.PCA(3, whiten=True).fit(write_bed(tmp_path / "x", calls)).save(tmp_path / "out.zarr")
    files = export_result(tmp_path / "out.zarr", "plink", tmp_path / "out")
    eigenvectors = pd.read_csv(files[0], sep="\t").filter(like="PC")
    eigenvalues = np.loadtxt(files[1])
    weights = pd.read_csv(files[2], sep="\t")
    assert weights.iloc[:2, :5].values.tolist() == [[1, "rs0", "G", "A", a] for a in "GA"]
    # The sum over alleles that `plink2 --score ... variance-standardize` computes.
    by_allele = weights.filter(like="PC").to_numpy()
    averages = standardize_calls(calls) @ (by_allele[1::2] - by_allele[::2]) / calls.shape[1]
    assert_allclose(averages / np.sqrt(eigenvalues), eigenvectors, atol=1e-5)
    with pytest.raises(dr.InputError, match="already exists"):
        export_result(tmp_path / "out.zarr", "plink", tmp_path / "out")
    dr.PCA(3).fit(impute_missing_calls(calls)).save(tmp_path / "plain.zarr")
    with pytest.raises(dr.InputError, match="not fitted on genotype files"):
        export_result(tmp_path / "plain.zarr", "plink", tmp_path / "plain")


def test_all_formats_give_the_same_result(rng, tmp_path, small_blocks):
    from bio2zarr import vcf

    calls = simulate_genotypes(rng)
    table = make_variant_table(400)
    bed = write_bed(tmp_path / "x", calls)
    vcf_path = write_vcf(tmp_path / "x.vcf", calls)
    one_contig = write_vcf(tmp_path / "one.vcf", calls, make_variant_table(400, chrom=1))
    vcf.convert([one_contig], tmp_path / "ragged.vcz", variants_chunk_size=33, samples_chunk_size=7)
    convert(dr.open(bed), ExecutionConfig(), tmp_path / "allele_counts.zarr", False)
    filesets = [
        write_bed(tmp_path / "a", calls[:, :100], table[:100]),
        write_pgen(tmp_path / "b", calls[:, 100:], table[100:]),
    ]
    others = (
        vcf_path,
        tmp_path / "ragged.vcz",
        tmp_path / "allele_counts.zarr",
        filesets,
    )
    for data in bed, tmp_path / "x", tmp_path / "x.fam", write_pgen(tmp_path / "y", calls), *others:
        model = dr.PCA().fit(data)
        assert_models_close(model, compute_genotype_pca(calls, 10))
        assert_array_equal(model.sample_names_, make_sample_ids(61))
        assert_array_equal(model.feature_names_, table.id)
    with pytest.raises(dr.InputError, match="share variants, and 100 in all"):
        dr.open([bed, filesets[0]])
    with pytest.raises(dr.InputError, match="has t0 as sample 1"):
        dr.open([bed, write_bed(tmp_path / "z", calls, sample_ids=make_sample_ids(61, "t"))])


def test_dosages(rng, tmp_path, small_blocks):
    calls = simulate_genotypes(rng)
    calls[:, 200:] = (
        np.round(np.clip(calls[:, 200:] + rng.normal(0, 0.2, (61, 200)), 0, 2) * 2**14) / 2**14
    )
    assert_models_close(
        dr.PCA(5).fit(write_pgen(tmp_path / "x", calls)), compute_genotype_pca(calls, 5)
    )
    filesets = (
        write_bed(tmp_path / "a", calls[:, :200]),
        write_pgen(tmp_path / "b", calls[:, 200:], make_variant_table(400)[200:]),
    )
    assert_models_close(
        dr.PCA(5, method="krylov", tol=1e-9).fit(filesets), compute_genotype_pca(calls, 5)
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(150, 700), (700, 150)])
@pytest.mark.parametrize("method", ALL_METHODS, ids=str)
@allow_approximation
def test_solvers_match_reference(rng, tmp_path, method, shape):
    calls = simulate_genotypes(rng, *shape, fst=0.4)
    with override_block_size(40_000):
        model = dr.PCA(2, method=method, tol=1e-8).fit(write_bed(tmp_path / "x", calls))
    if method in CERTIFIED_METHODS:
        assert_models_close(model, compute_genotype_pca(calls, 2))
    else:
        rtol = 0.5 if isinstance(method, dict) else 0.01
        assert_allclose(
            model.singular_values_, compute_genotype_pca(calls, 2).singular_values_, rtol
        )


def test_other_recipes_and_jobs_use_imputed_calls(rng, tmp_path, small_blocks):
    calls = simulate_genotypes(rng, 61, 40)
    bed = write_bed(tmp_path / "x", calls)
    values = impute_missing_calls(calls)
    model = dr.PCA(3, recipe="none").fit(bed)
    assert_models_close(model, compute_reference_pca(values, 3))
    assert_allclose(model.transform(write_bed(tmp_path / "one", calls[:1])), model.scores_[:1])
    clipped = standardize_calls(calls).clip(-1, 1)
    recipe = ["scale_genotypes", {"clip": {"min_value": -1, "max_value": 1}}]
    assert_models_close(dr.PCA(3, recipe=recipe).fit(bed), compute_reference_pca(clipped, 3))
    assert_allclose(dr.gram(bed), values.T @ values)
    assert_allclose(np.matmul(*map(np.asarray, dr.qr(bed))), values, atol=1e-12)
    assert_models_close(dr.PCA(3, recipe="genotype").fit(values), compute_genotype_pca(calls, 3))
    with pytest.raises(dr.InputError, match="from 0 to 2"):
        dr.PCA(3, recipe="genotype").fit(3 * values)


def test_auto_selects_krylov_for_large_cohort(tmp_path):
    from dimred_dask.api import DecompositionOptions, describe_plan

    for samples, method in (400, "gram"), (8000, "krylov"):
        bed = write_bed(tmp_path / "x", np.ones((samples, 1)))
        make_variant_table(50_000).to_csv(tmp_path / "x.bim", sep="\t", header=False, index=False)
        with bed.open("ab") as file:
            file.truncate(3 + 50_000 * samples // 4)
        assert describe_plan(dr.open(bed), DecompositionOptions())["Method"].startswith(method)


@pytest.mark.long
def test_cluster_matches_threads(rng, tmp_path, small_blocks):
    from distributed import Client

    calls = simulate_genotypes(rng)
    recipe = ["filter_missing_samples", {"ld_prune": {"r2": 0.1}}, "scale_genotypes"]
    pgen = write_pgen(tmp_path / "y", calls)
    expected = dr.PCA(3, recipe=recipe).fit(write_bed(tmp_path / "x", calls))
    with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
        model = dr.PCA(3, recipe=recipe).fit(pgen)
        assert_models_close(model, expected)
        assert_allclose(model.transform(pgen), expected.scores_, atol=1e-9)


@pytest.mark.parametrize("method", CERTIFIED_METHODS)
def test_monomorphic_variants(rng, tmp_path, method):
    calls = simulate_genotypes(rng)
    calls[:, :5] = 0, 2, 1, np.nan, 1
    calls[::2, 4] = np.nan
    bed = write_bed(tmp_path / "x", calls)
    model = dr.PCA(4, method=method, tol=1e-9).fit(bed)
    assert_models_close(model, compute_genotype_pca(calls, 4))
    assert np.isfinite(model.transform(write_bed(tmp_path / "y", simulate_genotypes(rng, 5)))).all()
    assert len(dr.PCA(4, recipe=["ld_prune"]).fit(bed).feature_names_) <= 395


def test_sample_without_calls_is_rejected_only_by_a_fit(rng, tmp_path):
    model = dr.PCA(3).fit(write_bed(tmp_path / "x", simulate_genotypes(rng)))
    calls = simulate_genotypes(rng)
    calls[17] = np.nan
    path = write_bed(tmp_path / "y", calls)
    with pytest.raises(dr.InputError, match="no calls.* s17.*--mind.*filter_missing_samples"):
        dr.PCA(3).fit(path)
    with pytest.warns(dr.DimredWarning, match="s17, have too few calls"):
        assert np.isnan(model.transform(path)[17]).all()


@pytest.mark.parametrize(
    ("suffix", "corrupt", "message"),
    [
        (".bed", lambda data: data[:-1], "x.bed has 6,402 bytes"),
        (".bed", lambda data: data[:2] + b"\0" + data[3:], "require 6,203"),
        (".bed", lambda data: b"", "does not start"),
        (".bim", lambda data: data[: data.rindex(b"4\trs")], "399 variants in x.bim"),
        (".bim", lambda data: data[:-4], "x.bim, line 400"),
        (".bim", lambda data: data.replace(b"\t5000\t", b"\tfive\t"), "x.bim, line 5"),
        (".bim", lambda data: b"", "x.bim"),
        (".fam", lambda data: data[: data.index(b"fs50")], "50 samples in x.fam"),
        (".fam", lambda data: data[: data.index(b"fs61")], "more samples than the 61"),
        (".pgen", lambda data: data[:-20], "x.pgen cannot be read"),
        (".psam", lambda data: data + b"s\tNA\n", "63 samples in x.psam"),
        (".pvar", lambda data: data[: data.rindex(b"\n4\t") + 1], "399 variants in x.pvar"),
    ],
)
def test_inconsistent_fileset_is_rejected(rng, tmp_path, suffix, corrupt, message):
    write_fileset = write_pgen if suffix.startswith(".p") else write_bed
    path = write_fileset(tmp_path / "x", simulate_genotypes(rng, 62))
    file = tmp_path / f"x{suffix}"
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(2).fit(path)
    file.unlink()
    with pytest.raises(dr.InputError, match="missing|does not exist"):
        dr.open(path)


@pytest.mark.parametrize("samples", [60, 61, 62, 63])
def test_fileset_with_irregular_labels_and_random_padding(rng, tmp_path, samples):
    calls = simulate_genotypes(rng, samples)
    table = make_variant_table(
        400, chrom=["chr1"] * 200 + ["1"] * 100 + ["chrX", "23", "Y", "chrM"] * 25
    )
    table.loc[:5, "pos"] = -3
    table.loc[7, "id"] = "."
    table.loc[8:9, "id"] = "NA"
    table.loc[table.chrom == "23", "chrom"] = "X"
    bed = write_bed(tmp_path / "x", calls, table)
    fam = [f"{i} {'twin' if i < 2 else f'0{i}'} 0 0 1 -9 extra 7" for i in range(samples)]
    (tmp_path / "x.fam").write_bytes(("\ufeff" + "\r\n".join(fam) + "\r\n\r\n").encode())
    packed = np.fromfile(bed, np.uint8)
    rows = packed[3:].reshape(400, -1)
    padding_mask = (0xFF << 2 * (samples % 4 or 4)) & 0xFF
    rows[:, -1] |= rng.integers(256, size=400, dtype=np.uint8) & padding_mask
    packed.tofile(bed)

    model = dr.PCA(3).fit(bed)
    assert_models_close(model, compute_genotype_pca(calls[:, :300], 3))
    model.save(tmp_path / "out.zarr")
    result = xr.open_zarr(tmp_path / "out.zarr")
    assert_array_equal(result["sample"][:3], ["0_twin", "1_twin", "02"])
    assert_array_equal(result.FID[:3], ["0", "1", "2"])
    assert_array_equal(result.feature[7:10], ["chr1:8000:G:A", "NA", "NA-1"])


@pytest.mark.parametrize(
    ("names", "autosome_count"),
    [("1 22 23 25 26", 3), ("1 23 29 X", 3), ("0 XY MT scaffold7", 3), ("chr23 chr24 chrX", 2)],
)
def test_autosomes_are_inferred_from_names(rng, tmp_path, names, autosome_count):
    chromosomes = np.repeat(names.split(), 20)
    bed = write_bed(
        tmp_path / "x",
        simulate_genotypes(rng, 30, len(chromosomes)),
        make_variant_table(len(chromosomes), chrom=chromosomes),
    )
    assert len(dr.PCA(2).fit(bed).feature_names_) == 20 * autosome_count


def test_multiallelic_half_missing_and_haploid_calls(rng, tmp_path):
    counts_by_genotype = {"0/0": 0, "0/2": 1, "1|0": 1, "1/2": 2, "2/2": 2, "0": 0, "2": 2}
    counts_by_genotype |= dict.fromkeys(["./.", "./1", "0/.", "."], np.nan)
    genotypes = rng.choice(list(counts_by_genotype), (40, 60))
    table = make_variant_table(60, alt="A,T")
    calls = np.vectorize(counts_by_genotype.get, otypes=[float])(genotypes)
    model = dr.PCA(3).fit(write_vcf(tmp_path / "x.vcf", genotypes, table))
    assert_models_close(model, compute_genotype_pca(calls, 3))

    alleles = np.sort(rng.integers(3, size=(60, 40, 2)))
    calls = (alleles > 0).sum(2).T.astype(float)
    assert_models_close(
        dr.PCA(3).fit(write_pgen(tmp_path / "x", calls, table, alleles)),
        compute_genotype_pca(calls, 3),
    )


@pytest.mark.long
def test_convert_command(rng, tmp_path):
    write_vcf(tmp_path / "x.vcf", simulate_genotypes(rng))
    for extra_flags in [], ["--overwrite"]:
        assert (
            "61 samples × 400 variants"
            in run_cli_subprocess(
                "convert", "x.vcf", "-o", "x.zarr", *extra_flags, cwd=tmp_path
            ).stdout
        )
    (tmp_path / "x.vcf").write_text("not a VCF\n")
    process = run_cli_subprocess("convert", "x.vcf", "-o", "y.zarr", cwd=tmp_path)
    assert (process.returncode, "Traceback" in process.stderr) == (2, False)
    assert not (tmp_path / "y.zarr").exists()
