"""The validated config of each kind of job. Config files and flags both parse to these models."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    create_model,
    field_serializer,
    model_validator,
)

from dimred_dask import api
from dimred_dask.api import (
    ConfigModel,
    LabeledMatrix,
    Location,
    Recipe,
    Url,
    normalize_storage_options,
    parse_location,
    require_local_path,
)
from dimred_dask.errors import InputError, format_suggestion
from dimred_dask.step_flags import STEP_FLAGS, StepFlag

# The parameter names of the Python API that a config accepts for these keys.
KEY_ALIASES = {"k": "n_components", "random_state": "seed"}


def _check_path_type(value: Any) -> str | Path | Url:
    if not isinstance(value, str | Path | Url):
        raise ValueError(f"should be a path or a URL, not {type(value).__name__}")
    return value


_STRING_SERIALIZER = PlainSerializer(str, when_used="json")
_PathOrUrl = Annotated[
    Location,
    PlainValidator(lambda value: parse_location(_check_path_type(value))),
    _STRING_SERIALIZER,
]
_LocalPath = Annotated[
    Path,
    PlainValidator(lambda value: require_local_path(_check_path_type(value))),
    _STRING_SERIALIZER,
]


class _StorageConfig(ConfigModel):
    """A config section whose `storage_options` apply to all URLs in it.

    The options can contain credentials, so they are excluded from the config stored in a result.
    """

    storage_options: Annotated[dict[str, str], PlainValidator(normalize_storage_options)] = Field(
        default_factory=dict, exclude=True, repr=False
    )

    @model_validator(mode="after")
    def _propagate_storage_options(self) -> Self:
        if not self.storage_options:
            return self
        attach_options = partial(_attach_storage_options, self.storage_options)
        for name, value in self:
            if not getattr(value, "storage_options", None):  # Per-input options take precedence.
                vars(self)[name] = map_locations(attach_options, value)
        return self


class InputConfig(_StorageConfig):
    """The `input` section: one or more paths, and the options for opening them."""

    path: tuple[_PathOrUrl, ...] = Field(min_length=1)
    layer: str | None = None
    samples: Literal["rows", "columns"] | None = None
    genome: str | None = None
    sample_sheet: _PathOrUrl | None = None
    sample_key: str | None = None
    sample_worksheet: str | None = None
    value_columns: str | None = None
    index_column: str | None = None
    separator: str | None = None
    decimal: str | None = None
    modality: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, raw_config: Any) -> Any:
        """Accept a path or a list of paths for the section, and a single path for `path`."""
        if not isinstance(raw_config, Mapping):
            raw_config = {"path": raw_config}
        if "path" in raw_config and not isinstance(raw_config["path"], list | tuple):
            return {**raw_config, "path": [raw_config["path"]]}
        return raw_config

    @field_serializer("path")
    def _serialize_paths(self, paths: tuple[Location, ...]) -> Any:
        return str(paths[0]) if len(paths) == 1 else list(map(str, paths))

    def get_open_options(self, execution_config: api.ExecutionConfig) -> dict[str, Any]:
        """Return the keyword arguments for opening each path."""
        options = {name: value for name, value in self if name != "path"}
        return options | {"scratch": execution_config.scratch_parent}

    def open_paths(
        self, execution_config: api.ExecutionConfig, fitted_layer: str = "X", **options: Any
    ) -> LabeledMatrix:
        """Open all paths as one matrix. `fitted_layer` is the default for `layer`."""
        with execution_config.limit_parser_threads():
            return api.open_with_fitted_layer(
                self.path, fitted_layer, **self.get_open_options(execution_config), **options
            )


class JobConfig(_StorageConfig):
    """The keys that every job has."""

    overwrite: bool = False
    compute: api.ExecutionConfig = Field(default_factory=api.ExecutionConfig)


class FileJobConfig(JobConfig):
    """A job that reads `input` and writes `output`."""

    input: InputConfig
    output: _PathOrUrl


class ProjectionJob(api.OverlapOptions, FileJobConfig):
    """A job with `task: project`, and the arguments of `dimred project`."""

    task: Literal["project"] = "project"
    model: _PathOrUrl
    plain: bool = False
    frozen: bool = False
    shrinkage_correction: bool = True
    mind: float | None = Field(default=None, ge=0, le=1)


def _create_flag_field(flag: StepFlag) -> Any:
    """Return an untyped, unserialized field. The step validates the value and stores it."""
    if flag.value_type is bool:
        return bool, Field(False, exclude=True)
    return Any, Field(None, exclude=True)


_FLAG_FIELDS = {name: _create_flag_field(flag) for name, flag in STEP_FLAGS.items()}
_StepFlagFields: Any = create_model("_StepFlagFields", __base__=ConfigModel, **_FLAG_FIELDS)


class _OptionsWithStepFlags(_StepFlagFields, api.DecompositionOptions):
    """Fit options with one additional key for each of `STEP_FLAGS`, which modifies the recipe."""

    @model_validator(mode="after")
    def _apply_step_flags(self) -> Self:
        recipe = self.recipe.with_flags({name: getattr(self, name) for name in STEP_FLAGS})
        # The result is discarded: this call only raises `InputError` if a step names a URL.
        recipe.with_paths(partial(require_local_path, description="A list of names or regions"))
        # The model is frozen, and an "after" validator must return `self`.
        object.__setattr__(self, "recipe", recipe)
        self.check_project_rest()
        return self


class DecompositionConfig(_OptionsWithStepFlags, FileJobConfig):
    """A job with `task: pca` or `task: svd`."""


_Action = Literal[
    "init", "append", "remove", "snapshot", "watch", "status", "rollback", "refit", "verify"
]


class StreamConfig(_OptionsWithStepFlags, JobConfig):
    """A job with `task: stream`.

    Without an `action`, it creates the stream or appends to it, and then writes a snapshot if
    `output` is set.
    """

    task: Literal["stream"] = "stream"  # type: ignore[assignment]
    stream: _LocalPath
    action: _Action | None = None
    input: InputConfig | None = None
    output: _PathOrUrl | None = None
    name: str | None = Field(default=None, min_length=1)
    batch: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    sample_list: _LocalPath | None = None
    allow_repeat: bool = False
    refit: bool = False
    frozen: bool = False
    drift: bool = False
    to: int | None = None
    settle: float = Field(default=2.0, ge=0)
    once: bool = False

    @model_validator(mode="before")
    @classmethod
    def _use_output_as_stream(cls, raw_config: Any) -> Any:
        """Without the key `stream`, treat `output` as the stream directory."""
        if isinstance(raw_config, dict) and "stream" not in raw_config and "output" in raw_config:
            return raw_config | {"stream": raw_config["output"], "output": None}
        return raw_config

    @model_validator(mode="after")
    def _check_keys_of_action(self) -> Self:
        self.check_incremental()
        action_reads_input = self.action in ("init", "append", "watch")
        requires_input = action_reads_input or not (self.action or self.output)
        if self.input is None and requires_input:
            raise ValueError("input: this key is required")
        if self.input is not None and self.action and not action_reads_input:
            raise ValueError(f"input: action {self.action} reads only the stream")
        if self.output is None and self.action == "snapshot":
            raise ValueError("output: this key is required")
        if self.output is not None and self.action in ("watch", "status", "verify"):
            raise ValueError(f"output: action {self.action} writes no snapshot")
        selector_count = (self.batch is not None) + (self.sample_list is not None)
        if self.action == "remove" and selector_count != 1:
            raise ValueError("set exactly one of --batch (batch) and --sample-list (sample_list)")
        if self.action != "remove" and selector_count:
            raise ValueError("the keys batch and sample_list require action: remove")
        return self

    def get_fit_options(self) -> api.DecompositionOptions:
        """Return the options of the PCA that the stream maintains."""
        fields = {name: getattr(self, name) for name in api.DecompositionOptions.model_fields}
        return api.DecompositionOptions.parse(fields | {"task": "pca"})


def _split_commas(value: Any) -> Any:
    """Accept "1,3" or a single number for a list of numbers."""
    return value if isinstance(value, list | tuple | None) else str(value).split(",")


class FigureConfig(JobConfig):
    """The keys of the jobs that draw `result`. A key that is None keeps the function's default."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    result: _PathOrUrl
    output: _PathOrUrl
    color: str | None = None
    marker: str | None = None
    label: bool | str | None = None
    label_samples: list[str] | str | None = None
    palette: str | list[str] | dict[str, str] | None = None
    reference: _PathOrUrl | None = None
    categorical: list[str] | str | None = None
    numeric: list[str] | str | None = None


