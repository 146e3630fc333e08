"""The `Source` interface: a description of stored data from which workers read blocks."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..blocks import COLUMNS, ROWS, Block, GenotypeBlock, IndexedBlock, MaskedBlock
from ..errors import InputError
from ..kernels.dense import all_finite

# The maximum length of each axis. The number of values and of non-zeros is unlimited.
MAX_LENGTH = 2**31 - 1
BLOCK_VALUES_KEY = "dimred.block-values"  # In Dask's config.
MISSING_VALUE_REMEDY = (
    "Remove or impute such values. A PCA or an SVD of a dense matrix imputes them with --missing "
    "mean or --missing em (missing=), and its model then also accepts them in new samples."
)
# A partition has enough blocks to amortize a task's overhead, but few enough for the progress bar
# to update regularly.
_BLOCKS_PER_PARTITION = 32
_MIN_PARALLEL_BLOCK_VALUES = 1 << 18  # Smaller blocks gain nothing from a second thread.


def _get_configured_block_values() -> int | None:
    """Return the value of `BLOCK_VALUES_KEY`, or None if it is not set."""
    import dask.config  # Opening an input does not need Dask, which is slow to import.

    value = dask.config.get(BLOCK_VALUES_KEY, None)
    if value is None:
        return None
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(
            f"The Dask config key {BLOCK_VALUES_KEY} must be a positive integer, got {value!r}."
        )
    return int(value)


@dataclass(frozen=True)
class ReadRequest:
    """The parameters with which a source is partitioned and read.

    Attributes
    ----------
    dtype
        The floating-point type of the blocks.
    worker_count
        The number of threads that read concurrently.
    worker_bytes
        The memory that one worker may use for reading.
    max_partition_rows
        The maximum number of rows in a partition, which bounds the scores held by one task.
    feature_major
        The preferred orientation, for a source that supports both.
    force_orientation
        Whether to use that orientation even if chunks are then decoded more than once.
    keep_packed
        Whether genotypes stay packed, so that a block can hold more values.
    allow_missing
        Whether NaN in a dense block is a missing value, instead of an error.
    tasks_per_worker
        The minimum number of partitions for each worker, if there are that many blocks.
    fixed_block_values
        The number of values in a block, overriding the automatic choice. The default comes from
        the Dask config key ``dimred.block-values`` of the process that creates the request.
    """

    dtype: np.dtype
    worker_count: int
    worker_bytes: int
    max_partition_rows: int
    feature_major: bool = False
    force_orientation: bool = False
    keep_packed: bool = False
    allow_missing: bool = False
    tasks_per_worker: int = 1
    fixed_block_values: int | None = field(default_factory=_get_configured_block_values)

    def compute_block_values(
        self, total_values: int, preferred_values: int, bytes_per_value: float
    ) -> int:
        """Return the number of values in a block.

        This is `preferred_values`, reduced if it would leave workers idle or exceed `worker_bytes`.
        """
        if self.fixed_block_values is not None:
            return self.fixed_block_values
        parallel_limit = max(total_values // (2 * self.worker_count), _MIN_PARALLEL_BLOCK_VALUES)
        memory_limit = int(self.worker_bytes / (4 * bytes_per_value))
        return max(1, min(preferred_values, parallel_limit, memory_limit))

    def group_blocks(self, block_bounds: np.ndarray) -> list[np.ndarray]:
        """Group consecutive blocks into partitions, and return the block bounds of each."""
        block_count = len(block_bounds) - 1
        min_count = max(
            math.ceil(block_count / _BLOCKS_PER_PARTITION),
            math.ceil(block_bounds[-1] / self.max_partition_rows),
            self.tasks_per_worker * self.worker_count,
        )
        partition_count = min(
            block_count, math.ceil(min_count / self.worker_count) * self.worker_count
        )
        boundaries = np.linspace(0, block_count, partition_count + 1).round().astype(int)
        return [block_bounds[first : last + 1] for first, last in pairwise(boundaries)]


@dataclass(frozen=True)
class PartitionLayout:
    """The division of a source into partitions, each of which is read by one task.

    Attributes
    ----------
    partitions
        Each is an iterable of indexed blocks, or a Dask task that returns one.
    boundaries
        The start of each partition along the major axis, followed by the end of the last.
    feature_major
        Whether the rows of a block are features.
    block_bytes
        The size of the largest block.
    buffer_bytes
        The memory that a reader holds in addition to its block.
    graph
        The Dask tasks on which the partitions depend.
    """

    partitions: list[Any]
    boundaries: np.ndarray
    feature_major: bool
    block_bytes: int
    buffer_bytes: int
    graph: Mapping[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BlockValidator:
    """Checks blocks as they are read, and attaches their sample and feature indices."""

    name: str
    column_count: int  # The number of columns in a block.
    by_columns: bool  # Whether the rows of a block are columns of the file.
    is_transposed: bool  # Whether the columns of the file are the samples.
    dtype: np.dtype
    allow_missing: bool = False

    @property
    def feature_major(self) -> bool:
        """Whether the rows of a block are features."""
        return self.by_columns != self.is_transposed

    @property
    def axis_names(self) -> tuple[str, str]:
        """The file's names for the major and the minor axis of a block."""
        return ("column", "row") if self.by_columns else ("row", "column")

    def validate_block(self, start: int, block: Block) -> IndexedBlock:
        """Return `block` indexed from row `start`. Raise `InputError` for a non-finite value.

        With `allow_missing`, a block that has NaN becomes a `MaskedBlock`.
        """
        if self.allow_missing and not all_finite(block.values.ravel()):
            block = MaskedBlock.from_nan(block.values, ROWS if self.feature_major else COLUMNS)
        values = block.values.ravel()
        if not all_finite(values):
            offset = int(np.argmin(np.isfinite(values)))
            major, minor = block.locate_value(offset)
            row, column = (minor, start + major) if self.by_columns else (start + major, minor)
            value_name, remedy = "infinity", "Remove or replace such values."
            if np.isnan(values[offset]):
                value_name, remedy = "NaN", MISSING_VALUE_REMEDY
            raise InputError(
                f"{self.name} contains {value_name} at row {row}, column {column} (counting "
                f"from 0). {remedy}"
            )
        return self.index_block(start, block)

    def index_block(self, start: int, block: Block) -> IndexedBlock:
        """Return `block` indexed from row `start`, without checking its values."""
        row_indices = np.arange(start, start + block.shape[0])
        return IndexedBlock.from_axis_indices(
            block, row_indices, np.arange(self.column_count), self.feature_major
        )


