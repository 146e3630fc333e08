"""Genotype filters, LD pruning and detection of dominant regions."""

import subprocess
from functools import wraps
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import dimred_dask as dr
from dimred_dask.genetics import linkage
from dimred_dask.pipeline import runner
from dimred_dask.pipeline.config import parse_job
from dimred_dask.pipeline.config_files import load_job
from helpers.common import (
    allow_warning,
    assert_models_close,
    override_block_size,
)
from helpers.genotypes import (
    compute_genotype_pca,
    compute_variant_means,
    make_variant_table,
    requires_plink,
    simulate_genotypes,
    simulate_linked_genotypes,
    write_bed,
)


def run_pca_job(bed, **flags):
    output = bed.with_suffix(".zarr")
    runner.run_job(parse_job({"input": bed, "k": 3, "output": output, "overwrite": True, **flags}))
    return dr.load(output)


def test_filters_apply_in_plink_order(rng, tmp_path, small_blocks, invoke_cli):
    calls = simulate_genotypes(rng, 80, missing_rate=0.04, fst=0.4)
    calls[:3, :150] = np.nan
    (tmp_path / "keep.txt").write_text("#FID IID\n" + "".join(f"fs{i} s{i}\n" for i in range(70)))
    (tmp_path / "extract.txt").write_text("".join(f"rs{j}\n" for j in range(20, 400)))
    write_bed(tmp_path / "x", calls)
    flags = "--maf 0.2 --geno 0.05 --mind 0.1 --keep keep.txt --extract extract.txt -k 3"
    region_flags = "--exclude-regions", "chr4:350,000-360000", "--exclude-regions", "2"
    completed = invoke_cli("pca", "x", "-o", "x.zarr", *flags.split(), *region_flags)
    assert completed.returncode == 0, completed.stderr

    calls = calls[:70, np.r_[20:100, 200:349, 360:400]]
    calls = calls[np.isnan(calls).mean(1) <= 0.1]
    minor_frequencies = (
        np.minimum(compute_variant_means(calls), 2 - compute_variant_means(calls)) / 2
    )
    calls = calls[:, (np.isnan(calls).mean(0) <= 0.05) & (minor_frequencies >= 0.2)]
    assert len(calls) <= 67
    assert_models_close(dr.load(tmp_path / "x.zarr"), compute_genotype_pca(calls, 3))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "text",
    [
        "s1\ns3\ns5\ns7",
        "\ufeffFID,IID\r\nfs1,s1\r\n\r\nfs3,s3\r\nfs5,s5\r\nfs7,s7\r\n,\r\n",
        '#IID;group\n"s1";"a"\n"s3";"b"\n"s5";"b"\n"s7";"b"\n',
        "fs7\ts7\nfs5\ts5\nfs3\ts3\nfs1\ts1\n",
    ],
)
def test_sample_list_formats_are_parsed(rng, tmp_path, text):
    list_path = tmp_path / "list.txt"
    list_path.write_bytes(text.encode())
    bed = write_bed(tmp_path / "x", simulate_genotypes(rng, 9))
    assert_array_equal(run_pca_job(bed, keep=list_path).sample_names_, ["s1", "s3", "s5", "s7"])
    assert len(run_pca_job(bed, remove=list_path).sample_names_) == 5


def test_invalid_selections_are_rejected(rng, tmp_path):
    bed = write_bed(tmp_path / "x", simulate_genotypes(rng, 9))
    list_path = tmp_path / "list.txt"
    list_path.write_text("1 5000 nine\n")
    for flags, message in [
        ({"keep": list_path}, "list.txt matches none of the samples"),
        ({"extract": tmp_path / "absent.txt"}, "absent.txt cannot be read"),
        ({"regions": list_path}, "list.txt, line 1"),
        ({"regions": ["1:9-5"]}, "not a region"),
        ({"regions": ["9"]}, "no feature is left"),
        ({"maf": 0.7}, "maf: .*less than or equal to 0.5"),
        ({"project_rest": True}, "set --keep"),
    ]:
        with pytest.raises(dr.InputError, match=message):
            run_pca_job(bed, **flags)


def test_list_paths_are_relative_to_config_file(rng, tmp_path):
    write_bed(tmp_path / "x", simulate_genotypes(rng))
    (tmp_path / "regions.bed").write_text("chrom\tstart\tend\nchr1\t1000\t30000\n")
    (tmp_path / "job.yaml").write_text("input: x\noutput: x.zarr\nregions: regions.bed\nk: 2")
    runner.run_job(load_job(tmp_path / "job.yaml"))
    assert_array_equal(xr.open_zarr(tmp_path / "x.zarr").position, range(2000, 30001, 1000))


def compute_reference_pruning(calls, table, r2, window_variants, window_bases):
    """Return the IDs that the documented pruning rule keeps, using pandas' correlations."""
    is_correlated = pd.DataFrame(calls).corr().to_numpy() ** 2 > r2
    kept = []
    minor_frequencies = np.round(
        np.minimum(compute_variant_means(calls), 2 - compute_variant_means(calls)), 12
    )
    chrom = table.chrom.to_numpy()
    pos = table.pos.to_numpy()
    for j in range(len(table)):
        neighbors = (
            i
            for i in kept[::-1]
            if chrom[i] == chrom[j] and (j - i < window_variants or pos[j] - pos[i] <= window_bases)
        )
        for i in filter(is_correlated[j].__getitem__, list(neighbors)):
            if minor_frequencies[i] >= minor_frequencies[j]:
                break
            kept.remove(i)
        else:
            kept.append(j)
    return table.id[kept]


