"""A kernel that converts lists of gene tokens to the arrays of a CSR matrix."""

import numpy as np

from .jit import kernel


@kernel
def select_entries(
    tokens: np.ndarray,
    values: np.ndarray,
    first_token: int,
    feature_count: int,
    out_indices: np.ndarray,
    out_values: np.ndarray,
    skipped_offsets: np.ndarray,
) -> int:
    """Copy the entries whose token is one of the `feature_count` tokens from `first_token`.

    Write the offsets of the other entries to `skipped_offsets`, and return their number. Every
    output has the length of `tokens`.
    """
    count = 0
    for offset in range(len(tokens)):
        index = tokens[offset] - first_token
        if 0 <= index < feature_count:
            out_indices[np.uint64(count)] = index
            out_values[np.uint64(count)] = values[offset]
            count += 1
        else:
            skipped_offsets[offset - count] = offset
    return len(tokens) - count
