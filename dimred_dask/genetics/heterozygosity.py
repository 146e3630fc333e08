"""Ploidy of numbered chromosomes, inferred from heterozygosity at a subset of variants."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..blocks import GenotypeBlock, IndexedBlock, PackedGenotypeBlock, Totals
from ..kernels import heterozygotes
from ..matrix import FEATURES, ExecutionContext, TransformedMatrix
from ..readers.genotypes.source import GenotypeSource
from ..readers.genotypes.variants import SEX
from ..storage.labels import as_text

_MAX_SAMPLE_COUNT = 2000
_MAX_VARIANT_COUNT = 1024  # For each chromosome.
# The numbers of evenly spaced ranges of variants to read. Formats other than .bed get fewer,
# because each range decodes a whole chunk.
_DIRECT_RUN_COUNT = 32
_DECODED_RUN_COUNT = 4
# Limits on the ratio of observed to expected heterozygous calls. The haploid limit is above 0, to
# allow for genotyping errors and the pseudo-autosomal region.
_MAX_HAPLOID_RATIO = 0.2
_MIN_DIPLOID_RATIO = 0.5
# The minimum expected heterozygous calls for a sample, or a group, to be informative.
_MIN_SAMPLE_EXPECTATION = 6
_MIN_GROUP_EXPECTATION = 30
# The minimum ratio of observed to expected heterozygous calls on the control chromosomes, over all
# samples, for a cohort to count as outbred.
_MIN_OUTBRED_RATIO = 0.25
_MIN_HEMIZYGOUS_FRACTION = 0.15
_MIN_HEMIZYGOUS_COUNT = 3
# The minimum ratio of the fraction of hemizygous samples to the fraction due to inbreeding.
_MIN_ENRICHMENT = 3
_SEX_CODES = ("1", "M", "m"), ("2", "F", "f")


@dataclass(frozen=True)
class Heterozygosity:
    """The observed and expected numbers of heterozygous calls of each sample on one chromosome."""

    observed: np.ndarray
    expected: np.ndarray
    sex_masks: tuple[np.ndarray, ...]

    @property
    def is_haploid(self) -> bool:
        return self._compute_ratio(slice(None)) < _MAX_HAPLOID_RATIO

    @property
    def is_diploid(self) -> bool:
        return self._compute_ratio(slice(None)) > _MIN_DIPLOID_RATIO

    @property
    def is_diploid_in_both_sexes(self) -> bool:
        return all(self._compute_ratio(mask) > _MIN_DIPLOID_RATIO for mask in self.sex_masks)

    @property
    def is_haploid_in_one_sex(self) -> bool:
        low, high = np.sort([self._compute_ratio(mask) for mask in self.sex_masks])
        return bool(high > _MIN_DIPLOID_RATIO and low < _MAX_HAPLOID_RATIO * high)

    def has_hemizygous_samples(self, controls: Sequence[Heterozygosity]) -> bool:
        """Return whether a distinct group lacks heterozygous calls here, but not on `controls`."""
        fraction = self._compute_fraction_below(_MAX_HAPLOID_RATIO)
        intermediate_fraction = self._compute_fraction_below(_MIN_DIPLOID_RATIO) - fraction
        control_fraction = max(
            (control._compute_fraction_below(_MAX_HAPLOID_RATIO) for control in controls), default=0
        )
        return bool(
            fraction >= _MIN_HEMIZYGOUS_FRACTION + _MIN_ENRICHMENT * control_fraction
            and fraction >= _MIN_ENRICHMENT * intermediate_fraction
            and fraction * np.sum(self.expected >= _MIN_SAMPLE_EXPECTATION) >= _MIN_HEMIZYGOUS_COUNT
        )

    def _compute_ratio(self, samples: np.ndarray | slice) -> float:
        """Return observed / expected heterozygous calls of `samples`, or NaN for too few calls."""
        expected = float(self.expected[samples].sum())
        if expected < _MIN_GROUP_EXPECTATION:
            return np.nan
        return float(self.observed[samples].sum()) / expected

    def _compute_fraction_below(self, ratio: float) -> float:
        is_informative = self.expected >= _MIN_SAMPLE_EXPECTATION
        is_below = self.observed < ratio * self.expected
        return float(np.sum(is_below & is_informative) / max(is_informative.sum(), 1))


def measure_heterozygosity(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    chromosome_numbers: np.ndarray,
    candidates: list[int],
    controls: list[int],
) -> dict[int, Heterozygosity]:
    """Return the `Heterozygosity` of each chromosome in `candidates` and `controls`.

    The `controls` are autosomes, which correct the expected counts for each sample's inbreeding.
    `chromosome_numbers` has an entry for each variant of the input.
    """
    source = matrix.source
    run_count = _DIRECT_RUN_COUNT if source.is_directly_readable else _DECODED_RUN_COUNT
    numbers = [*controls, *candidates]
    runs = [
        _choose_runs(np.flatnonzero(chromosome_numbers == chromosome), run_count)
        for chromosome in numbers
    ]
    variant_indices, sample_indices, calls = _read_calls(
        context, matrix, np.sort(np.concatenate(runs))
    )

    def count_on_chromosome(number: int) -> np.ndarray:
        return _count_heterozygotes(calls[chromosome_numbers[variant_indices] == number])

    counts = dict(zip(numbers, context.map_on_client(count_on_chromosome, numbers), strict=True))
    baseline = np.ones(len(sample_indices))
    if controls:
        observed, expected = np.sum([counts[number] for number in controls], axis=0)
        np.divide(observed, expected, out=baseline, where=expected > 0)
        if observed.sum() < _MIN_OUTBRED_RATIO * expected.sum():
            # Inbred lines have few heterozygous segments, and a chromosome may have none.
            baseline[:] = 0
    sex_column = matrix.data.samples.annotations.get(SEX, np.zeros(source.shape[0], int))
    sexes = as_text(sex_column[:][sample_indices])
    sex_masks = tuple(np.isin(sexes, codes) for codes in _SEX_CODES)
    return {
        number: Heterozygosity(observed, expected * np.minimum(baseline, 1), sex_masks)
        for number, (observed, expected) in counts.items()
    }


def _choose_runs(variant_indices: np.ndarray, run_count: int) -> np.ndarray:
    run_length = _MAX_VARIANT_COUNT // run_count
    return np.concatenate([run[:run_length] for run in np.array_split(variant_indices, run_count)])


def _read_calls(
    context: ExecutionContext, matrix: TransformedMatrix, variant_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return input indices of variants and of samples, and their calls (-1 if missing)."""
    source = matrix.source
    stride = -(-source.shape[0] // _MAX_SAMPLE_COUNT)
    sample_indices = np.arange(source.shape[0])
    if isinstance(source, GenotypeSource) and source.is_transposed:
        # Other formats have decoding buffers, and some must be scanned from their start.
        task_count = matrix.max_concurrency if source.is_directly_readable else 1
        index_groups = np.array_split(variant_indices, task_count)
        groups = context.map_on_client(partial(_read_variants, source, stride), index_groups)
        calls = np.concatenate([calls for group in groups for calls in group])
        return variant_indices, sample_indices[::stride], calls
    # A sample-major input requires a pass over its transposed copy.
    is_sampled = np.isin(matrix.feature_indices, variant_indices)
    if source.encoding is None or not is_sampled.any():
        return variant_indices[:0], sample_indices[:0], np.empty((0, 0), np.int8)
    sampled = context.select_features(context.ensure_major_axis(matrix, FEATURES), is_sampled)
    reduction = context.create_axis_reduction(sampled, partial(_collect_calls, stride), FEATURES)
    calls = context.reduce(sampled, "heterozygosity", reduction).table
    is_kept = context.compute_sample_mask(sampled)
    if is_kept is not None:
        sample_indices = sample_indices[is_kept]
    return sampled.feature_indices, sample_indices[::stride], calls


def _read_variants(
    source: GenotypeSource, stride: int, variant_indices: np.ndarray
) -> list[np.ndarray]:
    return [_round_calls(block, stride) for block in source.read_rows(variant_indices)]


def _collect_calls(stride: int, indexed_block: IndexedBlock) -> Totals:
    return Totals(_round_calls(GenotypeBlock.from_block(indexed_block.block), stride))


def _round_calls(block: GenotypeBlock, stride: int) -> np.ndarray:
    if not isinstance(block, PackedGenotypeBlock):
        return np.rint(block.to_allele_counts()[:, ::stride]).astype(np.int8)
    calls = np.empty((block.shape[0], -(-block.shape[1] // stride)), np.int8)
    heterozygotes.unpack_strided_calls(block.encoded, stride, calls)
    return calls


def _count_heterozygotes(calls: np.ndarray) -> np.ndarray:
    """Return each sample's observed count and its Hardy-Weinberg expectation, as two rows."""
    counts = np.zeros((2, calls.shape[1]))
    heterozygotes.add_heterozygote_counts(calls, *counts)
    return counts
