"""Removal of batches and samples, from the model and from disk."""

import logging
import shutil
from functools import cache
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.streams import snapshots
from helpers.common import (
    allow_warning,
    apply_frozen_scanpy_recipe,
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    make_low_rank_matrix,
    simulate_counts,
)
from helpers.genotypes import compute_genotype_pca, make_sample_ids, simulate_genotypes, write_bed
from helpers.streams import assert_streams_equal, find_names, make_frame

ROWS_PER_BATCH = 15
STORED_DATA = Path(__file__).parents[2] / "integration/stored_data"


def build_stream(path, rows, rows_per_batch=ROWS_PER_BATCH, **options):
    """Create a stream with one version for each of the batches week0, week1, ... of `rows`."""
    first, *others = (
        rows[start : start + rows_per_batch].copy()
        for start in range(0, rows.shape[0], rows_per_batch)
    )
    stream = dr.Stream.init(path, first, name="week0", **{"n_components": 3} | options)
    for index, batch in enumerate(others, 1):
        stream.append(batch, name=f"week{index}")
    return stream


def delete_values(stream, batch_number):
    for chunk in stream.path.glob(f"batches/{batch_number:06}/rows.zarr/X/c/*/*"):
        chunk.unlink()


def make_weekly_frame():
    return make_frame(make_low_rank_matrix(np.random.default_rng(0), 3 * ROWS_PER_BATCH, 8))


@pytest.fixture
def frame():
    return make_weekly_frame()


@pytest.fixture(scope="module")
def copy_weekly_stream(tmp_path_factory):
    """A function that copies the `build_stream` of `frame`, which is built once for each recipe."""

    @cache
    def build_template(recipe):
        path = tmp_path_factory.mktemp("template")
        return build_stream(path, make_weekly_frame(), recipe=recipe).path

    def copy_stream(path, recipe="none"):
        return dr.Stream(shutil.copytree(build_template(recipe), path, dirs_exist_ok=True))

    return copy_stream


@pytest.mark.parametrize("batch_index", [0, 2])
def test_batch_removal_reads_no_other_batch(frame, copy_weekly_stream, tmp_path, batch_index):
    stream = copy_weekly_stream(tmp_path, "standardize")
    for number in {1, 2, 3} - {batch_index + 1}:
        delete_values(stream, number)
    change = stream.remove_batch(f"week{batch_index}")
    assert (change.version, change.samples, change.refit_reason) == (4, 30, None)
    assert change.deleted == {f"week{batch_index}": ROWS_PER_BATCH}
    remaining = frame[np.arange(len(frame)) // ROWS_PER_BATCH != batch_index]
    expected = compute_reference_pca((remaining - remaining.mean()) / remaining.std(), 3)
    model = stream.model()
    assert_allclose(model.explained_variance_, expected.explained_variance_, 1e-10)
    assert_allclose(model.components_, expected.components_, atol=1e-9)
    assert model.feature_names_.tolist() == list(frame.columns)


def make_private_data(rng, is_removed, variant):
    """Return cells whose values, names and annotations depend on `variant` where `is_removed`."""
    values = simulate_counts(rng, len(is_removed), 40) + 1
    variant_rng = np.random.default_rng(variant)
    values[is_removed] += variant_rng.poisson(2, values[is_removed].shape)
    labels = np.where(is_removed, f"secret{variant}", "public")
    cells = make_anndata(sp.csr_matrix(values))
    cells.obs_names = pd.Index([f"{label}_{i}x" for i, label in enumerate(labels)], dtype=object)
    cells.obs["donor"] = pd.Categorical(pd.Index(labels, dtype=object))
    return cells


NORMALIZATION = ["normalize_total", "log1p"]
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("removed_rows", "has_copies", "options"),
    [
        ([3, 50], True, {"recipe": "standardize"}),
        pytest.param([3], False, {"recipe": NORMALIZATION}, marks=exhaustive),
        pytest.param(range(40), False, {"recipe": "scanpy"}, marks=exhaustive),
        pytest.param(
            [50], False, {"recipe": "standardize", "method": "single_pass"}, marks=exhaustive
        ),
    ],
)
def test_no_file_depends_on_the_removed_rows(tmp_path, removed_rows, has_copies, options):
    """Two streams that differ only in the removed rows must become equal."""
    is_removed = np.isin(np.arange(120), removed_rows)
    for variant in 0, 1:
        cells = make_private_data(np.random.default_rng(0), is_removed, variant)
        batches = [cells[start : start + 40].copy() for start in (0, 40, 80)]
        for batch in batches:
            batch.var["total_counts"] = np.ravel(batch.X.sum(0))
        stream = dr.Stream.init(tmp_path / str(variant), batches[0], n_components=3, **options)
        stream.append(*batches[1:])
        if has_copies:
            stream.append(*stream.rollback().removed.values())
        stream.remove_samples(cells.obs_names[is_removed])
    assert_streams_equal(tmp_path / "0", tmp_path / "1")
    assert find_names(stream.path, ["secret", "public"]) == ["public"]
    stream.verify()


