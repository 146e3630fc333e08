import pickle
import sys
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.readers import parquet_wide
from dimred_dask.readers.source import ReadRequest
from helpers.common import allow_warning, override_block_size
from helpers.formats import CELL_NAMES, COUNTS, GENE_NAMES, assert_matches_counts

pytestmark = allow_warning("raw counts")
FRAME = pd.DataFrame(COUNTS, CELL_NAMES, GENE_NAMES)
FIRST_TOKEN = 3
TOKEN_NAMES = [str(FIRST_TOKEN + index) for index in range(12)]


def create_list_columns(counts=COUNTS, marker=(1, -2.0)):
    """Return the columns of Tahoe-100M, in which each list starts with a `marker` entry."""
    marker_genes, marker_values = ([marker[0]], [marker[1]]) if marker else ([], [])
    return {
        "genes": [marker_genes + (np.flatnonzero(row) + FIRST_TOKEN).tolist() for row in counts],
        "expressions": [marker_values + row[row != 0].tolist() for row in counts],
        "drug": [f"drug{index % 3}" for index in range(len(counts))],
        "BARCODE_SUB_LIB_ID": CELL_NAMES[: len(counts)],
    }


def write_columns(path, columns, row_group_size=7):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


def write_gene_table(path):
    ids = [f"ENSG{index}" for index in range(12)]
    columns = {"gene_symbol": GENE_NAMES, "ensembl_id": ids, "token_id": range(3, 15)}
    return write_columns(path, {title: list(values)[::-1] for title, values in columns.items()})


@pytest.mark.parametrize("row_group_size", [7, None])
@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8", "Int32", "float16"])
def test_wide_file_from_pandas(tmp_path, monkeypatch, dtype, row_group_size):
    monkeypatch.setattr(parquet_wide, "_MAX_GROUP_COLUMNS", 5)
    frame = FRAME.astype(dtype).assign(kind=pd.Categorical(["a", None] * 20))
    frame.to_parquet(tmp_path / "x.parquet", row_group_size=row_group_size)
    data = dr.open(tmp_path / "x.parquet")
    with override_block_size(100):
        assert_matches_counts(data)
    assert data.samples.annotations["kind"][:].tolist() == ["a", ""] * 20


def test_nested_columns_do_not_displace_other_columns(tmp_path):
    nested_columns = {
        "s": [{"a": -1.0, "b": [-2.0]}] * len(COUNTS),  # Its first leaf also has the path s.a.
        "interval": pa.array(pd.interval_range(0, len(COUNTS)).array),
        "map": pa.array([[("key", 1)]] * len(COUNTS), pa.map_(pa.string(), pa.int8())),
    }
    columns = {"s.a": COUNTS[:, 0], **nested_columns, "last": COUNTS[:, 1]}
    model = dr.PCA(1).fit(write_columns(tmp_path / "x.parquet", columns))
    assert_array_equal(model.feature_names_in_, ["s.a", "last"])
    assert_allclose(model.mean_, COUNTS[:, :2].mean(0), rtol=1e-6)


def test_wide_file_with_genes_in_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_wide, "_MAX_GROUP_COLUMNS", 16)
    FRAME.T.to_parquet(tmp_path / "unnamed.parquet")
    assert_matches_counts(dr.open(tmp_path / "unnamed.parquet", samples="columns"))
    pd.DataFrame({"sample": CELL_NAMES, "dose": 1}).to_csv(tmp_path / "sheet.csv", index=False)
    assert_matches_counts(
        dr.open(tmp_path / "unnamed.parquet", sample_sheet=tmp_path / "sheet.csv")
    )
    frame = FRAME.T.rename_axis("gene_id").assign(length=900).reset_index()
    frame.to_parquet(tmp_path / "named.parquet", index=False)
    data = dr.open(tmp_path / "named.parquet")
    assert_matches_counts(data)
    assert data.features.annotations["length"][:].tolist() == [900] * 12


def test_wide_file_with_explicit_layout(tmp_path):
    frame = FRAME.assign(label=CELL_NAMES, age=pd.array([30, None] * 20, "Int64"))
    frame.set_axis(range(0, 80, 2)).to_parquet(tmp_path / "x.parquet")
    data = dr.open(tmp_path / "x.parquet", value_columns="^gene", index_column="label")
    assert_matches_counts(data)
    assert_array_equal(data.samples.annotations["age"][:], [30, np.nan] * 20)
    with pytest.raises(dr.InputError, match="no column 'lable'.*Did you mean 'label'"):
        dr.open(tmp_path / "x.parquet", index_column="lable")
    with pytest.raises(dr.InputError, match="no numeric column that --value-columns"):
        dr.open(tmp_path / "x.parquet", value_columns="^label")
    with pytest.raises(dr.InputError, match="NaN at row 1, column 12"):
        dr.gram(tmp_path / "x.parquet")


def test_wide_file_with_mixed_types_and_dotted_titles(tmp_path):
    columns = {"a": [True, False], "a.b": [Decimal("1.5"), Decimal(2)], "c": [2**40, 3]}
    data = dr.open(write_columns(tmp_path / "x.parquet", columns | {"blob": [b"\xff", b""]}))
    expected = np.array([[1, 1.5, 2**40], [0, 2, 3]])
    assert_allclose(dr.gram(data), expected.T @ expected)


