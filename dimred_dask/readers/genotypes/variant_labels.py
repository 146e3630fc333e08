"""Assembly of the labels of all variants from the batches that a reader parses."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from ...storage.compressed_text import CompressedText
from ...storage.encoded_columns import read_encoded_text
from ...storage.encoded_text import EncodedText
from ...storage.labels import Column, Labels
from .identifiers import IdentifierColumn, find_missing_identifiers
from .variants import (
    ALT,
    CHROMOSOME,
    POSITION,
    REF,
    CategoryBuilder,
    VariantBatch,
    factorize_text,
    with_autosome_count,
)

_FIELD_COUNT = len(fields(VariantBatch))


def create_variant_batch(values: list[Any]) -> VariantBatch:
    """Return the batch whose labels are in the flat list `values`.

    The list has the identifier, chromosome, position, REF and ALT of each variant in turn. It is
    faster to build and to split than a list of tuples.
    """
    identifiers, chromosomes, positions, refs, alts = (
        values[start::_FIELD_COUNT] for start in range(_FIELD_COUNT)
    )
    return VariantBatch(
        IdentifierColumn(EncodedText.from_strings(np.fromiter(identifiers, object))),
        factorize_text(chromosomes),
        np.fromiter(positions, np.int64),
        factorize_text(refs),
        factorize_text(alts),
    )


def build_variant_labels(
    batches: Iterable[VariantBatch], autosome_count: int | None = None
) -> Labels:
    """Consume `batches` one at a time, into labels of about 15 bytes for each variant."""
    chromosomes = CategoryBuilder()
    refs = CategoryBuilder()
    alts = CategoryBuilder()
    positions = [np.empty(0, np.int64)]

    def generate_identifiers() -> Iterator[EncodedText]:
        for batch in batches:
            chromosomes.append(batch.chromosome)
            positions.append(batch.position)
            refs.append(batch.ref)
            alts.append(batch.alt)
            yield _fill_missing_identifiers(batch)

    identifiers = CompressedText.from_identifiers(generate_identifiers())
    annotations: dict[str, Column] = {
        CHROMOSOME: chromosomes.build(),
        POSITION: np.concatenate(positions, dtype=np.int64),
        REF: refs.build(),
        ALT: alts.build(),
    }
    labels = Labels(len(identifiers), identifiers, annotations)
    return labels if autosome_count is None else with_autosome_count(labels, autosome_count)


def _fill_missing_identifiers(variants: VariantBatch) -> EncodedText:
    """Return the identifiers, with chromosome:position:ref:alt for each missing one."""
    identifiers = read_encoded_text(variants.identifiers, slice(None))
    is_missing = find_missing_identifiers(identifiers)
    if not is_missing.any():
        return identifiers
    loci = read_encoded_text(variants.create_locus_column(), slice(None))
    indices = np.arange(len(identifiers)) + len(identifiers) * is_missing
    return EncodedText.concatenate([identifiers, loci])[indices]
