"""The mappings and data frames of the AnnData on-disk format, in Zarr or HDF5.

The Python package and the R packages (anndataR, SeuratDisk, zellkonverter) differ in how they store
attributes. Since anndata 0.14, members can also be numbered, with their names in a separate list.
"""

from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from ..errors import InputError
from ..storage.labels import (
    STRING_DTYPE,
    CategoryColumn,
    Column,
    Labels,
    PlainColumn,
    as_text,
    count_unwritten_chunks,
    is_file_backed,
)
from ..storage.stored_nodes import is_anndata_hdf5, list_members, wrap_node

_UNNAMED_INDEX_KEY = "_index"
LEGACY_CATEGORIES_KEY = "__categories"


def is_array(node: Any) -> bool:
    """Return whether the Zarr or HDF5 `node` is an array rather than a group."""
    return hasattr(node, "dtype")


def decode_strings(values: np.ndarray) -> np.ndarray:
    """Return numeric `values` unchanged, and any others as text."""
    if values.dtype.kind in "biuf":
        return values
    strings = [value.decode() if isinstance(value, bytes) else value for value in values.tolist()]
    return np.array(strings, STRING_DTYPE)


def read_text_list(node: Any, attribute: str) -> list[str]:
    """Return the strings of an attribute, or an empty list if it is absent.

    R has no scalars, so its packages may store one string as an array and an array as one string.
    """
    value = node.attrs.get(attribute)
    if value is None or isinstance(value, h5py.Empty):
        return []
    return list(map(str, decode_strings(np.ravel(np.array(value, object)))))


def read_text(node: Any, attribute: str) -> str | None:
    """Return the string of an attribute, or None if it is absent."""
    return next(iter(read_text_list(node, attribute)), None)


def is_null(node: Any) -> bool:
    """Return whether `node` is the placeholder of an absent element."""
    return read_text(node, "encoding-type") == "null"


def _read_numbered_keys(
    group: Any, attribute: str, array_key: str, prefix: str
) -> list[tuple[str, str]]:
    """Return the name and the key of each member. The names are in an attribute or an array."""
    if attribute in group.attrs:
        names = read_text_list(group, attribute)
    else:
        names = as_text(wrap_node(array_key, group[array_key])[:]).tolist()
    return [(name, f"{prefix}_{index}") for index, name in enumerate(names)]


def read_mapping_keys(group: Any) -> dict[str, str]:
    """Map the name of each member of a mapping, such as the layers, to its key in `group`."""
    if (read_text(group, "encoding-type"), read_text(group, "encoding-version")) == (
        "dict",
        "0.2.0",
    ):
        return dict(sorted(_read_numbered_keys(group, "dict:keys", "keys", "item")))
    return {key: key for key in list_members(group)}


@dataclass(frozen=True)
class FrameLayout:
    """The keys under which a data frame's group stores its index and its columns.

    `index_key` is None without an index. `column_keys` maps each column name to its key.
    """

    index_key: str | None
    column_keys: dict[str, str]
    is_numbered: bool


def read_frame_layout(frame: Any) -> FrameLayout:
    """Return the layout of the group `frame`."""
    if read_text(frame, "encoding-version") == "0.3.0":
        members = _read_numbered_keys(frame, "df:columns", "columns", "column")
        index_position = frame.attrs.get("df:index")
        index_key = None if index_position is None else members.pop(int(index_position))[1]
        return FrameLayout(index_key, dict(members), is_numbered=True)
    keys = (key for key in read_text_list(frame, "column-order") if key != _UNNAMED_INDEX_KEY)
    index_key = read_text(frame, "_index") or _UNNAMED_INDEX_KEY
    return FrameLayout(index_key, {key: key for key in keys}, is_numbered=False)


