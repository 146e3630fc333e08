"""Matplotlib plots of a PCA or SVD result.

A result is a fitted `PCA` or `TruncatedSVD`, the path of a saved result, a stream, a result opened
as an `xarray.Dataset`, or an AnnData after `pca` or ``scanpy.pp.pca``. Each plot draws on `ax`, or
on a new figure, and returns the axes. Components are numbered from 1. Legends are placed outside
the axes, so create your own figures with ``layout="constrained"``.
"""

from .association import association_table
from .features import genome, loadings
from .figure_files import save_figure
from .fit import convergence, drift, scree
from .samples import associations, pairs, scores

__all__ = [
    "association_table",
    "associations",
    "convergence",
    "drift",
    "genome",
    "loadings",
    "pairs",
    "save_figure",
    "scores",
    "scree",
]
