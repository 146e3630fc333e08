"""Detection of columns that would be read as values, but may be annotations."""

import re
from collections.abc import Callable
from itertools import compress
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...storage.labels import STRING_DTYPE
from .cells import Row
from .column_titles import IDENTIFIER_PATTERN, Role, classify_titles, is_row_numbers
from .layout import (
    MIN_ROW_NUMBER_COUNT,
    TOTAL_PATTERN,
    TableLayout,
    are_distinct_integers,
    format_default_title,
    get_columns,
    get_name_pattern,
    is_ascending,
)

_MIN_EVIDENCE_ROWS = 30  # With fewer rows, a sample may match a pattern by chance.
# Rank correlations, over the first genes, of a column with the median of the samples.
_MIN_SAMPLE_CORRELATION = 0.8
_MAX_ANNOTATION_CORRELATION = 0.5
_MIN_SAMPLE_COUNT = 3
_REMEDY = (
    "Select the columns of values with --value-columns REGEX (value_columns=); '.' keeps all "
    "columns of numbers."
)
_TIME_POINT_TITLE = re.compile("start|end|stop", re.IGNORECASE)
# GC and FC can mean GC content and fold change, or germinal center and frontal cortex.
_TISSUE_TITLE = re.compile("gc|fc", re.IGNORECASE)
# The relative tolerance for a sum or a mean that was rounded in the file.
_ROUNDING_TOLERANCE = 1e-3
# The absolute tolerances for values that were rounded to two decimals, and to integers.
_DECIMAL_ROUNDING = 0.01
_INTEGER_ROUNDING = 0.5
# The date cell of a workbook, and the text that Excel exports for one. Names such as Oct-4 and
# Apr-1 are real, so a leading month must be followed by two digits.
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)"
_DATE_PATTERN = re.compile(rf"\d{{4}}-\d\d-\d\d|\d\d?-{_MONTH}(-\d\d)?|{_MONTH}-\d\d")
_MAX_DATE_PREFIX_LENGTH = 4  # The characters before the first hyphen.


def check_value_columns(
    path: Path,
    data_head: list[Row],
    layout: TableLayout,
    head_values: np.ndarray,
    samples_are_columns: bool,
    count_known_samples: Callable[[np.ndarray], int] | None,
) -> None:
    """Raise `InputError` if the title or first cells of a value column suggest an annotation.

    `data_head` holds the first data rows as text, and `head_values` their parsed values.
    """
    rows = [cells for _, cells in data_head]
    head_values = np.nan_to_num(head_values)
    titles = layout.header or list(map(format_default_title, range(layout.column_count)))
    indices = layout.value_columns
    if samples_are_columns:
        suspects = _find_suspect_samples(titles, rows, indices, head_values)
        if len(head_values) >= _MIN_EVIDENCE_ROWS and len(indices) >= _MIN_SAMPLE_COUNT:
            for index in [index for index in suspects if _TISSUE_TITLE.fullmatch(titles[index])]:
                column = head_values[:, indices.index(index)]
                if _correlates_with_samples(column, head_values):
                    del suspects[index]
            suspects = _find_derived_columns(titles, indices, head_values) | suspects
            if len(head_values) == len(rows):  # No row was skipped, so the cells are aligned.
                _check_annotation_columns(
                    path, titles, rows, layout.annotation_columns, head_values
                )
    else:
        columns = get_columns(rows, layout.column_count)
        suspects = {
            index: "holds row numbers"
            for index in indices
            if len(columns[index]) >= MIN_ROW_NUMBER_COUNT and is_row_numbers(columns[index])
        }
    if not suspects or len(indices) == 1:
        return
    if samples_are_columns and count_known_samples is not None:
        value_titles = np.array([titles[index] for index in indices], STRING_DTYPE)
        if count_known_samples(value_titles) == len(value_titles):
            return
    index, cause = next(iter(suspects.items()))
    noun = "sample" if samples_are_columns else "feature"
    raise InputError(
        f"{path}, column {index + 1} ('{titles[index]}') {cause}, so it may be an annotation and "
        f"not a {noun}. {_REMEDY}"
    )


