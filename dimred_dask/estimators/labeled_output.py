"""Scores as a DataFrame or DataArray with the sample labels of the input."""

from typing import Any

import numpy as np

from ..storage.labels import Labels


def create_data_frame(scores: Any, X: Any, samples: Labels, columns: np.ndarray) -> Any:
    """Return `scores` as a DataFrame, indexed like `X` or else by the names in `samples`."""
    import pandas

    if isinstance(X, pandas.DataFrame):
        index = X.index if samples.mask is None else X.index[samples.mask]
    else:
        names = samples.read_column(samples.coordinate)
        index = pandas.Index(names if samples.identifiers is None else names.tolist())
    return pandas.DataFrame(np.asarray(scores), index, columns, copy=False)


def create_data_array(scores: Any, X: Any, sample_dim: Any, samples: Labels) -> Any:
    """Return `scores` as a DataArray with every coordinate that `X` has along `sample_dim`."""
    import xarray

    other_coord_names = [name for name, coord in X.coords.items() if coord.dims != (sample_dim,)]
    sample_coords = X.coords.to_dataset().drop_vars(other_coord_names)
    if samples.mask is not None:
        sample_coords = sample_coords.isel({sample_dim: samples.mask}, missing_dims="ignore")
    component_dim = "component" if sample_dim != "component" else "new_component"
    array = xarray.DataArray(scores, sample_coords.coords, (sample_dim, component_dim), "scores")
    return array.assign_coords({component_dim: np.arange(1, scores.shape[1] + 1)})
