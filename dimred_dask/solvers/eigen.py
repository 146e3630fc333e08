"""The leading eigenpairs of a symmetric matrix in memory."""

from contextlib import nullcontext, suppress

import numpy as np
from scipy.linalg import LinAlgError, blas, eigh, eigh_tridiagonal, lapack

from ..execution.blas import limit_blas_threads
from .costs import FACTORING_FLOP_SECONDS, FLOP_SECONDS

# Lanczos is faster than LAPACK if the matrix size is at least `_MIN_LANCZOS_SIZE` and at least
# `_MIN_LANCZOS_SIZE_PER_PAIR` times k.
_MIN_LANCZOS_SIZE = 400
_MIN_LANCZOS_SIZE_PER_PAIR = 16
_MAX_BASIS_FRACTION = 0.5  # Of the matrix size. With more Lanczos steps, LAPACK is faster.
_CONVERGENCE_INTERVAL = 10  # The number of Lanczos steps between two convergence tests.
# Up to this size, LAPACK is faster at computing all eigenpairs than at computing more than
# `_MAX_SUBSET_FRACTION` of them. That takes a workspace of twice the size of the matrix.
_MAX_FULL_SPECTRUM_SIZE = 500
_MAX_SUBSET_FRACTION = 0.2
_MIN_THREADED_SIZE = 800
_TIE_TOLERANCE = 1e-9
# A bound on the rounding error of the deflated matrix, in units of ε·λ₁.
_CHOLESKY_SAFETY_FACTOR = 100
_SYMV_SECONDS = 0.3e-9  # Per matrix entry.

_Eigenpairs = tuple[np.ndarray, np.ndarray]


def compute_leading_eigenpairs(symmetric: np.ndarray, k: int) -> _Eigenpairs:
    """Return the `k` largest eigenvalues, in descending order, and their eigenvectors.

    `symmetric` must be C-ordered, and is overwritten.
    """
    n = len(symmetric)
    diagonal = symmetric.diagonal().copy()
    k = min(k, n)
    matrix = symmetric.T  # Fortran order avoids a copy in LAPACK.
    solvers = [_solve_with_lapack]
    if _prefers_lanczos(n, k):
        solvers.insert(0, _solve_with_lanczos)
    with limit_blas_threads(1) if n < _MIN_THREADED_SIZE else nullcontext():
        for solve in solvers:
            pairs = solve(matrix, k)
            if pairs:
                break
            # A failed solver overwrites only the lower triangle, so restore it from the upper one.
            np.fill_diagonal(matrix, diagonal)
            for column in range(n):
                matrix[column + 1 :, column] = matrix[column, column + 1 :]
        else:
            pairs = eigh(matrix, driver="evr", overwrite_a=True, check_finite=False)
    values, vectors = pairs
    return values[::-1][:k], vectors[:, ::-1][:, :k].copy()


def estimate_eigensolver_seconds(n: int, k: int) -> float:
    """Estimate the time of `compute_leading_eigenpairs` for `k` pairs of an `n` × `n` matrix."""
    if _prefers_lanczos(n, k):
        return (3 * k + 30) * n**2 * _SYMV_SECONDS + n**3 / 3 * FLOP_SECONDS[8]
    return (4 / 3 * n + 2 * k) * n**2 * FACTORING_FLOP_SECONDS


def _prefers_lanczos(n: int, k: int) -> bool:
    return n >= max(_MIN_LANCZOS_SIZE, _MIN_LANCZOS_SIZE_PER_PAIR * k)


def _solve_with_lapack(matrix: np.ndarray, k: int) -> _Eigenpairs | None:
    """Solve for at least `k` pairs with LAPACK, or return None on failure.

    LAPACK can fail, or return too few pairs, if the range ends inside a repeated eigenvalue.
    """
    n = len(matrix)
    index_range = n - k, n - 1
    with suppress(LinAlgError):
        if n <= _MAX_FULL_SPECTRUM_SIZE and k > _MAX_SUBSET_FRACTION * n:
            return eigh(matrix, driver="evd", check_finite=False)
        values, vectors = eigh(
            matrix, subset_by_index=index_range, overwrite_a=True, check_finite=False
        )
        return (values, vectors) if len(values) == k else None
    return None


