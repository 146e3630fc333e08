"""The intersection of the features of several files, computed one file at a time."""

from dataclasses import dataclass

import numpy as np
from numcodecs import Zstd

from ..errors import InputError
from ..storage.labels import Labels, as_text, hash_names
from .feature_alignment import (
    MIN_OVERLAP_FRACTION,
    compute_mask_indices,
    is_identity_mapping,
    mark_matched_features,
    match_features,
)
from .labeled_matrix import LabeledMatrix
from .stacked_source import Alignment
from .tenx import GENE_IDS, get_gene_ids

_COMPRESSOR = Zstd(level=1)


@dataclass(frozen=True)
class CompressedIndices:
    """A `Column` of indices, delta-encoded because two gene lists agree in long runs."""

    encoded: bytes

    @classmethod
    def encode(cls, indices: np.ndarray) -> CompressedIndices:
        return cls(bytes(_COMPRESSOR.encode(np.diff(indices, prepend=0).astype(np.int32))))

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.frombuffer(_COMPRESSOR.decode(self.encoded), np.int32).cumsum()[rows]


@dataclass(frozen=True)
class _FileMatch:
    """The result of matching one file to the reference."""

    name: str
    feature_count: int
    matched_count: int
    # Each feature's index in the reference, or None for the identity mapping.
    indices: CompressedIndices | None
    unmatched_example: str | None = None


class FeatureIntersection:
    """Accumulates the features that all added matrices have.

    Each matrix is matched to a reference, the first with named features, and its labels are not
    retained. Absent features are not filled in, because a zero would be read as a measurement.
    """

    def __init__(self) -> None:
        self._reference: LabeledMatrix | None = None
        self._reference_features = Labels(0)
        self._unnamed_inputs: list[LabeledMatrix] = []  # Those added before the reference.
        self._matches: list[_FileMatch] = []
        self._is_shared = np.ones(0, bool)
        # The hashes of the names that the reference lacks.
        self._unmatched_hashes = np.empty(0, np.int64)

    def add_matrix(self, data: LabeledMatrix) -> None:
        """Intersect the features with those of `data`."""
        if self._reference is None:
            if data.features.identifiers is None:
                self._unnamed_inputs.append(data)
                return
            self._set_reference(data)
        self._matches.append(self._match_matrix(data))

    def finalize(self) -> tuple[Labels, list[Alignment | None], list[str]]:
        """Return the shared features, the alignment of each added matrix, and warning messages."""
        if self._reference is None:
            self._set_reference(self._unnamed_inputs[0])
        if all(match.indices is None for match in self._matches):
            return self._reference_features, [None] * len(self._matches), []
        dropped_keys = _read_keys(self._reference_features)[~self._is_shared]
        self._check_overlap(dropped_keys)
        return (
            self._reference_features.load_subset(self._is_shared),
            self._create_alignments(),
            self._describe_dropped_features(dropped_keys),
        )

    def _set_reference(self, data: LabeledMatrix) -> None:
        self._reference = data
        self._reference_features = data.features.load()
        self._is_shared = np.ones(data.shape[1], bool)
        self._matches += map(self._match_matrix, self._unnamed_inputs)

    def _match_matrix(self, data: LabeledMatrix) -> _FileMatch:
        assert self._reference is not None
        reference_features = self._reference_features
        feature_count = data.shape[1]
        identity_match = _FileMatch(data.name, feature_count, feature_count, None)
        if _have_equal_keys(reference_features, data.features):
            return identity_match
        indices = match_features(reference_features, data, self._reference.name)
        if is_identity_mapping(indices, reference_features.size):
            return identity_match
        self._is_shared &= mark_matched_features(indices, reference_features.size)
        unmatched_keys = _read_keys(data.features)[indices < 0]
        self._unmatched_hashes = np.union1d(self._unmatched_hashes, hash_names(unmatched_keys))
        return _FileMatch(
            data.name,
            feature_count,
            feature_count - len(unmatched_keys),
            CompressedIndices.encode(indices),
            min(unmatched_keys.tolist(), default=None),
        )

    def _create_alignments(self) -> list[Alignment | None]:
        shared_indices = compute_mask_indices(self._is_shared)
        fill = np.zeros(np.count_nonzero(self._is_shared))
        alignments = {}
        for indices in {match.indices for match in self._matches}:
            targets = shared_indices[:-1] if indices is None else shared_indices[indices[:]]
            alignments[indices] = Alignment(CompressedIndices.encode(targets), fill)
        return [alignments[match.indices] for match in self._matches]

    def _check_overlap(self, dropped_keys: np.ndarray) -> None:
        assert self._reference is not None
        shared_count = np.count_nonzero(self._is_shared)
        for match in self._matches:
            if shared_count >= MIN_OVERLAP_FRACTION * match.feature_count:
                continue
            matched_count = match.matched_count
            other_name = self._reference.name
            if match.indices is None:
                worst_match = min(self._matches, key=lambda other: other.matched_count)
                matched_count = worst_match.matched_count
                other_name = worst_match.name
            example = match.unmatched_example
            if example is None:
                example = dropped_keys[0]
            raise InputError(
                f"{match.name} has {match.feature_count:,} features, such as {example}, and only "
                f"{matched_count:,} of them are in {other_name}; {shared_count:,} are in every "
                "file. That is too little overlap. Pass files with the same kind of identifiers."
            )

    def _describe_dropped_features(self, dropped_keys: np.ndarray) -> list[str]:
        dropped_count = len(np.union1d(self._unmatched_hashes, hash_names(dropped_keys)))
        if dropped_count == 0:
            return []
        examples = [match.unmatched_example for match in self._matches]
        example = min(name for name in [*dropped_keys.tolist(), *examples] if name is not None)
        note = (
            f"{dropped_count:,} features, such as {example}, are not in every file, and are "
            f"excluded; {np.count_nonzero(self._is_shared):,} are kept."
        )
        return [note]


def _have_equal_keys(left: Labels, right: Labels) -> bool:
    """Return whether the names and gene identifiers are equal, which is faster than matching."""
    if left.size != right.size or not np.array_equal(left.coordinate[:], right.coordinate[:]):
        return False
    if GENE_IDS not in left.annotations or GENE_IDS not in right.annotations:
        return True
    return np.array_equal(left.annotations[GENE_IDS][:], right.annotations[GENE_IDS][:])


def _read_keys(features: Labels) -> np.ndarray:
    """Return the gene identifiers of `features`, or otherwise their unique names."""
    ids = get_gene_ids(features)
    return as_text(features.make_unique().coordinate[:] if ids is None else ids)
