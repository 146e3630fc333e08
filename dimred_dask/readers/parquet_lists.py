"""Parquet files with a row for each cell and two list columns: its genes, and their values.

This is the layout of Tahoe-100M. It is a CSR matrix whose column indices are gene tokens, so each
task reads its row groups directly from the file.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..blocks import IndexedBlock
from ..errors import InputError
from ..kernels.tokens import select_entries
from ..parser_threads import parse_in_threads
from ..storage.fingerprints import Fingerprinter
from ..storage.labels import Labels
from .labeled_matrix import LabeledMatrix
from .options import OpenOptions
from .parquet_columns import (
    ParquetTable,
    get_numpy_dtype,
    is_numeric_type,
    is_text_type,
    open_column_reader,
    to_numbers,
    to_text,
)
from .source import BlockValidator, PartitionLayout, ReadRequest, Source
from .sparse import create_sparse_block
from .tenx import create_gene_labels

_GENE_LIST_TITLE = re.compile(
    r"(gene|feature|token|input|var|col(umn)?)s?(.?(id|index|indice|name|symbol|token)s?)?"
    r"|index|indices|ids|symbols?|names?",
    re.IGNORECASE,
)
_CELL_NAME_TITLE = re.compile(r"(cell.?)?barcode\w*|cell(.?(id|name))?|obs.?(name|id)s?", re.I)
_LIST_TYPES = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_GENE_TABLE_TITLES = "token_id", "ensembl_id", "gene_symbol"
_GENE_TABLE = "Gene table"  # A key of `LabeledMatrix.details`.
_PREFERRED_BLOCK_NNZ = 1 << 19
# The measured memory that pyarrow needs to decode one entry of both lists, including Parquet's
# definition and repetition levels.
_DECODING_BYTES_PER_ENTRY = 64
_MARKER_SAMPLE_ROWS = 64


class ListTitles(NamedTuple):
    """The column of gene lists, and the columns of value lists, each of which is a layer."""

    genes: str
    values: list[str]


def find_list_titles(table: ParquetTable) -> ListTitles | None:
    """Return the list columns of `table`, or None if it does not have this layout."""
    item_types = {
        title: data_type.value_type
        for title, data_type in table.types.items()
        if isinstance(data_type, _LIST_TYPES)
    }
    candidates = [
        title
        for title, item_type in item_types.items()
        if pa.types.is_integer(item_type) or is_text_type(item_type)
    ]
    gene_titles = list(filter(_GENE_LIST_TITLE.fullmatch, candidates)) or candidates
    value_titles = [title for title in item_types if is_numeric_type(item_types[title])]
    if len(item_types) < 2 or not gene_titles or not value_titles:
        return None
    if len(gene_titles) > 1 and not _GENE_LIST_TITLE.fullmatch(gene_titles[0]):
        raise InputError(
            f"{table.path} is a Parquet file with the lists {', '.join(gene_titles)}, any of which "
            "may identify the genes. Rename that column to 'genes'."
        )
    value_titles = [title for title in value_titles if title not in gene_titles]
    return ListTitles(gene_titles[0], value_titles) if value_titles else None


def open_list_table(
    table: ParquetTable, titles: ListTitles, gene_table_path: Path | None, options: OpenOptions
) -> LabeledMatrix:
    """Open `table`. Without a gene table, its features are the distinct genes in its lists."""
    layer = "X"
    other_layers: tuple[str, ...] = ()
    if len(titles.values) > 1 or options.layer == titles.values[0]:
        layer, other_layers = options.select_layer(table.path, titles.values, default=None)
    else:
        options.check_no_layer(table.path)
    value_title = titles.values[0] if layer == "X" else layer
    column_indices = table.column_indices[titles.genes], table.column_indices[value_title]
    lists = _ListColumns(table.path.resolve(), titles.genes, value_title, column_indices)
    has_tokens = pa.types.is_integer(table.types[titles.genes].value_type)
    gene_table_path = gene_table_path if has_tokens else None
    if gene_table_path:
        genes, features = _read_gene_table(gene_table_path)
        lists = replace(lists, marker=_find_marker(lists, genes))
    else:
        lists = replace(lists, marker=_find_marker(lists, None))
        genes = _find_distinct_genes(table, lists)
        features = Labels(len(genes), to_text(genes))

    cell_titles = filter(_CELL_NAME_TITLE.fullmatch, table.types)
    name_title = table.select_name_title(options.index_column, cell_titles)
    samples = table.create_labels(name_title, table.types)
    source = _ListSource(table, lists, _GeneIndex.from_genes(genes))
    return LabeledMatrix(
        source,
        samples,
        features,
        other_layers,
        layer,
        fingerprinter=Fingerprinter.from_locations(*filter(None, (table.path, gene_table_path))),
        details={_GENE_TABLE: gene_table_path.name} if gene_table_path else {},
        omits_zero_features=gene_table_path is None,
    )


def _read_gene_table(path: Path) -> tuple[Any, Labels]:
    """Return the tokens in ascending order, and the labels of their genes."""
    table = ParquetTable.open(path)
    token_title, *name_titles = _GENE_TABLE_TITLES
    name_titles = [title for title in name_titles if title in table.types]
    if not (name_titles and pa.types.is_integer(table.types.get(token_title, pa.null()))):
        raise InputError(
            f"The gene table {path} requires the integer column token_id, and gene_symbol or "
            f"ensembl_id. It has: {', '.join(table.types)}."
        )
    with open_column_reader(path, table.metadata) as reader:
        indices = [table.column_indices[title] for title in (token_title, *name_titles)]
        columns = reader.read_all(indices, use_threads=False)
    order = pc.sort_indices(columns[token_title])
    tokens = columns[token_title].combine_chunks().take(order)
    if tokens.null_count or not np.diff(to_numbers(tokens)).all():
        raise InputError(f"The gene table {path} has a missing or repeated token_id.")
    names = [to_text(columns[title])[to_numbers(order)] for title in name_titles]
    return tokens, create_gene_labels(*names) if len(names) == 2 else Labels(len(tokens), names[0])


class _Entries(NamedTuple):
    """Consecutive rows, as Arrow arrays of genes and values with CSR offsets."""

    indptr: np.ndarray
    genes: Any
    values: Any


@dataclass(frozen=True)
class _ListColumns:
    """The two list columns of a file. `marker` is a token that starts a list and is not a gene."""

    path: Path
    gene_title: str
    value_title: str
    column_indices: tuple[int, int]
    marker: int | None = None

    def read_batches(
        self, groups: range | None, batch_rows: int, genes_only: bool = False
    ) -> Iterator[Any]:
        """Yield record batches of the row `groups`, or of the whole file."""
        indices = self.column_indices[:1] if genes_only else self.column_indices
        with open_column_reader(self.path) as reader:
            groups = range(reader.num_row_groups) if groups is None else groups
            yield from reader.iter_batches(batch_rows, groups, indices, use_threads=False)

    def flatten_batch(self, batch: Any, start: int) -> _Entries:
        """Return the entries of `batch`, whose first row is `start`. A null list is empty."""
        gene_lists = batch[self.gene_title]
        value_lists = batch[self.value_title]
        gene_counts, value_counts = (
            np.nan_to_num(to_numbers(pc.list_value_length(lists))).astype(np.int64)
            for lists in (gene_lists, value_lists)
        )
        if (gene_counts != value_counts).any():
            row = int(np.argmax(gene_counts != value_counts))
            raise InputError(
                f"{self.path}, row {start + row} (counting from 0) has {gene_counts[row]:,} items "
                f"in '{self.gene_title}' and {value_counts[row]:,} in '{self.value_title}'. The "
                "two lists must have the same length."
            )
        indptr = np.append(0, gene_counts.cumsum())
        return _Entries(indptr, gene_lists.flatten(), value_lists.flatten())


def _find_marker(lists: _ListColumns, known_genes: Any) -> int | None:
    """Return the token that starts each of the first lists, if it is not a gene.

    It is not a gene if `known_genes` lacks it, or if its values are the only negative ones.
    """
    batch = next(lists.read_batches(None, _MARKER_SAMPLE_ROWS), None)
    if batch is None or not pa.types.is_integer(batch[lists.gene_title].type.value_type):
        return None
    indptr, genes, values = lists.flatten_batch(batch, 0)
    starts = indptr[:-1][np.diff(indptr) > 0]
    tokens = np.unique(to_numbers(genes)[starts])
    if len(tokens) != 1 or np.isnan(tokens[0]):
        return None
    is_unknown = known_genes is not None and tokens[0] not in to_numbers(known_genes)
    negative_offsets = np.flatnonzero(to_numbers(values) < 0)
    return int(tokens[0]) if is_unknown or np.array_equal(negative_offsets, starts) else None


def _count_group_entries(table: ParquetTable, title: str) -> np.ndarray:
    """Return an upper bound on the entries of each row group. An empty list counts as one."""
    return np.array([chunk.num_values for chunk in table.get_column_chunks(title)], np.int64)


def _compute_batch_rows(group_bounds: np.ndarray, entry_counts: np.ndarray, nnz: int) -> int:
    """Return the number of rows that have about `nnz` entries in the densest row group."""
    row_nnz = (entry_counts / np.maximum(np.diff(group_bounds), 1)).max(initial=1)
    return max(1, int(nnz / row_nnz))


def _find_distinct_genes(table: ParquetTable, lists: _ListColumns) -> Any:
    """Return the sorted genes that occur in any list, except the marker."""
    entry_counts = _count_group_entries(table, lists.gene_title)
    batch_rows = _compute_batch_rows(table.group_bounds, entry_counts, _PREFERRED_BLOCK_NNZ)
    item_type = table.types[lists.gene_title].value_type
    gene_type = pa.large_string() if is_text_type(item_type) else item_type

    def merge_genes(arrays: Iterator[Any]) -> Any:
        genes = pa.nulls(0, gene_type)
        for array in arrays:
            genes = pa.concat_arrays([genes, array]).unique()
        return genes

    def find_group_genes(group: int) -> Any:
        batches = lists.read_batches(range(group, group + 1), batch_rows, genes_only=True)
        return merge_genes(batch[0].flatten().cast(gene_type).unique() for batch in batches)

    genes = merge_genes(parse_in_threads(find_group_genes, range(len(entry_counts))))
    genes = genes.drop_null().sort()
    if lists.marker is None:
        return genes
    marker_index = int(to_numbers(genes).searchsorted(lists.marker))
    return pa.concat_arrays([genes[:marker_index], genes[marker_index + 1 :]])


@dataclass(frozen=True)
class _GeneIndex:
    """Maps genes to feature indices. Consecutive tokens from `first_token` need no lookup."""

    size: int
    genes: Any = None
    first_token: int = 0

    @classmethod
    def from_genes(cls, genes: Any) -> _GeneIndex:
        """Create the index of the sorted and distinct `genes`."""
        is_integer = pa.types.is_integer(genes.type) and len(genes) > 0
        if is_integer and genes[-1].as_py() - genes[0].as_py() == len(genes) - 1:
            return cls(len(genes), first_token=genes[0].as_py())
        return cls(len(genes), genes)

    def to_tokens(self, genes: Any) -> np.ndarray:
        """Return `first_token` plus the index of each of `genes`.

        For an unknown or null gene, that index is out of bounds.
        """
        if self.genes is not None:
            genes = pc.index_in(genes.cast(self.genes.type), self.genes)
        genes = genes.cast(pa.int64())
        if genes.null_count:
            return np.nan_to_num(to_numbers(genes), nan=self.first_token - 1).astype(np.int64)
        return to_numbers(genes)


class _ListSource(Source):
    """The lists of a file, partitioned by row group."""

    is_sparse = True
    in_memory = False

    def __init__(self, table: ParquetTable, lists: _ListColumns, gene_index: _GeneIndex) -> None:
        dtype = get_numpy_dtype(table.types[lists.value_title].value_type)
        shape = table.row_count, gene_index.size
        super().__init__(str(table.path), shape, dtype, is_transposed=False)
        self._lists = lists
        self._gene_index = gene_index
        self._group_bounds = table.group_bounds
        self._entry_counts = _count_group_entries(table, lists.value_title)
        marker_count = 0 if lists.marker is None else table.row_count
        self.nnz = max(int(self._entry_counts.sum()) - marker_count, 0)

    def create_layout(self, request: ReadRequest) -> PartitionLayout:
        validator = self.create_validator(False, request.dtype)
        block_nnz = request.compute_block_values(
            self.nnz, _PREFERRED_BLOCK_NNZ, _DECODING_BYTES_PER_ENTRY / 2
        )
        batch_rows = _compute_batch_rows(self._group_bounds, self._entry_counts, block_nnz)
        create_partition = partial(
            _ListPartition, self._lists, self._gene_index, validator, batch_rows
        )
        partitions = []
        for bounds in request.group_blocks(np.unique(self._group_bounds)):
            # A part of a row group is read by decoding the group from its start.
            part_count = math.ceil((bounds[-1] - bounds[0]) / request.max_partition_rows)
            cuts = np.linspace(bounds[0], bounds[-1], part_count + 1).round().astype(int).tolist()
            for start, stop in pairwise(cuts):
                first_group = int(self._group_bounds.searchsorted(start, "right")) - 1
                groups = range(first_group, self._group_bounds.searchsorted(stop))
                first_row = int(self._group_bounds[first_group])
                partitions.append(create_partition(groups, first_row, start, stop))
        block_nnz = min(block_nnz, self.nnz)
        return PartitionLayout(
            partitions,
            np.array([*(partition.start for partition in partitions), self.shape[0]]),
            feature_major=False,
            # The rows of one batch can be denser than the mean of their row group.
            block_bytes=int(2 * block_nnz * self.get_bytes_per_value(request.dtype)),
            buffer_bytes=block_nnz * _DECODING_BYTES_PER_ENTRY,
        )


@dataclass(frozen=True)
class _ListPartition:
    """The rows from `start` to `stop`, in row `groups` that begin at `first_row`."""

    lists: _ListColumns
    gene_index: _GeneIndex
    validator: BlockValidator
    batch_rows: int
    groups: range
    first_row: int
    start: int
    stop: int

    def __iter__(self) -> Iterator[IndexedBlock]:
        batch_start = self.first_row
        for batch in self.lists.read_batches(self.groups, self.batch_rows):
            start = max(batch_start, self.start)
            stop = min(batch_start + len(batch), self.stop)
            if start < stop:
                yield self._create_block(batch.slice(start - batch_start, stop - start), start)
            batch_start += len(batch)
            if batch_start >= self.stop:
                break

    def _create_block(self, batch: Any, start: int) -> IndexedBlock:
        indptr, genes, arrow_values = self.lists.flatten_batch(batch, start)
        tokens = self.gene_index.to_tokens(genes)
        indices = np.empty(len(tokens), np.int32)
        values = np.empty(len(tokens), self.validator.dtype)
        offsets = np.empty(len(tokens), np.int64)
        marker_count = select_entries(
            tokens,
            to_numbers(arrow_values).astype(values.dtype, copy=False),
            self.gene_index.first_token,
            self.gene_index.size,
            indices,
            values,
            offsets,
        )
        marker_offsets = offsets[:marker_count]
        self._check_markers(start, indptr, genes, marker_offsets)
        indptr = indptr - marker_offsets.searchsorted(indptr)
        nnz = len(tokens) - marker_count
        block = create_sparse_block(self.validator, start, indptr, indices[:nnz], values[:nnz])
        return self.validator.validate_block(start, block)

    def _check_markers(
        self, start: int, indptr: np.ndarray, genes: Any, offsets: np.ndarray
    ) -> None:
        """Raise `InputError` unless all `genes` at `offsets` are the marker."""
        for offset in offsets.tolist():
            gene = genes[offset].as_py()
            if gene is None or gene != self.lists.marker:
                row = start + indptr.searchsorted(offset, "right") - 1
                cause = "a null" if gene is None else f"{gene}, which is not in the gene table,"
                raise InputError(
                    f"{self.validator.name}, row {row} (counting from 0) has {cause} in "
                    f"'{self.lists.gene_title}'. Check that the files belong to one dataset."
                )
