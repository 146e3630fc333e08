"""Steps for genotypes. They accept any matrix of allele counts from 0 to 2."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import not_

import numpy as np
from pydantic import Field

from ..blocks import Block, IndexedBlock, Totals
from ..errors import InputError, TransformError
from ..genetics.hard_calls import convert_to_hard_calls, count_genotypes
from ..genetics.loci import Loci
from ..kernels import hardy_weinberg
from ..matrix import FEATURES, SAMPLES, ExecutionContext, TransformedMatrix
from ..matrix.standardization import Standardization
from ..matrix.transforms import ReindexFeatures, SampleTransform, Transform
from ..notices import issue_warning
from ..readers.genotypes.variants import has_loci
from ..storage.labels import STRING_DTYPE
from .observed_counts import CALL_COUNT, count_missing, expand_observed_counts
from .scaling import ScalingStep
from .step import Step, StepOrder

_FREQUENCY_TOLERANCE = 1e-12  # A frequency that equals its limit must pass despite rounding.
_P_VALUE_TOLERANCE = 1e-12  # The relative tolerance of the same comparison for a p-value.
# A dosage that was summed from float32 probabilities may be out of range by rounding.
_COUNT_TOLERANCE = 1e-6
_MIN_COUNT = -_COUNT_TOLERANCE
_MAX_COUNT = 2 + _COUNT_TOLERANCE
_MAX_LISTED_SAMPLES = 3  # In an error message.

log = logging.getLogger(__name__)


class Autosomes(Step):
    """Drops the variants on sex chromosomes and organelles."""

    name = "autosomes"
    order = StepOrder.AUTOSOMES

    # The number of autosomes. `Recipe` adds it to the variant labels before any step runs.
    count: int | None = Field(default=None, ge=1, le=9999)

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        from ..genetics.chromosome_numbers import infer_chromosome_numbering

        if not has_loci(matrix.data.features):
            return matrix
        loci = Loci.from_labels(matrix.data.features)
        numbering = infer_chromosome_numbering(context, matrix, loci)
        mask = loci.rename(numbering.names_by_code).find_autosomal()[matrix.feature_indices]
        if mask.all():
            return matrix
        dropped_names = sorted(loci[matrix.feature_indices[~mask]].list_names())
        descriptions = [
            f"{name} ({numbering.names_by_code[name]})" if name in numbering.names_by_code else name
            for name in dropped_names
        ]
        message = f"{np.sum(~mask):,} variants on {', '.join(descriptions)} are not autosomal"
        if not mask.any():
            raise InputError(
                f"{matrix.source.name}: no feature is left after {self.name}: all {message}. Set "
                "the number of autosomes with --autosomes N, or keep all chromosomes with the "
                "recipe [impute, scale_genotypes]."
            )
        if numbering.inference is None:
            log.info("  %s, and are excluded", message)
        else:
            issue_warning(
                f"{matrix.source.name}: {message}, and are excluded. This is inferred from the "
                f"data: {numbering.inference}. To confirm or correct it, set the number of "
                "autosomes with --autosomes N (in a recipe, {'autosomes': {'count': N}})."
            )
        return self._keep_features(context, matrix, mask)


@dataclass(frozen=True)
class FilterByCallRate(SampleTransform):
    """Keeps the samples with at most the fraction `max_missing` of missing calls."""

    filters_samples = True
    step_name = "filter_missing_samples"

    max_missing: float

    @property
    def reason(self) -> str:
        return f"fraction of missing calls above {self.max_missing:g}"

    def compute_totals(self, indexed_block: IndexedBlock) -> Totals:
        return indexed_block.block.count_missing(indexed_block.sample_axis)

    def apply_totals(self, totals: Totals, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.select_samples(totals.missing_fraction <= self.max_missing)


class FilterMissing(Step):
    """Drops samples by their fraction of missing calls, as PLINK's --mind does."""

    name = FilterByCallRate.step_name
    order = StepOrder.FILTER_MISSING
    filters_samples = True
    uses_sample_totals = True

    max_missing: float = Field(default=0.1, ge=0, le=1)

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        return context.append_transform(matrix, FilterByCallRate(self.max_missing))


