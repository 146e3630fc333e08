"""Peak memory stays within the budget on Parquet files whose only row group is larger than it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_allclose

from helpers.memory import measure_peak_memory, requires_linux

BUDGET_BYTES = 550_000_000
TILE_SHAPE = 1000, 500
TILE_COUNT = 140

pytestmark = [pytest.mark.long, requires_linux]


def create_wide_table(tile):
    return pa.table({f"gene{index}": column for index, column in enumerate(tile.T)})


def create_list_table(tile):
    rows, genes = np.nonzero(tile)
    offsets = np.searchsorted(rows, np.arange(len(tile) + 1))
    columns = {"genes": genes.copy(), "expressions": tile[rows, genes]}
    return pa.table({key: pa.LargeListArray.from_arrays(offsets, columns[key]) for key in columns})


@pytest.mark.parametrize("create_table", [create_wide_table, create_list_table])
def test_parquet_row_group_larger_than_budget(rng, tmp_path, create_table):
    tile = rng.poisson(rng.uniform(0.5, 1.1, TILE_SHAPE[1]), TILE_SHAPE).astype(np.float64)
    table = create_table(tile)
    assert TILE_COUNT * table.nbytes > BUDGET_BYTES
    path = tmp_path / "x.parquet"
    pq.write_table(pa.concat_tables([table] * TILE_COUNT), path)
    assert pq.read_metadata(path).num_row_groups == 1
    output = tmp_path / "out.zarr"
    assert measure_peak_memory(BUDGET_BYTES, "pca", path, "-k", 3, "-o", output) < BUDGET_BYTES
    expected = np.linalg.svd(tile - tile.mean(0), compute_uv=False)[:3] * np.sqrt(TILE_COUNT)
    assert_allclose(zarr.open_array(output / "singular_values")[:], expected, 1e-3)
