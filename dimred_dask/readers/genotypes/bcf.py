"""The reader for BCF files, the binary form of VCF. It decodes the records with cyvcf2."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from io import BufferedIOBase
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, import_optional
from ...kernels import vcf
from ...storage.stored_array import translate_read_errors
from ..field_decoding import decode_text
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from .text_blocks import open_decompressed
from .variant_labels import create_variant_batch
from .variants import UNKNOWN_ALLELE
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
from .vcf_header import VcfHeader, parse_vcf_header

BCF_MAGIC = b"BCF\2"  # The minor version and the 4-byte length of the header text follow.
_MAX_HEADER_BYTES = 1 << 28
_CALL_TAG = CALL_FIELD.encode()  # cyvcf2 would encode a string again for each record.
_ALLELE_DTYPE = np.dtype(np.int32)  # The type in which cyvcf2 returns the values of GT.
_MAX_BATCH_CALLS = 1 << 19
_MAX_BATCH_LENGTH = 1 << 14


def open_bcf(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Decode a BCF file into scratch."""
    cyvcf2 = import_optional("cyvcf2", "genotypes", f"The BCF file {path}")
    check_end_marker(path)
    header = read_bcf_header(path)
    prefers_dosages = should_prefer_dosages(path, header, options)
    # The path is absolute, so that htslib cannot interpret it as a URL.
    with translate_read_errors(path), closing(cyvcf2.VCF(path.resolve())) as records:
        batches = _read_batches(path, header, prefers_dosages, records)
        return store_records(path, header, batches, options)


def read_bcf_header(path: Path) -> VcfHeader:
    """Parse the header text. htslib cannot parse the line ##chrSet, and would omit it."""
    with open_decompressed(path) as file:
        magic = _read_unbuffered(file, len(BCF_MAGIC) + 1)
        length = int.from_bytes(_read_unbuffered(file, 4), "little")
        if not magic.startswith(BCF_MAGIC) or length > _MAX_HEADER_BYTES:
            raise InputError(f"{path} does not start with the header of a BCF 2 file.")
        text = decode_text(_read_unbuffered(file, length))
    return parse_vcf_header(path, text.rstrip("\0").split("\n"))


def _read_unbuffered(file: BufferedIOBase, length: int) -> bytes:
    """Return up to `length` bytes. `file.read` would also decompress a buffer of records."""
    data = bytearray()
    while piece := file.read1(length - len(data)):
        data += piece
    return bytes(data)


def _read_batches(
    path: Path, header: VcfHeader, prefers_dosages: bool, records: Iterator[Any]
) -> Iterator[RecordBatch]:
    sample_count = header.samples.size
    batch_length = max(1, min(_MAX_BATCH_CALLS // sample_count, _MAX_BATCH_LENGTH))
    for start in count(step=batch_length):
        labels: list[Any] = []
        alleles = bytearray()
        allele_bounds = [0]
        dosages = None
        for record in islice(records, batch_length):
            # The property `gt_types` is slower, and counts 1/2 as heterozygous.
            record_alleles = record.format(_CALL_TAG, "Integer")
            if record_alleles is not None:
                alleles.extend(record_alleles)
            if record_alleles is None or prefers_dosages:
                values = record.format(DOSAGE_FIELD, float)
                if values is not None:
                    if dosages is None:
                        dosages = np.full((batch_length, sample_count), np.nan, np.float32)
                    dosages[len(allele_bounds) - 1] = _sum_dosages(values)
            allele_bounds.append(len(alleles))
            alt = ",".join(record.ALT) or UNKNOWN_ALLELE
            labels += record.ID or "", record.CHROM, record.POS, record.REF, alt
        if not labels:
            return
        variants = create_variant_batch(labels)
        max_ploidies = np.diff(allele_bounds) // (sample_count * _ALLELE_DTYPE.itemsize)
        calls = np.empty((len(max_ploidies), sample_count), np.int8)
        is_haploid = np.zeros(calls.shape, bool)
        allele_values = np.frombuffer(alleles, _ALLELE_DTYPE)
        vcf.decode_calls(allele_values, max_ploidies, count_alleles(variants), calls, is_haploid)
        dosages = None if dosages is None else dosages[: len(calls)]
        format_location = partial(_format_location, path, start)
        yield variants, encode_records(calls, is_haploid, dosages, header, format_location)


def _sum_dosages(values: np.ndarray) -> np.ndarray:
    """Return the sum of each sample's DS `values`, or NaN if the first one is missing."""
    if values.shape[1] == 1:
        return values[:, 0]
    # NaN also pads a sample that has fewer values than the others.
    return values[:, 0] + np.nansum(values[:, 1:], axis=1)


def _format_location(path: Path, batch_start: int, index: int) -> str:
    return f"{path}, record {batch_start + index + 1}"
