"""Writes a matrix to AnnData in Zarr, and identifies its rows by hashes of their values."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..blocks import GenotypeBlock, IndexedBlock, PackedGenotypeBlock, SparseBlock
from ..errors import InputError
from ..execution import Reduction
from ..matrix import SAMPLES, ExecutionContext, TransformedMatrix
from ..matrix.inputs import check_size, create_matrix
from ..matrix.memory import limit_concurrency
from ..readers.labeled_matrix import LabeledMatrix
from ..reductions import CollectReduction, FusedReduction
from ..reductions.data_profile import IntegerProfile
from ..reductions.zarr_output import ArraySlice, ZarrWriteReduction
from ..results.anndata_writer import AnnDataWriter

_NARROW_DTYPE = np.dtype(np.uint16)
_MAX_NARROW_VALUE = np.iinfo(np.uint16).max

# The constants below come from measurements of peak memory.
_PROFILE_SAMPLE_BYTES = 48  # Each row's key and length, and `indptr`, with their copies.
_CHUNK_COPIES = 5  # A writer holds a chunk's input pieces, the whole chunk and its encodings.
_CHUNK_WRITER_BYTES = _CHUNK_COPIES * 8_000_000
_UNPACKED_BLOCK_COPIES = 12  # Genotypes are written unpacked.
_TRANSPOSED_FEATURE_BYTES = 48


@dataclass(frozen=True)
class StoragePlan:
    """The untransformed input, with a concurrency at which the chunk writers fit the budget."""

    matrix: TransformedMatrix
    cache_limit_bytes: int

    def load_rows(self, context: ExecutionContext) -> TransformedMatrix:
        """Return the matrix in sample-major blocks, cached if they fit."""
        matrix = self.matrix
        is_lazy = not matrix.feature_major and not matrix.source.in_memory
        if is_lazy and matrix.input_bytes <= self.cache_limit_bytes:
            return context.cache(matrix, self.cache_limit_bytes)
        return context.ensure_major_axis(matrix, SAMPLES, self.cache_limit_bytes)


def plan_storage(
    context: ExecutionContext, data: LabeledMatrix, profiles_rows: bool = False
) -> StoragePlan:
    """Plan to store `data`. With `profiles_rows`, dense data also gets a `RowProfile`."""
    check_size(data)
    if data.source.is_sparse or profiles_rows:
        context.reserve_memory("row profile", _PROFILE_SAMPLE_BYTES * data.shape[0])
    matrix = create_matrix(context, data, keep_packed=True)
    block_copies = _UNPACKED_BLOCK_COPIES if data.source.encoding else 1
    task_bytes = min(_CHUNK_WRITER_BYTES, _CHUNK_COPIES * matrix.input_bytes * block_copies)
    if matrix.feature_major:  # Once transposed, each block has the indices of all features.
        task_bytes += _TRANSPOSED_FEATURE_BYTES * data.shape[1]
    matrix, available_bytes = limit_concurrency(
        context, matrix, "storing it", task_bytes, block_copies=block_copies
    )
    return StoragePlan(matrix, available_bytes // 2)


@dataclass(frozen=True)
class RowProfile:
    """The hash and the length of each row."""

    keys: np.ndarray  # Equal for rows of equal values, in any encoding.
    indptr: np.ndarray  # The CSR row offsets, if the matrix is sparse.


def compute_row_profile(
    context: ExecutionContext, matrix: TransformedMatrix, feature_ids: np.ndarray
) -> RowProfile:
    """Hash the rows in one pass. A feature whose entry in `feature_ids` is negative is omitted."""
    reduction = CollectReduction(partial(_profile_block, feature_ids, matrix.source.is_sparse))
    keys, sizes = zip(*context.reduce(matrix, "identifying rows", reduction), strict=True)
    return RowProfile(np.concatenate(keys), np.concatenate([[0], *sizes]).cumsum())


def _profile_block(
    feature_ids: np.ndarray, is_sparse: bool, indexed_block: IndexedBlock
) -> tuple[np.ndarray, np.ndarray]:
    block = SparseBlock.from_block(indexed_block.block) if is_sparse else indexed_block.block
    return block.hash_rows(feature_ids), block.count_row_entries()


def store_values(
    context: ExecutionContext,
    matrix: TransformedMatrix,
    indptr: np.ndarray | None,
    writer: AnnDataWriter,
    use_narrow_types: bool = False,
    observer: Reduction[Any, Any] | None = None,
) -> Any:
    """Write X from the workers, in one pass. A sparse `matrix` requires its `indptr`.

    With `use_narrow_types`, its indices and its values are each stored as uint16 if all fit.
    Return the result of `observer`, which runs in the same pass.
    """
    encoding = matrix.source.encoding
    reduction: ZarrWriteReduction | FusedReduction
    if encoding:
        array = writer.create_allele_counts(
            np.dtype(np.int8 if encoding is PackedGenotypeBlock else np.float32)
        )
        reduction = ZarrWriteReduction(array, _get_allele_counts)
    elif not matrix.source.is_sparse:
        reduction = ZarrWriteReduction(writer.create_dense(matrix.dtype), _get_dense_rows)
    else:
        assert indptr is not None
        get_entries = partial(_get_sparse_entries, matrix.source.name, indptr)
        index_dtype: np.dtype = np.dtype(np.int32)
        value_dtype = matrix.dtype
        if use_narrow_types:
            if matrix.feature_count - 1 <= _MAX_NARROW_VALUE:
                index_dtype = _NARROW_DTYPE
            if _has_narrow_values(context, matrix):
                value_dtype = _NARROW_DTYPE
        indices, values = writer.create_csr(indptr, index_dtype, value_dtype)
        reduction = FusedReduction(
            ZarrWriteReduction(indices, partial(get_entries, "indices")),
            ZarrWriteReduction(values, partial(get_entries, "values")),
        )
    fused = FusedReduction(reduction, observer or FusedReduction())
    return context.reduce(matrix, "storing rows", fused)[1]


def _has_narrow_values(context: ExecutionContext, matrix: TransformedMatrix) -> bool:
    profile = IntegerProfile(*context.compute_profile(matrix).integer_profile)
    return profile.is_integer and profile.max_value <= _MAX_NARROW_VALUE


def _get_dense_rows(indexed_block: IndexedBlock) -> ArraySlice:
    return int(indexed_block.samples[0]), indexed_block.block.to_dense()


def _get_allele_counts(indexed_block: IndexedBlock) -> ArraySlice:
    assert isinstance(indexed_block.block, GenotypeBlock)
    return int(indexed_block.samples[0]), indexed_block.block.to_allele_counts()


def _get_sparse_entries(
    input_name: str, indptr: np.ndarray, attribute: str, indexed_block: IndexedBlock
) -> ArraySlice:
    block = SparseBlock.from_block(indexed_block.block)
    offsets = indptr[indexed_block.samples[0] : indexed_block.samples[-1] + 2]
    if not np.array_equal(np.diff(offsets), block.count_row_entries()):
        raise InputError(f"{input_name} changed while it was read. Try again once it is complete.")
    return int(offsets[0]), getattr(block, attribute)
