"""Tests of the inference of a sample sheet's key column and column types."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dimred_dask as dr
from dimred_dask.readers.tables.annotation_values import parse_column

NUMBERS = [1, 2, 3, 4, 5, 6]
RUN_ORDER = [3, 1, 6, 2, 4, 5]
NAMES = [f"S{number}" for number in NUMBERS]
ROTATED = [*NAMES[1:], NAMES[0]]
GROUPS = list("abcdef")


def open_with_sheet(directory, names, columns, genes=None, **options):
    values = np.random.default_rng(0).normal(size=(20, len(names)))
    genes = genes or [f"g{index}" for index in range(20)]
    pd.DataFrame(values, genes, names).to_csv(directory / "table.csv")
    pd.DataFrame(columns).to_csv(directory / "sheet.csv", index=False)
    return dr.open(directory / "table.csv", sample_sheet=directory / "sheet.csv", **options)


@pytest.mark.parametrize(
    ("names", "columns", "key"),
    [
        (NUMBERS, {"RunOrder": RUN_ORDER, "sample": NUMBERS}, "sample"),
        (NUMBERS, {"id": NUMBERS, "RunOrder": RUN_ORDER}, "id"),
        (NUMBERS, {"id": NUMBERS, "donor": ["P", "Q", "R"] * 2, "cell": ["T", "B"] * 3}, "id"),
        (NUMBERS, {"RunOrder": RUN_ORDER, "sample_no": NUMBERS}, "sample_no"),
        ([101, 102, 103, 104, 105, 106], {"sheep": range(101, 107)}, "sheep"),
        (NAMES, {"file": [f"{name}.bam" for name in NAMES], "sample": NAMES}, "sample"),
        (NAMES, {"father": ["", "", "S1", "", "", "S2"], "child": NAMES}, "child"),
        (NAMES, {"control": ["S1"] * 3 + ["S4"] * 3, "sample": NAMES}, "sample"),
    ],
)
def test_unambiguous_key_is_inferred(tmp_path, names, columns, key):
    data = open_with_sheet(tmp_path, names, columns | {"group": GROUPS})
    assert_array_equal(data.samples.annotations["group"][:], GROUPS)
    assert data.describe()["Sample key"].startswith(f"column '{key}'")
    assert not data.notes


@pytest.mark.parametrize(
    "columns",
    [
        {"SampleID": NAMES, "RunOrder": RUN_ORDER},
        {"position": RUN_ORDER, "tube": NAMES},
        {"": NUMBERS, "tube": ROTATED},
        {"id": NUMBERS, "sample_name": ROTATED},
        {"tube": NAMES, "day": [3, 1, 6, 2, "n.d.", 5]},
        {"sample": [0, 1, 2, 3, 4, 5]},
    ],
)
@pytest.mark.parametrize("samples", ["columns", None])
def test_numeric_column_is_not_inferred_as_sample_key(tmp_path, columns, samples):
    with pytest.raises(dr.InputError, match="--sample-key"):
        open_with_sheet(tmp_path, NUMBERS, columns | {"group": GROUPS}, samples=samples)


def test_numbered_genes_do_not_decide_the_sample_axis(tmp_path):
    with pytest.raises(dr.InputError, match="--samples columns"):
        open_with_sheet(tmp_path, NAMES, {"id": NUMBERS, "group": GROUPS}, list(range(1, 21)))


@pytest.mark.parametrize(
    "sample_column", [NAMES, [*NAMES[:5], "typo"], list(map(str.lower, NAMES))]
)
def test_competing_columns_require_sample_key(tmp_path, sample_column):
    columns = {"partner": ROTATED, "sample": sample_column, "group": GROUPS}
    with pytest.raises(dr.InputError, match="both name samples.*--sample-key"):
        open_with_sheet(tmp_path, NAMES, columns)
    data = open_with_sheet(tmp_path, NAMES, columns, sample_key="partner")
    assert_array_equal(data.samples.annotations["group"][:], list("fabcde"))


def test_rows_with_equal_normalized_keys_must_agree(tmp_path):
    columns = {"sample": ["s-1", "s_1", "s-2"], "group": ["a", "b", "c"]}
    with pytest.raises(dr.InputError, match="lines 2 and 3 both describe"):
        open_with_sheet(tmp_path, ["S.1", "S.2"], columns)


def test_invalid_sample_key_is_rejected(tmp_path):
    with pytest.raises(dr.InputError, match="no column 'sampel'. Did you mean 'sample'"):
        open_with_sheet(tmp_path, NAMES, {"sample": NAMES, "group": GROUPS}, sample_key="sampel")
    with pytest.raises(dr.InputError, match="Add --sample-sheet"):
        dr.open(np.eye(3), sample_key="sample")


def test_sample_key_is_stored_with_the_result(tmp_path, invoke_cli):
    columns = {"SampleID": NAMES, "RunOrder": RUN_ORDER, "group": GROUPS}
    data = open_with_sheet(tmp_path, NUMBERS, columns, sample_key="RunOrder")
    assert_array_equal(data.samples.annotations["group"][:], list("bdaefc"))
    flags = "--sample-sheet", "sheet.csv", "--sample-key", "RunOrder"
    assert invoke_cli("pca", "table.csv", *flags, "-k", 2, "-o", "out.zarr").returncode == 0
    summary = invoke_cli("info", "out.zarr").stdout
    assert "Sample key: column 'RunOrder'" in summary
    assert "Warnings" not in summary


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#WERT!", "n.d.", "-", "<5", "<LOD"])
def test_missing_marker_keeps_a_column_numeric(tmp_path, cell):
    data = open_with_sheet(tmp_path, NAMES, {"sample": NAMES, "rin": [7.5, 8, cell, 9, "NA", 6]})
    assert_array_equal(data.samples.annotations["rin"][:], [7.5, 8, np.nan, 9, np.nan, 6])
    with pytest.warns(dr.DimredWarning, match=f"line 4, column 'rin': '{cell}' is read as a miss"):
        dr.PCA(2).fit(data)


def test_text_cell_in_numeric_column_is_reported(tmp_path):
    data = open_with_sheet(tmp_path, NAMES, {"sample": NAMES, "age": [31, 45, "53 y", 9, 12, 60]})
    (note,) = data.notes
    assert "line 4, column 'age': '53 y' is not a plain number" in note


@pytest.mark.parametrize(
    "cells", [["0", "1", "0", "1", "0", ">2"], ["1005", "1010", "3002", "LAL5"], ["ND", "HFD"]]
)
def test_codes_stay_text(cells):
    parsed = parse_column(cells, ".")
    assert parsed.values.tolist() == cells
    assert not parsed.replaced_indices + parsed.non_numeric_indices


@pytest.mark.parametrize("separator", [",", ".", "\xa0"])
def test_thousands_separators(separator):
    cells = [cell.replace("_", separator) for cell in ("4_404_123", "643_581", "950")]
    assert parse_column(cells, ",").values.tolist() == [4_404_123, 643_581, 950]
    assert parse_column(["1,234", "5,678", "950"], ",").non_numeric_indices == [0, 1]
