"""Kernels for genotype dosages in 16-bit fixed point."""

import numpy as np

from .jit import kernel

ONE = 1 << 14  # The encoding of a dosage of 1, as in PLINK 2.
MISSING = 0xFFFF


@kernel
def encode_dosages(allele_counts: np.ndarray, out: np.ndarray) -> None:
    """Encode `allele_counts` into `out`. A negative value is a missing call."""
    for i in range(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = (
                np.int32(allele_counts[i, j] * ONE + 0.5) if allele_counts[i, j] >= 0 else MISSING
            )


@kernel
def compute_row_sums(encoded: np.ndarray) -> np.ndarray:
    """Return each row's call count, sum, sum of squares and non-zero count, as four rows."""
    sums = np.empty((4, len(encoded)))
    for i in range(len(encoded)):
        call_count = total = squares = nonzero_count = 0
        for j in range(encoded.shape[1]):
            is_called = encoded[i, j] != MISSING
            value = np.int64(encoded[i, j]) * is_called
            call_count += is_called
            total += value
            squares += value * value
            nonzero_count += value != 0
        sums[0, i] = call_count
        sums[1, i] = total / ONE
        sums[2, i] = squares / ONE**2
        sums[3, i] = nonzero_count
    return sums


@kernel
def decode_dosages(
    encoded: np.ndarray,
    fill_values: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    out: np.ndarray,
) -> None:
    """Decode and standardize each row into `out`, with its fill value at missing calls."""
    for i in range(len(out)):
        row_fill = fill_values[i]
        row_center = center[i]
        row_scale = scale[i]
        for j in range(out.shape[1]):
            value = row_fill if encoded[i, j] == MISSING else encoded[i, j] * (1 / ONE)
            out[i, j] = (value - row_center) * row_scale
