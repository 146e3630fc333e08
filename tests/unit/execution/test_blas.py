"""The process-wide limit on BLAS threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from dimred_dask.execution import ExecutionConfig, Executor
from dimred_dask.execution.blas import limit_blas_threads


@pytest.fixture(autouse=True)
def limit_blas_in_long_tests():
    """Override the global fixture, because these tests measure the limits."""


def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_lowest_limit_applies():
    with limit_blas_threads(64):
        original_counts = get_thread_counts()
        with limit_blas_threads(1), limit_blas_threads(2):
            assert get_thread_counts() == {1}
        assert get_thread_counts() == original_counts
    with threadpool_limits(1), limit_blas_threads(2):
        assert get_thread_counts() == {1}


def test_workers_limit_blas_between_passes():
    with threadpool_limits(2):
        with Executor.start(ExecutionConfig(workers=1)):
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {2}


@pytest.mark.long  # `make test` limits BLAS to one thread.
def test_limit_is_restored_by_last_thread_to_exit():
    with limit_blas_threads(1):
        assert get_thread_counts() == {1}
    original_counts = get_thread_counts()
    if original_counts == {1}:
        pytest.skip("BLAS is already limited to one thread")
    first_context = limit_blas_threads(2)
    second_context = limit_blas_threads(1)
    with ThreadPoolExecutor(1) as first_pool, ThreadPoolExecutor(1) as second_pool:
        first_pool.submit(first_context.__enter__).result()
        second_pool.submit(second_context.__enter__).result()
        first_pool.submit(first_context.__exit__, None, None, None).result()
        assert second_pool.submit(get_thread_counts).result() == {1}
        second_pool.submit(second_context.__exit__, None, None, None).result()
        assert (
            second_pool.submit(get_thread_counts).result() == get_thread_counts() == original_counts
        )
