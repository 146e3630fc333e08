"""Parquet files that have one column of values for each feature, or for each sample.

A reader holds a page of each column that it reads, so whole rows of a wide file do not fit in
memory. The values are therefore copied to scratch files, one group of columns at a time.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import batched, chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import InputError
from ..kernels.dense import transpose
from ..parser_threads import get_parser_thread_count, parse_in_threads
from ..storage.labels import STRING_DTYPE, Labels
from ..storage.raw_arrays import AppendableArray, RawArray
from ..storage.spooled_arrays import SpooledArray
from ..storage.stored_array import Region, RegionReader, StoredArray
from ..storage.temporary_arrays import ScratchDirectory
from .deferred_source import DeferredSource
from .dense import DenseSource
from .labeled_matrix import LabeledMatrix
from .options import OpenOptions
from .parquet_columns import (
    MEMORY_POOL,
    ParquetTable,
    is_numeric_type,
    is_text_type,
    open_column_reader,
)
from .source import Source
from .tables.column_titles import (
    ANNOTATION_COLUMNS,
    IDENTIFIER_PATTERN,
    Role,
    classify_title,
    find_annotation_titles,
    format_titles,
)

_SAMPLE_AXIS = "Sample axis"  # A key of `LabeledMatrix.details`.
# The rows of a row group, summed over the columns that one thread reads. The second limit is the
# size of a default page and dictionary, beyond which a longer column needs no more memory.
_MAX_BUFFERED_VALUES = 1 << 21
_MAX_BUFFERED_ROWS = 1 << 17
_MAX_GROUP_COLUMNS = 1024
_PREFERRED_GROUP_COUNT = 64
_MIN_GROUP_COLUMNS = 16
_MAX_READER_COUNT = 8  # Opening a reader takes time in proportion to the number of all columns.
_BATCH_VALUES = 1 << 19
# `to_tensor` converts these types itself.
_TENSOR_TYPE_IDS = frozenset(
    pa.from_numpy_dtype(np.dtype(code)).id for code in np.typecodes["AllInteger"] + "fd"
)


def open_wide_table(table: ParquetTable, options: OpenOptions) -> LabeledMatrix:
    """Open `table`. Its rows are the samples, unless the options or its titles show otherwise."""
    options.check_no_layer(table.path)
    text_titles = [title for title, data_type in table.types.items() if is_text_type(data_type)]
    name_candidates = chain(filter(IDENTIFIER_PATTERN.fullmatch, table.types), text_titles)
    name_title = table.select_name_title(options.index_column, name_candidates)
    row_labels = table.create_labels(name_title, (), keep_metadata=True).load()

    axis = options.samples
    if axis is None:
        row_names = row_labels.read_names() if options.can_match_names else None
        axis = options.find_sample_axis(row_names, np.array(list(table.types), STRING_DTYPE))
    label_titles = *table.index_titles, *text_titles
    if axis is None and Role.GENE_PROPERTY in map(classify_title, label_titles):
        axis = "columns"

    value_titles = _select_value_titles(table, name_title, replace(options, samples=axis))
    used_titles = {name_title, *value_titles}
    other_titles = [title for title in table.types if title not in used_titles]
    annotations = table.create_labels(None, other_titles, keep_metadata=True).load().annotations
    shape = table.row_count, len(value_titles)
    dtype = _select_float_dtype([table.types[title] for title in value_titles])
    is_transposed = axis == "columns"
    build = partial(_copy_values, table, value_titles, dtype, options.scratch, is_transposed)
    source = DeferredSource(str(table.path), shape, dtype, None, build, is_transposed)
    column_labels = Labels(shape[1], np.array(value_titles, STRING_DTYPE))
    data = LabeledMatrix.from_source(
        source, replace(row_labels, annotations=annotations), column_labels
    )
    details = {ANNOTATION_COLUMNS: format_titles(list(annotations))} if annotations else {}
    if options.samples is None:
        details[_SAMPLE_AXIS] = axis or "rows, by default"
    return replace(data, details=details, is_sample_axis_assumed=axis is None)


def _select_value_titles(
    table: ParquetTable, name_title: str | None, options: OpenOptions
) -> list[str]:
    """Return the numeric columns that `value_columns` matches, or else that are no annotations."""
    titles = [title for title in table.types if title not in table.index_titles]
    if options.value_columns:
        titles = list(filter(options.value_columns.search, titles))
    else:
        annotation_indices = find_annotation_titles(titles, options.samples or "rows")
        titles = [
            title
            for index, title in enumerate(titles)
            if index not in annotation_indices and title not in table.category_titles
        ]
    titles = [
        title for title in titles if title != name_title and is_numeric_type(table.types[title])
    ]
    if not titles:
        cause = "has no numeric column of values, and no pair of lists of genes and values"
        if options.value_columns:
            cause = "has no numeric column that --value-columns (value_columns=) matches"
        raise InputError(
            f"{table.path} is a Parquet file that {cause}. Its columns are: "
            f"{format_titles(list(table.types))}."
        )
    return titles


def _select_float_dtype(data_types: list[pa.DataType]) -> np.dtype:
    """Return float32 if it holds all `data_types` exactly. A null is read as NaN."""
    is_narrow = all(entry.bit_width <= 16 or pa.types.is_float32(entry) for entry in data_types)
    return np.dtype(np.float32 if is_narrow else np.float64)


def _choose_group_size(table: ParquetTable, column_count: int) -> int:
    """Return the number of columns to copy at once.

    Few columns are faster to decode and transpose, but each group is a file that a pass reads.
    """
    preferred_size = max(
        _BATCH_VALUES // max(table.row_count, 1),
        column_count // _PREFERRED_GROUP_COUNT,
        _MIN_GROUP_COLUMNS,
    )
    buffered_rows = min(int(np.diff(table.group_bounds).max(initial=1)), _MAX_BUFFERED_ROWS)
    return min(preferred_size, _MAX_BUFFERED_VALUES // buffered_rows, _MAX_GROUP_COLUMNS)


def _to_rows(batch: pa.RecordBatch, dtype: np.dtype) -> np.ndarray:
    """Return `batch` in C order, with NaN for a null. Arrow's transposition is slower."""
    tensor = batch.to_tensor(null_to_nan=True, row_major=False, memory_pool=MEMORY_POOL)
    rows = np.empty(tensor.shape, dtype)
    transpose(np.asarray(tensor.to_numpy().T, dtype, "C"), rows)
    return rows


