"""Detection of empty droplets from the number of genes of each barcode."""

from typing import NamedTuple

import numpy as np

_MIN_BARCODE_COUNT = 200
_MAX_EMPTY_DROPLET_GENES = 100
_MAX_NOISE_BARCODE_GENES = 3  # Barcodes that result from sequencing errors have one or two reads.
_TOP_BARCODE_COUNT = 20
# Ratios of the top barcodes' gene count to the median. Cells of an imaging panel can exceed the
# first one, because their sizes vary widely, but not the second.
_MIN_CELL_RATIO = 10
_CONCLUSIVE_CELL_RATIO = 100
_MIN_MODE_RATIO = 2  # The ratio of the height of a second mode to that of the minimum before it.


class DropletSummary(NamedTuple):
    """The gene counts of the median barcode, and of the 20th largest."""

    median: float
    top_count: float


def find_droplet_summary(gene_counts: np.ndarray) -> DropletSummary | None:
    """Return a summary of `gene_counts` if most barcodes are empty droplets, and otherwise None."""
    # Counting is much faster than the median, and it is conclusive for most inputs.
    cell_count = np.count_nonzero(gene_counts >= _MAX_EMPTY_DROPLET_GENES)
    if len(gene_counts) < _MIN_BARCODE_COUNT or 2 * cell_count > len(gene_counts):
        return None
    median = float(np.median(gene_counts))
    top_count = float(np.partition(gene_counts, -_TOP_BARCODE_COUNT)[-_TOP_BARCODE_COUNT])
    ratio = top_count / max(median, 1)
    if median >= _MAX_EMPTY_DROPLET_GENES or ratio < _MIN_CELL_RATIO:
        return None
    is_unfiltered = (
        median <= _MAX_NOISE_BARCODE_GENES
        or ratio >= _CONCLUSIVE_CELL_RATIO
        or _has_second_mode(gene_counts, median)
    )
    return DropletSummary(median, top_count) if is_unfiltered else None


def _has_second_mode(gene_counts: np.ndarray, median: float) -> bool:
    """Return whether the histogram above `median`, in bins of a factor of two, rises again."""
    heights = np.bincount(np.log2(gene_counts[gene_counts >= median] / median).astype(int))
    minima = np.minimum.accumulate(heights)
    return bool((heights >= _MIN_MODE_RATIO * minima + _TOP_BARCODE_COUNT / 2).any())
