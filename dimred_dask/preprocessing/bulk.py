"""DESeq2's blind variance-stabilizing transformation, for bulk RNA-seq."""

import math
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller

import numpy as np

from ..blocks import COLUMNS, ROWS, Block, IndexedBlock, Totals
from ..errors import InputError
from ..matrix import FEATURES, SAMPLES, ExecutionContext, TransformedMatrix
from ..matrix.transforms import MaskSamples, SampleTransform, Transform, compose_transforms
from ..notices import issue_warning
from ..readers.labeled_matrix import LabeledMatrix
from ..reductions import CollectReduction, FusedReduction, MappedReduction
from ..stored_fields import stored_as
from .counts import require_counts
from .dispersion_trend import estimate_gene_dispersions, fit_dispersion_trend
from .quality_metrics import add_quality_metrics, create_metrics_reduction
from .sample_axis import check_sample_axis
from .step import Step

# The maximum numbers of genes and samples on which the trend is fitted. As in DESeq2's `vst`, those
# genes have a mean above `_MIN_TREND_MEAN`, unless fewer than `_MIN_EXPRESSED_GENES` do.
_TREND_GENES = 1000
_TREND_SAMPLES = 1000
_MIN_TREND_MEAN = 5
_MIN_EXPRESSED_GENES = 50
_MIN_DISPERSION = 1e-6


