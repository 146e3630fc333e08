"""Matching of new variants to a model's variants, with allele swaps and strand flips."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..readers.genotypes.variants import (
    ALT,
    CHROMOSOME,
    MISSING_ALLELES,
    POSITION,
    REF,
    has_loci,
    read_categorical,
)
from ..storage.labels import Labels, hash_names
from .loci import Loci

_COMPLEMENTS = str.maketrans("ACGT", "TGCA")
_SITE_COLUMNS = CHROMOSOME, POSITION, REF, ALT
# What a candidate pair of variants has in common, in descending order of reliability.
_BOTH, _LOCUS, _NAME = range(3)
_REPORT_KEYS = "matched", "by_position", "swapped", "flipped", "other_alleles", "ambiguous"
_SEARCH_SIDES: tuple[Literal["left", "right"], ...] = "left", "right"
_MAX_VARIANTS_PER_KEY = 16
# The fraction of sites that may appear flipped only because they have a different allele.
_MAX_CHANCE_FLIP_FRACTION = 1e-3


@dataclass(frozen=True)
class FeatureMatch:
    """The correspondence between new variants and fitted variants."""

    feature_indices: np.ndarray  # For each new variant, the index of the fitted variant, or −1.
    is_swapped: np.ndarray  # For each new variant, whether it counts the other allele.
    counts: dict[str, int]  # The number of variants with each outcome, for the report.

    def __str__(self) -> str:
        return (
            "{matched:,} variants match, {by_position:,} of them by position; {swapped:,} had "
            "their alleles swapped and {flipped:,} their strand flipped. Excluded are "
            "{other_alleles:,} with other alleles, and {ambiguous:,} A/T or C/G sites whose strand "
            "is unknown".format(**self.counts)
        )


def has_alleles(labels: Labels) -> bool:
    """Return whether `labels` have loci and both allele columns."""
    return has_loci(labels) and {REF, ALT} <= set(labels.annotations)


def match_variants(fitted: Labels, new: Labels) -> FeatureMatch:
    """Match variants by identifier or by locus, provided that their alleles agree.

    At an A/T or C/G site, a strand flip is indistinguishable from an allele swap. Such sites are
    assumed to be on the same strand if almost no other site is flipped, and are otherwise
    excluded.
    """
    if _are_identical(fitted, new):
        identity_counts = dict.fromkeys(_REPORT_KEYS, 0) | {"matched": len(new)}
        return FeatureMatch(np.arange(len(new)), np.zeros(len(new), bool), identity_counts)
    fitted_indices, new_indices, match_types = _find_candidate_pairs(fitted, new)
    allele_codes = dict.fromkeys(MISSING_ALLELES, -1)
    fitted_alleles = [
        _encode_alleles(fitted, column_name, allele_codes, False)[fitted_indices]
        for column_name in (REF, ALT)
    ]
    ref, alt, flipped_ref, flipped_alt = (
        _encode_alleles(new, column_name, allele_codes, flip)[new_indices]
        for flip in (False, True)
        for column_name in (REF, ALT)
    )
    # The orientations, in order of preference: identical, swapped, flipped, and both.
    agrees = np.array(
        [
            _compare_alleles(fitted_alleles, new_alleles)
            for new_alleles in (
                (ref, alt),
                (alt, ref),
                (flipped_ref, flipped_alt),
                (flipped_alt, flipped_ref),
            )
        ]
    )
    del fitted_alleles, ref, alt, flipped_ref, flipped_alt
    orientation = agrees.argmax(0)
    candidates = _drop_unreliable_pairs(np.flatnonzero(agrees.any(0)), match_types)
    ordered = candidates[np.lexsort((orientation[candidates], match_types[candidates]))]
    selected = _select_one_to_one(ordered, fitted_indices, new_indices)
    by_position = match_types == _LOCUS
    flipped_count = np.count_nonzero(orientation[selected] >= 2)
    has_mixed_strands = flipped_count > _MAX_CHANCE_FLIP_FRACTION * len(selected)
    ambiguous = agrees[:2, selected].any(0) & agrees[2:, selected].any(0) & has_mixed_strands
    selected = selected[~ambiguous]
    feature_indices = np.full(len(new), -1)
    feature_indices[new_indices[selected]] = fitted_indices[selected]
    swapped = np.zeros(len(new), bool)
    swapped[new_indices[selected]] = orientation[selected] % 2
    counts = {
        "matched": len(selected),
        "by_position": by_position[selected].sum(),
        "swapped": swapped.sum(),
        "flipped": (orientation[selected] >= 2).sum(),
        "other_alleles": len(np.setdiff1d(fitted_indices, fitted_indices[candidates])),
        "ambiguous": ambiguous.sum(),
    }
    return FeatureMatch(
        feature_indices, swapped, {name: int(count) for name, count in counts.items()}
    )


def _are_identical(fitted: Labels, new: Labels) -> bool:
    columns = (
        [labels.coordinate, *map(labels.annotations.__getitem__, _SITE_COLUMNS)]
        for labels in (fitted, new)
    )
    return len(fitted) == len(new) and all(
        np.array_equal(fitted.compute_hashes(left), new.compute_hashes(right))
        for left, right in zip(*columns, strict=True)
    )


def _find_candidate_pairs(fitted: Labels, new: Labels) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the index pairs that share an identifier or a locus, and their match type."""
    name_keys = []
    locus_keys = []
    for labels, other_labels in (fitted, new), (new, fitted):
        name_keys.append(labels.compute_hashes(labels.coordinate))
        loci = Loci.from_labels(labels).harmonize_names(Loci.from_labels(other_labels))
        has_locus = (loci.position > 0) & (loci.names != "0")[loci.chromosome]
        locus_keys.append(
            np.where(has_locus, hash_names(loci.names)[loci.chromosome] + loci.position, 0)
        )
    name_pairs = _join_keys(*name_keys)
    locus_pairs = _join_keys(*locus_keys)
    locus_pairs = locus_pairs[:, name_keys[0][locus_pairs[0]] != name_keys[1][locus_pairs[1]]]
    fitted_keys = locus_keys[0][name_pairs[0]]
    new_keys = locus_keys[1][name_pairs[1]]
    match_types = np.where(
        (fitted_keys == new_keys) | (fitted_keys == 0) | (new_keys == 0), _BOTH, _NAME
    ).astype(np.int8)
    fitted_indices, new_indices = np.concatenate([name_pairs, locus_pairs], axis=1)
    return (
        fitted_indices,
        new_indices,
        np.append(match_types, np.full(locus_pairs.shape[1], _LOCUS, np.int8)),
    )


