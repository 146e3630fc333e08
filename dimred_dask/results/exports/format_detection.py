"""Detection of an earlier export, which `--overwrite` may replace.

Each function takes the result that is being exported and the files of its format.
"""

from collections.abc import Sequence
from contextlib import suppress

import h5py

from ...decomposition.model import Result
from ...storage.atomic_writes import has_header
from ...storage.downloads import ensure_local_copy
from ...storage.locations import Location
from .h5ad import EXPORTED_COLUMNS, list_columns, list_expected_columns

_LINE_END = r"\r?\n"
_H5AD_MEMBERS = {
    "/": {"obs", "var", "obsm", "varm", "obsp", "varp", "layers", "uns"},
    "obsm": {"X_pca"},
    "varm": {"PCs"},
    "uns": {"pca"},
    "uns/pca": {"variance", "variance_ratio", "params", "warnings"},
    "uns/pca/params": {"zero_center"},
}


def is_csv_export(_result: Result, files: Sequence[Location]) -> bool:
    """Return whether all three headers match. Other programs write "sample,PC1" too."""
    headers = (
        r"sample,PC1\b",
        r"feature,PC1\b",
        "component,explained_variance,explained_variance_ratio,singular_values" + _LINE_END,
    )
    return all(has_header(file, header) for file, header in zip(files, headers, strict=True))


def is_plink_export(_result: Result, files: Sequence[Location]) -> bool:
    """Return whether the headers match, and no PLINK log shows that PLINK wrote the files."""
    vectors, values, weights, *_ = files
    # Release 0.1.0 wrote no .afreq file. One from PLINK has the column OBS_CT.
    frequencies = vectors.with_suffix(".afreq")
    if frequencies.exists() and not has_header(
        frequencies, r"#CHROM\tID\tREF\tALT\tALT_FREQS" + _LINE_END
    ):
        return False
    return (
        has_header(vectors, r"#(FID\t)?IID\t(SID\t)?PC1\b")
        and has_header(values, r"[\d.e+-]+" + _LINE_END)
        and has_header(weights, r"#CHROM\tID\tREF\tALT\tA1\tPC1\b")
        and not has_header(vectors.with_suffix(".log"), r"(?s)PLINK.*\n +--pca\b")
    )


def is_h5ad_export(result: Result, files: Sequence[Location]) -> bool:
    """Return whether the file is an export with no added matrix, embedding or annotation."""
    with suppress(OSError, KeyError), h5py.File(ensure_local_copy(files[0], None), "r") as file:
        has_only_exported_members = all(
            set(file[group]) <= _H5AD_MEMBERS.get(group, set())
            for group in (*_H5AD_MEMBERS, "obsp", "varp", "layers")
        )
        # The attribute is absent from files of release 0.1.0, and from files that anndata has
        # rewritten.
        exported_columns = file.attrs.get(EXPORTED_COLUMNS, "").split("\n")
        exported_columns += list_expected_columns(result)
        return has_only_exported_members and set(list_columns(file)) <= set(exported_columns)
    return False
