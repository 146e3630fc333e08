"""The registry of input formats, and the dispatch of a path or URL to its reader.

To add a format, write a module with a function that returns a labeled matrix, and add one entry
to `FILE_FORMATS`, `_DIRECTORY_READERS` or `_HDF5_READERS`. A package in a higher layer, which
`readers` must not import, calls `register_directory_reader` instead.

The modules that import Zarr are imported only for Zarr inputs, because that import is slow.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ..errors import InputError, check_exists
from ..storage.downloads import download_files
from ..storage.fingerprints import Fingerprinter
from ..storage.hdf5_arrays import has_hdf5_signature, open_hdf5
from ..storage.locations import Location, Url
from ..storage.stream_layout import is_stream
from ..storage.text_files import get_format_suffix
from ..storage.zarr_markers import ZARR_METADATA_FILES, ZarrFormat, detect_zarr_format, is_zarr
from . import anndata, loom, matrix_market, mudata, tenx
from .anndata_elements import is_array
from .file_formats import FileFormat, FileHead, PathReader, match_prefix
from .labeled_matrix import LabeledMatrix
from .matrix_market_labels import list_label_files
from .numpy_files import open_npy, open_npz
from .options import MUDATA_OPTION_NAMES, OpenOptions
from .parquet import find_gene_tables, open_parquet
from .tables import kallisto
from .unsupported_formats import check_supported_format, check_supported_hdf5

GroupReader = Callable[[str, Any, OpenOptions], LabeledMatrix]


def open_node(name: str, node: Any, options: OpenOptions) -> LabeledMatrix:
    """Open a Zarr or HDF5 array, or a group that holds a sparse matrix or a container format."""
    if isinstance(node, h5py.HLObject):
        return _dispatch_node(name, node, options)
    from ..storage.zarr_arrays import allow_rectilinear_chunks

    with allow_rectilinear_chunks():
        return _dispatch_node(name, node, options)


def _dispatch_node(name: str, node: Any, options: OpenOptions) -> LabeledMatrix:
    if not is_array(node) and mudata.is_mudata(node):
        return mudata.open_mudata_group(name, node, options)
    options.check_format_options(name)
    if is_array(node) or anndata.is_sparse_group(node):
        options.check_no_layer(name)
        source = anndata.open_stored_source(name, node, options.is_transposed)
        return LabeledMatrix.from_source(source).with_fingerprinter(Fingerprinter.from_nodes(node))
    if isinstance(node, h5py.Group):
        for is_match, reader in _HDF5_READERS:
            if is_match(node):
                return reader(name, node, options)
    else:
        from .genotypes.vcf_zarr import is_vcf_zarr, open_vcf_zarr

        if is_vcf_zarr(node):
            return open_vcf_zarr(name, node, options)
    return anndata.open_anndata_group(name, node, options)


def _open_hdf5_file(path: Path, options: OpenOptions) -> LabeledMatrix:
    with open_hdf5(path) as root:
        check_supported_hdf5(path, root)
        return open_node(str(path), root, options)


def _open_zip_file(path: Path, options: OpenOptions) -> LabeledMatrix:
    from ..storage.zarr_arrays import open_zipped_zarr

    return open_node(str(path), open_zipped_zarr(path), options)


def _open_zarr_store(
    location: Location, options: OpenOptions, zarr_format: ZarrFormat | None = None
) -> LabeledMatrix:
    from ..storage.zarr_arrays import open_zarr

    return open_node(str(location), open_zarr(location, zarr_format), options)


def is_zipped_zarr(head: FileHead) -> bool:
    """Return whether the file is a ZIP archive that contains a Zarr store."""
    return any(name.rpartition("/")[2] in ZARR_METADATA_FILES for name in head.zip_members)


def _is_npz(head: FileHead) -> bool:
    return bool(head.zip_members) and all(name.endswith(".npy") for name in head.zip_members)


# The formats that are imported for every input. `_iter_file_formats` adds the others.
FILE_FORMATS = (
    FileFormat(
        "an HDF5 file",
        _open_hdf5_file,
        lambda head: has_hdf5_signature(head.content),
        (".h5ad", ".h5mu", ".h5", ".hdf5", ".loom"),
        option_names=MUDATA_OPTION_NAMES,
    ),
    FileFormat(
        "a Parquet file",
        open_parquet,
        lambda head: head.content.startswith(b"PAR1") and not head.is_text,
        (".parquet", ".pq"),
        option_names=("value_columns", "index_column"),
        find_companions=find_gene_tables,
    ),
    FileFormat("a NumPy .npy file", open_npy, match_prefix(b"\x93NUMPY"), (".npy",)),
    FileFormat("a NumPy .npz file", open_npz, _is_npz, (".npz",)),
    FileFormat(
        "a zipped Zarr store",
        _open_zip_file,
        is_zipped_zarr,
        (".zip",),
        option_names=MUDATA_OPTION_NAMES,
    ),
)
_MATRIX_MARKET = FileFormat(
    "a MatrixMarket file",
    matrix_market.open_mtx,
    lambda head: head.content.lower().startswith(b"%%matrixmarket"),
    (".mtx",),
    supports_gzip=True,
    prefix_endings=("matrix.mtx.gz", "matrix.mtx", "_matrix.mtx.gz", "_matrix.mtx"),
    find_companions=list_label_files,
)
# In both tables, the first predicate that returns true selects the reader.
_DIRECTORY_READERS: list[tuple[Callable[[Path], bool], PathReader]] = [
    (is_zarr, _open_zarr_store),
    (matrix_market.is_mtx_directory, matrix_market.open_mtx_directory),
]
_HDF5_READERS: list[tuple[Callable[[Any], bool], GroupReader]] = [
    (loom.is_loom, loom.open_loom),
    (tenx.is_tenx, tenx.open_tenx),
    (kallisto.is_kallisto, kallisto.open_kallisto),
]


def _iter_file_formats() -> Iterator[FileFormat]:
    """Yield the formats that have a signature. The first match selects the format.

    The genotype and table readers are slow to import, so each group is imported only when the
    iteration reaches it.
    """
    yield from FILE_FORMATS
    from .genotypes.formats import GENOTYPE_FORMATS

    yield from GENOTYPE_FORMATS
    yield _MATRIX_MARKET
    from .tables.formats import TABLE_FORMATS

    yield from TABLE_FORMATS


def _get_text_format() -> FileFormat:
    """Return the format of text files that match no signature."""
    from .tables.formats import DELIMITED_TEXT

    return DELIMITED_TEXT


def register_directory_reader(is_match: Callable[[Path], bool], reader: PathReader) -> None:
    """Open with `reader` each directory for which `is_match` is true, ahead of other readers."""
    _DIRECTORY_READERS.insert(0, (is_match, reader))


def open_path(location: Location, options: OpenOptions) -> LabeledMatrix:
    """Open a file, directory or URL, with a fingerprint of its storage and of `options`."""
    if isinstance(location, Url):
        data = _open_url(location, options)
    else:
        data = _open_local_path(location, options)
    fingerprinter = data.fingerprinter
    if options.value_columns is not None:
        fingerprinter = fingerprinter.with_context(options.value_columns.pattern)
    for name, value in options.get_format_options().items():
        if name != "value_columns":
            fingerprinter = fingerprinter.with_context(name, value)
    # The fingerprint includes the first sample names, because `options` does not record a sample
    # axis that was inferred from a model.
    names = data.samples.identifiers
    first_names = names[:2].tolist() if isinstance(names, np.ndarray) else None
    layer = options.layer or data.layer
    return data.with_fingerprinter(
        fingerprinter.with_context(layer, options.is_transposed, data.shape, first_names)
    )


def _open_local_path(path: Path, options: OpenOptions) -> LabeledMatrix:
    path = _find_main_file(path)
    data = _dispatch_path(path, options)
    fingerprinter = (
        data.fingerprinter if data.fingerprinter.locations else Fingerprinter.from_locations(path)
    )
    # Other formats were partly read when opened.
    if path.is_file() or not (is_zarr(path) or is_stream(path)):
        fingerprinter = fingerprinter.with_current_fingerprint()
    return replace(data, paths=(path.resolve(),)).with_fingerprinter(fingerprinter)


def _open_url(url: Url, options: OpenOptions) -> LabeledMatrix:
    """Open a Zarr store in place, or download any other format and open the copy."""
    if zarr_format := detect_zarr_format(url):
        options.check_format_options(url, MUDATA_OPTION_NAMES)
        return replace(_open_zarr_store(url, options, zarr_format), paths=(url,))
    url = _find_main_file(url)
    is_file = url.is_file()
    main_files = [url] if is_file else matrix_market.find_matrix_files(url)
    if not main_files:
        cause = "does not exist"
        if url.exists():
            cause = "is not a Zarr store or a Cell Ranger directory"
        raise InputError(f"{url} {cause}. Check the URL. A stream must be on a file system.")
    files = [file for main_file in main_files for file in _list_download_files(main_file)]
    check_prefix = partial(_check_partial_download, files[0])
    directory, fingerprinter = download_files(files, options.scratch, check_prefix)
    local_path = directory / url.name if is_file else directory
    restore_urls = partial(_restore_urls, files[0], directory)
    try:
        data = _dispatch_path(local_path, options)
    except InputError as error:
        raise type(error)(restore_urls(str(error))) from None
    return replace(
        data,
        source=data.source.with_name(restore_urls(data.name)),
        paths=(url, local_path),
        notes=tuple(map(restore_urls, data.notes)),
        fingerprinter=fingerprinter,
    )


def _restore_urls(url: Url, directory: Path, text: str) -> str:
    """Replace in `text` the paths in the download `directory` of `url` with their URLs."""
    text = text.replace(str(directory / url.name), str(url))
    return text.replace(str(directory), str(url.parent))


def _check_partial_download(url: Url, local_path: Path) -> None:
    """Raise `InputError` if the start of `url`, which is at `local_path`, is unsupported."""
    try:
        head = FileHead.read(local_path)
        if not head.is_zip:  # The list of members is at the end of an archive.
            _select_format(head)
    except InputError as error:
        raise type(error)(_restore_urls(url, local_path.parent, str(error))) from None


def _list_download_files(url: Url) -> list[Url]:
    """Return `url` and the other files of its fileset."""
    file_format = _find_format_by_suffix(url)
    if file_format is None or file_format.find_companions is None:
        return [url]
    return [url, *filter(None, file_format.find_companions(url))]


def _find_format_by_suffix(path: Location) -> FileFormat | None:
    suffix = get_format_suffix(path)
    return next((entry for entry in _iter_file_formats() if suffix in entry.suffixes), None)


def _find_main_file[PathT: (Path, Url)](path: PathT) -> PathT:
    """Resolve any file of a fileset, its prefix or a tool's directory to the file of values."""
    if path.is_file():
        if _find_format_by_suffix(path):  # Searching the companions would import every reader.
            return path
        candidates = [
            path.with_suffix(entry.suffixes[0])
            for entry in _iter_file_formats()
            if path.suffix.lower() in entry.companion_suffixes
        ]
    elif is_zarr(path) or is_stream(path):
        candidates = []
    else:
        formats = *_iter_file_formats(), _get_text_format()
        endings = [ending for entry in formats for ending in entry.prefix_endings]
        candidates = [path / member for entry in formats for member in entry.directory_members]
        candidates += [path.parent / (path.name + ending) for ending in endings]
    return next((file for file in candidates if file.is_file()), path)


