"""Statistics of each batch of samples, all from one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..blocks import IndexedBlock, Moments
from ..errors import InputError
from ..execution import Reduction
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.transforms import Transform, compose_transforms
from ..reductions import FusedReduction, MappedReduction
from .covariates import read_batches
from .step import reduce_large_state


@dataclass(frozen=True)
class _SelectBatch(Transform):
    codes: np.ndarray
    batch_index: int

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return indexed_block.select_samples(self.codes[indexed_block.samples] == self.batch_index)


@dataclass(frozen=True)
class BatchedMatrix:
    """A matrix whose samples are divided into batches."""

    matrix: TransformedMatrix
    codes: np.ndarray | None  # The batch of each of the source's samples; None for one batch.
    batch_count: int

    def reduce_batches(
        self,
        context: ExecutionContext,
        name: str,
        create_reduction: Callable[[int], Reduction[Any, Any]],
    ) -> list[Any]:
        """Return the result of `create_reduction(batch_index)` for each batch, from one pass."""
        if self.codes is None:
            return [context.reduce(self.matrix, name, create_reduction(0))]
        reductions = (
            MappedReduction(
                compose_transforms((_SelectBatch(self.codes, index),)), create_reduction(index)
            )
            for index in range(self.batch_count)
        )
        return reduce_large_state(context, self.matrix, name, FusedReduction(*reductions))

    def compute_moments(self, context: ExecutionContext) -> list[Moments]:
        if self.codes is None:
            return [context.compute_moments(self.matrix)]
        return self.reduce_batches(
            context, "statistics by batch", lambda _: context.create_moments_reduction(self.matrix)
        )


def split_into_batches(
    context: ExecutionContext, matrix: TransformedMatrix, batch_key: str | None
) -> BatchedMatrix:
    """Divide the samples by their annotation `batch_key`. None gives one batch."""
    if batch_key is None:
        return BatchedMatrix(matrix, None, 1)
    batches = read_batches(context, matrix, batch_key)
    if batches.sizes.min() < 2:
        raise InputError(
            f"{matrix.source.name}: the {batch_key} '{batches.levels[batches.sizes.argmin()]}' has "
            "one sample, so it has no variance. Remove it, or merge that batch with another."
        )
    mask = context.compute_sample_mask(matrix)
    codes = np.full(matrix.source.shape[0], -1, np.int16)
    codes[slice(None) if mask is None else mask] = batches.codes
    return BatchedMatrix(matrix, codes, len(batches.levels))
