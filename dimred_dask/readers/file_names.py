"""Names for samples and batches, derived from the paths of their files."""

import re
from collections.abc import Sequence

from ..storage.locations import Location

_SUFFIXES = (
    "gz|zip|zarr|vcz|h5ad|h5mu|h5|hdf5|loom|mtx|npy|npz|parquet|pq|csv|tsv|txt|tab|out|gct|sf|bed|"
    "pgen|vcf|bcf|bgz|bgen|ped|traw|bam|sam|xls|xlsx|xlsm|htseq|count|counts|genes|results"
)
# File and directory names that quantification tools use for every sample.
_GENERIC_NAMES = (
    "(filtered|raw)_(feature|gene|peak)_bc_matri(x|ces)(_h5)?|matrix|outs|quant|abundance|"
    "ReadsPerGene|cells_x_genes|quants_mat|counts_(un)?filtered|af_quant|Solo"
)
_GENERIC_ENDING = re.compile(rf"((\.({_SUFFIXES}))|[._-]?({_GENERIC_NAMES}))*$", re.IGNORECASE)
# Names that are generic only as the whole name of a directory.
_GENERIC_DIRECTORY = re.compile(
    "(kallisto|salmon|rsem|alevin)([_-](out|output|quant))?|Gene(Full)?|filtered|raw", re.IGNORECASE
)


def get_short_name(path: Location) -> str:
    """Return the last component of `path` that is not a generic name, without its suffixes."""
    names = (
        _GENERIC_ENDING.sub("", part).rstrip("._-")
        for part in reversed(path.parts)
        if not _GENERIC_DIRECTORY.fullmatch(part)
    )
    return next(filter(None, names), path.name)


def make_distinct_names(paths: Sequence[Location]) -> list[str]:
    """Return the short names of `paths`, or as many trailing components as make them distinct."""
    names = list(map(get_short_name, paths))
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        if len(set(names)) == len(names):
            break
        names = ["/".join(path.parts[-depth:]) for path in paths]
    return names
