"""The base classes of preprocessing steps. Fitting a step returns the transformed matrix."""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from enum import IntEnum, auto
from typing import Any, ClassVar

import numpy as np

from ..errors import InputError
from ..execution import Reduction
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.standardization import Standardization
from ..matrix.transforms import Transform
from ..readers.labeled_matrix import LabeledMatrix
from ..settings import ConfigModel

# The number of state-sized arrays per task: its state, the partial result of one block, a
# temporary, and the merged state.
_STATE_COPIES = 4

log = logging.getLogger(__name__)


class StepOrder(IntEnum):
    """The sort key of a step, which determines where a flag inserts it into a recipe."""

    SELECT_SAMPLES = auto()
    FEATURE_TYPE = auto()
    FILTER_SAMPLES = auto()
    SELECT_FEATURES = auto()
    AUTOSOMES = auto()
    FILTER_MISSING = auto()
    FILTER_FEATURES = auto()
    FILTER_RELATIVES = auto()
    LD_PRUNE = auto()
    IMPUTE = auto()
    NORMALIZE = auto()
    VARIABLE_FEATURES = auto()
    RESIDUALS = auto()
    REGRESSION = auto()
    SCALE = auto()


class Step(ConfigModel):
    """A preprocessing step, with its options as fields."""

    name: ClassVar[str]
    order: ClassVar[StepOrder] = StepOrder.NORMALIZE
    uses_sample_totals: ClassVar[bool] = False
    # Whether the step computes new values. Computed values are inexact, so blocks may be float32
    # even if float32 cannot represent the input exactly.
    changes_values: ClassVar[bool] = False
    requires_allele_counts: ClassVar[bool] = False
    filters_samples: ClassVar[bool] = False
    # Whether the step excludes samples from the fit, but not from a projection.
    selects_fitted_samples: ClassVar[bool] = False

    @abstractmethod
    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        """Return `matrix` followed by the fitted transforms of this step."""

    @property
    def learned_quantity(self) -> str | None:
        """The name of the quantity that `fit` estimates and freezes, besides means and scales."""
        return None

    @property
    def pass_count(self) -> int:
        """The number of passes that `fit` takes on sample-major data."""
        return 0

    def get_max_feature_count(self, feature_count: int) -> int:
        """Return how many of `feature_count` features to expect after this step."""
        return feature_count

    def check_input(self, data: LabeledMatrix) -> None:
        """Raise `InputError` if the labels or the shape of `data` rule out fitting this step."""

    def estimate_memory(self, data: LabeledMatrix, feature_count: int) -> int:
        """Return the peak bytes of `fit` on `feature_count` features, excluding the readers."""
        return 0

    def _keep_features(
        self, context: ExecutionContext, matrix: TransformedMatrix, mask: np.ndarray
    ) -> TransformedMatrix:
        if not mask.any():
            raise InputError(
                f"{matrix.source.name}: no feature is left after {self.name}. Relax its thresholds."
            )
        if mask.all():
            return matrix
        log.info("  %s keeps %s of %s features", self.name, f"{mask.sum():,}", f"{len(mask):,}")
        return context.select_features(matrix, mask)


class PostCacheStep(Step):
    """A step whose values are dense. It comes last, so that the cache holds sparse blocks."""

    order = StepOrder.SCALE

    @abstractmethod
    def fit(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        frozen: Iterator[Transform] | None = None,
    ) -> TransformedMatrix:
        """Fit the step, or take its transform from `frozen`, which was fitted on other samples."""

    def extend_standardization(self, standardization: Standardization) -> Standardization:
        """Return the centering and scaling after this step."""
        return standardization

    @property
    def clip_limits(self) -> tuple[float, float] | None:
        """The limits to which the step clips the standardized values, or None for no clipping."""
        return None


def estimate_large_state_bytes(state_bytes: int) -> int:
    """Return the peak bytes of one task of `reduce_large_state`, for the plan to reserve."""
    return _STATE_COPIES * state_bytes


def reduce_large_state[Result](
    context: ExecutionContext,
    matrix: TransformedMatrix,
    name: str,
    reduction: Reduction[Any, Result],
) -> Result:
    """Run a pass with as many concurrent states as fit in half of the unused budget."""
    reader_bytes = matrix.max_concurrency * context.estimate_reader_bytes(matrix)
    unused_bytes = (
        max(context.budget.available_bytes - matrix.blocks.cached_bytes - reader_bytes, 0) // 2
    )
    max_state_count = 1 + unused_bytes // max(estimate_large_state_bytes(reduction.state_bytes), 1)
    concurrency = max(
        min(max_state_count, matrix.max_concurrency), context.scheduler.min_concurrency
    )
    return context.reduce(matrix.with_max_concurrency(concurrency), name, reduction)
