"""The files of a PLINK fileset, and the reader for its sample table."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...storage.labels import Labels, as_text
from ...storage.locations import Url
from ...storage.text_files import MAX_LINE_LENGTH, get_format_suffix
from ..field_decoding import decode_fields
from .text_blocks import TextBlock, TextReader, open_text
from .variants import FID, IID, SEX, create_sample_labels

SAMPLE_FILE_SUFFIX = ".sample"
_MAP_SUFFIXES = ".map", ".map.gz"
_PLINK_TABLE_SUFFIXES = ".bim", ".fam", ".pvar", ".pvar.zst", ".psam"
_TABLE_SUFFIXES_BY_FORMAT = {
    ".bed": _PLINK_TABLE_SUFFIXES,
    ".pgen": _PLINK_TABLE_SUFFIXES,
    ".ped": _MAP_SUFFIXES,
    ".bgen": (SAMPLE_FILE_SUFFIX,),
}
_INDEX_SUFFIXES = ".tbi", ".csi", ".bgi"
# The files that accompany a genotype file, and are not inputs themselves.
TABLE_SUFFIXES = *_PLINK_TABLE_SUFFIXES, *_MAP_SUFFIXES, SAMPLE_FILE_SUFFIX, *_INDEX_SUFFIXES
FAM_COLUMNS = FID, IID, "PAT", "MAT", SEX, "PHENO1"
_MIN_FAM_COLUMN_COUNT = 2


def read_samples(path: Path) -> Labels:
    """Read a .fam file, or a .psam file, whose header line starts with #FID or #IID."""
    with open_text(path, MAX_LINE_LENGTH) as reader:
        column_names = None
        for line in reader.consume_comments():
            if line.split()[0] in ("#FID", "#IID"):
                column_names = tuple(line.removeprefix("#").split())
        if column_names is None:
            # Extra fields are ignored, as in PLINK.
            field_count = max(len(reader.line.split()), _MIN_FAM_COLUMN_COUNT)
            column_names = FAM_COLUMNS[:field_count]
        if IID not in column_names or not reader.line:
            raise InputError(f"{path} lists no samples by IID.")
        return create_sample_labels(read_sample_columns(reader, column_names))


def read_sample_columns(reader: TextReader, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Return the leading columns `names` of the remaining lines of `reader`."""
    batches = (decode_columns(block, block.split_fields(names)) for block in reader.read_blocks())
    return concatenate_columns(names, batches)


def decode_columns(block: TextBlock, bounds: np.ndarray) -> list[np.ndarray]:
    """Return each column of `block` at `bounds` as a string array."""
    return [as_text(decode_fields(block.text, column)) for column in bounds]


def concatenate_columns(
    names: tuple[str, ...], batches: Iterable[list[np.ndarray]]
) -> dict[str, np.ndarray]:
    """Concatenate `batches`, each of which has an array for each of `names`."""
    return dict(zip(names, map(np.concatenate, zip(*batches, strict=True)), strict=True))


def list_fileset(path: Path) -> list[Path]:
    """Return `path`, followed by the existing tables of its format."""
    suffixes = _TABLE_SUFFIXES_BY_FORMAT.get(get_format_suffix(path), ())
    return [path, *find_siblings(path, *suffixes)]


def find_tables[PathT: (Path, Url)](path: PathT) -> tuple[PathT, PathT]:
    """Return the variant table and the sample table of a .bed or .pgen file."""
    if path.suffix.lower() == ".bed":
        return _find_table(path, ".bim"), _find_table(path, ".fam")
    return _find_table(path, ".pvar", ".pvar.zst", ".bim"), _find_table(path, ".psam", ".fam")


def find_map_file[PathT: (Path, Url)](path: PathT) -> PathT:
    """Return the variant table of a .ped file."""
    return _find_table(path, *_MAP_SUFFIXES)


def _find_table[PathT: (Path, Url)](path: PathT, *suffixes: str) -> PathT:
    """Return the first file that has the stem of `path` and one of `suffixes`."""
    table = next(find_siblings(path, *suffixes), None)
    if table is None:
        raise InputError(
            f"The PLINK file {path} requires {_get_stem(path)}{suffixes[0]} in the same "
            "directory, but it is missing."
        )
    return table


def find_siblings[PathT: (Path, Url)](path: PathT, *suffixes: str) -> Iterator[PathT]:
    """Yield the files with the stem of `path` and one of `suffixes`, in lower or upper case."""
    for suffix in suffixes:
        for spelling in suffix, suffix.upper():
            candidate = path.with_name(_get_stem(path) + spelling)
            if candidate.is_file():
                yield candidate


def _get_stem(path: Path | Url) -> str:
    return Path(path.name.removesuffix(".gz")).stem
