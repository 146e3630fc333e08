"""A small count matrix, and the check that an input gives the same PCA as that matrix in Zarr."""

from functools import cache

import numpy as np
import zarr
from numpy.testing import assert_array_equal

import dimred_dask as dr
from helpers.common import assert_models_close, compute_reference_pca

COUNTS = np.random.default_rng(0).poisson(np.linspace(0.4, 3, 12), (40, 12)).astype(np.float32)
CELL_NAMES = [f"cell{index}" for index in range(40)]
GENE_NAMES = [f"gene{index}" for index in range(12)]


@cache
def fit_zarr_counts():
    return dr.PCA(3).fit(zarr.create_array({}, data=COUNTS, chunks=(16, 12)))


def assert_matches_counts(data, sample_names=CELL_NAMES, feature_names=GENE_NAMES):
    """Assert that the opened `data` has these names, and the PCA of `COUNTS` in Zarr and NumPy."""
    assert_array_equal(data.sample_names, sample_names)
    assert_array_equal(data.feature_names, feature_names)
    model = dr.PCA(3).fit(data)
    assert_models_close(model, fit_zarr_counts())
    assert_models_close(model, compute_reference_pca(COUNTS, 3))
