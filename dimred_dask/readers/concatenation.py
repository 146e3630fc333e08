"""Concatenation of several input files into one matrix."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from ..errors import InputError
from ..storage.fingerprints import Fingerprinter
from ..storage.labels import Labels
from .deferred_source import ensure_sample_major
from .feature_intersection import FeatureIntersection
from .feature_union import FeatureUnion
from .file_names import make_distinct_names
from .genotypes.concatenation import concatenate_variants, share_sample_labels
from .labeled_matrix import LabeledMatrix, format_combined_name
from .single_samples import rename_single_samples
from .stacked_source import StackMember, stack_members

FILE_ANNOTATION = "file"  # The sample annotation that names the file of each sample.
# Cell barcodes repeat across files by chance, so larger files are not checked for repeated names.
_MAX_CHECKED_SAMPLE_COUNT = 199
# At least 12 bases, which some protocols write in parts. A sample name may surround them.
_CELL_BARCODE = re.compile(r"([ACGT][-_+]?){12}")
_CHECKED_BARCODE_COUNT = 10


def concatenate_inputs(matrices: Iterable[LabeledMatrix], scratch: Path | None) -> LabeledMatrix:
    """Concatenate `matrices` along the samples, or along the variants if they hold genotypes.

    If `matrices` is a generator, the feature labels of only a few files are in memory at once.
    """
    remaining = iter(matrices)
    inputs = list(islice(remaining, 2))
    if len(inputs) == 1:
        return inputs[0]
    if any(data.source.encoding for data in inputs):
        return _concatenate_genotypes(chain(inputs, remaining), scratch)
    combined = FeatureUnion() if inputs[0].omits_zero_features else FeatureIntersection()
    all_inputs = chain(inputs, remaining)
    inputs = []
    for data in all_inputs:
        if data.source.encoding:
            # This raises `InputError`, because the earlier files hold no genotypes.
            return _concatenate_genotypes([*inputs, data], scratch)
        combined.add_matrix(data)
        inputs.append(replace(data, features=Labels(data.features.size)))
    _check_distinct_paths(inputs)
    inputs = rename_single_samples(inputs)
    features, alignments, feature_notes = combined.finalize()
    notes = [note for data in inputs for note in data.notes]
    notes += feature_notes + _describe_repeated_samples(inputs)
    member_names = make_distinct_names([data.paths[0] for data in inputs])
    members = [
        StackMember(
            name, replace(data, source=ensure_sample_major(data.source, scratch)), alignment
        )
        for name, data, alignment in zip(member_names, inputs, alignments, strict=True)
    ]
    has_barcodes = all(map(_has_cell_barcodes, inputs))
    return replace(
        stack_members(
            format_combined_name(inputs), members, features, FILE_ANNOTATION, has_barcodes
        ),
        fingerprinter=Fingerprinter.combine(data.fingerprinter for data in inputs),
        paths=tuple(path for data in inputs for path in data.paths),
        layer=inputs[0].layer,
        is_sample_axis_assumed=all(data.is_sample_axis_assumed for data in inputs),
        notes=tuple(dict.fromkeys(notes)),
    )


def _has_cell_barcodes(data: LabeledMatrix) -> bool:
    names = data.samples.identifiers
    return names is not None and all(
        _CELL_BARCODE.search(str(name)) for name in names[:_CHECKED_BARCODE_COUNT]
    )


def _concatenate_genotypes(files: Iterable[LabeledMatrix], scratch: Path | None) -> LabeledMatrix:
    inputs = share_sample_labels(files)
    _check_distinct_paths(inputs)
    paths = tuple(path for data in inputs for path in data.paths)
    return replace(concatenate_variants(inputs, scratch), paths=paths)


def _check_distinct_paths(inputs: Sequence[LabeledMatrix]) -> None:
    for path, count in Counter(data.paths[0] for data in inputs).items():
        if count > 1:
            raise InputError(f"{path} is listed twice. Pass each file once.")


def _describe_repeated_samples(inputs: Sequence[LabeledMatrix]) -> list[str]:
    """Return a warning message if a sample name occurs in more than one of the small `inputs`."""
    file_counts = Counter[str]()
    for data in inputs:
        names = data.sample_names if data.shape[0] <= _MAX_CHECKED_SAMPLE_COUNT else None
        if names is not None:
            file_counts.update(set(names.tolist()))
    repeated_names = [name for name, count in file_counts.items() if count > 1]
    if not repeated_names:
        return []
    note = (
        f"{len(repeated_names):,} sample name(s), such as {min(repeated_names)}, are in several "
        "files, and count as different samples."
    )
    return [note]
