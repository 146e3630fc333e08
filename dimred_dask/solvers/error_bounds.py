"""Terms of the reported error bound that several solvers share."""

import math

import numpy as np

from ..blocks import FLOAT32, Moments
from ..kernels.sparse_products import RUN_LENGTH

# The probability that a randomized bound fails for any component of a fit.
FAILURE_PROBABILITY = 1e-6
_NEWTON_STEP_COUNT = 16
_MIN_SERIES_LENGTH = 32


def compute_chi_quantile(degrees_of_freedom: int, probability: float) -> float:
    """Return the norm below which a standard normal vector falls with a small `probability`.

    This inverts the regularized gamma function P(a, x) = xᵃ·e⁻ˣ·S / Γ(a + 1), where S is the series
    1 + x / (a + 1) + x² / ((a + 1)(a + 2)) + …. SciPy's `gammaincinv` gives the same value, but
    importing `scipy.special` takes longer than solving a small problem.
    """
    if not degrees_of_freedom:
        return 0.0
    shape = degrees_of_freedom / 2
    denominators = shape + np.arange(1, _MIN_SERIES_LENGTH + degrees_of_freedom)
    log_target = math.log(probability) + math.lgamma(shape + 1)
    # log P is concave in log x, with the slope a / S, so Newton's method converges from below.
    log_x = log_target / shape
    for _ in range(_NEWTON_STEP_COUNT):
        x = math.exp(log_x)
        series = 1 + np.cumprod(x / denominators).sum()
        log_x += (log_target - shape * log_x + x - math.log(series)) * series / shape
    return math.sqrt(2 * math.exp(log_x))


def compute_summation_error(precision: np.dtype, term_count: int) -> float:
    """Return the relative rounding error of a sum of `term_count` similar terms.

    Similar terms round in the same direction, so the error grows with the length of a sequential
    run, not with its square root. In float32, the sparse kernels limit that length to
    `RUN_LENGTH`, and BLAS sums in panels of about the same length.
    """
    run_length = min(term_count, RUN_LENGTH) if precision == FLOAT32 else term_count
    return float(np.finfo(precision).eps) * run_length / 2


def select_precision(requested: np.dtype, tol: float) -> np.dtype:
    """Return float64 if the summation error of `requested` alone would take half of `tol`."""
    exceeds_tolerance = 2 * compute_summation_error(requested, RUN_LENGTH) > tol
    return np.dtype(np.float64) if exceeds_tolerance else requested


def compute_schur_bounds(moments: Moments, eigenvalues: np.ndarray) -> np.ndarray:
    """Return a lower bound on the relative error of each partial sum of `eigenvalues`.

    The j largest eigenvalues of a Gram matrix sum to at least its j largest diagonal entries
    (Schur's inequality). Those are the features' sums of squares, which `moments` give.
    """
    diagonal = moments.sum_squared_deviations + moments.count * moments.mean**2
    count = len(eigenvalues)
    largest = -np.sort(np.partition(-diagonal, count - 1)[:count])
    lower_bounds = np.maximum(largest.cumsum(), np.finfo(np.float64).tiny)
    return np.maximum(lower_bounds - eigenvalues.cumsum(), 0) / lower_bounds
