"""Wrapping of a Zarr array or an HDF5 dataset as a `StoredArray`."""

import math
from typing import Any

import numpy as np

from .cf_encoding import CfEncoding, DecodedArray
from .hdf5_arrays import Hdf5Array
from .stored_array import StoredArray


def wrap_node(name: str, node: Any, is_complete: bool = False) -> StoredArray:
    """Return the values as stored. With `is_complete`, a missing chunk is an error."""
    if _is_hdf5(node):
        return Hdf5Array(name, node, is_complete)
    from .zarr_arrays import ZarrArray

    return ZarrArray(name, node, is_complete)


def list_members(group: Any) -> list[str]:
    """Return the sorted names of the members of a Zarr or HDF5 `group`."""
    if not hasattr(group, "store"):
        return sorted(group)
    from .zarr_listing import list_zarr_members

    return list_zarr_members(group)


def wrap_values(name: str, node: Any) -> StoredArray:
    """Return the decoded values of a dense matrix."""
    encoding = CfEncoding.from_node(name, node)
    array = wrap_node(name, node, is_anndata_hdf5(node) or has_missing_fill_value(node, encoding))
    return array if encoding.is_identity else DecodedArray(array, encoding)


def is_anndata_hdf5(node: Any) -> bool:
    """Return whether anndata wrote `node` to HDF5, in which case no chunk may be absent.

    HDF5 allocates every chunk that is written, even one of zeros, and anndata writes all.
    """
    return _is_hdf5(node) and "encoding-type" in node.attrs


def has_missing_fill_value(node: Any, encoding: CfEncoding) -> bool:
    """Return whether an absent chunk of `node` reads as missing values."""
    fill_value = node.fillvalue if _is_hdf5(node) else node.fill_value
    if fill_value is None or np.dtype(node.dtype).kind not in "iuf":
        return False
    return math.isnan(fill_value) or bool(encoding.find_missing(np.asarray(fill_value)))


def _is_hdf5(node: Any) -> bool:
    return hasattr(node, "read_direct")
