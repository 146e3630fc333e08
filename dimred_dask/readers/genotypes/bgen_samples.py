"""The Oxford .sample file that names the samples of a BGEN file."""

import glob
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...storage.labels import Labels
from ...storage.locations import Url
from ..field_decoding import decode_text
from .plink_tables import SAMPLE_FILE_SUFFIX, find_siblings, read_sample_columns
from .text_blocks import open_text
from .variants import FID, IID, SEX, create_sample_labels

# The annotation that marks negative sample IDs, which UK Biobank assigns to withdrawn participants.
NEGATIVE_ID = "negative_id"


def list_sample_files[PathT: (Path, Url)](path: PathT) -> list[PathT]:
    """Return the existing .sample files that have the stem of `path`."""
    return list(find_siblings(path, SAMPLE_FILE_SUFFIX))


def find_sample_file(path: Path, sample_count: int, has_sample_names: bool) -> Path | None:
    """Return the .sample file for the BGEN file at `path`, or None to use the names in that file.

    UK Biobank names the file STEM_s<sample count>.sample. Its autosomes share one sample list, so
    the .sample file of another chromosome is accepted too.
    """
    biobank_pattern = f"{glob.escape(path.stem)}_s[0-9]*{SAMPLE_FILE_SUFFIX}"
    candidates = list_sample_files(path) or sorted(path.parent.glob(biobank_pattern))
    if not candidates and has_sample_names:
        return None
    if len(candidates) == 1:
        return candidates[0]
    files_by_names: dict[str, Path] = {}
    for candidate in candidates or sorted(path.parent.glob(f"*{SAMPLE_FILE_SUFFIX}")):
        names = _read_columns(candidate)[IID]
        if len(names) == sample_count:
            files_by_names.setdefault("\n".join(names.tolist()), candidate)
    if len(files_by_names) == 1:
        return files_by_names.popitem()[1]
    cause = f"no {SAMPLE_FILE_SUFFIX} file in its directory lists {sample_count:,} samples"
    if files_by_names:
        cause = (
            f"{' and '.join(file.name for file in files_by_names.values())} list different samples"
        )
    raise InputError(
        f"The samples of the BGEN file {path} are unknown: {cause}. Copy or link its "
        f"{SAMPLE_FILE_SUFFIX} file to {path.with_suffix(SAMPLE_FILE_SUFFIX)}."
    )


def read_sample_file(
    path: Path, bgen_path: Path, sample_count: int, embedded_names: list[str] | None
) -> Labels:
    """Read the .sample file at `path`, and check it against the samples in the BGEN file."""
    columns = _read_columns(path)
    names = columns[IID].tolist()
    if len(names) != sample_count:
        raise InputError(
            f"{path} lists {len(names):,} samples, but {bgen_path.name} has {sample_count:,}. "
            "Use the .sample file of that BGEN file."
        )
    if embedded_names and names != embedded_names and sorted(names) == sorted(embedded_names):
        raise InputError(
            f"{path} lists the samples in another order than {bgen_path.name} does. Restore the "
            "order, or remove the .sample file."
        )
    samples = create_sample_labels(columns)
    is_negative = np.strings.startswith(columns[IID], "-")
    if not is_negative.any() or is_negative.all():
        return samples
    if not np.strings.isdecimal(np.strings.lstrip(columns[IID], "-")).all():
        return samples
    return replace(samples, annotations={**samples.annotations, NEGATIVE_ID: is_negative})


def _read_columns(path: Path) -> dict[str, np.ndarray]:
    """Return the columns under PLINK's names. The identifiers are ID_1 and ID_2, or only ID."""
    with open_text(path) as reader:
        titles = decode_text(reader.consume_line()).split()
        column_types = reader.consume_line().split()
        if len(column_types) != len(titles) or column_types[:1] != [b"0"] or not reader.line:
            raise InputError(
                f"{path} is not a .sample file: expected a line of column titles, a line of column "
                "types that starts with 0, and then a line for each sample."
            )
        names = [SEX if title.upper() == SEX else title for title in titles]
        identifier_names = [FID, IID] if titles[1:2] in (["ID_2"], ["ID2"], [IID]) else [IID]
        names[: len(identifier_names)] = identifier_names
        return read_sample_columns(reader, tuple(names))
