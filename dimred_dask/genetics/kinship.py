"""The search for related pairs among all samples, in tiles that fit the memory budget.

The first pass caches the hard calls with a row for each sample. The second pass compares each tile
of samples with each other tile, and keeps only the pairs whose kinship exceeds the cutoff.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, combinations_with_replacement, groupby, islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from dask.task_spec import Task

from ..blocks import COLUMNS, IndexedBlock, PackedGenotypeBlock
from ..blocks.indexed_block import coalesce_blocks
from ..errors import BudgetError
from ..execution import PartitionSet, Reduction
from ..execution.cache import CachedPartition, cache_partition
from ..execution.graphs import Graph
from ..execution.workers import check_cancelled
from ..kernels import kinship, linkage, packed
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.block_source import add_gather_task
from ..matrix.transforms import BlockFunction
from .hard_calls import convert_to_hard_calls, count_genotypes

# Two sample indices, the first below the second, and their kinship coefficient.
PAIR_DTYPE = np.dtype([("first", np.int32), ("second", np.int32), ("kinship", np.float64)])

_VARIANTS_PER_WORD = 64
_WORD_BYTES = packed.ROW_BYTES  # The packed calls that give one word of each bit plane.
# For each sample and word of a tile: three bit planes of two tiles and of the tile that is being
# read, and the packed calls of that tile.
_TILE_BYTES_PER_WORD = 3 * 3 * 8 + _WORD_BYTES
_TILE_BYTES_PER_PAIR = 96  # The coefficient, and the record and indices of a related pair.
_MAX_TILE_SAMPLES = 1024
_MIN_TILE_SAMPLES = 128  # Smaller tiles are used only if the budget requires them.
_TASKS_PER_THREAD = 8
# For each related pair: its record, its copies while merging, and the graph of `select_unrelated`.
_BYTES_PER_RELATED_PAIR = 128
# The fraction of the unused budget for each of the cache, the tiles and the related pairs.
_BUDGET_FRACTION = 1 / 4
_CUTOFF_MARGIN = 1e-9  # Keeps rounding in the early rejection from losing a pair at the cutoff.


def find_related_pairs(
    context: ExecutionContext, matrix: TransformedMatrix, cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs with a kinship above `cutoff`, and the samples without heterozygous calls.

    `matrix` must be feature-major. The pairs are a sorted array of `PAIR_DTYPE`. All indices count
    the samples of the source.
    """
    context.compute_sample_mask(matrix)  # Raises if the filters left no sample.
    search = partial(_search_all_tiles, context, matrix, cutoff)
    identity = matrix.compose_pending_transforms(), cutoff
    table, homozygous_samples = context.load_or_compute_pass(matrix, "kinship", identity, search)
    pairs = np.empty(len(table), PAIR_DTYPE)
    pairs["first"], pairs["second"], pairs["kinship"] = table.T
    return pairs, homozygous_samples


