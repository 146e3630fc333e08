"""Products of tall matrices on slices of rows, compared with NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dimred_dask.execution import ExecutionConfig, Executor
from dimred_dask.solvers import tall_products
from dimred_dask.solvers.tall_products import TallProducts


@pytest.fixture
def products(monkeypatch):
    monkeypatch.setattr(tall_products, "_MIN_PARALLEL_MULTIPLICATIONS", 0)
    with Executor.start(ExecutionConfig(workers=3)) as executor:
        yield TallProducts(executor.map_on_client)


@pytest.mark.parametrize("row_count", [20, 2048, 2049, 9000])
def test_products_match_numpy(rng, products, row_count):
    basis = np.asfortranarray(np.linalg.qr(rng.standard_normal((row_count, 7))).Q)
    block = rng.standard_normal((row_count, 3))
    coefficients = rng.standard_normal((7, 4))
    expected_product = basis @ coefficients
    expected_overlaps = basis.T @ block
    expected_residual = block - basis @ expected_overlaps

    assert_allclose(products.project_out(basis, block), expected_overlaps, atol=1e-13)
    assert_allclose(block, expected_residual, atol=1e-13)
    norms = products.compute_product_norms(basis, coefficients)
    assert_allclose(norms, np.linalg.norm(expected_product, axis=0))
    products.multiply(basis, coefficients, out=basis[:, :4])
    assert_allclose(basis[:, :4], expected_product, atol=1e-13)


def test_inner_products_do_not_depend_on_threads(rng, products):
    left, right = rng.standard_normal((2, 9000, 5))
    assert_array_equal(
        products.compute_inner_products(left, right),
        TallProducts().compute_inner_products(left, right),
    )
