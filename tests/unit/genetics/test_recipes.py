"""Recipes given as lists of genotype steps, and validation of allele counts."""

import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse

import dimred_dask as dr
from helpers.common import assert_models_close, compute_reference_pca
from helpers.genotypes import (
    compute_genotype_pca,
    compute_variant_means,
    impute_missing_calls,
    make_sample_ids,
    make_variant_table,
    simulate_genotypes,
    write_bed,
)


@pytest.fixture
def calls(rng):
    return simulate_genotypes(rng)


@pytest.fixture
def bed(calls, tmp_path):
    return write_bed(
        tmp_path / "x", calls, make_variant_table(400, chrom=["1"] * 300 + ["X"] * 100)
    )


@pytest.mark.parametrize("last_steps", [[], ["scale_genotypes"]])
def test_list_of_filters_extends_recipe_genotype(calls, bed, last_steps):
    model = dr.PCA(3, recipe=[{"filter_variants": {"min_maf": 0.2}}, *last_steps]).fit(bed)
    autosomal_calls = calls[:, :300]
    is_common = np.abs(compute_variant_means(autosomal_calls) - 1) <= 0.6 + 1e-9
    assert_models_close(model, compute_genotype_pca(autosomal_calls[:, is_common], 3))


def test_sample_selection_extends_recipe_genotype(calls, bed):
    model = dr.PCA(3, recipe=[{"select_samples": {"keep": make_sample_ids(40)}}]).fit(bed)
    assert_models_close(model, compute_genotype_pca(calls[:40, :300], 3))


@pytest.mark.parametrize("recipe", ["none", [], ["filter_variants", "impute"]])
def test_complete_recipe_is_not_extended(calls, bed, recipe):
    model = dr.PCA(3, recipe=recipe).fit(bed)
    assert_models_close(model, compute_reference_pca(impute_missing_calls(calls), 3))
    stored_recipe = model.report_["config"]["recipe"]
    assert_models_close(dr.PCA(3, recipe=stored_recipe).fit(bed), model)


def test_explicit_scaling_is_not_extended(calls, bed):
    values = impute_missing_calls(calls)
    model = dr.PCA(3, recipe=["filter_variants", "scale"]).fit(bed)
    assert_models_close(model, compute_reference_pca(values / values.std(0, ddof=1), 3))


@pytest.mark.parametrize("code", [-1, -9, 3, 9])
@pytest.mark.parametrize(
    "recipe", ["genotype", ["scale_genotypes"], [{"filter_variants": {"min_maf": 0.45}}]]
)
def test_single_missing_value_code_is_rejected(calls, recipe, code):
    values = impute_missing_calls(calls)
    values[17, 203] = code
    with pytest.raises(dr.InputError, match=rf"sample 17, feature 203 .* is {code}\."):
        dr.PCA(2, recipe=recipe).fit(values)


def test_missing_value_code_is_located_in_every_container(calls, tmp_path, small_blocks):
    values = np.nan_to_num(calls).astype(np.int8)
    values[17, 203] = -1
    zarr.save_array(tmp_path / "x.zarr", values)
    frame = pd.DataFrame(values, make_sample_ids(61), make_sample_ids(400, "rs"))
    for data in tmp_path / "x.zarr", frame, sparse.csr_array(values), sparse.csc_array(values):
        with pytest.raises(dr.InputError, match="sample 17, feature 203"):
            dr.PCA(2, recipe="genotype").fit(data)


def test_deselected_feature_may_hold_any_value(calls):
    frame = pd.DataFrame(
        impute_missing_calls(calls), make_sample_ids(61), make_sample_ids(400, "rs")
    )
    frame.insert(0, "phenotype", -9)
    recipe = [{"select_features": {"remove": ["phenotype"]}}, "impute", "scale_genotypes"]
    model = dr.PCA(3, recipe=recipe).fit(frame)
    assert_models_close(model, compute_genotype_pca(calls, 3))
    np.testing.assert_allclose(model.transform(frame, correct=False), model.scores_, atol=1e-9)


@pytest.mark.parametrize("correct", [False, True])
def test_missing_value_code_is_rejected_in_projection(calls, correct):
    values = impute_missing_calls(calls)
    model = dr.PCA(2, recipe="genotype").fit(values)
    values[17, 203] = -1
    with pytest.raises(dr.InputError, match="sample 17, feature 203"):
        model.transform(values, correct=correct)


def test_missing_value_code_is_rejected_in_partial_fit(calls):
    values = impute_missing_calls(calls)
    model = dr.PCA(2, recipe="genotype").partial_fit(values, freeze=True)
    values[17, 203] = -1
    with pytest.raises(dr.InputError, match="sample 17, feature 203"):
        model.partial_fit(values)
