"""The update of R by matrix products is as accurate as LAPACK's Householder QR."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dimred_dask.kernels import lapack, r_update
from helpers.common import make_matrix_with_spectrum

ROW_COUNT = 6000
COLUMN_COUNT = 70


def compute_r_factor(matrix):
    """Return R from tiles of 200 rows, and the number of tiles that were added by reflections."""
    r_factor = np.zeros((COLUMN_COUNT, COLUMN_COUNT), order="F")
    with mock.patch.object(lapack, "update_r_factor", wraps=lapack.update_r_factor) as reflect:
        r_update.add_rows(r_factor, np.split(matrix, ROW_COUNT // 200), ROW_COUNT)
    assert not np.tril(r_factor, -1).any()
    return r_factor, reflect.call_count


@pytest.mark.parametrize("condition_number", [1, 1e8, 1e14])
@pytest.mark.parametrize("magnitude", [1e-200, 1, 1e200])
def test_singular_values_have_an_error_of_a_few_ulps_of_the_largest(
    rng, condition_number, magnitude
):
    expected = np.geomspace(1, 1 / condition_number, COLUMN_COUNT)
    matrix = make_matrix_with_spectrum(rng, ROW_COUNT, COLUMN_COUNT, expected)
    r_factor, reflection_count = compute_r_factor(matrix * magnitude)
    assert reflection_count <= 3
    assert_allclose(np.linalg.svdvals(r_factor / magnitude), expected, rtol=1e-14, atol=1e-16)


@pytest.mark.parametrize(
    "kind", ["growing", "shrinking", "outlier", "nearly singular", "zero", "duplicate"]
)
def test_irregular_rows_and_columns_match_numpy(rng, kind):
    matrix = rng.standard_normal((ROW_COUNT, COLUMN_COUNT))
    if kind in ("growing", "shrinking"):
        matrix *= np.geomspace(1, 1e30 if kind == "growing" else 1e-30, ROW_COUNT)[:, None]
    elif kind == "outlier":
        matrix[3050] *= 1e9
    elif kind == "nearly singular":  # R is nearly singular until the last rows.
        matrix[:-50, 7] = matrix[:-50, 3] * (1 + 1e-15 * matrix[:-50, 7])
    else:
        matrix[:, 7] = 0 if kind == "zero" else matrix[:, 3]
    expected = np.linalg.svdvals(matrix)
    actual = np.linalg.svdvals(compute_r_factor(matrix)[0])
    assert_allclose(actual, expected, rtol=1e-14, atol=1e-15 * expected[0])
