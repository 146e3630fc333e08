"""Adds rows to the R factor of a QR factorization, with matrix products where that is stable.

For new rows B, let Y = B·R⁻¹. Then RᵀR + BᵀB = Rᵀ(I + YᵀY)R, so the new factor is C·R, where C is
the Cholesky factor of I + YᵀY. The eigenvalues of that matrix lie between 1 and 1 + ‖Y‖², whatever
the condition number of R. While ‖Y‖ is small, the update is therefore as backward stable as
Householder reflections, and it consists of faster BLAS routines.

If the new rows have the same distribution as the earlier ones, the squared Frobenius norm of Y is
about the column count times the ratio of new to earlier rows. If Y is large or R is singular, as
for the first tiles, the rows are added by Householder reflections.
"""

from collections.abc import Iterable

import numpy as np

from . import dense, lapack

# With fewer rows for each column, the Cholesky factorization costs more than the products save.
_MIN_ROWS_PER_COLUMN = 3
_MIN_COLUMN_COUNT = 64  # Reflections are faster for narrower tiles.


def add_rows(r_factor: np.ndarray, tiles: Iterable[np.ndarray], row_count: int) -> None:
    """Replace the Fortran-ordered `r_factor` by the R factor of itself stacked on `tiles`.

    The tiles are C-ordered, and have `row_count` rows in total.
    """
    if not _MIN_COLUMN_COUNT <= len(r_factor) <= row_count / _MIN_ROWS_PER_COLUMN:
        for tile in tiles:
            _reflect_rows(r_factor, tile)
        return
    gram = np.zeros(r_factor.shape)  # YᵀY of the rows that are not yet added to R.
    for tile in tiles:
        if not _try_add_gram(gram, r_factor, tile):
            _apply_gram(r_factor, gram)
            _reflect_rows(r_factor, tile)
        elif gram.trace() > len(gram):
            _apply_gram(r_factor, gram)
    _apply_gram(r_factor, gram)


def _try_add_gram(gram: np.ndarray, r_factor: np.ndarray, tile: np.ndarray) -> bool:
    """Add YᵀY of `tile` to `gram` if Y is small, and return whether it was."""
    if not r_factor.diagonal().all():
        return False
    solved = lapack.solve_rows(r_factor, tile)
    is_small = bool(np.einsum("ij,ij->", solved, solved) <= len(r_factor))  # False for NaN.
    if is_small:
        lapack.add_gram(gram, solved)
    return is_small


def _apply_gram(r_factor: np.ndarray, gram: np.ndarray) -> None:
    """Multiply `r_factor` by the Cholesky factor of I + `gram`, and reset `gram` to zero."""
    if gram.trace() > 0:
        gram[np.diag_indices_from(gram)] += 1
        lapack.multiply_by_cholesky_factor(gram, r_factor)
        gram.fill(0)


def _reflect_rows(r_factor: np.ndarray, tile: np.ndarray) -> None:
    columns = np.empty(tile.shape[::-1], tile.dtype)
    dense.transpose(tile, columns)
    lapack.update_r_factor(r_factor, columns.T)
