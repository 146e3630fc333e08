"""The conversion of the GT and DS fields of VCF and BCF records to a genotype matrix."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...blocks import ROWS, DosageBlock, GenotypeBlock, PackedGenotypeBlock
from ...errors import InputError, NoLayersError
from ...kernels import vcf
from ...storage.labels import CategoryColumn
from ...storage.stored_array import translate_read_errors
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from .encoded_calls import store_variant_batches
from .variants import UNKNOWN_ALLELE, VariantBatch
from .vcf_header import VcfHeader

CALL_FIELD = "GT"
DOSAGE_FIELD = "DS"
_DOSAGE_TOLERANCE = 0.02  # The rounded dosages of several alleles can add up to more than 2.
_CALL_ERRORS = {
    vcf.MALFORMED: "is not a call such as 0/1, 1|0 or ./.",
    vcf.POLYPLOID: "has more than two alleles. Only haploid and diploid calls can be read.",
    vcf.UNKNOWN_ALLELE: "refers to an allele that the column ALT does not list.",
}
# From the SAM specification: how a bgzip block starts, and the empty block that ends a file.
_BGZF_SUBFIELD = slice(12, 14)
_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")

RecordBatch = tuple[VariantBatch, GenotypeBlock]


def should_prefer_dosages(path: Path, header: VcfHeader, options: OpenOptions) -> bool:
    """Return whether `options.layer` selects DS for the records that also have GT."""
    if options.layer in (None, "X", CALL_FIELD):
        return False
    if options.layer == DOSAGE_FIELD and _declares_dosages(header):
        return True
    raise NoLayersError(
        f"{path} has no layer '{options.layer}'. The layers of a VCF or BCF file are "
        f"{CALL_FIELD}, and {DOSAGE_FIELD} if its header declares that field. Omit --layer "
        "(layer=)."
    )


def _declares_dosages(header: VcfHeader) -> bool:
    return f"FORMAT/{DOSAGE_FIELD}" in header.fields


def count_alleles(variants: VariantBatch) -> np.ndarray:
    """Return the number of alleles of each variant, including REF."""
    assert isinstance(variants.alt, CategoryColumn)
    alts = variants.alt.categories.tolist()
    counts = [1 if alt == UNKNOWN_ALLELE else 2 + alt.count(",") for alt in alts]
    return np.array(counts, np.int64)[variants.alt.codes[:]]


def encode_records(
    calls: np.ndarray,
    is_haploid: np.ndarray,
    dosages: np.ndarray | None,
    header: VcfHeader,
    format_location: Callable[[int], str],
) -> GenotypeBlock:
    """Validate and encode the output of the kernels, which has a row for each record.

    A call is used where `dosages` is NaN. `format_location` describes the record at an index.
    """

    def create_error(record: int, sample: int, field: str, cause: str) -> InputError:
        name = header.samples.coordinate[sample : sample + 1][0]
        return InputError(f"{format_location(record)}: the {field} field of sample {name} {cause}")

    if calls.min(initial=0) < vcf.MISSING:
        record, sample = divmod(int((calls < vcf.MISSING).argmax()), calls.shape[1])
        raise create_error(record, sample, CALL_FIELD, _CALL_ERRORS[calls[record, sample]])
    if dosages is None:
        return PackedGenotypeBlock.from_allele_counts(calls, ROWS)
    np.multiply(dosages, 2, out=dosages, where=is_haploid)
    is_invalid = (dosages < -_DOSAGE_TOLERANCE) | (dosages > 2 + _DOSAGE_TOLERANCE)
    if is_invalid.any():
        record, sample = divmod(int(is_invalid.argmax()), calls.shape[1])
        ploidy = 1 if is_haploid[record, sample] else 2
        raise create_error(record, sample, DOSAGE_FIELD, f"is not a number from 0 to {ploidy}.")
    np.clip(dosages, 0, 2, out=dosages)
    np.copyto(dosages, calls, where=np.isnan(dosages))
    return DosageBlock.from_allele_counts(dosages, ROWS)


def store_records(
    path: Path, header: VcfHeader, batches: Iterable[RecordBatch], options: OpenOptions
) -> LabeledMatrix:
    """Write the calls of all `batches` to scratch, and return the matrix."""
    data = store_variant_batches(
        path, _require_calls(path, batches), header.samples, options.scratch, header.autosome_count
    )
    if options.layer == DOSAGE_FIELD:
        return replace(data, layer=DOSAGE_FIELD)
    has_unread_dosages = _declares_dosages(header) and data.source.encoding is not DosageBlock
    return replace(data, other_layers=(DOSAGE_FIELD,) if has_unread_dosages else ())


def _require_calls(path: Path, batches: Iterable[RecordBatch]) -> Iterator[RecordBatch]:
    """Yield `batches`, and raise `InputError` at the end if they have records but no call."""
    has_records = has_calls = False
    for variants, block in batches:
        has_records = has_records or block.shape[0] > 0
        has_calls = has_calls or bool(block.compute_row_sums()[0].any())
        yield variants, block
    if has_records and not has_calls:
        raise InputError(
            f"{path} has no value in the fields {CALL_FIELD} and {DOSAGE_FIELD}, from which "
            "genotypes are read. To derive them from the field GP, run: plink2 --vcf FILE "
            "dosage=GP --make-pgen"
        )


def check_end_marker(path: Path) -> None:
    """Raise `InputError` for a bgzip file without its final block.

    An interrupted writer leaves whole blocks, which decompress without an error.
    """
    with translate_read_errors(path), path.open("rb") as file:
        start = file.read(len(_BGZF_END))
        if start[:4] != _BGZF_END[:4] or start[_BGZF_SUBFIELD] != _BGZF_END[_BGZF_SUBFIELD]:
            return
        file.seek(-len(start), os.SEEK_END)
        if file.read() == _BGZF_END:
            return
    raise InputError(
        f"{path} lacks the end-of-file marker of bgzip, so it is probably truncated. If it is "
        "complete, decompress it with: gzip -dc FILE > OUTPUT"
    )
