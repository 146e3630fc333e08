"""Export to PLINK 2's .eigenvec, .eigenval, .eigenvec.allele and .afreq files."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ...decomposition.model import Model, Result
from ...errors import InputError
from ...genetics.variant_matching import has_alleles
from ...notices import issue_warning
from ...readers.genotypes.variants import FID, IID, SID, VariantBatch, read_variant_batches
from ...storage.labels import Labels, as_text, find_sorted, hash_names
from ...storage.locations import Location

_SUFFIXES = ".eigenvec", ".eigenval", ".eigenvec.allele", ".afreq"
_INVALID_FIELD = re.compile(r"[\x00-\x20]|^$")  # PLINK splits at every control character too.
_SUFFIXED_NAME = re.compile(r"(.+)-[1-9]\d*")
_BATCH_ROWS = 1 << 16


def list_plink_files(prefix: Location) -> list[Location]:
    """Return the four output files for `prefix`, which may end in ".eigenvec"."""
    stem = prefix.name.removesuffix(_SUFFIXES[0])
    return [prefix.with_name(stem + suffix) for suffix in _SUFFIXES]


def write_plink(result: Result, name: str, files: list[Path]) -> None:
    """Write `result` to the paths of `list_plink_files`. `name` identifies it in error messages.

    PLINK factors ZZᵀ/M for M variants, and writes eigenvectors of unit length.
    """
    model = result.model
    if not model.recipe.scales_genotypes or not has_alleles(model.features):
        raise InputError(
            f"{name} was not fitted on genotype files with the recipe 'genotype', which --to plink "
            "requires. Export with --to csv."
        )
    vector_file, value_file, weight_file, frequency_file = files
    component_count, variant_count = model.components.shape
    titles = [f"PC{number}" for number in range(1, component_count + 1)]
    eigenvalues = model.singular_values**2 / variant_count
    value_file.write_text("".join(f"{value:g}\n" for value in eigenvalues))
    _write_eigenvectors(result, name, titles, vector_file)

    use_loci = _should_use_loci(model, name)
    with (
        weight_file.open("w", encoding="utf-8") as weights,
        frequency_file.open("w", encoding="utf-8") as frequencies,
    ):
        weights.write("\t".join(["#CHROM", "ID", "REF", "ALT", "A1", *titles]) + "\n")
        frequencies.write("#CHROM\tID\tREF\tALT\tALT_FREQS\n")
        alt_frequencies = np.clip(model.mean / 2, 0, 1)
        start = 0
        for batch in read_variant_batches(model.features):
            rows = slice(start, start + len(batch.position))
            sites = _list_sites(batch, name, use_loci)
            weights.writelines(_format_weights(sites, model.components[:, rows], variant_count))
            frequencies.writelines(_format_frequencies(sites, alt_frequencies[rows]))
            start = rows.stop


def _write_eigenvectors(result: Result, name: str, titles: list[str], path: Path) -> None:
    samples = result.samples
    norms = result.model.singular_values * result.model.score_factors
    factors = np.divide(1, norms, out=np.zeros(len(norms)), where=norms > 0)
    columns = {IID: samples.coordinate}
    if IID in samples.annotations:
        keys = (key for key in (FID, IID, SID) if key in samples.annotations)
        columns = {key: samples.annotations[key] for key in keys}
    with path.open("w", encoding="utf-8") as file:
        file.write("#" + "\t".join([*columns, *titles]) + "\n")
        for rows in _iter_row_slices(samples):
            fields = []
            for key, column in columns.items():
                values = as_text(column[rows])
                if key != IID:  # Some batches of a stream may lack the column.
                    values = np.where(values == "", "0", values)
                _check_fields(values.tolist(), name, key)
                fields.append(values)
            file.writelines(_format_lines(fields, result.scores[rows] * factors))


def _check_fields(values: list[str], name: str, title: str) -> None:
    invalid_value = next(filter(_INVALID_FIELD.search, values), None)
    if invalid_value is not None:
        raise InputError(
            f"{name} has the {title} {invalid_value[:80]!r}, and a field of a PLINK file cannot be "
            "empty or contain whitespace. Rename it in the input, or export with --to csv."
        )


def _should_use_loci(model: Model, name: str) -> bool:
    """Return whether PLINK cannot find the variants by identifier, so that loci replace them."""
    input_names = Labels(model.input_feature_count, model.input_names)
    input_hashes = np.sort(input_names.compute_hashes(input_names.coordinate))
    unusable_name = None
    # A repeated identifier has a suffix in the model, and none in the input.
    for batch in input_names.iter_batches(input_names.coordinate):
        for match in filter(None, map(_SUFFIXED_NAME.fullmatch, as_text(batch).tolist())):
            if find_sorted(input_hashes, np.array([hash(match[1])]))[0] >= 0:
                unusable_name = match[1]
                break
    for batch in model.features.iter_batches(model.features.coordinate):
        unusable_name = next(filter(_INVALID_FIELD.search, as_text(batch).tolist()), unusable_name)
    if unusable_name is None:
        return False
    loci = (batch.format_loci() for batch in read_variant_batches(model.features))
    locus_hashes = np.concatenate(list(map(hash_names, loci)))
    cause = f"{name}: the variant identifier {unusable_name!r} is repeated or contains whitespace"
    if len(np.unique(locus_hashes)) < len(locus_hashes):
        raise InputError(
            f"{cause}, and some variants share their position and alleles too. Remove them from "
            "the input, as `plink2 --rm-dup force-first` does, or export with --to csv."
        )
    issue_warning(
        f"{cause}, so all variants are written as chromosome:position:ref:alt. Add "
        "--set-all-var-ids '@:#:$r:$a' to the plink2 command that reads them."
    )
    return True


def _list_sites(batch: VariantBatch, name: str, use_loci: bool) -> list[tuple[str, ...]]:
    """Return the fields CHROM, ID, REF and ALT of each variant."""
    identifiers = batch.format_loci() if use_loci else batch.identifiers
    columns = {"CHROM": batch.chromosome, "ID": identifiers, "REF": batch.ref, "ALT": batch.alt}
    fields = {title: as_text(column[:]).tolist() for title, column in columns.items()}
    for title, values in fields.items():
        _check_fields(values, name, title)
    return list(zip(*fields.values(), strict=True))


def _format_weights(
    sites: list[tuple[str, ...]], loadings: np.ndarray, variant_count: int
) -> Iterator[str]:
    """Yield one line for each allele. All ALT alleles of a site have the same weight."""
    alt_weights = loadings.T * (np.sqrt(variant_count) / 2)
    for site, ref_fields, alt_fields in zip(
        sites, _format_lines([], -alt_weights), _format_lines([], alt_weights), strict=True
    ):
        yield "\t".join([*site, site[2], ref_fields])
        for allele in site[3].split(","):
            yield "\t".join([*site, allele, alt_fields])


def _format_frequencies(sites: list[tuple[str, ...]], frequencies: np.ndarray) -> Iterator[str]:
    """Yield one line for each site.

    The first ALT allele gets the frequency of all, so that PLINK scales a site as the fit did.
    """
    for site, frequency in zip(sites, frequencies.tolist(), strict=True):
        other_frequencies = ["0"] * site[3].count(",")
        yield "\t".join([*site, ",".join([f"{frequency:.9g}", *other_frequencies])]) + "\n"


def _iter_row_slices(labels: Labels) -> Iterable[slice]:
    return (slice(start, start + _BATCH_ROWS) for start in range(0, labels.size, _BATCH_ROWS))


def _format_lines(columns: list[np.ndarray], values: np.ndarray) -> Iterable[str]:
    line_format = "\t".join(["%s"] * len(columns) + ["%g"] * values.shape[1]) + "\n"
    # Adding 0 turns -0.0 into 0.0.
    rows = zip(
        *(as_text(column).tolist() for column in columns), *(values + 0).T.tolist(), strict=True
    )
    return (line_format % row for row in rows)
