"""A large input is cached for a single reuse only if it is compressed."""

import numpy as np
import pytest
import zarr

import dimred_dask as dr
from dimred_dask import api
from dimred_dask.decomposition import planner
from helpers.common import make_anndata


def write_zarr(path, values, is_compressed):
    zarr.create_array(path / "x.zarr", data=values, compressors="auto" if is_compressed else None)
    return path / "x.zarr"


def write_h5ad(path, values, is_compressed):
    make_anndata(values).write_h5ad(path / "x.h5ad", compression="gzip" if is_compressed else None)
    return path / "x.h5ad"


@pytest.mark.parametrize("write", [write_zarr, write_h5ad])
@pytest.mark.parametrize(("is_compressed", "expected_pass_count"), [(True, 1), (False, 2)])
def test_compressed_input_is_read_once(
    rng, tmp_path, monkeypatch, write, is_compressed, expected_pass_count
):
    monkeypatch.setattr(planner, "MAX_SINGLE_USE_CACHE_BYTES", 1000)
    values = rng.standard_normal((300, 20))
    options = api.DecompositionOptions.parse({"n_components": 3})
    result = api.fit(dr.open(write(tmp_path, values, is_compressed)), options, tmp_path / "o.zarr")
    assert result.report["passes"] == expected_pass_count
    expected = np.linalg.eigvalsh(np.cov(values.T))[:-4:-1]
    np.testing.assert_allclose(result.model.explained_variance, expected)
