"""Batches of small symmetric systems, compared with LAPACK."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dimred_dask.kernels.small_systems import solve_and_invert
from dimred_dask.kernels.triangles import (
    create_congruence_map,
    pack_outer_products,
    unpack_triangles,
)


@pytest.mark.parametrize(("system_count", "size"), [(1, 1), (31, 2), (70, 11)])
def test_solutions_and_inverses_match_lapack(rng, system_count, size):
    triangles = sum(map(pack_outer_products, rng.standard_normal((5, system_count, size))))
    ridge = rng.uniform(0.1, 1, size)
    right_hand_sides = rng.standard_normal((system_count, size))
    solutions, inverses = np.empty_like(right_hand_sides), np.empty_like(triangles)
    solve_and_invert(triangles, ridge, right_hand_sides, solutions, inverses)
    expected = np.linalg.inv(unpack_triangles(triangles) + np.diag(ridge))
    assert_allclose(unpack_triangles(inverses), expected, atol=1e-12)
    assert_allclose(solutions, np.matvec(expected, right_hand_sides), atol=1e-12)


def test_congruence_map_transforms_outer_products(rng):
    vectors, matrix = rng.standard_normal((4, 5)), rng.standard_normal((3, 5))
    transformed = pack_outer_products(vectors) @ create_congruence_map(matrix)
    assert_allclose(transformed, pack_outer_products(vectors @ matrix.T), atol=1e-12)
