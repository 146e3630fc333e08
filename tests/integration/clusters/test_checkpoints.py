"""Checkpoints, killed or interrupted runs, and inputs that are modified during a run."""

import os
import signal
import subprocess
from contextlib import suppress

import numpy as np
import psutil
import pytest
import scipy.sparse as sp
import zarr
from dask.task_spec import Task

import dimred_dask as dr
from dimred_dask.execution import ExecutionConfig, Executor, checkpoints
from helpers.clusters import LoopbackCluster, wait_until
from helpers.common import (
    ALL_METHODS,
    DIMRED_EXECUTABLE,
    allow_approximation,
    assert_models_close,
    make_anndata,
    simulate_counts,
    write_adata,
)

pytestmark = pytest.mark.long


class SimulatedCrashError(Exception):
    pass


@pytest.fixture
def fit_until_crash(monkeypatch, tmp_path):
    """Checkpoint every pass, and return a function that fits until the stage `crash_stage`."""
    for name in "_MIN_PASS_SECONDS", "_BYTE_SECONDS", "_ARRAY_SECONDS":
        monkeypatch.setattr(checkpoints, name, 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    original_run = Executor.run_graph

    def fit_and_crash(model, path, crash_stage="scores"):
        def run_or_crash(self, stage_name, *arguments):
            if stage_name == crash_stage:
                raise SimulatedCrashError
            return original_run(self, stage_name, *arguments)

        with monkeypatch.context() as patch, pytest.raises(SimulatedCrashError):
            patch.setattr(Executor, "run_graph", run_or_crash)
            model.fit(path)

    return fit_and_crash


@pytest.fixture
def counts_path(rng, tmp_path):
    return write_adata(
        make_anndata(sp.csr_matrix(simulate_counts(rng, 300, 90))), tmp_path / "x.zarr"
    )


@pytest.mark.parametrize("method", ALL_METHODS[1:], ids=str)
@allow_approximation
def test_second_fit_resumes_from_checkpoint(
    counts_path, tmp_path, small_blocks, fit_until_crash, method
):
    recipe = [{"filter_samples": {"min_features": 20}}, "normalize_total", "log1p", "scale"]
    model = dr.PCA(4, recipe=recipe, method=method)
    expected = dr.PCA(**model.get_params()).fit(counts_path)
    fit_until_crash(model, counts_path)
    report = model.fit(counts_path).report_
    assert_models_close(model, expected, 1e-13, 1e-11)
    assert report["resumed"]
    assert len(report["resumed"]) + len(report["stages"]) == len(expected.report_["stages"])
    if method in ("gram", "tsqr", "krylov", "randomized", "single_pass", "sampled_gram"):
        assert {stage["name"] for stage in report["stages"]} == {"caching", "scores"}
    assert list(tmp_path.iterdir()) == [counts_path]


@pytest.mark.parametrize("change", ["data", "config", "corruption"])
def test_stale_or_corrupt_checkpoint_is_ignored(
    rng, counts_path, tmp_path, fit_until_crash, change
):
    model = dr.PCA(4, recipe="scanpy")
    fit_until_crash(model, counts_path)
    checkpoint_files = list(tmp_path.glob("dimred-checkpoint-*/*.npz"))
    assert checkpoint_files
    if change == "data":
        zarr.open_array(counts_path / "X/data")[:50] = 77
    elif change == "config":
        model.set_params(random_state=1)
    else:
        for file in checkpoint_files:
            file.write_bytes(file.read_bytes().replace(b"\x3f", b"\x40"))
    assert not model.fit(counts_path).report_["resumed"]
    assert_models_close(model, dr.PCA(4, recipe="scanpy").fit(counts_path))


def test_input_modified_during_fit_raises(rng, tmp_path, monkeypatch):
    array = zarr.create_array(tmp_path / "x.zarr", data=rng.random((300, 20)), chunks=(100, 20))
    original_run = Executor.run_graph

    def run_and_modify_input(*arguments):
        results = original_run(*arguments)
        array[0, 0] += 1
        return results

    monkeypatch.setattr("dimred_dask.decomposition.planner.limit_single_use_cache", lambda *_: 0)
    lazy_scores = dr.PCA(2).fit_transform(tmp_path / "x.zarr")
    monkeypatch.setattr(Executor, "run_graph", run_and_modify_input)
    with pytest.raises(dr.InputError, match="x.zarr has changed since it was opened"):
        dr.PCA(2, method="tsqr").fit(tmp_path / "x.zarr")
    with pytest.raises(dr.InputError, match="has changed"):
        lazy_scores.compute()


@pytest.fixture(scope="module")
def noise_path(tmp_path_factory):
    """Write Gaussian noise, whose flat spectrum makes the Krylov method take many passes."""
    path = tmp_path_factory.mktemp("noise") / "x.zarr"
    values = np.random.default_rng(0).standard_normal((40_000, 600), np.float32)
    zarr.create_array(path, data=values, chunks=(2000, 600), compressors=None)
    return path


def start_pca_process(noise_path, directory, *options):
    (directory / "scratch").mkdir(exist_ok=True)
    command = (
        DIMRED_EXECUTABLE,
        "pca",
        noise_path,
        "-k",
        3,
        "--method",
        "krylov",
        "-o",
        "out.zarr",
        *options,
    )
    command = list(map(str, [*command, "--scratch", "scratch"]))
    return subprocess.Popen(
        command, cwd=directory, stderr=subprocess.PIPE, text=True, process_group=0
    )


def test_killed_client_resumes_on_same_cluster(noise_path, tmp_path, tmp_path_factory):
    with LoopbackCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_worker("500MB")
        options = "--scheduler", cluster.address
        with start_pca_process(noise_path, tmp_path, *options) as killed_process:
            wait_until(lambda: len(list(tmp_path.glob(".out.zarr.checkpoint/*.npz"))) >= 3)
            killed_process.kill()
        assert not (tmp_path / "out.zarr").exists()
        with start_pca_process(noise_path, tmp_path, *options) as resumed_process:
            assert "Krylov step: resumed" in resumed_process.communicate()[1]
        # Compute the reference with the CLI too: the BLAS thread count affects the last digits.
        with start_pca_process(noise_path, cluster.directory, *options) as reference_process:
            assert "resumed" not in reference_process.communicate()[1]
    assert_models_close(
        dr.load(tmp_path / "out.zarr"), dr.load(cluster.directory / "out.zarr"), 1e-12, 1e-6
    )
    assert sorted(path.name for path in tmp_path.glob("*")) == ["out.zarr", "scratch"]
    assert not list((tmp_path / "scratch").iterdir())


def test_sigint_leaves_no_workers_or_files(noise_path, tmp_path):
    options = "--scheduler", "local-cluster", "--workers", 2, "--memory", "1.2GB"
    with start_pca_process(noise_path, tmp_path, *options) as process:
        next(line for line in process.stderr if "Krylov step" in line)
        children = psutil.Process(process.pid).children(recursive=True)
        assert list((tmp_path / "scratch").glob("*/*"))
        os.killpg(process.pid, signal.SIGINT)  # A terminal sends Ctrl-C to the process group.
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "Traceback" not in stderr
    assert len(children) >= 2
    _, alive = psutil.wait_procs(children, 10)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert [path.name for path in tmp_path.rglob("*")] == ["scratch"]


def test_budget_error_preserves_checkpoint(counts_path, fit_until_crash):
    model = dr.PCA(4, recipe="scanpy")
    fit_until_crash(model, counts_path)
    with pytest.raises(dr.BudgetError):
        model.set_params(memory="100kB").fit(counts_path)
    assert model.set_params(memory=None).fit(counts_path).report_["resumed"]


@pytest.mark.parametrize("max_copy_bytes", [0, 10**9], ids=["foreground", "background"])
def test_checkpoint_is_unaffected_by_later_changes_to_result(monkeypatch, tmp_path, max_copy_bytes):
    for name in "_MIN_PASS_SECONDS", "_BYTE_SECONDS", "_ARRAY_SECONDS":
        monkeypatch.setattr(checkpoints, name, 0)
    arguments = tmp_path / "checkpoint", "job", (), max_copy_bytes
    with (
        suppress(SimulatedCrashError),
        checkpoints.Checkpoints(*arguments).keep_on_failure() as saved,
    ):
        saved.load_or_compute("pass", 0, lambda: np.ones(10**6))[:] = 2
        raise SimulatedCrashError
    resumed = checkpoints.Checkpoints(*arguments).load_or_compute("pass", 0, pytest.fail)
    np.testing.assert_array_equal(resumed, np.ones(10**6))


def test_delayed_checkpoint_is_written_during_next_pass(monkeypatch, tmp_path):
    for name in "_MIN_PASS_SECONDS", "_BYTE_SECONDS", "_ARRAY_SECONDS":
        monkeypatch.setattr(checkpoints, name, 0)
    monkeypatch.setattr(checkpoints, "_MAX_WRITE_DELAY_SECONDS", None)
    directory = tmp_path / "checkpoint"
    with (
        Executor.start(ExecutionConfig()) as executor,
        executor.use_checkpoints(checkpoints.Checkpoints(directory, "job", (), 10**9)),
    ):
        executor.load_or_compute("first", 0, lambda: np.ones(3))
        assert not directory.exists()
        graph = {"task": Task("task", wait_until, lambda: any(directory.glob("*.npz")))}
        executor.run_graph("second", graph, ["task"], ["task"], reads_input=False)
        assert len(list(directory.iterdir())) == 1


@pytest.mark.parametrize(("min_retained_seconds", "is_kept"), [(0, True), (60, False)])
def test_interrupt_keeps_long_pass_whose_write_is_pending(
    monkeypatch, tmp_path, min_retained_seconds, is_kept
):
    for name in "_MIN_PASS_SECONDS", "_BYTE_SECONDS", "_ARRAY_SECONDS":
        monkeypatch.setattr(checkpoints, name, 0)
    monkeypatch.setattr(checkpoints, "_MAX_WRITE_DELAY_SECONDS", None)
    monkeypatch.setattr(checkpoints, "_MIN_RETAINED_SECONDS", min_retained_seconds)
    directory = tmp_path / "checkpoint"
    with (
        suppress(KeyboardInterrupt),
        checkpoints.Checkpoints(directory, "job", (), 10**9).keep_on_failure() as saved,
    ):
        saved.load_or_compute("pass", 0, lambda: np.ones(3))
        raise KeyboardInterrupt
    assert any(directory.glob("*.npz")) == is_kept
