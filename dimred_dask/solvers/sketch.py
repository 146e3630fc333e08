"""The SVD from a sketch, shared by the randomized and the single-pass solver."""

from abc import abstractmethod

import numpy as np

from ..blocks import FLOAT64
from ..matrix.standardization import FeatureStatistics
from ..reductions import Sketch, SketchReduction
from .costs import FLOP_SECONDS, CostHints
from .error_bounds import (
    FAILURE_PROBABILITY,
    compute_chi_quantile,
    compute_schur_bounds,
    compute_summation_error,
)
from .operator import MatrixOperator
from .solver import Solver, SolverOptions, SVDResult, compute_relative_errors

PROBE_COUNT = 16
SKETCH_COPIES_PER_TASK = 6  # The peak number of sketch-sized arrays in one task.
_PENDING_SKETCH_COUNT = 8  # Finished sketches that wait to be merged with their neighbors.
_FLOPS_PER_PRODUCT = 4  # A multiplication and an addition in each of A·Ω and Aᵀ·Y.


class SketchSolver(Solver):
    """A solver that takes a fixed number of passes, and estimates its error with probes."""

    is_exact = False
    is_approximate = True
    requires_sample_major = True
    error_measure = "bound on the relative residual"

    @abstractmethod
    def get_sketch_size(self, component_count: int, max_rank: int) -> int:
        """Return the number of columns of the test matrix."""

    def draw_random_matrices(
        self, operator: MatrixOperator, options: SolverOptions
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the first test matrix and the probes."""
        sketch_size = self.get_sketch_size(options.component_count, min(operator.shape))
        return draw_gaussian_matrices(operator.shape[1], sketch_size, options.seed)

    def estimate_seconds(self, hints: CostHints) -> float:
        sketch_size = self.get_sketch_size(hints.component_count, hints.column_count)
        flop_count = self.estimate_pass_count(False) * _FLOPS_PER_PRODUCT * hints.nnz * sketch_size
        return flop_count * FLOP_SECONDS[FLOAT64.itemsize]

    def estimate_bytes(self, hints: CostHints, concurrency: int, budget_bytes: int) -> int:
        sketch_count = SKETCH_COPIES_PER_TASK * concurrency + _PENDING_SKETCH_COUNT
        max_rank = min(hints.row_count, hints.column_count)
        vector_count = self.get_sketch_size(hints.component_count, max_rank) + PROBE_COUNT
        return FLOAT64.itemsize * sketch_count * hints.column_count * vector_count


def draw_gaussian_matrices(
    feature_count: int, sketch_size: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a test matrix of `sketch_size` columns, and the probes."""
    rng = np.random.default_rng(seed)
    test_matrix = rng.standard_normal((feature_count, sketch_size))
    return test_matrix, rng.standard_normal((feature_count, PROBE_COUNT))


def restore_mean(
    statistics: FeatureStatistics, reduction: SketchReduction, centered_sketch: Sketch
) -> Sketch:
    """Return the sketch of the matrix to factor, given the sketch of the centered data."""
    if statistics.standardization.is_centered:
        return centered_sketch
    return reduction.add_row(centered_sketch, statistics.mean_row)


def compute_sketch_svd(
    statistics: FeatureStatistics,
    reduction: SketchReduction,
    centered_sketch: Sketch,
    component_count: int,
) -> SVDResult:
    """Return the leading components from `centered_sketch`, with bounds on their errors."""
    moments = statistics.scaled_moments
    sketch = restore_mean(statistics, reduction, centered_sketch)
    vectors, all_values, _ = np.linalg.svd(sketch.rows.T, full_matrices=False)
    vectors = vectors[:, :component_count]
    values = all_values[:component_count]
    trace = moments.sum_of_squares or 1
    is_null = values <= max(moments.count, len(vectors)) * np.finfo(FLOAT64).eps * values[0]
    fractions = np.where(is_null, np.inf, values**2 / trace)

    # For a Gaussian probe g and a residual r, gᵀr/‖r‖ is standard normal.
    probed_residuals = sketch.probe_products.T @ vectors / trace
    probed_residuals -= reduction.probes.T @ vectors * (values**2 / trace)
    quantile = compute_chi_quantile(len(probed_residuals), FAILURE_PROBABILITY / len(values))
    errors = np.linalg.norm(probed_residuals, axis=0) / quantile / fractions
    # If a cluster of N eigenvalues extends beyond the sketch size, the residual understates a
    # missed larger eigenvalue by a factor of up to √N. The trace bounds N.
    cluster_exceeds_sketch = all_values[-1] ** 2 >= values**2 * (1 - 2 * errors)
    errors *= np.where(cluster_exceeds_sketch, np.maximum(fractions**-0.5, 1), 1)
    errors = np.maximum(errors, compute_schur_bounds(moments, values**2))
    errors += compute_summation_error(reduction.precision, moments.count)

    score_sum_squares = None
    if not statistics.standardization.is_centered:
        sketch_scores = centered_sketch.rows @ vectors
        score_sum_squares = np.sum(sketch_scores**2, axis=0)
        # The variances are computed from `centered_sketch`, so its error bounds their error.
        probed_errors = centered_sketch.probe_products.T @ vectors / trace
        probed_errors -= (centered_sketch.rows @ reduction.probes).T @ (sketch_scores / trace)
        variance_errors = np.linalg.norm(probed_errors, axis=0) / quantile
        variance_errors += np.finfo(FLOAT64).tiny
        errors = np.maximum(
            errors, compute_relative_errors(variance_errors, score_sum_squares / trace)
        )
    return SVDResult(
        np.where(is_null, 0, values),
        vectors,
        np.where(is_null, 0, np.minimum(errors, 1)),
        reduction.precision,
        score_sum_squares=score_sum_squares,
    )
