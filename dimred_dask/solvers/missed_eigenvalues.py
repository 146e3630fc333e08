"""A probabilistic test that block Lanczos has missed no leading eigenvalue.

A small residual shows that a Ritz pair is close to an eigenpair, not that it is a leading one.

Let Ω be the p Gaussian columns of the start block, and (λ, u) any eigenpair of C with ‖u‖ = 1.
Then uᵀΩ is a standard normal vector of length p. The Lanczos relation C·Q = Q·H + E·Lᵀ, where Lᵀ
selects the last block's rows, gives

    uᵀΩ = uᵀ · E·Lᵀ·(λ − H)⁻¹·QᵀΩ,

so ‖uᵀΩ‖ is at most the 2-norm of that product, which needs no pass over the data. Where this bound
is below the δ quantile of the χ distribution with p degrees of freedom, λ is not an eigenvalue,
except with probability δ. This is an a posteriori, block form of the bound of Kuczyński and
Woźniakowski (1992).

Next to a Ritz value, that value's own term dominates the bound. The term has rank one, so two
eigenvectors there would have nearly parallel overlaps. Where the remaining terms are small, such
overlaps are as improbable as a small one, so only one eigenvalue lies near that Ritz value.
"""

from dataclasses import dataclass, replace

import numpy as np

from .error_bounds import FAILURE_PROBABILITY, compute_chi_quantile

# Any subset of the Gaussian columns gives a valid test. More of them cost time and gain little.
MAX_TESTED_COLUMNS = 32
_SHIFTS_PER_BATCH = 16


@dataclass(frozen=True)
class LanczosCycle:
    """The state of the iteration at a restart, or after its latest step."""

    ritz_values: np.ndarray  # All eigenvalues of H, in descending order.
    initial_rows: np.ndarray  # The rows of H's eigenvectors for the basis that began this cycle.
    residual_coefficients: np.ndarray  # The Ritz residuals, in an orthonormal basis of E.
    kept_count: int  # The Ritz vectors that the restart kept; 0 if there was no restart.


@dataclass(frozen=True)
class StartOverlap:
    """Bounds the overlap ‖uᵀΩ‖ of a hypothetical eigenvector u with the Gaussian start."""

    start_coefficients: np.ndarray  # Ω in the first block of the basis.
    cycles: tuple[LanczosCycle, ...] = ()

    def append_cycle(self, cycle: LanczosCycle) -> StartOverlap:
        return replace(self, cycles=(*self.cycles, cycle))

    def compute_bounds(
        self, shifts: np.ndarray, omitted_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the bound on ‖uᵀΩ‖ for each eigenvalue in `shifts`.

        `omitted_indices` holds, for each shift, the index of a Ritz pair whose term is left out.
        """
        coefficients = self.start_coefficients[None]
        for cycle in self.cycles:
            # A restart discards Ritz vectors, so their contribution to uᵀΩ is carried over to the
            # next block.
            kept_count = cycle.kept_count
            ritz_overlaps = cycle.initial_rows.T @ coefficients
            distances = shifts[:, None, None] - cycle.ritz_values[kept_count:, None]
            if omitted_indices is not None and cycle is self.cycles[-1]:
                distances[np.arange(len(shifts)), omitted_indices] = np.inf
            discarded = cycle.residual_coefficients[:, kept_count:] @ (
                ritz_overlaps[:, kept_count:] / distances
            )
            retained = np.broadcast_to(
                ritz_overlaps[:, :kept_count], (len(shifts), kept_count, coefficients.shape[2])
            )
            coefficients = np.concatenate([retained, discarded], axis=1)
        # A shift that equals a tied Ritz value has no finite bound.
        is_finite = np.isfinite(coefficients).all(axis=(1, 2))
        bounds = np.full(len(shifts), np.inf)
        bounds[is_finite] = np.linalg.matrix_norm(coefficients[is_finite], ord=2)
        return bounds

    def excludes_missed_eigenvalues(self, count: int, resolution: float) -> bool:
        """Test that each eigenvalue above the last of `count` Ritz values is near one of them.

        `resolution` is the relative distance that counts as near. The bound has its poles at the
        Ritz values, so it is evaluated at the ends of the intervals between their neighborhoods.
        """
        values = self.cycles[-1].ritz_values[:count]
        upper_ends = values * (1 + resolution)
        lower_ends = values * (1 - resolution)
        has_gap_below = lower_ends[:-1] > upper_ends[1:]
        above_gaps = np.flatnonzero(has_gap_below)
        below_gaps = np.append(0, above_gaps + 1)
        shifts = np.concatenate([upper_ends[below_gaps], lower_ends[above_gaps]])
        nearest_indices = np.concatenate([below_gaps, above_gaps])

        column_count = self.start_coefficients.shape[1]
        # A union bound: half of the failure probability is allocated to single eigenvectors, and
        # half to ordered pairs of them.
        single_threshold = compute_chi_quantile(column_count, FAILURE_PROBABILITY / (2 * count))
        pair_probability = FAILURE_PROBABILITY / (2 * count * (count + 1))
        pair_threshold = compute_chi_quantile(column_count - 1, pair_probability) / 2

        order = np.argsort(shifts)  # The lowest shift is the likeliest to fail.
        for batch in np.array_split(order, -(-len(order) // _SHIFTS_PER_BATCH)):
            undecided = batch[self.compute_bounds(shifts[batch]) >= single_threshold]
            if len(undecided) == 0:
                continue
            # The second eigenvalue of the pair equals the nearest Ritz value, so test that shift
            # too.
            pair_shifts = np.concatenate([shifts[undecided], values[nearest_indices[undecided]]])
            with np.errstate(divide="ignore", invalid="ignore"):
                bounds = self.compute_bounds(pair_shifts, np.tile(nearest_indices[undecided], 2))
            if not (bounds < pair_threshold).all():
                return False
        return True

    def find_resolution(self, count: int, min_resolution: float, max_resolution: float) -> float:
        """Return the first `min_resolution` · 4ⁱ that passes the test, up to `max_resolution`."""
        resolution = min_resolution
        while resolution < max_resolution and not self.excludes_missed_eigenvalues(
            count, resolution
        ):
            resolution *= 4
        return min(resolution, max_resolution)
