"""The layers of a matrix from alevin-fry's USA mode, which has three columns for each gene.

The first third of the columns counts spliced molecules, the second unspliced ones, and the last
ambiguous ones. The names of the last two end in -U and -A.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..blocks.entries import CooEntries
from ..storage.labels import Labels

_STATUS_SUFFIXES = "", "-U", "-A"
# Whether each layer sums the spliced, the unspliced and the ambiguous counts.
SPLICING_LAYERS = {
    "X": (True, False, True),
    "spliced": (True, False, False),
    "unspliced": (False, True, False),
    "ambiguous": (False, False, True),
    "total": (True, True, True),
}


def find_splicing_genes(features: Labels) -> Labels | None:
    """Return the genes if `features` has three columns for each, and otherwise None."""
    if features.identifiers is None or features.size % len(_STATUS_SUFFIXES) or not features.size:
        return None
    names = features.identifiers[:].reshape(len(_STATUS_SUFFIXES), -1)
    genes = names[0]
    has_suffixes = map(
        np.array_equal, names, (genes + suffix for suffix in _STATUS_SUFFIXES), strict=True
    )
    return Labels(len(genes), genes) if all(has_suffixes) else None


def read_layer_entries(
    read_entries: Callable[[], Iterable[CooEntries]], layer: str, gene_count: int
) -> Iterator[CooEntries]:
    """Yield the entries of `layer`, indexed by gene. Duplicate entries are summed when read."""
    is_included = np.array(SPLICING_LAYERS[layer])
    for cells, columns, values in read_entries():
        statuses, genes = np.divmod(columns, gene_count)
        mask = is_included[statuses]
        yield cells[mask], genes[mask], values[mask]
