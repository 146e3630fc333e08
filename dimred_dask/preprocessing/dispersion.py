"""Gene dispersions, normalized within bins of mean expression (Satija 2015; Zheng 2017)."""

from statistics import NormalDist

import numpy as np

from ..blocks import Moments

_SEURAT_BINS = 20
_ZERO_MEAN_SUBSTITUTE = 1e-12  # Avoids a division by zero.
_CELL_RANGER_PERCENTILES = np.arange(10, 105, 5)
_TIE_BITS = 30  # The mantissa bits that are kept, of 53 in a float64.


def round_for_ties(values: np.ndarray) -> np.ndarray:
    """Round off the lowest bits, which depend on the summation order and the block size."""
    mantissas, exponents = np.frexp(values)
    return np.ldexp(np.rint(np.ldexp(mantissas, _TIE_BITS)), exponents - _TIE_BITS)


def compute_normalized_dispersions(moments: Moments, flavor: str) -> np.ndarray:
    """Return variance / mean, standardized within bins of the mean, or NaN where undefined."""
    mean = np.where(moments.mean == 0, _ZERO_MEAN_SUBSTITUTE, round_for_ties(moments.mean))
    with np.errstate(divide="ignore", invalid="ignore"):
        dispersion = round_for_ties(moments.variance) / mean
        if flavor == "seurat":
            dispersion = np.log(np.where(dispersion == 0, np.nan, dispersion))
            mean = np.log1p(mean)
            edges = np.linspace(mean.min(), mean.max(), _SEURAT_BINS + 1)[1:-1]
        else:
            edges = np.percentile(mean, _CELL_RANGER_PERCENTILES)
        bins = np.searchsorted(edges, mean)  # Bins include their right edge.
        scores = np.full(len(mean), np.nan)
        for bin_index in np.unique(bins):
            is_in_bin = (bins == bin_index) & ~np.isnan(dispersion)
            if is_in_bin.any():
                scores[is_in_bin] = _standardize_dispersions(dispersion[is_in_bin], flavor)
    return round_for_ties(scores)


def _standardize_dispersions(values: np.ndarray, flavor: str) -> np.ndarray:
    if flavor == "cell_ranger":
        deviations = values - np.median(values)
        return deviations / (np.median(np.abs(deviations)) / NormalDist().inv_cdf(0.75))
    if len(values) == 1:  # The only gene of a bin gets a score of 1.
        return np.ones(1)
    return (values - values.mean()) / values.std(ddof=1)
