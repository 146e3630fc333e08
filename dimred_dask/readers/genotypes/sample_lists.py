"""Matching of sample lists to genotyped samples, as in PLINK 2's --keep and --remove."""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property

import numpy as np

from ...errors import InputError
from ...storage.labels import Labels, as_text
from ..name_lists import compile_separators, split_fields
from .variants import FID, IID, SID

_MISSING_ID = "0"  # PLINK's value for an absent FID or SID.


class _HashIndex:
    """Maps each key to the indices at which it occurs, using 16 bytes per entry."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        hashes = np.fromiter(map(hash, keys), np.int64)
        self._order = np.argsort(hashes, kind="stable")
        self._sorted_hashes = hashes[self._order]

    def find_indices(self, key: Hashable) -> list[int]:
        start = self._sorted_hashes.searchsorted(hash(key))
        stop = self._sorted_hashes.searchsorted(hash(key), "right")
        return self._order[start:stop].tolist()


class SampleIndex:
    """Finds samples by FID, IID and SID.

    Unlike in PLINK, an IID alone also matches a sample whose FID is not 0, if that is unambiguous.
    """

    def __init__(self, samples: Labels) -> None:
        columns = {
            key: as_text(samples.annotations[key][:])
            for key in (FID, IID, SID)
            if key in samples.annotations
        }
        self._separators = compile_separators(columns.values())
        self._iids: list[str] = columns[IID].tolist()
        self._fids = [_MISSING_ID] * samples.size
        if FID in columns:
            self._fids = [fid or _MISSING_ID for fid in columns[FID].tolist()]
        self._has_fids = set(self._fids) != {_MISSING_ID}
        self._sids: list[str] | None = columns[SID].tolist() if SID in columns else None
        self._by_iid = _HashIndex(self._iids)
        self._by_pair = _HashIndex(zip(self._fids, self._iids, strict=True))
        self._by_name = _HashIndex(as_text(samples.coordinate[:]))

    def match_lines(
        self, list_name: str, lines: Iterable[tuple[int, str]]
    ) -> Iterator[tuple[str, list[int]]]:
        """Yield each line after the header, with the indices of the samples that it names."""
        columns: list[str] | None = None
        is_preamble = True
        for line_number, line in lines:
            location = f"{list_name}, line {line_number}"
            fields = split_fields(line, self._separators)
            if not fields:
                continue
            if is_preamble:
                columns = self._parse_header(location, line)
                is_preamble = columns is None and line.startswith("#")
                if is_preamble or columns is not None:
                    continue
            if columns is None:
                yield line, self._match_without_header(location, fields)
            else:
                yield line, self._match_columns(location, fields, columns)

    def _parse_header(self, location: str, line: str) -> list[str] | None:
        """Return the identifier columns that `line` declares, or None if it is not a header."""
        first, *others = split_fields(line) or [""]
        if first == "#FID" and others[:1] != [IID]:
            raise InputError(f"{location}: expected IID after #FID in the header.")
        titles = [first.removeprefix("#"), *others]
        for columns in [FID, IID, SID], [FID, IID], [IID, SID], [IID]:
            if titles[: len(columns)] == columns:
                return columns
        return None

    def _match_columns(self, location: str, fields: list[str], columns: list[str]) -> list[int]:
        if len(fields) < len(columns) and not fields[0].startswith("#"):
            raise InputError(
                f"{location}: expected the fields {' '.join(columns)} that the header declares, "
                f"and found '{' '.join(fields)[:80]}'."
            )
        values = dict(zip(columns, fields, strict=False))
        if FID in values:
            indices = self._match_pair(values[FID], values.get(IID, ""))
        else:
            indices = self._match_iid(location, values[IID])
        if SID in values and self._sids is not None:
            return [index for index in indices if (self._sids[index] or _MISSING_ID) == values[SID]]
        return indices

    def _match_without_header(self, location: str, fields: list[str]) -> list[int]:
        if len(fields) == 1 and " " in fields[0] and not self._by_iid.find_indices(fields[0]):
            fields = fields[0].split()  # Spaces are separators, unless the whole line is an IID.
        if len(fields) == 1:
            return self._match_iid(location, fields[0])
        return self._match_pair(fields[0], fields[1])

    def _match_pair(self, fid: str, iid: str) -> list[int]:
        # A VCF has no FIDs, and PLINK's --double-id sets each FID to the IID.
        if fid == iid and not self._has_fids:
            fid = _MISSING_ID
        return self._by_pair.find_indices((fid, iid))

    def _match_iid(self, location: str, iid: str) -> list[int]:
        indices = self._by_pair.find_indices((_MISSING_ID, iid)) or self._by_iid.find_indices(iid)
        if not indices:
            return self._by_name.find_indices(iid)
        fids = list(dict.fromkeys(self._fids[index] for index in indices))
        if len(fids) > 1:
            raise InputError(
                f"{location}: IID '{iid}' is in {len(fids):,} families, such as '{fids[0]}' and "
                f"'{fids[1]}'. Write FID and IID on each line."
            )
        return indices

    @cached_property
    def _by_lowercase_iid(self) -> _HashIndex:
        return _HashIndex(map(str.lower, self._iids))

    @cached_property
    def _by_lowercase_fid(self) -> _HashIndex:
        return _HashIndex(map(str.lower, self._fids))

    def is_near_miss(self, line: str) -> bool:
        """Return whether an unmatched `line` appears to name a sample in another format."""
        fields = split_fields(line.lower().replace("'", ""))
        if len(fields) == 1 and self._by_lowercase_fid.find_indices(fields[0]):
            return True
        for iid in fields:
            families = {self._fids[i].lower() for i in self._by_lowercase_iid.find_indices(iid)}
            if families and len(fields) == 1:
                return True
            # An IID such as 1, which many families have, identifies a sample only with its FID.
            if len(families) == 1 or not families.isdisjoint({*fields, _MISSING_ID} - {iid}):
                return True
        return False
