"""Products of the centered and scaled blocks B with a thin matrix, the operand."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..blocks import FLOAT64, IndexedBlock
from ..execution import Reduction
from .backend import Backend
from .scaling import Scaling


class NormalProduct(Reduction[np.ndarray, np.ndarray]):
    """The float64 sum of Bᵀ(B · operand), with both products in `precision` from one read."""

    def __init__(
        self, backend: Backend, operand: np.ndarray, precision: np.dtype, scaling: Scaling
    ) -> None:
        self._backend = backend
        self._operand = backend.prepare_operand(operand, precision)
        self._column_count = operand.shape[1]
        self._scaling = scaling
        self.state_bytes = FLOAT64.itemsize * self._operand.size

    def start(self) -> np.ndarray:
        return self._backend.allocate_zeros(self._operand.shape)

    def update(self, state: np.ndarray, indexed_block: IndexedBlock) -> np.ndarray:
        block = self._backend.to_device(indexed_block.block)
        state += block.normal_matmat(self._scaling.to_affine(indexed_block), self._operand)
        return state

    def merge(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return left + right

    def finish(self, state: np.ndarray) -> np.ndarray:
        return self._backend.to_host(state[:, : self._column_count])


class SumBySample(Reduction[np.ndarray, np.ndarray]):
    """The float64 sum of `function`, which returns a row for each sample of a block.

    `row_count` includes the samples that a filter drops. Their rows stay zero.
    """

    def __init__(
        self, function: Callable[[IndexedBlock], np.ndarray], row_count: int, column_count: int
    ) -> None:
        self._function = function
        self._shape = row_count, column_count
        self.state_bytes = FLOAT64.itemsize * row_count * column_count

    def start(self) -> np.ndarray:
        return np.zeros(self._shape)

    def update(self, state: np.ndarray, indexed_block: IndexedBlock) -> np.ndarray:
        term = self._function(indexed_block)
        state[slice(None) if len(term) == len(state) else indexed_block.samples] += term
        return state

    def merge(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return left + right

    def finish(self, state: np.ndarray) -> np.ndarray:
        return state


class SumByFeature(SumBySample):
    """The float64 sum of `function`, which returns a row for each feature of a block."""

    def update(self, state: np.ndarray, indexed_block: IndexedBlock) -> np.ndarray:
        state[indexed_block.features] += self._function(indexed_block)
        return state


def compute_partial_scores(
    operand: np.ndarray, scaling: Scaling, indexed_block: IndexedBlock
) -> np.ndarray:
    """Return the contribution of a block's features to the scores of its samples."""
    multiply = (
        indexed_block.block.rmatmat if indexed_block.feature_major else indexed_block.block.matmat
    )
    return multiply(scaling.to_affine(indexed_block), operand[indexed_block.features])


@dataclass(frozen=True)
class BlockProduct:
    """The function that returns B · `operand` for one block, as `dtype`."""

    operand: np.ndarray
    scaling: Scaling
    dtype: np.dtype

    def __call__(self, indexed_block: IndexedBlock) -> np.ndarray:
        product = indexed_block.block.matmat(
            self.scaling.to_affine(indexed_block), select_operand_rows(indexed_block, self.operand)
        )
        return np.asarray(product, self.dtype, "C")


def select_operand_rows(indexed_block: IndexedBlock, operand: np.ndarray) -> np.ndarray:
    """Return the rows of `operand` in the order of the block's columns."""
    is_identity = indexed_block.feature_major or np.array_equal(
        indexed_block.features, np.arange(operand.shape[0])
    )
    return operand if is_identity else operand[indexed_block.features]