class FilterVariants(Step):
    """Drops variants as PLINK's --maf, --geno and --hwe do."""

    name = "filter_variants"
    order = StepOrder.FILTER_FEATURES

    min_maf: float = Field(default=0, ge=0, le=0.5)
    max_missing: float = Field(default=1, ge=0, le=1)
    hwe: float = Field(default=0, ge=0, le=1, exclude_if=not_)  # The lowest p-value to keep.
    # Whether to keep the variants that fail `hwe` with fewer heterozygous calls than expected.
    keep_fewhet: bool = Field(default=False, exclude_if=not_)

    @property
    def requires_allele_counts(self) -> bool:  # type: ignore[override]
        """False if only `max_missing` is set, which also applies to tables with missing values."""
        return bool(self.min_maf or self.hwe)

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        variants = context.ensure_major_axis(matrix, FEATURES) if self.hwe else matrix
        statistic = partial(_test_equilibrium, self.keep_fewhet) if self.hwe else count_missing
        totals = context.compute_totals_and_moments(variants, statistic, FEATURES)
        means = context.compute_moments(matrix).mean
        mask = totals.missing_fraction <= self.max_missing + _FREQUENCY_TOLERANCE
        if self.min_maf:
            mask &= np.minimum(means, 2 - means) / 2 >= self.min_maf - _FREQUENCY_TOLERANCE
        if self.hwe:
            p_values = totals.table[:, -1]
            is_rejected = mask & (p_values < self.hwe * (1 - _P_VALUE_TOLERANCE))
            log.info("  %s variant(s) fail the Hardy-Weinberg test", f"{is_rejected.sum():,}")
            mask &= ~is_rejected
        return self._keep_features(context, matrix, mask)

    @property
    def learned_quantity(self) -> str:
        return "features"

    @property
    def pass_count(self) -> int:
        return 1


class LdPrune(Step):
    """Drops variants in linkage disequilibrium with an earlier one."""

    name = "ld_prune"
    order = StepOrder.LD_PRUNE
    requires_allele_counts = True

    r2: float = Field(default=0.2, gt=0, lt=1)
    window_kb: float = Field(default=200, ge=0, le=1e6)
    window_variants: int = Field(default=50, ge=0)

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        from ..genetics.linkage import prune_ld

        if has_loci(matrix.data.features):
            loci = Loci.from_labels(matrix.data.features)[matrix.feature_indices]
        else:  # One chromosome, without positions.
            zeros = np.zeros(matrix.feature_count, np.int64)
            loci = Loci(np.array([""], STRING_DTYPE), zeros, zeros)
        window_bases = round(1000 * self.window_kb)
        variants = context.ensure_major_axis(matrix, FEATURES)
        mask = prune_ld(context, variants, loci, self.r2, self.window_variants, window_bases)
        return self._keep_features(context, matrix, mask)

    @property
    def learned_quantity(self) -> str:
        return "features"

    @property
    def pass_count(self) -> int:
        return 1


@dataclass(frozen=True)
class FillMissing(Transform):
    """Replaces the missing calls of each variant with its entry of `values`."""

    values: np.ndarray

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.with_block(
            indexed_block.block.fill_missing(self.values[indexed_block.features])
        )


class Impute(Step):
    """Replaces each missing call with the mean of its variant."""

    name = "impute"
    order = StepOrder.IMPUTE
    requires_allele_counts = True

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        missing = context.compute_totals_and_moments(matrix, count_missing, SAMPLES)
        check_samples_have_calls(context, matrix, missing)
        call_counts = expand_observed_counts(context, matrix, missing)
        matrix = matrix.add_sample_coordinates({CALL_COUNT: call_counts})
        # Genotype blocks already read missing calls as these means. Store them for new samples.
        fill = FillMissing(context.compute_moments(matrix).mean)
        return context.append_identity_transform(matrix, fill)

    @property
    def learned_quantity(self) -> str:
        return "allele frequencies"

    @property
    def pass_count(self) -> int:
        return 1


