"""Tests of concatenated inputs: shared features, repeated names and memory use."""

import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_array_equal

import dimred_dask as dr
from dimred_dask.readers import stacked_labels
from dimred_dask.readers.concatenation import concatenate_inputs
from dimred_dask.readers.feature_alignment import create_reference_labels, match_features
from dimred_dask.storage import labels
from dimred_dask.storage.labels import STRING_DTYPE
from helpers.common import assert_models_close, compute_reference_pca


def open_frame(values, sample_names, feature_names, file_name="x"):
    frame = pd.DataFrame(values, sample_names, feature_names)
    return replace(dr.open(frame), paths=(Path(file_name),))


def test_feature_labels_are_released_during_concatenation(rng):
    genes = np.array([f"g{index}" for index in range(40)])
    values = rng.standard_normal((12, 3, 40))
    label_references = []

    def open_files():
        for file_index, file_values in enumerate(values):
            assert sum(label() is not None for label in label_references) <= 3
            columns = rng.permutation(np.delete(np.arange(40), file_index))
            sample_names = [f"s{file_index}_{row}" for row in range(3)]
            data = open_frame(
                file_values[:, columns], sample_names, genes[columns], str(file_index)
            )
            label_references.append(weakref.ref(data.features))
            yield data

    concatenated = concatenate_inputs(open_files(), None)
    with pytest.warns(dr.DimredWarning, match="12 features, such as g0, .* 28 are"):
        model = dr.PCA(3).fit(concatenated)
    columns = [int(name[1:]) for name in model.feature_names_]
    assert sorted(columns) == list(range(12, 40))
    assert_models_close(model, compute_reference_pca(values.reshape(36, 40)[:, columns], 3))


@pytest.mark.parametrize("kept_fraction", [None, 0.3, 0])
def test_sample_name_repeated_in_later_file_gets_a_suffix(rng, monkeypatch, kept_fraction):
    monkeypatch.setattr(stacked_labels, "_MIN_BATCH_LENGTH", 8)
    monkeypatch.setattr(labels, "_BATCH_LENGTH", 11)
    files = {
        f"file{index}": [f"c{number}" for number in rng.integers(60, size=size)]
        for index, size in enumerate([13, 1, 40, 25, 7])
    }
    expected = []
    earlier_names = set()
    for file_name, names in files.items():
        expected += [f"{name}@{file_name}" if name in earlier_names else name for name in names]
        earlier_names.update(names)
    matrices = (open_frame(1.0, names, ["g"], file_name) for file_name, names in files.items())
    samples = concatenate_inputs(matrices, None).samples
    if kept_fraction is not None:
        mask = rng.random(len(expected)) < kept_fraction
        samples = samples.with_mask(mask)
        expected = np.array(expected)[mask].tolist()
    assert samples.read_names().tolist() == expected


@pytest.mark.parametrize("last_name", ["c99", "c98", "c0"])
def test_only_repeated_name_is_found_among_distinct_names(monkeypatch, last_name):
    monkeypatch.setattr(stacked_labels, "_MIN_BATCH_LENGTH", 8)
    monkeypatch.setattr(labels, "_BATCH_LENGTH", 11)
    names = [*(f"c{number}" for number in range(99)), last_name]
    matrices = [open_frame(1.0, names[:30], ["g"], "a"), open_frame(1.0, names[30:], ["g"], "b")]
    expected = [*names[:-1], "c0@b" if last_name == "c0" else last_name]
    assert concatenate_inputs(matrices, None).samples.read_names().tolist() == expected


@pytest.mark.parametrize(
    ("reference_names", "data_names", "expected"),
    [
        ("a b a c", "a b c", [-1, 1, 3]),
        ("a b a-1 c", "a b c", [-1, 1, 3]),  # The previous case, after `make_unique`.
        ("a a a b", "a a b", [-1, -1, 3]),
        ("a b c", "a b a c", [-1, 1, -1, 2]),
        ("a b a c", "a b a c", [0, 1, 2, 3]),
        ("a b a c", "a a c", [0, 2, 3]),
        ("a b a-1 c", "c a-1 a", [3, 2, 0]),
        ("a b a-5", "a b", [0, 1]),
    ],
)
def test_repeated_feature_name_matches_only_if_unambiguous(reference_names, data_names, expected):
    names = np.array(reference_names.split(), STRING_DTYPE)
    data = open_frame(1.0, ["sample"], data_names.split())
    assert_array_equal(
        match_features(create_reference_labels(len(names), names), data, "the model"), expected
    )


def test_transform_treats_ambiguous_feature_names_as_absent(rng):
    X = rng.standard_normal((30, 6))
    model = dr.PCA(2).fit(pd.DataFrame(X, columns=list("abcdea")))
    with pytest.warns(dr.DimredWarning, match="lacks 2 of the 6 features"):
        scores = model.transform(pd.DataFrame(X[:, 1:], columns=list("bcdea")))
    expected = (X - X.mean(0))[:, 1:5] @ model.components_[:, 1:5].T
    np.testing.assert_allclose(scores, expected, atol=1e-12)


def test_missing_chunk_of_concatenated_input_is_reported(rng, tmp_path):
    paths = [tmp_path / "first.zarr", tmp_path / "second.zarr"]
    for path in paths:
        zarr.create_array(path, data=rng.standard_normal((20, 4)), chunks=(5, 4))
    (paths[1] / "c/2/0").unlink()
    with pytest.warns(dr.DimredWarning, match="no stored data for 1 of its chunks"):
        dr.PCA(2).fit(paths)
