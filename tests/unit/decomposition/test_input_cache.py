"""Compressed counts that exceed the cache are still decoded only once."""

import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import dimred_dask as dr
from dimred_dask.decomposition import planner
from helpers.common import make_anndata, simulate_counts

MEMORY_BYTES = 10**10


@pytest.mark.usefixtures("float32_enabled", "small_blocks")
@pytest.mark.parametrize(("cached_fraction", "expected_passes"), [(0.3, 1), (0.05, 2)])
def test_gzipped_counts_are_cached_as_integers(
    tmp_path, rng, monkeypatch, cached_fraction, expected_passes
):
    counts = sp.csr_array(simulate_counts(rng, 200, 100))
    counts.data[-1] = 300  # The last block needs 16 bits, and the others 8.
    adata = make_anndata(counts)
    adata.write_h5ad(tmp_path / "x.h5ad", compression="gzip")
    model = dr.PCA(3, recipe={"name": "scanpy", "n_top_genes": 30}, memory=MEMORY_BYTES)
    expected_variances = model.fit(adata).explained_variance_

    # The cache of the input gets half of the cache limit, and an entry has 8 bytes.
    limit_bytes = 2 * cached_fraction * 8 * counts.nnz
    monkeypatch.setattr(planner, "_CACHE_FRACTION", limit_bytes / MEMORY_BYTES)
    model.fit(tmp_path / "x.h5ad")
    assert model.report_["passes"] == expected_passes
    assert_allclose(model.explained_variance_, expected_variances, rtol=1e-5)
