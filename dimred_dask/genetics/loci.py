"""Variant loci and genomic regions, with normalized chromosome names."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..readers.genotypes.chromosome_names import (
    HUMAN_AUTOSOME_COUNT,
    is_non_autosome,
    normalize_name,
)
from ..readers.genotypes.variants import CHROMOSOME, POSITION, get_autosome_count, read_categorical
from ..storage.labels import STRING_DTYPE, Labels

CODED_CHROMOSOMES = "X", "Y", "XY", "MT"  # In the order in which PLINK numbers them.
_MAX_NUMBER_DIGITS = 2  # PLINK allows 95 autosomes. Longer numbers name scaffolds.
_REGION = re.compile(r"(.+?)(?::([\d,]+)-([\d,]+))?")


_MIN_ENRICHMENT = 3  # The minimum ratio of a region's mean squared loading to the genome-wide mean.
_MIN_LOADING_FRACTION = 0.3
_MIN_REGION_VARIANTS = 5
_WINDOW_COUNT = 128  # Sums over this many windows rule out most components without a search.


def assign_codes(autosome_count: int) -> dict[str, str]:
    """Map PLINK's numeric codes, starting at `autosome_count + 1`, to X, Y, XY and MT."""
    return {str(number): name for number, name in enumerate(CODED_CHROMOSOMES, autosome_count + 1)}


@dataclass(frozen=True)
class Loci:
    """The chromosome and base-pair position of each variant."""

    names: np.ndarray  # The distinct chromosome names.
    chromosome: np.ndarray  # For each variant, an index into `names`.
    position: np.ndarray
    autosome_count: int | None = None  # None unless the file or the user declares it.

    @classmethod
    def from_labels(cls, variants: Labels) -> Loci:
        """Read the loci from the annotations of `variants`."""
        column = read_categorical(variants, CHROMOSOME)
        normalized_names = np.array(
            [normalize_name(name) for name in column.categories.tolist()], STRING_DTYPE
        )
        names, name_indices = np.unique(normalized_names, return_inverse=True)
        position = variants.read_column(variants.annotations[POSITION]).astype(np.int64, copy=False)
        chromosome = name_indices.astype(np.int32)[column.codes[:]]
        return cls(names, chromosome, position, get_autosome_count(variants))

    def __getitem__(self, variants: np.ndarray) -> Loci:
        return replace(self, chromosome=self.chromosome[variants], position=self.position[variants])

    def list_names(self) -> set[str]:
        """Return the names of the chromosomes that have variants."""
        has_variants = np.zeros(len(self.names), bool)
        has_variants[self.chromosome] = True
        return set(self.names[has_variants].tolist())

    def list_numbers(self) -> list[int]:
        """Return the ascending numbers of the chromosomes that have variants, without 0."""
        names = self.list_names() - {"0"}
        return sorted(int(n) for n in names if n.isdecimal() and len(n) <= _MAX_NUMBER_DIGITS)

    def rename(self, new_names: dict[str, str]) -> Loci:
        """Return the loci with the chromosome names replaced according to `new_names`."""
        names = [new_names.get(name, name) for name in self.names.tolist()]
        return replace(self, names=np.array(names, STRING_DTYPE))

    def get_names_by_code(self) -> dict[str, str]:
        """Map the PLINK codes of X, Y, XY and MT to their names, for those that have variants."""
        count = self.autosome_count or max([HUMAN_AUTOSOME_COUNT, *self.list_numbers()])
        names = self.list_names()
        return {code: name for code, name in assign_codes(count).items() if name in names}

    def harmonize_names(self, other: Loci) -> Loci:
        """Replace PLINK's numbers for X, Y, XY and MT where `other` has those names instead."""
        other = replace(other, autosome_count=other.autosome_count or self.autosome_count)
        names = self.list_names()
        if {"X", "Z"} & names:
            return self
        return self.rename(
            {n: name for n, name in other.get_names_by_code().items() if name not in names}
        )

    def find_autosomal(self) -> np.ndarray:
        """Return a mask of the autosomal variants.

        As in PLINK's PCA, it includes XY and unplaced variants.
        """
        names = self.names.tolist()
        all_names = set(names)
        return np.array([not is_non_autosome(name, all_names) for name in names])[self.chromosome]

    def find_in_regions(self, regions: list[Region], names_by_code: dict[str, str]) -> np.ndarray:
        """Return a mask of the variants in `regions`."""
        is_inside = np.zeros(len(self.position), bool)
        names = self.rename(names_by_code).names
        order = np.lexsort((self.position, self.chromosome))
        chromosome = self.chromosome[order]
        position = self.position[order]
        for region in regions:
            for chromosome_index in np.flatnonzero(
                names == names_by_code.get(region.chromosome, region.chromosome)
            ):
                first, last = np.searchsorted(chromosome, [chromosome_index, chromosome_index + 1])
                low, high = np.searchsorted(position[first:last], [region.start, region.end + 1])
                is_inside[order[first + low : first + high]] = True
        return is_inside


