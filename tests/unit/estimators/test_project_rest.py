"""The estimator parameter `project_rest`."""

import numpy as np
import pytest

import dimred_dask as dr
from helpers.common import make_anndata, make_low_rank_matrix


def test_excluded_samples_are_scored_but_not_fitted(rng):
    adata = make_anndata(make_low_rank_matrix(rng))
    recipe = [{"select_samples": {"where": {"batch": "a"}}}]
    model = dr.PCA(3, recipe=recipe, project_rest=True)
    scores = model.fit_transform(adata)
    np.testing.assert_allclose(scores, dr.PCA(3).fit(adata.X[::2]).transform(adata.X), atol=1e-9)
    np.testing.assert_array_equal(model.to_xarray()["fitted"], adata.obs["batch"] == "a")


def test_a_selection_of_samples_is_required(rng):
    with pytest.raises(dr.InputError, match="project_rest requires a subset"):
        dr.PCA(3, project_rest=True).fit(make_low_rank_matrix(rng))
