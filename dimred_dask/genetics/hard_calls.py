"""Hard calls, for the statistics that count genotypes instead of summing dosages."""

import numpy as np

from ..blocks import ROWS, Block, PackedGenotypeBlock
from ..kernels import packed

# PLINK's default for --hard-call-threshold, plus half of the resolution of a 16-bit dosage.
_MAX_ROUNDING_DISTANCE = 0.1 + 2**-15
_DECODED_CALL_COUNT = 1 << 20


def convert_to_hard_calls(block: Block) -> PackedGenotypeBlock:
    """Pack a feature-major `block`. A dosage that is not near an integer becomes a missing call."""
    if isinstance(block, PackedGenotypeBlock):
        return block
    encoded = packed.allocate_packed(*block.shape)
    row_count = max(1, _DECODED_CALL_COUNT // block.shape[1])
    for start in range(0, block.shape[0], row_count):
        rows = block.slice_rows(start, start + row_count)
        dosages = rows.to_allele_counts()
        rounded = np.rint(dosages)
        calls = np.where(np.abs(dosages - rounded) <= _MAX_ROUNDING_DISTANCE, rounded, -1)
        packed_rows = PackedGenotypeBlock.from_allele_counts(calls, ROWS)
        encoded[start : start + row_count] = packed_rows.encoded
    return PackedGenotypeBlock(encoded, block.shape[1])


def count_genotypes(calls: PackedGenotypeBlock) -> np.ndarray:
    """Return each row's counts of calls with one, two and zero counted alleles, as columns."""
    two_count, missing_count, one_count = packed.count_codes(calls.encoded.view(np.uint64))
    zero_count = calls.shape[1] - two_count - missing_count - one_count
    return np.column_stack([one_count, two_count, zero_count]).astype(np.float64)
