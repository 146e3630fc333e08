"""Tests that a table of ten times the usual size is decomposed within the memory budget."""

import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest

from helpers.memory import measure_peak_memory, requires_linux

pytestmark = [pytest.mark.long, requires_linux]

BUDGET = 500_000_000
DISTINCT_ROW_COUNT = 100  # Rows are repeated, because formatting them takes longer than reading.


def write_workbook(directory, rng):
    """Write 180,000 genes × 42 samples as XML, in a hundredth of the time that openpyxl takes."""
    path = directory / "counts.xlsx"
    frame = pd.DataFrame(rng.poisson(50, (2, 42)), ["g1", "g2"]).add_prefix("S")
    frame.to_excel(directory / "template.xlsx", index_label="gene")
    rows = [
        "".join(f"<c><v>{count}</v></c>" for count in counts)
        for counts in rng.poisson(50, (DISTINCT_ROW_COUNT, frame.shape[1]))
    ]
    with (
        zipfile.ZipFile(directory / "template.xlsx") as template,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for name in template.namelist():
            head, closing_tag, tail = template.read(name).partition(b"</sheetData>")
            with archive.open(name, "w") as member:
                member.write(head)
                for number in range(4, 180_002) if closing_tag else ():
                    name_cell = f'<c r="A{number}" t="inlineStr"><is><t>g{number}</t></is></c>'
                    cells = name_cell + rows[number % DISTINCT_ROW_COUNT]
                    member.write(f'<row r="{number}">{cells}</row>'.encode())
                member.write(closing_tag + tail)
    return path, "--samples", "columns"


def write_maxquant_table(directory, rng):
    """Write 50,000 proteins with five columns for each of 60 samples."""
    families = "Peptides", "Intensity", "iBAQ", "MS/MS count", "LFQ intensity"
    titles = [f"{family} S{index}" for family in families for index in range(60)]
    rows = ["\t".join(map(str, row)) for row in rng.poisson(1e6, (DISTINCT_ROW_COUNT, len(titles)))]
    with (directory / "proteinGroups.txt").open("w") as file:
        file.write("\t".join(["Protein IDs", *titles]) + "\n")
        file.writelines(f"P{index}\t{rows[index % len(rows)]}\n" for index in range(50_000))
    return directory / "proteinGroups.txt", "--value-columns", "^LFQ"


def write_kallisto_files(directory, rng):
    """Write 250,000 transcripts for each of 120 samples."""
    identifiers = np.array([f"ENST{index:011}" for index in range(250_000)], "S")
    paths = [directory / f"S{index}.h5" for index in range(120)]
    counts = rng.gamma(2, 20, len(identifiers))
    for index, path in enumerate(paths):
        with h5py.File(path, "w") as file:
            file["est_counts"] = np.roll(counts, index)
            file["aux/ids"] = identifiers
            file["aux/lengths"] = file["aux/eff_lengths"] = np.ones(len(identifiers), np.int8)
    return paths


@pytest.mark.parametrize(
    "write_input", [write_workbook, write_maxquant_table, write_kallisto_files]
)
def test_large_table_stays_within_budget(tmp_path, rng, write_input):
    arguments = write_input(tmp_path, rng)
    options = "--recipe", "expression", "--log2", "-k", 5, "-o", tmp_path / "out.zarr"
    assert measure_peak_memory(BUDGET, "pca", *arguments, *options) < BUDGET
