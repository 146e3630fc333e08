"""Process-wide settings that apply only to the command line, and not to library calls."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

_SIGNAL_EXIT_OFFSET = 128  # Shells report death by signal N as exit code 128 + N.
_SIGNAL_RETRY_SECONDS = 0.01

_is_process_dedicated = ContextVar("is_process_dedicated", default=False)


@contextmanager
def dedicate_process() -> Iterator[None]:
    """Declare that this process only runs jobs, so that `memory` limits its total memory use."""
    token = _is_process_dedicated.set(True)
    try:
        yield
    finally:
        _is_process_dedicated.reset(token)


def is_process_dedicated() -> bool:
    """Return whether the caller is inside `dedicate_process`."""
    return _is_process_dedicated.get()


def install_termination_handlers() -> None:
    """Make SIGINT and SIGTERM raise an exception, so that temporary files are removed."""
    signal.signal(signal.SIGTERM, _raise_on_signal)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # Shells ignore it for `command &`.
        signal.signal(signal.SIGINT, _raise_on_signal)


def _raise_on_signal(signal_number: int, _frame: FrameType | None) -> None:
    """Raise `KeyboardInterrupt` for SIGINT, and `SystemExit` for SIGTERM.

    The exception can interrupt any statement. If it interrupts a constructor, the finalizer of the
    incomplete object may fail, which is not reported. If it interrupts a finalizer, Python discards
    it, so the signal is sent again.
    """
    is_interrupt = signal_number == signal.SIGINT
    error = KeyboardInterrupt() if is_interrupt else SystemExit(_SIGNAL_EXIT_OFFSET + signal_number)

    def handle_finalizer_error(unraisable: sys.UnraisableHookArgs) -> None:
        if unraisable.exc_value is error:
            threading.Timer(_SIGNAL_RETRY_SECONDS, signal.raise_signal, [signal_number]).start()

    sys.unraisablehook = handle_finalizer_error
    raise error
