"""Block Krylov iteration, with one pass for each step, until the error bounds are within `tol`."""

import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from ..blocks import FLOAT64, Moments
from ..execution.blas import limit_blas_threads
from .costs import FACTORING_FLOP_SECONDS, FLOP_SECONDS, CostHints
from .error_bounds import compute_schur_bounds, select_precision
from .lanczos import RitzPairs, iterate_block_lanczos
from .operator import MatrixOperator
from .solver import (
    ROUNDING_FRACTION,
    Solver,
    SolverOptions,
    SVDResult,
    compute_relative_errors,
    round_up_columns,
)
from .tall_products import TallProducts

_TYPICAL_PASS_COUNT = 10
_MIN_PASS_COUNT = 3
_NARROW_PASS_EXPONENT = 0.4  # Passes grow as this power of the reduction in block size.
_MIN_GAUSSIAN_COLUMNS = 10  # Added to a warm start, to test for missed eigenvalues.
_MIN_RESOLUTION = 1e-14
# With a basis of three blocks, a restart keeps only one. The iteration then stalls on an eigenvalue
# cluster as large as a block.
_MIN_BASIS_BLOCKS = 4
_MAX_BASIS_BLOCKS = 24
_MAX_BASIS_COLUMNS = 800
_MAX_BASIS_FRACTION = 1 / 8  # A fraction of the memory budget.
_ORTHOGONALIZATION_BLOCKS = 5  # The temporary blocks that extending the basis needs.
# For a matrix with at least this many stored values, a reduced block size is tried first, for a
# limited number of passes.
_MIN_NARROW_NNZ = 2_000_000
_MAX_NARROW_PASSES = 100
_MAX_NARROWING_FACTOR = 4  # The full block size divided by the narrow one.
# Up to this many stored values, iteration continues past `tol` while convergence is fast.
_MAX_REFINED_NNZ = 30_000_000
_FAST_CONVERGENCE_FACTOR = 10  # The error reduction per pass that counts as fast.
_MAX_EXTRA_ACCURACY = 1000  # Iteration past `tol` stops at `tol` divided by this.
# An eigenvalue whose observed multiplicity is this fraction of the block size may have more copies.
_CLUSTER_FRACTION = 0.75
# With a narrow block, iteration continues down to `tol` divided by this, to separate eigenvalues
# whose error bounds overlap. That is cheaper than starting again with the full block size.
_SEPARATION_TOL_DIVISOR = 16
_MAX_FLOAT32_OFFSET = 100  # The squared mean, as a multiple of the total variance.


