"""The center and scale of each feature."""

from dataclasses import dataclass

import numpy as np

from ..blocks import COLUMNS, Affine, IndexedBlock


@dataclass(frozen=True)
class Scaling:
    """The affine transform ``(x - center) * scale``, applied implicitly in matrix products."""

    center: np.ndarray | None = None
    scale: np.ndarray | None = None

    def to_affine(self, indexed_block: IndexedBlock) -> Affine:
        """Return the `Affine` map for the features of `indexed_block`."""
        center = None if self.center is None else self.center[indexed_block.features]
        scale = None if self.scale is None else self.scale[indexed_block.features]
        return Affine(indexed_block.feature_axis, center, scale)

    def to_vectors(self, feature_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `center` and `scale` as vectors, with zeros and ones for None."""
        return Affine(COLUMNS, self.center, self.scale).to_vectors(feature_count)
