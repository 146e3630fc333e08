"""The matrix R of a random projection, which each process regenerates from its seed."""

import math
import threading
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.sparse import csr_array

from ..blocks import COLUMNS, Affine, IndexedBlock, SparseBlock
from ..errors import InputError
from ..kernels import simd
from ..reductions.products import select_operand_rows

RandomMatrixKind = Literal["gaussian", "sign", "sparse"]
DimensionBound = Literal["proven", "short"]

# Each group of this many columns has its own seed, so that panels can be generated independently.
# Another value would change the matrix of every seed, and thereby every earlier projection.
COLUMNS_PER_SEED = 64


def jl_dimension(n_samples: int, eps: float = 0.1, bound: DimensionBound = "proven") -> int:
    """Return the Johnson–Lindenstrauss dimension for a random projection.

    With this many dimensions, a random projection can preserve all pairwise squared distances
    among `n_samples` points within a factor of 1 ± `eps`.

    Parameters
    ----------
    n_samples : int
        The number of points, at least 1.
    eps : float, default=0.1
        The maximum relative distortion of a squared distance, with 0 < eps < 1.
    bound : {"proven", "short"}, default="proven"
        "proven" is 4 ln N / (ε²/2 − ε³/3) (Dasgupta and Gupta 2003), rounded down as in
        scikit-learn. "short" is the common simplification 8 ln N / ε², rounded up.

    Returns
    -------
    int
        The number of dimensions. It does not depend on the number of features.

    Raises
    ------
    InputError
        If an argument is outside its range.

    Examples
    --------
    >>> import dimred_dask as dr
    >>> dr.jl_dimension(1_000_000, eps=0.1)
    11841
    >>> dr.jl_dimension(1_000_000, eps=0.1, bound="short")
    11053
    """
    if not (0 < eps < 1 and n_samples >= 1 and bound in ("proven", "short")):
        raise InputError(
            "jl_dimension requires n_samples ≥ 1, 0 < eps < 1 and bound 'proven' or 'short'. "
            f"Got n_samples={n_samples}, eps={eps}, bound={bound!r}."
        )
    if bound == "short":
        return math.ceil(8 * math.log(n_samples) / eps**2)
    return int(4 * math.log(n_samples) / (eps**2 / 2 - eps**3 / 3))


@dataclass(frozen=True)
class RandomMatrix:
    """A features × dimensions matrix of independent entries with mean 0, variance 1/dimensions."""

    feature_count: int
    dimension_count: int
    kind: RandomMatrixKind
    density: float
    seed: int

    def generate_panel(self, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
        """Generate the columns from `start` to `stop` of a dense kind, padded to the SIMD width.

        `start` must be a multiple of `COLUMNS_PER_SEED`.
        """
        panel = simd.aligned_zeros(self.feature_count, stop - start, dtype)
        scale = self.dimension_count**-0.5
        for group_start in range(start, stop, COLUMNS_PER_SEED):
            rng = np.random.default_rng([self.seed, group_start])
            shape = self.feature_count, min(COLUMNS_PER_SEED, stop - group_start)
            if self.kind == "gaussian":
                entries: np.ndarray = rng.standard_normal(shape, np.float32)
            else:
                entries = 2 * rng.integers(2, size=shape, dtype=np.int8) - 1
            offset = group_start - start
            np.multiply(entries, dtype.type(scale), out=panel[:, offset : offset + shape[1]])
        return panel

    def generate_sparse_transpose(self) -> Any:
        """Generate Rᵀ of the sparse kind as a CSR array."""
        rng = np.random.default_rng(self.seed)
        entry_count = self.feature_count * self.dimension_count
        # The gaps between non-zeros are geometrically distributed, so zeros need no random numbers.
        expected_nnz = entry_count * self.density
        # Ten standard deviations above the mean, so that the gaps cover the whole matrix.
        gap_count = int(expected_nnz + 10 * expected_nnz**0.5 + 50)
        flat_indices = np.cumsum(rng.geometric(self.density, gap_count)) - 1
        flat_indices = flat_indices[flat_indices < entry_count]
        signs = rng.choice([-1.0, 1.0], len(flat_indices))
        values = signs / math.sqrt(self.density * self.dimension_count)
        return csr_array(
            (values, np.divmod(flat_indices, self.feature_count)),
            (self.dimension_count, self.feature_count),
        )

    def generate_transpose(self) -> Any:
        """Generate all of Rᵀ: a SciPy array for the sparse kind, and otherwise a NumPy array."""
        if self.kind == "sparse":
            return self.generate_sparse_transpose()
        panel = self.generate_panel(0, self.dimension_count, np.dtype(np.float64))
        return panel[:, : self.dimension_count].T


class Projector:
    """Multiplies blocks by R.

    R is generated once if it fits in one panel, and otherwise again for each block.
    """

    def __init__(self, matrix: RandomMatrix, panel_width: int, dtype: np.dtype) -> None:
        self._matrix = matrix
        self._panel_width = panel_width
        self._dtype = dtype
        self._cached_matrix: Any = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._matrix, self._panel_width, self._dtype)

    def __call__(self, indexed_block: IndexedBlock) -> np.ndarray:
        matrix = self._matrix
        dtype = self._dtype
        dimension_count = self._matrix.dimension_count
        if matrix.kind == "sparse":
            columns = select_operand_rows(indexed_block, self._get_cached_matrix().T).T
            return indexed_block.block.matmat_sparse(SparseBlock.from_scipy(columns), dtype)
        if self._panel_width >= dimension_count:
            panel = select_operand_rows(indexed_block, self._get_cached_matrix())
            return indexed_block.block.matmat(Affine(COLUMNS), panel)[:, :dimension_count]
        out = np.empty((indexed_block.block.shape[0], dimension_count), dtype)
        for start in range(0, dimension_count, self._panel_width):
            stop = min(start + self._panel_width, dimension_count)
            panel = select_operand_rows(indexed_block, matrix.generate_panel(start, stop, dtype))
            unpadded = slice(stop - start)  # Excludes the SIMD padding.
            out[:, start:stop] = indexed_block.block.matmat(Affine(COLUMNS), panel)[:, unpadded]
        return out

    def _get_cached_matrix(self) -> Any:
        """Return the whole matrix, which is generated on first use."""
        matrix = self._matrix
        with self._lock:
            if self._cached_matrix is None and matrix.kind == "sparse":
                self._cached_matrix = matrix.generate_sparse_transpose().astype(self._dtype)
            elif self._cached_matrix is None:
                self._cached_matrix = matrix.generate_panel(0, matrix.dimension_count, self._dtype)
        return self._cached_matrix
