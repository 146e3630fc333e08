"""The Gram matrix AᵀA, exact or sampled."""

from typing import Any, Literal

import numpy as np
from pydantic import Field

from ..blocks import FLOAT64
from ..errors import InputError
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.entry_sampling import sample_entries
from ..matrix.inputs import create_matrix
from ..matrix.memory import limit_concurrency
from ..readers.labeled_matrix import LabeledMatrix
from ..reductions import GramReduction, Scaling, estimate_gram_task_bytes
from ..solvers.sampled_gram import SAMPLING_BLOCK_COPIES, SamplingOptions
from ..storage.result_group import GroupWriter
from .matrix_job import JobOutput, MatrixJob, MatrixJobPlan


class SampledJob(MatrixJob, SamplingOptions):
    """A job that may compute on a sample of the entries."""

    method_aliases = {"gram": "exact", "sampled_gram": "sampled"}  # noqa: RUF012

    method: Literal["auto", "exact", "sampled"] = "auto"
    seed: int = Field(default=0, ge=0)

    def _select_gamma(self, matrix: TransformedMatrix) -> float | None:
        gamma = None if self.method == "exact" else self.compute_gamma(matrix.feature_count)
        if self.method == "sampled" and gamma is None:
            raise InputError("method='sampled' requires one of gamma, threshold and tolerance.")
        return gamma

    def _estimate_sampling_bytes(self, matrix: TransformedMatrix) -> int:
        if self._select_gamma(matrix) is None or matrix.source.is_sparse:
            return 0
        return SAMPLING_BLOCK_COPIES * matrix.blocks.block_bytes


def estimate_gram_bytes(context: ExecutionContext, matrix: TransformedMatrix) -> int:
    """Return the bytes per task of the features' Gram matrix, with its copies on a cluster."""
    copy_count = 2 if context.scheduler.is_remote else 1
    return copy_count * estimate_gram_task_bytes(matrix.feature_count)


class GramJob(SampledJob):
    """Computes the inner products of all pairs of features."""

    stored_names = "gram", "feature", "other_feature"

    task: Literal["gram"] = "gram"

    def create_plan(self, context: ExecutionContext, data: LabeledMatrix) -> MatrixJobPlan:
        matrix = create_matrix(context, data)
        task_bytes = estimate_gram_bytes(context, matrix) + self._estimate_sampling_bytes(matrix)
        purpose = f"a Gram matrix of {data.shape[1]:,} features"
        matrix, available_bytes = limit_concurrency(context, matrix, purpose, task_bytes)
        gamma = self._select_gamma(matrix)
        if gamma:
            return MatrixJobPlan(matrix, "sampled", f"γ is {gamma:.4g}", 2, available_bytes)
        return MatrixJobPlan(matrix, "exact", "no sampling option is set", 1, available_bytes)

    def _compute_output(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        available_bytes: int,
        writer: GroupWriter | None,
    ) -> JobOutput:
        report: dict[str, Any] = {}
        gamma = self._select_gamma(matrix)
        if gamma:
            sample = sample_entries(context, matrix, gamma, self.seed)
            gram, report["sampling"] = sample.compute_gram(context)
        else:
            reduction = GramReduction(context.backend, matrix.feature_count, FLOAT64, Scaling())
            gram = context.reduce(matrix, "Gram matrix", reduction).matrix
        if not np.isfinite(gram.diagonal()).all():
            raise InputError(
                f"{matrix.data.name} has values so large that their squares overflow. Rescale it."
            )
        if writer:
            features = matrix.data.features.make_unique()
            writer.write_labels("feature", features)
            writer.write_array(
                "other_feature", ("other_feature",), features.read_column(features.coordinate)
            )
            writer.write_array("gram", ("feature", "other_feature"), gram)
        return JobOutput(gram, report)
