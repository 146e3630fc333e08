"""Matching of the features of a matrix to those of a reference."""

import re
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from ..errors import InputError
from ..storage.labels import STRING_DTYPE, Column, Labels, as_text, find_sorted, hash_names
from .labeled_matrix import LabeledMatrix
from .tenx import GENE_IDS, get_gene_ids

# Matrices that share a smaller fraction of their features probably use different identifiers.
MIN_OVERLAP_FRACTION = 0.5
# Other columns of names are tried if the preferred ones match less of the shorter feature list.
_MIN_PREFERRED_FRACTION = 0.8
# The titles of annotations that hold gene identifiers or symbols.
_ALIAS_TITLE = re.compile(
    r"(gene|feature|ensembl|ensembl.gene|external.gene|hgnc|mgi)[ _.]?(id|symbol|name)s?"
    r"|symbols?|genes?|ensembl|accession",
    re.IGNORECASE,
)
# Other names keep a numeric suffix, because symbols such as AL627309.1 and AL627309.2 differ in it.
_VERSIONED_ID = re.compile(r"^(ENS[A-Z]*\d{6,}|[NX][MRP]_\d+)\.\d+")


def create_reference_labels(
    size: int, names: Column | None, aliases: np.ndarray | None = None
) -> Labels:
    """Return reference labels for `match_features` from feature `names` and their `aliases`."""
    return Labels(size, names, {} if aliases is None else {GENE_IDS: aliases})


def read_feature_aliases(features: Labels) -> np.ndarray | None:
    """Return a second name for each of `features`, such as the identifier of a gene symbol."""
    ids = get_gene_ids(features)
    columns = _find_alias_columns(features)
    for column in columns if ids is None else [ids, *columns]:
        aliases = as_text(column[:])
        if not np.array_equal(aliases, as_text(features.coordinate[:])):
            return aliases
    return ids


def _find_alias_columns(features: Labels) -> list[Column]:
    """Return the annotations that name genes. A numeric one is excluded: it may number the rows."""
    return [
        column
        for title, column in features.annotations.items()
        if _ALIAS_TITLE.fullmatch(title) and column[:0].dtype.kind not in "biuf"
    ]


def match_features(reference: Labels, data: LabeledMatrix, reference_name: str) -> np.ndarray:
    """Return the index in `reference` of each feature of `data`, or -1 if it has none.

    Features are matched by gene identifier if both sides have them, otherwise by name, and
    otherwise by position. If that matches few features, any other pair of names, identifiers and
    symbols is used that matches more. `reference_name` is used in messages.
    """
    features = data.features
    reference_keys: Column | None = get_gene_ids(reference)
    keys: Column | None = None if reference_keys is None else get_gene_ids(features)
    min_fraction = _MIN_PREFERRED_FRACTION
    if keys is None:
        reference_keys, keys = reference.identifiers, features.identifiers
        # Symbols repeat and change between annotations, so identifiers may match the other genes.
        if _find_alias_columns(reference) and _find_alias_columns(features):
            min_fraction = 1
    if reference_keys is not None and keys is not None:
        indices = _match_columns(reference, reference_keys, features, keys)
        if _count_matches(indices) >= min_fraction * min(len(reference), len(features)):
            return indices
        alternatives = (
            _match_columns(reference, reference_column, features, column)
            for reference_column in _list_name_columns(reference)
            for column in _list_name_columns(features)
        )
        return max(chain([indices], alternatives), key=_count_matches)
    if data.shape[1] != reference.size:
        raise InputError(
            f"{data.name} has {data.shape[1]} features, but {reference_name} is expecting "
            f"{reference.size} features as input. Without names on both sides, features are "
            "matched by position."
        )
    return np.arange(reference.size)


def _list_name_columns(features: Labels) -> list[Column]:
    names = [] if features.identifiers is None else [features.identifiers]
    return names + _find_alias_columns(features)


def _count_matches(indices: np.ndarray) -> int:
    return int(np.count_nonzero(indices >= 0))


