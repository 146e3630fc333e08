"""Inference of the chromosome numbers that encode X, Y, XY and MT.

PLINK 1 gives these chromosomes the numbers that follow the autosomes.
"""

import logging
from dataclasses import dataclass, field

import numpy as np

from ..errors import InputError
from ..matrix import ExecutionContext, TransformedMatrix
from ..readers.genotypes.chromosome_names import HUMAN_AUTOSOME_COUNT
from .heterozygosity import Heterozygosity, measure_heterozygosity
from .loci import CODED_CHROMOSOMES, Loci, assign_codes

_HUMAN_X, _HUMAN_Y, _HUMAN_XY, _HUMAN_MT = range(HUMAN_AUTOSOME_COUNT + 1, HUMAN_AUTOSOME_COUNT + 5)
# The number of X under PLINK's --sheep, --cow, --horse and --dog.
_LIVESTOCK_X_NUMBERS = 27, 30, 32, 39
_CONTROL_COUNT = 3  # The number of autosomes that the candidates are compared with.
# Extents are in base pairs. A mammalian X chromosome spans over 100 million, and its number follows
# that of the shortest autosome.
_MIN_X_EXTENT = 75_000_000
# A shorter extent is a targeted region, and does not indicate the chromosome's length.
_MIN_AUTOSOME_EXTENT = 10_000_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChromosomeNumbering:
    """The mapping from numeric chromosome codes to the names X, Y, XY and MT."""

    names_by_code: dict[str, str] = field(default_factory=dict)
    # The evidence for the numbering. None if the file, the user or a human layout determines it.
    inference: str | None = None


def infer_chromosome_numbering(
    context: ExecutionContext, matrix: TransformedMatrix, loci: Loci
) -> ChromosomeNumbering:
    """Infer the chromosome numbering from `loci`, which must cover all input variants.

    Raises `InputError` if the numbering is ambiguous.
    """
    if loci.autosome_count is not None:
        return ChromosomeNumbering(assign_codes(loci.autosome_count))
    if not loci.list_numbers() or {"X", "Z"} & loci.list_names():
        return ChromosomeNumbering()
    layout = _Layout.from_loci(loci)
    candidates = layout.list_candidates()
    if not np.isin(layout.variant_numbers[matrix.feature_indices], candidates).any():
        return ChromosomeNumbering()
    has_long_candidate = any(map(layout.is_as_long_as_x, candidates))
    if candidates[-1] == HUMAN_AUTOSOME_COUNT and not (
        matrix.source.is_directly_readable or has_long_candidate
    ):
        return ChromosomeNumbering()  # Human autosomes: there is no need to decode calls.
    controls = [number for number in layout.extents if number < candidates[0]][-_CONTROL_COUNT:]
    heterozygosities = measure_heterozygosity(
        context, matrix, layout.variant_numbers, candidates, controls
    )
    numbering = _Evidence(layout, heterozygosities, candidates, controls).infer_numbering()
    if numbering is None:
        raise InputError(
            f"{matrix.source.name}: cannot infer whether the chromosomes numbered "
            f"{', '.join(map(str, candidates))} are autosomes, or include PLINK's codes for X, Y "
            "and MT. Set the number of autosomes of the species with --autosomes N (in a recipe, "
            "{'autosomes': {'count': N}}): 22 for humans, 26 for sheep, 29 for cattle."
        )
    if not numbering.names_by_code and candidates[-1] > HUMAN_AUTOSOME_COUNT:
        log.info("  No chromosome up to %d looks like X, Y or MT: see --autosomes", candidates[-1])
    return numbering


@dataclass(frozen=True)
class _Layout:
    """The variant count and the extent in base pairs of each numbered chromosome."""

    variant_numbers: np.ndarray  # The chromosome of each variant, or 0 if that has no number.
    variant_counts: dict[int, int]  # Keyed by chromosome number, in ascending order.
    extents: dict[int, int]  # Each chromosome's last position minus its first.

    @classmethod
    def from_loci(cls, loci: Loci) -> _Layout:
        min_positions = np.full(len(loci.names), np.iinfo(np.int64).max)
        max_positions = np.zeros(len(loci.names), np.int64)
        np.minimum.at(min_positions, loci.chromosome, loci.position)
        np.maximum.at(max_positions, loci.chromosome, loci.position)
        counts = np.bincount(loci.chromosome, minlength=len(loci.names))
        name_indices = {name: index for index, name in enumerate(loci.names.tolist())}
        indices = {number: name_indices[str(number)] for number in loci.list_numbers()}
        numbers = np.zeros(len(loci.names), np.int32)
        numbers[list(indices.values())] = list(indices)
        return cls(
            numbers[loci.chromosome],
            {number: int(counts[index]) for number, index in indices.items()},
            {
                number: int(max_positions[index] - min_positions[index])
                for number, index in indices.items()
            },
        )

    def list_candidates(self) -> list[int]:
        """Return the chromosome numbers that may encode X, Y, XY or MT.

        The lowest number in the input is treated as an autosome if it is at most 22.
        """
        max_autosome = max(self.extents) - len(CODED_CHROMOSOMES)
        if min(self.extents) <= HUMAN_AUTOSOME_COUNT:
            max_autosome = max(max_autosome, min(self.extents))
        return [number for number in self.extents if number > max_autosome]

    def is_as_long_as_x(self, number: int) -> bool:
        previous_extent = self.extents.get(number - 1, 0)
        return previous_extent >= _MIN_AUTOSOME_EXTENT and self.extents.get(number, 0) >= max(
            _MIN_X_EXTENT, 2 * previous_extent
        )

    def is_shorter_than_x(self, number: int) -> bool:
        return _MIN_AUTOSOME_EXTENT <= self.extents.get(number, 0) < _MIN_X_EXTENT

    def is_human(self) -> bool:
        """Return whether chromosomes 23 to 26 resemble human X, Y, XY and MT, not autosomes."""
        counts = self.variant_counts
        if HUMAN_AUTOSOME_COUNT not in counts or self.is_shorter_than_x(_HUMAN_X):
            return False
        has_gap = any(number not in counts for number in range(_HUMAN_X, max(counts)))
        if has_gap or self.is_as_long_as_x(_HUMAN_X):
            return True
        small_counts = [counts[number] for number in (_HUMAN_Y, _HUMAN_MT) if number in counts]
        threshold = counts[HUMAN_AUTOSOME_COUNT] / 2
        return bool(small_counts) and max(small_counts) <= threshold < counts[_HUMAN_X]


