"""Removes the index files and the sample and variant tables that a glob such as chr* matches."""

import re
from collections.abc import Sequence

from ...storage.locations import Location
from .plink_tables import SAMPLE_FILE_SUFFIX, TABLE_SUFFIXES

# UK Biobank adds the sample count to the stem of a .sample file.
_COMPANION_ENDING = re.compile(
    rf"(_s\d+(?=\{SAMPLE_FILE_SUFFIX}$))?({'|'.join(map(re.escape, TABLE_SUFFIXES))})$", re.I
)
_FORMAT_SUFFIX = re.compile(r"\.\w+(\.gz)?$")


def remove_companion_files(paths: Sequence[Location]) -> list[Location]:
    """Return `paths` without the indexes and tables of the genotype files in `paths`."""
    main_names = [str(path) for path in paths if not _COMPANION_ENDING.search(str(path))]
    prefixes = {*main_names, *(_FORMAT_SUFFIX.sub("", name) for name in main_names)}

    def is_companion(name: str) -> bool:
        ending = _COMPANION_ENDING.search(name)
        return ending is not None and name[: ending.start()] in prefixes

    return [path for path in paths if not is_companion(str(path))]
