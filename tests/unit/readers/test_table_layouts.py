"""Tests of number formats, missing values and the options that override a table's layout."""

import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dimred_dask as dr
from dimred_dask.readers.tables import body
from helpers.common import allow_warning
from helpers.tables import assert_matches_frame, make_count_frame

COUNTS = make_count_frame()


def open_text(directory, text, **options):
    (directory / "table.txt").write_text(text)
    return dr.open(directory / "table.txt", samples="columns", **options)


def format_table(frame, number_format, group_mark, decimal_mark, separator):
    marks = str.maketrans({",": group_mark, ".": decimal_mark})
    return frame.map(lambda value: format(value, number_format).translate(marks)).to_csv(
        sep=separator
    )


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("marks", [",.", ".,", " ,", "\u202f,", "'."])
def test_thousands_separator_with_decimal_mark(tmp_path, separator, marks):
    frame = COUNTS - 1000.25
    data = open_text(tmp_path, format_table(frame, ",.2f", *marks, separator))
    assert_matches_frame(data, frame, tmp_path)


@pytest.mark.parametrize(
    ("marks", "separator"), [(",.", ","), (",.", "\t"), (".,", ";"), (".,", "\t")]
)
def test_decimal_resolves_ambiguous_numbers(tmp_path, marks, separator):
    text = format_table(COUNTS, ",", *marks, separator)
    with pytest.raises(dr.InputError, match="line 2: in .* may separate thousands.*--decimal"):
        open_text(tmp_path, text)
    assert_matches_frame(open_text(tmp_path, text, decimal=marks[1]), COUNTS, tmp_path)
    fractions = COUNTS.where(COUNTS < 1000, COUNTS / 1000)
    assert_matches_frame(open_text(tmp_path, text, decimal=marks[0]), fractions, tmp_path)
    millions = 1000 * COUNTS
    data = open_text(tmp_path, format_table(millions, ",", *marks, separator))
    assert_matches_frame(data, millions, tmp_path)


@pytest.mark.parametrize(
    ("cell", "value"), [("1,5", 1.5), ("1.5", 1.5), ("1.234,5", 1234.5), ("1.234", None)]
)
def test_first_mark_may_follow_the_head(tmp_path, monkeypatch, cell, value):
    monkeypatch.setattr(body, "BATCH_CELL_COUNT", 70)
    frame = (make_count_frame(400) % 1000).astype(object)
    frame.iloc[[350, 390], 2] = cell
    text = frame.to_csv(sep=";")
    if value is None:
        with pytest.raises(dr.InputError, match="line 352: in '1.234'.*--decimal"):
            open_text(tmp_path, text)
    else:
        frame.iloc[[350, 390], 2] = value
        assert_matches_frame(open_text(tmp_path, text), frame, tmp_path)


@pytest.mark.parametrize("cell", ["1,5", "1,2345", "1234,567", "0,123", "1.5,000"])
def test_misplaced_thousands_separator_is_rejected(tmp_path, cell):
    with pytest.raises(dr.InputError, match=f"line 3, column 2 .*'{cell}' is not a number"):
        open_text(tmp_path, f"gene\ta\tb\ng1\t1,234.5\t2\ng2\t{cell}\t4", decimal=".")


@pytest.mark.parametrize(("separator", "option"), [(":", ":"), ("\t", "tab"), ("\t", r"\t")])
def test_separator_overrides_detection(tmp_path, separator, option):
    frame = COUNTS.rename(lambda name: f"{name},1,2")
    text = frame.to_csv(sep=separator)
    assert_matches_frame(open_text(tmp_path, text, separator=option), frame, tmp_path)
    with pytest.raises(dr.InputError, match="--separator"):
        open_text(tmp_path, COUNTS.to_csv(sep=separator), separator=";")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"separator": "::"}, "--separator .* must be"),
        ({"decimal": ";"}, "--decimal .* must be"),
        ({"index_column": "genes"}, "no column 'genes'. Did you mean 'gene'"),
    ],
)
def test_invalid_option_is_rejected(tmp_path, options, message):
    with pytest.raises(dr.InputError, match=message):
        open_text(tmp_path, COUNTS.to_csv(), **options)


