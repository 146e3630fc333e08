"""The command line of the benchmarks that run named cases in this process."""

import argparse
import logging
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def parse_case_arguments(module_name, description, case_names):
    """Silence warnings, and yield the requested case names and the directory of the inputs."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser(prog=f"python -m {module_name}", description=description)
    parser.add_argument(
        "names",
        nargs="*",
        choices=list(case_names),
        metavar="CASE",
        help=f"any of: {'; '.join(case_names)}",
    )
    parser.add_argument("--data", type=Path, help="a directory in which to cache the inputs")
    arguments = parser.parse_args()
    if arguments.data:
        arguments.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        yield arguments.names or list(case_names), arguments.data or Path(temporary_directory)
