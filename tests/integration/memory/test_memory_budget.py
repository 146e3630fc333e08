"""Peak memory stays within the budget on inputs and outputs that are larger than the budget."""

import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose

from helpers.common import write_raw_sparse_store
from helpers.memory import measure_peak_memory, requires_linux

BUDGET_BYTES = 550_000_000

pytestmark = [pytest.mark.long, requires_linux]


def assert_within_budget(*arguments):
    assert measure_peak_memory(BUDGET_BYTES, *arguments) < BUDGET_BYTES


def test_scores_larger_than_budget(rng, tmp_path):
    tile = rng.integers(9, size=(20_000, 40), dtype=np.uint8)
    array = zarr.create_array(
        tmp_path / "x.zarr", shape=(2_400_000, 40), chunks=tile.shape, dtype="u1"
    )
    for start in range(0, array.shape[0], len(tile)):
        array[start : start + len(tile)] = tile
    assert_within_budget("pca", tmp_path / "x.zarr", "-o", tmp_path / "out.zarr")
    scores = zarr.open_array(tmp_path / "out.zarr/scores")
    assert scores.nbytes > BUDGET_BYTES
    assert_allclose(scores[-len(tile) :], scores[: len(tile)], atol=1e-9)


@pytest.mark.parametrize("encoding", ["csr", "csc"])
def test_sparse_counts_larger_than_budget(rng, tmp_path, encoding):
    tile = sp.csr_array(rng.poisson(rng.lognormal(-1.5, 1, 6000), (500, 6000)).astype("f4"))
    X = sp.vstack([tile] * 100, format="csr").asformat(encoding)
    assert X.data.nbytes + X.indices.nbytes > BUDGET_BYTES
    path = write_raw_sparse_store(
        tmp_path / "x.zarr", X.shape, X.indptr, X.indices, X.data, 500_000, encoding
    )
    assert_within_budget("pca", path, "--recipe", "scanpy", "-k", 10, "-o", tmp_path / "out.zarr")


@pytest.mark.parametrize(
    ("method", "column_count"), [("tsqr", 100), ("{name: block, tile_size: 300}", 600)]
)
def test_qr_input_larger_than_budget(rng, tmp_path, method, column_count):
    tile = rng.standard_normal((1_000_000 // column_count, column_count))
    min_tile_bytes = 7_990_000
    tile_count = int(1.5 * BUDGET_BYTES) // min_tile_bytes + 1
    array = zarr.create_array(
        tmp_path / "x.zarr",
        shape=(tile_count * len(tile), column_count),
        chunks=tile.shape,
        dtype="f8",
    )
    array[: len(tile)] = tile
    # Hard links repeat the first chunk without using disk space.
    for tile_index in range(1, tile_count):
        (tmp_path / f"x.zarr/c/{tile_index}").mkdir()
        (tmp_path / f"x.zarr/c/{tile_index}/0").hardlink_to(tmp_path / "x.zarr/c/0/0")
    assert array.nbytes > 1.5 * BUDGET_BYTES
    (tmp_path / "job.yaml").write_text(
        f"task: qr\ninput: x.zarr\nmethod: {method}\noutput: out.zarr"
    )
    assert_within_budget("run", tmp_path / "job.yaml")
    result = zarr.open_group(tmp_path / "out.zarr")
    R = result["R"][:]
    assert_allclose(R.T @ R / tile_count, tile.T @ tile, atol=1e-8)
    assert_allclose(result["Q"][-len(tile) :] @ R, tile, atol=1e-11)
