"""Reduces the start-up and shutdown time of the command line, which dominates a small job."""

import atexit
import gc
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module

_ENVIRONMENT_DEFAULTS = {
    # An idle BLAS thread busy-waits for 2²⁰ CPU cycles. With the default of 2²⁸, it would compete
    # with the imports and with the next pass.
    "OPENBLAS_THREAD_TIMEOUT": "20",
    # Pydantic would otherwise search all installed packages for plugins.
    "PYDANTIC_DISABLE_PLUGINS": "1",
}
# SciPy runs ``from numpy import *``, which imports these subpackages, but no job uses them.
_DEFERRED_MODULES = "numpy.f2py", "numpy.testing"

_is_new_process = ContextVar("is_new_process", default=False)


@contextmanager
def reduce_process_overhead() -> Iterator[None]:
    """Reduce the start-up and shutdown time of a process that exits after the `with` block.

    This does nothing if the command line is called from a program that has imported NumPy.
    """
    if "numpy" in sys.modules:
        yield
        return
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    token = _is_new_process.set(True)
    try:
        yield
    except SystemExit as exit_request:  # Typer also raises it on success.
        if not exit_request.code:
            atexit.register(_exit_without_finalization)
        raise
    finally:
        _is_new_process.reset(token)


def _exit_without_finalization() -> None:
    """Run the other exit handlers, and exit with code 0 without destroying every module."""
    atexit.unregister(_exit_without_finalization)
    atexit._run_exitfuncs()  # They delete scratch files and stop worker processes.
    # If a flush fails, Python's finalization reports the error and sets the exit code.
    with suppress(OSError):
        for stream in filter(None, [sys.stdout, sys.stderr]):  # None if its descriptor is closed.
            stream.flush()
        os._exit(0)


@contextmanager
def optimize_imports() -> Iterator[None]:
    """Inside `reduce_process_overhead`, speed up the imports in the `with` block.

    Imports create hundreds of thousands of objects that live until the process exits, so they are
    excluded from garbage collection. The libraries are imported without their unused parts.
    """
    if not _is_new_process.get():
        yield
        return
    gc.disable()
    try:
        for name in _DEFERRED_MODULES:
            _import_lazily(name)
        _import_without("dask", "jinja2")  # Dask uses it only for HTML in notebooks.
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import_lazily(name: str) -> None:
    """Import the submodule `name`, but run its code only when one of its attributes is accessed."""
    spec = importlib.util.find_spec(name)  # This imports the parent package.
    if name in sys.modules or spec is None or spec.loader is None:
        return
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    parent_name, _, attribute_name = name.rpartition(".")
    setattr(sys.modules[parent_name], attribute_name, module)


def _import_without(name: str, dependency: str) -> None:
    """Import the module `name` as if `dependency` were not installed. Later imports do find it."""
    # The import system treats a module that is None in `sys.modules` as missing.
    sys.modules.setdefault(dependency, None)  # type: ignore[arg-type]
    try:
        import_module(name)
    finally:
        if sys.modules[dependency] is None:
            del sys.modules[dependency]
