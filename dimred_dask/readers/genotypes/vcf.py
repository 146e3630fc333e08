"""The reader for VCF files: plain, gzip or bgzip. It needs no index and no sorted contigs.

It does not use htslib, which parses every field of every sample and is therefore far slower than
kernels that parse only GT and DS.
"""

import re
from functools import partial
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...kernels import vcf
from ...parser_threads import parse_in_threads
from ...storage.labels import CategoryColumn
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from .text_blocks import TextBlock, decode_categories, open_text
from .variant_tables import parse_variant_fields
from .vcf_calls import (
    CALL_FIELD,
    DOSAGE_FIELD,
    RecordBatch,
    check_end_marker,
    count_alleles,
    encode_records,
    should_prefer_dosages,
    store_records,
)
from .vcf_header import FIXED_COLUMNS, VcfHeader, parse_vcf_header

_SEPARATOR_BEFORE_VALUE = re.compile(rb"[/|:][^/|:]")  # Precedes an allele or a field.


def open_vcf(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Parse a VCF file into scratch."""
    check_end_marker(path)
    with open_text(path) as reader:
        header = parse_vcf_header(path, reader.consume_comments())
        parse = partial(_parse_block, header, should_prefer_dosages(path, header, options))
        return store_records(path, header, parse_in_threads(parse, reader.read_blocks()), options)


def _parse_block(header: VcfHeader, prefers_dosages: bool, block: TextBlock) -> RecordBatch:
    sample_count = header.samples.size
    fixed_bounds = block.split_fields(FIXED_COLUMNS, is_tab_separated=True)
    short_line = block.find_short_line(sample_count)
    if short_line is not None:
        raise _create_column_count_error(block, short_line, sample_count)
    variants = parse_variant_fields(block, FIXED_COLUMNS, fixed_bounds)
    formats = decode_categories(block.text, fixed_bounds[-1])
    call_indices = _find_field_indices(formats, CALL_FIELD)
    dosage_indices = _find_field_indices(formats, DOSAGE_FIELD)
    if not prefers_dosages:
        dosage_indices[call_indices >= 0] = -1

    bounds = block.find_remaining_fields(fixed_bounds[-1])
    calls = np.empty((len(call_indices), sample_count), np.int8)
    is_haploid = np.zeros(calls.shape, bool)
    invalid_line = vcf.parse_calls(
        block.text, bounds, call_indices, count_alleles(variants), calls, is_haploid
    )
    if invalid_line >= 0:
        raise _create_column_count_error(block, invalid_line, sample_count)
    if not block.is_terminated and len(calls):
        _check_last_column(block, len(calls) - 1)
    dosages = None
    if (dosage_indices >= 0).any():
        dosages = np.full(calls.shape, np.nan, np.float32)
        vcf.parse_dosages(block.text, bounds, dosage_indices, dosages)
    return variants, encode_records(calls, is_haploid, dosages, header, block.format_location)


def _check_last_column(block: TextBlock, line_index: int) -> None:
    """Raise `InputError` if the last sample has fewer alleles or fields than every other one.

    A call such as 1/0 that is truncated to 1 would otherwise be read as haploid.
    """
    columns = block.get_line(line_index).split(b"\t")[len(FIXED_COLUMNS) :]
    *counts, last_count = (len(_SEPARATOR_BEFORE_VALUE.findall(column)) for column in columns)
    if last_count < min(counts, default=0):
        raise InputError(
            f"{block.format_location(line_index)} has no line break, and its last sample column "
            "is shorter than the others, so the file is probably truncated. If it is complete, "
            "append a line break."
        )


def _find_field_indices(formats: CategoryColumn, field: str) -> np.ndarray:
    """Return the index of `field` in the FORMAT column of each record, or -1."""
    key_lists = [text.split(":") for text in formats.categories]
    indices = [keys.index(field) if field in keys else -1 for keys in key_lists]
    return np.array(indices, np.int64)[formats.codes[:]]


def _create_column_count_error(block: TextBlock, line_index: int, sample_count: int) -> InputError:
    column_count = block.get_line(line_index).count(b"\t") + 1 - len(FIXED_COLUMNS)
    return InputError(
        f"{block.format_location(line_index)} has {column_count:,} sample columns, but the header "
        f"names {sample_count:,} samples. The file is truncated or corrupt."
    )
