"""The functions of `dr.plot`, checked through the Matplotlib artists that they create."""

import anndata
import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.storage import result_group
from helpers.common import allow_raw_counts


def get_points(ax):
    return np.asarray(ax.collections[0].get_offsets())


def get_colors(ax):
    return np.array([to_hex(color) for color in ax.collections[0].get_facecolors()])


def find_sample_indices(ax, x):
    """Return the sample index of each drawn point, given the x-coordinates of all samples."""
    order = np.argsort(x)
    return order[np.searchsorted(x[order], get_points(ax)[:, 0])]


def get_legend_styles(ax):
    """Return the color and marker of each legend entry by label."""
    legend = ax.get_legend()
    return {
        text.get_text(): (to_hex(handle.get_color()), handle.get_marker())
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True)
    }


def get_texts(labels):
    return [label.get_text() for label in labels]


def make_anndata_with_scores(scores):
    """Return an AnnData with `scores` under scanpy's PCA keys."""
    return anndata.AnnData(
        obs=pd.DataFrame(index=np.arange(len(scores)).astype(str)),
        obsm={"X_pca": scores},
        uns={"pca": {"variance_ratio": np.full(scores.shape[1], 0.1)}},
    )


def test_scree_shows_explained_and_cumulative_variance(model):
    figure, ax = pyplot.subplots()
    assert dr.plot.scree(model, ax=ax) is ax
    percentages = 100 * model.explained_variance_ratio_
    assert_allclose([bar.get_height() for bar in ax.patches], percentages)
    assert_allclose(figure.axes[1].lines[0].get_ydata(), percentages.cumsum())


@pytest.mark.parametrize("result_type", ["estimator", "path", "loaded", "dataset", "anndata"])
def test_every_result_type_gives_the_same_plots(adata, model, result_path, result_type):
    adata_with_pca = adata.copy()
    adata_with_pca.obsm["X_pca"] = model.scores_
    adata_with_pca.varm["PCs"] = model.components_.T
    adata_with_pca.uns["pca"] = {"variance_ratio": model.explained_variance_ratio_}
    result = {
        "estimator": model,
        "path": str(result_path),
        "loaded": dr.load(result_path),
        "dataset": xr.open_zarr(result_path).rename(sample="cell"),
        "anndata": adata_with_pca,
    }[result_type]
    ax = dr.plot.scores(result, color="kind", components=(3, 1))
    indices = find_sample_indices(ax, model.scores_[:, 2])
    styles = get_legend_styles(ax)
    assert sorted(indices) == list(range(len(adata)))
    assert_array_equal(get_points(ax), model.scores_[indices][:, [2, 0]])
    assert list(styles) == ["k1", "k2", "k10"]
    assert list(get_colors(ax)) == [styles[level][0] for level in adata.obs["kind"].iloc[indices]]
    assert ax.get_xlabel() == f"PC3 ({model.explained_variance_ratio_[2]:.1%})"

    ax = dr.plot.loadings(result, 2, top=2)
    bar_widths = [bar.get_width() for bar in ax.patches]
    width_by_label = dict(zip(get_texts(ax.get_yticklabels()), bar_widths, strict=True))
    assert len(width_by_label) == 2
    assert width_by_label["GENE1"] == model.components_[1, 1]
    # The first gene has no symbol.
    assert get_texts(dr.plot.loadings(result, top=1).get_yticklabels()) == ["id0"]


@allow_raw_counts
def test_colors_stay_aligned_after_a_sample_filter(adata):
    count_data = adata.copy()
    count_data.X = np.abs(count_data.X).round()
    model = dr.PCA(2, recipe=[{"filter_samples": {"min_counts": 26}}]).fit(count_data)
    kept_obs = count_data.obs[count_data.X.sum(1) >= 26]
    ax = dr.plot.scores(model, "batch")
    assert 0 < len(get_points(ax)) == len(kept_obs) < len(adata)
    batches = kept_obs["batch"].iloc[find_sample_indices(ax, model.scores_[:, 0])]
    styles = get_legend_styles(ax)
    assert list(get_colors(ax)) == [styles[str(batch)][0] for batch in batches]


def test_numeric_color_has_a_colorbar_and_draws_missing_values_first(adata, model):
    ax = dr.plot.scores(model, "depth")
    depth = adata.obs["depth"].to_numpy()[find_sample_indices(ax, model.scores_[:, 0])]
    assert np.isnan(depth[:24]).all()
    assert set(get_colors(ax)[:24]) == {get_legend_styles(ax)["no value"][0]}
    assert get_colors(ax)[np.nanargmax(depth)] == to_hex(matplotlib.colormaps["viridis"](1.0))
    assert ax.figure.axes[1].get_ylabel() == "depth"


