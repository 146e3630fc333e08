"""Listing of the elements of a container file that are not part of the opened matrix."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import h5py

from ..blocks import DosageBlock
from ..storage.hdf5_arrays import open_hdf5
from ..storage.locations import Location
from ..storage.stored_array import translate_read_errors
from ..storage.stored_nodes import list_members
from ..storage.zarr_arrays import allow_rectilinear_chunks, open_zarr, open_zipped_zarr
from ..storage.zarr_markers import is_zarr
from . import loom, mudata, tenx
from .anndata import RAW_VAR_PATHS, find_layer_paths
from .anndata_elements import (
    LEGACY_CATEGORIES_KEY,
    is_array,
    is_null,
    read_frame_layout,
    read_mapping_keys,
)
from .file_formats import FileHead
from .genotypes.omissions import list_unread_fields
from .genotypes.vcf_zarr import is_vcf_zarr
from .labeled_matrix import LabeledMatrix
from .registry import is_zipped_zarr

_VCF_ARRAYS_READ = frozenset(
    {"call_genotype", "call_genotype_mask", "sample_id", "contig_id", "region_index"}
    | {"variant_contig", "variant_position", "variant_allele", "variant_id", "variant_id_mask"}
)
_TENX_FEATURE_FIELDS_READ = frozenset({"id", "name", "feature_type", "_all_tag_keys"})


@allow_rectilinear_chunks()
def list_omitted_elements(data: LabeledMatrix) -> list[str]:
    """Return the paths, such as "obsm/X_umap", of the stored elements that `data` lacks."""
    elements = [element for path in data.paths for element in _list_in_file(path, data)]
    return list(dict.fromkeys(elements or data.other_layers))


def _list_in_file(path: Location, data: LabeledMatrix) -> list[str]:
    with translate_read_errors(path):
        if is_zarr(path):
            root = open_zarr(path)
        # For a URL, the downloaded copy is also in `data.paths`.
        elif not isinstance(path, Path) or not path.is_file():
            return []
        elif h5py.is_hdf5(path):
            with open_hdf5(path) as file:
                return list(_list_in_group(file, data))
        elif is_zipped_zarr(FileHead.read(path)):
            root = open_zipped_zarr(path)
        elif data.source.encoding:
            return list_unread_fields(path, data.source.encoding is DosageBlock)
        else:
            keys = {name.removesuffix(".npy") for name in FileHead.read(path).zip_members}
            return sorted(keys - {data.layer}) if data.layer in keys else []
        return list(_list_in_group(root, data))


def _list_in_group(root: Any, data: LabeledMatrix) -> Iterator[str]:
    if is_array(root):
        return
    if loom.is_loom(root):
        yield from _list_in_loom(root, data)
    elif mudata.is_mudata(root):
        yield from _list_in_mudata(root, data)
    elif "obs" in root:
        yield from _list_in_anndata(root, data)
    elif is_vcf_zarr(root):
        yield from sorted(set(list_members(root)) - _VCF_ARRAYS_READ)
    elif tenx.is_tenx(root):
        groups = tenx.find_matrix_groups(root)
        yield from (group for group in groups if group not in ("matrix", data.layer))
        fields = set(root.get("matrix/features", ())) - _TENX_FEATURE_FIELDS_READ
        yield from (f"matrix/features/{field}" for field in sorted(fields))


def _list_in_anndata(root: Any, data: LabeledMatrix) -> Iterator[str]:
    matrix_path = find_layer_paths(root, data.layer).get(data.layer)
    tables = "obs", RAW_VAR_PATHS.get(matrix_path or "", "var")
    used_paths = {matrix_path, *tables}
    for key in list_members(root):
        if key in used_paths or is_null(root[key]):
            continue
        is_omitted_whole = key in ("X", "var") or (key == "raw" and data.layer != "raw")
        if is_omitted_whole or is_array(root[key]):
            yield key
        else:
            yield from _list_in_mapping(root, key, used_paths)
    annotation_names = {*data.samples.annotations, *data.features.annotations}
    for table in tables:
        if not is_array(root[table]):
            yield from (
                f"{table}/{title}" for title in _list_unread_columns(root[table], annotation_names)
            )


def _list_in_mapping(root: Any, key: str, used_paths: Collection[str | None] = ()) -> Iterator[str]:
    """Yield the members of the mapping `key`, except `used_paths` and empty groups."""
    for name, member_key in read_mapping_keys(root[key]).items():
        member = root[key][member_key]
        is_empty = not is_array(member) and not read_mapping_keys(member)
        if f"{key}/{member_key}" not in used_paths and not is_empty:
            yield f"{key}/{name}"


def _list_unread_columns(frame: Any, annotation_names: Collection[str]) -> Iterator[str]:
    layout = read_frame_layout(frame)
    keys = layout.column_keys
    if not layout.is_numbered:  # This includes members that are absent from the column order.
        keys = {
            key: key
            for key in list_members(frame)
            if key not in (layout.index_key, LEGACY_CATEGORIES_KEY)
        }
    for title, key in keys.items():
        if frame[key].attrs.get("long_name", title) not in annotation_names:
            yield title


def _list_in_mudata(root: Any, data: LabeledMatrix) -> Iterator[str]:
    for modality in mudata.list_modalities(root):
        path = f"mod/{modality}"
        if modality in data.details.get(mudata.MODALITY, "").split("; "):
            yield from (f"{path}/{element}" for element in _list_in_anndata(root[path], data))
        else:
            yield path
    # A Boolean mask in obsm and varm, named after each modality, repeats obsmap and varmap.
    masks = [f"{key}/{name}" for key in ("obsm", "varm") for name in mudata.list_modalities(root)]
    for key in "obsm", "obsp", "uns", "varm", "varp":
        if key in root:
            yield from _list_in_mapping(root, key, masks)


def _list_in_loom(root: Any, data: LabeledMatrix) -> Iterator[str]:
    if data.layer != "X":
        yield "matrix"
    yield from (f"layers/{key}" for key in root.get("layers", ()) if key != data.layer)
    for group in "row_attrs", "col_attrs":
        for key, node in root[group].items():
            if not is_array(node) or node.shape[1:] not in ((), (1,)) or node.dtype.names:
                yield f"{group}/{key}"
    for group in "row_graphs", "col_graphs":
        yield from (f"{group}/{key}" for key in root.get(group, ()))
