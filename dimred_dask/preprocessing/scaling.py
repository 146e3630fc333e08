"""Steps that center, scale and clip features."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from ..blocks import IndexedBlock
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.standardization import Standardization
from ..matrix.transforms import Transform
from .step import PostCacheStep


@dataclass(frozen=True)
class ClipFeatures(Transform):
    """Maps x to clip(x) − clip(0), with per-feature limits, so that sparse blocks stay sparse.

    The constant clip(0) is stored in `Standardization.offset`.
    """

    runs_after_cache = True

    low: np.ndarray
    high: np.ndarray

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        low = self.low[indexed_block.features]
        high = self.high[indexed_block.features]
        return indexed_block.with_block(
            indexed_block.block.clip(indexed_block.feature_axis, low, high)
        )


class ScalingStep(PostCacheStep):
    """A step that extends the standardization, and may then clip the standardized values."""

    def fit(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        frozen: Iterator[Transform] | None = None,
    ) -> TransformedMatrix:
        matrix = matrix.with_standardization(self.extend_standardization(matrix.standardization))
        if self.clip_limits is None:
            return matrix
        scaling = context.compute_scaling(matrix)
        # Convert the limits on standardized values to per-feature limits on the stored values.
        center, scale = scaling.to_vectors(matrix.feature_count)
        low, high = (center + limit / scale for limit in self.clip_limits)
        clip = ClipFeatures(low, high) if frozen is None else next(frozen)
        assert isinstance(clip, ClipFeatures)
        standardization = matrix.standardization.freeze(scaling, clip.low, clip.high)
        return context.append_transform(matrix, clip).with_standardization(standardization)


class Scale(ScalingStep):
    """Scales each feature to unit variance, as `scanpy.pp.scale` does."""

    name = "scale"

    max_value: float | None = Field(default=None, gt=0)
    center: bool = True
    clip_below: bool = True

    def extend_standardization(self, standardization: Standardization) -> Standardization:
        return standardization.extend(center=self.center, scale=True)

    @property
    def clip_limits(self) -> tuple[float, float] | None:
        if self.max_value is None:
            return None
        return -self.max_value if self.center and self.clip_below else -np.inf, self.max_value

    @property
    def pass_count(self) -> int:
        return 0 if self.max_value is None else 1


class Clip(ScalingStep):
    """Clips the values to a range."""

    name = "clip"

    min_value: float | None = None
    max_value: float | None = None

    @property
    def clip_limits(self) -> tuple[float, float]:
        low = -np.inf if self.min_value is None else self.min_value
        return low, np.inf if self.max_value is None else self.max_value

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        low, high = self.clip_limits
        if low >= high or np.isinf([low, high]).all():
            raise ValueError("set min_value, max_value or both, with min_value below max_value")
        return self


class NoCentering(ScalingStep):
    """Disables the centering that PCA applies after the last step."""

    name = "no_centering"
