"""Tests of expression tables and sample sheets."""

import gzip
import io
import tracemalloc
from decimal import Decimal
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.parser_threads import limit_parser_threads
from dimred_dask.readers.tables import body
from dimred_dask.readers.tables.layout import TableLayout
from dimred_dask.readers.tables.numbers import NumberFormat
from helpers.common import (
    allow_dominant_samples,
    allow_raw_counts,
    allow_warning,
    assert_models_close,
    compute_reference_pca,
)

GENES = ["NA", "7157", "SEPT2", "a b", "007"]
SAMPLES = ["01005", "2", "x"]
VALUES = np.array([[1.5, 20, 3], [4, 0.25, 6], [7, 8, 1e-5], [10, 1100, 12], [0, 0, 5]])
FRAME = pd.DataFrame(VALUES, pd.Index(GENES, name="gene"), SAMPLES)


def open_text(directory, text, name="table.csv", **options):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return dr.open(directory / name, **options)


def assert_matrix_equal(data, values=VALUES, genes=GENES, samples=SAMPLES):
    assert (list(data.feature_names), list(data.sample_names)) == (genes, samples)
    assert_allclose(np.matmul(*map(np.asarray, dr.qr(data))), np.transpose(values), atol=1e-9)


DIALECTS = {
    "plain": FRAME.to_csv(),
    "tabs": FRAME.to_csv(sep="\t"),
    "pandas": FRAME.rename_axis(None).to_csv(),
    "R": FRAME.to_csv(index_label=False, quoting=2),
    "write.table": FRAME.to_csv(index_label=False, quoting=2, sep=" "),
    "German Excel": "\ufeffsep=;\r\n" + FRAME.to_csv(sep=";", decimal=",", lineterminator="\r\n"),
    "quoted decimal commas": FRAME.to_csv(decimal=","),
    "old Mac": FRAME.to_csv(lineterminator="\r"),
    "title": "Counts, week 3\n\n" + FRAME.to_csv(sep="\t"),
    "padded title": "Counts of 2027,,,\n,,,\n" + FRAME.to_csv() + ",,,\n\n",
    "comments": "# made by a tool, version 2\n#" + FRAME.to_csv(),
    "blank rows": FRAME.to_csv(lineterminator="\n\n"),
    "trailing empty columns": FRAME.to_csv(lineterminator="\n").replace("\n", ",,\n"),
    "spaces": FRAME.to_csv().replace(",", " , "),
    "names last": FRAME.assign(name=GENES).to_csv(index=False),
    "row numbers": FRAME.reset_index().set_axis([1, 2, 5, 10, 11]).to_csv(),
    "ranges": FRAME.assign(seqnames=1, start=5, end=9, width=5).to_csv(),
    "descriptions": FRAME.assign(note="x, y").to_csv(),
    "totals": FRAME.assign(Total=FRAME.sum(axis=1)).to_csv() + "Total,1,2,3,6\n",
}


