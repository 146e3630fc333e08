"""Detection of the Zarr and HDF5 arrays that the graph of a Dask array reads.

Reading a stored array directly is about twice as fast as running a graph that only reads it. This
module recognizes the graphs that Dask, anndata and xarray build. Any other graph is computed as
usual, so a change in those libraries affects only the speed.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import zarr
from dask.array.core import getter

from ..storage.hdf5_arrays import open_hdf5

# xarray's wrappers that do not change the values.
_TRANSPARENT_WRAPPERS = (
    "ImplicitToExplicitIndexingAdapter",
    "CopyOnWriteArray",
    "LazilyIndexedArray",
)
_NODE_TYPES = zarr.Array, zarr.Group, h5py.Dataset, h5py.Group
_SELECTION_LAYER_PREFIXES = (
    "original-",
    "make_dask_chunk-",
    "getitem-",
    "transpose-",
    "rechunk-",
    "concatenate-",
    "stack-",
    "reshape-",
    "astype-",
)
_UNRECOGNIZED_GRAPH_ERRORS = AttributeError, LookupError, TypeError, ValueError


class StoredInput(NamedTuple):
    """A Zarr or HDF5 node that a Dask graph reads."""

    node: Any
    is_from_xarray: bool  # If so, xarray decodes it or keeps its encoding in the attributes.


def find_backing_array(array: Any) -> Any:
    """Return the object that the Dask `array` reads whole and unchanged, or None."""
    with suppress(*_UNRECOGNIZED_GRAPH_ERRORS):
        graph = array.dask
        name = array.name
        while name.startswith("rechunk-"):
            (name,) = graph.dependencies[name]
        layer = graph.layers[name]
        if layer.task.func is getter:
            node = _remove_transparent_wrappers(
                graph.layers[f"original-{name}"][f"original-{name}"]
            )
        else:
            node = _find_anndata_node(layer.indices[0][0])
        is_sparse_group = hasattr(node, "keys")
        shape = node.attrs["shape"] if is_sparse_group else node.shape
        dtype = node["data"].dtype if is_sparse_group else node.dtype
        if tuple(shape) == array.shape and dtype == array.dtype:
            return node
    return None


def _remove_transparent_wrappers(array: Any) -> Any:
    """Unwrap `array` down to the first xarray wrapper that decodes or selects values."""
    while type(array).__name__ in _TRANSPARENT_WRAPPERS:
        if hasattr(array, "key") and array.key.tuple != (slice(None),) * array.ndim:
            return array
        array = array.array
    return array.get_array() if type(array).__name__ == "ZarrArrayWrapper" else array


def _find_anndata_node(function: Any) -> Any:
    """Return the group that `function` reads if it is anndata's chunk reader, or else None."""
    if not (isinstance(function, partial) and function.func.__module__.startswith("anndata.")):
        return None
    if function.func.__name__ != "make_dask_chunk":
        return None
    path_or_dataset, key = function.args
    if isinstance(path_or_dataset, Path):
        return open_hdf5(path_or_dataset)[key]
    return path_or_dataset.group


def find_stored_inputs(array: Any) -> list[StoredInput]:
    """Return the Zarr and HDF5 nodes that the graph of the Dask `array` reads."""
    inputs = []
    for name, layer in getattr(array.dask, "layers", {}).items():
        with suppress(*_UNRECOGNIZED_GRAPH_ERRORS):
            if name.startswith("original-"):
                inputs.append(_unwrap_input(layer[name]))
            elif name.startswith("make_dask_chunk-"):
                node = _find_anndata_node(layer.indices[0][0])
                inputs.append(StoredInput(node, is_from_xarray=False))
    return [stored_input for stored_input in inputs if isinstance(stored_input.node, _NODE_TYPES)]


def _unwrap_input(array: Any) -> StoredInput:
    is_from_xarray = False
    while type(array).__module__.startswith("xarray."):
        is_from_xarray = True
        array = array.get_array() if type(array).__name__ == "ZarrArrayWrapper" else array.array
    return StoredInput(array, is_from_xarray)


def is_selection(array: Any) -> bool:
    """Return whether the graph of `array` only reads, selects, reorders or casts its inputs."""
    layers = getattr(array.dask, "layers", {})
    return all(
        name.startswith(_SELECTION_LAYER_PREFIXES) or f"original-{name}" in layers
        for name in layers
    )
