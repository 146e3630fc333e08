"""Oversized configs, full disks and an unusable Numba cache."""

import errno
import importlib
import resource
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import pytest
import scipy.sparse
from numba.core.caching import IndexDataCacheFile

import dimred_dask as dr
from dimred_dask.pipeline.config_files import load_job

ALIAS_LEVELS = (f"&a{i} [{', '.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 11))
NESTED_ALIASES = f"[&a0 [x], {', '.join(ALIAS_LEVELS)}]"


@contextmanager
def limit_file_size(max_bytes):
    """Writes past `max_bytes` fail with EFBIG, as they do with ENOSPC on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("is_flag", [False, True])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        pytest.param(NESTED_ALIASES, "100,000 values", id="aliases"),
        pytest.param(f"[&a {'x' * 5000}{', *a' * 300}]", "1,000,000 characters", id="long alias"),
        pytest.param("[" * 40 + "]" * 40, "32 levels", id="nesting"),
        pytest.param("&a [*a]", "contains it", id="cycle"),
        pytest.param("x" * 20_000, "should be a positive integer", id="long value"),
    ],
)
def test_oversized_config_is_rejected_with_a_short_message(tmp_path, value, message, is_flag):
    config = tmp_path / "job.yaml"
    config.write_text(f"input: x.npy\noutput: y.zarr\nk: {2 if is_flag else value}")
    with pytest.raises(dr.InputError, match=message) as caught:
        load_job(config, [f"k={value}"] if is_flag else [])
    assert len(str(caught.value)) < 1200


def test_ordinary_aliases_are_accepted(tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("input: x.npy\noutput: y.zarr\nk: &count 7\nseed: *count")
    assert load_job(config).seed == 7


@pytest.mark.parametrize("input_name", ["dense.npz", "sparse.npz", "table.csv"])
def test_full_scratch_disk_is_not_an_input_error(invoke_cli, rng, monkeypatch, input_name):
    monkeypatch.setattr("dimred_dask.storage.spooled_arrays.MAX_RESIDENT_BYTES", 0)
    values = rng.random((2000, 20))
    np.savez("dense.npz", values)
    scipy.sparse.save_npz("sparse.npz", scipy.sparse.csr_array(values))
    header = ",".join(["id", *(f"gene{i}" for i in range(20))])
    rows = (f"cell{i}," + ",".join(map(str, row)) for i, row in enumerate(values))
    Path("table.csv").write_text("\n".join([header, *rows]))
    scratch = Path("scratch").resolve()
    scratch.mkdir()
    with limit_file_size(100_000):
        completed = invoke_cli(
            "convert", input_name, "--samples", "rows", "-o", "x.zarr", "--scratch", scratch
        )
    assert completed.returncode == 1
    assert f"written in {scratch}" in completed.stderr
    assert "--scratch" in completed.stderr
    assert not Path("x.zarr").exists()


@pytest.mark.parametrize(
    "command",
    [
        "pca x.npy -k 10 -o out/x.zarr",
        "export r.zarr --to h5ad -o out/x.h5ad",
        "export r.zarr --to csv -o out/x.csv",
    ],
)
def test_full_output_disk_is_reported_and_leaves_no_files(invoke_cli, rng, command):
    np.save("x.npy", rng.random((2000, 20)))
    dr.PCA(10).fit("x.npy").save("r.zarr")
    with limit_file_size(100_000):
        completed = invoke_cli(*command.split())
    assert completed.returncode == 1
    assert f"Free space in {Path('out').resolve()}" in completed.stderr
    assert not list(Path("out").iterdir())


def test_unusable_numba_cache_is_a_cache_miss(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    source = "from dimred_dask.kernels.jit import kernel\n@kernel\ndef double(x): return 2 * x\n"
    (tmp_path / "cached_kernel.py").write_text(source)
    module = importlib.import_module("cached_kernel")
    assert module.double(2) == 4
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(index.read_bytes()[:40])
    assert importlib.reload(module).double(3) == 6

    quota_error = OSError(errno.EDQUOT, "Disk quota exceeded")
    with mock.patch.object(IndexDataCacheFile, "_save_data", side_effect=quota_error):
        assert importlib.reload(module).double(0.25) == 0.5
    # A stale cache index would point to the code that was compiled for integers.
    assert importlib.reload(module).double(0.25) == 0.5