def _solve_with_lanczos(matrix: np.ndarray, k: int) -> _Eigenpairs | None:
    """Solve by Lanczos, or return None if it is slower than LAPACK or misses an eigenvalue."""
    n = len(matrix)
    scale = np.abs(matrix.diagonal()).max() or 1.0
    pairs = _run_lanczos(matrix, scale, k)
    if pairs is None:
        return None
    values, vectors = pairs
    # A single start vector can miss copies of a repeated eigenvalue. No copy is missing if the
    # smallest computed eigenvalue bounds the spectrum of the deflated matrix, which a successful
    # Cholesky factorization proves.
    scaled_vectors = vectors * np.sqrt(np.maximum(values, 0))
    blas.dsyrk(1.0, scaled_vectors, beta=-1 / scale, c=matrix, lower=True, overwrite_c=True)
    rounding = _CHOLESKY_SAFETY_FACTOR * np.finfo(np.float64).eps * values[-1]
    matrix[np.diag_indices(n)] += values[0] * (1 + _TIE_TOLERANCE) + rounding
    info = lapack.dpotrf(matrix, lower=True, clean=False, overwrite_a=True)[1]
    return None if info else (values * scale, vectors)


def _run_lanczos(matrix: np.ndarray, scale: float, k: int) -> _Eigenpairs | None:
    """Return `k` pairs of `matrix` / `scale` with residuals below ε·λ₁, or None on failure.

    The basis is never restarted, which makes this faster than ARPACK. All products use SciPy's
    BLAS, because the idle threads of NumPy's separate BLAS would compete with it.
    """
    n = len(matrix)
    rng = np.random.default_rng(0)
    basis = np.empty((n, int(_MAX_BASIS_FRACTION * n)), order="F")
    diagonal, off_diagonal = np.zeros((2, basis.shape[1]))
    vector = rng.standard_normal(n)
    for index in range(basis.shape[1]):
        size = index + 1
        basis[:, index] = vector / blas.dnrm2(vector)
        vector = blas.dsymv(1 / scale, matrix, basis[:, index], lower=True)
        # In exact arithmetic, the product is orthogonal to all but the last two basis vectors.
        diagonal[index] = _project_out(basis[:, max(size - 2, 0) : size], vector)[-1]
        rounding_errors = _project_out(basis[:, :size], vector)
        if blas.dnrm2(vector) > blas.dnrm2(rounding_errors):
            off_diagonal[index] = blas.dnrm2(vector)
        else:  # The basis spans an invariant subspace, so continue in a random direction.
            vector = rng.standard_normal(n)
            _project_out(basis[:, :size], vector)
        if size >= 2 * k and size % _CONVERGENCE_INTERVAL == 0:
            pairs = _find_converged_pairs(diagonal[:size], off_diagonal[:size], k)
            if pairs:
                return pairs[0], blas.dgemm(1.0, basis[:, :size], pairs[1])
    return None


def _project_out(basis: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Subtract from `vector` its projection on the orthonormal `basis`, and return the overlaps."""
    overlaps = blas.dgemv(1.0, basis, vector, trans=1)
    vector -= blas.dgemv(1.0, basis, overlaps)
    return overlaps


def _find_converged_pairs(
    diagonal: np.ndarray, off_diagonal: np.ndarray, k: int
) -> _Eigenpairs | None:
    """Return the `k` leading pairs of a Lanczos tridiagonal matrix, if they have converged.

    The last entry of `off_diagonal` is the norm of the residual vector.
    """
    first_index = len(diagonal) - k
    tolerance = np.finfo(np.float64).eps * diagonal.max()  # A diagonal entry is at most λ₁.
    with suppress(LinAlgError):
        # The smallest pair usually converges last, and testing only that pair is much cheaper.
        for last_index in first_index, len(diagonal) - 1:
            values, vectors = eigh_tridiagonal(
                diagonal, off_diagonal[:-1], select="i", select_range=(first_index, last_index)
            )
            if (np.abs(vectors[-1]) * off_diagonal[-1] > tolerance).any():
                return None
        return (values, vectors) if len(values) == k else None
    return None
