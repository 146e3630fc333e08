"""Tests of kallisto's output, as version 0.52 wrote it for four samples of simulated reads."""

import shutil
from pathlib import Path

import h5py
import pandas as pd
import pytest

import dimred_dask as dr
from helpers.tables import assert_matches_frame

SAMPLES = ["ctl1", "ctl2", "trt1", "trt2"]
TEXT_PRECISION = 1e-5  # abundance.tsv has six significant digits.


@pytest.fixture(autouse=True)
def kallisto_output(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "data" / "kallisto_0.52.zip", tmp_path)


def read_column(directory, title):
    paths = {name: directory / name / "kallisto" / "abundance.tsv" for name in SAMPLES}
    return pd.DataFrame(
        {name: pd.read_csv(path, sep="\t", index_col=0)[title] for name, path in paths.items()}
    )


@pytest.mark.parametrize(
    "member", ["", "kallisto", "kallisto/abundance.h5", "kallisto/abundance.tsv"]
)
@pytest.mark.parametrize("layer", [None, "tpm"])
def test_output_matches_zarr(tmp_path, member, layer):
    data = dr.open([tmp_path / name / member for name in SAMPLES], layer=layer)
    assert_matches_frame(
        data, read_column(tmp_path, layer or "est_counts"), tmp_path, TEXT_PRECISION
    )


@pytest.mark.parametrize("file_name", ["abundance.h5", "abundance.tsv"])
def test_samples_are_named_after_distinguishing_directory(tmp_path, file_name):
    expected = read_column(tmp_path, "est_counts")
    directories = [
        (tmp_path / name / "kallisto").rename(tmp_path / name / "v2") for name in SAMPLES
    ]
    sheet = pd.DataFrame({"sample": SAMPLES, "group": list("aabb")})
    data = dr.open([directory / file_name for directory in directories], sample_sheet=sheet)
    assert_matches_frame(data, expected, tmp_path, TEXT_PRECISION)
    assert data.samples.annotations["group"].tolist() == list("aabb")


def test_single_file_is_named_after_its_sample_directory(tmp_path):
    assert dr.open(tmp_path / "trt1/kallisto/abundance.h5").sample_names.tolist() == ["trt1"]


def test_inconsistent_lengths_are_rejected(tmp_path):
    path = tmp_path / "ctl1/kallisto/abundance.h5"
    with h5py.File(path, "r+") as file:
        del file["est_counts"]
        file["est_counts"] = [1.0, 2.0]
    with pytest.raises(dr.InputError, match="abundance.h5 is corrupt: .* vectors of one length"):
        dr.open(path)
