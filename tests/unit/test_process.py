"""A termination signal ends the process without a traceback, whichever statement it interrupts."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import signal, time
from dimred_dask.process import install_termination_handlers

class InterruptedConstructor:
    def __init__(self):
        signal.raise_signal({signal_number})
        self.file = None

    def __del__(self):
        self.file

class InterruptedFinalizer:
    def __del__(self):
        signal.raise_signal({signal_number})

signal.signal(signal.SIGINT, signal.default_int_handler)
install_termination_handlers()
try:
    {class_name}()
    for _ in range(3000):
        time.sleep(0.01)
except KeyboardInterrupt:
    raise SystemExit(130)
"""


@pytest.mark.parametrize("class_name", ["InterruptedConstructor", "InterruptedFinalizer"])
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_the_process_without_traceback(class_name, signal_number):
    program = PROGRAM.format(class_name=class_name, signal_number=int(signal_number))
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (completed.returncode, completed.stderr) == (128 + signal_number, "")
