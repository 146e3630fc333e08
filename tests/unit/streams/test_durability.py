"""Killed processes, full disks, concurrent writers and corrupt files.

The environment variable DIMRED_KILLS sets the number of killed writers.
"""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import dimred_dask as dr
from helpers.common import (
    allow_raw_counts,
    allow_warning,
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    make_low_rank_matrix,
    simulate_counts,
)
from helpers.streams import find_names, make_frame

ROWS_PER_BATCH = 20
WRITER_SCRIPT = """
import sys
import numpy as np
import dimred_dask as dr

stream = dr.Stream(sys.argv[1])
batches = np.load(sys.argv[2])
for index in map(int, sys.argv[3:]):
    stream.append(batches[index])
"""


def start_writer(stream, batch_indices, **popen_options):
    """Start a process that appends the batches at `batch_indices`, one commit each."""
    batch_file = stream.path.parent / "batches.npy"
    arguments = [stream.path, batch_file, *map(str, batch_indices)]
    command = [sys.executable, "-c", WRITER_SCRIPT, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options)


def build_stream(rng, tmp_path, batch_count):
    """Return a stream that holds only the first batch, and the array of all generated batches."""
    batches = make_low_rank_matrix(rng, batch_count * ROWS_PER_BATCH, 12)
    batches = batches.reshape(batch_count, ROWS_PER_BATCH, 12)
    np.save(tmp_path / "batches.npy", batches)
    return dr.Stream.init(tmp_path / "stream", batches[0], n_components=3), batches


def assert_contains_exactly(stream, batches):
    stream.verify()
    expected = compute_reference_pca(np.vstack(batches), 3).explained_variance_
    assert_allclose(stream.model().explained_variance_, expected, 1e-9)
    assert stream.status()["samples"] == len(batches) * ROWS_PER_BATCH


@pytest.mark.long
@pytest.mark.skipif(not hasattr(os, "fork"), reason="the writers are forked")
def test_killed_operations_leave_the_version_before_or_after(tmp_path):
    kill_count = os.environ.get("DIMRED_KILLS", "4")
    command = [sys.executable, "-m", "helpers.killed_writers", tmp_path, kill_count]
    completed = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    assert completed.returncode == 0, completed.stderr.decode()
    assert sum(json.loads(completed.stdout).values()) == int(kill_count)


def test_reader_completes_a_removal_that_stopped_after_its_commit(rng, tmp_path, monkeypatch):
    frame = make_frame(make_low_rank_matrix(rng, 30, 12))
    stream = dr.Stream.init(tmp_path, frame, n_components=3)
    remove_tree = shutil.rmtree

    def fail_to_delete(path, **options):
        if not Path(path).is_relative_to(tmp_path):
            return remove_tree(path, **options)
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", fail_to_delete)
        with pytest.raises(dr.DimredError, match="committed, but .*Permission denied"):
            stream.remove_samples([frame.index[7]])
        with pytest.warns(dr.DimredWarning, match="interrupted removal"):
            assert stream.status()["samples"] == 29
    assert (tmp_path / "batches/000001").exists()
    stream.verify()
    assert not find_names(tmp_path, [frame.index[7]])


@pytest.mark.exhaustive
def test_killed_init_can_be_repeated(rng, tmp_path):
    script = (
        "import os, sys, numpy as np, dimred_dask as dr\n"
        "from dimred_dask.streams.manifest import Manifest\n"
        "Manifest.commit = lambda _: os._exit(9)\n"
        "dr.Stream.init(sys.argv[1], np.eye(5))"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "stream"]).returncode == 9
    with pytest.raises(dr.InputError, match="not a stream"):
        dr.Stream(tmp_path / "stream")
    stream, batches = build_stream(rng, tmp_path, 1)
    assert_contains_exactly(stream, batches)


def test_full_disk_leaves_the_stream_unchanged(rng, tmp_path):
    resource = pytest.importorskip("resource")
    stream, batches = build_stream(rng, tmp_path, 2)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))

    with start_writer(stream, [1], preexec_fn=limit_file_size, stderr=subprocess.PIPE) as writer:
        _, stderr = writer.communicate()
    assert "The disk is full" in stderr
    assert_contains_exactly(stream, batches[:1])
    stream.append(batches[1])
    assert_contains_exactly(stream, batches)


