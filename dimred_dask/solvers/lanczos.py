"""Block Lanczos with full reorthogonalization and thick restarts, for a symmetric operator C.

This module uses only NumPy. SciPy has a separate BLAS, whose idle threads would spin and compete
with NumPy's.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .missed_eigenvalues import MAX_TESTED_COLUMNS, LanczosCycle, StartOverlap
from .tall_products import TallProducts

_MAX_ORTHOGONALIZATIONS = 6  # Two are enough unless the directions are linearly dependent.
# Thresholds on the eigenvalues of the Gram matrix of a new block.
_MIN_CHOLESKY_EIGENVALUE_RATIO = 1e-10  # Smallest over largest, for Cholesky QR to be stable.
_MIN_REORTHOGONALIZED_EIGENVALUE = 0.25  # Above this, another orthogonalization is unnecessary.
_MAX_SINGLE_CONDITION = 16  # Largest over smallest, for one Cholesky QR to be sufficient.
_RELATIVE_PERTURBATION = 1e-15  # The noise that is added to a rank-deficient block.


@dataclass(frozen=True)
class RitzPairs:
    """The Ritz pairs of the current subspace. They are valid only until the next iteration."""

    values: np.ndarray
    residual_norms: np.ndarray  # ‖Cv − λv‖
    compute_vectors: Callable[[], np.ndarray]
    compute_operator_products: Callable[[], np.ndarray]  # C · vectors
    # None once the basis spans the whole space, when no eigenvalue can be missing.
    compute_start_overlap: Callable[[], StartOverlap] | None


def iterate_block_lanczos(
    multiply: Callable[[np.ndarray], np.ndarray],
    products: TallProducts,
    size: int,
    k: int,
    block_size: int,
    capacity: int,
    rng: np.random.Generator,
    start: np.ndarray | None = None,
) -> Iterator[RitzPairs]:
    """Yield the `k` leading Ritz pairs after each product, once the basis has `k` columns.

    The first block consists of the columns of `start`, followed by Gaussian columns.

    The iteration maintains C·Q = Q·H + E·Lᵀ, where E is orthogonal to Q and Lᵀ selects the last
    block's rows. The residuals therefore need no extra product, and only Q is stored. Q has at
    most `capacity` columns, which must equal `size`, or be at least three blocks and at least 2k
    plus one block.
    """
    basis = np.empty((size, capacity), order="F")
    projected = np.zeros((capacity, capacity))
    column_count = 0
    residual_block = rng.standard_normal((size, block_size))
    start_count = 0 if start is None else start.shape[1]
    if start is not None:
        residual_block[:, :start_count] = start * size**0.5
    _extend_basis(products, basis[:, :block_size], 0, residual_block, rng)
    tested_columns = residual_block[:, start_count : start_count + MAX_TESTED_COLUMNS]
    overlap = StartOverlap(basis[:, :block_size].T @ tested_columns)
    initial_count = block_size  # The columns of the basis with which the current cycle began.
    del tested_columns
    while True:
        current_block = slice(column_count, min(column_count + block_size, size))
        column_count = current_block.stop
        active_basis = basis[:, :column_count]
        residual_block = multiply(basis[:, current_block])
        # In exact arithmetic, the product is orthogonal to all but the last two blocks, except
        # after a restart. Projecting those out first makes the projection on the whole basis a
        # reorthogonalization.
        recent_blocks = slice(max(current_block.start - block_size, 0), column_count)
        recent_overlaps = products.project_out(basis[:, recent_blocks], residual_block)
        projected[:column_count, current_block] = overlaps = products.project_out(
            active_basis, residual_block
        )
        projected[recent_blocks, current_block] += recent_overlaps

        needs_restart = column_count < size and min(column_count + block_size, size) > capacity
        if column_count >= k:
            values, ritz_coefficients = np.linalg.eigh(
                projected[:column_count, :column_count], UPLO="U"
            )
            values = values[::-1]
            ritz_coefficients = ritz_coefficients[:, ::-1].copy()
            cycle = LanczosCycle(
                values,
                ritz_coefficients[:initial_count].copy(),
                ritz_coefficients[current_block],
                kept_count=0,
            )
            compute_overlap = partial(_append_latest_cycle, overlap, cycle, residual_block)
            yield _create_ritz_pairs(
                products,
                active_basis,
                residual_block,
                values[:k],
                ritz_coefficients[:, :k],
                ritz_coefficients[current_block, :k],
                compute_overlap if column_count < size else None,
            )
        if column_count == size:
            return
        if needs_restart:
            # Orthogonalize against the full basis again, before the restart discards most of it.
            products.project_out(active_basis, residual_block)
            kept_count = max(block_size, (capacity - block_size) // 2)
            kept_coefficients = ritz_coefficients[:, :kept_count].copy()
            products.multiply(active_basis, kept_coefficients, out=basis[:, :kept_count])
            projected[:kept_count, :kept_count] = np.diag(values[:kept_count])
            column_count = kept_count
        next_block = slice(column_count, min(column_count + block_size, size))
        _extend_basis(
            products,
            basis[:, : next_block.stop],
            column_count,
            residual_block,
            rng,
            float(np.vdot(overlaps, overlaps)),
        )
        if needs_restart:
            coefficients = basis[:, next_block].T @ residual_block @ cycle.residual_coefficients
            overlap = overlap.append_cycle(
                replace(cycle, residual_coefficients=coefficients, kept_count=kept_count)
            )
            initial_count = next_block.stop


def _append_latest_cycle(
    overlap: StartOverlap, cycle: LanczosCycle, residual_block: np.ndarray
) -> StartOverlap:
    coefficients = np.linalg.qr(residual_block, mode="r") @ cycle.residual_coefficients
    return overlap.append_cycle(replace(cycle, residual_coefficients=coefficients))


def _create_ritz_pairs(
    products: TallProducts,
    active_basis: np.ndarray,
    residual_block: np.ndarray,
    values: np.ndarray,
    ritz_coefficients: np.ndarray,
    last_block_coefficients: np.ndarray,
    compute_start_overlap: Callable[[], StartOverlap] | None,
) -> RitzPairs:
    return RitzPairs(
        values,
        products.compute_product_norms(residual_block, last_block_coefficients),
        compute_vectors=lambda: products.multiply(active_basis, ritz_coefficients),
        compute_operator_products=lambda: (
            products.multiply(active_basis, ritz_coefficients * values)
            + products.multiply(residual_block, last_block_coefficients)
        ),
        compute_start_overlap=compute_start_overlap,
    )


def _extend_basis(
    products: TallProducts,
    basis: np.ndarray,
    active_count: int,
    directions: np.ndarray,
    rng: np.random.Generator,
    removed_sum_squares: float = 0,
) -> None:
    """Fill the columns of `basis` from `active_count`, so that it is orthonormal.

    The new columns span `directions`. Those have been orthogonalized against the earlier columns,
    which has left a rounding error that grows with `removed_sum_squares`, the squared norm of the
    projection.
    """
    active_basis, new_columns = basis[:, :active_count], basis[:, active_count:]
    # Fewer new columns than a block complete the basis of the whole space, so random directions
    # suffice.
    if new_columns.shape[1] < directions.shape[1]:
        directions = rng.standard_normal(new_columns.shape)
        removed_sum_squares = np.inf
    for attempt in range(_MAX_ORTHOGONALIZATIONS):
        if attempt:
            products.project_out(active_basis, directions)
        gram = products.compute_inner_products(directions, directions)
        smallest, largest = np.linalg.eigvalsh(gram)[[0, -1]]
        if smallest > _MIN_CHOLESKY_EIGENVALUE_RATIO * largest:
            # Cholesky QR is much faster than Householder QR, and as accurate for nearly orthonormal
            # columns.
            products.multiply(
                directions, np.linalg.inv(np.linalg.cholesky(gram)).T, out=new_columns
            )
            if attempt:
                is_orthonormal = smallest > _MIN_REORTHOGONALIZED_EIGENVALUE
            else:
                is_orthonormal = smallest > max(
                    removed_sum_squares, largest / _MAX_SINGLE_CONDITION
                )
            if is_orthonormal:
                break
        else:
            # The directions are rank deficient, so random noise supplies new ones.
            noise = np.sqrt(largest / len(directions)) * _RELATIVE_PERTURBATION or 1.0
            new_columns[:] = np.linalg.qr(
                directions + noise * rng.standard_normal(directions.shape)
            ).Q
        directions = new_columns
