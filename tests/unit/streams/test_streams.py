"""The results of appends, snapshots, refits and rollbacks."""

from itertools import pairwise

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.results import anndata_writer
from dimred_dask.storage import result_group
from helpers.common import (
    allow_raw_counts,
    allow_warning,
    apply_frozen_scanpy_recipe,
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    make_low_rank_matrix,
    simulate_counts,
    write_adata,
)


def build_stream(directory, matrix, boundaries, **options):
    """Create a stream with one version for each interval of rows between `boundaries`."""
    first_batch, *later_batches = (matrix[start:stop] for start, stop in pairwise(boundaries))
    stream = dr.Stream.init(directory / "stream", first_batch, **options)
    for batch in later_batches:
        stream.append(batch)
    return stream


def test_uneven_batches_match_the_full_fit_without_a_refit(rng, tmp_path):
    X = make_low_rank_matrix(rng) + 1000
    stream = build_stream(tmp_path, X, [0, 1, 2, 50, 51, 300], n_components=6)
    expected = compute_reference_pca(X, 6)
    model = stream.model()
    assert_allclose(model.explained_variance_, expected.explained_variance_, 1e-9)
    assert_allclose(model.components_, expected.components_, atol=1e-9)
    snapshot = stream.snapshot(tmp_path / "out.zarr")
    assert_models_close(snapshot, expected)
    assert [stage["name"] for stage in snapshot.report_["stages"]] == ["scores"]
    assert snapshot.report_["stream"]["version"] == model.report_["stream"]["version"] == 5


@pytest.mark.exhaustive
@pytest.mark.parametrize("convert_rows", [np.asarray, sp.csr_array, sp.csc_array, da.from_array])
def test_stored_rows_equal_the_input(rng, tmp_path, small_blocks, monkeypatch, convert_rows):
    monkeypatch.setattr(anndata_writer, "_CHUNK_ENTRIES", 777)
    monkeypatch.setattr(result_group, "_CHUNK_VALUES", 777)
    X = make_low_rank_matrix(rng, density=0.4)
    X[100:160] = 0
    stream = build_stream(tmp_path, convert_rows(X), [0, 110, 150, 300], n_components=3)
    store_paths = sorted(stream.path.glob("batches/*/rows.zarr"))
    stored_batches = [sp.csr_array(anndata.read_zarr(path).X) for path in store_paths]
    assert_array_equal(sp.vstack(stored_batches).toarray(), X)
    assert_models_close(
        dr.PCA(3, method="krylov", tol=1e-9).fit(stream), compute_reference_pca(X, 3)
    )
    assert_allclose(dr.gram(stream), X.T @ X)


@pytest.mark.exhaustive
def test_snapshot_refits_frozen_parameters(rng, tmp_path):
    X = sp.csr_array(simulate_counts(rng, 600, 2300))
    stream = build_stream(tmp_path, X, [0, 150, 400, 600], n_components=3, recipe="scanpy")
    genes = stream.model(frozen=True).feature_names_
    full_fit = dr.PCA(3, recipe="scanpy").fit(X)
    expected_frozen = compute_reference_pca(apply_frozen_scanpy_recipe(X, 150, genes), 3)
    assert_models_close(stream.snapshot(), full_fit)
    assert_models_close(stream.snapshot(frozen=True), expected_frozen)
    changes = stream.status(drift=True)["refit_features"]
    assert changes["added"] == len(np.setdiff1d(full_fit.feature_names_, genes)) > 0

    assert stream.refit().drift["features"] == changes
    assert_allclose(stream.model().components_, full_fit.components_, atol=1e-9)
    assert stream.snapshot().report_["passes"] <= 1
    stream.rollback()
    assert_models_close(stream.snapshot(frozen=True), expected_frozen)


def test_batches_sorted_by_cell_type_match_the_full_fit(reference_data, tmp_path):
    cells = anndata.read_h5ad(reference_data / "single_cell/pbmc_facs/counts.h5ad")
    cells = cells[np.argsort(cells.obs.celltype.to_numpy(), kind="stable")].copy()
    boundaries = np.linspace(0, len(cells), 11).astype(int)
    stream = build_stream(tmp_path, cells, boundaries, n_components=10, recipe="scanpy")
    assert_models_close(stream.snapshot(), dr.PCA(10, recipe="scanpy").fit(cells), 1e-4)
    genes = cells.var_names.get_indexer(stream.model(frozen=True).feature_names_)
    expected_frozen = compute_reference_pca(
        apply_frozen_scanpy_recipe(cells.X, boundaries[1], genes), 10
    )
    assert_models_close(stream.snapshot(frozen=True), expected_frozen, 1e-4)


