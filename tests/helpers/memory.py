"""Peak memory measurement of a `dimred` command."""

import subprocess
import sys

import pytest

from helpers.common import DIMRED_EXECUTABLE

# A child inherits the peak RSS of the process that forks it, so a small intermediate process
# starts the command instead of pytest.
MEASUREMENT_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="ru_maxrss is read as KiB, its unit on Linux"
)


def measure_peak_memory(memory, *arguments):
    """Run `dimred` with two workers and the budget `memory`, and return its peak RSS in bytes."""
    command = [DIMRED_EXECUTABLE, *map(str, arguments), "--memory", str(memory), "--workers", "2"]
    output = subprocess.check_output([sys.executable, "-c", MEASUREMENT_SCRIPT, *command])
    return 1024 * int(output.split()[-1])
