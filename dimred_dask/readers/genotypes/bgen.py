"""The reader for BGEN 1.1 to 1.3. It decodes genotype probabilities with the package bgen."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...blocks import DosageBlock
from ...errors import InputError, import_optional
from ...kernels import dosages
from ...storage.fingerprints import Fingerprinter
from ...storage.stored_array import translate_read_errors
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from .bgen_samples import NEGATIVE_ID, find_sample_file, read_sample_file
from .source import GenotypeFile, GenotypeSource
from .variant_labels import build_variant_labels, create_variant_batch
from .variants import IID, UNKNOWN_ALLELE, VariantBatch, create_sample_labels

BGEN_MAGIC = b"bgen"
BGEN_MAGIC_OFFSET = 16
_LABEL_BATCH_LENGTH = 1 << 15
_BATCH_CALLS = 1 << 16  # The number of calls that are converted to 16 bits at once.
_BUFFER_BYTES_PER_CALL = 64  # The batch, and the probabilities of a multiallelic variant.


def open_bgen(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Read the labels of a BGEN file. Its first allele is REF, as in UK Biobank."""
    options.check_no_layer(path)
    import_optional("bgen", "genotypes", f"The BGEN file {path}")
    with translate_read_errors(path), _open_reader(path.resolve()) as reader:
        header = reader.header
        if header.nvariants == 0 or header.nsamples == 0:
            raise InputError(f"The BGEN file {path} contains no genotypes.")
        names = reader.samples if header.has_sample_ids else None
        sample_path = find_sample_file(path, header.nsamples, header.has_sample_ids)
        if sample_path is None:
            samples = create_sample_labels({IID: np.array(names, object)})
        else:
            samples = read_sample_file(sample_path, path, header.nsamples, names)
        variants = build_variant_labels(_read_variant_batches(reader))
    bgen_file = _BgenFile(path.resolve(), (variants.size, samples.size))
    data = LabeledMatrix.from_source(GenotypeSource(str(path), [bgen_file]), variants, samples)
    if sample_path is None:
        return data
    details = {"Sample file": sample_path.name}
    if (is_negative := samples.annotations.get(NEGATIVE_ID)) is not None:
        details["Negative sample IDs"] = (
            f"{np.count_nonzero(is_negative[:]):,}, which mark withdrawn participants in UK "
            f"Biobank. Exclude them with --where {NEGATIVE_ID}=False"
        )
    data = replace(data, details=details)
    return data.with_fingerprinter(Fingerprinter.from_locations(path, sample_path))


def _open_reader(path: Path) -> Any:
    import bgen

    # The constructor calls `logging.debug`, which configures a root logger that has no handler.
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        return bgen.BgenReader(path, delay_parsing=True)
    finally:
        logging.root.removeHandler(handler)


def _read_variant_batches(reader: Iterator[Any]) -> Iterator[VariantBatch]:
    while True:
        labels: list[Any] = []
        for variant in islice(reader, _LABEL_BATCH_LENGTH):
            ref, *alts = variant.alleles
            rsid = variant.rsid
            identifier = variant.varid if rsid in ("", ".") else rsid
            labels += identifier, variant.chrom, variant.pos, ref, ",".join(alts) or UNKNOWN_ALLELE
        if not labels:
            return
        yield create_variant_batch(labels)


def _select_variants(indices: np.ndarray, reader: Iterator[Any]) -> Iterator[Any]:
    """Yield the variants at the ascending `indices`. Only the labels of the others are read."""
    for skipped_count in np.diff(indices, prepend=-1) - 1:
        yield next(islice(reader, skipped_count, None))


def _read_multiallelic_counts(variant: Any) -> np.ndarray:
    """Return each sample's expected number of alleles other than the first, or NaN."""
    allele_count = len(variant.alleles)
    ploidy = variant.ploidy
    if ploidy.max() > 2:
        raise ValueError("cannot compute dosage with ploidy > 2")
    probabilities = variant.probabilities
    # The first allele is in the first column of each haplotype. Among unphased genotypes, it is
    # twice in the first column, and once with allele k in column k(k + 1) / 2.
    if variant.is_phased:
        diploid_columns = np.array([0, allele_count])
    else:
        diploid_columns = np.cumsum([0, *range(allele_count)])
    diploid_counts = probabilities.take(diploid_columns, axis=1, mode="clip").sum(axis=1)
    return ploidy - np.where(ploidy == 2, diploid_counts, probabilities[:, 0])


class _BgenFile(GenotypeFile):
    encoding = DosageBlock
    # Without an index, the package reaches a variant by parsing the labels of all earlier ones.
    # With an index, it first loads all offsets.
    is_seekable = False
    can_skip_rows = True

    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        self._path = path
        self.shape = shape

    def get_buffer_bytes(self, row_count: int) -> int:
        return _BUFFER_BYTES_PER_CALL * max(_BATCH_CALLS, self.shape[1])

    def read_slabs(self, bounds: np.ndarray) -> Iterator[DosageBlock]:
        return self._decode_slabs(lambda reader: islice(reader, bounds[0], None), np.diff(bounds))

    def read_rows(self, row_indices: np.ndarray, block_rows: int) -> Iterator[DosageBlock]:
        lengths = np.minimum(np.arange(len(row_indices), 0, -block_rows), block_rows)
        return self._decode_slabs(partial(_select_variants, row_indices), lengths)

    def _decode_slabs(
        self, select_variants: Callable[[Any], Iterator[Any]], slab_lengths: np.ndarray
    ) -> Iterator[DosageBlock]:
        """Decode the variants of `select_variants(reader)` into slabs of `slab_lengths` rows."""
        sample_count = self.shape[1]
        batch_length = max(1, _BATCH_CALLS // sample_count)
        buffer = np.empty((slab_lengths.max(), sample_count), np.uint16)
        with translate_read_errors(self._path), _open_reader(self._path) as reader:
            variants = select_variants(reader)
            for slab_length in slab_lengths:
                slab = buffer[:slab_length]
                for offset in range(0, len(slab), batch_length):
                    self._decode_variants(variants, slab[offset : offset + batch_length])
                yield DosageBlock(slab, sample_count)

    def _decode_variants(self, variants: Iterator[Any], out: np.ndarray) -> None:
        """Write the dosages of the next `variants` to the rows of `out`."""
        # NumPy releases the GIL to copy a row, so the threads would switch at every variant.
        count_bytes = bytearray()
        ploidy_bytes = bytearray()
        for variant in islice(variants, len(out)):
            try:
                is_biallelic = len(variant.alleles) == 2
                row = variant.alt_dosage if is_biallelic else _read_multiallelic_counts(variant)
            except ValueError as error:
                raise InputError(
                    f"{self._path}: variant {variant.rsid} at {variant.chrom}:{variant.pos} is "
                    f"corrupt, or neither haploid nor diploid: {error}."
                ) from None
            count_bytes.extend(row)
            ploidy_bytes.extend(variant.ploidy)
        counts = np.frombuffer(count_bytes, np.float32).reshape(out.shape)
        ploidy = np.frombuffer(ploidy_bytes, np.uint8).reshape(out.shape)
        if ploidy.min() < 2:  # A haploid call counts twice, and one of ploidy 0 is missing.
            counts *= np.array([np.nan, 2, 1], np.float32)[ploidy]
        dosages.encode_dosages(counts.clip(0, 2, out=counts), out)
