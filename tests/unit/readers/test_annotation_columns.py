"""Tests that the row numbers and annotations of a table are not read as values."""

import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dimred_dask as dr
from dimred_dask.readers.tables import cells

GENE_COUNT = 40
SAMPLES = ["A", "B", "F", "FDR_1"]
COUNTS = pd.DataFrame(
    np.random.default_rng(0).poisson(50, (GENE_COUNT, len(SAMPLES))),
    pd.Index([f"g{index}" for index in range(GENE_COUNT)], name="gene"),
    SAMPLES,
)
ANNOTATION_VALUES = np.random.default_rng(1).integers(100, 120, GENE_COUNT)
ANNOTATION_SETS = [
    ["gene_chr", "gene_start", "gene_end", "gene_length"],
    ["Chr", "Start", "End", "Length"],
    ["Length"],
    ["Gene start (bp)", "Chromosome/scaffold name", "NCBI gene ID", "entrezgene_id"],
    ["baseMean", "log2FoldChange", "lfcSE", "stat", "pvalue", "padj"],
    ["logFC", "AveExpr", "t", "P.Value", "adj.P.Val"],
    ["logFC", "logCPM", "LR", "PValue", "FDR"],
    ["KO_vs_WT_log2FC", "KO_vs_WT_FDR", "Mean"],
]


def assert_matches_table(data, expected=COUNTS):
    assert data.sample_names.tolist() == list(expected.columns)
    assert data.feature_names.tolist() == list(expected.index)
    assert_allclose(dr.gram(data), expected @ expected.T)


def add_annotations(titles, is_leading=False):
    annotations = pd.DataFrame(dict.fromkeys(titles, ANNOTATION_VALUES), COUNTS.index)
    return pd.concat([annotations, COUNTS] if is_leading else [COUNTS, annotations], axis=1)


@pytest.fixture
def sheet_path(tmp_path):
    pd.DataFrame({"sample": SAMPLES, "group": 1}).to_csv(tmp_path / "sheet.csv", index=False)
    return tmp_path / "sheet.csv"


@pytest.mark.parametrize("titles", ANNOTATION_SETS, ids=lambda titles: titles[-1])
@pytest.mark.parametrize("is_leading", [False, True])
def test_annotations_are_not_samples(tmp_path, sheet_path, titles, is_leading):
    table = add_annotations(titles, is_leading)
    path = tmp_path / "table.csv"
    table.to_csv(path)
    for data in dr.open(path, sample_sheet=sheet_path), dr.open(table, samples="columns"):
        assert_matches_table(data)
        assert data.describe()["Annotation columns"] == ", ".join(titles)


@pytest.mark.parametrize("titles", ANNOTATION_SETS[:3], ids=lambda titles: titles[-1])
def test_annotation_rows_are_not_samples(tmp_path, sheet_path, titles):
    path = tmp_path / "table.csv"
    add_annotations(titles).T.to_csv(path)
    for options in {"samples": "rows"}, {"sample_sheet": sheet_path}:
        with pytest.warns(
            dr.DimredWarning, match=f"{titles[-1]}.* are annotations and not samples"
        ):
            assert_matches_table(dr.open(path, **options))


def test_annotations_are_not_features_when_genes_are_the_samples(tmp_path):
    add_annotations(ANNOTATION_SETS[1]).to_csv(tmp_path / "table.csv")
    assert_matches_table(dr.open(tmp_path / "table.csv", samples="rows"), COUNTS.T)


def test_measurements_named_like_annotations_stay_features(tmp_path):
    table = COUNTS.set_axis(["length", "width", "mean", "size"], axis=1)
    table.to_csv(tmp_path / "table.csv")
    pd.DataFrame({"id": table.index, "group": 1}).to_csv(tmp_path / "sheet.csv", index=False)
    assert_matches_table(
        dr.open(tmp_path / "table.csv", sample_sheet=tmp_path / "sheet.csv"), table.T
    )


@pytest.mark.parametrize("title", ["", "Unnamed: 0", "X", "...1", "No.", "#", "index", "Zeile"])
@pytest.mark.parametrize("samples", ["rows", "columns"])
@pytest.mark.parametrize("position", [0, 1, 5])
def test_row_numbers_are_not_values(tmp_path, title, samples, position):
    table = COUNTS.reset_index()
    table.insert(position, title, range(1, GENE_COUNT + 1))
    path = tmp_path / "table.csv"
    table.to_csv(path, index=False)
    if title == "Zeile" and samples == "rows" and position:
        with pytest.raises(dr.InputError, match="'Zeile'.* holds row numbers.*--value-columns"):
            dr.open(path, samples=samples)
    else:
        assert_matches_table(
            dr.open(path, samples=samples), COUNTS.T if samples == "rows" else COUNTS
        )


