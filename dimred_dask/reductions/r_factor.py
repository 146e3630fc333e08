"""The R factor of a QR factorization."""

import numpy as np

from ..blocks import FLOAT64, IndexedBlock
from ..execution import Reduction
from .backend import Backend
from .scaling import Scaling


class RFactorReduction(Reduction[np.ndarray, np.ndarray]):
    """The float64 R factor of the stacked, scaled blocks. A block may be wider than it is tall."""

    def __init__(self, backend: Backend, column_count: int, scaling: Scaling) -> None:
        self._backend = backend
        self._column_count = column_count
        self._scaling = scaling
        self.state_bytes = FLOAT64.itemsize * column_count**2

    def start(self) -> np.ndarray:
        return self._backend.allocate_zeros((self._column_count, self._column_count), order="F")

    def update(self, state: np.ndarray, indexed_block: IndexedBlock) -> np.ndarray:
        self._backend.to_device(indexed_block.block).update_r_factor(
            self._scaling.to_affine(indexed_block), state
        )
        return state

    def merge(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return self._backend.merge_r_factors(left, right)

    def finish(self, state: np.ndarray) -> np.ndarray:
        return self._backend.to_host(state)