def _recognize_format(head: FileHead) -> FileFormat:
    """Return the format of a file, or raise `InputError` if it is unsupported or unknown."""
    for file_format in _iter_file_formats():
        if file_format.signature(head):
            return file_format
    check_supported_format(head)
    suffix_format = _find_format_by_suffix(head.path)
    # No signature matched. Multi-line text is read as a table, unless the suffix belongs to a text
    # format or a fileset. Otherwise the reader for the suffix is used, and reports what is invalid.
    if suffix_format and (
        len(head.lines) < 2 or suffix_format.supports_gzip or suffix_format.companion_suffixes
    ):
        return suffix_format
    text_format = _get_text_format()
    if text_format.signature(head):
        return text_format
    if head.zip_members:
        raise InputError(f"{head.path} is an archive with no Zarr store in it. Unpack it.")
    raise InputError(
        f"{head.path} is not in a supported format: it is binary, and starts with the bytes "
        f"{head.content[:8].hex(' ')}. Convert it to AnnData, Zarr, PLINK or a delimited table."
    )


def _select_format(head: FileHead) -> FileFormat:
    """Return the format of a file, or raise `InputError` if no reader accepts the file."""
    file_format = _recognize_format(head)
    if head.is_gzipped and not file_format.supports_gzip:
        raise InputError(
            f"{head.path} is gzipped. Decompress it to read {file_format.description}."
        )
    return file_format


def _dispatch_path(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Open the local `path` with the reader of its format."""
    check_exists(path)
    if path.is_dir():
        options.check_format_options(path, MUDATA_OPTION_NAMES if is_zarr(path) else ())
        return _open_directory(path, options)
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Write the data to a regular file first.")
    file_format = _select_format(FileHead.read(path))
    options.check_format_options(path, file_format.option_names)
    return file_format.reader(path, options)


def _open_directory(path: Path, options: OpenOptions) -> LabeledMatrix:
    for is_match, reader in _DIRECTORY_READERS:
        if is_match(path):
            return reader(path, options)
    raise InputError(
        f"{path} is not in a supported format: it is a directory, but not a Zarr store, a stream "
        "or a Cell Ranger output. To concatenate the files in it, pass them all, as in DIRECTORY/*."
    )
