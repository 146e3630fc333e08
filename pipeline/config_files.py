"""Loads a YAML config file and applies the overrides of `--set`."""

import re
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from dimred_dask.api import Location, Recipe, parse_location, require_local_path
from dimred_dask.errors import InputError
from dimred_dask.redaction import REDACTED

from .config import KEY_ALIASES, JobConfig, map_locations, parse_job
from .yaml_limits import MAX_CONFIG_BYTES, MAX_DEPTH, check_yaml_limits

_MAX_KEY_LENGTH = 200
# The parser's errors quote aliases, tags and values. Any of them can be a secret: an unquoted
# value that starts with *, ! or & is parsed as an alias, a tag or an anchor.
_QUOTED_TEXT_PATTERN = re.compile(r"(?<!\w)'(?!<[a-z ]+>')[^']{3,}'(?!\w).*")
# `input: x.zarr` is shorthand for `input: {path: x.zarr}`, and likewise for `method`.
_SHORTHAND_KEYS = {"input": "path", "method": "name"}


def load_job(config_file: Path, overrides: Iterable[str] = ()) -> JobConfig:
    """Return the job in `config_file`, after applying `overrides` of the form `key=value`.

    Relative paths are resolved against the directory of `config_file`.
    """
    config_file = require_local_path(config_file, "A config")
    raw_config = _read_yaml(config_file)
    for override in overrides:
        _apply_override(raw_config, override)
    job = parse_job(raw_config, str(config_file))
    return map_locations(partial(_resolve_location, config_file.parent), job)


def _resolve_location(base_directory: Path, location: Location) -> Location:
    parsed_location = parse_location(location)
    return base_directory / parsed_location if isinstance(parsed_location, Path) else location


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as handle:
            content = handle.read(MAX_CONFIG_BYTES + 1)  # A pipe has no size to check.
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise InputError(f"{file} is too large to be a config. To analyze it, use `dimred pca`.")
    document = _parse_yaml(content, str(file))
    if not isinstance(document, dict):
        raise InputError(f"{file} must contain a YAML mapping with the keys input and output.")
    return document


def _parse_yaml(text: str | bytes, source_name: str) -> Any:
    try:
        # The parser's warnings, such as for a reused anchor, quote whole lines of the config.
        with warnings.catch_warnings(action="ignore"):
            check_yaml_limits(YAML(typ="safe", pure=True).parse(text), source_name)
            return YAML(typ="safe", pure=True).load(text)
    except InputError:
        raise
    except Exception as error:  # A value that does not match its tag raises a built-in exception.
        message = _describe_yaml_error(error)
    # Raised outside the handler, because `error` references the text of the config.
    raise InputError(f"{source_name}{message}.")


def _describe_yaml_error(error: Exception) -> str:
    mark = getattr(error, "problem_mark", None)
    position = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    cause = (
        getattr(error, "problem", None)
        or getattr(error, "reason", None)
        or "a key or a value does not match its type. Quote it if it is a string"
    )
    cause = cause.partition(" with value")[0]  # The value of a duplicate key may be a credential.
    return f"{position}: not valid YAML: {_QUOTED_TEXT_PATTERN.sub(REDACTED, cause)}"


def _apply_override(raw_config: dict[str, Any], override: str) -> None:
    """Apply `a.b=value` in place. Steps are selected by name: `recipe.scale.max_value=5`."""
    key_path, separator, value = override.partition("=")
    # Messages contain only the key, because the value can be secret or very long.
    displayed_key = re.split(r"[^\w.]", key_path)[0][:_MAX_KEY_LENGTH]
    source_name = f"--set {displayed_key}"
    if not separator or not key_path:
        raise InputError(f"{source_name}: expected key=value, as in compute.memory=2GB.")
    *parent_keys, leaf_key = key_path.strip().split(".")
    if len(key_path) > _MAX_KEY_LENGTH or len(parent_keys) >= MAX_DEPTH:
        raise InputError(
            f"{source_name}: a key is limited to {_MAX_KEY_LENGTH} characters and {MAX_DEPTH} "
            "levels."
        )
    for alias, key in KEY_ALIASES.items():
        if not parent_keys and leaf_key in (alias, key):
            raw_config.pop(alias, None)
            leaf_key = key
    section: Any = raw_config
    for key in parent_keys:
        section = _expand_section(section, key, source_name)
    if not isinstance(section, dict):
        raise InputError(
            f"{source_name}: name a step and its option, as in recipe.scale.max_value."
        )
    section[leaf_key] = _parse_yaml(value, source_name)


def _expand_section(parent: Any, key: str, source_name: str) -> Any:
    """Return the mapping or list under `key` in `parent`, expanding a shorthand in place."""
    if isinstance(parent, list):  # The steps of a recipe.
        for index, step in enumerate(parent):
            if step == key or (isinstance(step, dict) and key in step):
                parent[index] = {key: {}} if step == key else step
                return _expand_section(parent[index], key, source_name)
        raise InputError(f"{source_name}: the recipe has no step '{key}'.")
    value = parent.get(key)
    if key == "recipe":
        if not isinstance(value, list):
            parent[key] = Recipe.parse(value).to_config()
    elif not isinstance(value, dict):
        is_shorthand = key in _SHORTHAND_KEYS and value is not None
        parent[key] = {_SHORTHAND_KEYS[key]: value} if is_shorthand else {}
    return parent[key]
