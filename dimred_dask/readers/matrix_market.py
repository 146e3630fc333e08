"""The reader for Matrix Market coordinate files, alone or with files of names.

SciPy's parser ends a number at the first unexpected character and ignores the rest of the line: it
reads 1e+05 in an integer file as 1, and 2,7 as 2. The entries are therefore parsed with
`scan_lines`, and any line that it rejects is parsed with the strict `np.loadtxt`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ..blocks.entries import CooEntries
from ..errors import InputError
from ..parser_threads import parse_in_threads
from ..storage.declared_sizes import check_sparse_size
from ..storage.fingerprints import Fingerprinter
from ..storage.labels import Labels
from ..storage.locations import Url
from ..storage.text_files import MAX_LINE_LENGTH, get_format_suffix, open_text_file, read_lines
from .deferred_source import DeferredSource, build_csr_source
from .file_formats import FileHead
from .labeled_matrix import LabeledMatrix
from .matrix_market_labels import LabelFiles, find_label_files, read_barcodes, read_features
from .options import OpenOptions
from .splicing_layers import SPLICING_LAYERS, find_splicing_genes, read_layer_entries

_BATCH_BYTES = 1 << 21  # The amount of text that is parsed at once.
# STARsolo and kb-python write the called cells and all barcodes to separate subdirectories.
_FILTERED_NAMES = "filtered", "counts_filtered"
# Optional matrices that STARsolo and alevin-fry write beside the main one.
_AUXILIARY_PREFIXES = "UniqueAndMult-", "bootstraps_", "geqc_counts", "probe_quants_mat"
# STARsolo and kb-python write a matrix for each splicing status, and for sums of them.
_LAYER_NAMES = (*SPLICING_LAYERS, "mature", "nascent", "cell", "nucleus")
_LAYER_FILE_NAME = re.compile(rf"(?:cells_x_genes\.)?({'|'.join(_LAYER_NAMES)})\.mtx(?:\.gz)?")
_NO_GROUP_MARK = -1  # The numbers have no thousands separator.
_MIN_ENTRY_BYTES = len("1 1\n")
_MAX_DEFLATE_RATIO = 1032  # From zlib's technical details.
_SUPPORTED_BANNERS = [
    [b"%%matrixmarket", b"matrix", b"coordinate", field, b"general"]
    for field in (b"integer", b"real", b"pattern")
]
# Three numbers. R writes large ones in scientific notation, such as 1e+05.
_SIZE_LINE = re.compile(rb"(\s*\d+(\.\d+)?([eE]\+?\d\d?)?(\s|$)){3}\s*")


class _Header(NamedTuple):
    field: str  # "integer", "real" or "pattern".
    shape: tuple[int, int]
    nnz: int


def find_matrix_files[PathT: (Path, Url)](directory: PathT) -> list[PathT]:
    """Return the .mtx files in `directory`, except hidden ones such as macOS metadata files."""
    try:
        entries = list(directory.iterdir())
    except OSError:
        return []
    files = (
        entry
        for entry in entries
        if get_format_suffix(entry) == ".mtx" and not entry.name.startswith(".") and entry.is_file()
    )
    return sorted(files, key=str)


def _list_genomes(directory: Path) -> list[str]:
    """Return the subdirectories that hold a matrix. Cell Ranger 2 writes one per genome."""
    return [child.name for child in sorted(directory.glob("[!.]*/")) if find_matrix_files(child)]


def is_mtx_directory(directory: Path) -> bool:
    """Return whether `directory` or one of its subdirectories holds a .mtx file."""
    return bool(find_matrix_files(directory) or _list_genomes(directory))


def open_mtx_directory(directory: Path, options: OpenOptions) -> LabeledMatrix:
    """Open the main or selected matrix in `directory`, or in the subdirectory of a genome."""
    files = find_matrix_files(directory)
    if not files:
        genomes = _list_genomes(directory)
        defaults = [name for name in genomes if name in _FILTERED_NAMES or len(genomes) == 1]
        if defaults and options.layer in (None, *_LAYER_NAMES):
            return open_mtx_directory(directory / defaults[0], options)
        genome, _ = options.select_layer(directory, genomes, default=None, kind="genome")
        return open_mtx_directory(directory / genome, replace(options, layer=None))
    files = [file for file in files if not file.name.startswith(_AUXILIARY_PREFIXES)] or files
    layer_files = {
        match[1]: file for file in files if (match := _LAYER_FILE_NAME.fullmatch(file.name))
    }
    if len(layer_files) > 1:
        layer, other_layers = options.select_layer(directory, layer_files, default=None)
        data = open_mtx(layer_files[layer], replace(options, layer=None))
        return replace(data, layer=layer, other_layers=other_layers)
    if len({file.name.lower().removesuffix(".gz") for file in files}) > 1:
        raise InputError(
            f"{directory} holds several matrices: {', '.join(file.name for file in files[:4])}. "
            "Pass the path of one file, or of several to concatenate them."
        )
    return open_mtx(files[0], options)


def open_mtx(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Open a .mtx file and its label files. The entries are parsed when they are first needed."""
    header = _read_header(path)
    files = find_label_files(path)
    samples, features, is_transposed = _read_labels(path, header.shape, files, options)
    dtype = np.dtype(np.float64 if header.field == "real" else np.int32)
    read_entries = partial(_read_entries, path, is_transposed, dtype)
    layer = "X"
    other_layers: tuple[str, ...] = ()
    genes = find_splicing_genes(features)
    if genes is None:
        options.check_no_layer(path)
    else:
        features = genes
        layer, other_layers = options.select_layer(path, SPLICING_LAYERS)
        read_entries = partial(read_layer_entries, read_entries, layer, genes.size)
    shape = samples.size, features.size
    build = partial(build_csr_source, str(path), shape, dtype, options.scratch, read_entries)
    source = DeferredSource(str(path), shape, dtype, header.nnz, build)
    fingerprinter = Fingerprinter.from_locations(
        path, *filter(None, (files.barcodes, files.features, files.symbols))
    )
    return LabeledMatrix(
        source, samples, features, other_layers, layer, fingerprinter=fingerprinter
    )


