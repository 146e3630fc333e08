"""Labels of long axes: compressed storage, unique names and table lookups."""

import pickle

import numpy as np
import pandas as pd
import pytest
from anndata.utils import make_index_unique
from numpy.testing import assert_array_equal

from dimred_dask.readers.tables.row_lookup import IndexedColumn, match_rows
from dimred_dask.storage import labels
from dimred_dask.storage.compressed_text import CompressedText
from dimred_dask.storage.encoded_text import EncodedText
from dimred_dask.storage.labels import STRING_DTYPE, Labels, PlainColumn


@pytest.fixture
def short_batches(monkeypatch):
    monkeypatch.setattr(labels, "_BATCH_LENGTH", 7)
    monkeypatch.setattr(labels, "_MAX_UNCOMPRESSED_LENGTH", 10)


def test_compressed_text_slices_like_a_list():
    names = ["", "two\nlines", "naïve", *(f"cell{index}" for index in range(140_000))]
    column = pickle.loads(pickle.dumps(CompressedText.from_strings(names)))
    for rows in np.s_[:], np.s_[:0], np.s_[1:3], np.s_[65_530:131_080], np.s_[139_000 : 10**6]:
        assert column[rows].dtype == STRING_DTYPE
        assert column[rows].tolist() == names[rows]


@pytest.mark.parametrize(("last_name", "is_unique"), [("last", True), ("name3", False)])
def test_batches_of_any_length_are_compressed_and_checked(last_name, is_unique):
    names = [*(f"name{index}" for index in range(140_000)), last_name]
    batches = np.split(np.array(names, STRING_DTYPE), [0, 7, 65_536, 65_537])
    column = CompressedText.from_identifiers(map(EncodedText.from_strings, batches))
    assert column[:].tolist() == names
    assert column.is_known_unique == is_unique


def test_equal_compressed_columns_share_their_chunks():
    first, second = (CompressedText.from_strings(["a", "b"]) for _ in range(2))
    assert first.chunks[0] is second.chunks[0]


def test_unique_names_equal_those_of_anndata(rng, short_batches):
    names = rng.choice(["a", "a-1", "a-3", "b", "b-1-1", "b-1", "c"], 60).tolist()
    with pytest.warns(UserWarning, match="Suffix used"):
        expected = make_index_unique(pd.Index(names)).tolist()
    assert Labels(60, np.array(names, STRING_DTYPE)).make_unique().read_names().tolist() == expected


def test_long_text_is_loaded_compressed(short_batches):
    names = np.array([f"cell{index}" for index in range(40)], object)
    mask = np.isin(np.arange(40), [20, 39])
    loaded = Labels(40, PlainColumn(names, is_text=True), mask=mask).load()
    assert isinstance(loaded.identifiers, CompressedText)
    assert loaded.read_names().tolist() == ["cell20", "cell39"]


def test_table_rows_are_matched_across_batches(short_batches):
    names = np.array([f"Cell{index}" for index in range(20)], STRING_DTYPE)
    matches, no_matches = match_rows(names, 20, [{"cell19": 0, "cell6": 1}, {}], str.lower)
    expected = np.full(20, np.nan)
    expected[[19, 6]] = 1.5, 2.5
    assert_array_equal(
        Labels(20).read_column(IndexedColumn(np.array([1.5, 2.5, np.nan]), matches)), expected
    )
    assert (no_matches[:] == -1).all()
