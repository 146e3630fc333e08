"""The variance of each component's scores, which without centering is not σ²/(m − 1)."""

from dataclasses import replace

import numpy as np

from ..blocks import FLOAT32, FLOAT64
from .operator import MatrixOperator
from .solver import SVDResult, compute_relative_errors

# The maximum cancellation error: as a fraction of `tol` in float32, and as a relative error in
# float64. Above these limits a variance is recomputed from the scores, in one more pass.
_FLOAT32_TOL_FRACTION = 0.5
_FLOAT64_MAX_ERROR = 1e-8
_SCORE_ROUNDING_ULPS = 4
# Scores are treated as constant if the relative rounding error of their standard deviation exceeds
# both `tol` and this value.
_MIN_CONSTANT_ERROR = 1e-3


def derive_score_sum_squares(result: SVDResult, means: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the sum of squared deviations of each component's scores from their `means`."""
    if result.score_sum_squares is not None:
        return result.score_sum_squares * (result.values > 0)
    return np.maximum(result.values**2 - sample_count * means**2, 0) * (result.values > 0)


def compute_score_variances(
    operator: MatrixOperator, result: SVDResult, tol: float, weights: np.ndarray | None = None
) -> tuple[SVDResult, np.ndarray]:
    """Return `result` and the score variances. Its `errors` then bound the variances too.

    With a large mean, σ² − m·mean² cancels. Such variances are recomputed from the scores in
    float64. `weights` are those of the operator's samples, and sum to the number of positive ones.
    """
    sample_count = operator.shape[1 if operator.is_transposed else 0]
    if weights is not None:
        sample_count = int(np.count_nonzero(weights))
    degrees_of_freedom = max(sample_count - 1, 1)
    if operator.is_centered:
        return result, result.values**2 / degrees_of_freedom
    if operator.is_transposed:
        squares = _compute_squares_from_sample_vectors(result, weights)
    else:
        means = operator.compute_statistics().scaled_moments.mean @ result.vectors
        squares = derive_score_sum_squares(result, means, sample_count)
    if result.score_sum_squares is not None:
        return result, squares / degrees_of_freedom

    eigenvalues = result.values**2
    errors = compute_relative_errors(result.rounding_errors + np.finfo(FLOAT64).tiny, squares)
    errors[eigenvalues == 0] = 0
    max_error = min(_FLOAT64_MAX_ERROR, tol)
    if result.precision == FLOAT32:
        max_error = _FLOAT32_TOL_FRACTION * tol
    # If the mean accounts for under half of σ², the error is the solver's, not cancellation.
    is_canceled = (errors > max_error) & (2 * squares < eigenvalues)
    if is_canceled.any():
        result, squares[is_canceled] = _recompute_score_sum_squares(
            operator, result, is_canceled, weights
        )
        # The rounding error of a recomputed score is proportional to its mean, not to mean².
        rounding_noise = _SCORE_ROUNDING_ULPS * np.finfo(FLOAT64).eps * result.values[is_canceled]
        errors[is_canceled] = compute_relative_errors(rounding_noise, np.sqrt(squares[is_canceled]))
        # Scores that differ only by that rounding are constant, as for a constant matrix.
        is_constant = is_canceled & (errors > max(tol, _MIN_CONSTANT_ERROR))
        squares[is_constant] = 0
        errors[is_constant] = 0
    errors = np.maximum(result.errors, errors)
    return replace(result, errors=errors), squares / degrees_of_freedom


def _compute_squares_from_sample_vectors(
    result: SVDResult, weights: np.ndarray | None
) -> np.ndarray:
    if result.operator_products is None:
        scores = result.vectors * result.values
    else:
        scores = result.operator_products / np.where(result.values > 0, result.values, np.inf)
    if weights is None:
        return len(scores) * scores.var(0)
    # Each row is already multiplied by the square root of its weight.
    root_weights = np.sqrt(weights)
    scores -= np.outer(root_weights, root_weights @ scores / weights.sum())
    return np.einsum("ij,ij->j", scores, scores)


def _recompute_score_sum_squares(
    operator: MatrixOperator, result: SVDResult, mask: np.ndarray, weights: np.ndarray | None
) -> tuple[SVDResult, np.ndarray]:
    vectors = np.ascontiguousarray(result.vectors[:, mask], FLOAT64)
    if not operator.is_transposed:
        return result, operator.compute_score_sum_squares(vectors)
    # The scores A·V are AAᵀU/σ. Replacing the solver's products also improves the scores.
    if result.operator_products is None:
        products = result.vectors * result.values**2
    else:
        products = result.operator_products.copy()
    products[:, mask] = operator.normal_matmat("score variances", vectors, FLOAT64)
    result = replace(result, operator_products=products)
    return result, _compute_squares_from_sample_vectors(result, weights)[mask]
