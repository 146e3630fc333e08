"""The table formats in the registry."""

from ..file_formats import FileFormat
from ..options import TABLE_OPTION_NAMES
from .expression import open_table
from .workbooks import is_workbook, open_workbook

# The formats that have a signature.
TABLE_FORMATS = (
    FileFormat(
        "an Excel workbook",
        open_workbook,
        is_workbook,
        option_names=("decimal", "index_column", "value_columns"),
    ),
)
# The format of text that has no signature. Quantification tools use arbitrary suffixes.
DELIMITED_TEXT = FileFormat(
    "a delimited table",
    open_table,
    lambda head: head.is_text,
    supports_gzip=True,
    option_names=TABLE_OPTION_NAMES,
    directory_members=tuple(
        f"{directory}{name}"
        for directory in ("", "salmon/", "kallisto/")
        for name in ("quant.sf", "abundance.h5", "abundance.tsv")
    ),
)
