"""The destination of a scoring pass: the scores, and the sample coordinates computed with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..decomposition.outliers import OutlierScorer


class ScoreTable:
    """A writable array whose columns are stored in several Zarr arrays with equal row chunks.

    The first columns go to `scores`, and each further column to one of `coordinates`. Unless
    `scorer` is None, each write also fills `outlier_scores`.
    """

    def __init__(
        self,
        scores: Any,
        coordinates: Sequence[Any],
        scorer: OutlierScorer | None,
        outlier_scores: Any,
    ) -> None:
        self._scorer = scorer
        self.outlier_scores = outlier_scores
        self.scores = scores
        self._coordinates = coordinates
        self.shape = scores.shape[0], scores.shape[1] + len(coordinates)
        self.chunks = scores.chunks[0], self.shape[1]
        self.dtype = scores.dtype
        self.nchunks = scores.nchunks

    @property
    def nchunks_initialized(self) -> int:
        return self.scores.nchunks_initialized

    def __setitem__(self, region: slice | tuple[slice, slice], values: np.ndarray) -> None:
        """Write whole rows. Dask's `store` passes a slice for the columns too."""
        rows = region[0] if isinstance(region, tuple) else region
        component_count = self.scores.shape[1]
        self.scores[rows] = values[:, :component_count]
        if self._scorer is not None:
            self.outlier_scores[rows] = self._scorer(values)
        for array, column in zip(self._coordinates, values.T[component_count:], strict=True):
            array[rows] = column
