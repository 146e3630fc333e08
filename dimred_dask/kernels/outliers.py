"""The largest standardized value of each row."""

import numpy as np

from .jit import kernel


@kernel
def compute_max_abs_z_scores(
    values: np.ndarray, means: np.ndarray, inverse_stds: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` from the first `len(means)` columns of `values`. A NaN gives NaN."""
    for row in range(len(values)):
        maximum = 0.0
        total = 0.0
        for column in range(len(means)):
            z_score = abs(values[row, column] - means[column]) * inverse_stds[column]
            maximum = z_score if z_score > maximum else maximum
            total += z_score
        out[row] = maximum if total == total else np.nan
