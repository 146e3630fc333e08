"""The covariates of each sample: its annotations, and quality metrics of its counts."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from ..blocks import IndexedBlock, SparseBlock, Totals
from ..errors import InputError, format_suggestion
from ..kernels import sparse
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.annotations import (
    MAX_LEVELS,
    QC_METRICS,
    Annotation,
    AnnotationType,
    CategoricalAnnotation,
    read_annotation,
)
from ..matrix.transforms import compute_sample_totals
from ..notices import issue_warning
from ..readers.labeled_matrix import LabeledMatrix
from ..storage.labels import Column, Labels, as_text, count_unwritten_chunks

GENE_SYMBOL_KEYS = (
    "gene_symbols",
    "gene_symbol",
    "gene_name",
    "gene_names",
    "feature_name",
    "symbol",
)


def read_sample_column(data: LabeledMatrix, key: str) -> np.ndarray:
    """Return the annotation `key` of all samples, as it is stored."""
    return _get_column(data, key)[:]


def _get_column(data: LabeledMatrix, key: str, other_keys: tuple[str, ...] = ()) -> Column:
    """Return the annotation `key`. If it is absent, the error also suggests `other_keys`."""
    columns = data.samples.annotations
    if key not in columns:
        hint = (
            format_suggestion(key, [*columns, *other_keys])
            + " Add annotations with --sample-sheet (sample_sheet=)."
        )
        raise InputError(f"{data.name} has no annotation '{key}' of its samples. {hint}")
    return columns[key]


def read_batches(
    context: ExecutionContext, matrix: TransformedMatrix, key: str
) -> CategoricalAnnotation:
    """Return the annotation `key` of the kept samples as groups, regardless of its type."""
    groups = _read_complete_annotation(
        context, matrix, key, _get_column(matrix.data, key), "categorical"
    )
    assert isinstance(groups, CategoricalAnnotation)
    return groups


def read_covariates(
    context: ExecutionContext, matrix: TransformedMatrix, types: Mapping[str, AnnotationType | None]
) -> list[Annotation]:
    """Return the covariates in `types` for the kept samples. A type of None is inferred."""
    qc_metrics = _compute_qc_metrics(context, matrix, types)
    return [
        _read_complete_annotation(
            context,
            matrix,
            key,
            qc_metrics[key] if key in qc_metrics else _get_column(matrix.data, key, QC_METRICS),
            annotation_type,
        )
        for key, annotation_type in types.items()
    ]


def count_levels(data: LabeledMatrix, key: str, annotation_type: AnnotationType | None) -> int:
    """Return the number of levels that `key` has before any filter: 1 if it is numeric."""
    if key in QC_METRICS and key not in data.samples.annotations:
        return 1
    column = _get_column(data, key, QC_METRICS)
    annotation = read_annotation(data.samples, key, column, annotation_type)
    if isinstance(annotation, CategoricalAnnotation):
        return min(len(annotation.levels), MAX_LEVELS)
    return 1


def _read_complete_annotation(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    key: str,
    column: Column,
    annotation_type: AnnotationType | None,
) -> Annotation:
    """Read an annotation. Raise `InputError` if it has a missing value or too many levels."""
    absent_count = count_unwritten_chunks(column)
    if absent_count:
        issue_warning(
            f"{matrix.source.name}: the annotation '{key}' has no stored data for {absent_count} "
            "of its chunks, which read as 0 or as its first category. A writer may omit chunks "
            "that hold only that value; if these held other values, the input is incomplete."
        )
    samples = matrix.data.samples.with_mask(context.compute_sample_mask(matrix))
    annotation = read_annotation(samples, key, column, annotation_type)
    if annotation is not None and not annotation.is_present.all():
        raise _create_missing_error(matrix, samples, column, annotation)
    if annotation is None or (
        isinstance(annotation, CategoricalAnnotation) and len(annotation.levels) > MAX_LEVELS
    ):
        raise InputError(
            f"{matrix.source.name}: '{key}' has more than {MAX_LEVELS} different values, which is "
            "the limit for a categorical covariate. Select a column of batch labels. To regress "
            f"out a quantity, add --numeric {key} (in Python, the option numeric of regress_out)."
        )
    return annotation


def _create_missing_error(
    matrix: TransformedMatrix, samples: Labels, column: Column, annotation: Annotation
) -> InputError:
    is_missing = ~annotation.is_present
    index = int(is_missing.argmax())
    if samples.mask is not None:
        index = int(np.flatnonzero(samples.mask)[index])
    sample = samples.coordinate[index : index + 1][0]
    cell = as_text(column[index : index + 1])[0]
    key = annotation.name
    message = (
        f"{matrix.source.name}: {is_missing.sum():,} sample(s) have no '{key}', such as {sample}"
    )
    if cell in ("", "nan"):
        return InputError(
            f"{message}. Add the values, or exclude them with --remove (step select_samples)."
        )
    if isinstance(annotation, CategoricalAnnotation):
        return InputError(
            f"{message}, whose cell is '{cell}'. Correct it, or exclude them with --remove (step "
            "select_samples)."
        )
    return InputError(
        f"{message}, whose cell '{cell}' is not a finite number in a numeric column. Correct it, "
        "or exclude them with --remove (step select_samples). If the values name groups, fit with "
        f"--categorical {key} (in Python, the option categorical of regress_out)."
    )


def search_mitochondrial_genes(data: LabeledMatrix, prefix: str = "MT-") -> np.ndarray:
    """Return a mask of the genes that start with `prefix`, ignoring case, or scanpy's `mt`."""
    annotations = data.features.annotations
    symbol_columns = (annotations[key] for key in GENE_SYMBOL_KEYS if key in annotations)
    for column in data.features.identifiers, *symbol_columns:
        if column is None:
            continue
        mask = np.concatenate(
            [
                np.strings.startswith(np.strings.upper(as_text(names)), prefix.upper())
                for names in data.features.iter_batches(column)
            ]
        )
        if mask.any():
            return mask
    if "mt" in annotations:
        mask = annotations["mt"][:]
        if mask.dtype == bool:
            return mask
    return np.zeros(data.shape[1], bool)


