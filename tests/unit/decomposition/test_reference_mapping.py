"""Projection onto a reference: gene names, absent features, and the coordinates of the samples."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from helpers.common import allow_warning, make_anndata, make_low_rank_matrix, simulate_counts
from helpers.genotypes import (
    make_sample_ids,
    make_variant_table,
    simulate_genotypes,
    standardize_calls,
    write_bed,
)

GENE_COUNT = 40
SYMBOLS = [f"AL62730{index // 2}.{index % 2 + 1}" for index in range(GENE_COUNT)]
IDS = [f"ENSG{index:011}" for index in range(GENE_COUNT)]
OLD_IDS = [f"{name}.3" for name in IDS]
NEW_IDS = [f"{name}.{3 + index % 2}" for index, name in enumerate(IDS)]
allow_absent_features = allow_warning("lacks")


def label_genes(values, names, **annotations):
    return ad.AnnData(values, var=pd.DataFrame(annotations, index=names))


@pytest.mark.parametrize(
    ("fitted_names", "fitted_annotations", "names", "annotations"),
    [
        (SYMBOLS, {"gene_ids": IDS}, IDS, {}),
        (SYMBOLS, {"gene_ids": IDS}, NEW_IDS, {}),
        (SYMBOLS, {"gene_ids": OLD_IDS}, SYMBOLS[::-1], {"gene_ids": NEW_IDS}),
        (SYMBOLS, {"gene_ids": IDS}, SYMBOLS, {"gene_ids": [f"other{name}" for name in IDS]}),
        (SYMBOLS, {}, IDS, {"feature_name": pd.Categorical(SYMBOLS)}),
        (IDS, {"feature_name": SYMBOLS}, SYMBOLS, {}),
        (IDS, {"gene_ids": IDS, "symbol": SYMBOLS}, SYMBOLS, {}),
        (IDS, {}, SYMBOLS, {"gene_ids": NEW_IDS}),
        (SYMBOLS, {"gene_ids": IDS}, ["RENAMED", *SYMBOLS[1:]], {"ensembl_id": NEW_IDS}),
        (OLD_IDS, {}, NEW_IDS, {}),
    ],
)
def test_genes_match_by_symbol_or_identifier(
    rng, tmp_path, fitted_names, fitted_annotations, names, annotations
):
    values = make_low_rank_matrix(rng, 50, GENE_COUNT)
    fitted = dr.PCA(3).fit(label_genes(values, fitted_names, **fitted_annotations))
    fitted.export_model(tmp_path / "model.zarr")
    query = label_genes(values, names, **annotations)[:, rng.permutation(GENE_COUNT)].copy()
    assert_allclose(dr.load(tmp_path / "model.zarr").transform(query), fitted.scores_, atol=1e-9)


def test_row_numbers_and_symbol_suffixes_do_not_match(rng):
    values = make_low_rank_matrix(rng, 50, GENE_COUNT)
    model = dr.PCA(3).fit(label_genes(values, SYMBOLS, gene_id=range(GENE_COUNT)))
    names = [f"{name}5" for name in SYMBOLS]
    with pytest.raises(dr.InputError, match="too little overlap"):
        model.transform(label_genes(values, names, gene_id=range(GENE_COUNT)), min_overlap=0)


@pytest.mark.parametrize("recipe", ["scanpy", "pearson"])
@pytest.mark.parametrize("encode", [np.asarray, sp.csc_matrix])
def test_absent_zero_equals_zero_counts(rng, recipe, encode):
    counts = simulate_counts(rng, 100)
    model = dr.PCA(3, recipe={"name": recipe, "n_top_genes": 100}).fit(make_anndata(counts))
    with pytest.warns(dr.DimredWarning, match="lacks 50 .* as zero"):
        scores = model.transform(make_anndata(encode(counts))[:, :49:-1].copy(), absent="zero")
    counts[:, :50] = 0
    assert_allclose(scores, model.transform(make_anndata(counts)), atol=1e-4)


@allow_absent_features
def test_min_overlap_sets_the_limit(rng):
    frame = pd.DataFrame(make_low_rank_matrix(rng)).add_prefix("gene")
    model = dr.PCA(3).fit(frame)
    with pytest.raises(dr.InputError, match="overlap of 25.0%, lower --min-overlap"):
        model.transform(frame.iloc[:, :10])
    with pytest.raises(dr.InputError, match="overlap of 90.0%.* from 0.95"):
        model.transform(frame.iloc[:, :36], min_overlap=0.95)
    expected = (frame - frame.mean()).to_numpy()[:, :10] @ model.components_[:, :10].T
    assert_allclose(model.transform(frame.iloc[:, :10], min_overlap=0.25), expected, atol=1e-9)
    for name, value in ("min_overlap", 50), ("absent", "nan"):
        with pytest.raises(dr.InputError, match=name):
            model.transform(frame, **{name: value})


@pytest.mark.parametrize("encode", [np.asarray, sp.csr_matrix, sp.csc_matrix])
def test_residual_fraction_matches_numpy(rng, tmp_path, invoke_cli, small_blocks, encode):
    values = make_low_rank_matrix(rng, density=0.2)
    model = dr.PCA(3, recipe="standardize", whiten=True).fit(make_anndata(values))
    model.save(tmp_path / "model.zarr")
    make_anndata(encode(values))[:, :9:-1].copy().write_h5ad(tmp_path / "new.h5ad")
    options = "--absent", "zero", "--min-overlap", 0.7
    for name, arguments, absent_values in ("mean", (), model.mean_[:10]), ("zero", options, 0):
        assert (
            invoke_cli(
                "project", "model.zarr", "new.h5ad", *arguments, "-o", f"{name}.zarr"
            ).returncode
            == 0
        )
        values[:, :10] = absent_values
        standardized = (values - model.mean_) / model.scale_
        residuals = standardized - standardized @ model.components_.T @ model.components_
        expected = np.sum(residuals**2, axis=1) / np.sum(standardized**2, axis=1)
        assert_allclose(
            xr.open_zarr(tmp_path / f"{name}.zarr").residual_fraction, expected, rtol=1e-8
        )


def test_absent_variants_equal_missing_calls(rng, tmp_path, invoke_cli):
    calls = simulate_genotypes(rng, 80, 1000)
    fitted_calls, new_calls = calls[:70], calls[70:]
    model = dr.PCA(2).fit(write_bed(tmp_path / "reference", fitted_calls))
    model.save(tmp_path / "model.zarr")
    is_present = rng.random(1000) < 0.3
    new_calls[0] = new_calls[:, ~is_present] = np.nan
    names = make_sample_ids(10, "new")
    write_bed(tmp_path / "padded", new_calls, sample_ids=names)
    write_bed(
        tmp_path / "subset", new_calls[:, is_present], make_variant_table(1000)[is_present], names
    )

    expected_scores, expected_fractions = np.full((10, 2), np.nan), np.full(10, np.nan)
    standardized = standardize_calls(new_calls, fitted_calls)
    for index in range(1, 10):
        is_called = np.isfinite(new_calls[index])
        observed = standardized[index, is_called]
        expected_scores[index], squares = np.linalg.lstsq(model.components_.T[is_called], observed)[
            :2
        ]
        expected_fractions[index] = squares[0] / (observed @ observed)
    for name in "padded", "subset":
        arguments = "model.zarr", f"{name}.bed", "--no-shrinkage-correction", "-o", f"{name}.zarr"
        run = invoke_cli("project", *arguments)
        assert run.returncode == 0
        assert "such as new0, have too few calls" in run.stderr
        result = xr.open_zarr(tmp_path / f"{name}.zarr")
        assert_allclose(result.scores, expected_scores, atol=1e-4)
        assert_allclose(result.residual_fraction, expected_fractions, atol=1e-6)
        assert_array_equal(result.call_count, np.isfinite(new_calls).sum(1))

    assert (
        invoke_cli("project", "model.zarr", "subset.bed", "--plain", "-o", "plain.zarr").returncode
        == 0
    )
    result = xr.open_zarr(tmp_path / "plain.zarr")
    assert_array_equal(np.isnan(result.scores[:, 0]), np.arange(10) == 0)
    assert_array_equal(result.call_count, np.isfinite(new_calls).sum(1))
    with pytest.raises(dr.InputError, match="absent variant is a missing call"):
        model.transform(tmp_path / "subset.bed", absent="zero")
    with pytest.raises(dr.InputError, match="too little overlap.*--extract"):
        model.transform(tmp_path / "subset.bed", min_overlap=0.5)
