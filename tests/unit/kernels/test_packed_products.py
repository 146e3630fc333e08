"""Lookup-table products of packed calls, against NumPy on the decoded calls."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dimred_dask.blocks import ROWS, PackedGenotypeBlock
from dimred_dask.kernels import packed, packed_products, simd


@pytest.mark.parametrize("missing_fraction", [0, 0.01, 0.6, 1])
@pytest.mark.parametrize("shape", [(3, 5), (64, 1024), (131, 2501), (8203, 9)])
def test_products_match_decoded_calls(rng, shape, missing_fraction):
    """The last two shapes end with an incomplete stripe, tile or row slice."""
    allele_counts = rng.integers(3, size=shape, dtype=np.int8)
    allele_counts[rng.random(shape) < missing_fraction] = -1
    encoded = PackedGenotypeBlock.from_allele_counts(allele_counts, ROWS).encoded
    right, left = (
        simd.ensure_aligned(rng.standard_normal((row_count, 48)), np.dtype(float))
        for row_count in shape[::-1]
    )

    fill_values = rng.uniform(0, 2, shape[0])
    imputed = np.where(allele_counts < 0, fill_values[:, None], allele_counts)
    product = packed_products.matmat(encoded, fill_values, right)
    assert_allclose(product, imputed @ right, rtol=0, atol=1e-11)

    code_values = rng.standard_normal((shape[0], 4))
    decoded = np.take_along_axis(code_values, packed.encode_allele_counts(allele_counts), 1)
    product = packed_products.rmatmat(encoded, code_values, left)
    assert_allclose(product[: shape[1]], decoded.T @ left, rtol=0, atol=1e-11)
    sums = packed_products.sum_columns(encoded, code_values)
    assert_allclose(sums[: shape[1]], decoded.sum(0), rtol=0, atol=1e-11)
