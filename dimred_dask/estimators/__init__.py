"""Estimators with the scikit-learn API, and the `Stream` class.

`Stream` is not exported here, so that a fit does not import the package `streams` and Zarr.
"""

from .decomposition import PCA, TruncatedSVD
from .loading import load
from .random_projection import RandomProjection

__all__ = ["PCA", "RandomProjection", "TruncatedSVD", "load"]
