"""Count tables for the tests of table readers, and the comparison of a table with Zarr."""

import numpy as np
import pandas as pd
import zarr

import dimred_dask as dr
from helpers.common import assert_models_close, compute_reference_pca


def make_count_frame(gene_count=40, sample_count=6):
    """Return genes × samples with values between about 100 and 100,000."""
    rng = np.random.default_rng(0)
    means = np.exp(rng.uniform(5, 11, (gene_count, 1)) + rng.normal(0, 0.3, (gene_count, 2)))
    return pd.DataFrame(
        rng.poisson(means[:, np.arange(sample_count) % 2]),
        pd.Index([f"g{index}" for index in range(gene_count)], name="gene"),
        [f"S{index}" for index in range(sample_count)],
    )


def assert_matches_frame(data, frame, directory, rtol=1e-9):
    """Assert that `data` has the labels of `frame`, and the components of its values in Zarr."""
    assert data.sample_names.tolist() == list(frame.columns)
    assert data.feature_names.tolist() == list(frame.index)
    values = frame.to_numpy(np.float64).T
    zarr.create_array(directory / "expected.zarr", data=values, overwrite=True)
    model = dr.PCA(2).fit(data)
    assert_models_close(model, dr.PCA(2).fit(directory / "expected.zarr"), rtol)
    assert_models_close(model, compute_reference_pca(values, 2), rtol)
