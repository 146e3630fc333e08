"""Scratch copies of genotypes in the encoding of the blocks, for formats that must be parsed."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...blocks import COLUMNS, DosageBlock, GenotypeBlock, PackedGenotypeBlock
from ...errors import InputError
from ...storage.labels import Labels
from ...storage.spooled_arrays import SpooledArray
from ...storage.stored_array import StoredArray
from ..labeled_matrix import LabeledMatrix
from .source import GenotypeFile, GenotypeSource
from .variant_labels import build_variant_labels
from .variants import VariantBatch

_CONVERTED_CALL_COUNT = 1 << 20  # The number of hard calls that are converted to dosages at once.
_TRANSPOSED_BYTES = 1 << 23  # The size of a block that is transposed.


class EncodedFile(GenotypeFile):
    """A stored array whose rows are the rows of blocks of type `encoding`."""

    is_directly_readable = True

    def __init__(
        self, array: StoredArray, encoding: type[GenotypeBlock], column_count: int
    ) -> None:
        self._array = array
        self.encoding = encoding
        self.shape = array.shape[0], column_count

    def get_buffer_bytes(self, row_count: int) -> int:
        # The rows are copied from a memory map, whose pages count toward the resident set size.
        return row_count * self._array.shape[1] * self._array.dtype.itemsize

    def read_slabs(self, bounds: np.ndarray) -> Iterator[GenotypeBlock]:
        buffer = np.empty((np.diff(bounds).max(), self._array.shape[1]), self._array.dtype)
        with self._array.open_reader() as read:
            for start, stop in pairwise(bounds.tolist()):
                region = slice(start, stop), slice(0, buffer.shape[1])
                yield self.encoding(read(region, buffer[: stop - start]), self.shape[1])

    def read_transposed(self) -> Iterator[GenotypeBlock]:
        """Yield blocks that have a row for each variant, if the file has one for each sample."""
        sample_count, variant_count = self.shape
        itemsize = self._array.dtype.itemsize
        calls_per_item = round(itemsize / self.encoding.bytes_per_call)
        block_length = calls_per_item * max(1, _TRANSPOSED_BYTES // (sample_count * itemsize))
        with self._array.open_reader() as read:
            for start in range(0, variant_count, block_length):
                length = min(block_length, variant_count - start)
                items = slice(start // calls_per_item, math.ceil((start + length) / calls_per_item))
                buffer = np.empty((sample_count, items.stop - items.start), self._array.dtype)
                encoded = read((slice(0, sample_count), items), buffer)
                yield self.encoding(encoded, length, COLUMNS).transpose()


class CallWriter:
    """Appends blocks of `column_count` columns to a scratch file, or to memory if they are few.

    The copy holds hard calls until the first block of dosages, and dosages from then on.
    """

    def __init__(self, name: str, scratch: Path | None, column_count: int) -> None:
        self._name = name
        self._scratch = scratch
        self._column_count = column_count
        self._encoding: type[GenotypeBlock] = PackedGenotypeBlock
        self._array = SpooledArray(name, scratch, np.uint8)

    def append(self, block: GenotypeBlock) -> None:
        """Append the rows of `block`."""
        if isinstance(block, DosageBlock) and self._encoding is not DosageBlock:
            self._convert_to_dosages()
        self._array.append(self._encoding.from_block(block).encoded)

    def to_file(self) -> EncodedFile:
        """Return the rows that were appended."""
        return EncodedFile(self._array.to_stored_array(), self._encoding, self._column_count)

    def _convert_to_dosages(self) -> None:
        hard_calls = self.to_file()
        self._encoding = DosageBlock
        self._array = SpooledArray(self._name, self._scratch, np.uint16)
        row_count = hard_calls.shape[0]
        if row_count:
            starts = np.arange(0, row_count, max(1, _CONVERTED_CALL_COUNT // self._column_count))
            for block in hard_calls.read_slabs(np.append(starts, row_count)):
                self.append(block)


def store_blocks(
    name: str, blocks: Iterable[GenotypeBlock], column_count: int, scratch: Path | None
) -> EncodedFile:
    """Write the rows of `blocks` to a file in `scratch`."""
    writer = CallWriter(name, scratch, column_count)
    for block in blocks:
        writer.append(block)
    return writer.to_file()


def store_variant_batches(
    path: Path,
    batches: Iterable[tuple[VariantBatch, GenotypeBlock]],
    samples: Labels,
    scratch: Path | None,
    autosome_count: int | None = None,
) -> LabeledMatrix:
    """Return the matrix of the labels and calls in `batches`, which were parsed from `path`."""
    writer = CallWriter(str(path), scratch, samples.size)

    def write_calls() -> Iterator[VariantBatch]:
        for variants, block in batches:
            writer.append(block)
            yield variants

    variants = build_variant_labels(write_calls(), autosome_count)
    if variants.size == 0:
        raise InputError(f"{path} contains no variants.")
    source = GenotypeSource(str(path), [writer.to_file()])
    return LabeledMatrix.from_source(source, variants, samples)
