"""Export of the dropped samples, or of the related pairs, to one CSV file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...decomposition.model import Result
from ...errors import InputError
from ...preprocessing.relatives import FilterRelatives
from ...preprocessing.sample_tables import RELATED_PAIRS, TABLE_COLUMNS
from ...storage.atomic_writes import has_header
from ...storage.locations import Location
from ..sample_tables import get_sample_table
from .tables import write_table


def write_sample_table(table_name: str, result: Result, name: str, files: list[Path]) -> None:
    """Write the table `table_name` of `result`. `name` identifies the result in error messages."""
    if table_name == RELATED_PAIRS:
        is_fit = "projection" not in result.report or result.report["config"].get("project_rest")
        if not (len(result.samples) and is_fit and result.model.recipe.has_step(FilterRelatives)):
            raise InputError(
                f"{name} has no kinship coefficients. They are stored by a fit with --king-cutoff."
            )
    table = get_sample_table(result, table_name)
    write_table(files[0], "sample", table, [], lambda _: np.empty((0, 0)))


def is_sample_table_export(table_name: str, _result: Result, files: Sequence[Location]) -> bool:
    """Return whether the file has the header of the table `table_name`."""
    return has_header(files[0], ",".join(["sample", *TABLE_COLUMNS[table_name]]) + r"\r?\n")
