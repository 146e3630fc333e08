"""Vertical concatenation of matrices."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from ..blocks import DosageBlock, GenotypeBlock, IndexedBlock, SparseBlock
from ..blocks.indexed_block import coalesce_blocks
from ..storage.labels import STRING_DTYPE, Column, Labels
from ..stored_fields import stored_as
from .feature_alignment import compute_mask_indices, mark_matched_features
from .labeled_matrix import LabeledMatrix
from .source import PartitionLayout, ReadRequest, Source
from .stacked_labels import stack_labels

_MAX_COALESCED_BYTES = 1 << 23
_MAX_BYTES_PER_VALUE = 12  # A float64 value and its int32 index.


@dataclass(frozen=True)
class Alignment:
    """Reorders the features of sample-major blocks to those of a target matrix.

    Attributes
    ----------
    new_indices
        The target index of each input feature, or -1 to drop it.
    fill_values
        The value of each target feature that is absent from the input, and 0 for the others.
    is_swapped
        A mask of the input variants that count the other allele.
    """

    new_indices: Column = field(metadata=stored_as("numbers"))
    fill_values: np.ndarray = field(metadata=stored_as("fill"))
    is_swapped: np.ndarray | None = field(default=None, metadata=stored_as("swapped"))

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        """Return `indexed_block` with the features of the target matrix."""
        block = indexed_block.block
        if self.is_swapped is not None and isinstance(block, GenotypeBlock):
            block = block.swap_alleles(self.is_swapped)
        block = block.reindex_columns(self.new_indices[:], self.fill_values)
        return IndexedBlock(block, indexed_block.samples, np.arange(len(self.fill_values)), False)


@dataclass(frozen=True)
class StackMember:
    """One input of a stacked matrix."""

    name: str
    data: LabeledMatrix  # Must support sample-major reads, and must not be a Dask array.
    alignment: Alignment | None = None


def restrict_to_shared_features(
    members: list[StackMember], features: Labels
) -> tuple[list[StackMember], Labels]:
    """Return `members` and `features`, restricted to the features that every member has."""
    if not any(member.alignment for member in members):
        return members, features
    identity = np.arange(features.size)
    matches = [
        member.alignment.new_indices[:] if member.alignment else identity for member in members
    ]
    is_shared = np.ones(features.size, bool)
    for indices in matches:
        is_shared &= mark_matched_features(indices, features.size)
    if is_shared.all():
        return members, features
    shared_indices = compute_mask_indices(is_shared)
    fill = np.zeros(is_shared.sum())
    aligned_members = [
        replace(member, alignment=Alignment(shared_indices[indices], fill))
        for member, indices in zip(members, matches, strict=True)
    ]
    return aligned_members, features.load_subset(is_shared)


def stack_members(
    name: str,
    members: Sequence[StackMember],
    features: Labels,
    origin_key: str,
    suffix_all: bool = False,
) -> LabeledMatrix:
    """Concatenate `members` along the samples. `stack_labels` describes the last two options."""
    starts = np.cumsum([0, *(member.data.shape[0] for member in members)])
    member_labels = [member.data.samples for member in members]
    member_names = np.array([member.name for member in members], STRING_DTYPE)
    samples = stack_labels(member_labels, member_names, starts, origin_key, suffix_all)
    return LabeledMatrix(_StackedSource(name, members, starts, features.size), samples, features)


class _StackedSource(Source):
    """The sources of `members`, whose first samples have the indices `starts`."""

    in_memory = False

    def __init__(
        self, name: str, members: Sequence[StackMember], starts: np.ndarray, feature_count: int
    ) -> None:
        sources = [member.data.source for member in members]
        dtype = np.result_type(*{source.dtype for source in sources})
        super().__init__(name, (starts[-1], feature_count), dtype, is_transposed=False)
        self._members = members
        self._starts = starts
        self.is_compressed = all(source.is_compressed for source in sources)
        self.is_sparse = any(source.is_sparse for source in sources)
        encodings = {source.encoding for source in sources}
        self.encoding = DosageBlock if DosageBlock in encodings else sources[0].encoding
        if self.encoding:
            self.nnz = int(starts[-1]) * feature_count
        else:
            self.nnz = sum(source.nnz for source in sources)

    @property
    def member_boundaries(self) -> np.ndarray:
        return self._starts

    def count_unwritten_chunks(self) -> int:
        return sum(member.data.source.count_unwritten_chunks() for member in self._members)

    def create_layout(self, request: ReadRequest) -> PartitionLayout:
        sample_count = self.shape[0]
        coalesced_bytes = min(_MAX_COALESCED_BYTES, request.worker_bytes // 8)
        max_rows = min(request.max_partition_rows, math.ceil(sample_count / request.worker_count))
        block_type = SparseBlock if self.is_sparse else self.encoding
        groups: list[list[_MemberPartition]] = []
        group_starts: list[int] = []
        block_bytes = 0
        buffer_bytes = 0
        for member, offset in zip(self._members, self._starts, strict=False):
            source = member.data.source
            worker_count = math.ceil(request.worker_count * source.shape[0] / sample_count)
            layout = source.create_layout(
                replace(
                    request, worker_count=worker_count, feature_major=False, force_orientation=True
                )
            )
            is_copied = member.alignment is not None or source.is_sparse != self.is_sparse
            block_bytes = max(block_bytes, layout.block_bytes * (2 if is_copied else 1))
            buffer_bytes = max(buffer_bytes, layout.buffer_bytes)
            is_small = layout.block_bytes < coalesced_bytes // 2
            bounds = zip(layout.partitions, layout.boundaries, layout.boundaries[1:], strict=False)
            for partition, start, stop in bounds:
                if not groups or offset + stop - group_starts[-1] > max_rows:
                    groups.append([])
                    group_starts.append(offset + start)
                groups[-1].append(
                    _MemberPartition(partition, int(offset), member.alignment, block_type, is_small)
                )
        # Each block has a fixed cost in a pass, so the blocks of small members are coalesced.
        partitions = []
        for group in groups:
            small_count = sum(partition.has_small_blocks for partition in group)
            partitions.append(_StackedPartition(group, coalesced_bytes if small_count > 1 else 0))
        if any(partition.coalesced_bytes for partition in partitions):
            total_bytes = _MAX_BYTES_PER_VALUE * self.nnz
            block_bytes = max(block_bytes, min(coalesced_bytes, total_bytes))
        return PartitionLayout(
            partitions,
            np.array([*group_starts, sample_count]),
            feature_major=False,
            block_bytes=block_bytes,
            buffer_bytes=buffer_bytes,
        )


@dataclass(frozen=True)
class _MemberPartition:
    """A partition of one member, converted to the features and block type of the stack."""

    blocks: Iterable[IndexedBlock]
    sample_offset: int
    alignment: Alignment | None
    block_type: type[SparseBlock | GenotypeBlock] | None
    has_small_blocks: bool

    def __iter__(self) -> Iterator[IndexedBlock]:
        for indexed_block in self.blocks:
            if self.alignment:
                indexed_block = self.alignment(indexed_block)
            block = (
                self.block_type.from_block(indexed_block.block)
                if self.block_type
                else indexed_block.block
            )
            sample_indices = indexed_block.samples + self.sample_offset
            yield replace(indexed_block.with_block(block), samples=sample_indices)


@dataclass(frozen=True)
class _StackedPartition:
    """Consecutive member partitions that one task reads."""

    member_partitions: list[_MemberPartition]
    coalesced_bytes: int  # The target size of a block, or 0 to leave the blocks unchanged.

    def __iter__(self) -> Iterator[IndexedBlock]:
        blocks = chain.from_iterable(self.member_partitions)
        return coalesce_blocks(blocks, self.coalesced_bytes) if self.coalesced_bytes else blocks
