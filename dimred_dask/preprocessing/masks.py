"""Boolean masks, which the selection steps accept in place of lists of names."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from ..errors import InputError
from ..readers.inputs import is_instance
from ..settings import describe_value
from ..storage.labels import Labels, as_text


@dataclass(frozen=True)
class BooleanMask:
    """An immutable and comparable boolean mask of the samples or the features of an input."""

    buffer: bytes = field(repr=False)  # One byte for each entry.
    names: tuple[str, ...] | None = field(default=None, repr=False)  # The index of a Series.

    @property
    def values(self) -> np.ndarray:
        return np.frombuffer(self.buffer, bool)

    def align(self, labels: Labels, description: str) -> np.ndarray:
        """Return the mask in the order of `labels`, which `description` names in errors.

        The mask is matched by name if its names are those of `labels`, and otherwise by position.
        In the second case, a name that both sides have at different positions is an error.
        """
        if len(self.buffer) != labels.size:
            raise InputError(
                f"The boolean mask has {len(self.buffer):,} entries, but there are "
                f"{labels.size:,} {description}. Pass one entry for each of them, or their names."
            )
        if self.names is None or labels.identifiers is None:
            return self.values
        index_by_name = {name: index for index, name in enumerate(self.names)}
        input_names = as_text(labels.read_column(labels.coordinate)).tolist()
        indices = np.array([index_by_name.get(name, -1) for name in input_names])
        is_matched = indices >= 0
        if is_matched.all():
            return self.values[indices]
        if (indices != np.arange(len(indices)))[is_matched].any():
            raise InputError(
                f"The index of the boolean mask lacks {np.count_nonzero(~is_matched):,} of the "
                f"{description}, such as '{input_names[is_matched.argmin()]}', and has others in a "
                "different order. Correct the index, or pass an array to match by position."
            )
        return self.values


def _parse_mask(value: Any, entries: list[Any]) -> BooleanMask:
    names = None
    if isinstance(value, Mapping) or is_instance(value, "pandas", "Series"):
        keys = list(value.keys())
        if all(isinstance(key, str) for key in keys) and len(set(keys)) == len(keys):
            names = tuple(keys)
    return BooleanMask(bytes(map(bool, entries)), names)


def _parse_selector(value: Any) -> Path | tuple[str, ...] | BooleanMask | None:
    if value is None or isinstance(value, Path | BooleanMask):
        return value
    if isinstance(value, str):
        return Path(value)
    entries = None
    if isinstance(value, Mapping):
        entries = list(value.values())
    elif isinstance(value, Set):
        entries = sorted(value, key=str)
    elif isinstance(value, list | tuple | range):
        entries = list(value)
    elif np.ndim(value) == 1:
        entries = np.asarray(value).tolist()
    is_boolean = [isinstance(entry, bool | np.bool_) for entry in entries or ()]
    if entries and all(is_boolean):
        return _parse_mask(value, entries)
    if entries is None or isinstance(value, Mapping):
        shape = getattr(value, "shape", None)
        description = f"an array of shape {shape}" if shape else describe_value(value)
        raise ValueError(
            "should be a file, a list of names or a one-dimensional boolean mask, not "
            + description
        )
    if any(is_boolean):
        index = is_boolean.index(False)
        raise ValueError(
            f"a boolean mask must contain only True and False, but entry {index} (counting from "
            f"0) is {describe_value(entries[index])}"
        )
    return tuple(map(str, entries))


def _serialize_selector(selector: Path | tuple[str, ...] | BooleanMask | None) -> Any:
    if isinstance(selector, BooleanMask):
        values = selector.values.tolist()
        return values if selector.names is None else dict(zip(selector.names, values, strict=True))
    return str(selector) if isinstance(selector, Path) else selector


# A file of names, the names themselves, or a mask.
Selector = Annotated[
    Path | tuple[str, ...] | BooleanMask | None,
    PlainValidator(_parse_selector),
    PlainSerializer(_serialize_selector, when_used="json"),
]
