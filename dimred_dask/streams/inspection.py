"""Read-only queries on a stream: its options, its status and its integrity."""

from pathlib import Path
from typing import Any

from ..decomposition.incremental.drift import count_feature_changes
from ..decomposition.model import Model
from ..decomposition.options import DecompositionOptions
from ..decomposition.planner import create_fit_problem, plan_fit
from ..errors import CorruptionError
from ..execution import ExecutionConfig
from ..jobs import create_context
from ..matrix import FEATURES
from ..storage.checksums import verify_checksums
from ..storage.stream_layout import FEATURES_DIRECTORY
from .baselines import find_baseline_errors
from .manifest import Manifest
from .reader import open_rows
from .states import (
    collect_warnings,
    find_state_errors,
    get_refit_options,
    has_stale_recipe,
    parse_options,
    read_consistently,
    read_current_version,
)
from .watch_state import WatchState

_MAX_REPORTED_ERRORS = 10


def read_options(path: Path) -> DecompositionOptions:
    """Return the options with which the stream at `path` was created."""
    return parse_options(Manifest.read(path))


def read_status(path: Path, drift_config: ExecutionConfig | None = None) -> dict[str, Any]:
    """Return the status of the stream at `path` as a JSON-serializable dict.

    If `drift_config` is set, all rows are read with that config, and the key
    ``refit_features`` counts the features that a refit would keep, drop and add.
    """
    manifest, model = read_current_version(path)
    options = get_refit_options(manifest)
    frozen_batches = manifest.batches[: manifest.current_version.frozen_batch_count]
    stream_status = {
        "path": str(path),
        "version": manifest.current_version.number,
        "samples": manifest.sample_count,
        "features": model.input_feature_count,
        "fitted_shape": model.report["fitted_shape"],
        "batches": {batch.name: batch.sample_count for batch in manifest.batches},
        "config": manifest.config,
        "state": manifest.state,
        "accuracy": model.report["accuracy"],
        "complete": model.report["complete"],
        "explained_variance": model.explained_variance.tolist(),
        "explained_variance_ratio": model.explained_variance_ratio.tolist(),
        "frozen": options.recipe.learned_quantities,
        "frozen_on": sum(batch.sample_count for batch in frozen_batches),
        "history": _build_history(manifest),
        "warnings": collect_warnings(manifest),
        "set_aside": WatchState(path).read_rejected_files(),
    }
    if drift_config is not None:
        stream_status["refit_features"] = _count_refit_changes(
            manifest, model, options, drift_config
        )
    return stream_status


def _count_refit_changes(
    manifest: Manifest,
    model: Model,
    options: DecompositionOptions,
    execution_config: ExecutionConfig,
) -> dict[str, int]:
    """Return the numbers of features that a refit would keep, drop and add."""
    refitted_transforms = model.transforms
    if has_stale_recipe(manifest) and "features" in options.recipe.learned_quantities:
        rows = open_rows(manifest)
        with create_context(rows, execution_config) as context:
            one_component = options.model_copy(update={"n_components": 1})
            problem = create_fit_problem(context, rows, one_component)
            matrix = problem.matrix.with_max_concurrency(plan_fit(context, problem).max_concurrency)
            if manifest.genotypes:
                matrix = context.ensure_major_axis(matrix, FEATURES)
            matrix = options.recipe.fit_pre_cache_steps(context, matrix)
            refitted_transforms = matrix.serializable_transforms
    return count_feature_changes(model.transforms, refitted_transforms, model.input_feature_count)


def _build_history(manifest: Manifest) -> list[dict[str, Any]]:
    history = []
    previous_batch_count = 0
    for version in manifest.versions:
        added_batches = manifest.batches[previous_batch_count : version.batch_count]
        if version.action == "remove":  # The versions that added its batches are erased.
            added_batches = ()
        history.append(
            {
                "version": version.number,
                "action": version.action,
                "time": version.time,
                "added": {batch.name: batch.sample_count for batch in added_batches},
                **version.report,
            }
        )
        previous_batch_count = version.batch_count
    return history


def verify_stream(path: Path) -> int:
    """Check every file of the stream at `path` against its checksum, and return the version number.

    Raises
    ------
    CorruptionError
        If a file is missing, unreadable or modified.
    """
    return read_consistently(path, _verify_version)


def _verify_version(manifest: Manifest) -> int:
    errors = []
    corrupt_batches = []
    for batch in manifest.batches:
        batch_errors = verify_checksums(
            manifest.get_batch_directory(batch.number), batch.checksum, read_chunks=True
        )
        if batch_errors:
            corrupt_batches.append(batch)
            errors += batch_errors
    for version in manifest.versions[-2:]:
        # After a rollback, the state of the previous version may already be deleted.
        is_current = version is manifest.current_version
        if is_current or manifest.get_state_directory(version.number).exists():
            errors += find_state_errors(manifest, version)
    errors += find_baseline_errors(manifest)
    feature_errors = []
    if manifest.features_checksum is not None:
        feature_errors = verify_checksums(
            manifest.path / FEATURES_DIRECTORY, manifest.features_checksum, read_chunks=True
        )
        errors += feature_errors
    if not errors:
        return manifest.current_version.number

    lines = [f"{manifest.path} is corrupt:", *errors[:_MAX_REPORTED_ERRORS]]
    if len(errors) > _MAX_REPORTED_ERRORS:
        lines.append(f"and {len(errors) - _MAX_REPORTED_ERRORS:,} more")
    if feature_errors:
        remedy = "Restore the files from a backup."
    elif corrupt_batches:
        remedy = (
            f"Restore the files from a backup, or delete batch {corrupt_batches[0].name} with "
            "`dimred stream remove --batch` and append the rows again."
        )
    else:
        remedy = "The rows are intact. Run `dimred stream refit` to rebuild the running model."
    raise CorruptionError("\n  ".join(lines) + f"\n{remedy}")
