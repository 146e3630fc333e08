"""The reader for PLINK's text filesets: a .ped file with a line for each sample, and a .map."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...blocks import COLUMNS, GenotypeBlock, PackedGenotypeBlock
from ...errors import InputError
from ...kernels import plink_text
from ...storage.fingerprints import Fingerprinter
from ...storage.labels import Labels
from ..field_decoding import decode_fields
from ..labeled_matrix import LabeledMatrix
from ..options import OpenOptions
from .encoded_calls import CallWriter, store_blocks
from .plink_tables import FAM_COLUMNS, concatenate_columns, decode_columns, find_map_file
from .source import GenotypeSource
from .text_blocks import TextBlock, open_text
from .variant_tables import MAP_COLUMNS, read_variants
from .variants import ALT, REF, UNKNOWN_ALLELE, create_sample_labels, factorize_text


def open_ped(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Parse a .ped file into scratch. As in PLINK, the less frequent allele is ALT."""
    options.check_no_layer(path)
    map_path = find_map_file(path)
    variants = read_variants(map_path, MAP_COLUMNS)
    writer = CallWriter(str(path), options.scratch, variants.size)
    sample_batches = []
    with open_text(path) as reader:
        reader.skip_comments()
        if not reader.line:
            raise InputError(f"The PLINK file {path} lists no samples.")
        is_compound = len(reader.line.split()) == len(FAM_COLUMNS) + variants.size
        parser = _AllelePairParser(map_path, variants, is_compound)
        for block in reader.read_blocks():
            bounds = block.split_fields(FAM_COLUMNS)
            sample_batches.append(decode_columns(block, bounds))
            writer.append(parser.parse_block(block, block.find_remaining_fields(bounds[-1])))
    samples = create_sample_labels(concatenate_columns(FAM_COLUMNS, sample_batches))
    blocks = _count_minor_alleles(writer.to_file().read_transposed(), parser.alleles)
    source = GenotypeSource(
        str(path), [store_blocks(str(path), blocks, samples.size, options.scratch)]
    )
    alleles = dict(zip((REF, ALT), map(factorize_text, parser.alleles.T.tolist()), strict=True))
    variants = replace(variants, annotations={**variants.annotations, **alleles})
    data = LabeledMatrix.from_source(source, variants, samples)
    return data.with_fingerprinter(Fingerprinter.from_locations(path, map_path))


def _count_minor_alleles(
    blocks: Iterator[GenotypeBlock], alleles: np.ndarray
) -> Iterator[GenotypeBlock]:
    """Yield `blocks` with the less frequent allele counted, and swap `alleles` to match."""
    start = 0
    for block in blocks:
        call_counts, allele_counts = block.compute_row_sums()[:2]
        is_major = allele_counts > call_counts
        rows = start + np.flatnonzero(is_major)
        alleles[rows] = alleles[rows, ::-1]
        start += block.shape[0]
        yield block.swap_alleles(is_major)


class _AllelePairParser:
    """Parses consecutive blocks of a .ped file, and collects the two `alleles` of each variant."""

    def __init__(self, map_path: Path, variants: Labels, is_compound: bool) -> None:
        self._map_path = map_path
        self._variants = variants
        self._is_compound = is_compound
        self._allele_keys = np.zeros((variants.size, 2), np.uint64)
        self.alleles = np.full((variants.size, 2), UNKNOWN_ALLELE, object)

    def parse_block(self, block: TextBlock, bounds: np.ndarray) -> GenotypeBlock:
        """Return the counts of each variant's second allele in the fields at `bounds`."""
        variant_count = self._variants.size
        short_line = block.find_short_line(variant_count)
        if short_line is not None:
            raise self._create_field_count_error(block, short_line)
        counts = np.empty((bounds.shape[1], variant_count), np.int8)
        new_alleles = np.zeros((2, variant_count, 2), np.int64)
        status, line_index, variant_index = plink_text.parse_allele_pairs(
            block.text, bounds, self._is_compound, self._allele_keys, new_alleles, counts
        )
        if status == plink_text.WRONG_FIELD_COUNT:
            raise self._create_field_count_error(block, line_index)
        is_new = new_alleles[1] > 0
        self.alleles[is_new] = decode_fields(block.text, new_alleles[:, is_new])
        if status != plink_text.VALID:
            name = self._variants.coordinate[variant_index : variant_index + 1][0]
            cause = f"a third allele besides {' and '.join(self.alleles[variant_index])}"
            if status == plink_text.HALF_CALL:
                cause = "a call in which only one allele is missing"
            raise InputError(
                f"{block.format_location(line_index)}: variant {name} has {cause}. A PLINK .ped "
                "file has two alleles for each variant, and 0 0 for a missing call. If it has "
                "another code for a missing allele, convert it with: plink --file PREFIX "
                "--missing-genotype CODE --make-bed --out NAME"
            )
        return PackedGenotypeBlock.from_allele_counts(counts, COLUMNS)

    def _create_field_count_error(self, block: TextBlock, line_index: int) -> InputError:
        return InputError(
            f"{block.format_location(line_index)} has {len(block.get_line(line_index).split()):,} "
            f"fields. A PLINK .ped file has {len(FAM_COLUMNS)} ({' '.join(FAM_COLUMNS)}), and then "
            f"two alleles for each of the {self._variants.size:,} variants in "
            f"{self._map_path.name}."
        )
