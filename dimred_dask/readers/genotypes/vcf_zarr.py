"""The reader for VCF Zarr stores, as written by bio2zarr."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ...blocks import PackedGenotypeBlock
from ...errors import InputError
from ...kernels import packed
from ...storage.fingerprints import Fingerprinter
from ...storage.labels import STRING_DTYPE, CategoryColumn, as_text
from ...storage.stored_array import translate_read_errors
from ...storage.zarr_arrays import ZarrArray
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from .chromosome_names import count_declared_autosomes
from .source import GenotypeFile, GenotypeSource
from .variant_labels import build_variant_labels
from .variants import (
    IID,
    VariantBatch,
    create_sample_labels,
    parse_autosome_count,
)

_GENOTYPE_KEY = "call_genotype"
_REQUIRED_KEYS = (
    _GENOTYPE_KEY,
    "sample_id",
    "contig_id",
    "variant_contig",
    "variant_position",
    "variant_allele",
)
_HEADER_ATTRIBUTE = "vcf_meta_information"
_ALLELES_PER_BATCH = 1 << 18
_TILE_BYTES_PER_CALL = 3  # Two allele indices and one code.
_CHUNK_COPIES = 2  # A chunk is held both encoded and decoded.


def is_vcf_zarr(group: Any) -> bool:
    """Return whether the Zarr `group` has the structure of VCF Zarr."""
    return "variant_position" in group or _GENOTYPE_KEY in group


def open_vcf_zarr(name: str, group: Any, options: OpenOptions) -> LabeledMatrix:
    """Open the hard calls of the VCF Zarr `group`. All ALT alleles are merged."""
    options.check_no_layer(name)
    with translate_read_errors(name):
        missing_keys = [key for key in _REQUIRED_KEYS if key not in group]
        if missing_keys:
            raise InputError(
                f"{name} is VCF Zarr without {', '.join(missing_keys)}, so it has no calls."
            )
        calls = ZarrArray(f"{name}/{_GENOTYPE_KEY}", group[_GENOTYPE_KEY])
        if len(calls.shape) != 3 or calls.shape[2] > 2 or calls.dtype.kind != "i":
            raise InputError(
                f"{calls.name} holds {calls.dtype} of shape {calls.shape}. Only haploid and "
                "diploid calls can be read."
            )
        arrays = _open_label_arrays(name, group, calls.shape)
        samples = create_sample_labels({IID: arrays["sample_id"][:]})
        batches = _read_variant_batches(name, arrays)
        variants = build_variant_labels(batches, _find_autosome_count(name, group, arrays))
        genotypes = _VcfZarrFile(calls, arrays["variant_allele"].shape[1])
        data = LabeledMatrix.from_source(GenotypeSource(name, [genotypes]), variants, samples)
        nodes = (group[key] for key in (*_REQUIRED_KEYS, "variant_id") if key in group)
        return data.with_fingerprinter(Fingerprinter.from_nodes(*nodes))


def _open_label_arrays(name: str, group: Any, call_shape: tuple[int, ...]) -> dict[str, ZarrArray]:
    """Open the label arrays, and check their declared shapes before any is loaded."""
    keys = [key for key in (*_REQUIRED_KEYS, "variant_id") if key != _GENOTYPE_KEY and key in group]
    arrays = {key: ZarrArray(f"{name}/{key}", group[key]) for key in keys}
    for key, array in arrays.items():
        dimension_count = 2 if key == "variant_allele" else 1
        length = call_shape[1 if key == "sample_id" else 0]
        if len(array.shape) != dimension_count or (key != "contig_id" and array.shape[0] != length):
            raise InputError(
                f"{array.name} has shape {array.shape}, which does not match {_GENOTYPE_KEY} of "
                f"shape {call_shape}. The store is corrupt: convert it again."
            )
        if key == "variant_allele" and not 0 < array.shape[1] <= _ALLELES_PER_BATCH:
            raise InputError(
                f"{array.name} declares {array.shape[1]:,} alleles for each variant, and the limit "
                f"is {_ALLELES_PER_BATCH:,}."
            )
    # Zarr omits a chunk that holds only the fill value, but no chunk of these arrays can, so an
    # absent one is an error.
    for key in "sample_id", "contig_id", "variant_allele":
        absent_count = arrays[key].count_unwritten_chunks()
        if absent_count:
            raise InputError(
                f"{arrays[key].name} of shape {arrays[key].shape} lacks {absent_count:,} of its "
                "chunks. The store is incomplete: copy or convert it again."
            )
    return arrays


def _read_variant_batches(name: str, arrays: dict[str, ZarrArray]) -> Iterator[VariantBatch]:
    contigs = as_text(arrays["contig_id"][:])
    variant_count, allele_count = arrays["variant_allele"].shape
    batch_length = _ALLELES_PER_BATCH // allele_count
    for start in range(0, variant_count, batch_length):
        rows = slice(start, min(start + batch_length, variant_count))
        alleles = as_text(arrays["variant_allele"][rows])
        alt = alleles[:, 1].copy() if allele_count > 1 else np.full(len(alleles), "", STRING_DTYPE)
        for extra_alt in alleles.T[2:]:
            is_present = extra_alt != ""
            alt[is_present] += "," + extra_alt[is_present]
        alt[alt == ""] = "."
        contig_indices = arrays["variant_contig"][rows]
        is_invalid = (contig_indices < 0) | (contig_indices >= len(contigs))
        if is_invalid.any():
            raise InputError(
                f"{name}: variant {start + is_invalid.argmax()} (counting from 0) has contig index "
                f"{contig_indices[is_invalid][0]}, but contig_id has {len(contigs):,} entries."
            )
        identifiers: np.ndarray = np.full(len(alleles), ".", STRING_DTYPE)
        if "variant_id" in arrays:
            identifiers = as_text(arrays["variant_id"][rows])
        chromosome = CategoryColumn(contig_indices, contigs)
        position = arrays["variant_position"][rows]
        yield VariantBatch(identifiers, chromosome, position, alleles[:, 0], alt)


def _find_autosome_count(name: str, group: Any, arrays: dict[str, ZarrArray]) -> int | None:
    """Return the count that the header declares, by ##chrSet or else by its ##contig lines."""
    for key, value in group.attrs.get(_HEADER_ATTRIBUTE, ()):
        if key == "chrSet":
            return parse_autosome_count(name, value)
    return count_declared_autosomes(as_text(arrays["contig_id"][:]).tolist())