class KrylovSolver(Solver):
    """An iterative solver whose memory is linear in the number of columns."""

    name = "krylov"
    is_exact = False
    error_measure = "bound on the relative residual and error of a variance"

    oversampling: int = Field(default=10, ge=0)
    max_passes: int = Field(default=200, ge=_MIN_PASS_COUNT)

    def solve(self, operator: MatrixOperator, options: SolverOptions) -> SVDResult:
        precision = _select_krylov_precision(operator, options)
        component_count = min(options.component_count, *operator.shape)
        options = replace(options, component_count=component_count, precision=precision)
        hints = operator.get_cost_hints(component_count, precision)
        full_size = self._get_block_size(hints)
        narrow_size = self._get_narrow_block_size(hints)
        basis_size = self._get_basis_size(hints, operator.memory_budget_bytes)
        # After each step, idle BLAS threads would busy-wait and slow the next pass.
        with limit_blas_threads(1) if operator.occupies_all_threads else nullcontext():
            history: list[float] = []
            if narrow_size < full_size and options.start_vectors is None:
                result = _iterate(
                    operator, options, narrow_size, basis_size, _MAX_NARROW_PASSES, is_narrow=True
                )
                history = result.history
                has_cluster = _has_eigenvalue_cluster(result.values**2, result.errors, narrow_size)
                if len(history) < _MAX_NARROW_PASSES and not has_cluster:
                    return result
            result = _iterate(operator, options, full_size, basis_size, self.max_passes)
        return replace(result, history=history + result.history)

    def _get_block_size(self, hints: CostHints) -> int:
        return min(hints.column_count, round_up_columns(hints.component_count + self.oversampling))

    def _get_narrow_block_size(self, hints: CostHints) -> int:
        """Return the block size to try first. It needs more passes, but fewer products in total."""
        full_size = self._get_block_size(hints)
        if hints.nnz < _MIN_NARROW_NNZ or self.max_passes < 2 * _MAX_NARROW_PASSES:
            return full_size
        reduced_size = round_up_columns(full_size // _MAX_NARROWING_FACTOR)
        return min(full_size, max(reduced_size, hints.min_operand_columns))

    def _get_basis_size(self, hints: CostHints, budget_bytes: int) -> int:
        """Return the maximum column count of the basis. It is independent of the worker count."""
        block_size = self._get_block_size(hints)
        block_bytes = FLOAT64.itemsize * hints.column_count * block_size
        max_block_count = int(_MAX_BASIS_FRACTION * budget_bytes) // block_bytes
        block_count = min(max_block_count, _MAX_BASIS_COLUMNS // block_size, _MAX_BASIS_BLOCKS)
        return min(hints.column_count, max(block_count, _MIN_BASIS_BLOCKS) * block_size)

    def estimate_seconds(self, hints: CostHints) -> float:
        block_size = self._get_narrow_block_size(hints)
        size_ratio = self._get_block_size(hints) / block_size
        pass_count = _TYPICAL_PASS_COUNT * size_ratio**_NARROW_PASS_EXPONENT
        product_seconds = block_size * hints.normal_column_seconds
        # At most two orthogonalizations, of two products each, against up to `pass_count` blocks.
        basis_flops = 8 * hints.column_count * block_size**2 * pass_count
        basis_seconds = basis_flops * FLOP_SECONDS[FLOAT64.itemsize]
        ritz_seconds = (
            min(pass_count * block_size, _MAX_BASIS_COLUMNS) ** 3 * FACTORING_FLOP_SECONDS
        )
        return pass_count * (product_seconds + hints.read_seconds + basis_seconds + ritz_seconds)

    def estimate_bytes(self, hints: CostHints, concurrency: int, budget_bytes: int) -> int:
        basis_size = self._get_basis_size(hints, budget_bytes)
        # A pass holds the operand and the result, and each task holds a state and one product.
        block_count = max(2 + 2 * concurrency, _ORTHOGONALIZATION_BLOCKS)
        column_count = basis_size + block_count * self._get_block_size(hints)
        return FLOAT64.itemsize * (hints.column_count * column_count + 2 * basis_size**2)

    def estimate_pass_count(self, is_transposed: bool) -> int:
        return 1 + _TYPICAL_PASS_COUNT


def _iterate(
    operator: MatrixOperator,
    options: SolverOptions,
    block_size: int,
    basis_size: int,
    max_passes: int,
    is_narrow: bool = False,
) -> SVDResult:
    """Run block Lanczos on BᵀB until it has converged, or for `max_passes`.

    With `is_narrow`, the iteration continues past `tol` while many error intervals overlap, because
    the caller would otherwise restart with the full block size.
    """
    precision = options.precision
    tol = options.tol
    column_count = operator.shape[1]
    moments = operator.compute_statistics().scaled_moments
    trace = moments.sum_of_squares
    summation_error = operator.get_product_error(precision)
    history: list[float] = []

    def multiply(operand: np.ndarray) -> np.ndarray:
        history.append(1.0)  # No error bound exists until the basis has enough columns.
        # The operator is divided by its trace, so that norms neither overflow nor underflow.
        return operator.normal_matmat("Krylov step", operand, precision) / trace

    start_vectors = options.start_vectors
    if start_vectors is not None and options.start_resolution is None and block_size < column_count:
        start_vectors = start_vectors[:, : block_size - _MIN_GAUSSIAN_COLUMNS]
    may_refine = precision == FLOAT64 and operator.input_nnz < _MAX_REFINED_NNZ
    rng = np.random.default_rng(options.seed)
    for ritz in iterate_block_lanczos(
        multiply,
        TallProducts(operator.map_on_client),
        column_count,
        options.component_count,
        block_size,
        basis_size,
        rng,
        start_vectors,
    ):
        values = ritz.values
        rounded_magnitude = values[0] + operator.compute_implicit_centering_sum_squares() / trace
        noise = np.finfo(precision).eps * np.sqrt(values[0] * rounded_magnitude)
        noise_floor = noise / ROUNDING_FRACTION
        summation_errors = summation_error * np.abs(values)
        absolute_errors = np.maximum(ritz.residual_norms + noise, noise_floor) + summation_errors
        errors = compute_relative_errors(absolute_errors, values)
        history[-1] = float(errors.max())
        is_last_pass = len(history) >= max_passes or ritz.compute_start_overlap is None
        is_at_noise_floor = ritz.residual_norms <= np.maximum(noise_floor, summation_errors)
        has_small_residuals = ((errors <= tol) | is_at_noise_floor).all()
        is_converging_fast = (
            len(history) > 1
            and tol / _MAX_EXTRA_ACCURACY < history[-1] < history[-2] / _FAST_CONVERGENCE_FACTOR
        )
        if is_last_pass or (has_small_residuals and not (is_converging_fast and may_refine)):
            # Count the components whose rounding error is within `tol`. For the others, `errors`
            # already exceeds `tol`.
            resolved_count = int(np.count_nonzero(noise <= tol * values))
            resolution = _find_resolution(moments, options, ritz, resolved_count, is_last_pass)
            errors[:resolved_count] = np.maximum(errors[:resolved_count], resolution)
            may_separate_cluster = (
                is_narrow
                and (errors > tol / _SEPARATION_TOL_DIVISOR)[~is_at_noise_floor].any()
                and _has_eigenvalue_cluster(values * (values > noise_floor), errors, block_size)
            )
            if is_last_pass or (resolution <= tol and not may_separate_cluster):
                break
    history[-1] = float(errors.max())
    return SVDResult(
        np.sqrt(np.where(values > noise_floor, values * trace, 0)),
        ritz.compute_vectors(),
        errors,
        precision,
        operator_products=ritz.compute_operator_products() * trace
        if operator.is_transposed
        else None,
        history=history,
        resolution=max(resolution, noise / values[-1]) if resolved_count == len(values) else 1.0,
        rounding_errors=(noise_floor + summation_errors) * trace,
    )


def _find_resolution(
    moments: Moments, options: SolverOptions, ritz: RitzPairs, count: int, is_last_pass: bool
) -> float:
    """Return the `SVDResult.resolution` of the `count` leading Ritz values.

    Before the last pass, a resolution above `options.tol` is not refined, and is returned as 1.
    """
    if options.start_resolution is not None:
        return options.start_resolution
    if count == 0 or ritz.compute_start_overlap is None:
        return 0.0
    values = ritz.values[:count]
    schur_bound = float(compute_schur_bounds(moments, values * moments.sum_of_squares).max())
    overlap = ritz.compute_start_overlap()
    if overlap.excludes_missed_eigenvalues(count, options.tol):
        min_resolution = float(np.max(ritz.residual_norms[:count] / values)) + _MIN_RESOLUTION
        return max(schur_bound, overlap.find_resolution(count, min_resolution, options.tol))
    if is_last_pass:
        return max(schur_bound, overlap.find_resolution(count, 2 * options.tol, 1.0))
    return 1.0


def _has_eigenvalue_cluster(eigenvalues: np.ndarray, errors: np.ndarray, block_size: int) -> bool:
    """Return whether a repeated eigenvalue may have more copies than were found.

    Block Lanczos finds at most `block_size` copies of an eigenvalue. Values count as copies if
    the intervals of their relative `errors` overlap.
    """
    is_nonzero = eigenvalues > 0
    eigenvalues = eigenvalues[is_nonzero]
    cluster_size = math.ceil(_CLUSTER_FRACTION * block_size)
    if len(eigenvalues) < cluster_size:
        return False
    error_bounds = sliding_window_view(errors[is_nonzero] * eigenvalues, cluster_size).max(1)
    spreads = eigenvalues[: len(error_bounds)] - eigenvalues[cluster_size - 1 :]
    return bool((spreads <= 2 * error_bounds).any())


def _select_krylov_precision(operator: MatrixOperator, options: SolverOptions) -> np.dtype:
    """Return float64 for extreme magnitudes, or for variances small relative to the mean."""
    statistics = operator.compute_statistics()
    squared_offset = statistics.scaled_moments.squared_mean_norm
    has_large_offset = squared_offset > _MAX_FLOAT32_OFFSET * statistics.total_variance
    if has_large_offset or not statistics.fits_float32:
        return FLOAT64
    return select_precision(options.precision, options.tol)
