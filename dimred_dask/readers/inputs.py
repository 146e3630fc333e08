"""`dimred_dask.open`: conversion of paths and in-memory objects to a labeled matrix."""

import hashlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy.sparse import issparse

from ..errors import InputError, NoLayersError
from ..storage.cf_encoding import CfEncoding
from ..storage.fingerprints import Fingerprinter
from ..storage.labels import Labels, as_frame
from ..storage.locations import Location, Url, parse_location
from ..storage.object_storage import StorageOptions
from ..storage.stored_array import MemoryArray
from . import anndata, mudata
from .dense import DenseSource, to_ndarray
from .labeled_matrix import LabeledMatrix
from .options import MUDATA_OPTION_NAMES, Axis, OpenOptions
from .registry import open_node, open_path
from .source import Source
from .sparse import SparseSource

if TYPE_CHECKING:
    from .tables.sample_sheet import SampleSheet

_OBJECT_NAME = "X"  # The name of an in-memory input in messages.
_SAMPLE_DIMENSIONS = "sample", "samples", "obs", "cell", "cells"
_FRAME_OPTION_NAMES = "value_columns", "index_column"
_PATH_TYPES = str, os.PathLike, Url


def open_matrix(
    data: Any,
    *,
    layer: str | None = None,
    samples: str | None = None,
    genome: str | None = None,
    sample_sheet: Any = None,
    sample_key: str | None = None,
    sample_worksheet: str | None = None,
    value_columns: str | None = None,
    index_column: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    modality: str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    storage_options: StorageOptions | None = None,
    fitted_names: Callable[[], np.ndarray | None] | None = None,
) -> LabeledMatrix:
    """Open a matrix and its labels lazily.

    No values are read, except that a text table is parsed into `scratch`. A file at a URL is
    downloaded there too, unless it is a Zarr store. Estimators open their inputs themselves, so
    this function is needed only to inspect an input or to set the options below.

    Parameters
    ----------
    data : path-like, list of path-like, or array-like
        A path or URL, or a list of them to concatenate: genotype files along the variants, and
        all others along the samples. Or a NumPy, SciPy sparse, Dask, Zarr, HDF5, pandas, xarray,
        AnnData or MuData object.
    layer : str, default=None
        The layer to read, or "raw". For a .npz file, the name of the array; for the table of a
        single sample, the title of the column; for a workbook, the name of the worksheet. None
        selects X, or the format's default.
    samples : {"rows", "columns"} or str, default=None
        The axis that holds the samples, if the format does not define it. None means "rows" for
        arrays and AnnData. For a plain table, None infers the axis from `sample_sheet` or from
        gene annotation columns, and is an error without either. For a DataArray, this may be the
        name of a dimension; the other dimensions are then stacked as the features.
    genome : str, default=None
        The genome to read, if a Cell Ranger output has several.
    sample_sheet : path-like or DataFrame, default=None
        A table of sample annotations, which is joined on the sample names.
    sample_key : str, default=None
        The title of the column of `sample_sheet` that holds the sample names. None infers the
        column, and is an error if it is ambiguous.
    sample_worksheet : str, default=None
        The worksheet to read, if `sample_sheet` is a workbook that has several.
    value_columns : str, default=None
        A regular expression. The numeric columns of a table or DataFrame whose titles contain a
        match are the values, and all others are annotations. None infers the value columns.
    index_column : str, default=None
        The title of the column of a table that holds the row names. None infers it.
    separator : str, default=None
        The field separator of a text table: one character, or "tab". None infers it.
    decimal : {".", ","}, default=None
        The decimal mark of a table. The other one then separates thousands. None infers it.
    modality : str, default=None
        The modality to read from MuData. None is valid only if there is exactly one.
    scratch : path-like, default=None
        The directory for the parsed or downloaded copy of a format that cannot be read in place.
        None uses a temporary directory.
    storage_options : dict, default=None
        The endpoint and credentials for URLs. None takes them from the environment.
    fitted_names : callable, default=None
        For use by estimators. Returns the feature names of a fitted model, from which the sample
        axis of a plain table is inferred.

    Returns
    -------
    matrix : LabeledMatrix
        A lazy matrix of shape (n_samples, n_features), with its labels.

    Raises
    ------
    InputError
        If `data` does not exist, is corrupt or is not a numeric matrix, or if an option is invalid
        for it.

    Examples
    --------
    Open an array in memory:

    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> counts = np.random.default_rng(0).poisson(20, size=(100, 3))
    >>> dr.open(counts)
    X: 100 samples × 3 features, dense int64

    Open a table that has a column for each sample:

    >>> import tempfile
    >>> from pathlib import Path
    >>> import pandas as pd
    >>> genes = [f"gene{index}" for index in range(100)]
    >>> table = pd.DataFrame(counts, index=genes, columns=["s1", "s2", "s3"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     table.to_csv(Path(directory, "counts.csv"))
    ...     X = dr.open(Path(directory, "counts.csv"), samples="columns")
    >>> X.shape
    (3, 100)
    >>> X.sample_names.tolist()
    ['s1', 's2', 's3']
    """
    is_axis_assumed = samples is None and sample_sheet is None and _lacks_sample_axis(data)
    if is_instance(data, "xarray", "DataArray"):
        data = _stack_feature_dimensions(data, samples)
        samples = None
    if samples not in ("rows", "columns", None):
        raise InputError(f"--samples (samples=) must be 'rows' or 'columns', got {samples!r}.")
    scratch_directory = None if scratch is None else Path(scratch)
    sheet = None
    if sample_sheet is not None:
        sheet = _open_sample_sheet(
            sample_sheet, sample_key, sample_worksheet, decimal, scratch_directory, storage_options
        )
    for name, value in ("sample_key", sample_key), ("sample_worksheet", sample_worksheet):
        if sheet is None and value is not None:
            raise InputError(
                f"--{name.replace('_', '-')} ({name}=) '{value}' requires a sample sheet. "
                "Add --sample-sheet (sample_sheet=)."
            )
    options = OpenOptions(
        layer=layer or genome,
        samples=cast(Axis | None, samples),
        scratch=scratch_directory,
        count_known_samples=sheet.key_finder.count_matching_names if sheet else None,
        count_known_features=partial(_count_fitted_names, fitted_names) if fitted_names else None,
        value_columns=_compile_value_columns(value_columns),
        separator=separator,
        decimal=decimal,
        index_column=index_column,
        modality=modality,
    )
    paths = [data] if isinstance(data, _PATH_TYPES) else data
    if _is_path_list(paths):
        locations = [parse_location(path, storage_options=storage_options) for path in paths]
        matrix = _open_paths(locations, options)
    else:
        matrix = _open_object(data, options)
    if is_axis_assumed or samples is not None:
        matrix = replace(matrix, is_sample_axis_assumed=is_axis_assumed)
    return sheet.annotate(matrix) if sheet else matrix


