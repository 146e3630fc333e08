"""A stream's model equals its snapshot, and both keep the warnings of its batches."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dimred_dask as dr
from dimred_dask.decomposition.incremental.model import limit_warnings
from helpers.common import compute_reference_pca, make_low_rank_matrix


def make_frame(values, prefix="s"):
    """Return a DataFrame whose sample names are not sequential, so they identify the samples."""
    names = [f"{prefix}{7 * index + 100}" for index in range(len(values))]
    return pd.DataFrame(values, names, [f"g{index}" for index in range(values.shape[1])])


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["auto", "single_pass"])
def test_model_has_the_components_of_the_snapshot(rng, tmp_path, method):
    X = make_low_rank_matrix(rng, 120, 30)
    X[60:] = X[60:, ::-1] * np.linspace(0.2, 3, 30)
    recipe = [{"variable_features": {"n_top": 10, "flavor": "variance"}}]
    stream = dr.Stream.init(tmp_path / "s", X[:60], n_components=3, recipe=recipe, method=method)
    stream.append(X[60:])
    for model, selection_rows in (dr.load(stream.path), X), (stream.model(frozen=True), X[:60]):
        selected_features = np.sort(np.argsort(selection_rows.var(axis=0))[-10:])
        expected = compute_reference_pca(X[:, selected_features], 3)
        assert_allclose(model.transform(X), expected.scores_, atol=1e-6)
    assert_allclose(stream.model().transform(X), stream.snapshot().scores_, atol=1e-9)


def test_absent_features_are_excluded_from_the_model_and_reported(rng, tmp_path, invoke_cli):
    X = make_low_rank_matrix(rng, 60, 12)
    stream = dr.Stream.init(tmp_path / "s", make_frame(X[:30]), n_components=2)
    with pytest.warns(dr.DimredWarning, match="lacks 2 of the 12"):
        stream.append(make_frame(X[30:, :10], "t"))
    with pytest.warns(dr.DimredWarning, match="not in every batch"):
        assert_allclose(
            stream.model().components_, compute_reference_pca(X[:, :10], 2).components_, atol=1e-9
        )
    assert "lacks 2 of the 12" in stream.snapshot(frozen=True).report_["warnings"][0]
    assert "lacks 2 of the 12" in invoke_cli("stream", "status", "s").stdout
    stream.rollback()
    assert stream.status()["warnings"] == []


def test_frozen_requires_a_stream(rng, tmp_path, invoke_cli):
    np.save(tmp_path / "x.npy", make_low_rank_matrix(rng, 20, 5))
    dr.PCA(2).fit(tmp_path / "x.npy").save(tmp_path / "fit.zarr")
    completed = invoke_cli("project", "fit.zarr", "x.npy", "-o", "out.zarr", "--frozen")
    assert completed.returncode == 2
    assert "is not a stream" in completed.stderr


def test_partial_fit_keeps_its_warnings_when_saved(rng, tmp_path):
    X = make_low_rank_matrix(rng, 60, 12)
    model = dr.PCA(2).partial_fit(make_frame(X[:20]))
    with pytest.warns(dr.DimredWarning, match="lacks 2 of the 12"):
        model.partial_fit(make_frame(X[20:40, :10]))
    model.save(tmp_path / "model.zarr")
    model = dr.load(tmp_path / "model.zarr").partial_fit(make_frame(X[40:]))
    (message,) = model.report_["warnings"]
    assert "lacks 2 of the 12" in message


def test_stored_warnings_are_bounded():
    messages = limit_warnings(map(str, range(1000)))
    assert (len(messages), messages[0], messages[-1]) == (50, "0", "999")
    assert limit_warnings([*messages, "last"]).count("Further warnings are omitted here.") == 1


def test_ambiguous_batches_require_allow_repeat(rng, tmp_path):
    X = make_low_rank_matrix(rng, 20, 5)
    stream = dr.Stream.init(tmp_path / "s", make_frame(X), n_components=2)
    with pytest.raises(dr.InputError, match="exactly the sample names.*--allow-repeat"):
        stream.append(make_frame(X + 1))
    stream.append(np.ones((1, 5)))
    with pytest.raises(dr.InputError, match="too few values.*--allow-repeat"):
        stream.append(np.ones((1, 5)))
    assert stream.append(np.ones((1, 5)), allow_repeat=True).samples == 22