@pytest.mark.parametrize("marker", [(1, -2.0), (1, 0.0), None])
@pytest.mark.parametrize("row_group_size", [7, None])
def test_lists_with_gene_table(tmp_path, marker, row_group_size):
    write_gene_table(tmp_path / "metadata/gene_metadata.parquet")
    columns = create_list_columns(marker=marker)
    data = dr.open(write_columns(tmp_path / "data/x.parquet", columns, row_group_size))
    with override_block_size(30):
        assert_matches_counts(data)
    assert data.features.annotations["gene_ids"][:2].tolist() == ["ENSG0", "ENSG1"]
    assert data.samples.annotations["drug"][5:9].tolist() == columns["drug"][5:9]


def test_lists_without_gene_table(tmp_path):
    columns = create_list_columns()
    data = dr.open(write_columns(tmp_path / "tokens.parquet", columns))
    assert_matches_counts(data, feature_names=TOKEN_NAMES)
    columns["genes"] = [[token * 1000 for token in tokens] for tokens in columns["genes"]]
    data = dr.open(write_columns(tmp_path / "spaced.parquet", columns))
    assert_matches_counts(data, feature_names=[f"{name}000" for name in TOKEN_NAMES])


def test_lists_of_names_with_two_layers(tmp_path):
    symbols = np.array(list("ABCDEFGHIJKL"))
    columns = {
        "cell_id": CELL_NAMES,
        "symbols": pa.array(
            [symbols[row != 0][::-1] for row in COUNTS], pa.large_list(pa.string())
        ),
        "counts": [row[row != 0][::-1].astype(np.int16) for row in COUNTS],
        "halved": [row[row != 0][::-1] / 2 for row in COUNTS],
    }
    path = write_columns(tmp_path / "x.parquet", columns)
    assert_matches_counts(dr.open(path, layer="counts"), feature_names=symbols)
    with pytest.raises(dr.InputError, match="several layers: counts, halved"):
        dr.open(path)


def test_negative_values_are_not_markers(tmp_path):
    values = COUNTS - 10
    values[::2, 5] = 0
    path = write_columns(tmp_path / "x.parquet", create_list_columns(values, marker=None))
    assert_allclose(dr.gram(path), values.T @ values)


def test_empty_and_null_lists_are_zero_rows(tmp_path):
    columns = create_list_columns()
    for title in "genes", "expressions":
        columns[title][0], columns[title][39] = [], None
    expected = COUNTS[1:39].T @ COUNTS[1:39]
    assert_allclose(dr.gram(write_columns(tmp_path / "x.parquet", columns)), expected)


@allow_warning("in several files")
def test_shards_without_gene_table_keep_all_genes(tmp_path):
    shards = COUNTS.copy(), COUNTS.copy()
    shards[0][:, 2:9] = shards[1][:, 10:] = 0
    paths = [
        write_columns(tmp_path / f"{index}.parquet", create_list_columns(shard))
        for index, shard in enumerate(shards)
    ]
    data = dr.open(paths)
    expected = np.vstack(shards)[:, data.feature_names.astype(int) - FIRST_TOKEN]
    assert data.shape == (80, 12)
    assert_allclose(dr.gram(data), expected.T @ expected)


def test_row_group_is_split_into_bounded_partitions(tmp_path):
    source = dr.open(write_columns(tmp_path / "x.parquet", create_list_columns(), None)).source
    request = ReadRequest(np.dtype(np.float64), 2, 10**8, max_partition_rows=9)
    layout = source.create_layout(replace(request, fixed_block_values=50))
    assert np.diff(layout.boundaries).max() <= 9
    partitions = pickle.loads(pickle.dumps(layout.partitions))
    blocks = [indexed.block.to_scipy().toarray() for part in partitions for indexed in part]
    assert_array_equal(np.vstack(blocks), COUNTS)


@pytest.mark.parametrize(
    ("genes", "values", "message"),
    [
        ([1, 3], [-2.0], "row 30 .* has 2 items in 'genes' and 1 in 'expressions'"),
        ([1, 99], [-2.0, 1.0], "row 30 .* has 99, which is not in the gene table"),
        ([1, None], [-2.0, 1.0], "row 30 .* has a null in 'genes'"),
        ([1, 4], [-2.0, None], "NaN at row 30, column 1"),
    ],
)
def test_invalid_lists_are_located(tmp_path, genes, values, message):
    write_gene_table(tmp_path / "gene_metadata.parquet")
    columns = create_list_columns()
    columns["genes"][30], columns["expressions"][30] = genes, values
    with pytest.raises(dr.InputError, match=f"x.parquet.*{message}"):
        dr.gram(write_columns(tmp_path / "x.parquet", columns))


def test_truncated_file_and_missing_extra_are_reported(tmp_path, monkeypatch):
    path = write_columns(tmp_path / "x.parquet", create_list_columns())
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(dr.InputError, match="x.parquet cannot be read"):
        dr.open(path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(dr.DimredError, match=r"Parquet file.*dimred-dask\[parquet\]"):
        dr.open(path)


def test_numeric_categories_are_annotations(tmp_path):
    frame = pd.DataFrame(COUNTS, CELL_NAMES, GENE_NAMES)
    codes = np.arange(len(frame)) % 3
    frame.assign(leiden=pd.Categorical(codes)).to_parquet(tmp_path / "x.parquet")
    data = dr.open(tmp_path / "x.parquet")
    assert_matches_counts(data)
    assert data.samples.annotations["leiden"][:].tolist() == list(map(str, codes))
