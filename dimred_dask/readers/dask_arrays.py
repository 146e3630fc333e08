"""The source for Dask arrays, with dense or sparse chunks in any chunk grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import dask.array
import numpy as np
from dask.array.core import Array
from dask.array.utils import meta_from_array
from dask.task_spec import List, Task, TaskRef

from ..blocks import COLUMNS, ROWS, IndexedBlock, SparseBlock
from ..errors import InputError
from ..storage.cf_encoding import CfEncoding
from ..storage.stored_nodes import has_missing_fill_value, wrap_node
from .backing_arrays import find_stored_inputs, is_selection
from .dense import compute_block_rows, split_slab, to_ndarray
from .source import (
    MAX_LENGTH,
    BlockValidator,
    PartitionLayout,
    ReadRequest,
    Source,
    check_numeric_dtype,
)
from .sparse import check_indptr_ends, check_indptr_order, create_sparse_block, to_csr_or_csc

# The density of sparse chunks, for planning. Measuring it would take a pass.
_ASSUMED_DENSITY = 0.1


def to_graph_array(array: Any) -> Any:
    """Convert an expression array of Dask's query planning to a graph array. Return others as is.

    Expression arrays lack most of the array API.
    """
    if isinstance(array, Array) or not isinstance(array, dask.array.Array):
        return array
    optimized = array.optimize()  # type: ignore[attr-defined]
    graph = dict(optimized.__dask_graph__())
    return Array(graph, optimized.name, optimized.chunks, meta=meta_from_array(optimized))


class DaskSource(Source):
    """A Dask array, whose graph becomes part of the graph of each pass."""

    in_memory = False

    def __init__(self, name: str, array: Any, is_transposed: bool = False) -> None:
        array = to_graph_array(array)
        if np.isnan(array.shape).any():
            array = array.copy().compute_chunk_sizes()
        self._stored_inputs = find_stored_inputs(array)
        self._is_selection = is_selection(array)
        array = self._decode_selection(name, array)
        super().__init__(name, array.shape, array.dtype, is_transposed)
        self._array = array
        self.is_sparse = hasattr(meta_from_array(array), "tocsr")
        self._density = _ASSUMED_DENSITY if self.is_sparse else 1
        self.nnz = int(self.shape[0] * self.shape[1] * self._density)

    def _decode_selection(self, name: str, array: Any) -> Any:
        """Decode a selection of CF-encoded values, as the whole stored array would be decoded."""
        encodings = {
            CfEncoding.from_node(name, node)
            for node, is_from_xarray in self._stored_inputs
            if hasattr(node, "dtype") and not is_from_xarray
        }
        if not self._is_selection or all(encoding.is_identity for encoding in encodings):
            return array
        if len(encodings) > 1:
            raise InputError(
                f"{name} combines stored arrays that differ in scale_factor, add_offset, "
                "_FillValue or missing_value. Open them with xarray, which decodes each one."
            )
        return array.map_blocks(encodings.pop().decode, meta=np.empty((0,) * array.ndim))

    def count_unwritten_chunks(self) -> int:
        return sum(self._count_absent_chunks(node) for node, _ in self._stored_inputs)

    def _count_absent_chunks(self, node: Any) -> int:
        if not hasattr(node, "dtype"):
            # A chunk of a sparse matrix's `data` is never all zeros, so an absent one indicates
            # corruption and raises here.
            wrap_node(f"{self.name}/data", node["data"], is_complete=True).count_unwritten_chunks()
            return wrap_node(f"{self.name}/indices", node["indices"]).count_unwritten_chunks()
        if self._is_selection and has_missing_fill_value(
            node, CfEncoding.from_node(self.name, node)
        ):
            return 0  # An absent chunk that is selected reads as NaN, which is an error.
        return wrap_node(self.name, node).count_unwritten_chunks()

    def create_layout(self, request: ReadRequest) -> PartitionLayout:
        (array,) = dask.optimize(self._array)
        element_bytes = self._density * self.get_bytes_per_value(request.dtype)
        by_columns = self.should_read_by_columns(request, array.chunksize, element_bytes)
        validator = self.create_validator(by_columns, request.dtype, request.allow_missing)
        column_count = validator.column_count
        keys = array.__dask_keys__()
        key_rows = list(zip(*keys, strict=True)) if by_columns else keys
        starts = np.cumsum([0, *array.chunks[by_columns]])
        row_values = int(column_count * self._density) or 1
        preferred_rows, max_rows = compute_block_rows(request, starts[-1], row_values)

        # A partition is one row of chunks, or as many short rows of chunks as fill a block.
        partition_ids = starts[:-1] // min(preferred_rows, request.max_partition_rows)
        _, first_chunk_rows = np.unique(partition_ids, return_index=True)
        tasks = []
        boundaries = []
        for first, last in pairwise([*first_chunk_rows, len(key_rows)]):
            if starts[first] < starts[last]:
                grid = List(*(List(*map(TaskRef, key_row)) for key_row in key_rows[first:last]))
                start = int(starts[first])
                tasks.append(Task(None, _DaskPartition, grid, validator, start, max_rows))
                boundaries.append(starts[first])
        boundaries.append(starts[-1])
        slab_rows = int(np.diff(boundaries).max())
        slab_buffer_bytes = int(2 * slab_rows * column_count * element_bytes)
        return PartitionLayout(
            tasks,
            np.array(boundaries),
            validator.feature_major,
            block_bytes=int(min(slab_rows, max_rows) * column_count * element_bytes),
            # The caller chose the chunk size, so large chunks never fail the memory check.
            buffer_bytes=min(slab_buffer_bytes, request.worker_bytes),
            graph=dict(array.__dask_graph__()),
        )


@dataclass(frozen=True)
class _DaskPartition:
    """Computed chunks of a Dask array, from the major index `start`."""

    chunk_rows: list[list[Any]]  # Each row of chunks covers the whole minor axis.
    validator: BlockValidator
    start: int
    max_block_rows: int

    def __iter__(self) -> Iterator[IndexedBlock]:
        chunks = [chunk for chunk_row in self.chunk_rows for chunk in chunk_row]
        for chunk in chunks:  # Dask does not enforce the declared dtype.
            check_numeric_dtype(self.validator.name, chunk.dtype)
        if any(hasattr(chunk, "tocsr") for chunk in chunks):
            blocks = []
            start = self.start
            for chunk_row in self.chunk_rows:
                blocks.append(self._convert_sparse_chunks(start, chunk_row))
                start += blocks[-1].shape[0]
            yield self.validator.validate_block(self.start, _concatenate_blocks(blocks, ROWS))
        else:
            grid = [[to_ndarray(chunk) for chunk in chunk_row] for chunk_row in self.chunk_rows]
            if self.validator.by_columns:
                grid = [list(row) for row in zip(*grid, strict=True)]
            slab = grid[0][0] if len(chunks) == 1 else np.block(grid)
            yield from split_slab(self.validator, self.start, slab, self.max_block_rows)

    def _convert_sparse_chunks(self, start: int, chunk_row: list[Any]) -> SparseBlock:
        blocks = [self._convert_sparse_chunk(start, chunk) for chunk in chunk_row]
        return _concatenate_blocks(blocks, COLUMNS)

    def _convert_sparse_chunk(self, start: int, chunk: Any) -> SparseBlock:
        # The chunk is validated in its own format, because SciPy's conversions trust the indices.
        matrix = to_csr_or_csc(chunk)
        by_columns = matrix.format == "csc"
        column_count = matrix.shape[0 if by_columns else 1]
        validator = replace(self.validator, column_count=column_count, by_columns=by_columns)
        needs_transpose = by_columns != self.validator.by_columns
        if needs_transpose:
            start = 0
        indptr = matrix.indptr.astype(np.int64)
        check_indptr_order(validator, start, indptr)
        check_indptr_ends(validator, indptr[0], indptr[-1], len(matrix.data))
        if len(matrix.data) > MAX_LENGTH:
            raise InputError(
                f"{validator.name} has a chunk of more than {MAX_LENGTH:,} values. Rechunk it."
            )
        block = create_sparse_block(validator, start, indptr, matrix.indices, matrix.data)
        return block.transpose() if needs_transpose else block


def _concatenate_blocks(blocks: list[SparseBlock], axis: int) -> SparseBlock:
    return blocks[0] if len(blocks) == 1 else SparseBlock.concatenate(blocks, axis)
