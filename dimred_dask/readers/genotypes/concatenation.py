"""Concatenation of genotype files of the same samples, such as one file per chromosome."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import cast

import numpy as np

from ...blocks import ROWS
from ...errors import InputError
from ...storage.encoded_columns import read_encoded_text
from ...storage.fingerprints import Fingerprinter
from ...storage.labels import CategoryColumn, Labels, hash_names, iter_batch_slices
from ..labeled_matrix import LabeledMatrix, format_combined_name
from .encoded_calls import store_blocks
from .identifiers import IdentifierColumn
from .source import GenotypeFile, GenotypeSource
from .variant_labels import build_variant_labels
from .variants import (
    ALT,
    CHROMOSOME,
    POSITION,
    REF,
    VariantBatch,
    get_autosome_count,
    has_loci,
    read_categorical,
)

_SLAB_CALL_COUNT = 1 << 22  # The number of calls that are read at once from a sample-major store.


def concatenate_variants(
    inputs: Sequence[LabeledMatrix], scratch: Path | None = None
) -> LabeledMatrix:
    """Concatenate `inputs`, which must have the same samples and disjoint variants.

    A store that has a row for each sample is transposed into `scratch`.
    """
    inputs = share_sample_labels(inputs)
    first = inputs[0]
    _check_disjoint_variants(inputs)
    files = [
        _ensure_variant_major(data.name, file, scratch)
        for data in inputs
        for file in cast(GenotypeSource, data.source).files
    ]
    batches = chain.from_iterable(_split_variants(data.features) for data in inputs)
    variants = build_variant_labels(batches, _find_autosome_count(inputs))
    return LabeledMatrix(
        GenotypeSource(format_combined_name(inputs), files),
        first.samples,
        variants,
        layer=first.layer,
        notes=tuple(note for data in inputs for note in data.notes),
        fingerprinter=Fingerprinter.combine(data.fingerprinter for data in inputs),
    )


def share_sample_labels(inputs: Iterable[LabeledMatrix]) -> list[LabeledMatrix]:
    """Check that `inputs` are genotype files of the same samples, and keep one copy of the labels.

    For a biobank, the sample labels of all chromosomes would take several hundred megabytes.
    """
    members: list[LabeledMatrix] = []
    for data in inputs:
        first = members[0] if members else data
        if not _is_genotype_file(data):
            raise InputError(
                f"{data.name} is not a genotype file, so it cannot be concatenated with genotypes."
            )
        if data.samples is not first.samples:
            _check_same_samples(first, data)
        members.append(replace(data, samples=first.samples))
    return members


def group_by_cohort(
    inputs: Sequence[LabeledMatrix], scratch: Path | None = None
) -> list[LabeledMatrix]:
    """Concatenate each run of `inputs` that holds disjoint variants of the same samples."""
    groups: list[list[LabeledMatrix]] = []
    for data in inputs:
        if groups and all(_can_concatenate(earlier, data) for earlier in groups[-1]):
            groups[-1].append(data)
        else:
            groups.append([data])
    return [
        group[0] if len(group) == 1 else concatenate_variants(group, scratch) for group in groups
    ]


def _split_variants(variants: Labels) -> Iterator[VariantBatch]:
    """Yield all `variants` in batches, without converting their text to strings."""
    columns = [read_categorical(variants, name) for name in (CHROMOSOME, REF, ALT)]
    for rows in iter_batch_slices(0, variants.size):
        identifiers = IdentifierColumn(read_encoded_text(variants.coordinate, rows))
        chromosome, ref, alt = (
            CategoryColumn(column.read_codes(rows), column.categories) for column in columns
        )
        yield VariantBatch(identifiers, chromosome, variants.annotations[POSITION][rows], ref, alt)


def _is_genotype_file(data: LabeledMatrix) -> bool:
    return isinstance(data.source, GenotypeSource) and has_loci(data.features)


def _ensure_variant_major(name: str, file: GenotypeFile, scratch: Path | None) -> GenotypeFile:
    """Return `file`, or its transposed copy if it has a row for each sample."""
    if file.variant_axis == ROWS:
        return file
    sample_count, variant_count = file.shape
    slab_rows = max(_SLAB_CALL_COUNT // (variant_count * file.chunk_rows), 1) * file.chunk_rows
    bounds = np.append(np.arange(0, sample_count, slab_rows), sample_count)
    rows = store_blocks(name, file.read_slabs(bounds), variant_count, scratch)
    return store_blocks(name, rows.read_transposed(), sample_count, scratch)


def _find_autosome_count(inputs: Sequence[LabeledMatrix]) -> int | None:
    """Return the number of autosomes that any of `inputs` declares."""
    names_by_count = {get_autosome_count(data.features): data.name for data in inputs}
    names_by_count.pop(None, None)
    if len(names_by_count) > 1:
        declarations = ", ".join(f"{count} in {name}" for count, name in names_by_count.items())
        raise InputError(
            f"The files declare different numbers of autosomes: {declarations}. Pass files with "
            "the same ##chrSet header line."
        )
    return next(iter(names_by_count), None)


def _can_concatenate(left: LabeledMatrix, right: LabeledMatrix) -> bool:
    if not (_is_genotype_file(left) and _is_genotype_file(right)):
        return False
    if not np.array_equal(left.samples.coordinate[:], right.samples.coordinate[:]):
        return False
    return not np.isin(_hash_variants(right), _hash_variants(left)).any()


def _hash_variants(data: LabeledMatrix) -> np.ndarray:
    """Return a hash of the identifier, chromosome and position of each variant."""
    variants = data.features
    chromosomes = read_categorical(variants, CHROMOSOME)
    hashes = hash_names(chromosomes.categories)[chromosomes.codes[:]]
    hashes += variants.annotations[POSITION][:]
    for rows in iter_batch_slices(0, variants.size):
        hashes[rows] ^= read_encoded_text(variants.coordinate, rows).compute_hashes()
    return hashes


def _check_disjoint_variants(inputs: Sequence[LabeledMatrix]) -> None:
    sorted_hashes = (np.sort(_hash_variants(data)) for data in inputs)
    # `np.unique` uses a hash table, which is several times slower.
    file_hashes = [hashes[np.append(True, hashes[1:] != hashes[:-1])] for hashes in sorted_hashes]
    all_hashes = np.concatenate(file_hashes)
    all_hashes.sort()
    duplicates = all_hashes[1:][all_hashes[1:] == all_hashes[:-1]]
    if len(duplicates):
        names = [
            data.name
            for data, hashes in zip(inputs, file_hashes, strict=True)
            if duplicates[0] in hashes
        ]
        raise InputError(
            f"{names[0]} and {names[1]} share variants, and {len(duplicates):,} in all would count "
            "twice. Pass each file once, with each variant in only one file."
        )


def _check_same_samples(first: LabeledMatrix, data: LabeledMatrix) -> None:
    expected = first.samples.coordinate[:]
    actual = data.samples.coordinate[:]
    if len(actual) != len(expected):
        cause = f"has {len(actual):,} samples, but {first.name} has {len(expected):,}"
    else:
        mismatches = np.flatnonzero(actual != expected)
        if len(mismatches) == 0:
            return
        index = mismatches[0]
        cause = f"has {actual[index]} as sample {index + 1}, but {first.name} has {expected[index]}"
    raise InputError(
        f"{data.name} {cause}. Several genotype files must hold the same samples in the same "
        "order. To add other samples, use a stream."
    )
