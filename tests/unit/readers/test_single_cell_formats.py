import subprocess
import sys
import warnings

import anndata
import h5py
import hdf5plugin
import mudata
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.readers.omissions import list_omitted_elements
from helpers.common import allow_warning, make_anndata, write_adata
from helpers.formats import CELL_NAMES, COUNTS, GENE_NAMES, assert_matches_counts

pytestmark = allow_warning("raw counts")
R_MISSING_INTEGER = -(2**31)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))


def read_annotations(labels):
    return {name: column[:].tolist() for name, column in labels.annotations.items()}


@pytest.mark.parametrize("name", ["x.h5ad", "x.zarr"])
def test_numbered_members_of_anndata_0_14(tmp_path, name):
    adata = make_anndata(COUNTS + 1, layers={"z": COUNTS + 2, "a/b": sp.csr_matrix(COUNTS)})
    adata.obs["CD4/CD8"] = np.arange(40.0)
    adata.obsm["X_umap"] = COUNTS[:, :2]
    data = dr.open(write_adata(adata, tmp_path / name, compat="0.14"), layer="a/b")
    assert_matches_counts(data)
    assert read_annotations(data.samples) == {"batch": ["a", "b"] * 20, "CD4/CD8": [*range(40)]}
    assert sorted(list_omitted_elements(data)) == ["X", "layers/z", "obsm/X_umap"]


@pytest.mark.parametrize("code", [2, 100])
def test_category_code_out_of_range_is_an_error(tmp_path, code):
    adata = make_anndata(COUNTS)
    adata.obs["group"] = pd.Categorical.from_codes(np.arange(len(adata)) % 2, ["a", "b"])
    path = tmp_path / "cells.h5ad"
    write_adata(adata, path)
    with h5py.File(path, "r+") as file:
        file["obs/group/codes"][3] = code
    message = rf"cells.h5ad.*obs/group: the entry at index 3 has the category code {code}, but"
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(2, recipe="none").fit(path).save(tmp_path / "pca.zarr")


def test_null_x_error_names_the_layers(tmp_path):
    path = write_adata(make_anndata(COUNTS, layers={"counts": COUNTS}), tmp_path / "x.h5ad")
    with h5py.File(path, "r+") as file:
        del file["X"]
        file.create_dataset("X", data=h5py.Empty("f4")).attrs["encoding-type"] = "null"
    with pytest.raises(dr.InputError, match="has no X.*--layer.*counts"):
        dr.open(path)
    assert_matches_counts(dr.open(path, layer="counts"))


@pytest.mark.parametrize(
    "encode_text", [str, np.bytes_, lambda text: np.array([text], "S")], ids=["str", "bytes", "1d"]
)
def test_layouts_of_r_packages(tmp_path, encode_text):
    matrix = sp.csr_matrix(COUNTS)
    with h5py.File(tmp_path / "x.h5ad", "w") as file:
        file["X"] = np.log1p(COUNTS)
        for field in "data", "indices", "indptr":
            file[f"raw/X/{field}"] = getattr(matrix, field)
        file["raw/X"].attrs.update(
            {"encoding-type": encode_text("csr_matrix"), "shape": [40.0, 12]}
        )
        file["obs/_index"] = np.array(CELL_NAMES, "S")
        file["var/_index"] = file["raw/var/_index"] = np.array(GENE_NAMES, "S")
        file["obs/orig.ident"] = np.array([0, 1, R_MISSING_INTEGER, 1] * 10, np.int32)
        file["obs/__categories/orig.ident"] = np.array(["ctrl", "stim"], "S")
        for key in "obs", "var", "raw/var":
            file[key].attrs["_index"] = encode_text("_index")
        file["obs"].attrs["column-order"] = encode_text("orig.ident")
        file["var"].attrs["column-order"] = h5py.Empty("f8")
    data = dr.open(tmp_path / "x.h5ad", layer="raw")
    assert_matches_counts(data)
    assert read_annotations(data.samples) == {"orig.ident": ["ctrl", "stim", "", "stim"] * 10}
    assert dr.open(tmp_path / "x.h5ad").feature_names.tolist() == GENE_NAMES
    assert list_omitted_elements(data) == ["X", "var"]


