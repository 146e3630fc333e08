"""Blocks that wrap a sparse block, compared with NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from dimred_dask.blocks import COLUMNS, ROWS, Affine, SparseBlock
from dimred_dask.blocks.corrected import LowRankCorrectedBlock
from dimred_dask.blocks.weighted import WeightedBlock


@pytest.mark.parametrize("sample_axis", [ROWS, COLUMNS])
def test_sample_norms_keep_the_block_sparse(monkeypatch, rng, sample_axis):
    inner = sp.random_array((40, 30), density=0.2, format="csr", rng=rng)
    left, right = rng.standard_normal((40, 2)), rng.standard_normal((2, 30))
    feature_axis = 1 - sample_axis
    center, scale = rng.random((2, inner.shape[feature_axis]))
    weights = rng.random(inner.shape[sample_axis])
    residuals = np.moveaxis(inner.toarray() - left @ right, sample_axis, 0)
    expected = np.sum(((residuals - center) * scale) ** 2, axis=1)

    monkeypatch.setattr(SparseBlock, "to_dense", None)
    block = LowRankCorrectedBlock(SparseBlock.from_scipy(inner), left, right)
    affine = Affine(feature_axis, center, scale)
    assert_allclose(block.compute_sum_squares(affine, sample_axis), expected, 1e-12)
    weighted = WeightedBlock(block, sample_axis, weights)
    assert_allclose(weighted.compute_sum_squares(affine, sample_axis), weights * expected, 1e-12)