@pytest.mark.parametrize("method", ["auto", "single_pass"])
@pytest.mark.long
def test_wide_stream_uses_a_sketch_and_has_accurate_snapshots(rng, tmp_path, method):
    X = make_low_rank_matrix(rng, 400, 3000) + rng.normal(size=(400, 3000))
    options = {"n_components": 10, "recipe": [{"scale": {"max_value": 2}}], "method": method}
    stream = build_stream(tmp_path, X, [0, 200, 201, 400], memory="500MB", **options)
    assert stream.status()["state"] == "sketch"
    mean = X[:200].mean(0)
    std = X[:200].std(0, ddof=1)
    expected_frozen = compute_reference_pca(
        X.clip(mean - 2 * std, mean + 2 * std) / X.std(0, ddof=1), 10
    )
    assert_models_close(stream.snapshot(frozen=True), expected_frozen, 1e-4)
    assert_models_close(
        stream.snapshot(),
        compute_reference_pca(((X - X.mean(0)) / X.std(0, ddof=1)).clip(-2, 2), 10),
    )
    assert_allclose(
        stream.model(frozen=True).explained_variance_, expected_frozen.explained_variance_, 1e-4
    )
    assert_allclose(stream.status()["explained_variance"], expected_frozen.explained_variance_, 0.2)
    dr.Stream(stream.path, memory="8GB").refit()
    assert stream.status()["state"] == "sketch"


def test_append_reads_no_earlier_rows(rng, tmp_path):
    X = make_low_rank_matrix(rng)
    stream = build_stream(tmp_path, X, [0, 100, 200], n_components=3)
    for chunk in stream.path.glob("batches/*/rows.zarr/X/c/*/*"):
        chunk.unlink()
    stream.append(X[200:])
    assert_allclose(stream.model().components_, compute_reference_pca(X, 3).components_, atol=1e-9)


def test_drift_statistics_match_their_definitions(rng, tmp_path):
    first, similar, dissimilar = (
        rng.standard_normal((500, 6)) * [9, 3, 1, 1, 1, 1] for _ in range(3)
    )
    stream = dr.Stream.init(tmp_path, first, n_components=1)
    assert stream.append(similar).drift["turn"] < 2
    old_model = stream.model()
    dissimilar = 2 * dissimilar[:, ::-1]
    drift = stream.append(dissimilar).drift
    cosine = abs(old_model.components_[0] @ stream.model().components_[0])
    assert drift["turn"] == pytest.approx(np.degrees(np.arccos(cosine)), abs=1e-3)
    explained_fraction = np.sum(old_model.transform(dissimilar) ** 2) / np.sum(
        (dissimilar - old_model.mean_) ** 2
    )
    assert drift["explained"] == pytest.approx(explained_fraction, abs=1e-6)
    assert stream.status()["history"][-1]["turn"] == drift["turn"] > 60


@pytest.mark.exhaustive
@allow_raw_counts
@allow_warning("not in every batch")
def test_batches_in_any_format_match_by_name_and_keep_their_labels(rng, tmp_path):
    X = simulate_counts(rng, 90, 40)
    first, second, third = (make_anndata(X[start : start + 30]) for start in (0, 30, 60))
    first.X = sp.csr_matrix(first.X)
    second.X = sp.csc_matrix(second.X)
    second.obs["depth : 1000"] = np.arange(30)
    third.obs["batch"] = np.arange(30.0)
    third.var_names = pd.Index(["other", *third.var_names[1:]], dtype=object)
    stream = dr.Stream.init(
        tmp_path / "s", write_adata(first, tmp_path / "may.h5ad"), n_components=3
    )
    stream.append(write_adata(second[:, ::-1].copy(), tmp_path / "june.zarr"))
    with pytest.warns(dr.DimredWarning, match="lacks 1 of the 40.*gene0.*zero"):
        stream.append(third, name="july")
    X[60:, 0] = 0
    assert_models_close(stream.snapshot(frozen=True), compute_reference_pca(X, 3), 1e-6)
    assert_models_close(
        stream.snapshot(tmp_path / "out.zarr"), compute_reference_pca(X[:, 1:], 3), 1e-6
    )

    result = xr.open_zarr(tmp_path / "out.zarr")
    assert_array_equal(result["sample"][::30], ["cell0", "cell0@june", "cell0@july"])
    assert_array_equal(result.stream_batch, np.repeat(["may", "june", "july"], 30))
    assert_array_equal(result.batch[1::30], ["b", "b", "1.0"])
    assert_array_equal(result["depth___1000"][1::30], [np.nan, 1, np.nan])
    with pytest.raises(dr.InputError, match="too little overlap"):
        stream.append(first[:, :10].copy())


