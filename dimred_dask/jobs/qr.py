"""The QR factorization of a matrix, by TSQR or by block QR."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import Field

from ..blocks import FLOAT64
from ..errors import InputError
from ..execution import ExecutionConfig, Executor
from ..matrix import ExecutionContext, TransformedMatrix
from ..matrix.inputs import check_size, create_matrix, select_score_dtype
from ..matrix.memory import limit_concurrency
from ..matrix.rows import check_chunks_written, write_rows
from ..readers.labeled_matrix import LabeledMatrix
from ..reductions import RFactorReduction, Scaling
from ..solvers.tiled_qr import (
    BlockQRSchedule,
    TiledFactors,
    TileLayout,
    apply_q,
    apply_qt,
    factor_tiles,
    select_tile_layout,
)
from ..solvers.tiled_qr.factorization import create_tiled_array, get_tile_chunks
from ..storage.result_group import GroupWriter
from ..storage.temporary_arrays import ScratchDirectory, as_dask
from .matrix_job import JobOutput, MatrixJob, MatrixJobPlan

# The total row count of the buffers for updating R: a dense tile and its transpose.
_UPDATE_BUFFER_ROWS = 2048


class QrJob(MatrixJob):
    """Computes A = QR. Q is always computed from Householder reflectors."""

    stored_names = "Q", "R", "sample", "feature", "component"
    method_aliases = {"auto": "tsqr", "block_qr": "block"}  # noqa: RUF012

    task: Literal["qr"] = "qr"
    method: Literal["tsqr", "block"] = "tsqr"
    mode: Literal["reduced", "r", "factors"] = "reduced"
    tile_size: int | None = Field(default=None, ge=1)

    def _get_tile_size(self, context: ExecutionContext, column_count: int) -> int | None:
        """Return the required tile size, or None if the layout may select it."""
        if self.method == "block":
            return self.tile_size
        size = self.tile_size or TileLayout.select_tile_height(
            column_count, context.budget.available_bytes
        )
        return max(size, column_count)

    def _needs_tiles(self, shape: tuple[int, int]) -> bool:
        """Return False for TSQR of a tall matrix without Q, whose blocks update R directly."""
        return self.method != "tsqr" or self.mode != "r" or shape[0] < shape[1]

    def create_plan(self, context: ExecutionContext, data: LabeledMatrix) -> MatrixJobPlan:
        check_size(data)
        column_count = data.shape[1]
        if not self._needs_tiles(data.shape):
            task_bytes = FLOAT64.itemsize * column_count * (2 * column_count + _UPDATE_BUFFER_ROWS)
            matrix, available_bytes = limit_concurrency(
                context,
                create_matrix(context, data),
                "TSQR (method='block' needs less)",
                task_bytes,
            )
            reason = "each block updates R directly"
            return MatrixJobPlan(matrix, self.method, reason, 1, available_bytes)
        tile_size = self._get_tile_size(context, column_count)
        max_rows = tile_size or TileLayout.select_tile_size(
            *data.shape, context.budget.available_bytes
        )
        matrix = create_matrix(context, data, max_partition_rows=max_rows)
        matrix, _ = limit_concurrency(context, matrix, "reading")
        layout = select_tile_layout(context, matrix, data.shape, tile_size)
        reason = (
            f"it has {layout.grid_shape[0]} × {layout.grid_shape[1]} tiles of side "
            f"{layout.tile_size:,}, in {layout.domain_count} domain(s)"
        )
        available_bytes = context.budget.available_bytes - layout.estimate_bytes(context, matrix)
        return MatrixJobPlan(matrix, self.method, reason, 1, available_bytes)

    def _compute_output(
        self,
        context: ExecutionContext,
        matrix: TransformedMatrix,
        available_bytes: int,
        writer: GroupWriter | None,
    ) -> JobOutput:
        if writer and self.mode == "factors":
            raise InputError(
                "mode factors cannot be written to an output, and is available only in Python. "
                "In a config, set mode to reduced or r."
            )
        data = matrix.data
        factors = None
        if self._needs_tiles(data.shape):
            factors = self._factor_tiles(context, matrix)
            r_factor = factors.R
        else:
            reduction = RFactorReduction(context.backend, matrix.feature_count, Scaling())
            r_factor = context.reduce(matrix, "QR", reduction)
            r_factor *= np.where(r_factor.diagonal() < 0, -1, 1)[:, None]
        if isinstance(r_factor, np.ndarray) and not np.isfinite(r_factor.diagonal()).all():
            raise InputError(f"{data.name} has columns whose norms overflow. Rescale it.")

        concurrency = matrix.max_concurrency
        if writer is None:
            if self.mode == "r" or factors is None:
                return JobOutput(r_factor)
            if self.mode == "factors":
                return JobOutput(factors)
            return JobOutput((factors._multiply_q(context, None, concurrency), r_factor))
        writer.write_labels("feature", data.features.make_unique())
        target = writer.create_array("R", ("component", "feature"), r_factor.shape, FLOAT64)
        write_rows(context, "R", r_factor, target, reads_input=False, max_concurrency=concurrency)
        if factors and self.mode == "reduced":
            writer.write_labels("sample", data.samples)
            shape = data.shape[0], r_factor.shape[0]
            chunks = get_tile_chunks(shape, factors.factors.layout.tile_size)
            target = writer.create_array("Q", ("sample", "component"), shape, factors.dtype, chunks)
            apply_q(context, factors.factors, None, target, concurrency)
            check_chunks_written(context, "Q", target)
        return JobOutput(None)

    def _factor_tiles(self, context: ExecutionContext, matrix: TransformedMatrix) -> QRFactors:
        tile_size = self._get_tile_size(context, matrix.feature_count)
        layout = select_tile_layout(context, matrix, context.get_shape(matrix), tile_size)
        keep_reflectors = self.mode != "r"
        used_bytes = layout.estimate_bytes(context, matrix) + matrix.blocks.cached_bytes
        reflector_bytes = FLOAT64.itemsize * layout.row_count * layout.rank
        reflectors_fit = 2 * reflector_bytes <= context.budget.available_bytes - used_bytes
        directory = None
        if keep_reflectors and (context.scheduler.is_remote or not reflectors_fit):
            context.require_scratch_directory("Keeping Q")
            directory = ScratchDirectory(context.scratch_parent)
        path = directory.path if directory else None
        factors = factor_tiles(context, matrix, layout, Scaling(), keep_reflectors, path)
        source = matrix.source
        dtype = select_score_dtype(source)
        return QRFactors(factors, dtype, source.in_memory, self.compute, directory)


@dataclass(frozen=True, repr=False)
class QRFactors:
    """A = QR, with Q stored as Householder reflectors in memory or in scratch files.

    Q has min(m, n) orthonormal columns, and the diagonal of R is non-negative.
    `qr(X, mode="factors")` returns an instance.
    """

    factors: TiledFactors
    dtype: np.dtype
    in_memory: bool
    compute: ExecutionConfig
    # Holding this reference prevents the deletion of the reflector files.
    directory: ScratchDirectory | None

    @property
    def R(self) -> Any:  # noqa: N802  The released name of the factor.
        """R as a NumPy array, or a Dask array if the input is lazy and R exceeds the budget."""
        r_factor = self.factors.r_factor
        if isinstance(r_factor, np.ndarray):
            return r_factor
        if self.in_memory or not self.factors.layout.spills_r_factor:
            return r_factor[:, :]
        return as_dask(r_factor)

    @property
    def schedule(self) -> BlockQRSchedule:
        """The steps of the factorization, as a `BlockQRSchedule`."""
        return self.factors.layout.schedule

    def apply_q(self, operand: Any = None) -> Any:
        """Return Q · `operand`.

        Parameters
        ----------
        operand : array-like of shape (min(m, n),) or (min(m, n), p), default=None
            None stands for the identity, so that Q itself is returned.

        Returns
        -------
        ndarray or dask.array.Array of shape (m,) or (m, p)
            A Dask array unless the input was in memory.
        """
        with Executor.start(self.compute) as executor:
            if operand is None:
                return self._multiply_q(executor, None, executor.scheduler.thread_count)
            operand = np.asarray(operand, np.float64)
            _check_operand(operand, self.factors.layout.rank)
            columns = operand.reshape(len(operand), -1)
            product = self._multiply_q(executor, columns, executor.scheduler.thread_count)
        return product[:, 0] if operand.ndim == 1 else product

    def apply_qt(self, operand: Any) -> np.ndarray:
        """Return Qᵀ · `operand`.

        Parameters
        ----------
        operand : array-like of shape (m,) or (m, p)
            A two-dimensional Zarr array is read tile by tile. Anything else is loaded.

        Returns
        -------
        ndarray of shape (min(m, n),) or (min(m, n), p)
        """
        if not hasattr(operand, "store_path") or operand.ndim == 1:
            operand = np.asarray(operand, np.float64)
        _check_operand(operand, self.factors.layout.row_count)
        with Executor.start(self.compute) as executor:
            columns = operand[:, None] if operand.ndim == 1 else operand
            product = apply_qt(executor, self.factors, columns)
        return product[:, 0] if operand.ndim == 1 else product

    def _multiply_q(
        self, executor: Executor, operand: np.ndarray | None, max_concurrency: int
    ) -> Any:
        layout = self.factors.layout
        shape = layout.row_count, layout.rank if operand is None else operand.shape[1]
        product_bytes = FLOAT64.itemsize * shape[0] * shape[1]
        fits_memory = self.in_memory or product_bytes <= executor.budget.available_bytes / 8
        target = create_tiled_array(executor, shape, self.dtype, layout.tile_size, fits_memory)
        # A task holds two copies of a column of tiles as tall as R, and one row's reflectors.
        row_count = 2 * layout.rank + 4 * min(layout.tile_size, layout.row_count)
        task_bytes = FLOAT64.itemsize * min(layout.tile_size, shape[1]) * row_count
        concurrency = max(
            1, min(max_concurrency, executor.budget.available_bytes // (2 * task_bytes))
        )
        apply_q(executor, self.factors, operand, target, concurrency)
        return target[:, :] if self.in_memory else as_dask(target)

    def __repr__(self) -> str:
        layout = self.factors.layout
        return (
            f"QR of {layout.row_count:,} × {layout.column_count:,}, in "
            f"{layout.grid_shape[0]} × {layout.grid_shape[1]} tiles"
        )


def _check_operand(operand: Any, row_count: int) -> None:
    if operand.ndim not in (1, 2) or operand.shape[0] != row_count or not operand.size:
        raise InputError(f"The operand has shape {operand.shape}, and must have {row_count} rows.")
