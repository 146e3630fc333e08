"""Every operation of dense and sparse blocks, compared with NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dimred_dask.blocks import COLUMNS, FLOAT64, ROWS, Affine, DenseBlock, SparseBlock
from dimred_dask.kernels.dense import symmetrize


def make_unsorted_sparse_block(values, rng):
    """Return a sparse block of `values` with each row's entries in random order."""
    csr = sp.csr_array(values)
    order = np.lexsort((rng.random(csr.nnz), csr.tocoo().row))
    return SparseBlock(values.shape, csr.indptr, csr.indices[order], csr.data[order])


@st.composite
def draw_block_case(draw):
    """Draw an array, its dense or sparse block, an axis and a random generator."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    shape = draw(st.sampled_from([1, 2, 7, 150, 300])), draw(st.sampled_from([1, 3, 40, 130]))
    # Columns vary in density, so that both sparse Gram kernels run.
    density = draw(st.sampled_from([0, 0.1, 0.5, 1, 100])) * rng.random(shape[1]) ** 2
    values = rng.normal(1, 2, shape) * (rng.random(shape) < density)
    block = make_unsorted_sparse_block(values, rng) if draw(st.booleans()) else DenseBlock(values)
    return values, block, draw(st.sampled_from([ROWS, COLUMNS])), rng


@given(draw_block_case())
def test_transforms_and_statistics_match_numpy(case):
    values, block, axis, rng = case
    size = values.shape[axis]
    other_axis = 1 - axis
    mask = rng.random(size) < 0.6
    factors = rng.normal(size=size)
    low = rng.normal(size=size)
    high = low + rng.random(size)
    lower_limits = np.expand_dims(low, other_axis)
    upper_limits = np.expand_dims(high, other_axis)

    assert_array_equal(block.take(axis, mask).to_dense(), values.compress(mask, axis))
    assert_array_equal(block.transpose().to_dense(), values.T)
    assert_array_equal(block.slice_rows(0, 1).to_dense(), values[:1])
    concatenated = type(block).concatenate([block, block], axis)
    assert_array_equal(concatenated.to_dense(), np.concatenate([values, values], axis))
    assert_allclose(
        block.scale(axis, factors).to_dense(), values * np.expand_dims(factors, other_axis)
    )
    clipped = np.clip(values, lower_limits, upper_limits) - np.clip(0, lower_limits, upper_limits)
    assert_allclose(block.clip(axis, low, high).to_dense(), clipped)

    totals = block.compute_totals(axis)
    moments = block.compute_moments(axis)
    assert_allclose(totals.sum, values.sum(other_axis), atol=1e-10)
    assert_array_equal(totals.nonzero_count, (values != 0).sum(other_axis))
    assert_array_equal(totals.negative_count, (values < 0).sum(other_axis))
    assert_allclose(moments.mean, values.mean(other_axis), atol=1e-12)
    assert_allclose(
        moments.sum_squared_deviations,
        values.var(other_axis) * values.shape[other_axis],
        atol=1e-10,
    )


@settings(max_examples=200)
@given(draw_block_case(), st.booleans(), st.booleans(), st.sampled_from([1, 16, 50, 70]))
def test_products_apply_the_affine_map(case, centered, scaled, operand_width):
    values, block, axis, rng = case
    center, scale = rng.normal(size=(2, values.shape[axis]))
    affine = Affine(axis, center if centered else None, scale if scaled else None)
    expected = values - (np.expand_dims(center, 1 - axis) if centered else 0)
    expected *= np.expand_dims(scale, 1 - axis) if scaled else 1
    row_count, column_count = values.shape
    left = rng.normal(size=(row_count, operand_width))
    right = rng.normal(size=(column_count, operand_width))

    assert_allclose(block.matmat(affine, right), expected @ right, atol=1e-9)
    assert_allclose(block.rmatmat(affine, left), expected.T @ left, atol=1e-9)
    assert_allclose(block.normal_matmat(affine, right), expected.T @ expected @ right, atol=1e-8)
    gram = np.zeros((column_count, column_count))
    r_factor = np.zeros((column_count, column_count), order="F")
    block.add_gram(affine, FLOAT64, gram)
    symmetrize(gram)
    assert_allclose(gram, expected.T @ expected, atol=1e-9)
    block.update_r_factor(affine, r_factor)
    assert_allclose(r_factor.T @ r_factor, expected.T @ expected, atol=1e-9)
    assert not np.tril(r_factor, -1).any()


@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
@pytest.mark.parametrize("sparse", [False, True])
def test_variance_is_accurate_with_large_offset_and_zero_for_constant(rng, axis, sparse):
    noise = np.vstack([rng.integers(-50, 50, 1000) / 8, np.zeros(1000)])
    values = noise + np.array([[1e12], [0.1]])
    values = values if axis == ROWS else values.T
    moments = (
        make_unsorted_sparse_block(values, rng) if sparse else DenseBlock(values)
    ).compute_moments(axis)
    assert_allclose(moments.variance, noise.var(1, ddof=1), rtol=1e-12)


def test_sparse_block_supports_more_columns_than_uint16(rng):
    matrix = sp.random_array((5, 70_000), density=0.01, format="csr", rng=rng)
    block = SparseBlock.from_scipy(matrix)
    mask = np.arange(70_000) > 60_000
    operand = rng.normal(size=(70_000, 3))
    assert_allclose(block.matmat(Affine(COLUMNS), operand), matrix @ operand)
    assert_array_equal(block.take(COLUMNS, mask).to_dense(), matrix[:, mask].toarray())


@pytest.mark.parametrize("entry_count", [0, 63, 64, 65, 128])
def test_column_selection_is_correct_at_word_boundaries(rng, entry_count):
    values = np.zeros((6, 64))
    values[1:3].flat[:entry_count] = np.arange(1, entry_count + 1)
    mask = rng.random(64) < 0.5
    mask[[0, -1]] = True
    selected = make_unsorted_sparse_block(values, rng).take(COLUMNS, mask)
    assert_array_equal(selected.to_dense(), values[:, mask])


def test_scaled_moments_match_numpy(rng):
    values = rng.poisson(0.3, (200, 40)).astype(float)
    factors = rng.uniform(0.5, 2, 200)
    values[:, 5] = (1e9 + rng.normal(size=200)) / factors  # Its power sums cancel.
    mask = np.isin(np.arange(40), [0, 17, 39])
    block = make_unsorted_sparse_block(values, rng)
    moments, subset_sums = block.compute_scaled_moments(factors, mask)
    scaled = values * factors[:, None]
    assert_allclose(moments.mean, scaled.mean(0), rtol=1e-12)
    assert_allclose(moments.variance, scaled.var(0, ddof=1), rtol=1e-9)
    assert_array_equal(subset_sums, values[:, mask].sum(1))


@pytest.mark.parametrize(
    ("value", "value_bytes"),
    [(255, 1), (256, 2), (65_535, 2), (65_536, 4), (-1, 4), (2.5, 4)],
)
def test_compact_sparse_block_has_narrowest_exact_values(rng, value, value_bytes):
    values = rng.poisson(0.2, (300, 130)).astype(np.float32)
    values[-1, -1] = value
    block = make_unsorted_sparse_block(values, rng).to_compact()
    assert block.to_arrays()[2].itemsize == value_bytes
    assert block.dtype == block.values.dtype == np.float32
    assert_array_equal(block.to_dense(), values)


def test_compact_sparse_block_computes_in_floating_point(rng):
    values = (rng.integers(200, 256, (300, 40)) * (rng.random((300, 40)) < 0.2)).astype(np.float32)
    original = make_unsorted_sparse_block(values, rng)
    block = SparseBlock.from_arrays(values.shape, original.to_compact().to_arrays())
    operand = rng.standard_normal((40, 5), np.float32)
    affine = Affine(COLUMNS, values.mean(0, np.float64))
    assert_array_equal(
        block.normal_matmat(affine, operand), original.normal_matmat(affine, operand)
    )
    assert_array_equal(block.hash_rows(np.arange(40)), original.hash_rows(np.arange(40)))
    assert_array_equal(block.scale(ROWS, np.full(300, -0.5)).to_dense(), -0.5 * values)
    assert_allclose(block.compute_moments(COLUMNS).mean, values.mean(0, np.float64))
    joined = SparseBlock.concatenate([block, original.scale(ROWS, np.full(300, 0.5))], ROWS)
    assert_array_equal(joined.to_dense(), np.vstack([values, 0.5 * values]))
    gram = np.zeros((40, 40))
    block.add_gram(Affine(COLUMNS), FLOAT64, gram)
    symmetrize(gram)
    assert_array_equal(gram, values.T.astype(float) @ values)


@pytest.mark.parametrize("shape", [(8, 256), (7, 257), (19, 600), (600, 19)])
def test_dense_transpose_covers_partial_tiles(rng, shape):
    values = rng.standard_normal(shape)
    assert_array_equal(DenseBlock(values).transpose().values, values.T)
