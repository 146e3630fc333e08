"""Runs jobs with `task: stream`."""

from functools import partial
from pathlib import Path

from dimred_dask import api, streams
from dimred_dask.api import require_local_path
from dimred_dask.display import SummaryTable
from dimred_dask.errors import InputError
from dimred_dask.notices import issue_warning
from dimred_dask.readers.genotypes.concatenation import group_by_cohort
from dimred_dask.results.summary import describe_result, format_path
from dimred_dask.step_flags import STEP_FLAGS
from dimred_dask.streams.summary import describe_change, describe_status

from .config import StreamConfig


def run_stream_job(job: StreamConfig) -> str:
    """Run the action of `job`, write a snapshot if it has an output, and return the summaries."""
    if job.output is not None:
        api.check_output(job.output, job.overwrite, job.stream)
    action = _resolve_action(job)
    summaries = [] if action == "snapshot" else [_run_action(job, action)]
    if job.output is not None:
        result = streams.create_snapshot(
            job.stream, job.compute, job.output, job.overwrite, job.frozen
        )
        summaries.append(describe_result(result, format_path(job.output)))
    return "\n\n".join(map(str, summaries))


def describe_stream_plan(job: StreamConfig) -> SummaryTable:
    """Return the action, the inputs and the snapshot path of `job`, without running it."""
    action = _resolve_action(job)
    inputs = _open_inputs(job, action)
    lines = {"Action": f"{action} {format_path(job.stream)}"}
    if inputs:
        lines["Input"] = "; ".join(map(str, inputs))
    if job.output is not None:
        lines["Snapshot"] = format_path(job.output)
    return SummaryTable(lines)


def _resolve_action(job: StreamConfig) -> str:
    """Return `job.action` or its default, after checking the options against an existing stream."""
    stream_exists = api.is_stream(job.stream)
    action: str
    if job.action is not None:
        action = job.action
    elif job.input is None:
        action = "snapshot"
    else:
        action = "append" if stream_exists else "init"
    if stream_exists and action != "init":
        _check_options_unchanged(job)
    return action


def _check_options_unchanged(job: StreamConfig) -> None:
    """Raise `InputError` if `job` sets a fit option to a value that the stream does not have."""
    explicit_keys = {"recipe" if name in STEP_FLAGS else name for name in job.model_fields_set}
    fit_keys = set(api.DecompositionOptions.model_fields) - {"task", "compute"}
    compared_keys = sorted(explicit_keys & fit_keys)
    if not compared_keys:
        return
    stored = streams.read_options(job.stream)
    requested = job.get_fit_options()
    recipe = requested.recipe.add_genotype_steps(stored.recipe.is_for_genotypes)
    recipe = recipe.with_paths(Path.absolute)
    for step in stored.recipe.steps:
        # `init` adds this step by itself if the first input has several feature types.
        if step.name == "feature_type" and not recipe.has_step(type(step)):
            recipe = recipe.with_step(step.name, **dict(step))
    requested = requested.model_copy(update={"recipe": recipe})
    changed_keys = [key for key in compared_keys if getattr(stored, key) != getattr(requested, key)]
    if changed_keys:
        raise InputError(
            f"{job.stream} was created with a different {' and '.join(changed_keys)}, which cannot "
            "be changed. Omit that option, or use the stream as the input of a pca job."
        )


def _open_inputs(job: StreamConfig, action: str) -> list[api.LabeledMatrix]:
    if job.input is None or action == "watch":
        return []
    open_path = (
        api.open_matrix if action == "init" else partial(streams.open_batch_input, job.stream)
    )
    open_options = job.input.get_open_options(job.compute)
    paths = list(job.input.path)
    if job.action is None and action == "append":
        # A config lists all inputs so far, and running it again must not undo a removal.
        for path in streams.list_excluded_files(job.stream, paths):
            issue_warning(streams.describe_exclusion(path))
            paths.remove(path)
    with job.compute.limit_parser_threads():
        inputs = [open_path(path, **open_options) for path in paths]
        return group_by_cohort(inputs, job.compute.scratch_parent)


def _run_action(job: StreamConfig, action: str) -> SummaryTable | str:
    """Run any action other than "snapshot", and return its summary."""
    path = job.stream
    inputs = _open_inputs(job, action)
    match action:
        case "init":
            change = streams.create_stream(path, inputs, job.get_fit_options(), job.name)
            model_summary = describe_status(streams.read_status(path), brief=True)
            return f"{describe_change(change)}\n{model_summary}"
        case "append" if not inputs:  # Every input was skipped.
            return describe_status(streams.read_status(path))
        case "append":
            change = streams.append_batches(
                path, inputs, job.compute, job.name, job.allow_repeat, refit=job.refit
            )
            return describe_change(change)
        case "remove" if job.batch is not None:
            return describe_change(streams.remove_batch(path, job.batch, job.compute))
        case "remove" if job.sample_list is not None:
            return describe_change(streams.remove_samples(path, job.sample_list, job.compute))
        case "refit":
            return describe_change(streams.refit_stream(path, job.compute))
        case "rollback":
            return describe_change(streams.roll_back_stream(path, job.compute, job.to))
        case "status":
            return describe_status(streams.read_status(path, job.compute if job.drift else None))
        case "verify":
            version = streams.verify_stream(path)
            return (
                f"Version {version} of {format_path(path)} is intact: every file matches its "
                "checksum."
            )
        case "watch":
            return _run_watcher(job)
    raise AssertionError(f"unhandled action: {action}")


def _run_watcher(job: StreamConfig) -> SummaryTable:
    """Print a summary of each append, and return the status of the stream at the end."""
    assert job.input is not None
    if len(job.input.path) > 1:
        raise InputError(f"input: watch takes one directory, not {len(job.input.path)}.")
    directory = require_local_path(job.input.path[0], "A watched directory")
    open_options = job.input.get_open_options(job.compute)
    changes = streams.watch_directory(
        job.stream, directory, job.compute, open_options, job.settle, job.once
    )
    for change in changes:
        print(describe_change(change), end="\n\n", flush=True)
    return describe_status(streams.read_status(job.stream))
