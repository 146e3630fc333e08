"""Randomized SVD (Halko, Martinsson and Tropp 2011), with one pass for each power iteration."""

import math

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from ..errors import InputError
from .operator import MatrixOperator
from .sketch import SketchSolver, compute_sketch_svd, restore_mean
from .solver import SolverOptions, SVDResult


class RandomizedSolver(SketchSolver):
    """The randomized range finder with subspace iteration."""

    name = "randomized"

    oversampling: int = Field(default=10, ge=0)
    power_iterations: int = Field(default=4, ge=0, le=1000)

    def solve(self, operator: MatrixOperator, options: SolverOptions) -> SVDResult:
        # A pass gives QᵀA with Q = orth(AΩ), and the next Ω is orth(AᵀQ). So every product is
        # orthonormalized before the next one, which preserves the small singular values.
        test_matrix, probes = self.draw_random_matrices(operator, options)
        for _ in range(self.power_iterations):
            reduction, sketch = operator.compute_sketch(
                "power iteration", test_matrix, probes[:, :0], options.precision
            )
            sketch = restore_mean(operator.compute_statistics(), reduction, sketch)
            test_matrix = np.linalg.qr(sketch.rows.T).Q
        reduction, sketch = operator.compute_sketch(
            "sketch", test_matrix, probes, options.precision
        )
        statistics = operator.compute_statistics()
        return compute_sketch_svd(statistics, reduction, sketch, options.component_count)

    def get_sketch_size(self, component_count: int, max_rank: int) -> int:
        return min(component_count + self.oversampling, max_rank)

    def estimate_pass_count(self, is_transposed: bool) -> int:
        return self.power_iterations + 1


def frobenius_error_bound(singular_values: ArrayLike, k: int, oversampling: int = 10) -> float:
    """Return a bound on the expected Frobenius error of randomized SVD without power iterations.

    The error is ‖A − QQᵀA‖_F, where Q has `k` + `oversampling` columns.

    Parameters
    ----------
    singular_values : array-like of shape (min(n_samples, n_features),)
        All singular values of A, in any order.
    k : int
        The target rank, at least 1.
    oversampling : int, default=10
        The number of further columns of Q, at least 2.

    Returns
    -------
    float
        The bound of Halko, Martinsson and Tropp (2011).

    Examples
    --------
    >>> import dimred_dask as dr
    >>> round(dr.frobenius_error_bound([10, 5, 1], k=2), 3)
    1.106
    """
    tail = _get_tail_values(singular_values, k, oversampling)
    return float(np.sqrt(1 + k / (oversampling - 1)) * np.linalg.norm(tail))


def spectral_error_bound(singular_values: ArrayLike, k: int, oversampling: int = 10) -> float:
    """Return a bound on the expected spectral error of randomized SVD without power iterations.

    The error is ‖A − QQᵀA‖₂, where Q has `k` + `oversampling` columns.

    Parameters
    ----------
    singular_values : array-like of shape (min(n_samples, n_features),)
        All singular values of A, in any order.
    k : int
        The target rank, at least 1.
    oversampling : int, default=10
        The number of further columns of Q, at least 2.

    Returns
    -------
    float
        The bound of Halko, Martinsson and Tropp (2011).

    Examples
    --------
    >>> import dimred_dask as dr
    >>> round(dr.spectral_error_bound([10, 5, 1], k=2), 3)
    2.413
    """
    tail = _get_tail_values(singular_values, k, oversampling)
    leading_term = (1 + np.sqrt(k / (oversampling - 1))) * tail.max(initial=0)
    tail_term = math.e * np.sqrt(k + oversampling) / oversampling * np.linalg.norm(tail)
    return float(leading_term + tail_term)


def _get_tail_values(singular_values: ArrayLike, k: int, oversampling: int) -> np.ndarray:
    if k < 1 or oversampling < 2:
        raise InputError(
            "The error bounds require k ≥ 1 and oversampling ≥ 2. "
            f"Got k={k}, oversampling={oversampling}."
        )
    return np.sort(np.asarray(singular_values, np.float64))[::-1][k:]