def open_with_fitted_layer(
    data: Any, fitted_layer: str, layer: str | None = None, **options: Any
) -> LabeledMatrix:
    """Open `layer` of `data`. It defaults to `fitted_layer` if the format has layers."""
    if layer is None and not options.get("genome") and fitted_layer != "X":
        with suppress(NoLayersError):
            return open_matrix(data, layer=fitted_layer, **options)
    return open_matrix(data, layer=layer, **options)


def is_instance(data: object, module: str, class_name: str) -> bool:
    """Return whether `data` is an instance of `module.class_name`, without importing `module`."""
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], class_name))


def _open_sample_sheet(
    sheet: Any,
    key: str | None,
    worksheet: str | None,
    decimal: str | None,
    scratch: Path | None,
    storage_options: StorageOptions | None,
) -> SampleSheet:
    from .tables.sample_sheet import SampleSheet  # The table readers are slow to import.

    if is_instance(sheet, "pandas", "DataFrame"):
        return SampleSheet.from_frame(sheet, key, worksheet)
    if not isinstance(sheet, _PATH_TYPES):
        raise InputError(f"sample_sheet must be a path or a DataFrame, got {type(sheet).__name__}.")
    location = parse_location(sheet, storage_options=storage_options)
    return SampleSheet.read(location, scratch, key, worksheet, decimal)


def _is_path_list(data: object) -> bool:
    if not isinstance(data, list | tuple) or not data:
        return False
    return all(isinstance(item, _PATH_TYPES) for item in data)


