"""Numba kernels and BLAS and LAPACK calls on plain arrays. All of them release the GIL."""
