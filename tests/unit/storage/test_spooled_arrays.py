"""Tests of parsed values that stay in memory until they exceed a limit."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dimred_dask.storage import spooled_arrays

VALUES = np.arange(60.0).reshape(20, 3)


@pytest.fixture(autouse=True)
def resident_limit(monkeypatch):
    monkeypatch.setattr(spooled_arrays, "_resident_bytes_by_id", {})
    monkeypatch.setattr(spooled_arrays, "MAX_RESIDENT_BYTES", VALUES.nbytes * 3 // 2)


def spool_values(scratch):
    array = spooled_arrays.SpooledArray("x", scratch, np.float64)
    buffer = np.empty((5, 3))
    for rows in np.split(VALUES, 4):
        buffer[:] = rows
        array.append(buffer)
    return array.to_stored_array()


def test_limit_applies_to_all_live_arrays(tmp_path):
    resident = spool_values(tmp_path)
    assert not list(tmp_path.iterdir())
    spilled = spool_values(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    assert_array_equal(resident[:], VALUES)
    assert_array_equal(spilled[:], VALUES)
    assert resident.in_memory == spilled.in_memory

    del resident, spilled
    assert_array_equal(spool_values(tmp_path / "absent")[:], VALUES)


def test_region_is_copied_to_the_buffer(tmp_path):
    region = slice(4, 9), slice(1, 3)
    array = pickle.loads(pickle.dumps(spool_values(tmp_path).restrict_to_region(region)))
    buffer = np.empty((5, 2))
    with array.open_reader() as read:
        assert read(region, buffer) is buffer
    assert_array_equal(buffer, VALUES[region])
