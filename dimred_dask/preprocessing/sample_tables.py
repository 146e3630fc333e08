"""The tables of the samples that filters dropped, and of the related pairs that they found."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..matrix import ExecutionContext, TransformedMatrix
from ..storage.labels import CategoryColumn, Column, Labels
from .relatives import ExcludeRelatives

DROPPED_SAMPLES = "dropped_samples"
RELATED_PAIRS = "related_pairs"
# The columns of each table, after the sample's name.
TABLE_COLUMNS = {DROPPED_SAMPLES: ("step", "reason"), RELATED_PAIRS: ("relative", "kinship")}


def collect_sample_tables(
    context: ExecutionContext, samples: Labels, *matrices: TransformedMatrix
) -> dict[str, Labels]:
    """Return the non-empty tables for the filters of `matrices`, whose source has `samples`.

    Within a matrix, a sample is attributed to the first filter that drops it. If several matrices
    drop a sample, the last matrix takes precedence.
    """
    if not any(matrix.filters_samples for matrix in matrices):
        return {}
    filters: list[Any] = []
    codes = np.full(samples.size, -1, np.int16)
    tables = {}
    for matrix in matrices:
        is_kept = np.ones(samples.size, bool)
        for prefix_length, profile_key in matrix.get_filter_keys().items():
            transforms = matrix.transforms[:prefix_length]
            prefix = replace(matrix, transforms=transforms, profile_key=profile_key)
            mask = context.compute_sample_mask(prefix)
            assert mask is not None
            codes[is_kept & ~mask] = len(filters)
            is_kept = mask
            sample_filter = transforms[-1].to_serializable() or transforms[-1]
            filters.append(sample_filter)
            if isinstance(sample_filter, ExcludeRelatives) and len(sample_filter.pairs):
                tables[RELATED_PAIRS] = _create_pair_table(samples, sample_filter.pairs)
    is_dropped = codes >= 0
    if is_dropped.any():
        columns: dict[str, Column] = {
            "step": CategoryColumn(codes, np.array([item.step_name for item in filters])),
            "reason": CategoryColumn(codes, np.array([item.reason for item in filters])),
        }
        tables[DROPPED_SAMPLES] = Labels(samples.size, samples.identifiers, columns, is_dropped)
    return tables


def _create_pair_table(samples: Labels, pairs: np.ndarray) -> Labels:
    """Return a row for each of `pairs`, with the names of both samples."""
    is_related = np.zeros(samples.size, bool)
    is_related[pairs["first"]] = is_related[pairs["second"]] = True
    names = samples.with_mask(is_related).read_column(samples.coordinate)
    name_indices = np.cumsum(is_related) - 1
    first, second = (names[name_indices[pairs[side]]] for side in ("first", "second"))
    return Labels(len(pairs), first, {"relative": second, "kinship": pairs["kinship"].copy()})


def summarize_sample_tables(tables: dict[str, Labels]) -> dict[str, Any]:
    """Return the report entries for `tables`: the dropped samples by step, and the pair count."""
    entries: dict[str, Any] = {}
    if DROPPED_SAMPLES in tables:
        steps = tables[DROPPED_SAMPLES].annotations["step"]
        assert isinstance(steps, CategoryColumn)
        codes = steps.codes[:]
        counts = entries[DROPPED_SAMPLES] = {}
        for code, step_name in enumerate(steps.categories.tolist()):
            count = int(np.count_nonzero(codes == code))
            if count:
                counts[step_name] = counts.get(step_name, 0) + count
    if RELATED_PAIRS in tables:
        entries[RELATED_PAIRS] = len(tables[RELATED_PAIRS])
    return entries
