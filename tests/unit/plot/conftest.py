"""Fitted results that the plot and report tests share."""

import anndata
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import dimred_dask as dr
from helpers.genotypes import make_variant_table, simulate_genotypes, write_bed

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def adata():
    """240 cells with three cell types on the first two components and a batch effect on PC3."""
    rng = np.random.default_rng(0)
    cell_count = 240
    indices = np.arange(cell_count)
    cell_types = indices // 80
    batches = indices % 4
    values = rng.standard_normal((cell_count, 12))
    values[:, :2] += np.array([[14, 0], [-14, 0], [0, 14]])[cell_types]
    values[:, 2] += 6 * (batches == 1)
    names = [f"c{i}" for i in indices]
    obs = {
        "barcode": names,
        "batch": batches,
        "kind": pd.Categorical(np.array(["k10", "k2", "k1"])[cell_types]),
        "depth": np.where(indices % 10, values[:, 0] + rng.normal(0, 9, cell_count), np.nan),
        "site": np.where(indices % 7, rng.choice(["north", "south"], cell_count), None),
        "study": "one",
    }
    var = {"Gene Symbol": ["", *(f"GENE{i}" for i in range(1, 12))]}
    return anndata.AnnData(
        values, pd.DataFrame(obs, names), pd.DataFrame(var, [f"id{i}" for i in range(12)])
    )


@pytest.fixture(scope="session")
def model(adata):
    return dr.PCA(5).fit(adata)


@pytest.fixture(scope="session")
def result_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("plot") / "cells.zarr"
    model.save(path)
    return path


@pytest.fixture(scope="session")
def stream(adata, tmp_path_factory):
    stream = dr.Stream.init(tmp_path_factory.mktemp("plot") / "weeks", adata[:100], n_components=2)
    stream.append(adata[100:160], name="second")
    stream.append(adata[160:], name="third")
    return stream


@pytest.fixture(scope="session")
def genotype_model(tmp_path_factory):
    """A PCA of chromosomes 10, 2 and 1, stored in that order, with one LD block on chromosome 2."""
    calls = simulate_genotypes(np.random.default_rng(0), 80, 300, missing_rate=0, fst=0.001)
    calls[:, 130:170] = np.arange(80)[:, None] % 3
    variant_table = make_variant_table(300, chrom=np.repeat([10, 2, 1], 100))
    prefix = tmp_path_factory.mktemp("plot") / "cohort"
    write_bed(prefix, calls, variant_table)
    with pytest.warns(dr.DimredWarning, match="linkage"):
        return dr.PCA(2).fit(f"{prefix}.bed")