def _read_labels(
    path: Path, shape: tuple[int, int], files: LabelFiles[Path], options: OpenOptions
) -> tuple[Labels, Labels, bool]:
    """Return the samples and the features of the matrix `path`, and whether it is transposed."""
    if files.barcodes is None and files.features is None:
        is_transposed = options.infer_is_transposed(path, shape, None, None)
        samples, features = map(Labels, shape[::-1] if is_transposed else shape)
        return samples, features, is_transposed
    if files.barcodes is None or files.features is None:
        missing_name = files.expected_names[0 if files.barcodes is None else 1]
        raise InputError(
            f"{path} requires {missing_name} or {missing_name}.gz in the same directory, but it "
            "is missing."
        )
    samples = read_barcodes(files.barcodes)
    features = read_features(files.features, files.symbols)
    if sorted(shape) != sorted((samples.size, features.size)):
        raise InputError(
            f"{path} is {shape[0]:,} × {shape[1]:,}, but {files.features.name} has "
            f"{features.size:,} lines and {files.barcodes.name} has {samples.size:,}. One of the "
            "three files is truncated, has a header, or belongs to another dataset."
        )
    is_square = samples.size == features.size
    return samples, features, not files.rows_are_cells if is_square else shape[0] == features.size


def _read_header(path: Path) -> _Header:
    """Read the header, and check that the sizes it declares are plausible for the file."""
    with open_text_file(path, "rb") as file:
        header = _parse_header(path, read_lines(path, file))
    max_bytes = path.stat().st_size * (_MAX_DEFLATE_RATIO if FileHead.read(path).is_gzipped else 1)
    if header.nnz * _MIN_ENTRY_BYTES > max_bytes:
        raise InputError(
            f"{path} is too small for the {header.nnz:,} entries that its header declares. It "
            "is truncated or was modified."
        )
    check_sparse_size(str(path), header.shape, header.nnz)
    return header


def _parse_header(path: Path, lines: Iterator[bytes]) -> _Header:
    banner = next(lines, b"")
    words = banner.lower().split()
    if words not in _SUPPORTED_BANNERS:
        raise InputError(
            f"{path} starts with '{banner[:70].decode(errors='replace').strip()}'. Expected a "
            "MatrixMarket coordinate matrix that is general, and integer, real or pattern."
        )
    size_line = next(dropwhile(lambda line: line.startswith(b"%") or not line.strip(), lines), b"")
    if not _SIZE_LINE.fullmatch(size_line):
        raise InputError(
            f"{path} has the size line '{size_line[:70].decode(errors='replace').strip()}'. "
            "Expected three integers: the numbers of rows, columns and entries."
        )
    row_count, column_count, nnz = (int(float(word)) for word in size_line.split())
    return _Header(words[3].decode(), (row_count, column_count), nnz)


class _EntryError(ValueError):
    """An invalid entry. The arguments are its index in its batch, its line, and the cause."""


def _read_entries(path: Path, is_transposed: bool, dtype: np.dtype) -> Iterator[CooEntries]:
    """Yield the sample indices, feature indices and values of each batch of lines."""
    with open_text_file(path, "rb") as file:
        header = _parse_header(path, read_lines(path, file))
        parse = partial(_parse_entries, header, dtype)
        entry_count = 0
        try:
            for rows, columns, values in parse_in_threads(parse, _read_batches(file)):
                entry_count += len(values)
                yield (columns, rows, values) if is_transposed else (rows, columns, values)
        except _EntryError as error:
            index, line, cause = error.args
            raise InputError(
                f"{path}, entry {entry_count + index + 1:,} ('{line[:60]}'): {cause}."
            ) from None
    if entry_count != header.nnz:
        raise InputError(
            f"{path} has {entry_count:,} entries, but its header declares {header.nnz:,}. It is "
            "truncated or was modified."
        )


