"""Detection of the Zarr stores, and of the files in them, that this package wrote."""

import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any

from ..errors import InputError
from .locations import Location
from .result_group import has_result_attributes, read_root_attributes
from .zarr_markers import is_zarr

# Root attributes that mark a store's type.
GENERATED_ATTRIBUTES = {"generated_by": "dimred-dask"}
CONVERTED_ATTRIBUTES = {"converted_by": "dimred-dask"}
EXPORTED_ATTRIBUTES = {"exported_by": "dimred-dask"}
CONVERTED_ARRAYS_KEY = "converted_arrays"  # The attribute that lists what bio2zarr wrote.

_METADATA_FILE = r"(?:zarr\.json|\.z(?:array|attrs|group|metadata))"
_CHUNK_KEY = r"(?:c/)?\d+(?:[./]\d+)*"  # In Zarr format 3 or 2.
_RESULT_NODES = (
    "sample|feature|component|scores|components|singular_values|explained_variance(?:_ratio)?"
    "|Q|R|gram|other_feature|similarity|first|second"
)
_RESULT_GROUPS = "model", "running", "sample_tables"
# A result has these arrays only if its model has the marker array, which `all_loadings` adds.
_INPUT_LOADINGS_NODES = "all_loadings", "input_feature"
_INPUT_LOADINGS_MARKER = "model/is_fitted"
_ANNDATA_NODES = (
    r"X(?:/(?:data|indices|indptr))?|obs|var"
    r"|X/dimred_statistics(?:/(?:moments|metrics|is_mitochondrial))?"
)
_COLUMN_NODES = r"(?:/(?:codes|categories|values|mask))?"
_EXAMPLE_COLUMNS = {"obs": ["kind", "batch"], "var": []}
# Release 0.1.0 did not list the arrays. These are the names in the VCF Zarr specification.
_VCF_ZARR_NODES = r"(?:variant|call|sample|contig|filter)_[^/]+|region_index"


class StoreType(StrEnum):
    """The kinds of store that this package writes. Each value completes "PATH is not ..."."""

    RESULT = "a result"
    MODEL = "an exported model"
    CONVERSION = "a converted store"
    EXAMPLE = "an example store"

    def can_replace(self, existing_type: StoreType | None) -> bool:
        """Return whether a store of this type may overwrite one of `existing_type`.

        The types must be equal, except that a result may replace an exported model. Any other
        replacement could lose data, such as a converted store that is the input of a result.
        """
        return existing_type == self or (self, existing_type) == (self.RESULT, self.MODEL)


def get_store_type(store: Location) -> StoreType | None:
    """Return the type of `store`, or None if this package did not write its root."""
    try:
        attributes = read_root_attributes(store) if is_zarr(store) else {}
    except InputError:
        return None
    if has_result_attributes(attributes):
        # xarray copies the attributes of a result to the user's own stores, but not its subgroups.
        if "model" in attributes and not is_zarr(store / "model"):
            return None
        return (
            StoreType.MODEL
            if EXPORTED_ATTRIBUTES.items() <= attributes.items()
            else StoreType.RESULT
        )
    if CONVERTED_ATTRIBUTES.items() <= attributes.items():
        return StoreType.CONVERSION
    return StoreType.EXAMPLE if GENERATED_ATTRIBUTES.items() <= attributes.items() else None


def find_foreign_keys(store: Location, keys: Iterable[str]) -> set[str]:
    """Return those `keys` of one of this package's stores that the package did not write."""
    is_package_key = re.compile(f"{_METADATA_FILE}|{_create_key_pattern(store)}").fullmatch
    return {key for key in keys if not is_package_key(key)}


def _create_key_pattern(store: Location) -> str:
    """Return a regular expression for the keys that were written, except the root's metadata."""
    attributes = read_root_attributes(store)
    if has_result_attributes(attributes):
        node_patterns = _list_result_patterns(attributes)
    else:
        from .zarr_arrays import open_zarr

        root = open_zarr(store)
        if hasattr(root, "shape"):
            return f"c/{_CHUNK_KEY}"
        node_patterns = _list_node_patterns(root)
    return f"(?:{'|'.join(node_patterns)})/(?:{_METADATA_FILE}|{_CHUNK_KEY})"


def check_no_foreign_nodes(path: Location, foreign_keys: Iterable[str]) -> None:
    """Raise if the user added a Zarr array or group, which a replacement would make stale."""
    for key in sorted(foreign_keys):
        node, _, file_name = key.rpartition("/")
        if re.fullmatch(_METADATA_FILE, file_name):
            raise InputError(
                f"{path} contains the Zarr array or group '{node}', which dimred-dask did not "
                "write, so it is not replaced. Move that out, or choose another path."
            )


def check_no_collisions(path: Location, foreign_keys: Iterable[str], new_keys: set[str]) -> None:
    """Raise if a file or directory of the new store has the same path as a foreign file."""
    new_nodes = {key.rpartition("/")[0] for key in new_keys}
    for key in sorted(foreign_keys):
        if key in new_keys or key in new_nodes:
            raise InputError(
                f"{path} contains '{key}', which dimred-dask did not write, and the new store "
                "needs that name. Move it out, or choose another path."
            )


def _list_result_patterns(attributes: Mapping[str, Any]) -> list[str]:
    """Return regular expressions for the paths of the arrays and groups of a result."""
    nodes = attributes.get("coordinates", "").split()
    for group in filter(attributes.__contains__, _RESULT_GROUPS):
        nodes += [group, *(f"{group}/{name}" for name in attributes[group]["arrays"])]
    if _INPUT_LOADINGS_MARKER in nodes:
        nodes += _INPUT_LOADINGS_NODES
    return [_RESULT_NODES, *map(re.escape, nodes)]


def _list_node_patterns(root: Any) -> list[str]:
    """Return regular expressions for the paths of the arrays and groups of any other store."""
    attributes: Mapping[str, Any] = root.attrs
    if attributes.get("encoding-type") == "anndata":
        columns = (
            re.escape(f"{table}/{column}") + _COLUMN_NODES
            for table in ("obs", "var")
            for column in ["_index", *_list_written_columns(root, table)]
        )
        return [_ANNDATA_NODES, *columns]
    if CONVERTED_ARRAYS_KEY in attributes:
        return list(map(re.escape, attributes[CONVERTED_ARRAYS_KEY]))
    return [_VCF_ZARR_NODES]


def _list_written_columns(root: Any, table: str) -> list[str]:
    """Return the annotation columns of `table` that this package wrote.

    This package writes the attribute `named`, and anndata drops it when it rewrites a table. No
    column of a table without that attribute counts as written by this package.
    """
    if GENERATED_ATTRIBUTES.items() <= dict(root.attrs).items():
        return _EXAMPLE_COLUMNS[table]
    attributes = root[table].attrs if table in root else {}
    return attributes["column-order"] if "named" in attributes else []