@pytest.mark.parametrize("encode", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("filter_name", ["zstd", "lz4", "bzip2"])
def test_hdf5plugin_filters(tmp_path, filter_name, encode):
    adata = make_anndata(encode(COUNTS))
    path = write_adata(adata, tmp_path / "x.h5ad", compression=hdf5plugin.FILTERS[filter_name])
    assert_matches_counts(dr.open(path))


def test_hdf5plugin_is_imported_on_demand_or_reported_as_missing(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("matrix", data=COUNTS, compression=hdf5plugin.LZ4())
    script = """if True:
        import sys, h5py
        from dimred_dask.errors import DimredError
        from dimred_dask.storage.hdf5_arrays import Hdf5Array
        sys.modules["hdf5plugin"] = None
        try:
            Hdf5Array("x", h5py.File(sys.argv[1])["matrix"])
        except DimredError as error:
            print(error)
        del sys.modules["hdf5plugin"]
        print(Hdf5Array("x", h5py.File(sys.argv[1])["matrix"])[:].sum())
    """
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "x.h5"], text=True)
    assert "dimred-dask[hdf5]" in output
    assert float(output.split()[-1]) == COUNTS.sum()


def write_with_loompy(path, genes, cells):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        import loompy  # It compiles its Numba kernels on import.

        loompy.create(str(path), COUNTS.T, genes, cells)


def write_loom_2(path, genes, cells):
    """Write version 2 of the format, in which text has a fixed length."""
    with h5py.File(path, "w") as file:
        file["matrix"] = COUNTS.T
        for group, attributes in ("row_attrs", genes), ("col_attrs", cells):
            for key, texts in attributes.items():
                file[f"{group}/{key}"] = np.strings.encode(texts, "ascii", "xmlcharrefreplace")


@pytest.mark.parametrize(
    "write_loom", [write_loom_2, pytest.param(write_with_loompy, marks=pytest.mark.long)]
)
def test_loom_text_is_decoded(tmp_path, write_loom):
    kinds = ["γδ T", "naïve B", "R&D", "a&copy"] * 10
    cells = {"CellID": np.array(CELL_NAMES), "kind": np.array(kinds)}
    write_loom(tmp_path / "x.loom", {"Gene": np.array(GENE_NAMES)}, cells)
    data = dr.open(tmp_path / "x.loom")
    assert_matches_counts(data)
    assert read_annotations(data.samples) == {"kind": kinds}


@pytest.fixture(scope="module")
def mdata():
    """Two modalities. The first lists the cells in reverse, and has one that the second lacks."""
    cell_names = ["extra", *CELL_NAMES[::-1]]
    protein = anndata.AnnData(pd.DataFrame(np.ones((41, 2)), cell_names, ["CD4", "CD8"]))
    rna = make_anndata(sp.csr_matrix(COUNTS), layers={"doubled": 2 * COUNTS})
    modalities = mudata.MuData({"protein": protein, "rna": rna})
    modalities.obs["label"] = pd.Categorical(modalities.obs_names.str.upper())
    modalities.obs["protein:total"] = 2.0
    return modalities


@pytest.mark.parametrize("name", ["x.h5mu", "x.zarr", None])
@allow_warning("Consolidated metadata")
def test_mudata_modality(tmp_path, mdata, name):
    source = mdata if name is None else tmp_path / name
    if name:
        (mdata.write_h5mu if name == "x.h5mu" else mdata.write_zarr)(source)
    data = dr.open(source, modality="rna")
    assert_matches_counts(data)
    expected_labels = [cell_name.upper() for cell_name in CELL_NAMES]
    assert read_annotations(data.samples) == {"batch": ["a", "b"] * 20, "label": expected_labels}
    doubled = dr.open(source, modality="rna", layer="doubled")
    assert_allclose(dr.gram(doubled), 4 * COUNTS.T @ COUNTS)
    assert dr.open(source, modality="protein").shape == (41, 2)
    for modality in None, "atac":
        with pytest.raises(dr.InputError, match="MuData with the modalities protein, rna.*--modal"):
            dr.open(source, modality=modality)
    if name:
        assert list_omitted_elements(data) == ["mod/protein", "mod/rna/layers/doubled"]


def test_modality_flag(tmp_path, mdata, invoke_cli):
    mdata.write_h5mu(tmp_path / "x.h5mu")
    assert "40 samples × 12 features" in invoke_cli("info", "x.h5mu", "--modality", "rna").stdout
    assert invoke_cli("info", "x.h5mu").returncode == 2


