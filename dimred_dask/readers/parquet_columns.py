"""The schema of a Parquet file, and its columns of identifiers and annotations."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import InputError, format_suggestion
from ..storage.labels import STRING_DTYPE, Column, Labels
from ..storage.stored_array import translate_read_errors

# With a buffer, pyarrow reads a column page by page, and not a whole row group at once.
_READ_OPTIONS = {"buffer_size": 1 << 16, "pre_buffer": False, "page_checksum_verification": True}
# pyarrow's default pool retains freed memory, which would count against the budget.
MEMORY_POOL = pa.system_memory_pool()
_TEXT_TYPE_IDS = pa.string().id, pa.large_string().id, pa.string_view().id


@contextmanager
def open_column_reader(path: Path, metadata: Any = None) -> Iterator[Any]:
    """Yield a reader that selects columns by index. `metadata` is the footer, if already parsed.

    Unlike `ParquetFile`, it does not loop over all columns in Python when it is opened.
    """
    with translate_read_errors(path), closing(pq.ParquetReader(MEMORY_POOL)) as reader:
        reader.open(path, metadata=metadata, **_READ_OPTIONS)
        yield reader


def is_numeric_type(data_type: Any) -> bool:
    """Return whether the Arrow `data_type` is Boolean, integer, decimal or floating point."""
    return (
        pa.types.is_floating(data_type)
        or pa.types.is_integer(data_type)
        or pa.types.is_boolean(data_type)
        or pa.types.is_decimal(data_type)
    )


def is_text_type(data_type: Any) -> bool:
    """Return whether the Arrow `data_type` holds strings, which may be dictionary-encoded."""
    if pa.types.is_dictionary(data_type):
        return is_text_type(data_type.value_type)
    return data_type.id in _TEXT_TYPE_IDS


def to_text(values: Any) -> np.ndarray:
    """Convert an Arrow array to strings. A null becomes an empty string."""
    strings = values.cast(pa.large_string()).to_pylist()
    return np.array([string or "" for string in strings], STRING_DTYPE)


def to_numbers(values: Any) -> np.ndarray:
    """Convert a numeric Arrow array to NumPy, without a copy if possible. A null becomes NaN."""
    if values.null_count or pa.types.is_decimal(values.type):
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if pa.types.is_boolean(values.type):
        return to_numbers(values.cast(pa.uint8())).view(bool)
    return np.from_dlpack(values)  # `to_numpy` imports pandas, which costs time and memory.


def get_numpy_dtype(data_type: Any) -> np.dtype:
    """Return the type that `to_numbers` gives for an array of `data_type` without nulls."""
    return to_numbers(pa.nulls(0, data_type)).dtype


@dataclass(frozen=True)
class ParquetTable:
    """The footer of a Parquet file.

    Attributes
    ----------
    types
        The Arrow type of each column, by title.
    index_titles
        The columns that pandas wrote for the index of a DataFrame.
    category_titles
        The columns that were categorical in pandas. pyarrow reads numeric categories as numbers.
    group_bounds
        The first row of each row group, followed by the number of rows.
    """

    path: Path
    metadata: Any
    types: dict[str, Any]
    index_titles: list[str]
    category_titles: frozenset[str]
    group_bounds: np.ndarray

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the footer of `path`."""
        with open_column_reader(path) as reader:
            metadata = reader.metadata
            schema = reader.schema_arrow
        types = dict(zip(schema.names, schema.types, strict=True))
        if len(types) != len(schema):
            title = next(title for title in types if schema.names.count(title) > 1)
            raise InputError(f"{path} has several columns named '{title}'. Rename them.")
        pandas_metadata = schema.pandas_metadata or {}
        # A RangeIndex is described by a dict, and has no column.
        index_columns = pandas_metadata.get("index_columns", ())
        index_titles = [
            title for title in index_columns if isinstance(title, str) and title in types
        ]
        category_titles = frozenset(
            column.get("field_name")
            for column in pandas_metadata.get("columns", ())
            if column.get("pandas_type") == "categorical"
        )
        sizes = (metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
        return cls(path, metadata, types, index_titles, category_titles, np.cumsum([0, *sizes]))

    @property
    def row_count(self) -> int:
        return int(self.group_bounds[-1])

    def get_column_chunks(self, title: str) -> list[Any]:
        """Return the metadata of the column `title` in each row group."""
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        return [group.column(self.column_indices[title]) for group in groups]

    @cached_property
    def column_indices(self) -> dict[str, int]:
        """The index of each column's first leaf in the footer, which lists only leaf columns."""
        if self.metadata.num_columns == len(self.types):
            return {title: index for index, title in enumerate(self.types)}
        indices = accumulate(map(_count_leaves, self.types.values()), initial=0)
        return dict(zip(self.types, indices, strict=False))

    def select_name_title(
        self, requested_title: str | None, candidates: Iterable[str]
    ) -> str | None:
        """Return the column of row names: the requested one, a pandas index or a candidate.

        An unnamed integer index comes last, because it is usually left over from a row filter.
        """
        if requested_title is not None and requested_title not in self.types:
            raise InputError(
                f"{self.path} has no column '{requested_title}' for --index-column "
                f"(index_column=). {format_suggestion(requested_title, self.types)}"
            )
        named_titles = [
            title
            for title in self.index_titles
            if is_text_type(self.types[title]) or not title.startswith("__index_level_")
        ]
        titles = chain([requested_title], named_titles, candidates, self.index_titles)
        return next((title for title in titles if title is not None), None)

    def create_labels(
        self, name_title: str | None, titles: Iterable[str], keep_metadata: bool = False
    ) -> Labels:
        """Return lazy labels from `name_title` and `titles`. Nested columns are skipped.

        With `keep_metadata`, the labels refer to the footer and do not parse it for each read.
        """

        def create_column(title: str, is_text: bool) -> Column:
            dtype = STRING_DTYPE if is_text else self._select_dtype(title)
            metadata = self.metadata if keep_metadata else None
            index = self.column_indices[title]
            return _ParquetColumn(self.path.resolve(), index, dtype, self.group_bounds, metadata)

        annotations = {
            title: create_column(
                title, title in self.category_titles or not is_numeric_type(self.types[title])
            )
            for title in titles
            if title != name_title and _is_label_type(self.types[title])
        }
        names = None if name_title is None else create_column(name_title, is_text=True)
        return Labels(self.row_count, names, annotations)

    def _select_dtype(self, title: str) -> np.dtype:
        """Return the type of a numeric column, which is float64 if it can have nulls."""
        statistics = [chunk.statistics for chunk in self.get_column_chunks(title)]
        is_complete = all(entry is not None and entry.null_count == 0 for entry in statistics)
        return get_numpy_dtype(self.types[title]) if is_complete else np.dtype(np.float64)


def _count_leaves(data_type: Any) -> int:
    """Return the number of Parquet columns that store the Arrow `data_type`."""
    if isinstance(data_type, pa.BaseExtensionType):
        return _count_leaves(data_type.storage_type)
    fields = map(data_type.field, range(data_type.num_fields))
    return sum(_count_leaves(child.type) for child in fields) or 1


def _is_label_type(data_type: Any) -> bool:
    checks = is_numeric_type, is_text_type, pa.types.is_temporal, pa.types.is_dictionary
    return any(check(data_type) for check in checks)


@dataclass(frozen=True)
class _ParquetColumn:
    """A `Column` that reads the row groups that a slice overlaps."""

    path: Path
    index: int
    dtype: np.dtype
    group_bounds: np.ndarray
    metadata: Any = field(repr=False)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.group_bounds[-1])
        if start >= stop:
            return np.empty(0, self.dtype)
        first_group = int(self.group_bounds.searchsorted(start, "right")) - 1
        groups = range(first_group, self.group_bounds.searchsorted(stop))
        with open_column_reader(self.path, self.metadata) as reader:
            column = reader.read_row_groups(groups, [self.index], use_threads=False).column(0)
            values = column.slice(start - self.group_bounds[first_group], stop - start)
            if self.dtype == STRING_DTYPE:
                return to_text(values)
            return to_numbers(values.combine_chunks()).astype(self.dtype)
