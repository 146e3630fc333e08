"""Fixtures and process-wide settings for all tests."""

import logging
import os
import signal
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from dimred_dask.execution.blas import limit_blas_threads
from dimred_dask.matrix import inputs
from dimred_dask.pipeline.cli import main
from helpers.common import override_block_size

# Commands that the tests start inherit these settings. Without them, idle BLAS threads busy-wait
# on the core that another test process needs, and every command recompiles the package's bytecode.
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell's background job ignores SIGINT. Restore the handler, or the commands that the tests
# interrupt would inherit that setting.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def limit_blas_in_long_tests(request):
    """Use one BLAS thread in a long test, because the other test process occupies the other core.

    The commands that a test starts are not limited, so that they use memory as a user's would.
    """
    with limit_blas_threads(1) if request.node.get_closest_marker("long") else nullcontext():
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def small_blocks():
    """Limit blocks to 600 values, so that a small matrix has many blocks and partitions."""
    with override_block_size(600):
        yield


@pytest.fixture
def float32_enabled(monkeypatch):
    """Treat every input as large, which enables float32 arithmetic wherever it is allowed."""
    monkeypatch.setattr(inputs, "_LARGE_VALUES", 0)
    monkeypatch.setattr(inputs, "_LARGE_SIDE", 0)


@pytest.fixture
def lazy_loading(monkeypatch):
    """Make `dr.load` return lazy scores, as it does for a large result."""
    monkeypatch.setattr("dimred_dask.estimators.loading._LOADED_SCORES_BYTES", 0)


@pytest.fixture(scope="session")
def reference_data():
    """Return the directory named by `DIMRED_REFERENCE_DATA`, or skip the test if it is unset."""
    if "DIMRED_REFERENCE_DATA" not in os.environ:
        pytest.skip("DIMRED_REFERENCE_DATA is not set")
    return Path(os.environ["DIMRED_REFERENCE_DATA"])


def pytest_collection_modifyitems(items):
    """Mark every test that reads the reference data, or is `exhaustive`, as `long`."""
    for item in items:
        if "reference_data" in item.fixturenames or item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.long)


@pytest.fixture
def invoke_cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs the CLI in this process, which avoids the start-up time.

    The function runs in `tmp_path`. Its result has `returncode`, `stdout` and `stderr`.
    """
    logger = logging.getLogger("dimred_dask")
    original_level = logger.level
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments):
        with (
            mock.patch("sys.argv", ["dimred", *map(str, arguments)]),
            mock.patch("signal.signal"),
            mock.patch.object(logger, "handlers", []),
            warnings.catch_warnings(),
            pytest.raises(SystemExit) as exit_info,
        ):
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(returncode=exit_info.value.code, stdout=stdout, stderr=stderr)

    yield run_main
    logger.setLevel(original_level)
