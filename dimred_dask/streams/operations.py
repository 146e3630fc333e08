"""The operations that change the version of a stream: init, append, refit and rollback."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..decomposition.incremental import IncrementalModel, drift
from ..decomposition.incremental.alignment import align_features
from ..decomposition.incremental.baseline import Baseline
from ..decomposition.incremental.model import holds_counts
from ..decomposition.model import Model
from ..decomposition.options import DecompositionOptions
from ..errors import CorruptionError, InputError
from ..execution import ExecutionConfig
from ..jobs.runtime import add_input_context
from ..matrix import ExecutionContext
from ..matrix.inputs import log_input
from ..matrix.transforms import Transform
from ..notices import get_recorded_warnings, record_warnings
from ..readers.inputs import open_with_fitted_layer
from ..readers.labeled_matrix import LabeledMatrix, format_combined_name
from ..readers.name_lists import read_list_fields
from ..storage.checksums import fsync_tree
from ..storage.stream_layout import is_stream
from .baselines import build_baseline, compute_drift_report, is_baseline_outdated, read_baseline
from .batches import PendingBatch, check_reference_calls
from .commits import Change, PendingVersion
from .manifest import Manifest, Version
from .reader import ROWS_STORE, open_update_rows, read_features
from .states import build_state, find_state_errors, read_model, read_state, write_state
from .transaction import RECIPE_FILES_DIRECTORY, begin_creation, begin_transaction, remove_directory

_MAX_LISTED_VERSIONS = 10

logger = logging.getLogger(__name__)


def create_stream(
    path: Path,
    inputs: Sequence[LabeledMatrix],
    options: DecompositionOptions,
    name: str | None = None,
) -> Change:
    """Create a stream at `path`, with one batch for each of `inputs`.

    The first input defines the features. The frozen parameters of the recipe are fitted on all
    inputs. `name` is the batch name, and requires a single input.
    """
    _check_input_count(inputs, name)
    first_input = inputs[0]
    options = options.resolve_defaults(first_input)
    input_paths = [input_path for data in inputs for input_path in data.paths]
    with (
        record_warnings(),
        begin_creation(path, input_paths),
        ExecutionContext.start(options.compute) as context,
    ):
        manifest = _create_manifest(path, first_input, options)
        duplicates: dict[str, str] = {}
        features = first_input.features
        get_means = None  # Returns the fill values for absent features. None fills them with zero.
        for data in inputs:
            log_input(data)
            _check_data_type(manifest, data)
            is_first = not manifest.batches
            alignment = (
                None if is_first else align_features(data, features, (), str(path), get_means)
            )
            if features.identifiers is None:
                features = data.features
            pending = PendingBatch.from_input(data, alignment, context)
            if is_first and len(inputs) > 1 and not holds_counts(data, options):
                get_means = partial(np.copy, context.compute_moments(pending.matrix).mean)
            manifest = _add_batch_unless_duplicate(manifest, pending, name, duplicates)
        del pending  # Release its hashes and cached blocks before the fit.

        batch_count = len(manifest.batches)
        incremental_model = build_state(
            manifest, batch_count, context, format_combined_name(inputs), options.recipe.is_explicit
        )
        model = incremental_model.solve()
        check_reference_calls(manifest, manifest.batches[1:], model, context)
        manifest = replace(manifest, state=incremental_model.state.kind)
        baseline = build_baseline(manifest, model, context)
        manifest = _commit_version(
            manifest, PendingVersion("init", batch_count, incremental_model, model, {}, baseline)
        )
    added = {batch.name: batch.sample_count for batch in manifest.batches}
    return Change.from_manifest(manifest, added=added, repeated=duplicates)


def append_batches(
    path: Path,
    inputs: Sequence[LabeledMatrix],
    execution_config: ExecutionConfig,
    name: str | None = None,
    allow_repeat: bool = False,
    before_commit: Callable[[], None] = lambda: None,
    refit: bool = False,
) -> Change:
    """Append each of `inputs` as a batch, in one atomic commit.

    Parameters
    ----------
    path
        The stream directory.
    inputs
        The matrices to append.
    execution_config
        The scheduler and the memory budget.
    name
        The batch name. It requires a single input.
    allow_repeat
        Whether to skip the checks for duplicate and overlapping samples.
    before_commit
        Called after all rows are read. An exception from it aborts the transaction.
    refit
        Whether to refit the frozen parameters of the recipe on all rows. A new covariate level
        requires this.
    """
    _check_input_count(inputs, name)
    with (
        record_warnings(),
        begin_transaction(path) as manifest,
        ExecutionContext.start(execution_config) as context,
    ):
        incremental_model, old_model = read_state(manifest)
        old_batch_count = len(manifest.batches)
        duplicates: dict[str, str] = {}
        variants = read_features(manifest) if manifest.genotypes else None
        for data in inputs:
            log_input(data)
            _check_data_type(manifest, data)
            incremental_model = incremental_model.with_feature_names(data)
            alignment = incremental_model.align_features(data, str(path), variants)
            pending = PendingBatch.from_input(data, alignment, context)
            if allow_repeat:
                manifest = manifest.with_batch(pending.write_batch(manifest, name))
            else:
                manifest = _add_batch_unless_duplicate(manifest, pending, name, duplicates)
            del pending, alignment  # Release them before the next input is read.
        new_batches = manifest.batches[old_batch_count:]
        if not new_batches:
            return Change.from_manifest(manifest, repeated=duplicates)
        check_reference_calls(manifest, new_batches, old_model, context)

        baseline = read_baseline(manifest)
        new_baseline = None
        old_row_count = sum(batch.sample_count for batch in manifest.batches[:old_batch_count])
        if is_baseline_outdated(baseline, old_row_count):
            new_baseline = build_baseline(manifest, old_model, context, old_batch_count)
            baseline = new_baseline or baseline

        drift_report: dict[str, Any]
        if refit:
            frozen_batch_count = len(manifest.batches)
            incremental_model = build_state(manifest, frozen_batch_count, context)
            model = incremental_model.solve()
            drift_report = _compare_features(old_model, model.transforms)
            new_baseline = build_baseline(manifest, model, context)
        else:
            frozen_batch_count = manifest.current_version.frozen_batch_count
            expected_fraction = _estimate_explained_fraction(incremental_model, old_model, baseline)
            # Reading the stored copy keeps the model consistent with it if an input is modified.
            rows = open_update_rows(manifest, new_batches, old_model, format_combined_name(inputs))
            with add_input_context(rows):
                incremental_model = incremental_model.add_batch(context, rows)
                model = incremental_model.solve()
                drift_report = drift.measure_rotation(old_model, model) | {
                    "explained": drift.measure_explained_fraction(context, old_model, rows),
                    "explained_before": expected_fraction,
                }
        drift_report = compute_drift_report(manifest, new_batches, baseline, context) | drift_report
        before_commit()
        version = PendingVersion(
            "append",
            frozen_batch_count,
            incremental_model,
            model,
            drift_report,
            new_baseline,
            keeps_baseline=not refit,
        )
        manifest = _commit_version(manifest, version)
    added = {batch.name: batch.sample_count for batch in new_batches}
    return Change.from_manifest(manifest, added=added, repeated=duplicates, drift=drift_report)


def refit_stream(path: Path, execution_config: ExecutionConfig) -> Change:
    """Refit the frozen parameters of the recipe on all rows, and commit a new version.

    The previous state is not required, so this also replaces a corrupt one.
    """
    with (
        record_warnings(),
        begin_transaction(path) as manifest,
        ExecutionContext.start(execution_config) as context,
    ):
        batch_count = len(manifest.batches)
        incremental_model = build_state(manifest, batch_count, context)
        if find_state_errors(manifest, manifest.current_version):
            remove_directory(manifest.get_state_directory(manifest.current_version.number))
            drift_report = {}
        else:
            drift_report = _compare_features(read_model(manifest), incremental_model.transforms)
        model = incremental_model.solve()
        baseline = build_baseline(manifest, model, context)
        version = PendingVersion(
            "refit", batch_count, incremental_model, model, drift_report, baseline
        )
        manifest = _commit_version(manifest, version)
    return Change.from_manifest(manifest, drift=drift_report)


def roll_back_stream(
    path: Path, execution_config: ExecutionConfig, to: int | None = None
) -> Change:
    """Restore version number `to`, or the previous version if `to` is None.

    A state that is deleted or corrupt is rebuilt from the stored rows.
    """
    with begin_transaction(path) as manifest:
        if to == manifest.current_version.number:
            return Change.from_manifest(manifest)
        target_index = _find_earlier_version_index(manifest, to)
        target = manifest.versions[target_index]
        removed_batches = manifest.batches[target.batch_count :]
        manifest = replace(
            manifest,
            batches=manifest.batches[: target.batch_count],
            rolled_back=(*manifest.rolled_back, *removed_batches),
        )
        if find_state_errors(manifest, target):
            logger.info("Rebuilding version %d from its rows", target.number)
            with ExecutionContext.start(execution_config) as context:
                frozen_transforms = _read_frozen_transforms(manifest, target)
                incremental_model = build_state(
                    manifest,
                    target.frozen_batch_count,
                    context,
                    frozen_transforms=frozen_transforms,
                )
            model = incremental_model.solve()
            state_checksum = write_state(manifest, target.number, incremental_model, model)
            target = replace(target, checksum=state_checksum)
        manifest = replace(manifest, versions=(*manifest.versions[:target_index], target))
        manifest.commit()
    removed = {
        batch.name: manifest.get_batch_directory(batch.number) / ROWS_STORE
        for batch in removed_batches
    }
    return Change.from_manifest(manifest, removed=removed)


def open_batch_input(path: Path, data: Any, **options: Any) -> LabeledMatrix:
    """Open `data` as an input for the stream at `path`. The layer defaults to the stream's."""
    manifest = Manifest.read(path)
    # The store of a rolled-back batch has the values of the stream's layer in X.
    layer = "X" if _is_stored_batch(data) else manifest.layer
    return open_with_fitted_layer(
        data, layer, fitted_names=lambda: read_features(manifest).read_names(), **options
    )


