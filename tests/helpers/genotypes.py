"""Genotype simulation, file writers and reference computations, independent of the package.

`calls` is a samples × variants array of ALT allele counts, with NaN for a missing call.
"""

import math
import shutil
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import zarr

from helpers.common import compute_reference_pca

requires_plink = pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not installed")


def simulate_genotypes(
    rng, sample_count=61, variant_count=400, missing_rate=0.02, fst=0.1, population_count=3
):
    """Simulate calls under the Balding–Nichols model, with the fixation index `fst`."""
    ancestral_frequencies = rng.uniform(0.1, 0.9, variant_count)
    population_frequencies = rng.beta(
        ancestral_frequencies * (1 / fst - 1),
        (1 - ancestral_frequencies) * (1 / fst - 1),
        (population_count, variant_count),
    )
    calls = rng.binomial(
        2, population_frequencies[np.arange(sample_count) % population_count]
    ).astype(float)
    calls[rng.random(calls.shape) < missing_rate] = np.nan
    return calls


def simulate_linked_genotypes(rng, sample_count, variant_count, missing_rate=0.02):
    """Simulate calls whose neighboring variants are in linkage disequilibrium."""
    draws = rng.random((2, sample_count, variant_count))
    for j in range(1, variant_count):
        draws[..., j] = np.where(
            rng.random((2, sample_count)) < 0.85, draws[..., j - 1], draws[..., j]
        )
    calls = (draws < rng.uniform(0.1, 0.9, variant_count)).sum(0).astype(float)
    calls[rng.random(calls.shape) < missing_rate] = np.nan
    return calls


