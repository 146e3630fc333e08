"""The reader for Parquet files, which selects the wide layout or the list layout."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import InputError, import_optional
from ..storage.locations import Url
from ..storage.stored_array import translate_read_errors
from .labeled_matrix import LabeledMatrix
from .options import OpenOptions

# The locations of the gene table of the list layout, relative to the directory of a data file.
_GENE_TABLE_PATHS = (
    "gene_metadata.parquet",
    "metadata/gene_metadata.parquet",
    "../metadata/gene_metadata.parquet",
)


def open_parquet(path: Path, options: OpenOptions) -> LabeledMatrix:
    """Open a file that has a column for each feature or sample, or lists of genes and values."""
    import_optional("pyarrow.parquet", "parquet", f"{path} is a Parquet file, so it")
    # These modules import pyarrow.
    from .parquet_columns import ParquetTable
    from .parquet_lists import find_list_titles, open_list_table
    from .parquet_wide import open_wide_table

    with translate_read_errors(path):
        table = ParquetTable.open(path)
        list_titles = None if options.value_columns else find_list_titles(table)
        if list_titles is None:
            return open_wide_table(table, options)
        return open_list_table(table, list_titles, next(find_gene_tables(path), None), options)


def find_gene_tables[PathT: (Path, Url)](path: PathT) -> Iterator[PathT]:
    """Yield the gene table of the file `path`, if it has one."""
    for relative_path in _GENE_TABLE_PATHS:
        candidate = path.parent / relative_path
        with suppress(InputError):  # A signed URL grants access to only one object.
            if candidate != path and candidate.is_file():
                yield candidate
                return
