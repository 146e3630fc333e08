"""Steps that select samples or features by name, by annotation or by locus."""

import re
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import field_validator, model_validator

from ..errors import InputError, format_suggestion
from ..genetics.loci import CODED_CHROMOSOMES, Loci, Region
from ..matrix import FEATURES, SAMPLES, ExecutionContext, TransformedMatrix
from ..notices import issue_warning
from ..readers.genotypes.variants import has_loci
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.name_lists import read_list_fields
from ..readers.tenx import FEATURE_TYPES, GENE_EXPRESSION_TYPE
from ..settings import ConfigModel
from ..storage.labels import as_text
from .covariates import read_sample_column
from .filters import ExcludeSamples, is_in_range
from .id_lists import match_list
from .masks import BooleanMask, Selector
from .step import Step, StepOrder

ListSource = Path | tuple[str, ...] | None  # A file, or the entries themselves.

_MAX_SUGGESTED_VALUES = 30
_EXCLUSION_CAUSES = {
    "keep": "not listed in keep",
    "remove": "listed in remove",
    "where": "not matched by where",
}
_SINGLE_REGION = re.compile(r"[\w.]+:[\d,]+-[\d,]+")  # Any other string names a file.


class _Selection(Step):
    keep: Selector = None
    remove: Selector = None

    @model_validator(mode="after")
    def _check_any_option(self) -> Self:
        if all(list_source is None for _, list_source in self):
            raise ValueError(f"set at least one of {', '.join(type(self).model_fields)}")
        return self

    def _compute_mask(self, matrix: TransformedMatrix, axis: str) -> np.ndarray:
        sample_count, feature_count = matrix.source.shape
        mask = np.ones(feature_count if axis == FEATURES else sample_count, bool)
        if self.keep is not None:
            mask &= _match_selector(self.keep, matrix.data, axis, must_match=True)
        if self.remove is not None:
            mask &= ~_match_selector(self.remove, matrix.data, axis, must_match=False)
        return mask


def _match_selector(
    selector: Path | tuple[str, ...] | BooleanMask,
    data: LabeledMatrix,
    axis: str,
    *,
    must_match: bool,
) -> np.ndarray:
    if isinstance(selector, BooleanMask):
        labels = data.samples if axis == SAMPLES else data.features
        return selector.align(labels, f"{axis} in {data.name}")
    return match_list(selector, data, axis, must_match=must_match)


class SelectSamples(_Selection):
    """Selects the samples to fit on. It does not apply to samples that are projected."""

    name = "select_samples"
    order = StepOrder.SELECT_SAMPLES
    filters_samples = True
    selects_fitted_samples = True

    # For each annotation: a value, a list of values, or limits.
    where: dict[str, Any] | None = None

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        mask = self._compute_mask(matrix, SAMPLES)
        for key, condition in (self.where or {}).items():
            mask &= _evaluate_condition(
                read_sample_column(matrix.data, key), condition, f"{matrix.source.name}: '{key}'"
            )
        causes = [
            cause for key, cause in _EXCLUSION_CAUSES.items() if getattr(self, key) is not None
        ]
        return context.append_transform(
            matrix, ExcludeSamples(mask, self.name, " or ".join(causes))
        )


class _Range(ConfigModel):
    min: float | None = None
    max: float | None = None


def _evaluate_condition(values: np.ndarray, condition: Any, column_label: str) -> np.ndarray:
    is_numeric = values.dtype.kind in "iuf"
    if isinstance(condition, dict):
        if not is_numeric:
            raise InputError(
                f"{column_label} is not numeric, so min and max do not apply. List the values to "
                "keep."
            )
        limits = _Range.parse(condition, column_label)
        return is_in_range(values, limits.min, limits.max)
    mask = np.zeros(len(values), bool)
    texts = as_text(values)
    for value in condition if isinstance(condition, list | tuple) else [condition]:
        is_match = texts == str(value)
        if is_numeric and re.fullmatch(r"[-+]?\d+\.?\d*", str(value)):
            is_match = values == float(value)
        if not is_match.any():
            hint = format_suggestion(value, np.unique(texts)[:_MAX_SUGGESTED_VALUES].tolist())
            raise InputError(f"{column_label} has no sample with the value '{value}'. {hint}")
        mask |= is_match
    return mask


