"""The sampled Gram matrix (DIMSUM; Zadeh and Carlsson 2013), with one draw for each entry.

With each column scaled by its largest magnitude, an entry of column j is kept with probability
min(1, √γ/‖c_j‖) and divided by it. Products of two columns are then unbiased, and the exact sparse
kernel computes them. The diagonal is known from the norms.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..blocks import FLOAT64, IndexedBlock, SparseBlock
from ..reductions import CollectReduction, FusedReduction, GramReduction, Scaling
from ..reductions.column_statistics import (
    ColumnStatistics,
    ColumnStatisticsReduction,
    count_products,
)
from .context import ExecutionContext
from .matrix import TransformedMatrix
from .transforms import Transform


@dataclass(frozen=True)
class SampleEntries(Transform):
    """Keeps each entry of a sample-major block with its feature's probability, and rescales it."""

    probabilities: np.ndarray
    seed: int

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        key = np.random.SeedSequence(self.seed).generate_state(1, np.uint64)[0]
        block = SparseBlock.from_block(indexed_block.block).sample_entries(
            indexed_block.samples, self.probabilities, key
        )
        return indexed_block.with_block(block)


@dataclass(frozen=True)
class SampledMatrix:
    """A random sample of the entries of a sample-major matrix."""

    matrix: TransformedMatrix
    columns: ColumnStatistics  # The statistics of all entries.
    gamma: float | None  # None if every entry is kept.

    def compute_gram(self, context: ExecutionContext) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the estimated Gram matrix of the unscaled values and its report, from one pass."""
        gram = GramReduction(context.backend, self.matrix.feature_count, FLOAT64, Scaling())
        fused = FusedReduction(gram, CollectReduction(count_products))
        state, product_counts = context.reduce(self.matrix, "Gram matrix", fused)
        np.fill_diagonal(state.matrix, self.columns.norms**2)
        return state.matrix, self.create_report(sum(product_counts))

    def create_report(self, product_count: int) -> dict[str, Any]:
        """Return `report["sampling"]` for a computation of `product_count` products."""
        exact_count = self.columns.product_count
        saved_fraction = 1 - product_count / exact_count if exact_count else 0.0
        return {"gamma": self.gamma, "products": product_count, "products_saved": saved_fraction}


def sample_entries(
    context: ExecutionContext, matrix: TransformedMatrix, gamma: float | None, seed: int
) -> SampledMatrix:
    """Return a sample of `matrix` with oversampling `gamma`. The column norms take one pass."""
    columns = context.reduce_with_moments(matrix, "column norms", ColumnStatisticsReduction())
    context.check_magnitudes(matrix)
    if gamma is not None:
        norms = np.where(columns.norms > 0, columns.norms, 1)
        probabilities = np.minimum(1, math.sqrt(gamma) * (columns.max_abs / norms))
        matrix = context.append_transform(matrix, SampleEntries(probabilities, seed))
    return SampledMatrix(matrix, columns, gamma)
