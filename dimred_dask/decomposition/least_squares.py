"""Least-squares scores of samples with missing calls.

Let V be the loadings, x a sample's standardized genotypes, and O its non-missing variants. The
scores s solve the normal equations (V_Oᵀ V_O) s = V_Oᵀ x_O. Each side is computed as the sum over
all variants in the file, minus the terms of the sample's missing calls.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..blocks import FLOAT64, GenotypeBlock, IndexedBlock, MaskedBlock, PackedGenotypeBlock
from ..execution import Reduction
from ..genetics.ascertainment import ReferenceCallCounts
from ..kernels.missing_calls import add_missing_products
from ..kernels.triangles import count_triangle_entries, unpack_triangles
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.transforms import ReindexFeatures
from ..preprocessing.genotypes import FillMissing, FilterByCallRate
from ..preprocessing.scaling import ClipFeatures
from ..reductions import FusedReduction, Scaling, SumBySample, compute_partial_scores
from .model import Model
from .residual_fraction import compute_residual_fractions, compute_squared_norms

# A score is undetermined if its standard error exceeds this many standard deviations of PC1.
_MAX_STANDARD_ERROR = 3
_MIN_EIGENVALUE = 1e-8
_SOLVE_BYTES = 1 << 22  # The size of the normal equations that are solved in one call.


@dataclass(frozen=True)
class LeastSquaresScores:
    """Unwhitened scores, with a row for each sample that the recipe keeps."""

    uncorrected_scores: np.ndarray  # With missing calls filled in, as in the fit.
    scores: np.ndarray  # NaN for a sample whose calls do not determine them.
    gram_diagonals: np.ndarray  # For each sample, the diagonal of V_Oᵀ V_O.
    # The following arrays also have entries for the samples that the recipe drops.
    call_counts: np.ndarray
    residual_fractions: np.ndarray  # Residual / total sum of squares of the standardized calls.


class _MissingCallSums(Reduction[np.ndarray, np.ndarray]):
    """For each sample, the sums of 1, f², f · v and a triangle of vvᵀ over its missing calls.

    f is the fill value of a variant, and v holds its loadings. `sample_indices` are sorted
    sample indices of the input.
    """

    def __init__(
        self, loadings: np.ndarray, fill_values: np.ndarray, sample_indices: np.ndarray
    ) -> None:
        self._loadings = loadings
        self._fill_values = fill_values
        self._sample_indices = sample_indices
        self._shape = len(sample_indices), _count_terms(loadings.shape[1])
        self.state_bytes = FLOAT64.itemsize * self._shape[0] * self._shape[1]

    def start(self) -> np.ndarray:
        return np.zeros(self._shape)

    def update(self, state: np.ndarray, indexed_block: IndexedBlock) -> np.ndarray:
        if not isinstance(indexed_block.block, GenotypeBlock | MaskedBlock):
            return state
        rows = np.searchsorted(self._sample_indices, indexed_block.samples)
        rows[self._sample_indices.take(rows, mode="clip") != indexed_block.samples] = -1
        calls = PackedGenotypeBlock.from_block(indexed_block.block)
        calls = calls if indexed_block.feature_major else calls.transpose()
        loadings = self._loadings[indexed_block.features]
        words = calls.encoded.view(np.uint64)
        add_missing_products(
            words, loadings, self._fill_values[indexed_block.features], rows, state
        )
        return state

    def merge(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return left + right

    def finish(self, state: np.ndarray) -> np.ndarray:
        return state


def compute_least_squares_scores(
    context: ExecutionContext,
    model: Model,
    matrix: TransformedMatrix,
    unimputed_matrix: TransformedMatrix,
    is_present: np.ndarray,
    hom_ref_reduction: ReferenceCallCounts | None,
    available_bytes: int,
) -> LeastSquaresScores:
    """Return the least-squares scores of `matrix`, which has all of the model's transforms.

    `unimputed_matrix` is the same input with only the transforms after which missing calls are
    still identifiable. `is_present` marks the model's variants that the file has. This takes one
    pass, or more if the normal equations exceed `available_bytes`. If `hom_ref_reduction` is set,
    the first pass also counts 0/0 calls, and raises `InputError` if the file has too few of them.
    """
    rank = int(np.count_nonzero(model.singular_values))
    loadings = np.ascontiguousarray(model.components[:rank].T)
    create_sums = partial(_MissingCallSums, loadings, _standardize_fill_values(model))
    # Each concurrent task has a state, and merging two of them allocates a third.
    sample_bytes = FLOAT64.itemsize * _count_terms(rank) * (2 * matrix.max_concurrency + 1)
    batch_size = max(1, available_bytes // sample_bytes)
    source_sample_count = matrix.source.shape[0]

    operand = np.ascontiguousarray(model.components.T, model.score_precision)
    project_block = partial(compute_partial_scores, operand, model.scaling)
    projection = FusedReduction(
        SumBySample(project_block, source_sample_count, len(model.components)),
        SumBySample(partial(_compute_norm_column, model.scaling), source_sample_count, 1),
    )
    first_batch = np.arange(min(batch_size, source_sample_count))
    call_sums = FusedReduction(create_sums(first_batch), hom_ref_reduction or FusedReduction())
    if unimputed_matrix is matrix:
        products, call_results = context.reduce(
            matrix, "scores", FusedReduction(projection, call_sums)
        )
    else:
        products = context.reduce(matrix, "scores", projection)
        call_results = context.reduce(unimputed_matrix, "missing calls", call_sums)
    uncorrected_scores, squared_norms = products[0], products[1][:, 0]
    hom_ref_counts = call_results.pop()
    if hom_ref_reduction is not None:
        hom_ref_reduction.check_counts(hom_ref_counts, matrix)
    kept_mask = context.compute_sample_mask(matrix)
    kept_indices = (
        np.arange(source_sample_count) if kept_mask is None else np.flatnonzero(kept_mask)
    )

    def iterate_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield first_batch, call_results.pop()
        later_indices = kept_indices[kept_indices >= len(first_batch)]
        for start in range(0, len(later_indices), batch_size):
            batch = later_indices[start : start + batch_size]
            yield batch, context.reduce(unimputed_matrix, "missing calls", create_sums(batch))

    present_gram = loadings.T @ loadings - loadings[~is_present].T @ loadings[~is_present]
    min_eigenvalue = max(
        model.residual_variance / (_MAX_STANDARD_ERROR**2 * model.explained_variance.max()),
        _MIN_EIGENVALUE,
    )
    scores = uncorrected_scores.copy()
    gram_diagonals = np.ones_like(scores)
    explained_squares = np.vecdot(scores, scores)
    call_counts = np.full(source_sample_count, is_present.sum(), np.int32)
    solve_size = max(1, _SOLVE_BYTES // (FLOAT64.itemsize * rank * rank))
    for batch, sums in iterate_batches():
        call_counts[batch] -= sums[:, 0].astype(np.int32)
        squared_norms[batch] -= sums[:, 1]
        incomplete_rows = np.flatnonzero((sums[:, 0] > 0) | (not is_present.all()))
        for start in range(0, len(incomplete_rows), solve_size):
            rows = incomplete_rows[start : start + solve_size]
            grams = present_gram - unpack_triangles(sums[rows, 2 + rank :])
            right_hand_sides = uncorrected_scores[batch[rows], :rank] - sums[rows, 2 : 2 + rank]
            solutions = _solve_systems(grams, right_hand_sides, min_eigenvalue)
            scores[batch[rows], :rank] = solutions
            explained_squares[batch[rows]] = np.vecdot(solutions, right_hand_sides)
            gram_diagonals[batch[rows], :rank] = grams.diagonal(axis1=1, axis2=2)
        del sums
    scores[np.isnan(scores[:, 0])] = np.nan
    residual_fractions = compute_residual_fractions(explained_squares, squared_norms)
    kept_rows = slice(None) if kept_mask is None else kept_mask
    return LeastSquaresScores(
        uncorrected_scores[kept_rows],
        scores[kept_rows],
        gram_diagonals[kept_rows],
        call_counts,
        residual_fractions,
    )


def _compute_norm_column(scaling: Scaling, indexed_block: IndexedBlock) -> np.ndarray:
    return compute_squared_norms(scaling, indexed_block)[:, None]


def _count_terms(component_count: int) -> int:
    """Return the number of sums per sample: two numbers, a vector and a triangular matrix."""
    return 2 + component_count + count_triangle_entries(component_count)


def _standardize_fill_values(model: Model) -> np.ndarray:
    """Return what a missing call contributes at each variant, after centering and scaling.

    The result is zero if the fill value equals `model.mean`. It can be nonzero for an uncentered
    model, or for a stream, whose fill values are frozen while its mean is updated. If a transform
    such as a regression changes the values, the result is zero, which imputes the mean.
    """
    preserves_fill_values = all(
        isinstance(transform, FillMissing | ReindexFeatures | FilterByCallRate | ClipFeatures)
        for transform in model.transforms
    )
    if not preserves_fill_values:
        return np.zeros(len(model.features))
    return (model.fill_values - model.mean) / model.scale


def _solve_systems(
    grams: np.ndarray, right_hand_sides: np.ndarray, min_eigenvalue: float
) -> np.ndarray:
    """Solve each system, or return NaN for it if it has an eigenvalue below `min_eigenvalue`."""
    # Gershgorin's bound avoids an eigendecomposition for samples with few missing calls.
    diagonals = grams.diagonal(axis1=1, axis2=2)
    lower_bounds = np.min(2 * diagonals - np.abs(grams).sum(axis=2), axis=1)
    is_inconclusive = lower_bounds < min_eigenvalue
    lower_bounds[is_inconclusive] = np.linalg.eigvalsh(grams[is_inconclusive])[:, 0]
    is_nonsingular = lower_bounds >= min_eigenvalue
    solutions = np.full(right_hand_sides.shape, np.nan)
    column_vectors = np.linalg.solve(
        grams[is_nonsingular], right_hand_sides[is_nonsingular, :, None]
    )
    solutions[is_nonsingular] = column_vectors[..., 0]
    return solutions
