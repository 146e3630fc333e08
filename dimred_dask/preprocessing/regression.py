"""Linear regression of each feature on covariates of the samples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import not_
from typing import Any, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from ..blocks import FLOAT64, Affine, DenseBlock, IndexedBlock, SparseBlock
from ..blocks.corrected import LowRankCorrectedBlock
from ..errors import InputError, format_suggestion
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.annotations import AnnotationType, collect_types
from ..matrix.context import AnnotationTransform
from ..matrix.transforms import Transform
from ..readers.labeled_matrix import LabeledMatrix
from ..reductions import SumByFeature
from ..stored_fields import stored_as
from .covariates import count_levels
from .design import Design, get_covariate_types
from .group_correction import GroupCorrectedBlock
from .scaling import ClipFeatures
from .step import PostCacheStep, StepOrder, estimate_large_state_bytes, reduce_large_state

_RELATIVE_TOLERANCE = 1e-10  # Relative to a feature's variance, or to a covariate's scale.
# The number of square arrays of the design's width, including the eigensolver's workspace.
_SCATTER_COPIES = 8
_BYTES_PER_SAMPLE_VALUE = 32  # A float64 covariate, and its copies while it is read and sorted.
_MAX_DENSE_COLUMNS = 16  # A design with more columns stays sparse in each block.


@dataclass(frozen=True)
class RegressionTransform(AnnotationTransform):
    """Subtracts the fitted values of a regression."""

    runs_after_cache = True

    # A [name, levels] pair for each covariate. `levels` is None for a numeric covariate.
    covariates: list[list[Any]]
    center: np.ndarray  # The mean of each column of the design except the constant one.
    coefficients: np.ndarray  # Of shape (design columns, features).
    # Whether the residuals of each feature exceed rounding error.
    has_residuals: np.ndarray = field(metadata=stored_as("left"))

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        raise AssertionError("RegressionTransform must be bound to the samples' covariates.")

    def bind_samples(self, context: ExecutionContext, matrix: TransformedMatrix) -> Transform:
        return self.bind_design(Design.from_fitted(context, matrix, self.covariates, self.center))

    def bind_design(self, design: Design) -> BoundRegression:
        """Return the transform for the samples whose covariates are in `design`."""
        coefficients = np.multiply(self.coefficients, self.has_residuals, order="C")
        coefficients[0] -= design.indicator_means @ coefficients[1:]
        return BoundRegression(self, design, coefficients)


@dataclass(frozen=True)
class BoundRegression(Transform):
    """A `RegressionTransform` with the covariates of the samples that it applies to."""

    regression: RegressionTransform
    design: Design
    # `regression.coefficients`, with the intercept adjusted for uncentered indicator columns, and
    # zeros for the features that have no residuals.
    coefficients: np.ndarray

    def __call__(self, indexed_block: IndexedBlock) -> IndexedBlock:
        block = indexed_block.block
        has_residuals = self.regression.has_residuals[indexed_block.features]
        if not has_residuals.all():
            block = block.scale(indexed_block.feature_axis, has_residuals.astype(np.float64))
        coefficients = self.coefficients
        if not np.array_equal(indexed_block.features, np.arange(coefficients.shape[1])):
            coefficients = coefficients.take(indexed_block.features, axis=1)
        rows: Any = self.design.select_rows(indexed_block.samples)
        block_type: type[LowRankCorrectedBlock] = GroupCorrectedBlock
        if self.design.column_count <= _MAX_DENSE_COLUMNS:
            rows = rows.toarray()
            block_type = LowRankCorrectedBlock
        factors = (coefficients.T, rows.T) if indexed_block.feature_major else (rows, coefficients)
        corrected = block_type(block, *factors)
        return indexed_block.with_block(
            DenseBlock(corrected.values) if isinstance(block, DenseBlock) else corrected
        )

    def densifies(self, later_transforms: tuple[Transform, ...]) -> bool:
        return any(isinstance(transform, ClipFeatures) for transform in later_transforms)

    def to_serializable(self) -> Transform:
        return self.regression


def find_covariate_types(transforms: Iterable[Transform]) -> dict[str, AnnotationType]:
    """Return the type that each covariate in a model's `transforms` was fitted as."""
    regressions = (item for item in transforms if isinstance(item, RegressionTransform))
    return get_covariate_types([entry for item in regressions for entry in item.covariates])


