"""Export to an .h5ad file without X, under the keys that scanpy's PCA writes."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...decomposition.model import Model, Result
from ...decomposition.options import DecompositionOptions
from ...errors import InputError
from ...matrix.transforms import ReindexFeatures
from ...storage.labels import Labels, as_text

# The root attribute that lists the exported columns, one on each line.
EXPORTED_COLUMNS = "dimred-dask-columns"
# scanpy's `ingest` multiplies the new X by the loadings, whatever the PCA was computed from. Where
# that would give wrong scores, this text is stored as `mask_var`. `ingest` looks it up as a column
# of `var`, and fails with an error that quotes it.
INGEST_GUARD = (
    "scanpy ingest cannot repeat the recipe, layer or obsm of this PCA; "
    "project with the transform method of dimred_dask PCA"
)


def is_plain_projection(model: Model) -> bool:
    """Return whether the scores are `(X − mean) @ loadings`, as `scanpy.tl.ingest` assumes."""
    only_selects = all(isinstance(transform, ReindexFeatures) for transform in model.transforms)
    return only_selects and model.scaling.scale is None and not model.whiten


def write_h5ad(result: Result, name: str, files: list[Path]) -> None:
    """Write `result` to `files[0]`. `name` identifies the result in error messages."""
    import anndata

    model = result.model
    is_centered = DecompositionOptions.parse(
        {key: model.report["config"][key] for key in ("task", "recipe")}
    ).centers
    variances = {
        "variance": model.explained_variance,
        "variance_ratio": model.explained_variance_ratio,
    }
    messages = np.array(result.report.get("warnings", ()), object)
    params: dict[str, Any] = {"zero_center": is_centered}
    if not is_plain_projection(model):
        params["mask_var"] = INGEST_GUARD
    adata = anndata.AnnData(
        obs=_create_frame(result.samples, name),
        var=_create_frame(model.features, name),
        obsm={"X_pca": result.scores[:]},
        varm={"PCs": model.components.T},
        uns={"pca": variances | {"params": params, "warnings": messages}},
    )
    # Build the file in memory, because HDF5 can crash when it closes a file on a full disk.
    content = io.BytesIO()
    with (
        anndata.settings.override(allow_write_nullable_strings=True),
        h5py.File(content, "w") as file,
    ):
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        for key in "obs", "var":
            anndata.io.write_elem(file, key, getattr(adata, key))
        for key in "obsm", "varm", "obsp", "varp", "layers", "uns":
            anndata.io.write_elem(file, key, dict(getattr(adata, key)))
        file.attrs[EXPORTED_COLUMNS] = "\n".join(list_columns(file))
    files[0].write_bytes(content.getvalue())


def list_columns(file: h5py.File) -> list[str]:
    """Return the reprs of the paths of the annotation columns in `file`."""
    return [
        repr(f"{table}/{key}")
        for table in ("obs", "var")
        for key in file[table].attrs["column-order"]
    ]


def list_expected_columns(result: Result) -> list[str]:
    """Return what `list_columns` gives for the export of `result`."""
    labels_by_table = {"obs": result.samples, "var": result.model.features}
    return [
        repr(f"{table}/{key}")
        for table, labels in labels_by_table.items()
        for key in _list_column_keys(labels.annotations)
    ]


def _list_column_keys(annotation_names: Iterable[str]) -> list[str]:
    keys: list[str] = []
    for name in annotation_names:
        key = name.replace("/", "_").replace("\0", "_") or "_"  # HDF5 reserves both characters.
        while key in keys or key in ("_index", "."):
            key += "_"
        keys.append(key)
    return keys


def _create_frame(labels: Labels, result_name: str) -> Any:
    import pandas

    identifiers = as_text(labels.coordinate[:]).tolist()
    _check_no_null(identifiers, result_name)
    columns = {}
    for key, column in zip(
        _list_column_keys(labels.annotations), labels.annotations.values(), strict=True
    ):
        values = column[:]
        if values.dtype.kind not in "biuf":
            levels, codes = np.unique(values.astype(object), return_inverse=True)
            _check_no_null(levels, result_name)
            has_empty = len(levels) > 0 and levels[0] == ""
            values = pandas.Categorical.from_codes(
                codes - has_empty, pandas.Index(levels[int(has_empty) :], dtype=object)
            )
        columns[key] = values
    return pandas.DataFrame(columns, index=pandas.Index(identifiers, dtype=object))


def _check_no_null(texts: Iterable[str], result_name: str) -> None:
    for text in texts:
        if "\0" in text:
            raise InputError(
                f"{result_name} has the name or annotation {text!r}, and HDF5 cannot store a null "
                "character. Export with --to csv."
            )
