"""The genotype file formats in the registry."""

import re

from ..file_formats import FileFormat, FileHead, Signature, match_prefix
from .additive import RAW_TITLES, TRAW_TITLES, open_raw, open_traw
from .bcf import BCF_MAGIC, open_bcf
from .bed import BED_PREFIXES, PLINK_MAGIC, open_bed
from .bgen import BGEN_MAGIC, BGEN_MAGIC_OFFSET, open_bgen
from .bgen_samples import list_sample_files
from .ped import open_ped
from .pgen import open_pgen
from .plink_tables import SAMPLE_FILE_SUFFIX, find_map_file, find_tables
from .vcf import open_vcf

_VCF_PREFIXES = b"##fileformat=VCF", b"#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\t"
# Two identifiers and two parents, the codes for sex and phenotype, and then at least five pairs of
# nucleotides, of which the first ones may be missing.
_PED_LINE = re.compile(rb"(\S+\s+){4}(-?[\d.]+\s+){2}(0\s+)*+(([ACGT]+|0)(\s+|$)){10}")


def _is_pgen(head: FileHead) -> bool:
    # A .bed file is also a valid .pgen file, so the suffix selects the tables to read with it.
    is_bed = head.content.startswith(BED_PREFIXES) and head.suffix != ".pgen"
    return head.content.startswith(PLINK_MAGIC) and not is_bed


def is_vcf(head: FileHead) -> bool:
    """Return whether `head` starts with the header of a VCF file."""
    return any(line.startswith(_VCF_PREFIXES) for line in head.lines[:1])


def _is_ped(head: FileHead) -> bool:
    return any(map(_PED_LINE.match, head.lines[:1]))


def _match_titles(titles: list[bytes]) -> Signature:
    """Return the signature of text files whose first line starts with the fields `titles`."""
    return lambda head: any(line.split()[: len(titles)] == titles for line in head.lines[:1])


# If a prefix matches several filesets, the first format wins.
GENOTYPE_FORMATS = (
    FileFormat(
        "a PLINK .pgen file",
        open_pgen,
        _is_pgen,
        (".pgen",),
        companion_suffixes=(".pvar", ".psam"),
        prefix_endings=(".pgen",),
        find_companions=find_tables,
    ),
    FileFormat(
        "a PLINK .bed file",
        open_bed,
        match_prefix(*BED_PREFIXES),
        (".bed",),
        companion_suffixes=(".bim", ".fam"),
        prefix_endings=(".bed",),
        find_companions=find_tables,
    ),
    FileFormat("a VCF file", open_vcf, is_vcf, (".vcf",), supports_gzip=True),
    FileFormat("a BCF file", open_bcf, match_prefix(BCF_MAGIC), (".bcf",), supports_gzip=True),
    FileFormat(
        "a BGEN file",
        open_bgen,
        lambda head: head.content.startswith(BGEN_MAGIC, BGEN_MAGIC_OFFSET) and not head.is_text,
        (".bgen",),
        companion_suffixes=(SAMPLE_FILE_SUFFIX,),
        prefix_endings=(".bgen",),
        find_companions=list_sample_files,
    ),
    FileFormat(
        "a PLINK .ped file",
        open_ped,
        _is_ped,
        (".ped",),
        supports_gzip=True,
        companion_suffixes=(".map",),
        prefix_endings=(".ped",),
        find_companions=lambda url: [find_map_file(url)],
    ),
    FileFormat("a PLINK .raw file", open_raw, _match_titles(RAW_TITLES), supports_gzip=True),
    FileFormat(
        "a PLINK .traw file", open_traw, _match_titles(TRAW_TITLES), (".traw",), supports_gzip=True
    ),
)
