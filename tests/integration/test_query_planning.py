"""Dask arrays are accepted and returned when Dask's query planning for arrays is enabled."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import dask.array as da, numpy as np, zarr
import dimred_dask as dr

assert da.array_expr_enabled()
X = np.random.default_rng(0).normal(size=(200, 12))
U, s, _ = np.linalg.svd(X - X.mean(0), full_matrices=False)
zarr.create_array("x.zarr", data=X, chunks=(50, 12))
for data in "x.zarr", (da.from_array(X.T, chunks=(6, 50)) + 1).T:
    model = dr.PCA(12).fit(data)
    model.save("model.zarr", overwrite=True)
    for scores in dr.load("model.zarr").scores_, model.transform(data):
        np.testing.assert_allclose(np.abs(scores.compute()), np.abs(U * s), atol=1e-9)
    np.testing.assert_allclose(model.reconstruction() - model.mean_, X - X.mean(0), atol=1e-9)
lazy_scores = da.from_array(model.transform(X), chunks=(50, 12))
np.testing.assert_allclose(model.inverse_transform(lazy_scores).compute(), X, atol=1e-9)
"""


@pytest.mark.long
def test_fit_with_query_planning(tmp_path):
    """Dask reads the setting when it is imported, so this needs a new process."""
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, check=True)
