"""Loading of a fitted estimator from a saved result or a stream."""

from dataclasses import replace

import numpy as np

from .. import api
from ..results.incremental_state import create_incremental_result, read_incremental_model
from ..storage.locations import LocationLike, parse_location
from ..storage.object_storage import StorageOptions
from ..storage.stream_layout import is_stream
from ..storage.temporary_arrays import as_dask
from .decomposition import PCA, TruncatedSVD, create_fitted_estimator

# `load` reads scores up to this size into memory.
_LOADED_SCORES_BYTES = 100_000_000


def load(
    path: LocationLike, *, storage_options: StorageOptions | None = None
) -> PCA | TruncatedSVD:
    """Load a fitted estimator from a result or a stream.

    Scores above 100 MB are not copied into memory. Reading them fails after their store has been
    replaced.

    Parameters
    ----------
    path : str or path-like
        Path or URL of a result from `PCA.save`, `PCA.export_model` or the command line, or the
        path of a stream.
    storage_options : dict, default=None
        Endpoint and credentials for object storage.

    Returns
    -------
    estimator : PCA or TruncatedSVD
        The fitted estimator, with its scores as a Dask array. For a stream, the model of its
        snapshot, without scores.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> X = np.random.default_rng(0).standard_normal((100, 5))
    >>> dr.PCA(2).fit(X).save("model.zarr")
    >>> dr.load("model.zarr").transform(X[:10]).shape
    (10, 2)
    """
    location = parse_location(path, storage_options).resolve()
    if is_stream(location):
        from ..streams import compute_snapshot_model

        model = compute_snapshot_model(location, api.ExecutionConfig())
        return create_fitted_estimator(api.Result.from_model(model))
    result = api.read_result(location)
    incremental_model = read_incremental_model(location, result.model)
    if incremental_model is not None:
        result = create_incremental_result(incremental_model, result.model)
        return create_fitted_estimator(result, incremental_model=incremental_model)
    scores_bytes = np.prod(result.scores.shape) * result.scores.dtype.itemsize
    is_large = scores_bytes > _LOADED_SCORES_BYTES
    if not is_large:
        result = result.load_into_memory()  # The store may then be changed or deleted.
    result = replace(result, scores=as_dask(result.scores))
    return create_fitted_estimator(result, scores_store=location if is_large else None)
