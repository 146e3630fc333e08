"""The planner's choice of method, its memory estimates and its predicted pass count."""

import re

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import zarr

import dimred_dask as dr
from dimred_dask import api
from dimred_dask.decomposition import planner
from helpers.common import (
    allow_dominant_samples,
    allow_raw_counts,
    allow_warning,
    make_anndata,
    make_low_rank_matrix,
    simulate_counts,
    write_adata,
)


@pytest.fixture(autouse=True)
def accept_unwritten_arrays(monkeypatch):
    """Allow large arrays with no stored chunks. Planning reads only their metadata."""
    monkeypatch.setattr("dimred_dask.storage.declared_sizes.MAX_UNBACKED_VALUES", 10**12)


def format_plan(data, **options):
    return str(api.describe_plan(dr.open(data), api.DecompositionOptions.parse(options)))


def create_empty_array(shape, chunks):
    return zarr.create_array({}, shape=shape, chunks=chunks, dtype="f4")


@pytest.mark.parametrize(
    ("shape", "chunks", "expected"),
    [
        ((10**6, 1000), (10**4, 1000), "gram, .*1,000 features"),
        ((500, 10**6), (500, 10**4), "gram, .*500 samples"),
        ((10**7, 200), (10**7, 1), "gram, .*transposed first"),
        ((10**5, 30_000), (300, 30_000), "krylov, .*Gram matrix would need"),
        ((20_000, 7000), (1000, 7000), "krylov, .*faster than"),
    ],
)
@allow_warning("has no stored data for")
def test_method_is_selected_by_shape(shape, chunks, expected):
    options = {"n_components": 10, "compute": {"memory": "4GB"}}
    assert re.search(
        f"Method: +{expected}", format_plan(create_empty_array(shape, chunks), **options)
    )


@pytest.mark.parametrize(
    ("shape", "chunks", "method"),
    [((10**5, 20_000), (100, 20_000), "gram"), ((10**6, 500), (10**6, 500), "auto")],
)
@allow_warning("has no stored data for")
def test_budget_error_suggests_sufficient_budget(shape, chunks, method):
    data = create_empty_array(shape, chunks)
    memory = "1GB"
    with pytest.raises(dr.BudgetError, match="need a memory budget of") as error_info:
        format_plan(data, method=method, compute={"memory": memory})
    memory = re.search(r"budget of (\S+),", str(error_info.value))[1]
    assert "Method" in format_plan(data, method=method, compute={"memory": memory})


@allow_warning("has no stored data for")
def test_concurrency_is_reduced_under_small_budget():
    data = create_empty_array((10**6, 3000), (2000, 3000))
    text = format_plan(data, n_components=1000, compute={"memory": "1GB", "workers": 32})
    assert 1 <= int(re.search(r"with (\d+) task", text)[1]) < 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("encode", [np.asarray, sp.csr_matrix, sp.csc_matrix])
@pytest.mark.parametrize("method", ["gram", "tsqr"])
@pytest.mark.parametrize("recipe", ["none", "standardize", "scanpy"])
@pytest.mark.parametrize("shape", [(300, 60), (60, 2500)])
@pytest.mark.parametrize("allow_cache", [False, True])
@allow_raw_counts
@allow_dominant_samples
def test_plan_predicts_pass_count(
    rng, tmp_path, monkeypatch, encode, method, recipe, shape, allow_cache
):
    if not allow_cache:
        monkeypatch.setattr(planner, "MAX_SINGLE_USE_CACHE_BYTES", 0)
    data = dr.open(
        write_adata(make_anndata(encode(simulate_counts(rng, *shape))), tmp_path / "x.h5ad")
    )
    options = api.DecompositionOptions.parse(
        {"recipe": recipe, "method": method, "n_components": 3}
    )
    predicted_passes = int(re.match(r"\d+", api.describe_plan(data, options)["Passes"])[0])
    assert api.fit(data, options, tmp_path / "out.zarr").report["passes"] == predicted_passes


@pytest.mark.parametrize("recipe", ["none", "standardize", "scanpy"])
@allow_raw_counts
def test_reported_pass_count_matches_block_reads(rng, tmp_path, monkeypatch, recipe):
    monkeypatch.setattr(planner, "MAX_SINGLE_USE_CACHE_BYTES", 0)
    reads = []
    X = np.rint(np.abs(make_low_rank_matrix(rng, 200, 4100)))
    X = X if recipe == "scanpy" else X[:, :50]

    def record_read(block):
        reads.append(block.shape)
        return block

    dask_array = da.from_array(X, (50, -1)).map_blocks(record_read, meta=X[:0])
    options = api.DecompositionOptions.parse({"recipe": recipe, "n_components": 3})
    result = api.fit(dr.open(dask_array), options, tmp_path / "out.zarr")
    assert len(reads) / 4 == result.report["passes"] == 2


@allow_dominant_samples
def test_variance_fraction_exceeding_budget_raises(rng):
    X = sp.random_array((300, 100_000), density=0.002, format="csr", rng=rng)
    assert dr.PCA(0.1, memory="260MB").fit(X).n_components_ < 50
    with pytest.raises(dr.BudgetError, match=r"2\d\d components"):
        dr.PCA(0.9, memory="260MB").fit(X)
