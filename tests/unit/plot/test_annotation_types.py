"""Annotation types, zero-variance components and samples with NaN scores."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from helpers.common import make_anndata


def compute_adjusted_r2(scores, design):
    residuals = scores - design @ np.linalg.lstsq(design, scores)[0]
    residual_variance = (residuals**2).sum(0) / (len(scores) - design.shape[1])
    return (1 - residual_variance / scores.var(0, ddof=1)).clip(0)


def test_type_override_changes_the_table_and_the_colors(adata, model):
    batch = adata.obs["batch"].to_numpy()
    table = dr.plot.association_table(model, numeric="batch")
    assert_allclose(table.loc["batch"], compute_adjusted_r2(model.scores_, np.vander(batch, 2)))
    assert dr.plot.scores(model, "batch").get_legend() is not None
    assert dr.plot.scores(model, "batch", numeric=["batch"]).get_legend() is None
    with pytest.raises(dr.InputError, match="Did you mean 'batch'"):
        dr.plot.associations(model, categorical="bacth")


def test_numeric_column_with_a_spreadsheet_error_stays_numeric(adata):
    data = adata.copy()
    data.obs["rin"] = ["#DIV/0!", *map(str, adata.X[1:, 0])]
    model = dr.PCA(2).fit(data)
    expected = compute_adjusted_r2(model.scores_[1:], np.vander(adata.X[1:, 0], 2))
    assert_allclose(dr.plot.association_table(model).loc["rin"], expected, atol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zero_variance_component_has_no_association_or_loadings(rng, dtype):
    data = make_anndata((rng.standard_normal((8, 30)) + 3).astype(dtype))
    data.obs["depth"] = rng.random(8)
    model = dr.PCA(8).fit(data)
    dr.pca(data, 8)
    data.obsm["X_pca"][:, 7] = 1e-7 * data.obs["depth"]  # Noise correlated with an annotation.
    data.uns["pca"]["variance_ratio"][7] = 1e-15
    for result in model, data:
        assert_array_equal(dr.plot.association_table(result)["PC8"], [0, 0])
        assert dr.plot.associations(result).images[0].get_array().shape == (2, 7)
        points = dr.plot.scores(result, components=(1, 8)).collections[0].get_offsets()
        assert not points[:, 1].any()
        with pytest.raises(dr.InputError, match="PC8 has no variance"):
            dr.plot.loadings(result, 8)


def test_samples_without_scores_are_skipped(adata):
    data = dr.pca(adata, 3, copy=True)
    expected = dr.plot.association_table(data[80:])
    data.obsm["X_pca"][:80] = np.nan
    assert_allclose(dr.plot.association_table(data).loc[expected.index], expected, atol=1e-9)
    for color in "kind", "depth":
        assert len(dr.plot.scores(data, color).collections[0].get_offsets()) == 160


def test_report_names_covariate_types_and_skips_null_components(rng, tmp_path):
    data = make_anndata(rng.standard_normal((12, 2)) @ rng.standard_normal((2, 4)))
    data.obs["dose"] = data.obs["plate"] = np.arange(12) % 3
    data.obs["run"] = np.arange(12) // 4
    step = {"regress_out": {"covariates": ["dose", "batch"], "numeric": "dose"}}
    dr.pca(data, 3, recipe=[step])
    data.uns["pca"]["warnings"] = ["The <fit> warned."]
    html = dr.report(data, tmp_path / "anndata.html", numeric="run").read_text("utf-8")
    assert "The &lt;fit&gt; warned." in html
    for row in "dose<small>number", "run<small>number", "plate<small>3 levels":
        assert row in html
    assert 'alt="PC2"' in html
    assert 'alt="PC3"' not in html
    html = dr.report(dr.PCA(1, recipe=[step]).fit(data), tmp_path / "model.html").read_text("utf-8")
    assert "dose is numeric" in html
    assert "batch is categorical" in html
