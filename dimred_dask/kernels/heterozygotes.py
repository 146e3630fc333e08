"""Kernels that estimate the heterozygosity of a subset of the samples."""

import numpy as np

from .jit import kernel
from .packed import ALLELE_COUNTS_BY_CODE


@kernel
def unpack_strided_calls(packed: np.ndarray, stride: int, out: np.ndarray) -> None:
    """Write the allele count of every `stride`-th call to `out`, with -1 for a missing call."""
    for i in range(len(out)):
        for j in range(out.shape[1]):
            column = np.uint64(j * stride)
            byte = packed[i, column >> np.uint64(2)]
            code = (byte >> np.uint64(2) * (column & np.uint64(3))) & np.uint64(3)
            out[i, j] = ALLELE_COUNTS_BY_CODE[code]


@kernel
def add_heterozygote_counts(calls: np.ndarray, observed: np.ndarray, expected: np.ndarray) -> None:
    """Add each sample's heterozygous calls to `observed`, and their expectation to `expected`.

    `calls` has a row for each variant. The expectation is that of Hardy-Weinberg equilibrium.
    """
    for i in range(len(calls)):
        allele_count = call_count = 0
        for j in range(calls.shape[1]):
            allele_count += max(calls[i, j], 0)
            call_count += calls[i, j] >= 0
        frequency = allele_count / max(2 * call_count, 1)
        probability = 2 * frequency * (1 - frequency)
        for j in range(calls.shape[1]):
            observed[j] += calls[i, j] == 1
            expected[j] += probability * (calls[i, j] >= 0)
