"""Type inference for sample annotations, shared by regression, plots and the report."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from ..errors import InputError
from ..readers.tables.cells import MISSING_VALUE_STRINGS
from ..storage.labels import CategoryColumn, Column, Labels, as_text

AnnotationType = Literal["categorical", "numeric"]

# scanpy's names of QC metrics.
QC_METRICS = "total_counts", "n_genes_by_counts", "pct_counts_mt"
MAX_LEVELS = 500  # The maximum number of levels of a covariate or a batch key.
# More distinct integers than this are group codes only if they are consecutive.
MAX_ARBITRARY_CODES = 24
_MAX_TEXT_LEVELS = 10_000  # Text with more distinct values is an identifier, and is not read.
_INSPECTED_CELL_COUNT = 100  # The cells that are parsed to tell identifiers from numbers.

# An integer column with one of these names is numeric, unless it has at most `_MAX_QUANTITY_GROUPS`
# distinct values, as age groups do.
_QUANTITY_NAME = re.compile(
    r"(age|weight|height|bmi|rin|pmi|n_?(genes|counts?|features?|umis?))([\W_].*)?", re.IGNORECASE
)
_MAX_QUANTITY_GROUPS = 5

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)
_INTEGER_AS_FLOAT = re.compile(r"(-?\d+)\.0+")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0_]+[!?])")


@dataclass(frozen=True, eq=False)
class CategoricalAnnotation:
    """A categorical annotation."""

    name: str
    codes: np.ndarray  # -1 is missing.
    levels: list[str]

    @property
    def is_present(self) -> np.ndarray:
        return self.codes >= 0

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes[self.is_present], minlength=len(self.levels))


@dataclass(frozen=True, eq=False)
class NumericAnnotation:
    """A numeric annotation. Missing and non-numeric cells are NaN or infinite."""

    name: str
    values: np.ndarray

    @property
    def is_present(self) -> np.ndarray:
        return np.isfinite(self.values)


Annotation = CategoricalAnnotation | NumericAnnotation


def collect_types(
    categorical: str | Iterable[str], numeric: str | Iterable[str]
) -> dict[str, AnnotationType]:
    """Return the user's overrides by column name. Each argument is one name or several."""
    types: dict[str, AnnotationType] = {}
    overrides: dict[AnnotationType, str | Iterable[str]] = {
        "categorical": categorical,
        "numeric": numeric,
    }
    for annotation_type, names in overrides.items():
        for name in [names] if isinstance(names, str) else names:
            if types.setdefault(name, annotation_type) != annotation_type:
                raise InputError(f"'{name}' is listed as both categorical and numeric. Choose one.")
    return types


def normalize_level(level: str) -> str:
    """Return one spelling for the levels 1, 1.0 and "1"."""
    match = _INTEGER_AS_FLOAT.fullmatch(level)
    return match[1] if match else level


def read_annotation(
    samples: Labels, name: str, column: Column, annotation_type: AnnotationType | None = None
) -> Annotation | None:
    """Read `column` for the kept `samples` as `annotation_type`, which is inferred if None.

    Returns None for text with so many distinct values that it identifies the samples.
    """
    if annotation_type is None and name in QC_METRICS:
        annotation_type = "numeric"
    if annotation_type is None and _is_categorical_of_numbers(column):
        annotation_type = "categorical"
    if column[:1].dtype.kind in "biuf":
        return _read_numeric_column(name, samples.read_column(column), annotation_type)
    return _read_text_column(samples, name, column, annotation_type)


def _is_categorical_of_numbers(column: Column) -> bool:
    # AnnData stores any repeated text as a categorical, so text categories do not indicate a type.
    return isinstance(column, CategoryColumn) and not any(
        isinstance(category, str) for category in column.categories
    )


