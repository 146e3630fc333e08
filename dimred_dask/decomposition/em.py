"""Fits the low-rank model of ``missing="em"`` to the observed values, by variational EM.

The model is probabilistic PCA: a standardized value is zᵀw plus noise, for a sample's vector
z = (1, scores) and a feature's vector w = (offset, loadings). Each iteration is one pass. It
computes the Gaussian posterior of the vector of each row of the blocks, and sums the normal
equations of the columns, which the client solves. The rows' vectors are never stored.

Each component has a fitted prior variance, which goes to zero if the observed values do not need
that component (Bishop 1999; Ilin and Raiko 2010). This removes the false components of mean
imputation, which would be a fixed point of repeatedly imputing from a PCA with a fixed rank.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from ..blocks import COLUMNS, FLOAT32, FLOAT64, ROWS, IndexedBlock
from ..execution import Reduction
from ..kernels.small_systems import convert_to_second_moments, solve_and_invert
from ..kernels.triangles import (
    count_triangle_entries,
    create_congruence_map,
    pack_outer_products,
    unpack_triangles,
)
from ..matrix import ExecutionContext, TransformedMatrix
from ..notices import issue_warning
from ..preprocessing.low_rank_imputation import ImputeLowRank
from ..preprocessing.step import reduce_large_state
from ..reductions import CollectReduction, Scaling
from ..reductions.observed_products import compute_batch_size
from ..solvers.krylov import KrylovSolver
from ..solvers.solver import SolverOptions
from .operator import BlockOperator

# The time of an iteration grows faster than the square of the rank, so the fit starts with a low
# rank. Mean imputation can add a false component for each true one, so the rank is increased if
# more than `_MAX_ACTIVE_FRACTION` of the components are active.
_START_RANK = 10
_RANK_GROWTH_FACTOR = 3
_MAX_ACTIVE_FRACTION = 0.5
_START_PASS_COUNT = 4
_START_TOL = 0.01
_MAX_ITERATION_COUNT = 100
# The iteration stops at this relative change of the model's Gram matrix, in the Frobenius norm.
_TOLERANCE = 1e-3
# Strong components dominate that norm, so the iteration also continues while the variance of the
# noise or of a component falls below this fraction of its previous value.
_MIN_VARIANCE_RATIO = 0.9
# The errors of an imputation act as noise, which can hide weak components from the initial PCA. If
# the fit reduces the noise variance below this fraction, it is repeated from its imputed matrix.
_RESTART_NOISE_FRACTION = 0.7
# A component is active if its sum of squares exceeds this fraction of the largest eigenvalue of
# the noise. The prior has already shrunk the sum of squares of a noise component to near zero.
_MIN_NOISE_FRACTION = 0.1
# Until the number of active components has been constant for `_STABLE_ITERATION_COUNT` iterations,
# this many inactive ones are kept, which can converge to components the initial model lacked.
_SPARE_COMPONENT_COUNT = 3
_STABLE_ITERATION_COUNT = 3
# The noise variance, relative to the mean variance, below which rounding errors dominate.
_MIN_NOISE_VARIANCE = {FLOAT32: 1e-5, FLOAT64: 1e-10}
_FIXED_VARIANCE = 1e-30  # The prior variance that fixes the first entry of z at 1.
# The full ridge of the posterior mean biases the variances of the imputed matrix down, and a zero
# ridge biases them up by the same amount, to first order.
_RIDGE_FRACTION = 0.5
# The number of arrays with normal equations for all columns that one task and the client hold.
_COLUMN_ARRAY_COPIES = 6


def estimate_em_bytes(column_count: int, rank: int) -> int:
    """Return the peak bytes of `fit_imputation` with one task, for blocks of `column_count`."""
    term_count = rank + 1 + count_triangle_entries(rank + 1)
    return _COLUMN_ARRAY_COPIES * FLOAT64.itemsize * column_count * term_count


@dataclass(frozen=True)
class _Posteriors:
    """The distributions of the vectors of some samples or features, one in each row."""

    means: np.ndarray
    second_moments: np.ndarray  # The triangle of the expected outer product.
    # The expected squared error over the observed values, minus their sum of squares.
    error_changes: np.ndarray

    def sum_moments(self) -> np.ndarray:
        """Return the sums of the expected outer products, and of those of the means."""
        expected = unpack_triangles(self.second_moments.sum(0, FLOAT64))
        return np.array([expected, self.means.T @ self.means], FLOAT64)

    def summarize(self) -> np.ndarray:
        """Return `means`, with `error_changes` as a last column."""
        return np.column_stack([self.means, self.error_changes])

    def astype(self, dtype: np.dtype) -> _Posteriors:
        means = self.means.astype(dtype, copy=False)
        return replace(
            self, means=means, second_moments=self.second_moments.astype(dtype, copy=False)
        )

    def transform(self, matrix: np.ndarray) -> _Posteriors:
        """Return the distributions of `matrix` times each vector."""
        second_moments = self.second_moments @ create_congruence_map(matrix)
        return replace(self, means=self.means @ matrix.T, second_moments=second_moments)


@dataclass(frozen=True)
class _Model:
    """The posteriors of the columns, and the parameters from which those of the rows follow."""

    columns: _Posteriors
    loading_variances: np.ndarray  # The prior variance of each loading. Scores have variance 1.
    noise_variance: float

    def solve(
        self, grams: np.ndarray, right_hand_sides: np.ndarray, of_samples: bool
    ) -> _Posteriors:
        """Return the posteriors of samples or features from their normal equations."""
        prior_variances = np.append(1.0, self.loading_variances)
        prior_means = np.zeros(len(prior_variances))
        if of_samples:
            prior_variances = np.append(_FIXED_VARIANCE, np.ones(len(self.loading_variances)))
            prior_means[0] = 1
        ridge = self.noise_variance / prior_variances
        means = np.empty(right_hand_sides.shape)
        second_moments = np.empty(grams.shape)
        # A fixed dtype avoids compiling the kernel for each precision.
        grams = np.ascontiguousarray(grams, FLOAT64)
        solve_and_invert(
            grams,
            ridge,
            np.add(right_hand_sides, ridge * prior_means, order="C"),
            means,
            second_moments,
        )
        model_squares = convert_to_second_moments(second_moments, self.noise_variance, means, grams)
        error_changes = model_squares - 2 * np.vecdot(means, right_hand_sides)
        return _Posteriors(means, second_moments, error_changes)


def _iter_row_posteriors(
    model: _Model, scaling: Scaling, indexed_block: IndexedBlock
) -> Iterator[tuple[IndexedBlock, _Posteriors]]:
    """Yield batches of the rows of `indexed_block`, with their posteriors."""
    columns = model.columns
    batch_size = compute_batch_size(columns.means.shape[1])
    for start in range(0, indexed_block.block.shape[0], batch_size):
        batch = indexed_block.slice_rows(start, start + batch_size)
        grams = batch.block.matmat_observed(ROWS, columns.second_moments)
        # The missing values equal the center, so they add nothing to a product.
        right_hand_sides = batch.block.matmat(scaling.to_affine(batch), columns.means)
        yield batch, model.solve(grams, right_hand_sides, of_samples=not batch.feature_major)


def _summarize_rows(model: _Model, scaling: Scaling, indexed_block: IndexedBlock) -> np.ndarray:
    batches = _iter_row_posteriors(model, scaling, indexed_block)
    return np.concatenate([posteriors.summarize() for _, posteriors in batches])


class _ColumnEquations(Reduction[list[np.ndarray], list[np.ndarray]]):
    """Sums the columns' Gram triangles and right-hand sides, and the moments of the rows."""

    def __init__(self, model: _Model, scaling: Scaling) -> None:
        self._model = model
        self._scaling = scaling
        columns = model.columns
        self.state_bytes = FLOAT64.itemsize * (columns.second_moments.size + columns.means.size)

    def start(self) -> list[np.ndarray]:
        columns = self._model.columns
        size = columns.means.shape[1]
        shapes = columns.second_moments.shape, columns.means.shape, (2, size, size)
        return [np.zeros(shape) for shape in shapes]

    def update(self, state: list[np.ndarray], indexed_block: IndexedBlock) -> list[np.ndarray]:
        grams, right_hand_sides, row_moments = state
        for batch, rows in _iter_row_posteriors(self._model, self._scaling, indexed_block):
            operands = rows.astype(self._model.columns.means.dtype)
            grams += batch.block.matmat_observed(COLUMNS, operands.second_moments)
            right_hand_sides += batch.block.rmatmat(self._scaling.to_affine(batch), operands.means)
            row_moments += rows.sum_moments()
        return state

    def merge(self, left: list[np.ndarray], right: list[np.ndarray]) -> list[np.ndarray]:
        return [left_sum + right_sum for left_sum, right_sum in zip(left, right, strict=True)]

    def finish(self, state: list[np.ndarray]) -> list[np.ndarray]:
        return state


