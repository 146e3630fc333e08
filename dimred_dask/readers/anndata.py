"""The reader for AnnData in Zarr stores and .h5ad files.

It follows the published on-disk format and does not use the anndata package, which loads whole
tables and takes longer to import than a small job takes to run.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from ..errors import InputError
from ..storage.cf_encoding import CfEncoding
from ..storage.declared_sizes import check_sparse_size
from ..storage.fingerprints import Fingerprinter
from ..storage.hdf5_links import check_link
from ..storage.labels import CategoryColumn, Column, Labels, as_text
from ..storage.stored_array import translate_read_errors
from ..storage.stored_nodes import list_members, wrap_node, wrap_values
from .anndata_elements import (
    check_converted_chunks,
    decode_strings,
    is_array,
    is_null,
    open_stored_labels,
    read_mapping_keys,
    read_text,
)
from .dense import DenseSource
from .genotypes.sample_major import GENOTYPE_ATTRIBUTES, AlleleCountFile
from .genotypes.source import GenotypeSource
from .labeled_matrix import LabeledMatrix
from .options import OpenOptions
from .source import Source
from .sparse import STATISTICS_KEY, SparseArrays, SparseSource

_SPARSE_ENCODINGS = "csr_matrix", "csc_matrix"
# The path of each layer outside of "layers". "raw.X" is the path before AnnData 0.7.
_LAYER_PATHS = ("X", "X"), ("raw", "raw/X"), ("raw", "raw.X")
_MAX_LOADED_NAME_COUNT = 100_000
RAW_VAR_PATHS = {"raw/X": "raw/var", "raw.X": "raw.var"}


def open_anndata_group(name: str, root: Any, options: OpenOptions) -> LabeledMatrix:
    """Open `root`, the top-level group of a Zarr store or an HDF5 file, as AnnData."""
    with translate_read_errors(name):
        if "obs" not in root or "var" not in root:
            raise InputError(
                f"{name} is a group but not AnnData: it holds {list_members(root)}. "
                "Pass an AnnData store, or the path of one Zarr array."
            )
        paths = find_layer_paths(root, options.layer)
        if "X" not in paths and options.layer in (None, "X") and paths:
            raise InputError(
                f"{name} has no X. Select one of its layers with --layer (layer=): "
                f"{', '.join(paths)}."
            )
        layer, other_layers = options.select_layer(name, paths)
        matrix_path = paths[layer]
        var_path = RAW_VAR_PATHS.get(matrix_path, "var")
        for path in matrix_path, "obs", var_path:
            check_link(name, root, path)
        matrix_node = root[matrix_path]
        obs_node = root["obs"]
        var_node = root[var_path]
        source = open_stored_source(f"{name}/{matrix_path}", matrix_node, options.is_transposed)
        source = source.with_name(name if layer == "X" else f"{name} (layer {layer})")
        obs_labels = _open_table_labels(name, root, "obs", obs_node)
        var_labels = _open_table_labels(name, root, var_path, var_node)
        if isinstance(root, h5py.Group) and not options.is_transposed:
            var_labels = _load_feature_names(var_labels)
        matrix = LabeledMatrix.from_source(source, obs_labels, var_labels, other_layers, layer)
        return matrix.with_fingerprinter(Fingerprinter.from_nodes(matrix_node, obs_node, var_node))


def _load_feature_names(features: Labels) -> Labels:
    """Load the names unless they are many. A fit needs them twice, and HDF5 reads text slowly."""
    if features.size > _MAX_LOADED_NAME_COUNT:
        return features
    return replace(features, identifiers=features.read_names())


def find_layer_paths(root: Any, requested_layer: str | None = None) -> dict[str, str]:
    """Return the path in `root` of each layer.

    `requested_layer` is looked up by its name, for a store that cannot list its layers.
    """
    paths = {layer: path for layer, path in _LAYER_PATHS if _has_element(root, path)}
    layers = root.get("layers")
    if layers is not None:
        keys = read_mapping_keys(layers)
        if not keys and requested_layer and requested_layer in layers:
            keys = {requested_layer: requested_layer}
        paths |= {layer: f"layers/{key}" for layer, key in keys.items()}
    return paths


def _has_element(root: Any, path: str) -> bool:
    node = root.get(path)
    if node is None:  # h5py also returns None for a broken link, which `check_link` reports.
        return isinstance(root, h5py.Group) and path in root
    return not is_null(node)


def _open_table_labels(name: str, root: Any, path: str, node: Any) -> Labels:
    if not is_array(node):
        return open_stored_labels(f"{name}/{path}", node)
    # Before AnnData 0.7, a table was a structured array, and its categories were in `uns`.
    records = wrap_node(f"{name}/{path}", node)[:]
    index_field, *fields = records.dtype.names or ()
    columns: dict[str, Column] = {}
    for field in fields:
        categories_path = f"uns/{field}_categories"
        if categories_path in root:
            categories = decode_strings(root[categories_path][...])
            columns[field] = CategoryColumn(records[field], categories)
        elif records[field].ndim == 1:
            columns[field] = decode_strings(records[field])
    return Labels(len(records), as_text(decode_strings(records[index_field])), columns)


def open_stored_source(name: str, node: Any, is_transposed: bool) -> Source:
    """Return the source for `node`: a dense array, or a group that holds a sparse matrix."""
    if is_array(node):
        if node.attrs.get("holds") == GENOTYPE_ATTRIBUTES["holds"] and not is_transposed:
            return GenotypeSource(name, [AlleleCountFile(wrap_node(name, node))])
        return DenseSource(wrap_values(name, node), is_transposed)
    encoding = _get_encoding_type(node)
    if encoding not in _SPARSE_ENCODINGS:
        raise InputError(
            f"{name} has the encoding {encoding!r}; expected a dense, CSR or CSC matrix."
        )
    members = {}
    for field in SparseArrays._fields:
        check_link(name, node, field)
        members[field] = node.get(field)
        if members[field] is None:
            raise InputError(f"{name}/{field} is missing, so the matrix is incomplete.")
        if not CfEncoding.from_node(name, members[field]).is_identity:
            raise InputError(
                f"{name}/{field} has a scale_factor, add_offset, _FillValue or missing_value, "
                "which a sparse matrix cannot have. Store the decoded values."
            )
    check_converted_chunks(f"{name}/indptr", members["indptr"])
    arrays = SparseArrays(*(wrap_node(f"{name}/{field}", members[field]) for field in members))
    shape = tuple(map(int, node.attrs["shape" if "shape" in node.attrs else "h5sparse_shape"]))
    check_sparse_size(name, shape, math.prod(arrays.data.shape))
    by_columns = encoding == "csc_matrix"
    return SparseSource(name, shape, arrays, by_columns, is_transposed, _find_statistics(node))


def _find_statistics(node: Any) -> Path | None:
    """Return the directory of the statistics that a conversion saved in the group `node`."""
    store_root = getattr(getattr(node, "store", None), "root", None)
    if not isinstance(store_root, Path):
        return None
    directory = (store_root / node.path / STATISTICS_KEY).absolute()
    return directory if directory.is_dir() else None


def is_sparse_group(node: Any) -> bool:
    """Return whether `node` holds a CSR or CSC matrix."""
    return _get_encoding_type(node) in _SPARSE_ENCODINGS


def _get_encoding_type(node: Any) -> str | None:
    legacy_format = read_text(node, "h5sparse_format")
    return f"{legacy_format}_matrix" if legacy_format else read_text(node, "encoding-type")
