"""Method `single_pass` on an iterator, whose rows are sketched and then discarded."""

import gc
import threading
import weakref
from itertools import cycle

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.reductions import SketchReduction
from helpers.common import (
    FIXED_SINGLE_PASS,
    allow_approximation,
    assert_models_close,
    compute_reference_pca,
    make_low_rank_matrix,
    make_matrix_with_spectrum,
    simulate_counts,
)

SMALL_SKETCH = {"name": "single_pass", "oversampling": 13}


def iter_rows(X, row_count):
    return (X[start : start + row_count] for start in range(0, X.shape[0], row_count))


def measure_directory_bytes(directory):
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("row_count", [4, 50, 200])
@allow_approximation
def test_sketch_lags_the_iterator_by_at_most_seven_blocks(rng, monkeypatch, workers, row_count):
    sketched_row_counts = []
    add_block = SketchReduction.add_block

    def add_and_record_block(self, state, block):
        result = add_block(self, state, block)
        sketched_row_counts.append(block.shape[0])
        return result

    monkeypatch.setattr(SketchReduction, "add_block", add_and_record_block)
    references = []

    def generate_blocks():
        for index in range(30):
            assert sum(sketched_row_counts) >= (index - 7) * row_count
            assert threading.current_thread() is threading.main_thread()
            assert all(reference() is None for reference in references)
            yield create_block()

    def create_block():
        block = rng.standard_normal((row_count, 40))
        references.append(weakref.ref(block))
        return block

    model = dr.PCA(3, method=SMALL_SKETCH, workers=workers).fit(generate_blocks())
    assert sum(sketched_row_counts) == model.n_samples_ == 30 * row_count
    assert model.report_["passes"] == 1


