"""Each pass has at least one task per worker, and there is little serial work between passes."""

import threading

import numpy as np
import pytest
import zarr

import dimred_dask as dr
from dimred_dask.execution import ExecutionConfig, Executor, PartitionSet
from dimred_dask.parser_threads import parse_in_threads
from dimred_dask.readers import matrix_market
from dimred_dask.reductions import CollectReduction
from dimred_dask.storage.fingerprints import ChangeDetector
from helpers.common import (
    allow_approximation,
    make_low_rank_matrix,
    override_block_size,
)


@pytest.fixture
def task_counts(monkeypatch):
    """Return a list that receives the number of reading tasks of each pass."""
    counts = []
    run_graph = Executor.run_graph

    def record_pass(self, name, graph, output_keys, progress_keys, *arguments):
        counts.append(len(progress_keys))
        return run_graph(self, name, graph, output_keys, progress_keys, *arguments)

    monkeypatch.setattr(Executor, "run_graph", record_pass)
    return counts


@pytest.mark.parametrize("chunks", [(1001, 4), (1001, 40), (501, 8)])
def test_tall_chunks_are_split_among_workers(rng, tmp_path, small_blocks, task_counts, chunks):
    X = make_low_rank_matrix(rng, 1001, 40)
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=chunks)
    model = dr.PCA(3, workers=16).fit(tmp_path / "x.zarr")
    assert set(task_counts) == {16}
    expected = np.linalg.eigvalsh(np.cov(X.T))[:-4:-1]
    np.testing.assert_allclose(model.explained_variance_, expected, rtol=1e-10)


@allow_approximation
def test_single_pass_and_new_stream_have_tasks_for_64_workers(
    rng, tmp_path, monkeypatch, task_counts
):
    X = make_low_rank_matrix(rng, 1280, 10)
    with override_block_size(100):
        dr.PCA(2, method="single_pass", workers=2).fit(X)
        # With so few rows, more tasks would make the sketch less accurate.
        assert task_counts[0] == 4
        task_counts.clear()
        monkeypatch.setattr("dimred_dask.matrix.inputs._MIN_FIXED_TASK_ROWS", 10)
        dr.PCA(2, method="single_pass", workers=2).fit(X)
        assert task_counts[0] == 64
        monkeypatch.setattr("dimred_dask.matrix.inputs._MIN_FIXED_TASK_ROWS", 1000)
        task_counts.clear()
        dr.Stream.init(tmp_path / "stream", X, n_components=2, workers=16)
    assert min(task_counts) >= 16


def test_idle_thread_takes_over_partitions_with_large_state():
    """The first partition blocks until the other thread has read over half of the partitions."""
    read_indices = []
    is_released = threading.Event()

    def read_partition(index):
        if index == 0:
            return is_released.wait(30)
        read_indices.append(index)
        if len(read_indices) > 8:
            is_released.set()
        return index

    class LargeStateReduction(CollectReduction):
        state_bytes = 10**7

    partitions = PartitionSet([[index] for index in range(16)], True)
    with Executor.start(ExecutionConfig(workers=2, memory="4GB")) as executor:
        results = executor.reduce_partitions(
            "read", partitions, LargeStateReduction(read_partition)
        )
    assert results == [True, *range(1, 16)]


def test_iterations_do_not_list_the_input_files(rng, tmp_path, monkeypatch):
    checks = []
    monkeypatch.setattr(ChangeDetector, "check_unchanged", lambda _: checks.append(None))
    monkeypatch.setattr(
        "dimred_dask.decomposition.planner._should_cache_transformed", lambda *_: False
    )
    zarr.create_array(tmp_path / "x.zarr", data=rng.standard_normal((300, 200)), chunks=(50, 200))
    model = dr.PCA(3, method="krylov").fit(tmp_path / "x.zarr")
    assert model.report_["passes"] > 5
    assert 1 <= len(checks) <= 2


@pytest.mark.parametrize(
    ("workers", "memory", "expected_count"), [(1, "8GB", 1), (6, "8GB", 6), (6, "650MB", 3)]
)
def test_parsers_use_the_threads_that_workers_and_memory_allow(workers, memory, expected_count):
    barrier = threading.Barrier(expected_count, timeout=30)

    def parse(index):
        barrier.wait()
        return index, threading.get_ident()

    with ExecutionConfig(workers=workers, memory=memory).limit_parser_threads():
        indices, thread_ids = zip(*parse_in_threads(parse, range(12)), strict=True)
    assert indices == tuple(range(12))
    assert len(set(thread_ids)) == expected_count


@pytest.mark.parametrize("workers", [1, 4])
def test_matrix_market_error_counts_entries_of_earlier_batches(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(matrix_market, "_BATCH_BYTES", 100)
    lines = [f"{row} 1 0.5\n\n" for row in range(1, 301)]
    lines[249] = lines[280] = "250 1 0,5\n"
    path = tmp_path / "x.mtx"
    path.write_text("%%MatrixMarket matrix coordinate real general\n300 2 300\n" + "".join(lines))
    with pytest.raises(dr.InputError, match=r"x.mtx, entry 250 \('250 1 0,5'\): expected 3"):
        dr.PCA(1, workers=workers).fit(dr.open(path, samples="rows"))
