"""Error metrics, which are not timed.

A `summarize_*` function reduces a result and its input to a list of numbers. A `format_*` function
compares such a summary with the expected one.
"""

import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import pdist

SIMILARITY_THRESHOLD = 0.5
# Pairs whose cosine is within this margin of the threshold do not count as missed.
_SIMILARITY_MARGIN = 0.1
_DISTANCE_ROW_COUNT = 100


def summarize_unchanged(values, _data):
    return values


def summarize_r_diagonal(r_factor, _data):
    return np.abs(np.diagonal(r_factor))


def summarize_similar_pairs(cosines, _data):
    """Encode each pair that reaches the threshold as `flat_index + cosine - threshold`."""
    pairs = sp.coo_array(sp.triu(cosines, 1))
    flat_indices = pairs.row.astype(float) * pairs.shape[1] + pairs.col
    return (flat_indices + pairs.data - SIMILARITY_THRESHOLD)[pairs.data >= SIMILARITY_THRESHOLD]


def summarize_distance_ratios(projected, data):
    """Return the ratios of projected to original squared distances between the leading rows."""
    rows = data[:_DISTANCE_ROW_COUNT]
    if sp.issparse(rows):
        rows = rows.toarray()
    return pdist(projected[:_DISTANCE_ROW_COUNT], "sqeuclidean") / pdist(rows, "sqeuclidean")


def summarize_explained_variance(components, data):
    return [(data @ components.T).var(0, ddof=1).sum()]


def format_max_relative_error(actual, expected):
    return f"{np.abs(np.divide(actual, expected) - 1).max():.0e}"


def format_max_distortion(distance_ratios, _expected):
    return f"{np.abs(np.subtract(distance_ratios, 1)).max():.2f}"


def format_missed_pairs(actual, expected):
    """Count the expected pairs that `actual` lacks. Both come from `summarize_similar_pairs`."""
    expected_indices = np.floor(expected)[np.mod(expected, 1) > _SIMILARITY_MARGIN]
    missed_count = np.count_nonzero(~np.isin(expected_indices, np.floor(actual)))
    return f"{missed_count} of {len(expected_indices)}"
