"""Exports of a result to CSV and .h5ad."""

import csv

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import dimred_dask as dr
from dimred_dask.pipeline.cli import app
from dimred_dask.results.exports.formats import export_result
from helpers.common import make_anndata, make_low_rank_matrix

SAMPLE_NAMES = ["=1+1", "<script>", '007, "x"', "@é"]


@pytest.fixture
def model(rng, tmp_path):
    adata = make_anndata(make_low_rank_matrix(rng, 4, 6))
    adata.obs = pd.DataFrame(
        {"a/b": ["-x", None, "y", "y"], "PC1": [-1.5, np.nan, 0, 2]}, SAMPLE_NAMES
    )
    model = dr.PCA(2).fit(adata)
    model.save(tmp_path / "out.zarr")
    return model


def test_csv_export_matches_the_model(model, tmp_path, invoke_cli):
    completed = invoke_cli("export", "out.zarr", "--to", "csv", "-o", "pca.csv")
    assert completed.stdout.split() == ["pca.csv", "pca_loadings.csv", "pca_variance.csv"]
    scores, loadings, variance = (
        pd.read_csv(file, index_col=0)
        for file in export_result(tmp_path / "out.zarr", "csv", tmp_path / "tables")
    )
    assert list(scores.index) == ["'=1+1", "<script>", '007, "x"', "'@é"]
    assert list(scores["a/b"].fillna("")) == ["'-x", "", "y", "y"]
    assert_array_equal(scores.sample_PC1, [-1.5, np.nan, 0, 2])
    assert_allclose(scores[["PC1", "PC2"]], model.scores_, 1e-12)
    assert_allclose(loadings.loc["gene3"], model.components_[:, 3], 1e-12)
    assert_allclose(variance.explained_variance, model.explained_variance_, 1e-12)


def test_h5ad_export_matches_the_model(model, tmp_path):
    adata = anndata.read_h5ad(*export_result(tmp_path / "out.zarr", "h5ad", tmp_path / "pca.h5ad"))
    assert list(adata.obs_names) == SAMPLE_NAMES
    assert list(adata.obs.a_b.isna()) == [False, True, False, False]
    assert_array_equal(adata.obsm["X_pca"], model.scores_)
    assert_array_equal(adata.varm["PCs"], model.components_.T)
    assert_array_equal(adata.uns["pca"]["variance_ratio"], model.explained_variance_ratio_)
    with pytest.raises(dr.InputError, match="already exists"):
        export_result(tmp_path / "out.zarr", "h5ad", tmp_path / "pca.h5ad")


@pytest.mark.parametrize(("recipe", "is_centered"), [("scanpy", True), ("lsi", False)])
def test_h5ad_export_records_centering_of_the_recipe(rng, tmp_path, recipe, is_centered):
    input_path = tmp_path / "x.npy"
    np.save(input_path, rng.poisson(np.geomspace(0.5, 20, 60), (40, 60)))
    flags = "--recipe", recipe, "-k", "2", "-o", str(tmp_path / "out.zarr")
    assert CliRunner().invoke(app, ["pca", str(input_path), *flags]).exit_code == 0
    adata = anndata.read_h5ad(*export_result(tmp_path / "out.zarr", "h5ad", tmp_path / "pca.h5ad"))
    assert adata.uns["pca"]["params"]["zero_center"] == is_centered


def test_csv_export_escapes_formulas_but_not_numbers_or_strands(rng, tmp_path):
    adata = make_anndata(rng.random((5, 3)))
    adata.obs["mark"] = ["-1", "+", "+/-", "-1+1", "=A1"]
    dr.PCA(2).fit(adata).save(tmp_path / "m.zarr")
    CliRunner().invoke(
        app,
        ["export", f"{tmp_path}/m.zarr", "--to", "csv", "-o", f"{tmp_path}/o"],
        catch_exceptions=False,
    )
    (scores,) = tmp_path.rglob("*scores*.csv")
    assert pd.read_csv(scores).mark.tolist() == ["-1", "+", "+/-", "'-1+1", "'=A1"]


def test_numeric_looking_names_are_exported_as_text(rng, tmp_path):
    names = ["007", "1e5", "NA", "two\nlines", "carriage\rreturn", " padded"]
    adata = make_anndata(rng.random((6, 3)))
    adata.obs = pd.DataFrame({"PC1": names, "sample_PC1": range(6)}, names)
    dr.PCA(2).fit(adata).save(tmp_path / "out.zarr")
    scores, *_ = export_result(tmp_path / "out.zarr", "csv", tmp_path / "pca.csv")
    with scores.open(newline="") as file:
        header = next(file)
        rows = list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))  # Unquoted cells become floats.
    assert header == "sample,PC1,PC2,sample_sample_PC1,sample_PC1,outlier_score\n"
    assert [row[0] for row in rows] == [row[3] for row in rows] == names
    adata = anndata.read_h5ad(*export_result(tmp_path / "out.zarr", "h5ad", tmp_path / "pca.h5ad"))
    assert list(adata.obs_names) == list(adata.obs.PC1) == names
