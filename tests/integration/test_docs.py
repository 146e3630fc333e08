"""Run the code and commands in the documentation, and check its links and its API reference."""

import gzip
import io
import re
import shlex
import shutil
from pathlib import Path

import h5py
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from typer.testing import CliRunner

import dimred_dask as dr
from dimred_dask.examples import write_bulk, write_counts, write_genotypes
from dimred_dask.pipeline.cli import app
from helpers.common import (
    allow_approximation,
    allow_warning,
    make_anndata,
    simulate_counts,
    write_adata,
)
from helpers.genotypes import write_pgen
from helpers.object_storage import MockS3Server

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
API_REFERENCE = ROOT / "docs/api.rst"
# The tutorial generates its own input, so it has a separate test that needs no example files.
TUTORIAL = ROOT / "docs/tutorial.md"
GENOTYPE_GUIDE = ROOT / "docs/genotypes.md"  # Its script reads the result of its first command.
CODE_BLOCK_PATTERN = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
# Summary fields that depend on the number of cores or on floating-point rounding.
MACHINE_DEPENDENT_FIELDS = {"Memory", "Method", "Passes", "Runs on"}


def read_code_blocks(page):
    """Return a (language, code) pair for each fenced code block."""
    return CODE_BLOCK_PATTERN.findall(page.read_text("utf-8"))


def read_code(page, language):
    return "\n".join(code for label, code in read_code_blocks(page) if label == language)


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))


def parse_commands(script):
    """Return the argument list of each `dimred` command in a shell script."""
    lines = script.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("dimred ")]


def run_command(arguments):
    """Expand glob patterns as a shell would, run the command, and return its standard output."""
    expanded_arguments = []
    for argument in arguments:
        if "*" in argument:
            expanded_arguments.extend(sorted(map(str, Path().glob(argument))))
        else:
            expanded_arguments.append(argument)
    result = CliRunner().invoke(app, expanded_arguments, catch_exceptions=False)
    assert result.exit_code == 0, (arguments, result.output)
    assert result.stdout, arguments
    return result.stdout


