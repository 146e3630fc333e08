"""The reader for genotypes that this package stored in AnnData.

Each row holds the allele counts of one sample, with -1 for a missing call.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ...blocks import COLUMNS, ROWS, DosageBlock, GenotypeBlock, PackedGenotypeBlock
from ...errors import InputError
from ...storage.stored_array import StoredArray
from .source import GenotypeFile

# The stored attribute that identifies such an array.
GENOTYPE_ATTRIBUTES = {"holds": "allele copies"}
_CHUNK_COPIES = 4  # The read buffer, and the temporaries of decoding and checking a chunk.


class AlleleCountFile(GenotypeFile):
    """A stored array of samples × variants, of integer allele counts or of float dosages."""

    variant_axis = COLUMNS

    def __init__(self, array: StoredArray) -> None:
        self._array = array
        self.shape = array.shape[0], array.shape[1]
        self.encoding = DosageBlock if array.dtype.kind == "f" else PackedGenotypeBlock
        self.chunk_rows = array.chunks[0]

    def get_buffer_bytes(self, row_count: int) -> int:
        return _CHUNK_COPIES * self._array.chunk_bytes

    def read_slabs(self, bounds: np.ndarray) -> Iterator[GenotypeBlock]:
        buffer = np.empty((self.chunk_rows, self.shape[1]), self._array.dtype)
        with self._array.open_reader() as read:
            for start, stop in pairwise(bounds.tolist()):
                blocks = []
                for chunk_start in range(start, stop, self.chunk_rows):
                    chunk_stop = min(chunk_start + self.chunk_rows, stop)
                    region = slice(chunk_start, chunk_stop), slice(0, self.shape[1])
                    allele_counts = read(region, buffer[: chunk_stop - chunk_start])
                    self._check_range(allele_counts, chunk_start)
                    blocks.append(self.encoding.from_allele_counts(allele_counts, COLUMNS))
                yield self.encoding.concatenate(blocks, ROWS)

    def _check_range(self, allele_counts: np.ndarray, sample_start: int) -> None:
        if not allele_counts.max() > 2:  # The maximum of dosages may be NaN.
            return
        sample_index, variant_index = np.unravel_index(allele_counts.argmax(), allele_counts.shape)
        raise InputError(
            f"{self._array.name}: sample {sample_start + sample_index}, variant "
            f"{variant_index} (counting from 0) is {allele_counts.max():g}. Expected an allele "
            "count from 0 to 2, or -1 for a missing call."
        )
