"""Johnson–Lindenstrauss projection, and the distortion that it causes."""

from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ..blocks import FLOAT64, ROWS, IndexedBlock, SparseBlock
from ..errors import InputError
from ..matrix import SAMPLES, ExecutionContext, TransformedMatrix
from ..matrix.inputs import check_size, create_matrix, select_score_dtype
from ..matrix.memory import limit_concurrency
from ..matrix.rows import RowOutput
from ..matrix.transforms import ReindexFeatures
from ..readers.labeled_matrix import LabeledMatrix
from ..reductions import CollectReduction
from ..storage.result_group import GroupWriter
from .matrix_job import JobOutput, MatrixJob, MatrixJobPlan
from .random_matrix import (
    COLUMNS_PER_SEED,
    DimensionBound,
    Projector,
    RandomMatrix,
    RandomMatrixKind,
    jl_dimension,
)

# The distortion is measured on a subsample of at most this many rows, and of about this many stored
# values.
_MAX_MEASURED_SAMPLES = 100
_MAX_MEASURED_VALUES = 1 << 23
_SPARSE_ENTRY_BYTES = 40  # The peak bytes per non-zero while a sparse random matrix is generated.
_PANEL_BUDGET_DIVISOR = 3  # The panels of the random matrix use at most a third of the budget.


class RandomProjectionJob(MatrixJob):
    """Multiplies the samples by a random matrix that is generated from `seed`."""

    stored_names = "scores", "sample", "component"
    method_aliases = {"auto": "gaussian"}  # noqa: RUF012

    task: Literal["random_projection"] = "random_projection"
    n_components: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    eps: float = Field(default=0.1, gt=0, lt=1)
    bound: DimensionBound = "proven"
    method: RandomMatrixKind = "gaussian"
    # None selects 1/√(number of features).
    density: float | None = Field(default=None, gt=0, le=1)  # For method sparse only.
    seed: int = Field(default=0, ge=0)

    def create_random_matrix(self, data: LabeledMatrix) -> RandomMatrix:
        """Return the description of the random matrix for the shape of `data`."""
        check_size(data)
        sample_count, feature_count = data.shape
        if self.n_components == "auto":
            dimension_count = jl_dimension(sample_count, self.eps, self.bound)
            if not 0 < dimension_count <= feature_count:
                raise InputError(
                    f"{data.name}: eps={self.eps:g} and {sample_count:,} sample(s) require "
                    f"{dimension_count:,} dimensions, and it has {feature_count:,} features. "
                    "Increase eps, or set n_components."
                )
        else:
            dimension_count = self.n_components
        density = self.density or feature_count**-0.5
        return RandomMatrix(feature_count, dimension_count, self.method, density, self.seed)

    def create_plan(self, context: ExecutionContext, data: LabeledMatrix) -> MatrixJobPlan:
        random_matrix = self.create_random_matrix(data)
        matrix, available_bytes = _create_input_matrix(context, data, random_matrix)
        cause = "are set by n_components"
        if self.n_components == "auto":
            cause = f"keep distances within 1 ± {self.eps:g}"
        reason = f"{random_matrix.dimension_count:,} dimensions {cause}"
        return MatrixJobPlan(matrix, self.method, reason, 2, available_bytes)

    def _compute_output(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        available_bytes: int,
        writer: GroupWriter | None,
    ) -> JobOutput:
        rows = _create_row_output(context, matrix, self.create_random_matrix(matrix.data))
        scores = None
        if writer:
            writer.write_labels("sample", matrix.data.samples)
            rows.write_array(
                context, partial(writer.create_array, "scores", ("sample", "component"))
            )
        else:
            scores = rows.compute_detached(context)
        return JobOutput(
            scores, {"distortion": measure_distortion(context, rows, self.eps, self.seed)}
        )


def project_rows(
    context: ExecutionContext,
    data: LabeledMatrix,
    random_matrix: RandomMatrix,
    feature_indices: np.ndarray | None,
) -> RowOutput:
    """Return the lazy projection of `data`.

    `feature_indices` has the row of `random_matrix` for each feature, or is None for the identity.
    """
    matrix, available_bytes = _create_input_matrix(context, data, random_matrix)
    if feature_indices is not None:
        matrix = context.append_transform(matrix, ReindexFeatures(feature_indices))
    matrix = context.ensure_major_axis(matrix, SAMPLES, available_bytes)
    return _create_row_output(context, matrix, random_matrix)


