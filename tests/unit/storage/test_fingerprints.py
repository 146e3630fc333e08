"""The fingerprint of an input changes if and only if its stored data can have changed."""

import os
import pickle
import shutil
import subprocess
import sys

import anndata
import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import zarr

import dimred_dask as dr
from dimred_dask.examples import WRITERS
from helpers.common import allow_raw_counts

VALUES = np.random.default_rng(0).poisson(2.0, (12, 12)).astype(np.float32)


def replace_with_identical_copy(file):
    """Replace `file` with a new inode that has the same content and modification time."""
    copy = file.with_name("copy")
    shutil.copy2(file, copy)
    copy.replace(file)


@pytest.fixture
def adata():
    return anndata.AnnData(scipy.sparse.csr_matrix(VALUES), layers={"counts": VALUES})


@pytest.fixture
def input_directory(tmp_path, adata):
    adata.write_zarr(tmp_path / "a.zarr")
    adata.write_h5ad(tmp_path / "a.h5ad")
    np.save(tmp_path / "a.npy", VALUES)
    WRITERS["genotypes"](tmp_path / "a.bed", 20, 30)
    scipy.io.mmwrite(tmp_path / "matrix.mtx", scipy.sparse.coo_matrix(VALUES), symmetry="general")
    for name in "barcodes", "features":
        (tmp_path / f"{name}.tsv").write_text("".join(f"{name}{i}\n" for i in range(12)))
    return tmp_path


@pytest.mark.parametrize(
    ("input_names", "changed_name"),
    [
        (["a.npy"], "a.npy"),
        (["a.bed"], "a.bim"),
        (["a.bed"], "a.fam"),
        (["."], "barcodes.tsv"),
        (["a.zarr"], "a.zarr/X/data"),
        (["a.zarr"], "a.zarr/obs"),
        (["a.zarr", "a.h5ad"], "a.h5ad"),
    ],
)
def test_fingerprint_covers_every_file_of_an_input(input_directory, input_names, changed_name):
    data = dr.open([input_directory / name for name in input_names])
    unpickled = pickle.loads(pickle.dumps(data.fingerprinter))
    before = data.fingerprinter()
    assert (
        before
        == unpickled()
        == dr.open([input_directory / name for name in input_names]).fingerprinter()
    )
    file = max(
        filter(
            os.path.isfile,
            [input_directory / changed_name, *(input_directory / changed_name).rglob("*")],
        )
    )
    replace_with_identical_copy(file)
    after = data.fingerprinter()
    assert before != after == unpickled()
    file.unlink()
    assert data.fingerprinter() not in (before, after, None)


def test_fingerprint_covers_layer_sample_axis_and_sample_sheet(input_directory):
    sheet = input_directory / "sheet.csv"
    sheet.write_text("id,batch\n0,a\n1,b\n")
    option_sets = {}, {"layer": "counts"}, {"samples": "columns"}, {"sample_sheet": sheet}
    inputs = [
        dr.open(input_directory / name, **options)
        for name in ("a.zarr", "a.h5ad")
        for options in option_sets
    ]
    fingerprints = {data.fingerprinter() for data in inputs}
    assert len(fingerprints) == len(inputs)
    replace_with_identical_copy(sheet)
    assert len(fingerprints - {data.fingerprinter() for data in inputs}) == 2


def test_fingerprint_ignores_unread_arrays_of_a_store(input_directory):
    data = dr.open(input_directory / "a.zarr")
    before = data.fingerprinter()
    zarr.save_array(input_directory / "a.zarr/obsm/X_pca", VALUES)
    assert data.fingerprinter() == before


def test_loaded_table_and_its_modified_file_have_different_fingerprints(tmp_path):
    file = tmp_path / "a.csv"
    pd.DataFrame(VALUES).add_prefix("g").to_csv(file, index=False)
    stale_input = dr.open(file, samples="rows")
    pd.DataFrame(VALUES + 1).add_prefix("g").to_csv(file, index=False)
    assert stale_input.fingerprinter() != dr.open(file, samples="rows").fingerprinter()


def test_fingerprint_is_independent_of_process_and_working_directory(input_directory):
    code = "import dimred_dask as dr; print(dr.open('a.zarr').fingerprinter())"
    stdout = subprocess.check_output([sys.executable, "-c", code], cwd=input_directory, text=True)
    assert stdout.strip() == dr.open(input_directory / "a.zarr").fingerprinter()


@allow_raw_counts
def test_append_does_not_change_fingerprint_of_open_stream(tmp_path):
    stream = dr.Stream.init(tmp_path / "stream", VALUES, n_components=2)
    data = dr.open(stream.path)
    before = data.fingerprinter()
    stream.append(VALUES**2)
    assert data.fingerprinter() == before != dr.open(stream.path).fingerprinter()


def test_only_file_backed_objects_have_a_fingerprint(input_directory, adata):
    for data in VALUES, adata, dask.array.from_array(VALUES), zarr.array(VALUES):
        assert dr.open(data).fingerprinter() is None
    group = zarr.open(input_directory / "a.zarr", mode="r")
    backed = anndata.read_h5ad(input_directory / "a.h5ad", "r")
    fingerprints = {
        dr.open(data).fingerprinter() for data in (group, group["layers/counts"], backed)
    }
    assert len(fingerprints - {None}) == 3
    assert dr.open(backed).fingerprinter() in fingerprints
    backed.obs["batch"] = "a"
    assert dr.open(backed).fingerprinter() not in fingerprints
