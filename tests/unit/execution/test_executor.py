"""Pass execution: block order, the cache, cgroup limits and progress bars."""

import io
import sys
import weakref

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import dimred_dask as dr
from dimred_dask.execution import (
    ExecutionConfig,
    Executor,
    PartitionSet,
    Reduction,
    cache,
    progress,
)
from dimred_dask.execution.memory import MemoryBudget, read_cgroup_limits
from helpers.common import (
    allow_dominant_samples,
    allow_raw_counts,
    assert_models_close,
    make_anndata,
    make_low_rank_matrix,
    make_matrix_with_spectrum,
    simulate_counts,
    write_adata,
)


class RecordingReduction(Reduction):
    """Collects its inputs, and records the maximum number of simultaneously live states."""

    class State:
        def __init__(self, items):
            self.items = items

    def __init__(self, state_bytes):
        self.state_bytes = state_bytes
        self.live_states = weakref.WeakSet()
        self.max_live_count = 0

    def start(self, items=()):
        state = self.State(list(items))
        self.live_states.add(state)
        self.max_live_count = max(self.max_live_count, len(self.live_states))
        return state

    def update(self, state, indexed_block):
        state.items.append(indexed_block)
        return state

    def merge(self, left, right):
        return self.start(left.items + right.items)

    def finish(self, state):
        return state.items


@pytest.mark.parametrize("workers", [1, 2, 5])
@pytest.mark.parametrize("state_bytes", [0, 10**8])
def test_reduce_preserves_order_and_bounds_live_states(workers, state_bytes):
    partition_set = PartitionSet([[2 * i, 2 * i + 1] for i in range(131)], True)
    reduction = RecordingReduction(state_bytes)
    with Executor.start(ExecutionConfig(workers=workers, memory="2GB")) as executor:
        assert executor.reduce_partitions("listing", partition_set, reduction) == list(range(262))
        assert executor.input_passes == 1
    if state_bytes:
        assert reduction.max_live_count <= workers + workers // 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("encode", [np.asarray, sp.csr_matrix, sp.csc_matrix])
@allow_raw_counts
def test_cache_spills_beyond_budget_and_is_deleted(rng, tmp_path, monkeypatch, encode):
    spill_directories = []
    original_write = cache._SpilledBlock.write

    def record_write(directory, indexed_block):
        spill_directories.append(directory)
        return original_write(directory, indexed_block)

    monkeypatch.setattr(cache._SpilledBlock, "write", record_write)
    path = write_adata(make_anndata(encode(simulate_counts(rng, 6000, 500))), tmp_path / "x.h5ad")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    options = {"n_components": 3, "method": "krylov", "tol": 1e-8}
    model = dr.PCA(**options, memory="16MB", scratch=scratch).fit(path)
    assert spill_directories
    assert spill_directories[0].parent == scratch
    assert not list(scratch.iterdir())
    assert_models_close(model, dr.PCA(3).fit(path))


@allow_dominant_samples
def test_transpose_through_scratch_files(rng, small_blocks, monkeypatch):
    from dimred_dask.decomposition import planner

    monkeypatch.setattr(planner, "_CACHE_FRACTION", 0)
    X = make_low_rank_matrix(rng, 30, 3000, density=0.2)
    model = dr.PCA(3, method="tsqr").fit(sp.csr_array(X))
    assert "transposed first" in model.report_["reason"]
    assert_models_close(model, dr.PCA(3).fit(X))


@pytest.mark.parametrize(
    ("membership", "mount", "name"),
    [
        ("0::/job/step", "", "memory.max"),
        ("3:cpu:/x\n5:memory:/job/step", "memory", "memory.limit_in_bytes"),
    ],
)
def test_parent_cgroup_limit_is_read(tmp_path, membership, mount, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    step_group = tmp_path / "sys/fs/cgroup" / mount / "job/step"
    step_group.mkdir(parents=True)
    (step_group / name).write_text("max\n")
    (step_group.parent / name).write_text("4000\n")
    assert list(read_cgroup_limits(tmp_path)) == [4000]


@pytest.mark.parametrize("required_bytes", [10**6, 150 * 10**6, 151 * 10**6, 10**10])
def test_required_budget_provides_requested_bytes(required_bytes):
    total_bytes = MemoryBudget(0).compute_required_total(required_bytes)
    assert MemoryBudget(total_bytes).available_bytes == required_bytes


def test_progress_bar_is_shown_only_in_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "_INITIAL_DELAY_SECONDS", 0)
    for stream, expects_bar in (Terminal(), True), (io.StringIO(), False):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setenv("TERM", "xterm")
        with progress.Progress().open_bar("a pass", 2) as advance:
            advance(1)
            advance(1)
        assert ("100%" in stream.getvalue()) == expects_bar


@pytest.mark.exhaustive
def test_cache_spills_when_solver_needs_more_memory(rng):
    X = make_matrix_with_spectrum(rng, 5000, 1400, np.geomspace(1, 1e-9, 4))
    report = dr.PCA(4, memory="560MB", workers=1).fit(da.from_array(X, (250, -1))).report_
    stages = [stage["name"] for stage in report["stages"]]
    assert stages[stages.index("QR") - 1] == stages[0] == "caching"
    assert report["passes"] == 1
