"""Runs a plan, and escalates to a higher precision or a more stable solver until `tol` is met."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from ..blocks import FLOAT32, FLOAT64
from ..errors import AccuracyError, BudgetError
from ..matrix import ExecutionContext, TransformedMatrix
from ..notices import issue_warning
from ..solvers.krylov import KrylovSolver
from ..solvers.score_variances import compute_score_variances
from ..solvers.solver import Solver, SolverOptions, SVDResult
from ..solvers.tsqr import TsqrSolver
from .model import AccuracyStatus
from .operator import BlockOperator
from .options import DecompositionOptions
from .planner import ExecutionPlan, apply_plan, check_component_count, plan_solver

# Below this many columns per component, a float64 Gram matrix is faster than a Krylov step.
_MIN_COLUMNS_PER_CHECKED_COMPONENT = 10
_FRACTION_TOLERANCE = 1e-12

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Solution:
    """The accepted result of a solver."""

    matrix: TransformedMatrix  # In the orientation that the solver used.
    plan: ExecutionPlan
    svd: SVDResult
    variances: np.ndarray
    status: AccuracyStatus


def count_components_for_fraction(
    fraction: float, variances: np.ndarray, total_variance: float, max_count: int
) -> int:
    """Return the fewest components that explain `fraction` of `total_variance`.

    If `variances` do not reach it, return the component count to compute next, up to `max_count`.
    """
    remainders = fraction * total_variance * (1 - _FRACTION_TOLERANCE) - variances.cumsum()
    count = len(variances)
    if remainders[-1] > 0 and count < max_count and variances[-1] > 0:
        return min(count + max(count, math.ceil(remainders[-1] / variances[-1])), max_count)
    return min(int(np.count_nonzero(remainders > 0)) + 1, count)


class CertifiedSolve:
    """One run of the escalation loop.

    It holds the only reference to its matrix, so a cache is freed when a new plan replaces it.
    """

    def __init__(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        plan: ExecutionPlan,
        options: DecompositionOptions,
        precision: np.dtype,
    ) -> None:
        self._context = context
        self._matrix = matrix
        self._plan = plan
        self._options = options
        component_count = min(options.initial_component_count, *context.get_shape(matrix))
        self._solver_options = SolverOptions(component_count, options.tol, precision, options.seed)

    def run(self) -> Solution:
        """Return the first result that meets `tol`, or that the options accept with a warning."""
        log.info("Method %s, because %s", self._plan.solver.name, self._plan.reason)
        while True:
            self._matrix, self._plan = apply_plan(self._context, self._matrix, self._plan)
            svd, variances = self._run_solver()
            component_count = self._select_component_count(variances)
            if component_count > len(variances):
                self.increase_component_count(component_count)
                continue
            svd = svd.truncate(component_count)
            accepted = self._accept_or_escalate(svd)
            if accepted:
                svd, status = accepted
                return Solution(self._matrix, self._plan, svd, variances[: len(svd.values)], status)

    def increase_component_count(self, component_count: int) -> None:
        """Plan the next `run` for `component_count` components."""
        self._solver_options = replace(self._solver_options, component_count=component_count)
        self._plan = self._plan_solver(self._options.method, component_count)

    @property
    def _computes_all_components(self) -> bool:
        return self._options.variance_fraction is not None and self._plan.solver.is_exact

    def _plan_solver(
        self, solver: Solver | None, component_count: int, precision: np.dtype | None = None
    ) -> ExecutionPlan:
        precision = self._solver_options.precision if precision is None else precision
        return plan_solver(self._context, self._matrix, solver, component_count, precision)

    def _run_solver(self) -> tuple[SVDResult, np.ndarray]:
        operator = BlockOperator(self._context, self._matrix)
        solver_options = self._solver_options
        self._solver_options = replace(solver_options, start_vectors=None, start_resolution=None)
        if self._computes_all_components:
            solver_options = replace(solver_options, component_count=operator.shape[1])
        svd = self._plan.solver.solve(operator, solver_options)
        shape = self._context.get_shape(self._matrix)
        check_component_count(self._matrix.data, self._options.requested_count, *shape)
        weights = self._matrix.sample_weights
        sample_count = shape[0] if weights is None else int(np.count_nonzero(weights))
        svd = svd.truncate(min(shape)).limit_rank(sample_count - operator.is_centered)
        if weights is not None and self._matrix.filters_samples:
            weights = weights[self._context.compute_sample_mask(self._matrix)]
        return compute_score_variances(operator, svd, solver_options.tol, weights)

    def _select_component_count(self, variances: np.ndarray) -> int:
        fraction = self._options.variance_fraction
        if fraction is None:
            return len(variances)
        total_variance = self._context.compute_statistics(self._matrix).total_variance
        max_count = min(self._context.get_shape(self._matrix))
        count = count_components_for_fraction(fraction, variances, total_variance, max_count)
        if self._solver_options.component_count < count <= len(variances):
            self._plan_solver(self._plan.solver, count)  # May raise `BudgetError`.
        return count

    def _accept_or_escalate(self, svd: SVDResult) -> tuple[SVDResult, AccuracyStatus] | None:
        """Return the final result, or change the plan or the precision and return None."""
        solver = self._plan.solver
        meets_tol = svd.errors.max() <= self._options.tol
        certified_status: AccuracyStatus = "exact" if solver.is_exact else "converged"
        if solver.is_approximate:
            if not meets_tol:
                message = self._describe_error(svd)
                issue_warning(
                    f"{message} Set method='auto' (--method auto), or increase tol (--tol)."
                )
            return svd, "approximate"
        if meets_tol:
            return svd, certified_status
        if svd.precision == FLOAT32:
            self._escalate_precision(svd)
            return None
        if self._options.method is not None:
            message = self._describe_error(svd)
            issue_warning(
                f"{message} Set method='auto' (--method auto) to allow a more accurate solver."
            )
            return svd, "approximate"
        try:
            self._plan = self._plan_stable_solver(svd)
        except AccuracyError:
            if (
                self._options.n_components not in (None, "auto")
                or svd.errors[0] > self._options.tol
            ):
                raise
            # With the default `n_components`, the count is reduced to the components that are well
            # determined.
            issue_warning(f"{self._describe_error(svd)} The others are dropped.")
            return svd.truncate(self._count_certified(svd)), certified_status
        return None

    def _escalate_precision(self, svd: SVDResult) -> None:
        log.info("float32 is not accurate enough for these components: repeating in float64")
        start_vectors = None if self._computes_all_components else svd.vectors
        options = replace(self._solver_options, precision=FLOAT64, start_vectors=start_vectors)
        self._solver_options = options
        if start_vectors is None or svd.resolution > options.tol:
            return
        # The rounding bound is pessimistic, so one float64 Krylov step may certify the vectors.
        if self._plan.solver.is_exact:
            check_plan = self._plan_krylov_check()
            if check_plan is None:
                return
            self._plan = check_plan
        self._solver_options = replace(options, start_resolution=svd.resolution)

    def _plan_krylov_check(self) -> ExecutionPlan | None:
        component_count = self._solver_options.component_count
        min_column_count = _MIN_COLUMNS_PER_CHECKED_COMPONENT * component_count
        if self._options.method or self._context.get_column_count(self._matrix) < min_column_count:
            return None
        try:
            plan = self._plan_solver(KrylovSolver(), component_count)
        except BudgetError:
            return None
        reason = "it verifies the result of a float32 Gram matrix in float64"
        return None if plan.transpose else replace(plan, reason=reason)

    def _plan_stable_solver(self, svd: SVDResult) -> ExecutionPlan:
        message = self._describe_error(svd)
        remedy = "Lower n_components (-k), or increase tol (--tol)."
        solver = self._plan.solver
        if isinstance(solver, TsqrSolver):
            raise AccuracyError(
                f"{message} The others are below the resolution of float64. {remedy}"
            )
        try:
            plan = self._plan_solver(TsqrSolver(), self._solver_options.component_count, FLOAT64)
        except BudgetError as error:
            raise AccuracyError(
                f"{message} {remedy} Method tsqr exceeds the memory budget:\n{error}"
            ) from None
        log.info("%s Switching to tsqr.", message)
        return replace(plan, reason=f"{solver.name} could not certify the smallest components")

    def _count_certified(self, svd: SVDResult) -> int:
        return int(np.argmax(svd.errors > self._options.tol))

    def _describe_error(self, svd: SVDResult) -> str:
        solver = self._plan.solver
        return (
            f"{self._matrix.source.name}: {solver.name} certifies only the first "
            f"{self._count_certified(svd)} of {len(svd.values)} components to "
            f"tol = {self._options.tol:g}; the {solver.error_measure} reaches "
            f"{svd.errors.max():.1e}."
        )
