"""Labels, markers, palettes and references of score plots, and figure files."""

from itertools import combinations

import anndata
import numpy as np
import pandas as pd
import pytest
from matplotlib import colormaps, pyplot
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose
from PIL import Image

import dimred_dask as dr
from helpers.common import allow_warning, make_anndata, make_matrix_with_spectrum


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_labels(ax):
    return {text.get_text(): text for text in ax.texts if text.get_text()}


def find_sample_indices(collection, scores):
    """Return the row of `scores` for each point, because points are drawn in random order."""
    distances = np.abs(collection.get_offsets()[:, None] - scores[:, :2]).sum(2)
    assert distances.min(1).max() < 1e-9
    return distances.argmin(1)


def get_colors_by_group(collection, scores, groups):
    groups = np.asarray(groups)[find_sample_indices(collection, scores)]
    return set(zip(groups.tolist(), map(to_hex, collection.get_facecolors()), strict=True))


def test_marker_shapes_follow_their_annotation(adata, model):
    ax = dr.plot.scores(model, "kind", marker="batch")
    (collection,) = ax.collections
    batches = adata.obs["batch"].to_numpy()[find_sample_indices(collection, model.scores_)]
    shapes = [path.vertices.tobytes() for path in collection.get_paths()]
    assert len(set(shapes)) == len(set(zip(batches, shapes, strict=True))) == 4
    assert get_legend_texts(ax) == ["k1", "k2", "k10", "batch", "0", "1", "2", "3"]
    assert get_legend_texts(dr.plot.scores(model, "kind", marker="kind")) == ["k1", "k2", "k10"]
    assert dr.plot.scores(model, marker="kind").get_legend().get_title().get_text() == "kind"


@pytest.mark.parametrize(
    ("palette", "expected"),
    [
        (["red", "blue", "black"], ["#ff0000", "#0000ff", "#000000"]),
        ("red, blue,#000000", ["#ff0000", "#0000ff", "#000000"]),
        ("Set1", list(map(to_hex, colormaps["Set1"].colors[:3]))),
        ("gray", ["#000000", "#808080", "#ffffff"]),
        ({"k10": "red", "k1": "blue"}, ["#0000ff", "#cfcfcf", "#ff0000"]),
        ("k10=red,k1=blue", ["#0000ff", "#cfcfcf", "#ff0000"]),
    ],
    ids=str,
)
def test_palette_colors_each_group(adata, model, palette, expected):
    (collection,) = dr.plot.scores(model, "kind", palette=palette).collections
    actual = get_colors_by_group(collection, model.scores_, adata.obs["kind"])
    assert actual == set(zip(["k1", "k2", "k10"], expected, strict=True))


def test_palette_of_a_numeric_annotation_is_a_scale(model):
    values = model.scores_[:, 0]
    (collection,) = dr.plot.scores(model, values, palette=["black", "white"]).collections
    expected = ((values - values.min()) / np.ptp(values))[
        find_sample_indices(collection, model.scores_)
    ]
    assert_allclose(collection.get_facecolors()[:, 0], expected, atol=0.01)


def test_labels_point_at_their_samples_without_overlap(adata):
    model = dr.PCA(2).fit(adata[::8])
    ax = dr.plot.scores(model, label=True)
    labels = get_labels(ax)
    assert_allclose([labels[name].xy for name in model.sample_names_], model.scores_)
    ax.figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in labels.values()]
    assert not any(left.overlaps(right) for left, right in combinations(boxes, 2))


def test_many_samples_are_labeled_by_group_by_extremity_or_by_request(adata, model):
    labels = get_labels(dr.plot.scores(model, label="kind"))
    assert_allclose(labels["k2"].xy, np.median(model.scores_[80:160, :2], axis=0))
    assert len(labels) == 3
    assert len(get_labels(dr.plot.scores(model, label="name"))) == 15
    assert get_labels(dr.plot.scores(model, label_samples=["c7", "c99"])).keys() == {"c7", "c99"}
    assert get_labels(dr.plot.scores(model, label="kind", label_samples="c99")).keys() == {"k2"}


@pytest.mark.parametrize("container", ["array", "frame", "anndata"])
def test_queries_are_drawn_over_their_reference(adata, model, container):
    scores = model.transform(adata.X[:5] + 1)
    query = {
        "array": scores,
        "frame": pd.DataFrame(scores),
        "anndata": anndata.AnnData(obs=adata.obs[:5][[]], obsm={"X_pca": scores}),
    }[container]
    ax = dr.plot.scores(query, "kind", reference=model, label=True)
    reference_points, query_points = ax.collections
    assert len(get_colors_by_group(reference_points, model.scores_, adata.obs["kind"])) == 3
    assert sorted(find_sample_indices(query_points, scores)) == [0, 1, 2, 3, 4]
    assert get_legend_texts(ax) == ["k1", "k2", "k10", "reference", "query"]
    assert len(get_labels(ax)) == 5


def test_query_and_reference_share_the_colors_of_an_annotation(adata, model):
    query = anndata.AnnData(obs=adata.obs[90:95], obsm={"X_pca": model.scores_[90:95]})
    reference_points, query_points = dr.plot.scores(query, "kind", reference=model).collections
    query_colors = get_colors_by_group(query_points, model.scores_, adata.obs["kind"])
    assert query_colors < get_colors_by_group(reference_points, model.scores_, adata.obs["kind"])
    assert len(dr.plot.pairs(query, "depth", reference=model)[0].collections) == 2