@pytest.mark.parametrize("dialect", DIALECTS)
@allow_warning("the row 'Total' is skipped")
def test_dialects_give_the_same_matrix(tmp_path, dialect):
    assert_matrix_equal(open_text(tmp_path, DIALECTS[dialect], samples="columns"))
    if dialect == "ranges":
        return
    compressed = gzip.compress(DIALECTS[dialect].encode())
    assert_matrix_equal(
        open_text(tmp_path, compressed, "TABLE.TXT.GZ", samples="rows"), VALUES.T, SAMPLES, GENES
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gene,a,b\ng1,1,2\ng2,3,oops\ng3,1,1", "line 3.*'oops' is not a number"),
        ("gene,a,b\ng1,1,2\ng2,3\ng3,1,1", "line 3 has 2 cell"),
        ("gene,a,b\ng1,1,2\ng2,3,4,5\ng3,1,1", "line 3 has 4 cell"),
        ("gene\ta\tb\ng1\t1,234\t2\ng2\t3\t12,000", "line 2: in '1,234'.*thousands"),
        ("gene;a;b\ng1;1.234;2\ng2;3;12", "line 2: in '1.234'.*thousands"),
        ("gene;a;b\ng1;1,5;2\ng2;3.5;12", "'1,5' is not a number"),
        ("ACTB,5,3\nNAT2,1,2\nTP53,3,4", "could be a header or a row"),
        ("gene\ta\tb\ng1\t1.234\t2\ng2\t3\t12", "line 2: in '1.234'.*thousands"),
        ("TP53,MYC\n15,27\n38,49", "'TP53' could hold names or values"),
        ("gene,a,b\n", "no rows"),
        ("#1.2\n1\t1\nName\tDescription\ng1\tx\t1", "line 3: the header names no samples"),
        ("", "no rows"),
        ("gene,a\ng1,x\ng2,y", "no column of numbers"),
        ("gene,a,b\nÄ,1,2".encode("utf-16"), "not UTF-8"),
        ("#1.2\n3\t2\nName\tDescription\ta\tb\ng1\tx\t1\t2\ng2\tx\t1\t2", "truncated"),
        (
            '!Series_title\t"x"\n!series_matrix_table_begin\n"ID_REF"\t"GSM1"\n!series_matrix_table_end',
            "empty table",
        ),
        ('!Series_title\t"x"\n!series_matrix_table_begin\n"ID_REF"\t"GSM1"\n1\t2\n', "truncated"),
    ],
)
def test_malformed_table_reports_cause(tmp_path, text, message):
    with pytest.raises(dr.InputError, match=f"table.csv.*{message}"):
        open_text(tmp_path, text, samples="columns")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gene,a,b\ng1,1,2\ng2,3,\ng3,1,1", r"line 3, column 3 \(b\): the value is missing"),
        ("gene,a,b\ng1,1,2\ng2,NaN,1\ng3,1,1", "line 3, column 2 .*missing"),
        ('gene,a,b\n"g\n1",1,2\n\ng2,1,#N/A\ng3,NA,1', r"line 5, column 3 .*missing \('#N/A'\)"),
    ],
)
def test_first_missing_value_is_reported_by_a_fit(tmp_path, text, message):
    data = open_text(tmp_path, text, samples="columns")
    with pytest.raises(dr.InputError, match=f"table.csv, {message}.*--missing"):
        dr.PCA(1).fit(data)


@pytest.mark.parametrize(
    ("text", "genes", "samples"),
    [
        ("gene,1,2\n10,5,6\n20,7,8", ["10", "20"], ["1", "2"]),
        (",0,1\n0,5,6\n1,7,8", ["0", "1"], ["0", "1"]),
        ("1,2\n10,5,6\n20,7,8", ["10", "20"], ["1", "2"]),
        ("Locus,101,102\nE1,5,6\nE2,7,8", ["E1", "E2"], ["101", "102"]),
        ("gene_id,0,0\nE1,5,6\nE2,7,8", ["E1", "E2"], ["0", "0"]),
        ("BID,MYC\n5.0,6\n7.0,8", None, ["BID", "MYC"]),
        ("sample_A,sample_B\n5,6\n7,8", None, ["sample_A", "sample_B"]),
        (",GeneID,a,b\n0,10,5,6\n1,20,7,8", ["10", "20"], ["a", "b"]),
        ("s1,s2\n5,6\n7,8", None, ["s1", "s2"]),
        ("E1,5,6\nE2,7,8", ["E1", "E2"], None),
    ],
)
@allow_warning("has no header")
def test_numeric_identifiers(tmp_path, text, genes, samples):
    data = open_text(tmp_path, text, samples="columns")
    assert [
        None if names is None else list(names) for names in (data.feature_names, data.sample_names)
    ] == [genes, samples]
    assert_allclose(dr.gram(data), [[61, 83], [83, 113]])