def describe_date_names(path: Path, names: np.ndarray) -> list[str]:
    """Return a warning if a few of the feature `names` are dates, as Excel makes of gene names."""
    # A date starts with a digit, or has one after its first hyphen. A cast to a fixed length is
    # faster than a search in each name.
    width = _MAX_DATE_PREFIX_LENGTH + 2
    codes = names.astype(f"U{width}").view(np.uint32)
    hyphens = np.flatnonzero(codes[:-1] == ord("-"))
    neighbors = codes[np.stack([hyphens - hyphens % width, hyphens + 1])]
    has_digit = ((neighbors >= ord("0")) & (neighbors <= ord("9"))).any(axis=0)
    candidates = names[np.unique(hyphens[has_digit] // width)]
    dates = list(filter(_DATE_PATTERN.fullmatch, candidates.tolist()))
    if not dates or 2 * len(dates) > len(names):
        return []
    note = (
        f"{path}: {len(dates):,} feature name(s) are dates, such as '{dates[0]}'. Excel converts "
        "gene names such as MARCH1 and SEPT2 to dates. Their values are kept, but they match no "
        "gene by name. Restore the names, or select other identifiers with --index-column "
        "(index_column=)."
    )
    return [note]


def _find_suspect_samples(
    titles: list[str], rows: list[list[str]], indices: list[int], values: np.ndarray
) -> dict[int, str]:
    """Map the index of each column that may be an annotation to the reason."""
    suspects: dict[int, str] = {}
    roles = classify_titles(titles)
    ambiguous = [
        index
        for index in indices
        if roles[index] is Role.AMBIGUOUS
        # The row numbers of a table that was sorted afterwards.
        or (
            roles[index] is Role.ROW_NUMBER
            and _could_be_shuffled_row_numbers(_get_column(rows, index))
        )
    ]
    if len(ambiguous) < len(indices):
        suspects |= dict.fromkeys(ambiguous, "has a title that annotations often have")
    if len(values) < _MIN_EVIDENCE_ROWS:
        return suspects
    fraction_counts = np.count_nonzero(values != np.rint(values), axis=0)
    is_increasing = (values[1:] > values[:-1]).all(axis=0)
    ascending = list(compress(indices, is_increasing & (fraction_counts == 0)))
    if 2 * len(ascending) < len(indices):
        suspects |= dict.fromkeys(ascending, "holds ascending integers, as positions do")
    fractional = list(compress(indices, 2 * fraction_counts > len(values)))
    # A constant column, such as one of zeros, is no evidence of counts.
    counts = list(compress(indices, (fraction_counts == 0) & (np.ptp(values, axis=0) > 0)))
    if fractional and counts:
        if len(counts) >= len(fractional):
            suspects[fractional[0]] = (
                f"holds non-integers, while '{titles[counts[0]]}' holds integers"
            )
        # A single integer column that is named like the others may be the reference sample of a
        # normalization, whose counts are unchanged.
        elif len(counts) > 1 or get_name_pattern(titles[counts[0]]) != get_name_pattern(
            titles[fractional[0]]
        ):
            suspects[counts[0]] = (
                f"holds integers, while '{titles[fractional[0]]}' holds non-integers"
            )
    return suspects


def _find_derived_columns(
    titles: list[str], indices: list[int], values: np.ndarray
) -> dict[int, str]:
    """Return a reason, by index, for each column that summarizes or is unrelated to the others."""
    # Sample names almost always contain a digit, and annotation titles rarely do.
    positions = [
        position for position, index in enumerate(indices) if not re.search(r"\d", titles[index])
    ]
    if not positions or len(indices) <= _MIN_SAMPLE_COUNT:
        return {}
    correlations = _correlate_ranks(values, np.median(values, axis=1))
    are_samples_correlated = np.median(correlations) > _MIN_SAMPLE_CORRELATION
    totals = values.sum(axis=1)
    suspects = {}
    for position in positions:
        column = values[:, position]
        other_sums = totals - column
        other_means = other_sums / (len(indices) - 1)
        is_summary = any(
            np.allclose(column, summary, rtol=_ROUNDING_TOLERANCE, atol=_DECIMAL_ROUNDING)
            for summary in (other_sums, other_means)
        )
        is_unrelated = (
            are_samples_correlated and correlations[position] < _MAX_ANNOTATION_CORRELATION
        )
        if is_summary and np.ptp(values, axis=1).any():
            suspects[indices[position]] = "is the sum or the mean of the other columns"
        # A failed sample is also uncorrelated, but contains zeros.
        elif is_unrelated and column.all():
            suspects[indices[position]] = "does not correlate with the other columns"
    return suspects


def _check_annotation_columns(
    path: Path, titles: list[str], rows: list[list[str]], indices: list[int], values: np.ndarray
) -> None:
    """Raise `InputError` for a sample whose title is that of an annotation, such as "Total"."""
    for index in indices:
        title = titles[index]
        if not any(
            pattern.fullmatch(title)
            for pattern in (TOTAL_PATTERN, _TIME_POINT_TITLE, IDENTIFIER_PATTERN)
        ):
            continue
        cells = _get_column(rows, index)
        try:
            column = np.array(cells, np.float64)
        except ValueError:
            continue
        if len(column) != len(values) or is_ascending(cells):
            continue
        is_sum = np.allclose(
            column, values.sum(axis=1), rtol=_ROUNDING_TOLERANCE, atol=_INTEGER_ROUNDING
        )
        # A total may include samples that were later removed from the table.
        is_sum |= bool((column >= values.max(axis=1)).all())
        if not is_sum and _correlates_with_samples(column, values):
            raise InputError(
                f"{path}, column {index + 1} ('{title}') has the title of an annotation, but "
                f"correlates with the samples as a sample would. {_REMEDY}"
            )


def _get_column(rows: list[list[str]], index: int) -> list[str]:
    return [cells[index].strip() for cells in rows if index < len(cells)]


def _correlates_with_samples(column: np.ndarray, values: np.ndarray) -> bool:
    (correlation,) = _correlate_ranks(column[:, None], np.median(values, axis=1))
    return bool(correlation > _MIN_SAMPLE_CORRELATION)


def _compute_ranks(column: np.ndarray) -> np.ndarray:
    """Return ranks, averaged over ties. scipy.stats takes longer to import than a table to read."""
    ordered = np.sort(column)
    return (ordered.searchsorted(column, "left") + ordered.searchsorted(column, "right")) / 2


def _correlate_ranks(values: np.ndarray, profile: np.ndarray) -> np.ndarray:
    """Return Spearman's correlation of each column with `profile`; 0 for a constant column."""
    ranks = np.column_stack([_compute_ranks(column) for column in (profile, *values.T)])
    ranks -= ranks.mean(axis=0)
    norms = np.linalg.norm(ranks, axis=0)
    ranks /= np.where(norms, norms, 1)
    return ranks[:, 0] @ ranks[:, 1:]


def _could_be_shuffled_row_numbers(cells: list[str]) -> bool:
    return len(cells) >= MIN_ROW_NUMBER_COUNT and are_distinct_integers(cells)
