"""Permanent removal of batches and samples from a stream.

A removal writes copies of the changed batches and a state without the removed rows. It commits a
manifest that references nothing derived from those rows, and garbage collection deletes the rest.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..execution import ExecutionConfig
from ..matrix import ExecutionContext
from ..notices import get_recorded_warnings, record_warnings
from ..storage.checksums import fsync_path
from ..storage.labels import as_text
from ..storage.locations import Location
from ..storage.result_group import is_result
from ..storage.stream_layout import REMOVAL_MARKER
from .baselines import build_baseline
from .batch_rewriting import drop_feature_statistics, rewrite_batches, write_features
from .commits import Change, PendingVersion
from .manifest import Batch, Manifest, digest_name
from .model_updates import list_unaffected_versions, update_model
from .reader import find_feature_batch, read_labels
from .row_selection import (
    RowSelection,
    SampleList,
    refresh_rolled_back_batches,
    select_batch,
    select_rolled_back_copies,
    select_samples,
)
from .transaction import begin_transaction
from .watch_state import WatchState


def remove_batch(path: Path, name: str, execution_config: ExecutionConfig) -> Change:
    """Delete the batch called `name` from the model and the files of the stream at `path`."""
    return _remove_rows(path, partial(select_batch, name=name), execution_config)


def remove_samples(
    path: Path, sample_list: SampleList, execution_config: ExecutionConfig
) -> Change:
    """Delete the samples in `sample_list` from the model and the files of the stream at `path`."""
    return _remove_rows(path, partial(select_samples, sample_list=sample_list), execution_config)


def list_excluded_files(path: Path, files: Sequence[Location]) -> list[Location]:
    """Return those of `files` from which samples were removed from the stream at `path`."""
    return list(filter(Manifest.read(path).excludes_file, files))


def describe_exclusion(file: Location) -> str:
    """Return the message for a file that is skipped because it may contain removed samples."""
    return (
        f"Skipped {file}, because samples from a file of that name were removed from the stream. "
        "To add it, run `dimred stream append`."
    )


def _remove_rows(
    path: Path, select: Callable[[Manifest], RowSelection], execution_config: ExecutionConfig
) -> Change:
    with begin_transaction(path) as manifest:
        _check_contains_no_result(path)
        manifest = refresh_rolled_back_batches(manifest)
        selection = select(manifest)
        deleted = _count_rows(manifest.batches, selection)
        if sum(deleted.values()) == manifest.sample_count:
            raise InputError(
                f"This would remove every sample of {path}, and a stream cannot be empty. Delete "
                "the directory instead."
            )
        # The recording starts after `select`, whose warnings name the removed samples.
        with record_warnings(), ExecutionContext.start(execution_config) as context:
            selection = select_rolled_back_copies(manifest, selection, context)
            removal = _Removal(manifest, selection, context)
            updated, refit_reason = removal.write_version()
        WatchState(path).erase_entries(updated.excluded_files, removal.is_mentioned)
        (path / REMOVAL_MARKER).touch()
        fsync_path(path)
        updated.commit()
    return Change.from_manifest(
        updated,
        deleted=deleted,
        deleted_copies=_count_rows(manifest.rolled_back, selection),
        refit_reason=refit_reason,
    )


def _check_contains_no_result(path: Path) -> None:
    """Reject a result that a user has copied into the stream, because it holds sample scores."""
    for entry in path.iterdir():
        if entry.is_dir() and is_result(entry):
            raise InputError(
                f"{entry} is a result, and may contain the samples to remove. Delete it or move it "
                "out of the stream, and repeat the command."
            )


def _count_rows(batches: Sequence[Batch], selection: RowSelection) -> dict[str, int]:
    counts: dict[str, int] = {}
    for batch in batches:
        if batch.number in selection:  # Rolled-back batches can have the same name.
            counts[batch.name] = counts.get(batch.name, 0) + len(selection[batch.number])
    return counts


class _Removal:
    """The removal of `selection` from the version `manifest`. Creating it rewrites the batches."""

    def __init__(
        self, manifest: Manifest, selection: RowSelection, context: ExecutionContext
    ) -> None:
        self._old = manifest
        self._selection = selection
        self._context = context
        self._selected_batches = [
            batch
            for batch in (*manifest.batches, *manifest.rolled_back)
            if batch.number in selection
        ]
        excluded_files = set(manifest.excluded_files)
        for batch in self._selected_batches:
            excluded_files |= {digest_name(batch.name), *batch.file_digests}
        rewritten = rewrite_batches(manifest, selection, context)
        # This manifest still lists the old versions, because a refit may read the old model.
        self._new = replace(rewritten, excluded_files=sorted(excluded_files))

    def write_version(self) -> tuple[Manifest, str | None]:
        """Write the new version. Return its uncommitted manifest, and the reason for a refit."""
        if self._new.batches == self._old.batches:  # Only rolled-back batches had the rows.
            return self._new, None
        feature_batch = None if self._old.features_checksum else find_feature_batch(self._old)
        if feature_batch is not None and self._is_deleted(feature_batch):
            self._new = replace(self._new, features_checksum=write_features(self._old))

        update = update_model(self._old, self._new, self._selection, self._context)
        model = update.model
        if feature_batch in self._selected_batches:
            model = replace(model, features=drop_feature_statistics(model.features))

        kept_versions = list_unaffected_versions(self._old, self._new)
        erased_versions = self._old.versions[len(kept_versions) :]
        keeps_baseline = all(version.baseline_checksum is None for version in erased_versions)
        baseline = None
        if update.refit_reason and not keeps_baseline:  # Otherwise the next append fits a baseline.
            baseline = build_baseline(self._new, model, self._context)
        report = {"deleted": self._old.sample_count - self._new.sample_count}
        version = PendingVersion(
            "remove",
            update.frozen_batch_count,
            update.incremental_model,
            model,
            report,
            baseline,
            keeps_baseline,
        )
        warnings = [*self._collect_remaining_warnings(len(kept_versions)), *get_recorded_warnings()]
        return version.write(
            replace(self._new, versions=kept_versions), warnings
        ), update.refit_reason

    def is_mentioned(self, message: str) -> bool:
        """Return whether `message` contains the name of a removed sample or a deleted batch."""
        text = as_text(np.array(message))
        return any((np.strings.find(text, names) >= 0).any() for names in self._removed_names)

    @cached_property
    def _removed_names(self) -> list[np.ndarray]:
        name_arrays = []
        for batch in self._selected_batches:
            if self._is_deleted(batch):
                name_arrays.append(as_text(np.array([batch.name])))
            with suppress(InputError):  # Deleting a corrupt batch must remain possible.
                names = read_labels(self._old.get_batch_directory(batch.number), "obs").read_names()
                if names is not None:
                    name_arrays.append(names[self._selection[batch.number]])
        return name_arrays

    def _is_deleted(self, batch: Batch) -> bool:
        return len(self._selection.get(batch.number, ())) == batch.sample_count

    def _collect_remaining_warnings(self, kept_version_count: int) -> list[str]:
        """Return the warnings of the erased versions, except those on the removed rows."""
        messages = []
        previous_batch_count = 0
        for index, version in enumerate(self._old.versions):
            added_batches = self._old.batches[previous_batch_count : version.batch_count]
            previous_batch_count = version.batch_count
            is_obsolete = bool(added_batches) and all(map(self._is_deleted, added_batches))
            if index >= kept_version_count and not is_obsolete:
                messages += version.report.get("warnings", ())
        return [message for message in dict.fromkeys(messages) if not self.is_mentioned(message)]
