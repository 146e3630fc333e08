"""Sums over each sample's missing calls, for least-squares projection."""

import numpy as np

from .bits import CALLS_PER_WORD, count_trailing_zeros
from .jit import kernel
from .packed import find_missing_bits


@kernel
def add_missing_products(
    words: np.ndarray,
    loadings: np.ndarray,
    fill_values: np.ndarray,
    output_rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """For each missing call, add its variant's terms to the row `output_rows[sample]` of `out`.

    `words` has a row for each variant. With its `loadings` v and its fill value f, the terms are
    1, f², f · v and the lower triangle of vvᵀ by rows. A sample whose output row is negative is
    skipped.
    """
    component_count = loadings.shape[1]
    terms = np.ones(out.shape[1])
    for variant in range(len(words)):
        has_terms = False
        for word in range(words.shape[1]):
            remaining = find_missing_bits(words[variant, word])
            while remaining:
                row = output_rows[
                    2 * CALLS_PER_WORD * word + (count_trailing_zeros(remaining) >> 1)
                ]
                remaining &= remaining - np.uint64(1)
                if row < 0:
                    continue
                if not has_terms:
                    has_terms = True
                    terms[1] = fill_values[variant] ** 2
                    position = 2 + component_count
                    for i in range(component_count):
                        terms[2 + i] = fill_values[variant] * loadings[variant, i]
                        for j in range(i + 1):
                            terms[position] = loadings[variant, i] * loadings[variant, j]
                            position += 1
                sums = out[row]
                for column in range(len(terms)):
                    sums[column] += terms[column]
