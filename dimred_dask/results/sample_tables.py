"""Storage and display of a result's tables of dropped samples and of related pairs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..decomposition.model import Result
from ..errors import InputError
from ..preprocessing.sample_tables import DROPPED_SAMPLES, RELATED_PAIRS, TABLE_COLUMNS
from ..storage.labels import STRING_DTYPE, CategoryColumn, Labels
from ..storage.result_group import GroupWriter, ResultReader

# The subgroup with an array TABLE_COLUMN for each column, and the attribute that describes it.
SAMPLE_TABLES_KEY = "sample_tables"


def write_sample_tables(group: GroupWriter, tables: Mapping[str, Labels]) -> dict[str, Any]:
    """Write `tables` to a subgroup, and return the attributes that describe them."""
    if not tables:
        return {}
    subgroup = group.create_subgroup(SAMPLE_TABLES_KEY)
    array_names = []
    categories = {}
    for name, table in tables.items():
        for key, column in {"sample": table.coordinate, **table.annotations}.items():
            array_name = f"{name}_{key}"
            values = column
            if isinstance(column, CategoryColumn):
                categories[array_name] = column.categories.tolist()
                values = column.codes
            subgroup.write_column(array_name, name, table, values)
            array_names.append(array_name)
    return {SAMPLE_TABLES_KEY: {"arrays": array_names, "categories": categories}}


def read_sample_tables(reader: ResultReader) -> dict[str, Labels]:
    """Return the stored tables, whose columns stay on disk."""
    metadata = reader.attributes.get(SAMPLE_TABLES_KEY, {"arrays": []})

    def open_column(array_name: str) -> Any:
        array = reader.open_array(f"{SAMPLE_TABLES_KEY}/{array_name}")
        categories = metadata["categories"].get(array_name)
        return array if categories is None else CategoryColumn(array, np.array(categories))

    tables = {}
    for name, keys in TABLE_COLUMNS.items():
        if f"{name}_sample" in metadata["arrays"]:
            samples = open_column(f"{name}_sample")
            columns = {key: open_column(f"{name}_{key}") for key in keys}
            tables[name] = Labels(samples.shape[0], samples, columns)
    return tables


def get_sample_table(result: Result, name: str) -> Labels:
    """Return the table `name` of `result`, which is empty if it has none."""
    input_sample_count = result.report.get("input_shape", [0])[0]
    has_all_samples = len(result.samples) >= max(input_sample_count, 1)
    if name == DROPPED_SAMPLES and name not in result.sample_tables and not has_all_samples:
        raise InputError(
            "This result does not record its dropped samples, because it is an exported model or "
            "an earlier release wrote it. Run the fit again to list them."
        )
    no_text = np.empty(0, STRING_DTYPE)
    columns = {key: np.empty(0) if key == "kinship" else no_text for key in TABLE_COLUMNS[name]}
    return result.sample_tables.get(name, Labels(0, no_text, columns))


def convert_to_frame(result: Result, name: str) -> Any:
    """Return the table `name` of `result` as a pandas DataFrame."""
    import pandas

    table = get_sample_table(result, name)
    frame = {}
    for key, column in {"sample": table.coordinate, **table.annotations}.items():
        values = table.read_column(column)
        frame[key] = pandas.array(values.tolist(), "str") if values.dtype.kind == "T" else values
    return pandas.DataFrame(frame)


def describe_sample_tables(report: Mapping[str, Any]) -> dict[str, str]:
    """Return the lines of a summary for the tables that `report` counts."""
    lines = {}
    if DROPPED_SAMPLES in report:
        counts = ", ".join(
            f"{count:,} by {step}" for step, count in report[DROPPED_SAMPLES].items()
        )
        lines["Filtered"] = f"{counts}; list them with `dimred export --to dropped`"
    if RELATED_PAIRS in report:
        lines["Relatives"] = (
            f"{report[RELATED_PAIRS]:,} pair(s); list them with `dimred export --to kinship`"
        )
    return lines