@dataclass(frozen=True)
class EmProblem:
    """A mean-imputed matrix whose blocks still record which values were missing.

    It has no constant feature. Its standardization is fixed: it centers, and scales the observed
    values to a mean square of 1.
    """

    matrix: TransformedMatrix
    shape: tuple[int, int]
    observed_count: float
    precision: np.dtype

    @property
    def observed_fraction(self) -> float:
        return self.observed_count / (self.shape[0] * self.shape[1])

    @property
    def scaling(self) -> Scaling:
        return self.matrix.standardization.fixed


@dataclass(frozen=True)
class _Start:
    """The imputed matrix whose PCA initializes a fit."""

    matrix: TransformedMatrix
    noise_variance: float | None  # Of the model that imputed it, or None for mean imputation.


@dataclass(frozen=True)
class _Fit:
    """A converged model."""

    model: _Model
    active_counts: list[int]  # The number of active components after each iteration.
    initial_noise_variance: float


def fit_imputation(
    context: ExecutionContext, problem: EmProblem, max_rank: int, seed: int
) -> tuple[ImputeLowRank, np.ndarray]:
    """Return the transform that imputes from a model with at most `max_rank` components.

    Also return the part of each feature's observed sum of squares that the model explains, in the
    units of the transformed values.
    """
    start = _Start(problem.matrix, None)
    rank = _START_RANK
    iteration_count = 0
    while True:
        fit = _fit_model(context, problem, start, min(rank, max_rank), max_rank, seed)
        iteration_count += len(fit.active_counts)
        transform, explained_squares = _create_transform(context, problem, fit, iteration_count)
        active_count = fit.active_counts[-1]
        noise_variance = fit.model.noise_variance
        if (
            active_count == max_rank
            or noise_variance > _RESTART_NOISE_FRACTION * fit.initial_noise_variance
        ):
            return transform, explained_squares
        del fit
        start = _Start(context.append_transform(problem.matrix, transform), noise_variance)
        rank = max(_START_RANK, _RANK_GROWTH_FACTOR * active_count)