def _copy_values(
    table: ParquetTable,
    titles: list[str],
    dtype: np.dtype,
    scratch: Path | None,
    is_transposed: bool,
) -> Source:
    """Copy the columns `titles` to `scratch`, and return their source."""
    name = str(table.path)
    value_type = pa.from_numpy_dtype(dtype)

    def read_batches(reader: Any, group_titles: Sequence[str]) -> Iterator[np.ndarray]:
        indices = [table.column_indices[title] for title in group_titles]
        schema = None
        if not all(table.types[title].id in _TENSOR_TYPE_IDS for title in group_titles):
            schema = pa.schema([(title, value_type) for title in group_titles])
        row_groups = range(table.metadata.num_row_groups)
        batch_rows = _BATCH_VALUES // len(indices)
        for batch in reader.iter_batches(batch_rows, row_groups, indices, use_threads=False):
            columns = batch if schema is None else batch.cast(schema, safe=False)
            yield _to_rows(columns, dtype)

    group_size = _choose_group_size(table, len(titles))
    if len(titles) <= group_size:  # A narrow table may be small enough to need no scratch file.
        spool = SpooledArray(name, scratch, dtype)
        with open_column_reader(table.path, table.metadata) as reader:
            for rows in read_batches(reader, titles):
                spool.append(rows)
        return DenseSource(spool.to_stored_array(), is_transposed)
    directory = ScratchDirectory(scratch)

    def copy_columns(reader: Any, group_titles: tuple[str, ...]) -> RawArray:
        writer = AppendableArray(name, directory, dtype)
        for rows in read_batches(reader, group_titles):
            writer.append(rows)
        return writer.to_raw_array()

    def copy_groups(groups: list[tuple[str, ...]]) -> list[RawArray]:
        with open_column_reader(table.path, table.metadata) as reader:
            return [copy_columns(reader, group_titles) for group_titles in groups]

    groups = list(batched(titles, group_size, strict=False))
    reader_count = min(get_parser_thread_count(), _MAX_READER_COUNT, len(groups))
    # Round-robin assignment balances the readers, because adjacent columns have similar costs.
    tasks = [groups[index::reader_count] for index in range(reader_count)]
    arrays = chain.from_iterable(zip_longest(*parse_in_threads(copy_groups, tasks)))
    return DenseSource(_ColumnGroupArray(list(filter(None, arrays))), is_transposed)


class _ColumnGroupArray(StoredArray):
    """The horizontal concatenation of `arrays`."""

    def __init__(self, arrays: list[RawArray]) -> None:
        self._arrays = arrays
        self._starts = np.cumsum([0, *(array.shape[1] for array in arrays)]).tolist()
        self.name = arrays[0].name
        self.shape = arrays[0].shape[0], self._starts[-1]
        self.dtype = arrays[0].dtype
        self.chunks = 1, 1

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.hstack([array[rows] for array in self._arrays])

    @contextmanager
    def open_reader(self) -> Iterator[RegionReader]:
        yield self._read_region

    def _read_region(self, region: Region, out: np.ndarray) -> np.ndarray:
        rows, columns = region
        for array, offset in zip(self._arrays, self._starts, strict=False):
            start = max(columns.start, offset)
            stop = min(columns.stop, offset + array.shape[1])
            if start < stop:
                target = out[:, start - columns.start : stop - columns.start]
                with array.open_reader() as read:
                    read((rows, slice(start - offset, stop - offset)), target)
        return out
