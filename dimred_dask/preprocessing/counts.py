"""The checks with which steps reject values that are not raw counts of cells or samples."""

from dataclasses import dataclass, field

import numpy as np

from ..blocks import IndexedBlock, Totals
from ..errors import InputError
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.count_checks import LogarithmCheck, check_non_negative
from ..matrix.transforms import Transform
from ..stored_fields import stored_as
from .droplets import find_droplet_summary
from .filters import FilterByCounts
from .quality_metrics import measure_counts
from .saved_statistics import load_statistics


@dataclass(frozen=True)
class CheckCounts(Transform):
    """An identity transform that raises `NotCountsError` for negative or log-transformed values."""

    step: str  # The name of the step that requires counts.
    # Whether every sample has some large counts, as in bulk RNA-seq.
    is_bulk: bool = field(metadata=stored_as("deep"))

    def create_input_check(self, member_boundaries: np.ndarray) -> LogarithmCheck:
        return LogarithmCheck(self.step, member_boundaries, self.is_bulk)

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        check_non_negative(self.step, indexed_block)
        return indexed_block


def require_counts(
    context: ExecutionContext, matrix: TransformedMatrix, step_name: str, is_bulk: bool = False
) -> TransformedMatrix:
    """Return `matrix` with a check that rejects values that cannot be counts."""
    return context.append_identity_transform(matrix, CheckCounts(step_name, is_bulk))


def profile_counts(
    context: ExecutionContext, matrix: TransformedMatrix, step_name: str
) -> tuple[TransformedMatrix, Totals]:
    """Return the checked matrix with quality metrics, and its samples' totals, from one pass."""
    saved = load_statistics(context, matrix)
    checked = require_counts(context, matrix, step_name)
    counts, totals = saved.apply(context, checked) if saved else measure_counts(context, checked)
    check_droplets_filtered(counts, totals.nonzero_count)
    return counts, totals


def check_droplets_filtered(matrix: TransformedMatrix, gene_counts: np.ndarray) -> None:
    """Raise `InputError` if the samples' `gene_counts` are those of unfiltered droplets."""
    has_lower_limit = any(
        transform.min_features is not None or transform.min_counts is not None
        for transform in matrix.serializable_transforms
        if isinstance(transform, FilterByCounts)
    )
    summary = None if has_lower_limit else find_droplet_summary(gene_counts)
    if summary:
        raise InputError(
            f"{matrix.source.name} looks like an unfiltered droplet matrix: half of its "
            f"{len(gene_counts):,} barcodes have at most {summary.median:.0f} genes, and some have "
            f"{summary.top_count:,.0f}. Pass the filtered matrix, or drop the empty droplets with "
            "--min-genes 200 (the step filter_samples). --min-genes 0 keeps them all."
        )


def compute_fractions(means: np.ndarray) -> np.ndarray:
    """Return each feature's fraction of all counts."""
    return means / (means.sum() or 1)