def open_stored_labels(name: str, frame: Any) -> Labels:
    """Return lazy labels for the group `frame`, which holds an AnnData data frame."""
    layout = read_frame_layout(frame)
    if layout.index_key is None:
        size, identifiers = int(frame.attrs["df:shape"][0]), None
    else:
        size, identifiers = _open_index(name, frame, layout.index_key)
    annotations = {}
    for title, key in layout.column_keys.items():
        node = frame[key]
        members = _open_column_arrays(node)
        shape = next(iter(members.values())).shape if members else None
        if shape is None or len(shape) != 1:  # R permits a matrix or a data frame as a column.
            continue
        if shape[0] != size:
            raise InputError(
                f"{name}/{key} has {shape[0]} entries for {size} names. It is corrupt."
            )
        annotations[node.attrs.get("long_name", title)] = _open_column(name, frame, key, members)
    return Labels(size, identifiers if frame.attrs.get("named", True) else None, annotations)


def _open_index(name: str, frame: Any, key: str) -> tuple[int, Column]:
    """Return the length and the names of the index `key` of `frame`."""
    members = _open_column_arrays(frame[key])
    size = next(iter(members.values())).shape[0]
    names_node = members.get("", members.get("values"))
    if size > 1 and names_node is not None and wrap_node(name, names_node).count_unwritten_chunks():
        raise InputError(f"{name}/{key} lacks some of its chunk files. Copy the store again.")
    return size, PlainColumn(_open_column(name, frame, key, members), is_text=True)


def _open_column_arrays(node: Any) -> dict[str, Any]:
    """Return the members of a column by key, starting with the one that has an entry for each row.

    A plain array is its only member, with an empty key. A nested data frame has none.
    """
    if is_array(node):
        return {"": node}
    encoding = read_text(node, "encoding-type") or ""
    if encoding == "dataframe":
        return {}
    is_nullable = encoding.startswith("nullable") or (encoding != "categorical" and "mask" in node)
    return {
        key: node[key] for key in (("values", "mask") if is_nullable else ("codes", "categories"))
    }


def check_converted_chunks(name: str, node: Any) -> None:
    """Raise `InputError` if an array that this package wrote lacks a chunk.

    This package writes every chunk. Its arrays have dimension names, unlike those of anndata.
    """
    if getattr(getattr(node, "metadata", None), "dimension_names", None):
        wrap_node(name, node, is_complete=True).count_unwritten_chunks()


def _has_legacy_categories(frame: Any, key: str, node: Any) -> bool:
    """Return whether `node` holds the codes of a categorical column of AnnData 0.7.

    SeuratDisk writes the same layout, but without the attribute that refers to the categories.
    """
    if "categories" in node.attrs:
        return True
    return isinstance(frame, h5py.Group) and f"{LEGACY_CATEGORIES_KEY}/{key}" in frame


def _open_column(frame_name: str, frame: Any, key: str, members: dict[str, Any]) -> Column:
    """Return the plain, categorical or nullable column `key` of `frame`, which has `members`."""
    if "" in members and _has_legacy_categories(frame, key, members[""]):
        members = {"codes": members[""], "categories": frame[LEGACY_CATEGORIES_KEY][key]}
    return _combine_members(f"{frame_name}/{key}", members)


def _combine_members(name: str, members: dict[str, Any]) -> Column:
    if "" in members:
        check_converted_chunks(name, members[""])
        return PlainColumn(wrap_node(name, members[""], is_anndata_hdf5(members[""])))
    first, second = (
        _combine_members(f"{name}/{key}", _open_column_arrays(member))
        for key, member in members.items()
    )
    if "codes" not in members:
        return PlainColumn(first, second)
    categories = second[:]
    return CategoryColumn(_CheckedCodes(name, first, len(categories)), categories)


@dataclass(frozen=True)
class _CheckedCodes:
    """The codes of the categorical column `name`, which are validated when they are read."""

    name: str
    codes: Column
    category_count: int

    def __getitem__(self, rows: slice) -> np.ndarray:
        codes = self.codes[rows]
        if (is_invalid := codes >= self.category_count).any():
            index = int(is_invalid.argmax())
            raise InputError(
                f"{self.name}: the entry at index {(rows.start or 0) + index:,} has the category "
                f"code {codes[index]}, but the column has {self.category_count:,} categories, "
                "numbered from 0."
            )
        return codes

    def count_unwritten_chunks(self) -> int:
        return count_unwritten_chunks(self.codes)

    @property
    def is_file_backed(self) -> bool:
        return is_file_backed(self.codes)
