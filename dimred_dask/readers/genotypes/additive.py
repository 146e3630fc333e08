"""The readers for PLINK's tables of allele counts or dosages: .raw and its transpose, .traw."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from ...blocks import COLUMNS, ROWS, DosageBlock, GenotypeBlock, PackedGenotypeBlock
from ...errors import InputError
from ...kernels import plink_text
from ...parser_threads import parse_in_threads
from ...storage.labels import STRING_DTYPE, Labels
from ..field_decoding import decode_text
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from .encoded_calls import CallWriter, store_blocks, store_variant_batches
from .plink_tables import FAM_COLUMNS, concatenate_columns, decode_columns
from .source import GenotypeSource
from .text_blocks import TextBlock, TextReader, open_text
from .variant_labels import build_variant_labels
from .variant_tables import parse_variant_fields
from .variants import (
    FID,
    IID,
    UNKNOWN_ALLELE,
    VariantBatch,
    create_sample_labels,
)

RAW_TITLES = [b"FID", b"IID", b"PAT", b"MAT", b"SEX", b"PHENOTYPE"]
TRAW_TITLES = [b"CHR", b"SNP", b"(C)M", b"POS", b"COUNTED", b"ALT"]
_TRAW_COLUMNS = "CHROM", "ID", "CM", "POS", "REF", "ALT"
# The identifier, the counted allele, and with the modifier include-alt the other alleles.
_RAW_VARIANT_TITLE = re.compile(r"(.+)_([^_(]+)(?:\(/(.*)\))?")
_DOMINANCE_SUFFIX = "_HET"  # The modifier AD adds such a column after each variant.
_UNKNOWN_CHROMOSOME = "0"
# The forms of FID_IID in which it is clear which underscore separates the two parts.
_COMBINED_NAME = re.compile(r"(0|[^_]+(?=_[^_]+$)|(.+)(?=_\2$))_(.+)")


def open_raw(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Parse a .raw file into scratch. The counted allele is ALT, and the loci are unknown."""
    options.check_no_layer(path)
    with open_text(path) as reader:
        titles = _read_value_titles(reader, RAW_TITLES)
        has_dominance = len(titles) % 2 == 0 and all(
            title.endswith(_DOMINANCE_SUFFIX) for title in titles[1::2]
        )
        column_step = 2 if has_dominance else 1
        variants = build_variant_labels([_parse_variant_titles(titles[::column_step])])
        writer = CallWriter(str(path), options.scratch, variants.size)
        sample_batches = []
        parse = partial(_parse_raw_block, titles, column_step)
        for sample_columns, block in parse_in_threads(parse, reader.read_blocks()):
            sample_batches.append(sample_columns)
            writer.append(block)
    samples = create_sample_labels(concatenate_columns(FAM_COLUMNS, sample_batches))
    blocks = writer.to_file().read_transposed()
    file = store_blocks(str(path), blocks, samples.size, options.scratch)
    return LabeledMatrix.from_source(GenotypeSource(str(path), [file]), variants, samples)


def open_traw(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Parse a .traw file into scratch. Its counts are of REF, and are converted to those of ALT."""
    options.check_no_layer(path)
    with open_text(path) as reader:
        titles = _read_value_titles(reader, TRAW_TITLES)
        batches = parse_in_threads(partial(_parse_traw_block, titles), reader.read_blocks())
        return store_variant_batches(path, batches, _parse_sample_titles(titles), options.scratch)


def _read_value_titles(reader: TextReader, label_titles: list[bytes]) -> np.ndarray:
    """Consume the header line, and return the titles after `label_titles`."""
    fields = reader.consume_line().split()
    if fields[: len(label_titles)] != label_titles:
        raise InputError(
            f"{reader.path} does not start with the titles {decode_text(b' '.join(label_titles))}, "
            "as an export of PLINK does."
        )
    if len(fields) == len(label_titles) or not reader.line:
        raise InputError(f"The PLINK file {reader.path} contains no genotypes.")
    return np.fromiter(map(decode_text, fields[len(label_titles) :]), STRING_DTYPE)


def _parse_variant_titles(titles: np.ndarray) -> VariantBatch:
    identifiers, refs, alts = np.full((3, len(titles)), UNKNOWN_ALLELE, object)
    for index, title in enumerate(titles):
        match = _RAW_VARIANT_TITLE.fullmatch(title)
        identifiers[index] = match[1] if match else title
        if match:
            _, alts[index], refs[index] = match.groups(UNKNOWN_ALLELE)
    chromosomes = np.full(len(titles), _UNKNOWN_CHROMOSOME, object)
    return VariantBatch(identifiers, chromosomes, np.zeros(len(titles), np.int64), refs, alts)


def _parse_sample_titles(titles: np.ndarray) -> Labels:
    """Split the titles into FID and IID. If any is ambiguous, each whole title is an IID."""
    matches = list(filter(None, map(_COMBINED_NAME.fullmatch, titles)))
    if len(matches) < len(titles):
        return create_sample_labels({IID: titles})
    families, individuals = np.array([match.group(1, 3) for match in matches], STRING_DTYPE).T
    return create_sample_labels({FID: families, IID: individuals})


def _parse_raw_block(
    titles: np.ndarray, column_step: int, block: TextBlock
) -> tuple[list[np.ndarray], GenotypeBlock]:
    bounds = block.split_fields(FAM_COLUMNS)
    values = _parse_values(block, bounds[-1], titles)[:, ::column_step]
    return decode_columns(block, bounds), _encode_values(values, COLUMNS)


def _parse_traw_block(titles: np.ndarray, block: TextBlock) -> tuple[VariantBatch, GenotypeBlock]:
    bounds = block.split_fields(_TRAW_COLUMNS)
    calls = _encode_values(_parse_values(block, bounds[-1], titles), ROWS)
    variants = parse_variant_fields(block, _TRAW_COLUMNS, bounds)
    return variants, calls.swap_alleles(np.ones(calls.shape[0], bool))


def _parse_values(block: TextBlock, last_label: np.ndarray, titles: np.ndarray) -> np.ndarray:
    """Return the values that follow the column at the bounds `last_label`, with -1 for NA."""
    line_index = block.find_short_line(len(titles))
    if line_index is None:
        values = np.empty((last_label.shape[1], len(titles)), np.float32)
        bounds = block.find_remaining_fields(last_label)
        status, line_index, column_index = plink_text.parse_additive(block.text, bounds, values)
        if status == plink_text.VALID:
            return values
    fields = block.get_line(line_index).split()[len(FAM_COLUMNS) :]
    if len(fields) != len(titles):
        raise InputError(
            f"{block.format_location(line_index)} has {len(fields):,} genotypes, but the header of "
            f"this PLINK file has {len(titles):,} titles for them. It is truncated or corrupt."
        )
    raise InputError(
        f"{block.format_location(line_index)}, column {titles[column_index]}: expected NA or a "
        f"number from 0 to 2 in a PLINK export, but found '{decode_text(fields[column_index])}'."
    )


def _encode_values(values: np.ndarray, variant_axis: int) -> GenotypeBlock:
    hard_calls = values.astype(np.int8)
    if np.array_equal(hard_calls, values):
        return PackedGenotypeBlock.from_allele_counts(hard_calls, variant_axis)
    return DosageBlock.from_allele_counts(values, variant_axis)
