"""Inner products of all pairs of a block's columns, summed in float64."""

from dataclasses import dataclass

import numpy as np

from ..blocks import COLUMNS, FLOAT32, FLOAT64, Affine, IndexedBlock, Moments
from ..execution import Reduction
from .backend import Backend
from .scaling import Scaling


@dataclass
class GramState:
    """A Gram matrix that is being summed."""

    matrix: np.ndarray  # Until `finish`, each pair's sum is split between (i, j) and (j, i).
    precision: np.dtype = FLOAT64  # The lowest precision of any block's products.
    moments: Moments | None = None


def estimate_gram_task_bytes(column_count: int) -> int:
    """Return a task's peak bytes: its float64 Gram matrix, plus 4 temporary bytes per entry.

    Those hold a float32 product, or count half of the new float64 matrix when two tasks merge.
    """
    return (FLOAT64.itemsize + FLOAT32.itemsize) * column_count**2


class GramReduction(Reduction[GramState, GramState]):
    """The sum of BᵀB over the centered and scaled blocks B."""

    def __init__(
        self, backend: Backend, column_count: int, precision: np.dtype, scaling: Scaling
    ) -> None:
        self._backend = backend
        self._column_count = column_count
        self._precision = precision
        self._scaling = scaling
        self.state_bytes = FLOAT64.itemsize * column_count**2

    def start(self) -> GramState:
        return GramState(self._backend.allocate_zeros((self._column_count, self._column_count)))

    def update(self, state: GramState, indexed_block: IndexedBlock) -> GramState:
        block = self._backend.to_device(indexed_block.block)
        used_precision = block.add_gram(
            self._scaling.to_affine(indexed_block), self._precision, state.matrix
        )
        state.precision = min(state.precision, used_precision)
        return state

    def merge(self, left: GramState, right: GramState) -> GramState:
        return GramState(left.matrix + right.matrix, min(left.precision, right.precision))

    def finish(self, state: GramState) -> GramState:
        self._backend.symmetrize(state.matrix)
        return GramState(self._backend.to_host(state.matrix), state.precision, state.moments)


class ScatterReduction(GramReduction):
    """The centered Gram matrix and the moments of sample-major data, from one pass.

    Each block is centered on its own mean before it is multiplied, so that a large mean causes no
    cancellation. The shifts between the means are added back, as in `Moments`.
    """

    def __init__(self, backend: Backend, column_count: int, precision: np.dtype) -> None:
        super().__init__(backend, column_count, precision, Scaling())

    def update(self, state: GramState, indexed_block: IndexedBlock) -> GramState:
        block = self._backend.to_device(indexed_block.block)
        moments = block.compute_moments(COLUMNS)
        precision = self._precision if moments.is_float32_safe else FLOAT64
        used_precision = block.add_gram(Affine(COLUMNS, moments.mean), precision, state.matrix)
        state.precision = min(state.precision, used_precision)
        return self._pool_moments(state, state.moments, moments)

    def merge(self, left: GramState, right: GramState) -> GramState:
        return self._pool_moments(super().merge(left, right), left.moments, right.moments)

    def _pool_moments(
        self, state: GramState, left: Moments | None, right: Moments | None
    ) -> GramState:
        if left is None or right is None:
            state.moments = left or right
            return state
        state.moments = left + right
        mean_shift = left.compute_mean_shift(right)
        self._backend.add_symmetric_outer(state.matrix, mean_shift / 2, mean_shift)
        return state
