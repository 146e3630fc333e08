"""Duplicate detection and storage of the batches that are appended to a stream.

Rows are compared by 64-bit hashes of two kinds. A *value hash* depends only on the values of a row,
for any file format and feature order. A *sample hash* is the value hash XOR a hash of the
sample name, and exists only if the input has sample names.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from string import digits
from zlib import crc32

import numpy as np

from ..decomposition.model import Model
from ..errors import InputError
from ..genetics.ascertainment import ReferenceCallCounts
from ..jobs.row_storage import RowProfile, compute_row_profile, plan_storage, store_values
from ..kernels.hashing import compute_salts
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.inputs import create_matrix
from ..matrix.transforms import ReindexFeatures, SwapAlleles, find_kept_features
from ..notices import issue_warning
from ..readers.file_names import get_short_name
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.stacked_source import Alignment
from ..results.anndata_writer import AnnDataWriter
from ..storage.checksums import write_checksums
from ..storage.labels import Labels, as_text
from ..storage.stored_array import translate_read_errors
from ..storage.zarr_arrays import open_zarr
from .manifest import Batch, Manifest, digest_file_name
from .reader import ROWS_STORE, open_rows, read_alignment, write_alignment
from .transaction import remove_directory

# Little-endian uint64: one hash of all sample names, followed by the sorted sample hashes.
_HASH_FILE = "keys.bin"
_HASH_DTYPE = "<u8"
_SMALLEST_HASH_COUNT = 4  # The number of row hashes in `Batch.smallest_hashes`.
_MIN_IDENTIFYING_VALUE_COUNT = 30  # Different samples can agree on fewer values by chance.
# Nearly empty droplets of two sequencing runs can have the same barcode and the same counts.
_MAX_CHANCE_OVERLAP_FRACTION = 0.01
_BARCODE_PATTERN = re.compile(r"[ACGT]{8}")
# Scaling or background removal keeps the numbers of nonzeros per row nearly proportional. In two
# sequencing runs the numbers are independent, and 30 rows do not reach this correlation by chance.
_MIN_COPY_CORRELATION = 0.9
_MIN_COMPARED_ROW_COUNT = 30
_MAX_COMPARED_ROW_COUNT = 1 << 18
_ALLOW_REPEAT_OPTION = "--allow-repeat (allow_repeat=True)"


@dataclass(frozen=True)
class PendingBatch:
    """An input whose rows are validated and hashed, but not yet stored.

    Attributes
    ----------
    data
        The input.
    alignment
        The mapping of its features to those of the stream, or None if they are identical.
    matrix
        The input in sample-major order.
    row_profile
        The value hash of each row, and the CSR index pointer.
    sample_hashes
        The sample hash of each row, or None if the input has no sample names.
    """

    context: ExecutionContext
    data: LabeledMatrix
    alignment: Alignment | None
    matrix: TransformedMatrix
    row_profile: RowProfile
    sample_hashes: np.ndarray | None

    @classmethod
    def from_input(
        cls, data: LabeledMatrix, alignment: Alignment | None, context: ExecutionContext
    ) -> PendingBatch:
        """Validate and hash the rows of `data` in one pass."""
        matrix = plan_storage(context, data, profiles_rows=True).load_rows(context)
        swapped = alignment.is_swapped if alignment else None
        hashed_matrix = (
            matrix if swapped is None else context.append_transform(matrix, SwapAlleles(swapped))
        )
        feature_indices = alignment.new_indices[:] if alignment else matrix.feature_indices
        row_profile = compute_row_profile(context, hashed_matrix, feature_indices)
        sample_hashes = _compute_sample_hashes(data.samples, row_profile.keys)
        return cls(context, data, alignment, matrix, row_profile, sample_hashes)

    @cached_property
    def _value_digest(self) -> str:
        return _compute_digest(self.row_profile.keys)

    @cached_property
    def _sample_digest(self) -> str | None:
        return None if self.sample_hashes is None else _compute_digest(self.sample_hashes)

    @property
    def _has_identifying_values(self) -> bool:
        return self.data.shape[1] >= _MIN_IDENTIFYING_VALUE_COUNT

    @property
    def _identifying_hashes(self) -> np.ndarray:
        """Row hashes that identify samples. Unnamed rows with few values can collide by chance."""
        if self.sample_hashes is not None:
            return self.sample_hashes
        if self._has_identifying_values:
            return self.row_profile.keys
        return self.row_profile.keys[:0]

    @cached_property
    def _hash_file_entries(self) -> np.ndarray:
        """The contents of `_HASH_FILE`. Rows that are zero or too short identify no sample."""
        if self.sample_hashes is None:
            return np.zeros(1, _HASH_DTYPE)
        value_hashes = self.row_profile.keys
        names_hash = (self.sample_hashes ^ value_hashes).sum(keepdims=True)
        is_identifying = (value_hashes != 0) & self._has_identifying_values
        sorted_hashes = np.sort(self.sample_hashes[is_identifying])
        return np.append(names_hash, sorted_hashes).astype(_HASH_DTYPE)

    def find_duplicate(self, manifest: Manifest) -> Batch | None:
        """Return the stored batch with the same samples, or None.

        Equal values under different sample names are different samples, and cause a warning.
        """
        equal_batches = [
            batch for batch in manifest.batches if batch.value_digest == self._value_digest
        ]
        for batch in equal_batches:
            is_unnamed = None in (batch.sample_digest, self._sample_digest)
            if is_unnamed and self._can_be_equal_by_chance():
                raise InputError(
                    f"{self.data.name} has the values of batch {batch.name}, but too few values, "
                    "and no sample names, to distinguish a repeated append from different samples. "
                    f"To append it, pass {_ALLOW_REPEAT_OPTION}."
                )
            if is_unnamed or batch.sample_digest == self._sample_digest:
                return batch
        if equal_batches:
            issue_warning(
                f"{self.data.name} has the values of batch {equal_batches[0].name} under other "
                "sample names, so it is treated as new samples."
            )
        return None

    def _can_be_equal_by_chance(self) -> bool:
        distinct_row_count = len(np.unique(self.row_profile.keys))
        return distinct_row_count * self.data.shape[1] < _MIN_IDENTIFYING_VALUE_COUNT

    def check_no_overlap(self, manifest: Manifest) -> None:
        """Raise `InputError` if some of the samples are in a batch of `manifest`."""
        self._check_contains_no_batch(manifest)
        if self.sample_hashes is None:
            return
        names_hash = self._hash_file_entries[0]
        sample_hashes = self._hash_file_entries[1:]
        for batch in manifest.batches:
            hash_file = manifest.get_batch_directory(batch.number) / _HASH_FILE
            with translate_read_errors(hash_file):
                stored_entries = np.frombuffer(hash_file.read_bytes(), _HASH_DTYPE)
            has_same_names = stored_entries[0] == names_hash
            stored_hashes = stored_entries[1:]
            if has_same_names:
                remedy = (
                    "To replace that batch, roll it back first. If these are different samples, "
                    f"pass {_ALLOW_REPEAT_OPTION}."
                )
            else:
                remedy = f"Append only the new rows, or pass {_ALLOW_REPEAT_OPTION}."

            shared_count = _count_shared_hashes(sample_hashes, stored_hashes)
            smaller_count = min(len(sample_hashes), len(stored_hashes))
            if shared_count > _MAX_CHANCE_OVERLAP_FRACTION * smaller_count:
                raise InputError(
                    f"{self.data.name} has {shared_count:,} sample(s) of batch {batch.name}, with "
                    f"the same names and values, which would be counted twice. {remedy}"
                )
            if has_same_names and (
                has_identifying_names(self.data.samples)
                or self._has_correlated_row_nnz(manifest, batch)
            ):
                raise InputError(
                    f"{self.data.name} has exactly the sample names of batch {batch.name}, with "
                    "different values. If it is a corrected copy, its samples would be counted "
                    f"twice. {remedy}"
                )

    def _check_contains_no_batch(self, manifest: Manifest) -> None:
        """Reject a superset of a stored batch, such as a file that has grown since its append."""
        smaller_batches = [
            batch
            for batch in manifest.batches
            if batch.smallest_hashes and batch.sample_count < self.data.shape[0]
        ]
        hashes = [int(digits, 16) for batch in smaller_batches for digits in batch.smallest_hashes]
        is_present = np.isin(np.array(hashes, np.uint64), self._identifying_hashes)
        is_contained = is_present.reshape(-1, _SMALLEST_HASH_COUNT).all(axis=1)
        if is_contained.any():
            batch = smaller_batches[is_contained.argmax()]
            raise InputError(
                f"{self.data.name} contains the rows of batch {batch.name}, which would be counted "
                "twice. Append only the new rows, or roll that batch back first. If these are "
                f"different samples, pass {_ALLOW_REPEAT_OPTION}."
            )

    def _has_correlated_row_nnz(self, manifest: Manifest, batch: Batch) -> bool:
        """Return whether the numbers of nonzeros per row correlate with those of sparse `batch`."""
        indptr = self.row_profile.indptr
        if indptr is None or batch.sample_count < _MIN_COMPARED_ROW_COUNT:
            return False
        store_path = manifest.get_batch_directory(batch.number) / ROWS_STORE
        with translate_read_errors(store_path):
            stored_matrix = open_zarr(store_path)["X"]
            if hasattr(stored_matrix, "shape"):  # A dense matrix is an array, a sparse one a group.
                return False
            stored_indptr = stored_matrix["indptr"][: _MAX_COMPARED_ROW_COUNT + 1]
        row_nnz = np.diff([stored_indptr, indptr[: len(stored_indptr)]])
        if not np.ptp(row_nnz, axis=1).all():  # The correlation with a constant is undefined.
            return False
        return bool(np.corrcoef(row_nnz)[0, 1] > _MIN_COPY_CORRELATION)

    def write_batch(self, manifest: Manifest, name: str | None) -> Batch:
        """Write the rows, with their original features, to the next batch directory.

        The batch becomes part of the stream when a manifest that lists it is committed.
        """
        directory = manifest.get_batch_directory(manifest.next_batch)
        remove_directory(directory)  # An interrupted writer may have left one.
        writer = AnnDataWriter(directory / ROWS_STORE, self.data.samples, self.data.features)
        store_values(self.context, self.matrix, self.row_profile.indptr, writer)
        (directory / _HASH_FILE).write_bytes(self._hash_file_entries.tobytes())
        if self.alignment:
            write_alignment(directory, self.alignment)
        original = self._find_rolled_back_batch(manifest)
        file_digests = list(map(digest_file_name, self.data.paths))
        if original is not None:
            name = name or original.name
            file_digests += original.file_digests
        return Batch(
            number=manifest.next_batch,
            name=self._choose_unique_name(manifest, name),
            sample_count=self.data.shape[0],
            dtype=self.data.dtype.name,
            value_digest=self._value_digest,
            sample_digest=self._sample_digest,
            smallest_hashes=self._select_smallest_hashes(),
            checksum=write_checksums(directory),
            file_digests=sorted(set(file_digests)),
        )

    def _find_rolled_back_batch(self, manifest: Manifest) -> Batch | None:
        """Return the rolled-back batch that is the input, or else the latest with its rows."""
        input_directories = [
            path.resolve().parent for path in self.data.paths if isinstance(path, Path)
        ]
        digests = self._value_digest, self._sample_digest
        original = None
        for batch in manifest.rolled_back:
            if (batch.value_digest, batch.sample_digest) == digests:
                original = batch
                if manifest.get_batch_directory(batch.number).resolve() in input_directories:
                    break
        return original

    def _choose_unique_name(self, manifest: Manifest, requested_name: str | None) -> str:
        if requested_name:
            name = str(requested_name)
        elif self.data.paths:
            name = get_short_name(self.data.paths[0])
        else:
            name = f"batch{manifest.next_batch}"
        existing_names = {batch.name for batch in manifest.batches}
        while name in existing_names:
            name = f"{name}-{manifest.next_batch}"
        return name

    def _select_smallest_hashes(self) -> list[str]:
        """Return the smallest row hashes in hexadecimal, or none if too few rows are distinct."""
        distinct_hashes = np.unique(self._identifying_hashes)
        if len(distinct_hashes) < 2 * _SMALLEST_HASH_COUNT:
            return []
        return [f"{row_hash:x}" for row_hash in distinct_hashes[:_SMALLEST_HASH_COUNT].tolist()]


def check_reference_calls(
    manifest: Manifest, batches: Sequence[Batch], model: Model, context: ExecutionContext
) -> None:
    """Raise `InputError` if one of the stored `batches` lists variant sites only."""
    if not manifest.genotypes:
        return
    kept_variants = find_kept_features(model.transforms, model.input_feature_count)
    variant_indices = np.full(model.input_feature_count, -1)
    variant_indices[kept_variants] = np.arange(len(kept_variants))
    for batch in batches:
        is_swapped = np.zeros(model.input_feature_count, bool)
        alignment = read_alignment(manifest.get_batch_directory(batch.number))
        if alignment is not None and alignment.is_swapped is not None:
            is_swapped[alignment.new_indices[:][alignment.is_swapped]] = True
        rows = open_rows(manifest, [batch], name=f"Batch {batch.name}")
        matrix = create_matrix(context, rows, keep_packed=True)
        reduction = ReferenceCallCounts(
            model.fill_values, is_swapped[kept_variants], batch.sample_count
        )
        selected = context.append_transform(matrix, ReindexFeatures(variant_indices))
        call_counts = context.reduce(selected, "0/0 calls", reduction)
        reduction.check_counts(call_counts, matrix)


def _count_shared_hashes(sorted_hashes: np.ndarray, other_hashes: np.ndarray) -> int:
    if not len(sorted_hashes):
        return 0
    indices = np.searchsorted(sorted_hashes, other_hashes)
    return int(np.count_nonzero(sorted_hashes.take(indices, mode="clip") == other_hashes))


def has_identifying_names(samples: Labels) -> bool:
    """Return False for barcodes and generated names, which recur in unrelated runs."""
    leading_names = as_text(samples.coordinate[:_MIN_COMPARED_ROW_COUNT]).tolist()
    has_barcodes = all(map(_BARCODE_PATTERN.search, leading_names))
    return not (has_barcodes or _has_sequential_names(samples))


def _has_sequential_names(samples: Labels) -> bool:
    """Return whether the names are one prefix with consecutive numbers from 0 or 1."""
    names = as_text(samples.read_column(samples.coordinate)).tolist()
    prefixes = [name.rstrip(digits) for name in names]
    suffixes = [name.removeprefix(prefixes[0]) for name in names]
    if len(set(prefixes)) > 1 or not all(suffixes):
        return False
    numbers = sorted(map(int, suffixes))
    return numbers[0] <= 1 and numbers[-1] - numbers[0] == len(numbers) - 1


def _compute_sample_hashes(samples: Labels, value_hashes: np.ndarray) -> np.ndarray | None:
    if samples.identifiers is None:
        return None
    name_chunks = samples.iter_batches(samples.identifiers)
    encoded_names = (name.encode() for chunk in name_chunks for name in as_text(chunk))
    name_checksums = np.fromiter(map(crc32, encoded_names), np.int64, len(value_hashes))
    return value_hashes ^ compute_salts(name_checksums)


def _compute_digest(row_hashes: np.ndarray) -> str:
    """Return a digest of `row_hashes` that does not depend on their order."""
    return sha256(np.sort(row_hashes).astype(_HASH_DTYPE, copy=False).data).hexdigest()[:32]
