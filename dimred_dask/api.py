"""The job functions that the estimators and the command line call."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .decomposition.feature_overlap import OverlapOptions
from .decomposition.model import Model, Result
from .decomposition.options import DecompositionOptions
from .decomposition.reconstruction import compute_residual_sum_of_squares
from .display import SummaryTable
from .execution import ExecutionConfig, Executor
from .jobs import (
    DecompositionJob,
    JobOutput,
    MatrixJob,
    ProjectionJob,
    create_context,
    run_job,
)
from .matrix import SAMPLES, ExecutionContext
from .matrix.inputs import create_matrix
from .matrix.iterator_source import consume_iterator
from .matrix.memory import limit_concurrency
from .matrix.rows import write_rows
from .preprocessing import Recipe
from .readers.inputs import open_matrix, open_with_fitted_layer
from .readers.labeled_matrix import LabeledMatrix
from .readers.options import OpenOptions
from .readers.registry import register_directory_reader
from .reductions import Scaling
from .results.store import ResultWriter, read_result, write_loaded_result
from .settings import ConfigModel
from .storage.atomic_writes import check_output, stage_store
from .storage.locations import Location, Url, parse_location, require_local_path
from .storage.object_storage import normalize_storage_options
from .storage.result_group import ResultReader, is_result
from .storage.stream_layout import is_stream

__all__ = [
    "ConfigModel",
    "DecompositionOptions",
    "ExecutionConfig",
    "LabeledMatrix",
    "Location",
    "MatrixJob",
    "Model",
    "OverlapOptions",
    "Recipe",
    "Result",
    "Url",
    "check_output",
    "compute_model_error",
    "compute_subspace_error",
    "create_context",
    "create_seed",
    "describe_plan",
    "export_result",
    "fit",
    "is_result",
    "is_stream",
    "normalize_storage_options",
    "open_data",
    "open_matrix",
    "open_with_fitted_layer",
    "parse_location",
    "project",
    "read_report",
    "read_result",
    "require_local_path",
    "run_matrix_job",
    "write_result",
]


def open_data(
    data: Any, execution_config: ExecutionConfig, fitted_layer: str = "X", **options: Any
) -> LabeledMatrix:
    """Open `data` with `open_with_fitted_layer`. An iterator is first written to scratch files."""
    if isinstance(data, Iterator):
        return consume_iterator(data, execution_config.scratch_parent)
    with execution_config.limit_parser_threads():
        return open_with_fitted_layer(
            data, fitted_layer, scratch=execution_config.scratch_parent, **options
        )


def create_seed(random_state: Any) -> Any:
    """Return a seed for any `random_state` of scikit-learn or NumPy. None gives a random one."""
    if random_state is None:
        random_state = np.random.default_rng()
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return int.from_bytes(random_state.bytes(4)) >> 1  # A non-negative int32.
    return int(random_state) if isinstance(random_state, np.integer) else random_state


def describe_plan(data: LabeledMatrix, options: DecompositionOptions | MatrixJob) -> SummaryTable:
    """Return the method, the reason for it, the passes and the memory. No value is read."""
    job = DecompositionJob(options) if isinstance(options, DecompositionOptions) else options
    with ExecutionContext.start(options.compute) as context:
        return job.describe_plan(context, data)


def fit(
    data: LabeledMatrix,
    options: DecompositionOptions,
    output: Location | None = None,
    overwrite: bool = False,
    eager: bool = False,
) -> Result:
    """Fit a model and score its samples. If `output` is set, the scores are written to it.

    With `eager`, the scores are a NumPy array for any input.
    """
    return run_job(DecompositionJob(options, eager), data, options.compute, output, overwrite)


def project(
    model: Model,
    data: LabeledMatrix,
    execution_config: ExecutionConfig,
    output: Location | None = None,
    overwrite: bool = False,
    model_name: str = "the model",
    correct: bool = True,
    shrinkage_correction: bool = True,
    overlap: OverlapOptions | None = None,
    eager: bool = False,
) -> Result:
    """Apply the transforms of `model` to the samples of `data`, and compute their scores.

    `model_name` identifies the model in error messages. With `eager`, the scores are a NumPy
    array, and the samples have the coordinates that are computed with them.

    For genotypes, `correct` solves by least squares where calls are missing, and corrects shrinkage
    unless `shrinkage_correction` is false.
    """
    from .decomposition.genotype_projection import Corrections

    corrections = Corrections(shrinkage_correction) if correct else None
    return run_job(
        ProjectionJob(model, model_name, corrections, overlap, eager),
        data,
        execution_config,
        output,
        overwrite,
    )


def run_matrix_job(
    data: LabeledMatrix, job: MatrixJob, output: Location | None = None, overwrite: bool = False
) -> JobOutput:
    """Run a job that fits no model. If `output` is set, its arrays are written to it."""
    return run_job(job, data, job.compute, output, overwrite)


def write_result(
    result: Result, execution_config: ExecutionConfig, output: Location, overwrite: bool = False
) -> None:
    """Write `result` to `output` atomically. Lazy scores are computed with `execution_config`."""
    check_output(output, overwrite, *result.input_paths)
    scores = result.scores
    with stage_store(output, overwrite) as store:
        if isinstance(scores, np.ndarray):
            write_loaded_result(result, store)
            return
        writer = ResultWriter(store, result.model)
        with Executor.start(execution_config) as executor:
            if isinstance(output, Path):
                executor.scheduler.check_output(output)
            target = writer.create_scores(scores.shape, scores.dtype)
            write_rows(executor, "scores", scores, target, reads_input=True)
        writer.finish(result)


def compute_model_error(
    model: Model, data: LabeledMatrix, execution_config: ExecutionConfig, model_name: str
) -> float:
    """Return the Frobenius norm of the reconstruction error of `data`, after preprocessing."""
    from .decomposition.projection import transform_input

    with create_context(data, execution_config) as context:
        matrix = transform_input(context, model, data, model_name)
        residual, _ = compute_residual_sum_of_squares(
            context, matrix, model.components, model.scaling
        )
    return residual**0.5


def compute_subspace_error(
    data: LabeledMatrix, components: np.ndarray, execution_config: ExecutionConfig
) -> float:
    """Return the Frobenius norm of `X - X @ components.T @ components`, without preprocessing."""
    with create_context(data, execution_config) as context:
        matrix = create_matrix(context, data)
        matrix, available_bytes = limit_concurrency(
            context, matrix, "measuring the error", components.nbytes, components.nbytes
        )
        matrix = context.ensure_major_axis(matrix, SAMPLES, available_bytes)
        residual, _ = compute_residual_sum_of_squares(context, matrix, components, Scaling())
    return residual**0.5


def export_result(path: Location, to: str, output: Location, overwrite: bool) -> list[Location]:
    """Export the result at `path`, or the model of a stream. Return the paths that were written."""
    from .results.exports import formats

    return formats.export_result(path, to, output, overwrite, _load_model)


def _load_model(path: Location) -> Model:
    if not is_stream(path):
        return read_result(path).model
    from .streams import compute_snapshot_model

    return compute_snapshot_model(path, ExecutionConfig())


def read_report(path: Location) -> dict[str, Any]:
    """Return the report of the result store at `path`, for any type of job."""
    return ResultReader(path).attributes


def _open_stream(path: Path, options: OpenOptions) -> LabeledMatrix:
    # A local import, because it is slow and only streams need it.
    from .streams.reader import open_stream

    return open_stream(path, options)


register_directory_reader(is_stream, _open_stream)
