"""Detection of expression tables that have genes in the rows, as is conventional."""

import re

from ..errors import InputError
from ..readers.labeled_matrix import LabeledMatrix
from ..storage.labels import Labels

_GENE_IDENTIFIER = re.compile(
    r"ENS[A-Z]*[GT]\d{6,}.*"  # Ensembl.
    r"|FBgn\d+|WBGene\d+|AT[1-5CM]G\d{5}.*|Y[A-P][LR]\d{3}[WC].*"  # Fly, worm, plant and yeast.
    r"|[NX][MR]_\d+.*|.+_at|ILMN_\d+"  # RefSeq, and microarray probes.
    r"|gene[ _.-]?\d+|g\d+",
    re.IGNORECASE,
)
# Large gene families. Any long list of human or mouse symbols has many of their members.
_GENE_SYMBOL = re.compile(
    r"(M?RP[LS]|ZNF|ZFP|SLC|TMEM|FAM|CCDC|LINC|LOC|MIR|CYP|COL|KRT|IL|CXCL|CCL)\d+[\w-]*",
    re.IGNORECASE,
)
_SAMPLE_IDENTIFIER = re.compile(
    r"(GSM|[SED]R[RXS]|SAM[NED]A?)\d+.*|(TCGA|GTEX)[-.].+"
    r"|(sample|patient|donor|subject|cell)[ _.-]?\d+.*|s[_-]?\d+",
    re.IGNORECASE,
)
_MIN_IDENTIFIER_FRACTION = 0.5
_MIN_SYMBOL_FRACTION = 0.03
_MIN_SYMBOL_FAMILIES = 3  # One prefix may match by chance, as in the columns col1 and col2.
_MIN_ROW_COUNT = 20  # A few samples may be named G1, G2 and so on.
_MAX_NAMES = 50_000

# Without recognizable names, a table this tall is taken to be genes × samples.
_MIN_GENE_COUNT = 1000
_MIN_ASPECT_RATIO = 10


def check_sample_axis(data: LabeledMatrix, use_shape: bool) -> None:
    """Raise `InputError` if no sample axis was specified and the rows appear to be genes.

    The row and column names are checked first. If they are inconclusive and `use_shape` is true,
    a very tall table is assumed to have genes in the rows.
    """
    if not data.is_sample_axis_assumed or data.shape[0] < _MIN_ROW_COUNT:
        return
    row_names = _read_names(data.samples)
    column_names = _read_names(data.features)
    row_count, column_count = data.shape
    suggests_columns = _are_genes(row_names) or _are_samples(column_names)
    suggests_rows = _are_genes(column_names) or _are_samples(row_names)
    is_tall = row_count >= max(_MIN_GENE_COUNT, _MIN_ASPECT_RATIO * column_count)
    if suggests_columns != suggests_rows:
        is_transposed = suggests_columns
    else:
        is_transposed = use_shape and is_tall and bool(row_names or column_names)
    if is_transposed:
        rows = _describe_axis(row_count, row_names, "rows")
        columns = _describe_axis(column_count, column_names, "columns")
        raise InputError(
            f"{data.name} looks like genes × samples: it has {rows} and {columns}, and rows are "
            'read as samples. Use dr.open(X, samples="columns"), or transpose it with X.T. If the '
            'rows are samples, use dr.open(X, samples="rows").'
        )


def _read_names(labels: Labels) -> list[str]:
    """Return the leading names of an axis, or an empty list if they are 0, 1, 2 and so on."""
    names = [] if labels.identifiers is None else labels.identifiers[:_MAX_NAMES].tolist()
    is_range_index = all(name == str(index) for index, name in enumerate(names))
    return [] if is_range_index else names


def _matches_majority(pattern: re.Pattern[str], names: list[str]) -> bool:
    match_count = sum(pattern.fullmatch(name) is not None for name in names)
    return match_count > _MIN_IDENTIFIER_FRACTION * len(names)


def _are_samples(names: list[str]) -> bool:
    return _matches_majority(_SAMPLE_IDENTIFIER, names)


def _are_genes(names: list[str]) -> bool:
    families = [match[1].upper() for match in map(_GENE_SYMBOL.fullmatch, names) if match]
    has_symbols = (
        len(families) >= _MIN_SYMBOL_FRACTION * len(names)
        and len(set(families)) >= _MIN_SYMBOL_FAMILIES
    )
    return has_symbols or _matches_majority(_GENE_IDENTIFIER, names)


def _describe_axis(count: int, names: list[str], noun: str) -> str:
    examples = f" ({', '.join(names[:2])}, …)" if names else ""
    return f"{count:,} {noun}{examples}"
