"""Tests of Excel workbooks as tables and as sample sheets.

The workbooks in data/ are named after the libraries that wrote them, and hold `STORED_COUNTS`.
"""

import datetime
import re
import shutil
import sys
import zipfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dimred_dask as dr
from dimred_dask.kernels.worksheets import compute_cell_area
from dimred_dask.readers.tables import workbooks, xlsx_segments
from helpers.tables import assert_matches_frame, make_count_frame

DATA_DIRECTORY = Path(__file__).parent / "data"
COUNTS = make_count_frame()
STORED_COUNTS = pd.DataFrame(
    [[1, 20, 3.5], [4, 5, 6], [70, 8, 9], [0, 11, 2]], ["g1", "g2", "g3", "g4"], ["S1", "S2", "S3"]
)
WORKSHEET_MEMBER = "xl/worksheets/sheet1.xml"


def write_workbook(directory, cells=None, frame=COUNTS, **options):
    """Write `frame` with pandas, and then set `cells`, which are keyed by their references."""
    path = directory / "counts.xlsx"
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        frame.to_excel(writer, **options)
        for reference, value in (cells or {}).items():
            writer.book.active[reference] = value
    return path


def rewrite_worksheet(path, transform):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[WORKSHEET_MEMBER] = transform(members[WORKSHEET_MEMBER])
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.fixture(params=[500, xlsx_segments.SEGMENT_BYTES], ids=["segments", "whole"])
def segment_size(request, monkeypatch):
    monkeypatch.setattr(xlsx_segments, "SEGMENT_BYTES", request.param)


@pytest.mark.usefixtures("segment_size")
@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ({}, {}),
        ({"A1": "Counts of week 3"}, {"startrow": 2}),
        ({"C2": "Counts,\nweek 3"}, {"startrow": 30, "startcol": 2}),
        ({"C3": str(COUNTS.iloc[1, 1])}, {}),
    ],
    ids=["plain", "title", "offset", "number as text"],
)
def test_workbook_matches_zarr(tmp_path, cells, options):
    data = dr.open(write_workbook(tmp_path, cells, **options), samples="columns")
    assert_matches_frame(data, COUNTS, tmp_path)
    assert data.describe()["Worksheet"] == "Sheet1"


@pytest.mark.usefixtures("segment_size")
@pytest.mark.parametrize(
    "transform",
    [
        lambda xml: re.sub(rb' r="\w+"', b"", xml),
        lambda xml: re.sub(rb"<(/?)(\w)", rb"<\1x:\2", xml).replace(b"xmlns=", b"xmlns:x="),
        lambda xml: re.sub(rb'<dimension ref="[^"]+"', b'<dimension ref="A1:XFD1048576"', xml),
    ],
    ids=["no references", "namespace prefix", "inflated dimension"],
)
def test_xml_of_other_writers(tmp_path, transform):
    path = write_workbook(tmp_path)
    rewrite_worksheet(path, transform)
    assert_matches_frame(dr.open(path, samples="columns"), COUNTS, tmp_path)


@pytest.mark.parametrize(
    ("xml", "area"),
    [
        (b'<row r="2"><c r="A2"/><c r="C2"/></row><row r="5"><c r="B5"/></row>', 4 * 3),
        (b"<row><c/><c><v>1</v></c></row><row/><x:row><x:c/></x:row>", 3 * 2),
        (b"<row r='1'><c t='n'\nr = 'ab900'/></row><row r='2'><c r='A2'/></row>", 899 * 28),
        (b'<row r="7"><c r="XFD7"/><c/></row><cols><col/></cols><rowBreaks/>', 16_385),
        (b'<dimension ref="A1:Z9"/><row r="9"/>', 0),
    ],
)
def test_cell_area(xml, area):
    assert compute_cell_area(np.frombuffer(xml, np.uint8)) == area


def test_rows_out_of_order_stay_within_the_segment_area(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx_segments, "MAX_SEGMENT_AREA", 1000)
    path = write_workbook(tmp_path)
    rewrite_worksheet(path, lambda xml: re.sub(rb' r="([A-Z]*)20"', rb' r="\g<1>5000"', xml))
    with ExitStack() as resources:
        worksheet = workbooks.Workbook(path, None, resources).load_worksheet("Sheet1")
        load_segment = partial(worksheet.workbook.get_sheet_by_name, load_merged_cells=False)
        segments = map(load_segment, worksheet.segment_names)
        assert max(segment.height * segment.width for segment in segments) <= 1000
    data = dr.open(path, samples="columns")
    assert_matches_frame(data, COUNTS, tmp_path)

    rewrite_worksheet(path, lambda xml: xml.replace(b'r="B3"', b'r="B9000"'))
    with pytest.raises(dr.InputError, match="one row of worksheet 'Sheet1' span more than"):
        dr.open(path, samples="columns")


