"""The base class of validated options, for config files, flags and Python arguments."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from .errors import InputError, format_suggestion
from .redaction import redact_secrets, truncate_text

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

_MAX_REPORTED_ERRORS = 5
_MAX_ERROR_LENGTH = 900
_MAX_VALUE_LENGTH = 80


class ConfigModel(BaseModel):
    """Immutable options. An unknown key is an error that suggests the closest known key."""

    # Building schemas on first use keeps them out of the import time.
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_known_keys(cls, raw_config: Any) -> Any:
        if not isinstance(raw_config, Mapping):
            return raw_config
        for key in raw_config:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {format_suggestion(key, cls.model_fields)}")
        return raw_config

    @classmethod
    def parse(cls, raw_config: Any, origin: str = "") -> Self:
        """Validate `raw_config`, or raise `InputError` with one line for each error.

        `origin`, such as the path of a config file, prefixes each line.
        """
        try:
            return cls.model_validate(raw_config)
        except ValidationError as error:
            error_details = error.errors()
        # Raised outside the handler, so that its __context__ does not hold the input's secrets.
        lines = [
            truncate_text(redact_secrets(_format_error(origin, details)), _MAX_ERROR_LENGTH)
            for details in error_details[:_MAX_REPORTED_ERRORS]
        ]
        if len(error_details) > _MAX_REPORTED_ERRORS:
            lines.append(f"There are {len(error_details) - _MAX_REPORTED_ERRORS:,} more errors.")
        raise InputError("\n".join(lines))


def parse_choice[ConfigType: ConfigModel](
    kind: str,
    name: Any,
    options: Any,
    choices: Mapping[str, type[ConfigType]],
    extra_names: Iterable[str] = (),
) -> ConfigType:
    """Validate `options` with the class that `choices` maps `name` to, such as that of a step.

    `kind` is the noun for `name` in error messages. `extra_names` are choices that the caller
    handles itself, and are included in suggestions.
    """
    if not isinstance(name, str) or name.lower() not in choices:
        name_text = describe_value(name) if isinstance(name, Mapping | list) else f"'{name}'"
        raise InputError(
            f"unknown {kind} {name_text}. {format_suggestion(name, [*extra_names, *choices])}"
        )
    return choices[name.lower()].parse({} if options is None else options, name)


def describe_value(value: Any) -> str:
    """Return a short repr of a scalar, or only the type of a container, which can hold secrets."""
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple | set):
        return "a list"
    return truncate_text(redact_secrets(repr(value)), _MAX_VALUE_LENGTH)


def _describe_input(details: ErrorDetails) -> str:
    if {"options", "tls"}.isdisjoint(details["loc"]):
        return describe_value(details["input"])
    # Under "options" and "tls" even a scalar can be a secret, so only its type is shown.
    return f"a value of type {type(details['input']).__name__}"


def _format_error(origin: str, details: ErrorDetails) -> str:
    if details["type"] == "value_error":
        cause = str(details["ctx"]["error"])
    elif details["type"] == "missing":
        cause = "this key is required"
    elif details["type"] in ("too_short", "too_long"):  # The message has the length already.
        cause = details["msg"]
    elif details["type"] == "model_type":
        cause = f"expected a mapping, not {_describe_input(details)}"
    else:
        cause = f"{details['msg'].removeprefix('Input ')}, not {_describe_input(details)}"
    return ": ".join(filter(None, [origin, ".".join(map(str, details["loc"])), cause]))