@pytest.mark.parametrize("estimator_class", [dr.PCA, dr.TruncatedSVD])
@pytest.mark.parametrize("method", [SMALL_SKETCH, FIXED_SINGLE_PASS], ids=str)
@pytest.mark.parametrize("encode", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("memory", ["2MB", "1GB"])
def test_low_rank_model_and_scores_are_exact(rng, estimator_class, method, encode, memory):
    X = make_matrix_with_spectrum(rng, 3000, 60, [90, 50, 20, 10]) + rng.random(60)
    X[2500:] += np.outer(rng.standard_normal(500), rng.standard_normal(60))  # A late direction.
    model = estimator_class(3, method=method, memory=memory).fit(iter_rows(encode(X), 230))
    is_centered = estimator_class is dr.PCA
    assert_models_close(model, compute_reference_pca(X, 3, center=is_centered), 1e-8)
    assert_allclose(model.scores_, (X - is_centered * X.mean(0)) @ model.components_.T, atol=1e-9)


@allow_approximation
def test_fixed_test_matrix_gives_the_svd_of_an_array(rng):
    X = make_low_rank_matrix(rng, 2000, 50)
    expected = dr.svd(X, 4, FIXED_SINGLE_PASS)
    for actual_factor, expected_factor in zip(
        dr.svd(iter_rows(X, 300), 4, FIXED_SINGLE_PASS), expected, strict=True
    ):
        assert_allclose(actual_factor, expected_factor, atol=1e-9)


@allow_approximation
def test_svd_has_orthonormal_factors_and_nearly_optimal_error(rng):
    X = make_low_rank_matrix(rng, 2000, 200)
    U, s, Vt = dr.svd(iter_rows(X, 150), 5, SMALL_SKETCH)
    U = np.asarray(U)
    assert_allclose(U.T @ U, np.eye(5), atol=1e-12)
    optimal_error = np.linalg.norm(np.linalg.svdvals(X)[5:])
    assert np.linalg.norm(X - U * s @ Vt) < 1.001 * optimal_error


@allow_approximation
def test_late_population_of_a_long_iterator_is_found(rng):
    X = rng.standard_normal((24_000, 200))
    direction = np.linalg.qr(rng.standard_normal((200, 1))).Q[:, 0]
    X[-2400:] += np.outer(4.5 * rng.standard_normal(2400), direction)
    model = dr.PCA(1, method={"name": "single_pass", "oversampling": 31}).fit(iter_rows(X, 50))
    assert abs(model.components_[0] @ direction) > 0.96


@allow_approximation
def test_result_is_independent_of_worker_count(rng):
    X = make_low_rank_matrix(rng, 4000, 100)
    expected, *models = (
        dr.PCA(3, method=SMALL_SKETCH, workers=count, memory="200MB").fit(iter_rows(X, 250))
        for count in (1, 2, 9)
    )
    for model in models:
        assert_models_close(model, expected, 1e-12)
        assert_allclose(model.scores_, expected.scores_, atol=1e-10)


@allow_approximation
def test_scratch_holds_under_a_tenth_of_the_input_and_is_deleted(rng, tmp_path):
    X = make_low_rank_matrix(rng, 12_000, 300)
    sizes = []

    def generate_blocks():
        yield from iter_rows(X, 500)
        sizes.append(measure_directory_bytes(tmp_path))

    method = {"name": "single_pass", "oversampling": 37}
    model = dr.PCA(3, method=method, memory="16MB", scratch=tmp_path).fit(generate_blocks())
    assert 0 < sizes[0] < X.nbytes / 10
    expected = model.transform(X)
    assert np.linalg.norm(model.scores_ - expected) < 1e-3 * np.linalg.norm(expected)
    del model
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_lazy_scores_outlive_the_fit(rng, tmp_path):
    X = make_matrix_with_spectrum(rng, 20_000, 8, [9, 7, 5, 3])
    model = dr.PCA(4, method="single_pass", memory="2MB", scratch=tmp_path, whiten=True)
    scores = model.fit_transform(iter_rows(X, 1000))
    expected = model.transform(X)
    del model
    gc.collect()
    assert measure_directory_bytes(tmp_path) > 0
    assert_allclose(scores, expected, atol=1e-9)


def test_lazy_scores_of_a_file_outlive_its_spilled_sketch(rng, tmp_path):
    X = make_matrix_with_spectrum(rng, 20_000, 8, [9, 7, 5, 3])
    np.save(tmp_path / "x.npy", X)
    model = dr.PCA(4, method=FIXED_SINGLE_PASS, memory="4MB").fit(tmp_path / "x.npy")
    assert_allclose(model.scores_, model.transform(X), atol=1e-9)


def test_iterator_may_reuse_its_buffer(rng):
    X = make_low_rank_matrix(rng, 900, 20)
    buffer = np.empty((100, 20))

    def generate_blocks():
        for block in iter_rows(X, 100):
            buffer[:] = block
            yield buffer

    model = dr.PCA(3, method="single_pass").fit(generate_blocks())
    assert_models_close(model, compute_reference_pca(X, 3), 1e-8)


@pytest.mark.parametrize("first_index", [0, 1])
def test_blocks_may_differ_in_size_and_type(rng, first_index):
    X = make_low_rank_matrix(rng, 300, 20)
    encoders = [sp.csc_array, np.asfortranarray, pd.DataFrame, sp.coo_array][first_index:]
    blocks = np.split(X, [0, 1, 1, 120, 121, 299, 300])
    encoded_blocks = (encode(block) for encode, block in zip(cycle(encoders), blocks))
    model = dr.PCA(3, method="single_pass").fit(encoded_blocks)
    assert_models_close(model, compute_reference_pca(X, 3), 1e-8)
    assert_allclose(model.scores_, (X - X.mean(0)) @ model.components_.T, atol=1e-9)


def test_row_wise_recipe_matches_the_fit_of_a_table(rng):
    counts = simulate_counts(rng, 900, 60).astype(float)
    counts[:500] *= rng.random((500, 1)) < 0.01  # The filter drops nearly all of the first batch.
    table = pd.DataFrame(counts).rename(index="cell{}".format, columns="gene{}".format)
    recipe = [
        {"filter_samples": {"min_features": 5}},
        "normalize_total",
        "log1p",
        {"select_features": {"remove": ["gene3"]}},
        {"clip": {"max_value": 7}},
    ]
    expected = dr.PCA(4, recipe=recipe).fit(table)
    model = dr.PCA(4, recipe=recipe, method="single_pass").fit(iter_rows(table, 100))
    assert [stage["name"] for stage in model.report_["stages"]] == ["sketch", "scores"]
    assert_models_close(model, expected, 1e-8)
    assert_allclose(model.scores_, expected.scores_, atol=1e-8)
    assert_array_equal(model.sample_names_, expected.sample_names_)
    assert model.report_["steps"] == expected.report_["steps"]
    for name in "total_counts", "feature_count", "outlier_score":
        assert_allclose(model.to_xarray()[name], expected.to_xarray()[name], rtol=1e-7)
    assert model.n_significant_components_ == expected.n_significant_components_
    # Absent genes are corrected with each gene's fitted fraction of the counts.
    queries = table.iloc[600:, 5:]
    with pytest.warns(dr.DimredWarning):
        assert_allclose(model.transform(queries), expected.transform(queries), atol=1e-8)


@pytest.mark.parametrize("recipe", [None, ["log1p", {"clip": {"max_value": 2}}]], ids=str)
def test_partial_fit_continues_from_the_sketch(rng, recipe):
    X = np.abs(make_low_rank_matrix(rng, 600, 30))
    model = dr.PCA(3, recipe=recipe, method="single_pass").fit(iter_rows(X[:400], 50))
    expected_scores = dr.PCA(3, recipe=recipe).fit_transform(X)
    assert_allclose(model.partial_fit(X[400:]).transform(X), expected_scores, atol=1e-8)


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ({"recipe": "standardize"}, "step scale"),
        ({"recipe": [{"normalize_total": {"target_sum": None}}]}, "step normalize_total"),
        ({"n_components": 0.5}, "n_components=0.5"),
        ({"n_components": "auto"}, "n_components='auto'"),
        ({"all_loadings": True}, "option all_loadings"),
        ({"method": "auto"}, "only method single_pass"),
    ],
)
def test_rows_are_copied_for_a_second_read_and_the_plan_says_so(rng, parameters, reason):
    X = simulate_counts(rng, 200, 20).astype(float)
    parameters = {"n_components": 3, "method": "single_pass", "recipe": "none"} | parameters
    blocks = iter_rows(X, 30)
    model = dr.PCA(**parameters)
    assert "copied to scratch files" in model.plan(blocks)["Scratch"]
    assert reason in model.plan(blocks)["Scratch"]
    assert_allclose(model.fit_transform(blocks), dr.PCA(**parameters).fit_transform(X), atol=1e-8)


