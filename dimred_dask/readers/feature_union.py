"""The union of the features of files that omit the features in which all samples are zero."""

import numpy as np

from ..errors import InputError
from ..storage.labels import STRING_DTYPE, Labels
from .feature_intersection import CompressedIndices
from .labeled_matrix import LabeledMatrix
from .stacked_source import Alignment


class FeatureUnion:
    """Accumulates the features that any added matrix has, in order of first occurrence."""

    def __init__(self) -> None:
        self._indices_by_name: dict[str, int] = {}
        self._file_indices: list[CompressedIndices] = []

    def add_matrix(self, data: LabeledMatrix) -> None:
        """Add the features of `data`."""
        if not data.omits_zero_features:
            raise InputError(
                f"{data.name} cannot be concatenated with Parquet lists that have no gene table. "
                "Add gene_metadata.parquet, or convert those files to one Zarr store first."
            )
        known = self._indices_by_name
        names = data.features.coordinate[:].tolist()
        indices = np.array([known.setdefault(name, len(known)) for name in names], np.int64)
        self._file_indices.append(CompressedIndices.encode(indices))

    def finalize(self) -> tuple[Labels, list[Alignment | None], list[str]]:
        """Return all features, the alignment of each added matrix, and no warning messages."""
        names = np.array(list(self._indices_by_name), STRING_DTYPE)
        fill = np.zeros(len(names))
        identity = CompressedIndices.encode(np.arange(len(names)))
        alignments = [
            None if indices == identity else Alignment(indices, fill)
            for indices in self._file_indices
        ]
        return Labels(len(names), names), alignments, []
