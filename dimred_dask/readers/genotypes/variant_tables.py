"""The reader for PLINK's variant tables: .bim, .pvar and .map."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...parser_threads import parse_in_threads
from ...storage.labels import CategoryColumn, Labels
from .identifiers import IdentifierColumn
from .text_blocks import TextBlock, TextReader, decode_categories, open_text
from .variant_labels import build_variant_labels
from .variants import (
    CHROMOSOME_SET_PREFIX,
    UNKNOWN_ALLELE,
    VariantBatch,
    parse_autosome_count,
)

# This line length limit is higher than for other text files, because a line may hold the full
# allele sequences of a structural variant.
MAX_VARIANT_LINE_LENGTH = 16_000_000
LABEL_COLUMNS = "CHROM", "ID", "POS", "REF", "ALT"
# The columns of tables without a header line, which may also lack CM. The first allele of a .bim is
# the one that is counted, which PLINK 2 treats as ALT.
BIM_COLUMNS = "CHROM", "ID", "CM", "POS", "ALT", "REF"
MAP_COLUMNS = "CHROM", "ID", "CM", "POS"


@dataclass(frozen=True)
class VariantTableHeader:
    """The columns of a variant table, and the number of autosomes if it declares one."""

    columns: tuple[str, ...]
    autosome_count: int | None


def open_variant_table(path: Path) -> AbstractContextManager[TextReader]:
    """Return a context manager for the reader of a variant table."""
    return open_text(path, MAX_VARIANT_LINE_LENGTH)


def read_variants(path: Path, default_columns: tuple[str, ...] = BIM_COLUMNS) -> Labels:
    """Read a variant table, which has `default_columns` unless a #CHROM line names others."""
    with open_variant_table(path) as reader:
        header = read_table_header(reader, default_columns)
        last_index = max(
            index for index, name in enumerate(header.columns) if name in LABEL_COLUMNS
        )
        parse = partial(_parse_block, header.columns[: last_index + 1])
        batches = parse_in_threads(parse, reader.read_blocks())
        return build_variant_labels(batches, header.autosome_count)


def read_table_header(reader: TextReader, default_columns: tuple[str, ...]) -> VariantTableHeader:
    """Consume the header lines of a variant table."""
    columns = None
    autosome_count = None
    for line in reader.consume_comments():
        if line.startswith(CHROMOSOME_SET_PREFIX):
            chromosome_set = line.removeprefix(CHROMOSOME_SET_PREFIX)
            autosome_count = parse_autosome_count(reader.path, chromosome_set)
        elif line.startswith("#CHROM"):
            columns = tuple(line[1:].split())
            absent_columns = [name for name in default_columns if name not in (*columns, "CM")]
            if absent_columns:
                raise InputError(
                    f"{reader.path}, line {reader.line_number}: the header lacks "
                    f"{', '.join(absent_columns)}."
                )
    if not reader.line:
        raise InputError(f"{reader.path} lists no variants.")
    if columns is None and len(reader.line.split()) == len(default_columns) - 1:
        columns = tuple(name for name in default_columns if name != "CM")
    return VariantTableHeader(columns or default_columns, autosome_count)


def _parse_block(columns: tuple[str, ...], block: TextBlock) -> VariantBatch:
    return parse_variant_fields(block, columns, block.split_fields(columns))


def parse_variant_fields(
    block: TextBlock, columns: tuple[str, ...], bounds: np.ndarray
) -> VariantBatch:
    """Return the labels in the `columns` of `block` at `bounds`. REF and ALT may be absent."""
    fields = dict(zip(columns, bounds, strict=True))
    unknown_alleles = CategoryColumn(np.zeros(bounds.shape[2], np.int8), np.array([UNKNOWN_ALLELE]))
    ref, alt = (
        decode_categories(block.text, fields[name]) if name in fields else unknown_alleles
        for name in ("REF", "ALT")
    )
    return VariantBatch(
        identifiers=IdentifierColumn.from_fields(block.text, fields["ID"]),
        chromosome=decode_categories(block.text, fields["CHROM"]),
        position=block.parse_positions(fields["POS"]),
        ref=ref,
        alt=alt,
    )
