"""A sketch S of centered sample-major data A: a few rows with SᵀS ≈ AᵀA.

Every update is the randomized range finder on a stack M of the sketch and a new block:
S ← QᵀM, where Q spans M·Ω. As S·Ω is then the R factor of all of Y = A·Ω, a fixed Ω gives exactly
the QᵀA of the two-pass method, with no inverse and no squared condition number. Blocks are
centered on their own means, and the shift between two means enters as one more row.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from ..blocks import COLUMNS, FLOAT64, Affine, Block, DenseBlock, IndexedBlock, Moments
from ..execution import Reduction
from ..execution.cache import CachedPartition
from .backend import Backend

# One test column in this many stays random, to detect directions that no earlier block had.
_RANDOM_COLUMN_DIVISOR = 8
# A sketch row whose norm is below this fraction of the largest norm is rounding error.
_MIN_RELATIVE_NORM = 1e-8
# A Cholesky QR loses orthogonality in proportion to the condition number of the Gram matrix.
_MAX_GRAM_CONDITION = 1e5


@dataclass(frozen=True)
class Sketch:
    """The state and the result of a `SketchReduction`."""

    rows: np.ndarray  # S
    probe_products: np.ndarray  # AᵀA · probes, without approximation.
    moments: Moments | None = None
    # The blocks of Y, for each partition.
    range_blocks: list[list[CachedPartition]] = field(default_factory=lambda: [[]])


@dataclass(frozen=True)
class BlockRange:
    """The rows that one update adds to Y, from which the block is estimated without its values.

    With a fixed Ω, `rows` is the centered block multiplied by Ω. With a refreshed Ω, Y is
    orthonormalized: for the updated sketch S, the centered block is about `rows` · S, and the
    previous sketch is about `transition` · S.
    """

    rows: np.ndarray
    mean: np.ndarray  # The mean of the block, before scaling.
    transition: np.ndarray | None  # None for a fixed Ω.


@dataclass(frozen=True, eq=False)
class SketchReduction(Reduction[Sketch, Sketch]):
    """Computes a `Sketch` in one pass."""

    backend: Backend
    test_matrix: np.ndarray  # Ω
    probes: np.ndarray  # Gaussian columns, independent of Ω, from which errors are estimated.
    scale: np.ndarray | None
    precision: np.dtype
    # None keeps Ω fixed. Otherwise Ω is derived from the current S, and is refined this many times
    # on each block.
    refresh_count: int | None = None
    # If not None, it stores the blocks of Y.
    store_range: Callable[[IndexedBlock], CachedPartition] | None = None

    @property
    def state_bytes(self) -> int:  # type: ignore[override]
        return self.test_matrix.nbytes + self.probes.nbytes

    @property
    def requires_fixed_tree(self) -> bool:  # type: ignore[override]
        return self.refresh_count is not None or self.store_range is not None

    @property
    def has_side_effects(self) -> bool:  # type: ignore[override]
        return self.store_range is not None

    def start(self) -> Sketch:
        rows = self.backend.allocate_zeros(self.test_matrix.shape[::-1])
        return Sketch(rows, self.backend.allocate_zeros(self.probes.shape))

    def update(self, state: Sketch, indexed_block: IndexedBlock) -> Sketch:
        state, block_range = self.add_block(state, indexed_block.block)
        if not self.store_range:
            return state
        uncentered = block_range.rows + self._apply_scale(block_range.mean) @ self.test_matrix
        range_block = DenseBlock(self.backend.to_host(uncentered))
        columns = np.arange(self.test_matrix.shape[1])
        stored = self.store_range(
            IndexedBlock(range_block, indexed_block.samples.copy(), columns, False)
        )
        return replace(state, range_blocks=[[*state.range_blocks[0], stored]])

    def add_block(self, state: Sketch, block: Block) -> tuple[Sketch, BlockRange]:
        """Return the sketch with the rows of `block`, and their rows of Y. `state` is unchanged."""
        block = self.backend.to_device(block)
        moments = block.compute_moments(COLUMNS)
        precision = self.precision if moments.is_float32_safe else FLOAT64
        affine = Affine(COLUMNS, moments.mean, self.scale)
        state = self._pool_moments(state, moments)

        test_matrix = self.test_matrix
        if self.refresh_count is not None:
            test_matrix = self._derive_test_matrix(state.rows, keep_random_columns=True)
        for _ in range(self.refresh_count or 0):
            operand = test_matrix.astype(precision, order="C")
            estimate = _compute_nystrom_rows(state.rows, block, affine, operand)
            test_matrix = self._derive_test_matrix(estimate, keep_random_columns=False)

        # The new sketch is QᵀM, for the stack M of the sketch and the block, and Q = orth(M·Ω). The
        # probes are further columns of both products, which saves two sweeps over the block.
        sketch_size = test_matrix.shape[1]
        operand = np.empty((len(test_matrix), sketch_size + self.probes.shape[1]), precision)
        np.concatenate([test_matrix, self.probes], axis=1, out=operand)
        products = block.matmat(affine, operand)
        split = len(state.rows)
        stacked = np.empty((split + len(products), sketch_size), order="F")
        stacked[:split] = state.rows @ operand[:, :sketch_size]
        stacked[split:] = products[:, :sketch_size]
        del test_matrix, operand
        basis = self._orthonormalize(stacked)
        if self.refresh_count is None:
            block_range = BlockRange(products[:, :sketch_size].copy(), moments.mean, None)
        else:
            block_basis = basis[split:].astype(precision)
            block_range = BlockRange(
                block_basis, moments.mean, basis[:sketch_size].astype(precision)
            )
        products[:, :sketch_size] = basis[split:]
        transposed_products = block.rmatmat(affine, products)
        rows = basis[:split].T @ state.rows
        rows += transposed_products[:, :sketch_size].T
        probe_products = state.probe_products + transposed_products[:, sketch_size:]
        return replace(state, rows=rows, probe_products=probe_products), block_range

    def merge(self, left: Sketch, right: Sketch) -> Sketch:
        stacked = Sketch(
            np.vstack([left.rows, right.rows]),
            left.probe_products + right.probe_products,
            left.moments,
            left.range_blocks + right.range_blocks,
        )
        if right.moments is not None:
            stacked = self._pool_moments(stacked, right.moments)
        return self._compress_rows(stacked)

    def finish(self, state: Sketch) -> Sketch:
        probe_products = self.backend.to_host(state.probe_products)
        return replace(state, rows=self.backend.to_host(state.rows), probe_products=probe_products)

    def add_row(self, sketch: Sketch, row: np.ndarray) -> Sketch:
        """Return the sketch of A with one more `row`, which is scaled already."""
        return self._compress_rows(self._stack_row(sketch, row))

    def _orthonormalize(self, columns: np.ndarray) -> np.ndarray:
        """Return an orthonormal basis of `columns`, which may be overwritten.

        The products of a refreshed Ω are nearly orthogonal already. A Cholesky QR is then accurate,
        and is several times faster than Householder reflections.
        """
        if self.refresh_count is not None:
            gram = columns.T @ columns
            with suppress(np.linalg.LinAlgError), np.errstate(over="ignore", invalid="ignore"):
                inverse = np.linalg.inv(np.linalg.cholesky(gram, upper=True))
                # The sum is about the condition number of `gram`, for columns of unit norm.
                if np.sum(gram.diagonal() @ inverse**2) < _MAX_GRAM_CONDITION:
                    return columns @ inverse
        return self.backend.orthonormalize(columns)

    def _apply_scale(self, row: np.ndarray) -> np.ndarray:
        return row if self.scale is None else row * self.scale

    def _stack_row(self, state: Sketch, row: np.ndarray) -> Sketch:
        probe_products = state.probe_products + np.outer(row, row @ self.probes)
        return replace(state, rows=np.vstack([state.rows, row]), probe_products=probe_products)

    def _pool_moments(self, state: Sketch, moments: Moments) -> Sketch:
        if state.moments is None:
            return replace(state, moments=moments)
        stacked = self._stack_row(
            state, self._apply_scale(state.moments.compute_mean_shift(moments))
        )
        return replace(stacked, moments=state.moments + moments)

    def _compress_rows(self, state: Sketch) -> Sketch:
        if self.refresh_count is not None:
            return replace(state, rows=self._truncate_rows(state.rows))
        basis = self.backend.orthonormalize(np.asfortranarray(state.rows @ self.test_matrix))
        return replace(state, rows=basis.T @ state.rows)

    def _truncate_rows(self, rows: np.ndarray) -> np.ndarray:
        """Truncate `rows` to the sketch size by SVD, giving orthogonal rows by descending norm."""
        eigenvectors = np.linalg.eigh(rows @ rows.T).eigenvectors[:, ::-1]
        return np.ascontiguousarray(eigenvectors[:, : self.test_matrix.shape[1]].T) @ rows

    def _derive_test_matrix(self, rows: np.ndarray, keep_random_columns: bool) -> np.ndarray:
        """Return the leading directions of `rows`, with random columns beyond their rank."""
        directions = self._truncate_rows(rows)
        norms = np.sqrt(np.einsum("ij,ij->i", directions, directions))
        is_used = norms > _MIN_RELATIVE_NORM * norms[0]
        if keep_random_columns:
            is_used[len(is_used) - len(is_used) // _RANDOM_COLUMN_DIVISOR :] = False
        directions /= np.where(is_used, norms, 1)[:, None]
        directions[~is_used] = self.test_matrix.T[~is_used]
        return directions.T


def _compute_nystrom_rows(
    sketch_rows: np.ndarray, block: Block, affine: Affine, test_matrix: np.ndarray
) -> np.ndarray:
    """Return QᵀM by the Nyström method. It loses half the digits, which suffices to derive Ω."""
    products = sketch_rows.T @ (sketch_rows @ test_matrix) + block.normal_matmat(
        affine, test_matrix
    )
    eigenvalues, eigenvectors = np.linalg.eigh(test_matrix.T @ products)
    cutoff = max(eigenvalues[-1] * np.finfo(test_matrix.dtype).eps, np.finfo(FLOAT64).tiny)
    is_nonzero = eigenvalues > cutoff
    inverse_roots = is_nonzero / np.sqrt(np.where(is_nonzero, eigenvalues, 1))
    return (eigenvectors * inverse_roots).T @ products.T
