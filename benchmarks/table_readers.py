"""Times opening a table with dimred-dask and reading it with its usual reader, in each format.

Opening a table parses all of its values. The error is the largest relative difference between the
values of the two readers.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import h5py
import numpy as np
import pandas as pd

import dimred_dask as dr
from dimred_dask.parser_threads import limit_parser_threads

from .arguments import parse_case_arguments
from .tables import print_header, print_row
from .timing import measure_median_times

_MAXQUANT_FAMILIES = "Peptides", "Intensity", "iBAQ", "MS/MS count", "LFQ intensity"
_MISSING_FRACTION = 0.3


@dataclass(frozen=True)
class TableFormat:
    """`write(frame, path)` stores features × samples, which `read(path)` returns as an array."""

    file_name: str
    write: Callable
    peer_name: str
    read: Callable
    shapes: tuple[tuple[int, int], ...] = ((18_000, 42), (18_000, 420))
    options: dict[str, str] = field(default_factory=lambda: {"samples": "columns"})


def make_counts(feature_count, sample_count):
    rng = np.random.default_rng(0)
    means = np.exp(rng.normal(4, 2, (feature_count, 1)))
    return pd.DataFrame(
        rng.poisson(means, (feature_count, sample_count)),
        pd.Index([f"ENSG{index:011}" for index in range(feature_count)], name="gene"),
        [f"S{index}" for index in range(sample_count)],
    )


def write_grouped_numbers(frame, path):
    (frame * 1.37).map("{:,.2f}".format).to_csv(path, sep="\t")


def write_maxquant(frame, path):
    families = [frame.add_prefix(f"{family} ") for family in _MAXQUANT_FAMILIES]
    pd.concat(families, axis=1).rename_axis("Protein IDs").to_csv(path, sep="\t")


def write_diann(frame, path):
    is_missing = np.random.default_rng(0).random(frame.shape) < _MISSING_FRACTION
    intensities = (frame * 1234.567).mask(is_missing).rename_axis("Protein.Group")
    intensities.to_csv(path, sep="\t", float_format="%.6g")


def write_kallisto(frame, path):
    """Write the datasets of abundance.h5 as kallisto does: one gzip chunk each."""
    datasets = {
        "est_counts": frame.S0.to_numpy() * 1.37,
        "aux/ids": frame.index.to_numpy("S"),
        "aux/lengths": np.full(len(frame), 1000, np.int32),
        "aux/eff_lengths": np.full(len(frame), 820.5),
    }
    with h5py.File(path, "w") as file:
        for key, values in datasets.items():
            file.create_dataset(key, data=values, chunks=values.shape, compression="gzip")


def write_normalized_workbook(frame, path):
    (frame / frame.mean()).to_excel(path)


def read_text(path, **options):
    return pd.read_csv(path, index_col=0, **options).to_numpy()


def read_workbook(path):
    """Read with the fastest engine of pandas. Its default, openpyxl, is several times slower."""
    return pd.read_excel(path, index_col=0, engine="calamine").to_numpy()


def read_maxquant(path):
    def is_used(title):
        return title.startswith(("Protein IDs", "LFQ intensity"))

    return read_text(path, sep="\t", usecols=is_used)


def read_kallisto(path):
    with h5py.File(path) as file:
        columns = {key: file[key][:] for key in ("est_counts", "aux/lengths", "aux/eff_lengths")}
        return pd.DataFrame(columns, file["aux/ids"].asstr()[:])[["est_counts"]].to_numpy()


FORMATS = {
    "CSV": TableFormat("counts.csv", pd.DataFrame.to_csv, "pandas", read_text),
    "thousands separators": TableFormat(
        "grouped.tsv",
        write_grouped_numbers,
        "pandas",
        partial(read_text, sep="\t", thousands=","),
    ),
    "MaxQuant": TableFormat(
        "proteinGroups.txt",
        write_maxquant,
        "pandas",
        read_maxquant,
        ((5_000, 12), (10_000, 120)),
        {"value_columns": "^LFQ intensity"},
    ),
    "DIA-NN": TableFormat(
        "report.pg_matrix.tsv",
        write_diann,
        "pandas",
        partial(read_text, sep="\t"),
        ((8_000, 24), (10_000, 400)),
    ),
    "kallisto": TableFormat(
        "abundance.h5", write_kallisto, "h5py", read_kallisto, ((25_000, 1), (250_000, 1))
    ),
    "Excel": TableFormat(
        "counts.xlsx",
        pd.DataFrame.to_excel,
        "pandas, calamine",
        read_workbook,
        ((18_000, 6), (18_000, 60)),
    ),
    "Excel, fractions": TableFormat(
        "normalized.xlsx",
        write_normalized_workbook,
        "pandas, calamine",
        read_workbook,
        ((18_000, 6), (18_000, 60)),
    ),
}


def open_table(path, options, thread_count):
    with limit_parser_threads(thread_count):
        return dr.open(path, **options)


def compute_error(data, expected):
    values = data.source._array[:]
    assert np.array_equal(np.isnan(values), np.isnan(expected))
    return np.nanmax(np.abs(values - expected) / np.maximum(np.abs(expected), 1))


def prepare_file(table_format, shape, directory):
    path = directory / f"{shape[0]}x{shape[1]}_{table_format.file_name}"
    if not path.exists():
        table_format.write(make_counts(*shape), path)
    return path


def measure_case(name, shape, directory):
    table_format = FORMATS[name]
    path = prepare_file(table_format, shape, directory)
    (peer_seconds, serial_seconds, seconds), (expected, _, data) = measure_median_times(
        partial(table_format.read, path),
        partial(open_table, path, table_format.options, 1),
        partial(open_table, path, table_format.options, os.process_cpu_count()),
    )
    durations = (f"{value:.4f} s" for value in (peer_seconds, serial_seconds, seconds))
    size = f"{shape[0]:,} × {shape[1]:,}"
    speedup = f"{peer_seconds / seconds:.2f}×"
    error = f"{compute_error(data, expected):.0e}"
    print_row(name, size, table_format.peer_name, *durations, speedup, error)


def main():
    with parse_case_arguments("benchmarks.table_readers", __doc__, FORMATS) as (names, directory):
        print_header(
            "Format", "Size", "Peer", "Peer's time", "One thread", "All cores", "Speed-up", "Error"
        )
        for name in names:
            for shape in FORMATS[name].shapes:
                measure_case(name, shape, directory)


if __name__ == "__main__":
    main()
