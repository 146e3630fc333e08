"""The approximate state: a single-pass sketch, for when a Gram matrix exceeds the budget."""

from dataclasses import dataclass, field, replace

import numpy as np

from ...blocks import FLOAT64, Moments
from ...matrix.standardization import FeatureStatistics
from ...reductions import Backend, CpuBackend, Sketch, SketchReduction
from ...solvers.single_pass import SinglePassSolver
from ...solvers.sketch import SKETCH_COPIES_PER_TASK, compute_sketch_svd
from ...solvers.solver import Solver, SolverOptions, SVDResult
from ...stored_fields import stored_as
from .state import BatchUpdate, State

# The number of sketch-sized arrays that the tasks share: the previous state, the test matrix, and
# sketches that are not yet merged.
_SHARED_SKETCH_COPIES = 5


@dataclass(frozen=True, eq=False)
class SketchState(State):
    """An unscaled `Sketch` of all rows."""

    kind = "sketch"
    is_exact = False

    rows: np.ndarray
    # The exact centered Gram matrix, multiplied by `probes`.
    probe_products: np.ndarray = field(metadata=stored_as("probed"))
    # Random Gaussian vectors, multiplied by the feature scales of the first batch.
    probes: np.ndarray | None = None

    @classmethod
    def create_empty(cls, feature_count: int, row_count: int, probe_count: int) -> SketchState:
        return cls(np.zeros((row_count, feature_count)), np.zeros((feature_count, probe_count)))

    @staticmethod
    def get_max_vector_count(feature_count: int, available_bytes: int) -> int:
        """Return how many rows and probes together fit in `available_bytes`."""
        copy_count = SKETCH_COPIES_PER_TASK + _SHARED_SKETCH_COPIES
        return available_bytes // (FLOAT64.itemsize * feature_count * copy_count)

    def estimate_bytes(self, feature_count: int) -> tuple[int, int]:
        sketch_bytes = self.rows.nbytes + self.probe_products.nbytes
        return SKETCH_COPIES_PER_TASK * sketch_bytes, _SHARED_SKETCH_COPIES * sketch_bytes

    @property
    def solver_type(self) -> type[Solver]:
        return SinglePassSolver

    def add_batch(self, update: BatchUpdate) -> SketchState:
        context = update.context
        context.check_magnitudes(update.matrix)
        statistics = update.pool_statistics(context.compute_moments(update.matrix))
        scale = statistics.scale
        rng = np.random.default_rng([update.options.seed, statistics.moments.count])
        state = self
        if self.probes is None:
            state = replace(
                self, probes=rng.standard_normal(self.probe_products.shape) * scale[:, None]
            )
        solver = (
            update.solver if isinstance(update.solver, SinglePassSolver) else SinglePassSolver()
        )
        test_matrix = rng.standard_normal(self.rows.shape[::-1])
        reduction = state._create_reduction(context.backend, test_matrix, scale, update.options)
        reduction = replace(reduction, refresh_count=solver.iterations)
        new_sketch = context.reduce(update.matrix, "sketch", reduction)
        sketch = reduction.merge(self._scale_sketch(scale, update.previous_moments), new_sketch)
        return replace(
            state, rows=sketch.rows / scale, probe_products=sketch.probe_products / scale[:, None]
        )

    def compute_svd(self, statistics: FeatureStatistics, options: SolverOptions) -> SVDResult:
        # Compressing this sketch uses only the shape of the test matrix, so `self.rows.T` is a
        # placeholder for it.
        reduction = self._create_reduction(CpuBackend(), self.rows.T, statistics.scale, options)
        sketch = self._scale_sketch(statistics.scale, statistics.moments)
        return compute_sketch_svd(statistics, reduction, sketch, options.component_count)

    def _create_reduction(
        self, backend: Backend, test_matrix: np.ndarray, scale: np.ndarray, options: SolverOptions
    ) -> SketchReduction:
        assert self.probes is not None
        probes = self.probes / scale[:, None]
        return SketchReduction(backend, test_matrix, probes, scale, options.precision, 0)

    def _scale_sketch(self, scale: np.ndarray, moments: Moments | None) -> Sketch:
        return Sketch(self.rows * scale, self.probe_products * scale[:, None], moments)
