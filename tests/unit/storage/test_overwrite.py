"""`--overwrite` replaces only this package's earlier output of the same kind."""

import shutil
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import dimred_dask as dr
from helpers.common import make_anndata, make_low_rank_matrix, write_adata

ARCHIVE = Path(__file__).parents[2] / "integration/stored_data/format_v1.zip"


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def run_command(invoke_cli, rng):
    """Return a function that runs a command line in a directory with x.h5ad and r.zarr."""
    write_adata(make_anndata(make_low_rank_matrix(rng, 20, 6)), Path("x.h5ad"))

    def run_and_check(command_line, expected_status=0):
        completed = invoke_cli(*command_line.split())
        assert completed.returncode == expected_status, completed.stderr
        return completed.stderr

    run_and_check("pca x.h5ad -k 2 -o r.zarr")
    return run_and_check


def assert_refused(run_command, command_line, message="so it is not replaced"):
    files_before = read_tree(".")
    assert message in run_command(f"{command_line} --overwrite", expected_status=2)
    assert read_tree(".") == files_before


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "command",
    [
        "pca x.h5ad -k 2",
        "project r.zarr x.h5ad",
        "convert x.h5ad",
        "example dense --rows 5 --columns 3",
        "export r.zarr --to model",
    ],
)
def test_store_is_replaced_only_if_this_package_wrote_it(run_command, command):
    Path("plain.zarr").mkdir()
    Path("plain.zarr/notes.txt").write_text("user data")
    Path("file.zarr").write_text("user data")
    Path("link.zarr").symlink_to("plain.zarr")
    zarr.save_array("atlas.zarr/donor", np.ones(3))
    zarr.create_group("group.zarr", attributes={"format_version": 1})
    for name in "plain", "file", "link", "atlas", "group":
        assert_refused(run_command, f"{command} -o {name}.zarr")
    Path("output.zarr").mkdir()
    for _ in range(2):
        run_command(f"{command} -o output.zarr --overwrite")


def test_store_of_another_type_is_not_replaced(run_command):
    run_command("convert x.h5ad -o converted.zarr")
    run_command("pca converted.zarr -k 2 -o fit.zarr")
    Path("converted.zarr").rename("moved.zarr")
    with pytest.raises(dr.InputError, match="not a result but a converted store"):
        dr.load("fit.zarr").save("moved.zarr", overwrite=True)
    assert_refused(run_command, "export fit.zarr --to model -o r.zarr")
    assert_refused(run_command, "convert x.h5ad -o r.zarr")


def test_model_input_and_stream_are_not_replaced(run_command):
    assert_refused(run_command, "project r.zarr x.h5ad -o r.zarr", "overlaps the input")
    run_command("pca r.zarr/scores -k 1 -o second.zarr")
    with pytest.raises(dr.InputError, match="overlaps the input"):
        dr.load("second.zarr").save("r.zarr", overwrite=True)
    dr.Stream.init("stream.zarr", "x.h5ad", n_components=2)
    assert_refused(run_command, "pca x.h5ad -o stream.zarr", "would change the stream")


def test_foreign_files_inside_a_result_are_kept(run_command):
    names = "notes.txt", "2024", "figures/1", "scores/README"
    Path("r.zarr/figures").mkdir()
    for name in names:
        Path("r.zarr", name).write_text(name)
    Path("r.zarr/dangling").symlink_to("absent")
    Path("link.zarr").symlink_to("r.zarr")
    run_command("pca x.h5ad -k 3 -o link.zarr --overwrite")
    assert [Path("r.zarr", name).read_text() for name in names] == list(names)
    assert Path("r.zarr/dangling").readlink() == Path("absent")
    assert dr.load("r.zarr").n_components_ == 3


def test_added_arrays_and_copies_by_xarray_are_not_replaced(run_command):
    xr.open_zarr("r.zarr").to_zarr("copy.zarr", consolidated=False)
    assert_refused(run_command, "pca x.h5ad -o copy.zarr")
    zarr.create_array("r.zarr/clusters", data=np.arange(20))
    assert_refused(run_command, "pca x.h5ad -o r.zarr", "'clusters'")
    run_command("convert x.h5ad -o converted.zarr")
    zarr.create_array("converted.zarr/obs/clusters", data=np.arange(20))
    assert_refused(run_command, "convert x.h5ad -o converted.zarr", "'obs/clusters'")


