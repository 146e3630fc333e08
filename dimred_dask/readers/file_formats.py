"""The description of a file format, and the leading bytes from which a format is recognized."""

import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from isal import igzip

from ..storage.locations import Url
from ..storage.stored_array import translate_read_errors
from ..storage.text_files import GZIP_MAGIC, get_format_suffix
from .labeled_matrix import LabeledMatrix
from .options import OpenOptions

PathReader = Callable[[Path, OpenOptions], LabeledMatrix]

_HEAD_BYTES = 1 << 16
_ZIP_MAGIC = b"PK\x03\x04"
_UTF8_BOM = b"\xef\xbb\xbf"
_UTF16_BOMS = b"\xff\xfe", b"\xfe\xff"


@dataclass(frozen=True)
class FileHead:
    """The first 64 KiB of a local file, decompressed if the file is gzipped."""

    path: Path
    content: bytes
    is_gzipped: bool

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the head of `path`. Raise `InputError` if it cannot be read or decompressed."""
        with translate_read_errors(path), path.open("rb") as file:
            content = file.read(_HEAD_BYTES)
            if not content.startswith(GZIP_MAGIC):
                return cls(path, content, is_gzipped=False)
            file.seek(0)
            with igzip.open(file) as decompressed:
                return cls(path, decompressed.read(_HEAD_BYTES), is_gzipped=True)

    @property
    def suffix(self) -> str:
        """The suffix in lower case, without ".gz"."""
        return get_format_suffix(self.path)

    @property
    def is_text(self) -> bool:
        """Whether the content is text in any encoding. Only UTF-16 text contains null bytes."""
        return b"\0" not in self.content or self.content.startswith(_UTF16_BOMS)

    @cached_property
    def lines(self) -> list[bytes]:
        """The lines of a text file, without line breaks. The last one may be truncated."""
        return self.content.removeprefix(_UTF8_BOM).splitlines() if self.is_text else []

    @property
    def is_zip(self) -> bool:
        """Whether the file is a ZIP archive."""
        return not self.is_gzipped and self.content.startswith(_ZIP_MAGIC)

    @cached_property
    def zip_members(self) -> list[str]:
        """The member names if the file is a ZIP archive, and otherwise an empty list."""
        if not self.is_zip:
            return []
        with translate_read_errors(self.path), zipfile.ZipFile(self.path) as archive:
            return archive.namelist()


Signature = Callable[[FileHead], bool]


def match_prefix(*prefixes: bytes) -> Signature:
    """Return the signature of files that start with any of `prefixes`."""
    return lambda head: head.content.startswith(prefixes)


@dataclass(frozen=True)
class FileFormat:
    """A file format that can be read.

    Attributes
    ----------
    description
        The format in messages, with its article, such as "a Parquet file".
    reader
        Opens a local file.
    signature
        Returns whether the content of a file has this format.
    suffixes
        The suffixes in lower case, without ".gz". They select the format only if no signature
        matches, so that `reader` reports what is wrong with the file.
    supports_gzip
        Whether `reader` accepts a gzipped file.
    option_names
        The format-specific fields of `OpenOptions` that `reader` implements.
    companion_suffixes
        The suffixes of other files of the same fileset, any of which may be passed instead.
    prefix_endings
        The endings to try if a path is only the common prefix of a fileset.
    directory_members
        The relative paths to try if a path is the output directory of a tool.
    find_companions
        Returns the other files that must be downloaded with a URL. None entries are skipped.
    """

    description: str
    reader: PathReader
    signature: Signature
    suffixes: tuple[str, ...] = ()
    supports_gzip: bool = False
    option_names: tuple[str, ...] = ()
    companion_suffixes: tuple[str, ...] = ()
    prefix_endings: tuple[str, ...] = ()
    directory_members: tuple[str, ...] = ()
    find_companions: Callable[[Url], Iterable[Url | None]] | None = None