def test_plan_without_a_copy_requests_no_block():
    blocks = iter([np.eye(3)])
    assert "not copied" in dr.PCA(2, method="single_pass").plan(blocks)["Scratch"]
    assert len(list(blocks)) == 1


@pytest.mark.parametrize(
    ("blocks", "parameters", "message"),
    [
        ([np.ones((1, 3))], {}, "1 sample"),
        ([np.ones((0, 3))], {}, "0 sample"),
        ([np.ones((4, 3))], {}, "no variance"),
        ([(np.eye(3), np.ones(3))], {}, "block 0 .*inhomogeneous"),
        (
            [np.eye(2), *(pd.DataFrame(np.eye(2), columns=list(names)) for names in ("ab", "ba"))],
            {},
            "block 2 .*differs from an earlier block in its feature names",
        ),
        ([np.eye(2, 9)], {"n_components": 3}, "at most 2"),
        ([np.eye(9, 2)], {"n_components": 3}, "at most 2"),
        ([np.eye(4)], {"recipe": [{"filter_samples": {"min_features": 2}}]}, "no sample is left"),
        ([np.eye(4), -np.eye(4)], {"recipe": ["normalize_total"]}, "iterator.*sample 4"),
    ],
)
def test_invalid_input_is_rejected(blocks, parameters, message):
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(method="single_pass", **parameters).fit(iter(blocks))


def test_later_block_of_logarithms_is_rejected(rng):
    counts = simulate_counts(rng, 800, 100)
    counts[400:] = np.log1p(counts[400:])
    with pytest.raises(dr.InputError, match="needs raw counts"):
        dr.PCA(2, recipe=["normalize_total"], method="single_pass").fit(iter_rows(counts, 100))


def test_sketch_beyond_the_budget_is_rejected_after_one_block():
    blocks = iter([sp.eye_array(2, 100_000, format="csr")] * 3)
    with pytest.raises(dr.BudgetError, match="a sketch of 144 × 100,000 values needs"):
        dr.PCA(2, method="single_pass", memory="500MB").fit(blocks)
    assert len(list(blocks)) == 2


def test_error_of_the_iterator_propagates_and_leaves_no_files(rng, tmp_path):
    def generate_blocks():
        yield from iter_rows(rng.standard_normal((4000, 20)), 200)
        raise ConnectionError("the source failed")

    with pytest.raises(ConnectionError, match="the source failed"):
        dr.PCA(2, method="single_pass", memory="2MB", scratch=tmp_path).fit(generate_blocks())
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.long
@allow_approximation
def test_cluster_gives_the_result_of_threads(rng):
    X = make_low_rank_matrix(rng, 4000, 100)
    expected, model = (
        dr.PCA(3, method=SMALL_SKETCH, memory="2GB", workers=2, scheduler=scheduler).fit(
            iter_rows(X, 250)
        )
        for scheduler in ("threads", "local-cluster")
    )
    assert model.report_["ran_on"] == "2 Dask workers"
    assert_models_close(model, expected, 1e-12)
    assert_allclose(model.scores_, expected.scores_, atol=1e-10)


@pytest.mark.parametrize("component_count", [20, 50])
@allow_approximation
def test_real_cells_sorted_by_type(reference_data, component_count):
    adata = anndata.read_h5ad(reference_data / "single_cell/pbmc_facs/counts.h5ad")
    X = sp.csr_array(adata.X[np.argsort(adata.obs.celltype.to_numpy(), kind="stable")])
    recipe = ["normalize_total", "log1p"]
    model = dr.PCA(component_count, recipe=recipe, method="single_pass").fit(iter_rows(X, 472))
    exact = dr.PCA(component_count, recipe=recipe).fit(X)
    assert model.transform(X).var(0, ddof=1).sum() > 0.99 * exact.explained_variance_.sum()
