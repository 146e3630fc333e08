"""The running model after a removal, from the cheapest method that keeps no removed row."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from ..decomposition.incremental import IncrementalModel
from ..decomposition.incremental.downdate import subtract_rows
from ..decomposition.model import Model
from ..errors import InputError
from ..matrix import ExecutionContext
from ..notices import suppress_warnings
from ..stored_fields import encode_fields
from .manifest import Manifest, Version
from .reader import open_update_rows
from .replay import allow_unseen_levels
from .row_selection import RowSelection
from .row_subsets import select_rows
from .states import add_stored_batches, build_state, find_state_errors, read_model, read_state

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelUpdate:
    """A running model, the `Model` computed from it, and the reason for a refit, if any."""

    frozen_batch_count: int
    incremental_model: IncrementalModel
    model: Model
    refit_reason: str | None = None


def list_unaffected_versions(old: Manifest, new: Manifest) -> tuple[Version, ...]:
    """Return the versions of `old` whose batches are all unchanged in `new`."""
    pairs = enumerate(zip(old.batches, new.batches, strict=False))
    batch_count = next((index for index, pair in pairs if pair[0] != pair[1]), len(new.batches))
    return tuple(version for version in old.versions if version.batch_count <= batch_count)


def update_model(
    old: Manifest, new: Manifest, selection: RowSelection, context: ExecutionContext
) -> ModelUpdate:
    """Return the running model of the batches in `new`, which are `old` without `selection`."""

    def refit(reason: str, frozen_count: int, frozen_model: Model | None = None) -> ModelUpdate:
        logger.info("Refitting on the remaining rows, because %s", reason)
        transforms = frozen_model.transforms if frozen_model else None
        incremental_model = build_state(new, frozen_count, context, frozen_transforms=transforms)
        return ModelUpdate(frozen_count, incremental_model, incremental_model.solve(), reason)

    try:
        old_model = read_model(old)
    except InputError:
        return refit("the running model was corrupt", len(new.batches))
    frozen_batches = old.batches[: old.current_version.frozen_batch_count]
    if new.batches[: len(frozen_batches)] != frozen_batches and _has_fitted_parameters(old_model):
        return refit("the frozen parameters depended on the removed rows", len(new.batches))
    remaining_names = {batch.name for batch in new.batches}
    frozen_count = max(sum(batch.name in remaining_names for batch in frozen_batches), 1)

    # A batch without selected rows is rewritten only to replace its fill values.
    refilled_numbers = set(new.deleted_batches) - set(selection)
    if any(batch.number in refilled_numbers for batch in old.batches):
        reason = "absent features were imputed with means of the removed rows"
        return refit(reason, frozen_count, old_model)
    try:
        incremental_model = _extend_earlier_state(old, new, old_model, context)
        if incremental_model is not None:
            return ModelUpdate(frozen_count, incremental_model, incremental_model.solve())
        incremental_model = _subtract_selection(old, selection, context)
    except InputError as error:
        logger.info("%s", error)
        return refit("the old state or the removed rows were unreadable", frozen_count, old_model)
    if incremental_model is not None:
        model = incremental_model.solve()
        if model.status == "exact":
            return ModelUpdate(frozen_count, incremental_model, model)
    return refit("subtracting the rows would be inaccurate", frozen_count, old_model)


def _has_fitted_parameters(model: Model) -> bool:
    """Return whether the transforms of `model` depend on the rows that they were fitted on."""
    # A transform can have statistics that do not affect the fit, such as the count fractions with
    # which `normalize_total` corrects for absent features.
    return bool(model.recipe.learned_quantities) or any(
        isinstance(value, np.ndarray)
        for transform in model.transforms
        if not transform.only_selects
        for value in encode_fields(transform).values()
    )


def _extend_earlier_state(
    old: Manifest, new: Manifest, old_model: Model, context: ExecutionContext
) -> IncrementalModel | None:
    """Add the rewritten batches to a stored state that precedes them, or return None."""
    versions = list_unaffected_versions(old, new)
    if not versions:
        return None
    version = versions[-1]
    later_batches = new.batches[version.batch_count :]
    if (
        version.frozen_batch_count != old.current_version.frozen_batch_count
        or any(batch.number < old.next_batch for batch in later_batches)  # An unaffected batch.
        or find_state_errors(old, version)
    ):
        return None
    incremental_model, _ = read_state(replace(old, versions=versions))
    # A later batch may have provided the feature names.
    incremental_model = replace(
        incremental_model, input_names=old_model.input_names, input_ids=old_model.input_ids
    )
    return add_stored_batches(incremental_model, new, later_batches, context)


def _subtract_selection(
    manifest: Manifest, selection: RowSelection, context: ExecutionContext
) -> IncrementalModel | None:
    incremental_model, model = read_state(manifest)
    batches = [batch for batch in manifest.batches if batch.number in selection]
    starts = np.cumsum([0, *(batch.sample_count for batch in batches[:-1])])
    row_indices = np.concatenate(
        [start + selection[batch.number] for batch, start in zip(batches, starts, strict=True)]
    )
    rows = select_rows(open_update_rows(manifest, batches, model, str(manifest.path)), row_indices)
    lenient_model = replace(incremental_model, transforms=allow_unseen_levels(model.transforms))
    with suppress_warnings():  # They would concern the removed rows.
        remaining = subtract_rows(context, lenient_model, rows)
    return None if remaining is None else replace(remaining, transforms=model.transforms)
