"""Peak memory stays within the budget on inputs with very many labels or files."""

import re
import shutil

import h5py
import numpy as np
import pytest
import xarray
from dask.utils import parse_bytes

from helpers.memory import measure_peak_memory, requires_linux

pytestmark = [pytest.mark.long, requires_linux]


def assert_within_budget(memory, *arguments):
    assert measure_peak_memory(memory, *arguments) < parse_bytes(memory)


def test_raw_cell_ranger_directory_with_sample_sheet(rng, tmp_path):
    barcode_count = 1_500_000
    gene_count = 30
    cell_indices = np.arange(50) * 30_000
    directory = tmp_path / "raw"
    directory.mkdir()
    with (directory / "barcodes.tsv").open("w") as file:
        file.writelines(f"{index:016}-1\n" for index in range(barcode_count))
    (directory / "features.tsv").write_text("".join(f"id{i}\tg{i}\n" for i in range(gene_count)))
    entries = [
        f"{gene + 1} {cell + 1} {rng.integers(1, 9)}\n"
        for cell in cell_indices
        for gene in range(gene_count)
    ]
    header = "%%MatrixMarket matrix coordinate integer general\n"
    header += f"{gene_count} {barcode_count} {len(entries)}\n"
    (directory / "matrix.mtx").write_text(header + "".join(entries))
    sheet = tmp_path / "sheet.csv"
    sheet.write_text(
        "barcode,label\n" + "".join(f"{cell:016}-1,t{cell}\n" for cell in cell_indices)
    )
    output = tmp_path / "out.zarr"
    flags = "--min-genes", 10, "--sample-sheet", sheet, "-k", 2
    assert_within_budget("450MB", "pca", directory, *flags, "-o", output)
    result = xarray.open_zarr(output)
    assert result["sample"].values.tolist() == [f"{cell:016}-1" for cell in cell_indices]
    assert result["label"].values.tolist() == [f"t{cell}" for cell in cell_indices]


def test_many_cell_ranger_files(rng, tmp_path):
    gene_count = 33_000
    file_count = 100
    with h5py.File(tmp_path / "template", "w") as file:
        group = file.create_group("matrix")
        group["barcodes"] = np.array([b"a", b"b"])
        group["shape"] = [gene_count, 2]
        group["data"] = rng.integers(1, 9, 20)
        group["indices"] = np.arange(20)
        group["indptr"] = [0, 10, 20]
        for key in "id", "name":
            group[f"features/{key}"] = np.array([b"ENSG%016d" % i for i in range(gene_count)])
    paths = [shutil.copy(tmp_path / "template", tmp_path / f"{i}.h5") for i in range(file_count)]
    assert_within_budget("450MB", "pca", *paths, "-k", 1, "-o", tmp_path / "out.zarr")
    assert xarray.open_zarr(tmp_path / "out.zarr").sizes["sample"] == 2 * file_count


def test_budget_suggested_for_many_variants_is_sufficient(rng, tmp_path, invoke_cli):
    variant_count = 500_000
    codes = rng.choice(np.array([0, 2, 3], np.uint8), (2 * variant_count, 4))
    packed = (codes << np.arange(0, 8, 2, dtype=np.uint8)).sum(1, np.uint8)
    (tmp_path / "g.bed").write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    (tmp_path / "g.fam").write_text("".join(f"f s{i} 0 0 1 -9\n" for i in range(8)))
    with (tmp_path / "g.bim").open("w") as file:
        file.writelines(f"1\t1:{i + 10**8}:A:C\t0\t{i + 1}\tA\tC\n" for i in range(variant_count))
    arguments = "pca", tmp_path / "g.bed", "-k", 2, "-o", tmp_path / "out.zarr"
    result = invoke_cli(*arguments, "--memory", "400MB", "--workers", 2)
    assert result.returncode == 2
    assert_within_budget(re.search(r"budget of (\S+),", result.stderr)[1], *arguments)