@pytest.mark.parametrize(
    ("color", "expected_labels"),
    [
        (["b", None, "a"] * 80, ["a", "b", "no value"]),
        (np.arange(240) < 9, ["False", "True"]),
        (pd.Series([10, 2, None] * 80, dtype="Int64"), ["2", "10", "no value"]),
        (np.full(240, np.nan), ["no value"]),
        (np.full(240, 0.5), ["0.5"]),
        (xr.DataArray(np.array(["x", "y"] * 120, "T")), ["x", "y"]),
    ],
)
def test_color_accepts_one_value_per_sample(model, color, expected_labels):
    assert list(get_legend_styles(dr.plot.scores(model, color))) == expected_labels


def test_color_series_is_aligned_by_index(adata, model):
    barcodes = adata.obs["barcode"]
    expected_colors = get_colors(dr.plot.scores(model, barcodes))
    assert len(set(expected_colors)) > 1
    assert_array_equal(get_colors(dr.plot.scores(model, barcodes[::-1])), expected_colors)


def test_scores_finds_a_pca_under_key_added(adata):
    result = anndata.AnnData(adata.X)
    dr.pca(result, 3, key_added="custom")
    assert set(get_points(dr.plot.scores(result))[:, 0]) == set(result.obsm["custom"][:, 0])


def test_up_to_40_levels_have_distinct_styles(model):
    ax = dr.plot.scores(model, [f"g{i % 40}" for i in range(240)])
    assert len(set(get_legend_styles(ax).values())) == 40
    assert len({len(path.vertices) for path in ax.collections[0].get_paths()}) > 1
    assert list(get_legend_styles(dr.plot.scores(model, "barcode")))[20:] == ["220 other levels"]


def test_downsampling_keeps_outliers_and_rare_groups_and_shuffles_the_rest(rng):
    scores = rng.standard_normal((200_000, 2))
    scores[77] = 9, -9
    groups = np.repeat(["rare", "first", "second"], [10, 99_995, 99_995])
    ax = dr.plot.scores(make_anndata_with_scores(scores), groups)
    indices = find_sample_indices(ax, scores[:, 0])
    marker_areas = ax.collections[0].get_sizes()
    assert len(indices) < 60_000
    assert 77 in indices
    assert sorted(indices[-10:]) == list(range(10))
    assert marker_areas[-1] > 4 * marker_areas[0]
    assert np.mean(groups[indices[-2000:]] == "first") == pytest.approx(0.5, abs=0.05)


def test_large_plot_without_color_is_shaded_by_density(rng):
    ax = dr.plot.scores(make_anndata_with_scores(rng.standard_normal((50_000, 2))))
    lightness = ax.collections[0].get_facecolors()[:, :3].sum(1)
    radius = np.hypot(*get_points(ax).T)
    assert lightness[radius < 1].max() < lightness[radius > 3].min()


def test_legend_labels_are_literal_and_fit_the_figure(model):
    levels = ["_hidden", r"$\broken{$", "start" + "w" * 300 + "end"]
    ax = dr.plot.scores(model, pd.Series(levels * 80, name="$x^$"))
    ax.figure.canvas.draw()
    mathtext_label, underscore_label, long_label = get_legend_styles(ax)
    assert [underscore_label, mathtext_label] == levels[:2]
    assert (long_label[:5], long_label[-3:], len(long_label)) == ("start", "end", 32)
    legend_box = ax.get_legend().get_window_extent()
    assert ax.bbox.x1 <= legend_box.x0 < legend_box.x1 <= ax.figure.bbox.x1


def test_pairs_draws_every_pair_of_components(model):
    panels = dr.plot.pairs(model, "kind", (1, 2, 4))
    for panel, columns in zip(panels, [[0, 1], [0, 3], [1, 3]], strict=True):
        indices = find_sample_indices(panel, model.scores_[:, columns[0]])
        assert_array_equal(get_points(panel), model.scores_[indices][:, columns])
    assert panels[2].get_xlabel().startswith("PC2")
    assert panels[1].get_ylabel().startswith("PC4")


def test_single_component_is_drawn_against_the_sample_number(adata):
    model = dr.TruncatedSVD(1).fit(adata)
    ax = dr.plot.scores(model)
    x, sample_numbers = get_points(ax).T
    assert_array_equal(x, model.scores_[sample_numbers.astype(int) - 1, 0])
    assert ax.get_xlabel().startswith("SV1 (")


