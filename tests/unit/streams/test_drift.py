"""The drift test of an append: its calibration, its power, and the lifetime of its baseline."""

from itertools import pairwise

import anndata
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.stats import ks_2samp, kstwobign

import dimred_dask as dr
from dimred_dask.decomposition.incremental.baseline import (
    _compute_distance_limit,
    _compute_ks_distance,
)
from dimred_dask.streams import baselines
from dimred_dask.streams.summary import describe_change

STANDARD_DEVIATIONS = np.geomspace(5, 1, 12)


def draw_rows(rng, row_count):
    return rng.standard_normal((row_count, len(STANDARD_DEVIATIONS))) * STANDARD_DEVIATIONS


def get_verdicts(change):
    return {name: result["verdict"] for name, result in change.drift["batches"].items()}


def test_distance_and_limit_match_scipy(rng):
    first, second = rng.poisson(3, 70) / 3, rng.poisson(4, 200) / 3
    assert _compute_ks_distance(first, second) == pytest.approx(ks_2samp(first, second).statistic)
    assert _compute_ks_distance(first, first * (1 + 1e-15)) == 0
    expected_limit = kstwobign.isf(0.01 / 12) * np.sqrt(1 / 70 + 1 / 200)
    assert _compute_distance_limit(70, 200, 12) == pytest.approx(expected_limit)


def test_each_batch_gets_a_verdict_that_allows_for_its_size(rng, tmp_path, monkeypatch):
    # The stream then has over twice as many rows as the baseline samples, so the sampled rows are
    # copied before the baseline is fitted.
    monkeypatch.setattr(baselines, "_MAX_SAMPLED_ROW_COUNT", 600)
    stream = dr.Stream.init(tmp_path, draw_rows(rng, 1300), n_components=3)
    assert len(list(tmp_path.glob("batches/*"))) == 1
    shift = STANDARD_DEVIATIONS[0] * np.eye(12)[0]
    expected_verdicts = [
        (draw_rows(rng, 1000), "consistent"),
        (draw_rows(rng, 8), "consistent"),
        (draw_rows(rng, 2) + 100, "inconclusive"),
        (draw_rows(rng, 200) + shift, "drifted"),
        (draw_rows(rng, 200)[:, ::-1], "drifted"),  # Only the covariance differs.
    ]
    change = stream.append(*(rows for rows, _ in expected_verdicts))
    assert list(get_verdicts(change).values()) == [verdict for _, verdict in expected_verdicts]
    assert change.drift["verdict"] == stream.status()["history"][-1]["verdict"] == "drifted"
    assert "batch5 has drifted from the held-out rows: the PC1 score" in str(
        describe_change(change)
    )


@pytest.mark.exhaustive
def test_baseline_is_fitted_once_it_is_possible_and_renewed_by_a_refit(rng, tmp_path):
    stream = dr.Stream.init(tmp_path, draw_rows(rng, 10), n_components=3)
    assert stream.append(draw_rows(rng, 90)).drift["verdict"] == "inconclusive"
    assert stream.append(draw_rows(rng, 900) + 20).drift["verdict"] == "drifted"
    assert stream.append(draw_rows(rng, 50) + 20, refit=True).drift["verdict"] == "drifted"
    assert stream.append(draw_rows(rng, 50) + 20).drift["verdict"] == "consistent"
    # The removal discards the baseline of the refit, and must not fall back to the earlier one.
    stream.remove_batch("batch4")
    assert stream.append(draw_rows(rng, 50) + 20).drift["verdict"] == "consistent"


def test_verdicts_on_real_counts(reference_data, rng, tmp_path):
    cells = anndata.read_h5ad(reference_data / "single_cell/pbmc_facs/counts.h5ad")
    foreign = anndata.read_h5ad(reference_data / "single_cell/pbmc3k/counts.h5ad")
    _, columns, foreign_columns = np.intersect1d(
        cells.var.symbol.astype(str), foreign.var_names, return_indices=True
    )
    X = sp.csr_array(cells.X)[rng.permutation(len(cells))][:, columns]
    stream = dr.Stream.init(tmp_path, X[:755], recipe="scanpy", n_components=20)
    boundaries = 755 + np.cumsum([0, *4 * [10, 30, 60, 150, 400]])
    change = stream.append(*(X[start:stop] for start, stop in pairwise(boundaries)))
    assert list(get_verdicts(change).values()).count("consistent") >= 19
    assert change.drift["explained"] == pytest.approx(change.drift["explained_before"], rel=0.2)

    thinned = X[-50:]
    thinned.data = rng.binomial(thinned.data.astype(int), 0.15).astype(np.float32)
    change = stream.append(thinned, sp.csr_array(foreign.X)[:200][:, foreign_columns])
    assert list(get_verdicts(change).values()) == ["drifted", "drifted"]