@pytest.mark.parametrize(
    ("title", "values"),
    [
        ("GC", ANNOTATION_VALUES),
        ("gene_age", ANNOTATION_VALUES),
        ("A_fpkm", ANNOTATION_VALUES / 7),
        ("offset", ANNOTATION_VALUES.cumsum()),
        ("No", np.argsort(ANNOTATION_VALUES)),
    ],
)
def test_ambiguous_column_requires_value_columns(tmp_path, invoke_cli, title, values):
    table = COUNTS.assign(**{title: values})
    path = tmp_path / "table.csv"
    table.to_csv(path)
    with pytest.raises(dr.InputError, match=rf"column 6 \('{title}'\).*--value-columns"):
        dr.open(path, samples="columns")
    for data in path, table:
        assert_matches_table(dr.open(data, samples="columns", value_columns="^([ABF]|FDR_1)$"))
    assert_matches_table(dr.open(path, samples="columns", value_columns="."), table)
    summary = invoke_cli("info", "table.csv", "--samples", "columns", "--value-columns", "^[AB]$")
    assert "2 samples × 40 features" in summary.stdout


def test_invalid_value_columns_is_rejected(tmp_path):
    path = tmp_path / "table.csv"
    COUNTS.to_csv(path)
    for data, pattern, cause in [
        (path, "^Z", "matches no column"),
        (path, "(", "not a regular expression"),
        (np.eye(3), "A", "not a table"),
    ]:
        with pytest.raises(dr.InputError, match=cause):
            dr.open(data, value_columns=pattern)


def test_oversized_lines_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "MAX_TABLE_LINE_LENGTH", 10_000)
    monkeypatch.setattr(cells, "MAX_COLUMN_COUNT", 1000)
    path = tmp_path / "table.csv.gz"
    for text, cause in [
        ("a" * 2_000_000, "line 1 is longer than the limit of 10,000"),
        (COUNTS.to_csv() + "1" * 20_000, "line 42 is longer"),
        ("1," * 2000, "more than the limit of 1,000 columns"),
        ("#1.3\n2\t2\t0\t2000000000\nid\ta\tb\n", "declares 2,000,000,000 rows"),
    ]:
        path.write_bytes(gzip.compress(text.encode()))
        with pytest.raises(dr.InputError, match=cause):
            dr.open(path, samples="columns")
    path.write_bytes(gzip.compress(b"a" * 2_000_000))
    with pytest.raises(dr.InputError, match="line 1 is longer than the limit of 1,000,000"):
        dr.open(np.eye(3), sample_sheet=path)


@pytest.fixture
def correlated_counts(rng):
    values = rng.poisson(rng.lognormal(4, 2, (200, 1)) * rng.gamma(9, 1 / 9, (200, 5)))
    genes = pd.Index([f"g{index}" for index in range(200)], name="gene")
    return pd.DataFrame(values, genes, ["liver", "lung", "heart", "skin", "blood"])


@pytest.mark.parametrize(
    ("title", "compute_column", "cause"),
    [
        ("rowSum", lambda table, _: table.sum(axis=1), "is the sum or the mean"),
        ("num_transcripts", lambda _, rng: rng.integers(1, 9, 200), "does not correlate"),
        ("Total", lambda table, rng: rng.poisson(table["lung"]), "correlates with the samples"),
        ("End", lambda table, rng: rng.poisson(table["lung"]), "correlates with the samples"),
    ],
)
def test_values_that_contradict_their_title_are_rejected(
    tmp_path, rng, correlated_counts, title, compute_column, cause
):
    table = correlated_counts.assign(**{title: compute_column(correlated_counts, rng)})
    path = tmp_path / "table.csv"
    table.to_csv(path)
    with pytest.raises(dr.InputError, match=f"'{title}'.*{cause}.*--value-columns"):
        dr.open(path, samples="columns")
    assert_matches_table(dr.open(path, samples="columns", value_columns="."), table)


def test_failed_sample_and_true_total_are_accepted(tmp_path, rng, correlated_counts):
    table = correlated_counts.assign(blank=rng.poisson(0.2, 200))
    path = tmp_path / "table.csv"
    table.assign(Total=table.sum(axis=1)).to_csv(path)
    assert_matches_table(dr.open(path, samples="columns"), table)


def test_sample_named_gc_and_unscaled_reference_sample_are_accepted(tmp_path, correlated_counts):
    normalized = correlated_counts / [1, 1.13, 0.87, 1.21, 0.93]
    for table in (
        correlated_counts.rename(columns={"blood": "GC"}),
        normalized.set_axis(["S1", "S2", "S3", "S4", "S5"], axis=1),
    ):
        path = tmp_path / "table.csv"
        table.to_csv(path)
        assert_matches_table(dr.open(path, samples="columns"), table)