@allow_warning("lacks 1 of the 8")
def test_imputed_means_exclude_the_removed_rows(frame, tmp_path):
    stream = dr.Stream.init(tmp_path, frame[:15], n_components=3)
    stream.append(frame[15:30].drop(columns="gene2"), frame[30:])
    assert "imputed" in stream.remove_samples([frame.index[0]]).refit_reason
    remaining = frame[1:].copy()
    remaining.loc[frame.index[15:30], "gene2"] = remaining.gene2.drop(frame.index[15:30]).mean()
    assert_models_close(stream.snapshot(frozen=True), compute_reference_pca(remaining, 3))
    assert "lacks 1 of the 8" in stream.status()["warnings"][0]


@pytest.mark.exhaustive
@allow_warning("(lacks 1 of the 8|not in every batch)")
def test_features_keep_their_order_without_the_first_batch(frame, tmp_path):
    stream = dr.Stream.init(tmp_path, frame[:10], n_components=3)
    stream.append(frame.iloc[10:20, :0:-1], frame[20:30].to_numpy())
    stream.remove_batch("batch1")
    stream.append(frame.iloc[30:, ::-1])
    stream.refit()
    snapshot = stream.snapshot()
    assert snapshot.feature_names_.tolist() == list(frame.columns[1:])
    assert_models_close(snapshot, compute_reference_pca(frame.iloc[10:, 1:], 3))
    next(tmp_path.glob("features/rows.zarr/var/_index/c/*")).unlink()
    with pytest.raises(dr.InputError, match="features/rows.zarr.* is missing"):
        stream.verify()


@pytest.mark.exhaustive
def test_frozen_parameters_are_refitted_only_if_they_depend_on_the_rows(rng, tmp_path):
    X = sp.csr_array(simulate_counts(rng, 400, 300))
    recipe = [*NORMALIZATION, {"variable_features": {"n_top": 100}}, {"scale": {"max_value": 10}}]
    stream = build_stream(tmp_path, X, 100, recipe=recipe)
    genes = stream.model(frozen=True).feature_names_
    assert stream.remove_batch("week1").refit_reason is None
    remaining = sp.vstack([X[:100], X[200:]])
    expected = compute_reference_pca(apply_frozen_scanpy_recipe(remaining, 100, genes), 3)
    assert_models_close(stream.snapshot(frozen=True), expected)
    assert "frozen" in stream.remove_batch("week0").refit_reason
    assert_models_close(stream.snapshot(frozen=True), dr.PCA(3, recipe=recipe).fit(X[200:]))


@pytest.mark.parametrize(
    ("recipe", "magnitude"),
    [("none", 1e9), pytest.param("standardize", 1e4, marks=exhaustive)],
)
def test_removing_an_outlier_loses_no_accuracy(frame, tmp_path, recipe, magnitude):
    frame.iloc[20] *= magnitude
    frame = frame[:30]
    stream = dr.Stream.init(tmp_path, frame, n_components=3, recipe=recipe, method="gram")
    assert "inaccurate" in stream.remove_samples(frame.index[20]).refit_reason
    remaining = frame.drop(frame.index[20])
    if recipe == "standardize":
        remaining /= remaining.std()
    assert_allclose(
        stream.model().explained_variance_,
        compute_reference_pca(remaining, 3).explained_variance_,
        1e-10,
    )


@pytest.mark.exhaustive
def test_feature_that_becomes_constant_is_not_scaled_up(frame, tmp_path):
    frame["gene0"] = 0.1
    frame["gene1"] = np.where(np.arange(len(frame)) == 20, 7.3, 0)
    frame = frame[:30]
    stream = dr.Stream.init(tmp_path, frame, n_components=3, recipe="standardize")
    assert stream.remove_samples([frame.index[0]]).refit_reason is None
    stream.remove_samples([frame.index[20]])
    remaining = frame.drop(frame.index[[0, 20]]).iloc[:, 2:]
    expected = compute_reference_pca(remaining / remaining.std(), 3)
    assert_allclose(stream.model().explained_variance_, expected.explained_variance_, 1e-10)


