"""The choice of the default scratch directory."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from dimred_dask.storage import scratch


@pytest.mark.skipif(not os.access("/var/tmp", os.W_OK), reason="/var/tmp is not writable")
@pytest.mark.parametrize(("file_system", "expected"), [("tmpfs", "/var/tmp"), ("ext4", "/tmp")])
def test_tmpfs_is_avoided_unless_tmpdir_is_set(monkeypatch, file_system, expected):
    mount = SimpleNamespace(fstype=file_system, mountpoint="/tmp")
    monkeypatch.setattr("psutil.disk_partitions", lambda **_: [mount])
    monkeypatch.setattr(scratch, "_is_tmpfs", scratch._is_tmpfs.__wrapped__)
    monkeypatch.setattr("tempfile.tempdir", "/tmp")
    monkeypatch.delenv("TMPDIR", raising=False)
    assert scratch.get_temp_directory() == Path(expected)
    monkeypatch.setenv("TMPDIR", "/tmp")
    assert scratch.get_temp_directory() == Path("/tmp")
