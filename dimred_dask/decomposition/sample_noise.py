"""A second significance test, for noise whose variance differs between samples.

A permutation of each feature makes all samples equally noisy. If they are not, because their
sequencing depths differ for example, the noisiest samples form components above its threshold.

Each sample is therefore divided by an estimate of its noise standard deviation. The eigenvalues of
that whitened matrix within the span of the components follow from the scores, and are lower bounds
on its leading eigenvalues. Only those above the threshold of whitened noise are signal.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ..blocks import FLOAT64, DenseBlock, IndexedBlock, Moments
from ..kernels.whitening import EXTRA_COLUMN_COUNT, whiten_scores
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.inputs import select_score_dtype
from ..preprocessing.observed_counts import compute_observed_fraction
from ..reductions import BlockProduct, CollectReduction, Scaling, SumBySample
from ..reductions.products import select_operand_rows
from ..solvers.single_pass import SinglePassSolver
from .certification import Solution
from .missing_values import compute_noise_weights
from .residual_fraction import compute_squared_norms
from .significance import (
    ComponentCounts,
    VarianceProfile,
    compute_noise_threshold,
    count_significant_components,
    deflate_sum_squares,
)

# The test is skipped if the components would be significant even with all noise variance in
# 1 / `_MAX_VARIANCE_RATIO` of the samples. Large inputs use a lower ratio, to skip more passes.
_MAX_VARIANCE_RATIO = 100
_MAX_VARIANCE_RATIO_IF_LARGE = 20
_MIN_LARGE_SAMPLE_COUNT = 20_000
# A component absorbs the noise of a sample in proportion to the sample's leverage. Multiplying the
# leverage by this margin prevents a component of a few samples from counting as their signal.
_LEVERAGE_MARGIN = 2
# Each sample's noise estimate is shrunk toward the mean, with the weight of this many features.
_PRIOR_FEATURE_COUNT = 8
_MIN_RESIDUAL_FRACTION = 1e-12  # Below this fraction of the total, residuals are rounding errors.
# A component is signal if this fraction of it lies in the span of the significant directions.
_MIN_SIGNAL_FRACTION = 0.75
_BATCH_VALUES = 1 << 16
# The pass keeps the scores if their copies fit in this fraction of the available memory.
_MAX_SCORES_FRACTION = 1 / 4
_SCORE_COPIES = 3


def create_norm_reduction(scaling: Scaling, sample_count: int) -> SumBySample:
    """Return the reduction of feature-major blocks to a column of the samples' squared norms."""
    return SumBySample(partial(_compute_norm_column, scaling), sample_count, 1)


def _compute_norm_column(scaling: Scaling, indexed_block: IndexedBlock) -> np.ndarray:
    return compute_squared_norms(scaling, indexed_block)[:, None]


def count_components(
    context: ExecutionContext,
    solution: Solution,
    precision: np.dtype,
    components: np.ndarray,
    scores: np.ndarray | None,
    squared_norms: np.ndarray | None,
) -> tuple[ComponentCounts, np.ndarray | None]:
    """Return the numbers of components above the noise, and the scores if they are known.

    `scores` and the column `squared_norms` are None unless the matrix is feature-major. Without
    them, the test runs the pass that computes the scores, in `precision`.
    """
    matrix, svd = solution.matrix, solution.svd
    statistics = context.compute_statistics(matrix)
    moments = statistics.scaled_moments
    count = count_significant_components(
        svd.values,
        components,
        moments,
        compute_noise_weights(matrix),
        compute_observed_fraction(matrix),
    )
    # The solver of an iterator has a range sketch. Neither solver may read the data again.
    is_single_pass = svd.range_sketch is not None or isinstance(
        solution.plan.solver, SinglePassSolver
    )
    test = None
    if count and not is_single_pass:
        test = _WhitenedTest.from_components(svd.values[:count] ** 2, components[:count], moments)
    if test is None:
        return ComponentCounts(count, count), scores

    if scores is None or squared_norms is None:
        sums, scores = _sum_over_blocks(context, matrix, test, components, precision)
    else:
        weights, mask = matrix.sample_weights, context.compute_sample_mask(matrix)
        if weights is not None and mask is not None:
            weights = weights[mask]
        sums = test.sum_products(scores, squared_norms[:, 0], weights)
    is_centered = statistics.scaling.center is not None
    return ComponentCounts(test.count_signal(sums, is_centered), count), scores


