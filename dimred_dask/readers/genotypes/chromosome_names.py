"""Normalization and classification of chromosome and contig names."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile

HUMAN_AUTOSOME_COUNT = 22
_PREFIXES = "CHROMOSOME", "CHR", "SUPER"
_PREFIX = re.compile(rf"^({'|'.join(_PREFIXES)})[_-]?")
_ACCESSION_VERSION = re.compile(r"\.\d+$")
_ALIASES = {
    **dict.fromkeys(["0X", "NC_000023", "CM000685", "NC_060947", "NC_000086"], "X"),
    **dict.fromkeys(["0Y", "NC_000024", "CM000686", "NC_060948", "NC_000087"], "Y"),
    **dict.fromkeys(["PAR1", "PAR2"], "XY"),
    **dict.fromkeys(["M", "0M", "MTDNA", "NC_012920", "NC_001807", "J01415", "NC_005089"], "MT"),
    **{f"NC_{number:06}": str(number) for number in range(1, HUMAN_AUTOSOME_COUNT + 1)},
}
_NON_AUTOSOME = re.compile(
    r"[XYZW]|MT|MITO|MITOCHONDRI\w+|C|CP|PT|PLTD|PLASTID|CHLOROPLAST"
    # Unlocalized, alternate and patch contigs, as UCSC and the GRC name them.
    r"|[XYZW]_(.+_)?(RANDOM|ALT|FIX|UNLOC\w*)|HSCHR[XY]_.+"
)
# A letter is a Roman numeral or an alphabetic index if an adjacent one is also present: yeast has
# IX, X and XI.
_SERIES_NEIGHBORS = {"X": ("IX", "XI"), "C": ("B", "D"), "MT": ("L",)}


def normalize_name(chromosome: str) -> str:
    """Return the canonical name: "1" for each of chr1, Chr01, 1 and NC_000001.11."""
    name = chromosome.upper()
    # Most names need no substitution, and a de novo assembly has thousands of contigs.
    if name.startswith(_PREFIXES):
        name = _PREFIX.sub("", name)
    if name.isdecimal():
        return str(int(name))
    return _ALIASES.get(_ACCESSION_VERSION.sub("", name) if "." in name else name, name)


def is_non_autosome(name: str, all_names: Collection[str]) -> bool:
    """Return whether a normalized `name` is that of a sex chromosome or an organelle genome."""
    if any(neighbor in all_names for neighbor in _SERIES_NEIGHBORS.get(name, ())):
        return False
    return _NON_AUTOSOME.fullmatch(name) is not None


def count_declared_autosomes(contigs: Sequence[str]) -> int | None:
    """Return N if a VCF's header lists 1 to N and then X or Z, with N above the human count."""
    names = list(map(normalize_name, contigs))
    leading_names = list(takewhile(lambda name: name not in ("X", "Z"), names))
    numbers = {int(name) for name in leading_names if name.isdecimal()} - {0}
    if len(leading_names) == len(names) or len(numbers) <= HUMAN_AUTOSOME_COUNT:
        return None
    return len(numbers) if max(numbers) == len(numbers) else None
