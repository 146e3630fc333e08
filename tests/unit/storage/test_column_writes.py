"""Columns that are read and written as bytes, compared with what h5py and Zarr read."""

import json
from dataclasses import replace
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_array_equal
from zarr.errors import ZarrUserWarning

import dimred_dask as dr
from dimred_dask.readers import stacked_labels
from dimred_dask.readers.concatenation import concatenate_inputs
from dimred_dask.storage import labels, result_group
from dimred_dask.storage.compressed_text import CompressedText
from dimred_dask.storage.labels import STRING_DTYPE, CategoryColumn, Labels, PlainColumn
from dimred_dask.storage.result_group import GroupWriter
from dimred_dask.storage.stored_nodes import wrap_node

# The long string needs two bytes for its length.
NAMES = ["", "é", "x" * 5000, *(f"cell{index}" for index in range(400)), "日本", ""]


@pytest.fixture(autouse=True)
def use_short_chunks(monkeypatch):
    monkeypatch.setattr(result_group, "_VECTOR_CHUNK_LENGTH", 50)
    monkeypatch.setattr(labels, "_BATCH_LENGTH", 37)
    monkeypatch.setattr(stacked_labels, "_MAX_PYTHON_HASH_COUNT", 0)


def decode_text(text):
    ranges = zip(text.starts, text.starts + text.lengths, strict=True)
    return [text.data[start:stop].decode() for start, stop in ranges]


def write_labels(path, samples):
    GroupWriter.create(path, []).write_labels("sample", samples)
    return zarr.open_group(path, mode="r")


@pytest.mark.parametrize("kept_fraction", [0, 0.05, 0.6, None])
@pytest.mark.parametrize("size", [3, len(NAMES)])
def test_columns_round_trip(tmp_path, rng, size, kept_fraction):
    names = np.array(NAMES[:size], STRING_DTYPE)
    codes = rng.integers(-1, 2, size, dtype=np.int8)
    columns = {
        "kind": CategoryColumn(codes, np.array(["β", "T"])),
        "compressed": CompressedText.from_strings(NAMES[:size]),
        "nullable": PlainColumn(CompressedText.from_strings(NAMES[:size]), codes == 0),
        "depth": rng.random(size).astype(">f4"),
        "is_doublet": codes > 0,
    }
    mask = None if kept_fraction is None else rng.random(size) < kept_fraction
    group = write_labels(tmp_path / "out.zarr", Labels(size, names, columns, mask))

    expected = columns | {
        "sample": names,
        "kind": np.array(["β", "T", ""], STRING_DTYPE)[codes],
        "compressed": names,
        "nullable": np.where(codes == 0, "", names),
    }
    for key, values in expected.items():
        assert_array_equal(group[key][:], values if mask is None else values[mask])
        assert group[key].nchunks_initialized == group[key].nchunks


def test_long_non_ascii_annotation_names_fit_in_a_file_name(tmp_path):
    annotations = {"日" * 100 + str(index): np.full(3, index) for index in range(2)}
    group = write_labels(tmp_path / "out.zarr", Labels(3, None, annotations))
    arrays = {array.attrs.get("long_name"): array for array in group.array_values()}
    for name, values in annotations.items():
        assert_array_equal(arrays[name][:], values)


@pytest.mark.parametrize("length", [None, 5000])
def test_hdf5_strings_are_read_as_bytes(tmp_path, length):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        encoded_names = [name.encode() for name in NAMES]
        file.create_dataset("names", data=encoded_names, dtype=h5py.string_dtype(length=length))
    with h5py.File(tmp_path / "x.h5") as file:
        array = wrap_node("names", file["names"])
    for rows in slice(0, None), slice(63, 200), slice(0, 0):
        assert decode_text(array.read_encoded(rows)) == NAMES[rows]


