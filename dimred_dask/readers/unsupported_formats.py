"""Known formats that cannot be read, each with the command that converts it."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from .file_formats import FileHead, Signature, match_prefix

_MIN_EIGENSTRAT_SAMPLE_COUNT = 8  # A shorter line of digits can be a count.
_EIGENSTRAT_LINE = re.compile(rb"[0129]+")
_OXFORD_LINE = re.compile(rb"(\S+\s+){2,3}\d+(\s+\S+){2}(\s+[01](\.\d+)?){3}\s")
_SERIALIZED_R_OBJECT = re.compile(rb"(RD[ABX][23]\n)?([XB]\n\0\0\0[\2\3]|A\n[23]\n)")
_WRITE_R_COUNTS = (
    "In R, write its count matrix with DropletUtils::write10xCounts('DIRECTORY', counts), or with "
    "write.csv(counts, 'NAME.csv') if it is dense"
)


@dataclass(frozen=True)
class UnsupportedFormat:
    """A format that is recognized only in order to report it.

    Attributes
    ----------
    description
        The format in messages, with its article.
    remedy
        A sentence, in which {path} is replaced by the path and {prefix} by the path without its
        suffix.
    signature
        Returns whether the content of a file has this format.
    """

    description: str
    remedy: str
    signature: Signature

    def create_error(self, head: FileHead) -> InputError:
        """Return the error to raise for a file that has this format."""
        path, prefix = (shlex.quote(str(path)) for path in (head.path, head.path.with_suffix("")))
        remedy = self.remedy.format(path=path, prefix=prefix)
        return InputError(f"{head.path} is {self.description}, which cannot be read. {remedy}")


def _match_pattern(pattern: bytes) -> Signature:
    """Return the signature of files whose start matches the regular expression `pattern`."""
    return lambda head: re.match(pattern, head.content, re.DOTALL) is not None


def _is_packed_eigenstrat(head: FileHead) -> bool:
    return re.match(rb"T?GENO +\d+ +\d+ ", head.content) is not None and not head.is_text


def _is_text_eigenstrat(head: FileHead) -> bool:
    """Return whether all lines have the same length and consist of genotype digits."""
    lines = head.lines[:-1] or head.lines
    if len(set(map(len, lines))) != 1 or not all(map(_EIGENSTRAT_LINE.fullmatch, lines)):
        return False
    is_matrix = len(head.lines) > 1 and len(lines[0]) >= _MIN_EIGENSTRAT_SAMPLE_COUNT
    return is_matrix or head.suffix.endswith("geno")


def _is_r_object(head: FileHead) -> bool:
    # R can also compress with bzip2, xz and zstd, and the qs package has two formats.
    has_r_suffix = head.suffix in (".rds", ".rda", ".rdata", ".qs", ".qs2")
    return bool(_SERIALIZED_R_OBJECT.match(head.content)) or (has_r_suffix and not head.is_text)


def _is_spreadsheet(head: FileHead) -> bool:
    return not {"xl/workbook.bin", "content.xml"}.isdisjoint(head.zip_members)


_UNSUPPORTED_FORMATS = (
    UnsupportedFormat(
        "a PLINK .tped file",
        "Convert it with: plink2 --tfile {prefix} --make-bed --out NAME",
        lambda head: head.suffix == ".tped",
    ),
    UnsupportedFormat(
        "a PLINK .lgen file",
        "Convert it with PLINK 1.9: plink --lfile {prefix} --make-bed --out NAME",
        lambda head: head.suffix == ".lgen",
    ),
    UnsupportedFormat(
        "an Oxford .gen file",
        "Convert it with: plink2 --gen {path} ref-first --sample FILE --make-pgen --out NAME",
        lambda head: head.suffix == ".gen" and _OXFORD_LINE.match(head.content) is not None,
    ),
    UnsupportedFormat("an .ods or .xlsb spreadsheet", "Save it as .xlsx.", _is_spreadsheet),
    UnsupportedFormat(
        "a packed EIGENSTRAT genotype file",
        "Convert it with: plink2 --eigfile {prefix} --make-bed --out NAME",
        _is_packed_eigenstrat,
    ),
    UnsupportedFormat(
        "an EIGENSTRAT genotype file",
        "Convert it with EIGENSOFT: convertf -p PARAMETER_FILE, with the line "
        "'outputformat: PACKEDPED' in that file.",
        _is_text_eigenstrat,
    ),
    UnsupportedFormat(
        "a GDS file",
        "Convert it in R with SNPRelate::snpgdsGDS2BED or SeqArray::seqGDS2VCF.",
        match_prefix(b"COREARRAYx0A"),
    ),
    UnsupportedFormat("an R object (RDS or RData)", f"{_WRITE_R_COUNTS}.", _is_r_object),
    UnsupportedFormat(
        "a MATLAB file",
        "Load it with scipy.io.loadmat, and save the matrix with numpy.save.",
        match_prefix(b"MATLAB 5.0 MAT-file"),
    ),
    UnsupportedFormat(
        "a classic netCDF file",
        "Open it with xarray, and pass the DataArray or save it with to_zarr.",
        match_prefix(b"CDF\1", b"CDF\2", b"CDF\5"),
    ),
    UnsupportedFormat(
        "an Arrow IPC (Feather) file",
        "Convert it with pandas.read_feather(PATH).to_parquet('NAME.parquet').",
        match_prefix(b"ARROW1\0"),
    ),
    UnsupportedFormat(
        "a Python pickle",
        "If you trust it, load it in Python and pass the array or DataFrame.",
        _match_pattern(rb"\x80[\x02-\x05]"),
    ),
    UnsupportedFormat(
        "an FCS file",
        "Convert it with readfcs.read(PATH).write_h5ad('NAME.h5ad').",
        _match_pattern(rb"FCS[23]\.\d {4}"),
    ),
    UnsupportedFormat(
        "a BUS file",
        "Count it with: bustools count --genecounts",
        match_prefix(b"BUS\0"),
    ),
    UnsupportedFormat(
        "a file of sequencing reads (FASTQ, SAM, BAM or CRAM)",
        "Quantify the reads first, for example with salmon, featureCounts or Cell Ranger.",
        _match_pattern(
            rb"BAM\x01|CRAM[\x01-\x04]|@HD\tVN:|@SQ\tSN:|@[^\n]*\n[ACGTN]+\r?\n\+[^\n]*\n"
        ),
    ),
    UnsupportedFormat(
        "a file of ATAC fragments",
        "Pass the peak matrix of the same run, such as filtered_peak_bc_matrix.h5.",
        _match_pattern(rb"(#[^\n]*\n)*[^\t\n]+\t\d+\t\d+\t[ACGT]{16}-\d+\t\d+[\t\r\n]"),
    ),
    UnsupportedFormat(
        "a tar archive",
        "Extract it with: tar -xf {path}",
        _match_pattern(rb".{257}ustar(\x0000|  \x00)"),
    ),
    UnsupportedFormat(
        "a file compressed with bzip2",
        "Decompress it with: bzip2 -dk {path}",
        _match_pattern(rb"BZh[1-9]1AY&SY"),
    ),
    UnsupportedFormat(
        "a file compressed with xz",
        "Decompress it with: xz -dk {path}",
        match_prefix(b"\xfd7zXZ\0"),
    ),
    UnsupportedFormat(
        "a file compressed with Zstandard",
        "Decompress it with: zstd -d {path}",
        match_prefix(b"\x28\xb5\x2f\xfd"),
    ),
    UnsupportedFormat(
        "a Git LFS pointer",
        "Fetch the file that it refers to with: git lfs pull",
        match_prefix(b"version https://git-lfs.github.com/spec/"),
    ),
    UnsupportedFormat(
        "an HTML page",
        "If it was downloaded, use the direct link to the data file.",
        _match_pattern(rb"(?i)\s*<(!doctype html|html)[\s>]"),
    ),
)


def check_supported_hdf5(path: Path, root: Any) -> None:
    """Raise `InputError` with a remedy if the HDF5 group `root` has a known unsupported layout."""
    if "assays" in root and "cell.names" in root:
        raise InputError(
            f"{path} is an h5Seurat file, which cannot be read. Convert it in R with: "
            f"SeuratDisk::Convert('{path}', dest = 'h5ad')"
        )
    if "barcode_idx" in root and "umi" in root:
        raise InputError(
            f"{path} is Cell Ranger's molecule information, which is not a matrix. Pass "
            "filtered_feature_bc_matrix.h5 of the same run."
        )


def check_supported_format(head: FileHead) -> None:
    """Raise `InputError` with a remedy if `head` has the signature of an unsupported format."""
    for unsupported_format in _UNSUPPORTED_FORMATS:
        if unsupported_format.signature(head):
            raise unsupported_format.create_error(head)
