"""The SVD of the R factor of a tall-skinny QR."""

import numpy as np
from scipy.linalg import svd

from ..blocks import FLOAT64
from .costs import FACTORING_FLOP_SECONDS, FLOP_SECONDS, CostHints
from .error_bounds import compute_summation_error
from .operator import MatrixOperator
from .solver import Solver, SolverOptions, SVDResult, compute_relative_errors

_EPS = float(np.finfo(FLOAT64).eps)
_SVD_MATRIX_COUNT = 7  # R, U, V and LAPACK's workspace, in units of the size of R.
# A lower limit on `term_count`, which covers the rounding error of the SVD on a small matrix.
_MIN_TERM_COUNT = 64


class TsqrSolver(Solver):
    """An exact, backward stable solver, which keeps small components accurate."""

    name = "tsqr"
    is_exact = True
    error_measure = "bound on the relative rounding error of a singular value"

    def solve(self, operator: MatrixOperator, options: SolverOptions) -> SVDResult:
        statistics = operator.compute_statistics()  # Rejects constant data before the long pass.
        r_factor = self._compute_r_factor(operator)
        return compute_factor_svd(
            r_factor, options, max(operator.shape), statistics.centering_sum_squares
        )

    def _compute_r_factor(self, operator: MatrixOperator) -> np.ndarray:
        return operator.compute_r_factor()

    def estimate_seconds(self, hints: CostHints) -> float:
        qr_seconds = 2.5 * hints.row_count * FLOP_SECONDS[8]
        svd_seconds = 6 * hints.column_count * FACTORING_FLOP_SECONDS
        return (qr_seconds + svd_seconds) * hints.column_count**2

    def estimate_bytes(self, hints: CostHints, concurrency: int, budget_bytes: int) -> int:
        # Each task holds two matrices of the size of R.
        return FLOAT64.itemsize * max(2 * concurrency, _SVD_MATRIX_COUNT) * hints.column_count**2

    def estimate_pass_count(self, is_transposed: bool) -> int:
        return 2


def compute_factor_svd(
    factor: np.ndarray, options: SolverOptions, term_count: int, centering_sum_squares: float
) -> SVDResult:
    """Return the SVD of A from any `factor` S with SᵀS = AᵀA, which is overwritten.

    `term_count` is `max(A.shape)`. `centering_sum_squares` is the sum of squares that centering
    removed from the data.
    """
    _, values, vectors = svd(factor, full_matrices=False, overwrite_a=True, check_finite=False)
    values = values[: options.component_count]
    errors = compute_relative_errors(max(_EPS * values[0], np.finfo(FLOAT64).tiny), values)
    is_null = values <= term_count * _EPS * values[0]
    # Stored data with a large offset has a rounding error proportional to that offset.
    is_null |= (errors > options.tol) & (values <= _EPS * np.sqrt(centering_sum_squares))
    # The inner products of the reflections add an error in proportion to each value itself.
    summation_error = compute_summation_error(FLOAT64, max(term_count, _MIN_TERM_COUNT))
    errors = np.minimum(errors + summation_error, 1)
    return SVDResult(
        np.where(is_null, 0, values),
        vectors[: options.component_count].T,
        np.where(is_null, 0, errors),
        FLOAT64,
        rounding_errors=2 * errors * values**2,
    )
