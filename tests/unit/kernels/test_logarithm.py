"""The float32 log1p kernel is as accurate as rounding the float64 result."""

import numpy as np
from numpy.testing import assert_array_equal

from dimred_dask.kernels.logarithm import log1p


def test_error_is_half_a_unit_in_the_last_place():
    magnitudes = np.arange(0, 0x7F800000, 4099, np.uint32).view(np.float32)  # Every exponent.
    near_minus_one = np.arange(1, 1000, dtype=np.float32) * np.float32(2**-24) - 1
    largest = [np.finfo(np.float32).max]
    values = np.concatenate([magnitudes, -magnitudes[magnitudes < 1], near_minus_one, largest])
    expected = np.log1p(values.astype(np.float64))
    actual = log1p(values)
    assert actual.dtype == np.float32
    assert (np.abs(actual - expected) <= 0.502 * np.spacing(np.abs(actual)).astype(float)).all()


def test_zero_infinity_and_shape_are_preserved():
    values = np.array([[0, 1], [np.inf, 3]], np.float32).T
    assert_array_equal(log1p(values), np.log1p(values.astype(float)).astype(np.float32))