def _create_transform(
    context: ExecutionContext, problem: EmProblem, fit: _Fit, iteration_count: int
) -> tuple[ImputeLowRank, np.ndarray]:
    """Return the results of `fit_imputation` for `fit`."""
    matrix, model, active_counts = problem.matrix, fit.model, fit.active_counts
    feature_vectors = model.columns.summarize()
    if matrix.feature_major:
        relaxed = replace(model, loading_variances=model.loading_variances / _RIDGE_FRACTION)
        collect = CollectReduction(partial(_summarize_rows, relaxed, problem.scaling))
        feature_vectors = np.concatenate(context.reduce(matrix, "EM loadings", collect))
    # Without an active component, the transform has one whose imputed values are zero.
    rank = max(active_counts[-1], 1)
    shrinkage = _compute_shrinkage(problem, model)[:rank] * bool(active_counts[-1])
    center, scale = problem.scaling.to_vectors(problem.shape[1])
    transform = ImputeLowRank(
        center + feature_vectors[:, 0] / scale,
        scale,
        feature_vectors[:, 1 : 1 + rank].copy(),
        _RIDGE_FRACTION * model.noise_variance,
        shrinkage,
        iteration_count,
    )
    return transform, -feature_vectors[:, -1] / scale / scale


def _fit_model(
    context: ExecutionContext,
    problem: EmProblem,
    start: _Start,
    rank: int,
    max_rank: int,
    seed: int,
) -> _Fit:
    """Fit `rank` components, and restart with a higher rank if most of them are active."""
    model = _initialize_model(context, problem, start, rank, seed)
    initial_noise_variance = model.noise_variance
    active_counts: list[int] = []
    column_factors = np.zeros((len(model.columns.means), 1))
    for iteration in range(1, _MAX_ITERATION_COUNT + 1):
        previous_factors, previous_noise_variance = column_factors, model.noise_variance
        model, column_factors = _iterate(context, problem, model, active_counts)
        active_counts.append(column_factors.shape[1])
        change = _measure_gram_change(previous_factors, column_factors)
        can_check_rank = change < _TOLERANCE or iteration >= _STABLE_ITERATION_COUNT
        needs_higher_rank = active_counts[-1] > _MAX_ACTIVE_FRACTION * rank
        if rank < max_rank and can_check_rank and needs_higher_rank:
            del model, column_factors, previous_factors
            rank = min(_RANK_GROWTH_FACTOR * rank, max_rank)
            return _fit_model(context, problem, start, rank, max_rank, seed)
        is_noise_stable = model.noise_variance > _MIN_VARIANCE_RATIO * previous_noise_variance
        is_pruning = _has_shrinking_component(previous_factors, column_factors)
        if change < _TOLERANCE and is_noise_stable and not is_pruning:
            break
    else:
        issue_warning(
            f"{problem.matrix.source.name}: the imputation has not converged in "
            f"{_MAX_ITERATION_COUNT} iterations: the last one changed the model by {change:.1e}. "
            "Exclude the samples and features with the most missing values, with --mind and --geno."
        )
    return _Fit(model, active_counts, initial_noise_variance)


