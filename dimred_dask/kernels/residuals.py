"""Analytic Pearson residuals (Lause, Berens and Kobak 2021).

The expected count μ is the product of a row factor and a column factor. The residual of a count x
is (x − μ)/√(μ + μ²/θ), clipped to ±`limit`, and is 0 where μ is 0.
"""

import numpy as np

from .jit import kernel, summing_kernel


@kernel
def compute_dense_residuals(
    counts: np.ndarray,
    row_factors: np.ndarray,
    column_factors: np.ndarray,
    constants: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the residuals of the dense matrix `counts` to `out`.

    `constants` holds 1/θ, the clipping limit and the smallest normal number, in the dtype of
    `counts`.
    """
    dispersion = constants[0]
    limit = constants[1]
    tiny = constants[2]
    for i in range(len(row_factors)):
        row_factor = row_factors[i]
        for j in range(len(column_factors)):
            expected = row_factor * column_factors[j]
            residual = (counts[i, j] - expected) / np.sqrt(
                expected + expected * expected * dispersion + tiny
            )
            out[i, j] = min(max(residual, -limit), limit) if expected > 0 else expected


@summing_kernel
def sum_zero_residuals(
    depths: np.ndarray,
    multiplicities: np.ndarray,
    gene_fractions: np.ndarray,
    theta: float,
    limit: float,
) -> np.ndarray:
    """Return each gene's sum and sum of squares of residuals, as if all counts were zero.

    `depths` are the distinct sample totals, and `multiplicities` their numbers of samples.
    """
    sums = np.empty((len(gene_fractions), 2))
    dispersion = 1 / theta
    for j in range(len(gene_fractions)):
        total = squares = 0.0
        for i in range(len(depths)):
            expected = depths[i] * gene_fractions[j]
            square = min(expected / (1 + expected * dispersion), limit * limit)
            total -= multiplicities[i] * np.sqrt(square)
            squares += multiplicities[i] * square
        sums[j, 0] = total
        sums[j, 1] = squares
    return sums


@kernel
def sum_residual_corrections(
    indptr: np.ndarray,
    indices: np.ndarray,
    counts: np.ndarray,
    depths: np.ndarray,
    gene_fractions: np.ndarray,
    theta: float,
    limit: float,
) -> np.ndarray:
    """Return the corrections to `sum_zero_residuals` for the stored counts of a CSR matrix."""
    sums = np.zeros(len(gene_fractions), np.complex128)
    dispersion = 1 / theta
    for i in range(len(depths)):
        for p in range(indptr[i], indptr[i + 1]):
            expected = depths[i] * gene_fractions[indices[p]]
            if expected > 0:
                inverse_std = 1 / np.sqrt(expected + expected * expected * dispersion)
                zero_residual = max(-expected * inverse_std, -limit)
                residual = min(max((counts[p] - expected) * inverse_std, -limit), limit)
                sums[indices[p]] += complex(
                    residual - zero_residual, residual * residual - zero_residual * zero_residual
                )
    return sums.view(np.float64).reshape(len(gene_fractions), 2)
