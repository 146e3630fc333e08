"""Lazy concatenation of the sample labels of several inputs, with suffixes for repeated names."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..storage.encoded_columns import read_encoded_text
from ..storage.encoded_text import EncodedText
from ..storage.labels import (
    STRING_DTYPE,
    CategoryColumn,
    Column,
    Labels,
    PlainColumn,
    as_text,
    count_unwritten_chunks,
    find_sorted,
    hash_names,
    is_file_backed,
    iter_batch_slices,
)

# Repeated sample names are found in batches, which bounds the memory. Each batch scans the earlier
# names again, so the number of batches is bounded too.
_MIN_BATCH_LENGTH = 1 << 19
_MAX_BATCH_COUNT = 16
# Up to this many names, their hashes are sorted in memory to check that no name is repeated.
_MAX_HASHED_NAME_COUNT = 1 << 24
# That check runs whenever the number of hashes has grown by this factor, to find a repeat early.
_CHECK_GROWTH_FACTOR = 4
_BATCH_ROW_BYTES = 64  # The hashes, indices and temporary arrays for each row of a batch.
_MASK_COUNT = 3  # The masks of all rows that the search for repeated names holds at once.
_MASK_STEPS_PER_BATCH = 8  # A batch of rows exceeds its minimum length by at most one such step.
# Up to this many names, Python hashes them in less time than it takes to load the kernels.
_MAX_PYTHON_HASH_COUNT = 1 << 16


def stack_labels(
    member_labels: Sequence[Labels],
    member_names: np.ndarray,
    starts: np.ndarray,
    origin_key: str,
    suffix_all: bool,
) -> Labels:
    """Concatenate `member_labels`, whose first rows have the indices `starts`.

    The annotation `origin_key` is added, with the name of each sample's member. If a sample name
    occurs in an earlier member, it gets the suffix @MEMBER. With `suffix_all`, every name gets its
    member's suffix if any name is repeated.
    """
    keys = dict.fromkeys(key for labels in member_labels for key in labels.annotations)
    annotations: dict[str, Column] = {
        key: _StackedColumn([labels.annotations.get(key) for labels in member_labels], starts)
        for key in keys
    }
    if origin_key in annotations:
        annotations[f"earlier_{origin_key}"] = annotations[origin_key]
    origins = CategoryColumn(_MemberIndexColumn(starts), member_names)
    annotations[origin_key] = origins
    identifiers: Column | None = None
    if any(labels.identifiers is not None for labels in member_labels):
        names = _StackedColumn([labels.coordinate for labels in member_labels], starts)
        unique_names = _UniqueNameColumn(names, origins)
        identifiers = _SuffixedNameColumn(unique_names) if suffix_all else unique_names
    return Labels(int(starts[-1]), identifiers, annotations)


@dataclass(frozen=True)
class _MemberIndexColumn:
    """A `Column` of the index of each row's member."""

    starts: np.ndarray

    is_file_backed = True  # It needs no file, and is cheap to pickle.

    def __getitem__(self, rows: slice) -> np.ndarray:
        row_indices = np.arange(*rows.indices(self.starts[-1]))
        return np.searchsorted(self.starts, row_indices, "right") - 1


@dataclass(frozen=True)
class _StackedColumn:
    """The concatenation of one column of every member, promoted to a common dtype."""

    columns: Sequence[Column | None]  # None for a member that lacks the column.
    starts: np.ndarray

    def count_unwritten_chunks(self) -> int:
        return sum(map(count_unwritten_chunks, self.columns))

    @cached_property
    def _dtype(self) -> np.dtype:
        dtypes = {column[:0].dtype for column in self.columns if column is not None}
        if any(dtype.kind not in "biuf" for dtype in dtypes):
            return STRING_DTYPE
        if any(column is None for column in self.columns):
            dtypes.add(np.dtype(np.float64))  # A missing value needs a dtype that can hold NaN.
        return np.result_type(*dtypes)

    @property
    def is_file_backed(self) -> bool:
        return all(map(is_file_backed, self.columns))

    def _iter_member_rows(self, rows: slice) -> Iterator[tuple[Column | None, slice]]:
        """Yield the column of each member that `rows` overlaps, and the overlap within it."""
        start, stop, _ = rows.indices(self.starts[-1])
        first_member = int(np.searchsorted(self.starts, start, "right")) - 1
        for member_index in range(first_member, int(np.searchsorted(self.starts, stop))):
            member_start, member_stop = self.starts[member_index : member_index + 2].tolist()
            low = max(start, member_start)
            high = min(stop, member_stop)
            if low < high:
                yield self.columns[member_index], slice(low - member_start, high - member_start)

    def _read_member(self, column: Column | None, rows: slice) -> np.ndarray:
        is_text = self._dtype == STRING_DTYPE
        if column is None:
            return np.full(rows.stop - rows.start, "" if is_text else np.nan, self._dtype)
        values = column[rows]
        if is_text and values.dtype.kind == "f":
            return np.where(np.isnan(values), "", as_text(values))
        return values

    def __getitem__(self, rows: slice) -> np.ndarray:
        result = np.empty(len(range(*rows.indices(self.starts[-1]))), self._dtype)
        offset = 0
        for column, member_rows in self._iter_member_rows(rows):
            values = self._read_member(column, member_rows)
            result[offset : offset + len(values)] = values
            offset += len(values)
        return result

    def read_encoded(self, rows: slice) -> EncodedText | None:
        if self._dtype != STRING_DTYPE:
            return None
        texts = [
            read_encoded_text(column, member_rows)
            if column is not None and column[:0].dtype == STRING_DTYPE
            else EncodedText.from_strings(as_text(self._read_member(column, member_rows)))
            for column, member_rows in self._iter_member_rows(rows)
        ]
        return EncodedText.concatenate(texts) if texts else None


