"""Converted stores and exports keep the warnings of the run that produced them."""

import anndata
import zarr


def test_conversion_and_h5ad_export_keep_their_warnings(rng, invoke_cli):
    array = zarr.create_array("values.zarr", shape=(60, 10), chunks=(20, 10), dtype="f8")
    array[:40] = rng.normal(size=(40, 10))
    message = "has no stored data for 1 of its chunks"
    assert message in invoke_cli("convert", "values.zarr", "-o", "converted.zarr").stdout
    assert message in invoke_cli("info", "converted.zarr").stdout
    invoke_cli("pca", "values.zarr", "-k", 2, "-o", "result.zarr")
    invoke_cli("export", "result.zarr", "--to", "h5ad", "-o", "result.h5ad")
    (warning,) = anndata.read_h5ad("result.h5ad").uns["pca"]["warnings"]
    assert message in warning
