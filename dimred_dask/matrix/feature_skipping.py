"""Restricts the partitions of an input to the features that its transforms keep."""

from dataclasses import replace

import numpy as np

from ..readers.source import Source
from .block_source import BlockSource
from .transforms import AlignFeatures, ReindexFeatures, Transform


def skip_dropped_features(
    source: Source, blocks: BlockSource, transforms: tuple[Transform, ...]
) -> BlockSource:
    """Return `blocks` without the features that `transforms` drop, if `source` can skip them.

    The remaining features keep their indices in the source, so `transforms` still apply.
    """
    if not (source.can_skip_features and blocks.partitions.reads_input):
        return blocks
    source_indices = output_indices = np.arange(source.shape[1])
    for transform in transforms:
        if isinstance(transform, AlignFeatures):
            break
        if isinstance(transform, ReindexFeatures):
            output_indices = transform.new_indices[output_indices]
            is_kept = output_indices >= 0
            source_indices, output_indices = source_indices[is_kept], output_indices[is_kept]
    partitions = [
        partition.select_features(source_indices) for partition in blocks.partitions.partitions
    ]
    return replace(blocks, partitions=replace(blocks.partitions, partitions=partitions))
