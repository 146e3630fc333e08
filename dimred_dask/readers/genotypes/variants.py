"""The labels of variants and of genotyped samples, in a format-independent representation."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...errors import InputError
from ...storage.labels import STRING_DTYPE, CategoryColumn, Column, Labels, as_text

# The names of variant annotations.
CHROMOSOME = "chromosome"
POSITION = "position"
REF = "ref"
ALT = "alt"
# The number of autosomes, if a file declares it. It is an annotation of every variant, so that it
# is preserved in converted stores, streams and models.
AUTOSOME_COUNT = "autosome_count"
# The names of sample annotations, as in PLINK.
FID = "FID"
IID = "IID"
SID = "SID"
SEX = "SEX"
UNKNOWN_ALLELE = "."
MISSING_ALLELES = UNKNOWN_ALLELE, "0", ""
CHROMOSOME_SET_PREFIX = "##chrSet="  # Starts a header line in a .pvar or a VCF.
_DECLARED_COUNT = re.compile(r"(?:autosomePairCt|haploidAutosomeCt)=([1-9]\d{0,3})\b")


@dataclass(frozen=True)
class VariantBatch:
    """The labels of consecutive variants. A genotype is the count of the `alt` allele."""

    identifiers: Column
    chromosome: Column
    position: np.ndarray
    ref: Column
    alt: Column

    def format_loci(self) -> np.ndarray:
        """Return chromosome:position:ref:alt for each variant."""
        return self.create_locus_column()[:]

    def create_locus_column(self) -> Column:
        """Return the strings of `format_loci` as a column that is not decoded yet."""
        from .identifiers import encode_loci  # Most jobs do not need its kernels.

        chromosome, ref, alt = map(_as_categorical, (self.chromosome, self.ref, self.alt))
        return encode_loci(chromosome, self.position, ref, alt)


def read_variant_batches(variants: Labels) -> Iterator[VariantBatch]:
    """Yield the kept variants, a bounded number at a time."""
    columns = [variants.coordinate]
    columns += [variants.annotations[name] for name in (CHROMOSOME, POSITION, REF, ALT)]
    for arrays in zip(*map(variants.iter_batches, columns), strict=True):
        yield VariantBatch(*arrays)


def factorize_text(strings: Sequence[str]) -> CategoryColumn:
    """Return `strings` as a categorical column."""
    codes_by_value = {value: code for code, value in enumerate(dict.fromkeys(strings))}
    code_dtype = np.min_scalar_type(-len(codes_by_value) - 1)
    codes = np.fromiter(map(codes_by_value.__getitem__, strings), code_dtype, len(strings))
    return CategoryColumn(codes, np.array(list(codes_by_value), STRING_DTYPE))


def _as_categorical(column: Column) -> CategoryColumn:
    return column if isinstance(column, CategoryColumn) else factorize_text(column[:].tolist())


class CategoryBuilder:
    """Concatenates text columns into one `CategoryColumn`."""

    def __init__(self) -> None:
        self._codes_by_value: dict[str, int] = {}
        self._code_batches = [np.empty(0, np.int8)]

    def append(self, column: Column) -> None:
        """Append the entries of `column`."""
        column = _as_categorical(column)
        batch_codes = column.codes[:]
        values = as_text(column.categories).tolist()
        if batch_codes.min(initial=0) < 0:  # A code of -1 indexes the last value.
            values.append("")
        codes_by_value = self._codes_by_value
        codes = [codes_by_value.setdefault(value, len(codes_by_value)) for value in values]
        code_dtype = np.min_scalar_type(-len(codes_by_value) - 1)
        self._code_batches.append(np.array(codes, code_dtype)[batch_codes])

    def build(self) -> CategoryColumn:
        """Return the appended entries."""
        categories = np.array(list(self._codes_by_value), STRING_DTYPE)
        return CategoryColumn(np.concatenate(self._code_batches), categories)


def read_categorical(labels: Labels, name: str) -> CategoryColumn:
    """Return the kept entries of the annotation `name` as codes and distinct categories."""
    column = labels.annotations[name]
    if isinstance(column, CategoryColumn):
        return CategoryColumn(
            labels.read_column(column.codes), column.categories.astype(STRING_DTYPE)
        )
    builder = CategoryBuilder()
    for batch in labels.iter_batches(column):
        builder.append(batch)
    return builder.build()


def parse_autosome_count(source_name: object, chromosome_set: str) -> int:
    """Return the number of autosomes in the value of a ##chrSet header line."""
    match = _DECLARED_COUNT.search(chromosome_set)
    if match is None:
        raise InputError(
            f"{source_name}: expected autosomePairCt=N or haploidAutosomeCt=N in the header line "
            f"##chrSet, and found '{chromosome_set.strip()[:80]}'."
        )
    return int(match[1])


def with_autosome_count(variants: Labels, autosome_count: int) -> Labels:
    """Return `variants` with `autosome_count` as an annotation."""
    column = np.broadcast_to(np.int32(autosome_count), variants.size)
    return replace(variants, annotations={**variants.annotations, AUTOSOME_COUNT: column})


def get_autosome_count(variants: Labels) -> int | None:
    """Return the declared number of autosomes, or None."""
    if AUTOSOME_COUNT not in variants.annotations or variants.size == 0:
        return None
    return int(variants.annotations[AUTOSOME_COUNT][:1][0])


def create_sample_labels(columns: dict[str, np.ndarray]) -> Labels:
    """Return labels named by IID. Duplicates become FID_IID, or FID_IID_SID if necessary."""
    columns = {name: as_text(values) for name, values in columns.items()}
    names = columns[IID].copy()
    if FID in columns:
        names = np.where(_is_repeated(names), columns[FID] + "_" + names, names)
    if SID in columns:
        names = np.where(_is_repeated(names), names + "_" + columns[SID], names)
    return Labels(len(names), names, columns)


def _is_repeated(names: np.ndarray) -> np.ndarray:
    if len(set(names.tolist())) == len(names):  # This is several times faster than sorting.
        return np.zeros(len(names), bool)
    _, inverse, counts = np.unique(names, return_inverse=True, return_counts=True)
    return counts[inverse] > 1


def has_loci(labels: Labels) -> bool:
    """Return whether `labels` have a chromosome and a position."""
    return {CHROMOSOME, POSITION} <= set(labels.annotations)