@pytest.mark.parametrize(
    ("matrix_name", "barcodes_name", "genes_name", "rows_are_cells"),
    [
        ("cells_x_genes.mtx", "cells_x_genes.barcodes.txt", "cells_x_genes.genes.txt", True),
        ("cells_x_genes.mature.mtx", "cells_x_genes.barcodes.txt", "cells_x_genes.genes.txt", True),
        ("spliced.mtx", "spliced.barcodes.txt", "spliced.genes.txt", True),
        ("quants_mat.mtx", "quants_mat_rows.txt", "quants_mat_cols.txt", True),
        ("UniqueAndMult-EM.mtx", "barcodes.tsv", "features.tsv", False),
        ("unspliced.mtx", "barcodes.tsv", "features.tsv", False),
    ],
)
def test_name_files_of_quantifiers(
    tmp_path, matrix_name, barcodes_name, genes_name, rows_are_cells
):
    def write_fileset(counts):
        matrix = sp.coo_array(counts if rows_are_cells else counts.T)
        scipy.io.mmwrite(tmp_path / matrix_name, matrix)
        write_lines(tmp_path / barcodes_name, CELL_NAMES[: len(counts)])
        write_lines(tmp_path / genes_name, GENE_NAMES)

    write_fileset(COUNTS)
    assert_matches_counts(dr.open(tmp_path / matrix_name))
    square = COUNTS[:12]
    write_fileset(square)
    assert_allclose(dr.gram(tmp_path), square.T @ square)
    (tmp_path / barcodes_name).unlink()
    with pytest.raises(dr.InputError, match=f"requires {barcodes_name}"):
        dr.open(tmp_path / matrix_name)


def test_starsolo_directory_selects_filtered_matrix(tmp_path):
    for name, counts in ("raw", np.vstack([COUNTS, COUNTS])), ("filtered", COUNTS):
        (tmp_path / name).mkdir()
        scipy.io.mmwrite(tmp_path / name / "matrix.mtx", sp.coo_array(counts.T))
        scipy.io.mmwrite(tmp_path / name / "UniqueAndMult-EM.mtx", sp.coo_array(counts.T + 1))
        write_lines(tmp_path / name / "barcodes.tsv", (CELL_NAMES * 2)[: len(counts)])
        features = (f"id{gene}\t{gene}\tGene Expression" for gene in GENE_NAMES)
        write_lines(tmp_path / name / "features.tsv", features)
    assert_matches_counts(dr.open(tmp_path))
    assert dr.open(tmp_path / "raw").shape == (80, 12)


def test_alevin_fry_usa_mode_sums_spliced_and_ambiguous(tmp_path, rng):
    spliced = rng.binomial(COUNTS.astype(int), 0.7)
    unspliced = rng.poisson(1, COUNTS.shape)
    directory = tmp_path / "alevin"
    directory.mkdir()
    matrix = sp.coo_array(np.hstack([spliced, unspliced, COUNTS - spliced]))
    # alevin-fry 0.21 writes the entries in any order, and pads the entry count with spaces.
    entries = rng.permutation(np.column_stack([matrix.row + 1, matrix.col + 1, matrix.data]))
    header = "%%MatrixMarket matrix coordinate real general", "% written by sprs"
    lines = [*header, f"40 36 {matrix.nnz:<20}", *(" ".join(map(str, entry)) for entry in entries)]
    write_lines(directory / "quants_mat.mtx", lines)
    for name in "bootstraps_mean", "bootstraps_var", "geqc_counts", "probe_quants_mat":
        scipy.io.mmwrite(directory / f"{name}.mtx", 2 * matrix)
    write_lines(directory / "quants_mat_rows.txt", CELL_NAMES)
    column_names = [gene + suffix for suffix in ("", "-U", "-A") for gene in GENE_NAMES]
    write_lines(directory / "quants_mat_cols.txt", column_names)
    assert_matches_counts(dr.open(tmp_path))
    for layer, expected in ("unspliced", unspliced), ("total", COUNTS + unspliced):
        assert_allclose(dr.gram(dr.open(tmp_path, layer=layer)), expected.T @ expected)


@pytest.mark.parametrize("has_repeat", [False, True])
def test_all_concatenated_barcodes_get_a_file_suffix_if_any_repeats(tmp_path, rng, has_repeat):
    barcodes = ["".join(bases) + "-1" for bases in rng.choice(list("ACGT"), (80, 16))]
    if has_repeat:
        barcodes[-1] = barcodes[0]
    paths = []
    for name, names in ("a", barcodes[:40]), ("b", barcodes[40:]):
        adata = anndata.AnnData(pd.DataFrame(COUNTS, names, GENE_NAMES))
        paths.append(write_adata(adata, tmp_path / f"{name}.h5ad"))
    suffixes = ["@a"] * 40 + ["@b"] * 40 if has_repeat else [""] * 80
    expected = [barcode + suffix for barcode, suffix in zip(barcodes, suffixes, strict=True)]
    assert_array_equal(dr.open(paths).sample_names, expected)
    # A sample sheet may also have the suffix only on the barcodes that repeat.
    for keys in expected, [*barcodes[:-1], expected[-1]]:
        pd.DataFrame({"cell": keys, "depth": range(80)}).to_csv(tmp_path / "s.csv", index=False)
        data = dr.open(paths, sample_sheet=tmp_path / "s.csv")
        assert data.samples.annotations["depth"][:].tolist() == [*range(80)]