def make_variant_table(count, **columns):
    """Return a .bim table of `count` variants on four chromosomes; `columns` override defaults."""
    indices = np.arange(count)
    defaults = {"chrom": 1 + 4 * indices // count, "id": [f"rs{j}" for j in indices], "cm": 0}
    return pd.DataFrame(defaults | {"pos": 1000 * (indices + 1), "alt": "A", "ref": "G"} | columns)


def make_sample_ids(count, prefix="s"):
    return [f"{prefix}{i}" for i in range(count)]


def write_bed(prefix, calls, variant_table=None, sample_ids=None):
    """Write .bed, .bim and .fam files, and return the path of the .bed file."""
    sample_count, variant_count = calls.shape
    codes = np.zeros((variant_count, 4 * math.ceil(sample_count / 4)), np.uint8)
    codes[:, :sample_count] = np.select([calls == 2, calls == 1, calls == 0], [0, 2, 3], 1).T
    packed = (codes.reshape(variant_count, -1, 4) << np.arange(0, 8, 2)).sum(2).astype(np.uint8)
    prefix.with_suffix(".bed").write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    variant_table = make_variant_table(variant_count) if variant_table is None else variant_table
    variant_table.to_csv(prefix.with_suffix(".bim"), sep="\t", header=False, index=False)
    lines = (f"f{name} {name} 0 0 1 -9\n" for name in sample_ids or make_sample_ids(sample_count))
    prefix.with_suffix(".fam").write_text("".join(lines))
    return prefix.with_suffix(".bed")


def read_bed(prefix):
    """Return the calls and the variant table of a PLINK 1 fileset."""
    column_names = ["chrom", "id", "cm", "pos", "alt", "ref"]
    table = pd.read_csv(prefix.with_suffix(".bim"), sep="\t", names=column_names)
    packed = np.fromfile(prefix.with_suffix(".bed"), np.uint8, offset=3).reshape(len(table), -1, 1)
    calls = np.array([2, np.nan, 1, 0])[packed >> np.arange(0, 8, 2) & 3].reshape(len(table), -1)
    sample_count = len(prefix.with_suffix(".fam").read_text().splitlines())
    return calls[:, :sample_count].T, table


def write_pgen(prefix, calls, variant_table=None, alleles=None):
    """Write .pgen, .pvar and .psam files, and return the path of the .pgen file.

    `alleles`, a variants × samples × 2 array of allele indices, replaces the values of `calls`.
    """
    import pgenlib

    sample_count, variant_count = calls.shape
    has_dosages = bool(np.nansum(calls % 1))
    variant_table = make_variant_table(variant_count) if variant_table is None else variant_table
    path = prefix.with_suffix(".pgen")
    options = {"dosage_present": has_dosages, "allele_ct_limit": 2 if alleles is None else 3}
    with pgenlib.PgenWriter(bytes(path), sample_count, variant_count, False, **options) as writer:
        for j, column in enumerate(np.nan_to_num(calls.T, nan=-9)):
            if alleles is not None:
                allele_count = 2 + variant_table.alt[j].count(",")
                writer.append_alleles(alleles[j].ravel().astype(np.int32), False, allele_count)
            elif has_dosages:
                writer.append_dosages(column.copy())
            else:
                writer.append_biallelic(column.astype(np.int8))
    lines = variant_table[["chrom", "pos", "id", "ref", "alt"]].to_csv(
        sep="\t", header=False, index=False
    )
    prefix.with_suffix(".pvar").write_text("##source=tests\n#CHROM\tPOS\tID\tREF\tALT\n" + lines)
    prefix.with_suffix(".psam").write_text(
        "#IID\tSEX\n" + "".join(f"{name}\tNA\n" for name in make_sample_ids(sample_count))
    )
    return path


def write_vcf(path, calls, variant_table=None):
    """Write a VCF file. `calls` holds either allele counts or GT strings such as "0/1"."""
    if calls.dtype.kind == "f":
        calls = np.select([calls == 0, calls == 1, calls == 2], ["0/0", "0|1", "1/1"], "./.")
    variant_table = make_variant_table(calls.shape[1]) if variant_table is None else variant_table
    lines = [
        "##fileformat=VCFv4.2",
        *(f"##contig=<ID={name}>" for name in variant_table.chrom.unique()),
    ]
    lines.append('##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">')
    lines.append(
        "\t".join(
            ["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT", *make_sample_ids(len(calls))]
        )
    )
    for site, row in zip(variant_table.itertuples(), calls.T, strict=True):
        fixed_fields = f"{site.chrom}\t{site.pos}\t{site.id}\t{site.ref}\t{site.alt}\t.\t.\t.\tGT"
        lines.append("\t".join([fixed_fields, *row]))
    path.write_text("\n".join(lines) + "\n")
    return path


def write_vcf_zarr(path, calls, variant_table, contigs=None):
    """Write a VCF Zarr store and return its open group."""
    chromosomes = variant_table.chrom.astype(str)
    contigs = contigs or list(dict.fromkeys(chromosomes))
    alleles = np.stack([calls.T == 2, calls.T >= 1], axis=-1).astype(np.int8)
    alleles[np.isnan(calls.T)] = -1
    arrays = {
        "call_genotype": alleles,
        "sample_id": make_sample_ids(len(calls)),
        "contig_id": contigs,
        "variant_contig": list(map(contigs.index, chromosomes)),
        "variant_position": variant_table.pos.tolist(),
        "variant_id": variant_table.id.tolist(),
        "variant_allele": variant_table[["ref", "alt"]].to_numpy().tolist(),
    }
    group = zarr.create_group(path, zarr_format=2)
    for key, values in arrays.items():
        array = np.asarray(values)
        dtype = str if array.dtype.kind == "U" else array.dtype
        group.create_array(key, shape=array.shape, dtype=dtype)[...] = array
    return group


def compute_variant_means(calls):
    """Return each variant's mean allele count, ignoring missing calls."""
    return np.nansum(calls, 0) / np.maximum(np.isfinite(calls).sum(0), 1)


def impute_missing_calls(calls, reference_calls=None):
    """Replace missing calls with the variant means of `reference_calls` (default: `calls`)."""
    return np.where(
        np.isnan(calls),
        compute_variant_means(calls if reference_calls is None else reference_calls),
        calls,
    )


def standardize_calls(calls, reference_calls=None):
    """Impute, center and scale by `sqrt(2p(1 - p))`, with allele frequencies `p` as in PLINK.

    The frequencies come from `reference_calls` (default: `calls`).
    """
    mean = compute_variant_means(calls if reference_calls is None else reference_calls)
    std = np.sqrt(mean * (1 - mean / 2))
    return (impute_missing_calls(calls, reference_calls) - mean) / np.where(std > 0, std, 1)


def compute_genotype_pca(calls, k):
    """Compute `k` principal components of the standardized calls with NumPy."""
    return compute_reference_pca(standardize_calls(calls), k)


def read_calls(data):
    """Return the calls of an opened genotype file, as samples × variants with NaN if missing."""
    blocks = data.source.read_rows(np.arange(data.shape[1]))
    calls = np.concatenate([block.to_allele_counts() for block in blocks]).T
    return np.where(calls < 0, np.nan, calls)


def write_bcf(vcf_path):
    """Convert a VCF file with htslib, and return the path of the BCF file."""
    import cyvcf2

    path = vcf_path.with_suffix(".bcf")
    with (
        closing(cyvcf2.VCF(vcf_path)) as records,
        closing(cyvcf2.Writer(path, records, "wb")) as writer,
    ):
        for record in records:
            writer.write_record(record)
    return path


def write_bgen(path, probabilities, variant_table=None, sample_ids=None, **writer_options):
    """Write samples × variants × 3 genotype `probabilities` at 8 bits, with the package bgen."""
    import bgen

    sample_count, variant_count, _ = probabilities.shape
    variant_table = make_variant_table(variant_count) if variant_table is None else variant_table
    with bgen.BgenWriter(path, sample_count, sample_ids, **writer_options) as writer:
        for index, site in enumerate(variant_table.itertuples()):
            labels = f"variant{index}", site.id, f"{site.chrom:02}", site.pos, [site.ref, site.alt]
            writer.add_variant(*labels, probabilities[:, index].copy())
    return path
