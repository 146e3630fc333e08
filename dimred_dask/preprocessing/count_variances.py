"""The variance of each gene's counts beyond what its mean explains, in each batch."""

from contextlib import suppress
from functools import partial

import numpy as np

from ..blocks import IndexedBlock, Moments, SparseBlock
from ..kernels import residuals
from ..matrix import ExecutionContext
from ..matrix.transforms import compose_transforms
from ..reductions import MappedReduction, SumByFeature
from .batches import BatchedMatrix
from .counts import compute_fractions
from .pearson import DEFAULT_THETA
from .scaling import ClipFeatures

_LOESS_SPAN = 0.3  # Seurat's default.
_MIN_LOESS_POINTS = 30


def compute_standardized_variances(
    context: ExecutionContext, batches: BatchedMatrix, batch_moments: list[Moments]
) -> list[np.ndarray]:
    """Return each gene's variance after standardizing by the fitted mean–variance trend.

    The z-scores are clipped above at √(sample count). This is Seurat's vst (Stuart et al. 2019).
    """
    expected_variances = [_fit_variance_trend(moments) for moments in batch_moments]

    def create_reduction(batch_index: int) -> MappedReduction:
        moments = batch_moments[batch_index]
        high = moments.mean + np.sqrt(expected_variances[batch_index] * moments.count)
        clip = compose_transforms((ClipFeatures(np.full(len(high), -np.inf), high),))
        return MappedReduction(clip, context.create_moments_reduction(batches.matrix))

    clipped_moments = batches.reduce_batches(context, "clipped variances", create_reduction)
    return [
        (clipped.sum_squared_deviations + clipped.count * (clipped.mean - unclipped.mean) ** 2)
        / ((clipped.count - 1) * expected)
        for clipped, unclipped, expected in zip(
            clipped_moments, batch_moments, expected_variances, strict=True
        )
    ]


def _fit_variance_trend(moments: Moments) -> np.ndarray:
    """Return the variance that is expected from each feature's mean."""
    has_variance = moments.sum_squared_deviations > 0
    log_variances = np.zeros(len(moments.mean))
    if has_variance.any():
        log_variances[has_variance] = _fit_loess(
            np.log10(moments.mean[has_variance]), np.log10(moments.variance[has_variance])
        )
    return 10**log_variances


def _fit_loess(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the fitted values of R's loess, or of a parabola if `x` has too many ties for it."""
    from skmisc.loess import loess

    # loess splits its k-d tree between distinct values, so rounding error must not separate ties.
    x = x.round(10)
    tie_counts = np.unique(x, return_counts=True)[1]
    if len(x) >= _MIN_LOESS_POINTS and tie_counts.max() < _LOESS_SPAN * len(x):
        with suppress(ValueError):
            model = loess(x, y, span=_LOESS_SPAN, degree=2)
            model.fit()
            fitted = np.array(model.outputs.fitted_values)
            if np.isfinite(fitted).all():
                return fitted
    powers = np.vander(x - x.mean(), min(len(tie_counts), 3))
    return powers @ np.linalg.lstsq(powers, y)[0]


def compute_residual_variances(
    context: ExecutionContext,
    batches: BatchedMatrix,
    batch_moments: list[Moments],
    sample_totals: np.ndarray,
) -> list[np.ndarray]:
    """Return the variances of Pearson residuals, without forming those of the zeros."""
    matrix = batches.matrix
    mask = context.compute_sample_mask(matrix)
    depths = np.zeros(matrix.source.shape[0])
    depths[slice(None) if mask is None else mask] = sample_totals
    fractions = [compute_fractions(moments.mean) for moments in batch_moments]
    # scanpy applies the clip limit of the first batch to every batch.
    limit = np.sqrt(batch_moments[0].count)

    def create_reduction(batch_index: int) -> SumByFeature:
        function = partial(_sum_nonzero_corrections, depths, fractions[batch_index], limit)
        return SumByFeature(function, matrix.feature_count, 2)

    variances = []
    batch_sums = batches.reduce_batches(context, "residual variances", create_reduction)
    for index, sums in enumerate(batch_sums):
        batch_depths = depths if batches.codes is None else depths[batches.codes == index]
        distinct_depths, tie_counts = np.unique(batch_depths, return_counts=True)
        sums += residuals.sum_zero_residuals(
            distinct_depths, tie_counts, fractions[index], DEFAULT_THETA, limit
        )
        mean, mean_square = sums.T / batch_moments[index].count
        variances.append(mean_square - mean**2)
    return variances


def _sum_nonzero_corrections(
    depths: np.ndarray, fractions: np.ndarray, limit: float, indexed_block: IndexedBlock
) -> np.ndarray:
    """Return the sums of residuals and of their squares, minus those of an all-zero block."""
    block = SparseBlock.from_block(indexed_block.block)
    csr_arrays = (block.transpose() if indexed_block.feature_major else block).to_float_arrays()
    return residuals.sum_residual_corrections(
        *csr_arrays,
        depths[indexed_block.samples],
        fractions[indexed_block.features],
        DEFAULT_THETA,
        limit,
    )
