"""Selects the type and the size of the state of a running model."""

from ...blocks import FLOAT64
from ...errors import BudgetError
from ...execution.memory import MemoryBudget, format_bytes
from ...solvers.gram import GramSolver
from ...solvers.single_pass import SinglePassSolver
from ...solvers.sketch import PROBE_COUNT
from ...solvers.tsqr import TsqrSolver
from ..options import DecompositionOptions
from .exact import ExactState
from .sketch import SketchState
from .state import State

EXACT_SOLVERS = GramSolver, TsqrSolver
_STATE_FRACTION = 0.7  # The fraction of the budget for the state; the rest is for blocks.
_MIN_OVERSAMPLING = 10
_DEFAULT_SKETCH_BYTES = 50_000_000  # Kept small, because every append rewrites the state.


def may_select_sketch(
    input_feature_count: int, options: DecompositionOptions, budget: MemoryBudget, kind: str | None
) -> bool:
    """Return whether `create_empty_state` can return a sketch, before the recipe is fitted."""
    kind = _get_required_kind(options, kind)
    if kind is not None:
        return kind == SketchState.kind
    feature_count = input_feature_count
    for step in options.recipe.steps:
        feature_count = step.get_max_feature_count(feature_count)
    # Halved as a safety margin, because the labels are not yet deducted from the budget.
    available_bytes = _STATE_FRACTION * budget.available_bytes / 2
    return ExactState.estimate_solve_bytes(feature_count) > available_bytes


def _get_required_kind(options: DecompositionOptions, kind: str | None) -> str | None:
    if isinstance(options.method, SinglePassSolver):
        return SketchState.kind
    return ExactState.kind if type(options.method) in EXACT_SOLVERS else kind


def create_empty_state(
    input_name: str,
    feature_count: int,
    options: DecompositionOptions,
    budget: MemoryBudget,
    kind: str | None,
) -> State:
    """Return an empty state.

    Its type follows from `options.method`, or else from `kind`. By default it is exact if that fits
    in `budget`, and otherwise a sketch.
    """
    available_bytes = int(_STATE_FRACTION * budget.available_bytes)
    solver = options.method
    kind = _get_required_kind(options, kind)
    exact_bytes = ExactState.estimate_solve_bytes(feature_count)
    if kind != SketchState.kind and exact_bytes <= available_bytes:
        return ExactState.create_empty(feature_count)
    if kind == ExactState.kind:
        required_bytes = budget.compute_required_total(int(exact_bytes / _STATE_FRACTION) + 1)
        raise BudgetError(
            f"{input_name}: an exact running model of {feature_count:,} features needs a memory "
            f"budget of {format_bytes(required_bytes)}, but the budget is "
            f"{format_bytes(budget.total_bytes)}. Increase --memory (memory=), or keep fewer "
            "features. A new model can also use method single_pass, which is approximate. A "
            "stream with method auto stores its rows and gives accurate snapshots."
        )

    component_count = options.initial_component_count
    max_vector_count = SketchState.get_max_vector_count(feature_count, available_bytes)
    if isinstance(solver, SinglePassSolver):
        probe_count = PROBE_COUNT
        max_row_count = max(max_vector_count - probe_count, component_count + _MIN_OVERSAMPLING)
    else:
        # This sketch is refined before it is used, so it may be smaller than requested.
        solver = SinglePassSolver()
        default_count = _DEFAULT_SKETCH_BYTES // (FLOAT64.itemsize * feature_count)
        vector_count = min(max_vector_count, max(2 * component_count + PROBE_COUNT, default_count))
        probe_count = min(max(vector_count // 4, 1), PROBE_COUNT)
        max_row_count = max(vector_count - probe_count, 1)
    row_count = min(solver.get_sketch_size(component_count, feature_count), max_row_count)
    return SketchState.create_empty(feature_count, row_count, probe_count)