def _read_batches(file: IO[bytes]) -> Iterator[bytes]:
    """Yield batches of whole lines. A last line above `MAX_LINE_LENGTH` is truncated."""
    while text := file.read(_BATCH_BYTES) + file.readline(MAX_LINE_LENGTH + 1):
        yield text


def _parse_entries(header: _Header, dtype: np.dtype, text: bytes) -> CooEntries:
    """Return the zero-based row and column indices and the values of the lines in `text`."""
    column_count = 2 if header.field == "pattern" else 3
    text = text if text.endswith(b"\n") else text + b"\n"
    table, is_parsed, line_bounds = _scan_batch(text, column_count)
    line_indices = np.arange(len(table))

    def get_line(line_index: int) -> str:
        line = text[line_bounds[line_index] : line_bounds[line_index + 1] - 1]
        return line.decode(errors="replace").replace("\r", "")

    def check_entries(is_valid: np.ndarray, cause: str) -> None:
        if not is_valid.all():
            index = int(is_valid.argmin())
            raise _EntryError(index, get_line(line_indices[index]), cause)

    cause = f"its line is longer than the limit of {MAX_LINE_LENGTH:,} characters"
    check_entries(np.diff(line_bounds) <= MAX_LINE_LENGTH, cause)
    if not is_parsed.all():
        unparsed = np.flatnonzero(~is_parsed).tolist()
        rejected = [index for index in unparsed if get_line(index).strip()]
        is_parsed[rejected] = True
        line_indices = np.flatnonzero(is_parsed)
        lines = list(map(get_line, rejected))
        numbers = _parse_numbers(lines, column_count) if lines else np.empty((0, column_count))
        if numbers is None:
            cause = (
                f"expected {column_count} numbers, as the header declares the field {header.field}"
            )
            check_entries(
                line_indices != rejected[_find_malformed_line(lines, column_count)], cause
            )
        table[rejected] = numbers
        table = table[line_indices]

    indices = []
    for numbers, length in zip(table.T, header.shape, strict=False):
        cause = f"an index is out of bounds for the shape {header.shape}, or is not an integer"
        check_entries((numbers >= 1) & (numbers <= length) & (numbers == np.rint(numbers)), cause)
        indices.append(numbers.astype(np.int32) - 1)
    values = np.ones(len(table)) if header.field == "pattern" else table[:, 2]
    if header.field == "integer":
        remedy = "Change 'integer' to 'real' in the first line"
        check_entries(values == np.rint(values), f"the value is not an integer. {remedy}")
        check_entries(np.abs(values) <= np.iinfo(dtype).max, f"the value is above 2³¹. {remedy}")
    return indices[0], indices[1], values.astype(dtype)


def _scan_batch(text: bytes, column_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a row of numbers for each line, a mask of the valid rows, and the lines' bounds."""
    from ..kernels.delimited import scan_lines

    if b"\r" in text:  # A one-byte search is much faster than a `replace` that finds nothing.
        text = text.replace(b"\r\n", b" \n")
    characters = np.frombuffer(text.replace(b"\t", b" "), np.uint8)
    line_bounds = np.append(0, np.flatnonzero(characters == ord("\n")) + 1)
    table = np.empty((len(line_bounds) - 1, column_count))
    is_parsed = np.zeros(len(table), bool)
    scan_lines(
        characters,
        line_bounds[:-1],
        ord(" "),
        ord("."),
        _NO_GROUP_MARK,
        MAX_LINE_LENGTH,
        np.arange(column_count),
        np.full(column_count, -1),
        table,
        np.empty((0, 2, len(table)), np.int64),
        is_parsed,
    )
    return table, is_parsed, line_bounds


def _parse_numbers(lines: list[str], column_count: int) -> np.ndarray | None:
    """Parse `lines` into a table, or return None unless each has `column_count` numbers."""
    try:
        table = np.loadtxt(lines, comments=None, ndmin=2)
    except ValueError:
        return None
    return table if table.shape[1] == column_count else None


def _find_malformed_line(lines: list[str], column_count: int) -> int:
    """Return the index of the first line that `_parse_numbers` rejects, by bisection."""
    start = 0
    stop = len(lines)
    while stop - start > 1:
        middle = (start + stop) // 2
        if _parse_numbers(lines[start:middle], column_count) is None:
            stop = middle
        else:
            start = middle
    return start