@pytest.mark.parametrize(
    "text",
    [
        "# Program:featureCounts\nGeneid\tChr\tStart\tEnd\tStrand\tLength\ta\tb\ng1\t1\t5\t9\t+\t5\t1\t2\ng2\t1;1\t7;9\t8;12\t-;-\t6\t3\t4",
        "#1.2\n2\t2\nNAME\tDescription\ta\tb\ng1\t7\t1\t2\ng2\t\t3\t4",
        "#1.3\n2\t2\t2\t1\nid\tx\ty\ta\tb\nsex\tna\tna\tF\tM\ng1\t7\t7\t1\t2\ng2\t8\t8\t3\t4",
        "gene_id\tgene_name\ta\tb\ng1\t17\t1.0\t2\ng2\t18\t3\t4",
        "gene\ta\tb\ng1\t1\t2\ng2\t3\t4\n__no_feature\t9\t9\n__ambiguous\t9\t9",
        '!Sample_title\t"one"\t"two"\n!series_matrix_table_begin\n"ID_REF"\t"a"\t"b"\n"g1"\t1\t2\n"g2"\t3\t4\n!series_matrix_table_end\n',
    ],
)
def test_formats_with_fixed_sample_axis(tmp_path, text):
    assert_matrix_equal(open_text(tmp_path, text), [[1, 2], [3, 4]], ["g1", "g2"], ["a", "b"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("{}.htseq.out", "100\t{}\n9\t{}\nno_feature\t99\nalignment_not_unique\t99"),
        ("{}.counts.txt", "100\tA\t{}\n9\tB\t{}\n__no_feature\t\t99"),
        (
            "{}_ReadsPerGene.out.tab",
            "N_unmapped\t9\t9\t9\nN_noFeature\t9\t9\t9\n100\t{}\t0\t8\n9\t{}\t0\t8",
        ),
        (
            "{}/quant.sf",
            "Name\tLength\tEffectiveLength\tTPM\tNumReads\n100\t9\t8.5\t7.0\t{}.000\n9\t9\t8\t7\t{}.000",
        ),
    ],
)
def test_one_file_per_sample(tmp_path, name, text):
    files = [tmp_path / name.format(sample) for sample in "ab"]
    for file, values in zip(files, ([1, 3], [2, 4]), strict=True):
        file.parent.mkdir(exist_ok=True)
        file.write_text(text.format(*values))
    assert_matrix_equal(dr.open(files), [[1, 2], [3, 4]], ["100", "9"], ["a", "b"])
    if "Reads" in name:
        assert_matrix_equal(
            dr.open(files, layer="reverse"), np.full((2, 2), 8), ["100", "9"], ["a", "b"]
        )


def test_sample_axis_comes_from_flag_sheet_or_model(tmp_path, invoke_cli):
    FRAME.to_csv(tmp_path / "genes.csv")
    FRAME.T.to_csv(tmp_path / "samples.csv")
    process = invoke_cli("pca", "genes.csv", "--recipe", "bulk", "-o", "out.zarr")
    assert process.returncode == 2
    assert (
        "--samples columns  for 3 samples (01005, 2, …) × 5 features (NA, 7157, …)"
        in process.stderr
    )
    assert "--samples rows     for 5 samples" in process.stderr

    (tmp_path / "sheet.csv").write_text("group,id\nb,x\na,01005\nc,gone\n")
    for name in "genes.csv", "samples.csv":
        flags = "--sample-sheet", "sheet.csv", "-k", 2, "-o", "out.zarr", "--overwrite"
        first, second, third, *_ = invoke_cli("pca", name, *flags).stderr.splitlines()
        assert "3 samples × 5 features" in first
        assert second == "Warning: 1 sample(s) are not in sheet.csv: 2"
        assert third.endswith(": gone")
        assert_array_equal(xr.open_zarr(tmp_path / "out.zarr").group, ["a", "", "b"])
        model = dr.load(tmp_path / "out.zarr")
        assert_models_close(model, compute_reference_pca(VALUES.T, 2))
        assert_allclose(model.transform(tmp_path / name), model.scores_)
    stream = dr.Stream.init(tmp_path / "s", FRAME.T + 1)
    assert stream.append(tmp_path / "genes.csv", allow_repeat=True).samples == 6


@pytest.mark.parametrize(
    "text",
    [
        "id,dose,code\n2,1.5,01\nx,,02\n01005,3,03",
        "\ufeffOur samples;;\r\n;;\r\ndose;id;code\r\n1,5;2;01\r\n\r\nNA;x;02\r\n3;01005;03\r\n",
        '"dose"\t"code"\r"2"\t1.5\t"01"\r"x"\tNA\t"02"\r"01005"\t3\t"03"',
        "id,dose,code\n2,1.5,01\nX,,02\n1005,3,03",
        "id,dose,code\nbam/2.bam,1.5,01\nbam/x.bam,,02\nX01005,3,03",
    ],
)
def test_sample_sheets(tmp_path, text):
    sheet = tmp_path / "sheet.txt"
    sheet.write_bytes(text.encode())
    data = open_text(tmp_path, FRAME.to_csv(), sample_sheet=sheet)
    assert_array_equal(data.samples.annotations["dose"], [3, 1.5, np.nan])
    assert_array_equal(data.samples.annotations["code"], ["03", "01", "02"])
    assert not data.notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,group\np,a\nq,b", "No column of .*sheet.csv names the samples"),
        ("id,group\n2,a\nx,b\n2,c", "lines 2 and 4 both describe '2'"),
        ("id,group\n2,a,b\nx,b", "line 2 has 3 cells"),
        ("id,group", "a row for each sample"),
    ],
)
def test_malformed_sample_sheet_is_rejected(tmp_path, text, message):
    sheet = tmp_path / "sheet.csv"
    sheet.write_text(text)
    with pytest.raises(dr.InputError, match=message):
        open_text(tmp_path, FRAME.to_csv(), sample_sheet=sheet, samples="columns")


