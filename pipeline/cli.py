"""The `dimred` command line.

Each command imports the library only when it runs, so that `--help` is fast. Its parameter names
are config keys: `flags.build_config` converts its `locals()` to the config of a job.
"""

import io
import logging
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from dimred_dask.errors import DimredError, DimredWarning, InputError, format_suggestion
from dimred_dask.process import dedicate_process, install_termination_handlers
from dimred_dask.step_flags import STEP_FLAGS
from dimred_dask.version import __version__

from . import figure_cli, flags, stream_cli
from .startup import optimize_imports, reduce_process_overhead
from .usage_errors import RedactingGroup

_EXIT_FAILURE = 1
_EXIT_INVALID_INPUT = 2

app = typer.Typer(
    cls=RedactingGroup, help="PCA and SVD for matrices larger than memory.", **flags.TYPER_SETTINGS
)
app.add_typer(stream_cli.app, name="stream")

_ShrinkageCorrection = Annotated[
    bool,
    Option(help="For genotypes: correct the shrinkage of projected samples toward the origin."),
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dimred-dask {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
@flags.add_options(
    flags.FIT_OPTIONS,
    flags.BATCH_FIT_OPTIONS,
    flags.INPUT_OPTIONS,
    flags.STEP_OPTIONS,
    flags.COMPUTE_OPTIONS,
)
def pca(
    inputs: flags.Inputs,
    output: flags.Output,
    *,
    missing: Annotated[
        str | None,
        Option(
            metavar="error|mean|em",
            help="Reject missing values, or impute them from the feature means or from a low-rank "
            "model.  [default: error; mean for genotypes]",
        ),
    ] = None,
    project_rest: Annotated[
        bool, Option("--project-rest", help="Project the samples that are excluded from the fit.")
    ] = False,
    shrinkage_correction: _ShrinkageCorrection = True,
    overwrite: flags.Overwrite = False,
    dry_run: flags.DryRun = False,
    **shared_options: Any,
) -> None:
    """Compute the principal components of a matrix."""
    raw_config = flags.build_config(locals())
    del raw_config["dry_run"]
    with optimize_imports():
        from . import config, runner

    print(runner.run_job(config.parse_job(raw_config), dry_run))


@app.command()
@flags.add_options(flags.COMPUTE_OPTIONS)
def run(
    config_file: Annotated[Path, Argument(metavar="CONFIG.yaml")],
    overrides: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a config key, such as n_components=20. Repeatable.",
        ),
    ] = None,
    *,
    overwrite: flags.Overwrite = False,
    dry_run: flags.DryRun = False,
    **shared_options: Any,
) -> None:
    """Run the job in a config file."""
    compute_overrides = flags.build_config(locals())["compute"]
    with optimize_imports():
        from . import config_files, runner

    job = config_files.load_job(config_file, overrides or ())
    execution_config = job.compute.parse(dict(job.compute) | compute_overrides)
    job = job.model_copy(
        update={"compute": execution_config, "overwrite": overwrite or job.overwrite}
    )
    print(runner.run_job(job, dry_run))


@app.command()
@flags.add_options(flags.INPUT_OPTIONS, flags.COMPUTE_OPTIONS)
def project(
    model: Annotated[str, Argument(metavar="MODEL", help="The result of a fit, or a stream.")],
    inputs: flags.Inputs,
    output: flags.Output,
    plain: Annotated[
        bool,
        Option("--plain", help="For genotypes: do not correct for shrinkage or missing calls."),
    ] = False,
    mind: Annotated[float | None, Option(metavar="F", help=STEP_FLAGS["mind"].help)] = None,
    *,
    shrinkage_correction: _ShrinkageCorrection = True,
    absent: Annotated[
        str, Option(metavar="mean|zero", help="The value of a feature that the input lacks.")
    ] = "mean",
    min_overlap: Annotated[
        float | None,
        Option(
            metavar="F",
            help="The minimum fraction of the model's features that the input must have.  "
            "[default: 0.5; 0 for genotypes]",
        ),
    ] = None,
    frozen: Annotated[
        bool,
        Option("--frozen", help="For a stream: use the model of `stream snapshot --frozen`."),
    ] = False,
    overwrite: flags.Overwrite = False,
    **shared_options: Any,
) -> None:
    """Project new samples onto a fitted model, applying its recipe."""
    raw_config = flags.build_config(locals())
    with optimize_imports():
        from . import config, runner

    print(runner.run_projection(config.ProjectionJob.parse(raw_config)))