class RegressOut(PostCacheStep):
    """Replaces each feature with its residuals, as `scanpy.pp.regress_out` does.

    With `protect`, the regression also includes those annotations, but only the effects of
    `covariates` are subtracted, as in limma's `removeBatchEffect`.
    """

    name = "regress_out"
    order = StepOrder.REGRESSION
    changes_values = True

    covariates: tuple[str, ...] = Field(min_length=1)
    protect: tuple[str, ...] = Field(default=(), exclude_if=not_)
    # Annotations whose inferred type the user overrides.
    categorical: tuple[str, ...] = Field(default=(), exclude_if=not_)
    numeric: tuple[str, ...] = Field(default=(), exclude_if=not_)

    @field_validator("covariates", "protect", "categorical", "numeric")
    @classmethod
    def _remove_repeated_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names))

    @field_validator("covariates", "protect", "categorical", "numeric", mode="before")
    @classmethod
    def _accept_single_name(cls, names: Any) -> Any:
        return (names,) if isinstance(names, str) else names

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.protect:
            if name in self.covariates:
                raise ValueError(f"'{name}' is both a covariate (--regress-out) and in protect")
        for name, annotation_type in self._types.items():
            if name not in self.covariates + self.protect:
                raise ValueError(
                    f"{annotation_type} lists '{name}', which is not among the covariates "
                    f"(--regress-out). {format_suggestion(name, self.covariates)}"
                )
        return self

    @property
    def _types(self) -> dict[str, AnnotationType]:
        return collect_types(self.categorical, self.numeric)

    def fit(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        frozen: Iterator[Transform] | None = None,
    ) -> TransformedMatrix:
        if frozen is not None:
            return context.append_transform(matrix, next(frozen))
        full_design = Design.fit(context, matrix, self.covariates + self.protect, self._types)
        design = full_design.select_leading(len(self.covariates))
        removed = slice(len(design.center))  # The columns whose effects are subtracted.
        scatter = full_design.compute_scatter(context.compute_sample_mask(matrix))
        inverse, rank = _invert_scatter(scatter, full_design.center)
        if self.protect:
            self._check_not_confounded(matrix, scatter, full_design.center, removed.stop, rank)

        moments = context.compute_moments(matrix)
        multiply = partial(_multiply_by_design, full_design, moments.mean)
        sums = SumByFeature(multiply, len(moments.mean), full_design.column_count)
        # The features are centered, so centering the indicators would not change these products.
        products = reduce_large_state(context, matrix, "regression", sums).T[1:]
        slopes = inverse[removed] @ products
        explained_squares = np.einsum("ij,ij->j", slopes, products[removed])
        if self.protect:
            # The corrected values are not orthogonal to the subtracted effects.
            effect_squares = np.einsum("ij,ij->j", slopes, scatter[removed, removed] @ slopes)
            explained_squares = 2 * explained_squares - effect_squares
        has_residuals = (
            moments.sum_squared_deviations - explained_squares
            > _RELATIVE_TOLERANCE * moments.sum_squared_deviations
        )
        coefficients = np.vstack([moments.mean, slopes])
        transform = RegressionTransform(
            design.covariates, design.center, coefficients, has_residuals
        )
        return context.append_transform(matrix, transform.bind_design(design))

    def _check_not_confounded(
        self,
        matrix: TransformedMatrix,
        scatter: np.ndarray,
        center: np.ndarray,
        removed_count: int,
        rank: int,
    ) -> None:
        """Raise `InputError` if the first `removed_count` columns are collinear with the rest."""
        separate_ranks = (
            _invert_scatter(scatter[columns, columns], center[columns])[1]
            for columns in (slice(removed_count), slice(removed_count, None))
        )
        if rank < sum(separate_ranks):
            raise InputError(
                f"{matrix.source.name}: the effects of {', '.join(self.covariates)} cannot be "
                f"separated from those of the protected {', '.join(self.protect)}, because they "
                "are confounded, as when all samples of a condition are in batches that have no "
                "other condition. Omit --protect (the option protect of regress_out) to remove "
                "both effects, or omit the confounded covariate."
            )

    @property
    def learned_quantity(self) -> str:
        return "regression"

    @property
    def pass_count(self) -> int:
        return 2

    def estimate_memory(self, data: LabeledMatrix, feature_count: int) -> int:
        names = self.covariates + self.protect
        level_counts = [count_levels(data, name, self._types.get(name)) for name in names]
        column_count = 1 + sum(level_counts)
        table_bytes = FLOAT64.itemsize * column_count * feature_count
        scatter_bytes = _SCATTER_COPIES * FLOAT64.itemsize * column_count**2
        sample_bytes = _BYTES_PER_SAMPLE_VALUE * data.shape[0] * len(names)
        return estimate_large_state_bytes(table_bytes) + table_bytes + scatter_bytes + sample_bytes


def _invert_scatter(scatter: np.ndarray, center: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a generalized inverse and the rank of `scatter`, for columns with means `center`."""
    # With unit norms, one tolerance detects collinear covariates of any magnitude.
    norms = np.sqrt(np.maximum(scatter.diagonal(), 0))
    has_variance = norms > _RELATIVE_TOLERANCE * np.abs(center)
    inverse_norms = np.divide(1, norms, out=np.zeros_like(norms), where=has_variance)
    normalizers = np.outer(inverse_norms, inverse_norms)
    correlations = scatter * normalizers
    inverse = np.linalg.pinv(correlations, _RELATIVE_TOLERANCE, hermitian=True)
    # The product of both matrices is an orthogonal projector, whose trace is its rank.
    return inverse * normalizers, round(np.vdot(inverse, correlations))


def _multiply_by_design(
    design: Design, mean: np.ndarray, indexed_block: IndexedBlock
) -> np.ndarray:
    """Return (X − mean)ᵀ · design for the samples and features of `indexed_block`."""
    rows = design.select_rows(indexed_block.samples)
    block = indexed_block.block
    center = mean[indexed_block.features]
    if isinstance(block, SparseBlock):
        values = block.to_scipy()
        products = ((values if indexed_block.feature_major else values.T) @ rows).toarray()
        products -= np.outer(center, rows.sum(axis=0))
        return products
    products = np.zeros((len(indexed_block.features), design.column_count))
    for row_slice, tile in block.iter_tiles(Affine(indexed_block.feature_axis, center), FLOAT64):
        if indexed_block.feature_major:
            products[row_slice] = tile @ rows
        else:
            products += tile.T @ rows[row_slice]
    return products
