"""Both genotype encodings, in both orientations, compared with NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dimred_dask.blocks import COLUMNS, ROWS, Affine, DosageBlock, PackedGenotypeBlock
from helpers.genotypes import impute_missing_calls, simulate_genotypes

AXIS_LENGTHS = st.sampled_from([1, 3, 16, 64, 65, 130, 257, 301])


@pytest.mark.parametrize("encoding", [PackedGenotypeBlock, DosageBlock])
@settings(max_examples=40)
@given(
    AXIS_LENGTHS,
    AXIS_LENGTHS,
    st.booleans(),
    st.sampled_from([1, 16, 40]),
    st.sampled_from(["f4", "f8"]),
)
def test_operations_match_mean_imputed_array(
    encoding, sample_count, variant_count, is_transposed, operand_width, dtype
):
    rng = np.random.default_rng(sample_count * variant_count)
    calls = simulate_genotypes(rng, sample_count, variant_count, missing_rate=0.1)
    block = encoding.from_allele_counts(np.nan_to_num(calls.T, nan=-1), ROWS)
    values = impute_missing_calls(calls).T
    is_missing = np.isnan(calls.T)
    variant_axis = ROWS
    center, scale = rng.random((2, variant_count))
    standardized = (values - center[:, None]) * scale[:, None]
    if is_transposed:
        block = block.transpose()
        values = values.T
        is_missing = is_missing.T
        standardized = standardized.T
        variant_axis = COLUMNS
    assert_allclose(block.to_dense(), values)
    assert_allclose(
        block.compute_moments(variant_axis).sum_squared_deviations,
        values.var(1 - variant_axis) * sample_count,
        atol=1e-9,
    )

    affine = Affine(variant_axis, center, scale)
    tolerance = 1e-3 if dtype == "f4" else 1e-10
    left, right = (
        rng.standard_normal((length, operand_width)).astype(dtype) for length in block.shape
    )
    assert_allclose(block.matmat(affine, right), standardized @ right, atol=tolerance)
    assert_allclose(block.rmatmat(affine, left), standardized.T @ left, atol=tolerance)
    tiles = [tile.copy() for _, tile in block.iter_tiles(affine, np.dtype(dtype), 7)]
    assert_allclose(np.vstack(tiles), standardized, atol=tolerance)

    allele_counts = np.where(is_missing, -1, values)
    for operation_axis, operand in (ROWS, right), (COLUMNS, left):
        indicator = is_missing if operation_axis == ROWS else is_missing.T
        assert_allclose(
            block.matmat_observed(operation_axis, operand), ~indicator @ operand, atol=tolerance
        )
        assert_allclose(block.count_missing(operation_axis).missing_fraction, indicator.mean(1))
        assert_allclose(
            block.compute_totals(operation_axis).sum,
            np.maximum(allele_counts, 0).sum(1 - operation_axis),
        )
        mask = rng.random(block.shape[operation_axis]) < 0.6
        mask[0] = True
        assert_array_equal(
            block.take(operation_axis, mask).to_allele_counts(),
            allele_counts.compress(mask, operation_axis),
        )
        concatenated = encoding.concatenate([block, block], operation_axis)
        assert_array_equal(
            concatenated.to_allele_counts(),
            np.concatenate([allele_counts, allele_counts], operation_axis),
        )
    swap_mask = rng.random(variant_count) < 0.5
    swapped = np.where(
        np.expand_dims(swap_mask, 1 - variant_axis) & ~is_missing, 2 - allele_counts, allele_counts
    )
    assert_array_equal(block.swap_alleles(swap_mask).to_allele_counts(), swapped)
    assert_allclose(
        block.swap_alleles(swap_mask).compute_totals(ROWS).sum, np.maximum(swapped, 0).sum(1)
    )
