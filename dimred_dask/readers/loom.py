"""The reader for Loom files, which hold a dense matrix of genes × cells in HDF5."""

import html
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..storage.hdf5_arrays import Hdf5Array
from ..storage.hdf5_links import check_link
from ..storage.labels import Column, Labels, PlainColumn, as_text
from ..storage.stored_array import translate_read_errors
from ..storage.stored_nodes import wrap_values
from .dense import DenseSource
from .labeled_matrix import LabeledMatrix
from .options import OpenOptions

# The attributes that may hold the identifiers, in order of preference. kb-python writes
# "target_name" and "barcode".
_GENE_NAME_KEYS = "Gene", "var_names", "Accession", "target_name"
_CELL_NAME_KEYS = "CellID", "obs_names", "CellName", "barcode"
# Loom stores text as ASCII, with an XML character reference for any other character.
_CHARACTER_REFERENCE = re.compile(r"&#(\d+|x[0-9a-fA-F]+);")


def is_loom(root: Any) -> bool:
    """Return whether the HDF5 group `root` has the structure of a Loom file."""
    return all(key in root for key in ("matrix", "row_attrs", "col_attrs"))


def open_loom(name: str, root: Any, options: OpenOptions) -> LabeledMatrix:
    """Open the main matrix or a layer of the Loom file whose top-level group is `root`."""
    with translate_read_errors(name):
        paths = {"X": "matrix"} | {key: f"layers/{key}" for key in root.get("layers", ())}
        layer, other_layers = options.select_layer(name, paths)
        check_link(name, root, paths[layer])
        source = DenseSource(wrap_values(name, root[paths[layer]]), is_transposed=True)
        genes = _open_labels(name, root["row_attrs"], source.file_shape[0], _GENE_NAME_KEYS)
        cells = _open_labels(name, root["col_attrs"], source.file_shape[1], _CELL_NAME_KEYS)
        return LabeledMatrix.from_source(source, genes, cells, other_layers, layer)


def _open_labels(name: str, group: Any, size: int, name_keys: tuple[str, ...]) -> Labels:
    """Return the attributes in `group` as labels, skipping multi-valued ones such as embeddings."""
    columns: dict[str, Column] = {}
    for key, node in group.items():
        if getattr(node, "shape", None) in ((size,), (size, 1)) and not node.dtype.names:
            values = _AttributeColumn(Hdf5Array(f"{name}{node.name}", node))
            columns[key] = PlainColumn(values, is_text=key in name_keys)
    identifiers = next((columns.pop(key) for key in name_keys if key in columns), None)
    return Labels(size, identifiers, columns)


@dataclass(frozen=True)
class _AttributeColumn:
    """A `Column` of an array of shape (n,) or (n, 1), with character references decoded."""

    column: Column

    def __getitem__(self, rows: slice) -> np.ndarray:
        values = self.column[rows].ravel()
        if values.dtype.kind in "biuf":
            return values
        texts = as_text(values)
        for index in np.flatnonzero(np.strings.find(texts, "&#") >= 0):
            texts[index] = _CHARACTER_REFERENCE.sub(_decode_reference, texts[index])
        return texts


def _decode_reference(match: re.Match[str]) -> str:
    return html.unescape(match[0])
