"""The base class of incremental states, which summarize all rows added so far."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

from ...blocks import Moments
from ...matrix import ExecutionContext, TransformedMatrix
from ...matrix.standardization import FeatureStatistics
from ...solvers.solver import Solver, SolverOptions, SVDResult


@dataclass(frozen=True)
class BatchUpdate:
    """New rows after the frozen transforms, with what a state needs to add them."""

    context: ExecutionContext
    matrix: TransformedMatrix
    previous_moments: Moments | None  # None for the first batch.
    # Returns the statistics of all rows, from the moments of the new ones.
    pool_statistics: Callable[[Moments], FeatureStatistics]
    options: SolverOptions
    solver: Solver | None  # None for method="auto".


class State(ABC):
    """The Gram matrix or sketch of the centered rows.

    It is unscaled, because each new batch changes the scales of the features. Its fields are
    numbers and arrays, and are part of the stored format.
    """

    kind: ClassVar[str]
    is_exact: ClassVar[bool]

    @abstractmethod
    def add_batch(self, update: BatchUpdate) -> Self:
        """Return a new state. This one is not modified, even on failure."""

    @abstractmethod
    def compute_svd(self, statistics: FeatureStatistics, options: SolverOptions) -> SVDResult:
        """Return the requested number of leading components, or as many as it holds."""

    @property
    @abstractmethod
    def solver_type(self) -> type[Solver]:
        """The non-incremental solver whose result this state reproduces."""

    @abstractmethod
    def estimate_bytes(self, feature_count: int) -> tuple[int, int]:
        """Return the memory of `add_batch` in bytes: per task, and shared by all tasks."""
