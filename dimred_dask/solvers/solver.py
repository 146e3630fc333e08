"""The base class of solvers, with their arguments and their result."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from ..settings import ConfigModel
from .costs import CostHints
from .operator import MatrixOperator

# A safety factor: the estimated rounding error must stay below this fraction of the tolerance.
ROUNDING_FRACTION = 0.1
# Operand widths are rounded up to a multiple of this. That costs nothing, because the SIMD kernels
# pad to it anyway.
_COLUMN_MULTIPLE = 16


@dataclass(frozen=True)
class SolverOptions:
    """The arguments of one call of `Solver.solve`."""

    component_count: int
    tol: float
    precision: np.dtype
    seed: int
    start_vectors: np.ndarray | None = None  # The leading vectors from a less accurate run.
    # The `resolution` of that run, if it is within `tol`. Only the residuals are then checked.
    start_resolution: float | None = None


@dataclass(frozen=True)
class RangeSketch:
    """A narrow matrix Y that gives scores without the data A: A ≈ (Y − center) · coefficients."""

    partitions: list[Any]  # The blocks of Y, partitioned as A is.
    center: np.ndarray
    coefficients: np.ndarray


@dataclass(frozen=True)
class SVDResult:
    """The leading singular values and right singular vectors of an operator B."""

    values: np.ndarray  # In descending order.
    vectors: np.ndarray  # One column for each value.
    errors: np.ndarray  # The error bound of each component, to compare with `tol`.
    precision: np.dtype  # The lowest precision of any product.
    # BᵀB · vectors, where it differs from vectors · values².
    operator_products: np.ndarray | None = None
    history: list[float] = field(default_factory=list)  # The largest error after each pass.
    report: dict[str, Any] = field(default_factory=dict)  # Further entries for the model's report.
    range_sketch: RangeSketch | None = None
    # A leading eigenvalue that the solver missed is within this relative distance of one it found.
    resolution: float = 1.0
    # The absolute rounding error of each squared singular value, relative to the exact Rayleigh
    # quotient of its vector.
    rounding_errors: np.ndarray | float = 0.0
    # Each score's sum of squared deviations, if the solver can compute it without cancellation.
    score_sum_squares: np.ndarray | None = None

    def truncate(self, count: int) -> SVDResult:
        """Return the first `count` components."""
        products = self.operator_products
        return replace(
            self,
            values=self.values[:count],
            vectors=self.vectors[:, :count],
            errors=self.errors[:count],
            operator_products=None if products is None else products[:, :count],
            rounding_errors=np.broadcast_to(self.rounding_errors, self.values.shape)[:count],
            score_sum_squares=None
            if self.score_sum_squares is None
            else self.score_sum_squares[:count],
        )

    def limit_rank(self, max_rank: int) -> SVDResult:
        """Return the result with exact zeros beyond `max_rank`, which centering lowers by one."""
        is_nonzero = np.arange(len(self.values)) < max_rank
        values = np.where(is_nonzero, self.values, 0)
        return replace(self, values=values, errors=np.where(is_nonzero, self.errors, 0))


class Solver(ConfigModel):
    """An algorithm, with its options as fields. Users select it by `name`, as `method`."""

    name: ClassVar[str]
    is_exact: ClassVar[bool]  # One pass gives the whole spectrum.
    # Whether the number of passes is fixed, regardless of `tol`.
    is_approximate: ClassVar[bool] = False
    requires_sample_major: ClassVar[bool] = False
    dense_block_copies: ClassVar[int] = 0  # The number of extra copies of each dense block.
    error_measure: ClassVar[str]  # Describes `SVDResult.errors` in reports and messages.

    @property
    def requires_fixed_blocks(self) -> bool:
        """Whether block boundaries affect the result, and must not depend on the worker count."""
        return False

    @property
    def score_pass_count(self) -> int:
        """The number of passes that computing the scores takes after `solve`."""
        return 1

    def get_max_partition_rows(
        self, row_count: int, column_count: int, available_bytes: int
    ) -> int | None:
        """Return the maximum row count of a partition, or None if there is no limit."""
        return None

    @abstractmethod
    def solve(self, operator: MatrixOperator, options: SolverOptions) -> SVDResult: ...

    @abstractmethod
    def estimate_seconds(self, hints: CostHints) -> float: ...

    @abstractmethod
    def estimate_bytes(self, hints: CostHints, concurrency: int, budget_bytes: int) -> int:
        """Return the peak memory for `concurrency` simultaneous tasks, excluding blocks."""

    @abstractmethod
    def estimate_pass_count(self, is_transposed: bool) -> int:
        """Return the number of passes, including any separate pass for the feature moments."""


def compute_relative_errors(errors: np.ndarray | float, magnitudes: np.ndarray) -> np.ndarray:
    """Return `errors` / `magnitudes`, capped at 1 (no correct digits)."""
    return errors / np.maximum(magnitudes, errors)


def round_up_columns(column_count: int) -> int:
    """Return the largest operand width that costs the same as `column_count`."""
    return -(-column_count // _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE
