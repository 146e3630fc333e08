"""Identifiers and annotations of samples or features, which are read lazily."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Protocol, runtime_checkable

import numpy as np

from .compressed_text import CompressedText
from .stored_array import StoredArray

STRING_DTYPE = np.dtypes.StringDType()
_BATCH_LENGTH = 1 << 17
_MAX_UNCOMPRESSED_LENGTH = 1 << 18  # Longer text columns are loaded as `CompressedText`.


class Column(Protocol):
    """A one-dimensional array that is read by slices."""

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@runtime_checkable
class MaskAwareColumn(Protocol):
    """A column that is cheaper to read when it knows which entries will be used."""

    def restrict_to(self, mask: np.ndarray | None) -> Column:
        """Return a column whose entries are correct where `mask` is true, or all if it is None.

        This does any work that is shared by the slices, so that tasks can then read them.
        """


def restrict_column(column: Column, mask: np.ndarray | None) -> Column:
    """Return the result of `MaskAwareColumn.restrict_to`, or any other `column` unchanged."""
    return column.restrict_to(mask) if isinstance(column, MaskAwareColumn) else column


def is_file_backed(column: Column | None) -> bool:
    """Return whether `column` is cheap to pickle, and the workers can read it from the input.

    A column declares this with the attribute `is_file_backed`. None stands for an absent column.
    """
    return column is None or getattr(column, "is_file_backed", False)


def iter_batch_slices(start: int, stop: int) -> Iterator[slice]:
    """Yield slices of bounded length that cover the rows from `start` to `stop`."""
    for batch_start in range(start, stop, _BATCH_LENGTH):
        yield slice(batch_start, min(batch_start + _BATCH_LENGTH, stop))


def as_text(values: np.ndarray) -> np.ndarray:
    """Return `values` with NumPy's variable-length string dtype."""
    return values.astype(STRING_DTYPE, copy=False)


@runtime_checkable
class StoredColumn(Protocol):
    """A column in chunked storage, which can lack chunks."""

    def count_unwritten_chunks(self) -> int: ...


def count_unwritten_chunks(column: Column | None) -> int:
    """Return the number of chunks of `column` that its store lacks, and reads as the fill value."""
    return column.count_unwritten_chunks() if isinstance(column, StoredColumn) else 0


@dataclass(frozen=True)
class PlainColumn:
    """Numbers or text, with an optional mask. A missing value reads as NaN or an empty string."""

    values: Column
    missing: Column | None = None
    is_text: bool = False

    def __getitem__(self, rows: slice) -> np.ndarray:
        if rows.stop == 0 and isinstance(self.values, StoredArray):
            # An empty slice is a query for the dtype, which does not need to open the file.
            values = np.empty((0, *self.values.shape[1:]), self.values.dtype)
        else:
            values = self.values[rows]
        is_text = self.is_text or values.dtype.kind not in "biuf"
        values = as_text(values) if is_text else values
        if self.missing is None:
            return values
        is_missing = self.missing[rows]
        if is_text and not is_missing.any():
            return values
        return np.where(is_missing, "" if is_text else np.nan, values)

    def count_unwritten_chunks(self) -> int:
        return count_unwritten_chunks(self.values)

    @property
    def is_file_backed(self) -> bool:
        return is_file_backed(self.values) and is_file_backed(self.missing)


@dataclass(frozen=True)
class CategoryColumn:
    """A categorical column, which reads as text. A missing value reads as an empty string."""

    codes: Column  # A negative code is missing: -1 in pandas, and -2³¹ in R.
    categories: np.ndarray

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.append(as_text(self.categories), "")[self.read_codes(rows)]

    def read_codes(self, rows: slice) -> np.ndarray:
        """Return the index in `categories` of each of `rows`, or -1 for a missing value."""
        return np.maximum(self.codes[rows], -1, dtype=np.intp, casting="unsafe")

    @property
    def is_file_backed(self) -> bool:
        return is_file_backed(self.codes)

    def count_unwritten_chunks(self) -> int:
        # The codes of a single category are all 0, which is the fill value.
        return count_unwritten_chunks(self.codes) if len(self.categories) > 1 else 0


@dataclass(frozen=True)
class RangeColumn:
    """The indices 0 to `size - 1`, used as identifiers for an axis that has none."""

    size: int

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.arange(*rows.indices(self.size))


