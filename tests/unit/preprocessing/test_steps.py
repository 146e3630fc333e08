"""Individual preprocessing steps and step sequences, compared with NumPy and scanpy."""

import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from helpers.common import (
    allow_dominant_samples,
    allow_raw_counts,
    assert_models_close,
    compute_reference_pca,
    compute_scanpy_pca,
    make_anndata,
    override_block_size,
    simulate_counts,
    write_adata,
)

ENCODINGS = [np.asarray, sp.csr_matrix, sp.csc_matrix]


def normalize_totals(X, target_sum):
    totals = X.sum(1, keepdims=True)
    return X * (target_sum or np.median(totals[totals > 0])) / np.where(totals == 0, 1, totals)


def scale_columns(X, center, max_value=np.inf):
    std = np.where(np.ptp(X, axis=0) > 0, X.std(0, ddof=1), 1)
    return np.clip((X - center * X.mean(0)) / std, -max_value if center else -np.inf, max_value)


# Each entry pairs a step with its NumPy equivalent. Count steps must precede scaling steps.
COUNT_STEPS = [
    ({"filter_samples": {"min_features": 6}}, lambda X: X[(X != 0).sum(1) >= 6]),
    ({"filter_samples": {"max_features": 15}}, lambda X: X[(X != 0).sum(1) <= 15]),
    ({"filter_features": {"min_samples": 8}}, lambda X: X[:, (X != 0).sum(0) >= 8]),
    ({"filter_features": {"min_counts": 5.5}}, lambda X: X[:, X.sum(0) >= 5.5]),
    (
        {"normalize_total": {"target_sum": 50, "check_counts": False}},
        lambda X: normalize_totals(X, 50),
    ),
    (
        {"normalize_total": {"target_sum": None, "check_counts": False}},
        lambda X: normalize_totals(X, None),
    ),
    ("log1p", np.log1p),
]
SCALING_STEPS = [
    ("scale", lambda X: scale_columns(X, True)),
    ({"scale": {"center": False}}, lambda X: scale_columns(X, False)),
    ({"scale": {"max_value": 0.8}}, lambda X: scale_columns(X, True, 0.8)),
    ({"scale": {"max_value": 2, "center": False}}, lambda X: scale_columns(X, False, 2)),
    ({"clip": {"min_value": 0.3}}, lambda X: np.maximum(X, 0.3)),
    ({"clip": {"max_value": 2.5}}, lambda X: np.minimum(X, 2.5)),
]


@pytest.mark.exhaustive
@settings(max_examples=250)
@given(
    seed=st.integers(0, 10**6),
    count_steps=st.lists(st.sampled_from(COUNT_STEPS), max_size=4),
    scaling_steps=st.lists(st.sampled_from(SCALING_STEPS), max_size=2),
    encode=st.sampled_from(ENCODINGS),
    estimator_class=st.sampled_from([dr.PCA, dr.TruncatedSVD]),
    method=st.sampled_from(["gram", "tsqr", "krylov"]),
    row_count=st.sampled_from([40, 120]),
    block_values=st.sampled_from([150, 10**6]),
)
@allow_raw_counts
@allow_dominant_samples
def test_any_step_sequence_matches_numpy(
    seed, count_steps, scaling_steps, encode, estimator_class, method, row_count, block_values
):
    rng = np.random.default_rng(seed)
    shape = row_count, 50
    X = (1 + rng.poisson(3, shape)) * (rng.random(shape) < rng.uniform(0.1, 0.4, 50))
    expected = X.astype(float)
    for _, apply_step in count_steps + scaling_steps:
        expected = apply_step(expected)
    recipe = [step for step, _ in count_steps + scaling_steps]
    with override_block_size(block_values), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The recipe dropped")
        model = estimator_class(2, recipe=recipe, method=method, tol=1e-9).fit(encode(X))
        assert_models_close(
            model, compute_reference_pca(expected, 2, center=estimator_class is dr.PCA), 1e-8
        )
        for encode_query in ENCODINGS:
            assert_allclose(model.transform(encode_query(X)), model.scores_, atol=1e-6)


@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize("use_float32", [False, True])
def test_scanpy_recipe_matches_scanpy(request, rng, small_blocks, encode, use_float32):
    if use_float32:
        request.getfixturevalue("float32_enabled")
    X = simulate_counts(rng, 300, 2600)
    X[5] = 0
    X[:, 7] = 0
    expected = compute_scanpy_pca(make_anndata(X), 10)
    model = dr.PCA(10, recipe="scanpy").fit(make_anndata(encode(X)))
    assert_array_equal(model.feature_names_, expected.var_names)
    assert_allclose(model.explained_variance_, expected.uns["pca"]["variance"], rtol=1e-4)
    assert_allclose(
        model.explained_variance_ratio_, expected.uns["pca"]["variance_ratio"], rtol=1e-4
    )
    assert_allclose(np.abs(model.scores_), np.abs(expected.obsm["X_pca"]), atol=0.01)


