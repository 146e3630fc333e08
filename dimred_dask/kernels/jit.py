"""Decorators that compile Numba kernels, with an optional on-disk cache."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


class _OptionalCache(FunctionCache):
    """Numba's disk cache, except that a file that cannot be read or written is a cache miss."""

    def _index_key(self, sig: Any, codegen: Any) -> tuple[Any, ...]:
        # Numba's key omits NUMBA_BOUNDSCHECK, so a run with bounds checks would load unchecked
        # code, and a later run without them would load the slower checked code.
        has_bounds_checks = bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]
        return (*super()._index_key(sig, codegen), has_bounds_checks)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(Exception):  # Unpickling a truncated file can raise any exception.
            # The base method first imports all of Numba's implementations, which is slow and needed
            # only to compile. Loading a cached kernel needs only the runtime, unless the kernel
            # hashes strings.
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:
            # The index is written first, so it can now point to a file with outdated code.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()


def kernel[Function: Callable[..., Any]](
    function: Function, *, fastmath: frozenset[str] = frozenset({"contract"})
) -> Function:
    """Compile `function` as a serial kernel that releases the GIL.

    Dask supplies the threads. Numba does not check bounds by default, so indices are validated
    once, where a block is read.
    """
    compiled: Any = numba.njit(nogil=True, error_model="numpy", fastmath=set(fastmath))(function)
    with suppress(RuntimeError, OSError):  # No writable directory: compile in each process.
        compiled._cache = _OptionalCache(function)  # As `enable_caching` does.
    return compiled


def summing_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a `kernel` that may reassociate sums, so that they vectorize."""
    return kernel(function, fastmath=frozenset({"contract", "reassoc", "nsz"}))
