"""The eigendecomposition of the Gram matrix."""

from dataclasses import replace

import numpy as np

from ..blocks import FLOAT64
from ..reductions import estimate_gram_task_bytes
from .costs import FLOP_SECONDS, CostHints
from .eigen import compute_leading_eigenpairs, estimate_eigensolver_seconds
from .error_bounds import compute_summation_error, select_precision
from .operator import GramMatrix, MatrixOperator
from .solver import ROUNDING_FRACTION, Solver, SolverOptions, SVDResult, compute_relative_errors

_ENTRY_SECONDS = 25e-9  # To allocate, merge and symmetrize an entry of the Gram matrix.


class GramSolver(Solver):
    """An exact solver that takes one pass, but squares the condition number."""

    name = "gram"
    is_exact = True
    error_measure = "bound on the relative rounding error of a variance"

    def solve(self, operator: MatrixOperator, options: SolverOptions) -> SVDResult:
        gram = operator.compute_gram(_select_gram_precision(operator, options))
        eigenvalues, vectors = compute_leading_eigenpairs(gram.values, options.component_count)
        rounding_noise = max(
            float(np.finfo(gram.precision).eps) * min(eigenvalues[0], gram.accumulated_norm),
            float(np.finfo(FLOAT64).eps)
            * (eigenvalues[0] + operator.compute_implicit_centering_sum_squares()),
        )
        summation_error = compute_summation_error(gram.precision, max(operator.shape))
        summation_errors = summation_error * _compute_summed_magnitudes(gram, eigenvalues, vectors)
        result = create_gram_result(
            eigenvalues, vectors, gram.precision, rounding_noise, summation_errors
        )
        # Rounding can swap only eigenvalues that differ by less than the estimated rounding error,
        # which is `max_error` without its safety factor.
        max_error = float(result.errors.max())
        return replace(result, resolution=ROUNDING_FRACTION * max_error if max_error < 1 else 1.0)

    def estimate_seconds(self, hints: CostHints) -> float:
        entry_seconds = hints.row_count * hints.gram_entry_seconds + _ENTRY_SECONDS
        solver_seconds = estimate_eigensolver_seconds(hints.column_count, hints.component_count)
        return entry_seconds * hints.column_count**2 + hints.read_seconds + solver_seconds

    def estimate_bytes(self, hints: CostHints, concurrency: int, budget_bytes: int) -> int:
        eigensolver_bytes = (
            FLOAT64.itemsize * (hints.column_count + hints.component_count) * hints.column_count
        )
        return max(concurrency * estimate_gram_task_bytes(hints.column_count), eigensolver_bytes)

    def estimate_pass_count(self, is_transposed: bool) -> int:
        return 2 if is_transposed else 1


def create_gram_result(
    eigenvalues: np.ndarray,
    vectors: np.ndarray,
    precision: np.dtype,
    rounding_noise: float,
    summation_errors: np.ndarray | float = 0.0,
) -> SVDResult:
    """Return the SVD from the eigenpairs of a Gram matrix, with its error bounds.

    `rounding_noise` estimates the absolute rounding error of every eigenvalue; those that it could
    explain become zero. `summation_errors` are further absolute errors of each eigenvalue.
    """
    noise_floor = max(rounding_noise / ROUNDING_FRACTION, float(np.finfo(FLOAT64).tiny))
    rounding_errors = noise_floor + summation_errors
    return SVDResult(
        np.sqrt(np.where(eigenvalues > noise_floor, eigenvalues, 0)),
        vectors,
        compute_relative_errors(rounding_errors, eigenvalues),
        precision,
        rounding_errors=rounding_errors,
    )


def _select_gram_precision(operator: MatrixOperator, options: SolverOptions) -> np.dtype:
    """Return float64 if the eigensolver dominates the time, since float32 risks a retry."""
    column_count = operator.shape[1]
    saved_seconds = max(operator.shape) * column_count**2 * (FLOP_SECONDS[8] - FLOP_SECONDS[4])
    if 3 * saved_seconds > estimate_eigensolver_seconds(column_count, options.component_count):
        return select_precision(options.precision, options.tol)
    return FLOAT64


def _compute_summed_magnitudes(
    gram: GramMatrix, eigenvalues: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """Return, for each eigenpair, the magnitude that scales its eigenvalue's rounding error.

    Independent errors in the entries of the Gram matrix G add up to about vᵀ·diag(G)·v times their
    relative size. Duplicate columns have equal errors, which add up to vᵀGv times that size.
    """
    if gram.added_row is not None:
        eigenvalues = eigenvalues - (gram.added_row @ vectors) ** 2
    return np.maximum(
        eigenvalues, np.einsum("i,ij,ij->j", gram.accumulated_diagonal, vectors, vectors)
    )
