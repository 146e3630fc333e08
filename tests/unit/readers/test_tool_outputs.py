"""Tests of files that quantifiers and R wrote. data/README.md lists their versions."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from helpers.common import allow_warning
from helpers.formats import COUNTS, GENE_NAMES, assert_matches_counts

pytestmark = allow_warning("raw counts")
GENE_IDS = [f"ID{index}" for index in range(12)]
# Each gene takes 1,700 bases, and has one intron.
JUNCTION_NAMES = [f"chr1:{901 + 1700 * index}-{1300 + 1700 * index}" for index in range(12)]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tool_outputs")
    shutil.unpack_archive(Path(__file__).parent / "data" / "tool_outputs.zip", directory)
    return directory


@pytest.fixture
def barcodes(outputs):
    return (outputs / "barcodes.txt").read_text().split()


@pytest.mark.parametrize(
    ("path", "layer", "feature_names"),
    [
        ("starsolo/Gene", None, GENE_NAMES),
        ("starsolo/Gene/raw", None, GENE_NAMES),
        ("starsolo/Gene/raw/UniqueAndMult-EM.mtx", None, GENE_NAMES),
        ("starsolo/SJ", None, JUNCTION_NAMES),
        ("starsolo/Velocyto", "spliced", GENE_NAMES),
        ("kb", None, GENE_NAMES),
        ("kb/counts_unfiltered/adata.loom", None, GENE_IDS),
        ("kb_filtered", "counts_unfiltered", GENE_NAMES),
        ("kb_nac", "mature", GENE_NAMES),
        ("kb_nac/counts_unfiltered/cells_x_genes.total.mtx", None, GENE_NAMES),
        ("kb_nac/counts_unfiltered/adata.h5ad", "mature", GENE_IDS),
    ],
)
def test_single_cell_counts(outputs, barcodes, path, layer, feature_names):
    assert_matches_counts(dr.open(outputs / path, layer=layer), barcodes, feature_names)


def test_kb_python_in_the_layout_of_cell_ranger(outputs, barcodes):
    data = dr.open(outputs / "kb/counts_unfiltered/cellranger")
    assert_matches_counts(data, [f"{barcode}-1" for barcode in barcodes])


def test_kb_python_directory_selects_filtered_cells(outputs, barcodes):
    data = dr.open(outputs / "kb_filtered")
    assert_array_equal(data.sample_names, np.array(barcodes)[COUNTS.sum(axis=1) >= 15])
    assert data.features.annotations["gene_ids"][:].tolist() == GENE_IDS


@pytest.mark.parametrize(("path", "layer"), [("starsolo/Velocyto", "spliced"), ("kb_nac", "cell")])
def test_splicing_status_is_selected_by_layer(outputs, path, layer):
    with pytest.raises(
        dr.InputError, match="several layers: ambiguous, .* Select one with --layer"
    ):
        dr.open(outputs / path)
    model = dr.PCA(2).fit(dr.open(outputs / path, layer=layer))
    for new_path in path, "kb":
        assert_allclose(model.transform(outputs / new_path), model.scores_, atol=1e-5)


@pytest.mark.parametrize("path", ["starsolo/ReadsPerGene.out.tab", "salmon/S1"])
def test_bulk_counts(outputs, path):
    totals = COUNTS.sum(axis=0)
    assert_allclose(dr.gram(outputs / path), np.outer(totals, totals))


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("anndataR.h5ad", None),
        ("anndataR.h5ad", "csr"),
        ("anndataR.h5ad", "dense"),
        ("zellkonverter.h5ad", None),
        ("zellkonverter.h5ad", "dense"),
    ],
)
def test_anndata_from_r(outputs, name, layer):
    assert_matches_counts(dr.open(outputs / "r" / name, layer=layer))


def test_annotations_from_anndatar(outputs):
    annotations = dr.open(outputs / "r/anndataR.h5ad").samples.annotations
    assert annotations["group"][:].tolist() == ["ctrl", "stim", "", "stim"] * 10
    assert annotations["site"][:].tolist() == ["Zürich", "Oslo"] * 20
    assert_array_equal(annotations["score"][:], [1.5, np.nan] * 20)


@pytest.mark.parametrize(
    ("name", "factor"), [("write.csv2.csv", 1 / 8), ("write.table.txt", 1e5), ("writeMM.mtx", 1e5)]
)
def test_fractions_and_large_numbers_from_r(outputs, name, factor):
    expected = factor * COUNTS.astype(np.float64)
    data = dr.open(outputs / "r" / name, samples="columns")
    assert_allclose(dr.gram(data), expected.T @ expected, rtol=1e-6)


def test_table_and_sample_sheet_from_r(outputs):
    data = dr.open(outputs / "r/write.csv.csv", sample_sheet=outputs / "r/sample_sheet.csv")
    assert_matches_counts(data)
    annotations = data.samples.annotations
    # NA is a missing value only in a numeric column.
    assert annotations["group"].tolist() == ["ctrl", "stim; 2 h", "NA", "stim"] * 10
    assert_array_equal(annotations["rin"], [7.25, np.nan] * 20)
