"""Recognition of proteomics tables, in which most numeric columns are not samples."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...storage.labels import STRING_DTYPE, Labels

# The columns that flag decoys, contaminants and unreliable identifications.
_FLAG_TITLE = re.compile(
    r"Reverse|Decoy|(Potential[ .])?contaminant|Only[ .]identified[ .]by[ .]site", re.IGNORECASE
)
_FLAG_VALUES = "+", "TRUE", "True"
# The identifiers of such rows in MaxQuant, FragPipe and the common contaminant databases.
_FLAGGED_PREFIXES = "REV__", "CON__", "rev_", "contam_", "Cont_", "cRAP"
# The columns that are kept as annotations. The others, often hundreds, hold statistics of each
# sample and long lists of spectrum identifiers.
ANNOTATION_TITLE_PATTERN = re.compile(
    r"(PG\.|First\.|Majority |Leading (razor )?)?"
    r"(Genes?([ .](names?|Symbol))?|Proteins?[ .]?(Groups?|IDs?|Names?|Accessions|Descriptions?)?)|"
    r"Accession|Description|Entry Name|(Stripped\.|Modified\.)?Sequence|Precursor\.Id|"
    + _FLAG_TITLE.pattern,
    re.IGNORECASE,
)
# The text that the software adds to the name of a sample in the title of its column.
_TITLE_AFFIXES = re.compile(
    r"^((LFQ[ .]intensity|iBAQ|Intensity)[ ._]|\[\d+\] )|"
    r"( (MaxLFQ|Razor|Unique|Total))? Intensity$|"
    r"(\.(raw|mzML|wiff|dia|htrms|d(?=\.[PE]G\.)))*(\.[PE]G\.\w+( \(Settings\))?)?$"
)
# A Bruker run is a directory NAME.d. Without a parent directory, ".d" may be part of a name.
_BRUKER_PATH = re.compile(r"(.*/.+)\.d")
# Pairs of titles that identify a report with one row for each precursor in each run.
_LONG_FORMAT_TITLES = (
    {"Run", "Precursor.Quantity"},
    {"Raw file", "Intensity"},
    {"R.FileName", "PG.Quantity"},
    {"BioReplicate", "Intensity"},
)


@dataclass(frozen=True)
class ProteomicsFormat:
    """The wide table of one program, with a row for each protein or peptide.

    Attributes
    ----------
    software
        The name of the program.
    signature
        A regular expression that matches a whole title that only this program writes.
    quantity_patterns
        For each quantity, a regular expression that selects its column of every sample.
    index_title
        The title of the identifiers, if some versions write another column first.
    """

    software: str
    signature: str
    quantity_patterns: tuple[str, ...]
    index_title: str | None = None

    def find_value_pattern(self, path: Path, titles: list[str]) -> re.Pattern[str] | None:
        """Return the pattern of the only quantity in `titles`, or None if there is none.

        Raise `InputError` if there are several.
        """
        matches = {
            pattern: matching_titles
            for pattern in map(re.compile, self.quantity_patterns)
            if (matching_titles := list(filter(pattern.search, titles)))
        }
        if len(matches) <= 1:
            return next(iter(matches), None)
        choices = "".join(
            f"\n  --value-columns '{pattern.pattern}'  for {len(matching_titles):,} column(s), "
            f"such as '{matching_titles[0]}'"
            for pattern, matching_titles in matches.items()
        )
        raise InputError(
            f"{path} is a {self.software} table with several quantities for each sample. Select "
            f"one (value_columns=):{choices}"
        )


_FORMATS = (
    ProteomicsFormat(
        "MaxQuant",
        r"(Majority[ .]p|P)rotein[ .]IDs|Leading[ .](razor[ .]protein|proteins)",
        (
            "^LFQ.intensity.",
            "^iBAQ.(?!peptides)",
            "^Intensity.(?!.*__[123]$)",  # Skips the per-multiplicity columns of site tables.
            "^Reporter.intensity.corrected.",
            r"^Reporter.intensity.\d",
            "^Ratio.H.L.normalized.",
        ),
    ),
    ProteomicsFormat(
        "DIA-NN",
        r"Protein\.Group|N\.Proteotypic\.Sequences",
        # The columns of values are titled with the paths of the runs, so exclude all others.
        (r"^(?!(Protein|First|N|Stripped|Modified|Precursor)\.[A-Z][a-z]|(Genes|Proteotypic)$).",),
    ),
    ProteomicsFormat(
        "FragPipe",
        "Protein Probability|Combined Total Peptides",
        (" MaxLFQ Intensity$", " Total Intensity$", "(?<!MaxLFQ)(?<!Unique)(?<!Total) Intensity$"),
        index_title="Protein",
    ),
    ProteomicsFormat(
        "Spectronaut",
        r"PG\.(ProteinGroups|ProteinAccessions|Genes)",
        (r"\.PG\.Quantity$", r"\.PG\.MS1Quantity$", r"\.PG\.MS2Quantity$", r"\.EG\.TotalQuantity"),
    ),
    ProteomicsFormat(
        "Proteome Discoverer",
        "(#|Number of) (PSMs|Unique Peptides)",
        ("^Abundance:? F", "^Abundances .?Normalized", "^Abundances .?Scaled"),
    ),
)


def find_proteomics_format(path: Path, titles: list[str]) -> ProteomicsFormat | None:
    """Return the format whose signature is among `titles`. Raise `InputError` for a long report."""
    for long_titles in _LONG_FORMAT_TITLES:
        if long_titles.issubset(titles):
            raise InputError(
                f"{path} has the columns {' and '.join(sorted(long_titles))}, so it has a row for "
                "each precursor in each run. Pass the table with a column for each run, such as "
                "report.pg_matrix.tsv or proteinGroups.txt."
            )
    return next(
        (entry for entry in _FORMATS if any(map(re.compile(entry.signature).fullmatch, titles))),
        None,
    )


def describe_flagged_rows(path: Path, rows: Labels) -> list[str]:
    """Return a warning if a flag column or an identifier marks any decoy or contaminant."""
    masks = {
        f"flagged in '{title}'": np.isin(column[:], _FLAG_VALUES)
        for title, column in rows.annotations.items()
        if _FLAG_TITLE.fullmatch(title)
    }
    names = np.empty(0, STRING_DTYPE) if rows.identifiers is None else rows.identifiers[:]
    counts = {cause: int(mask.sum()) for cause, mask in masks.items()}
    initials = names.astype("U1").view(np.uint32)
    is_candidate = np.isin(initials, [ord(prefix[0]) for prefix in _FLAGGED_PREFIXES])
    unflagged_indices = [
        index
        for index in np.flatnonzero(is_candidate).tolist()
        if names[index].startswith(_FLAGGED_PREFIXES)
        and not any(mask[index] for mask in masks.values())
    ]
    if unflagged_indices:
        counts[f"named like '{names[unflagged_indices[0]]}'"] = len(unflagged_indices)
    causes = [f"{count:,} {cause}" for cause, count in counts.items() if count]
    if not causes:
        return []
    note = (
        f"{path} has rows of decoys or contaminants: {', '.join(causes)}. They are read as "
        "features. To fit without them, delete the rows, or list their identifiers in a file for "
        "--exclude (step select_features)."
    )
    return [note]


def extract_sample_name(title: str) -> str:
    """Return `title` without the name of the quantity, and without the suffix of a raw file."""
    name = _TITLE_AFFIXES.sub("", title.replace("\\", "/"))
    bruker_match = _BRUKER_PATH.fullmatch(name)
    return bruker_match[1] if bruker_match else name