@pytest.mark.exhaustive
@pytest.mark.parametrize("missing", [0, 0.01, 0.2])
@pytest.mark.parametrize(("window_variants", "window_kb"), [(50, 200), (3, 0), (0, 6)])
@allow_warning("linkage disequilibrium, not ancestry")
def test_ld_prune_matches_reference_for_any_block_size(
    rng, tmp_path, missing, window_variants, window_kb
):
    calls = simulate_linked_genotypes(rng, 203, 300, missing)
    table = make_variant_table(
        300, chrom=[1] * 130 + [2] + [3] * 9 + [4] * 160, pos=rng.integers(1, 3000, 300).cumsum()
    )
    bed = write_bed(tmp_path / "x", calls, table)
    expected = compute_reference_pruning(calls, table, 0.2, window_variants, 1000 * window_kb)
    recipe = [{"ld_prune": {"window_variants": window_variants, "window_kb": window_kb}}]
    assert "rs130" in set(expected)
    assert len(expected) < 250
    for block_size, workers in (10**6, 1), (2000, 2), (203, 7):
        with override_block_size(block_size):
            model = dr.PCA(2, recipe=recipe, workers=workers).fit(bed)
        assert_array_equal(model.feature_names_, expected)


@pytest.mark.parametrize(("warm_up_variants", "warm_up_windows"), [(1, 1), (256, 4)])
@allow_warning("linkage disequilibrium, not ancestry")
def test_ld_prune_splits_one_chromosome_among_workers(
    rng, tmp_path, monkeypatch, warm_up_variants, warm_up_windows
):
    """With a minimal warm-up, some segments start from a wrong state and are pruned again."""
    monkeypatch.setattr(linkage, "_WARM_UP_VARIANTS", warm_up_variants)
    monkeypatch.setattr(linkage, "_WARM_UP_WINDOWS", warm_up_windows)
    prune_segment = mock.Mock(wraps=linkage._prune_segment)
    # With the name of the original, the wrapper can be pickled for the digest of a checkpoint.
    wrapper = wraps(linkage._prune_segment)(lambda *arguments: prune_segment(*arguments))
    monkeypatch.setattr(linkage, "_prune_segment", wrapper)
    calls = simulate_linked_genotypes(rng, 60, 2600)
    table = make_variant_table(2600, chrom=1)
    recipe = [{"ld_prune": {"r2": 0.1, "window_variants": 5, "window_kb": 0}}]
    with override_block_size(60 * 25):
        model = dr.PCA(2, recipe=recipe, workers=8).fit(write_bed(tmp_path / "x", calls, table))
    assert_array_equal(model.feature_names_, compute_reference_pruning(calls, table, 0.1, 5, 0))
    segments = [call.args[-1].segment for call in prune_segment.call_args_list]
    repeated_count = sum(segment.initial_state is not None for segment in segments)
    assert len(segments) - repeated_count == 8
    assert (repeated_count > 0) == (warm_up_variants == 1)


def test_ld_prune_rejects_unsorted_variants(rng, tmp_path):
    for column, value in ("pos", 5), ("chrom", 1):
        table = make_variant_table(400)
        table.loc[250, column] = value
        with pytest.raises(dr.InputError, match="rs250 is out of order"):
            run_pca_job(write_bed(tmp_path / "x", simulate_genotypes(rng), table), ld_prune=0.2)


@requires_plink
def test_pruning_and_filters_agree_with_plink(rng, tmp_path):
    bed = write_bed(tmp_path / "x", simulate_linked_genotypes(rng, 200, 1000))

    def run_plink(flags, output_suffix):
        subprocess.run(f"plink2 --bfile x {flags}".split(), cwd=tmp_path, check=True)
        return (tmp_path / f"plink2.{output_suffix}").read_text().split()

    kept = run_pca_job(bed, ld_prune=0.3).feature_names_
    assert len(run_plink("--indep-pairwise 200kb 0.3", "prune.in")) == pytest.approx(len(kept), 0.1)
    (tmp_path / "kept").write_text("\n".join(kept))
    assert run_plink("--extract kept --indep-pairwise 200kb 0.3", "prune.out") == []
    filtered = run_plink("--maf 0.25 --geno 0.02 --mind 0.025 --write-snplist", "snplist")
    with pytest.warns(dr.DimredWarning, match="linkage"):
        assert_array_equal(
            run_pca_job(bed, maf=0.25, geno=0.02, mind=0.025).feature_names_, filtered
        )


def test_component_dominated_by_one_region_is_reported(rng, tmp_path, invoke_cli):
    calls = simulate_genotypes(rng, 200, 2000)
    assert run_pca_job(write_bed(tmp_path / "x", calls)).report_["regions"] == []
    inversion = rng.binomial(2, 0.4, (200, 1))
    calls[:, 1100:1160] = np.where(rng.random((200, 60)) < 0.9, inversion, calls[:, 1100:1160])
    write_bed(tmp_path / "x", calls)
    stdout = invoke_cli("pca", "x.bed", "-o", "y.zarr").stdout
    assert "on 60 variants in 3:1101000-1160000" in stdout
    assert len(dr.load(tmp_path / "y.zarr").report_["regions"]) == 1