def test_index_column_selects_row_names(tmp_path):
    frame = COUNTS.assign(code=np.arange(len(COUNTS))[::-1] + 500)
    expected = COUNTS.set_axis(frame.code.astype(str))
    data = open_text(tmp_path, "a,b,c,d,e,f,g\n" + frame.to_csv(), index_column="code")
    assert_matches_frame(data, expected, tmp_path)
    assert list(data.features.annotations) == ["gene"]
    assert_matches_frame(dr.open(frame, samples="columns", index_column="code"), expected, tmp_path)
    gct = "#1.2\n2\t2\nName\tDescription\ta\tb\ng1\tX\t1\t2\ng2\tY\t3\t4"
    assert open_text(tmp_path, gct, index_column="Description").feature_names.tolist() == ["X", "Y"]


@pytest.mark.parametrize(
    ("text", "options", "shape"),
    [
        ("ACTB,5,3\nNAT2,1,2\nTP53,3,4", {"index_column": "ACTB"}, (2, 2)),
        ("ACTB,5,3\nNAT2,1,2\nTP53,3,4", {"index_column": "column1"}, (2, 3)),
        ("TP53,MYC\n15,27\n38,49", {"index_column": "TP53"}, (1, 2)),
        ("S1,S2,\ng1,5,3\ng2,1,2", {"index_column": "S1"}, (2, 2)),
        ("TP53,MYC\n15,27\n38,49", {"value_columns": "."}, (2, 2)),
    ],
)
@allow_warning("has no header")
def test_option_in_message_resolves_ambiguity(tmp_path, text, options, shape):
    ((name, value),) = options.items()
    with pytest.raises(dr.InputError, match=f"{name}=.*'{value}'"):
        open_text(tmp_path, text)
    assert open_text(tmp_path, text, **options).shape == shape


def test_leading_empty_columns_are_ignored(tmp_path):
    lines = ["Counts", *COUNTS.to_csv().splitlines()]
    data = open_text(tmp_path, "".join(f",,{line}\n" for line in lines))
    assert_matches_frame(data, COUNTS, tmp_path)


def test_gzip_is_recognized_by_content(tmp_path):
    (tmp_path / "download").write_bytes(gzip.compress(COUNTS.to_csv().encode()))
    COUNTS.to_csv(tmp_path / "plain.csv.gz", compression=None)
    for name in "download", "plain.csv.gz":
        assert_matches_frame(dr.open(tmp_path / name, samples="columns"), COUNTS, tmp_path)


@pytest.mark.parametrize("marker", ["", "NA", "NaN", "#N/A"])
@pytest.mark.parametrize(
    "csv_options",
    [{"sep": "\t"}, {"index_label": False}, {"index_label": "#gene"}, {"sep": ";", "decimal": ","}],
    ids=["tabs", "R", "comment character", "decimal comma"],
)
def test_missing_values_are_read_as_nan(tmp_path, rng, marker, csv_options):
    frame = np.log2(make_count_frame(400)).round(3 if csv_options.get("sep") == "\t" else 2)
    frame = frame.mask(rng.random(frame.shape) < 0.6)
    frame.iloc[0, 1:] = frame.iloc[:350, 2] = frame.iloc[5] = np.nan
    data = open_text(tmp_path, frame.to_csv(na_rep=marker, **csv_options))
    assert data.sample_names.tolist() == list(frame.columns)
    assert_array_equal(data.source._array[:], frame)


def test_gene_names_that_became_dates_are_reported(tmp_path):
    frame = COUNTS.rename({"g1": "1-Mar", "g2": "Sep-02", "g3": "Oct-4", "g4": "HLA-A"})
    (note,) = open_text(tmp_path, frame.to_csv()).notes
    assert "2 feature name(s) are dates, such as '1-Mar'" in note
    days = pd.date_range("2024-01-01", periods=len(COUNTS))
    assert not open_text(tmp_path, COUNTS.set_axis(days).to_csv()).notes