@allow_raw_counts
@allow_dominant_samples
def test_real_tables_match_pandas(reference_data):
    bulk = reference_data / "bulk"
    tsv_options = {"sep": "\t", "index_col": 0}
    featurecounts_files = sorted(bulk.glob("featurecounts_lepto/*_feature.out"))
    htseq_files = sorted(bulk.glob("htseq*/*.out"))
    cases = [
        (file, {"samples": "columns"}, pd.read_csv(file, index_col=0))
        for file in [*bulk.glob("r_write*/*.csv"), bulk / "ALL/expression.csv.gz"]
    ]
    for file, options, csv_options in [
        (reference_data / "single_cell/pbmc_small_txt/pbmc_raw.txt", {"samples": "columns"}, {}),
        (bulk / "featurecounts_lepto/all_features.out", {}, {}),
        (next(bulk.glob("gct*/*.gct")), {}, {"skiprows": 2}),
        (next(bulk.glob("geo*/*.gz")), {}, {"comment": "!"}),
    ]:
        cases.append((file, options, pd.read_csv(file, **tsv_options, **csv_options)))
    columns = [
        pd.read_csv(file, comment="#", **tsv_options).iloc[:, 5] for file in featurecounts_files
    ]
    cases.append((featurecounts_files, {}, pd.concat(columns, axis=1)))
    columns = [
        pd.read_csv(file, names=[0, file.name[:3]], **tsv_options)[:-5] for file in htseq_files
    ]
    cases.append(
        (
            htseq_files,
            {"sample_sheet": bulk / "htseq_sartools/target.txt"},
            pd.concat(columns, axis=1),
        )
    )
    for path, options, frame in cases:
        frame = frame.drop(
            columns=["Chr", "Start", "End", "Strand", "Length", "Description"], errors="ignore"
        )
        data = dr.open(path, **options)
        assert_array_equal(data.sample_names, frame.columns)
        assert_array_equal(data.features.coordinate[:], frame.index.astype(str))
        assert_models_close(dr.PCA(2).fit(data), compute_reference_pca(frame.T, 2))
    assert_array_equal(data.samples.annotations["group"], ["KO", "KO", "WT", "WT"])


def test_sheet_key_is_not_row_numbers_or_partner_column(tmp_path):
    sheet = tmp_path / "sheet.csv"
    sheet.write_text('"",partner,sample,batch\n1,1,2,1.10\n2,2,1,1.1')
    data = open_text(tmp_path, "gene,1,2\na,5,6\nb,7,8", sample_sheet=sheet)
    assert_array_equal(data.samples.annotations["batch"], ["1.1", "1.10"])


def test_generic_titles_do_not_determine_sample_axis(tmp_path):
    for text in "id,description,a,b\nx,p,1,2\ny,q,3,4", "id,height,length\nx,1,2\ny,3,4":
        with pytest.raises(dr.InputError, match="Cannot infer the sample axis"):
            open_text(tmp_path, text)
    data = open_text(tmp_path, "id,gene_name,a,b\nx,p,1,2\ny,q,3,4", samples="rows")
    assert list(data.sample_names) == ["x", "y"]


def parse_table(directory, text):
    """Return the bytes of the values, the labels and the notes, or else the error message."""
    parse_blocks = body.BodyParser.parse_blocks
    arrays = []

    def record_values(*arguments):
        parsed = parse_blocks(*arguments)
        arrays.append(parsed[0])
        return parsed

    try:
        with mock.patch.object(body.BodyParser, "parse_blocks", record_values):
            data = open_text(directory, text, samples="columns")
    except dr.InputError as error:
        return str(error)
    columns = data.features.coordinate, *data.features.annotations.values()
    return arrays[0][:].tobytes(), [column[:].tolist() for column in columns], data.notes


def parse_without_kernel(directory, text):
    with mock.patch.object(body, "scan_lines", lambda *_: None):
        return parse_table(directory, text)


