"""Snapshots: the model of all rows of one stream version, with or without their scores."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..decomposition.fit import fit_model
from ..decomposition.model import Model, Result
from ..decomposition.options import DecompositionOptions
from ..decomposition.planner import create_fit_problem
from ..decomposition.projection import plan_projection, project_samples
from ..execution import ExecutionConfig
from ..jobs import create_context
from ..jobs.decomposition import create_result
from ..notices import get_recorded_warnings
from ..solvers.single_pass import SinglePassSolver
from ..storage.atomic_writes import check_output
from ..storage.locations import Location
from .manifest import Manifest
from .reader import has_absent_features, open_rows
from .replay import adapt_to_unseen_levels, allow_unseen_levels
from .states import (
    add_stream_report,
    get_refit_options,
    has_stale_recipe,
    read_consistently,
    read_model,
)

logger = logging.getLogger(__name__)


def create_snapshot(
    path: Path,
    execution_config: ExecutionConfig,
    output: Location | None = None,
    overwrite: bool = False,
    frozen: bool = False,
) -> Result:
    """Return the fit of all rows of the stream at `path`, with their scores.

    The result is written to `output` if that is set. With `frozen`, the frozen parameters of the
    recipe are those of the running model, and are not refitted.
    """
    return read_consistently(
        path, partial(_create_snapshot, execution_config, output, overwrite, frozen)
    )


def _create_snapshot(
    execution_config: ExecutionConfig,
    output: Location | None,
    overwrite: bool,
    frozen: bool,
    manifest: Manifest,
) -> Result:
    model = read_model(manifest)
    rows = open_rows(manifest, shared_features_only=not frozen)
    options = _select_fit_options(manifest, model, execution_config, frozen)
    if output is not None:
        check_output(output, overwrite, *rows.locations)
    with create_context(rows, execution_config, output) as context:
        if options is None:
            lenient_model = adapt_to_unseen_levels(model)
            pending = project_samples(
                context, plan_projection(context, lenient_model, rows, str(manifest.path))
            )
        else:
            pending = fit_model(context, create_fit_problem(context, rows, options))
            model = pending.model
        model = add_stream_report(model, manifest, frozen=frozen and has_stale_recipe(manifest))
        pending = replace(pending, model=model, report=model.report)
        return create_result(context, pending, output, overwrite)


def compute_snapshot_model(
    path: Path, execution_config: ExecutionConfig, frozen: bool = False
) -> Model:
    """Return the model of a snapshot with the same `frozen`, without computing the scores."""
    return read_consistently(path, partial(_compute_snapshot_model, execution_config, frozen))


def _compute_snapshot_model(
    execution_config: ExecutionConfig, frozen: bool, manifest: Manifest
) -> Model:
    model = read_model(manifest)
    options = _select_fit_options(manifest, model, execution_config, frozen)
    fit_warnings: list[str] = []
    if options is not None and _has_enough_rows(model, options):
        logger.info("Fitting the model of %s on its stored rows", manifest.path)
        rows = open_rows(manifest, shared_features_only=not frozen)
        with create_context(rows, execution_config) as context:
            model = fit_model(context, create_fit_problem(context, rows, options)).model
            fit_warnings = get_recorded_warnings()
    return add_stream_report(
        model, manifest, fit_warnings, frozen=frozen and has_stale_recipe(manifest)
    )


def _select_fit_options(
    manifest: Manifest, model: Model, execution_config: ExecutionConfig, frozen: bool
) -> DecompositionOptions | None:
    """Return the options for a fit of all rows, or None if the running `model` equals that fit."""
    options = get_refit_options(manifest, compute=execution_config)
    if isinstance(options.method, SinglePassSolver):
        # `single_pass` applies only to the running model. A snapshot can read the stored rows
        # repeatedly, so the planner selects a more accurate solver.
        options = options.model_copy(update={"method": None})
    if not frozen and (has_stale_recipe(manifest) or has_absent_features(manifest)):
        return options
    if _equals_full_fit(model, options):
        return None
    frozen_recipe = replace(options.recipe, frozen_transforms=allow_unseen_levels(model.transforms))
    return options.model_copy(update={"recipe": frozen_recipe})


def _equals_full_fit(model: Model, options: DecompositionOptions) -> bool:
    """Return whether the running `model` is the result of fitting all rows with `options`.

    Returns False for too few rows or zero variance, so that the fit runs and raises the error.
    """
    return (
        model.status == "exact"
        and (options.method is None or options.method.name == model.solver_name)
        and len(model.components) >= (options.requested_count or 0)
        and not options.recipe.is_for_genotypes  # Projection needs the fitted samples' scores.
        and _has_variance(model)
    )


def _has_enough_rows(model: Model, options: DecompositionOptions) -> bool:
    """Return whether `model` has non-zero variance and at least `n_components` rows."""
    return _has_variance(model) and model.sample_count >= (options.requested_count or 0)


def _has_variance(model: Model) -> bool:
    return bool(model.explained_variance_ratio.any())
