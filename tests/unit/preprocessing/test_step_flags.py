"""Step flags in Python, and boolean masks in place of lists of names."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dimred_dask as dr
from dimred_dask.pipeline.config import parse_job
from dimred_dask.preprocessing import Recipe
from dimred_dask.preprocessing.registry import STEPS
from dimred_dask.step_flags import STEP_FLAGS


@pytest.fixture
def table(rng):
    return pd.DataFrame(
        rng.normal(size=(30, 6)),
        index=[f"sample{index}" for index in range(30)],
        columns=list("abcdef"),
    )


def compute_variances(values):
    return np.linalg.eigvalsh(np.cov(values, rowvar=False))[::-1][:2]


def test_every_flag_names_an_option_of_a_step():
    for flag in STEP_FLAGS.values():
        assert flag.option in STEPS[flag.step].model_fields


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("scanpy", {"batch_key": "donor", "n_top_genes": 50, "max_mito": 0.1, "min_genes": 5}),
        ("expression", {"log2": True, "categorical": "lane", "regress_out": ["lane"]}),
        (None, {"ld_prune": 0.2, "maf": 0.05, "exclude_regions": "6:1000-2000"}),
    ],
)
def test_recipe_mapping_equals_config_keys(name, flags):
    job = parse_job({"input": "in.zarr", "output": "out.zarr", "recipe": name, **flags})
    recipe = Recipe.parse({"name": name, **flags})
    assert recipe == job.recipe
    assert recipe.is_explicit == (name is not None)
    for key, value in flags.items():
        flag = STEP_FLAGS[key]
        (step,) = (step for step in recipe.steps if step.name == flag.step)
        assert getattr(step, flag.option) in (value, (value,), tuple(np.atleast_1d(value)), 2)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"name": "scanpy", "batchkey": "x"}, "unknown recipe option 'batchkey'.*batch_key"),
        ({"scale": {"max_value": 3}}, "'scale' is a step.*list of steps"),
        ({"n_top_genes": 5}, "n_top_genes needs a recipe with the step variable_features"),
        ({"name": "scanpy", "log2": True}, "already transforms the values"),
        ({"log2": "no"}, "log2: should be True or False"),
        ({"maf": 0.7}, "maf: filter_variants: min_maf"),
        ({"keep": np.ones(29, bool)}, "has 29 entries, but there are 30 samples"),
        ({"extract": np.ones(30, bool)}, "has 30 entries, but there are 6 features"),
        ({"keep": np.ones((30, 1), bool)}, r"one-dimensional.*shape \(30, 1\)"),
        ({"keep": pd.array([True, None], "boolean")}, "entry 1 .* is <NA>"),
        ({"keep": 3}, "should be a file, a list of names or"),
        ({"keep": np.zeros(30, bool)}, "no sample is left"),
    ],
)
def test_invalid_recipe_mapping_is_explained(table, recipe, message):
    with pytest.raises(dr.InputError, match=message):
        dr.PCA(2, recipe=recipe).fit(table)


@pytest.mark.parametrize(
    "convert",
    [
        lambda mask: mask,
        lambda mask: mask.to_numpy(),
        lambda mask: mask.tolist(),
        lambda mask: mask.astype("boolean"),
        lambda mask: mask.reset_index(drop=True),
        lambda mask: mask[::-1],
        lambda mask: mask.index[mask],
        lambda mask: set(mask.index[mask]),
    ],
    ids=["series", "array", "list", "nullable", "range_index", "reordered", "index", "set"],
)
def test_masks_and_names_select_the_same_samples_and_features(table, tmp_path, convert):
    is_kept = table["a"] > 0
    is_excluded = pd.Series([True, True, False, False, False, False], table.columns)
    recipe = {"keep": convert(is_kept), "exclude": convert(is_excluded)}
    model = dr.PCA(2, recipe=recipe).fit(table)
    model.save(tmp_path / "model.zarr")
    loaded = dr.load(tmp_path / "model.zarr")
    assert_array_equal(loaded.feature_names_, list("cdef"))
    assert_allclose(loaded.explained_variance_, compute_variances(table.loc[is_kept, "c":]))
    assert_allclose(loaded.transform(table), model.transform(table))
    parsed = Recipe.parse(recipe)
    assert Recipe.parse(parsed.to_config()) == parsed


def test_labeled_mask_applies_by_position_to_an_unlabeled_array(table):
    is_removed = table["a"] > 0
    model = dr.PCA(2, recipe={"remove": is_removed}).fit(table.to_numpy())
    assert_allclose(model.explained_variance_, compute_variances(table[~is_removed]))


def test_where_accepts_the_text_of_the_command_line():
    def parse_condition(where):
        return Recipe.parse({"name": None, "where": where}).steps[0].where

    assert parse_condition("batch=a") == {"batch": ["a"]}
    assert parse_condition(["batch=a", "sex=F", "batch=b"]) == {"batch": ["a", "b"], "sex": ["F"]}
    with pytest.raises(dr.InputError, match="should be COLUMN=VALUE"):
        parse_condition("batch")


def test_index_of_digits_does_not_reorder_the_mask_of_an_unlabeled_array(table):
    is_removed = (table["a"] > 0).set_axis([str(index) for index in range(len(table))][::-1])
    model = dr.PCA(2, recipe={"remove": is_removed}).fit(table.to_numpy())
    assert_allclose(model.explained_variance_, compute_variances(table[~is_removed.to_numpy()]))


def test_reordered_mask_with_an_unknown_name_is_rejected(table):
    is_excluded = pd.Series([True, False, False, False, False, False], list("abcdez"))
    model = dr.PCA(2, recipe={"exclude": is_excluded}).fit(table)
    assert_array_equal(model.feature_names_, list("bcdef"))
    with pytest.raises(dr.InputError, match="mask lacks 1 of the features .* such as 'f'"):
        dr.PCA(2, recipe={"exclude": is_excluded[::-1]}).fit(table)
