"""Decides whether a fit can consume an iterator without a copy, and sizes its buffers."""

from dataclasses import dataclass

from ..blocks import FLOAT64
from ..errors import BudgetError
from ..execution.memory import MemoryBudget
from ..matrix import ExecutionContext
from ..matrix.iterator_source import SOURCE_NAME
from ..preprocessing.filters import FilterMito, FilterSamples
from ..preprocessing.normalization import Log1p, NormalizeTotal
from ..preprocessing.scaling import Clip, NoCentering
from ..preprocessing.selection import FeatureType, SelectFeatures
from ..solvers.single_pass import SinglePassSolver
from ..solvers.sketch import PROBE_COUNT, SKETCH_COPIES_PER_TASK
from .options import DecompositionOptions

# These options may have any value. Every other option must have its default.
_SINGLE_READ_OPTIONS = frozenset(
    ("task", "recipe", "n_components", "method", "tol", "seed", "whiten", "compute")
)
# These steps transform each row without statistics of the other rows.
_ROW_WISE_STEPS = (
    Clip,
    FeatureType,
    FilterMito,
    FilterSamples,
    Log1p,
    NoCentering,
    NormalizeTotal,
    SelectFeatures,
)
_MAX_CHAIN_COUNT = 4
# On a cluster, the workers' runtimes may take most of the budget, and a batch is copied several
# times on its way to them. Beyond the first limit, it is therefore a small fraction of the budget.
_SMALL_BATCH_BYTES = 40_000_000
_MAX_BATCH_FRACTION = 1 / 40
_MAX_BATCH_BYTES = 250_000_000
# Components near the noise level need a larger sketch than the solver's default. It grows to this
# multiple of the components, but not beyond this oversampling or this fraction of the features.
_WIDE_SKETCH_MULTIPLE = 7
_MAX_WIDE_OVERSAMPLING = 206
_MAX_WIDE_FEATURE_FRACTION = 1 / 16
# Fractions of the memory that is available for data.
_SKETCH_FRACTION = 0.6
_RANGE_FRACTION = 1 / 32
_MIN_BUFFER_FRACTION = 1 / 4  # For the batches and Y.
# The batch that is being read, the batch that is being processed, and the temporary arrays of its
# tasks: a concatenation, two transformed copies, and a margin for heap fragmentation.
_BATCH_COPIES = 6


@dataclass(frozen=True)
class IteratorPlan:
    """How an iterator is sketched. Only `max_concurrency` depends on the workers."""

    sketch_size: int
    chain_count: int  # The number of independent sketches, which are merged at the end.
    batch_bytes: int  # The maximum size of the rows that are read ahead, with their rows of Y.
    range_bytes: int  # The memory for Y. The remainder of Y is written to scratch files.
    max_concurrency: int


def find_copy_reason(options: DecompositionOptions) -> str | None:
    """Return why a fit with `options` must copy the rows of an iterator, or None if it need not."""
    if not isinstance(options.method, SinglePassSolver):
        return "only method single_pass fits and scores the rows in one read"
    if not isinstance(options.n_components, int | None):
        return f"n_components={options.n_components!r} may need a second read with a larger sketch"
    for name, field in DecompositionOptions.model_fields.items():
        if name not in _SINGLE_READ_OPTIONS and getattr(options, name) != field.default:
            return f"the option {name} needs a second read"
    for step in options.recipe.steps:
        if not isinstance(step, _ROW_WISE_STEPS) or step.learned_quantity:
            return f"the step {step.name} needs statistics or labels of all rows"
    return None


def plan_iterator(
    context: ExecutionContext, solver: SinglePassSolver, feature_count: int, component_count: int
) -> IteratorPlan:
    """Return the plan with the most chains that fit the budget, or raise `BudgetError`."""
    budget = context.budget
    scheduler = context.scheduler
    # The sizes that affect the result are those for a single process with the same total budget.
    data_bytes = MemoryBudget(budget.client_bytes).available_bytes
    max_sketch_bytes = int(_SKETCH_FRACTION * data_bytes)
    sketch_size = _select_sketch_size(solver, feature_count, component_count, max_sketch_bytes)
    sketch_bytes = FLOAT64.itemsize * feature_count * (sketch_size + PROBE_COUNT)

    def estimate_sketch_bytes(chain_count: int, concurrency: int) -> int:
        return sketch_bytes * _count_sketch_copies(chain_count, concurrency)

    chain_count = _MAX_CHAIN_COUNT
    while chain_count > 1 and estimate_sketch_bytes(chain_count, 2) > max_sketch_bytes:
        chain_count //= 2
    range_bytes = int(_RANGE_FRACTION * data_bytes)
    buffer_bytes = max(
        data_bytes - estimate_sketch_bytes(chain_count, min(chain_count, 2)),
        int(_MIN_BUFFER_FRACTION * data_bytes),
    )
    batch_bytes = min(
        (buffer_bytes - range_bytes) // _BATCH_COPIES,
        max(_SMALL_BATCH_BYTES, int(_MAX_BATCH_FRACTION * budget.client_bytes)),
        _MAX_BATCH_BYTES,
    )

    min_concurrency = min(scheduler.min_concurrency, chain_count)
    required_bytes = int(
        estimate_sketch_bytes(chain_count, min_concurrency) / (1 - _MIN_BUFFER_FRACTION)
    )
    if not budget.fits(required_bytes):
        shortfall = budget.describe_shortfall(budget.compute_required_total(required_bytes))
        raise BudgetError(
            f"{SOURCE_NAME}: a sketch of {sketch_size} × {feature_count:,} values needs "
            f"{shortfall}, or lower n_components or the number of features."
        )
    unused_bytes = data_bytes - _BATCH_COPIES * batch_bytes - range_bytes
    concurrency = min(scheduler.thread_count, chain_count)
    while (
        concurrency > min_concurrency
        and estimate_sketch_bytes(chain_count, concurrency) > unused_bytes
    ):
        concurrency -= 1
    return IteratorPlan(sketch_size, chain_count, batch_bytes, range_bytes, concurrency)


def _count_sketch_copies(chain_count: int, concurrency: int) -> int:
    """Count the test matrix, the archive, the chains, the finished and the running tasks."""
    return 2 + chain_count + (chain_count - concurrency) + SKETCH_COPIES_PER_TASK * concurrency


def _select_sketch_size(
    solver: SinglePassSolver, feature_count: int, component_count: int, max_bytes: int
) -> int:
    """Return the solver's sketch size. The default grows for wide data, within `max_bytes`."""
    sketch_size = solver.get_sketch_size(component_count, feature_count)
    if solver.oversampling is not None or solver.refresh_count is None:
        return sketch_size
    vector_bytes = FLOAT64.itemsize * feature_count * _count_sketch_copies(1, 1)
    wide_size = min(
        _WIDE_SKETCH_MULTIPLE * component_count,
        component_count + _MAX_WIDE_OVERSAMPLING,
        int(_MAX_WIDE_FEATURE_FRACTION * feature_count),
        max_bytes // vector_bytes - PROBE_COUNT,
    )
    return max(sketch_size, wide_size)
