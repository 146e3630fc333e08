"""The entries that `dr.pca` writes to an AnnData, and their use by `scanpy.tl.ingest`."""

from unittest import mock

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_equal

import dimred_dask as dr
from helpers.common import make_anndata, simulate_counts, write_adata

TOP_GENES = [{"variable_features": {"flavor": "variance", "n_top": 20}}]
MASK = np.arange(50) % 3 > 0
OPTIONS_BY_CASE = {
    "plain": {},
    "column": {"mask_var": "selected"},
    "array": {"mask_var": MASK},
    "series": {"mask_var": pd.Series(MASK)},
    "uncentered": {"zero_center": False},
    "selection": {"recipe": TOP_GENES},
    "recipe": {"recipe": [*TOP_GENES, {"regress_out": {"covariates": "batch"}}]},
    "scaled": {"recipe": "standardize"},
    "counts": {"recipe": "scanpy", "layer": "counts"},
    "layer": {"layer": "sqrt"},
    "whitened": {"whiten": True},
    "obsm": {"obsm": "embedding"},
}
INGEST_COMPATIBLE_CASES = "plain", "column", "array", "series", "uncentered", "selection"


@pytest.fixture
def adata(rng):
    values = sp.csr_matrix(simulate_counts(rng, 60, 50))
    adata = make_anndata(values.log1p(), layers={"counts": values, "sqrt": values.sqrt()})
    adata.var["selected"] = MASK
    adata.obsm["embedding"] = rng.standard_normal((60, 6))
    return adata


def get_output(adata):
    return [dict(adata.obsm), dict(adata.varm), dict(adata.uns), adata.var.to_dict("list")]


def ingest_pca(query, reference_adata):
    reference_adata.uns["neighbors"] = {}
    # Compiling the neighbor index takes a minute, and the PCA embedding does not use it.
    with mock.patch.object(sc.tl.Ingest, "_init_neighbors"):
        sc.tl.ingest(query, reference_adata, embedding_method="pca")
    return query.obsm["X_pca"]


@pytest.mark.parametrize("key_added", [None, "custom"])
def test_repeated_call_replaces_all_previous_output(adata, key_added):
    for options in OPTIONS_BY_CASE.values():
        expected = dr.pca(adata, 3, key_added=key_added, copy=True, **options)
        repeated = dr.pca(adata, 5, key_added=key_added, copy=True, **OPTIONS_BY_CASE["recipe"])
        dr.pca(repeated, 3, key_added=key_added, **options)
        assert_equal(get_output(repeated), get_output(expected))


def test_other_keys_and_a_reused_mask_are_kept(adata):
    dr.pca(adata, 3, recipe=TOP_GENES)
    dr.pca(adata, 2, key_added="custom")
    dr.pca(adata, 2, mask_var="pca_features")
    assert adata.var["pca_features"].sum() == 20
    assert set(adata.varm) == {"PCs", "custom"}
    dr.pca(adata, 4, key_added="X_pca")
    assert set(adata.varm) == set(adata.uns) == {"X_pca", "custom"}


def test_repeated_call_on_a_lazy_anndata(adata, tmp_path):
    lazy = anndata.experimental.read_lazy(write_adata(adata, tmp_path / "x.zarr"))
    dr.pca(lazy, 3, recipe=TOP_GENES)
    dr.pca(lazy, 3)
    assert list(lazy.var.columns) == ["selected"]


@pytest.mark.parametrize("case", OPTIONS_BY_CASE)
def test_ingest_reproduces_the_scores_or_raises(adata, case):
    query = adata[:10].copy()
    dr.pca(adata, 3, **OPTIONS_BY_CASE[case])
    if case in INGEST_COMPATIBLE_CASES:
        assert_allclose(ingest_pca(query, adata), adata.obsm["X_pca"][:10], atol=1e-4)
    else:
        with pytest.raises(ValueError, match="ingest cannot repeat.*transform"):
            ingest_pca(query, adata)


@pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])
def test_output_and_warnings_round_trip_through_a_file(adata, tmp_path, suffix):
    with pytest.warns(dr.DimredWarning, match="look like raw counts|of its variance on") as caught:
        dr.pca(adata, 3, layer="counts", key_added="warned")
    dr.pca(adata, 3, key_added="masked", **OPTIONS_BY_CASE["series"])
    dr.pca(adata, 3, **OPTIONS_BY_CASE["recipe"])
    read_anndata = anndata.read_h5ad if suffix == ".h5ad" else anndata.read_zarr
    stored = read_anndata(write_adata(adata, tmp_path / f"x{suffix}"))
    assert list(stored.uns["warned"]["warnings"]) == [str(warning.message) for warning in caught]
    assert list(stored.uns["pca"]["warnings"]) == []
    assert dict(stored.uns["pca"]["params"]["covariate_types"]) == {"batch": "categorical"}
    with pytest.raises(ValueError, match="ingest cannot repeat"):
        ingest_pca(adata[:10].copy(), stored)


def test_ingest_fails_on_an_export_of_a_recipe(adata, invoke_cli):
    dr.PCA(3, recipe="lsi").fit(dr.open(adata, layer="counts")).save("result.zarr")
    assert invoke_cli("export", "result.zarr", "--to", "h5ad", "-o", "export.h5ad").returncode == 0
    with pytest.raises(ValueError, match="ingest cannot repeat"):
        ingest_pca(adata[:10].copy(), anndata.read_h5ad("export.h5ad"))