def test_genome_sorts_chromosomes_and_shades_the_dominant_region(genotype_model):
    ax = dr.plot.genome(genotype_model)
    assert get_texts(ax.get_xticklabels()) == ["1", "2", "10"]
    x, y = get_points(ax)[np.argsort(get_points(ax)[:, 0])].T
    assert_array_equal(y, genotype_model.components_[0].reshape(3, 100)[::-1].ravel())
    (region,) = ax.patches
    is_shaded = (x >= region.get_x()) & (x <= region.get_x() + region.get_width())
    assert set(range(130, 170)) <= set(np.flatnonzero(is_shaded)) <= set(range(100, 200))


def test_convergence_shows_error_history_and_tolerance(rng, model):
    krylov_model = dr.PCA(3, method="krylov").fit(rng.standard_normal((300, 200)))
    error_line, tolerance_line = dr.plot.convergence(krylov_model).lines
    history = krylov_model.report_["accuracy"]["history"]
    assert len(history) > 1
    assert_allclose(error_line.get_ydata(), history, atol=1e-15)
    assert tolerance_line.get_ydata()[0] == 1e-3
    assert len(dr.plot.convergence(model).lines[0].get_ydata()) == 1


def test_drift_matches_the_stream_history(stream):
    ax = dr.plot.drift(stream)
    appends = stream.status()["history"][1:]
    assert [bar.get_height() for bar in ax.patches] == [record["turn"] for record in appends]
    percentages = ax.figure.axes[1].lines[0].get_ydata()
    assert_allclose(percentages, [100 * record["explained"] for record in appends])


def test_associations_match_least_squares(adata, model, monkeypatch):
    monkeypatch.setattr(result_group, "_CHUNK_VALUES", 350)
    table = dr.plot.association_table(model)
    assert list(table.index) == ["kind", "depth", "batch", "site"]
    for name, adjusted_r2 in table.iterrows():
        values = adata.obs[name].dropna()
        scores = model.scores_[adata.obs[name].notna()]
        design = np.vander(values, 2) if name == "depth" else pd.get_dummies(values).to_numpy(float)
        residual_variance = np.linalg.lstsq(design, scores)[1] / (len(values) - design.shape[1])
        expected = (1 - residual_variance / scores.var(0, ddof=1)).clip(0)
        assert_allclose(adjusted_r2, expected, atol=1e-10)
    ax = dr.plot.associations(model, (1, 3))
    assert_allclose(ax.images[0].get_array(), 100 * table[["PC1", "PC3"]])
    assert get_texts(ax.get_yticklabels()) == list(table.index)


def test_associations_are_invariant_to_scale_and_offset(rng):
    result = make_anndata_with_scores(rng.standard_normal((50, 2)) + 1e8)
    first_component = result.obsm["X_pca"][:, 0] - 1e8
    result.obs["tiny"] = first_component * 1e-200
    result.obs["huge"] = first_component * 1e200
    assert_allclose(dr.plot.association_table(result)["PC1"], [1, 1])


def test_invalid_arguments_raise_before_a_figure_is_created(model, result_path, stream, adata):
    without_first_component = xr.open_zarr(result_path).sel(component=[2, 3])
    with_nan_scores = make_anndata_with_scores(np.full((3, 2), np.nan))
    for call, message in [
        (lambda: dr.plot.scores(model, "knid"), "no sample annotation 'knid'.*Did you mean 'kind'"),
        (lambda: dr.plot.scores(model, [1, 2]), "240 samples"),
        (lambda: dr.plot.scores(model, components=(0, 1)), "numbered from 1"),
        (lambda: dr.plot.scores(model, components=(1, 2, 3)), "Use plot.pairs"),
        (lambda: dr.plot.pairs(model, components=2), "at least two components"),
        (lambda: dr.plot.loadings(model, 6), "no component 6.*from 1 to 5"),
        (lambda: dr.plot.loadings(model, top=0), "positive integer"),
        (lambda: dr.plot.genome(model), "chromosome and position"),
        (lambda: dr.plot.drift(model), "not a stream"),
        (lambda: dr.plot.scores(stream), "snapshot"),
        (lambda: dr.plot.scores(dr.PCA(2).partial_fit(adata)), "stores no scores"),
        (lambda: dr.plot.scree(dr.PCA()), "Pass a fitted"),
        (lambda: dr.plot.scores(with_nan_scores), "missing scores"),
        (lambda: dr.plot.scree(adata), "Run pca"),
        (lambda: dr.plot.scree(without_first_component), "leading components"),
    ]:
        with pytest.raises(dr.InputError, match=message):
            call()
    assert not pyplot.get_fignums()
