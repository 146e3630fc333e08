"""Matching of keep, remove, extract and exclude lists to samples or features.

Lists for genotype files follow PLINK 2. Each line is parsed independently of whether other lines
match.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, chain, islice
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..matrix import SAMPLES
from ..notices import issue_warning
from ..readers.genotypes.sample_lists import SampleIndex
from ..readers.genotypes.variants import IID
from ..readers.labeled_matrix import LabeledMatrix
from ..readers.name_lists import compile_separators, read_list_lines, split_fields
from ..readers.tenx import GENE_IDS
from ..storage.labels import Column, Labels, as_text, find_sorted

_LINES_PER_BATCH = 1 << 12
_INSPECTED_LINE_COUNT = 1000  # Lines to diagnose when a list matches nothing.


@dataclass(frozen=True)
class _IdList:
    entries: Path | tuple[str, ...]

    def __str__(self) -> str:
        return str(self.entries) if isinstance(self.entries, Path) else "the list"

    def __iter__(self) -> Iterator[tuple[int, str]]:
        if isinstance(self.entries, Path):
            return read_list_lines(self.entries)
        return enumerate(self.entries, 1)


@dataclass
class _Matches:
    mask: np.ndarray
    line_count: int = 0
    unmatched_count: int = 0
    first_unmatched_line: str = ""

    def record_line(self, line: str, is_matched: bool) -> None:
        if not is_matched and line.startswith("#"):  # A comment or a header.
            return
        self.line_count += 1
        if not is_matched:
            self.unmatched_count += 1
            self.first_unmatched_line = self.first_unmatched_line or " ".join(line[:80].split())


def match_list(
    entries: Path | tuple[str, ...], data: LabeledMatrix, axis: str, *, must_match: bool
) -> np.ndarray:
    """Return a mask of the samples or features (`axis`) of `data` that `entries` lists.

    A list without a match raises `InputError` if `must_match` is set or if its format is wrong,
    and otherwise causes a warning.
    """
    lines = _IdList(entries)
    labels = data.samples if axis == SAMPLES else data.features
    is_genotypes = data.source.encoding is not None
    if is_genotypes and IID in labels.annotations:
        sample_index = SampleIndex(labels)
        matches = _Matches(np.zeros(labels.size, bool))
        for line, indices in sample_index.match_lines(str(lines), lines):
            matches.mask[indices] = True
            matches.record_line(line, bool(indices))
        is_near_miss = sample_index.is_near_miss
        expected_format = "FID and IID, or an IID alone, on each line"
    else:
        name_index = _NameIndex(labels)
        is_variant_file = is_genotypes and axis != SAMPLES and isinstance(entries, Path)
        matches = name_index.match_lines(lines, match_all_fields=is_variant_file)
        is_near_miss = name_index.is_near_miss
        expected_format = "one identifier on each line"

    target = f"{axis} in {data.name}"
    if matches.mask.any():
        if matches.unmatched_count:
            issue_warning(
                f"{matches.unmatched_count} of the {matches.line_count} lines of {lines} match "
                f"none of the {target}, such as '{matches.first_unmatched_line}'"
            )
        return matches.mask
    if matches.line_count == 0:
        if must_match:
            raise InputError(f"{lines} matches none of the {target}. It is empty.")
        return matches.mask
    first_name = labels.coordinate[:1][0]
    message = (
        f"{lines} matches none of the {target}. Its first line is "
        f"'{matches.first_unmatched_line}', and the input's first name is '{first_name}'."
    )
    # Detect different variant ID schemes, such as rs123 and 1:123:A:G, which can never match.
    has_other_scheme = (
        is_genotypes
        and axis != SAMPLES
        and (":" in str(first_name)) != (":" in matches.first_unmatched_line)
    )
    inspected_lines = (line for _, line in islice(lines, _INSPECTED_LINE_COUNT))
    if must_match or has_other_scheme or any(map(is_near_miss, inspected_lines)):
        raise InputError(f"{message} Write {expected_format}, spelled as in the input.")
    issue_warning(message)
    return matches.mask


class _NameIndex:
    """An index of names by hash, which avoids holding millions of strings in memory."""

    def __init__(self, labels: Labels) -> None:
        self._labels = Labels(labels.size)
        self._columns: list[Column] = [labels.coordinate]
        if GENE_IDS in labels.annotations:
            self._columns.append(labels.annotations[GENE_IDS])
        self._lowercase_hashes: np.ndarray | None = None

    def match_lines(self, lines: _IdList, match_all_fields: bool) -> _Matches:
        """Match each line by its first field, or by any field if `match_all_fields` is set."""
        separators = self._select_separators(lines, match_all_fields)
        hashes = [self._labels.compute_hashes(column) for column in self._columns]
        sorted_hashes = np.concatenate(hashes)
        sorted_hashes.sort()
        is_listed = np.zeros(len(sorted_hashes), bool)
        is_selected = np.zeros(self._labels.size, bool)
        matches = _Matches(is_selected)
        for batch in batched((line for _, line in lines), _LINES_PER_BATCH, strict=False):
            rows = [split_fields(line, separators) if separators else [line] for line in batch]
            if not match_all_fields:
                rows = [fields[:1] for fields in rows]
            indices = find_sorted(sorted_hashes, np.fromiter(map(hash, chain(*rows)), np.int64))
            is_listed[indices[indices >= 0]] = True
            is_found = iter((indices >= 0).tolist())
            for line, fields in zip(batch, rows, strict=True):
                if fields:
                    matches.record_line(line, sum(islice(is_found, len(fields))) > 0)
        listed_hashes = sorted_hashes[is_listed]
        for column_hashes in hashes:
            is_selected |= find_sorted(listed_hashes, column_hashes) >= 0
        if len(hashes) > 1:
            self._check_unambiguous(lines, listed_hashes, *hashes)
        return matches

    def _check_unambiguous(
        self,
        lines: _IdList,
        listed_hashes: np.ndarray,
        name_hashes: np.ndarray,
        id_hashes: np.ndarray,
    ) -> None:
        differs = name_hashes != id_hashes
        listed_ids = np.intersect1d(id_hashes[differs], listed_hashes)
        conflicts = np.flatnonzero(differs & np.isin(name_hashes, listed_ids))
        if len(conflicts):
            name = self._columns[0][conflicts[0] : conflicts[0] + 1][0]
            raise InputError(
                f"{lines}: '{name}' is the name of one feature and the {GENE_IDS} value of "
                "another. List each of the two by its other identifier."
            )

    def _select_separators(self, lines: _IdList, match_all_fields: bool) -> re.Pattern[str] | None:
        if not isinstance(lines.entries, Path):
            return None
        if match_all_fields and ".csv" not in lines.entries.name.lower():
            return re.compile(r"\s+")  # As in PLINK, rs1;rs2 is one identifier.
        return compile_separators(self._iter_name_chunks())

    def _iter_name_chunks(self) -> Iterator[np.ndarray]:
        return map(as_text, chain.from_iterable(map(self._labels.iter_batches, self._columns)))

    def is_near_miss(self, line: str) -> bool:
        """Return whether any field of `line` matches a name, ignoring case and delimiter."""
        if self._lowercase_hashes is None:
            names = chain.from_iterable(chunk.tolist() for chunk in self._iter_name_chunks())
            self._lowercase_hashes = np.fromiter((hash(name.lower()) for name in names), np.int64)
            self._lowercase_hashes.sort()
        fields = [line.lower(), *split_fields(line.lower().replace("'", ""))]
        return bool(
            find_sorted(self._lowercase_hashes, np.array(list(map(hash, fields)))).max() >= 0
        )
