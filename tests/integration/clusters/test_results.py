"""A cluster of worker processes on loopback gives the same results as the threaded scheduler."""

import io
import os
import re
from itertools import cycle, product

import dask.array as da
import distributed
import h5py
import numpy as np
import psutil
import pytest
import scipy.sparse as sp

import dimred_dask as dr
from dimred_dask import api
from dimred_dask.execution import ExecutionConfig, Executor, PartitionSet
from dimred_dask.execution.cluster import ClusterScheduler
from dimred_dask.jobs import similarity
from dimred_dask.reductions import CollectReduction
from helpers.common import (
    ALL_METHODS,
    allow_approximation,
    assert_models_close,
    make_anndata,
    make_low_rank_matrix,
    simulate_counts,
    write_adata,
)


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "2GB"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


# Each method and each encoding is tested with both a tall and a wide shape.
CASES = [
    (encode, method, shape)
    for encode, (method, shape) in zip(
        cycle([np.asarray, sp.csr_matrix, sp.csc_matrix]),
        product(ALL_METHODS[1:], [(400, 90), (90, 400)]),
    )
]


@pytest.mark.long
@pytest.mark.parametrize(("encode", "method", "shape"), CASES)
@allow_approximation
def test_cluster_result_matches_threads(
    rng, tmp_path, small_blocks, cluster, method, encode, shape
):
    data = dr.open(
        write_adata(make_anndata(encode(simulate_counts(rng, *shape))), tmp_path / "x.zarr")
    )
    options = {"n_components": 4, "recipe": "scanpy", "method": method}
    compute = {"scheduler": cluster.scheduler_address, "memory": "1.4GB"}
    api.fit(
        data, api.DecompositionOptions.parse(options | {"compute": compute}), tmp_path / "out.zarr"
    )
    model = dr.load(tmp_path / "out.zarr")
    assert model.report_["ran_on"] == "2 Dask workers"
    assert_models_close(model, dr.PCA(**options, memory="1.4GB").fit(data), 1e-10)


@pytest.mark.long
@pytest.mark.parametrize("encode", [np.asarray, sp.csc_array])
def test_qr_gram_similarity_and_projection_match_threads(
    rng, small_blocks, monkeypatch, cluster, encode
):
    X = encode(make_low_rank_matrix(rng, density=0.2))

    def run_jobs(**compute):
        factors = dr.qr(X, "block", "factors", tile_size=15, **compute)
        monkeypatch.setattr(similarity, "_MAX_ENTRIES_PER_VALUE", 0)
        return [
            *dr.qr(X, tile_size=50, **compute),
            factors.R,
            factors.apply_q(),
            factors.apply_qt(np.eye(300)),
            dr.gram(X, 10, **compute),
            dr.column_similarities(X, 0.2, **compute).toarray(),
            dr.RandomProjection(9, **compute).fit_transform(X),
        ]

    for actual, expected in zip(
        run_jobs(scheduler=cluster.scheduler_address), run_jobs(), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-10)


# Not marked `long`, so that `make test` fits a model on real worker processes.
def test_active_client_is_used_unless_threads_are_requested(rng, small_blocks, cluster):
    X = make_low_rank_matrix(rng)
    expected = dr.PCA(3).fit(X)
    with distributed.Client(cluster):
        for data in X, da.from_array(X, (50, 20)).persist():
            model = dr.PCA(3).fit(data)
            assert model.report_["ran_on"] == "2 Dask workers"
            assert_models_close(model, expected)
        assert "thread" in dr.PCA(3, scheduler="threads").fit(X).report_["ran_on"]


@pytest.mark.long
def test_workers_without_shared_filesystem(rng, small_blocks, monkeypatch, cluster):
    monkeypatch.setattr(ClusterScheduler, "shares_disk", False)
    X = sp.csr_array(make_low_rank_matrix(rng, 40, 300, density=0.2))
    model = dr.PCA(3, method="gram", scheduler=cluster.scheduler_address).fit(X)
    assert_models_close(model, dr.PCA(3).fit(X))


@pytest.mark.long
def test_worker_exception_keeps_its_type_and_message(rng, small_blocks, cluster):
    X = make_low_rank_matrix(rng)
    X[250, 3] = np.nan
    with pytest.raises(dr.InputError, match="NaN at row 250, column 3"):
        dr.PCA(3, scheduler=cluster.scheduler_address).fit(X)


@pytest.mark.long
@pytest.mark.long
def test_h5py_file_object_needs_a_path(rng, tmp_path, cluster):
    X = make_low_rank_matrix(rng)
    path = tmp_path / "x.h5"
    with h5py.File(path, "w") as file:
        file["X"] = X
    with path.open("rb") as file_object, h5py.File(file_object) as file:
        np.testing.assert_allclose(dr.gram(file["X"], scheduler=cluster), X.T @ X)
    with (
        h5py.File(io.BytesIO(path.read_bytes())) as file,
        pytest.raises(dr.InputError, match="other processes cannot open"),
    ):
        dr.gram(file["X"], scheduler=cluster)


def test_local_cluster_listens_on_loopback_and_shuts_down(caplog):
    caplog.set_level("INFO", "dimred_dask")
    current_process = psutil.Process()
    existing_pids = {child.pid for child in current_process.children(recursive=True)}
    with Executor.start(ExecutionConfig(scheduler="local-cluster", workers=2)):
        new_children = [
            child
            for child in current_process.children(recursive=True)
            if child.pid not in existing_pids
        ]
        workers = [child for child in new_children if child.net_connections()]
        sockets = [
            connection
            for process in [current_process, *workers]
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        ]
        assert len(workers) == 2
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        dashboard_port = re.search(r"dashboard: http://127\.0\.0\.1:(\d+)/status", caplog.text)[1]
        assert int(dashboard_port) in {socket.laddr.port for socket in sockets}
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert not alive


@pytest.mark.long
def test_two_tasks_run_on_different_workers(cluster):
    """The tasks finish too quickly for work stealing, so this tests their initial placement."""
    with Executor.start(ExecutionConfig(scheduler=cluster.scheduler_address)) as executor:
        for _ in range(5):
            pids = executor.reduce_partitions(
                "pids",
                PartitionSet([[None], [None]], True),
                CollectReduction(lambda _: os.getpid()),
            )
            assert len(set(pids)) == 2
