"""Limits on the sizes that a file may declare without storing values to match."""

import math
from collections.abc import Callable

from ..errors import InputError

# Limits on the declared size of an array that stores almost no data. The length limit exceeds the
# 100 million cells or variants of the largest data sets.
MAX_UNBACKED_LENGTH = 250_000_000
MAX_UNBACKED_VALUES = 1_000_000_000
_MIN_STORED_FRACTION = 0.01


def format_shape(shape: tuple[int, ...]) -> str:
    """Return `shape` as text, such as "1,000 × 20"."""
    return " × ".join(f"{length:,}" for length in shape)


def check_dense_size(
    name: str, shape: tuple[int, ...], compute_stored_fraction: Callable[[], float]
) -> None:
    """Refuse a very large array that stores almost none of its chunks."""
    is_long = max(shape, default=0) > MAX_UNBACKED_LENGTH
    is_large = math.prod(shape) > MAX_UNBACKED_VALUES
    if (is_long or is_large) and compute_stored_fraction() < _MIN_STORED_FRACTION:
        raise InputError(
            f"{name} declares the shape {format_shape(shape)}, but stores less than "
            f"{_MIN_STORED_FRACTION:.0%} of its chunks. The limit for such an array is "
            f"{MAX_UNBACKED_VALUES:,} values, and {MAX_UNBACKED_LENGTH:,} along an axis. Check "
            "that it was written completely; if it is mostly zeros, store it as a sparse matrix."
        )


def check_sparse_size(name: str, shape: tuple[int, ...], entry_count: int) -> None:
    """Reject a sparse matrix with a very long axis and too few stored entries for its length."""
    if max(shape, default=0) > max(MAX_UNBACKED_LENGTH, entry_count):
        raise InputError(
            f"{name} declares the shape {format_shape(shape)}, but stores only {entry_count:,} "
            f"entries. The limit for an axis longer than the entry count is "
            f"{MAX_UNBACKED_LENGTH:,}. Correct the shape, or drop the empty rows and columns."
        )
