"""The reader for PLINK 2 filesets: .pgen, .pvar and .psam. It decodes calls with pgenlib."""

import math
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ...blocks import ROWS, DosageBlock, GenotypeBlock, PackedGenotypeBlock
from ...errors import InputError, import_optional
from ...storage.fingerprints import Fingerprinter
from ...storage.labels import Labels
from ...storage.stored_array import translate_read_errors
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from .plink_tables import find_tables, read_samples
from .source import GenotypeFile, GenotypeSource
from .variant_tables import read_variants
from .variants import ALT, read_categorical

_BATCH_CALLS = 1 << 20  # The number of calls that are decoded at once.
_BUFFER_BYTES_PER_CALL = 16  # The decoded batch, and the temporaries of encoding it.
_REF_ALLELE_INDEX = 0

# From the specification of the .pgen format.
_FIXED_HEADER_BYTES = 12
_VARIANT_BLOCK_LENGTH = 1 << 16  # The header describes the variants in blocks of this length.
_BLOCK_OFFSET_BYTES = 8
_FIXED_WIDTH_HARD_CALL_MODE = 0x02
_VARIABLE_WIDTH_MODE = 0x10
_EXTERNAL_INDEX_MODE = 0x20  # The record types are in another file.
_DOSAGE_BITS = 0x60  # The bits of a variant's record type that indicate dosages.


def open_pgen(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Open a .pgen file, and check that it is consistent with its tables."""
    options.check_no_layer(path)
    pvar_path, psam_path = find_tables(path)
    import_optional("pgenlib", "genotypes", path)
    samples = read_samples(psam_path)
    variants = read_variants(pvar_path)
    shape = variants.size, samples.size
    allele_offsets = _compute_allele_offsets(variants)
    try:
        # pgenlib checks the shape, and reading the last variant detects a truncated file.
        with _open_reader(path.resolve(), shape, allele_offsets) as reader:
            reader.read_dosages(variants.size - 1, np.empty(samples.size, np.float32))
    except RuntimeError as error:
        raise InputError(
            f"{path} cannot be read as the {variants.size:,} variants in {pvar_path.name} and the "
            f"{samples.size:,} samples in {psam_path.name}: {str(error).strip()} One of the three "
            "files is truncated or from another fileset."
        ) from None
    with translate_read_errors(path):
        encoding = DosageBlock if _has_dosages(path, variants.size) else PackedGenotypeBlock
    pgen_file = _PgenFile(path.resolve(), shape, allele_offsets, encoding)
    data = LabeledMatrix.from_source(GenotypeSource(str(path), [pgen_file]), variants, samples)
    return data.with_fingerprinter(Fingerprinter.from_locations(path, pvar_path, psam_path))


def _open_reader(path: Path, shape: tuple[int, int], allele_offsets: np.ndarray | None) -> Any:
    import pgenlib

    variant_count, sample_count = shape
    return pgenlib.PgenReader(os.fsencode(path), sample_count, variant_count, None, allele_offsets)


def _compute_allele_offsets(variants: Labels) -> np.ndarray | None:
    """Return pgenlib's cumulative allele counts, or None if every variant has two alleles."""
    alt = read_categorical(variants, ALT)
    allele_counts = 2 + np.strings.count(alt.categories, ",")
    if allele_counts.max() == 2:
        return None
    offsets = np.zeros(variants.size + 1, np.uintp)
    np.cumsum(allele_counts.astype(np.uintp)[alt.codes[:]], out=offsets[1:])
    return offsets


def _has_dosages(path: Path, variant_count: int) -> bool:
    """Return whether the header indicates possible dosages. pgenlib does not expose this."""
    with path.open("rb") as file:
        header = file.read(_FIXED_HEADER_BYTES)
        storage_mode = header[2]
        if storage_mode < _VARIABLE_WIDTH_MODE:
            return storage_mode > _FIXED_WIDTH_HARD_CALL_MODE
        if storage_mode >= _EXTERNAL_INDEX_MODE:
            return True
        control_byte = header[11]
        width_code = control_byte & 0x0F
        if not 4 <= width_code < 8:  # Only 8-bit record types have dosage bits.
            return False
        record_length_bytes = width_code - 3
        allele_count_bytes = (control_byte >> 4) & 0b11
        has_reference_flags = control_byte >> 6 == 0b11
        block_count = math.ceil(variant_count / _VARIANT_BLOCK_LENGTH)
        file.seek(_BLOCK_OFFSET_BYTES * block_count, os.SEEK_CUR)
        for start in range(0, variant_count, _VARIANT_BLOCK_LENGTH):
            length = min(_VARIANT_BLOCK_LENGTH, variant_count - start)
            record_types = np.frombuffer(file.read(length), np.uint8)
            if (record_types & _DOSAGE_BITS).any():
                return True
            flag_bytes = math.ceil(length / 8) if has_reference_flags else 0
            file.seek(length * (record_length_bytes + allele_count_bytes) + flag_bytes, os.SEEK_CUR)
    return False


class _PgenFile(GenotypeFile):
    def __init__(
        self,
        path: Path,
        shape: tuple[int, int],
        allele_offsets: np.ndarray | None,
        encoding: type[GenotypeBlock],
    ) -> None:
        self._path = path
        self._allele_offsets = allele_offsets
        self.shape = shape
        self.encoding = encoding

    def get_buffer_bytes(self, row_count: int) -> int:
        return _BUFFER_BYTES_PER_CALL * max(_BATCH_CALLS, self.shape[1])

    def read_slabs(self, bounds: np.ndarray) -> Iterator[GenotypeBlock]:
        has_hard_calls = self.encoding is PackedGenotypeBlock
        batch_rows = max(1, _BATCH_CALLS // self.shape[1])
        buffer = np.empty((batch_rows, self.shape[1]), np.int8 if has_hard_calls else np.float32)
        with (
            translate_read_errors(self._path),
            _open_reader(self._path, self.shape, self._allele_offsets) as reader,
        ):
            read = reader.read_range if has_hard_calls else reader.read_dosages_range
            for start, stop in pairwise(bounds.tolist()):
                blocks = []
                for batch_start in range(start, stop, batch_rows):
                    batch_stop = min(batch_start + batch_rows, stop)
                    ref_counts = buffer[: batch_stop - batch_start]
                    read(batch_start, batch_stop, ref_counts, _REF_ALLELE_INDEX)
                    blocks.append(self.encoding.from_allele_counts(ref_counts, ROWS))
                # Counting REF and then swapping the alleles merges all ALT alleles into one.
                yield self.encoding.concatenate(blocks, ROWS).swap_alleles(
                    np.ones(stop - start, bool)
                )
