"""The header of a VCF file, which a BCF file holds as the same text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...storage.labels import STRING_DTYPE, Labels
from .chromosome_names import count_declared_autosomes
from .variants import CHROMOSOME_SET_PREFIX, IID, create_sample_labels, parse_autosome_count

FIXED_COLUMNS = "CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT"
_DECLARATION = re.compile(r"##(contig|INFO|FORMAT)=<(?:[^\"]*?,)??\s*ID=([^,>]+)")


@dataclass(frozen=True)
class VcfHeader:
    """The parts of a header that are needed to read genotypes.

    Attributes
    ----------
    samples
        The sample labels.
    fields
        The declared INFO and FORMAT fields, such as "FORMAT/GT".
    autosome_count
        The number of autosomes, if the header declares it.
    """

    samples: Labels
    fields: list[str]
    autosome_count: int | None


def parse_vcf_header(path: Path, lines: Iterable[str]) -> VcfHeader:
    """Parse the header `lines` of the file at `path`."""
    contigs = []
    fields = []
    autosome_count = None
    titles = None
    for line in lines:
        if line.startswith("#CHROM"):
            titles = line.rstrip().split("\t")
        elif line.startswith(CHROMOSOME_SET_PREFIX):
            autosome_count = parse_autosome_count(path, line.removeprefix(CHROMOSOME_SET_PREFIX))
        elif declaration := _DECLARATION.match(line):
            kind, name = declaration.groups()
            if kind == "contig":
                contigs.append(name)
            else:
                fields.append(f"{kind}/{name}")
    samples = _create_samples(path, titles)
    autosome_count = autosome_count or count_declared_autosomes(contigs)
    return VcfHeader(samples, fields, autosome_count)


def _create_samples(path: Path, titles: list[str] | None) -> Labels:
    """Return the samples named on the #CHROM line. `titles` is None if that line is absent."""
    if titles is None or len(titles) < FIXED_COLUMNS.index("FORMAT"):
        raise InputError(
            f"{path} is not a valid VCF or BCF file: its header lacks the line "
            f"#{' '.join(FIXED_COLUMNS)} with the sample names, separated by tabs."
        )
    if len(titles) <= len(FIXED_COLUMNS):
        raise InputError(
            f"{path} has no sample columns, so it holds no genotypes. Pass the VCF with the calls."
        )
    return create_sample_labels({IID: np.array(titles[len(FIXED_COLUMNS) :], STRING_DTYPE)})
