"""`convert` warns about the elements that it omits, and publishes only a readable store."""

from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal

import dimred_dask as dr
from dimred_dask.examples import write_genotypes
from helpers.common import make_anndata, make_low_rank_matrix, run_cli_subprocess, write_adata


@pytest.mark.parametrize("name", ["x.h5ad", "x.zarr"])
def test_stored_warning_lists_every_omitted_element(invoke_cli, rng, name):
    adata = make_anndata(make_low_rank_matrix(rng, 8, 5))
    write_adata(adata, Path(f"plain_{name}"))
    assert "Warning" not in invoke_cli("convert", f"plain_{name}", "-o", "plain.out.zarr").stderr

    adata.raw = adata.copy()
    adata.layers["counts"] = adata.X.copy()
    adata.obsm["X_umap"] = np.ones((8, 2))
    adata.varm["PCs"] = np.ones((5, 2))
    adata.obsp["distances"] = scipy.sparse.eye(8, format="csr")
    adata.varp["correlations"] = np.eye(5)
    adata.uns["study"] = "atlas"
    write_adata(adata, Path(name))
    always_omitted = "obsm/X_umap, obsp/distances, raw, uns/study, varm/PCs, varp/correlations."
    for layer, omitted_matrix in ("X", "layers/counts"), ("counts", "X"):
        completed = invoke_cli("convert", name, "--layer", layer, "-o", f"{layer}.out.zarr")
        (message,) = zarr.open_group(f"{layer}.out.zarr", mode="r").attrs["warnings"]
        assert f"and not {omitted_matrix}, {always_omitted}" in message
        assert message in completed.stderr


def test_warning_lists_omitted_loom_embeddings(invoke_cli):
    with h5py.File("x.loom", "w") as file:
        file["matrix"] = np.eye(4)
        file["row_attrs/Gene"] = file["col_attrs/CellID"] = [b"a", b"b", b"c", b"d"]
        file["col_attrs/tSNE"] = np.ones((4, 2))
    assert "and not col_attrs/tSNE." in invoke_cli("convert", "x.loom", "-o", "x.zarr").stderr


def test_warning_lists_centimorgans_unless_all_are_zero(invoke_cli):
    write_genotypes(Path("x.bed"), 8, 30)
    assert "Warning" not in invoke_cli("convert", "x.bed", "-o", "x.zarr").stderr
    Path("x.bim").write_text(Path("x.bim").read_text().replace("variant9\t0", "variant9\t0.5"))
    assert "and not x.bim/CM." in invoke_cli("convert", "x.bed", "-o", "y.zarr").stderr


@pytest.mark.parametrize("sparse_format", ["csr", "csc"])
@pytest.mark.parametrize(
    ("last_value", "column_count", "value_dtype", "index_dtype"),
    [
        (65_535, 65_536, "uint16", "uint16"),
        (65_536, 65_537, "float32", "int32"),
        (0.5, 40, "float32", "uint16"),
        (-1, 40, "float32", "uint16"),
    ],
)
def test_sparse_store_has_the_narrowest_exact_types(
    invoke_cli, rng, sparse_format, last_value, column_count, value_dtype, index_dtype
):
    values = np.zeros((6, column_count), np.float32)
    values[:, -40:] = rng.poisson(1, (6, 40))
    values[-1, -1] = last_value
    scipy.sparse.save_npz("x.npz", scipy.sparse.coo_array(values).asformat(sparse_format))
    invoke_cli("convert", "x.npz", "-o", "x.zarr")
    group = zarr.open_group("x.zarr/X", mode="r")
    assert (group["data"].dtype, group["indices"].dtype) == (value_dtype, index_dtype)
    assert_array_equal(anndata.read_zarr("x.zarr").X.toarray(), values)
    assert_array_equal(anndata.io.sparse_dataset(group)[4:].toarray(), values[4:])
    assert_array_equal(anndata.experimental.read_elem_lazy(group).compute().toarray(), values)
    expected_means = values.mean(0, dtype=np.float64)
    assert np.allclose(dr.PCA(1, recipe="none").fit("x.zarr").mean_, expected_means, 1e-12, 0)


@pytest.mark.long
def test_unreadable_vcf_conversion_leaves_no_store(tmp_path):
    lines = [
        "##fileformat=VCFv4.2",
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">',
        "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b".replace(" ", "\t"),
        "1 1 . A G . . . GT 0/0/1/1 0/0/0/1".replace(" ", "\t"),
    ]
    (tmp_path / "x.vcf").write_text("\n".join(lines) + "\n")
    completed = run_cli_subprocess("convert", "x.vcf", "-o", "x.zarr", cwd=tmp_path)
    assert completed.returncode == 2
    assert "x.vcf, line 4: the GT field of sample a has more than two" in completed.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["x.vcf"]