@dataclass(frozen=True)
class GatheredColumn:
    """The entries of `column` at `indices`. A slice reads the range that its indices span."""

    column: Column
    indices: np.ndarray

    def __getitem__(self, rows: slice) -> np.ndarray:
        indices = self.indices[rows]
        if len(indices) == 0:
            return self.column[:0]
        start = int(indices.min())
        return self.column[start : int(indices.max()) + 1][indices - start]


@dataclass(frozen=True)
class _RenamedColumn:
    """`names`, with the entries at the ascending `indices` replaced by `replacements`."""

    names: Column
    size: int
    indices: np.ndarray
    replacements: Column

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.size)
        low, high = np.searchsorted(self.indices, [start, stop]).tolist()
        names = self.names[rows].astype(STRING_DTYPE)
        names[self.indices[low:high] - start] = self.replacements[low:high]
        return names


@dataclass(frozen=True)
class Labels:
    """The identifiers and annotation columns of one axis, with an optional selection.

    Attributes
    ----------
    size : int
        The length of every column, before the selection.
    identifiers : Column or None
        The names of the samples or features.
    annotations : mapping of str to Column
        The other columns, by name.
    mask : ndarray of bool or None
        The mask of the selected entries. None selects all.
    """

    size: int
    identifiers: Column | None = None
    annotations: Mapping[str, Column] = field(default_factory=dict)
    mask: np.ndarray | None = None

    @classmethod
    def from_pandas(cls, index: Any, annotations: Mapping[Any, Any] | None = None) -> Labels:
        """Create labels from a pandas index and series. A default index gives no identifiers."""
        is_default_index = index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))
        names = index.map(str) if index.nlevels > 1 else index
        identifiers = None if is_default_index else as_text(names.to_numpy(object))
        columns = {
            str(name): convert_series(series) for name, series in (annotations or {}).items()
        }
        return cls(len(index), identifiers, columns)

    @classmethod
    def from_table(cls, table: Any) -> Labels:
        """Create labels from the `obs` or `var` of an AnnData object."""
        frame = as_frame(table)
        return cls.from_pandas(frame.index, dict(frame.items()))

    def __len__(self) -> int:
        return self.size if self.mask is None else int(np.count_nonzero(self.mask))

    @property
    def coordinate(self) -> Column:
        """The identifiers, or the indices if there are none."""
        return RangeColumn(self.size) if self.identifiers is None else self.identifiers

    def with_mask(self, mask: np.ndarray | None) -> Labels:
        """Return a copy that selects `mask`, replacing any earlier selection."""
        return replace(self, mask=mask)

    def load_subset(self, mask: np.ndarray) -> Labels:
        """Return in-memory labels that contain only the entries in `mask`."""
        selected = self.with_mask(mask)
        annotations = {
            name: selected.read_column(column) for name, column in self.annotations.items()
        }
        return Labels(len(selected), selected.read_column(self.coordinate), {**annotations})

    def iter_batches(self, column: Column) -> Iterator[np.ndarray]:
        """Yield the selected entries of `column` in batches of bounded length."""
        if self.mask is not None:
            column = restrict_column(column, self.mask)
        for start in range(0, max(self.size, 1), _BATCH_LENGTH):
            rows = slice(start, start + _BATCH_LENGTH)
            if self.mask is None:
                yield column[rows]
            elif start == 0 or self.mask[rows].any():  # The first batch gives the dtype.
                yield column[rows][self.mask[rows]]

    def read_column(self, column: Column) -> np.ndarray:
        """Return the selected entries of `column` as a new array."""
        return _concatenate(self.iter_batches(column), len(self))

    def compute_hashes(self, column: Column) -> np.ndarray:
        """Return `hash_names` of the selected entries of `column`, one batch at a time."""
        return _concatenate(map(hash_names, self.iter_batches(column)), len(self))

    def read_names(self) -> np.ndarray | None:
        """Return the selected identifiers, or None if the axis has none."""
        return None if self.identifiers is None else self.read_column(self.identifiers)

    def load(self) -> Labels:
        """Return a copy in memory, which no longer depends on a file."""
        if self.identifiers is None and not self.annotations:
            return self
        identifiers = (
            None if self.identifiers is None else _load_column(self.identifiers, self.size)
        )
        annotations = {
            name: _load_column(column, self.size) for name, column in self.annotations.items()
        }
        return replace(self, identifiers=identifiers, annotations=annotations)

    def make_unique(self) -> Labels:
        """Return a copy in which repeated identifiers get the suffixes -1, -2, as in AnnData."""
        if self.identifiers is None:
            return self
        names = _load_column(self.identifiers, self.size)
        if isinstance(self.identifiers, CompressedText) and self.identifiers.is_known_unique:
            return replace(self, identifiers=names)
        if names[:0].dtype != STRING_DTYPE:
            names = _load_column(PlainColumn(names, is_text=True), self.size)
        hashes = Labels(self.size).compute_hashes(names)
        hashes.sort()
        if not (hashes[1:] == hashes[:-1]).any():
            return replace(self, identifiers=names)
        return replace(self, identifiers=_load_column(_add_suffixes(names, hashes), self.size))


