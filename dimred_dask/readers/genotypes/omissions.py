"""Listing of the fields of a genotype file that are not part of the opened matrix."""

from pathlib import Path

from ..file_formats import FileHead
from .bcf import BCF_MAGIC, read_bcf_header
from .bed import PLINK_MAGIC
from .formats import is_vcf
from .plink_tables import find_tables
from .text_blocks import decode_categories, open_text
from .variant_tables import BIM_COLUMNS, LABEL_COLUMNS, open_variant_table, read_table_header
from .vcf_calls import CALL_FIELD, DOSAGE_FIELD
from .vcf_header import parse_vcf_header


def list_unread_fields(path: Path, has_dosages: bool) -> list[str]:
    """Return the fields of the genotype file at `path` that its reader skips.

    `has_dosages` is whether the opened matrix holds dosages.
    """
    head = FileHead.read(path)
    if head.content.startswith(PLINK_MAGIC):
        return _list_unread_columns(find_tables(path)[0])
    if head.content.startswith(BCF_MAGIC):
        header = read_bcf_header(path)
    elif is_vcf(head):
        with open_text(path) as reader:
            header = parse_vcf_header(path, reader.consume_comments())
    else:
        return []
    read_names = (CALL_FIELD, DOSAGE_FIELD) if has_dosages else (CALL_FIELD,)
    read_fields = [f"FORMAT/{name}" for name in read_names]
    return [field for field in header.fields if field not in read_fields]


def _list_unread_columns(path: Path) -> list[str]:
    """Return the unread columns of a .pvar, or the centimorgans of a .bim unless all are zero."""
    with open_variant_table(path) as reader:
        columns = read_table_header(reader, BIM_COLUMNS).columns
        if columns != BIM_COLUMNS:
            return [f"{path.name}/{name}" for name in columns if name not in LABEL_COLUMNS]
        for block in reader.read_blocks():
            bounds = block.split_fields(columns)[columns.index("CM")]
            if any(value.strip("0.") for value in decode_categories(block.text, bounds).categories):
                return [f"{path.name}/CM"]
    return []
