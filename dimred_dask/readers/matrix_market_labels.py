"""The files of cell and feature names that accompany a MatrixMarket file.

Cell Ranger and STARsolo write genes × cells. kb-python and alevin-fry write cells × genes.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..storage.compressed_text import CompressedText
from ..storage.labels import STRING_DTYPE, Labels
from ..storage.locations import Url
from ..storage.text_files import open_text_file
from .name_lists import read_nonblank_lines
from .tenx import create_gene_labels

_CELL_RANGER_SUFFIXES = ".tsv.gz", ".tsv", ".txt.gz", ".txt", ".bed"
_TEXT_SUFFIXES = ".txt", ".txt.gz"
_FEATURE_KINDS = "features", "genes", "peaks"
# The matrices that STARsolo writes beside one barcodes.tsv and one features.tsv.
_STARSOLO_STEM = re.compile(r"UniqueAndMult-\w+|spliced|unspliced|ambiguous|umiDedup-\w+")


class LabelFiles[PathT: (Path, Url)](NamedTuple):
    """The files with the row and column names of a matrix. An absent file is None."""

    barcodes: PathT | None
    features: PathT | None
    symbols: PathT | None = None  # kb-python lists the identifiers and the symbols separately.
    rows_are_cells: bool = False  # This decides the orientation of a square matrix.
    expected_names: tuple[str, str] = ("barcodes.tsv", "features.tsv")


def find_label_files[PathT: (Path, Url)](path: PathT) -> LabelFiles[PathT]:
    """Return the files of the first naming convention under which the matrix `path` has any."""
    for files in _iter_conventions(path):
        if files.barcodes or files.features:
            return files
    return LabelFiles(None, None)


def list_label_files[PathT: (Path, Url)](path: PathT) -> list[PathT]:
    """Return the existing files with the row and column names of the matrix at `path`."""
    files = find_label_files(path)
    return [file for file in (files.barcodes, files.features, files.symbols) if file]


def _iter_conventions[PathT: (Path, Url)](path: PathT) -> Iterator[LabelFiles[PathT]]:
    stem = re.sub(r"\.mtx(\.gz)?$", "", path.name, flags=re.IGNORECASE)

    def find_file(stems: Iterable[str], suffixes: Iterable[str] = _TEXT_SUFFIXES) -> PathT | None:
        candidates = (path.with_name(name + suffix) for name in stems for suffix in suffixes)
        return next((candidate for candidate in candidates if candidate.is_file()), None)

    def find_cell_ranger_files(prefix: str, ending: str = "") -> LabelFiles[PathT]:
        barcodes, features = (
            find_file((prefix + kind + ending for kind in kinds), _CELL_RANGER_SUFFIXES)
            for kinds in (["barcodes"], _FEATURE_KINDS)
        )
        return LabelFiles(barcodes, features)

    # For example, GSM1_barcodes.tsv.gz for GSM1_matrix.mtx.gz.
    yield find_cell_ranger_files(*stem.rsplit("matrix", 1) if "matrix" in stem else [f"{stem}_"])
    # kb-python names a variant of the matrix cells_x_genes.mature.mtx, for example.
    for prefix in dict.fromkeys((stem, stem.rsplit(".", 1)[0])):
        genes = find_file(f"{prefix}.{kind}" for kind in _FEATURE_KINDS)
        symbols = find_file([f"{prefix}.genes.names"]) if genes else None
        expected_names = f"{prefix}.barcodes.txt", f"{prefix}.genes.txt"
        yield LabelFiles(find_file([f"{prefix}.barcodes"]), genes, symbols, True, expected_names)
    if "quants_mat" in stem:
        rows, columns = f"{stem}_rows", f"{stem}_cols"
        expected_names = f"{rows}.txt", f"{columns}.txt"
        yield LabelFiles(find_file([rows]), find_file([columns]), None, True, expected_names)
    if _STARSOLO_STEM.fullmatch(stem):
        yield find_cell_ranger_files("")


def read_barcodes(path: Path) -> Labels:
    """Read the first column as `CompressedText`, because raw outputs have millions of barcodes."""
    with open_text_file(path) as file:
        names = CompressedText.from_strings(
            line.rstrip("\n").partition("\t")[0] for _, line in read_nonblank_lines(path, file)
        )
    return Labels(len(names), names)


def _read_columns(path: Path) -> list[np.ndarray]:
    """Return the tab-separated columns that every line has, or one empty column."""
    with open_text_file(path) as file:
        rows = [line.rstrip("\n").split("\t") for _, line in read_nonblank_lines(path, file)]
    columns = [np.array(column, STRING_DTYPE) for column in zip(*rows, strict=False)]
    return columns or [np.empty(0, STRING_DTYPE)]


def read_features(path: Path, symbols_path: Path | None) -> Labels:
    """Read a list of names, a table of identifiers, symbols and types, or a table of intervals."""
    columns = _read_columns(path)
    if symbols_path:
        symbols = _read_columns(symbols_path)[0]
        if len(symbols) != len(columns[0]):
            raise InputError(
                f"{symbols_path} has {len(symbols):,} lines, but {path.name} has "
                f"{len(columns[0]):,}. One of them is truncated or belongs to another dataset."
            )
        return create_gene_labels(columns[0], symbols)
    # The intervals are peaks, or STARsolo's splice junctions.
    if len(columns) >= 3 and all(np.strings.isdecimal(column).all() for column in columns[1:3]):
        chromosomes, starts, ends = columns[:3]
        return Labels(len(chromosomes), chromosomes + ":" + starts + "-" + ends)
    if len(columns) == 1:
        return Labels(len(columns[0]), columns[0])
    return create_gene_labels(*columns[:3])
