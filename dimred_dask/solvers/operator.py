"""The interface between solvers and data.

A solver sees a matrix B: the centered and scaled blocks, stacked. It finds the leading singular
values and right singular vectors of B. B is samples × features, or the transpose of that if the
data is stored by feature; `decomposition.components` then swaps left and right singular vectors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..matrix.standardization import FeatureStatistics
from ..reductions import Sketch, SketchReduction
from .costs import CostHints


@dataclass(frozen=True)
class GramMatrix:
    """BᵀB in float64, with the magnitudes that bound its rounding error."""

    values: np.ndarray
    precision: np.dtype  # The lowest precision of any product.
    accumulated_norm: float  # A bound on the norm of the part that was summed from products.
    accumulated_diagonal: np.ndarray  # The diagonal as it was summed, before any correction.
    # The row r of a rank-one term rᵀr that was added after the summation, and so has no summation
    # error. None if there is no such term.
    added_row: np.ndarray | None = None


class MatrixOperator(Protocol):
    """The operations on B that a solver may use.

    Results are host arrays. Properties never start a pass.
    """

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of B. Until the first pass, the number of samples is an upper bound."""

    @property
    def is_transposed(self) -> bool:
        """Whether the rows of B are features."""

    @property
    def is_centered(self) -> bool: ...

    @property
    def memory_budget_bytes(self) -> int:
        """The total budget. A result may depend on it, but never on the number of workers."""

    @property
    def input_nnz(self) -> int:
        """The number of values that a pass over the input reads."""

    @property
    def occupies_all_threads(self) -> bool:
        """Whether a pass has a task for every thread."""

    def get_cost_hints(self, component_count: int, precision: np.dtype) -> CostHints: ...

    def get_product_error(self, precision: np.dtype) -> float:
        """Return the relative summation error of `normal_matmat`."""

    def map_on_client[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `function` of each of `items`, computed in parallel in this process."""

    def compute_statistics(self) -> FeatureStatistics:
        """Return the features' statistics, in a pass unless an earlier one has computed them."""

    def compute_implicit_centering_sum_squares(self) -> float:
        """Return the sum of squares that centering removes after the products, or else 0."""

    def compute_gram(self, precision: np.dtype) -> GramMatrix:
        """Return BᵀB, with products in `precision` or higher."""

    def compute_sampled_gram(self, gamma: float, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
        """Return an estimate of BᵀB with oversampling `gamma`, and a report of the sampling."""

    def compute_r_factor(self) -> np.ndarray:
        """Return R of B = QR, by updating R with each block."""

    def compute_tiled_r_factor(self, tile_size: int | None) -> np.ndarray:
        """Return R of B = QR, by a QR on square tiles."""

    def normal_matmat(self, pass_name: str, operand: np.ndarray, precision: np.dtype) -> np.ndarray:
        """Return BᵀB · `operand` in float64, with products in `precision`."""

    def compute_score_sum_squares(self, vectors: np.ndarray) -> np.ndarray:
        """Return the sum of squared deviations of each column of B · `vectors`."""

    def compute_sketch(
        self,
        pass_name: str,
        test_matrix: np.ndarray,
        probes: np.ndarray,
        precision: np.dtype,
        refresh_count: int | None = None,
        store_range: bool = False,
    ) -> tuple[SketchReduction, Sketch]:
        """Return the sketch of the centered B, with the reduction that can extend it."""