@pytest.mark.parametrize("decimal", [None, ","])
def test_fractions_of_any_magnitude_are_exact(tmp_path, monkeypatch, rng, decimal):
    monkeypatch.setattr(workbooks, "_BATCH_CELL_COUNT", 20)
    values = rng.normal(size=COUNTS.shape) * 10.0 ** rng.integers(-25, 25, COUNTS.shape)
    path = write_workbook(tmp_path, frame=pd.DataFrame(values, COUNTS.index, COUNTS.columns))
    data = dr.open(path, samples="columns", decimal=decimal, value_columns="S")
    expected = pd.read_excel(path, index_col=0, engine="openpyxl").to_numpy(float)
    assert_array_equal(data.source._array[:], expected)


def test_numeric_cells_are_exact_and_unambiguous(tmp_path):
    frame = pd.DataFrame(
        [[1.234, 5, 0], [12.345, 7, 1], [3, 2.125, 9]], [7157, 672, 1], [101, 102, 103]
    )
    data = dr.open(write_workbook(tmp_path, frame=frame), samples="columns")
    assert_matches_frame(data, frame.rename(index=str, columns=str), tmp_path)


def test_numeric_labels_are_not_padded(tmp_path):
    frame = pd.DataFrame([[1.234, 5], [12.345, 7], [3, 2.125]], [101.125, 230.5, 7], [0.125, 2])
    path = write_workbook(tmp_path, {"A1": "Areas"}, frame.rename_axis("id"), startrow=1)
    data = dr.open(path, samples="columns")
    assert data.sample_names.tolist() == ["0.125", "2"]
    assert data.feature_names.tolist() == ["101.125", "230.5", "7"]
    assert_array_equal(data.source._array[:], frame.to_numpy())


def test_numbers_in_an_annotation_column_are_not_padded(tmp_path):
    frame = pd.DataFrame({"dose": ["low", 0.125, 2], "s1": [1.234, 5, 3], "s2": [4, 7, 2.125]})
    path = write_workbook(tmp_path, frame=frame.set_axis(["g1", "g2", "g3"]).rename_axis("gene"))
    data = dr.open(path, samples="columns", value_columns=r"^s\d")
    assert data.features.annotations["dose"][:].tolist() == ["low", "0.125", "2"]
    assert_array_equal(data.source._array[:], frame[["s1", "s2"]].to_numpy())


@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize("has_names", [False, True])
def test_three_decimals_in_the_first_value_cell_are_not_thousands(tmp_path, has_header, has_names):
    frame = pd.DataFrame([[1.234, 5, 4], [6, 7, 8], [6, 2, 9]], ["g1", "g2", "g3"], list("abc"))
    path = write_workbook(tmp_path, frame=frame, header=has_header, index=has_names)
    data = dr.open(path, samples="columns")
    assert_array_equal(data.source._array[:], frame.to_numpy())


def test_numeric_cell_is_not_rescaled_by_text_with_decimal_comma(tmp_path):
    frame = pd.DataFrame({"a": [1.234, 6, 3], "b": ["2,5", "7,5", "1,5"]})
    with pytest.raises(dr.InputError, match="not a number with the decimal mark ','"):
        dr.open(write_workbook(tmp_path, frame=frame, index=False), samples="columns")


@pytest.mark.parametrize(
    "keys", [("1e-05", "1.5e-07"), ("1E-05", "1.5E-07"), ("0.00001", "1.5e-7")]
)
def test_small_numeric_names_match_a_text_sheet(tmp_path, keys):
    frame = COUNTS.iloc[:, :3].set_axis([1e-5, 1.5e-7, 0.125], axis=1).rename_axis("gene")
    sheet_path = tmp_path / "sheet.csv"
    sheet_path.write_text(f"sample,group\n0.125,c\n{keys[1]},b\n{keys[0]},a\n")
    data = dr.open(write_workbook(tmp_path, frame=frame), sample_sheet=sheet_path)
    assert data.samples.annotations["group"][:].tolist() == ["a", "b", "c"]


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_three_decimals_in_a_sample_sheet_are_not_thousands(tmp_path, decimal):
    doses = np.arange(COUNTS.shape[1]) + 1.125
    sheet_path = tmp_path / "sheet.xlsx"
    pd.DataFrame({"dose": doses, "sample": COUNTS.columns}).to_excel(sheet_path, index=False)
    data = dr.open(write_workbook(tmp_path), sample_sheet=sheet_path, decimal=decimal)
    assert_array_equal(data.samples.annotations["dose"][:], doses)


