"""TSQR and block QR: accuracy of the factors, and the task graph of the tiled algorithm."""

from collections import defaultdict

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from dask.callbacks import Callback
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from helpers.common import make_low_rank_matrix, make_matrix_with_spectrum, override_block_size

ENCODINGS = [np.asarray, sp.csr_array, sp.csc_array, lambda X: da.from_array(X, (7, 9))]


def assert_valid_qr(A, Q, R):
    Q = np.asarray(Q)
    R = np.asarray(R)
    rank = min(A.shape)
    assert (Q.shape, R.shape) == ((len(A), rank), (rank, A.shape[1]))
    assert np.linalg.norm(Q.T @ Q - np.eye(rank), 2) < 1e-12
    assert np.linalg.norm(Q @ R - A) <= 1e-12 * np.linalg.norm(A)
    assert_array_equal(R, np.triu(R))
    assert (R.diagonal() >= 0).all()


@pytest.mark.exhaustive
@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    shape=st.tuples(st.integers(1, 120), st.integers(1, 40)),
    method=st.sampled_from(["tsqr", "block"]),
    tile_size=st.sampled_from([None, 5, 8, 16, 200]),
    encode=st.sampled_from(ENCODINGS),
    density=st.sampled_from([0, 0.1, 1]),
    workers=st.sampled_from([1, 2, 7]),
    block_values=st.sampled_from([20, 10**6]),
)
def test_any_shape_tiling_and_rank(
    seed, shape, method, tile_size, encode, density, workers, block_values
):
    rng = np.random.default_rng(seed)
    A = rng.standard_normal(shape) * (rng.random(shape) < density)
    options = {"method": method, "tile_size": tile_size, "workers": workers}
    with override_block_size(block_values):
        factors = dr.qr(encode(A), mode="factors", **options)
        r_only = dr.qr(encode(A), mode="r", **options)
    Q = np.asarray(factors.apply_q())
    q_operand = rng.random((min(shape), 11))
    qt_operand = rng.random((len(A), 11))
    assert_valid_qr(A, Q, factors.R)
    assert_allclose(factors.apply_q(q_operand), Q @ q_operand, atol=1e-12)
    assert_allclose(factors.apply_qt(qt_operand), Q.T @ qt_operand, atol=1e-12)
    assert r_only.shape == factors.R.shape
    assert_allclose(r_only.T @ r_only, A.T @ A, atol=1e-10)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["tsqr", "block"])
@pytest.mark.parametrize("shape", [(5000, 200), (301, 300), (201, 500)])
def test_condition_number_1e12(rng, tmp_path, method, shape):
    A = make_matrix_with_spectrum(rng, *shape, np.geomspace(1, 1e-12, min(shape[0] - 1, shape[1])))
    # A chunk has fewer rows than the matrix has columns.
    zarr.create_array(tmp_path / "a.zarr", data=A, chunks=(90, 70))
    Q, R = dr.qr(tmp_path / "a.zarr", method, tile_size=64, workers=4)
    assert isinstance(Q, da.Array)
    assert_valid_qr(A, Q, R)


@pytest.mark.parametrize("method", ["tsqr", "block"])
def test_r_matches_numpy_up_to_signs(rng, small_blocks, method):
    A = make_low_rank_matrix(rng)
    expected = np.linalg.qr(A, "r")
    expected *= np.sign(expected.diagonal())[:, None]
    for R in dr.qr(A, method, "r"), dr.qr(A, method)[1]:
        assert_allclose(R, expected, atol=1e-10)


@pytest.mark.long
def test_r_factor_larger_than_budget(rng, tmp_path):
    A = rng.standard_normal((1500, 1500))
    array = zarr.create_array(tmp_path / "a.zarr", data=A, chunks=(50, 500))
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    Q, R = dr.qr(array, "block", memory="30MB", tile_size=100, scratch=scratch)
    assert isinstance(R, da.Array)
    assert_valid_qr(A, Q, R)


def test_least_squares_from_factors(rng):
    A = make_low_rank_matrix(rng)
    b = rng.random(300)
    factors = dr.qr(A, "block", "factors")
    assert_allclose(np.linalg.solve(factors.R, factors.apply_qt(b)), np.linalg.lstsq(A, b)[0])
    with pytest.raises(dr.InputError, match="must have 300 rows"):
        factors.apply_qt(b[1:])


def capture_task_graph(compute):
    """Call `compute` and return each task's dependencies, keyed by (phase, stage, row, column)."""
    graphs = []
    with Callback(start=graphs.append):
        compute()
    (graph,) = graphs

    def strip_token(key):
        return (key[0].split("-")[0], *key[1:]) if isinstance(key, tuple) else (key,)

    return {
        strip_token(key): {strip_token(dependency) for dependency in task.dependencies}
        for key, task in graph.items()
    }


def test_graph_has_four_phases_and_no_barriers(rng):
    graph = capture_task_graph(
        lambda: dr.qr(rng.random((47, 38)), "block", "r", tile_size=10, workers=2)
    )
    phases = defaultdict(dict)
    for (phase, *indices), dependencies in graph.items():
        phases[phase][tuple(indices)] = {
            dependency for dependency in dependencies if dependency[0] != "tile"
        }

    def get_previous_update(k, i, j):
        """Return the task of stage `k - 1` that last updated tile `(i, j)`, as a set."""
        return {("tail", k - 1, i, j)} if k else set()

    def get_rows_below(k):
        return range(k + 1, 5)

    def get_columns_after(k):
        return range(k + 1, 4)

    stages = range(4)
    assert phases["diagonal"] == {(k, k, k): get_previous_update(k, k, k) for k in stages}
    assert phases["row"] == {
        (k, k, j): {("diagonal", k, k, k)} | get_previous_update(k, k, j)
        for k in stages
        for j in get_columns_after(k)
    }
    assert phases["column"] == {
        (k, i, k): {("diagonal" if i == k + 1 else "column", k, i - 1, k)}
        | get_previous_update(k, i, k)
        for k in stages
        for i in get_rows_below(k)
    }
    assert phases["tail"] == {
        (k, i, j): {("column", k, i, k), ("row" if i == k + 1 else "tail", k, i - 1, j)}
        | get_previous_update(k, i, j)
        for k in stages
        for i in get_rows_below(k)
        for j in get_columns_after(k)
    }
    for step, dependencies in dr.BlockQRSchedule(5, 4).needs().items():
        assert phases[step.phase][step.stage, step.row, step.column] == {
            dependency[:2] + dependency[3:] for dependency in dependencies
        }


def test_tree_reduction_shortens_critical_path():
    flat_length, tree_length = (
        max(dr.BlockQRSchedule(64, 1, domains).times().values()) for domains in (1, 16)
    )
    assert (flat_length, tree_length) == (64, 4 + 4)


def test_schedule_text_and_figure():
    schedule = dr.BlockQRSchedule(3, 2)
    assert "tail(0: 1,1)         after column(0: 1,0), row(0: 0,1)" in str(schedule)
    assert [len(grid.patches) for grid in schedule.draw().axes] == [6, 2]