def _compile_value_columns(pattern: str | None) -> re.Pattern[str] | None:
    try:
        return None if pattern is None else re.compile(pattern)
    except re.PatternError as error:
        raise InputError(
            f"--value-columns (value_columns=) '{pattern}' is not a regular expression: {error}."
        ) from None


def _lacks_sample_axis(data: Any) -> bool:
    """Return whether `data` has labels on both axes, but does not identify the sample axis."""
    if is_instance(data, "xarray", "DataArray"):
        return not any(map(_is_sample_dimension, data.dims))
    return is_instance(data, "pandas", "DataFrame")


def _count_fitted_names(
    get_fitted_names: Callable[[], np.ndarray | None], names: np.ndarray
) -> int:
    fitted_names = get_fitted_names()
    if fitted_names is None:
        return 0
    return len(set(fitted_names.tolist()).intersection(names.tolist()))


def _open_paths(paths: list[Location], options: OpenOptions) -> LabeledMatrix:
    """Open and concatenate `paths`, merging the distinct `details` of all of them."""
    if len(paths) == 1:
        return open_path(paths[0], options)
    from .concatenation import concatenate_inputs
    from .genotypes.companion_files import remove_companion_files

    texts_by_title: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def open_member(path: Location) -> LabeledMatrix:
        member = open_path(path, options)
        for title, text in member.details.items():
            texts_by_title[title][text] = None
        return member

    # The files are opened lazily, which bounds the memory for their labels.
    matrix = concatenate_inputs(map(open_member, remove_companion_files(paths)), options.scratch)
    details = {title: "; ".join(texts) for title, texts in texts_by_title.items()}
    return replace(matrix, details={**matrix.details, **details})


def _open_object(data: Any, options: OpenOptions) -> LabeledMatrix:
    if is_instance(data, "mudata", "MuData"):
        options.check_format_options(_OBJECT_NAME, MUDATA_OPTION_NAMES)
        return _open_mudata(data, options)
    if is_instance(data, "zarr", "Group") or is_instance(data, "h5py", "Group"):
        return _open_group(data, options)
    is_frame = is_instance(data, "pandas", "DataFrame")
    options.check_format_options(_OBJECT_NAME, _FRAME_OPTION_NAMES if is_frame else ())
    if is_instance(data, "anndata", "AnnData"):
        return _open_anndata(data, options)
    if is_instance(data, "xarray", "Dataset"):
        raise InputError(
            f"{_OBJECT_NAME} is an xarray Dataset. Pass one of its variables, or combine them with "
            "to_dataarray()."
        )
    options.check_no_layer(_OBJECT_NAME)
    if isinstance(data, LabeledMatrix):
        if options.is_transposed:
            raise InputError(
                f"{data.name} is already open. Pass samples='columns' when it is first opened."
            )
        return data
    if is_instance(data, "pandas", "DataFrame"):
        return _open_dataframe(data, options)
    if is_instance(data, "xarray", "DataArray"):
        return _open_data_array(data, options)
    source, fingerprinter = _open_array(data, options.is_transposed)
    return LabeledMatrix.from_source(source).with_fingerprinter(fingerprinter)


def _open_group(group: Any, options: OpenOptions) -> LabeledMatrix:
    """Open a Zarr or HDF5 group, such as an `h5py.File`, in the same way as a path."""
    options.check_format_options(_OBJECT_NAME, MUDATA_OPTION_NAMES)
    is_zarr_group = is_instance(group, "zarr", "Group")
    matrix = open_node(str(group.store_path) if is_zarr_group else _OBJECT_NAME, group, options)
    return matrix.with_fingerprinter(matrix.fingerprinter.with_context(options.is_transposed))


def _open_mudata(mdata: Any, options: OpenOptions) -> LabeledMatrix:
    modality = mudata.select_modality(_OBJECT_NAME, mdata.mod, options)
    matrix = _open_anndata(mdata.mod[modality], options)
    fingerprinter = matrix.fingerprinter
    if fingerprinter.locations:  # The shared annotations are in memory.
        fingerprinter = fingerprinter.with_context(_compute_frame_digest(mdata.obs))
    columns = Labels.from_table(mdata.obs).annotations
    return mudata.add_shared_annotations(
        matrix, modality, mdata.mod, columns, mdata.obsmap[modality]
    ).with_fingerprinter(fingerprinter)


