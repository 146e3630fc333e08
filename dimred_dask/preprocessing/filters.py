"""Steps that drop samples or features according to their counts."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from ..blocks import IndexedBlock, Totals
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.transforms import MaskSamples, SampleTransform
from ..stored_fields import stored_as
from .covariates import compute_subset_totals, find_mitochondrial_genes
from .step import Step, StepOrder


def is_in_range(values: np.ndarray, minimum: float | None, maximum: float | None) -> np.ndarray:
    """Return a mask of the `values` within the inclusive limits. None is no limit."""
    is_above = values >= (-np.inf if minimum is None else minimum)
    return is_above & (values <= (np.inf if maximum is None else maximum))


@dataclass(frozen=True)
class ExcludeSamples(MaskSamples):
    """A `MaskSamples` that the step `step_name` fitted.

    Like every transform with which a step drops samples, it has the attributes `step_name` and
    `reason`, which the table of dropped samples shows.
    """

    step_name: str
    reason: str


class _CountFilter(Step):
    min_counts: float | None = None
    max_counts: float | None = None

    @model_validator(mode="after")
    def _check_any_limit(self) -> Self:
        if all(limit is None for _, limit in self):
            raise ValueError(f"set at least one of {', '.join(type(self).model_fields)}")
        return self


@dataclass(frozen=True)
class FilterByCounts(SampleTransform):
    """Keeps the samples whose detected features and total counts are within the limits."""

    filters_samples = True
    step_name = "filter_samples"

    min_features: int | None
    max_features: int | None
    min_counts: float | None
    max_counts: float | None

    @property
    def reason(self) -> str:
        limits = {
            "nonzero features below": self.min_features,
            "nonzero features above": self.max_features,
            "total count below": self.min_counts,
            "total count above": self.max_counts,
        }
        return " or ".join(
            f"{text} {limit:.15g}" for text, limit in limits.items() if limit is not None
        )

    def apply_totals(self, totals: Totals, indexed_block: IndexedBlock) -> IndexedBlock:
        mask = is_in_range(totals.nonzero_count, self.min_features, self.max_features)
        return indexed_block.select_samples(
            mask & is_in_range(totals.sum, self.min_counts, self.max_counts)
        )


class FilterSamples(_CountFilter):
    """Drops samples by their number of detected features or their total counts."""

    name = FilterByCounts.step_name
    order = StepOrder.FILTER_SAMPLES
    filters_samples = True
    uses_sample_totals = True

    min_features: int | None = Field(default=None, ge=0)
    max_features: int | None = Field(default=None, ge=0)

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        return context.append_transform(matrix, FilterByCounts(**dict(self)))


@dataclass(frozen=True)
class FilterBySubsetFraction(SampleTransform):
    """Keeps the samples with at most `max_fraction` of their counts in a subset of features."""

    filters_samples = True
    step_name = "filter_mito"

    max_fraction: float = field(metadata=stored_as("most"))
    in_subset: np.ndarray = field(metadata=stored_as("marked"))

    @property
    def reason(self) -> str:
        return f"fraction of mitochondrial counts above {self.max_fraction:g}"

    def compute_totals(self, indexed_block: IndexedBlock) -> Totals:
        return compute_subset_totals(self.in_subset, indexed_block)

    def apply_totals(self, totals: Totals, indexed_block: IndexedBlock) -> IndexedBlock:
        subset_counts, total_counts, _ = totals.table.T
        return indexed_block.select_samples(subset_counts <= self.max_fraction * total_counts)


class FilterMito(Step):
    """Drops cells by their fraction of mitochondrial counts."""

    name = FilterBySubsetFraction.step_name
    order = StepOrder.FILTER_SAMPLES
    filters_samples = True
    uses_sample_totals = True

    max_share: float = Field(ge=0)
    prefix: str = Field(default="MT-", min_length=1)

    @field_validator("max_share")
    @classmethod
    def _reject_percentage(cls, fraction: float) -> float:
        if fraction > 1:
            raise ValueError(
                f"is a fraction of the counts, up to 1: for {fraction:g}%, use {fraction / 100:g}"
            )
        return fraction

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        in_subset = find_mitochondrial_genes(matrix.data, self.prefix)[matrix.feature_indices]
        return context.append_transform(matrix, FilterBySubsetFraction(self.max_share, in_subset))


class FilterFeatures(_CountFilter):
    """Drops features by the number of samples that have them, or by their total counts."""

    name = "filter_features"
    order = StepOrder.FILTER_FEATURES

    min_samples: int | None = Field(default=None, ge=0)
    max_samples: int | None = Field(default=None, ge=0)

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        totals = context.compute_feature_totals(matrix)
        mask = is_in_range(totals.nonzero_count, self.min_samples, self.max_samples)
        mask &= is_in_range(totals.sum, self.min_counts, self.max_counts)
        return self._keep_features(context, matrix, mask)

    @property
    def learned_quantity(self) -> str:
        return "features"

    @property
    def pass_count(self) -> int:
        return 1
