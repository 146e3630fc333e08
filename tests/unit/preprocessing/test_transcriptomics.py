"""Transcriptomics recipes, compared with scanpy, Seurat and DESeq2."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.stats import nbinom

import dimred_dask as dr
from dimred_dask.matrix import transforms
from dimred_dask.pipeline import runner
from dimred_dask.pipeline.config import parse_job
from dimred_dask.pipeline.config_files import load_job
from dimred_dask.preprocessing.dispersion_trend import (
    estimate_gene_dispersions,
    fit_dispersion_trend,
)
from helpers.common import (
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    override_block_size,
    simulate_counts,
    to_dense_float64,
    write_adata,
)

pytestmark = pytest.mark.filterwarnings("ignore")
ENCODINGS = [np.asarray, sp.csr_matrix, sp.csc_matrix]
LOG_NORMALIZE = ["normalize_total", "log1p"]


@pytest.fixture(autouse=True)
def small_blocks_and_slices(monkeypatch, request):
    """Split simulated inputs into several blocks, and densify each block in several slices."""
    if "reference_data" in request.fixturenames:
        yield
    else:
        monkeypatch.setattr(transforms, "MAX_DENSE_VALUES", 3000)
        with override_block_size(20_000):
            yield


@pytest.fixture
def count_data(rng):
    adata = make_anndata(
        simulate_counts(rng, 300, 500).astype(np.float64) * (rng.random((300, 500)) < 0.6)
    )
    gene_names = [f"mt-g{j}" if j < 20 else f"g{j}" for j in range(500)]
    adata.var_names = pd.Index(gene_names, dtype=object)
    adata.obs["run"] = pd.Categorical(rng.choice(["x", "y", "z"], 300))
    adata.obs["age"] = rng.normal(1e4, 3, 300)
    return adata


def encode_adata(adata, encode):
    return anndata.AnnData(encode(adata.X), adata.obs, adata.var)


def log_normalize(adata):
    adata = adata.copy()
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return adata


def assert_saved_model_reproduces_scores(model, adata, tmp_path):
    """Save and load `model`, then transform three fitted samples with reversed feature order."""
    model.save(tmp_path / "model.zarr", overwrite=True)
    scores = dr.load(tmp_path / "model.zarr").transform(adata[5:8, ::-1].copy())
    assert_allclose(scores, model.scores_[5:8], atol=1e-8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize("batch_key", [None, "run"])
@pytest.mark.parametrize(
    "flavor", ["seurat", "cell_ranger", "seurat_v3", "seurat_v3_paper", "pearson_residuals"]
)
def test_variable_genes_match_scanpy(count_data, encode, batch_key, flavor):
    # scanpy breaks ties between genes by rounding error. Fractional counts avoid ties.
    count_data.X = count_data.X * np.random.default_rng(1).uniform(0.9, 1.1, count_data.shape)
    count_data = count_data[:, (count_data.X > 0).sum(0) > 25].copy()
    options = {"flavor": flavor, "batch_key": batch_key}
    recipe = [*LOG_NORMALIZE, {"variable_features": {"n_top": 60, **options}}]
    expected = (
        log_normalize(count_data) if flavor in ("seurat", "cell_ranger") else count_data.copy()
    )
    preprocessing = sc.experimental.pp if "pearson" in flavor else sc.pp
    preprocessing.highly_variable_genes(expected, n_top_genes=60, **options)
    actual = dr.PCA(2, recipe=recipe).fit(encode_adata(count_data, encode)).feature_names_
    assert_array_equal(actual, expected.var_names[expected.var.highly_variable])


@pytest.mark.exhaustive
@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize("method", ["gram", "krylov", "tsqr"])
def test_pearson_residuals_match_scanpy(count_data, tmp_path, encode, method):
    recipe = [
        {"variable_features": {"flavor": "pearson_residuals", "n_top": 100}},
        "pearson_residuals",
    ]
    model = dr.PCA(4, recipe=recipe, method=method, tol=1e-9).fit(encode_adata(count_data, encode))
    expected = count_data.copy()
    sc.experimental.pp.recipe_pearson_residuals(expected, n_top_genes=100, n_comps=4)
    assert_models_close(
        model,
        compute_reference_pca(
            expected.uns["pearson_residuals_normalization"]["pearson_residuals_df"], 4
        ),
    )
    assert_saved_model_reproduces_scores(model, encode_adata(count_data, encode), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize("method", ["gram", "krylov"])
@pytest.mark.parametrize("covariates", [["total_counts", "pct_counts_mt", "age"], ["run"]])
@pytest.mark.parametrize("scale", [None, {}, {"max_value": 3}])
def test_regress_out_matches_scanpy(count_data, tmp_path, encode, method, covariates, scale):
    count_data.X[:, 30] = 0
    recipe = [
        *LOG_NORMALIZE,
        {"regress_out": {"covariates": covariates}},
        *([] if scale is None else [{"scale": scale}]),
    ]
    model = dr.PCA(4, recipe=recipe, method=method, tol=1e-9).fit(encode_adata(count_data, encode))
    expected = log_normalize(count_data)
    totals = count_data.X.sum(1)
    expected.obs["total_counts"] = totals
    expected.obs["pct_counts_mt"] = 100 * count_data.X[:, :20].sum(1) / totals
    sc.pp.regress_out(expected, covariates)
    if scale is not None:
        sc.pp.scale(expected, **scale)
    assert_models_close(model, compute_reference_pca(expected.X, 4), 1e-6)
    assert_saved_model_reproduces_scores(model, encode_adata(count_data, encode), tmp_path)


def test_regress_out_does_not_densify(count_data, monkeypatch):
    from dimred_dask.blocks import SparseBlock

    monkeypatch.setattr(SparseBlock, "to_dense", None)
    recipe = [*LOG_NORMALIZE, {"regress_out": {"covariates": "age"}}, "scale"]
    assert np.isfinite(
        dr.PCA(3, recipe=recipe).fit_transform(encode_adata(count_data, sp.csr_matrix))
    ).all()


def test_collinear_and_constant_covariates(rng):
    adata = make_anndata(rng.standard_normal((50, 6)))
    adata.obs = adata.obs.assign(a=adata.X[:, 0], b=2 * adata.X[:, 0] + 1, c=0.1)
    model = dr.PCA(3, recipe=[{"regress_out": {"covariates": ["a", "b", "c"]}}, "scale"]).fit(adata)
    design = np.column_stack([np.ones(50), adata.X[:, 0]])
    residuals = adata.X[:, 1:] - design @ np.linalg.lstsq(design, adata.X[:, 1:])[0]
    assert_allclose(
        model.explained_variance_,
        compute_reference_pca(residuals / residuals.std(0, ddof=1), 3).explained_variance_,
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("encode", ENCODINGS)
def test_seurat_lsi_and_expression_recipes_match_numpy(count_data, tmp_path, encode):
    data = encode_adata(count_data, encode)
    X = count_data.X
    values = log_normalize(count_data).X[:, X.any(0)]
    z_scores = np.minimum((values - values.mean(0)) / values.std(0, ddof=1), 10)
    assert_models_close(
        dr.PCA(3, recipe="seurat").fit(data[:, X.any(0)].copy()),
        compute_reference_pca(z_scores, 3, center=False),
    )

    weights = np.divide(len(X), X.sum(0), out=np.zeros(500), where=X.any(0))
    model = dr.PCA(3, recipe="lsi").fit(data)
    assert_models_close(
        model,
        compute_reference_pca(
            np.log1p(X / X.sum(1, keepdims=True) * weights * 1e4), 3, center=False
        ),
    )
    assert_saved_model_reproduces_scores(model, data, tmp_path)

    job = {"input": write_adata(data, tmp_path / "x.h5ad"), "output": tmp_path / "out.zarr", "k": 3}
    runner.run_job(parse_job(job | {"recipe": "expression", "log2": True, "n_top_genes": 50}))
    top_indices = np.sort(np.argsort(-np.log2(X + 1).var(0))[:50])
    assert_models_close(
        dr.load(tmp_path / "out.zarr"), compute_reference_pca(np.log2(X + 1)[:, top_indices], 3)
    )


def test_gene_selection_on_counts_does_not_change_totals(count_data):
    selection_step = {"variable_features": {"flavor": "vst", "n_top": 50}}
    selected_first = dr.PCA(3, recipe=[selection_step, *LOG_NORMALIZE]).fit(count_data)
    selected_last = dr.PCA(3, recipe=[*LOG_NORMALIZE, selection_step]).fit(count_data)
    assert_models_close(selected_first, selected_last)


@pytest.mark.parametrize("encode", ENCODINGS)
def test_filters_sample_selection_and_gene_list(count_data, tmp_path, encode):
    (tmp_path / "genes.txt").write_text("gene\n" + "\n".join(count_data.var_names[100:200]))
    flags = {
        "max_mito": 0.04,
        "min_counts": 100,
        "extract": tmp_path / "genes.txt",
        "recipe": LOG_NORMALIZE,
    }
    flags["where"] = {"run": ["x", "z"], "age": {"min": 9998}}
    path = write_adata(encode_adata(count_data, encode), tmp_path / "x.h5ad")
    runner.run_job(parse_job({"input": path, "output": tmp_path / "out.zarr", "k": 3, **flags}))
    totals = count_data.X.sum(1)
    sample_mask = (
        (count_data.X[:, :20].sum(1) <= 0.04 * totals)
        & (totals >= 100)
        & (count_data.obs.run != "y")
        & (count_data.obs.age >= 9998)
    )
    assert 10 < sample_mask.sum() < 150
    assert_models_close(
        dr.load(tmp_path / "out.zarr"),
        compute_reference_pca(log_normalize(count_data[sample_mask]).X[:, 100:200], 3),
    )


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"filter_mito": {"max_share": 5}}, "for 5%, use 0.05"),
        (
            {"filter_mito": {"max_share": 0.1, "prefix": "M:"}},
            "no feature whose name starts with M:",
        ),
        ({"regress_out": {"covariates": "rnu"}}, "no annotation 'rnu'.*'run'"),
        (
            {"regress_out": {"covariates": "incomplete"}},
            "1 sample.* no 'incomplete', such as cell7",
        ),
        (
            {"variable_features": {"batch_key": "singleton", "flavor": "vst"}},
            "'True' has one sample",
        ),
        ({"select_samples": {"where": {"run": "w"}}}, "'run' has no sample with the value 'w'"),
    ],
)
def test_invalid_step_options_raise(count_data, step, message):
    count_data.obs["singleton"] = np.arange(300) == 7
    count_data.obs["incomplete"] = np.where(count_data.obs.singleton, np.nan, count_data.obs.age)
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(2, recipe=[step]).fit(count_data)


@pytest.mark.parametrize("batch_size", [2, 3, 5])
@pytest.mark.parametrize("flavor", ["vst", "seurat", "cell_ranger", "pearson_residuals"])
def test_tiny_batch_with_tied_means(count_data, flavor, batch_size):
    count_data.obs["run"] = np.arange(300) < batch_size
    count_data.X[:batch_size] = count_data.X[:batch_size] > 0
    recipe = [
        *LOG_NORMALIZE,
        {"variable_features": {"flavor": flavor, "n_top": 50, "batch_key": "run"}},
    ]
    model = dr.PCA(2, recipe=recipe).fit(count_data)
    assert len(model.feature_names_) == 50
    assert np.isfinite(model.scores_).all()


@pytest.mark.parametrize("recipe", ["scanpy", "seurat", "pearson", "lsi", "bulk"])
def test_count_recipes_reject_transformed_values(count_data, rng, tmp_path, recipe):
    scaled = log_normalize(count_data)
    scaled.layers = {"counts": count_data.X, "scaled": scaled.X - 1}
    for layer in None, "scaled":
        with pytest.raises(dr.InputError, match="raw counts, with --layer counts;"):
            dr.PCA(2, recipe=recipe).fit(
                dr.open(write_adata(scaled, tmp_path / "x.h5ad"), layer=layer)
            )
    fractional_counts = count_data.X * rng.uniform(0.9, 1.1, count_data.shape)
    assert dr.PCA(2, recipe=recipe).fit(fractional_counts).n_samples_ == 300


@pytest.mark.parametrize("encode", ENCODINGS[1:])
@pytest.mark.parametrize("recipe", ["scanpy", "seurat", "pearson", "lsi"])
def test_unfiltered_droplet_matrix_raises(count_data, rng, recipe, encode):
    X = encode(rng.permutation(np.vstack([count_data.X, rng.poisson(0.004, (1000, 500))])))
    with pytest.raises(dr.InputError, match="unfiltered droplet.*--min-genes.*filter_samples"):
        dr.PCA(2, recipe=recipe).fit(X)
    steps = parse_job({"input": "x", "output": "y", "recipe": recipe, "max_genes": 900}).recipe
    with pytest.raises(dr.InputError, match="unfiltered droplet"):
        dr.PCA(2, recipe=steps.to_config()).fit(X)
    steps = parse_job({"input": "x", "output": "y", "recipe": recipe, "min_genes": 20}).recipe
    assert dr.PCA(2, recipe=steps.to_config()).fit(X).n_samples_ == 300


def test_dispersions_maximize_adjusted_likelihood(rng):
    size_factors = rng.lognormal(0, 0.3, 40)
    means = np.geomspace(5, 3000, 600)
    sizes = 1 / (0.05 + 2 / means)
    values = rng.negative_binomial(sizes, sizes / (sizes + size_factors[:, None] * means)).astype(
        float
    )
    dispersions = estimate_gene_dispersions(values, size_factors)
    for gene in 0, 300, 599:
        gene_counts = values[:, gene]
        mu = size_factors * np.mean(values[:, gene] / size_factors)

        def compute_loss(alpha, gene_counts=gene_counts, mu=mu):
            log_likelihood = nbinom.logpmf(gene_counts, 1 / alpha, 1 / (1 + alpha * mu)).sum()
            return np.log(np.sum(mu / (1 + alpha * mu))) / 2 - log_likelihood

        assert dispersions[gene] == pytest.approx(
            minimize_scalar(compute_loss, bounds=(1e-4, 5), method="bounded").x, 5e-3
        )
    assert_allclose(fit_dispersion_trend(means, dispersions), (0.05, 2), 0.1)


@pytest.mark.parametrize("encode", ENCODINGS)
def test_bulk_recipe_transforms_new_samples(rng, tmp_path, encode):
    means = rng.lognormal(4, 1.5, 700) * rng.lognormal(0, 0.4, (12, 1))
    adata = make_anndata(encode(rng.negative_binomial(10, 10 / (10 + means))))
    model = dr.PCA(3, recipe="bulk").fit(adata)
    assert_models_close(model, dr.PCA(3, recipe="bulk").fit(to_dense_float64(adata.X)))
    assert_saved_model_reproduces_scores(model, adata, tmp_path)
    triple_depth = make_anndata(3 * adata.X)
    assert_allclose(model.transform(triple_depth), model.scores_, atol=1e-9)
    with pytest.raises(dr.InputError, match="no counts, such as 12"):
        dr.PCA(3, recipe="bulk").fit(np.vstack([to_dense_float64(adata.X), np.zeros(700)]))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "recipe",
    [
        "seurat",
        "pearson",
        "lsi",
        "bulk",
        [*LOG_NORMALIZE, {"regress_out": {"covariates": ["run", "total_counts"]}}, "scale"],
    ],
    ids=str,
)
def test_streams_support_every_recipe(count_data, tmp_path, recipe):
    data = encode_adata(count_data, sp.csr_matrix)
    stream = dr.Stream.init(tmp_path, data[:200].copy(), n_components=3, recipe=recipe)
    stream.append(data[200:].copy())
    assert_models_close(stream.snapshot(), dr.PCA(3, recipe=recipe).fit(data), 1e-6)
    model = stream.model()
    # The explained variances equal the score variances only if the model includes every row.
    assert_allclose(model.transform(data).var(0, ddof=1), model.explained_variance_, 1e-8)


def test_seurat_recipe_matches_published_results(reference_data, tmp_path):
    directory = reference_data / "single_cell/pbmc3k"
    overrides = f"input={directory / 'counts.h5ad'}", f"output={tmp_path / 'out.zarr'}"
    runner.run_job(load_job(Path(__file__).parents[3] / "configs/seurat_pbmc3k.yaml", overrides))
    model = dr.load(tmp_path / "out.zarr")
    assert model.n_samples_ == 2638
    expected = pd.read_csv(directory / "expected/seurat_stdev.tsv", sep="\t").stdev
    assert_allclose(np.sqrt(model.explained_variance_[:6]), expected, 0.003)

    table = pd.read_csv(directory / "expected/seurat_hvg_v3.csv.gz", index_col=0)
    actual = dr.PCA(2, recipe="seurat").fit(directory / "counts.h5ad").feature_names_
    assert set(actual) == set(table["variance.standardized"].nlargest(2000).index)

    adata = anndata.read_h5ad(directory / "counts.h5ad")
    adata.obs["dummy"] = np.minimum(np.arange(adata.n_obs) // 500, 4)
    recipe = [{"variable_features": {"flavor": "vst", "batch_key": "dummy"}}]
    expected = set(pd.read_csv(directory / "expected/seurat_hvg_v3_batch.csv").x)
    # The remaining genes are tied at the selection cutoff.
    assert len(expected & set(dr.PCA(2, recipe=recipe).fit(adata).feature_names_)) >= 1990


def test_bulk_recipe_matches_deseq2(reference_data):
    directory = reference_data / "bulk/r_write_table_lepto"
    model = dr.PCA(4, recipe="bulk").fit(dr.open(directory / "counts_raw.csv", samples="columns"))
    ratios = pd.read_csv(directory / "expected/deseq2_variance.tsv", sep="\t").variance_ratio
    assert_allclose(model.explained_variance_ratio_, ratios, atol=1e-4)
    expected = pd.read_csv(directory / "expected/deseq2_scores.tsv", sep="\t").filter(like="PC")
    assert_allclose(np.abs(model.scores_), np.abs(expected), atol=0.02)
    with pytest.raises(dr.InputError, match="raw counts"):
        dr.PCA(4, recipe="bulk").fit(dr.open(directory / "counts_vst_norm.csv", samples="columns"))
