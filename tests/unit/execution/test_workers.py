"""Process-wide changes to workers are made only where they are needed."""

from types import SimpleNamespace
from unittest import mock

import pytest
from tornado.iostream import SSLIOStream

from dimred_dask.execution import workers
from dimred_dask.execution.tls import patch_tls_close


@pytest.fixture
def mallopt(monkeypatch):
    function = mock.Mock()
    monkeypatch.setattr(workers, "find_libc_function", lambda _: function)
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    return function


def make_worker(memory_limit):
    return SimpleNamespace(memory_manager=SimpleNamespace(memory_limit=memory_limit))


def test_allocator_is_tuned_and_then_restored(mallopt, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "4096")
    for is_enabled in True, False:
        workers.tune_allocator(is_enabled, make_worker(4 * 10**9))
    thresholds = [call.args[1] for call in mallopt.call_args_list]
    assert thresholds == [64 << 20, 32 << 20, 65536, 4096]


@pytest.mark.parametrize("is_enabled", [False, True])
def test_allocator_is_unchanged_if_worker_is_small_or_has_no_trim_threshold(
    mallopt, monkeypatch, is_enabled
):
    workers.tune_allocator(is_enabled, make_worker(600 * 10**6))
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_")
    workers.tune_allocator(is_enabled, make_worker(4 * 10**9))
    mallopt.assert_not_called()


@pytest.mark.parametrize(("protocol", "expects_patch"), [("tcp", False), ("tls", True)])
def test_only_tls_workers_are_patched(monkeypatch, protocol, expects_patch):
    worker = mock.Mock(address=f"{protocol}://127.0.0.1:1")
    monkeypatch.setattr("distributed.get_worker", lambda: worker)
    original_close = SSLIOStream.close_fd
    monkeypatch.setattr(SSLIOStream, "close_fd", original_close)  # Restored after the test.
    patch_tls_close.cache_clear()
    try:
        with workers.enter_worker_task():
            assert (SSLIOStream.close_fd is not original_close) == expects_patch
    finally:
        patch_tls_close.cache_clear()
