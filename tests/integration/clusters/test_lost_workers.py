"""Results are unchanged when a worker is killed during a pass."""

import threading

import numpy as np
import pytest
import scipy.sparse as sp

import dimred_dask as dr
from helpers.clusters import LoopbackCluster, wait_until
from helpers.common import (
    ALL_METHODS,
    allow_approximation,
    assert_models_close,
    make_anndata,
    simulate_counts,
    write_adata,
)

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LoopbackCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_worker()
        cluster.add_worker()
        yield cluster


@pytest.fixture
def kill_worker_during(cluster):
    """Return a function that schedules the death of one worker.

    The first worker to start a second task whose key begins with `task_prefix` receives SIGKILL.
    The cluster has exactly two workers until then, so three such tasks guarantee a kill.
    """

    async def install_plugin(task_prefix, token_path, dask_worker):
        import os
        import signal

        from distributed import WorkerPlugin

        class KillWorkerPlugin(WorkerPlugin):
            started_count = 0

            def transition(self, key, start, finish, **_):
                self.started_count += finish == "executing" and key[0].startswith(task_prefix)
                if self.started_count > 1:
                    # Only one worker can delete the token file, so only one is killed.
                    try:
                        os.unlink(token_path)  # noqa: PTH108
                    except FileNotFoundError:
                        return
                    os.kill(os.getpid(), signal.SIGKILL)

        await dask_worker.plugin_add(KillWorkerPlugin(), "kill-worker")

    token_path = cluster.directory / "token"

    def replace_killed_worker():
        wait_until(lambda: not token_path.exists())
        cluster.add_worker()  # The replacement joins during or after the fit.

    def schedule_kill(task_prefix):
        token_path.touch()
        cluster.client.run(install_plugin, task_prefix, str(token_path))
        replacement.start()

    replacement = threading.Thread(target=replace_killed_worker)
    cluster.wait_for_workers(2)
    initial_workers = set(cluster.client.nthreads())
    yield schedule_kill
    is_killed = not token_path.exists()
    token_path.unlink(missing_ok=True)
    replacement.join()
    assert is_killed, "No worker was killed."
    wait_until(lambda: not initial_workers <= set(cluster.client.nthreads()))


# The task to interrupt for each method in ALL_METHODS[1:].
TASK_PREFIXES = (
    "Gram_matrix",
    "QR",
    "column",
    "Krylov_step",
    "power_iteration",
    "sketch",
    "sketch",
    "Gram",
)


@pytest.mark.parametrize(
    ("method", "task_prefix"), list(zip(ALL_METHODS[1:], TASK_PREFIXES, strict=True)), ids=str
)
@allow_approximation
def test_fit_survives_worker_loss(
    rng, tmp_path, small_blocks, cluster, kill_worker_during, method, task_prefix
):
    path = write_adata(
        make_anndata(sp.csr_matrix(simulate_counts(rng, 3000, 90))), tmp_path / "x.zarr"
    )
    model = dr.PCA(4, recipe="scanpy", method=method, memory="1.2GB")
    expected = dr.PCA(**model.get_params()).fit(path)
    kill_worker_during(task_prefix)
    assert_models_close(model.set_params(scheduler=cluster.address).fit(path), expected, 1e-9)


def test_qr_survives_worker_loss(rng, cluster, kill_worker_during):
    X = rng.standard_normal((4000, 20))
    kill_worker_during("column")
    for actual, expected in zip(
        dr.qr(X, tile_size=100, scheduler=cluster.address), dr.qr(X), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-11)
