"""Cluster configuration, and the checks that run before any work is submitted."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from distributed import Client, Security

import dimred_dask as dr
from dimred_dask.execution import cluster as cluster_module
from dimred_dask.pipeline import config_files, runner
from helpers.clusters import LoopbackCluster
from helpers.common import assert_models_close, make_low_rank_matrix

PROJECT_ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.long


def run_job(directory, **config):
    config_path = directory / "job.yaml"
    config_path.write_text(json.dumps({"k": 3, "output": "out.zarr", **config}))
    return runner.run_job(config_files.load_job(config_path))


@pytest.fixture
def input_path(rng, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=make_low_rank_matrix(rng), chunks=(50, 40))
    return tmp_path / "x.zarr"


def test_paths_inaccessible_to_workers_are_reported(rng, tmp_path, input_path):
    hidden_directory = tmp_path / "hidden"
    hidden_directory.mkdir()
    # The worker runs in a mount namespace in which this directory is an empty tmpfs.
    mount_script = f'mount -t tmpfs none {hidden_directory} && exec "$@"'
    unshare_prefix = "unshare", "-rm", "sh", "-c", mount_script, "sh"
    if not shutil.which("unshare") or subprocess.run([*unshare_prefix, "true"]).returncode:
        pytest.skip("Unprivileged mount namespaces are not available.")
    shutil.copytree(input_path, hidden_directory / "x.zarr")
    sp.save_npz(tmp_path / "x.npz", sp.coo_array(make_low_rank_matrix(rng, density=0.1)))
    with LoopbackCluster(tmp_path) as cluster:
        cluster.add_worker(command_prefix=unshare_prefix)
        compute = {"scheduler": cluster.address}
        with pytest.raises(
            dr.InputError, match=r"Worker tcp.* cannot access the input .*hidden/x.zarr"
        ):
            run_job(tmp_path, input="hidden/x.zarr", compute=compute)
        with pytest.raises(dr.InputError, match=r"cannot write in .*hidden, where the output"):
            run_job(tmp_path, input="x.zarr", output="hidden/out.zarr", compute=compute)
        with pytest.raises(dr.InputError, match="cannot write in the scratch directory"):
            run_job(tmp_path, input="x.zarr", compute=compute | {"scratch": "hidden"})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tempfile.tempdir", str(hidden_directory))
            with pytest.raises(dr.InputError, match="parsed copy .* all workers can access"):
                run_job(tmp_path, input="x.npz", compute=compute)
            run_job(tmp_path, input="x.zarr", compute=compute)  # Needs no scratch directory.
    assert_models_close(dr.load(tmp_path / "out.zarr"), dr.PCA(3).fit(input_path))


def test_missing_worker_and_missing_package_are_reported(tmp_path, input_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['dimred_dask'] = None")
    with LoopbackCluster(tmp_path) as cluster:
        with pytest.raises(dr.ClusterError, match="has had no worker for 0.2 seconds"):
            dr.PCA(3, scheduler={"address": cluster.address, "wait": 0.2}).fit(input_path)
        cluster.add_worker(command_prefix=("env", f"PYTHONPATH={tmp_path}"))
        with pytest.raises(dr.InputError, match=r"Worker tcp.* needs dimred-dask .* has none"):
            dr.PCA(3, scheduler=cluster.address).fit(input_path)


@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"]
)
def test_unresponsive_scheduler_raises(tmp_path, monkeypatch, signal_number):
    import dask.array as da

    monkeypatch.setattr(cluster_module, "_SCHEDULER_TIMEOUT", 2)
    with LoopbackCluster(tmp_path) as cluster:
        cluster.add_worker()

        def signal_scheduler(block, pid=cluster.scheduler.pid):
            os.kill(pid, signal_number)
            return block

        X = da.ones((400, 3), chunks=100).map_blocks(signal_scheduler, meta=np.empty((0, 0)))
        with pytest.raises(dr.ClusterError, match="is not responding"):
            dr.PCA(2, scheduler=cluster.address).fit(X)


@pytest.mark.filterwarnings("ignore:.*has no stored data for")
def test_tls_cluster_runs_and_budget_error_names_worker_limit(tmp_path, input_path, monkeypatch):
    # The wide input has no stored chunks, which is otherwise rejected before planning.
    monkeypatch.setattr("dimred_dask.storage.declared_sizes.MAX_UNBACKED_VALUES", 10**12)
    security = Security.temporary()
    (tmp_path / "cert.pem").write_text(security.tls_client_cert)
    (tmp_path / "key.pem").write_text(security.tls_client_key)
    tls_flags = "--tls-ca-file", "cert.pem", "--tls-cert", "cert.pem", "--tls-key", "key.pem"
    tls = {"ca_file": "cert.pem", "cert": "cert.pem", "key": "key.pem"}
    zarr.create_array(
        tmp_path / "wide.zarr", shape=(10**6, 20_000), chunks=(50, 20_000), dtype="f4"
    )
    with LoopbackCluster(tmp_path, *tls_flags, security=security) as cluster:
        cluster.add_worker("600MB")
        compute = {"scheduler": {"address": cluster.address, "tls": tls}}
        run_job(tmp_path, input="x.zarr", compute=compute)
        with pytest.raises(dr.BudgetError, match=r"Raise the workers' limit from 600MB to \d+.*GB"):
            run_job(tmp_path, input="wide.zarr", method="gram", output="no.zarr", compute=compute)
        with pytest.raises(dr.InputError, match="needs TLS settings"):
            dr.PCA(3, scheduler=cluster.address).fit(input_path)
    assert cluster.address.startswith("tls://")
    assert_models_close(dr.load(tmp_path / "out.zarr"), dr.PCA(3).fit(input_path))


def test_slurm_example_runs_with_fake_slurm(tmp_path, input_path, monkeypatch):
    """The fake `sbatch` runs the job script locally, and the fake `scancel` kills it."""
    for name, script in {
        "sbatch": 'cp "$1" "$1.sh"; setsid bash "$1.sh" >/dev/null 2>&1 & echo "Submitted job $!"',
        "scancel": 'kill -KILL -- "-$1"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    overrides = {
        "input": input_path,
        "output": tmp_path / "out.zarr",
        "recipe": "none",
        "k": 3,
        "compute.scratch": tmp_path,
        "compute.workers": 1,
        "compute.scheduler.options.interface": "lo",
        "compute.scheduler.options.cores": 1,
        "compute.scheduler.options.processes": 1,
        "compute.scheduler.options.shared_temp_directory": tmp_path,
        "compute.scheduler.options.job_script_prologue": "[export TOKEN=secret-token-value]",
    }
    assignments = [f"{key}={value}" for key, value in overrides.items()]
    runner.run_job(config_files.load_job(PROJECT_ROOT / "configs/slurm.yaml", assignments))
    model = dr.load(tmp_path / "out.zarr")
    assert_models_close(model, dr.PCA(3).fit(input_path))
    assert model.report_["ran_on"] == "1 Dask worker"
    assert model.report_["config"]["compute"]["scheduler"] == "dask_jobqueue.SLURMCluster"
    assert "secret-token" not in (tmp_path / "out.zarr/zarr.json").read_text()


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        ({"cluster": "os.system"}, "not a Dask cluster class"),
        ({"cluster": "no_such.Cluster"}, "cannot be imported"),
        ({"cluster": "dask_jobqueue.SLURMCluster", "options": {"cores": 1}}, "option interface"),
        (
            {"cluster": "dask_jobqueue.SLURMCluster", "options": {"interface": "lo", "cors": 1}},
            "does not take",
        ),
        ({"cluster": "LocalCluster", "address": "tcp://127.0.0.1:1"}, "either an address"),
        ({"adress": "tcp://127.0.0.1:1"}, "Did you mean 'address'"),
        (
            {"address": "tls://127.0.0.1:1", "tls": {"ca_file": "no", "cert": "no"}},
            "does not exist",
        ),
    ],
)
def test_invalid_scheduler_config_raises(scheduler, message):
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(scheduler=scheduler).fit(np.eye(3))


def test_fit_inside_dask_task_does_not_deadlock(rng):
    X = make_low_rank_matrix(rng)
    with Client(
        processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None
    ) as client:
        model = client.submit(dr.PCA(3, workers=1).fit, X).result(timeout=60)
    assert model.report_["ran_on"] == "1 thread"