def _match_columns(
    reference: Labels, reference_column: Column, features: Labels, column: Column
) -> np.ndarray:
    """Match two columns of names, without their version suffixes if that matches more of them."""
    indices = _match_names(
        replace(reference, identifiers=reference_column), replace(features, identifiers=column)
    )
    if _count_matches(indices) == min(len(reference), len(features)):
        return indices
    if not (_has_versions(reference, reference_column) or _has_versions(features, column)):
        return indices
    unversioned_indices = _match_names(
        replace(reference, identifiers=_UnversionedColumn(reference_column)),
        replace(features, identifiers=_UnversionedColumn(column)),
    )
    return max(indices, unversioned_indices, key=_count_matches)


def _has_versions(labels: Labels, column: Column) -> bool:
    batches = (as_text(names).tolist() for names in labels.iter_batches(column))
    return any(map(_VERSIONED_ID.match, chain.from_iterable(batches)))


@dataclass(frozen=True)
class _UnversionedColumn:
    """`names`, without the version suffixes of Ensembl and RefSeq identifiers."""

    names: Column

    def __getitem__(self, rows: slice) -> np.ndarray:
        names = as_text(self.names[rows]).tolist()
        return np.array([_VERSIONED_ID.sub(r"\1", name) for name in names], STRING_DTYPE)


def _find_hashes(reference_hashes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return the index in the distinct `reference_hashes` of each of `hashes`, or -1."""
    order = np.argsort(reference_hashes)
    return np.append(order, -1)[find_sorted(reference_hashes[order], hashes)]


def _match_names(reference: Labels, features: Labels) -> np.ndarray:
    """Return the index in `reference` of the name of each of `features`, or -1.

    The occurrences of a repeated name differ only in their order. They are matched only if both
    sides have equally many, and all matched features are in the same order.
    """
    reference = reference.make_unique()
    reference_hashes = reference.compute_hashes(reference.coordinate)
    indices = _find_hashes(
        reference_hashes, features.compute_hashes(features.make_unique().coordinate)
    )
    hashes = features.compute_hashes(features.coordinate)
    sorted_hashes = np.sort(hashes)
    ambiguous_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    if (np.diff(indices[indices >= 0]) > 0).all():
        ambiguous_hashes = np.intersect1d(ambiguous_hashes, hashes[indices < 0])
    is_absent = ~mark_matched_features(indices, len(reference))
    stems = _find_repeated_stems(reference, reference_hashes, is_absent)
    indices[np.isin(hashes, np.append(ambiguous_hashes, hash_names(stems)))] = -1
    return indices


def _find_repeated_stems(
    reference: Labels, reference_hashes: np.ndarray, is_absent: np.ndarray
) -> np.ndarray:
    """Return the repeated names of `reference` of which a later occurrence `is_absent`.

    A model stores names that were made unique, so a repeat of NAME appears only as NAME-1.
    """
    mask = is_absent
    if reference.mask is not None:
        mask = reference.mask.copy()
        mask[reference.mask] = is_absent
    stem_batches = []
    for names in reference.with_mask(mask).iter_batches(reference.coordinate):
        stems, _, suffixes = np.strings.rpartition(names, np.array("-", STRING_DTYPE))
        stem_batches.append(stems[np.strings.isdecimal(suffixes)])
    stems = np.concatenate(stem_batches)
    return stems[np.isin(hash_names(stems + "-1"), reference_hashes)]


def is_identity_mapping(indices: np.ndarray, reference_size: int) -> bool:
    """Return whether `indices`, a result of `match_features`, is the identity mapping."""
    return np.array_equal(indices, np.arange(reference_size))


def mark_matched_features(indices: np.ndarray, reference_size: int) -> np.ndarray:
    """Return a mask of the reference features that occur in `indices`."""
    return np.isin(np.arange(reference_size), indices)


def compute_mask_indices(mask: np.ndarray) -> np.ndarray:
    """Return the index of each entry among those selected by `mask`, or -1 if not selected.

    A final -1 is appended, so that looking up the index -1 in the result gives -1.
    """
    return np.append(np.where(mask, mask.cumsum() - 1, -1), -1)
