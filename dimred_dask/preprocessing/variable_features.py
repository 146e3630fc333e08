"""Selection of the features that vary most, in all samples or within batches."""

from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from ..blocks import Moments
from ..errors import InputError
from ..matrix import ExecutionContext, TransformedMatrix
from ..readers.labeled_matrix import LabeledMatrix
from .batches import split_into_batches
from .count_variances import compute_residual_variances, compute_standardized_variances
from .counts import profile_counts
from .covariates import count_levels
from .dispersion import compute_normalized_dispersions, round_for_ties
from .normalization import undo_logarithm, undo_normalization
from .sample_axis import check_sample_axis
from .step import Step, StepOrder, estimate_large_state_bytes

_FLAVOR_ALIASES = {"pearson": "pearson_residuals"}
_EXPRESSION_GENES = 500  # The `n_top` of the recipes bulk and expression.
_MOMENT_BYTES = 16  # A mean and a sum of squares.


class VariableFeatures(Step):
    """Keeps the `n_top` most variable features, as `scanpy.pp.highly_variable_genes` does."""

    name = "variable_features"
    order = StepOrder.VARIABLE_FEATURES

    n_top: int = Field(default=2000, ge=1)
    flavor: Literal[
        "seurat",
        "cell_ranger",
        "vst",
        "seurat_v3_paper",
        "seurat_v3",
        "pearson_residuals",
        "variance",
    ] = "seurat"
    batch_key: str | None = None

    @field_validator("flavor", mode="before")
    @classmethod
    def _normalize_flavor(cls, flavor: Any) -> Any:
        return (
            _FLAVOR_ALIASES.get(flavor.lower(), flavor.lower())
            if isinstance(flavor, str)
            else flavor
        )

    @property
    def uses_counts(self) -> bool:
        return self.flavor not in ("seurat", "cell_ranger", "variance")

    def check_input(self, data: LabeledMatrix) -> None:
        if self.flavor == "variance":
            # A small `n_top` on a tall table is normal, so the shape then does not indicate that
            # the rows are genes.
            use_shape = self.n_top >= min(data.shape[1], _EXPRESSION_GENES)
            check_sample_axis(data, use_shape)

    def estimate_memory(self, data: LabeledMatrix, feature_count: int) -> int:
        if self.batch_key is None:
            return 0
        entry_count = count_levels(data, self.batch_key, "categorical") * feature_count
        state_bytes = _MOMENT_BYTES * entry_count
        # Count-based flavors keep the moments and clip limits of the first pass in memory during
        # the second pass.
        retained_bytes = 2 * state_bytes if self.uses_counts else 0
        return estimate_large_state_bytes(state_bytes) + retained_bytes

    def fit(self, context: ExecutionContext, matrix: TransformedMatrix) -> TransformedMatrix:
        scored_matrix = undo_logarithm(context, matrix) if self.flavor == "seurat" else matrix
        totals = None
        if self.uses_counts:
            scored_matrix = undo_normalization(matrix, self.flavor)
            if scored_matrix is matrix:
                scored_matrix, totals = profile_counts(context, matrix, self.name)
                matrix = matrix.add_sample_coordinates(scored_matrix.sample_coordinates)
        batches = split_into_batches(context, scored_matrix, self.batch_key)
        batch_moments = batches.compute_moments(context)
        if not any(moments.sum_squared_deviations.any() for moments in batch_moments):
            raise InputError(
                f"{matrix.source.name}: {self.name} finds no feature that varies among the "
                f"{context.get_shape(scored_matrix)[0]} sample(s)."
            )
        if self.flavor in ("seurat", "cell_ranger"):
            return context.select_features(matrix, self._select_by_dispersion(batch_moments))
        if self.flavor == "variance":
            variances = [moments.variance for moments in batch_moments]
        elif self.flavor == "pearson_residuals":
            depths = (totals or context.compute_sample_totals(scored_matrix)).sum
            variances = compute_residual_variances(context, batches, batch_moments, depths)
        else:
            variances = compute_standardized_variances(context, batches, batch_moments)
        return context.select_features(matrix, self._select_by_rank(variances))

    def _select_by_dispersion(self, batch_moments: list[Moments]) -> np.ndarray:
        if self.batch_key is None:
            return self._select_highest(
                compute_normalized_dispersions(batch_moments[0], self.flavor)
            )
        # As in scanpy, a feature gets a score of 0 in a batch in which it is not expressed.
        scores = np.zeros((len(batch_moments), len(batch_moments[0].mean)))
        selection_counts = np.zeros(scores.shape[1], int)
        for batch_scores, moments in zip(scores, batch_moments, strict=True):
            is_expressed = moments.mean != 0
            if is_expressed.any():
                dispersions = compute_normalized_dispersions(moments[is_expressed], self.flavor)
                batch_scores[is_expressed] = dispersions
                selection_counts[is_expressed] += self._select_highest(batch_scores[is_expressed])
        with np.errstate(invalid="ignore"):
            mean_scores = np.nansum(scores, 0) / np.sum(~np.isnan(scores), 0)
        return self._select_first(-selection_counts, -round_for_ties(mean_scores))

    def _select_highest(self, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the `n_top` highest `scores`, including ties, as in scanpy."""
        top_scores = np.sort(scores[~np.isnan(scores)])[::-1][: self.n_top]
        return scores >= (top_scores[-1] if len(top_scores) else np.inf)

    def _select_by_rank(self, batch_scores: list[np.ndarray]) -> np.ndarray:
        """Sort by the number of batches that select a feature, and by its median rank in those."""
        # Rare genes have mathematically equal scores. Rounding to float32 keeps them tied for any
        # order of summation.
        scores = np.divide(batch_scores, np.max(batch_scores)).astype(np.float32)
        order = np.argsort(-scores, axis=1, kind="stable")
        ranks = np.sort(np.argsort(order, axis=1), axis=0)
        selection_counts = np.sum(ranks < self.n_top, axis=0)
        middle_indices = np.maximum(np.array([selection_counts - 1, selection_counts]) // 2, 0)
        median_ranks = np.take_along_axis(ranks, middle_indices, 0).mean(0)
        if self.flavor == "seurat_v3":  # scanpy sorts by the rank first. Seurat does not.
            return self._select_first(median_ranks, -selection_counts)
        return self._select_first(-selection_counts, median_ranks)

    def _select_first(self, primary_key: np.ndarray, secondary_key: np.ndarray) -> np.ndarray:
        mask = np.zeros(len(primary_key), bool)
        mask[np.lexsort((secondary_key, primary_key))[: self.n_top]] = True
        return mask

    @property
    def learned_quantity(self) -> str:
        return "features"

    @property
    def pass_count(self) -> int:
        return 2 if self.uses_counts else 1

    def get_max_feature_count(self, feature_count: int) -> int:
        return min(feature_count, self.n_top)