def find_mitochondrial_genes(data: LabeledMatrix, prefix: str = "MT-") -> np.ndarray:
    """Return the mask of `search_mitochondrial_genes`, or raise `InputError` if it is empty."""
    mask = search_mitochondrial_genes(data, prefix)
    if not mask.any():
        raise InputError(
            f"{data.name} has no feature whose name starts with {prefix}, so the mitochondrial "
            "fraction cannot be computed. Use gene symbols as feature names, or set the prefix of "
            "filter_mito."
        )
    return mask


def compute_subset_sums(in_subset: np.ndarray, indexed_block: IndexedBlock) -> np.ndarray:
    """Return each sample's sum over the features `in_subset`."""
    block = indexed_block.block
    mask = in_subset[indexed_block.features]
    if not mask.any():
        return np.zeros(len(indexed_block.samples))
    if isinstance(block, SparseBlock) and not indexed_block.feature_major:
        return sparse.compute_row_subset_sums(*block.to_float_arrays(), mask)
    subset_block = block.take(indexed_block.feature_axis, mask)
    return subset_block.compute_totals(indexed_block.sample_axis).sum


def compute_subset_totals(in_subset: np.ndarray, indexed_block: IndexedBlock) -> Totals:
    """Return each sample's sum over the features `in_subset`, its total and its non-zero count."""
    totals = compute_sample_totals(indexed_block)
    subset_sums = compute_subset_sums(in_subset, indexed_block)
    return Totals(np.column_stack([subset_sums, totals.sum, totals.nonzero_count]))


def _compute_qc_metrics(
    context: ExecutionContext, matrix: TransformedMatrix, keys: Collection[str]
) -> dict[str, np.ndarray]:
    """Compute the `QC_METRICS` among `keys` that the input lacks, in one pass over it."""
    data = matrix.data
    requested = [key for key in QC_METRICS if key in keys and key not in data.samples.annotations]
    if not requested:
        return {}
    in_subset = (
        find_mitochondrial_genes(data)
        if "pct_counts_mt" in requested
        else np.zeros(data.shape[1], bool)
    )
    raw_matrix = TransformedMatrix.from_data(
        data, matrix.input_blocks.request, matrix.max_concurrency
    )
    metrics = context.compute_sample_totals(raw_matrix, partial(compute_subset_totals, in_subset))
    subset_counts, totals, gene_counts = metrics.table.T
    percentages = 100 * subset_counts / np.where(totals, totals, 1)
    columns = dict(zip(QC_METRICS, (totals, gene_counts, percentages), strict=True))
    return {key: columns[key] for key in requested}
