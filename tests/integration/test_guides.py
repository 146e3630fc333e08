"""Run the commands with which the guides go from a real file to a figure."""

import re
import shlex
from pathlib import Path

import pytest

import dimred_dask as dr

DOCS = Path(__file__).parents[2] / "docs"


def run_guide(invoke_cli, page_name):
    page = (DOCS / page_name).read_text("utf-8")
    script = re.search(r"```console\n(.*?)```", page, re.DOTALL)[1]
    for line in script.replace("\\\n", " ").splitlines():
        arguments = shlex.split(line)[1:]
        result = invoke_cli(*arguments)
        assert not result.returncode, result.stderr
        assert Path(arguments[arguments.index("-o") + 1]).exists()


@pytest.mark.exhaustive
def test_single_cell_guide(reference_data, invoke_cli):
    Path("pbmc_facs.h5ad").symlink_to(reference_data / "single_cell/pbmc_facs/counts.h5ad")
    run_guide(invoke_cli, "single_cell.md")
    assert (dr.plot.association_table("pbmc.zarr").loc["celltype"][:3] > 0.79).all()


@pytest.mark.exhaustive
def test_bulk_guide(reference_data, invoke_cli):
    Path("expression.csv.gz").symlink_to(reference_data / "bulk/ALL/expression.csv.gz")
    Path("patients.csv").symlink_to(reference_data / "bulk/ALL/samples.csv")
    run_guide(invoke_cli, "bulk.md")
    assert dr.plot.association_table("leukemia.zarr").loc["BT", "PC1"] > 0.8
