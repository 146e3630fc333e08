"""A path below an inaccessible directory gives a permission error, not "does not exist"."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import zarr

import dimred_dask as dr

NOBODY_USER_ID = 65534


@pytest.fixture
def public_directory():
    """Yield a world-readable directory. Other users cannot enter `tmp_path` at all."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


@contextmanager
def deny_access(directory):
    """Make `directory` inaccessible. Root ignores permissions, so it switches to another user."""
    user_id = os.geteuid()
    directory.chmod(0)
    os.seteuid(user_id or NOBODY_USER_ID)
    try:
        yield
    finally:
        os.seteuid(user_id)
        directory.chmod(0o700)


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX file modes")
@pytest.mark.parametrize("denied_name", [".", "x.zarr"])
@pytest.mark.parametrize("function_name", ["open", "load", "Stream"])
def test_inaccessible_directory_raises_permission_error(
    public_directory, denied_name, function_name
):
    zarr.create_array(public_directory / "x.zarr", data=np.eye(4))
    open_path = getattr(dr, function_name)
    with (
        deny_access(public_directory / denied_name),
        pytest.raises(dr.InputError, match="x.zarr .* permission denied"),
    ):
        open_path(public_directory / "x.zarr")
