"""Detection of files that list only the sites at which their samples carry an ALT allele.

In such a file, an absent or missing call is usually 0/0. Treating it as unknown moves the
sample away from the populations that resemble the reference genome.
"""

import numpy as np

from ..blocks import FLOAT64, IndexedBlock, PackedGenotypeBlock
from ..errors import InputError
from ..execution import Reduction
from ..matrix import TransformedMatrix
from .frequencies import select_common_variants

_MAX_VARIANTS = 8192
# A count is deficient if it is below this fraction of its Hardy–Weinberg expectation, and that
# expectation is at least `_MIN_EXPECTED_COUNT`.
_MIN_OBSERVED_FRACTION = 0.05
_MIN_EXPECTED_COUNT = 30
# The limit on the root mean square bias of a standardized call that results from omitting the sites
# without an ALT allele. Files with up to about 15 samples exceed it.
_MAX_SHIFT = 0.02
# In a biparental cross, one parent is 1/1 and the F1 is 0/1 at every variant. A sample counts as
# one of these if its mean allele count is within `_UNIFORM_MEAN_TOLERANCE` of an integer, and its
# missing calls are fewer than `_MAX_UNCALLED_FRACTION` of its expected 0/0 calls.
_UNIFORM_MEAN_TOLERANCE = 0.05
_MAX_UNCALLED_FRACTION = 0.5
_COUNTS_PER_ROW = 3  # The calls, 0/0 calls and alleles of one sample or variant.

_Counts = tuple[np.ndarray, np.ndarray]


class ReferenceCallCounts(Reduction[_Counts, _Counts]):
    """Count the calls, 0/0 calls and alleles of each sample and each checked variant.

    The blocks must have the model's variants and alleles, with mean allele counts `means`.
    `is_swapped` marks the variants at which the file counts the other allele. Either the model or
    the file may have kept the genome's REF allele, so both codings are counted.
    """

    def __init__(self, means: np.ndarray, is_swapped: np.ndarray, sample_count: int) -> None:
        variants = select_common_variants(means, _MAX_VARIANTS)
        self._indices = np.full(len(means), -1)
        self._indices[variants] = np.arange(len(variants))
        self._frequencies = means[variants] / 2
        self._codings = [np.zeros(len(variants), bool)]
        if is_swapped[variants].any():
            self._codings.append(is_swapped[variants])
        self._sample_count = sample_count
        row_count = len(self._codings) * (sample_count + len(variants))
        self.state_bytes = FLOAT64.itemsize * _COUNTS_PER_ROW * row_count

    def start(self) -> _Counts:
        shape = len(self._codings), 3
        return np.zeros((*shape, self._sample_count)), np.zeros((*shape, len(self._frequencies)))

    def update(self, state: _Counts, indexed_block: IndexedBlock) -> _Counts:
        indices = self._indices[indexed_block.features]
        if indices.max() < 0:
            return state
        indexed_block = indexed_block.reindex_features(indices)
        axes = (
            (indexed_block.sample_axis, indexed_block.samples),
            (indexed_block.feature_axis, indexed_block.features),
        )
        for coding, is_swapped in enumerate(self._codings):
            calls = PackedGenotypeBlock.from_block(indexed_block.block).swap_alleles(
                is_swapped[indexed_block.features]
            )
            for counts, (axis, axis_indices) in zip(state, axes, strict=True):
                call_counts = calls.shape[1 - axis] - calls.count_missing(axis).sum
                counts[coding, 0, axis_indices] += call_counts
                totals = calls.compute_totals(axis)
                counts[coding, 1, axis_indices] += call_counts - totals.nonzero_count
                counts[coding, 2, axis_indices] += totals.sum
        return state

    def merge(self, left: _Counts, right: _Counts) -> _Counts:
        return left[0] + right[0], left[1] + right[1]

    def finish(self, state: _Counts) -> _Counts:
        return state

    def check_counts(self, counts: _Counts, matrix: TransformedMatrix) -> None:
        """Raise `InputError` if the result `counts` of a pass over `matrix` lacks 0/0 calls."""
        for is_swapped, by_sample, by_variant in zip(self._codings, *counts, strict=True):
            is_called = by_variant[0] > 0
            if not is_called.any():
                return
            frequencies = np.where(is_swapped, 1 - self._frequencies, self._frequencies)[is_called]
            expected = by_sample[0] * np.mean((1 - frequencies) ** 2)
            is_uniform = _find_uniform_samples(by_sample, expected, len(is_called))
            cause = _describe_deficient_samples(matrix, by_sample[1], expected * ~is_uniform)
            if cause is None and not is_uniform.any():
                cause = _describe_deficient_sites(by_variant[:2, is_called], frequencies)
            if cause:
                raise InputError(
                    f"{matrix.source.name} lists variant sites only: {cause}. Its absent and "
                    "missing calls are mostly homozygous REF, so treating them as unknown would "
                    "bias the scores. Genotype the samples at all of the model's sites, with 0/0 "
                    "calls (from a gVCF, or with `bcftools call` without -v)."
                )


def _is_deficient(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return (expected >= _MIN_EXPECTED_COUNT) & (observed < _MIN_OBSERVED_FRACTION * expected)


def _find_uniform_samples(
    counts: np.ndarray, expected: np.ndarray, variant_count: int
) -> np.ndarray:
    """Return a mask of the samples that lack 0/0 calls because they are all 0/1 or all 1/1."""
    call_counts, reference_counts, allele_counts = counts
    means = allele_counts / np.maximum(call_counts, 1)
    return (
        _is_deficient(reference_counts, expected)
        & (np.abs(means - np.rint(means)) < _UNIFORM_MEAN_TOLERANCE)
        & (variant_count - call_counts < _MAX_UNCALLED_FRACTION * expected)
    )


def _describe_deficient_samples(
    matrix: TransformedMatrix, reference_counts: np.ndarray, expected: np.ndarray
) -> str | None:
    deficient = np.flatnonzero(_is_deficient(reference_counts, expected))
    if not len(deficient):
        return None
    first = deficient[0]
    name = matrix.data.samples.coordinate[:][first]
    return (
        f"{len(deficient):,} sample(s) have almost no 0/0 calls ({name} has "
        f"{reference_counts[first]:,.0f} at the sites checked, and {expected[first]:,.0f} are "
        "expected)"
    )


def _describe_deficient_sites(counts: np.ndarray, frequencies: np.ndarray) -> str | None:
    call_counts, reference_counts = counts
    probabilities = (1 - frequencies) ** (2 * call_counts)
    observed = np.sum(call_counts == reference_counts)
    expected = probabilities.sum()
    # The shift of the mean standardized call, given that some sample carries ALT.
    shifts = np.sqrt(2 * frequencies / (1 - frequencies)) * probabilities / (1 - probabilities)
    if not _is_deficient(observed, expected) or np.sqrt(np.mean(shifts**2)) < _MAX_SHIFT:
        return None
    return (
        f"all samples are 0/0 at {observed:,} of the sites checked, and {expected:,.0f} such sites "
        "are expected"
    )