def test_reference_with_other_axes_is_rejected(adata, model):
    with pytest.raises(dr.InputError, match="not projected onto the model"):
        dr.plot.scores(dr.PCA(5).fit(adata[:100]), reference=model)
    with pytest.raises(dr.InputError, match="has 5 components"):
        dr.plot.scores(np.ones((3, 2)), reference=model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"marker": "barcode"}, "240 groups, but there are only 10"),
        ({"marker": "knd"}, "--marker .* Did you mean 'kind'"),
        ({"label": "knd"}, "--label .* Did you mean 'kind'"),
        ({"label": ["c1"]}, "label_samples"),
        ({"label_samples": ["c999"]}, "no sample 'c999'"),
        ({"color": "kind", "palette": "viridiss"}, "Did you mean 'viridis'"),
        ({"color": "kind", "palette": "red,blue"}, "2 colors, but there are 3 groups"),
        ({"color": "kind", "palette": {"k3": "red"}}, "no group 'k3'"),
        ({"color": "kind", "palette": ["red", "blu", "k"]}, "'blu' is not a color"),
        ({"color": "depth", "palette": {"1": "red"}}, "is numeric"),
        ({"palette": "a=red"}, "requires --color"),
        ({"kind": "scre"}, "Did you mean 'scree'"),
        ({"kind": "scree", "color": "kind"}, "no option color"),
        ({"width": 0}, "positive number"),
        ({"width": 900, "height": 600}, "are in inches"),
    ],
    ids=str,
)
def test_invalid_option_writes_no_file(model, tmp_path, options, message):
    with pytest.raises(dr.InputError, match=message):
        dr.plot.save_figure(model, tmp_path / "figure.png", **options)
    assert not list(tmp_path.iterdir())


def test_scree_marks_the_components_above_the_noise(rng):
    X = make_matrix_with_spectrum(rng, 200, 100, [90, 80, 70]) + rng.standard_normal((200, 100))
    ax = dr.plot.scree(dr.PCA(8).fit(X))
    assert get_legend_texts(ax) == ["3 above the noise"]
    assert ax.lines[0].get_xdata()[0] == 3.5
    assert get_legend_texts(dr.plot.scree(dr.PCA(2).fit(X))) == ["At least 2 above the noise"]


@pytest.mark.parametrize("suffix", ["pdf", "svg", "png"])
def test_saved_figure_is_reproducible_and_replaces_only_a_figure(model, tmp_path, suffix):
    path = tmp_path / f"figure.{suffix}"
    content = dr.plot.save_figure(model, path, "scree", dpi=50).read_bytes()
    assert not pyplot.get_fignums()
    with pytest.raises(dr.InputError, match="overwrite"):
        dr.plot.save_figure(model, path, "scree")
    assert dr.plot.save_figure(model, path, "scree", dpi=50, overwrite=True).read_bytes() == content
    path.write_text("notes")
    with pytest.raises(dr.InputError, match="a figure"):
        dr.plot.save_figure(model, path, "scree", overwrite=True)


def test_command_config_and_python_draw_the_same_figure(result_path, invoke_cli, tmp_path):
    options = {
        "color": "batch",
        "marker": "kind",
        "label": "kind",
        "width": 5,
        "height": 4,
        "dpi": 60,
    }
    flags = [text for name, value in options.items() for text in (f"--{name}", value)]
    invoke_cli(
        "plot", result_path, "-o", "a.png", "--palette", "1=red", "--components", "1,3", *flags
    )
    lines = [f"{name}: {value}" for name, value in options.items()]
    lines += ["task: plot", f"result: {result_path}", "output: b.png", "palette: {1: red}"]
    (tmp_path / "figure.yaml").write_text("\n".join([*lines, "components: [1, 3]"]))
    invoke_cli("run", "figure.yaml")
    path = dr.plot.save_figure(
        result_path, "c.png", components=(1, 3), palette={1: "red"}, **options
    )
    with Image.open(path) as image:
        assert image.size == (300, 240)
    assert (
        (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes() == path.read_bytes()
    )


@allow_warning("variance")
def test_report_names_the_depth_component_and_the_outlier(rng, tmp_path):
    depths = rng.lognormal(0, 0.7, (300, 1))
    counts = rng.poisson(depths * rng.lognormal(-1, 1, 200)).astype(np.float32)
    counts = np.pad(counts, [(0, 0), (0, 600)])  # Only one cell expresses the added genes.
    counts[17, 200:] = 1
    model = dr.PCA(4, recipe=["normalize_total", "log1p"]).fit(make_anndata(counts))
    page = dr.report(model, tmp_path / "report.html", marker="batch").read_text("utf-8")
    correlations = np.corrcoef(np.log(counts.sum(1)), model.scores_.T)[0, 1:]
    index = np.abs(correlations).argmax()
    assert f"PC{index + 1} follows sequencing depth" in page
    assert f"total counts is {correlations[index]:.2f}" in page
    z_scores = model.scores_[17] / model.scores_.std(0, ddof=1)
    index = np.abs(z_scores).argmax()
    assert f'<td>cell17</td><td>PC{index + 1}</td><td class="number">{z_scores[index]:.1f}' in page
    assert "outlier_score" not in dr.plot.association_table(model).index


def test_report_of_normal_scores_has_no_depth_component_and_no_outlier(rng, tmp_path):
    adata = make_anndata(rng.standard_normal((12, 50)))
    adata.obs["total_counts"] = rng.integers(1000, 2000, 12)
    page = dr.report(dr.PCA(10).fit(adata), tmp_path / "report.html").read_text("utf-8")
    assert "No leading component clearly follows" in page
    assert "for none of 12 samples" in page
