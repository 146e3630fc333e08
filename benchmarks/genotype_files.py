"""Times each genotype reader against other tools' readers, and a PCA of a VCF against PLINK 2.

PLINK 2 must be on PATH, because it also writes the inputs.
"""

import io
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from timeit import timeit
from typing import NamedTuple

import numpy as np
import pandas as pd

import dimred_dask as dr
from dimred_dask.examples import write_genotypes
from dimred_dask.pipeline.cli import app
from dimred_dask.readers.source import ReadRequest

from .arguments import parse_case_arguments
from .metrics import format_max_relative_error
from .tables import print_header, print_row
from .timing import measure_median_times

_THREAD_COUNT = os.process_cpu_count()
_CONTIG_COUNTS = 1, 2000
_ROUND_COUNT = 9  # The number of times that each command is timed.
_IN_PROCESS_ROUND_COUNT = 45
_MIN_MAF = "0.05"  # PLINK 2 rejects a PCA with rare variants.


class Format(NamedTuple):
    export_arguments: str
    import_arguments: str | None  # None if PLINK 2 cannot import the format.
    library: str


def compute_minor_frequencies(path):
    """Return minor allele frequencies, which do not depend on the allele that a format counts."""
    frequencies = np.concatenate(read_with_dimred(path, attrgetter("fill_values"))) / 2
    return np.minimum(frequencies, 1 - frequencies)


def read_with_cyvcf2(path):
    import cyvcf2

    labels = []
    rows = []
    reader = cyvcf2.VCF(path, gts012=True)
    for record in reader:
        labels.append((record.CHROM, record.POS, record.ID, record.REF, record.ALT))
        rows.append(record.gt_types.astype(np.int8))
    return reader.samples, labels, np.array(rows)


def read_with_bgen(path):
    import bgen

    labels = []
    rows = []
    with bgen.BgenReader(path, path.with_suffix(".sample")) as reader:
        for variant in reader:
            labels.append((variant.chrom, variant.pos, variant.rsid, variant.alleles))
            rows.append(variant.alt_dosage)
        return reader.samples, labels, np.array(rows)


def read_with_pandas(path):
    """Return the table. The alleles of a .ped file are not counted, which favors pandas."""
    return pd.read_csv(path, sep="\t", header=None if path.suffix == ".ped" else 0)


LIBRARIES = {"cyvcf2": read_with_cyvcf2, "bgen": read_with_bgen, "pandas": read_with_pandas}
FORMATS = {
    "vcf": Format("vcf", "--vcf {path}", "cyvcf2"),
    "vcf.gz": Format("vcf bgz", "--vcf {path}", "cyvcf2"),
    "bcf": Format("bcf", "--bcf {path}", "cyvcf2"),
    "bgen": Format("bgen-1.2 bits=8 ref-first", "--bgen {path} ref-first", "bgen"),
    "ped": Format("ped", "--pedmap {prefix}", "pandas"),
    "raw": Format("A", None, "pandas"),
    "traw": Format(
        "Av",
        "--import-dosage {path} skip0=1 skip1=2 id-delim=_ chr-col-num=1 pos-col-num=4 ref-first "
        "--fam {prefix}.fam",
        "pandas",
    ),
}
SHAPES = {"small": (100, 2_000), "large": (2_000, 40_000), "many-variants": (100, 400_000)}
CASES = [f"{size}-{task}" for size in SHAPES for task in (*FORMATS, "pca")]
SHAPES["minimal"] = 12, 24  # About the smallest cohort that has the default 10 components.


def run_command(*arguments):
    subprocess.run(list(map(str, arguments)), check=True, capture_output=True)


def prepare_file(directory, size, suffix):
    """Return the path of a cohort in the format `suffix`, and write it if it is missing."""
    prefix = directory / size
    if not prefix.with_suffix(".bed").exists():
        write_genotypes(prefix, *SHAPES[size])
    path = prefix.with_suffix(f".{suffix}")
    if not path.exists():
        export_arguments = FORMATS[suffix].export_arguments.split()
        run_command("plink2", "--bfile", prefix, "--export", *export_arguments, "--out", prefix)
    return path


def prepare_vcf(directory, size, contig_count):
    """Return the cohort as a VCF of `contig_count` contigs, which its header does not declare."""
    path = directory / f"{size}-{contig_count}.vcf"
    if not path.exists():
        with prepare_file(directory, size, "vcf").open() as source, path.open("w") as target:
            index = 0
            for line in source:
                if not line.startswith("#"):
                    contig = index * contig_count // SHAPES[size][1]
                    index += 1
                    target.write(f"locus{contig}\t{index}\t{line.split('\t', 2)[2]}")
                elif not line.startswith("##contig"):
                    target.write(line)
    return path