def check_numeric_dtype(name: str, dtype: np.dtype) -> None:
    """Raise `InputError` unless `dtype` is boolean, integer or real."""
    if dtype.kind == "c":
        raise InputError(f"{name} holds complex values. Complex data not supported.")
    if dtype.kind not in "biuf":
        raise InputError(f"{name} holds values of type {dtype}, which are not numbers.")


class Source(ABC):
    """A matrix whose values have not been read.

    A source is cheap to pickle, unless its data is in memory.

    Parameters
    ----------
    name
        The name of the input in messages.
    shape
        The shape as stored in the file.
    dtype
        The type of the stored values.
    is_transposed
        Whether the columns of the file are the samples.
    """

    is_sparse: bool
    in_memory: bool
    is_compressed = False  # Whether every pass decompresses the values.
    nnz: int  # The number of stored values, including explicit zeros.
    encoding: type[GenotypeBlock] | None = None  # The block type, if the values are genotypes.
    supports_sample_major = True
    is_directly_readable = False  # Whether reading the file is as fast as reading a cached copy.
    # Whether each partition has a method `select_features`, after which it decodes only those.
    can_skip_features = False
    # The location of the first missing value, if the reader has already seen one.
    missing_value_message: str | None = None
    statistics_directory: Path | None = None  # The statistics that a conversion saved, if any.

    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, is_transposed: bool
    ) -> None:
        if len(shape) != 2:
            raise InputError(
                f"{name} has shape {shape}. Expected 2D array, got {len(shape)}D array instead. "
                "Reshape your data so that samples are rows and features are columns."
            )
        check_numeric_dtype(name, dtype)
        if min(shape) < 0:
            raise InputError(f"{name} declares the shape {shape}, with a negative length.")
        if max(shape) > MAX_LENGTH:
            raise InputError(
                f"{name} has shape {shape}. The length of an axis must be at most {MAX_LENGTH:,}."
            )
        self.name = name
        self.dtype = dtype
        self.is_transposed = is_transposed
        self.file_shape = int(shape[0]), int(shape[1])

    def with_name(self, name: str) -> Self:
        """Return a shallow copy that has `name` in messages."""
        source = copy.copy(self)
        source.name = name
        return source

    def with_dtype(self, dtype: np.dtype) -> Self:
        """Return a shallow copy that reports `dtype` instead of the type of the stored values."""
        source = copy.copy(self)
        source.dtype = dtype
        return source

    def with_missing_value_message(self, message: str | None) -> Self:
        """Return a shallow copy that reports `message` if it is read without `allow_missing`."""
        source = copy.copy(self)
        source.missing_value_message = message
        return source

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of samples and of features."""
        return self.file_shape[::-1] if self.is_transposed else self.file_shape

    @property
    def member_boundaries(self) -> np.ndarray:
        """The index of the first sample of each concatenated input, then the sample count."""
        return np.array([0, self.shape[0]])

    def get_bytes_per_value(self, dtype: np.dtype, index_bytes: int = 4) -> float:
        """Return the size of one stored value in a block of `dtype`, with its sparse index."""
        if self.encoding:
            return self.encoding.bytes_per_call
        return dtype.itemsize + (index_bytes if self.is_sparse else 0)

    def create_validator(
        self, by_columns: bool, dtype: np.dtype, allow_missing: bool = False
    ) -> BlockValidator:
        """Return the validator for blocks of the file's rows, or of its columns if `by_columns`."""
        if self.missing_value_message and not allow_missing:
            raise InputError(f"{self.missing_value_message}. {MISSING_VALUE_REMEDY}")
        column_count = self.file_shape[0 if by_columns else 1]
        return BlockValidator(
            self.name, column_count, by_columns, self.is_transposed, dtype, allow_missing
        )

    def should_read_by_columns(
        self, request: ReadRequest, chunk_shape: tuple[int, ...], itemsize: float
    ) -> bool:
        """Return whether to partition a chunked array by the columns of the file.

        The requested orientation is used, unless one slab of chunks in that orientation exceeds
        `request.worker_bytes` and a slab in the other is much smaller.
        """
        by_columns = request.feature_major != self.is_transposed
        if request.force_orientation:
            return by_columns
        row_count, column_count = self.file_shape
        row_slab_values = min(chunk_shape[0], row_count) * column_count
        column_slab_values = min(chunk_shape[1], column_count) * row_count
        requested_values = column_slab_values if by_columns else row_slab_values
        alternative_values = row_slab_values if by_columns else column_slab_values
        exceeds_memory = requested_values * itemsize > request.worker_bytes
        if exceeds_memory and 4 * alternative_values < requested_values:
            return not by_columns
        return by_columns

    def count_unwritten_chunks(self) -> int:
        """Return the number of absent chunks, which were either all fill values or lost."""
        return 0

    @abstractmethod
    def create_layout(self, request: ReadRequest) -> PartitionLayout:
        """Divide the matrix into partitions that satisfy `request`."""
