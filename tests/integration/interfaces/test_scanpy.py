"""Compatibility of `dr.pca` with `scanpy.pp.pca` and scanpy's downstream tools."""

import anndata
import matplotlib
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from helpers.common import compute_scanpy_pca, make_anndata, simulate_counts, write_adata

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture
def log_adata(rng):
    adata = make_anndata(sp.csr_matrix(np.log1p(simulate_counts(rng, 200, 120))))
    adata.var["highly_variable"] = np.arange(120) % 3 > 0
    adata.var["other"] = np.arange(120) < 40
    adata.layers["root"] = adata.X.sqrt()
    return adata


def assert_same_pca(actual, expected, key_added=None):
    obsm_key = key_added or "X_pca"
    varm_key = key_added or "PCs"
    uns_key = key_added or "pca"
    for actual_matrix, expected_matrix in [
        (actual.obsm[obsm_key], expected.obsm[obsm_key]),
        (actual.varm[varm_key], expected.varm[varm_key]),
    ]:
        atol = 2e-3 * np.abs(expected_matrix).max()
        assert_allclose(actual_matrix, expected_matrix, rtol=1e-4, atol=atol)
    for name in "variance", "variance_ratio":
        assert_allclose(actual.uns[uns_key][name], expected.uns[uns_key][name], rtol=1e-4)
    assert actual.obsm[obsm_key].dtype == expected.obsm[obsm_key].dtype


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask_var": None},
        {"mask_var": "other"},
        {"mask_var": np.arange(120) > 90},
        {"layer": "root"},
        {"zero_center": False},
        {"dtype": "float64", "random_state": 3},
        {"key_added": "custom"},
    ],
    ids=lambda options: " ".join(options),
)
def test_arguments_match_scanpy(log_adata, options):
    expected = log_adata.copy()
    if options.get("mask_var", "") is None:  # Some scanpy versions treat None as the default.
        del expected.var["highly_variable"]
    sc.pp.pca(expected, 5, svd_solver="arpack", **options)
    if "zero_center" in options:  # Only without centering, scanpy uses ddof=0.
        expected.uns["pca"]["variance"] *= 200 / 199
    assert dr.pca(log_adata, 5, svd_solver="arpack", **options) is None
    assert_same_pca(log_adata, expected, options.get("key_added"))


@pytest.mark.parametrize("storage", ["backed", "lazy", "dense", "view"])
@pytest.mark.filterwarnings("ignore:.*of view:anndata.ImplicitModificationWarning")
def test_backed_lazy_dense_and_view_inputs_match_scanpy(log_adata, tmp_path, storage):
    if storage == "backed":
        adata = anndata.read_h5ad(write_adata(log_adata, tmp_path / "x.h5ad"), backed="r")
    elif storage == "lazy":
        adata = anndata.experimental.read_lazy(write_adata(log_adata, tmp_path / "x.zarr"))
    elif storage == "view":
        adata = log_adata.copy()[:, :]
    else:
        adata = log_adata.copy()
        adata.X = adata.X.toarray()
    sc.pp.pca(log_adata, 5)
    dr.pca(adata, 5)
    assert isinstance(adata.obsm["X_pca"], np.ndarray)
    assert_same_pca(adata, log_adata)


def test_scanpy_tools_accept_the_output(log_adata, tmp_path):
    matplotlib.use("agg")
    dr.pca(log_adata)
    assert log_adata.obsm["X_pca"].shape == (200, 50)
    sc.pp.neighbors(log_adata, n_pcs=10, method="gauss")  # UMAP takes a minute to compile.
    assert log_adata.obsp["connectivities"].nnz
    axes = sc.pl.pca(log_adata, color="batch", annotate_var_explained=True, show=False)
    assert_allclose(
        np.sort(axes.collections[0].get_offsets()[:, 0]), np.sort(log_adata.obsm["X_pca"][:, 0])
    )
    sc.pl.pca_loadings(log_adata, show=False)
    sc.pl.pca_variance_ratio(log_adata, show=False)
    assert_same_pca(anndata.read_h5ad(write_adata(log_adata, tmp_path / "x.h5ad")), log_adata)


def test_recipe_matches_scanpy_and_does_not_modify_the_counts(rng):
    values = simulate_counts(rng, 300, 2500)
    adata = make_anndata(sp.csr_matrix(values))
    adata.var["highly_variable"] = np.arange(2500) < 10
    dr.pca(adata, 4, recipe="scanpy")
    expected = compute_scanpy_pca(adata, 4)
    assert_array_equal(adata.X.toarray(), values)
    assert adata.var.highly_variable.sum() == 10
    assert_same_pca(adata[:, adata.var.pca_features], expected)
    assert not adata.varm["PCs"][~adata.var.pca_features].any()


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_mask_distinguishes_genes_with_duplicate_names(log_adata):
    expected = log_adata.copy()
    sc.pp.pca(expected, 3)
    log_adata.var_names = ["same"] * 120
    assert_same_pca(dr.pca(log_adata, 3, copy=True), expected)
    assert "X_pca" not in log_adata.obsm


def test_array_and_obsm_inputs_match_scanpy(log_adata):
    values = log_adata.obsm["embedding"] = log_adata.X[:, :9].toarray()
    actual = dr.pca(values, return_info=True)
    expected = sc.pp.pca(values, return_info=True)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_allclose(actual_array, expected_array, atol=1e-4)
    dr.pca(log_adata, obsm="embedding")
    assert_allclose(log_adata.uns["pca"]["components"], expected[1].T, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_var": "othr"}, "Did you mean 'other'"),
        ({"mask_var": [1, 2]}, "boolean mask of length 120"),
        ({"layer": "roots"}, "Did you mean 'root'"),
        ({"n_comps": 81}, "at most 80"),
        ({"tool": 1}, "Did you mean 'tol'"),
    ],
)
def test_invalid_argument_leaves_the_anndata_unchanged(log_adata, options, message):
    with pytest.raises(dr.InputError, match=message):
        dr.pca(log_adata, **options)
    assert not log_adata.obsm


def test_all_feature_types_are_used_as_in_scanpy(rng):
    adata = anndata.AnnData(rng.random((60, 8)))
    adata.var["feature_types"] = ["Gene Expression"] * 5 + ["Antibody Capture"] * 3
    expected = sc.pp.pca(adata, 3, copy=True)
    dr.pca(adata, 3)
    assert_allclose(adata.uns["pca"]["variance"], expected.uns["pca"]["variance"], 1e-5)
