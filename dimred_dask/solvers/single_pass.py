"""SVD from one pass over the data."""

from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field

from ..matrix.standardization import FeatureStatistics
from ..reductions import Sketch, SketchReduction
from .operator import MatrixOperator
from .sketch import SketchSolver, compute_sketch_svd, restore_mean
from .solver import RangeSketch, SolverOptions, SVDResult, round_up_columns

_MIN_REFRESHED_SIZE = 144
_FIXED_OVERSAMPLING = 10


class SinglePassSolver(SketchSolver):
    """A streaming sketch.

    `test_matrix="refreshed"` refines the test matrix by power iterations on each block while it is
    in memory, and is far more accurate. `test_matrix="fixed"` keeps one test matrix, and needs no
    second pass for the scores.
    """

    name = "single_pass"

    test_matrix: Literal["refreshed", "fixed"] = "refreshed"
    oversampling: int | None = Field(default=None, ge=0)
    iterations: int = Field(default=2, ge=0, le=100)

    @property
    def _is_refreshed(self) -> bool:
        return self.test_matrix == "refreshed"

    @property
    def refresh_count(self) -> int | None:
        """The `refresh_count` of its `SketchReduction`."""
        return self.iterations if self._is_refreshed else None

    @property
    def requires_fixed_blocks(self) -> bool:
        return self._is_refreshed

    @property
    def score_pass_count(self) -> int:
        return 1 if self._is_refreshed else 0

    def solve(self, operator: MatrixOperator, options: SolverOptions) -> SVDResult:
        reduction, sketch = operator.compute_sketch(
            "sketch",
            *self.draw_random_matrices(operator, options),
            options.precision,
            refresh_count=self.refresh_count,
            store_range=not self._is_refreshed,
        )
        statistics = operator.compute_statistics()
        result = compute_sketch_svd(statistics, reduction, sketch, options.component_count)
        if self._is_refreshed:
            return result
        return replace(result, range_sketch=create_range_sketch(statistics, reduction, sketch))

    def get_sketch_size(self, component_count: int, max_rank: int) -> int:
        if self.oversampling is not None:
            size = component_count + self.oversampling
        elif self._is_refreshed:
            size = max(round_up_columns(2 * component_count), _MIN_REFRESHED_SIZE)
        else:
            size = component_count + _FIXED_OVERSAMPLING
        return min(size, max_rank)

    def estimate_pass_count(self, is_transposed: bool) -> int:
        return 1


def create_range_sketch(
    statistics: FeatureStatistics, reduction: SketchReduction, centered_sketch: Sketch
) -> RangeSketch:
    """Return the factors of QQᵀA = Y·R⁺·S, where Y = A·Ω, S = QᵀA and R = S·Ω.

    The pseudoinverse omits directions that are rounding error.
    """
    sketch = restore_mean(statistics, reduction, centered_sketch)
    test_matrix = reduction.test_matrix
    center, scale = statistics.scaling.to_vectors(len(test_matrix))
    cutoff = 10 * float(np.finfo(reduction.precision).eps)
    coefficients = np.linalg.pinv(sketch.rows @ test_matrix, cutoff) @ sketch.rows
    return RangeSketch(sketch.range_blocks, center * scale @ test_matrix, coefficients)
