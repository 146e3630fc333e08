"""BLAS and LAPACK routines whose SciPy wrappers hold the GIL, called by function pointer.

Fortran sees a C-ordered matrix as its transpose, so the argument ``b"L"`` selects the upper
triangle of a C-ordered matrix.
"""

import ctypes
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address


def _get_panel_size(column_count: int) -> int:
    """Return the number of reflectors per panel. Factorization within a panel is memory-bound."""
    return min(column_count, 16 if column_count < 256 else 32)


@cache
def _load_routine(library: str, name: str, argument_count: int) -> Any:
    """Return the ctypes function for the routine `name` of `library` ("blas" or "lapack")."""
    module = import_module(f"scipy.linalg.cython_{library}").__name__
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)
    return signature(get_cython_function_address(module, name))


def _call_routine(library: str, name: str, dtype: np.dtype, *arguments: Any) -> None:
    """Call the variant of the routine `name` for `dtype`, with all `arguments` by reference."""

    def to_array(value: Any) -> np.ndarray:
        if isinstance(value, int):
            # On little-endian machines, this is valid for both 32-bit and 64-bit LAPACK integers.
            return np.array(value, np.int64)
        return np.asarray(value, dtype if isinstance(value, float) else None)

    arrays = [to_array(value) for value in arguments]
    prefix = "s" if dtype == np.float32 else "d"
    _load_routine(library, prefix + name, len(arrays))(*[array.ctypes.data for array in arrays])


def add_gram(upper: np.ndarray, tile: np.ndarray) -> None:
    """Add ``tile.T @ tile`` to the upper triangle of `upper`.

    Both arrays must be C-ordered and have the same dtype.
    """
    row_count, n = tile.shape
    _call_routine("blas", "syrk", tile.dtype, b"L", b"N", n, row_count, 1.0, tile, n, 1.0, upper, n)


def add_symmetric_outer(upper: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """Add x·yᵀ + y·xᵀ to the upper triangle of `upper`. All arrays are contiguous float64."""
    n = len(x)
    _call_routine("blas", "syr2", upper.dtype, b"L", n, 1.0, x, 1, y, 1, upper, n)


def add_symmetric_products(upper: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """Add xᵀ·y + yᵀ·x to the upper triangle of `upper`. All arrays are C-ordered float64."""
    row_count, n = x.shape
    _call_routine(
        "blas", "syr2k", upper.dtype, b"L", b"N", n, row_count, 1.0, x, n, y, n, 1.0, upper, n
    )


def solve_rows(r_factor: np.ndarray, tile: np.ndarray) -> np.ndarray:
    """Return `tile` · R⁻¹ for a C-ordered `tile` and a Fortran-ordered, upper triangular R."""
    row_count, n = tile.shape
    out = tile.copy()
    options = b"L", b"U", b"T", b"N"
    _call_routine("blas", "trsm", out.dtype, *options, n, row_count, 1.0, r_factor, n, out, n)
    return out


def multiply_by_cholesky_factor(upper: np.ndarray, matrix: np.ndarray) -> None:
    """Replace the Fortran-ordered, square `matrix` by C · `matrix`, where CᵀC = `upper`.

    `upper` is the upper triangle of a C-ordered, positive definite matrix, and is overwritten.
    """
    n = len(upper)
    _call_routine("lapack", "potrf", upper.dtype, b"L", n, upper, n, 0)
    options = b"L", b"L", b"T", b"N"
    _call_routine("blas", "trmm", upper.dtype, *options, n, n, 1.0, upper, n, matrix, n)


# The QR routines take Fortran-ordered tiles. Householder reflectors are stored in compact WY form:
# their vectors overwrite the eliminated tile, and their triangular factors are a separate array.


def factor_tile(tile: np.ndarray) -> np.ndarray:
    """Compute the QR factorization of `tile` in place, and return the triangular factors.

    R overwrites the upper triangle, and the Householder vectors the entries below it.
    """
    m, n = tile.shape
    panel_size = _get_panel_size(min(m, n))
    factors = np.empty((panel_size, min(m, n)), tile.dtype, "F")
    work = np.empty(panel_size * n, tile.dtype)
    _call_routine(
        "lapack", "geqrt", tile.dtype, m, n, panel_size, tile, m, factors, panel_size, work, 0
    )
    return factors


def apply_reflectors(
    vectors: np.ndarray, factors: np.ndarray, tile: np.ndarray, *, transpose: bool
) -> None:
    """Apply the Q of `factor_tile`, or its transpose, to `tile` in place."""
    m, n = tile.shape
    panel_size, reflector_count = factors.shape
    side_and_trans = b"L", b"T" if transpose else b"N"
    work = np.empty(panel_size * n, tile.dtype)
    arrays = vectors, m, factors, panel_size, tile, m
    _call_routine(
        "lapack",
        "gemqrt",
        tile.dtype,
        *side_and_trans,
        m,
        n,
        reflector_count,
        panel_size,
        *arrays,
        work,
        0,
    )


def update_r_factor(
    r_factor: np.ndarray, rows: np.ndarray, *, triangular: bool = False
) -> np.ndarray:
    """Replace `r_factor` by the R factor of itself stacked on `rows`.

    The Householder vectors overwrite `rows`, and their triangular factors are returned. Set
    `triangular` if `rows` is also an R factor.
    """
    m, n = rows.shape
    panel_size = _get_panel_size(n)
    factors = np.empty((panel_size, n), rows.dtype, "F")
    work = np.empty(panel_size * n, rows.dtype)
    sizes = m, n, n if triangular else 0, panel_size
    _call_routine(
        "lapack", "tpqrt", rows.dtype, *sizes, r_factor, n, rows, m, factors, panel_size, work, 0
    )
    return factors


def apply_reflectors_to_pair(
    vectors: np.ndarray,
    factors: np.ndarray,
    top: np.ndarray,
    bottom: np.ndarray,
    *,
    transpose: bool,
) -> None:
    """Apply the Q of `update_r_factor`, or its transpose, to the leading rows of two tiles."""
    m = len(vectors)
    n = bottom.shape[1]
    panel_size, reflector_count = factors.shape
    side_and_trans = b"L", b"T" if transpose else b"N"
    work = np.empty(panel_size * n, top.dtype)
    arrays = vectors, m, factors, panel_size, top, len(top), bottom, len(bottom)
    _call_routine(
        "lapack",
        "tpmqrt",
        top.dtype,
        *side_and_trans,
        m,
        n,
        reflector_count,
        0,
        panel_size,
        *arrays,
        work,
        0,
    )


def compute_orthonormal_basis(columns: np.ndarray) -> np.ndarray:
    """Return the Q factor of the tall matrix `columns`, which is overwritten."""
    basis = np.eye(*columns.shape, dtype=columns.dtype, order="F")
    apply_reflectors(columns, factor_tile(columns), basis, transpose=False)
    return basis
