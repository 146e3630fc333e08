"""An exported model projects like its source, and contains no per-sample data."""

import json
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose

import dimred_dask as dr
from dimred_dask.examples import write_genotypes
from helpers.common import compute_reference_pca, make_anndata, make_low_rank_matrix, write_adata

SAMPLE_COUNT = 37  # No other axis has this length.


def assert_no_sample_data(path, sample_prefix):
    root = zarr.open_group(path, mode="r")
    assert sample_prefix not in json.dumps(dict(root.attrs))
    assert "running" not in root
    assert root["scores"].shape[0] == root["sample"].shape[0] == 0
    for _, node in root.members(max_depth=None):
        if isinstance(node, zarr.Array):
            assert {SAMPLE_COUNT, SAMPLE_COUNT - 2}.isdisjoint(node.shape)
            assert "sample" not in node.metadata.dimension_names or node.basename in (
                "sample",
                "scores",
            )


@pytest.fixture
def adata(rng):
    adata = make_anndata(make_low_rank_matrix(rng, SAMPLE_COUNT, 8))
    adata.obs_names = [f"patient{i}" for i in range(SAMPLE_COUNT)]
    return adata


@pytest.mark.exhaustive
def test_names_in_config_paths_and_warnings_are_removed(invoke_cli, adata):
    write_adata(adata, Path("patients.h5ad"))
    recipe = [{"select_samples": {"remove": ["patient0", "patient1", "patient99"]}}]
    config = {"input": "patients.h5ad", "output": "fit.zarr", "k": 3, "recipe": recipe}
    Path("job.yaml").write_text(json.dumps(config))
    assert "patient99" in invoke_cli("run", "job.yaml").stderr
    invoke_cli("project", "fit.zarr", "patients.h5ad", "-o", "projected.zarr")
    expected = compute_reference_pca(adata.X[2:], 3)
    for source in "fit", "projected":
        model = f"{source}_model.zarr"
        assert invoke_cli("export", f"{source}.zarr", "--to", "model", "-o", model).returncode == 0
        assert_no_sample_data(model, "patient")
        assert_allclose(dr.load(model).transform(adata)[2:], expected.scores_, atol=1e-8)
    assert "1 warning(s)" in invoke_cli("info", "fit_model.zarr").stdout
    assert invoke_cli("report", "fit_model.zarr", "-o", "model.html").returncode == 0
    assert "patient" not in Path("model.html").read_text()


@pytest.mark.parametrize("estimator_class", [dr.PCA, dr.TruncatedSVD])
@pytest.mark.parametrize("method_name", ["fit", "partial_fit"])
def test_estimator_exports_its_model(tmp_path, adata, estimator_class, method_name):
    getattr(estimator_class(3), method_name)(adata).export_model(tmp_path / "model.zarr")
    assert_no_sample_data(tmp_path / "model.zarr", "patient")
    expected = compute_reference_pca(adata.X, 3, center=estimator_class is dr.PCA)
    assert_allclose(dr.load(tmp_path / "model.zarr").transform(adata), expected.scores_, atol=1e-8)


def test_stream_exports_its_model(invoke_cli, adata):
    dr.Stream.init("stream", adata[:20].copy(), n_components=3, name="patients").append(
        adata[20:].copy()
    )
    assert invoke_cli("export", "stream", "--to", "model", "-o", "model.zarr").returncode == 0
    assert_no_sample_data("model.zarr", "patient")
    assert_allclose(
        dr.load("model.zarr").transform(adata), compute_reference_pca(adata.X, 3).scores_, atol=1e-8
    )


def test_genotype_model_projects_new_samples_like_its_result(invoke_cli):
    write_genotypes(Path("panel.bed"), SAMPLE_COUNT + 5, 400)
    Path("new.txt").write_text("".join(Path("panel.fam").read_text().splitlines(True)[-5:]))
    invoke_cli("pca", "panel.bed", "-k", 2, "--remove", "new.txt", "-o", "fit.zarr")
    assert invoke_cli("export", "fit.zarr", "--to", "model", "-o", "model.zarr").returncode == 0
    assert_no_sample_data("model.zarr", "sample0")
    scores = []
    for name in "fit", "model":
        invoke_cli("project", f"{name}.zarr", "panel.bed", "-o", f"{name}_projected.zarr")
        scores.append(np.asarray(dr.load(f"{name}_projected.zarr").scores_)[-5:])
    assert_allclose(*scores, atol=1e-6)


def test_covariate_level_of_one_sample_is_rejected(tmp_path, adata):
    estimator = dr.PCA(2, recipe=[{"regress_out": {"covariates": ["site"]}}])
    adata.obs["site"] = ["north"] * 20 + ["south"] * 17
    estimator.fit(adata).export_model(tmp_path / "model.zarr")
    adata.obs["site"] = ["north"] * 20 + ["south"] * 16 + ["patient36"]
    with pytest.raises(dr.InputError, match="'patient36' has one sample"):
        estimator.fit(adata).export_model(tmp_path / "other.zarr")


def test_projected_result_and_exported_model_omit_reference_paths(invoke_cli, adata):
    write_adata(adata, Path("patients.h5ad"))
    write_adata(adata, Path("query.h5ad"))
    invoke_cli("pca", "patients.h5ad", "-k", 3, "-o", "patients.zarr")
    invoke_cli("project", "patients.zarr", "query.h5ad", "-o", "projected.zarr")
    invoke_cli("stream", "init", "patients", "patients.h5ad", "-k", 3)
    invoke_cli("export", "patients", "--to", "model", "-o", "model.zarr")
    for store in "projected.zarr", "model.zarr":
        assert "patient" not in Path(store, "zarr.json").read_text()
