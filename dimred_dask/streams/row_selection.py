"""Finds the stored rows that a removal deletes, in current and in rolled-back batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from ..errors import BudgetError, InputError, format_suggestion
from ..matrix import ExecutionContext
from ..notices import issue_warning
from ..readers.genotypes.sample_lists import SampleIndex
from ..readers.genotypes.variants import IID
from ..readers.name_lists import compile_separators, read_list_lines, split_fields
from ..storage.checksums import compute_checksum
from ..storage.labels import Labels, as_text
from ..storage.stream_layout import BATCHES_DIRECTORY
from .batches import PendingBatch, has_identifying_names
from .manifest import Batch, Manifest
from .reader import open_batch_rows, read_alignment, read_labels, read_stored_dtype
from .row_subsets import select_rows
from .transaction import list_numbered_directories

# The ascending indices of the selected rows of each batch that has any, keyed by batch number.
RowSelection = dict[int, np.ndarray]
SampleList = Path | tuple[str, ...]  # A file, or the names themselves.

_MAX_SUGGESTED_NAMES = 20


def refresh_rolled_back_batches(manifest: Manifest) -> Manifest:
    """Return `manifest` with an entry for exactly the rolled-back batches that are on disk.

    Users may delete those directories, and format version 1 has no entries for them.
    """
    entries = {batch.number: batch for batch in manifest.rolled_back}
    other_numbers = {*(batch.number for batch in manifest.batches), *manifest.deleted_batches}
    rolled_back = []
    for number, directory in sorted(list_numbered_directories(manifest.path / BATCHES_DIRECTORY)):
        if number < manifest.next_batch and number not in other_numbers:
            with _explain_search_errors([directory]):
                stored_entry = _create_entry(number, directory)
            rolled_back.append(entries.get(number, stored_entry))
    return replace(manifest, rolled_back=tuple(rolled_back))


@contextmanager
def _explain_search_errors(directories: Sequence[Path]) -> Iterator[None]:
    """Add the remedy to an error in the search of the rolled-back batches in `directories`."""
    try:
        yield
    except BudgetError:
        raise
    except (InputError, OSError) as error:
        raise InputError(
            f"The rolled-back rows in {', '.join(map(str, directories))} cannot be searched for "
            "copies of the rows to remove. Move them out of the stream or delete them, and repeat "
            f"the command. The cause is: {error}"
        ) from error


def _create_entry(number: int, directory: Path) -> Batch:
    return Batch(
        number=number,
        name=directory.name,
        sample_count=read_labels(directory, "obs").size,
        dtype=read_stored_dtype(directory).name,
        value_digest="",
        sample_digest=None,
        smallest_hashes=[],
        checksum=compute_checksum((directory / "checksums.json").read_bytes()),
    )


def select_batch(manifest: Manifest, name: str) -> RowSelection:
    """Select the batch called `name`, or if there is none, the rolled-back batches of that name."""
    for batches in manifest.batches, manifest.rolled_back:
        selection = {
            batch.number: np.arange(batch.sample_count) for batch in batches if batch.name == name
        }
        if selection:
            return selection
    names = [batch.name for batch in manifest.batches]
    hint = "`dimred stream status` lists the batches."
    if len(names) <= _MAX_SUGGESTED_NAMES:
        hint = format_suggestion(name, names)
    raise InputError(f"{manifest.path} has no batch '{name}'. {hint}")


def select_samples(manifest: Manifest, sample_list: SampleList) -> RowSelection:
    """Select the samples in `sample_list`, which has their names as a snapshot shows them.

    NAME is the sample in the first batch that has this name, and NAME@BATCH is the one in BATCH.
    """
    list_name = str(sample_list) if isinstance(sample_list, Path) else "names"
    batch_labels = [
        (batch, read_labels(manifest.get_batch_directory(batch.number), "obs"))
        for batch in (*manifest.batches, *manifest.rolled_back)
    ]
    if all(labels.identifiers is None for _, labels in batch_labels):
        raise InputError(
            f"The samples of {manifest.path} have no names, and their row numbers change with each "
            "removal. Remove the whole batch with --batch (remove_batch), and append the rows to "
            "keep."
        )
    line_numbers = _read_entries(manifest, sample_list, batch_labels)
    selection: RowSelection = {}
    is_matched: dict[str, bool] = {}
    repeated_names = []
    for batch, labels in batch_labels:
        row_indices = []
        for entry, indices in _match_entries(list_name, line_numbers, batch, labels):
            if indices and not is_matched.get(entry):
                row_indices += indices
            elif indices:
                repeated_names.append((entry, batch, indices[0]))
            is_matched[entry] = is_matched.get(entry, False) or bool(indices)
        if row_indices and labels.identifiers is None:
            raise InputError(
                f"{list_name} lists row {row_indices[0]} of batch {batch.name}, whose samples have "
                "no names. Remove the whole batch with --batch (remove_batch)."
            )
        if row_indices:
            selection[batch.number] = np.unique(row_indices)

    unmatched = [entry for entry, matched in is_matched.items() if not matched]
    if isinstance(sample_list, Path):  # An unmatched line that starts with "#" is a comment.
        unmatched = [entry for entry in unmatched if not entry.startswith("#")]
    if unmatched:
        raise InputError(
            f"{list_name}, entry {line_numbers[unmatched[0]]}: {manifest.path} has no sample "
            f"'{unmatched[0]}'. Nothing was removed, because {len(unmatched):,} of the entries "
            "match no sample. Spell the names as in a snapshot, or omit them."
        )
    if not selection:
        raise InputError(f"{list_name} is empty, so there is no sample to remove.")
    _warn_about_repeated_names(manifest, selection, repeated_names)
    return selection


def _read_entries(
    manifest: Manifest, sample_list: SampleList, batch_labels: Sequence[tuple[Batch, Labels]]
) -> dict[str, int]:
    """Return the line number of each entry: a whole line for genotypes, or its first field."""
    if not isinstance(sample_list, Path):
        return {name: number for number, name in enumerate(sample_list, 1)}
    lines = read_list_lines(sample_list)
    if manifest.genotypes:
        return {line: number for number, line in lines}
    batch_names = as_text(np.array([batch.name for batch, _ in batch_labels]))
    name_chunks = chain.from_iterable(_iter_name_chunks(labels) for _, labels in batch_labels)
    separators = compile_separators(chain([batch_names], name_chunks))
    return {name: number for number, line in lines for name in split_fields(line, separators)[:1]}


def _iter_name_chunks(labels: Labels) -> Iterator[np.ndarray]:
    return map(as_text, labels.iter_batches(labels.coordinate))


def _match_entries(
    list_name: str, line_numbers: dict[str, int], batch: Batch, labels: Labels
) -> Iterator[tuple[str, list[int]]]:
    """Yield each entry that is not a header, with the indices of its rows in `batch`."""
    suffix = f"@{batch.name}"
    rows_by_name: dict[str, list[int]]
    if IID in labels.annotations:
        lines = ((number, entry.removesuffix(suffix)) for entry, number in line_numbers.items())
        rows_by_name = dict(SampleIndex(labels).match_lines(list_name, lines))
    else:
        rows_by_name = {entry.removesuffix(suffix): [] for entry in line_numbers}
        names = chain.from_iterable(chunk.tolist() for chunk in _iter_name_chunks(labels))
        for row_index, name in enumerate(names):
            if name in rows_by_name:
                rows_by_name[name].append(row_index)
    for entry in line_numbers:
        name = entry.removesuffix(suffix)
        if name in rows_by_name:
            yield entry, rows_by_name[name]


def _warn_about_repeated_names(
    manifest: Manifest, selection: RowSelection, repeated_names: list[tuple[str, Batch, int]]
) -> None:
    current_numbers = {batch.number for batch in manifest.batches}
    kept_names = [
        f"{entry}@{batch.name}"
        for entry, batch, row_index in repeated_names
        if batch.number in current_numbers and row_index not in selection.get(batch.number, ())
    ]
    if kept_names:
        issue_warning(
            f"{len(kept_names):,} sample(s) of later batches have a listed name and are kept, such "
            f"as '{kept_names[0]}'. To remove them too, list them in that form."
        )


def select_rolled_back_copies(
    manifest: Manifest, selection: RowSelection, context: ExecutionContext
) -> RowSelection:
    """Return `selection`, extended by the copies of its rows in the rolled-back batches."""
    candidates = [
        batch
        for batch in manifest.rolled_back
        if len(selection.get(batch.number, ())) < batch.sample_count
    ]
    if not candidates:
        return selection

    def hash_rows(batch: Batch, row_indices: np.ndarray) -> PendingBatch:
        rows = select_rows(open_batch_rows(manifest, batch), row_indices)
        alignment = read_alignment(manifest.get_batch_directory(batch.number))
        return PendingBatch.from_input(rows, alignment, context)

    extended = dict(selection)
    directories = [manifest.get_batch_directory(batch.number) for batch in candidates]
    with _explain_search_errors(directories):
        removed = [
            _RowIdentities(batch, hash_rows(batch, selection[batch.number]))
            for batch in (*manifest.batches, *manifest.rolled_back)
            if batch.number in selection
        ]
        for batch in candidates:
            stored = _RowIdentities(batch, hash_rows(batch, np.arange(batch.sample_count)))
            is_copy = np.logical_or.reduce([stored.mark_copies(rows) for rows in removed])
            is_copy[selection.get(batch.number, [])] = True
            if is_copy.any():
                extended[batch.number] = np.flatnonzero(is_copy)
    return extended


class _RowIdentities:
    """The hashes of some rows of one batch, without the cached blocks of a `PendingBatch`."""

    def __init__(self, batch: Batch, rows: PendingBatch) -> None:
        samples = rows.data.samples
        self._batch_name = batch.name
        self._value_hashes = rows.row_profile.keys
        self._sample_hashes = rows.sample_hashes
        self._name_hashes = samples.compute_hashes(samples.coordinate)
        self._samples = samples

    def mark_copies(self, removed: _RowIdentities) -> np.ndarray:
        """Return a mask of the rows that are the same samples as those of `removed`."""
        if self._sample_hashes is None or removed._sample_hashes is None:
            return np.isin(self._value_hashes, removed._value_hashes)
        # A rolled-back batch can be an earlier revision, with other values for the same samples.
        if self._batch_name == removed._batch_name or has_identifying_names(self._samples):
            return np.isin(self._name_hashes, removed._name_hashes)
        return np.isin(self._sample_hashes, removed._sample_hashes)
