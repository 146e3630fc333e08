"""The reader for one modality of MuData, in an .h5mu file or a Zarr store.

Each modality is stored as AnnData. The mudata package is not used, because it loads all of them.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..storage.fingerprints import Fingerprinter
from ..storage.labels import CategoryColumn, Column, GatheredColumn, Labels
from ..storage.stored_array import translate_read_errors
from ..storage.stored_nodes import wrap_node
from .anndata import open_anndata_group
from .anndata_elements import open_stored_labels, read_mapping_keys, read_text, read_text_list
from .labeled_matrix import LabeledMatrix
from .options import OpenOptions

MODALITY = "Modality"  # A key of `LabeledMatrix.details`.


def is_mudata(root: Any) -> bool:
    """Return whether the Zarr or HDF5 group `root` holds MuData."""
    return (read_text(root, "encoding-type") or "").lower() == "mudata"


def list_modalities(root: Any) -> list[str]:
    """Return the names of the modalities in `root`."""
    group = root["mod"]
    return list(read_mapping_keys(group)) or read_text_list(group, "mod-order")


def select_modality(name: str, modalities: Collection[str], options: OpenOptions) -> str:
    """Return the requested one of `modalities`, or the only one if none was requested."""
    if options.modality in modalities:
        return str(options.modality)
    if options.modality is None and len(modalities) == 1:
        return next(iter(modalities))
    cause = "" if options.modality is None else f", but not '{options.modality}'"
    raise InputError(
        f"{name} is MuData with the modalities {', '.join(modalities) or '(none)'}{cause}. Select "
        "one with --modality (modality=)."
    )


def open_mudata_group(name: str, root: Any, options: OpenOptions) -> LabeledMatrix:
    """Open a modality of `root`, with the cell annotations that all modalities share."""
    with translate_read_errors(name):
        modalities = list_modalities(root)
        modality = select_modality(name, modalities, options)
        data = open_anndata_group(f"{name}/mod/{modality}", root["mod"][modality], options)
        map_keys = read_mapping_keys(root["obsmap"]) if "obsmap" in root else {}
        map_path = f"obsmap/{map_keys.get(modality, modality)}"
        if map_path not in root:
            return replace(data, details={MODALITY: modality})
        shared_labels = open_stored_labels(f"{name}/obs", root["obs"])
        positions = wrap_node(f"{name}/{map_path}", root[map_path])[:]
        fingerprinter = Fingerprinter.combine(
            [data.fingerprinter, Fingerprinter.from_nodes(root["obs"], root[map_path])]
        )
    data = add_shared_annotations(data, modality, modalities, shared_labels.annotations, positions)
    return data.with_fingerprinter(fingerprinter)


def add_shared_annotations(
    data: LabeledMatrix,
    modality: str,
    modalities: Collection[str],
    shared_columns: Mapping[str, Column],
    positions: np.ndarray,
) -> LabeledMatrix:
    """Return `data`, the matrix of `modality`, with the `shared_columns` that it lacks added.

    `positions` has the row number in `data`, from 1, of each row of `shared_columns`, and 0 for a
    cell that the modality lacks. Columns such as "rna:n_genes" are copies, and are skipped.
    """
    data = replace(data, details={MODALITY: modality})
    axis_name = "features" if data.source.is_transposed else "samples"
    cells: Labels = getattr(data, axis_name)
    positions = np.ravel(positions)
    present_rows = np.flatnonzero(positions)
    shared_rows = present_rows[np.argsort(positions[present_rows])]
    copy_prefixes = tuple(f"{other}:" for other in modalities)
    titles = [
        title
        for title in shared_columns
        if title not in cells.annotations and not title.startswith(copy_prefixes)
    ]
    if titles and not np.array_equal(positions[shared_rows], np.arange(1, cells.size + 1)):
        note = (
            f"{data.name}: obsmap does not match the cells of the modality, so the shared "
            "annotations are skipped. Call MuData.update() before writing the file."
        )
        return replace(data, notes=(*data.notes, note))
    annotations = {title: _reorder_column(shared_columns[title], shared_rows) for title in titles}
    cells = replace(cells, annotations={**cells.annotations, **annotations})
    return (
        replace(data, features=cells) if data.source.is_transposed else replace(data, samples=cells)
    )


def _reorder_column(column: Column, indices: np.ndarray) -> Column:
    if isinstance(column, CategoryColumn):
        return replace(column, codes=GatheredColumn(column.codes, indices))
    return GatheredColumn(column, indices)
