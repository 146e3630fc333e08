"""The default memory budget, deductions from it, and the budget that an error suggests."""

import re
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from dask.utils import parse_bytes

import dimred_dask as dr
from dimred_dask import api
from dimred_dask.execution.cluster_memory import WorkerMemory, compute_cluster_budget
from dimred_dask.execution.memory import MemoryBudget, get_default_budget, read_cgroup_limits
from dimred_dask.matrix.memory import measure_bytes
from dimred_dask.storage.labels import STRING_DTYPE, Labels


def parse_suggested_budget(message):
    return re.search(r"budget of (\S+),", message)[1]


@pytest.mark.parametrize(
    ("membership", "file_name", "expected"),
    [
        ("0::/job", "job/memory.high", [4000]),
        ("0::/", "memory.low", [4000]),
        ("0::/job", "job/memory.low", []),
        ("5:memory:/job", "memory/job/memory.soft_limit_in_bytes", [4000]),
        ("5:memory:/outside/container", "memory/memory.limit_in_bytes", [4000]),
    ],
)
def test_soft_cgroup_limits_are_read(tmp_path, membership, file_name, expected):
    limit_file = tmp_path / "sys/fs/cgroup" / file_name
    for path, text in (tmp_path / "proc/self/cgroup", membership), (limit_file, "4000\n"):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    assert list(read_cgroup_limits(tmp_path)) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no resource limits")
@pytest.mark.parametrize("limits", [(8 * 10**8, 8 * 10**8), (8 * 10**8, -1)])
def test_default_budget_is_half_of_rlimit_rss(monkeypatch, limits):
    monkeypatch.setattr("resource.getrlimit", lambda _: limits)
    assert get_default_budget() == 4 * 10**8


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("reserved_bytes", [0, 10**7, 10**9])
@pytest.mark.parametrize("required_bytes", [10**6, 10**8, 10**10])
def test_required_budget_covers_reservations(is_strict, reserved_bytes, required_bytes):
    total = MemoryBudget(
        0, is_strict=is_strict, reserved_bytes=reserved_bytes
    ).compute_required_total(required_bytes)
    budget = MemoryBudget(total, is_strict=is_strict, reserved_bytes=reserved_bytes)
    assert budget.fits(required_bytes)
    assert budget.available_bytes >= required_bytes
    assert (
        budget.available_bytes + reserved_bytes + (budget.runtime_bytes if is_strict else 0)
        <= total
    )
    assert not MemoryBudget(total - 1, is_strict=is_strict, reserved_bytes=reserved_bytes).fits(
        required_bytes
    )


def test_shared_arrays_are_measured_once():
    positions = np.arange(1000)
    labels = Labels(
        1000, np.full(1000, "short", STRING_DTYPE), {"start": positions, "end": positions}
    )
    assert measure_bytes(labels) == 1000 * (16 + 8)
    assert measure_bytes(np.full(1000, "x" * 100, STRING_DTYPE)) > 1000 * (16 + 100)


@pytest.mark.parametrize("command", ["pca", "convert"])
def test_command_rejects_budget_below_runtime_memory(rng, tmp_path, invoke_cli, command):
    np.save(tmp_path / "x.npy", rng.standard_normal((30, 5)))
    completed = invoke_cli(command, "x.npy", "-o", "out.zarr", "--memory", "300MB")
    assert completed.returncode == 2
    assert "Python and its libraries take 350MB" in completed.stderr
    assert not (tmp_path / "out.zarr").exists()
    assert parse_suggested_budget(completed.stderr) == "400MB"
    assert invoke_cli(command, "x.npy", "-o", "out.zarr", "--memory", "400MB").returncode == 0


def test_per_feature_vectors_count_against_the_budget(rng):
    feature_count = 3_000_000
    data = dr.open(sp.random_array((feature_count, 20), density=1e-4, format="csr", rng=rng).T)

    def describe_plan(memory):
        options = api.DecompositionOptions.parse({"n_components": 1, "compute": {"memory": memory}})
        return api.describe_plan(data, options)

    with pytest.raises(dr.BudgetError, match="per-feature vectors take") as error_info:
        describe_plan("600MB")
    memory = parse_suggested_budget(str(error_info.value))
    estimate = re.match(r"about (\S+)", describe_plan(memory)["Memory"])[1]
    assert 350e6 + 80 * feature_count < parse_bytes(estimate) <= parse_bytes(memory)


def test_workers_without_limit_share_the_budget_of_their_own_host():
    workers = [WorkerMemory(host, 2, 0, 8 * 10**9) for host in "aabbcc"]
    budget, min_concurrency = compute_cluster_budget(workers, None)
    assert (budget.total_bytes, min_concurrency) == (24 * 10**9, 3)
    budget, min_concurrency = compute_cluster_budget(workers, 4 * 10**9)
    assert (budget.total_bytes, min_concurrency) == (4 * 10**9, 1)
    limited_worker = WorkerMemory("d", 2, 64 * 10**9, 10**11)
    budget, _ = compute_cluster_budget([*workers, limited_worker], None)
    assert budget.worker_limit == 4 * 10**9
