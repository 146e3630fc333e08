"""The part of a projected sample's scores that it inherits from relatives in the fit.

Projected scores shrink toward the origin (see `shrinkage`), except for the inherited part Σ rᵢsᵢ,
where rᵢ is the relatedness to fitted sample i and sᵢ are that sample's scores. The rᵢ are the
coefficients of a regression of the sample's residual on those of its nearest fitted samples: ½ for
each parent, 1 for a duplicate. Residuals exclude the significant components, so shared ancestry
does not count as relatedness.
"""

from dataclasses import dataclass

import numpy as np

from ..blocks import PackedGenotypeBlock

_TILE_SAMPLES = 1024
_MAX_RELATIVES = 16
# The baseline is the lowest correlation among a sample's `_MAX_RELATIVES` nearest neighbors. A
# neighbor is a relative if its correlation exceeds the baseline by both margins below. The baseline
# absorbs population structure which the components leave in the residuals.
_MIN_CORRELATION_MARGIN = 0.05
_MIN_STANDARD_ERRORS = 4
_PACKED_COPIES = 3  # The copies of the packed calls while they are gathered and transposed.
_TILE_BYTES_PER_VALUE = 20  # Two tiles of float32 residuals, and the temporaries of computing one.


def estimate_bytes_per_variant(sample_count: int) -> float:
    """Return the memory that the search for relatives needs for each variant that it uses."""
    packed_bytes = _PACKED_COPIES * PackedGenotypeBlock.bytes_per_call * sample_count
    return packed_bytes + _TILE_BYTES_PER_VALUE * min(sample_count, _TILE_SAMPLES)


@dataclass(frozen=True)
class Residuals:
    """Standardized calls minus their reconstruction, computed on demand."""

    calls: PackedGenotypeBlock  # One row for each sample.
    center: np.ndarray
    scale: np.ndarray
    scores: np.ndarray
    components: np.ndarray

    def compute_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the residuals of the samples `rows`, with 0 at missing calls."""
        allele_counts = PackedGenotypeBlock(
            self.calls.encoded[rows], self.calls.shape[1]
        ).to_allele_counts()
        residuals = allele_counts - self.center.astype(np.float32)
        residuals *= self.scale.astype(np.float32)
        residuals -= self.scores[rows].astype(np.float32) @ self.components.astype(np.float32)
        residuals[allele_counts < 0] = 0
        return residuals


def compute_inherited_scores(
    residuals: Residuals, fitted_rows: np.ndarray, projected_rows: np.ndarray
) -> np.ndarray:
    """Return Σ rᵢsᵢ for each of `projected_rows`. It is zero for a sample without relatives."""
    inherited = np.zeros((len(projected_rows), residuals.scores.shape[1]))
    variant_count = residuals.calls.shape[1]
    margin = max(_MIN_CORRELATION_MARGIN, _MIN_STANDARD_ERRORS / np.sqrt(variant_count))
    for start in range(0, len(projected_rows), _TILE_SAMPLES):
        tile = residuals.compute_rows(projected_rows[start : start + _TILE_SAMPLES])
        correlations, neighbors = _find_nearest(residuals, tile, fitted_rows)
        is_relative = correlations > correlations.min(axis=1, keepdims=True) + margin
        for index in np.flatnonzero(is_relative.any(axis=1)):
            relatives = neighbors[index, is_relative[index]]
            is_called = tile[index] != 0
            design = residuals.compute_rows(relatives)[:, is_called].T
            relatedness = np.linalg.lstsq(design, tile[index, is_called], rcond=1e-3)[0]
            inherited[start + index] = relatedness @ residuals.scores[relatives]
    return inherited


def _find_nearest(
    residuals: Residuals, tile: np.ndarray, fitted_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest correlations of each row of `tile` with fitted samples, and their rows."""
    neighbor_count = min(_MAX_RELATIVES, max(1, len(fitted_rows) // 2))
    correlations = np.empty((len(tile), 0), np.float32)
    neighbors = np.empty((len(tile), 0), np.int64)
    for start in range(0, len(fitted_rows), _TILE_SAMPLES):
        rows = fitted_rows[start : start + _TILE_SAMPLES]
        fitted_tile = residuals.compute_rows(rows)
        correlations = np.hstack([correlations, tile @ fitted_tile.T / _compute_norms(fitted_tile)])
        neighbors = np.hstack([neighbors, np.broadcast_to(rows, (len(tile), len(rows)))])
        largest = np.argpartition(correlations, -neighbor_count, axis=1)[:, -neighbor_count:]
        correlations = np.take_along_axis(correlations, largest, axis=1)
        neighbors = np.take_along_axis(neighbors, largest, axis=1)
    return correlations / _compute_norms(tile)[:, None], neighbors


def _compute_norms(rows: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(np.vecdot(rows, rows)), np.finfo(np.float32).tiny)