def _is_stored_batch(data: Any) -> bool:
    if not isinstance(data, str | Path) or Path(data).name != ROWS_STORE:
        return False
    return any(map(is_stream, Path(data).resolve().parents))


def _check_input_count(inputs: Sequence[LabeledMatrix], name: str | None) -> None:
    if not inputs:
        raise InputError("At least one input is required.")
    if name is not None and len(inputs) > 1:
        raise InputError(
            f"--name (name='{name}') requires a single input, but there are {len(inputs)}, and "
            "each becomes a separate batch."
        )


def _check_data_type(manifest: Manifest, data: LabeledMatrix) -> None:
    """Raise `InputError` if exactly one of `data` and the stream contains genotypes."""
    if manifest.genotypes != (data.source.encoding is not None):
        cause = "is not a genotype file" if manifest.genotypes else "contains genotypes"
        raise InputError(f"{data.name} {cause}, unlike the first input of {manifest.path}.")


def _create_manifest(
    path: Path, first_input: LabeledMatrix, options: DecompositionOptions
) -> Manifest:
    """Return the manifest of an empty stream, after copying the recipe's files into `path`."""
    recipe = options.recipe.with_paths(partial(_copy_list_file, path))
    stored_options = options.without_execution_config().model_copy(update={"recipe": recipe})
    return Manifest(
        path=path,
        config=stored_options.model_dump(mode="json", exclude={"compute"}),
        layer=first_input.layer,
        genotypes=first_input.source.encoding is not None,
        state=None,
    )