@dataclass(frozen=True)
class _SuffixColumn:
    """`names`, with @MEMBER appended in the rows of the packed mask `bits`, or in all if None."""

    names: _StackedColumn
    origins: CategoryColumn
    bits: np.ndarray | None

    @property
    def is_file_backed(self) -> bool:
        return self.names.is_file_backed

    def _read_suffixes(self, rows: slice) -> CategoryColumn:
        codes = self.origins.read_codes(rows)
        if self.bits is not None:
            start = rows.indices(self.names.starts[-1])[0]
            bits = np.unpackbits(self.bits[start // 8 :], count=start % 8 + len(codes))
            codes[bits[start % 8 :] == 0] = -1
        return CategoryColumn(codes, "@" + self.origins.categories)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return as_text(self.names[rows]) + self._read_suffixes(rows)[:]

    def read_encoded(self, rows: slice) -> EncodedText:
        suffixes = read_encoded_text(self._read_suffixes(rows), slice(None))
        return read_encoded_text(self.names, rows).append_suffixes(suffixes)


@dataclass(frozen=True)
class _UniqueNameColumn:
    """Sample names. One that already occurs in an earlier member becomes NAME@MEMBER.

    Appending a member therefore never changes an existing name.
    """

    names: _StackedColumn
    origins: CategoryColumn

    def restrict_to(self, mask: np.ndarray | None) -> Column:
        return self._resolved if mask is None else self._resolve(mask)

    @cached_property
    def _resolved(self) -> Column:
        return self._resolve(None)

    def _resolve(self, mask: np.ndarray | None) -> Column:
        """Return the names, which have their suffixes in the rows of `mask`."""
        is_repeated = np.zeros(self.names.starts[-1], bool)
        for rows in self._iter_repeated_rows(mask):
            is_repeated[rows] = True
        return _SuffixColumn(self.names, self.origins, np.packbits(is_repeated))

    def _compute_hashes(self, rows: slice) -> np.ndarray:
        if self.names.starts[-1] <= _MAX_PYTHON_HASH_COUNT:
            return hash_names(self.names[rows])
        return read_encoded_text(self.names, rows).compute_hashes()

    def _iter_repeated_rows(self, mask: np.ndarray | None) -> Iterator[np.ndarray]:
        """Yield the rows of the repeated names, computed from one batch of hashes at a time."""
        starts = self.names.starts
        is_pending = np.ones(starts[-1], bool) if mask is None else mask.copy()
        is_pending[: starts[1]] = False
        pending_count = int(np.count_nonzero(is_pending))
        # If most names are pending, one scan of all names costs less than one scan per batch.
        is_scan_cheaper = pending_count > max(_MIN_BATCH_LENGTH, starts[-1] // 2)
        fits_memory = starts[-1] <= _MAX_HASHED_NAME_COUNT
        if is_scan_cheaper and fits_memory and not self._may_have_repeats():
            return
        for rows in _batch_true_indices(is_pending, _select_batch_length(pending_count)):
            yield rows[self._find_repeated(rows)]

    def _may_have_repeats(self) -> bool:
        """Return whether names of different members have equal hashes, from at most one scan."""
        starts = self.names.starts
        # A key is the hash of a name, with the index of its member in the low bits.
        member_bits = len(starts).bit_length()
        keys = np.empty(starts[-1], np.int64)
        checked_count = 0
        for rows in iter_batch_slices(0, len(keys)):
            stop = rows.stop
            keys[rows] = self._compute_hashes(rows) << member_bits | self.origins.codes[rows]
            if stop < min(_CHECK_GROWTH_FACTOR * checked_count, len(keys)):
                continue
            checked_count = stop
            keys[:stop].sort()
            for offset in range(0, stop, _MIN_BATCH_LENGTH):
                batch = keys[offset : min(offset + _MIN_BATCH_LENGTH + 1, stop)]
                differing_bits = batch[1:] ^ batch[:-1]
                if ((differing_bits > 0) & (differing_bits < 1 << member_bits)).any():
                    return True
        return False

    @cached_property
    def has_repeats(self) -> bool:
        """Whether any name occurs in an earlier member."""
        return any(map(len, self._iter_repeated_rows(None)))

    def _find_repeated(self, rows: np.ndarray) -> np.ndarray:
        """Return whether an earlier member has the name of each of the ascending `rows`."""
        starts = self.names.starts
        hashes = np.empty(len(rows), np.int64)
        for batch in iter_batch_slices(int(rows[0]), int(rows[-1]) + 1):
            low, high = np.searchsorted(rows, [batch.start, batch.stop])
            if low < high:
                hashes[low:high] = self._compute_hashes(batch)[rows[low:high] - batch.start]
        order = np.argsort(hashes)
        hashes.sort()
        member_starts = starts[np.searchsorted(starts, rows[order], "right") - 1]
        is_repeated = np.zeros(len(rows), bool)
        # The first row with each distinct hash, stored at the first index of that hash.
        first_rows = np.full(len(rows), starts[-1])
        missing_count = np.count_nonzero(hashes[1:] != hashes[:-1]) + 1
        for batch in iter_batch_slices(0, int(member_starts.max())):
            batch_hashes, offsets = np.unique(self._compute_hashes(batch), return_index=True)
            indices = find_sorted(hashes, batch_hashes)
            is_new = (indices >= 0) & (first_rows[indices] == starts[-1])
            first_rows[indices[is_new]] = batch.start + offsets[is_new]
            missing_count -= np.count_nonzero(is_new)
            if missing_count == 0:
                break
        is_repeated[order] = first_rows[np.searchsorted(hashes, hashes)] < member_starts
        return is_repeated

    def __getitem__(self, rows: slice) -> np.ndarray:
        is_in_first_member = rows.indices(self.names.starts[-1])[1] <= self.names.starts[1]
        return as_text(self.names[rows]) if is_in_first_member else self._resolved[rows]


@dataclass(frozen=True)
class _SuffixedNameColumn:
    """Sample names, which all become NAME@MEMBER if any occurs in more than one member."""

    unique_names: _UniqueNameColumn

    def restrict_to(self, mask: np.ndarray | None) -> Column:
        unique_names = self.unique_names
        if unique_names.has_repeats:
            return _SuffixColumn(unique_names.names, unique_names.origins, None)
        return PlainColumn(unique_names.names, is_text=True)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if not range(*rows.indices(self.unique_names.names.starts[-1])):
            return np.empty(0, STRING_DTYPE)  # A query for the dtype must not scan the names.
        return self.restrict_to(None)[rows]


def estimate_name_scan_bytes(samples: Labels) -> int:
    """Return the memory that finding the repeated names of concatenated `samples` takes."""
    if not isinstance(samples.identifiers, _UniqueNameColumn | _SuffixedNameColumn):
        return 0
    size = samples.size
    hash_bytes = np.dtype(np.int64).itemsize * size if size <= _MAX_HASHED_NAME_COUNT else 0
    batch_bytes = _BATCH_ROW_BYTES * min(size, _select_batch_length(size))
    return _MASK_COUNT * size + max(hash_bytes, batch_bytes)


def _select_batch_length(row_count: int) -> int:
    return max(_MIN_BATCH_LENGTH, row_count // _MAX_BATCH_COUNT)


def list_name_columns(samples: Labels) -> list[Column]:
    """Return the columns of sample names on which a sample sheet can be joined.

    For inputs stacked with `suffix_all`, a second column has @MEMBER only on the repeated names.
    """
    names = samples.coordinate
    return [names, names.unique_names] if isinstance(names, _SuffixedNameColumn) else [names]


def _batch_true_indices(mask: np.ndarray, min_length: int) -> Iterator[np.ndarray]:
    """Yield the true indices of `mask` in batches. All but the last have at least `min_length`."""
    batch: list[np.ndarray] = []
    step = math.ceil(min_length / _MASK_STEPS_PER_BATCH)
    for start in range(0, len(mask), step):
        batch.append(start + np.flatnonzero(mask[start : start + step]))
        index_count = sum(map(len, batch))
        is_last = start + step >= len(mask)
        if index_count >= min_length or (is_last and index_count):
            indices = np.concatenate(batch)
            batch.clear()
            yield indices
