"""PCA from a Gram matrix that is estimated from a sample of the entries."""

import math
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from ..blocks import FLOAT64
from ..settings import ConfigModel
from .eigen import compute_leading_eigenpairs
from .error_bounds import compute_schur_bounds, compute_summation_error
from .gram import GramSolver
from .operator import MatrixOperator
from .solver import SolverOptions, SVDResult, compute_relative_errors

SAMPLING_BLOCK_COPIES = 8  # The memory for sampling a dense block, which is first made sparse.
_DEFAULT_TOLERANCE = 0.1
_THRESHOLD_FACTOR = 10  # γ = 10 ln(n) / threshold, as in Spark's DIMSUM.


class SamplingOptions(ConfigModel):
    """The oversampling γ, given directly or by the accuracy that it must achieve."""

    gamma: float | None = Field(default=None, gt=0)
    threshold: float | None = Field(default=None, ge=0, le=1)  # The smallest cosine to detect.
    tolerance: float | None = Field(default=None, gt=0)  # ε in ‖G − AᵀA‖₂ ≤ ε‖A‖₂²

    @model_validator(mode="after")
    def _check_exclusive_options(self) -> Self:
        if self.gamma is not None and self.tolerance is not None:
            raise ValueError("set gamma or tolerance, not both")
        return self

    def compute_gamma(self, feature_count: int) -> float | None:
        """Return γ, or None if no option requests sampling."""
        if self.gamma is not None:
            return self.gamma
        if self.tolerance is not None:
            return feature_count / self.tolerance**2
        if self.threshold:
            return _THRESHOLD_FACTOR * math.log(max(feature_count, 2)) / self.threshold
        return None


class SampledGramSolver(GramSolver, SamplingOptions):
    """Estimates the subspace from sampled entries, then computes the exact variances within it."""

    name = "sampled_gram"
    is_exact = False
    is_approximate = True
    requires_sample_major = True
    dense_block_copies = SAMPLING_BLOCK_COPIES
    error_measure = "bound on the relative residual"

    def solve(self, operator: MatrixOperator, options: SolverOptions) -> SVDResult:
        feature_count = operator.shape[1]
        gamma = self.compute_gamma(feature_count) or feature_count / _DEFAULT_TOLERANCE**2
        estimate, sampling_report = operator.compute_sampled_gram(gamma, options.seed)
        estimated_values, vectors = compute_leading_eigenpairs(estimate, options.component_count)
        vectors = np.ascontiguousarray(vectors)
        del estimate

        # The estimate's eigenvalues are noisy and can be negative. One exact product gives the
        # true variances within the estimated subspace, and the true residuals.
        moments = operator.compute_statistics().scaled_moments
        trace = moments.sum_of_squares
        products = operator.normal_matmat("residuals", vectors, FLOAT64) / trace
        fractions, coefficients = compute_leading_eigenpairs(
            vectors.T @ products, options.component_count
        )
        vectors = vectors @ coefficients
        is_null = fractions <= 10 * np.finfo(FLOAT64).eps * fractions[0]
        residuals = np.linalg.norm(products @ coefficients - vectors * fractions, axis=0)
        # Sampling noise can hide a larger eigenvalue. The eigenvalues of the estimate detect that.
        sampling_errors = 2 * np.abs(estimated_values / trace - fractions)
        rounding_errors = compute_summation_error(FLOAT64, max(operator.shape)) * fractions[0]
        absolute_errors = np.maximum(residuals, sampling_errors) + rounding_errors
        schur_bounds = compute_schur_bounds(moments, fractions * trace)
        errors = np.maximum(compute_relative_errors(absolute_errors, fractions), schur_bounds)
        return SVDResult(
            np.sqrt(np.where(is_null, 0, fractions) * trace),
            vectors,
            np.where(is_null, 0, errors),
            FLOAT64,
            report={"sampling": sampling_report},
            rounding_errors=rounding_errors * trace,
        )

    def estimate_pass_count(self, is_transposed: bool) -> int:
        return 4  # Sparse data takes one pass less.
