"""Accuracy of the certified methods, and their behavior when `tol` cannot be met."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimred_dask as dr
from dimred_dask.decomposition.operator import BlockOperator
from dimred_dask.solvers import krylov
from dimred_dask.solvers.lanczos import iterate_block_lanczos
from dimred_dask.solvers.tall_products import TallProducts
from helpers.common import (
    CERTIFIED_METHODS,
    allow_dominant_samples,
    assert_models_close,
    compute_reference_pca,
    make_low_rank_matrix,
    make_matrix_with_spectrum,
    override_block_size,
)
from helpers.genotypes import write_bed

ENCODINGS = [np.asarray, sp.csr_array, sp.csc_array, lambda X: da.from_array(X, (23, 17))]


@settings(max_examples=120)
@given(
    seed=st.integers(0, 10**6),
    shape=st.tuples(st.integers(6, 150), st.integers(4, 150)),
    density=st.sampled_from([0.25, 1]),
    encode=st.sampled_from(ENCODINGS),
    method=st.sampled_from(CERTIFIED_METHODS),
    estimator_class=st.sampled_from([dr.PCA, dr.TruncatedSVD]),
    block_values=st.sampled_from([100, 2000, 10**6]),
    k=st.integers(1, 3),
)
@allow_dominant_samples
def test_certified_methods_on_noisy_data_of_any_shape(
    seed, shape, density, encode, method, estimator_class, block_values, k
):
    X = make_low_rank_matrix(np.random.default_rng(seed), *shape, density)
    X[:4, :4] += np.diag([4, 3, 2, 1])  # Ensure rank >= k even for a small sparse matrix.
    with override_block_size(block_values):
        model = estimator_class(k, method=method, tol=1e-9).fit(encode(X))
        assert_allclose(np.asarray(model.transform(encode(X))), model.scores_, atol=1e-6)
    assert_models_close(
        model, compute_reference_pca(X, k, center=estimator_class is dr.PCA), 1e-8, 1e-5
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("encode", ENCODINGS[:3])
@pytest.mark.parametrize("shape", [(2000, 400), (400, 2000)])
@pytest.mark.parametrize("memory", ["20MB", "1GB"])
@allow_dominant_samples
def test_krylov_reported_error_bounds_residuals(rng, float32_enabled, encode, shape, memory):
    X = make_low_rank_matrix(rng, *shape, density=0.1).astype(np.float32)
    model = dr.PCA(20, method="krylov", memory=memory).fit(encode(X))
    covariance = np.cov(X.T)
    vectors = model.components_.T
    residuals = np.linalg.norm(covariance @ vectors - vectors * model.explained_variance_, axis=0)
    assert model.report_["accuracy"]["status"] == "converged"
    max_relative_residual = (residuals / model.explained_variance_).max()
    assert max_relative_residual <= model.report_["accuracy"]["error"] <= 1e-3
    assert_allclose(
        model.explained_variance_, compute_reference_pca(X, 20).explained_variance_, rtol=1e-4
    )


def force_narrow_block_size(monkeypatch, block_size):
    """Make a small sparse problem start with a Krylov block of 16 or 32 columns."""
    monkeypatch.setattr(krylov, "_MIN_NARROW_NNZ", 0)
    monkeypatch.setattr(BlockOperator, "_has_cheap_reads", block_size == 16)


@pytest.mark.parametrize(("spacing", "needs_full_block"), [(0, True), (4e-5, False)])
def test_narrow_krylov_block_is_widened_only_for_tied_eigenvalues(
    monkeypatch, spacing, needs_full_block
):
    force_narrow_block_size(monkeypatch, 16)
    monkeypatch.setattr(krylov, "_MAX_REFINED_NNZ", 0)
    eigenvalues = np.r_[1.2 - 1.2 * spacing * np.arange(14), np.linspace(1.1, 0.1, 1500)]
    model = dr.TruncatedSVD(14, method="krylov").fit(sp.diags_array(eigenvalues**0.5))
    history = np.array(model.report_["accuracy"]["history"])
    # A second attempt starts from a random block, so its error bound rises above `tol` again.
    assert (np.diff(history) > 0.1).any() == needs_full_block
    assert_allclose(model.singular_values_**2, eigenvalues[:14], rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("memory", "block_size"), [("20MB", 32), ("1GB", 32), ("20MB", 16)])
@pytest.mark.parametrize("cluster_width", [0, 1e-4, 2e-3, 2e-2])
@pytest.mark.parametrize("cluster_size", [1, 20, 33, 45, 300])
def test_narrow_krylov_blocks_find_all_repeated_eigenvalues(
    monkeypatch, block_size, cluster_size, cluster_width, memory
):
    force_narrow_block_size(monkeypatch, block_size)
    cluster = 4 + 4 * cluster_width * np.linspace(1, 0, cluster_size)
    eigenvalues = np.r_[9, 8, cluster, 3 / np.arange(1, 1500)]
    model = dr.TruncatedSVD(50, method="krylov", memory=memory).fit(
        sp.diags_array(eigenvalues**0.5)
    )
    assert model.report_["accuracy"]["status"] == "converged"
    assert_allclose(model.singular_values_**2, eigenvalues[:50], rtol=1e-3)


@pytest.mark.parametrize("rank", [0, 3, 16, 100])
@pytest.mark.parametrize("capacity", [48, 64, 100])
def test_lanczos_is_accurate_across_restarts_and_breakdowns(rng, rank, capacity):
    values = np.r_[np.repeat(np.linspace(2, 1, 50), 2)[:rank], np.zeros(100 - rank)]
    rotation = np.linalg.qr(rng.standard_normal((100, 100))).Q
    operator = rotation * values @ rotation.T
    steps = iterate_block_lanczos(operator.__matmul__, TallProducts(), 100, 6, 16, capacity, rng)
    for _, ritz in zip(range(60), steps, strict=False):
        vectors = ritz.compute_vectors()
        assert_allclose(vectors.T @ vectors, np.eye(6), atol=1e-12)
        assert_allclose(ritz.compute_operator_products(), operator @ vectors, atol=1e-11)
        true_residuals = np.linalg.norm(operator @ vectors - vectors * ritz.values, axis=0)
        assert_allclose(ritz.residual_norms, true_residuals, atol=1e-11)
    assert_allclose(ritz.values, values[:6], atol=1e-9)


@pytest.mark.parametrize("method", ["auto", "gram", "krylov"])
def test_precision_is_raised_when_float32_cannot_certify(rng, float32_enabled, method):
    X = make_matrix_with_spectrum(rng, 1500, 200, np.geomspace(1, 1e-3, 10)).astype(np.float32)
    assert_models_close(dr.PCA(10, method=method).fit(X), compute_reference_pca(X, 10), 1e-7)


@pytest.mark.parametrize("method", ["gram", "krylov", {"name": "krylov", "max_passes": 3}])
def test_explicit_method_is_kept_and_warns_above_tol(rng, method):
    has_pass_limit = isinstance(method, dict)
    X = (
        rng.random((400, 300))
        if has_pass_limit
        else make_matrix_with_spectrum(rng, 400, 300, np.geomspace(1, 1e-10, 8))
    )
    with pytest.warns(dr.DimredWarning, match="certifies only the first"):
        report = dr.PCA(8, method=method).fit(X).report_
    assert report["method"] == ("krylov" if has_pass_limit else method)
    assert report["accuracy"]["status"] == "approximate"
    assert report["accuracy"]["error"] > 1e-3


def test_auto_raises_when_no_method_can_certify(rng):
    X = make_matrix_with_spectrum(rng, 40, 3, [1, 0.5, 5e-14])
    with pytest.raises(dr.AccuracyError, match="first 2 of 3.*resolution of float64"):
        dr.PCA(3).fit(X)
    with pytest.warns(dr.DimredWarning, match="first 2 of 3"):
        assert dr.PCA().fit(X).n_components_ == 2


def test_auto_raises_when_stable_method_exceeds_budget(rng):
    X = sp.diags_array(np.r_[3.0, 2, np.zeros(5000)])
    with pytest.raises(dr.AccuracyError, match="(?s)first 2 of 4.*need a memory budget"):
        dr.TruncatedSVD(4, memory="100MB").fit(X)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", CERTIFIED_METHODS)
@pytest.mark.parametrize("estimator_class", [dr.PCA, dr.TruncatedSVD])
@pytest.mark.parametrize("shape", [(400, 150), (150, 400)])
@pytest.mark.parametrize("variance_fraction", [0.3, 0.9, 0.99999999])
def test_n_components_as_variance_fraction(rng, method, estimator_class, shape, variance_fraction):
    X = make_low_rank_matrix(rng, *shape, density=0.5)
    ratios = compute_reference_pca(
        X, 150, center=estimator_class is dr.PCA
    ).explained_variance_ratio_
    model = estimator_class(variance_fraction, method=method).fit(X)
    assert model.n_components_ == np.searchsorted(ratios.cumsum(), variance_fraction) + 1
    assert_allclose(model.explained_variance_ratio_, ratios[: model.n_components_], rtol=1e-4)


def test_float32_gram_slightly_above_tol_is_refined_by_one_krylov_step(rng, float32_enabled):
    X = make_matrix_with_spectrum(rng, 6000, 100, np.geomspace(1, 0.022, 8)).astype(np.float32)
    model = dr.PCA(8).fit(X)
    stages = [stage["name"] for stage in model.report_["stages"]]
    assert stages.count("Gram matrix") == stages.count("Krylov step") == 1
    assert model.report_["accuracy"]["status"] == "converged"
    assert_models_close(model, compute_reference_pca(X, 8), 1e-7, 1e-4)


@pytest.mark.parametrize(
    ("input_type", "expected_width"),
    [("dense array", 32), ("sparse array", 16), ("bed", 16), ("bed beyond the page cache", 32)],
)
def test_krylov_block_size_depends_on_cost_of_reading(
    monkeypatch, rng, tmp_path, input_type, expected_width
):
    monkeypatch.setattr(krylov, "_MIN_NARROW_NNZ", 0)
    widths = set()
    normal_matmat = BlockOperator.normal_matmat

    def record_width(self, pass_name, operand, precision):
        widths.add(operand.shape[1])
        return normal_matmat(self, pass_name, operand, precision)

    monkeypatch.setattr(BlockOperator, "normal_matmat", record_width)
    X = rng.binomial(2, 0.02, (640, 700))
    data = {"dense array": X, "sparse array": sp.csr_array(X)}.get(input_type)
    if data is None:
        data = write_bed(tmp_path / "calls", X)
    if input_type == "bed beyond the page cache":
        monkeypatch.setattr("dimred_dask.decomposition.operator._MIN_PAGE_CACHE_BYTES", 0)
        monkeypatch.setattr(BlockOperator, "memory_budget_bytes", X.size // 5)
    model = dr.PCA(40, method="krylov", recipe=["impute"] if "bed" in input_type else "none")
    expected_variances = compute_reference_pca(X, 40).explained_variance_
    assert_allclose(model.fit(data).explained_variance_, expected_variances, rtol=1e-4)
    assert widths == {expected_width}