def read_with_dimred(path, process_block=attrgetter("shape")):
    """Read the labels and every block, and return the results of `process_block`."""

    def read_partition(partition):
        return [process_block(indexed_block.block) for indexed_block in partition]

    request = ReadRequest(np.dtype("f4"), _THREAD_COUNT, 160_000_000, 40_000, keep_packed=True)
    partitions = dr.open(path).source.create_layout(request).partitions
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return list(chain.from_iterable(pool.map(read_partition, partitions)))


def format_seconds(seconds):
    return "" if seconds is None else f"{seconds:.4f} s"


def compare_readers(directory, size, suffix):
    path = prepare_file(directory, size, suffix)
    _, import_arguments, library = FORMATS[suffix]
    (library_seconds, seconds), _ = measure_median_times(
        partial(LIBRARIES[library], path), partial(read_with_dimred, path)
    )
    plink_seconds = None
    if import_arguments:
        arguments = [
            argument.format(path=path, prefix=directory / size)
            for argument in import_arguments.split()
        ]
        run_plink = partial(run_command, "plink2", *arguments, "--out", directory / "imported")
        (plink_seconds,), _ = measure_median_times(run_plink)
    expected_frequencies = compute_minor_frequencies(directory / f"{size}.bed")
    error = np.abs(compute_minor_frequencies(path) - expected_frequencies)
    print_row(
        f"`.{suffix}`",
        "{:,} × {:,}".format(*SHAPES[size]),
        format_seconds(plink_seconds),
        f"{library} {format_seconds(library_seconds)}",
        format_seconds(seconds),
        f"{library_seconds / seconds:.2f}×",
        f"{error.max():.0e}",
    )


def run_dimred_pca(path, in_process):
    output = path.with_suffix(".zarr")
    arguments = ["pca", str(path), "--maf", _MIN_MAF, "-o", str(output), "--overwrite"]
    if in_process:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            app(arguments, standalone_mode=False)
    else:
        run_command(Path(sys.executable).with_name("dimred"), *arguments)


def run_plink_pca(path):
    arguments = "--allow-extra-chr", "--maf", _MIN_MAF, "--pca", "meanimpute"
    run_command("plink2", "--vcf", path, *arguments, "--out", path.with_suffix(""))


def compare_pca(directory, size):
    """Time whole processes in alternation, and subtract the start-up time of the same round.

    The start-up time is that of the same command on a minimal VCF. It includes the imports, the
    loading of the compiled kernels and the creation of the result's files. It varies by far
    more than the net time of the small file, whose command therefore runs in this process, after
    the imports and the loading of the kernels.
    """
    in_process = size == "small"
    run_dimred = partial(run_dimred_pca, in_process=in_process)
    paths = [prepare_vcf(directory, size, contig_count) for contig_count in _CONTIG_COUNTS]
    commands = [partial(run_dimred, prepare_vcf(directory, "minimal", 1))]
    commands += [partial(run, path) for run in (run_dimred, run_plink_pca) for path in paths]
    for command in commands:  # This fills the page cache and Numba's cache.
        command()
    round_count = _IN_PROCESS_ROUND_COUNT if in_process else _ROUND_COUNT
    durations = [[timeit(command, number=1) for command in commands] for _ in range(round_count)]
    startup_seconds, *durations = np.transpose(durations)
    for contig_count, path, seconds, plink_seconds in zip(
        _CONTIG_COUNTS, paths, durations[: len(paths)], durations[len(paths) :], strict=True
    ):
        lower, net_seconds, upper = np.percentile(seconds - startup_seconds, [25, 50, 75])
        model = dr.load(path.with_suffix(".zarr"))
        eigenvalues = model.singular_values_**2 / len(model.feature_names_)
        print_row(
            "{:,} × {:,}".format(*SHAPES[size]),
            f"{contig_count:,}",
            *map(format_seconds, np.median([plink_seconds, seconds, startup_seconds], axis=1)),
            f"{net_seconds:.3f} s ({lower:.3f} to {upper:.3f})",
            f"{net_seconds / np.median(plink_seconds):.2f}",
            format_max_relative_error(eigenvalues, np.loadtxt(path.with_suffix(".eigenval"))),
        )


def main():
    with parse_case_arguments("benchmarks.genotype_files", __doc__, CASES) as (names, directory):
        if not shutil.which("plink2"):
            sys.exit("plink2 is not on PATH.")
        cases = [name.rsplit("-", 1) for name in names]
        time_titles = "PLINK 2", "Library", "dimred-dask"
        print_header("Format", "Shape", *time_titles, "Speedup", "Frequency error")
        for size, task in cases:
            if task in FORMATS:
                compare_readers(directory, size, task)
        print()
        time_titles = "PLINK 2", "dimred-dask", "Start-up", "Net time (quartiles)"
        print_header("Shape", "Contigs", *time_titles, "Net time / PLINK 2", "Difference")
        for size, task in cases:
            if task == "pca":
                compare_pca(directory, size)


if __name__ == "__main__":
    main()