class ReportConfig(FigureConfig):
    """A job with `task: report`."""

    task: Literal["report"] = "report"


class PlotConfig(FigureConfig):
    """A job with `task: plot`."""

    task: Literal["plot"] = "plot"
    kind: str = "scores"
    components: Annotated[list[int] | None, BeforeValidator(_split_commas)] = None
    component: int | None = None
    top: int | None = Field(default=None, ge=1)
    legend: bool | None = None
    width: float | None = None
    height: float | None = None
    dpi: float | None = None


# Task -> "module:class". A job imports only the module of its task.
_JOB_CLASSES = {
    "pca": "config:DecompositionConfig",
    "svd": "config:DecompositionConfig",
    "qr": "matrix_config:QrConfig",
    "gram": "matrix_config:GramConfig",
    "similarity": "matrix_config:SimilarityConfig",
    "random_projection": "matrix_config:RandomProjectionConfig",
    "project": "config:ProjectionJob",
    "stream": "config:StreamConfig",
    "plot": "config:PlotConfig",
    "report": "config:ReportConfig",
}


def parse_job(raw_config: dict[str, Any], source_name: str = "") -> JobConfig:
    """Validate `raw_config` as the job that its key `task` selects.

    `source_name`, such as the path of a config file, is the prefix of error messages.
    """
    prefix = f"{source_name}: " if source_name else ""
    task = str(raw_config.get("task", "pca") or "").lower()
    if task not in _JOB_CLASSES:
        raise InputError(
            f"{prefix}task: unknown task '{task}'. {format_suggestion(task, _JOB_CLASSES)}"
        )
    job_class: type[JobConfig] = resolve_name(f"{__package__}.{_JOB_CLASSES[task]}")
    raw_config = raw_config | {"task": task}
    for alias, key in KEY_ALIASES.items():
        if alias in raw_config and key in raw_config:
            raise InputError(f"{prefix}{alias} is an alias of {key}: set only one of them")
        if alias in raw_config and key in job_class.model_fields:
            raw_config[key] = raw_config.pop(alias)
    return job_class.parse(raw_config, source_name)


def map_locations(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of the config `value` with `function` applied to every nested path and URL."""
    if isinstance(value, ConfigModel):
        fields = {name: map_locations(function, field) for name, field in value}
        return value.model_copy(update=fields)
    if isinstance(value, Recipe):
        return value.with_paths(function)
    if isinstance(value, tuple):
        return tuple(map_locations(function, item) for item in value)
    return function(value) if isinstance(value, Path | Url) else value


def _attach_storage_options(storage_options: dict[str, str], location: Location) -> Location:
    return parse_location(location, storage_options) if isinstance(location, Url) else location