def test_rollback_cannot_restore_removed_rows(frame, copy_weekly_stream, tmp_path):
    stream = copy_weekly_stream(tmp_path)
    stream.remove_samples([frame.index[20]])
    assert [entry["version"] for entry in stream.status()["history"]] == [1, 4]
    for version in None, 2, 3:
        with pytest.raises(dr.InputError, match="removed 1 sample.*cannot restore"):
            stream.rollback(version)
    stores = stream.rollback(1).removed
    assert_array_equal(anndata.read_zarr(stores["week1"]).X, frame[15:30].drop(frame.index[20]))
    assert_models_close(stream.snapshot(), compute_reference_pca(frame[:15], 3))


def test_rolled_back_batches_keep_their_names_and_can_be_removed(frame, tmp_path):
    cells = make_anndata(np.zeros(frame.shape), layers={"values": frame.to_numpy()})
    stream = dr.Stream.init(tmp_path, dr.open(cells[:15].copy(), layer="values"), n_components=3)
    stream.append(cells[15:30].copy(), name="june")
    stream.append(cells[30:].copy(), name="july")
    stores = stream.rollback(1).removed
    assert stream.append(stores["july"]).added == {"july": 15}
    change = stream.remove_batch("june")
    assert (change.deleted, change.deleted_copies) == ({}, {"june": 15})
    assert not stores["june"].exists()
    assert stores["july"].exists()
    assert stream.remove_batch("july").deleted_copies == {"july": 15}
    assert [directory.name for directory in tmp_path.glob("batches/*")] == ["000001"]


@pytest.mark.exhaustive
def test_earlier_revision_of_a_sample_is_deleted_too(frame, tmp_path):
    stream = dr.Stream.init(tmp_path, frame[:15], n_components=3)
    stream.append(frame[15:] + 1, name="draft")
    stream.rollback()
    stream.append(frame[15:], name="final")
    assert stream.remove_samples([frame.index[20]]).deleted_copies == {"draft": 1}
    assert find_names(tmp_path, frame.index[19:22]) == list(frame.index[[19, 21]])


def test_repeated_names_are_spelled_as_in_a_snapshot(frame, tmp_path):
    first, second = (make_anndata(frame.to_numpy()[start : start + 15]) for start in (0, 15))
    stream = dr.Stream.init(tmp_path, first, second, n_components=3)
    with pytest.warns(dr.DimredWarning, match="are kept, such as 'cell1@batch2'"):
        stream.remove_samples(["cell1", "cell2@batch2", "cell3@batch1", "cell4", "cell4@batch2"])
    remaining = frame[:30].drop(frame.index[[1, 17, 3, 4, 19]])
    assert_models_close(stream.snapshot(), compute_reference_pca(remaining, 3))
    assert stream.status()["warnings"] == []


def test_invalid_removal_changes_nothing(frame, tmp_path):
    stream = dr.Stream.init(tmp_path / "s", frame[:15], name="week0", n_components=3)
    unnamed_stream = dr.Stream.init(tmp_path / "unnamed", frame.to_numpy()[:15], n_components=3)
    files = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for operation, message in [
        (lambda: stream.remove_batch("wek0"), "no batch 'wek0'. Did you mean 'week0'"),
        (lambda: stream.remove_batch("week0"), "every sample"),
        (lambda: stream.remove_samples(frame.index[:15]), "every sample"),
        (lambda: stream.remove_samples([frame.index[0], "typo"]), "entry 2: .*no sample 'typo'"),
        (lambda: stream.remove_samples([frame.index[0], "#2"]), "no sample '#2'"),
        (lambda: stream.remove_samples([]), "is empty"),
        (lambda: stream.remove_samples(tmp_path / "absent.txt"), "absent.txt cannot be read"),
        (lambda: unnamed_stream.remove_samples([3]), "have no names"),
    ]:
        with pytest.raises(dr.InputError, match=message):
            operation()
    assert files == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    shutil.copytree(stream.path / "states/000001/model.zarr", stream.path / "snapshot.zarr")
    with pytest.raises(dr.InputError, match="snapshot.zarr is a result"):
        stream.remove_samples([frame.index[0]])


@pytest.mark.exhaustive
def test_corrupt_batch_can_be_removed(frame, copy_weekly_stream, tmp_path):
    stream = copy_weekly_stream(tmp_path)
    delete_values(stream, 2)
    assert "unreadable" in stream.remove_batch("week1").refit_reason
    stream.verify()
    assert_models_close(stream.snapshot(), compute_reference_pca(frame.drop(frame.index[15:30]), 3))


