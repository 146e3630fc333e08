"""Maps dataclass fields to keys of the stored format, so that a field can be renamed."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

_METADATA_KEY = "stored_key"


def stored_as(key: str) -> dict[str, str]:
    """Return the `metadata` of a field that is stored under `key` instead of its name."""
    return {_METADATA_KEY: key}


def get_field_names(record_type: Any) -> dict[str, str]:
    """Map the stored key of each field of a dataclass to the field name."""
    return {
        field.metadata.get(_METADATA_KEY, field.name): field.name for field in fields(record_type)
    }


def encode_fields(record: Any) -> dict[str, Any]:
    """Map the stored key of each field of the dataclass instance `record` to its value."""
    return {key: getattr(record, name) for key, name in get_field_names(record).items()}


def decode_fields[Record](record_type: type[Record], values: Mapping[str, Any]) -> Record:
    """Invert `encode_fields`. An absent key selects the default of its field."""
    field_names = get_field_names(record_type)
    return record_type(**{field_names[key]: value for key, value in values.items()})
