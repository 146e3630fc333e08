"""The reconstruction of a matrix from its leading components, and its error."""

from functools import partial
from typing import Any

import numpy as np

from ..blocks import COLUMNS, FLOAT64, IndexedBlock
from ..matrix import ExecutionContext, TransformedMatrix
from ..reductions import CollectReduction, Scaling
from ..reductions.products import select_operand_rows

_CHUNK_VALUES = 1 << 22  # The maximum number of values in a chunk of the reconstruction.
# A residual below this fraction of the total suffers from cancellation if it is computed by
# subtraction.
_MIN_RESIDUAL_FRACTION = 1e-6


def rechunk_scores(scores: Any, feature_count: int) -> Any:
    """Return `scores` as a Dask array chunked to bound the size of each reconstructed chunk."""
    from dask.array.core import asarray

    from ..readers.dask_arrays import to_graph_array

    return asarray(to_graph_array(scores)).rechunk((max(1, _CHUNK_VALUES // feature_count), -1))


def compute_residual_sum_of_squares(
    context: ExecutionContext, matrix: TransformedMatrix, components: np.ndarray, scaling: Scaling
) -> tuple[float, float]:
    """Return ‖A − A·VVᵀ‖²_F and ‖A‖²_F of a sample-major matrix, for orthonormal V, in one pass."""
    vectors = np.ascontiguousarray(components.T, FLOAT64)
    reduction = CollectReduction(partial(_compute_block_squares, vectors, scaling))
    residual, total = np.sum(context.reduce(matrix, "residuals", reduction), axis=0).tolist()
    return residual, total


def _compute_block_squares(
    vectors: np.ndarray, scaling: Scaling, indexed_block: IndexedBlock
) -> tuple[float, float]:
    affine = scaling.to_affine(indexed_block)
    block_vectors = select_operand_rows(indexed_block, vectors)
    center, scale = (vector[indexed_block.features] for vector in scaling.to_vectors(len(vectors)))
    total = indexed_block.block.compute_moments(COLUMNS).standardize(center, scale).sum_of_squares
    scores = indexed_block.block.matmat(affine, block_vectors)
    residual = total - float(np.sum(scores**2))
    if len(block_vectors) != len(vectors) or not residual > _MIN_RESIDUAL_FRACTION * total:
        residual = sum(
            float(np.sum((tile - scores[rows] @ block_vectors.T) ** 2))
            for rows, tile in indexed_block.block.iter_tiles(affine, FLOAT64)
        )
    return residual, total