def test_watcher_skips_removed_files(frame, tmp_path, caplog):
    stream = dr.Stream.init(tmp_path / "s", frame[:15], n_components=3)
    incoming = tmp_path / "incoming"
    incoming.mkdir()
    np.save(incoming / "participant_a.npy", frame[15:30].to_numpy())
    assert len(list(stream.watch(incoming, settle=0, once=True))) == 1
    np.save(incoming / "participant_b.npy", frame[30:].to_numpy())
    stream.append(incoming / "participant_b.npy", name="renamed")
    stream.remove_batch("participant_a")
    stream.remove_batch("renamed")
    (incoming / "participant_a.npy").touch()
    with caplog.at_level(logging.WARNING):
        assert list(stream.watch(incoming, settle=0, once=True)) == []
    assert caplog.text.count("were removed from the stream") == 2
    assert not find_names(stream.path, ["participant", "renamed"])
    assert stream.append(incoming / "participant_a.npy").samples == 30


@pytest.mark.exhaustive
def test_snapshot_restarts_if_a_removal_deletes_its_rows(
    frame, copy_weekly_stream, tmp_path, monkeypatch
):
    stream = copy_weekly_stream(tmp_path)
    create_context = snapshots.create_context

    def remove_then_create_context(*arguments):
        monkeypatch.undo()
        stream.remove_batch("week0")
        return create_context(*arguments)

    monkeypatch.setattr(snapshots, "create_context", remove_then_create_context)
    assert_models_close(stream.snapshot(), compute_reference_pca(frame[15:], 3))


@pytest.mark.exhaustive
def test_genotyped_samples_are_listed_as_in_plink(rng, tmp_path):
    calls = simulate_genotypes(rng, 90, 200)
    sample_ids = make_sample_ids(90, "participant")
    first, second = (
        write_bed(tmp_path / name, calls[rows], sample_ids=sample_ids[rows])
        for name, rows in (("a", slice(45)), ("b", slice(45, 90)))
    )
    stream = dr.Stream.init(tmp_path / "s", first, n_components=2)
    stream.append(second)
    list_file = tmp_path / "withdrawn.txt"
    list_file.write_text("#FID IID\nfparticipant17 participant17\nfparticipant60 participant60\n")
    assert stream.remove_samples(list_file).deleted == {"a": 1, "b": 1}
    assert not find_names(stream.path, ["participant17", "participant60"])
    expected = compute_genotype_pca(np.delete(calls, [17, 60], 0), 2)
    assert_models_close(stream.snapshot(frozen=True), expected, 1e-6)
    stream.remove_batch("a")
    expected = compute_genotype_pca(np.delete(calls[45:], 15, 0), 2)
    assert_models_close(stream.snapshot(), expected, 1e-6)


@pytest.mark.exhaustive
@allow_warning("level.s. of 'run'")
def test_stream_of_format_version_1(tmp_path):
    shutil.unpack_archive(STORED_DATA / "format_v1_streams.zip", tmp_path)
    with np.load(tmp_path / "expected.npz") as archive:
        X = archive["X"]
    stream = dr.Stream(tmp_path / "run")
    # The running model has rows with covariate levels that its regression has not seen.
    assert stream.remove_batch("batch2").refit_reason is None
    assert stream.status()["samples"] == 60
    stream.remove_samples(["cell3"])
    stream.verify()
    kept_rows = np.delete(np.arange(80), [3, *range(20, 40)])
    residuals = pd.DataFrame(X[kept_rows])
    residuals -= residuals.groupby(np.repeat(list("abacddee"), 10)[kept_rows]).transform("mean")
    assert_models_close(stream.snapshot(frozen=True), compute_reference_pca(residuals, 3), 1e-8)


def test_remove_command(frame, copy_weekly_stream, tmp_path, invoke_cli):
    copy_weekly_stream(tmp_path / "s")
    (tmp_path / "failed.csv").write_text(f"# Low quality\n{frame.index[0]},doublet\n")
    completed = invoke_cli("stream", "remove", "s", "--sample-list", "failed.csv")
    assert "1 sample(s) of week0; a rollback cannot undo this" in completed.stdout
    assert "with 29 samples" in invoke_cli("stream", "remove", "s", "--batch", "week1").stdout
    assert "remove 15 sample(s)" in invoke_cli("stream", "status", "s").stdout
    for arguments, message in ("remove", "exactly one of"), ("rollback", "cannot restore"):
        completed = invoke_cli("stream", arguments, "s")
        assert completed.returncode == 2
        assert message in completed.stderr
