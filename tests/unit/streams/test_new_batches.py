"""Batches with a new covariate level, and corrected copies of sparse batches."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import dimred_dask as dr
from helpers.common import (
    compute_reference_pca,
    make_anndata,
    make_low_rank_matrix,
    simulate_counts,
    write_adata,
)


def test_new_level_is_appended_with_a_refit(rng, invoke_cli):
    cells = make_anndata(make_low_rank_matrix(rng, 60, 8))
    cells.obs["run"] = np.repeat(list("abc"), 20)
    recipe = [{"regress_out": {"covariates": ["run"]}}]
    stream = dr.Stream.init("stream", cells[:40].copy(), n_components=3, recipe=recipe)
    write_adata(cells[40:].copy(), Path("new.h5ad"))
    completed = invoke_cli("stream", "append", "stream", "new.h5ad")
    assert completed.returncode == 2
    assert "stream append --refit" in completed.stderr
    assert invoke_cli("stream", "append", "stream", "new.h5ad", "--refit").returncode == 0
    values_by_run = cells.X.reshape(3, 20, 8)
    residuals = (values_by_run - values_by_run.mean(axis=1, keepdims=True)).reshape(60, 8)
    expected = compute_reference_pca(residuals, 3).components_
    assert_allclose(stream.model(frozen=True).components_, expected, atol=1e-8)
    assert stream.rollback().samples == 40
    assert stream.append("new.h5ad", refit=True).samples == 60


@pytest.mark.exhaustive
@pytest.mark.parametrize("name_style", ["barcodes", "numbers", "identifiers"])
def test_corrected_copy_of_a_sparse_batch_is_rejected(rng, tmp_path, name_style):
    names = {
        "barcodes": ["".join(bases) + "-1" for bases in rng.choice(list("ACGT"), (60, 16))],
        "numbers": [f"cell{index}" for index in range(60)],
        "identifiers": [f"donor{7 * index + 100}" for index in range(60)],
    }[name_style]

    def make_batch(values):
        batch = make_anndata(sp.csr_matrix(values))
        batch.obs_names = names
        return batch

    values = simulate_counts(rng, 60, 200)
    stream = dr.Stream.init(tmp_path / "stream", make_batch(values), n_components=2, recipe="none")
    without_background = 0.9 * values * (rng.random(values.shape) > 0.02)
    with pytest.raises(dr.InputError, match="corrected copy"):
        stream.append(make_batch(without_background))
    other_run = make_batch(simulate_counts(rng, 60, 200))
    has_identifiers = name_style == "identifiers"
    if has_identifiers:
        with pytest.raises(dr.InputError, match="corrected copy"):
            stream.append(other_run)
    assert stream.append(other_run, allow_repeat=has_identifiers).samples == 120