@pytest.mark.parametrize("flavor", ["seurat", "cell_ranger"])
@pytest.mark.parametrize("seed", range(3))
def test_variable_features_of_log_transformed_input(flavor, seed):
    import scanpy as sc

    X = simulate_counts(np.random.default_rng(seed), 1000, 800)
    adata = make_anndata(np.log1p(normalize_totals(X[:, X.sum(0) > 20].astype(float), 1e4)))
    sc.pp.highly_variable_genes(adata, flavor=flavor, n_top_genes=100)
    model = dr.PCA(2, recipe=[{"variable_features": {"n_top": 100, "flavor": flavor}}]).fit(adata)
    assert_array_equal(model.feature_names_, adata.var_names[adata.var.highly_variable])


def test_count_recipe_rejects_log_transformed_and_scaled_values(rng, tmp_path):
    X = simulate_counts(rng)
    log_values = np.log1p(normalize_totals(X, 1e4))
    for encode in ENCODINGS:
        for values in log_values, np.log2(1 + X), scale_columns(log_values, True):
            message = "negative" if values.min() < 0 else "logarithms"
            adata = make_anndata(encode(values), layers={"counts": X})
            with pytest.raises(dr.InputError, match=f"x.h5ad: .*{message}.*--layer counts"):
                dr.PCA(2, recipe="scanpy").fit(write_adata(adata, tmp_path / "x.h5ad"))
    assert dr.PCA(2, recipe="scanpy").fit(X * rng.uniform(0.8, 1.2, X.shape)).n_components_ == 2


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("scanpi", "unknown recipe 'scanpi'. Did you mean 'scanpy'"),
        (["log1P", "normalise_total"], "step 2: unknown step .* Did you mean 'normalize_total'"),
        ([{"scale": {"max": 3, "max_val": 3}}], "scale: unknown key 'max'"),
        ([{"scale": None, "max_value": 3}], "Indent a step's options"),
        ([{"variable_features": {"n_top": 0}}], "n_top: should be greater than or equal to 1"),
        (["scale", "log1p"], "log1p must come before scale"),
        (["filter_samples"], "set at least one of"),
        ([{"clip": {"min_value": 2, "max_value": 1}}], "min_value below max_value"),
        (["variable_features"], "expects logarithms"),
        (["log1p"], "needs values above -1"),
    ],
)
def test_invalid_recipes_raise(recipe, message):
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(1, recipe=recipe).fit([[500, -2], [0, 1], [3, 3]])


@pytest.mark.filterwarnings("ignore")
def test_variable_genes_match_published_table(reference_data):
    directory = reference_data / "single_cell/pbmc68k_reduced"
    raw = anndata.read_h5ad(directory / "legacy_pre0.7.h5ad").raw.to_adata()
    table = pd.read_csv(directory / "expected/seurat_hvg.csv", index_col=0)
    steps = [
        {"normalize_total": {"check_counts": False}},
        "log1p",
        {"variable_features": {"n_top": 100}},
    ]
    selected_genes = dr.PCA(2, recipe=steps).fit(raw).feature_names_
    assert set(selected_genes) == set(table.dispersions_norm.nlargest(100).index)


def test_steps_are_recomputed_in_float64_when_float32_is_inaccurate(rng, float32_enabled):
    X = (1e4 + rng.standard_normal((500, 20)) * np.geomspace(1, 0.02, 20)).astype(np.float32)
    model = dr.PCA(20, recipe=["log1p"]).fit(X)
    assert_models_close(model, compute_reference_pca(np.log1p(X.astype(float)), 20), 1e-7)
    assert_allclose(model.transform(X), model.scores_, atol=1e-10)


def test_sample_list_names_may_contain_spaces(rng, tmp_path):
    adata = make_anndata(rng.random((4, 3)))
    adata.obs_names = ["S1", "S1 rep2", "S2", "S3"]
    list_path = tmp_path / "out.txt"
    list_path.write_text("S1 rep2\n")
    model = dr.PCA(1, recipe=[{"select_samples": {"remove": list_path}}]).fit(adata)
    assert model.sample_names_.tolist() == ["S1", "S2", "S3"]


def test_filter_variants_rejects_count_data(rng):
    with pytest.raises(dr.InputError, match="filter_variants requires allele counts"):
        dr.PCA(1, recipe={"maf": 0.01}).fit(rng.poisson(3, (20, 5)))
