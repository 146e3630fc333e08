"""The `dimred stream` commands. Each builds and runs a job with `task: stream`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from . import flags
from .startup import optimize_imports

app = typer.Typer(
    help="Append batches of rows to a versioned store, and update its model.",
    **flags.TYPER_SETTINGS,
)

_StreamPath = Annotated[Path, Argument(metavar="STREAM", help="The stream directory.")]
_BatchName = Annotated[str | None, Option(help="The batch name.  [default: the file name]")]


def _run_action(action: str, arguments: dict[str, Any]) -> None:
    with optimize_imports():
        from . import config, runner

    raw_config = flags.build_config(arguments) | {"task": "stream", "action": action}
    print(runner.run_job(config.parse_job(raw_config)))


@app.command()
@flags.add_options(
    flags.FIT_OPTIONS, flags.INPUT_OPTIONS, flags.STREAM_STEP_OPTIONS, flags.COMPUTE_OPTIONS
)
def init(
    stream: _StreamPath,
    inputs: flags.Inputs,
    name: _BatchName = None,
    **shared_options: Any,
) -> None:
    """Create a stream, and freeze the parameters of its recipe on the first inputs."""
    _run_action("init", locals())


@app.command()
@flags.add_options(flags.INPUT_OPTIONS, flags.COMPUTE_OPTIONS)
def append(
    stream: _StreamPath,
    inputs: flags.Inputs,
    name: _BatchName = None,
    allow_repeat: Annotated[
        bool, Option("--allow-repeat", help="Append samples even if they are duplicates.")
    ] = False,
    refit: Annotated[
        bool, Option("--refit", help="Also refit on all rows. A new covariate level requires this.")
    ] = False,
    **shared_options: Any,
) -> None:
    """Append rows, and update the running model without reading earlier rows."""
    _run_action("append", locals())


@app.command()
@flags.add_options(flags.COMPUTE_OPTIONS)
def remove(
    stream: _StreamPath,
    batch: Annotated[str | None, Option(metavar="NAME", help="The batch to delete.")] = None,
    sample_list: Annotated[
        Path | None, Option(metavar="FILE", help="The samples to delete, one on each line.")
    ] = None,
    **shared_options: Any,
) -> None:
    """Permanently delete a batch or samples, from the model and from disk."""
    _run_action("remove", locals())


@app.command()
@flags.add_options(flags.COMPUTE_OPTIONS)
def snapshot(
    stream: _StreamPath,
    output: flags.Output,
    frozen: Annotated[
        bool, Option("--frozen", help="Keep the frozen parameters of the recipe, for stable axes.")
    ] = False,
    *,
    overwrite: flags.Overwrite = False,
    **shared_options: Any,
) -> None:
    """Write the result of `dimred pca` on all rows."""
    _run_action("snapshot", locals())


@app.command()
@flags.add_options(flags.INPUT_OPTIONS, flags.COMPUTE_OPTIONS)
def watch(
    stream: _StreamPath,
    inputs: Annotated[Path, Argument(metavar="DIRECTORY", help="The directory to watch.")],
    settle: Annotated[
        float,
        Option(metavar="SECONDS", help="How long a file must be unchanged before it is appended."),
    ] = 2.0,
    once: Annotated[bool, Option("--once", help="Process the existing files, then exit.")] = False,
    **shared_options: Any,
) -> None:
    """Append each new file in a directory, until interrupted."""
    _run_action("watch", locals())


@app.command()
@flags.add_options(flags.COMPUTE_OPTIONS)
def status(
    stream: _StreamPath,
    drift: Annotated[
        bool,
        Option("--drift", help="Read all rows, and count the features that a refit would change."),
    ] = False,
    **shared_options: Any,
) -> None:
    """Print the contents of a stream and the drift of its model."""
    _run_action("status", locals())


@app.command()
@flags.add_options(flags.COMPUTE_OPTIONS)
def rollback(
    stream: _StreamPath,
    to: Annotated[
        int | None,
        Option(metavar="VERSION", help="The version to restore.  [default: the previous one]"),
    ] = None,
    **shared_options: Any,
) -> None:
    """Restore an earlier version."""
    _run_action("rollback", locals())


@app.command()
@flags.add_options(flags.COMPUTE_OPTIONS)
def refit(stream: _StreamPath, **shared_options: Any) -> None:
    """Refit the frozen parameters of the recipe on all rows."""
    _run_action("refit", locals())


@app.command()
def verify(stream: _StreamPath) -> None:
    """Check every stored file against its checksum."""
    _run_action("verify", locals())
