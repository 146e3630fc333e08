"""The settings in Dask's config that apply unless a job overrides them."""

import sys
from contextlib import suppress
from numbers import Integral
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from ..errors import InputError, format_suggestion

CLIENT_MEMORY_KEY = "dimred.client-memory"
_SYNCHRONOUS_NAMES = "sync", "synchronous", "single-threaded"
_THREAD_NAMES = "threads", "threading"
_PROCESS_NAMES = "processes", "multiprocessing"
_CLIENT_NAMES = "distributed", "dask.distributed"


def _get_scheduler_setting() -> Any:
    """Return Dask's `scheduler`: a lowercase name, a client, an executor, a function or None."""
    setting = dask.config.get("scheduler", None) or None
    if not isinstance(setting, str):
        return setting
    names = [*_SYNCHRONOUS_NAMES, *_THREAD_NAMES, *_PROCESS_NAMES, *_CLIENT_NAMES]
    if setting.lower() not in names:
        raise InputError(
            f"The Dask config key scheduler has the unknown value '{setting}'. "
            f"{format_suggestion(setting, names)}"
        )
    return setting.lower()


def get_configured_worker_count() -> int | None:
    """Return the number of threads or processes that Dask's config selects, or None."""
    setting = _get_scheduler_setting()
    if setting in _SYNCHRONOUS_NAMES:
        return 1
    # Dask reads this attribute of an executor too.
    count = getattr(setting, "_max_workers", None) or dask.config.get("num_workers", None)
    if count and (not isinstance(count, Integral) or int(count) < 1):
        raise InputError(
            f"The Dask config key num_workers must be a positive integer, got {count!r}."
        )
    return int(count) if count else None


def select_thread_count(worker_count: int | None) -> int:
    """Return `worker_count`, or else the number in Dask's config, or else one for each core."""
    return worker_count or get_configured_worker_count() or CPU_COUNT


def selects_processes() -> bool:
    """Return whether Dask's config selects worker processes on this machine."""
    return _get_scheduler_setting() in _PROCESS_NAMES and not _is_in_dask_task()


def get_active_client() -> Any:
    """Return the client on which Dask would compute a collection, or None.

    Inside a Dask task the result is None, because waiting for other tasks there can deadlock.
    """
    # `dask.base.get_scheduler` would import `distributed`, which is slow, for every job.
    distributed = sys.modules.get("distributed")
    if distributed is None or _is_in_dask_task():
        return None
    setting = _get_scheduler_setting()
    client = getattr(setting, "__self__", setting)  # The setting can be the method `Client.get`.
    if isinstance(client, distributed.Client):
        return client
    if setting is None or setting in _CLIENT_NAMES:
        with suppress(ValueError):
            return distributed.Client.current()
    return None


def _is_in_dask_task() -> bool:
    distributed = sys.modules.get("distributed")
    with suppress(ValueError):
        return distributed is not None and distributed.get_worker() is not None
    return False


def get_configured_client_bytes() -> int | None:
    """Return the value of `CLIENT_MEMORY_KEY`, or None if it is not set."""
    size = dask.config.get(CLIENT_MEMORY_KEY, None)
    if size is None:
        return None
    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        if parse_bytes(size) > 0:
            return parse_bytes(size)
    raise InputError(
        f"The Dask config key {CLIENT_MEMORY_KEY} must be a size such as 4GB, got {size!r}."
    )
