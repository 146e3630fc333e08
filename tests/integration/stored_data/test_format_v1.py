"""Stores written by release 0.1.0 (format version 1) must open completely in every release."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from helpers.common import compute_reference_pca

QUERY_BY_STORE = {
    "result.zarr": "cells_3.h5ad",
    "regression.zarr": "cells_3.h5ad",
    "genotypes.zarr": "cohort_3.bed",
    "projected.zarr": "cohort_3.bed",
    "partial_fit.zarr": "batches.npy",
    "partial_fit_sketch.zarr": "batches.npy",
    "stream": "cells_3.h5ad",
    "genotype_stream": "cohort_3.bed",
}


@pytest.fixture(autouse=True)
def extract_archive(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format_v1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def load_model(name):
    return dr.Stream(name).model(frozen=True) if name.endswith("stream") else dr.load(name)


@pytest.mark.parametrize("name", QUERY_BY_STORE)
def test_model_has_the_recorded_attributes_and_projection(name):
    model = load_model(name)
    query = QUERY_BY_STORE[name]
    with np.load("expected.npz") as archive:
        expected = {
            key.partition(":")[2]: archive[key] for key in archive if key.startswith(f"{name}:")
        }
    scores = model.transform(np.load(query)[2] if query.endswith(".npy") else query, correct=False)
    assert_allclose(np.asarray(scores), expected.pop("transform"), atol=1e-5)
    assert len(expected) >= 6
    for attribute, values in expected.items():
        assert_allclose(np.asarray(getattr(model, attribute)), values, atol=1e-9, err_msg=attribute)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", QUERY_BY_STORE)
def test_info_and_report_commands_open_the_store(invoke_cli, name):
    assert invoke_cli("info", name).returncode == 0
    assert invoke_cli("report", name, "-o", "report.html").returncode == 0


def test_result_keeps_its_labels_when_saved_again():
    dr.load("result.zarr").save("copy.zarr")
    dataset = dr.load("copy.zarr").to_xarray()
    assert dataset["sample"].values.tolist() == [f"cell{index}" for index in range(60)]
    assert dataset["batch"].values.tolist() == ["a", "b"] * 30
    assert_array_equal(dataset["plate"], np.arange(60) % 3 + 1)


def test_genotype_model_recognizes_its_fitted_samples():
    model = dr.load("genotypes.zarr")
    assert_allclose(np.asarray(model.transform("cohort_1.bed")), model.scores_, atol=1e-6)


@pytest.mark.parametrize("name", ["genotypes.zarr", "projected.zarr"])
def test_sample_fingerprints_are_not_copied(name):
    assert list(Path(name).glob("model/panel_*"))
    dr.load(name).save("copy.zarr")
    assert not list(Path("copy.zarr").glob("model/panel_*"))


@pytest.mark.parametrize("name", ["partial_fit.zarr", "partial_fit_sketch.zarr"])
def test_partial_fit_continues_from_the_stored_state(name):
    batches = np.load("batches.npy")
    model = dr.load(name).partial_fit(batches[2])
    expected = compute_reference_pca(np.concatenate(batches), 3)
    assert_allclose(model.explained_variance_, expected.explained_variance_, 1e-8)


@pytest.mark.parametrize(
    ("name", "sample_counts"), [("stream", (150, 60)), ("genotype_stream", (80, 45))]
)
def test_stream_verifies_appends_and_rolls_back(name, sample_counts):
    stream = dr.Stream(name)
    stream.verify()
    assert stream.append(QUERY_BY_STORE[name]).samples == sample_counts[0]
    assert stream.snapshot().scores_.shape[0] == sample_counts[0]
    assert stream.rollback(to=1).samples == sample_counts[1]
    stream.verify()
