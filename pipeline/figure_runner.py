"""Runs the jobs with `task: plot` and `task: report`."""

from dimred_dask.display import SummaryTable

from .config import FigureConfig, PlotConfig
from .startup import optimize_imports

_JOB_KEYS = "task", "result", "output", "compute", "storage_options"


def run_figure_job(job: FigureConfig, dry_run: bool) -> SummaryTable | str:
    """Write the figure or the report of `job`, and return its path."""
    if dry_run:
        return SummaryTable(Input=str(job.result), Output=str(job.output))
    with optimize_imports():
        from dimred_dask import plot, reports

    options = {name: value for name, value in job if value is not None and name not in _JOB_KEYS}
    write_output = plot.save_figure if isinstance(job, PlotConfig) else reports.report
    return str(write_output(job.result, job.output, **options))