@app.command()
@flags.add_options(flags.INPUT_OPTIONS, flags.COMPUTE_OPTIONS)
def convert(
    inputs: flags.Inputs,
    output: Annotated[
        str, Option("-o", "--output", metavar="STORE.zarr", help="The output path or URL.")
    ],
    *,
    overwrite: flags.Overwrite = False,
    **shared_options: Any,
) -> None:
    """Convert an input to an AnnData Zarr store."""
    raw_config = flags.build_config(locals())
    with optimize_imports():
        from . import config, runner

    print(runner.run_conversion(config.FileJobConfig.parse(raw_config)))


@app.command()
def export(
    result: Annotated[
        str, Argument(metavar="RESULT.zarr", help="A result, or a stream for --to model.")
    ],
    to: Annotated[
        str,
        Option(
            metavar="csv|h5ad|plink|model|dropped|kinship",
            help="The output format. A model export contains no per-sample data. dropped lists the "
            "samples that filters removed, and kinship the pairs above --king-cutoff.",
        ),
    ],
    output: Annotated[
        str,
        Option(
            "-o",
            "--output",
            metavar="PATH",
            help="A directory for csv, a file for h5ad, a prefix for plink, a .zarr for model, "
            "a .csv for dropped and kinship.",
        ),
    ],
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an existing export of this format.")
    ] = False,
) -> None:
    """Export a result in another tool's format."""
    with optimize_imports():
        from dimred_dask.api import export_result, parse_location

    output_paths = export_result(parse_location(result), to, parse_location(output), overwrite)
    print("\n".join(map(str, output_paths)))


app.command()(figure_cli.plot)
app.command()(figure_cli.report)


@app.command()
@flags.add_options(flags.INPUT_OPTIONS)
def info(
    inputs: Annotated[list[str], Argument(metavar="PATH", help="An input, a result or a stream.")],
    **shared_options: Any,
) -> None:
    """Print a summary of an input, a result or a stream."""
    raw_input_config = flags.build_config(locals())["input"]
    with optimize_imports():
        from . import config, runner

    print(runner.describe_path(config.InputConfig.parse(raw_input_config)))


@app.command()
def example(
    kind: Annotated[str, Argument(metavar="bulk|counts|dense|genotypes|ratings")],
    output: Annotated[
        Path,
        Option(
            "-o",
            "--output",
            metavar="PATH",
            help="A .csv for bulk, a .bed for genotypes, and otherwise a .zarr.",
        ),
    ],
    rows: Annotated[int, Option(min=1, help="The number of samples.")] = 10_000,
    columns: Annotated[int, Option(min=1, help="The number of features.")] = 5_000,
    seed: Annotated[int, Option(min=0, help="The random seed.")] = 0,
    overwrite: flags.Overwrite = False,
) -> None:
    """Generate a synthetic data set."""
    with optimize_imports():
        from dimred_dask.api import require_local_path
        from dimred_dask.examples import WRITERS

    if kind not in WRITERS:
        raise InputError(f"unknown example '{kind}'. {format_suggestion(kind, WRITERS)}")
    WRITERS[kind](require_local_path(output, "An example"), rows, columns, seed, overwrite)
    print(f"Wrote {rows:,} × {columns:,} generated {kind} values to {output}")


def main() -> None:
    """Run the command line. The exit code is 2 for invalid input, and 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Summaries contain non-ASCII characters, which the locale may be unable to encode.
        sys.stdout.reconfigure(errors="replace")
    logger = logging.getLogger("dimred_dask")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: logger.warning("Warning: %s", message)
    warnings.simplefilter("always", DimredWarning)
    install_termination_handlers()
    try:
        with dedicate_process(), reduce_process_overhead():
            app(prog_name="dimred")
    except DimredError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(_EXIT_INVALID_INPUT if isinstance(error, InputError) else _EXIT_FAILURE)
