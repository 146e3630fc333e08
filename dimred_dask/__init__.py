"""Out-of-core PCA and SVD on Dask and Zarr."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Public name -> "module" or "module:attribute". Each is imported on first access, so that the
# command line starts quickly and never imports scikit-learn.
_EXPORTS = {
    "AccuracyError": "errors:AccuracyError",
    "BlockQRSchedule": "solvers.tiled_qr:BlockQRSchedule",
    "BudgetError": "errors:BudgetError",
    "ClusterError": "errors:ClusterError",
    "DimredError": "errors:DimredError",
    "DimredWarning": "errors:DimredWarning",
    "InputError": "errors:InputError",
    "PCA": "estimators:PCA",
    "RandomProjection": "estimators:RandomProjection",
    "Stream": "estimators.stream:Stream",
    "TruncatedSVD": "estimators:TruncatedSVD",
    "__version__": "version:__version__",
    "column_similarities": "functions:column_similarities",
    "frobenius_error_bound": "solvers.randomized:frobenius_error_bound",
    "gram": "functions:gram",
    "jl_dimension": "jobs.random_matrix:jl_dimension",
    "load": "estimators:load",
    "open": "api:open_matrix",
    "pca": "anndata_pca:pca",
    "plot": "plot",
    "qr": "functions:qr",
    "reconstruct": "functions:reconstruct",
    "reconstruction_error": "functions:reconstruction_error",
    "report": "reports:report",
    "spectral_error_bound": "solvers.randomized:spectral_error_bound",
    "svd": "functions:svd",
}
__all__ = list(_EXPORTS)

if TYPE_CHECKING:  # Type checkers treat `import x as x` as a public re-export.
    from . import plot as plot
    from .anndata_pca import pca as pca
    from .api import open_matrix
    from .errors import AccuracyError as AccuracyError
    from .errors import BudgetError as BudgetError
    from .errors import ClusterError as ClusterError
    from .errors import DimredError as DimredError
    from .errors import DimredWarning as DimredWarning
    from .errors import InputError as InputError
    from .estimators import PCA as PCA
    from .estimators import RandomProjection as RandomProjection
    from .estimators import TruncatedSVD as TruncatedSVD
    from .estimators import load as load
    from .estimators.stream import Stream as Stream
    from .functions import column_similarities as column_similarities
    from .functions import gram as gram
    from .functions import qr as qr
    from .functions import reconstruct as reconstruct
    from .functions import reconstruction_error as reconstruction_error
    from .functions import svd as svd
    from .jobs.random_matrix import jl_dimension as jl_dimension
    from .reports import report as report
    from .solvers.randomized import frobenius_error_bound as frobenius_error_bound
    from .solvers.randomized import spectral_error_bound as spectral_error_bound
    from .solvers.tiled_qr import BlockQRSchedule as BlockQRSchedule
    from .version import __version__ as __version__

    open = open_matrix


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name, _, attribute_name = _EXPORTS[name].partition(":")
    module = import_module(f".{module_name}", __name__)
    return getattr(module, attribute_name) if attribute_name else module


def __dir__() -> list[str]:
    return __all__
