"""A small job imports none of the slow modules that it does not need, and exits cleanly."""

import os
import subprocess
import sys

import pytest
import scipy.sparse

import dimred_dask as dr
from dimred_dask.examples import write_bulk, write_genotypes
from helpers.common import make_anndata, write_adata

UNNEEDED_MODULES = {
    "anndata",
    "dask.array",
    "dimred_dask.decomposition.projection",
    "dimred_dask.genetics.kinship",
    "dimred_dask.genetics.linkage",
    "dimred_dask.jobs.conversion",
    "dimred_dask.jobs.qr",
    "dimred_dask.jobs.similarity",
    "dimred_dask.readers.tables.sample_sheet",
    "dimred_dask.streams",
    "distributed",
    "fsspec",
    "jinja2",
    "matplotlib",
    "numpy.f2py.rules",
    "pandas",
    "pyarrow",
    "rich",
    "ruamel.yaml",
    "scipy.optimize",
    "scipy.spatial",
    "scipy.special",
    "scipy.stats",
    "sklearn",
    "ssl",
    "unittest",
    "xarray",
    "zarr",
}
GENOTYPE_READERS = "dimred_dask.readers.genotypes.formats"
TABLE_READERS = "dimred_dask.readers.tables.formats"
# The exit handler is registered first, so it runs last, and its output is still buffered then.
SCRIPT = """
import atexit, sys
atexit.register(lambda: print(*sys.modules))
from dimred_dask.pipeline.cli import main
main()
"""
# Modules that start-up skips must still be usable, because reports and clusters import them.
SKIPPED_IMPORTS_SCRIPT = """
from dimred_dask.pipeline.startup import optimize_imports, reduce_process_overhead

with reduce_process_overhead(), optimize_imports():
    import numpy
import jinja2, numpy.f2py.rules

numpy.testing.assert_equal(numpy.ones(2).sum(), 2)
print(jinja2.Template("{{ 1 + 1 }}").render())
"""
EXIT_SCRIPT = """
import atexit, os
from dimred_dask.pipeline.cli import main

class Finalizable:
    def __del__(self, write=os.write):
        write(2, b"finalized")

instance = Finalizable()
atexit.register(print, "exit handler")
main()
"""


def list_imported_modules(directory, *arguments):
    """Run `dimred pca` with `arguments` in a new process, and return the modules it imported."""
    command = [sys.executable, "-E", "-c", SCRIPT, "pca", *arguments, "-k", "3", "-o", "out.zarr"]
    modules = set(subprocess.check_output(command, cwd=directory, text=True).split())
    assert "dimred_dask.solvers.gram" in modules
    return modules


def test_count_job_imports_only_what_it_needs(tmp_path, rng):
    counts = scipy.sparse.csr_array(rng.poisson(2, (60, 300)).astype("float32"))
    write_adata(make_anndata(counts), tmp_path / "x.h5ad")
    dr.PCA(2).fit(counts).save(tmp_path / "out.zarr")
    modules = list_imported_modules(tmp_path, "x.h5ad", "--recipe", "scanpy", "--overwrite")
    assert not modules & {*UNNEEDED_MODULES, GENOTYPE_READERS, TABLE_READERS}


def test_genotype_job_imports_only_what_it_needs(tmp_path):
    write_genotypes(tmp_path / "x.bed", 300, 1000)
    modules = list_imported_modules(tmp_path, "x.bed", "--method", "krylov")
    assert not modules & {*UNNEEDED_MODULES, TABLE_READERS}


def test_table_job_imports_only_what_it_needs(tmp_path):
    write_bulk(tmp_path / "x.csv", 12, 300)
    modules = list_imported_modules(tmp_path, "x.csv", "--samples", "columns")
    assert not modules & UNNEEDED_MODULES


def test_estimator_does_not_import_unneeded_libraries():
    script = "import sys; from dimred_dask import PCA; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-E", "-c", script], text=True).split())
    assert "dimred_dask.solvers.gram" in modules
    assert not modules & {"anndata", "dask.array", "distributed", "pandas", "xarray", "zarr"}


def test_skipped_modules_can_be_imported_later():
    command = [sys.executable, "-E", "-W", "error", "-c", SKIPPED_IMPORTS_SCRIPT]
    assert subprocess.check_output(command, text=True) == "2\n"


def test_successful_command_runs_exit_handlers_and_skips_finalization():
    command = [sys.executable, "-E", "-c", EXIT_SCRIPT, "--version"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout.endswith("exit handler\n")
    assert process.stderr == ""


def test_failed_command_keeps_its_exit_code():
    command = [sys.executable, "-E", "-c", EXIT_SCRIPT, "unknown"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2
    assert process.stderr.endswith("finalized")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no EPIPE for a closed pipe")
def test_unwritable_output_fails_without_a_traceback():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [sys.executable, "-E", "-c", EXIT_SCRIPT, "--version"]
    with os.fdopen(write_descriptor, "wb") as pipe:
        process = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert process.returncode != 0
    assert "BrokenPipeError" in process.stderr
    assert "Traceback" not in process.stderr
