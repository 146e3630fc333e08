import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile
from compression import zstd

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp

import dimred_dask as dr
from helpers.common import allow_warning, make_anndata, write_adata
from helpers.formats import CELL_NAMES, COUNTS, GENE_NAMES, assert_matches_counts

pytestmark = allow_warning("raw counts")
FRAME = pd.DataFrame(COUNTS, CELL_NAMES, GENE_NAMES)
TEXT = FRAME.to_csv().encode()


def write_zipped_zarr(path):
    store = write_adata(make_anndata(COUNTS), path.with_name("store.zarr"))
    with zipfile.ZipFile(path, "w") as archive:
        for file in store.rglob("*"):
            archive.write(file, file.relative_to(store))


def write_gzipped_mtx(path):
    with gzip.open(path, "wb") as file:
        scipy.io.mmwrite(file, sp.coo_array(COUNTS))


WRITERS = {
    "x.h5ad": lambda path: write_adata(make_anndata(COUNTS), path),
    "x.zip": write_zipped_zarr,
    "x.parquet": FRAME.to_parquet,
    "x.csv": FRAME.to_csv,
    "x.csv.gz": FRAME.to_csv,
    "x.npy": lambda path: np.save(path, COUNTS),
    "x.npz": lambda path: sp.save_npz(path, sp.csr_array(COUNTS)),
    "x.mtx.gz": write_gzipped_mtx,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("new_name", ["12345", "y.h5", "y.xls.gz"])
def test_content_overrides_suffix(tmp_path, name, new_name):
    WRITERS[name](tmp_path / name)
    data = dr.open((tmp_path / name).rename(tmp_path / new_name), samples="rows")
    has_names = not name.startswith(("x.np", "x.mtx"))
    assert_matches_counts(data, *([CELL_NAMES, GENE_NAMES] if has_names else [None, None]))


def create_tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("matrix.mtx"))
    return buffer.getvalue()


def create_mat():
    buffer = io.BytesIO()
    scipy.io.savemat(buffer, {"X": COUNTS})
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"012901290\n210021002\n", "EIGENSTRAT.*convertf"),
        (b"GENO   12   60 ab cd\0\0", "packed EIGENSTRAT.*plink2 --eigfile"),
        (gzip.compress(b"X\n\0\0\0\3\0\4\4\1"), "R object.*write10xCounts"),
        (gzip.compress(b"RDX3\nX\n\0\0\0\3"), "R object"),
        (b"COREARRAYx0A\0", "GDS.*snpgdsGDS2BED"),
        (gzip.compress(create_tar()), "tar archive.*tar -xf"),
        (create_mat(), "MATLAB"),
        (pickle.dumps([1]), "pickle"),
        (bz2.compress(TEXT), "bzip2 -dk"),
        (lzma.compress(TEXT), "xz -dk"),
        (zstd.compress(TEXT), "zstd -d"),
        (gzip.compress(b"@read1\nACGT\n+\nFFFF\n"), "sequencing reads"),
        (b"# id=a\nchr1\t100\t250\tACGTACGTACGTACGT-1\t2\n", "ATAC fragments"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>\n<p>Sign in</p>\n", "HTML page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", ["input", "input.h5ad"])
def test_unsupported_format_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(dr.InputError, match=f"{name} is .*{message}") as error:
        dr.open(tmp_path / name)
    assert "corrupt" not in str(error.value)


@pytest.mark.parametrize("title", ["PAR1", "GENO", "BUS", "CDF", "CRAM", "X", "BZh", "@id"])
def test_table_whose_title_resembles_a_signature_is_read(tmp_path, title):
    FRAME.rename_axis(title).to_csv(tmp_path / "x.txt", sep="\t")
    data = dr.open(tmp_path / "x.txt", samples="rows")
    assert data.shape == COUNTS.shape


def test_unknown_binary_file_is_not_parsed_as_text(tmp_path):
    (tmp_path / "x.dat").write_bytes(b"\x01\x02\0\xff")
    with pytest.raises(dr.InputError, match="binary, and starts with the bytes 01 02 00 ff"):
        dr.open(tmp_path / "x.dat")


def test_gzipped_hdf5_must_be_decompressed(tmp_path):
    path = write_adata(make_anndata(COUNTS), tmp_path / "x.h5ad")
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(dr.InputError, match="gzipped. Decompress it to read an HDF5 file"):
        dr.open(path)


def test_h5seurat_is_named(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["assays/RNA/counts"] = file["cell.names"] = [0]
    with pytest.raises(dr.InputError, match="h5Seurat.*SeuratDisk::Convert"):
        dr.open(tmp_path / "x.h5")


@pytest.mark.parametrize("option", ["separator", "decimal", "index_column", "modality"])
def test_option_of_another_format_is_rejected(tmp_path, option):
    paths = [write_adata(make_anndata(COUNTS), tmp_path / name) for name in ("x.h5ad", "x.zarr")]
    for data in *paths, COUNTS:
        with pytest.raises(dr.InputError, match=rf"\({option}=\) does not apply"):
            dr.open(data, **{option: ","})
