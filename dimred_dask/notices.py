"""Issuing of `DimredWarning`, and recording of its messages for storage with a result."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from .errors import DimredWarning

# A warning is attributed to the first frame outside these files, which is the user's call.
_INTERNAL_FILE_PREFIXES = str(Path(__file__).parent), contextlib.__file__.removesuffix(".py")
_recordings: ContextVar[tuple[list[str], ...]] = ContextVar("recordings", default=())
_is_suppressed: ContextVar[bool] = ContextVar("is_suppressed", default=False)


def issue_warning(message: str) -> None:
    """Issue `message` as a `DimredWarning`, and add it to every active recording.

    A message that an active recording already holds is not issued again. Call this on the client:
    a Dask task has no active recording.
    """
    if _is_suppressed.get():
        return
    recordings = _recordings.get()
    is_repeat = any(message in recording for recording in recordings)
    for recording in recordings:
        if message not in recording:
            recording.append(message)
    if not is_repeat:
        warnings.warn(message, DimredWarning, skip_file_prefixes=_INTERNAL_FILE_PREFIXES)


@contextlib.contextmanager
def record_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the messages passed to `issue_warning`. Recordings can nest."""
    messages: list[str] = []
    token = _recordings.set((*_recordings.get(), messages))
    try:
        yield messages
    finally:
        _recordings.reset(token)


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Make `issue_warning` a no-op, for an auxiliary computation whose result users never see."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


def get_recorded_warnings() -> list[str]:
    """Return the distinct messages of all active recordings, in the order of issue."""
    return list(dict.fromkeys(message for messages in _recordings.get() for message in messages))