@pytest.mark.exhaustive
@allow_warning("already in the stream")
def test_files_are_synced_before_the_commit_and_fsync_errors_are_atomic(rng, tmp_path, monkeypatch):
    stream, batches = build_stream(rng, tmp_path, 8)
    manifest_file = stream.path / "manifest.json"
    fsync_calls = []  # The inode of the synced file, and that of the manifest at the time.
    failing_call = None
    lock = threading.Lock()  # Concurrent calls could otherwise skip the index `failing_call`.

    def record_fsync(descriptor):
        with lock:
            if len(fsync_calls) == failing_call:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync_calls.append((os.fstat(descriptor).st_ino, manifest_file.stat().st_ino))

    monkeypatch.setattr(os, "fsync", record_fsync)
    old_manifest_inode = manifest_file.stat().st_ino
    stream.append(batches[1])
    new_paths = [manifest_file, *stream.path.glob("*/000002/**/*"), *stream.path.glob("*/000002")]
    assert {(path.stat().st_ino, old_manifest_inode) for path in new_paths} <= set(fsync_calls)
    assert fsync_calls[-1] == (stream.path.stat().st_ino, manifest_file.stat().st_ino)

    last_call = len(fsync_calls) - 1
    call_indices = 0, last_call // 4, last_call // 2, last_call - 1, last_call
    for batch_index, failing_call in enumerate(call_indices, start=2):
        fsync_calls.clear()
        with pytest.raises(dr.DimredError, match="No space left"):
            stream.append(batches[batch_index])
        # Only the last fsync call happens after the commit, so only then is the batch stored.
        stored_count = batch_index + 1 if failing_call == last_call else batch_index
        assert_contains_exactly(stream, batches[:stored_count])
        failing_call = None
        stream.append(batches[batch_index])
        assert_contains_exactly(stream, batches[: batch_index + 1])


@pytest.mark.long
def test_reader_sees_consistent_versions_during_concurrent_writes(rng, tmp_path):
    stream, batches = build_stream(rng, tmp_path, 10)
    with (
        start_writer(stream, range(1, 8)) as first_writer,
        start_writer(stream, range(9, 3, -1)) as second_writer,
    ):
        while first_writer.poll() is None or second_writer.poll() is None:
            snapshot = stream.snapshot()
            scores = np.asarray(snapshot.scores_)
            assert len(scores) == ROWS_PER_BATCH * snapshot.report_["stream"]["version"]
            assert_allclose(scores.var(0, ddof=1), snapshot.explained_variance_)
    assert first_writer.returncode == second_writer.returncode == 0
    assert_contains_exactly(stream, batches)


def test_appends_from_several_threads_are_serialized(rng, tmp_path):
    stream, batches = build_stream(rng, tmp_path, 5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(stream.append, batches[1:]))
    assert_contains_exactly(stream, batches)


@pytest.mark.exhaustive
@pytest.mark.parametrize("convert_rows", [np.asarray, sp.csr_matrix])
@allow_raw_counts
def test_corruption_of_any_file_is_detected(rng, tmp_path, convert_rows):
    X = simulate_counts(rng, 40, 12)
    stream = dr.Stream.init(tmp_path / "s", make_anndata(convert_rows(X[:20])), n_components=2)
    stream.append(make_anndata(convert_rows(X[20:]))[:, ::-1].copy())
    shutil.rmtree(stream.path / "states/000001")
    expected = stream.snapshot(tmp_path / "expected.zarr")
    files = [file for file in stream.path.rglob("*") if file.is_file() and file.name != "lock"]
    for file in files:
        content = file.read_bytes()
        flipped_content = bytearray(content)
        flipped_content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        for corrupt_file in file.unlink, partial(file.write_bytes, flipped_content):
            corrupt_file()
            with pytest.raises(dr.InputError, match=file.name):
                stream.verify()
            if "X" in file.parts:
                with pytest.raises(dr.InputError, match="rows.zarr/X"):
                    np.asarray(stream.snapshot().scores_)
            elif convert_rows is np.asarray:
                # A snapshot either fails or does not depend on the file.
                try:
                    snapshot = stream.snapshot()
                except dr.InputError:
                    continue
                assert_models_close(snapshot, expected)
                assert list(snapshot.sample_names_) == list(expected.sample_names_)
        file.write_bytes(content)


def test_chunk_deleted_after_opening_is_an_error(rng, tmp_path):
    stream, _ = build_stream(rng, tmp_path, 1)
    rows = dr.open(stream)
    next(stream.path.glob("batches/*/rows.zarr/X/c/0/0")).unlink()
    with pytest.raises(dr.InputError, match="c/0/0 is missing"):
        dr.PCA(2).fit(rows)


def test_refit_rebuilds_a_corrupt_model(rng, tmp_path):
    stream, batches = build_stream(rng, tmp_path, 2)
    shutil.rmtree(stream.path / "states/000001/model.zarr/running")
    with pytest.raises(dr.InputError, match="stream refit"):
        stream.append(batches[1])
    stream.refit()
    assert_contains_exactly(stream, batches[:1])


def test_newer_format_version_is_rejected(rng, tmp_path):
    stream, batches = build_stream(rng, tmp_path, 2)
    manifest_file = stream.path / "manifest.json"
    document = json.loads(manifest_file.read_text())
    manifest_file.write_text(json.dumps(document | {"format_version": 3}))
    for operation in stream.status, lambda: stream.append(batches[1]), lambda: dr.open(stream):
        with pytest.raises(dr.InputError, match="format version 3.*Upgrade"):
            operation()