def _search_all_tiles(
    context: ExecutionContext, matrix: TransformedMatrix, cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    sample_count, variant_count = context.get_shape(matrix)
    concurrency = matrix.max_concurrency
    unused_bytes = context.budget.available_bytes - matrix.blocks.cached_bytes
    reader_bytes = concurrency * context.estimate_reader_bytes(matrix)
    cache_limit_bytes = context.limit_broadcast_cache(
        "Computing kinship coefficients",
        int(_BUDGET_FRACTION * max(unused_bytes - reader_bytes, 0)),
        int(PackedGenotypeBlock.bytes_per_call * sample_count * variant_count),
    )
    partitions = matrix.blocks.partitions
    store = partial(
        _cache_sample_rows,
        matrix.compose_pending_transforms(),
        matrix.blocks.block_bytes,
        cache_limit_bytes / len(partitions.partitions),
        context.scratch_directory,
    )
    cache = context.map_partitions("transposing", partitions, store, concurrency)

    limit_bytes = int(_BUDGET_FRACTION * max(unused_bytes, 0))
    tile_size = _select_tile_size(sample_count, variant_count, concurrency, limit_bytes)
    tile_pair_count = math.comb(math.ceil(sample_count / tile_size) + 1, 2)
    task_count = min(tile_pair_count, _TASKS_PER_THREAD * concurrency)
    bounds = np.linspace(0, tile_pair_count, task_count + 1).round().astype(int).tolist()
    graph = Graph()
    cached_partitions = add_gather_task(graph, cache)
    tasks = [
        Task(None, _TilePairs, cached_partitions, sample_count, tile_size, start, stop)
        for start, stop in pairwise(bounds)
    ]
    reduction = _RelatedPairReduction(
        matrix.source.name, cutoff, limit_bytes // _BYTES_PER_RELATED_PAIR
    )
    return context.reduce_partitions(
        "kinship", PartitionSet(tasks, reads_input=False, graph=graph), reduction, concurrency
    )


def _select_tile_size(
    sample_count: int, variant_count: int, concurrency: int, limit_bytes: int
) -> int:
    """Return the number of samples per tile, for `concurrency` tasks within `limit_bytes`."""
    # This size gives each thread about `_TASKS_PER_THREAD` pairs of tiles.
    balanced_size = math.ceil(sample_count / math.sqrt(2 * _TASKS_PER_THREAD * concurrency))
    tile_size = min(max(balanced_size, _MIN_TILE_SAMPLES), _MAX_TILE_SAMPLES)
    row_bytes = _TILE_BYTES_PER_WORD * math.ceil(variant_count / _VARIANTS_PER_WORD)
    while tile_size > 1:
        if concurrency * tile_size * (row_bytes + _TILE_BYTES_PER_PAIR * tile_size) <= limit_bytes:
            break
        tile_size //= 2
    return tile_size


def _cache_sample_rows(
    apply_transforms: BlockFunction,
    block_bytes: int,
    memory_limit_bytes: float,
    spill_directory: Path | None,
    partition: Iterable[IndexedBlock],
) -> CachedPartition:
    """Store the hard calls of a feature-major `partition` as sample-major blocks."""
    hard_calls = (
        indexed_block.with_block(convert_to_hard_calls(indexed_block.block))
        for indexed_block in chain.from_iterable(map(apply_transforms, partition))
    )
    sample_rows = map(_sort_and_transpose, coalesce_blocks(hard_calls, block_bytes))
    return cache_partition(sample_rows, memory_limit_bytes, spill_directory)


def _sort_and_transpose(indexed_block: IndexedBlock) -> IndexedBlock:
    """Return a sample-major block whose variants are sorted by descending heterozygosity.

    Those variants add the most to the distance between unrelated samples, so this order lets the
    kernel reject a pair without reading the rare variants. In place of feature indices, the block
    has the count of heterozygous calls of each variant.
    """
    calls = indexed_block.block
    assert isinstance(calls, PackedGenotypeBlock)
    heterozygous_counts = count_genotypes(calls)[:, 0]
    order = np.argsort(-heterozygous_counts, kind="stable")
    transposed = packed.allocate_packed(*calls.shape[::-1])
    packed.transpose(calls.encoded[order], transposed)
    block = PackedGenotypeBlock(transposed, len(order), COLUMNS)
    return IndexedBlock(block, indexed_block.samples, heterozygous_counts[order], False)


@dataclass(frozen=True)
class _Tile:
    """The calls of consecutive samples at all variants."""

    samples: np.ndarray
    planes: np.ndarray
    heterozygous_counts: np.ndarray


@dataclass(frozen=True)
class _TilePairs:
    """The pairs of tiles with the indices from `start` to `stop`, which one task compares."""

    cached_partitions: list[CachedPartition]
    sample_count: int
    tile_size: int
    start: int
    stop: int

    def __iter__(self) -> Iterator[tuple[_Tile, _Tile]]:
        # The highest count of heterozygous calls among the variants of each word.
        max_counts = [
            indexed_block.features[::_VARIANTS_PER_WORD].copy()
            for indexed_block in chain.from_iterable(self.cached_partitions)
        ]
        # Each block is sorted separately, so this merges their words into one descending order.
        word_order = np.argsort(-np.concatenate(max_counts), kind="stable")
        tile_starts = range(0, self.sample_count, self.tile_size)
        start_pairs = islice(combinations_with_replacement(tile_starts, 2), self.start, self.stop)
        for first_start, group in groupby(start_pairs, itemgetter(0)):
            first_tile = self._read_tile(first_start, word_order)
            for _, second_start in group:
                if second_start == first_start:
                    yield first_tile, first_tile
                else:
                    yield first_tile, self._read_tile(second_start, word_order)

    def _read_tile(self, start: int, word_order: np.ndarray) -> _Tile:
        check_cancelled()
        rows = slice(start, min(start + self.tile_size, self.sample_count))
        row_count = rows.stop - start
        words = np.empty((row_count, len(word_order)), f"V{_WORD_BYTES}")
        offset = 0
        for indexed_block in chain.from_iterable(self.cached_partitions):
            block_words = indexed_block.block.to_arrays()[0][rows].view(words.dtype)
            words[:, offset : offset + block_words.shape[1]] = block_words
            offset += block_words.shape[1]
        words = words.take(word_order, axis=1)
        planes = np.empty((row_count, 3, len(word_order)), np.uint64)
        sums = np.empty((row_count, 3), np.int64)
        # The padding is the same homozygous call in every sample, so it affects no coefficient.
        valid_mask = np.full(2 * len(word_order), np.iinfo(np.uint64).max, np.uint64)
        linkage.compute_bit_planes(words.view(np.uint64), valid_mask, planes, sums)
        heterozygous_counts = sums[:, linkage.CALL_COUNT] - sums[:, linkage.SUM_SQUARES]
        return _Tile(indexed_block.samples[rows].copy(), planes, heterozygous_counts)


# The results of `find_related_pairs`. The pairs are rows of floats, which a checkpoint can store.
type _PairState = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _RelatedPairReduction(Reduction[_PairState, _PairState]):
    """Collects the related pairs. Its partitions yield pairs of tiles instead of blocks."""

    source_name: str
    cutoff: float
    max_pair_count: int

    def start(self) -> _PairState:
        return np.empty((0, 3)), np.empty(0, np.int64)

    def update(self, state: _PairState, indexed_block: Any) -> _PairState:
        first, second = indexed_block
        factor = 2 - 4 * self.cutoff + _CUTOFF_MARGIN
        kinships = np.empty((len(second.samples), len(first.samples)))
        kinship.compute_high_kinships(
            second.planes,
            first.planes,
            factor * second.heterozygous_counts,
            factor * first.heterozygous_counts,
            first is second,
            kinships,
        )
        rows, columns = np.nonzero(kinships > self.cutoff)
        pairs = np.column_stack(
            [first.samples[columns], second.samples[rows], kinships[rows, columns]]
        )
        homozygous_samples = first.samples[(first.heterozygous_counts == 0) & (first is second)]
        return self.merge(state, (pairs, homozygous_samples))

    def merge(self, left: _PairState, right: _PairState) -> _PairState:
        if len(left[0]) + len(right[0]) > self.max_pair_count:
            raise BudgetError(
                f"{self.source_name}: more than {self.max_pair_count:,} pairs of samples have a "
                f"kinship above {self.cutoff:g}, which exceeds the memory budget. Raise "
                "--king-cutoff (0.0884 removes relatives up to the second degree), or --memory."
            )
        return np.concatenate([left[0], right[0]]), np.concatenate([left[1], right[1]])

    def finish(self, state: _PairState) -> _PairState:
        pairs, homozygous_samples = state
        return pairs[np.lexsort((pairs[:, 1], pairs[:, 0]))], homozygous_samples