def test_text_cells_are_kept_verbatim(tmp_path):
    names = ["100%s", "null", "a],[b", '5"', "1.0", "x\ty"]
    frame = COUNTS.iloc[: len(names)].set_axis(names)
    data = dr.open(write_workbook(tmp_path, frame=frame), samples="columns")
    assert data.feature_names.tolist() == names


def test_text_with_decimal_comma_requires_decimal(tmp_path):
    frame = COUNTS + 0.25
    path = write_workbook(tmp_path, {"B2": str(frame.iloc[0, 0]).replace(".", ",")}, frame)
    with pytest.raises(dr.InputError, match=r"line 2, column 2 \(S0\).*--decimal"):
        dr.open(path, samples="columns")
    assert_matches_frame(dr.open(path, samples="columns", decimal=","), frame, tmp_path)


def test_text_with_thousands_separator_requires_decimal(tmp_path):
    frame = COUNTS.map(lambda count: count if count < 1000 else f"{count:,}".replace(",", "."))
    path = write_workbook(tmp_path, frame=frame)
    with pytest.raises(dr.InputError, match="may separate thousands.*--decimal"):
        dr.open(path, samples="columns")
    assert_matches_frame(dr.open(path, samples="columns", decimal=","), COUNTS, tmp_path)


def test_worksheet_is_selected_by_layer(tmp_path):
    path = tmp_path / "study.xlsx"
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        (2 * COUNTS).to_excel(writer, sheet_name="scaled")
        COUNTS.to_excel(writer, sheet_name="raw & final")
        writer.book.create_sheet("empty")
        pd.Series(["Counts of week 3", "Do not edit."]).to_excel(
            writer, sheet_name="notes", index=False
        )
    with pytest.raises(dr.InputError, match="worksheets: scaled, raw & final. Select .* --layer"):
        dr.open(path, samples="columns")
    with pytest.raises(dr.InputError, match="no worksheet 'scale'.*Did you mean 'scaled'"):
        dr.open(path, samples="columns", layer="scale")
    data = dr.open(path, samples="columns", layer="raw & final")
    assert_matches_frame(data, COUNTS, tmp_path)

    model = dr.PCA(2).fit(data)
    for new_path in path, write_workbook(tmp_path):
        np.testing.assert_allclose(model.transform(new_path), model.scores_)

    workbook = openpyxl.load_workbook(path)
    workbook["scaled"].sheet_state = "hidden"
    workbook.save(path)
    assert_matches_frame(dr.open(path, samples="columns"), COUNTS, tmp_path)


@pytest.mark.parametrize("epoch", [datetime.datetime(1899, 12, 30), datetime.datetime(1904, 1, 1)])
def test_gene_names_that_became_dates_are_reported(tmp_path, epoch):
    path = write_workbook(tmp_path)
    workbook = openpyxl.load_workbook(path)
    workbook.epoch = epoch
    workbook.active["A3"] = datetime.date(2024, 9, 2)
    workbook.save(path)
    data = dr.open(path, samples="columns")
    with pytest.warns(dr.DimredWarning, match="1 feature name.* dates, such as '2024-09-02'"):
        assert_matches_frame(data, COUNTS.rename({"g1": "2024-09-02"}), tmp_path)


@pytest.mark.usefixtures("segment_size")
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"C30": "=B30+1"}, "worksheet 'Sheet1': cell C30 has a formula whose result was never"),
        ({"C30": "#DIV/0!"}, r"line 30, column 3 \(S1\): '#DIV/0!' is not a number"),
        ({"C30": datetime.date(2024, 5, 1)}, "line 30, column 3 .*'2024-05-01' is not a number"),
        ({"C30": None}, "line 30, column 3 .*missing"),
        ({"XFD1048576": 1}, "line 1048576 has 16384 cell"),
    ],
)
def test_invalid_cell_is_located(tmp_path, cells, message):
    with pytest.raises(dr.InputError, match=f"counts.xlsx.*{message}"):
        dr.PCA(2).fit(dr.open(write_workbook(tmp_path, cells), samples="columns"))


def test_formula_may_yield_empty_text(tmp_path):
    path = write_workbook(tmp_path, {"H3": '=""'})
    rewrite_worksheet(path, lambda xml: xml.replace(b'r="H3"', b'r="H3" t="str"'))
    assert_matches_frame(dr.open(path, samples="columns"), COUNTS, tmp_path)
    rewrite_worksheet(path, lambda xml: re.sub(rb"<v ?/>|<v></v>", b"", xml))
    with pytest.raises(dr.InputError, match="cell H3 has a formula whose result was never"):
        dr.open(path, samples="columns")


