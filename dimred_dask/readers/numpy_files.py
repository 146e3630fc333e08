"""The readers for .npy files, and for .npz files from NumPy or SciPy. Nothing is unpickled."""

import math
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from ..blocks.entries import CooEntries
from ..errors import InputError
from ..parser_threads import parse_in_threads
from ..storage.declared_sizes import check_sparse_size
from ..storage.raw_arrays import AppendableArray, RawArray
from ..storage.stored_array import translate_read_errors
from ..storage.temporary_arrays import ScratchDirectory
from .deferred_source import DeferredSource, build_csr_source
from .dense import DenseSource
from .labeled_matrix import LabeledMatrix
from .options import OpenOptions
from .source import Source, check_numeric_dtype
from .sparse import SparseArrays, SparseSource

_COO_BATCH_LENGTH = 1 << 20
_COPY_BYTES = 1 << 20
_MAX_METADATA_BYTES = 4096
_SPARSE_KEYS = {"format", "shape", "data"}  # Every file from SciPy's `save_npz` has these.


class _NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype


def open_npy(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Open a .npy file, which is read in place."""
    options.check_no_layer(path)
    return LabeledMatrix.from_source(_open_dense_source(str(path), path, options.is_transposed))


def open_npz(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Open a sparse matrix or a 2-D array in a .npz file. It is extracted when first needed."""
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        headers = {key: _read_member_header(archive, key) for key in keys}
        is_sparse = _SPARSE_KEYS.issubset(keys)
        if is_sparse:
            sparse_format = _read_metadata(archive, "format").astype(str).item()
            shape = _read_metadata(archive, "shape")
    if is_sparse:
        return _open_sparse_npz(path, sparse_format, shape, headers["data"], options)
    return _open_dense_npz(path, headers, options)


def _open_sparse_npz(
    path: Path,
    sparse_format: str,
    stored_shape: np.ndarray,
    data_header: _NpyHeader,
    options: OpenOptions,
) -> LabeledMatrix:
    options.check_no_layer(path)
    if sparse_format not in ("csr", "csc", "coo") or len(stored_shape) != 2:
        raise InputError(f"{path} holds a {sparse_format} array. Save it as a CSR matrix.")
    shape = int(stored_shape[0]), int(stored_shape[1])
    nnz, *_ = data_header.shape
    check_sparse_size(str(path), shape, nnz)
    build = partial(_extract_sparse_source, path, sparse_format, shape, options)
    sample_major_format = "csc" if options.is_transposed else "csr"
    supports_sample_major = sparse_format in ("coo", sample_major_format)
    source = DeferredSource(
        str(path),
        shape,
        data_header.dtype,
        nnz,
        build,
        options.is_transposed,
        supports_sample_major,
    )
    return LabeledMatrix.from_source(source)


def _open_dense_npz(
    path: Path, headers: dict[str, _NpyHeader], options: OpenOptions
) -> LabeledMatrix:
    matrix_keys = [key for key, header in headers.items() if len(header.shape) == 2]
    if not matrix_keys:
        raise InputError(f"{path} holds no 2D array. Its arrays: {', '.join(headers) or 'none'}.")
    layer, other_layers = options.select_layer(path, matrix_keys, default=None, kind="array")

    def extract_source() -> Source:
        directory = ScratchDirectory(options.scratch)
        npy_path = _extract_member(path, layer, directory)
        return _open_dense_source(str(path), npy_path, options.is_transposed, directory)

    row_count, column_count = headers[layer].shape
    shape = row_count, column_count
    dtype = headers[layer].dtype
    source = DeferredSource(str(path), shape, dtype, None, extract_source, options.is_transposed)
    return LabeledMatrix.from_source(source, other_layers=other_layers, layer=layer)


def _read_header(file: IO[bytes]) -> _NpyHeader:
    if npy_format.read_magic(file) == (1, 0):
        return _NpyHeader(*npy_format.read_array_header_1_0(file))
    return _NpyHeader(*npy_format.read_array_header_2_0(file))


def _read_member_header(archive: zipfile.ZipFile, key: str) -> _NpyHeader:
    with archive.open(f"{key}.npy") as member:
        header = _read_header(member)
    declared_bytes = math.prod(header.shape) * header.dtype.itemsize
    if not header.dtype.hasobject and declared_bytes > archive.getinfo(f"{key}.npy").file_size:
        raise ValueError(f"'{key}' is too short for its shape, {header.shape}")
    return header


def _read_metadata(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    if archive.getinfo(f"{key}.npy").file_size > _MAX_METADATA_BYTES:
        raise ValueError(f"its '{key}' is larger than {_MAX_METADATA_BYTES} bytes")
    with archive.open(f"{key}.npy") as member:
        return npy_format.read_array(member)


def _open_raw_array(
    name: str, path: Path, directory: ScratchDirectory | None
) -> tuple[RawArray, bool]:
    """Return the .npy file as a C-ordered array, and whether that is the transpose."""
    with translate_read_errors(name), path.open("rb") as file:
        shape, is_fortran_order, dtype = _read_header(file)
        offset = file.tell()
        check_numeric_dtype(name, dtype)
        if path.stat().st_size < offset + dtype.itemsize * math.prod(shape):
            raise ValueError(f"it is too short for its shape, {shape}")
    raw_shape = shape[::-1] if is_fortran_order else shape
    return RawArray(name, path, raw_shape, dtype, offset, directory), is_fortran_order


def _open_dense_source(
    name: str, path: Path, is_transposed: bool, directory: ScratchDirectory | None = None
) -> Source:
    array, is_fortran_order = _open_raw_array(name, path, directory)
    return DenseSource(array, is_transposed != is_fortran_order)


def _extract_member(path: Path, key: str, directory: ScratchDirectory) -> Path:
    """Copy the array `key` of the archive `path` into `directory`, and return the new path."""
    # `AppendableArray` attributes a failed write to the scratch directory rather than the input.
    copy = AppendableArray(str(path), directory, np.uint8)
    with (
        translate_read_errors(path),
        zipfile.ZipFile(path) as archive,
        archive.open(f"{key}.npy") as member,
    ):
        for content in iter(partial(member.read, _COPY_BYTES), b""):
            copy.append(np.frombuffer(content, np.uint8))
    return copy.path


def _extract_sparse_source(
    path: Path, sparse_format: str, shape: tuple[int, int], options: OpenOptions
) -> Source:
    name = str(path)
    directory = ScratchDirectory(options.scratch)
    keys = ("row", "col", "data") if sparse_format == "coo" else SparseArrays._fields
    # A deflate stream cannot be split, so each member takes one thread.
    npy_paths = parse_in_threads(partial(_extract_member, path, directory=directory), keys)
    arrays = [_open_raw_array(name, npy_path, directory)[0] for npy_path in npy_paths]
    if sparse_format != "coo":
        by_columns = sparse_format == "csc"
        return SparseSource(name, shape, SparseArrays(*arrays), by_columns, options.is_transposed)
    data = arrays[2]

    def read_entries() -> Iterator[CooEntries]:
        for start in range(0, data.shape[0], _COO_BATCH_LENGTH):
            rows, columns, values = (array[start : start + _COO_BATCH_LENGTH] for array in arrays)
            for indices, length in zip((rows, columns), shape, strict=True):
                if len(indices) != len(values) or indices.min() < 0 or indices.max() >= length:
                    raise InputError(f"{name} has an entry outside its shape, {shape}.")
            yield (columns, rows, values) if options.is_transposed else (rows, columns, values)

    sample_major_shape = shape[::-1] if options.is_transposed else shape
    return build_csr_source(name, sample_major_shape, data.dtype, options.scratch, read_entries)
