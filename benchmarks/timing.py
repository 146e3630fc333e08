"""Times several contenders in alternation, so that changes in machine load affect all alike."""

import gc
import statistics
import time

_MIN_ROUND_COUNT = 5
_MAX_ROUND_COUNT = 200
_TARGET_SECONDS = 2  # Rounds are repeated until their total time reaches this.


def measure_median_times(*functions):
    """Return the median time of each of `functions`, and the result of its untimed first call."""
    results = [function() for function in functions]
    # Otherwise a call may be charged for a collection of all the objects of the imported modules.
    gc.collect()
    gc.freeze()
    rounds = []
    while len(rounds) < _MIN_ROUND_COUNT or (
        len(rounds) < _MAX_ROUND_COUNT and sum(map(sum, rounds)) < _TARGET_SECONDS
    ):
        rounds.append(list(map(_measure_call, functions)))
    gc.unfreeze()
    return list(map(statistics.median, zip(*rounds, strict=True))), results


def _measure_call(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
