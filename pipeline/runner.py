"""Runs validated jobs and returns their summaries.

Streams and conversions are imported only where they are used, so that other jobs start sooner.
"""

from dimred_dask import api
from dimred_dask.display import SummaryTable
from dimred_dask.errors import InputError
from dimred_dask.results.summary import describe_result, describe_task, format_path

from .config import FigureConfig, FileJobConfig, InputConfig, JobConfig, ProjectionJob, StreamConfig
from .figure_runner import run_figure_job


def run_job(job: JobConfig, dry_run: bool = False) -> SummaryTable | str:
    """Run `job` and return the summary of its result. With `dry_run`, only return its plan."""
    if isinstance(job, StreamConfig):
        from .stream_runner import describe_stream_plan, run_stream_job

        return describe_stream_plan(job) if dry_run else run_stream_job(job)
    if isinstance(job, FigureConfig):
        return run_figure_job(job, dry_run)
    if isinstance(job, ProjectionJob):
        return run_projection(job, dry_run)
    assert isinstance(job, FileJobConfig)
    data = job.input.open_paths(job.compute)
    assert isinstance(job, api.DecompositionOptions | api.MatrixJob)
    if dry_run:
        return api.describe_plan(data, job)
    if isinstance(job, api.MatrixJob):
        job_output = api.run_matrix_job(data, job, job.output, job.overwrite)
        return describe_task(job_output.report, format_path(job.output))
    return describe_result(api.fit(data, job, job.output, job.overwrite), format_path(job.output))


def run_projection(job: ProjectionJob, dry_run: bool = False) -> SummaryTable:
    """Project `job.input` onto `job.model`, and return the summary of the result.

    With `dry_run`, only open both, and return the summary of the input.
    """
    api.check_output(job.output, job.overwrite, job.model)
    if api.is_stream(job.model):
        from dimred_dask.streams import compute_snapshot_model

        model = compute_snapshot_model(job.model, job.compute, job.frozen)
    elif job.frozen:
        raise InputError(
            f"--frozen selects the running model of a stream, but {job.model} is not a stream. "
            "Omit --frozen."
        )
    else:
        model = api.read_result(job.model).model
    if job.mind is not None:
        model = model.with_max_missing(job.mind)
    data = job.input.open_paths(job.compute, model.layer, fitted_names=lambda: model.input_names)
    if dry_run:
        return data.describe()
    result = api.project(
        model,
        data,
        job.compute,
        job.output,
        job.overwrite,
        str(job.model),
        correct=not job.plain,
        shrinkage_correction=job.shrinkage_correction,
        overlap=job,
    )
    return describe_result(result, format_path(job.output))


def run_conversion(job: FileJobConfig) -> SummaryTable:
    """Convert `job.input` to a Zarr store, and return the summary of that store."""
    from dimred_dask.jobs.conversion import convert

    data = job.input.open_paths(job.compute)
    convert(data, job.compute, job.output, job.overwrite)
    return _describe_input(api.open_matrix(job.output))


def describe_path(input_config: InputConfig) -> SummaryTable:
    """Return the summary of the stream, the result or the input files in `input_config`."""
    path = input_config.path[0]
    is_single_path = len(input_config.path) == 1
    if is_single_path and api.is_stream(path):
        from dimred_dask.streams import read_status
        from dimred_dask.streams.summary import describe_status

        return describe_status(read_status(path))
    if not (is_single_path and api.is_result(path)):
        return _describe_input(input_config.open_paths(api.ExecutionConfig()))
    report = api.read_report(path)
    if "model" in report:
        return describe_result(api.read_result(path), format_path(path))
    return describe_task(report, format_path(path))


def _describe_input(data: api.LabeledMatrix) -> SummaryTable:
    from dimred_dask.jobs.conversion import read_conversion_warnings

    summary = data.describe()
    messages = [message for path in data.paths for message in read_conversion_warnings(path)]
    if messages:
        summary["Warnings"] = "\n".join(messages)
    return summary