class ScaleGenotypes(ScalingStep):
    """Centers each variant, and divides it by √(2p(1 − p)) for its allele frequency p."""

    name = "scale_genotypes"
    requires_allele_counts = True

    def extend_standardization(self, standardization: Standardization) -> Standardization:
        return replace(standardization, is_centered=True, deviation="binomial")

    def fit(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        frozen: Iterator[Transform] | None = None,
    ) -> TransformedMatrix:
        # An earlier step may have moved values out of range; the input has its own exact check.
        # Values from 0 to 2 with the mean m have a variance of at most m(2 − m).
        moments = context.compute_moments(matrix)
        margins = moments.mean * (2 - moments.mean) - moments.sum_squared_deviations / moments.count
        if (margins < -_COUNT_TOLERANCE).any():
            raise InputError(
                f"{matrix.source.name}: {self.name} requires allele counts from 0 to 2, and "
                f"feature {matrix.feature_indices[np.argmin(margins)]} (counting from 0) has other "
                "values."
            )
        return super().fit(context, matrix, frozen)


def _test_equilibrium(keep_fewhet: bool, block: Block, axis: int) -> Totals:
    """Return `count_missing` of a feature-major block, with the p-values as a last column."""
    genotype_counts = count_genotypes(convert_to_hard_calls(block))
    p_values = hardy_weinberg.compute_p_values(genotype_counts)
    if keep_fewhet:
        heterozygous, first_homozygous, second_homozygous = genotype_counts.T
        p_values[heterozygous**2 <= 4 * first_homozygous * second_homozygous] = 1
    return Totals(np.column_stack([block.count_missing(axis).table, p_values]))


def check_samples_have_calls(
    context: ExecutionContext, matrix: TransformedMatrix, missing: Totals
) -> None:
    """Raise `InputError` if a sample has no calls. `missing` has a row for each kept sample."""
    empty_indices = np.flatnonzero(missing.missing_fraction == 1)
    if len(empty_indices):
        listed_indices = empty_indices[:_MAX_LISTED_SAMPLES]
        names = ", ".join(map(str, context.read_sample_names(matrix)[listed_indices]))
        ellipsis = ", …" if len(empty_indices) > _MAX_LISTED_SAMPLES else ""
        lack = "calls at the variants" if matrix.source.encoding else "values of the features"
        raise InputError(
            f"{matrix.source.name}: {len(empty_indices):,} sample(s) have no {lack} in use: "
            f"{names}{ellipsis}. Exclude them with --mind 0.999 (step "
            "filter_missing_samples)."
        )


@dataclass(frozen=True)
class _CheckAlleleCounts(Transform):
    """Rejects values outside [0, 2]. It is not stored, because a model's recipe implies it."""

    step_name: str
    input_indices: np.ndarray  # Each feature's index in the input, or -1 if it is not checked.

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        block = indexed_block.block
        if block.compute_min() >= _MIN_COUNT and block.compute_max() <= _MAX_COUNT:
            return indexed_block
        checked_block = indexed_block.reindex_features(self.input_indices[indexed_block.features])
        values = checked_block.block.values
        is_invalid = (values < _MIN_COUNT) | (values > _MAX_COUNT)
        if not is_invalid.any():
            return indexed_block
        value_index = int(is_invalid.argmax())
        sample_index, feature_index = checked_block.locate_value(value_index)
        raise TransformError(
            f"{self.step_name} requires allele counts from 0 to 2, but sample {sample_index}, "
            f"feature {feature_index} (counting from 0) is {values.flat[value_index]:g}. If that "
            "is the code of a missing call, pass the calls as a PLINK or VCF Zarr file, or "
            "replace it with the mean of the variant."
        )

    def to_serializable(self) -> None:
        return None


def require_allele_counts(
    matrix: TransformedMatrix, step_name: str, later_transforms: tuple[Transform, ...]
) -> TransformedMatrix:
    """Return `matrix` with a check that rejects values outside [0, 2]. It adds no pass.

    Features that `later_transforms` drop are not checked. Readers check genotype files.
    """
    if matrix.source.encoding is not None:
        return matrix
    output_indices = np.arange(matrix.feature_count)
    for transform in later_transforms:
        if isinstance(transform, ReindexFeatures):
            output_indices = np.append(transform.new_indices, -1)[output_indices]
    input_indices = np.where(output_indices >= 0, matrix.feature_indices, -1)
    return matrix.append_bound_transform(_CheckAlleleCounts(step_name, input_indices))