def _has_few_levels(level_count: int, sample_count: int) -> bool:
    return level_count <= min(MAX_ARBITRARY_CODES, max(2, sample_count // 2))


def _are_group_codes(levels: np.ndarray, sample_count: int) -> bool:
    """Return whether the sorted distinct `levels` are group codes, such as batches 1, 2 and 3."""
    if len(levels) <= 1:
        return True
    if (levels % 1).any():
        return False
    is_consecutive = levels[0] in (0, 1) and levels[-1] - float(levels[0]) == len(levels) - 1
    if is_consecutive and len(levels) <= min(MAX_LEVELS, sample_count // 2):
        return True
    return _has_few_levels(len(levels), sample_count)


def _is_quantity_name(name: str) -> bool:
    is_binned = re.search(r"group|bin|class|cat|code", name, re.IGNORECASE)
    return bool(_QUANTITY_NAME.fullmatch(name)) and not is_binned


def _read_numeric_column(
    name: str, values: np.ndarray, annotation_type: AnnotationType | None
) -> Annotation:
    if annotation_type == "numeric":
        return NumericAnnotation(
            name, values.astype(np.float64) if values.dtype == bool else values
        )
    is_present = np.isfinite(values)
    levels = np.unique(values[is_present])
    is_quantity = len(levels) > _MAX_QUANTITY_GROUPS and _is_quantity_name(name)
    if annotation_type is None and (is_quantity or not _are_group_codes(levels, len(values))):
        return NumericAnnotation(name, values)
    codes = np.where(is_present, np.searchsorted(levels, values), -1)
    level_names = [normalize_level(level) for level in as_text(levels).tolist()]
    return CategoricalAnnotation(name, codes.astype(_get_code_dtype(len(levels))), level_names)


def _get_code_dtype(level_count: int) -> np.dtype:
    return np.min_scalar_type(-level_count - 1)


def _parse_numbers(cells: Iterable[str]) -> np.ndarray:
    """Return NaN for each cell that is not a decimal number."""
    return np.array([float(cell) if _NUMBER.fullmatch(cell) else np.nan for cell in cells])


def _factorize(
    size: int, column: Column, is_categorical: bool
) -> tuple[np.ndarray, list[str]] | None:
    """Return each entry's code and the distinct cells, or None for a column of identifiers."""
    indices: dict[str, int] = {}
    code_chunks = []
    for chunk in Labels(size).iter_batches(column):
        cells, inverse = np.unique(as_text(chunk), return_inverse=True)
        if max(len(cells), len(indices)) > _MAX_TEXT_LEVELS and not is_categorical:
            examples = cells[:: len(cells) // _INSPECTED_CELL_COUNT + 1].tolist()
            if np.isnan(_parse_numbers(examples)).mean() > 0.5:
                return None
        cell_indices = [indices.setdefault(cell, len(indices)) for cell in cells.tolist()]
        code_chunks.append(np.array(cell_indices, _get_code_dtype(len(indices)))[inverse])
    return np.concatenate(code_chunks), list(indices)


def _read_text_column(
    samples: Labels, name: str, column: Column, annotation_type: AnnotationType | None
) -> Annotation | None:
    # Dropped samples are included, so that dropping an invalid cell cannot change the inferred
    # type.
    factorized = _factorize(samples.size, column, annotation_type == "categorical")
    if factorized is None:
        return None
    codes, cells = factorized
    numbers = _parse_numbers(cells)
    is_number = np.isfinite(numbers)
    is_missing = _find_missing_cells(cells, is_number)
    if annotation_type is None:
        counts = np.bincount(codes, minlength=len(cells))
        is_numeric = _is_numeric_text(cells, counts, numbers, is_missing)
        annotation_type = "numeric" if is_numeric else "categorical"
    if samples.mask is not None:
        codes = codes[samples.mask]
    if annotation_type == "numeric":
        return NumericAnnotation(name, numbers[codes])

    used_indices = [index for index in np.unique(codes).tolist() if not is_missing[index]]
    levels = sorted({normalize_level(cells[index]) for index in used_indices})
    level_indices = {level: index for index, level in enumerate(levels)}
    cell_levels = np.full(len(cells), -1, _get_code_dtype(len(levels)))
    cell_levels[used_indices] = [
        level_indices[normalize_level(cells[index])] for index in used_indices
    ]
    return CategoricalAnnotation(name, cell_levels[codes], levels)


def _find_missing_cells(cells: Sequence[str], is_number: np.ndarray) -> np.ndarray:
    """Return a mask of empty cells and spreadsheet errors, and of "NA" among numbers."""
    is_error = np.array([not cell or bool(_SPREADSHEET_ERROR.fullmatch(cell)) for cell in cells])
    is_marker = np.array([cell.lower() in MISSING_VALUE_STRINGS for cell in cells])
    # Among names, "NA" may be a level: North America.
    if is_number.any() and (is_number | is_error | is_marker).all():
        return is_error | is_marker
    return is_error


def _is_numeric_text(
    cells: Sequence[str], counts: np.ndarray, numbers: np.ndarray, is_missing: np.ndarray
) -> bool:
    """Return whether a text column is numeric. The arrays have one entry per distinct cell."""
    is_number = np.isfinite(numbers)
    is_text = ~is_number & ~is_missing
    if counts[is_number].sum() <= counts[is_text].sum():
        return False
    levels = np.unique(numbers[is_number])
    sample_count = int(counts.sum())
    if _are_group_codes(levels, sample_count):
        return False
    if is_text.any():  # A few numbers may be doses next to a "control" level.
        return not _has_few_levels(len(levels), sample_count)
    has_marker = any(cell for cell, missing in zip(cells, is_missing, strict=True) if missing)
    return has_marker or (len(levels) > MAX_ARBITRARY_CODES and bool((levels % 1).any()))
