"""Streams of release 0.1.0 stay usable with rows that `append` now refuses."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dimred_dask as dr
from helpers.common import compute_reference_pca


@pytest.fixture
def expected(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format_v1_streams.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    with np.load("expected.npz") as archive:
        return dict(archive)


def test_unseen_level_stays_in_the_running_model_until_a_refit(expected):
    stream = dr.Stream("run")
    with pytest.warns(dr.DimredWarning, match=r"3 level\(s\) of 'run'"):
        stream.snapshot("frozen.zarr", frozen=True)
    frozen = dr.load("frozen.zarr")
    assert_allclose(frozen.scores_, expected["run_frozen"], atol=1e-9)
    assert "stream refit" in frozen.report_["warnings"][0]
    stream.refit()
    levels = np.repeat(list("abacddee"), 10)
    residuals = expected["X"].copy()
    for level in set(levels):
        residuals[levels == level] -= residuals[levels == level].mean(axis=0)
    assert_allclose(
        stream.snapshot(frozen=True).scores_, compute_reference_pca(residuals, 3).scores_, atol=1e-8
    )


def test_rollback_rebuilds_a_version_with_an_unseen_level(expected):
    stream = dr.Stream("run")
    with pytest.warns(dr.DimredWarning, match=r"1 level\(s\) of 'run'"):
        stream.rollback(to=2)
    assert_allclose(stream.model(frozen=True).components_, expected["run_version_2"], atol=1e-9)


def test_rollback_keeps_a_covariate_that_was_fitted_as_numeric(expected):
    stream = dr.Stream("plate")
    stream.rollback(to=2)
    assert_allclose(stream.model(frozen=True).components_, expected["plate_version_2"], atol=1e-9)


def test_ambiguous_chromosomes_follow_the_running_model(expected, invoke_cli):
    stream = dr.Stream("sheep")
    for command in stream.snapshot, stream.refit:
        with pytest.warns(dr.DimredWarning, match=r"excluded: none\).*--autosomes"):
            command()
    assert_allclose(stream.snapshot().scores_, expected["sheep_snapshot"], atol=1e-4)
    assert invoke_cli("stream", "init", "new", "sheep", "--autosomes", 26, "-k", 2).returncode == 0
    assert dr.Stream("new").status()["fitted_shape"] == [40, 130]
