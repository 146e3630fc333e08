"""The `dimred stream` commands, and configs with `task: stream`."""

import pytest
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import dimred_dask as dr
from dimred_dask.pipeline.cli import app
from helpers.common import (
    allow_raw_counts,
    make_anndata,
    run_cli_subprocess,
    simulate_counts,
    write_adata,
)


def run_command(command):
    """Run `command` in this process, and return its standard output."""
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


@pytest.fixture(autouse=True)
def weekly_files(rng, tmp_path, monkeypatch):
    """Three files of 100 cells, and one with all of them, in the working directory."""
    monkeypatch.chdir(tmp_path)
    cells = make_anndata(sp.csr_matrix(simulate_counts(rng, 300)))
    for week in range(3):
        write_adata(cells[100 * week : 100 * week + 100].copy(), tmp_path / f"week{week}.h5ad")
    write_adata(cells, tmp_path / "all.h5ad")


def test_stream_commands_end_to_end():
    fit_flags = "-k 4 --recipe scanpy --n-top-genes 80"
    assert "frozen on 100 samples" in run_command(f"stream init s week0.h5ad {fit_flags}")
    assert "the old model explained" in run_command("stream append s week1.h5ad week2.h5ad")
    assert "nothing has changed" in run_command("stream append s week1.h5ad")
    assert run_command("info s") == run_command("stream status s")
    assert "would keep" in run_command("stream status s --drift")
    assert "version 2 of s" in run_command("stream snapshot s -o snapshot.zarr")
    run_command(f"pca s -o input.zarr {fit_flags}")
    run_command(f"pca all.h5ad -o batch.zarr {fit_flags}")
    for name in "snapshot", "input":
        xr.testing.assert_allclose(
            xr.open_zarr(f"{name}.zarr").drop_vars("stream_batch"),
            xr.open_zarr("batch.zarr"),
            1e-4,
            1e-4,
        )

    run_command("stream snapshot s -o frozen.zarr --frozen")
    assert "version 2 of s" in run_command("project s week2.h5ad -o new.zarr --frozen")
    assert_allclose(dr.load("new.zarr").scores_, dr.load("frozen.zarr").scores_[200:], atol=1e-5)
    assert "Version:  3" in run_command("stream refit s")
    assert "whose rows remain" in run_command("stream rollback s --to 1")
    assert "is intact" in run_command("stream verify s")


@allow_raw_counts
def test_corruption_is_reported_without_a_traceback(tmp_path):
    dr.Stream.init("s", "week0.h5ad")
    (tmp_path / "s/batches/000001/rows.zarr/X/data/c/0").unlink()
    completed = run_cli_subprocess("stream", "verify", "s")
    assert completed.returncode == 2
    assert completed.stderr.count("\n") == 3
    assert "X/data/c/0 is missing" in completed.stderr


@allow_raw_counts
def test_config_does_not_append_removed_samples_again(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "task: stream\nstream: s\ninput: [week0.h5ad, week1.h5ad]\nk: 3"
    )
    run_command("run s.yaml")
    stream = dr.Stream("s")
    stream.remove_batch("week1")
    with pytest.warns(dr.DimredWarning, match="Skipped .*week1.h5ad, because samples"):
        assert "nothing has changed" in run_command("run s.yaml")
    (tmp_path / "week1.h5ad").unlink()
    with pytest.warns(dr.DimredWarning, match="Skipped .*week1.h5ad, because samples"):
        run_command("run s.yaml --set input=week1.h5ad")
    assert stream.status()["batches"] == {"week0": 100}


@allow_raw_counts
def test_config_creates_and_updates_a_stream(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/s.yaml").write_text(
        "task: stream\nstream: s\ninput: [../week0.h5ad]\nk: 3\noutput: out.zarr\noverwrite: true"
    )
    assert "init jobs/s" in run_command("run jobs/s.yaml --dry-run")
    run_command("run jobs/s.yaml")
    assert "Skipped" in run_command("run jobs/s.yaml --set input=[../week0.h5ad,../week1.h5ad]")
    assert xr.open_zarr("jobs/out.zarr").scores.shape == (200, 3)
    for override, message in [
        ("k=4", "a different n_components"),
        ("action=verify", "only the stream"),
    ]:
        with pytest.raises(dr.InputError, match=message):
            run_command(f"run jobs/s.yaml --set {override}")
