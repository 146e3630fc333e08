"""The registry of export formats.

An export is written atomically, and may overwrite only an earlier export in the same format.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...decomposition.model import Model, Result
from ...errors import InputError, format_suggestion
from ...preprocessing.sample_tables import DROPPED_SAMPLES, RELATED_PAIRS
from ...storage.atomic_writes import check_output, check_recorded_inputs, stage_files
from ...storage.locations import Location
from ...storage.ownership import StoreType
from ..store import read_result
from .format_detection import is_csv_export, is_h5ad_export, is_plink_export
from .h5ad import write_h5ad
from .model import write_model
from .plink import list_plink_files, write_plink
from .sample_tables import is_sample_table_export, write_sample_table
from .tables import list_table_files, write_tables


@dataclass(frozen=True)
class _FileFormat:
    """The functions that implement an export to plain files."""

    list_files: Callable[[Location], list[Location]]
    write_files: Callable[[Result, str, list[Path]], None]
    is_earlier_export: Callable[[Result, Sequence[Location]], bool]


def _create_table_format(table_name: str) -> _FileFormat:
    return _FileFormat(
        lambda output: [output],
        partial(write_sample_table, table_name),
        partial(is_sample_table_export, table_name),
    )


_FILE_FORMATS = {
    "csv": _FileFormat(list_table_files, write_tables, is_csv_export),
    "h5ad": _FileFormat(lambda output: [output], write_h5ad, is_h5ad_export),
    "plink": _FileFormat(list_plink_files, write_plink, is_plink_export),
    "dropped": _create_table_format(DROPPED_SAMPLES),
    "kinship": _create_table_format(RELATED_PAIRS),
}


def export_result(
    path: Location,
    to: str,
    output: Location,
    overwrite: bool = False,
    load_model: Callable[[Location], Model] = lambda path: read_result(path).model,
) -> list[Location]:
    """Write the result at `path` in the format `to`, and return the paths that were written.

    `load_model` returns the model at `path`, for the format "model".
    """
    format_name = to.lower()
    if format_name == "model":
        # Check first, because loading the model of a stream can read all of its rows.
        check_output(output, overwrite, path, store_type=StoreType.MODEL)
        write_model(load_model(path), output, overwrite)
        return [output]
    if format_name not in _FILE_FORMATS:
        raise InputError(
            f"unknown format '{to}'. {format_suggestion(to, [*_FILE_FORMATS, 'model'])}"
        )
    file_format = _FILE_FORMATS[format_name]
    result = read_result(path)
    files = file_format.list_files(output)
    check_recorded_inputs(files, result.report)
    with stage_files(
        files,
        overwrite,
        path,
        description=f"part of an export to {format_name}",
        is_earlier_output=partial(file_format.is_earlier_export, result),
    ) as staged_paths:
        file_format.write_files(result, str(path), staged_paths)
    return files