def _copy_list_file(stream_path: Path, list_file: Path) -> Path:
    """Copy a file of names or regions into the stream, and return its path relative to the stream.

    Every refit reads the list, possibly long after the original is deleted.
    """
    read_list_fields(list_file)  # Raises `InputError` if the file is unreadable.
    directory = stream_path / RECIPE_FILES_DIRECTORY
    directory.mkdir(exist_ok=True)
    file_count = len(list(directory.iterdir()))
    destination = directory / f"{file_count}-{list_file.name}"
    shutil.copyfile(list_file.expanduser(), destination)
    fsync_tree(directory)
    return destination.relative_to(stream_path)


def _add_batch_unless_duplicate(
    manifest: Manifest, pending: PendingBatch, name: str | None, duplicates: dict[str, str]
) -> Manifest:
    """Store `pending` and return the extended manifest, or record it in `duplicates`."""
    duplicate = pending.find_duplicate(manifest)
    if duplicate is not None:
        duplicates[pending.data.name] = duplicate.name
        return manifest
    pending.check_no_overlap(manifest)
    return manifest.with_batch(pending.write_batch(manifest, name))


def _estimate_explained_fraction(
    incremental_model: IncrementalModel, model: Model, baseline: Baseline | None
) -> float:
    """Return the fraction that `model` is expected to explain in a new batch without drift."""
    fraction = drift.compute_fitted_fraction(model, incremental_model.compute_statistics())
    if baseline is not None:
        fraction = baseline.estimate_held_out_fraction(fraction, model.sample_count)
    return round(fraction, 6)