@allow_warning("not in every batch")
def test_absent_dense_features_are_imputed_with_the_mean(rng, tmp_path):
    frame = pd.DataFrame(make_low_rank_matrix(rng, 90, 8), columns=list("abcdefgh"))
    with pytest.warns(dr.DimredWarning, match="at its mean"):
        stream = dr.Stream.init(tmp_path, frame[:30], frame[30:60].drop(columns="b"))
        stream.append(frame[60:].drop(columns="c"))
    frame.loc[30:59, "b"] = frame.b[:30].mean()
    frame.loc[60:, "c"] = frame.c[:60].mean()
    assert_models_close(stream.snapshot(frozen=True), compute_reference_pca(frame, 8))
    assert_models_close(stream.snapshot(), compute_reference_pca(frame.drop(columns=["b", "c"]), 6))


@allow_raw_counts
def test_overlapping_batch_is_rejected(rng, tmp_path):
    cells = make_anndata(simulate_counts(rng, 100, 40))
    stream = dr.Stream.init(tmp_path, cells[:60].copy())
    with pytest.raises(dr.InputError, match=r"has 2 sample\(s\) of batch .* counted twice"):
        stream.append(cells[58:].copy())
    assert stream.append(cells[58:].copy(), allow_repeat=True).samples == 102


@allow_raw_counts
def test_stream_stores_a_copy_of_a_feature_list(rng, tmp_path):
    cells = make_anndata(simulate_counts(rng, 60, 40))
    list_file = tmp_path / "genes.txt"
    list_file.write_text("gene1\ngene5\ngene7\n")
    dr.Stream.init(tmp_path / "s", cells, recipe=[{"select_features": {"keep": list_file}}])
    list_file.unlink()
    stream = dr.Stream((tmp_path / "s").rename(tmp_path / "moved"))
    stream.refit()
    assert stream.model().feature_names_.tolist() == ["gene1", "gene5", "gene7"]


@allow_raw_counts
def test_duplicate_batch_is_skipped(rng, tmp_path):
    X = simulate_counts(rng, 60, 30)
    stream = dr.Stream.init(tmp_path / "s", make_anndata(X[:30]))
    named = make_anndata(X[30:])
    stream.append(named, name="second")
    original_manifest = (stream.path / "manifest.json").read_bytes()
    copy_path = write_adata(make_anndata(sp.csc_matrix(X[30:])), tmp_path / "copy.h5ad")
    for duplicate in copy_path, X[30:].astype(np.uint16), named[::-1, ::-1].copy():
        with pytest.warns(dr.DimredWarning, match="in the stream, as batch second"):
            change = stream.append(duplicate)
        assert list(change.repeated.values()) == ["second"]
        assert change.added == {}
    assert (stream.path / "manifest.json").read_bytes() == original_manifest

    renamed = named.copy()
    renamed.obs_names = "other_" + renamed.obs_names
    changed = named.copy()
    changed.X[-1, -1] += 1
    with pytest.warns(dr.DimredWarning, match="under other sample names"):
        assert stream.append(renamed).samples == 90
    with pytest.raises(dr.InputError, match="29 sample.*roll it back first"):
        stream.append(changed)
    assert stream.append(named, allow_repeat=True).samples == 120


@pytest.mark.exhaustive
def test_rollback_restores_earlier_versions(rng, tmp_path):
    X = simulate_counts(rng, 500, 2300)
    stream = build_stream(tmp_path, X, range(0, 501, 100), n_components=3, recipe="scanpy")
    genes = stream.model(frozen=True).feature_names_
    assert len(list(stream.path.glob("states/*"))) == 2
    for target, expected_version in (None, 4), (2, 2):
        change = stream.rollback(target)
        expected = compute_reference_pca(
            apply_frozen_scanpy_recipe(X[: 100 * expected_version], 100, genes), 3
        )
        assert_models_close(stream.snapshot(frozen=True), expected, 1e-6)
    assert_array_equal(anndata.read_zarr(change.removed["batch3"]).X, X[200:300])
    assert stream.append(X[200:300]).version == 6  # Version numbers are never reused.
    with pytest.raises(dr.InputError, match="no earlier version 4"):
        stream.rollback(4)
    stream.rollback(1)
    with pytest.raises(dr.InputError, match="nothing to roll back"):
        stream.rollback()
    stream.verify()


