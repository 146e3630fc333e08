"""Tests of sample sheets from R, from sequencing pipelines and from DataFrames."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dimred_dask as dr
from helpers.tables import make_count_frame

COUNTS = make_count_frame(sample_count=4)
SHEET = pd.DataFrame(
    {"sample": COUNTS.columns, "group": list("aabb"), "rin": [8.1, np.nan, 9, 7.5]}
)
LANES = SHEET.loc[SHEET.index.repeat(2)].reset_index(drop=True).assign(lane=[1, 2] * 4)


def open_with_text(directory, text, **options):
    (directory / "sheet.csv").write_text(text)
    return open_with_sheet(directory / "sheet.csv", **options)


def open_with_sheet(sheet, **options):
    return dr.open(COUNTS, samples="columns", sample_sheet=sheet, **options)


def assert_matches_sheet(data):
    assert data.samples.annotations["group"][:].tolist() == list("aabb")
    assert_array_equal(data.samples.annotations["rin"][:], SHEET.rin)
    assert not data.notes


@pytest.mark.parametrize("separator", ";\t")
@pytest.mark.parametrize("has_row_names", [False, True])
def test_decimal_commas_are_not_separators(tmp_path, separator, has_row_names):
    text = SHEET.to_csv(sep=separator, decimal=",", na_rep="NA", quoting=2, index=has_row_names)
    assert_matches_sheet(open_with_text(tmp_path, text.replace('"NA"', "NA")))


@pytest.mark.parametrize(
    "cells", [["1,234.5", "12", "2,000", "0.25"], ["1.234,5", "12", "2.000", "0,25"]]
)
def test_thousands_separator_with_decimal_mark(tmp_path, cells):
    data = open_with_text(tmp_path, SHEET.assign(dose=cells).to_csv(index=False))
    assert data.samples.annotations["dose"].tolist() == [1234.5, 12, 2000, 0.25]


def test_decimal_resolves_ambiguous_column(tmp_path):
    text = SHEET.assign(dose=["1,234", "12", "2,000", "5,125"]).to_csv(sep="\t", index=False)
    (note,) = open_with_text(tmp_path, text).notes
    assert "--decimal" in note
    for decimal, expected in (".", [1234, 12, 2000, 5125]), (",", [1.234, 12, 2, 5.125]):
        data = open_with_text(tmp_path, text, decimal=decimal)
        assert_matches_sheet(data)
        assert data.samples.annotations["dose"].tolist() == expected


def test_ambiguous_decimal_point_in_semicolon_separated_sheet_is_reported(tmp_path):
    text = SHEET.assign(reads=["12.345", "950", "2.000", "5.125"]).to_csv(sep=";", index=False)
    (note,) = open_with_text(tmp_path, text).notes
    assert "column 'reads': in '12.345', the '.' is read as a decimal mark" in note
    data = open_with_text(tmp_path, text, decimal=",")
    assert_matches_sheet(data)
    assert data.samples.annotations["reads"].tolist() == [12345, 950, 2000, 5125]


def test_equal_looking_labels_are_one_group(tmp_path):
    labels = ["né e", "ne\N{COMBINING ACUTE ACCENT} e", "né\N{NO-BREAK SPACE}e", " né e "]
    data = open_with_text(tmp_path, SHEET.assign(group=labels).to_csv(index=False))
    assert set(data.samples.annotations["group"].tolist()) == {"né e"}


@pytest.mark.parametrize(
    "frame",
    [
        LANES,
        LANES.sort_values("lane"),
        LANES.assign(group=LANES.group.where(LANES.lane == 1)),
        LANES.drop(columns="lane").assign(fastq_1=[f"{index}.fq.gz" for index in range(8)]),
        LANES.drop(index=[1, 3, 5]),
    ],
    ids=["lanes", "sorted by lane", "blank repeats", "read files", "one repeated sample"],
)
def test_rows_of_lanes_are_merged(tmp_path, frame):
    assert_matches_sheet(open_with_text(tmp_path, frame.to_csv(index=False)))
    assert_matches_sheet(open_with_sheet(frame))


def test_properties_of_lanes_are_joined(tmp_path):
    data = open_with_text(tmp_path, LANES.assign(reads=range(100, 108)).to_csv(index=False))
    assert data.samples.annotations["lane"].tolist() == ["1;2"] * 4
    assert data.samples.annotations["reads"][0] == "100;101"
    (note,) = data.notes
    assert "column(s) reads differ between the runs" in note


def test_lanes_must_agree_on_their_sample(tmp_path):
    with pytest.raises(dr.InputError, match="lines 4 and 5 both describe 'S1'.*differ in 'group'"):
        open_with_text(tmp_path, LANES.assign(group=list("aaabbbbb")).to_csv(index=False))
    with pytest.raises(dr.InputError, match="differ in 'visit'"):
        open_with_text(tmp_path, LANES.rename(columns={"lane": "visit"}).to_csv(index=False))


def test_illumina_sections_are_skipped(tmp_path):
    header = "[Header]\n" + "Key,value\n" * 20 + "[BCLConvert_Data]\n"
    text = header + LANES.to_csv(index=False) + "[Cloud_Data]\nKey,value\n"
    assert_matches_sheet(open_with_text(tmp_path, text))


@pytest.mark.parametrize(
    "frame",
    [
        SHEET,
        SHEET[::-1],
        SHEET.set_index("sample"),
        SHEET.set_index("sample", drop=False),
        SHEET.set_index("sample").rename_axis(None),
        SHEET.set_index(["group", "sample"]),
        SHEET.convert_dtypes(),
        SHEET.astype(object),
    ],
    ids=["column", "reversed", "index", "both", "unnamed", "levels", "nullable", "objects"],
)
def test_dataframe_as_sample_sheet(frame):
    data = open_with_sheet(frame)
    assert_matches_sheet(data)
    assert sorted(data.samples.annotations) == ["group", "rin"]


def test_dataframe_keeps_its_types():
    frame = SHEET.assign(batch=pd.Categorical([1, 2, 1, 2]), code=list("1234"), age=[3, 4, 5, 6])
    data = open_with_sheet(frame[1:])
    annotations = {title: column[:] for title, column in data.samples.annotations.items()}
    assert annotations["batch"].tolist() == ["", "2", "1", "2"]
    assert annotations["code"].tolist() == ["", "2", "3", "4"]
    assert_array_equal(annotations["age"], [np.nan, 4, 5, 6])
    assert data.notes == ("1 sample(s) are not in sample_sheet: S0",)


def test_fingerprint_depends_on_dataframe(tmp_path):
    COUNTS.to_csv(tmp_path / "counts.csv")
    fingerprints = [
        dr.open(tmp_path / "counts.csv", sample_sheet=frame).fingerprinter()
        for frame in (SHEET, SHEET.copy(), SHEET.assign(group=list("abab")))
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize(
    ("sheet", "options", "message"),
    [
        (SHEET[:0], {}, "needs a row for each sample"),
        (SHEET[["sample", "group", "group"]], {}, "several columns named 'group'"),
        (SHEET[["group"]], {}, "No column of sample_sheet names the samples"),
        (SHEET, {"sample_worksheet": "a"}, "not a workbook"),
        ({"sample": ["S0"]}, {}, "must be a path or a DataFrame, got dict"),
    ],
)
def test_invalid_sheet_object_is_rejected(sheet, options, message):
    with pytest.raises(dr.InputError, match=message):
        open_with_sheet(sheet, **options)


def open_with_dates(directory, cells):
    data = open_with_text(directory, SHEET.assign(date=cells).to_csv(index=False))
    return data.samples.annotations["date"][:].tolist(), data.notes


@pytest.mark.parametrize(
    "spelling",
    [
        "2024/3/4", "20240304", "4.3.2024", "04-Mar-24", "4MAR2024", "March 4th, 2024",
        "2024-03-04 00:00:00", "45355",
    ],
)  # fmt: skip
def test_spellings_of_one_date_form_one_group(tmp_path, spelling):
    dates, (note,) = open_with_dates(tmp_path, [spelling, "2024-03-04", "2024-04-03", "pending"])
    assert dates == ["2024-03-04", "2024-03-04", "2024-04-03", "pending"]
    assert f"'{spelling}' is read as '2024-03-04'" in note


@pytest.mark.parametrize(
    ("cells", "expected_first"),
    [
        (["3/4/24", "03/04/2024", "04/03/2024", "05/03/2024"], "03/04/2024"),
        (["2024-03-04", "03/04/2024", "03/25/2024", "04/03/2024"], "03/04/2024"),
        (["2024-03-04", "03/04/2024", "25/03/2024", "04/03/2024"], "04/03/2024"),
        (["25/03/2024", "03/25/2024", "03/25/2024", "03/26/2024"], "03/25/2024"),
    ],
)
def test_order_of_day_and_month_follows_other_cells(tmp_path, cells, expected_first):
    dates, notes = open_with_dates(tmp_path, cells)
    assert dates == [expected_first, *cells[1:]]
    assert len(notes) == 1


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-03-04", "03/04/2024", "2024-03-04", "2024-05-06"],
        ["04/03/2024", "03/04/2024", "25/03/2024", "03/26/2024"],
    ],
)
def test_ambiguous_dates_are_reported(tmp_path, cells):
    dates, (note,) = open_with_dates(tmp_path, cells)
    assert dates == cells
    assert f"'{cells[0]}' and '{cells[1]}' may be the same date" in note


@pytest.mark.parametrize(
    "cells",
    [
        ["03/04/2024", "04/03/2024", "03/04/2024", ""],
        ["03-04-05", "05-04-03", "04-03-05", "31-02-24"],
        ["1_13_10", "13_1_10", "1_2_10", "2_1_10"],
        ["2024-03-04 09:00", "2024-03-04 15:00", "2024-03-04", "2023-03-04"],
    ],
)
def test_distinct_dates_are_unchanged(tmp_path, cells):
    assert open_with_dates(tmp_path, cells) == (cells, ())


def test_date_spellings_in_a_frame_form_one_group():
    data = open_with_sheet(SHEET.assign(date=["2024-03-04"] * 3 + ["4 Mar 2024"]))
    assert data.samples.annotations["date"][:].tolist() == ["2024-03-04"] * 4
