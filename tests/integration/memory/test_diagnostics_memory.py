"""Peak memory of a fit with weights and the loadings of all features."""

import pytest
import xarray as xr

from dimred_dask.examples import write_counts
from helpers.memory import measure_peak_memory, requires_linux

BUDGET_BYTES = 500_000_000


@pytest.mark.long
@requires_linux
def test_weights_and_all_loadings_stay_within_the_budget(tmp_path):
    write_counts(tmp_path / "counts.zarr", 30_000, 20_000)
    options = "--recipe", "scanpy", "--balance-by", "kind", "--all-loadings", "-k", "auto"
    output = tmp_path / "result.zarr"
    arguments = "pca", tmp_path / "counts.zarr", *options, "-o", output
    assert measure_peak_memory(BUDGET_BYTES, *arguments) <= BUDGET_BYTES
    assert xr.open_zarr(output)["all_loadings"].shape[1] == 20_000