def as_frame(table: Any) -> Any:
    """Return the `obs` or `var` of an AnnData object as a DataFrame, loading a lazy one."""
    return table.to_memory() if hasattr(table, "to_memory") else table


def hash_names(names: np.ndarray) -> np.ndarray:
    """Return the 64-bit hashes of `names`, which take far less memory than a set of them.

    They are valid only in this process, because Python salts string hashes.
    """
    batches = (
        as_text(names[start : start + _BATCH_LENGTH]).tolist()
        for start in range(0, len(names), _BATCH_LENGTH)
    )
    return np.fromiter(map(hash, chain.from_iterable(batches)), np.int64, len(names))


def find_sorted(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the first index in `sorted_keys` of each of `keys`, or -1 where it is absent."""
    if len(sorted_keys) == 0:
        return np.full(len(keys), -1)
    indices = np.searchsorted(sorted_keys, keys)
    for start in range(0, len(keys), _BATCH_LENGTH):  # Batches bound the temporaries.
        rows = slice(start, start + _BATCH_LENGTH)
        indices[rows][sorted_keys.take(indices[rows], mode="clip") != keys[rows]] = -1
    return indices


def _add_suffixes(names: Column, sorted_hashes: np.ndarray) -> Column:
    """Rename every copy of a name but the first. Only the repeated names become Python objects."""
    size = len(sorted_hashes)
    repeated_hashes = np.unique(sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]])
    last_suffixes = np.full(len(repeated_hashes), -1)
    is_renamed = np.zeros(size, bool)

    def is_used(name: str) -> bool:
        index = min(int(sorted_hashes.searchsorted(hash(name))), size - 1)
        return sorted_hashes[index] == hash(name)

    def generate_replacements() -> Iterator[str]:
        for start in range(0, size, _BATCH_LENGTH):
            batch = names[start : start + _BATCH_LENGTH]
            groups = find_sorted(repeated_hashes, hash_names(batch))
            for offset in np.flatnonzero(groups >= 0).tolist():
                group = groups[offset]
                last_suffixes[group] += 1
                if last_suffixes[group] == 0:
                    continue
                while is_used(f"{batch[offset]}-{last_suffixes[group]}"):
                    last_suffixes[group] += 1
                is_renamed[start + offset] = True
                yield f"{batch[offset]}-{last_suffixes[group]}"

    replacements = CompressedText.from_strings(generate_replacements())
    return _RenamedColumn(names, size, np.flatnonzero(is_renamed), replacements)


def _concatenate(batches: Iterator[np.ndarray], length: int) -> np.ndarray:
    """Copy `batches`, which share a dtype, into a preallocated array of total `length`."""
    first_batch = next(batches)
    values = np.empty(
        (length, *first_batch.shape[1:]),
        STRING_DTYPE if first_batch.dtype == STRING_DTYPE else first_batch.dtype,
    )
    start = 0
    for batch in chain([first_batch], batches):
        values[start : start + len(batch)] = batch
        start += len(batch)
    return values


def _load_column(column: Column, size: int) -> Column:
    """Return the `size` entries of `column` in memory, in a compact form if they are many."""
    if isinstance(column, CategoryColumn):
        return replace(column, codes=column.codes[:])
    if isinstance(column, np.ndarray):
        return column
    if isinstance(column, CompressedText) and len(column.chunks) > 1:
        return column
    if size <= _MAX_UNCOMPRESSED_LENGTH or column[:0].dtype != STRING_DTYPE:
        return column[:]
    return CompressedText.from_batches(Labels(size).iter_batches(column))


def convert_series(series: Any) -> Column:
    """Convert a pandas Series to a `Column`."""
    if hasattr(series, "cat"):
        return CategoryColumn(series.cat.codes.to_numpy(), series.cat.categories.to_numpy(object))
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return series.to_numpy()
    if series.dtype.kind in "biuf":
        return series.to_numpy(np.float64, na_value=np.nan)
    return PlainColumn(series.to_numpy(object), series.isna().to_numpy(), is_text=True)
