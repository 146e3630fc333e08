"""The `dimred` command line and the example configs."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.examples import WRITERS, write_bulk, write_genotypes
from dimred_dask.pipeline import runner
from dimred_dask.pipeline.config import InputConfig, parse_job
from dimred_dask.pipeline.config_files import load_job
from helpers.common import (
    DIMRED_EXECUTABLE,
    allow_approximation,
    compute_scanpy_pca,
    make_anndata,
    run_cli_subprocess,
    simulate_counts,
    write_adata,
)

CONFIG_DIRECTORY = Path(__file__).parents[3] / "configs"


@pytest.fixture
def cells_file(rng, tmp_path):
    return write_adata(make_anndata(sp.csr_matrix(simulate_counts(rng))), tmp_path / "cells.h5ad")


@pytest.mark.long
def test_fit_describe_and_project(cells_file, tmp_path):
    flags = "--recipe", "scanpy", "--n-top-genes", 100, "--min-genes", 60, "-k", 5
    fit = run_cli_subprocess("pca", cells_file, "-o", "out.zarr", *flags, cwd=tmp_path)
    assert fit.returncode == 0, fit.stderr
    assert "400 samples × 300 features" in fit.stderr.splitlines()[0]
    assert "Features: 100 of 300" in fit.stdout
    assert run_cli_subprocess("info", "out.zarr", cwd=tmp_path).stdout == fit.stdout
    assert "annotated with batch" in run_cli_subprocess("info", cells_file).stdout

    completed = run_cli_subprocess(
        "project", "out.zarr", cells_file, "-o", "new.zarr", cwd=tmp_path
    )
    assert completed.returncode == 0, completed.stderr
    fitted = xr.open_zarr(tmp_path / "out.zarr")
    projected = xr.open_zarr(tmp_path / "new.zarr")
    assert_array_equal(fitted["sample"], projected["sample"])
    assert 0 < fitted.sizes["sample"] < 400
    assert_allclose(projected.scores, fitted.scores, atol=1e-5)


def test_raw_counts_without_a_recipe_warn_once(cells_file, tmp_path):
    stderr = run_cli_subprocess("pca", cells_file, "-o", tmp_path / "out.zarr").stderr
    assert sum("raw counts" in line and "scanpy" in line for line in stderr.splitlines()) == 1


def test_dry_run_prints_the_plan_and_writes_nothing(cells_file, tmp_path, invoke_cli):
    plan = invoke_cli(
        "pca", cells_file, "-o", tmp_path / "out.zarr", "--memory", "1GB", "--dry-run"
    ).stdout
    for expected_text in "gram, because", "Passes:   1", "of a budget of 1GB":
        assert expected_text in plan
    assert list(tmp_path.iterdir()) == [cells_file]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.h5ad", "-o", "out.zarr"], "absent.h5ad does not exist"),
        (["cells.h5ad", "-o", "out.zarr", "-k", 301], "at most 300"),
        (["cells.h5ad", "-o", "out.zarr", "--recipe", "scampy"], "Did you mean 'scanpy'"),
        (["cells.h5ad", "-o", "out.zarr", "--n-top-genes", 5], "needs a recipe"),
        (["cells.h5ad", "-o", "out.zarr", "--min-genes", 999], "no sample is left"),
        (["cells.h5ad", "-o", "out.zarr", "--memory", "1MB"], "need a memory budget of"),
        (["cells.h5ad", "-o", "cells.h5ad", "--overwrite"], "overlaps the input"),
        (["cells.h5ad", "-o", ".", "--overwrite"], "overlaps the input"),
        (["cells.h5ad", "-o", "out.zarr", "--tol", "x"], "--tol"),
    ],
)
def test_invalid_arguments_exit_with_code_2_and_write_nothing(
    cells_file, tmp_path, invoke_cli, arguments, message
):
    completed = invoke_cli("pca", *arguments)
    assert completed.returncode == 2
    assert message in completed.stderr
    assert list(tmp_path.iterdir()) == [cells_file]


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    """A directory with the example configs and small versions of their inputs."""
    directory = tmp_path_factory.mktemp("demo")
    shutil.copytree(CONFIG_DIRECTORY, directory / "configs")
    for kind, rows, columns in ("counts", 600, 2500), ("dense", 500, 60), ("ratings", 500, 300):
        WRITERS[kind](directory / f"demo/{kind}.zarr", rows, columns)
    write_bulk(directory / "demo/bulk.csv", 8, 600)
    write_genotypes(directory / "demo/genotypes.bed", 200, 500)
    return directory


@pytest.mark.parametrize("name", sorted(config.name for config in CONFIG_DIRECTORY.glob("*.yaml")))
@pytest.mark.long
@allow_approximation
def test_example_config_runs(demo_directory, name):
    # Clusters are tested separately.
    job = load_job(demo_directory / "configs" / name, ["compute.scheduler=threads"])
    assert "Input" in runner.run_job(job, dry_run=True)
    summary = runner.run_job(job)
    assert str(summary).endswith(str(runner.describe_path(InputConfig(path=job.output))))
    for values in xr.open_zarr(job.output).values():
        assert values.size
        assert np.isfinite(values).all()


def test_stored_task_results_equal_the_python_functions(cells_file, tmp_path):
    def run_and_load(**job):
        runner.run_job(
            parse_job(
                {"input": cells_file, "output": tmp_path / "out.zarr", "overwrite": True, **job}
            )
        )
        return xr.open_zarr(tmp_path / "out.zarr").load()

    for method in "tsqr", "block":
        result = run_and_load(task="qr", method=method)
        Q, R = dr.qr(cells_file, method)
        assert_array_equal(result.Q.sel(sample="cell7"), Q[7])
        assert_array_equal(result.R, R)
    result = run_and_load(task="gram", method={"name": "sampled", "gamma": 5}, random_state=2)
    assert (
        result.gram.sel(feature="gene1", other_feature="gene4")
        == dr.gram(cells_file, 5, random_state=2)[1, 4]
    )
    result = run_and_load(task="similarity", threshold=0.6)
    pairs = sp.csr_array((result.similarity, (result["first"], result["second"])), (300, 300))
    assert_array_equal(pairs.toarray(), dr.column_similarities(cells_file, 0.6).toarray())
    result = run_and_load(task="random_projection", k=20)
    expected = np.asarray(dr.RandomProjection(20).fit_transform(cells_file))
    # BLAS rounds a float32 product differently depending on how its threads split the rows.
    assert_allclose(
        result.scores, expected, 0, 4 * np.finfo(np.float32).eps * np.abs(expected).max()
    )
    with pytest.raises(dr.InputError, match="holds no PCA or SVD model"):
        dr.load(tmp_path / "out.zarr")


@pytest.mark.long
def test_quickstart_runs_from_any_directory(demo_directory, tmp_path):
    completed = run_cli_subprocess(
        "run",
        demo_directory / "configs/quickstart.yaml",
        "--set",
        "k=4",
        "--overwrite",
        "--set",
        "output=custom.zarr",
        cwd=tmp_path,
    )
    assert completed.returncode == 0, completed.stderr
    assert dr.load(demo_directory / "configs/custom.zarr").n_components_ == 4


def test_example_command_writes_the_requested_shape(invoke_cli):
    shapes = {"counts": (600, 2500), "dense": (500, 60), "ratings": (500, 300)}
    for kind, shape in shapes.items():
        sizes = "--rows", shape[0], "--columns", shape[1]
        assert invoke_cli("example", kind, "-o", f"{kind}.zarr", *sizes).returncode == 0
        assert dr.open(f"{kind}.zarr", samples="rows").shape == shape
    adata = anndata.read_zarr("counts.zarr")
    assert adata.shape == shapes["counts"]
    assert adata.X.has_canonical_format


def test_help_imports_no_heavy_library():
    code = "import sys, dimred_dask.pipeline.cli; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "dask", "pydantic", "zarr"} & set(loaded_modules)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.long
def test_interrupted_run_removes_its_temporary_files(rng, tmp_path, signal_number):
    zarr.create_array(
        tmp_path / "x.zarr", data=rng.random((6000, 2000), np.float32), chunks=(200, 2000)
    )
    flags = "--method", "krylov", "--tol", "1e-9", "--memory", "400MB", "--scratch", "."
    command = [DIMRED_EXECUTABLE, "pca", "x.zarr", "-o", "out.zarr", "-k", "5", *flags]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Krylov step" in line)
        assert list(tmp_path.glob("dimred-*/*"))
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode != 0
    allowed_leftovers = {".out.zarr.checkpoint"} if signal_number == signal.SIGTERM else set()
    assert {path.name for path in tmp_path.iterdir()} - allowed_leftovers == {"x.zarr"}


@pytest.mark.parametrize(
    ("name", "scheduler"), [("pbmc3k", "threads"), ("pbmc_facs", "local-cluster")]
)
def test_real_counts_match_scanpy(reference_data, tmp_path, name, scheduler):
    path = reference_data / "single_cell" / name / "counts.h5ad"
    expected = compute_scanpy_pca(anndata.read_h5ad(path), 50)
    output = tmp_path / f"{scheduler}.zarr"
    completed = run_cli_subprocess(
        "pca", path, "--recipe", "scanpy", "-o", output, "--scheduler", scheduler
    )
    assert completed.returncode == 0, completed.stderr
    result = xr.open_zarr(output)
    assert_array_equal(result.feature, expected.var_names)
    assert_array_equal(result["sample"], expected.obs_names)
    assert_allclose(result.explained_variance, expected.uns["pca"]["variance"], rtol=1e-4)