def _select_panel_width(
    context: ExecutionContext, random_matrix: RandomMatrix, dtype: np.dtype
) -> int:
    """Return the number of columns of `random_matrix` to generate at once.

    The panels may use 1 / `_PANEL_BUDGET_DIVISOR` of the budget. If one copy of the whole matrix
    per process fits, all columns are returned. Otherwise the memory is divided among the tasks.
    """
    column_count = (
        context.budget.available_bytes
        // _PANEL_BUDGET_DIVISOR
        // (random_matrix.feature_count * dtype.itemsize)
    )
    if random_matrix.dimension_count <= column_count // max(context.budget.process_count - 1, 1):
        return random_matrix.dimension_count
    group_count = max(column_count // context.scheduler.thread_count // COLUMNS_PER_SEED, 1)
    return group_count * COLUMNS_PER_SEED


def _create_input_matrix(
    context: ExecutionContext, data: LabeledMatrix, random_matrix: RandomMatrix
) -> tuple[TransformedMatrix, int]:
    dtype = select_score_dtype(data.source)
    dimension_count = random_matrix.dimension_count
    panel_width = min(_select_panel_width(context, random_matrix, dtype), dimension_count)
    panel_bytes = random_matrix.feature_count * panel_width * dtype.itemsize
    if random_matrix.kind == "sparse":
        panel_width = dimension_count
        nnz = random_matrix.density * random_matrix.feature_count * dimension_count
        panel_bytes = int(_SPARSE_ENTRY_BYTES * nnz)
    is_shared = panel_width == dimension_count
    # If panels are generated again for each block, blocks should be as tall as the budget allows.
    output_width = dimension_count if is_shared else max(dimension_count // 4, 1)
    matrix = create_matrix(context, data, dtype, output_width)
    task_bytes = 0 if is_shared else panel_bytes
    if not matrix.feature_major:
        max_row_count = int(context.compute_partition_lengths(matrix).max())
        task_bytes += 2 * max_row_count * dimension_count * dtype.itemsize
    shared_bytes = panel_bytes if is_shared else 0
    return limit_concurrency(context, matrix, "projecting", task_bytes, shared_bytes)


def _create_row_output(
    context: ExecutionContext, matrix: TransformedMatrix, random_matrix: RandomMatrix
) -> RowOutput:
    dtype = select_score_dtype(matrix.source)
    projector = Projector(random_matrix, _select_panel_width(context, random_matrix, dtype), dtype)
    return RowOutput("projection", matrix, projector, random_matrix.dimension_count, dtype)


def measure_distortion(
    context: ExecutionContext, rows: RowOutput, eps: float, seed: int
) -> dict[str, Any]:
    """Summarize the ratios of projected to true squared distances in a subsample, in one pass."""
    sample_count = context.get_shape(rows.matrix)[0]
    max_sample_count = _MAX_MEASURED_VALUES * sample_count // max(rows.matrix.source.nnz, 1)
    measured_count = min(sample_count, _MAX_MEASURED_SAMPLES, max(2, max_sample_count))
    indices = np.random.default_rng(seed).choice(sample_count, measured_count, replace=False)
    indexed_blocks = context.reduce(
        rows.matrix, "sampling pairs", CollectReduction(partial(_copy_samples, indices))
    )
    indexed_block = IndexedBlock.concatenate(list(filter(None, indexed_blocks)), ROWS)
    points = SparseBlock.from_block(indexed_block.block).astype(FLOAT64).to_scipy()
    projections = rows.function(indexed_block).astype(FLOAT64)
    ratio_chunks = [np.empty(0)]
    for index in range(1, measured_count):
        distances = (points[:index] - points[[index] * index]).power(2).sum(1)
        projected_distances = ((projections[:index] - projections[index]) ** 2).sum(1)
        ratio_chunks.append(projected_distances[distances > 0] / distances[distances > 0])
    ratios = np.concatenate(ratio_chunks)
    return {
        "pairs": len(ratios),
        "least": float(ratios.min()) if len(ratios) else 1.0,
        "most": float(ratios.max()) if len(ratios) else 1.0,
        "eps": eps,
        "share_outside": float(np.count_nonzero(np.abs(ratios - 1) > eps) / max(len(ratios), 1)),
    }


def _copy_samples(indices: np.ndarray, indexed_block: IndexedBlock) -> IndexedBlock | None:
    mask = np.isin(indexed_block.samples, indices)
    if not mask.any():
        return None
    return IndexedBlock.concatenate([indexed_block.select_samples(mask)], ROWS)