class _VcfZarrFile(GenotypeFile):
    """The array call_genotype, of shape (variants, samples, ploidy), packed tile by tile."""

    def __init__(self, array: ZarrArray, allele_count: int) -> None:
        self._array = array
        self._allele_count = allele_count
        self.shape = array.shape[0], array.shape[1]
        self.chunk_rows, chunk_columns, _ = array.chunks
        # A tile is a whole number of chunks, and of packed bytes with four calls each.
        tile_columns = chunk_columns if chunk_columns % 4 == 0 else 4 * chunk_columns
        self._tile_columns = min(tile_columns, self.shape[1])

    def count_unwritten_chunks(self) -> int:
        return self._array.count_unwritten_chunks()

    def get_buffer_bytes(self, row_count: int) -> int:
        tile_calls = min(row_count, self.chunk_rows) * self._tile_columns
        return _TILE_BYTES_PER_CALL * tile_calls + _CHUNK_COPIES * self._array.chunk_bytes

    def read_slabs(self, bounds: np.ndarray) -> Iterator[PackedGenotypeBlock]:
        variant_count, sample_count, ploidy = self._array.shape
        tile_calls = min(self.chunk_rows, variant_count) * self._tile_columns
        allele_buffer = np.empty(tile_calls * ploidy, self._array.dtype)
        code_buffer = np.empty(tile_calls, np.uint8)
        with self._array.open_reader() as read:
            for start, stop in pairwise(bounds.tolist()):
                slab = packed.allocate_packed(stop - start, sample_count)
                for row in range(start, stop, self.chunk_rows):
                    row_count = min(self.chunk_rows, stop - row)
                    for column in range(0, sample_count, self._tile_columns):
                        column_count = min(self._tile_columns, sample_count - column)
                        region = (
                            slice(row, row + row_count),
                            slice(column, column + column_count),
                            slice(0, ploidy),
                        )
                        shape = row_count, column_count
                        codes = code_buffer[: row_count * column_count].reshape(shape)
                        output = allele_buffer[: codes.size * ploidy].reshape(*shape, ploidy)
                        alleles = read(region, output)
                        self._check_allele_indices(alleles, row, column)
                        packed.encode_allele_pairs(np.ascontiguousarray(alleles), codes)
                        packed.pack_codes(codes, slab[row - start :], column // 4)
                yield PackedGenotypeBlock(slab, sample_count)

    def _check_allele_indices(
        self, indices: np.ndarray, variant_start: int, sample_start: int
    ) -> None:
        """Raise `InputError` for an index out of range, which would be counted as an ALT allele."""
        if indices.max() < self._allele_count:
            return
        variant_index, sample_index, _ = np.unravel_index(indices.argmax(), indices.shape)
        raise InputError(
            f"{self._array.name}: variant {variant_start + variant_index}, sample "
            f"{sample_start + sample_index} (counting from 0) has allele index {indices.max()}, "
            f"but no variant has more than {self._allele_count} alleles. VCF Zarr stores a "
            "missing allele as -1."
        )