def _initialize_model(
    context: ExecutionContext, problem: EmProblem, start: _Start, rank: int, seed: int
) -> _Model:
    """Return the model of an approximate PCA of the matrix of `start`."""
    sample_count, feature_count = problem.shape
    options = SolverOptions(rank, _START_TOL, problem.precision, seed)
    solver = KrylovSolver(max_passes=_START_PASS_COUNT)
    svd = solver.solve(BlockOperator(context, start.matrix), options)
    eigenvalues = svd.values**2
    residual_fraction = 1 - eigenvalues.sum() / problem.observed_count
    noise_variance = start.noise_variance or max(
        residual_fraction / max(1 - rank / min(problem.shape), 1 / min(problem.shape)),
        _MIN_NOISE_VARIANCE[problem.precision],
    )
    # Mean imputation multiplies each singular value by about the observed fraction.
    loading_variances = np.maximum(
        eigenvalues / (problem.observed_fraction * problem.observed_count),
        noise_variance / sample_count,
    )
    if problem.matrix.feature_major:
        means = np.column_stack([np.ones(sample_count), svd.vectors * np.sqrt(sample_count)])
    else:
        loadings = svd.vectors * np.sqrt(feature_count * loading_variances)
        means = np.column_stack([np.zeros(feature_count), loadings])
    columns = _Posteriors(means, pack_outer_products(means), np.zeros(len(means)))
    return _Model(columns.astype(problem.precision), loading_variances, noise_variance)