def _open_array(matrix: Any, is_transposed: bool) -> tuple[Source, Fingerprinter]:
    """Return a source for `matrix`, and the fingerprinter of its storage, if it has any."""
    node = _find_stored_node(matrix)
    if node is None:
        return _create_source(matrix, is_transposed), Fingerprinter()
    source = anndata.open_stored_source(_OBJECT_NAME, node, is_transposed)
    return source, Fingerprinter.from_nodes(node).with_context(is_transposed)


def _is_dask_array(value: Any) -> bool:
    # The two modules have different classes if Dask's query planning is enabled.
    return any(is_instance(value, module, "Array") for module in ("dask.array", "dask.array.core"))


def _find_stored_node(matrix: Any) -> Any:
    """Return the Zarr or HDF5 array or group that backs `matrix`, or None."""
    if any(is_instance(matrix, "anndata.abc", name) for name in ("CSRDataset", "CSCDataset")):
        return matrix.group
    if _is_dask_array(matrix):
        from .backing_arrays import find_backing_array  # dask.array is slow to import.

        return _find_stored_node(find_backing_array(matrix))
    if any(is_instance(matrix, "zarr", name) for name in ("Array", "Group")):
        from ..storage.zarr_arrays import reopen_without_fsspec

        return reopen_without_fsspec(matrix)
    if any(is_instance(matrix, "h5py", name) for name in ("Dataset", "Group")):
        return matrix
    return None


def _create_source(matrix: Any, is_transposed: bool) -> Source:
    """Return a source for a SciPy sparse matrix, a Dask array or an array-like."""
    if issparse(matrix) and matrix.ndim == 2:
        return SparseSource.from_scipy(_OBJECT_NAME, matrix, is_transposed)
    if _is_dask_array(matrix):
        from .dask_arrays import DaskSource

        return DaskSource(_OBJECT_NAME, matrix, is_transposed)
    values = to_ndarray(matrix.toarray() if issparse(matrix) else matrix)
    if values.dtype == object and values.ndim:
        try:
            values = values.astype(np.float64)
        except ValueError as error:
            raise InputError(
                f"{_OBJECT_NAME} holds values that are not numbers: {error}."
            ) from None
    return DenseSource(MemoryArray(_OBJECT_NAME, values), is_transposed)


def _open_anndata(adata: Any, options: OpenOptions) -> LabeledMatrix:
    # Only the selected matrix is accessed, because a view copies each one on access.
    getters = {"X": lambda: (adata.X, adata.var)}
    if adata.raw is not None:
        getters["raw"] = lambda: (adata.raw.X, adata.raw.var)
    for key in filter(None, adata.layers):
        getters[key] = lambda: (adata.layers[layer], adata.var)
    layer, other_layers = options.select_layer("The AnnData", getters)
    values, var = getters[layer]()
    if values is None:
        raise InputError(f"The AnnData has no X. Set layer= to one of: {', '.join(other_layers)}.")
    frames = [as_frame(table) for table in (adata.obs, var)]
    obs_labels, var_labels = map(Labels.from_table, frames)
    source, fingerprinter = _open_array(values, options.is_transposed)
    if fingerprinter.locations:  # The labels are in memory, and may differ from the stored ones.
        fingerprinter = fingerprinter.with_context(*map(_compute_frame_digest, frames))
    matrix = LabeledMatrix.from_source(source, obs_labels, var_labels, other_layers, layer)
    return matrix.with_fingerprinter(fingerprinter)


def _compute_frame_digest(frame: Any) -> tuple[list[Hashable], bytes]:
    from pandas.util import hash_pandas_object

    try:
        row_hashes = hash_pandas_object(frame, categorize=False).to_numpy()
    except TypeError, ValueError:  # Unhashable cells, such as lists.
        row_hashes = hash_pandas_object(frame.astype(str), categorize=False).to_numpy()
    return list(frame.columns), hashlib.blake2b(row_hashes.tobytes()).digest()


