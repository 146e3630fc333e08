"""A config with `task: project`."""

import numpy as np
import xarray as xr

import dimred_dask as dr
from helpers.common import make_anndata, make_low_rank_matrix


def test_config_projects_with_the_options_of_the_command(rng, tmp_path, invoke_cli):
    X = make_low_rank_matrix(rng)
    model = dr.PCA(3).fit(make_anndata(X))
    directory = tmp_path / "job"
    directory.mkdir()
    model.save(directory / "model.zarr")
    make_anndata(X)[:20, :15].copy().write_h5ad(directory / "query.h5ad")
    (directory / "job.yaml").write_text(
        "{task: project, model: model.zarr, input: query.h5ad, output: query.zarr, "
        "absent: zero, min_overlap: 0.3}"
    )
    assert invoke_cli("run", "job/job.yaml", "--dry-run").returncode == 0
    assert not (directory / "query.zarr").exists()
    assert invoke_cli("run", "job/job.yaml").returncode == 0
    X[:, 15:] = 0
    expected = (X[:20] - model.mean_) @ model.components_.T
    np.testing.assert_allclose(xr.open_zarr(directory / "query.zarr")["scores"], expected)
