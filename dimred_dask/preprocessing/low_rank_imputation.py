"""The transform of ``missing="em"``, which imputes each sample from its observed values."""

from dataclasses import dataclass

import numpy as np

from ..blocks import FLOAT64, IndexedBlock
from ..blocks.imputed import ImputedBlock
from ..kernels.triangles import count_triangle_entries, unpack_triangles
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.context import AnnotationTransform
from ..matrix.transforms import Transform
from ..reductions import Scaling, SumBySample, compute_partial_scores
from ..reductions.observed_products import (
    BATCH_TASK_BYTES,
    compute_batch_size,
    sum_observed_outer_products,
)
from .step import estimate_large_state_bytes, reduce_large_state

_LOADING_COPIES = 3  # For a sample-major block: reordered, unscaled and standardized.


@dataclass(frozen=True)
class ImputeLowRank(AnnotationTransform):
    """Replaces missing values by those of the model (x − center) · scale ≈ loadings · s.

    With W the `loadings` of a sample's observed features, its scores s solve the ridge regression
    (WᵀW + `ridge` · I) s = Wᵀ (x − center) · scale. They are multiplied by `shrinkage`.
    """

    center: np.ndarray
    scale: np.ndarray
    loadings: np.ndarray  # A row for each feature.
    ridge: float
    shrinkage: np.ndarray  # One factor for each column of `loadings`.
    iteration_count: int

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        """Impute a sample-major block."""
        sample_count = len(indexed_block.samples)
        if not indexed_block.block.count_missing(indexed_block.sample_axis).sum.any():
            return indexed_block
        batch_size = compute_batch_size(len(self.shrinkage))
        scores = [
            self._solve(self._sum_equations(indexed_block.slice_rows(start, start + batch_size)))
            for start in range(0, sample_count, batch_size)
        ]
        return self.impute(indexed_block, np.concatenate(scores))

    def bind_samples(self, context: ExecutionContext, matrix: TransformedMatrix) -> Transform:
        if not matrix.feature_major:
            return self
        sample_count = matrix.source.shape[0]
        reduction = SumBySample(self._sum_equations, sample_count, self._term_count)
        equations = reduce_large_state(context, matrix, "imputing", reduction)
        batch_size = compute_batch_size(len(self.shrinkage))
        batches = np.split(equations, range(batch_size, sample_count, batch_size))
        return _BoundImputation(self, np.concatenate(list(map(self._solve, batches))))

    def estimate_bytes(self, matrix: TransformedMatrix) -> int:
        """Return the peak bytes of applying the transform to `matrix`, excluding its blocks."""
        task_bytes = BATCH_TASK_BYTES + _LOADING_COPIES * self.loadings.nbytes
        if not matrix.feature_major:
            return matrix.max_concurrency * task_bytes
        state_bytes = FLOAT64.itemsize * matrix.source.shape[0] * self._term_count
        return matrix.max_concurrency * BATCH_TASK_BYTES + estimate_large_state_bytes(state_bytes)

    @property
    def _term_count(self) -> int:
        return len(self.shrinkage) + count_triangle_entries(len(self.shrinkage))

    def impute(self, indexed_block: IndexedBlock, scores: np.ndarray) -> IndexedBlock:
        """Return `indexed_block` with the values that the `scores` of its samples predict."""
        features = indexed_block.features
        block = ImputedBlock(
            indexed_block.block,
            indexed_block.feature_axis,
            self.center[features],
            self.loadings[features] / self.scale[features, None],
            scores,
        )
        return indexed_block.with_block(block)

    def _sum_equations(self, indexed_block: IndexedBlock) -> np.ndarray:
        """Return each sample's right-hand side, followed by the triangle of WᵀW."""
        # Filled with the center, a missing value adds nothing to the right-hand side.
        filled = indexed_block.block.fill_missing(self.center[indexed_block.features])
        right_hand_sides = compute_partial_scores(
            self.loadings, Scaling(self.center, self.scale), indexed_block.with_block(filled)
        )
        grams = sum_observed_outer_products(self.loadings, indexed_block)
        return np.hstack([right_hand_sides, grams])

    def _solve(self, equations: np.ndarray) -> np.ndarray:
        rank = len(self.shrinkage)
        grams = unpack_triangles(equations[:, rank:]) + self.ridge * np.eye(rank)
        return np.linalg.solve(grams, equations[:, :rank, None])[..., 0] * self.shrinkage


@dataclass(frozen=True)
class _BoundImputation(Transform):
    """An `ImputeLowRank` for feature-major blocks, with the scores of all source samples."""

    transform: ImputeLowRank
    scores: np.ndarray

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        return self.transform.impute(indexed_block, self.scores[indexed_block.samples])

    def to_serializable(self) -> Transform:
        return self.transform
