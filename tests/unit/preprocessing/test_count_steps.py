"""The shifted centered log-ratio, the quality metrics, and regression with a protected design."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.blocks import COLUMNS, ROWS, SparseBlock
from dimred_dask.blocks.corrected import LowRankCorrectedBlock
from dimred_dask.kernels.sparse import compute_row_subset_sums
from dimred_dask.preprocessing.centered_block import SampleCenteredBlock
from helpers.common import assert_models_close, compute_reference_pca

ENCODINGS = [np.asarray, sp.csr_array, sp.csc_array]
MITOCHONDRIAL_GENES = [3, 4, 90]


@pytest.fixture
def counts(rng):
    means = rng.gamma(0.3, 1, (4, 150))[np.arange(120) % 4] * rng.uniform(0.3, 2, (120, 1))
    return rng.poisson(means * rng.gamma(4, 0.25, means.shape)).astype(np.float64)


def create_adata(values, encode=np.asarray, **annotations):
    adata = anndata.AnnData(encode(values))
    adata.var_names = [
        f"mt-{index}" if index in MITOCHONDRIAL_GENES else f"gene{index}"
        for index in range(values.shape[1])
    ]
    for name, column in annotations.items():
        adata.obs[name] = column
    return adata


def compute_log_ratios(counts, alpha):
    logarithms = np.log(counts + 1 / (4 * alpha))
    return logarithms - logarithms.mean(1, keepdims=True)


@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize("method", ["gram", "krylov", "tsqr"])
def test_shifted_clr_matches_scanpy(counts, tmp_path, encode, method):
    import scanpy as sc

    expected = sc.pp.normalize_shifted_clr(create_adata(counts), out=True)
    adata = create_adata(counts, encode)
    model = dr.PCA(3, recipe="shifted_clr", method=method, tol=1e-9).fit(adata)
    assert_models_close(model, compute_reference_pca(expected, 3))
    model.save(tmp_path / "model.zarr")
    scores = dr.load(tmp_path / "model.zarr").transform(adata[:7].copy())
    assert_allclose(scores, (expected[:7] - expected.mean(0)) @ model.components_.T, atol=1e-9)


@pytest.mark.parametrize("encode", ENCODINGS)
def test_shifted_clr_centers_over_all_genes_before_later_steps(counts, encode):
    batches = np.arange(120) % 3
    adata = create_adata(counts, encode, batch=batches)
    recipe = [
        {"shifted_clr": {"alpha": 0.3}},
        {"variable_features": {"flavor": "variance", "n_top": 40}},
        {"regress_out": {"covariates": "batch"}},
        {"scale": {"max_value": 2}},
    ]
    values = compute_log_ratios(counts, 0.3)
    values = values[:, np.sort(np.argsort(-values.var(0))[:40])]
    for batch in range(3):
        values[batches == batch] -= values[batches == batch].mean(0)
    expected = np.clip(values / values.std(0, ddof=1), -2, 2)
    assert_models_close(dr.PCA(3, recipe=recipe).fit(adata), compute_reference_pca(expected, 3))


def test_shifted_clr_corrects_the_means_for_absent_genes(counts):
    adata = create_adata(counts, sp.csr_array)
    model = dr.PCA(3, recipe=[{"shifted_clr": {"alpha": 0.3}}]).fit(adata)
    is_present = np.arange(150) >= 20
    logarithms = np.log1p(1.2 * counts)
    present_fraction = logarithms[:, is_present].sum() / logarithms.sum()
    means = logarithms[:, is_present].sum(1, keepdims=True) / (150 * present_fraction)
    expected = (logarithms - means - model.mean_)[:, is_present] @ model.components_.T[is_present]
    with pytest.warns(dr.DimredWarning, match="lacks 20 of the 150"):
        assert_allclose(model.transform(adata[:, is_present].copy()), expected, atol=1e-9)


def test_shifted_clr_allows_gene_selection_on_the_counts(counts):
    adata = create_adata(counts, sp.csr_array)
    selection = {"variable_features": {"flavor": "vst", "n_top": 40}}
    genes = dr.PCA(2, recipe=["normalize_total", "log1p", selection]).fit(adata).feature_names_
    model = dr.PCA(3, recipe=[{"shifted_clr": {"alpha": 0.3}}, selection]).fit(adata)
    expected = compute_log_ratios(counts, 0.3)[:, adata.var_names.isin(genes)]
    assert_models_close(model, compute_reference_pca(expected, 3))


@pytest.mark.parametrize("encode", [sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("method", ["gram", "krylov"])
def test_shifted_clr_does_not_densify_blocks(counts, monkeypatch, encode, method):
    monkeypatch.setattr(LowRankCorrectedBlock, "values", property(lambda _: pytest.fail("dense")))
    model = dr.PCA(3, recipe="shifted_clr", method=method).fit(encode(counts))
    assert model.scores_.shape == (120, 3)


@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
def test_centered_block_is_restored_from_its_slices_and_arrays(counts, axis):
    means = counts.mean(1 - axis)
    block = SampleCenteredBlock.from_means(
        SparseBlock.from_scipy(sp.csr_array(counts)), axis, means
    )
    halves = [block.slice_rows(0, 50).transpose(), block.slice_rows(50, 120).transpose()]
    joined = SampleCenteredBlock.concatenate(halves, COLUMNS)
    restored = SampleCenteredBlock.from_arrays(joined.shape, joined.to_arrays())
    assert_allclose(restored.to_dense().T, counts - np.expand_dims(means, 1 - axis))


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        ("shifted_clr", np.sign, "cannot estimate the overdispersion"),
        ("shifted_clr", np.log1p, "shifted_clr needs raw counts"),
        (["shifted_clr", "log1p"], np.asarray, "log1p cannot follow shifted_clr"),
        (["shifted_clr", "variable_features"], np.asarray, "flavor seurat .* cannot follow"),
    ],
)
def test_shifted_clr_rejects_unsuitable_values_and_steps(counts, recipe, change, message):
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(2, recipe=recipe).fit(change(counts))


@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize(
    "recipe",
    [
        *({"name": name, "n_top_genes": 30} for name in ("scanpy", "seurat", "pearson")),
        *({"name": name} for name in ("lsi", "shifted_clr", ["pearson_residuals"])),
    ],
    ids=lambda recipe: str(recipe["name"]),
)
def test_count_recipes_keep_quality_metrics_of_all_genes(counts, encode, recipe):
    min_genes = int(np.median(np.count_nonzero(counts, axis=1)))
    model = dr.PCA(2, recipe=recipe | {"min_genes": min_genes}).fit(create_adata(counts, encode))
    kept = counts[np.count_nonzero(counts, axis=1) >= min_genes]
    result = model.to_xarray()
    assert_array_equal(result["total_counts"], kept.sum(1))
    assert_array_equal(result["feature_count"], np.count_nonzero(kept, axis=1))
    assert_allclose(result["mito_fraction"], kept[:, MITOCHONDRIAL_GENES].sum(1) / kept.sum(1))


def test_bulk_recipe_keeps_exact_library_sizes(rng):
    counts = rng.negative_binomial(5, 1 / np.geomspace(2, 2e5, 300), (8, 300))
    result = dr.PCA(2, recipe="bulk").fit(dr.open(counts, samples="rows")).to_xarray()
    assert_array_equal(result["total_counts"], counts.sum(1))
    assert "mito_fraction" not in result.coords


def test_mitochondrial_fraction_uses_the_prefix_of_the_filter(counts):
    recipe = [
        {"filter_mito": {"max_share": 1, "prefix": "gene14"}},
        {"select_features": {"remove": ["gene0", "gene14"]}},
        "normalize_total",
    ]
    result = dr.PCA(2, recipe=recipe).fit(create_adata(counts, sp.csr_array)).to_xarray()
    totals = counts.sum(1) - counts[:, [0, 14]].sum(1)
    assert_allclose(result["mito_fraction"], counts[:, 140:].sum(1) / totals)


def test_subset_sums_allow_unsorted_indices_and_empty_rows(counts, rng):
    counts[[0, 50, 51, 119]] = 0
    order = rng.permutation(150)
    block = SparseBlock.from_scipy(sp.csr_array(counts)[:, order])
    mask = np.isin(np.arange(150), [70, 72])
    sums = compute_row_subset_sums(*block.to_arrays(), mask)
    assert_array_equal(sums, counts[:, order][:, mask].sum(1))


@pytest.fixture
def design(rng):
    """An unbalanced design, in which the batches and the RIN are correlated with the condition."""
    condition = np.arange(120) % 3
    batch = np.where(rng.random(120) < 0.6, condition, rng.integers(4, size=120))
    return pd.DataFrame(
        {
            "condition": np.array(["control", "low", "high"])[condition],
            "age": rng.uniform(20, 80, 120),
            "batch": batch,
            "rin": condition + rng.normal(size=120),
        }
    )


@pytest.mark.parametrize("encode", ENCODINGS)
def test_protected_regression_subtracts_only_the_covariate_effects(counts, design, encode):
    counts[:, 0] = design["batch"]  # Nothing is left of this feature.
    counts[:, 1] = design["age"]  # The regression explains this feature, but must not remove it.
    protected = pd.get_dummies(design[["condition", "age"]]).to_numpy(float)
    removed = pd.get_dummies(design[["batch", "rin"]], columns=["batch"], drop_first=True)
    removed = removed.to_numpy(float)
    coefficients = np.linalg.lstsq(np.hstack([removed, protected]), counts)[0]
    expected = counts - removed @ coefficients[: removed.shape[1]]

    recipe = {"name": "none", "regress_out": ["batch", "rin"], "protect": ["condition", "age"]}
    columns = {name: column.to_numpy() for name, column in design.items()}
    model = dr.PCA(3, recipe=recipe, tol=1e-9).fit(create_adata(counts, encode, **columns))
    assert_models_close(model, compute_reference_pca(expected, 3))
    # New samples need only the covariates.
    unlabeled = create_adata(counts, encode, batch=columns["batch"], rin=columns["rin"])
    assert_allclose(model.transform(unlabeled), model.scores_, atol=1e-9)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"regress_out": "donor", "protect": "condition"}, "donor cannot be separated.*condition"),
        ({"regress_out": "batch", "protect": "batch"}, "both a covariate"),
        ({"protect": "condition"}, "protect needs covariates to remove"),
        ({"regress_out": "batch", "protect": "conditon"}, "no annotation 'conditon'.*condition"),
    ],
)
def test_protected_regression_rejects_invalid_designs(counts, design, recipe, message):
    columns = {name: column.to_numpy() for name, column in design.items()}
    adata = create_adata(counts, donor=np.arange(120) % 6, **columns)
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(2, recipe=recipe).fit(adata)