@dataclass(frozen=True)
class DivideBySizeFactors(SampleTransform):
    """Divides each sample by the median of its ratios to a reference."""

    requires_sample_major = True

    reference: np.ndarray  # Logarithms, with NaN for the features that are not used.

    def compute_totals(self, indexed_block: IndexedBlock) -> Totals:
        reference = self.reference[indexed_block.features]
        is_used = ~np.isnan(reference)
        block = indexed_block.block.take(COLUMNS, is_used)
        reference = reference[is_used]
        factors = np.ones(block.shape[0])
        for row in range(len(factors)):
            counts = block.slice_rows(row, row + 1).to_dense()[0]
            is_positive = counts > 0
            if is_positive.any():
                log_ratios = np.log(counts[is_positive]) - reference[is_positive]
                factors[row] = np.exp(np.median(log_ratios))
        return Totals(factors[:, None])

    def apply_totals(self, totals: Totals, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.defer_transform(methodcaller("scale", ROWS, 1 / totals.sum))


@dataclass(frozen=True)
class VarianceStabilizingTransform(Transform):
    """DESeq2's transformation, minus its value at 0.

    The dispersion trend is ``asymptotic_dispersion + extra_poisson / mean``.
    """

    asymptotic_dispersion: float = field(metadata=stored_as("a"))
    extra_poisson: float = field(metadata=stored_as("b"))

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.defer_transform(self._transform_block)

    def _transform_block(self, block: Block) -> Block:
        return block.map_values(self._transform_counts)

    def _transform_counts(self, counts: np.ndarray) -> np.ndarray:
        factor = self.asymptotic_dispersion / (1 + self.extra_poisson)
        return np.arcsinh(np.sqrt(counts * factor)) * (2 / math.log(2))


class VarianceStabilize(Step):
    """Divides by size factors, and applies the variance-stabilizing transformation."""

    name = "variance_stabilize"
    uses_sample_totals = True
    changes_values = True

    def check_input(self, data: LabeledMatrix) -> None:
        check_sample_axis(data, use_shape=True)

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        matrix = context.ensure_major_axis(matrix, SAMPLES)
        counts = require_counts(context, matrix, self.name, is_bulk=True)
        fused = FusedReduction(
            context.create_axis_reduction(counts, _compute_log_totals, FEATURES),
            create_metrics_reduction(context, counts),
        )
        log_totals, sample_totals = context.reduce(counts, "geometric means", fused)
        counts = add_quality_metrics(context, counts, sample_totals)
        reference = _compute_log_reference(context, counts, log_totals, sample_totals)
        size_factors = DivideBySizeFactors(reference)
        normalized = context.append_transform(counts, size_factors)
        means = context.compute_moments(normalized).mean

        gene_mask = _select_trend_genes(means)
        select_samples = compose_transforms((MaskSamples(_select_trend_samples(context, counts)),))
        gather = CollectReduction(partial(_gather_counts, size_factors, gene_mask))
        block_results = context.reduce(
            counts, "dispersions", MappedReduction(select_samples, gather)
        )
        values, factors = (np.concatenate(arrays) for arrays in zip(*block_results, strict=True))
        dispersions = estimate_gene_dispersions(values.astype(np.float64), factors)
        trend = fit_dispersion_trend(means[gene_mask], dispersions)
        if trend is None:
            trend = max(float(dispersions.mean()), _MIN_DISPERSION), 0.0
            issue_warning("The dispersions do not fit the trend a + b/mean, so their mean is used.")
        return context.append_transform(normalized, VarianceStabilizingTransform(*trend))

    @property
    def learned_quantity(self) -> str:
        return "dispersion trend"

    @property
    def pass_count(self) -> int:
        return 3


def _compute_log_reference(
    context: ExecutionContext, counts: TransformedMatrix, log_totals: Totals, sample_totals: Totals
) -> np.ndarray:
    """Return the logarithm of each gene's geometric mean, or NaN if size factors must omit it."""
    empty_indices = np.flatnonzero(sample_totals.sum == 0)
    if len(empty_indices):
        raise InputError(
            f"{counts.source.name}: {len(empty_indices):,} sample(s) have no counts, such as "
            f"{context.read_sample_names(counts)[empty_indices[0]]}. Exclude them with "
            "--min-genes 1 (step filter_samples)."
        )
    sample_count = context.get_shape(counts)[0]
    is_usable = log_totals.nonzero_count == sample_count
    if not is_usable.any():
        issue_warning("Every gene has a zero, so size factors come from the positive counts alone.")
        is_usable = log_totals.nonzero_count > 0
    return np.where(is_usable, log_totals.sum / sample_count, np.nan)


def _compute_log_totals(indexed_block: IndexedBlock) -> Totals:
    logarithms = indexed_block.block.map_values(
        lambda values: np.log(np.where(values > 0, values, 1))
    )
    totals = logarithms.compute_totals(COLUMNS)
    totals.nonzero_count[:] = indexed_block.block.compute_totals(COLUMNS).nonzero_count
    return totals


def _select_trend_genes(means: np.ndarray) -> np.ndarray:
    """Return a mask of up to `_TREND_GENES` genes, evenly spaced in the order of their `means`."""
    has_enough_genes = np.sum(means > _MIN_TREND_MEAN) >= _MIN_EXPRESSED_GENES
    candidates = np.flatnonzero(means > (_MIN_TREND_MEAN if has_enough_genes else 0))
    order = candidates[np.argsort(means[candidates], kind="stable")]
    mask = np.zeros(len(means), bool)
    mask[order[np.linspace(0, len(order) - 1, _TREND_GENES).round().astype(int)]] = True
    return mask


def _select_trend_samples(context: ExecutionContext, counts: TransformedMatrix) -> np.ndarray:
    """Return a mask over the source's samples: up to `_TREND_SAMPLES` evenly spaced kept ones."""
    mask = np.zeros(counts.source.shape[0], bool)
    kept_mask = context.compute_sample_mask(counts)
    indices = np.flatnonzero(~mask if kept_mask is None else kept_mask)
    mask[indices[:: math.ceil(len(indices) / _TREND_SAMPLES)]] = True
    return mask


def _gather_counts(
    size_factors: DivideBySizeFactors, gene_mask: np.ndarray, indexed_block: IndexedBlock
) -> tuple[np.ndarray, np.ndarray]:
    return indexed_block.block.take(COLUMNS, gene_mask).to_dense(), size_factors.compute_totals(
        indexed_block
    ).sum
