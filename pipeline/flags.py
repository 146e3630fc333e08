"""The arguments and options that several commands share, and their conversion to a config."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dimred_dask.step_flags import STEP_FLAGS

TYPER_SETTINGS: dict[str, Any] = {
    "no_args_is_help": True,
    "add_completion": False,
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
    "context_settings": {"help_option_names": ["-h", "--help"]},
}

# Arguments that can be URLs have type str, because Path collapses the "//".
Inputs = Annotated[
    list[str],
    Argument(
        metavar="INPUT",
        help="AnnData, Zarr, 10x, loom, NumPy, a table, PLINK, VCF, BGEN or a stream.",
    ),
]
Output = Annotated[
    str, Option("-o", "--output", metavar="RESULT.zarr", help="The output path or URL.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing result.")]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print the execution plan without reading the values.")
]

type OptionGroup = list[Parameter]


def _create_option(
    name: str,
    value_type: Any,
    metavar: str | None,
    help_text: str,
    *flag_names: str,
    default: Any = None,
) -> Parameter:
    """Return the parameter for the config key `name`. Its flag is `--name` by default."""
    flag_names = flag_names or (f"--{name.replace('_', '-')}",)
    annotation = Annotated[value_type | None, Option(*flag_names, metavar=metavar, help=help_text)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


FIT_OPTIONS = [
    _create_option(
        "k",
        str,
        "K",
        "The number of components, a fraction of the variance below 1, or auto for those above "
        "the noise.  "
        "[default: 50; 10 for genotypes]",
        "-k",
        "--n-components",
    ),
    _create_option(
        "recipe",
        str,
        "NAME",
        "The preprocessing: none, standardize, scanpy, seurat, pearson, shifted_clr, bulk, "
        "expression, lsi or genotype.  [default: none; genotype for genotype files]",
    ),
    _create_option(
        "method",
        str,
        "NAME",
        "The solver: auto, gram, tsqr, block_qr, krylov, randomized, single_pass or sampled_gram.",
        default="auto",
    ),
    _create_option("tol", float, None, "The relative error tolerance per component.", default=1e-3),
    _create_option("seed", int, None, "The random seed of iterative solvers.", default=0),
    _create_option("whiten", bool, None, "Scale the scores to unit variance."),
]
# The options that need all rows at once, which a stream does not have.
BATCH_FIT_OPTIONS = [
    _create_option(
        "balance_by", str, "COLUMN", "Give each group of this annotation the same total weight."
    ),
    _create_option("sample_weight", str, "COLUMN", "Weight the samples by this annotation."),
    _create_option(
        "all_loadings", bool, None, "Also compute loadings for the features that are not selected."
    ),
]
INPUT_OPTIONS = [
    _create_option("layer", str, "NAME", "The AnnData layer to read, or raw.  [default: X]"),
    _create_option(
        "samples", str, "rows|columns", "The sample axis, if the format does not define it."
    ),
    _create_option("genome", str, "NAME", "The genome to read, if a Cell Ranger file has several."),
    _create_option("sample_sheet", str, "FILE", "A table of annotations to join by sample name."),
    _create_option(
        "sample_key", str, "COLUMN", "The sample sheet's column of names.  [default: inferred]"
    ),
    _create_option(
        "sample_worksheet", str, "NAME", "The worksheet of a sample sheet that has several."
    ),
    _create_option(
        "value_columns", str, "REGEX", "The value columns of a table.  [default: inferred]"
    ),
    _create_option(
        "index_column", str, "COLUMN", "The column of row names in a table.  [default: inferred]"
    ),
    _create_option(
        "separator", str, "CHARACTER", "The field separator of a table.  [default: inferred]"
    ),
    _create_option("decimal", str, ".|,", "The decimal mark of a table.  [default: inferred]"),
    _create_option("modality", str, "NAME", "The modality to read, if a MuData file has several."),
]
COMPUTE_OPTIONS = [
    _create_option(
        "memory", str, "SIZE", "The memory budget, such as 2GB.  [default: half of the memory]"
    ),
    _create_option(
        "workers", int, "N", "The number of threads or local processes.  [default: one per core]"
    ),
    _create_option(
        "scheduler", str, "threads|local-cluster|ADDRESS", "The Dask scheduler.  [default: threads]"
    ),
    _create_option(
        "scratch",
        Path,
        "DIRECTORY",
        "The directory for data that does not fit in memory.  [default: the temporary directory]",
    ),
]
STEP_OPTIONS = [
    _create_option(name, flag.value_type, flag.metavar, flag.help)
    for name, flag in STEP_FLAGS.items()
]
# A stream fits all rows that it is given, so it has no sample selection.
STREAM_STEP_OPTIONS = [
    option
    for option in STEP_OPTIONS
    if STEP_FLAGS[option.name].step not in ("select_samples", "filter_relatives")
]


def add_options[Command: Callable[..., None]](*groups: OptionGroup) -> Callable[[Command], Command]:
    """Return a decorator that replaces `**shared_options` with `groups` in a command's signature.

    Typer builds its options from the signature. The command's own keyword-only parameters follow
    those of `groups` in the help.
    """

    def decorate(command: Any) -> Any:
        *parameters, _shared_options = signature(command).parameters.values()
        shared_parameters = [parameter for group in groups for parameter in group]
        positional_count = sum(parameter.kind != Parameter.KEYWORD_ONLY for parameter in parameters)
        command.__signature__ = Signature(
            [*parameters[:positional_count], *shared_parameters, *parameters[positional_count:]]
        )
        return command

    return decorate


def build_config(arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert a command's `locals()` to a nested config. Options that are None are omitted."""
    flat_arguments = dict(arguments)
    flat_arguments |= flat_arguments.pop("shared_options", {})
    config = {name: value for name, value in flat_arguments.items() if value is not None}
    for key in "regions", "exclude_regions":
        if key in config and len(config[key]) == 1 and _is_file_name(config[key][0]):
            config[key] = config[key][0]
    input_config = _pop_options(config, INPUT_OPTIONS)
    config["compute"] = _pop_options(config, COMPUTE_OPTIONS)
    if "inputs" in config:
        config["input"] = {"path": config.pop("inputs"), **input_config}
    return config


def _is_file_name(text: str) -> bool:
    """Return whether `text` names a file, as opposed to a region such as 6:1000-2000."""
    path = Path(text)
    return path.is_file() or path.suffix[1:].isalpha()


def _pop_options(config: dict[str, Any], group: OptionGroup) -> dict[str, Any]:
    return {option.name: config.pop(option.name) for option in group if option.name in config}
