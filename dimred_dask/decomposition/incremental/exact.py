"""The exact state: the Gram matrix of all rows, or a factor of it where that is too inaccurate.

Rows cannot be read again, so each batch is tried with float32 products, float64 products and
Householder reflections in turn. Adding rows never lowers an eigenvalue, so a rounding error that
is negligible relative to the smallest requested eigenvalue remains negligible. Subtracting
rows can lower it, so the error is then checked again.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy.linalg import qr

from ...blocks import FLOAT32, FLOAT64, IndexedBlock, Moments
from ...kernels.dense import subtract_outer
from ...matrix.standardization import FeatureStatistics
from ...reductions import (
    CollectReduction,
    RFactorReduction,
    Scaling,
    ScatterReduction,
    estimate_gram_task_bytes,
)
from ...solvers.eigen import compute_leading_eigenpairs
from ...solvers.error_bounds import compute_summation_error
from ...solvers.gram import GramSolver, create_gram_result
from ...solvers.solver import (
    ROUNDING_FRACTION,
    Solver,
    SolverOptions,
    SVDResult,
    compute_relative_errors,
)
from ...solvers.tsqr import TsqrSolver, compute_factor_svd
from ...stored_fields import stored_as
from .state import BatchUpdate, State

_EPS = float(np.finfo(FLOAT64).eps)
# The strategies for adding a batch, fastest first. The values are part of the stored format.
_FLOAT32_PRODUCTS, _FLOAT64_PRODUCTS, _REFLECTIONS = range(3)
# Up to this many features, a features × features state is cheap to store and to factor.
_MAX_NARROW_FEATURE_COUNT = 2500
_MIN_FLOAT32_ROWS_PER_FEATURE = 5
_MIN_WIDE_ROWS_PER_COMPONENT = 10  # With fewer rows, `_solve_wide_rows` saves little time.
_STRICT_TOLERANCE = 1e-10  # The relative rounding error allowed for narrow, dense float64 data.
# Peak bytes per entry of the Gram matrix.
_SOLVE_BYTES_PER_ENTRY = 24
_REFLECTION_BYTES_PER_ENTRY = 64


@dataclass(frozen=True, eq=False)
class ExactState(State):
    """The centered Gram matrix, or a factor of it, with bounds on its rounding error."""

    kind = "exact"
    is_exact = True

    products: np.ndarray  # The Gram matrix G, or a matrix S with SᵀS = G if `is_factored`.
    is_factored: bool = field(metadata=stored_as("factored"))
    # For any feature scales s, the rounding error so far is at most max(rounding_bounds · s²),
    # and the smallest requested eigenvalue is at least min(eigenvalue_bounds · s²).
    rounding_bounds: np.ndarray = field(metadata=stored_as("rounding"))
    eigenvalue_bounds: np.ndarray = field(metadata=stored_as("weakest"))
    # Whether any products were in float32.
    used_float32: bool = field(default=False, metadata=stored_as("single"))
    # The first strategy to try while the row count is below `retry_row_count`.
    min_strategy: int = field(default=_FLOAT32_PRODUCTS, metadata=stored_as("way"))
    # The row count at which faster strategies are tried again.
    retry_row_count: int = field(default=0, metadata=stored_as("way_until"))

    @classmethod
    def create_empty(cls, feature_count: int) -> ExactState:
        products = np.empty((0, feature_count))
        return cls(products, True, np.zeros(feature_count), np.zeros(feature_count))

    @staticmethod
    def estimate_solve_bytes(feature_count: int) -> int:
        """Return the peak memory of `compute_svd`, including the previous state."""
        return _SOLVE_BYTES_PER_ENTRY * feature_count**2

    def estimate_bytes(self, feature_count: int) -> tuple[int, int]:
        return estimate_gram_task_bytes(feature_count), FLOAT64.itemsize * feature_count**2

    @property
    def solver_type(self) -> type[Solver]:
        return TsqrSolver if self.is_factored else GramSolver

    @property
    def _precision(self) -> np.dtype:
        return FLOAT32 if self.used_float32 else FLOAT64

    def add_batch(self, update: BatchUpdate) -> ExactState:
        row_count, feature_count = update.context.get_shape(update.matrix)
        if update.previous_moments:
            row_count += update.previous_moments.count
        # Up to `max_stored_rows`, the rows are stored instead of their Gram matrix: they take less
        # memory, or their rank is too low to check the error of that matrix.
        max_stored_rows = min(update.options.component_count, feature_count)
        if feature_count > _MAX_NARROW_FEATURE_COUNT:
            max_stored_rows = max(max_stored_rows, feature_count // 2)
        can_store_rows = self.is_factored and row_count <= max_stored_rows
        if can_store_rows or isinstance(update.solver, TsqrSolver):
            return self._add_by_reflections(update)

        use_float32 = (
            update.options.precision == FLOAT32
            and row_count > _MIN_FLOAT32_ROWS_PER_FEATURE * feature_count
        )
        fastest_strategy = _FLOAT32_PRODUCTS if use_float32 else _FLOAT64_PRODUCTS
        if row_count < self.retry_row_count:
            fastest_strategy = max(fastest_strategy, self.min_strategy)
        can_reflect = (
            _REFLECTION_BYTES_PER_ENTRY * feature_count**2 <= update.context.budget.available_bytes
        )
        slowest_strategy = _REFLECTIONS if can_reflect and not update.solver else _FLOAT64_PRODUCTS
        for strategy in range(min(fastest_strategy, slowest_strategy), slowest_strategy + 1):
            state = self._try_strategy(strategy, update, check_error=strategy < slowest_strategy)
            if state and strategy > fastest_strategy:
                return replace(state, min_strategy=strategy, retry_row_count=2 * row_count)
            if state:
                return state
        raise AssertionError("The slowest strategy is never rejected.")

    def _try_strategy(
        self, strategy: int, update: BatchUpdate, check_error: bool
    ) -> ExactState | None:
        """Return the updated state, or None if `check_error` is set and it is too inaccurate."""
        if strategy == _REFLECTIONS:
            return self._add_by_reflections(update)
        precision = FLOAT32 if strategy == _FLOAT32_PRODUCTS else FLOAT64
        state, statistics = self._add_by_products(update, precision)
        is_sparse = update.matrix.source.is_sparse
        if not check_error or state._is_accurate(statistics, update.options, is_sparse):
            return state
        return state._verify_accuracy(statistics, update.options, is_sparse)

    def subtract(
        self,
        other: ExactState,
        other_moments: Moments,
        statistics: FeatureStatistics,
        options: SolverOptions,
        is_sparse: bool,
    ) -> ExactState | None:
        """Return the state without the rows of `other`, or None if it would be too inaccurate.

        This state must not be factored. `statistics` are those of the remaining rows.
        """
        gram = other.products.T @ other.products if other.is_factored else other.products.copy()
        np.subtract(self.products, gram, out=gram)
        mean_shift = statistics.moments.compute_mean_shift(other_moments)
        subtract_outer(gram, mean_shift, mean_shift)
        weights = statistics.scale**2
        has_variance = statistics.moments.sum_squared_deviations > 0
        # The rounding errors of both operands remain, although the eigenvalues decrease.
        rounding_bounds = self.rounding_bounds + other.rounding_bounds
        rounding_bounds += has_variance * _EPS * _compute_norm(self.products, weights) / weights
        state = replace(
            self,
            products=gram,
            rounding_bounds=rounding_bounds,
            used_float32=self.used_float32 or other.used_float32,
        )
        return state._verify_accuracy(statistics, options, is_sparse)

    def _add_by_products(
        self, update: BatchUpdate, precision: np.dtype
    ) -> tuple[ExactState, FeatureStatistics]:
        context = update.context
        matrix = update.matrix
        reduction = ScatterReduction(context.backend, matrix.feature_count, precision)
        scatter = context.reduce_with_moments(matrix, "Gram matrix", reduction)
        context.check_magnitudes(matrix)
        gram = scatter.matrix
        moments = context.compute_moments(matrix)
        statistics = update.pool_statistics(moments)
        weights = statistics.scale**2
        rounding_noise = np.finfo(scatter.precision).eps * min(
            _compute_norm(gram, weights), moments.sum_squared_deviations @ weights
        )
        # Sparse data is summed uncentered, so the squared means add rounding error.
        if context.compute_profile(matrix).is_sparse:
            rounding_noise += _EPS * moments.count * (moments.mean**2 @ weights)
        if update.previous_moments:
            mean_shift = update.previous_moments.compute_mean_shift(moments)
            subtract_outer(gram, -mean_shift, mean_shift)
            rounding_noise += _EPS * (mean_shift**2 @ weights)
        if self.is_factored:
            rounding_noise += _EPS * (np.einsum("ij,ij->j", self.products, self.products) @ weights)
        gram += self.products.T @ self.products if self.is_factored else self.products
        rounding = (
            self.rounding_bounds
            + (statistics.moments.sum_squared_deviations > 0) * rounding_noise / weights
        )
        used_float32 = self.used_float32 or scatter.precision == FLOAT32
        state = replace(
            self,
            products=gram,
            is_factored=False,
            rounding_bounds=rounding,
            used_float32=used_float32,
        )
        return state, statistics

    def _estimate_rounding_noise(self, statistics: FeatureStatistics) -> float:
        rounding_noise = float(np.max(self.rounding_bounds * statistics.scale**2))
        if not self.is_factored:
            rounding_noise += _EPS * float(statistics.mean_row @ statistics.mean_row)
        return rounding_noise

    def _is_accurate(
        self, statistics: FeatureStatistics, options: SolverOptions, is_sparse: bool
    ) -> bool:
        tolerance = ROUNDING_FRACTION * options.tol
        if not (self.used_float32 or is_sparse or len(self.products) > _MAX_NARROW_FEATURE_COUNT):
            tolerance = min(tolerance, _STRICT_TOLERANCE)
        min_eigenvalue = np.min(self.eigenvalue_bounds * statistics.scale**2)
        return self._estimate_rounding_noise(statistics) < tolerance * min_eigenvalue

    def _verify_accuracy(
        self, statistics: FeatureStatistics, options: SolverOptions, is_sparse: bool
    ) -> ExactState | None:
        """Return the state with a recomputed eigenvalue bound, or None if it is too inaccurate."""
        count = max(1, min(options.component_count, statistics.max_rank))
        eigenvalues, _ = compute_leading_eigenpairs(self._compute_scaled_gram(statistics), count)
        has_variance = statistics.moments.sum_squared_deviations > 0
        bounds = max(eigenvalues[-1], 0) / statistics.scale**2
        state = replace(
            self, eigenvalue_bounds=np.where(has_variance | ~has_variance.any(), bounds, np.inf)
        )
        return state if state._is_accurate(statistics, options, is_sparse) else None

    def _add_by_reflections(self, update: BatchUpdate) -> ExactState:
        context = update.context
        matrix = update.matrix
        moments = context.compute_moments(matrix)
        context.check_magnitudes(matrix)
        # With this `center`, the Gram matrix of the new rows includes the correction term for the
        # difference between the previous mean and the batch mean.
        mean_shift = (
            update.previous_moments.compute_mean_shift(moments) if update.previous_moments else 0
        )
        center = moments.mean - mean_shift / np.sqrt(moments.count)
        if moments.count <= matrix.feature_count:
            new_rows = context.reduce(
                matrix, "rows", CollectReduction(partial(_subtract_center, center))
            )
        else:
            reduction = RFactorReduction(context.backend, matrix.feature_count, Scaling(center))
            new_rows = [context.reduce(matrix, "QR", reduction)]
        rows = np.vstack([self._compute_factor(), *new_rows])
        del new_rows
        if len(rows) > matrix.feature_count:
            rows = qr(rows, mode="raw", overwrite_a=True, check_finite=False)[1]
        return replace(self, products=rows, is_factored=True)

    def _compute_factor(self) -> np.ndarray:
        if self.is_factored:
            return self.products
        # Scaling to a unit diagonal preserves the relative accuracy of features with small values.
        norms = np.sqrt(np.maximum(self.products.diagonal(), 0))
        divisors = np.where(norms > 0, norms, 1)
        values, vectors = np.linalg.eigh(self.products / divisors / divisors[:, None])
        return np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * norms

    def _compute_scaled_gram(self, statistics: FeatureStatistics) -> np.ndarray:
        gram = self.products * statistics.scale
        gram *= statistics.scale[:, None]
        subtract_outer(gram, -statistics.mean_row, statistics.mean_row)
        return gram

    def compute_svd(self, statistics: FeatureStatistics, options: SolverOptions) -> SVDResult:
        solve = self._solve_factor if self.is_factored else self._solve_gram
        svd = solve(statistics, options)
        errors = svd.errors + compute_summation_error(self._precision, statistics.moments.count)
        svd = replace(svd, errors=np.where(svd.errors > 0, np.minimum(errors, 1), 0))
        if statistics.standardization.is_centered:
            return svd
        # The Gram matrix of the state is centered, so the variances have no cancellation error.
        weights = statistics.scale[:, None] * svd.vectors
        products = self.products @ weights
        squares = np.einsum("ij,ij->j", products, products if self.is_factored else weights)
        return replace(svd, score_sum_squares=np.maximum(squares, 0))

    def _solve_gram(self, statistics: FeatureStatistics, options: SolverOptions) -> SVDResult:
        gram = self._compute_scaled_gram(statistics)
        eigenvalues, vectors = compute_leading_eigenpairs(gram, options.component_count)
        rounding_noise = max(self._estimate_rounding_noise(statistics), _EPS * eigenvalues[0])
        return create_gram_result(eigenvalues, vectors, self._precision, rounding_noise)

    def _solve_factor(self, statistics: FeatureStatistics, options: SolverOptions) -> SVDResult:
        rows = np.vstack([self.products, statistics.mean_row])
        rows[:-1] *= statistics.scale
        svd = _solve_wide_rows(rows, options.component_count)
        if svd is None:
            term_count = max(statistics.moments.count, rows.shape[1])
            svd = compute_factor_svd(rows, options, term_count, statistics.centering_sum_squares)
        errors = svd.errors
        noise_floor = self._estimate_rounding_noise(statistics) / ROUNDING_FRACTION
        # `noise_floor` is the rounding error of earlier batches that used a Gram matrix strategy.
        if noise_floor:
            errors = np.maximum(errors, compute_relative_errors(noise_floor, svd.values**2))
        return replace(svd, errors=errors, precision=self._precision)


def _compute_norm(gram: np.ndarray, weights: np.ndarray) -> float:
    """Return the Frobenius norm of `gram` for features with the squared scales `weights`."""
    return float(np.sqrt(np.einsum("ij,ij,j->i", gram, gram, weights) @ weights))


def _subtract_center(center: np.ndarray, indexed_block: IndexedBlock) -> np.ndarray:
    return indexed_block.block.to_dense() - center


def _solve_wide_rows(rows: np.ndarray, component_count: int) -> SVDResult | None:
    """Return the SVD from rows·rowsᵀ if that is far faster and as accurate, or else None."""
    if not _MIN_WIDE_ROWS_PER_COMPONENT * component_count < len(rows) < rows.shape[1]:
        return None
    eigenvalues, left_vectors = compute_leading_eigenpairs(rows @ rows.T, component_count)
    rounding_noise = _EPS * eigenvalues[0]
    if not rounding_noise < _STRICT_TOLERANCE * eigenvalues[-1]:
        return None
    vectors = rows.T @ (left_vectors / np.sqrt(eigenvalues))
    errors = compute_relative_errors(rounding_noise, eigenvalues)
    return SVDResult(np.sqrt(eigenvalues), vectors, errors, FLOAT64)