class FeatureType(Step):
    """Selects one of Cell Ranger's feature types. Data with only one type is not changed."""

    name = "feature_type"
    order = StepOrder.FEATURE_TYPE

    keep: str = GENE_EXPRESSION_TYPE  # Or "all".

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        if self.keep.lower() == "all" or FEATURE_TYPES not in matrix.data.features.annotations:
            return matrix
        types = as_text(matrix.data.features.annotations[FEATURE_TYPES][:])[matrix.feature_indices]
        mask = np.strings.lower(types) == self.keep.lower()
        if not mask.any():
            hint = format_suggestion(self.keep, [*np.unique(types).tolist(), "all"])
            raise InputError(f"{matrix.source.name} has no feature of type '{self.keep}'. {hint}")
        if not mask.all():
            other_types, counts = np.unique(types[~mask], return_counts=True)
            omitted = ", ".join(
                f"{count:,} {name}" for name, count in zip(other_types, counts, strict=True)
            )
            issue_warning(
                f"Only the {mask.sum():,} features of type {self.keep} are used, and not the "
                f"{omitted}. To change this, set --feature-type (step feature_type)."
            )
        return self._keep_features(context, matrix, mask)


class SelectFeatures(_Selection):
    """Selects features by name, or variants by region."""

    name = "select_features"
    order = StepOrder.SELECT_FEATURES

    regions: ListSource = None
    exclude_regions: ListSource = None

    @field_validator("regions", "exclude_regions", mode="before")
    @classmethod
    def _convert_regions_to_text(cls, value: Any) -> Any:
        if isinstance(value, str) and _SINGLE_REGION.fullmatch(value):
            return (value,)
        return tuple(map(str, value)) if isinstance(value, list | tuple) else value

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        mask = self._compute_mask(matrix, FEATURES)
        if self.regions is not None:
            mask &= _match_regions(
                context, matrix, _parse_regions(self.regions), is_exclusion=False
            )
        if self.exclude_regions is not None:
            mask &= ~_match_regions(
                context, matrix, _parse_regions(self.exclude_regions), is_exclusion=True
            )
        return self._keep_features(context, matrix, mask[matrix.feature_indices])


def _match_regions(
    context: ExecutionContext, matrix: TransformedMatrix, regions: list[Region], is_exclusion: bool
) -> np.ndarray:
    """Return a mask of the input's variants that are in any of `regions`."""
    from ..genetics.chromosome_numbers import infer_chromosome_numbering

    if not has_loci(matrix.data.features):
        raise InputError(
            f"{matrix.source.name} has no chromosomes and positions, which "
            "regions and exclude_regions of select_features require."
        )
    loci = Loci.from_labels(matrix.data.features)
    names_by_code = loci.get_names_by_code()
    absent_names = {region.chromosome for region in regions} - loci.list_names()
    if absent_names.intersection(CODED_CHROMOSOMES):
        names_by_code = (
            infer_chromosome_numbering(context, matrix, loci).names_by_code or names_by_code
        )
    known_names = loci.list_names() | set(names_by_code) | set(names_by_code.values())
    if is_exclusion and regions and known_names.isdisjoint(region.chromosome for region in regions):
        issue_warning(
            f"No region is on a chromosome of {matrix.source.name}. The first is on "
            f"'{regions[0].chromosome}', and the input has '{min(loci.list_names())}'."
        )
    return loci.find_in_regions(regions, names_by_code)


def _parse_regions(list_source: Path | tuple[str, ...]) -> list[Region]:
    if not isinstance(list_source, Path):
        return list(map(Region.parse, list_source))
    regions: list[Region] = []
    start_offset = 1 if list_source.suffix.lower() == ".bed" else 0  # BED starts are zero-based.
    for line_number, fields in read_list_fields(list_source):
        if len(fields) < 3 or not (fields[1] + fields[2]).isdecimal():
            if not regions and not any(field.isdecimal() or ":" in field for field in fields):
                continue  # A title or a header.
            if len(fields) > 1:
                raise InputError(
                    f"{list_source}, line {line_number}: expected a chromosome, a start and an "
                    f"end, or a region like 6:25000000-35000000, but found '{' '.join(fields)}'."
                )
        try:
            text = (
                fields[0]
                if len(fields) == 1
                else f"{fields[0]}:{int(fields[1]) + start_offset}-{fields[2]}"
            )
            regions.append(Region.parse(text))
        except InputError as error:
            raise InputError(f"{list_source}, line {line_number}: {error}") from None
    if not regions:
        raise InputError(f"{list_source} lists no region.")
    return regions