@dataclass(frozen=True)
class _Evidence:
    """The chromosome layout and heterozygosity from which the numbering is inferred."""

    layout: _Layout
    heterozygosities: dict[int, Heterozygosity]
    candidates: list[int]
    controls: list[int]

    def infer_numbering(self) -> ChromosomeNumbering | None:
        """Return None if the evidence is ambiguous."""
        first_code = next(filter(self._is_hemizygous, self.candidates), None)
        long_number = next(filter(self._is_long_and_maybe_hemizygous, self.candidates), None)
        highest = self.candidates[-1]
        may_be_human = _HUMAN_X <= highest <= _HUMAN_MT and all(
            number is None or number >= _HUMAN_X for number in (first_code, long_number)
        )
        if may_be_human and (first_code == _HUMAN_X or self.layout.is_human()):
            return ChromosomeNumbering(assign_codes(HUMAN_AUTOSOME_COUNT))
        if long_number is not None and (first_code is None or long_number < first_code):
            return None  # An X chromosome looks diploid if no sample is male.
        if may_be_human and not self._contradicts_human():
            # A haploid chromosome 24 or 26 is Y or MT. The preceding chromosome can then be an
            # autosome, or an X that is diploid because all samples are female.
            is_ambiguous = first_code is None or not self.layout.is_shorter_than_x(_HUMAN_X)
            if is_ambiguous and self.candidates != [_HUMAN_XY]:
                return None
        if first_code is not None:
            return self._assign_numbering(first_code)
        is_unambiguous = (
            highest not in _LIVESTOCK_X_NUMBERS
            or self.heterozygosities[highest].is_diploid_in_both_sexes
            or self.layout.is_shorter_than_x(highest)
        )
        return ChromosomeNumbering() if is_unambiguous else None

    def _is_hemizygous(self, number: int) -> bool:
        heterozygosity = self.heterozygosities[number]
        if heterozygosity.is_haploid or heterozygosity.is_haploid_in_one_sex:
            return True
        # Many samples are homozygous throughout a short region, such as one gene of a panel.
        extents = self.layout.extents
        is_region = any(2 * extents[number] < extents[control] for control in self.controls[-1:])
        controls = [self.heterozygosities[control] for control in self.controls]
        return not is_region and heterozygosity.has_hemizygous_samples(controls)

    def _is_long_and_maybe_hemizygous(self, number: int) -> bool:
        is_autosome = self.heterozygosities[number].is_diploid_in_both_sexes
        return self.layout.is_as_long_as_x(number) and not is_autosome

    def _contradicts_human(self) -> bool:
        if (
            _HUMAN_X in self.heterozygosities
            and self.heterozygosities[_HUMAN_X].is_diploid_in_both_sexes
        ):
            return True
        return any(self._is_diploid(number) for number in (_HUMAN_Y, _HUMAN_MT))

    def _is_diploid(self, number: int) -> bool:
        return number in self.heterozygosities and self.heterozygosities[number].is_diploid

    def _assign_numbering(self, first_code: int) -> ChromosomeNumbering | None:
        if self.heterozygosities[first_code].is_haploid and not self._is_diploid(first_code - 1):
            # This chromosome may be Y or MT, if X is diploid because no sample is male.
            return None
        names_by_code = assign_codes(first_code - 1)
        pseudoautosomal_code = first_code + CODED_CHROMOSOMES.index("XY")
        if (
            pseudoautosomal_code in self.heterozygosities
            and self.heterozygosities[pseudoautosomal_code].is_haploid
        ):
            names_by_code[str(pseudoautosomal_code)] = "MT"
        if any(
            self._is_diploid(first_code + CODED_CHROMOSOMES.index(name)) for name in ("Y", "MT")
        ):
            # The sex chromosome is numbered among the autosomes, like chromosome 19 of
            # sticklebacks.
            names_by_code = {
                code: name
                for code, name in names_by_code.items()
                if int(code) in self.heterozygosities and self._is_hemizygous(int(code))
            }
        return ChromosomeNumbering(
            names_by_code, f"some or all samples are haploid on chromosome {first_code}"
        )
