"""Sampling and storage of the drift baseline of a stream, and the verdicts on new batches."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..decomposition.incremental.baseline import (
    CONSISTENT,
    DRIFTED,
    INCONCLUSIVE,
    Baseline,
    fit_baseline,
)
from ..decomposition.incremental.model import holds_counts
from ..decomposition.model import Model, Result
from ..errors import AccuracyError, InputError
from ..matrix import ExecutionContext
from ..notices import suppress_warnings
from ..readers.labeled_matrix import LabeledMatrix
from ..results.store import read_result, write_loaded_result
from ..storage.checksums import fsync_path, verify_checksums, write_checksums
from .batches import PendingBatch
from .manifest import Batch, Manifest, Version
from .reader import open_batch_rows, open_rows, open_update_rows
from .replay import adapt_to_unseen_levels
from .row_subsets import select_rows
from .states import get_refit_options
from .transaction import remove_directory

_MODEL_STORE = "model.zarr"
_STATISTICS_FILE = "held_out.npz"
_RATIO_KEY = "held_out_ratio"

_MIN_STREAM_ROW_COUNT = 40  # Fewer rows give a test that detects almost nothing.
# A sample has this many stored values, within the limits on its number of rows.
_SAMPLED_VALUE_COUNT = 20_000_000
_MIN_SAMPLED_ROW_COUNT = 200
_MAX_SAMPLED_ROW_COUNT = 4000
# A baseline with fewer held-out rows is replaced each time the stream has grown by the factor.
_MIN_FINAL_HELD_OUT_COUNT = 40
_RENEWAL_GROWTH_FACTOR = 2

logger = logging.getLogger(__name__)


def build_baseline(
    manifest: Manifest, model: Model, context: ExecutionContext, batch_count: int | None = None
) -> Baseline | None:
    """Fit a baseline like `model` on a sample of the first `batch_count` batches, or of all.

    Return None if the rows are too few, or if the recipe cannot be fitted on the sample.
    """
    batches = manifest.batches[:batch_count]
    if sum(batch.sample_count for batch in batches) < _MIN_STREAM_ROW_COUNT:
        return None
    options = get_refit_options(manifest)
    rng = np.random.default_rng(options.seed)
    copy_directory = manifest.get_batch_directory(manifest.next_batch)
    try:
        with suppress_warnings():
            all_rows = open_rows(manifest, batches)
            rows = _sample_rows(all_rows, rng)
            if 2 * rows.shape[0] < all_rows.shape[0]:
                # A fit takes several passes, and each would otherwise decode all batches.
                copy = PendingBatch.from_input(rows, None, context).write_batch(manifest, "sample")
                rows = open_batch_rows(manifest, copy)
            training_rows, held_out_rows = (
                select_rows(rows, np.sort(indices))
                for indices in np.array_split(rng.permutation(rows.shape[0]), 2)
            )
            component_count = min(len(model.components), training_rows.shape[0] // 2)
            return fit_baseline(
                context,
                training_rows,
                held_out_rows,
                options.model_copy(update={"n_components": component_count}),
                holds_counts(rows, options) and not manifest.genotypes,
                adapt_to_unseen_levels,
            )
    except (InputError, AccuracyError) as error:
        logger.info("No drift baseline could be fitted on a sample of the rows: %s", error)
        return None
    finally:
        remove_directory(copy_directory)


def _sample_rows(rows: LabeledMatrix, rng: np.random.Generator) -> LabeledMatrix:
    row_count = rows.shape[0]
    affordable_count = _SAMPLED_VALUE_COUNT * row_count // max(rows.source.nnz, 1)
    max_count = min(max(affordable_count, _MIN_SAMPLED_ROW_COUNT), _MAX_SAMPLED_ROW_COUNT)
    indices = rng.choice(row_count, min(row_count, max_count), replace=False)
    return select_rows(rows, np.sort(indices))


def is_baseline_outdated(baseline: Baseline | None, row_count: int) -> bool:
    """Return whether a stream of `row_count` rows should replace `baseline`."""
    if baseline is None:
        return True
    sampled_count = baseline.held_out_count + baseline.model.sample_count
    return (
        baseline.held_out_count < _MIN_FINAL_HELD_OUT_COUNT
        and row_count >= _RENEWAL_GROWTH_FACTOR * sampled_count
    )


def compute_drift_report(
    manifest: Manifest,
    batches: Sequence[Batch],
    baseline: Baseline | None,
    context: ExecutionContext,
) -> dict[str, Any]:
    """Return the test result of each of `batches`, and the most severe ``verdict`` among them."""
    results = {batch.name: {"verdict": INCONCLUSIVE} for batch in batches}
    if baseline is not None:
        baseline = replace(baseline, model=adapt_to_unseen_levels(baseline.model))
        rng = np.random.default_rng(manifest.next_version)
        with suppress_warnings():
            for batch in batches:
                rows = open_update_rows(manifest, [batch], baseline.model, f"Batch {batch.name}")
                results[batch.name] = baseline.compare_rows(context, _sample_rows(rows, rng))
    verdicts = [result["verdict"] for result in results.values()]
    verdict = max(verdicts, key=(CONSISTENT, INCONCLUSIVE, DRIFTED).index)
    return {"verdict": verdict, "batches": results}


def write_baseline(manifest: Manifest, baseline: Baseline) -> str:
    """Store `baseline` for the next version, and return its checksum."""
    directory = manifest.get_baseline_directory(manifest.next_version)
    remove_directory(directory)  # An interrupted writer may have left one.
    write_loaded_result(Result.from_model(baseline.model), directory / _MODEL_STORE)
    arrays: dict[str, Any] = baseline.statistics | {_RATIO_KEY: baseline.held_out_ratio}
    np.savez(directory / _STATISTICS_FILE, **arrays)
    checksum = write_checksums(directory)
    fsync_path(manifest.path)  # The first baseline of a stream creates the parent directory.
    return checksum


def read_baseline(manifest: Manifest) -> Baseline | None:
    """Return the baseline of the current version, or None if it is absent or corrupt."""
    version = _find_baseline_version(manifest)
    if version is None or find_baseline_errors(manifest):
        return None
    directory = manifest.get_baseline_directory(version.number)
    with np.load(directory / _STATISTICS_FILE) as archive:
        statistics = dict(archive)
    held_out_ratio = float(statistics.pop(_RATIO_KEY))
    return Baseline(read_result(directory / _MODEL_STORE).model, statistics, held_out_ratio)


def find_baseline_errors(manifest: Manifest) -> list[str]:
    """Return a message for each missing or modified file of the current version's baseline."""
    version = _find_baseline_version(manifest)
    if version is None:
        return []
    directory = manifest.get_baseline_directory(version.number)
    return verify_checksums(directory, str(version.baseline_checksum), read_chunks=True)


def _find_baseline_version(manifest: Manifest) -> Version | None:
    for version in reversed(manifest.versions):
        if version.baseline_checksum is not None:
            return version if version.baseline_checksum else None
    return None
