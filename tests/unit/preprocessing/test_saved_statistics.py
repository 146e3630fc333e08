"""The statistics of a converted store save a pass, and are ignored once the store is edited."""

import shutil

import anndata
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.results import anndata_writer
from helpers.common import simulate_counts

NORMALIZATION = [{"normalize_total": {"target_sum": 500}}, "log1p"]
SCANPY_RECIPE = [*NORMALIZATION, {"variable_features": {"n_top": 20}}]


@pytest.fixture
def store(tmp_path, rng, invoke_cli, monkeypatch):
    monkeypatch.setattr(anndata_writer, "_CHUNK_ENTRIES", 500)
    counts = simulate_counts(rng, 90, 60)
    adata = anndata.AnnData(sp.csr_array(counts, dtype=np.float64))
    adata.var_names = ["MT-CO1", *(f"gene{index}" for index in range(59))]
    adata.write_h5ad(tmp_path / "x.h5ad")
    assert invoke_cli("convert", "x.h5ad", "-o", "x.zarr").returncode == 0
    return tmp_path / "x.zarr"


def fit_and_compare(store, recipe):
    """Compare a fit of `store` with one of the values that anndata reads, and count its passes."""
    adata = anndata.read_zarr(store)
    model, expected = dr.PCA(3, recipe=recipe), dr.PCA(3, recipe=recipe).fit(adata)
    model.fit(store)
    assert_array_equal(model.feature_names_, expected.feature_names_)
    assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-9)
    assert_allclose(model.components_, expected.components_, atol=1e-8)

    dataset = model.to_xarray()
    counts = adata.X.toarray()
    assert_array_equal(dataset.total_counts, counts.sum(1))
    assert_array_equal(dataset.feature_count, np.count_nonzero(counts, axis=1))
    mitochondrial_counts = counts[:, adata.var_names.str.startswith("MT-")].sum(1)
    assert_allclose(dataset.mito_fraction, mitochondrial_counts / counts.sum(1))
    return model.report_["passes"]


@pytest.mark.parametrize(
    "recipe", [NORMALIZATION, SCANPY_RECIPE, "lsi", ["normalize_total", "scale"]]
)
def test_a_copy_of_a_converted_store_is_read_once(store, tmp_path, recipe):
    copy = shutil.copytree(store, tmp_path / "copy.zarr", copy_function=shutil.copyfile)
    assert fit_and_compare(copy, recipe) == 1


def change_value(group):
    group["X/data"][777] += 9


def swap_values(group):
    values = group["X/data"][:]
    indices = [int(values.argmin()), int(values.argmax())]
    group["X/data"].oindex[indices] = values[indices[::-1]]


def change_indices(group):
    group["X/indices"][:] = 59 - group["X/indices"][:]


def rename_gene(group):
    group["var/_index"][5] = "MT-ND1"


def change_statistics(group):
    group["X/dimred_statistics/moments"][2] = 1


def delete_statistics_chunk(group):
    (group.store.root / "X/dimred_statistics/metrics/c/0/0").unlink()


def corrupt_statistics_chunk(group):
    chunk_file = group.store.root / "X/dimred_statistics/moments/c/0/0"
    chunk_file.write_bytes(bytes(8) + chunk_file.read_bytes()[8:])


@pytest.mark.parametrize(
    "edit",
    [
        change_value,
        swap_values,
        change_indices,
        rename_gene,
        change_statistics,
        delete_statistics_chunk,
        corrupt_statistics_chunk,
    ],
)
def test_statistics_of_an_edited_store_are_ignored(store, edit):
    edit(zarr.open_group(store, mode="r+"))
    assert fit_and_compare(store, SCANPY_RECIPE) == 2


def test_statistics_are_not_used_after_a_filter(store):
    recipe = [{"filter_features": {"min_samples": 30}}, *SCANPY_RECIPE]
    expected = dr.PCA(3, recipe=recipe).fit(anndata.read_zarr(store))
    model = dr.PCA(3, recipe=recipe).fit(store)
    assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-9)


def test_a_converted_store_can_be_overwritten(store, invoke_cli):
    assert invoke_cli("convert", "x.h5ad", "-o", store, "--overwrite").returncode == 0