def _compare_features(old_model: Model, new_transforms: tuple[Transform, ...]) -> dict[str, Any]:
    """Return the drift report of a refit: the numbers of kept, dropped and added features."""
    return {
        "features": drift.count_feature_changes(
            old_model.transforms, new_transforms, old_model.input_feature_count
        )
    }


def _commit_version(manifest: Manifest, version: PendingVersion) -> Manifest:
    """Write `version` with the recorded warnings, then commit and return its manifest."""
    manifest = version.write(manifest, get_recorded_warnings())
    manifest.commit()
    return manifest


def _find_earlier_version_index(manifest: Manifest, number: int | None) -> int:
    """Return the index in `manifest.versions` of version `number`, or of the previous version."""
    earlier_numbers = [version.number for version in manifest.versions[:-1]]
    _check_not_erased(manifest, number)
    if not earlier_numbers:
        raise InputError(
            f"{manifest.path} is at its first version, so there is nothing to roll back."
        )
    if number is None:
        return len(earlier_numbers) - 1
    if number not in earlier_numbers:
        choices = ", ".join(map(str, earlier_numbers[-_MAX_LISTED_VERSIONS:]))
        raise InputError(
            f"{manifest.path} has no earlier version {number}. The most recent valid values of "
            f"--to (to=) are {choices}."
        )
    return earlier_numbers.index(number)


def _check_not_erased(manifest: Manifest, number: int | None) -> None:
    """Raise `InputError` if a removal erased version `number`, or for None the previous version."""
    if number is None:
        removals = [manifest.current_version]
    elif any(version.number == number for version in manifest.versions):
        return
    else:
        removals = [version for version in manifest.versions if 0 < number < version.number]
    for removal in removals:
        if removal.action == "remove":
            raise InputError(
                f"Version {removal.number} of {manifest.path} removed "
                f"{removal.report['deleted']:,} sample(s) permanently, and erased every version "
                "that included them. A rollback cannot restore them. `dimred stream status` lists "
                "the versions that remain."
            )


def _read_frozen_transforms(manifest: Manifest, target: Version) -> tuple[Transform, ...] | None:
    """Return the transforms of `target` if the current state still has them, and otherwise None.

    They are preferred to a refit, which can give different transforms in another release.
    """
    was_refitted = any(
        version.action == "refit" or version.frozen_batch_count != target.frozen_batch_count
        for version in manifest.versions
        if version.number > target.number
    )
    if was_refitted:
        return None
    try:
        return read_model(manifest).transforms
    except CorruptionError:
        return None
