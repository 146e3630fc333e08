"""Classification of the columns of an expression table or DataFrame by their titles."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np

from ...errors import InputError, format_suggestion
from ..options import Axis, OpenOptions

ANNOTATION_COLUMNS = "Annotation columns"  # A key of `LabeledMatrix.details`.
_MAX_LISTED_TITLES = 40
_EDGE_TITLE_COUNT = 1000
_LONG_NUMBER = re.compile(r"\d\d+")


class Role(Enum):
    """The kind of non-value column that a title indicates."""

    IDENTIFIER = auto()
    ROW_NUMBER = auto()  # Applies only if the cells are also row numbers.
    GENE_PROPERTY = auto()  # Occurs only in tables whose rows are genes.
    # An annotation if the rows are genes. Otherwise it may be a feature, such as "length".
    DESCRIPTION = auto()
    AMBIGUOUS = auto()  # An annotation in some tables, and a sample in others.


def _compile_ignoring_case(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


IDENTIFIER_PATTERN = _compile_ignoring_case(
    r"#?\s?((gene|probe(.?set)?|feature|sample|cell|transcript|entrez(.?gene)?|ensembl(.?gene)?)s?"
    r"(.?(id|name|symbol)s?)?|(\w+[ _.])?id(_ref)?|name|symbol|index|barcode)"
)
# The patterns below match titles whose punctuation has been replaced by single spaces.
_GENE_PREFIX = (
    r"(gene|entrez|ensembl|transcript|hgnc|mgi|ncbi|external|tx|cds|exon(ic)?|"
    r"chr(om)?|union ?exon|merged|eff(ective)?|coding) ?(gene)? ?(stable |formerly entrezgene )?"
)
_PROPERTY = (
    r"(name|symbol|id|type|biotype|start|end|stop|len(gth)?|width|size|strand|chr(om(osome)?)?|"
    r"pos(ition)?|loc(us|ation)|tss|version|description|gc( content)?)"
)
# Differential expression statistics, as DESeq2, edgeR and limma name them, with or without the name
# of a contrast.
_DIFFERENTIAL = r"base ?mean[ab]?|log ?2? ?(fc|fold ?change)|lfc ?se|log ?cpm|ave ?expr"
_SIGNIFICANCE = r"(adj(usted)? )?[pq] ?val(ue)?|padj|p ?adjust(ed)?|fold ?change"
# FDR can also mean first-degree relative, and "adj" adjacent tissue.
_SHORT_SIGNIFICANCE = r"fdr|p adj"
_PATTERNS = {
    Role.GENE_PROPERTY: _compile_ignoring_case(
        r"chr(om(osome)?)?( ?(scaffold )?name)?|seq ?(names?|id)|strand|(start|end) ?pos(ition)?|"
        rf"{_GENE_PREFIX}{_PROPERTY}( (s|bp|kb|including utrs and cds))?|"
        rf"(\w+ )*({_DIFFERENTIAL})( \w+)*|"
        r"symbol|tax(on)? ?id|percentage gene gc content|(exon ?count|(n|num) ?exons)"
    ),
    Role.DESCRIPTION: _compile_ignoring_case(
        r"(start|end|stop|length|len|width)( (bp|kb))?|description|position|scaffold|contig|"
        r"gc ?(content|percent|pct)|(percent|pct) ?gc|(row ?)?(means?|average|avg|median|variance)|"
        rf"st(d|dev|d dev)|dispersion|(\w+ )*({_SIGNIFICANCE})( \w+)*|"
        rf"{_SHORT_SIGNIFICANCE}|(?=.* ?vs ?)(\w+ )*({_SHORT_SIGNIFICANCE})( \w+)*"
    ),
    Role.ROW_NUMBER: _compile_ignoring_case(
        r"|unnamed \d+( \d+)?|x( \d)?|\d|v1|column ?1|level 0|index|idx|rank|(run ?)?order|"
        r"row|line|(row|line|s|sl|sr|serial)? ?(no|nr|num|number|index)|row ?names?"
    ),
    Role.AMBIGUOUS: _compile_ignoring_case(
        r"gc|fc|lfc|sd|cv|var|min|max|score|size|tss|stat|"
        r"(gene|transcript|feature|peak|probe) [a-z ]{2,}|"
        rf"(\w+ )*({_SHORT_SIGNIFICANCE})( [a-z]+)*"
    ),
}
# Short titles that indicate an annotation only after the given title, as in the tables of limma and
# edgeR.
_PRECEDING_TITLES = {
    "t": "aveexpr",
    "b": "adj p val",
    "f": "aveexpr|logcpm",
    "lr": "logcpm",
    "stat": "lfcse|log2foldchange",
    "pos": "chr(om(osome)?)?",
}


def _normalize_title(title: str) -> str:
    return re.sub(r"[\W_]+", " ", title).strip().lower()


def classify_title(title: str) -> Role | None:
    """Return the role that `title` indicates, or None for an ordinary title."""
    normalized = _normalize_title(title)
    # readr names an untitled first column "...1".
    if normalized.isdecimal() and not title.startswith("..."):
        return None
    if title == "x":  # Lowercase x is a coordinate. R titles a column of row names X.
        return None
    role = next(
        (role for role, pattern in _PATTERNS.items() if pattern.fullmatch(normalized)), None
    )
    if role is not Role.GENE_PROPERTY and IDENTIFIER_PATTERN.fullmatch(title):
        return Role.IDENTIFIER
    return role


def classify_titles(titles: Sequence[str]) -> list[Role | None]:
    """Return the role of each title. The middle of a wide table holds values, and is skipped."""
    middle_count = len(titles) - 2 * _EDGE_TITLE_COUNT
    if middle_count <= 0:
        # No pattern distinguishes numbers of several digits, so numbered titles share one result.
        keys = [_LONG_NUMBER.sub("00", title) for title in titles]
        return list(map(cache(classify_title), keys))
    leading = classify_titles(titles[:_EDGE_TITLE_COUNT])
    return leading + [None] * middle_count + classify_titles(titles[-_EDGE_TITLE_COUNT:])


def format_titles(titles: Sequence[str]) -> str:
    """Return `titles` as a comma-separated list of bounded length."""
    listed = ", ".join(titles[:_MAX_LISTED_TITLES])
    unlisted_count = len(titles) - _MAX_LISTED_TITLES
    return f"{listed} and {unlisted_count:,} more" if unlisted_count > 0 else listed


def is_row_number_title(title: str) -> bool:
    """Return whether `title` is typical of a column of row numbers."""
    return classify_title(title) is Role.ROW_NUMBER or title.lower() == "index"


def is_generated_title(title: str) -> bool:
    """Return whether pandas or readr gave this title to an index column that had none."""
    return bool(re.fullmatch(r"Unnamed: \d+(\.\d+)?|\.\.\.\d+|level_0", title))


def is_row_numbers(cells: Sequence[str]) -> bool:
    """Return whether `cells` count from 0 or from 1."""
    if not cells or cells[0] not in ("0", "1"):
        return False
    return all(cell == str(number) for number, cell in enumerate(cells, int(cells[0])))


def find_annotation_titles(titles: Sequence[str], samples: Axis | None) -> set[int]:
    """Return the indices of the columns whose titles identify them as annotations."""
    roles = classify_titles(titles)
    has_gene_rows = samples == "columns" or Role.GENE_PROPERTY in roles[1:]
    indices = set()
    for index, (title, role) in enumerate(zip(titles, roles, strict=True)):
        predecessor = _PRECEDING_TITLES.get(title.lower()) if index else None
        if (
            role in (Role.IDENTIFIER, Role.GENE_PROPERTY)
            or (role is Role.DESCRIPTION and has_gene_rows)
            or (role is Role.ROW_NUMBER and is_generated_title(title))
            or (predecessor and re.fullmatch(predecessor, _normalize_title(titles[index - 1])))
        ):
            indices.add(index)
    return indices


def split_annotations(frame: Any, options: OpenOptions) -> tuple[Any, dict[str, Any]]:
    """Return the columns of `frame` that hold values, and a dict of its annotation columns.

    With samples in rows and no `value_columns`, every column is a feature, as in scikit-learn.
    The column `options.index_column` replaces the index.
    """
    if options.index_column is not None:
        labels = dict(zip(map(str, frame.columns), frame.columns, strict=True))
        index_title = str(options.index_column)
        if index_title not in labels:
            raise InputError(
                f"--index-column (index_column=): there is no column '{index_title}'. "
                f"{format_suggestion(index_title, list(labels)[:_MAX_LISTED_TITLES])}"
            )
        frame = frame.set_index(labels[index_title])
        frame = frame.set_axis(frame.index.astype(str))
    if options.value_columns is None and not options.is_transposed:
        return frame, {}
    titles = list(map(str, frame.columns))
    if options.value_columns is None:
        indices = find_annotation_titles(titles, "columns")
    else:
        indices = {
            index
            for index, (title, dtype) in enumerate(zip(titles, frame.dtypes, strict=True))
            if dtype.kind not in "biuf" or not options.value_columns.search(title)
        }
    if not indices:
        return frame, {}
    annotations = {titles[index]: frame.iloc[:, index] for index in sorted(indices)}
    values = frame.iloc[:, [index for index in range(len(titles)) if index not in indices]]
    identifier = next(filter(IDENTIFIER_PATTERN.fullmatch, annotations), None)
    if identifier is not None and np.array_equal(frame.index, np.arange(len(frame))):
        values = values.set_axis(annotations.pop(identifier).astype(str))
    return values, annotations