@dataclass(frozen=True)
class _WhitenedTest:
    """Tests the components with `eigenvalues` against the noise of the whitened samples."""

    eigenvalues: np.ndarray
    prior_squares: float  # Added to the noise sum of squares of each sample.
    features: VarianceProfile  # For a sample whose noise has a sum of squares of 1.
    margin: float  # The factor by which the errors of the noise estimates inflate an eigenvalue.

    @classmethod
    def from_components(
        cls, eigenvalues: np.ndarray, components: np.ndarray, moments: Moments
    ) -> _WhitenedTest | None:
        """Return the test, or None if the components are too strong to need it."""
        sample_count = round(moments.count)
        residual_sum = moments.sum_of_squares - eigenvalues.sum()
        feature_squares = deflate_sum_squares(moments, eigenvalues, components)
        is_exact = residual_sum <= _MIN_RESIDUAL_FRACTION * moments.sum_of_squares
        if is_exact or not feature_squares.any():
            return None
        feature_fractions = feature_squares / residual_sum
        features = VarianceProfile.from_variances(feature_fractions)

        # The hypothesis to reject is that the last component is noise, so its variance is included.
        ratio = min(_MAX_VARIANCE_RATIO, sample_count)
        if sample_count >= _MIN_LARGE_SAMPLE_COUNT:
            ratio = _MAX_VARIANCE_RATIO_IF_LARGE
        noise_variance = ratio * (residual_sum + eigenvalues[-1]) / sample_count
        noisy_samples = VarianceProfile.from_constant(noise_variance, sample_count / ratio)
        if eigenvalues[-1] > compute_noise_threshold(features, noisy_samples):
            return None

        effective_feature_count = feature_fractions.sum() ** 2 / np.sum(feature_fractions**2)
        # The squared relative error of a sample's noise estimate. Dividing by that estimate biases
        # the variance up by this fraction, and by twice that along components fitted to the noise.
        squared_error = (
            2 * effective_feature_count / (effective_feature_count + _PRIOR_FEATURE_COUNT) ** 2
        )
        return cls(
            eigenvalues,
            _PRIOR_FEATURE_COUNT / effective_feature_count * residual_sum / sample_count,
            features,
            1 + 2 * squared_error,
        )

    def sum_products(
        self, scores: np.ndarray, squared_norms: np.ndarray, sample_weights: np.ndarray | None
    ) -> np.ndarray:
        """Return the Gram matrix of the columns that `whiten_scores` computes for some samples.

        `scores` and `squared_norms` are those of the weighted samples.
        """
        count = len(self.eigenvalues)
        batch_size = max(1, _BATCH_VALUES // count)
        buffer = np.empty((min(batch_size, len(scores)), EXTRA_COLUMN_COUNT + count))
        sums = np.zeros((buffer.shape[1], buffer.shape[1]))
        for start in range(0, len(scores), batch_size):
            batch = slice(start, start + batch_size)
            columns = buffer[: len(scores) - start]
            weights = np.ones(len(columns)) if sample_weights is None else sample_weights[batch]
            # A fixed dtype and layout avoid compiling the kernel more than once.
            whiten_scores(
                np.ascontiguousarray(scores[batch, :count], FLOAT64),
                np.ascontiguousarray(squared_norms[batch], FLOAT64),
                weights,
                _LEVERAGE_MARGIN / self.eigenvalues,
                self.prior_squares,
                columns,
            )
            sums += columns.T @ columns
        return sums

    def count_signal(self, sums: np.ndarray, is_centered: bool) -> int:
        """Return the number of leading components with signal, from the summed `sum_products`."""
        square_sum, variance_sum, weight_sum = sums.diagonal()[:EXTRA_COLUMN_COUNT]
        score_sums = sums[EXTRA_COLUMN_COUNT - 1, EXTRA_COLUMN_COUNT:]
        gram = sums[EXTRA_COLUMN_COUNT:, EXTRA_COLUMN_COUNT:]
        # Center again with the whitening weights, because the original mean contains noise.
        if is_centered:
            gram = gram - np.outer(score_sums / weight_sum, score_sums)
        # The prior leaves the whitened variances unequal, so match their first two moments.
        variance = square_sum / variance_sum
        samples = VarianceProfile.from_constant(variance, variance_sum / variance)
        values, directions = np.linalg.eigh(gram)
        threshold = self.margin * compute_noise_threshold(self.features, samples)
        directions = directions[:, values > threshold]
        # A noisy sample can rank before a component of signal, which must still be counted.
        is_signal = np.sum(directions**2, axis=1) > _MIN_SIGNAL_FRACTION
        return max(directions.shape[1], len(np.trim_zeros(is_signal, "b")))


def _sum_over_blocks(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    test: _WhitenedTest,
    components: np.ndarray,
    precision: np.dtype,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `sum_products` of a sample-major `matrix`, and its scores if they fit in memory."""
    score_bytes = FLOAT64.itemsize * context.get_shape(matrix)[0] * len(components)
    max_bytes = _MAX_SCORES_FRACTION * context.budget.available_bytes
    score_dtype = None
    if _SCORE_COPIES * score_bytes <= max_bytes and matrix.sample_weights is None:
        score_dtype = select_score_dtype(matrix.source)
    else:
        components = components[: len(test.eigenvalues)]
    dtype = max(precision, matrix.dtype)
    product = BlockProduct(
        np.ascontiguousarray(components.T, dtype), context.compute_scaling(matrix), dtype
    )
    function = partial(_sum_block_products, test, product, matrix.sample_weights, score_dtype)
    name = "sample noise" if score_dtype is None else "scores"
    sums, scores = zip(*context.reduce(matrix, name, CollectReduction(function)), strict=True)
    return np.sum(sums, axis=0), None if score_dtype is None else np.concatenate(scores)


def _sum_block_products(
    test: _WhitenedTest,
    product: BlockProduct,
    sample_weights: np.ndarray | None,
    score_dtype: np.dtype | None,
    indexed_block: IndexedBlock,
) -> tuple[np.ndarray, np.ndarray | None]:
    scores, squared_norms = _compute_scores_and_norms(product, indexed_block)
    weights = None if sample_weights is None else sample_weights[indexed_block.samples]
    sums = test.sum_products(scores, squared_norms, weights)
    return sums, None if score_dtype is None else scores.astype(score_dtype, copy=False)


def _compute_scores_and_norms(
    product: BlockProduct, indexed_block: IndexedBlock
) -> tuple[np.ndarray, np.ndarray]:
    block = indexed_block.block
    if type(block) is not DenseBlock:
        return product(indexed_block), compute_squared_norms(product.scaling, indexed_block)
    # Standardizing a dense tile costs as much as the product, so both results use the same tile.
    operand = select_operand_rows(indexed_block, product.operand)
    scores = np.empty((block.shape[0], operand.shape[1]), operand.dtype)
    squared_norms = np.empty(block.shape[0])
    for rows, tile in block.iter_tiles(product.scaling.to_affine(indexed_block), operand.dtype):
        np.matmul(tile, operand, out=scores[rows])
        squared_norms[rows] = np.vecdot(tile, tile)
    return scores, squared_norms
