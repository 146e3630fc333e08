"""The sample coordinates that count the values which are not missing."""

import numpy as np

from ..blocks import Block, Totals
from ..matrix import ExecutionContext, TransformedMatrix

CALL_COUNT = "call_count"  # For genotypes.
OBSERVED_COUNT = "observed_count"  # For other data.
# Covers the `Totals` of missing values (24 bytes), their copy during concatenation, and the
# resulting sample coordinate.
COUNT_BYTES_PER_SAMPLE = 56


def count_missing(block: Block, axis: int) -> Totals:
    """Return the number of missing values in each row or column, as a `BlockStatistic`."""
    return block.count_missing(axis)


def expand_observed_counts(
    context: ExecutionContext, matrix: TransformedMatrix, missing: Totals
) -> np.ndarray:
    """Return the observed count of each source sample, from the kept samples' `missing` counts.

    The count of a sample that a filter drops is 0.
    """
    mask = context.compute_sample_mask(matrix)
    counts = np.zeros(matrix.source.shape[0], np.int32)
    counts[slice(None) if mask is None else mask] = missing.observed_count
    return counts


def get_observed_counts(matrix: TransformedMatrix) -> np.ndarray | None:
    """Return the counts that imputation has added to the coordinates of `matrix`, if any."""
    coordinates = matrix.sample_coordinates
    column = coordinates.get(CALL_COUNT, coordinates.get(OBSERVED_COUNT))
    return None if column is None else column[:]


def compute_observed_fraction(matrix: TransformedMatrix) -> float:
    """Return the fraction of the values of `matrix` that are not imputed."""
    counts = get_observed_counts(matrix)
    if counts is None:
        return 1.0
    # The samples that a filter drops have a count of 0.
    return float(counts.mean(where=counts > 0)) / matrix.feature_count
