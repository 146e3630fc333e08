"""The on-disk cache of compiled kernels."""

import importlib
import os
import subprocess
import sys

import numba
import numpy as np
import pytest

KERNEL_SOURCE = """
from dimred_dask.kernels.jit import kernel

@kernel
def read_element(values, index):
    return values[index]
"""


def test_cache_separates_builds_with_and_without_bounds_checks(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "indexing_kernel.py").write_text(KERNEL_SOURCE)
    module = importlib.import_module("indexing_kernel")
    values = np.arange(8.0)[:4]  # An unchecked read at index 5 stays inside the base array.

    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 0)
    assert module.read_element(values, 5) == 5

    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    with pytest.raises(IndexError):
        importlib.reload(module).read_element(values, 5)

    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 0)
    read_element = importlib.reload(module).read_element
    assert read_element(values, 5) == 5
    assert read_element.stats.cache_hits


def test_loading_cached_code_does_not_import_the_compiler(tmp_path):
    (tmp_path / "indexing_kernel.py").write_text(KERNEL_SOURCE)
    script = (
        "import sys, numpy, indexing_kernel;"
        "print(indexing_kernel.read_element(numpy.eye(2), 1), 'numba.np.arraymath' in sys.modules)"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    outputs = [
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
        for _ in range(2)
    ]
    assert outputs == [b"[0. 1.] True\n", b"[0. 1.] False\n"]
