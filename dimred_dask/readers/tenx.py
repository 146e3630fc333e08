"""The reader for Cell Ranger's HDF5 files.

Before version 3 a file has one group per genome. Later versions have the single group "matrix".
"""

from typing import Any

import numpy as np

from ..storage.hdf5_arrays import Hdf5Array
from ..storage.labels import Column, Labels, PlainColumn, as_text, hash_names
from ..storage.stored_array import translate_read_errors
from .labeled_matrix import LabeledMatrix
from .options import OpenOptions
from .sparse import SparseArrays, SparseSource

# The names of feature annotations, as in scanpy.
GENE_IDS = "gene_ids"
FEATURE_TYPES = "feature_types"
# Values of the feature type.
GENE_EXPRESSION_TYPE = "Gene Expression"
PEAK_TYPE = "Peaks"


def create_gene_labels(
    ids: np.ndarray, symbols: np.ndarray, feature_types: np.ndarray | None = None
) -> Labels:
    """Return labels that are named by `symbols`, and annotated with `ids` and `feature_types`."""
    annotations: dict[str, Column] = {GENE_IDS: ids}
    if feature_types is not None:
        annotations[FEATURE_TYPES] = feature_types
    return Labels(len(ids), symbols, annotations)


def get_gene_ids(features: Labels) -> np.ndarray | None:
    """Return the gene identifiers of `features`, or None if they are absent or not unique.

    Unlike symbols, identifiers are stable between releases of a genome annotation.
    """
    if GENE_IDS not in features.annotations:
        return None
    ids = as_text(features.annotations[GENE_IDS][:])
    return ids if np.diff(np.sort(hash_names(ids))).all() else None


def find_matrix_groups(root: Any) -> list[str]:
    """Return the names of the groups in `root` that hold a Cell Ranger matrix."""
    return [
        key
        for key in root
        if hasattr(root[key], "keys") and {"barcodes", "indptr"} <= set(root[key])
    ]


def is_tenx(root: Any) -> bool:
    """Return whether the HDF5 group `root` has the structure of a Cell Ranger file."""
    return "obs" not in root and bool(find_matrix_groups(root))


def open_tenx(name: str, root: Any, options: OpenOptions) -> LabeledMatrix:
    """Open the Cell Ranger file whose top-level group is `root`."""
    with translate_read_errors(name):
        group_names = find_matrix_groups(root)
        if group_names == ["matrix"]:
            options.check_no_layer(name)
            layer = "X"
            group = root["matrix"]
            gene_keys = ["features/id", "features/name"]
            if "features/feature_type" in group:
                gene_keys.append("features/feature_type")
        else:
            layer, _ = options.select_layer(name, group_names, default=None, kind="genome")
            group = root[layer]
            gene_keys = ["genes", "gene_names"]

        def open_array(key: str) -> Hdf5Array:
            return Hdf5Array(f"{name}{group.name}/{key}", group[key])

        def read_text(key: str) -> np.ndarray:
            return Labels(len(group[key])).read_column(PlainColumn(open_array(key), is_text=True))

        # A CSC matrix of genes × cells is a CSR matrix of cells × genes.
        shape = tuple(map(int, open_array("shape")[:][::-1]))
        arrays = SparseArrays(*map(open_array, SparseArrays._fields))
        source = SparseSource(name, shape, arrays, by_columns=False, is_transposed=False)
        barcodes = Labels(len(group["barcodes"]), PlainColumn(open_array("barcodes"), is_text=True))
        genes = create_gene_labels(*map(read_text, gene_keys))
        return LabeledMatrix.from_source(source, barcodes, genes, layer=layer)
