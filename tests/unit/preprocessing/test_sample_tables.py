"""The lists of dropped samples and of related pairs, in Python and from the command line."""

import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from pandas.testing import assert_frame_equal

import dimred_dask as dr
from dimred_dask import api
from dimred_dask.pipeline import runner
from dimred_dask.pipeline.config import ProjectionJob, parse_job
from helpers.genotypes import simulate_genotypes, write_bed

FILTERS = {"remove": ["c0", "c1"], "min_genes": 10, "max_mito": 0.5}


@pytest.fixture
def cells(rng):
    counts = rng.poisson(2, (40, 30)).astype(np.float32)
    counts[[1, 5, 6], 3:] = 0  # Too few genes.
    counts[[6, 20], 0] = 500  # Too many mitochondrial counts.
    counts[[1, 5], :3] = 1
    names = ["MT-CO1", *(f"gene{index}" for index in range(29))]
    adata = anndata.AnnData(counts, var=pd.DataFrame(index=names))
    adata.obs_names = [f"c{index}" for index in range(40)]
    return adata


def export_table(result, to, output):
    api.export_result(result, to, output, overwrite=True)
    return pd.read_csv(output)


@pytest.mark.parametrize("name", ["none", "scanpy"])
@pytest.mark.parametrize("encode", [np.asarray, sp.csr_array, sp.csc_array])
def test_each_sample_is_attributed_to_the_first_filter_that_drops_it(cells, name, encode):
    cells.X = encode(cells.X)
    dropped = dr.PCA(2, recipe={"name": name, **FILTERS}).fit(cells).dropped_samples_
    assert dropped.to_numpy().tolist() == [
        ["c0", "select_samples", "listed in remove"],
        ["c1", "select_samples", "listed in remove"],
        ["c5", "filter_samples", "nonzero features below 10"],
        ["c6", "filter_samples", "nonzero features below 10"],
        ["c20", "filter_mito", "fraction of mitochondrial counts above 0.5"],
    ]


def test_dropped_samples_are_saved_exported_and_listed_for_projections(cells, tmp_path):
    model = dr.PCA(2, recipe={"name": "scanpy", **FILTERS}).fit(cells)
    result = tmp_path / "result.zarr"
    model.save(result)
    loaded = dr.load(result)
    assert "2 by filter_samples, 1 by filter_mito" in str(loaded.describe())
    assert_frame_equal(pickle.loads(pickle.dumps(loaded)).dropped_samples_, model.dropped_samples_)
    loaded.save(result, overwrite=True)
    assert_frame_equal(loaded.dropped_samples_, model.dropped_samples_)
    for _ in range(2):  # The second export replaces the first.
        exported = export_table(result, "dropped", tmp_path / "dropped.csv")
    assert_frame_equal(exported, model.dropped_samples_)
    with pytest.raises(dr.InputError, match="no kinship coefficients"):
        export_table(result, "kinship", tmp_path / "kinship.csv")

    cells.write_zarr(tmp_path / "cells.zarr")
    job = {"model": result, "input": tmp_path / "cells.zarr", "output": tmp_path / "new.zarr"}
    runner.run_projection(ProjectionJob.parse(job))
    projected = export_table(tmp_path / "new.zarr", "dropped", tmp_path / "dropped.csv")
    assert projected["sample"].tolist() == ["c1", "c5", "c6", "c20"]
    assert projected["step"].tolist() == ["filter_samples"] * 3 + ["filter_mito"]


def test_tables_are_empty_if_no_sample_is_dropped(rng):
    model = dr.PCA(2).fit(rng.normal(size=(10, 3)))
    assert model.dropped_samples_.columns.tolist() == ["sample", "step", "reason"]
    assert model.dropped_samples_.empty
    assert model.related_pairs_.empty


def test_cohort_lists_relatives_and_exported_model_names_no_sample(rng, tmp_path):
    calls = simulate_genotypes(rng, 40, 2000, missing_rate=0)
    calls[7] = calls[3]
    calls[[10, 11], :1000] = np.nan
    result = tmp_path / "result.zarr"
    job = {"input": write_bed(tmp_path / "cohort", calls), "output": result, "k": 2}
    job |= {"mind": 0.1, "king_cutoff": 0.2, "remove": ["s0", "s10"], "project_rest": True}
    runner.run_job(parse_job(job))
    dropped = export_table(result, "dropped", tmp_path / "dropped.csv")
    assert dict(zip(dropped["sample"], dropped["step"], strict=True)) == {
        "s0": "select_samples",
        "s7": "filter_relatives",
        "s10": "filter_missing_samples",  # This filter also prevents its projection.
        "s11": "filter_missing_samples",
    }
    pairs = export_table(result, "kinship", tmp_path / "kinship.csv")
    assert pairs.to_numpy().tolist() == [["s3", "s7", 0.5]]
    assert_frame_equal(dr.load(result).related_pairs_, pairs)

    api.export_result(result, "model", tmp_path / "model.zarr", overwrite=False)
    group = zarr.open_group(tmp_path / "model.zarr", mode="r")
    assert list(group.group_keys()) == ["model"]
    assert {"dropped_samples", "related_pairs", "sample_tables"}.isdisjoint(group.attrs)
    with pytest.raises(dr.InputError, match="does not record its dropped samples"):
        export_table(tmp_path / "model.zarr", "dropped", tmp_path / "dropped.csv")
