"""Exception and warning classes. Each message names the location, the cause and the remedy."""

import os
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

from .redaction import MAX_LINE_LENGTH, sanitize_message


class DimredError(Exception):
    """Base class of the errors that dimred-dask raises for an expected failure.

    It is raised directly for a failure of the environment, such as a full disk, an unreachable
    server or a missing optional dependency. The command line prints the message without a
    traceback, and exits with status 1.

    Parameters
    ----------
    message : object, default=""
        Converted to a string. Credentials in it are masked, and very long lines are truncated.

    See Also
    --------
    InputError : Invalid data or options.
    AccuracyError : The tolerance was not reached.
    ClusterError : The cluster was lost.

    Examples
    --------
    >>> import dimred_dask as dr
    >>> print(dr.DimredError("Cannot read s3://user:password@bucket/x.zarr"))
    Cannot read s3://***@bucket/x.zarr
    """

    def __init__(self, message: object = "") -> None:
        # Any message can quote an argument, so secrets and oversized values are removed here.
        super().__init__(sanitize_message(str(message)))


class InputError(DimredError, ValueError):
    """The data, an option or the config file is invalid.

    A subclass of `DimredError` and `ValueError`. The command line exits with status 2.

    Parameters
    ----------
    message : object, default=""
        The file or parameter, the cause and the remedy.

    Examples
    --------
    >>> import dimred_dask as dr
    >>> try:
    ...     dr.open("absent.h5ad")
    ... except dr.InputError as error:
    ...     print(error)
    absent.h5ad does not exist. Check the path.
    """


class TransformError(InputError):
    """A transform received invalid values. The caller adds the input's name to the message."""


class NotCountsError(TransformError):
    """A step that requires raw counts received other values."""


class NoSamplesError(InputError):
    """A filter removed all samples."""


class NoLayersError(InputError):
    """A layer was requested from an input that has no layers."""


class CorruptionError(InputError):
    """A file of a stream is missing or corrupt."""


class BudgetError(InputError):
    """The job does not fit in the memory budget, `--memory` (`memory=`).

    A subclass of `InputError`.

    Parameters
    ----------
    message : object, default=""
        What requires the memory, and how much.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> try:
    ...     dr.PCA(2, memory="1MB").fit(np.eye(1000))
    ... except dr.BudgetError:
    ...     print("Increase memory=")
    Increase memory=
    """


class AccuracyError(DimredError, RuntimeError):
    """No solver that fits in the memory budget reached the tolerance, `--tol` (`tol=`).

    A subclass of `DimredError` and `RuntimeError`.

    Parameters
    ----------
    message : object, default=""
        The error bound that was reached, and the remedy.

    See Also
    --------
    BudgetError : No solver fits in the memory budget.
    """


class ClusterError(DimredError, RuntimeError):
    """The Dask scheduler is unreachable, or all of its workers were lost.

    A subclass of `DimredError` and `RuntimeError`.

    Parameters
    ----------
    message : object, default=""
        The cause and the remedy.
    """


class DimredWarning(UserWarning):
    """A condition that does not stop the job, but can affect the meaning of its result.

    A subclass of `UserWarning`. The warnings of a fit are also stored in `report_["warnings"]`.

    Examples
    --------
    Turn these warnings into errors:

    >>> import warnings
    >>> import dimred_dask as dr
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", dr.DimredWarning)
    """


def format_suggestion(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice closest to the unknown `word`, or all `choices`."""
    choices = list(choices)
    close_matches = get_close_matches(str(word)[:MAX_LINE_LENGTH].lower(), choices, n=1)
    if close_matches:
        return f"Did you mean '{close_matches[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."


def check_accessible(path: object) -> None:
    """Raise `InputError` if a directory on the local `path` lacks search permission.

    `pathlib` reports a path below such a directory as nonexistent.
    """
    if not isinstance(path, Path):
        return
    try:
        os.stat(f"{path}/.")  # noqa: PTH116  A Path would drop the dot.
    except PermissionError:
        raise InputError(
            f"{path} cannot be accessed: permission denied. Check the directory's permissions."
        ) from None
    except OSError, ValueError:  # A regular file or a missing path, which the caller checks.
        pass


def check_exists(path: Any, *, require_file: bool = False, description: str | None = None) -> None:
    """Raise `InputError` unless the path or URL exists.

    `description`, such as "The sample sheet", precedes the path in the message.
    """
    check_accessible(path)
    if not (path.is_file() if require_file else path.exists()):
        name = f"{description} {path}" if description else path
        raise InputError(f"{name} does not exist. Check the path.")


def import_optional(module: str, extra: str, needed_by: object) -> Any:
    """Import `module`, or raise `DimredError` that names the `extra` to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise DimredError(
            f"{needed_by} needs {error.name or module}, which is not installed. "
            f"Install it with: pip install 'dimred-dask[{extra}]'"
        ) from None
