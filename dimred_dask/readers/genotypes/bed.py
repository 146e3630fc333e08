"""The reader for PLINK 1 filesets: .bed, .bim and .fam."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...blocks import PackedGenotypeBlock
from ...errors import InputError
from ...kernels import packed
from ...storage.fingerprints import Fingerprinter
from ...storage.raw_arrays import RawArray
from ...storage.stored_array import translate_read_errors
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from .encoded_calls import EncodedFile, store_blocks
from .plink_tables import find_tables, read_samples
from .source import GenotypeFile, GenotypeSource
from .variant_tables import read_variants

PLINK_MAGIC = b"\x6c\x1b"
_SAMPLE_MAJOR_PREFIX = PLINK_MAGIC + b"\x00"
BED_MAGIC = PLINK_MAGIC + b"\x01"  # Identifies the usual, variant-major layout.
BED_PREFIXES = _SAMPLE_MAJOR_PREFIX, BED_MAGIC
_CALLS_PER_BYTE = 4
_READ_BYTES = 1 << 18  # Small enough that the copy into padded rows reads from the CPU cache.
# The numbers of variants that are sampled to distinguish calls from padding.
_MIN_SAMPLED_VARIANTS = 100
_MAX_SAMPLED_VARIANTS = 256
# Random padding has 25% missing codes, and real calls have far fewer.
_MAX_MISSING_RATE = 0.1
# A sample that is homozygous at every variant is implausible only in an outbred cohort.
_MIN_OUTBRED_HETEROZYGOSITY = 0.05


def open_bed(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Open a .bed file, and check that it is consistent with its tables.

    A file in the old sample-major layout is transposed into scratch.
    """
    options.check_no_layer(path)
    with translate_read_errors(path), path.open("rb") as file:
        prefix = file.read(len(BED_MAGIC))
    if prefix not in BED_PREFIXES:
        raise InputError(f"{path} does not start with the magic bytes of a PLINK .bed file.")
    bim_path, fam_path = find_tables(path)
    variants = read_variants(bim_path)
    samples = read_samples(fam_path)
    is_sample_major = prefix == _SAMPLE_MAJOR_PREFIX
    shape = variants.size, samples.size
    row_count, column_count = shape[::-1] if is_sample_major else shape
    row_bytes = math.ceil(column_count / _CALLS_PER_BYTE)
    actual_bytes = path.stat().st_size
    expected_bytes = len(BED_MAGIC) + row_count * row_bytes
    if actual_bytes != expected_bytes:
        raise InputError(
            f"{path} has {actual_bytes:,} bytes, but the {variants.size:,} variants in "
            f"{bim_path.name} and the {samples.size:,} samples in {fam_path.name} require "
            f"{expected_bytes:,}. One of the three files is truncated or from another fileset."
        )
    genotypes: GenotypeFile
    notes: tuple[str, ...] = ()
    if is_sample_major:
        array = RawArray(
            str(path), path, (row_count, row_bytes), np.dtype(np.uint8), len(BED_MAGIC)
        )
        blocks = EncodedFile(array, PackedGenotypeBlock, column_count).read_transposed()
        genotypes = store_blocks(str(path), blocks, samples.size, options.scratch)
    else:
        genotypes = _BedFile(path.resolve(), shape)
        notes = genotypes.check_sample_count(fam_path)
    data = LabeledMatrix.from_source(GenotypeSource(str(path), [genotypes]), variants, samples)
    fingerprinter = Fingerprinter.from_locations(path, bim_path, fam_path)
    return replace(data, notes=notes, fingerprinter=fingerprinter)


class _BedFile(GenotypeFile):
    is_directly_readable = True

    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        self._path = path
        self.shape = shape
        self.row_bytes = math.ceil(shape[1] / _CALLS_PER_BYTE)

    def check_sample_count(self, fam_path: Path) -> tuple[str, ...]:
        """Raise `InputError` if the padding of the rows holds calls, and return any warnings.

        A .fam file with up to three lines too few or too many can imply the correct file size.
        A last sample that looks like padding is only a warning, because it can be an inbred line.
        """
        codes = self._sample_trailing_codes()
        if len(codes) < _MIN_SAMPLED_VARIANTS:
            return ()
        padding_start = codes.shape[1] - (-self.shape[1] % _CALLS_PER_BYTE)
        calls = codes[:, :padding_start]
        padding = codes[:, padding_start:]
        # Padding is normally constant, and 0 in PLINK's files. Otherwise it is random.
        if (padding != padding[0]).any() and np.mean(padding == packed.MISSING) < _MAX_MISSING_RATE:
            raise InputError(
                f"{self._path} holds calls of more samples than the {self.shape[1]:,} in "
                f"{fam_path.name}. That file was modified, or is from another fileset."
            )
        is_outbred = np.mean(calls == packed.ONE) > _MIN_OUTBRED_HETEROZYGOSITY
        # A last sample that starts a byte cannot be padding, which only completes a byte.
        starts_a_byte = self.shape[1] % _CALLS_PER_BYTE == 1
        if starts_a_byte or not is_outbred or calls[:, -1].any():
            return ()
        return (
            f"The last sample of {self._path} has two copies of the first allele at all "
            f"{len(codes)} variants checked, which is also how padding is stored. Unless it is an "
            f"inbred line, the file has fewer samples than the {self.shape[1]:,} in "
            f"{fam_path.name}.",
        )

    def _sample_trailing_codes(self) -> np.ndarray:
        """Return the 2-bit codes in the last two bytes of evenly spaced variants."""
        variant_count = self.shape[0]
        rows = np.linspace(0, variant_count - 1, min(variant_count, _MAX_SAMPLED_VARIANTS))
        byte_count = min(self.row_bytes, 2)
        trailing_bytes = []
        with translate_read_errors(self._path), self._path.open("rb", buffering=0) as file:
            for row in rows.astype(int).tolist():
                file.seek(len(BED_MAGIC) + (row + 1) * self.row_bytes - byte_count)
                trailing_bytes.append(list(file.read(byte_count)))
        codes = (np.array(trailing_bytes)[:, :, None] >> np.arange(0, 8, 2)) & 0b11
        return codes.reshape(len(rows), -1)

    def read_slabs(self, bounds: np.ndarray) -> Iterator[PackedGenotypeBlock]:
        row_bytes = self.row_bytes
        sample_count = self.shape[1]
        last_byte_calls = sample_count % _CALLS_PER_BYTE
        slab_buffer = packed.allocate_packed(np.diff(bounds).max(), sample_count)
        read_buffer = np.empty((max(1, _READ_BYTES // row_bytes), row_bytes), np.uint8)
        with translate_read_errors(self._path):
            file = self._path.open("rb", buffering=0)
        with file:
            file.seek(len(BED_MAGIC) + int(bounds[0]) * row_bytes)
            for start, stop in pairwise(bounds):
                slab = slab_buffer[: stop - start]
                for offset in range(0, len(slab), len(read_buffer)):
                    rows = read_buffer[: len(slab) - offset]
                    if file.readinto(rows.data) != rows.size:
                        raise InputError(f"{self._path} was truncated while it was being read.")
                    slab[offset : offset + len(rows), :row_bytes] = rows
                if last_byte_calls:  # The kernels require all padding bits to be set.
                    slab[:, row_bytes - 1] |= (0xFF << (2 * last_byte_calls)) & 0xFF
                yield PackedGenotypeBlock(slab, sample_count)