def _join_keys(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the index pairs of equal keys, as two rows.

    The key 0 is ignored, as is a key with more than `_MAX_VARIANTS_PER_KEY` occurrences in `left`.
    """
    order = np.argsort(left, kind="stable")
    first, last = (np.searchsorted(left[order], right, side) for side in _SEARCH_SIDES)
    counts = (last - first) * ((right != 0) & (last - first <= _MAX_VARIANTS_PER_KEY))
    offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts - first, counts)
    return np.array([order[offsets], np.repeat(np.arange(len(right)), counts)], np.int32)


def _drop_unreliable_pairs(pairs: np.ndarray, match_types: np.ndarray) -> np.ndarray:
    """Drop the `pairs` of an unreliable match type.

    If identifiers and loci mostly disagree, one of them matches only by chance: loci differ
    between genome builds, and identifiers differ if each file numbers its own variants.
    """
    both_count, locus_count, name_count = np.bincount(match_types[pairs], minlength=3)
    if both_count >= name_count:
        return pairs
    return pairs[match_types[pairs] != (_LOCUS if name_count > locus_count else _NAME)]


def _encode_alleles(
    labels: Labels, column_name: str, allele_codes: dict[str, int], flip: bool
) -> np.ndarray:
    """Return an integer code for each variant's allele, and add new alleles to `allele_codes`.

    The code is −1 for the "0" that PLINK 1 writes for an unobserved allele.
    """
    column = read_categorical(labels, column_name)
    alleles = (allele.upper() for allele in column.categories.tolist())
    if flip:
        # An indel starts with a padding base, so its complement is meaningless.
        alleles = (
            text.translate(_COMPLEMENTS) if max(map(len, text.split(","))) == 1 else f"not {text}"
            for text in alleles
        )
    category_codes = [allele_codes.setdefault(text, len(allele_codes)) for text in alleles]
    return np.array(category_codes)[column.codes[:]]


def _compare_alleles(fitted: list[np.ndarray], new: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return a mask of the pairs whose alleles agree.

    An unknown allele agrees with any allele, provided that the other allele is known and equal.
    """
    same = [(left == right) & (left >= 0) for left, right in zip(fitted, new, strict=True)]
    unknown = [(left < 0) | (right < 0) for left, right in zip(fitted, new, strict=True)]
    no_calls = (new[0] < 0) & (new[1] < 0)
    return same[0] & (same[1] | unknown[1]) | same[1] & unknown[0] | no_calls


def _select_one_to_one(
    pairs: np.ndarray, fitted_indices: np.ndarray, new_indices: np.ndarray
) -> np.ndarray:
    """Select `pairs` greedily, in order, so that each variant occurs at most once."""
    selections = [pairs[:0]]
    while len(pairs):
        is_first = np.ones(len(pairs), bool)
        for indices in fitted_indices[pairs], new_indices[pairs]:
            is_first &= np.isin(np.arange(len(indices)), np.unique(indices, return_index=True)[1])
        selected = pairs[is_first]
        selections.append(selected)
        pairs = pairs[
            ~np.isin(fitted_indices[pairs], fitted_indices[selected])
            & ~np.isin(new_indices[pairs], new_indices[selected])
        ]
    return np.concatenate(selections)
