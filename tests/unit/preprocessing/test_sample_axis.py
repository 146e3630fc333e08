"""Recipes for expression tables raise an error if the rows appear to be genes."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dimred_dask as dr
from helpers.common import assert_models_close

ENSEMBL_IDS = [f"ENSG{index:011}" for index in range(60)]
GENE_SYMBOLS = [
    f"{family}{index}" for family in ("RPL", "Zfp", "SLC", "ABC") for index in range(15)
]
LOCUS_TAGS = [f"LEP_{index}" for index in range(1200)]
CONDITIONS = [f"{condition}_{index}" for condition in ("wt", "ko") for index in range(4)]


def make_frame(rng, row_labels, column_labels):
    return pd.DataFrame(
        rng.gamma(2, 50, (len(row_labels), len(column_labels))), row_labels, column_labels
    )


@pytest.mark.parametrize("genes", [ENSEMBL_IDS, GENE_SYMBOLS, LOCUS_TAGS, range(1200)])
def test_genes_in_rows_raise(rng, tmp_path, genes):
    frame = make_frame(rng, genes, CONDITIONS)
    for recipe in "bulk", "expression":
        for data in frame, xr.DataArray(frame):
            with pytest.raises(dr.InputError, match=r'samples="columns".*\.T'):
                dr.PCA(2, recipe=recipe).fit(data)
    with pytest.raises(dr.InputError, match="genes × samples"):
        dr.Stream.init(tmp_path / "stream", frame, recipe="bulk")

    def fit_expression(data):
        return dr.PCA(2, recipe="expression").fit(data)

    assert_models_close(fit_expression(dr.open(frame, samples="columns")), fit_expression(frame.T))
    assert fit_expression(dr.open(frame, samples="rows")).n_samples_ == len(genes)


def test_tall_frames_of_samples_are_accepted(rng):
    patients = [f"GSM{index}" for index in range(1200)]
    for row_labels, column_labels in (
        (LOCUS_TAGS, ENSEMBL_IDS),
        (patients, CONDITIONS),
        (range(1200), range(8)),
    ):
        frame = make_frame(rng, row_labels, column_labels)
        assert dr.PCA(2, recipe="expression").fit(frame).n_samples_ == 1200
    recipe = [{"variable_features": {"flavor": "variance", "n_top": 4}}]
    model = dr.PCA(2, recipe=recipe).fit(make_frame(rng, LOCUS_TAGS, CONDITIONS))
    assert np.shape(model.scores_) == (1200, 2)