def test_stores_of_the_first_release_are_replaced_completely(run_command):
    shutil.unpack_archive(ARCHIVE, "released")
    model = dr.load("r.zarr")
    expected_files = {path.relative_to("r.zarr") for path in read_tree("r.zarr")}
    for name in "result", "genotypes", "projected", "partial_fit":
        store = Path(f"released/{name}.zarr")
        model.save(store, overwrite=True)
        assert {path.relative_to(store) for path in read_tree(store)} == expected_files


@pytest.mark.parametrize("is_large", [False, True])
def test_loaded_result_saved_onto_itself_is_unchanged(run_command, request, is_large):
    if is_large:
        request.getfixturevalue("lazy_loading")
    expected = xr.open_zarr("r.zarr").load()
    model = dr.load("r.zarr")
    for _ in range(2):
        model.save("r.zarr", overwrite=True)
    xr.testing.assert_identical(xr.open_zarr("r.zarr"), expected)
    assert_array_equal(model.scores_, expected.scores)
    assert_array_equal(model.sample_names_, expected["sample"])


def test_export_does_not_replace_the_input_even_after_a_move(run_command):
    assert_refused(run_command, "export r.zarr --to h5ad -o x.h5ad", "overlaps the input")
    Path("x.h5ad").rename("moved.h5ad")
    for format_name in "h5ad", "model":
        assert_refused(run_command, f"export r.zarr --to {format_name} -o moved.h5ad")
    assert_refused(run_command, "report r.zarr -o moved.h5ad")


def test_h5ad_export_with_an_added_column_is_not_replaced(run_command):
    command = "export r.zarr --to h5ad -o pca.h5ad"
    run_command(command)
    with h5py.File("pca.h5ad", "r+") as file:
        del file.attrs["dimred-dask-columns"]  # As release 0.1.0 wrote it.
    run_command(f"{command} --overwrite")
    adata = anndata.read_h5ad("pca.h5ad")
    adata.obs["cluster"] = 1
    write_adata(adata, Path("pca.h5ad"))
    assert_refused(run_command, command)


def test_csv_export_replaces_only_an_export_that_is_not_the_input(run_command):
    pd.DataFrame({"sample": ["a"], "PC1": [1]}).to_csv("user.csv", index=False)
    assert_refused(run_command, "export r.zarr --to csv -o user.csv")
    for _ in range(2):
        run_command("export r.zarr --to csv -o pca.csv --overwrite")
    run_command("pca pca_loadings.csv --samples rows -k 1 -o second.zarr")
    assert_refused(run_command, "export second.zarr --to csv -o pca.csv", "overlaps the input")


def test_examples_and_plink_exports_replace_only_their_own_files(run_command):
    for _ in range(2):
        run_command("example genotypes --rows 30 --columns 80 -o g.bed --overwrite")
        run_command("example bulk --rows 4 --columns 8 -o b.csv --overwrite")
    run_command("pca g.bed -k 2 -o g.zarr")
    for _ in range(2):
        run_command("export g.zarr --to plink -o g --overwrite")
    Path("g.log").write_text("PLINK v2.0\nOptions in effect:\n  --out g\n  --pca allele-wts\n")
    assert_refused(run_command, "export g.zarr --to plink -o g")
    Path("g.log").unlink()
    Path("g.afreq").write_text("#CHROM\tID\tREF\tALT\tALT_FREQS\tOBS_CT\n")
    assert_refused(run_command, "export g.zarr --to plink -o g")
    Path("g.fam").write_text("family donor 0 0 0 -9\n")
    assert_refused(run_command, "example genotypes -o g.bed")
    Path("b.csv").write_text("gene,donor\nTP53,4\n")
    assert_refused(run_command, "example bulk -o b.csv")


def test_report_replaces_only_a_report(run_command):
    Path("user.html").write_text("<!DOCTYPE html><p>Notes</p>")
    assert_refused(run_command, "report r.zarr -o user.html")
    Path("job.yaml").write_text("{task: gram, input: x.h5ad, output: gram.zarr}")
    run_command("run job.yaml")
    for _ in range(2):
        run_command("report gram.zarr -o page.html --overwrite")


def test_output_with_the_name_of_an_input_in_another_directory_is_replaced(run_command, rng):
    zarr.create_array("values.zarr", data=make_low_rank_matrix(rng, 30, 6))
    dr.PCA(2).fit("values.zarr").save("results/values.zarr")
    dr.PCA(3).fit("values.zarr").save("results/values.zarr", overwrite=True)
    assert dr.load("results/values.zarr").n_components_ == 3