def _open_dataframe(frame: Any, options: OpenOptions) -> LabeledMatrix:
    from .tables.column_titles import ANNOTATION_COLUMNS, format_titles, split_annotations

    frame, annotations = split_annotations(frame, options)
    row_labels = Labels.from_pandas(frame.index, annotations)
    # Default integer columns are names too, so that reordered columns are still matched.
    column_labels = Labels.from_pandas(frame.columns.map(str))
    source = _create_source(_get_numeric_values(frame), options.is_transposed)
    matrix = LabeledMatrix.from_source(source, row_labels, column_labels)
    if annotations:
        return replace(matrix, details={ANNOTATION_COLUMNS: format_titles(list(annotations))})
    return matrix


def _get_numeric_values(frame: Any) -> np.ndarray:
    for title, dtype in frame.dtypes.items():
        if dtype.kind not in "biufc":
            raise InputError(
                f"Column '{title}' has the non-numeric dtype {dtype}. Drop it or convert it."
            )
    if all(isinstance(dtype, np.dtype) for dtype in frame.dtypes):
        return frame.to_numpy()
    return frame.to_numpy(np.float64, na_value=np.nan)


def _open_data_array(array: Any, options: OpenOptions) -> LabeledMatrix:
    # Accessing `array.data` would load an unchunked, file-backed array completely.
    needs_chunking = array.chunks is None and not array.variable._in_memory
    values = (array.chunk("auto") if needs_chunking else array).data
    source, fingerprinter = _open_array(
        _decode_xarray_values(values, array.attrs), options.is_transposed
    )
    row_labels, column_labels = (_get_dimension_labels(array, name) for name in array.dims)
    return LabeledMatrix.from_source(source, row_labels, column_labels).with_fingerprinter(
        fingerprinter
    )


def _decode_xarray_values(values: Any, attributes: dict[Any, Any]) -> Any:
    """Decode `values` by the CF `attributes`. xarray removes those that it has applied itself."""
    encoding = CfEncoding.from_attributes(_OBJECT_NAME, attributes, values.dtype)
    if encoding.is_identity or _find_stored_node(values) is not None:
        return values
    # xarray arithmetic can keep `scale_factor` and `add_offset` on values that are already decoded.
    if encoding.is_packed and values.dtype.kind == "f":
        raise InputError(
            f"{_OBJECT_NAME} holds floats and has the attribute scale_factor or add_offset, so it "
            "may or may not be decoded. Apply xarray.decode_cf, or remove the attribute."
        )
    if _is_dask_array(values):
        return values.map_blocks(encoding.decode, meta=np.empty((0,) * values.ndim))
    return encoding.decode(values)


def _is_sample_dimension(dimension: Hashable) -> bool:
    return str(dimension).lower() in _SAMPLE_DIMENSIONS


def find_sample_dimension(array: Any, samples: Hashable | None) -> Hashable:
    """Return the dimension of the DataArray `array` that holds the samples.

    `samples` is a dimension, "rows", "columns" or None. None selects the first of two dimensions,
    unless only the second has a name such as "sample" or "cell".
    """
    if samples in array.dims:
        return samples
    if samples not in ("rows", "columns", None) or array.ndim != 2:
        cause = "a 2D array is expected" if samples is None else f"none is {samples!r}"
        raise InputError(
            f"{_OBJECT_NAME} has the dimensions {array.dims}, and {cause}. Set sample_dim to the "
            "dimension that holds the samples."
        )
    first, second = array.dims
    if samples is not None:
        return second if samples == "columns" else first
    return second if _is_sample_dimension(second) and not _is_sample_dimension(first) else first


def _stack_feature_dimensions(array: Any, samples: str | None) -> Any:
    """Return the DataArray `array` as samples × features."""
    sample_dim = find_sample_dimension(array, samples)
    feature_dims = [dimension for dimension in array.dims if dimension != sample_dim]
    if len(feature_dims) > 1:
        # Sorted by name, so that the result does not depend on the order of the dimensions.
        array = array.stack({"_".join(map(str, feature_dims)): sorted(feature_dims, key=str)})
    return array.transpose(sample_dim, ...)


def _get_dimension_labels(array: Any, dimension: Hashable) -> Labels:
    annotations = {
        name: coordinate.to_series()
        for name, coordinate in array.coords.items()
        if coordinate.dims == (dimension,) and name != dimension
    }
    return Labels.from_pandas(array.get_index(dimension), annotations)