def test_hdf5_strings_that_are_not_utf8_raise(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["names"] = [b"cell"] * 99 + [b"cell\xff"]
    with h5py.File(tmp_path / "x.h5") as file:
        samples = Labels(100, PlainColumn(wrap_node("x.h5/names", file["names"])))
    with pytest.raises(dr.InputError, match=r"x\.h5/names cannot be read"):
        write_labels(tmp_path / "out.zarr", samples)


@pytest.mark.parametrize(
    "options", [{}, {"shards": (128,)}, {"compressors": None}, {"zarr_format": 2}]
)
def test_zarr_strings_are_read_from_the_chunk_files(tmp_path, options):
    node = zarr.create_array(tmp_path, shape=(len(NAMES),), dtype=str, chunks=(64,), **options)
    node[:] = np.array(NAMES, STRING_DTYPE)
    for rows in slice(0, None), slice(63, 200), slice(0, 1):
        assert decode_text(wrap_node("names", node).read_encoded(rows)) == NAMES[rows]


@pytest.mark.parametrize(("old", "new"), [(b"cell99", b""), (b"cell99", b"cell\xff9")])
def test_corrupt_zarr_strings_raise(tmp_path, old, new):
    node = zarr.create_array(tmp_path, data=np.array(NAMES, STRING_DTYPE), compressors=None)
    chunk_file = tmp_path / "c/0"
    chunk_file.write_bytes(chunk_file.read_bytes().replace(old, new))
    with pytest.raises(dr.InputError, match="names cannot be read"):
        wrap_node("names", node).read_encoded(slice(None))


@pytest.mark.parametrize("prefix", ["cell", "ACGTACGTACGT"])
@pytest.mark.parametrize("has_repeats", [False, True])
def test_names_of_concatenated_files_get_their_suffixes(tmp_path, prefix, has_repeats):
    names = [f"{prefix}{index}" for index in range(130)]
    members = {"a": names[:70], "b": names[60 if has_repeats else 70 :]}
    matrices = (
        replace(dr.open(pd.DataFrame(1.0, index, ["g"])), paths=(Path(name),))
        for name, index in members.items()
    )
    group = write_labels(tmp_path / "out.zarr", concatenate_inputs(matrices, None).samples)

    expected = members["a"] + members["b"]
    files = ["a"] * 70 + ["b"] * len(members["b"])
    if has_repeats:  # Barcodes all get a suffix, and other names only if they are repeated.
        for row in range(70, 80) if prefix == "cell" else range(len(expected)):
            expected[row] += f"@{files[row]}"
    assert group["sample"][:].tolist() == expected
    assert group["file"][:].tolist() == files


def test_fit_writes_labels_in_tasks_and_metadata_as_zarr_does(tmp_path, rng, invoke_cli):
    kinds = pd.Categorical(rng.choice(["B", "T"], 300))
    obs = pd.DataFrame({"Kind": kinds, "depth": rng.random(300)}, NAMES[1:301])
    anndata.AnnData(rng.standard_normal((300, 4)), obs).write_h5ad(tmp_path / "x.h5ad")
    output = tmp_path / "out.zarr"
    assert invoke_cli("pca", "x.h5ad", "-k", "2", "--workers", "2", "-o", output).returncode == 0

    group = zarr.open_group(output, mode="r")
    assert group["sample"][:].tolist() == obs.index.tolist()
    assert group["Kind"][:].tolist() == kinds.tolist()
    assert_array_equal(group["depth"][:], obs["depth"])
    metadata = json.loads((output / "zarr.json").read_text())
    with pytest.warns(ZarrUserWarning, match="Consolidated metadata"):
        zarr.consolidate_metadata(output)
    assert json.loads((output / "zarr.json").read_text()) == metadata


@pytest.mark.long
def test_workers_of_a_cluster_write_the_labels(tmp_path, rng, invoke_cli):
    names = {"a": NAMES[3:153], "b": NAMES[143:293]}
    for file_name, index in names.items():
        obs = pd.DataFrame({"kind": pd.Categorical([file_name * 2] * 150)}, index)
        anndata.AnnData(rng.standard_normal((150, 4)), obs).write_h5ad(f"{file_name}.h5ad")
    options = "-k", "2", "--scheduler", "local-cluster", "--workers", "2", "-o", "out.zarr"
    assert invoke_cli("pca", "a.h5ad", "b.h5ad", *options).returncode == 0

    group = zarr.open_group(tmp_path / "out.zarr", mode="r")
    repeated_names = [f"{name}@b" for name in names["b"][:10]]
    assert group["sample"][:].tolist() == names["a"] + repeated_names + names["b"][10:]
    assert group["kind"][:].tolist() == ["aa"] * 150 + ["bb"] * 150
