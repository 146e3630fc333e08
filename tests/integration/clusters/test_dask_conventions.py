"""Adaptive clusters, cluster objects and Dask's config work as they do for Dask collections."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import dask.config
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster, get_worker
from sklearn.base import clone

import dimred_dask as dr
from dimred_dask.execution import ExecutionConfig, Executor, PartitionSet, schedulers
from dimred_dask.execution import cluster as cluster_module
from dimred_dask.reductions import CollectReduction
from helpers.clusters import wait_until
from helpers.common import assert_models_close, make_low_rank_matrix


def create_cluster(worker_count, protocol="tcp://", **options):
    """Return a cluster whose workers are threads of this process, and therefore start quickly."""
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        processes=False,
        protocol=protocol,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        memory_limit="8GB",
        **options,
    )


@pytest.fixture(scope="module")
def cluster():
    with create_cluster(1) as cluster:
        yield cluster


def test_adaptive_cluster_scales_up_from_zero_and_down_afterward(rng):
    X = make_low_rank_matrix(rng)
    with create_cluster(0) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="50ms")
        model = dr.PCA(3, scheduler={"address": cluster.scheduler_address, "wait": 20}).fit(X)
        wait_until(lambda: not cluster.workers)
    assert model.report_["ran_on"] == "1 Dask worker"
    assert_models_close(model, dr.PCA(3).fit(X))


@pytest.mark.parametrize("state_bytes", [0, 10**7])
def test_worker_added_after_caching_receives_tasks(monkeypatch, state_bytes):
    monkeypatch.setattr(cluster_module, "_POLL_SECONDS", 0.01)
    reduction = CollectReduction(lambda _: get_worker().address)
    reduction.state_bytes = state_bytes
    partitions = PartitionSet([[np.zeros(10**5)] for _ in range(8)], True)
    with (
        create_cluster(1) as cluster,
        Executor.start(ExecutionConfig(scheduler=cluster)) as executor,
    ):
        cache = executor.map_partitions("caching", partitions, list)
        cluster.scale(2)
        cluster.wait_for_workers(2)
        addresses = executor.reduce_partitions("listing", cache, reduction)
    assert len(set(addresses)) == 2


def test_cluster_and_client_objects_keep_their_security_settings(rng):
    X = make_low_rank_matrix(rng)
    with (
        create_cluster(1, "tls://", security=True) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        for owner in cluster, client:
            model = clone(dr.PCA(3, scheduler=owner)).fit(X)
            assert model.report_["ran_on"] == "1 Dask worker"
            assert_models_close(model, dr.PCA(3).fit(X))
            assert b"PRIVATE KEY" not in pickle.dumps(model)
            assert pickle.loads(pickle.dumps(model)).scheduler == cluster.scheduler_address
        assert client.submit(sum, [1, 2]).result() == 3


def describe_scheduler(**options):
    with Executor.start(ExecutionConfig(**options)) as executor:
        return executor.scheduler.description


def test_dask_config_selects_the_scheduler(cluster):
    with Client(cluster), dask.config.set(num_workers=3), ThreadPoolExecutor(5) as pool:
        assert describe_scheduler() == "1 Dask worker"
        expected = {"threads": "3 threads", "Synchronous": "1 thread", pool: "5 threads"}
        for setting, description in expected.items():
            with dask.config.set(scheduler=setting):
                assert describe_scheduler() == description
                assert describe_scheduler(workers=2) == "2 threads"
    with Client(cluster, set_as_default=False) as client:
        for setting in client, client.get:
            with dask.config.set(scheduler=setting):
                assert describe_scheduler() == "1 Dask worker"


def test_dask_config_selects_processes(monkeypatch, cluster):
    started_options = []

    def start_cluster(scheduler_config, *_):
        started_options.append(scheduler_config.options)
        return cluster

    monkeypatch.setattr(schedulers, "_start_cluster", start_cluster)
    with dask.config.set(scheduler="processes", num_workers=3):
        assert describe_scheduler() == "1 Dask worker"
    assert [options["n_workers"] for options in started_options] == [3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scheduler": "thread"}, "scheduler has the unknown value 'thread'. Did you mean"),
        ({"num_workers": "many"}, "num_workers must be a positive integer, got 'many'"),
        ({"dimred.client-memory": "lots"}, "client-memory must be a size such as 4GB"),
    ],
)
def test_invalid_dask_config_raises(cluster, settings, message):
    with dask.config.set(settings), pytest.raises(dr.InputError, match=message):
        describe_scheduler(scheduler=cluster)


def test_client_has_its_own_memory_budget(rng, tmp_path, cluster):
    X = make_low_rank_matrix(rng, 1500, 1400).astype(np.float32)
    data = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(500, 1400))
    with dask.config.set({"dimred.client-memory": "20MB"}):
        with pytest.raises(dr.BudgetError, match=r"of \d+MB on the client, and it is 20MB"):
            dr.PCA(3, method="gram", scheduler=cluster).fit(data)
        with pytest.raises(dr.BudgetError, match="on the client"):
            dr.gram(data, scheduler=cluster)
        model = dr.PCA(3, scheduler=cluster).fit(data)
    expected = np.linalg.eigvalsh(np.cov(X.T))[:-4:-1]
    np.testing.assert_allclose(model.explained_variance_, expected, rtol=1e-4)
