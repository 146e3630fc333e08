"""Matrix blocks in dense, sparse and genotype encodings, behind the `Block` interface."""

from .block import COLUMNS, FLOAT32, FLOAT64, ROWS, Affine, Block
from .dense import DenseBlock
from .dosages import DosageBlock
from .genotypes import GenotypeBlock
from .indexed_block import IndexedBlock
from .masked import MaskedBlock
from .packed import PackedGenotypeBlock
from .sparse import SparseBlock
from .statistics import Moments, Totals

__all__ = [
    "COLUMNS",
    "FLOAT32",
    "FLOAT64",
    "ROWS",
    "Affine",
    "Block",
    "DenseBlock",
    "DosageBlock",
    "GenotypeBlock",
    "IndexedBlock",
    "MaskedBlock",
    "Moments",
    "PackedGenotypeBlock",
    "SparseBlock",
    "Totals",
]