def parametrize_pages(pages):
    selected_pages = [page for page in pages if page != TUTORIAL]
    return pytest.mark.parametrize("page", selected_pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    """A small equivalent of the files that exist after `make demo`."""
    directory = tmp_path_factory.mktemp("docs")
    write_counts(directory / "demo/counts.zarr", 500, 400)
    model = dr.PCA(5, recipe="scanpy").fit(directory / "demo/counts.zarr")
    model.save(directory / "demo/counts_pca.zarr")
    shutil.copytree(ROOT / "configs", directory / "configs")
    return directory


@pytest.fixture(scope="module")
def s3_server(demo_directory):
    server = MockS3Server()
    server.upload(demo_directory / "demo/counts.zarr", "cells.zarr")
    yield server
    server.stop()


@pytest.fixture(autouse=True)
def local_s3_endpoint(s3_server, monkeypatch):
    """Route S3 requests to the loopback server, because the examples specify no endpoint."""
    s3_server.set_environment(monkeypatch)


def write_cell_ranger_output(directory, values):
    """Write `values` as both a Cell Ranger MatrixMarket directory and an HDF5 file."""
    gene_names = [f"MT-G{index}" if index < 3 else f"G{index}" for index in range(values.shape[1])]
    barcodes = [f"AC{index}-1" for index in range(len(values))]
    matrix = sp.csr_array(values.astype(np.int32))
    matrix_buffer = io.BytesIO()
    scipy.io.mmwrite(matrix_buffer, matrix.T)
    feature_lines = [f"id{name}\t{name}\tGene Expression\n" for name in gene_names]
    file_contents = {
        "matrix.mtx": matrix_buffer.getvalue(),
        "barcodes.tsv": "".join(f"{barcode}\n" for barcode in barcodes).encode(),
        "features.tsv": "".join(feature_lines).encode(),
    }
    directory.mkdir(parents=True)
    for name, content in file_contents.items():
        (directory / f"{name}.gz").write_bytes(gzip.compress(content, 1))
    arrays = {
        "data": matrix.data,
        "indices": matrix.indices,
        "indptr": matrix.indptr,
        "shape": matrix.shape[::-1],
        "barcodes": np.array(barcodes, "S"),
        "features/id": np.array(gene_names, "S"),
        "features/name": np.array(gene_names, "S"),
        "features/feature_type": np.array(["Gene Expression"] * len(gene_names), "S"),
    }
    with h5py.File(directory.with_suffix(".h5"), "w") as file:
        file.create_group("matrix").update(arrays)


def write_single_cell_inputs(directory, rng):
    for name in "cells", "new_cells", "week1", "week2", "visitors":
        write_adata(
            make_anndata(sp.csr_matrix(simulate_counts(rng, 80, 100))), directory / f"{name}.h5ad"
        )
    for run_name in "sample1", "runs/first", "runs/second":
        output_directory = directory / run_name / "outs/filtered_feature_bc_matrix"
        write_cell_ranger_output(output_directory, simulate_counts(rng, 80, 900))
    (directory / "runs.csv").write_text("run,donor\nfirst,a\nsecond,b\n")


def write_bulk_inputs(directory):
    write_bulk(directory / "counts.csv", 6, 300)
    (directory / "counts_samples.csv").rename(directory / "samples.csv")
    table = pd.read_csv(directory / "counts.csv", index_col=0)
    (1e6 * table / table.sum()).to_csv(directory / "tpm.tsv", sep="\t")
    table.add_suffix("_count").assign(rank=1).to_csv(directory / "genes.tsv", sep="\t")
    (directory / "star").mkdir()
    for sample, column in table.items():
        lines = (f"{gene}\t{count}\t0\t{count}\n" for gene, count in column.items())
        star_path = directory / f"star/{sample}_ReadsPerGene.out.tab"
        star_path.write_text("N_unmapped\t9\t9\t9\n" + "".join(lines))


def write_genotype_inputs(directory, rng):
    write_genotypes(directory / "cohort.bed", 60, 400)
    sample_ids = [line.split()[1] for line in (directory / "cohort.fam").read_text().splitlines()]
    (directory / "unrelated.txt").write_text("\n".join(["#IID", *sample_ids[:50]]))
    populations = pd.DataFrame({"IID": sample_ids, "POP": ["CEU", "CHB", "YRI"] * 20})
    populations.to_csv(directory / "populations.tsv", sep="\t", index=False)
    variants = pd.read_csv(
        directory / "cohort.bim", sep="\t", names=["chrom", "id", "cm", "pos", "alt", "ref"]
    )
    write_pgen(directory / "new_samples", rng.binomial(2, 0.3, (8, 400)).astype(float), variants)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Generated input files with the names that the documented commands use."""
    directory = tmp_path_factory.mktemp("inputs")
    rng = np.random.default_rng(0)
    write_single_cell_inputs(directory, rng)
    write_bulk_inputs(directory)
    write_genotype_inputs(directory, rng)
    return directory


@pytest.mark.exhaustive
def test_genotype_guide_draws_its_figure(input_directory, tmp_path, monkeypatch):
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run_command(parse_commands(read_code(GENOTYPE_GUIDE, "sh"))[0])
    exec(read_code(GENOTYPE_GUIDE, "python"), {})
    assert Path("ancestry.pdf").is_file()


@pytest.mark.exhaustive
@parametrize_pages(page for page in PAGES if read_code(page, "python") and page != GENOTYPE_GUIDE)
@allow_approximation
def test_python_examples_run(demo_directory, monkeypatch, capsys, page):
    monkeypatch.chdir(demo_directory)
    exec(read_code(page, "python"), {})
    assert capsys.readouterr().out


@pytest.mark.exhaustive
@parametrize_pages(page for page in PAGES if parse_commands(read_code(page, "sh")))
@allow_warning("in several files")
def test_commands_run(demo_directory, input_directory, tmp_path, monkeypatch, page):
    for directory in demo_directory, input_directory:
        shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for arguments in parse_commands(read_code(page, "sh")):
        output_path = Path(arguments[arguments.index("-o") + 1]) if "-o" in arguments else None
        # Several commands write to one path without --overwrite, so delete the previous output.
        if output_path and output_path.is_dir():
            shutil.rmtree(output_path)
        paths_before = set(Path().rglob("*"))
        run_command(arguments)
        has_local_output = "--dry-run" not in arguments and not str(output_path).startswith("s3:")
        assert (set(Path().rglob("*")) != paths_before) == has_local_output, arguments


def mask_machine_dependent_values(output):
    """Return the lines of `output`, keeping only the name of each machine-dependent field."""
    lines = []
    for line in output.splitlines():
        field_name = line.partition(":")[0]
        lines.append(field_name if field_name in MACHINE_DEPENDENT_FIELDS else line)
    return lines


@pytest.mark.exhaustive
def test_tutorial_shows_actual_output(tmp_path, monkeypatch, capsys):
    """Each `text` block must match the output of the code block that precedes it."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    output = ""
    code_blocks = read_code_blocks(TUTORIAL)
    assert {language for language, _ in code_blocks} == {"sh", "python", "text"}
    for language, code in code_blocks:
        if language == "sh":
            output = "".join(map(run_command, parse_commands(code)))
        elif language == "python":
            exec(code, namespace)
            output = capsys.readouterr().out
        else:
            assert mask_machine_dependent_values(output) == mask_machine_dependent_values(code)
    plt.close("all")
    assert Path("tutorial_scores.png").is_file()
    assert Path("counts.html").is_file()


def read_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_resolve():
    links = [
        (page, link)
        for page in PAGES + NOTEBOOKS
        for link in re.findall(r"\]\(([^)\s:]+)\)", read_prose(page))
    ]
    broken_links = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in read_heading_anchors(target)):
            broken_links.append(f"{page.name}: {link}")
    assert links
    assert not broken_links


def test_readme_links_to_every_page_and_notebook():
    readme = (ROOT / "README.md").read_text("utf-8")
    documents = [*ROOT.glob("docs/*.md"), API_REFERENCE, *NOTEBOOKS]
    paths = [document.relative_to(ROOT).as_posix() for document in documents]
    assert not [path for path in paths if f"]({path})" not in readme]


def test_api_reference_lists_every_public_name():
    expected_names = {*dr.__all__, *(f"plot.{name}" for name in dr.plot.__all__)} - {"plot"}
    directive_pattern = r"^\.\. (?:auto\w+|py:data):: (?:dimred_dask\.)?(\S+)"
    documented_names = re.findall(directive_pattern, API_REFERENCE.read_text("utf-8"), re.MULTILINE)
    assert set(documented_names) == expected_names | {"readers.labeled_matrix.LabeledMatrix()"}
