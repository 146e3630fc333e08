"""Runs one contender on one input, and prints its time, peak memory and result summary as JSON.

Usage: python -m benchmarks.measure WORKLOAD CONTENDER PATH [WARM_UP_PATH]

Without WARM_UP_PATH, it computes the reference result for CONTENDER instead.
"""

import json
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

from .workloads import WORKLOADS

_READ_BYTES = 1 << 20


def get_peak_memory_bytes():
    """Return the peak RSS of this process. On Linux, return the maximum over its children too."""
    status_file = Path("/proc/self/status")
    if status_file.exists():  # On Linux, ru_maxrss starts from the parent's peak.
        process_peak_kib = int(status_file.read_text().split("VmHWM:")[1].split()[0])
        children_peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        return 1024 * max(process_peak_kib, children_peak_kib)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def fill_page_cache(path):
    """Read the files of the input `path`, which the system may have evicted since the last run."""
    for file_path in path.rglob("*") if path.is_dir() else [path]:
        if file_path.is_file():
            with file_path.open("rb") as file:
                while file.read(_READ_BYTES):
                    pass


def main(workload_name, title, path, warm_up_path=None):
    warnings.simplefilter("ignore")
    workload = WORKLOADS[workload_name]
    contender = (workload.contenders | workload.interfaces)[title]
    with tempfile.TemporaryDirectory() as warm_up_scratch, tempfile.TemporaryDirectory() as scratch:
        if warm_up_path:  # The warm-up excludes imports and compilation from the time.
            contender.run(contender.load(Path(warm_up_path)), Path(warm_up_scratch))
        else:
            contender = contender.reference or workload.reference
        data = contender.load(Path(path))
        fill_page_cache(data if isinstance(data, Path) else Path(path))
        start_time = time.perf_counter()
        result = contender.run(data, Path(scratch))
        seconds = time.perf_counter() - start_time
        peak_bytes = get_peak_memory_bytes()
    if isinstance(result, dict):  # An external program reported its own time.
        seconds = result["seconds"]
        result = result["result"]
    summary = list(map(float, workload.compute_summary(result, data)))
    print(json.dumps({"seconds": seconds, "peak_bytes": peak_bytes, "summary": summary}))


if __name__ == "__main__":
    main(*sys.argv[1:])