def _iterate(
    context: ExecutionContext, problem: EmProblem, model: _Model, active_counts: list[int]
) -> tuple[_Model, np.ndarray]:
    """Return the model after one more pass, and the columns' factors of its active components.

    `active_counts` has the number of active components after each earlier iteration.
    """
    sample_count, feature_count = problem.shape
    feature_major = problem.matrix.feature_major
    grams, right_hand_sides, row_moments = reduce_large_state(
        context, problem.matrix, "EM step", _ColumnEquations(model, problem.scaling)
    )
    columns = model.solve(grams, right_hand_sides, of_samples=feature_major)
    error_change = columns.error_changes.sum()
    noise_variance = max(
        1 + float(error_change) / problem.observed_count, _MIN_NOISE_VARIANCE[problem.precision]
    )
    del grams

    # Change the basis so that the scores are centered and whitened, and the loadings are
    # orthogonal. This matches the priors, and saves most of the iterations.
    moments = columns.sum_moments(), row_moments
    sample_moments, feature_moments = moments if feature_major else moments[::-1]
    cholesky = np.linalg.cholesky(sample_moments[0] / sample_count)
    loading_moments = (cholesky.T @ feature_moments[0] @ cholesky)[1:, 1:]
    loading_variances, eigenvectors = np.linalg.eigh(loading_moments / feature_count)
    rotation = block_diag(1, eigenvectors[:, ::-1].T)
    sample_map, feature_map = rotation @ np.linalg.inv(cholesky), rotation @ cholesky.T
    score_squares = (sample_map @ sample_moments[1] @ sample_map.T).diagonal()[1:]
    loading_squares = (feature_map @ feature_moments[1] @ feature_map.T).diagonal()[1:]

    noise_edge = noise_variance * np.sqrt(problem.shape).sum() ** 2 / problem.observed_fraction
    active_count = int(np.sum(score_squares * loading_squares > _MIN_NOISE_FRACTION * noise_edge))
    is_stable = active_counts[1 - _STABLE_ITERATION_COUNT :] == [active_count] * (
        _STABLE_ITERATION_COUNT - 1
    )
    rank = max(active_count + (0 if is_stable else _SPARE_COMPONENT_COUNT), 1)
    columns = columns.transform((sample_map if feature_major else feature_map)[: 1 + rank])
    row_norms = np.sqrt((loading_squares if feature_major else score_squares)[:active_count])
    return (
        _Model(columns.astype(problem.precision), loading_variances[::-1][:rank], noise_variance),
        columns.means[:, 1 : 1 + active_count] * row_norms,
    )


def _measure_gram_change(previous: np.ndarray, current: np.ndarray) -> float:
    """Return ‖CCᵀ − PPᵀ‖ / ‖CCᵀ‖ for the factors P and C, or 0 if C has no columns."""
    if not current.size:
        return 0.0
    previous_squares, cross_squares, current_squares = (
        np.sum((left.T @ right) ** 2)
        for left, right in ((previous, previous), (previous, current), (current, current))
    )
    return float(np.sqrt(max(1 + (previous_squares - 2 * cross_squares) / current_squares, 0)))


def _has_shrinking_component(previous: np.ndarray, current: np.ndarray) -> bool:
    """Return whether a column of the factors `current` is much smaller than in `previous`."""
    shared_count = min(previous.shape[1], current.shape[1])
    previous_squares, current_squares = (
        np.sum(factors[:, :shared_count] ** 2, axis=0) for factors in (previous, current)
    )
    return bool(np.any(current_squares < _MIN_VARIANCE_RATIO * previous_squares))


def _compute_shrinkage(problem: EmProblem, model: _Model) -> np.ndarray:
    """Return the factors of the imputed values that preserve the variance of each component.

    The noise in its loadings inflates a component's variance by 1 + g with the observed fraction
    f, and by 1 + fg in complete data. Shrinking the imputed values by c multiplies the variance by
    (f + (1 − f) c)², so c is selected to make that equal (1 + fg) / (1 + g).
    """
    fraction = problem.observed_fraction
    inflation = model.noise_variance / (fraction * problem.shape[0] * model.loading_variances)
    ratio = np.sqrt((1 + fraction * inflation) / (1 + inflation))
    return 1 - inflation / ((1 + inflation) * (1 + ratio))