def parse_and_count_rejected(directory, text):
    """Return the result of `parse_table`, and the number of rows that the kernel rejected."""
    with mock.patch.object(body.numbers, "parse_cells", wraps=body.numbers.parse_cells) as parse:
        return parse_table(directory, text), sum(len(call.args[0]) for call in parse.call_args_list)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_kernel_parses_common_dialects(tmp_path, dialect):
    text = DIALECTS[dialect]
    assert parse_and_count_rejected(tmp_path, text) == (parse_without_kernel(tmp_path, text), 0)


def test_values_are_bitwise_equal_to_float(tmp_path, rng):
    values = rng.standard_normal(4000) * 10.0 ** rng.integers(-40, 40, 4000)
    typical_cells = [
        format(value, style) for style in ("", ".18e", ".6G") for value in values.tolist()
    ]
    typical_cells += map(str, rng.integers(10**19, size=2000, dtype=np.uint64))
    # An inexact parser rounds these incorrectly: they are at or near the midpoint of two floats.
    large = rng.uniform(2.0**50, 2.0**56, 2000)
    midpoints = [(Decimal(x) + Decimal(np.nextafter(x, 0))) / 2 for x in [*values, *large]]
    hard_cells = [f"{midpoint:.{digits}e}" for digits in (17, 18, 19, 30) for midpoint in midpoints]
    hard_cells += ["-0", "-0.0e5", "+.5", "5.", "1e23", "1e64", "1e65", "1e-64", "1e-65", "5e-324"]
    hard_cells += [
        "1e-999",
        "1.7976931348623157e308",
        "9" * 19,
        "9" * 20,
        str(2**64),
        "0" * 30 + "7",
    ]
    for cells, max_rejected_count in (
        (typical_cells, len(typical_cells) // 100),
        (hard_cells, len(hard_cells) * 3 // 4),
    ):
        (bits, *_), rejected_count = parse_and_count_rejected(
            tmp_path, "gene,a\ng," + "\ng,".join(cells)
        )
        assert bits == np.array(list(map(float, cells))).tobytes()
        assert rejected_count < max_rejected_count


EDGE_CASE_CELLS = [
    *["", " ", "NA", "inf", "1e999", "-", ".", "e5", "1e", "1e+", "--1", "1-", "1.2.3", "1_0", "0x1"],
    *["1 2", " 7 ", "\t7", "7\xa0", "٣", "7\0", "1.5", "1,5", "1;5", "1e00005", f"1e{2**64 + 1}"],
    *['"7"', '" 7 "', ' "7"', '"7" ', '"7"8', '7"', '""', '"1,5"', '"a""b"', '"7', '"7\n"', "é𝛃"],
    *['"a\ng|x|1|2\nb"', '"a\nTotal|x|1|2\n\nb"', "Total", " SUM ", "__ambiguous", "#", "\n", "|"],
    *["1,234", "1.234", "1,234.5", '"1.234,5"', "1,23", "0,123", "1234,567", "1,2345", "1,234,"],
    *["NaN", "Na", "NAN", "NA7", '"NA"', "1 234", "−1"],
    "0" * 140_000,
]  # fmt: skip


@pytest.mark.exhaustive
@pytest.mark.parametrize(("separator", "decimal_mark"), [",.", ",,", ";,", "\t.", " ."])
@pytest.mark.parametrize("annotation_columns", [[1], []], ids=["annotation", "unused"])
def test_kernel_matches_csv_fallback(
    tmp_path, monkeypatch, separator, decimal_mark, annotation_columns
):
    monkeypatch.setattr(body, "BATCH_CELL_COUNT", 8)  # The edge-case row is the last of a batch.
    layout = TableLayout(["gene", "note", "a", "b"], 4, 2, 0, annotation_columns, [2, 3])
    parser = body.BodyParser(tmp_path, layout, separator, NumberFormat(decimal_mark, True))

    def parse_text(text):
        try:
            array, labels, *messages = parser.parse_blocks(io.StringIO(text), 2, tmp_path)
        except dr.InputError as error:
            return str(error)
        return array[:].tobytes(), [column.tolist() for column in labels], messages

    row_templates = "{}|x|1|2", "g|{}|1|2", "g|x|{}|2", "g|x|1|{}", "g|x|1|2|{}"
    texts = [
        f'f|x|3|"0{decimal_mark}5"\n{template.format(cell)}\nh|x|4|5'.replace("|", separator)
        for cell in EDGE_CASE_CELLS
        for template in row_templates
    ]
    kernel_results = list(map(parse_text, texts))
    assert set(map(type, kernel_results)) == {str, tuple}
    monkeypatch.setattr(body, "scan_lines", lambda *_: None)
    for text, kernel_result in zip(texts, kernel_results, strict=True):
        assert kernel_result == parse_text(text), text[:100]


@pytest.mark.parametrize("batch_rows", [1, 2, 3, 4, 100])
def test_quoted_cell_may_span_lines_and_batches(tmp_path, monkeypatch, batch_rows):
    monkeypatch.setattr(body, "BATCH_CELL_COUNT", 3 * batch_rows)
    text = 'gene,a,b\n\n"p\nq",1,2\n"r\ns,9,9\nTotal,9,9\nt",3,4\n\nSum,x\nu,5,6\nv,7,8\n'
    bits, (names,), notes = parse_table(tmp_path, text)
    assert np.frombuffer(bits).tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert names == ["p\nq", "r\ns,9,9\nTotal,9,9\nt", "u", "v"]
    assert [note.split(": ")[1] for note in notes] == ["the row 'Sum' is skipped."]
    assert "line 13, column 3 (b): 'x' is not a number" in parse_table(tmp_path, text + "w,1,x")


def test_labels_of_any_length_and_script_are_stripped(tmp_path):
    names = ["a", "b" * 64, "c" * 65, "é", "xβy", " d", "e\xa0", "f" * 70 + " ", "Sam", "Totem"]
    rows = "".join(f"{name},1,2\n" for name in [*names, " TOTAL\xa0", "sUm", "N_unmapped"])
    _, (parsed_names,), notes = parse_table(tmp_path, f"gene,a,b\n{rows}")
    assert parsed_names == [name.strip() for name in names]
    assert len(notes) == 2


def test_long_runs_of_unused_columns(tmp_path, rng):
    notes = rng.choice(
        ["", "a", "12.5", "x y", "b" * 40, 'p,"q"'], (200, 30), p=[0.199] * 5 + [0.005]
    )
    frame = pd.DataFrame(notes, [f"g{index}" for index in range(200)]).add_prefix("note")
    frame[["note9", "note20"]] = values = rng.integers(1000, size=(200, 2))
    layout = TableLayout(["gene", *frame], 31, 1, 0, [], [10, 21])
    parser = body.BodyParser(tmp_path, layout, ",", NumberFormat("."))
    text = frame.to_csv(header=False)
    assert parser._scan_batch(parser._encode_lines(text)).is_parsed.mean() > 0.7
    assert parser.parse_blocks(iter([text]), 1, tmp_path).values[:].tolist() == values.tolist()


@pytest.mark.parametrize("block_length", [1, 7, 12, 30])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_result_does_not_depend_on_text_blocks(tmp_path, monkeypatch, block_length, newline):
    text = '# note\ngene,a,b\n\n"p\nq",1,2\nα\x0cβ ,3,4\nTotal,4,6\n\nu,5,6'.replace("\n", newline)
    monkeypatch.setattr("dimred_dask.readers.tables.cells.BLOCK_LENGTH", block_length)
    bits, (names,), _ = parse_table(tmp_path, text)
    assert np.frombuffer(bits).tolist() == [1, 2, 3, 4, 5, 6]
    assert names == ["p\nq", "α\x0cβ", "u"]
    assert "line 10, column 3 (b): 'x' is not" in parse_table(tmp_path, text + "\nw,1,x")


@limit_parser_threads(2)
def test_long_table_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(body, "BATCH_CELL_COUNT", 2000)
    open_text(tmp_path, FRAME.to_csv(), samples="columns")  # Loads the kernel.
    path = tmp_path / "long.csv"
    path.write_text("gene,a,b\n" + f"g,1,{' ' * 500}2\n" * 40_000)
    tracemalloc.start()
    try:
        assert dr.open(path, samples="columns").shape == (2, 40_000)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_samples_in_rows_are_not_parsed_as_quantification_output(tmp_path):
    text = "id,file,NumReads,depth\na,x.bam,5,7\nb,y.bam,6,9\n"
    (tmp_path / "sheet.csv").write_text("id,site\nb,2\na,1\n")
    data = open_text(tmp_path, text, samples="rows", sample_sheet=tmp_path / "sheet.csv")
    assert_matrix_equal(data, np.array([[5, 6], [7, 9]]), ["NumReads", "depth"], ["a", "b"])
    assert list(data.samples.annotations) == ["file", "site"]
    with pytest.raises(dr.InputError, match="has the row 'ambiguous'.*--samples .* is 'rows'"):
        open_text(tmp_path, text + "ambiguous,z.bam,1,2\n", samples="rows")
