"""The in-memory eigensolver, on spectra that are difficult for the Lanczos method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dimred_dask.solvers import eigen

SIZE = 400
PAIR_COUNT = 12
DECAYING = 1 / np.arange(1, SIZE + 1)
SPECTRA = {
    "decaying": DECAYING,
    "graded": 0.1 ** np.minimum(np.arange(SIZE), 30),
    "huge": 1e200 * DECAYING,
    "tiny": 1e-200 * DECAYING,
    "rank 3": np.where(np.arange(SIZE) < 3, DECAYING, 0),
    "identity": np.ones(SIZE),
}
# A single start vector finds only some copies of a repeated eigenvalue, and resolves a tight
# cluster too slowly. The Cholesky test fails for a zero matrix.
FALLBACK_SPECTRA = {
    "repeated": np.r_[np.full(10, 1.02), np.linspace(1, 0, SIZE - 10) ** 8],
    "clustered": 1 - np.linspace(0, 1, SIZE) ** 4,
    "zero": np.zeros(SIZE),
}


def check_eigenpairs(spectrum, is_diagonal, rng):
    """Solve a matrix with the descending `spectrum`, and check the pairs to rounding error."""
    basis = np.eye(SIZE) if is_diagonal else np.linalg.qr(rng.standard_normal((SIZE, SIZE))).Q
    matrix = basis * spectrum @ basis.T
    values, vectors = eigen.compute_leading_eigenpairs(matrix.copy(), PAIR_COUNT)
    tolerance = 1e-14 * spectrum[0]
    assert_allclose(values, spectrum[:PAIR_COUNT], rtol=0, atol=tolerance)
    assert_allclose(matrix @ vectors, vectors * values, rtol=0, atol=tolerance)
    assert_allclose(vectors.T @ vectors, np.eye(PAIR_COUNT), rtol=0, atol=1e-13)


@pytest.mark.parametrize("is_diagonal", [False, True])
@pytest.mark.parametrize("name", SPECTRA)
def test_lanczos_converges_to_rounding_error(name, is_diagonal, rng, monkeypatch):
    monkeypatch.setattr(eigen, "eigh", None)  # A fallback to LAPACK fails the test.
    check_eigenpairs(SPECTRA[name], is_diagonal, rng)


@pytest.mark.parametrize("name", FALLBACK_SPECTRA)
def test_spectrum_that_lanczos_cannot_resolve_is_solved(name, rng):
    check_eigenpairs(FALLBACK_SPECTRA[name], False, rng)