def test_invalid_input_leaves_no_files(rng, tmp_path):
    X = simulate_counts(rng)
    infinite_rows = np.full((30, 300), np.inf)
    with pytest.raises(dr.InputError, match="infinity"):
        dr.Stream.init(tmp_path / "s", X, infinite_rows)
    assert not (tmp_path / "s").exists()
    stream = dr.Stream.init(tmp_path / "s", X[:200], recipe="scanpy")
    files = sorted(stream.path.rglob("*"))
    for inputs, message in (
        ([X[200:], infinite_rows], "infinity"),
        ([np.log1p(X)], "X: .*raw counts"),
    ):
        with pytest.raises(dr.InputError, match=message):
            stream.append(*inputs)
        assert sorted(stream.path.rglob("*")) == files


def test_streams_neither_overwrite_nor_are_overwritten(rng, tmp_path):
    X = make_low_rank_matrix(rng)
    stream = dr.Stream.init(tmp_path / "s.zarr", X)
    for operation, message in [
        (lambda: dr.Stream.init(stream.path, X), "already a stream"),
        (lambda: dr.Stream.init(tmp_path, X), "already exists"),
        (lambda: dr.PCA(2).fit(X).save(stream.path, overwrite=True), "would change the stream"),
        (lambda: stream.snapshot(stream.path / "out.zarr"), "overlaps"),
        (lambda: dr.Stream(tmp_path), "not a stream"),
    ]:
        with pytest.raises(dr.InputError, match=message):
            operation()
    stream.verify()


def test_snapshot_with_too_few_rows_is_an_error(rng, tmp_path):
    with pytest.raises(dr.InputError, match="at most 3"):
        dr.Stream.init(tmp_path, make_low_rank_matrix(rng)[:3], n_components=5).snapshot()


@pytest.mark.long
def test_stream_runs_on_a_cluster(rng, tmp_path, small_blocks):
    from distributed import Client

    X = sp.csr_array(make_low_rank_matrix(rng, density=0.3))
    with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
        snapshot = build_stream(tmp_path, X, [0, 100, 300], n_components=3).snapshot()
        assert_models_close(snapshot, compute_reference_pca(X, 3))
    assert "2 Dask workers" in snapshot.report_["ran_on"]


@allow_raw_counts
def test_later_batches_default_to_the_layer_of_the_first(rng, tmp_path):
    X = simulate_counts(rng, 90, 40)
    first, second = (
        make_anndata(np.log1p(rows), layers={"counts": rows}) for rows in (X[:30], X[30:60])
    )
    stream = dr.Stream.init(tmp_path, dr.open(first, layer="counts"), n_components=3)
    stream.append(second, X[60:])
    assert_models_close(stream.snapshot(), compute_reference_pca(X, 3), 1e-6)
    with pytest.raises(dr.InputError, match="no layer 'counts'"):
        stream.append(make_anndata(X))


@pytest.mark.parametrize("convert_rows", [np.asarray, make_anndata])
@allow_raw_counts
def test_superset_of_a_batch_is_rejected(rng, tmp_path, convert_rows):
    X = simulate_counts(rng, 90, 40)
    stream = dr.Stream.init(tmp_path, convert_rows(X[:30]), convert_rows(X[60:]), n_components=3)
    for superset in convert_rows(X[:60]), stream:
        with pytest.raises(dr.InputError, match="contains the rows of batch batch1"):
            stream.append(superset)


@pytest.mark.long
def test_very_wide_rows_under_a_small_budget(rng, tmp_path):
    X = rng.standard_normal((30, 200_000), np.float32)
    X += 10 * rng.standard_normal((30, 1), np.float32)
    stream = build_stream(tmp_path, X, [0, 20, 30], n_components=10, memory="500MB")
    assert_allclose(
        stream.model().singular_values_, compute_reference_pca(X, 10).singular_values_, 1e-5
    )


def test_first_batch_with_feature_names_defines_them(rng, tmp_path):
    X = make_low_rank_matrix(rng, 80, 8)
    batches = X[:20], make_anndata(X[20:40]), make_anndata(X[40:60])[:, ::-1].copy()
    stream = dr.Stream.init(tmp_path / "stream", *batches, n_components=3)
    stream.refit()
    stream.append(make_anndata(X[60:])[:, ::-1].copy())
    for model in stream.model(), stream.snapshot():
        assert_allclose(model.components_, compute_reference_pca(X, 3).components_, atol=1e-9)


@allow_warning("not in every batch")
def test_stream_as_input_has_the_features_of_a_snapshot(rng, tmp_path):
    X = make_low_rank_matrix(rng, 60, 8)
    stream = dr.Stream.init(tmp_path / "stream", make_anndata(X[:30]), n_components=3)
    with pytest.warns(dr.DimredWarning, match="lacks 1 of the 8"):
        stream.append(make_anndata(X[30:])[:, 1:].copy())
    for model in dr.PCA(3).fit(tmp_path / "stream"), stream.snapshot():
        assert_models_close(model, compute_reference_pca(X[:, 1:], 3))