@dataclass(frozen=True)
class Region:
    """A range of 1-based positions on one chromosome, with both ends included."""

    chromosome: str
    start: int = -(2**62)
    end: int = 2**62

    @classmethod
    def parse(cls, text: str) -> Region:
        """Parse ``CHROMOSOME`` or ``CHROMOSOME:START-END``."""
        match = _REGION.fullmatch(text)
        chromosome, *ends = match.groups() if match else ("",)
        bounds = [int(end.replace(",", "") or 0) for end in ends if end]
        if not match or ":" in chromosome or bounds != sorted(bounds):
            raise InputError(
                f"'{text}' is not a region. Expected CHROMOSOME or CHROMOSOME:START-END with "
                "START ≤ END, such as 6 or 6:25000000-35000000."
            )
        return cls(normalize_name(chromosome), *bounds)


def find_dominant_regions(components: np.ndarray, loci: Loci) -> list[dict[str, Any]]:
    """Return the regions that dominate the loadings of a component, as in long-range LD.

    Each entry has the keys of the report's ``regions``.
    """
    order = np.lexsort((loci.position, loci.chromosome))
    order = order[loci.position[order] > 0]
    loci = loci[order]
    regions = []
    is_chromosome_start = np.diff(loci.chromosome, prepend=-1) != 0
    starts = np.flatnonzero(is_chromosome_start)
    # A region whose squared loadings sum to s has at most s · n / `_MIN_ENRICHMENT` of the n
    # variants, so it overlaps at most `s * windows_per_sum + 2` windows. The sum in one of these
    # windows is therefore at least `min_window_sum`.
    window_length = components.shape[1] // _WINDOW_COUNT + 1
    window_starts = np.arange(0, len(order), window_length)
    windows_per_sum = components.shape[1] / (_MIN_ENRICHMENT * window_length)
    min_window_sum = 1 / (windows_per_sum + 2 / _MIN_LOADING_FRACTION)
    is_sorted = np.array_equal(order, np.arange(components.shape[1]))
    for component_number, component in enumerate(components if len(order) else (), 1):
        squares = np.square(component if is_sorted else component[order])
        # If no whole chromosome reaches `_MIN_LOADING_FRACTION`, no region within one can.
        if np.add.reduceat(squares, starts).max() < _MIN_LOADING_FRACTION:
            continue
        if np.add.reduceat(squares, window_starts).max() < min_window_sum:
            continue
        # Find the maximum-sum run of `excess`. A penalty of 2, more than all squared loadings
        # together, keeps a run within one chromosome.
        excess = squares - _MIN_ENRICHMENT / len(component)
        prefix_sums = np.cumsum(excess - 2 * is_chromosome_start) - excess
        last = int(np.argmax(prefix_sums + excess - np.minimum.accumulate(prefix_sums)))
        first = int(np.argmin(prefix_sums[: last + 1]))
        cumulative_fractions = np.cumsum(squares[first : last + 1])
        if (
            cumulative_fractions[-1] >= _MIN_LOADING_FRACTION
            and len(cumulative_fractions) >= _MIN_REGION_VARIANTS
        ):
            regions.append(
                {
                    "component": component_number,
                    "chromosome": str(loci.names[loci.chromosome[first]]),
                    "start": int(loci.position[first]),
                    "end": int(loci.position[last]),
                    "variants": len(cumulative_fractions),
                    "share": round(float(cumulative_fractions[-1]), 4),
                }
            )
    return regions
