"""The HTML report, checked by parsing the page."""

import base64
import io
import re
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot
from PIL import Image

import dimred_dask as dr
from dimred_dask.reports.tables import build_stage_rows, build_step_rows
from helpers.common import make_anndata, simulate_counts, write_adata


class ReportPage(HTMLParser):
    """The tags, text, images and tables of a report."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.images = {}  # Data URLs by caption.
        self._tables = {}  # By id: a list of rows, each a list of cells, each a list of texts.
        self._current_table = None
        self._current_cell = None
        self.source = path.read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        attributes = dict(attrs)
        if tag == "img":
            self.images[attributes["alt"]] = attributes["src"]
        elif tag == "table":
            self._current_table = self._tables[attributes["id"]] = []
        elif tag == "tr":
            self._current_table.append([])
        elif tag in ("td", "th"):
            self._current_cell = []
            self._current_table[-1].append(self._current_cell)

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._current_cell = None

    def handle_data(self, data):
        self.text += data
        if self._current_cell is not None:
            self._current_cell.append(data)

    def get_rows(self, table_id):
        """Return the cells of each body row, keyed by the first text in the row."""
        _, *rows = self._tables[table_id]
        return {row[0][0]: [" ".join(cell) for cell in row[1:]] for row in rows}


@pytest.fixture
def render_page(tmp_path):
    return lambda result, **options: ReportPage(
        dr.report(result, tmp_path / "page.html", **options)
    )


def test_report_is_self_contained_and_shows_the_batch_effect(result_path, render_page):
    with matplotlib.rc_context({"figure.facecolor": "black"}):
        original_rc_params = dict(matplotlib.rcParams)
        page = render_page(result_path)
        assert dict(matplotlib.rcParams) == original_rc_params
    assert not pyplot.get_fignums()
    assert not re.search(r"https?:|href=|url\(|@import", page.source)
    for data_url in page.images.values():
        png = base64.b64decode(data_url.removeprefix("data:image/png;base64,"))
        assert Image.open(io.BytesIO(png)).convert("L").getpixel((0, 0)) > 250

    table = dr.plot.association_table(result_path)
    assert {name: row[:5] for name, row in page.get_rows("associations").items()} == {
        name: [f"{100 * r2:.0f}" for r2 in row] for name, row in table.iterrows()
    }
    assert "PC1 and PC2, by kind" in page.images
    assert f"batch: {table.loc['batch', 'PC3']:.0%} of PC3" in page.images
    assert "study (constant); barcode (identifier)" in page.text
    assert f"{dr.load(result_path).report_['accuracy']['error']:.1e}" in page.text


@pytest.mark.long
def test_recipe_table_shows_what_each_step_removed(adata, render_page):
    values = np.abs(adata.X).round()
    kept_count = np.count_nonzero(values.sum(1) >= 26)
    recipe = [
        {"filter_samples": {"min_counts": 26}},
        {"variable_features": {"n_top": 5, "flavor": "variance"}},
    ]
    model = dr.PCA(2, recipe=recipe).fit(values)
    page = render_page(model)
    assert page.get_rows("recipe") == {
        "input": ["240", "12"],
        "filter_samples": [f"{kept_count} −{240 - kept_count}", "12"],
        "variable_features": [f"{kept_count}", "5 −7"],
    }
    seconds = sum(stage["seconds"] for stage in model.report_["stages"])
    assert page.get_rows("stages")["All passes"][0] == f"{seconds:.2f} s"
    assert "no usable annotation" in page.text


def test_tables_accept_a_report_without_step_shapes_or_memory():
    stages = [{"name": "product", "reads_input": True, "seconds": seconds} for seconds in (1, 2)]
    report = {"config": {"recipe": ["log1p", {"scale": {"max_value": 10}}]}, "stages": stages}
    assert build_step_rows(report) == [
        {"name": "log1p", "options": ""},
        {"name": "scale", "options": "max_value: 10"},
    ]
    assert build_stage_rows(report) == [stages[0] | {"passes": 2, "seconds": 3, "memory": 0}]


@pytest.mark.long
def test_annotation_names_and_values_are_escaped(adata, render_page):
    data = adata.copy()
    name = '"><script>alert(1)</script>'
    data.obs[name] = ["<script>", "=1+1", "{{ 7 * 7 }}", "细胞"] * 60
    data.var["Gene Symbol"] = r"$\broken{$"
    page = render_page(dr.PCA(2).fit(data), color=name)
    assert "script" not in page.tags
    assert f"PC1 and PC2, by {name}" in page.images
    assert all(level in page.text for level in data.obs[name])


@pytest.mark.long
@pytest.mark.parametrize(
    ("fit_model", "expected_text"),
    [
        (lambda adata: dr.TruncatedSVD(1).fit(adata), "SV1, by kind"),
        (lambda adata: dr.PCA(2, whiten=True).fit(adata.X), "whitened"),
        (lambda adata: dr.PCA(2, method="krylov").fit(adata.X), "Error by iteration"),
        (lambda adata: dr.PCA(2).partial_fit(adata), "stores no scores"),
        (lambda adata: dr.PCA(1).fit(adata[:2]), "too few values"),
    ],
)
def test_report_describes_each_model_type(adata, render_page, fit_model, expected_text):
    assert expected_text in render_page(fit_model(adata)).text


@pytest.mark.long
def test_report_accepts_a_dataset(result_path, render_page):
    assert "PC1 and PC2, by site" in render_page(xr.open_zarr(result_path), color="site").images


@pytest.mark.long
def test_genotype_report_shows_the_genome_plot_and_regions(genotype_model, render_page):
    page = render_page(genotype_model)
    assert "PC1 along the genome" in page.images
    assert re.search(r"PC1 has \d+% of its weight on \d+ variants in 2:", page.text)


@pytest.mark.long
def test_stream_report_shows_drift_and_snapshot_report_shows_batches(stream, render_page):
    page = render_page(stream)
    assert "Drift by version" in page.images
    assert "dimred stream snapshot" in page.text
    snapshot_page = render_page(stream.snapshot(), overwrite=True)
    assert "stream_batch" in snapshot_page.get_rows("associations")


@pytest.mark.long
def test_report_of_a_projection_and_of_a_gram_matrix(
    adata, result_path, render_page, tmp_path, invoke_cli
):
    adata[:50].copy().write_h5ad(tmp_path / "new.h5ad")
    invoke_cli("project", result_path, "new.h5ad", "-o", "new.zarr")
    assert "projected onto a model fitted on 240" in render_page(tmp_path / "new.zarr").text

    (tmp_path / "job.yaml").write_text("{task: gram, input: new.h5ad, output: gram.zarr}")
    invoke_cli("run", "job.yaml")
    page = render_page(tmp_path / "gram.zarr", overwrite=True)
    assert "holds no PCA or SVD model" in page.text
    assert "All passes" in page.get_rows("stages")


def test_failed_report_leaves_existing_files_unchanged(result_path, tmp_path):
    page_path = tmp_path / "page.html"
    data_path = tmp_path / "cells.h5ad"
    for path in page_path, data_path:
        path.write_text("original")
    for output, options, message in [
        (page_path, {}, "exists"),
        (tmp_path / "new.html", {"overwrite": True, "color": "absent"}, "annotation 'absent'"),
        (data_path, {"overwrite": True}, "not a report"),
        (page_path, {"overwrite": True}, "not a report"),
        (result_path / "page.html", {}, "overlaps the input"),
    ]:
        with pytest.raises(dr.InputError, match=message):
            dr.report(result_path, output, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original", "original"]


@pytest.mark.long
def test_report_command_requires_overwrite_and_applies_color(result_path, tmp_path, invoke_cli):
    page_path = tmp_path / "page.html"
    page_path.write_text("original")
    process = invoke_cli("report", result_path, "-o", page_path)
    assert process.returncode == 2
    assert "--overwrite" in process.stderr
    assert page_path.read_text() == "original"

    page_path.write_text("")
    process = invoke_cli("report", result_path, "-o", page_path, "--color", "batch", "--overwrite")
    assert process.returncode == 0
    assert process.stdout.strip() == str(page_path)
    assert "PC1 and PC2, by batch" in ReportPage(page_path).images


@pytest.mark.long
def test_each_filter_reports_the_samples_that_it_removes(rng, tmp_path):
    data = make_anndata(simulate_counts(rng, 200, 60))
    data.var_names = ["MT-1", *data.var_names[1:]]
    recipe = [{"filter_samples": {"min_features": 12}}, {"filter_mito": {"max_share": 0.05}}]
    with pytest.warns(dr.DimredWarning, match="look like raw counts"):
        model = dr.PCA(2, recipe=recipe).fit(write_adata(data, tmp_path / "x.h5ad"))
    first_count = np.count_nonzero(np.count_nonzero(data.X, axis=1) >= 12)
    html = dr.report(model, tmp_path / "page.html").read_text("utf-8")
    assert f"−{200 - first_count}<" in html
    assert f"−{first_count - model.n_samples_}<" in html


def test_report_distinguishes_fitted_samples_from_the_projected_rest(rng, render_page):
    X = rng.standard_normal((50, 1)) * rng.uniform(2, 3, 20) + rng.standard_normal((50, 20))
    model = dr.PCA(2, recipe={"keep": np.arange(50) < 40}, project_rest=True).fit(X)
    text = render_page(model).text
    assert "fitted on 40 samples, and the rest (10) were projected" in text
    assert "component above the noise" in text