def test_formulas_need_stored_results(tmp_path):
    path = DATA_DIRECTORY / "xlsxwriter.xlsx"
    data = dr.open(path, samples="columns", layer="computed")
    assert_matches_frame(data, STORED_COUNTS, tmp_path)
    with pytest.raises(dr.InputError, match="cell C3 has a formula whose result was never"):
        dr.open(path, samples="columns", layer="placeholders")


def test_binary_workbook_holds_counts_and_sample_sheet(tmp_path):
    path = shutil.copy(DATA_DIRECTORY / "xlwt.xls", tmp_path / "misnamed.xlsx")
    with pytest.raises(dr.InputError, match="counts, samples. Select one with --sample-worksheet"):
        dr.open(path, layer="counts", sample_sheet=path)
    data = dr.open(path, layer="counts", sample_sheet=path, sample_worksheet="samples")
    assert_matches_frame(data, STORED_COUNTS, tmp_path)
    assert data.samples.annotations["group"].tolist() == ["control", "control", "treated"]


@pytest.mark.usefixtures("segment_size")
def test_workbook_as_sample_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    worksheet = workbook.active
    worksheet.append(["Samples of the study"])
    worksheet.append([None, "sample", "group", "rin", "extracted", "batch"])
    for index, name in enumerate(COUNTS):
        date = datetime.date(2024, 3, 1 + index // 3)
        worksheet.append([None, name, "ab"[index // 3], 7.125 + index, date, index % 2])
    worksheet.merge_cells("C3:C5")
    worksheet["D4"] = "#DIV/0!"
    workbook.save(tmp_path / "sheet.xlsx")
    data = dr.open(write_workbook(tmp_path), sample_sheet=tmp_path / "sheet.xlsx")
    annotations = data.samples.annotations
    assert annotations["group"].tolist() == list("aaabbb")
    assert_array_equal(annotations["rin"], [7.125, np.nan, 9.125, 10.125, 11.125, 12.125])
    assert annotations["extracted"].tolist() == ["2024-03-01"] * 3 + ["2024-03-02"] * 3
    assert annotations["batch"].dtype.kind == "i"
    (note,) = data.notes
    assert "line 4, column 'rin': '#DIV/0!' is read as a missing value" in note


@pytest.mark.parametrize("suffix", [".xls", ".xlsx"])
def test_text_with_suffix_of_workbook(tmp_path, suffix):
    COUNTS.to_csv(tmp_path / f"counts{suffix}", sep="\t")
    (tmp_path / f"sheet{suffix}").write_text("sample\tgroup\n" + "\ta\n".join([*COUNTS, ""]))
    data = dr.open(tmp_path / f"counts{suffix}", sample_sheet=tmp_path / f"sheet{suffix}")
    assert_matches_frame(data, COUNTS, tmp_path)


@pytest.mark.parametrize(
    ("module", "constant", "name"),
    [
        (xlsx_segments, "MAX_WORKSHEET_BYTES", "xlsxwriter.xlsx"),
        (xlsx_segments, "MAX_SHARED_BYTES", "xlsxwriter.xlsx"),
        (workbooks, "MAX_XLS_BYTES", "xlwt.xls"),
    ],
)
def test_size_limits_are_stated(monkeypatch, module, constant, name):
    monkeypatch.setattr(module, constant, 100)
    with pytest.raises(dr.InputError, match=f"{name} .* the limit of 100"):
        dr.open(DATA_DIRECTORY / name)


@pytest.mark.parametrize("name", ["xlsxwriter.xlsx", "xlwt.xls"])
def test_truncated_workbook_is_rejected(tmp_path, name):
    (tmp_path / name).write_bytes((DATA_DIRECTORY / name).read_bytes()[:3000])
    with pytest.raises(dr.InputError, match=f"{name} cannot be read"):
        dr.open(tmp_path / name)


def test_empty_workbook_is_rejected(tmp_path):
    openpyxl.Workbook().save(tmp_path / "empty.xlsx")
    with pytest.raises(dr.InputError, match="empty.xlsx has no worksheet with"):
        dr.open(tmp_path / "empty.xlsx")


def test_import_error_names_the_excel_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(dr.DimredError, match=r"dimred-dask\[excel\]"):
        dr.open(DATA_DIRECTORY / "xlwt.xls")
