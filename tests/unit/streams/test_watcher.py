"""The directory watcher."""

import subprocess
import sys
import time

import pytest
import zarr

import dimred_dask as dr
from helpers.common import (
    DIMRED_EXECUTABLE,
    assert_models_close,
    compute_reference_pca,
    make_anndata,
    make_low_rank_matrix,
    write_adata,
)
from helpers.genotypes import write_bed


@pytest.fixture
def values(rng):
    return make_low_rank_matrix(rng, 200, 10)


@pytest.fixture
def watched_directory(tmp_path):
    directory = tmp_path / "watched"
    directory.mkdir()
    return directory


@pytest.fixture
def stream(values, tmp_path):
    """A stream with the first 50 rows of `values`."""
    return dr.Stream.init(tmp_path / "stream", make_anndata(values[:50]), n_components=3)


def watch_once(stream, watched_directory):
    """Process the files in `watched_directory`, and return the names of the new batches."""
    return [
        name
        for change in stream.watch(watched_directory, settle=0, once=True)
        for name in change.added
    ]


def test_incomplete_files_are_rejected_and_retried(values, watched_directory, stream):
    content = write_adata(make_anndata(values[50:100]), watched_directory / "a.h5ad").read_bytes()
    (watched_directory / "a.h5ad").write_bytes(content[: len(content) // 2])
    (watched_directory / "b.h5ad.part").write_bytes(content)
    array = zarr.create_array(
        watched_directory / "c.zarr", shape=(50, 10), chunks=(25, 10), dtype="f8"
    )
    array[:25] = values[100:125]
    write_adata(make_anndata(values[150:]), watched_directory / "d.h5ad")
    stream.snapshot(watched_directory / "result.zarr")
    (watched_directory / "loop").symlink_to("loop")
    with pytest.warns(dr.DimredWarning, match="Rejected (a.h5ad|c.zarr)"):
        assert watch_once(stream, watched_directory) == ["d"]
    assert len(stream.model().report_["warnings"]) == 2
    h5ad_reason, zarr_reason = stream.status()["set_aside"].values()
    assert "a.h5ad cannot be read" in h5ad_reason
    assert "is missing 1 of its chunk files" in zarr_reason

    (watched_directory / "a.h5ad").write_bytes(content)
    array[25:] = values[125:150]
    assert watch_once(stream, watched_directory) == ["a", "c"]
    assert not stream.status()["set_aside"]
    append_order = [*range(50), *range(150, 200), *range(50, 150)]
    assert_models_close(stream.snapshot(), compute_reference_pca(values[append_order], 3))
    stream.rollback()
    assert watch_once(stream, watched_directory) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the mode of open files")
def test_file_is_skipped_while_open_for_writing(values, watched_directory, stream):
    with write_adata(make_anndata(values[50:]), watched_directory / "a.h5ad").open("ab"):
        assert watch_once(stream, watched_directory) == []
    assert watch_once(stream, watched_directory) == ["a"]


def test_corrupt_stream_raises_instead_of_rejecting_the_file(values, watched_directory, stream):
    write_adata(make_anndata(values[50:]), watched_directory / "a.h5ad")
    chunk = next(stream.path.glob("states/*/model.zarr/running/state_products/c/0/0"))
    chunk.write_bytes(chunk.read_bytes()[::-1])
    with pytest.raises(dr.InputError, match="state_products.*refit"):
        watch_once(stream, watched_directory)


@pytest.mark.long
def test_watch_command_resumes_after_a_kill(values, watched_directory, stream):
    for stop in 120, 200:
        command = [
            DIMRED_EXECUTABLE,
            "stream",
            "watch",
            stream.path,
            watched_directory,
            "--settle",
            "0.3",
        ]
        with subprocess.Popen(command) as watcher:
            try:
                start = stream.status()["samples"]
                write_adata(make_anndata(values[start:stop]), watched_directory / f"{stop}.zarr")
                deadline = time.monotonic() + 120
                while stream.status()["samples"] < stop and time.monotonic() < deadline:
                    time.sleep(0.2)
            finally:
                watcher.kill()
    assert_models_close(stream.snapshot(), compute_reference_pca(values, 3))


def test_plink_fileset_is_appended_once_complete(rng, tmp_path, watched_directory):
    calls = rng.integers(3, size=(24, 40))
    stream = dr.Stream.init(tmp_path / "stream", write_bed(tmp_path / "a", calls[:12]))
    write_bed(watched_directory / "b", calls[12:], sample_ids=[f"new{i}" for i in range(12)])
    (watched_directory / "b.fam").rename(tmp_path / "b.fam")
    with pytest.warns(dr.DimredWarning, match="Rejected b.bed"):
        assert watch_once(stream, watched_directory) == []
    (tmp_path / "b.fam").rename(watched_directory / "b.fam")
    assert watch_once(stream, watched_directory) == ["b"]
    assert not stream.status()["set_aside"]
